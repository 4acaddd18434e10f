"""Reads DLPack capsules. `numpy.from_dlpack` cannot be used, because it refuses bfloat16."""

import ctypes
import math
from typing import Any, NamedTuple

from ._streams import LEGACY_STREAM, is_capturing
from ._streams import current_stream as current_stream

_CPU, _CUDA = 1, 2
_NO_STREAM = -1  # A stream that is being captured cannot wait for work outside it.
_KINDS = {
    0: "int",
    1: "uint",
    2: "float",
    4: "bfloat",
    5: "complex",
}
_FLOAT4 = 17
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn", 14: "float8_e8m0fnu", _FLOAT4: "float4_e2m1fn_x2"}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    capsule: object  # Never marked as consumed, so it frees the tensor when it dies.
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read_only: bool
    gpu: int | None
    copied: bool


def borrow(name: str, array: Any) -> View:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name}: expected a NumPy array, a torch tensor or a DLPack exporter, "
            f"got {type(array).__name__}"
        )
    device, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (_CPU, 0)
    options = {}
    if device == _CUDA:
        options["stream"] = _NO_STREAM if is_capturing() else current_stream(index) or LEGACY_STREAM
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # An exporter from before DLPack 1.0.
        capsule = array.__dlpack__(**options)
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label)
    if label == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        if managed.version[0] != 1:
            raise TypeError(f"{name}: expected DLPack version 1, got {managed.version[0]}")
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = _Tensor.from_address(address), 0
    if tensor.device_type not in (_CPU, _CUDA):
        raise ValueError(f"{name}: expected the CPU or CUDA, got device {tensor.device_type}")
    gpu = tensor.device_id if tensor.device_type == _CUDA else None

    code = tensor.kind if tensor.lanes == (2 if tensor.kind == _FLOAT4 else 1) else -1
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(tensor.strides[: tensor.ndim])
    else:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    dtype = _WHOLE_NAMES.get(code, f"{_KINDS.get(code, 'unknown')}{tensor.bits}")
    first, read_only = tensor.data + tensor.byte_offset, bool(flags & (_READ_ONLY | _COPIED))
    return View(capsule, first, dtype, shape, strides, read_only, gpu, bool(flags & _COPIED))
