"""Experts that are split between a GPU and the host."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._binding._op import finite_float, integer, owned_pointer
from ._binding._storage import Hold
from ._binding._traceable import Traceable
from ._binding._watch import Watch
from ._gating import SWIGLU
from ._library import UnsupportedError, check, library
from .context import Context, as_context, default_context
from .weights import Experts, WeightsHandle, handles_of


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
        ("refresh", ctypes.c_int64),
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


class _Handle:
    """Owns a tw_split, and keeps its copies equal to the weights on the host."""

    hold = None  # `check` also looks for writes, so a bound call cannot skip it.

    def __init__(
        self,
        context: Context,
        options: _Options,
        sources: list[WeightsHandle],
        frozen: bool,
        *kept: object,
    ) -> None:
        made, self._context = ctypes.c_void_p(), context
        check(library.tw_split_create(context._handle, ctypes.byref(options), ctypes.byref(made)))
        self.pointer = owned_pointer(library.tw_split_destroy, made.value, context, sources, *kept)
        self._holds = [source.hold for source in sources]
        self.tensors = [tensor for source in sources for tensor in source.tensors]
        arrays = [] if frozen else [array for source in sources for array in source.arrays]
        self._watches = [Watch(array, sources[0].shape[0]) for array in arrays]
        self._start_watches()
        self.may_change = bool(self._watches or any(hold.questions for hold in self._holds))

    def info(self) -> _Info:
        info = _Info(size=ctypes.sizeof(_Info))
        check(library.tw_split_get_info(self.pointer, self._context._stream(), ctypes.byref(info)))
        return info

    def resident(self) -> list[int]:
        info = self.info()
        return [expert for expert in range(info.experts) if info.slots[expert] >= 0]

    def _start_watches(self) -> None:
        resident = self.resident()
        for watch in self._watches:
            watch.start(resident)

    def place(self, resident: Iterable[int], **flags: bool) -> None:
        stream = self._context._stream()
        args = _PlaceArgs(ctypes.sizeof(_PlaceArgs), stream, **flags, **_listed(resident))
        check(library.tw_split_place(self.pointer, ctypes.byref(args)))
        self._start_watches()

    def moved(self) -> bool:
        return any(map(Hold.moved, self._holds))

    def check(self) -> None:
        if self.moved():
            raise ValueError("experts: their weights have been given other memory; split again")
        for watch in self._watches:
            if watch.changed():
                self.place(self.resident(), refresh=True)
                return


class SplitExperts(Traceable):
    """Experts in host memory, some of which have copies on a GPU. `moe` takes this in place of
    `Experts`, runs the GPU's and the host's experts at the same time and adds their results. It
    must outlive any graph that holds its calls.

    Args:
        experts: All the experts, on the CPU. After a write to their weights, the next call or
            `place` waits and copies them again. It raises if they have been given other memory.
        device: The device of the copies and of the calls' tensors, as a name or a context. With
            "cpu", the copies and the other experts run one after the other.
        budget: The bytes that the copies may take.
        resident: The experts to copy first. Without a budget, their number fixes that of copies.
        host: The CPU context that runs the experts without a copy.
        pass_tokens: How many tokens are sent to the host at once. Each takes 8 H bytes of pinned
            memory, and 4 H bytes on the GPU outside the budget.
        streamed: The share of the chosen experts without a copy that the GPU reads in place,
            across the bus, while the host reads the others. The weights must then be pinned.
        frozen: Promises that the weights never change. Watching them is free if torch allocated
            them on the heap, or if they are mapped read-only. In other memory, such as NumPy's or
            pinned, each call compares the resident experts with a snapshot, which is slow.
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
        frozen: bool = False,
    ) -> None:
        context, host = as_context(device), as_context(host or default_context())
        sources, addresses = handles_of("experts", experts)
        if sources and (experts._gating != SWIGLU or experts._has_biases):
            raise UnsupportedError("experts: only plain SwiGLU without biases can be split")
        budget = None if budget is None else integer("budget", budget, bits=64)
        options = _Options(
            ctypes.sizeof(_Options),
            host._handle,
            *addresses,
            pass_tokens=integer("pass_tokens", pass_tokens, bits=32),
            budget=0 if budget is None else budget or 1,  # In C, 0 is no budget.
            streamed=finite_float("streamed", streamed),
            **_listed(resident),
        )
        self._handle = _Handle(context, options, sources, frozen, host, experts)

    @property
    def counts(self) -> np.ndarray[Any, Any]:
        """How often each expert has been chosen. Reading this waits for torch's current stream."""
        info = self._handle.info()
        return np.array(info.counts[: info.experts], np.int64)

    @property
    def resident(self) -> list[int]:
        """The ids of the experts that have copies."""
        return self._handle.resident()

    @property
    def expert_bytes(self) -> int:
        """The bytes of the budget that one expert's copy takes."""
        return int(self._handle.info().expert_bytes)

    def place(self, resident: Iterable[int] = (), *, forget: bool = False) -> None:
        """Copies the `resident` experts to the device, and fills the remaining room with the
        experts that have the highest counts. `forget` then zeroes the counts. The call waits for
        the copies, and captured graphs stay valid."""
        self._handle.check()
        self._handle.place(resident, forget=forget)

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("SplitExperts cannot be copied or pickled: make them again")
