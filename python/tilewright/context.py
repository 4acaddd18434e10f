"""Contexts: a device, the kernels chosen for it, its threads and its scratch memory."""

import ctypes
import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._binding._dlpack import current_stream
from ._binding._op import choice, integer
from ._binding._tensor import Array, host_extent
from ._binding._traceable import Traceable
from ._library import check, library


def _parse_device(device: object) -> tuple[int, int]:
    found = re.fullmatch(r"cpu|(cuda)(?::(\d{1,4}))?", str(device))
    if not found:
        raise ValueError(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return bool(found[1]), int(found[2] or 0)


def _node_mask(nodes: Iterable[int]) -> int:
    numbers = {integer("nodes", node, bits=32) for node in nodes}
    if not numbers or not numbers <= set(range(64)):
        raise ValueError(f"nodes: expected some numbers from 0 to 63, got {sorted(numbers)}")
    return sum(1 << node for node in numbers)


ROUNDINGS = {"int8": 1, "bfloat16": 2}  # The bits of tw_rounding.


def _rounding_bits(names: Iterable[str]) -> int:
    return sum({choice("round_activations", name, ROUNDINGS) for name in names})


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("isa", ctypes.c_char_p),
        ("threads", ctypes.c_int32),
        ("pin_threads", ctypes.c_bool),
        ("executor", ctypes.c_void_p),
        ("executor_data", ctypes.c_void_p),
        ("node_mask", ctypes.c_uint64),
        ("near", ctypes.c_void_p),
        ("round_activations", ctypes.c_uint64),
    )


