"""Describes NumPy arrays, torch tensors and DLPack exporters as tw_tensor, without copying."""

import ctypes
import functools
import math
import struct
import sys
from typing import Any

import ml_dtypes
import numpy as np

from . import _dlpack

Array = Any

MAX_RANK = 6
_POINTER = struct.Struct("P")
_pack_pointer = _POINTER.pack
_LAYOUT = struct.Struct(f"4i{2 * MAX_RANK}q")  # dtype, rank, device, shape, strides
FORMAT = f"{_POINTER.size + _LAYOUT.size}s"
_ABSENT = bytes(struct.calcsize(FORMAT))

_DTYPES = {"float32": 1, "float16": 2, "bfloat16": 3, "int32": 4, "int64": 5, "uint8": 6, "bool": 7}
_NUMPY_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in _DTYPES}

# NumPy's ABI puts the data pointer right after the object header (PyArray_DATA). Reading it there
# is five times as fast as `array.ctypes.data`, which would be half of a call's overhead.
_DATA_OFFSET = object.__basicsize__
_pointer_at = (ctypes.c_char * _POINTER.size).from_address
_CACHE_LINE = 64


@functools.lru_cache(maxsize=4096)
def _layout(name: str, dtype: object, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    """All of a tw_tensor but its pointer. NumPy counts strides in bytes, the others in elements."""
    code = _DTYPES.get(str(dtype).removeprefix("torch."))
    if code is None:
        raise TypeError(f"{name}: expected one of the dtypes {', '.join(_DTYPES)}, got {dtype}")
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name}: expected at most {MAX_RANK} axes, got {len(shape)}")
    if isinstance(dtype, np.dtype):
        if any(
            step % dtype.itemsize for step, size in zip(strides, shape, strict=True) if size > 1
        ):
            raise ValueError(f"{name}: expected strides of whole elements, got {strides} bytes")
        strides = tuple(step // dtype.itemsize for step in strides)
    unused = (0,) * (MAX_RANK - len(shape))
    return _LAYOUT.pack(code, len(shape), 0, 0, *shape, *unused, *strides, *unused)


@functools.cache
def _family(kind: type) -> str:
    torch = sys.modules.get("torch")
    if torch and issubclass(kind, torch.Tensor):
        return "torch"
    return "numpy" if issubclass(kind, np.ndarray) else "other"


def pack(name: str, array: Array, owners: list[object], written: bool = False) -> bytes:
    """The tw_tensor of an array, or of None. Adds to `owners` what keeps its memory alive."""
    if array is None:
        return _ABSENT
    owners.append(array)
    family = _family(array.__class__)
    if family == "torch":
        if not array.is_cpu:
            raise ValueError(f"{name}: expected a tensor on the CPU, got one on {array.device}")
        if array.is_neg():
            raise ValueError(f"{name}: is a lazily negated view; call resolve_neg()")
        try:
            layout = _layout(name, array.dtype, array.shape, array.stride())
            return _pack_pointer(array.data_ptr()) + layout
        except RuntimeError as cause:
            raise TypeError(f"{name}: expected a tensor with strided storage") from cause
    if family == "numpy":
        if written and not array.flags.writeable:
            raise ValueError(f"{name}: is written, but the array is read-only")
        pointer = _pointer_at(id(array) + _DATA_OFFSET).raw
        return pointer + _layout(name, array.dtype, array.shape, array.strides)

    view = _dlpack.borrow(name, array)
    if written and view.read_only:
        raise ValueError(f"{name}: is written, but the array is read-only")
    owners.append(view.capsule)
    return _pack_pointer(view.address) + _layout(name, view.dtype, view.shape, view.strides)


def pack_indices(name: str, indices: Array, owners: list[object]) -> bytes:
    """As `pack`, but a list or tuple will do too."""
    if isinstance(indices, (list, tuple)):
        indices = np.array(indices, dtype=None if indices else np.int64)
    return pack(name, indices, owners)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Starts on a cache line, so that threads which write neighbouring heads share none."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    (address,) = _POINTER.unpack(_pointer_at(id(buffer) + _DATA_OFFSET))
    return np.ndarray(shape, dtype, buffer, -address % _CACHE_LINE)


def empty_like(name: str, array: Array) -> Array:
    """A new row-major array of the same kind; a NumPy array if that kind has no way to make one."""
    family = _family(array.__class__)
    if family == "numpy":
        return aligned_empty(array.shape, array.dtype)
    if family == "torch":
        torch = sys.modules["torch"]
        return torch.empty_like(array, memory_format=torch.contiguous_format)
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().empty_like(array)
    view = _dlpack.borrow(name, array)
    return aligned_empty(view.shape, _NUMPY_DTYPES[view.dtype])
