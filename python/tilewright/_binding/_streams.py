"""Chooses the CUDA stream that ops run on, and orders it with the streams of other libraries."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

LEGACY_STREAM = 1  # How DLPack, the array interface and the driver name stream 0.
_NO_TIMING = 2


def current_stream(gpu: int) -> int:
    """Returns torch's current stream, or the default stream if torch does not use CUDA."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return 0
    # What torch.cuda.current_stream(gpu).cuda_stream gives, without building an object.
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"stream: {name} failed with CUDA error {status}")


def hand_back(arrays: Sequence[Any], stream: int) -> None:
    """DLPack orders an exporter's work before an op, but not after it. So the streams that the
    arrays name in their CUDA array interface, as CuPy's do, are made to wait for `stream`."""
    named: set[Any] = {
        getattr(array, "__cuda_array_interface__", {}).get("stream") for array in arrays
    }
    others = named - {None, stream or LEGACY_STREAM}
    if not others or is_capturing():
        return
    context, event = ctypes.c_void_p(), ctypes.c_void_p()
    # A default stream has no context of its own, so ask the one with the largest handle.
    _call("cuStreamGetCtx", ctypes.c_void_p(max(stream, *others)), ctypes.byref(context))
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuEventCreate", ctypes.byref(event), _NO_TIMING)
        _call("cuEventRecord", event, ctypes.c_void_p(stream))
        for other in others:
            _call("cuStreamWaitEvent", ctypes.c_void_p(other), event, 0)
        _call("cuEventDestroy_v2", event)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