class _Info(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("isa", ctypes.c_char_p),
        ("isa_reason", ctypes.c_char_p),
        ("available_isas", ctypes.c_char_p),
        ("threads_reason", ctypes.c_char_p),
        ("built_with", ctypes.c_char_p),
        ("built_without", ctypes.c_char_p),
        ("threads", ctypes.c_int32),
        ("cpus", ctypes.c_int32),
        ("cores", ctypes.c_int32),
        ("numa_nodes", ctypes.c_int32),
        ("scratch_bytes", ctypes.c_int64),
        ("pin_threads", ctypes.c_bool),
        ("node_mask", ctypes.c_uint64),
        ("round_activations", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class ContextInfo:
    """What a context chose and why. `cores` and `numa_nodes` are None without hwloc.
    `nodes` are the numbers of those nodes."""

    isa: str
    isa_reason: str
    available_isas: tuple[str, ...]
    threads: int
    threads_reason: str
    pin_threads: bool
    cpus: int
    cores: int | None
    numa_nodes: int | None
    scratch_bytes: int
    built_with: tuple[str, ...]
    built_without: tuple[str, ...]
    nodes: tuple[int, ...]
    round_activations: tuple[str, ...] = ()


class Context(Traceable):
    """Where and how ops run. Several threads may use one context at once.

    `device` is "cpu", "cuda:N" or "cuda", which is the first GPU. On the CPU:

    `threads` defaults to the physical cores in the affinity mask, capped by the cgroup's quota and
    OMP_NUM_THREADS. `isa` is one of `info.available_isas`, such as "amx" or "portable", and
    defaults to the best that can run and is no better than TILEWRIGHT_ISA.
    `pin_threads` binds each thread to a core. So does `nodes`, which keeps the context to some
    NUMA nodes, and `near`, which takes those nearest to a GPU such as "cuda:0".

    `round_activations` names a coarser rounding that ops may use for speed, or several. With
    "int8", the CPU's products with GGUF or int4 weights may round x to 8 bits, as llama.cpp does.
    With "bfloat16", its GEMMs, delta rule and attention may round float32 and float16 operands to
    bfloat16, and so use AMX. A call with `precise` still rounds nothing.
    """

    def __init__(
        self,
        device: str = "cpu",
        threads: int | None = None,
        isa: str | None = None,
        *,
        pin_threads: bool = False,
        nodes: Iterable[int] | None = None,
        near: str | None = None,
        round_activations: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(isa, str | None):
            raise TypeError(f"isa: expected a name, got {type(isa).__name__}")
        device_type, device_index = _parse_device(device)
        nodes = None if nodes is None else list(nodes)
        is_several = isinstance(round_activations, Iterable) and not isinstance(
            round_activations, str
        )
        roundings: list[Any] = list(round_activations) if is_several else [round_activations]
        gpu = None if near is None else Context(near)
        options = _Options(
            size=ctypes.sizeof(_Options),
            device_type=device_type,
            device_index=device_index,
            isa=None if isa is None else isa.encode(),
            threads=0 if threads is None else integer("threads", threads, bits=32),
            pin_threads=pin_threads,
            node_mask=0 if nodes is None else _node_mask(nodes),
            near=gpu and gpu._handle,
            round_activations=_rounding_bits(roundings),
        )
        self._make_another = functools.partial(
            Context,
            str(device),
            threads,
            isa,
            pin_threads=pin_threads,
            nodes=nodes,
            near=near,
            round_activations=roundings,
        )
        self._gpu = device_index if device_type else None
        self._has_own_nodes = nodes is not None or near is not None
        # Bound calls hold the handle, so it is the handle's life that counts. It lies in an array,
        # which the cycle collector does not track: weak references to what it does track die before
        # the `__del__` methods of a cycle run, and those may still call ops.
        cell = np.zeros(1, np.uintp)
        self._handle: ctypes.c_void_p = ctypes.c_void_p.from_buffer(cell.data)
        check(library.tw_context_create(ctypes.byref(options), ctypes.byref(self._handle)))
        destroy = weakref.finalize(
            cell, library.tw_context_destroy, ctypes.c_void_p(self._handle.value)
        )
        destroy.atexit = False  # A daemon thread may still be inside an op.

    @property
    def info(self) -> ContextInfo:
        info = _Info(size=ctypes.sizeof(_Info))
        check(library.tw_context_get_info(self._handle, ctypes.byref(info)))
        return ContextInfo(
            isa=info.isa.decode(),
            isa_reason=info.isa_reason.decode(),
            available_isas=tuple(info.available_isas.decode().split()),
            threads=info.threads,
            threads_reason=info.threads_reason.decode(),
            pin_threads=info.pin_threads,
            cpus=info.cpus,
            cores=info.cores or None,
            numa_nodes=info.numa_nodes or None,
            scratch_bytes=info.scratch_bytes,
            built_with=tuple(info.built_with.decode().split()),
            built_without=tuple(info.built_without.decode().split()),
            nodes=tuple(node for node in range(64) if info.node_mask >> node & 1),
            round_activations=tuple(
                name for name, bit in ROUNDINGS.items() if info.round_activations & bit
            ),
        )

    def bind_memory(self, array: Array) -> None:
        """Moves the array's pages to this context's NUMA nodes, in stripes if it has several."""
        first, size = map(ctypes.c_size_t, host_extent("array", array))
        check(library.tw_bind_memory(self._handle, first, size))

    def release_scratch(self) -> None:
        """Gives back the scratch that is kept for later calls, which then allocate what they need.
        Other calls may be running. On a GPU this waits for torch's current stream, and frees what
        no queued work and no live graph uses, for all of that GPU's contexts."""
        # The default context has a twin for each thread count that torch has had.
        for context in _shared_contexts if self in _shared_contexts else [self]:
            check(library.tw_release_scratch(context._handle, context._stream()))

    def check_batches(self) -> None:
        """An op on a GPU returns before its `cu_seqlens`, `slots` and the like are read, and
        changes no state if they are wrong. This waits for torch's current stream, and raises the
        first such error on this GPU since the last check. Until the first check, the op's output
        is NaN and a later op raises the error. On the CPU the op itself raises it."""
        check(library.tw_batch_status(self._handle, self._stream()))

    def _stream(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(0 if self._gpu is None else current_stream(self._gpu))

    def __reduce__(self) -> tuple[Callable[[], "Context"], tuple[()]]:
        """Pickles as its options, from which the reader makes a new one."""
        return self._make_another, ()

    def __copy__(self) -> "Context":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "Context":
        """Nothing in it can change, so copies of a model share it."""
        return self

    def __repr__(self) -> str:
        info = self.info
        rounds = f", round_activations={info.round_activations}" if info.round_activations else ""
        return f"Context(threads={info.threads}, isa={info.isa!r}{rounds})"


_shared_contexts: list[Context] = []


@functools.cache
def _shared_context(most_threads: int | None) -> Context:
    if most_threads is not None and (whole := _shared_context(None)).info.threads <= most_threads:
        return whole
    _shared_contexts.append(made := Context(threads=most_threads))
    return made


def default_context() -> Context:
    """The context of CPU calls that name none. It takes no more threads than torch does, if that is
    loaded: OpenMP ends and restarts threads whenever the size of the team changes."""
    torch = sys.modules.get("torch")
    return _shared_context(torch.get_num_threads() if torch else None)


@functools.cache
def _gpu_context(index: int) -> Context:
    return Context(f"cuda:{index}")


def as_context(device: Context | str) -> Context:
    """A device's name stands for the context that its calls share."""
    if isinstance(device, Context):
        return device
    is_gpu, index = _parse_device(device)
    return _gpu_context(index) if is_gpu else default_context()


def handle_of(context: Context | None, gpu: int | None) -> ctypes.c_void_p:
    if context is None:
        context = default_context() if gpu is None else _gpu_context(gpu)
    elif not isinstance(context, Context):
        raise TypeError(f"context: expected a Context, got {type(context).__name__}")
    return context._handle
