"""Reads NumPy arrays, torch tensors and DLPack exporters without copying them."""

import ctypes
import struct
import sys
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np

from . import _dlpack

Array = Any

# Everything but the address that a call needs of an array, in a form that is cheap to get and hash:
# dtype, shape, strides (in bytes for NumPy, otherwise in elements), writability, and the GPU's
# index or None.
Layout = tuple[Hashable, tuple[int, ...], tuple[int, ...], bool, int | None]

MAX_RANK = 6
_AFTER_POINTER = struct.Struct(f"4i{2 * MAX_RANK}q")  # dtype, rank, device, shape, strides
FORMAT = f"P{_AFTER_POINTER.size}s"  # tw_tensor

_DTYPES = {
    "float32": 1,
    "float16": 2,
    "bfloat16": 3,
    "int32": 4,
    "int64": 5,
    "uint8": 6,
    "bool": 7,
    "float8_e4m3fn": 8,
    "float8_e8m0fnu": 9,
    "float4_e2m1fn_x2": 10,
    "int8": 11,
}

# NumPy's ABI puts the data pointer right after the object header (PyArray_DATA). Reading it there
# is five times as fast as `array.ctypes.data`, which would be half of a call's overhead.
_DATA_OFFSET = object.__basicsize__
_address_at = ctypes.c_size_t.from_address


class _Families(dict[type, str]):
    def __missing__(self, kind: type) -> str:
        torch = sys.modules.get("torch")
        if torch and issubclass(kind, torch.Tensor):
            return self.setdefault(kind, "torch")
        return self.setdefault(kind, "numpy" if issubclass(kind, np.ndarray) else "other")


_family = _Families()
_LARGEST_OFFSET = 1 << 40


def _no_storage(name: str, tensor: Array) -> TypeError:
    kind = f"{type(tensor).__name__} in {tensor.layout}"
    return TypeError(f"{name}: expected a tensor with strided storage of its own, got a {kind}")


def check_allocated(name: str, tensor: Array) -> None:
    """Raises if the tensor's storage is too small for it. torch lets a storage shrink under its
    tensors, which is how FSDP frees them."""
    if not tensor.numel():
        return
    wraps = type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__
    if wraps and not tensor.data_ptr():
        raise _no_storage(name, tensor)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((n - 1) * stride for n, stride in steps)
    if not tensor.data_ptr() or tensor.untyped_storage().nbytes() < (last + 1) * tensor.itemsize:
        raise ValueError(f"{name}: its storage has been freed, or is too small for its shape")


def read(
    names: tuple[str, ...], arrays: list[Array]
) -> tuple[list[int], tuple[Layout | None, ...]]:
    """Returns the address and layout of each array. Appends any DLPack capsules to `arrays`, which
    keeps them alive."""
    addresses = [0] * len(names)
    layouts: list[Layout | None] = [None] * len(names)
    for i in range(len(names)):
        array = arrays[i]
        if array is None:
            continue
        family = _family[type(array)]
        if family == "torch":
            gpu = None
            if not array.is_cpu:
                if not array.is_cuda:
                    raise ValueError(f"{names[i]}: expected the CPU or CUDA, got {array.device}")
                gpu = array.get_device()
            if array.is_neg():
                raise ValueError(f"{names[i]}: is a lazily negated view; call resolve_neg()")
            try:
                address = addresses[i] = array.data_ptr()
                layouts[i] = array.dtype, array.shape, array.stride(), True, gpu
            except RuntimeError as cause:
                raise _no_storage(names[i], array) from cause
            # A tensor with freed storage has its offset as its address. Most real addresses are far
            # larger.
            if address < _LARGEST_OFFSET and address <= 8 * array.storage_offset():
                check_allocated(names[i], array)
        elif family == "numpy":
            addresses[i] = _address_at(id(array) + _DATA_OFFSET).value
            layouts[i] = array.dtype, array.shape, array.strides, array.flags.writeable, None
        else:
            view = _dlpack.borrow(names[i], array)
            arrays.append(view.capsule)
            addresses[i] = view.address
            layouts[i] = view.dtype, view.shape, view.strides, not view.read_only, view.gpu
    return addresses, tuple(layouts)


def encode(name: str, layout: Layout | None, written: bool) -> bytes:
    """Packs the fields of a tw_tensor that follow its pointer."""
    if layout is None:
        return bytes(_AFTER_POINTER.size)
    dtype, shape, strides, writable, gpu = layout
    flaw = None
    code = _DTYPES.get(str(dtype).removeprefix("torch."))
    if code is None:
        raise TypeError(f"{name}: expected one of the dtypes {', '.join(_DTYPES)}, got {dtype}")
    if len(shape) > MAX_RANK:
        flaw = f"expected at most {MAX_RANK} axes, got {len(shape)}"
    if written and not writable:
        flaw = "is written, but the array is read-only"
    if isinstance(dtype, np.dtype):
        if any(step % dtype.itemsize for step, n in zip(strides, shape, strict=True) if n > 1):
            flaw = f"expected strides of whole elements, got {strides} bytes"
        strides = tuple(step // dtype.itemsize for step in strides)
    if flaw:
        raise ValueError(f"{name}: {flaw}")
    unused = (0,) * (MAX_RANK - len(shape))
    device = (0, 0) if gpu is None else (1, gpu)
    return _AFTER_POINTER.pack(code, len(shape), *device, *shape, *unused, *strides, *unused)


def indices(name: str, values: Array, beside: Array) -> Array:
    """Converts a list or a tuple to an index array, on the GPU if `beside` is a CUDA tensor."""
    if type(values) is not list and type(values) is not tuple:
        return values
    try:
        array = np.array(values, dtype=None if values else np.int64)
    except ValueError as cause:
        raise ValueError(f"{name}: expected a list of integers, or of equal lists") from cause
    if _family[type(beside)] == "torch" and beside.is_cuda and array.dtype.kind in "bi":
        return sys.modules["torch"].from_numpy(array).to(beside.device)
    return array


def bytes_as(name: str, array: Array, dtype: str) -> Array:
    """Views rows of uint8 as rows of `dtype`. Any other array is returned as it is."""
    family = _family[type(array)]
    if family == "other" or str(array.dtype).removeprefix("torch.") != "uint8":
        return array
    module = sys.modules["torch"] if family == "torch" else ml_dtypes
    try:
        return array.view(getattr(module, dtype, dtype))
    except (ValueError, RuntimeError) as cause:
        raise ValueError(f"{name}: expected rows of bytes that hold whole {dtype}") from cause


def shape_of(name: str, array: Array) -> tuple[int, ...]:
    if _family[type(array)] != "other":
        return tuple(array.shape)
    layout = read((name,), [array])[1][0]
    return layout[1] if layout else ()


def host_extent(name: str, array: Array) -> tuple[int, int]:
    """Returns the lowest address of the array's elements, and the bytes from there to their end."""
    family = _family[type(array)]
    if family == "other" or (family == "torch" and not array.is_cpu):
        raise TypeError(f"{name}: expected a NumPy array, or a torch tensor on the CPU")
    (address,), _ = read((name,), [array])
    strides = array.strides if family == "numpy" else [s * array.itemsize for s in array.stride()]
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
    size = sum(map(abs, reaches)) + array.itemsize if all(array.shape) else 0
    return address + sum(reach for reach in reaches if reach < 0), size
