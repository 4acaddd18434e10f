"""Copies NumPy arrays to a context's device, so that one set of inputs serves both backends."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from reference.ops import Array
from tilewright._binding import _dlpack


class GpuView:
    """Exports a layout that torch cannot describe, over the bytes of a torch tensor."""

    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    name = b"dltensor"

    def __init__(
        self,
        memory: Any,
        offset: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        # DLPack's type codes.
        special = {"bfloat16": 4, "bool": 6, "float8_e4m3fn": 10, "float8_e8m0fnu": 14}
        kind = special.get(dtype.name) or "iuf".index(dtype.kind)
        axes, cuda = ctypes.c_int64 * len(shape), 2
        self.memory = memory
        self.tensor = _dlpack._Tensor(
            *(memory.data_ptr(), cuda, 0, len(shape), kind, 8 * dtype.itemsize, 1),
            *(axes(*shape), axes(*strides), offset),
        )

    def __dlpack__(self, **options: Any) -> Any:
        new = self.capsule(("PyCapsule_New", ctypes.pythonapi))
        return new(ctypes.addressof(self.tensor), self.name, None)


def _owner_of(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


class Mirror:
    """Puts NumPy arrays where a context needs them. For a GPU, each array's whole buffer is copied,
    so that strides, aliasing and stray writes carry over."""

    def __init__(self, context: tw.Context) -> None:
        self.on_gpu = context._gpu is not None
        self._buffers: dict[int, tuple[Any, Any, Array]] = {}

    def __call__(self, array: Any) -> Any:
        if isinstance(array, tuple):
            return tuple(map(self, array))
        if not (self.on_gpu and isinstance(array, np.ndarray)):
            return array
        import torch

        owner = _owner_of(array)
        if id(owner) not in self._buffers:
            host = torch.from_numpy(owner.ravel("K").view(np.uint8))
            self._buffers[id(owner)] = host, host.cuda(), owner
        device, size = self._buffers[id(owner)][1], array.itemsize
        offset, strides = array.ctypes.data - owner.ctypes.data, [s // size for s in array.strides]
        if offset % size or min(strides, default=0) < 0:
            return GpuView(device, offset, array.dtype, array.shape, strides)
        dtype = getattr(torch, array.dtype.name)
        if array.size == 0:
            return device.new_empty(array.shape, dtype=dtype)
        typed = device[: len(device) // size * size].view(dtype)
        return typed.as_strided(array.shape, strides, offset // size)

    def fetch(self, array: Array) -> None:
        """Copies the array's whole buffer back from the GPU."""
        if self.on_gpu:
            host, device, _ = self._buffers[id(_owner_of(array))]
            host.copy_(device)
