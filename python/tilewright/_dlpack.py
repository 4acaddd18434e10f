"""Reads DLPack capsules. `numpy.from_dlpack` would do, but that it refuses bfloat16."""

import ctypes
import math
from typing import Any, NamedTuple

_CPU = 1
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY_OR_COPIED = 0b11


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


def borrow(name: str, array: Any) -> View:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name}: expected a NumPy array, a torch tensor or a DLPack exporter, "
            f"got {type(array).__name__}"
        )
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:  # An exporter from before DLPack 1.0.
        capsule = array.__dlpack__()
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label)
    if label == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        if managed.version[0] != 1:
            raise TypeError(f"{name}: expected DLPack version 1, got {managed.version[0]}")
        tensor, read_only = managed.tensor, bool(managed.flags & _READ_ONLY_OR_COPIED)
    else:
        tensor, read_only = _Tensor.from_address(address), False
    if tensor.device_type != _CPU:
        raise ValueError(f"{name}: expected an array on the CPU, got device {tensor.device_type}")

    kind = _KINDS.get(tensor.kind, "unknown") if tensor.lanes == 1 else "vector"
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(tensor.strides[: tensor.ndim])
    else:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits}"
    return View(capsule, tensor.data + tensor.byte_offset, dtype, shape, strides, read_only)
