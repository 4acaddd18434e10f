"""Experts that are split between a GPU and the host."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._library import check, library
from ._op import Traceable, finite_float, integer
from .context import Context, as_context, default_context
from .weights import Experts, handles_of


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("host", ctypes.c_void_p),
        ("experts_gate", ctypes.c_void_p),
        ("experts_up", ctypes.c_void_p),
        ("experts_down", ctypes.c_void_p),
        ("resident", ctypes.POINTER(ctypes.c_int32)),
        ("resident_count", ctypes.c_int32),
        ("pass_tokens", ctypes.c_int32),
        ("budget", ctypes.c_int64),
        ("streamed", ctypes.c_float),
    )


class _PlaceArgs(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("resident", ctypes.POINTER(ctypes.c_int32)),
        ("resident_count", ctypes.c_int32),
        ("forget", ctypes.c_bool),
    )


class _Info(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("counts", ctypes.POINTER(ctypes.c_int64)),
        ("slots", ctypes.POINTER(ctypes.c_int32)),
        ("experts", ctypes.c_int32),
        ("copies", ctypes.c_int32),
        ("expert_bytes", ctypes.c_int64),
    )


def _listed(resident: Iterable[int]) -> dict[str, Any]:
    ids = [integer("resident", expert, bits=32) for expert in resident]
    return {"resident": (ctypes.c_int32 * len(ids))(*ids), "resident_count": len(ids)}


def _destroy(handle: ctypes.c_void_p, *kept_until_now: object) -> None:
    library.tw_split_destroy(handle)


class SplitExperts(Traceable):
    """Experts in host memory, of which some have copies on a GPU. `moe` takes it in place of
    `Experts`, runs both sides at once and adds their results. Its calls, and replays of graphs that
    hold them, must not overlap, and it must outlive those graphs.

    Args:
        experts: All of them, on the CPU. Their weights must not change afterwards.
        device: Where the copies and the tensors of the calls are: a name, or a context.
            With "cpu" the sides run in turn.
        budget: Bytes for the copies.
        resident: Experts to copy. They fix the number of copies unless there is a budget.
        host: The CPU context that runs the others.
        pass_tokens: How many tokens cross at once. Each takes 8 H bytes of pinned memory, and 4 H
            on the GPU beside the budget.
        streamed: The share of the chosen experts without a copy that the GPU reads in place,
            across the bus, while the host reads the others. The weights must then be pinned.
    """

    def __init__(
        self,
        experts: Experts,
        device: Context | str = "cuda",
        *,
        budget: int | None = None,
        resident: Iterable[int] = (),
        host: Context | None = None,
        pass_tokens: int = 512,
        streamed: float = 0.0,
    ) -> None:
        self._context, host = as_context(device), host or default_context()
        budget = None if budget is None else integer("budget", budget, bits=64)
        options = _Options(
            ctypes.sizeof(_Options),
            as_context(host)._handle,
            *handles_of("experts", experts),
            pass_tokens=integer("pass_tokens", pass_tokens, bits=32),
            budget=0 if budget is None else budget or 1,  # In C, 0 is no budget.
            streamed=finite_float("streamed", streamed),
            **_listed(resident),
        )
        self._handle = ctypes.c_void_p()
        arguments = self._context._handle, ctypes.byref(options), ctypes.byref(self._handle)
        check(library.tw_split_create(*arguments))
        weakref.finalize(self, _destroy, self._handle, self._context, host, experts).atexit = False

    def _info(self) -> _Info:
        info = _Info(size=ctypes.sizeof(_Info))
        check(library.tw_split_get_info(self._handle, self._context._stream(), ctypes.byref(info)))
        return info

    @property
    def counts(self) -> np.ndarray[Any, Any]:
        """How often each expert was chosen. It waits for torch's current stream."""
        info = self._info()
        return np.array(info.counts[: info.experts], np.int64)

    @property
    def resident(self) -> list[int]:
        """The experts that have copies."""
        info = self._info()
        return [expert for expert in range(info.experts) if info.slots[expert] >= 0]

    @property
    def expert_bytes(self) -> int:
        """What one copy takes of the budget."""
        return int(self._info().expert_bytes)

    def place(self, resident: Iterable[int] = (), *, forget: bool = False) -> None:
        """Gives the copies to these experts, and the rest of them to those with the highest counts.
        `forget` then zeroes the counts. It waits, and graphs that were captured stay valid."""
        stream = self._context._stream()
        args = _PlaceArgs(ctypes.sizeof(_PlaceArgs), stream, forget=forget, **_listed(resident))
        check(library.tw_split_place(self._handle, ctypes.byref(args)))

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("SplitExperts cannot be copied or pickled: make them again")
