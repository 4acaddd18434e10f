"""Weight matrices in the formats that checkpoints use."""

import ctypes
import numbers
import weakref
from typing import Literal, get_args

from ._library import error, library
from ._op import ArgumentStruct, choice
from ._tensor import Array, empty_beside
from .context import handle_of

Format = Literal["fp32", "fp16", "bf16", "block_fp8", "mxfp8", "mxfp4", "nvfp4"]
_FORMATS = (None, *get_args(Format))  # In the order of tw_format.

_OPTIONS = ArgumentStruct(
    ("data", "scales", "tensor_scale"),
    set(),
    "i?",
    lambda name: (choice("format", name, {known: i for i, known in enumerate(_FORMATS)}), False),
    stream=False,
)


class _Info(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("experts", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("format", ctypes.c_int32),
        ("owned_bytes", ctypes.c_int64),
    )


class Weights:
    """A matrix [N, K] or a stack [E, N, K]. It borrows the arrays and keeps them alive; calls see
    what they hold then. They must not be resized or given other storage.

    Args:
        data: The values. In the 4-bit formats a byte holds two, the first in its low half.
            uint8 may stand for any 8-bit or 4-bit dtype, here and in `scales`.
        format: By default the only one that the dtypes allow.
        scales: The axes of `data`, counting blocks: float32 per 128 x 128 for "block_fp8", e8m0 per
            32 of a row for "mxfp8" and "mxfp4", and e4m3 per 16 for "nvfp4".
        tensor_scale: For "nvfp4", a factor: a number, or float32 of shape [] or [E].
    """

    def __init__(
        self,
        data: Array,
        format: Format | None = None,
        *,
        scales: Array | None = None,
        tensor_scale: Array | float | None = None,
    ) -> None:
        if isinstance(tensor_scale, numbers.Real):
            number, tensor_scale = tensor_scale, empty_beside("data", data, (), "float32")
            tensor_scale[...] = number
        self._arrays = [data, scales, tensor_scale]
        options, gpu = _OPTIONS.pack(self._arrays, format)
        handle = ctypes.c_void_p()
        if status := library.tw_weights_create(handle_of(None, gpu), options, ctypes.byref(handle)):
            raise error(status)
        self._address = handle.value
        weakref.finalize(self, library.tw_weights_destroy, handle).atexit = False

        info = _Info(size=ctypes.sizeof(_Info))
        if status := library.tw_weights_get_info(handle, ctypes.byref(info)):
            raise error(status)
        self.format: Format = _FORMATS[info.format]
        self.shape: tuple[int, ...] = (info.experts, info.rows, info.columns)[not info.experts :]

    def __reduce__(self) -> tuple[object, ...]:
        """A copy gets a handle of its own."""
        return _rebuild, (self.format, *self._arrays[:3])

    def __repr__(self) -> str:
        return f"Weights(shape={self.shape}, format={self.format!r})"


def _rebuild(format: Format, data: Array, scales: Array, tensor_scale: Array) -> Weights:
    return Weights(data, format, scales=scales, tensor_scale=tensor_scale)
