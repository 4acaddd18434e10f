"""ggml's CUDA backend, driven through its scheduler as llama.cpp drives it. That lets the backend
fuse ops and replay a CUDA graph."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.peers.ggml import ARRAY_TYPES, Context, Tensor, as_q4_0, load, type_number
from reference.weights import Stored

FILE = "libggml-cuda.so"
_HOLDS_WEIGHTS = 1  # A buffer's usage
_NODES = 64  # Enough for one call.

Bound = tuple[Callable[[], object], Any]  # What runs the graph, and the first call's result.


def builds(folder: Path) -> list[Path]:
    """Returns FILE and any other builds beside it, such as one with GGML_CUDA_FORCE_CUBLAS."""
    return sorted(folder.glob(FILE.replace(".", "*.")))


@functools.cache
def _backend(build: Path) -> int:
    init = ctypes.CDLL(str(build.resolve())).ggml_backend_cuda_init
    init.restype = ctypes.c_void_p
    return int(init(0))


def _blocks(stored: Stored) -> Any:
    return as_q4_0(stored) if stored.format == "int4" else stored.data


class _OnGpu(Context):
    """Room for `count` tensors on the GPU."""

    def __init__(self, build: Path, count: int) -> None:
        api = load(build.parent)
        super().__init__(api, (1 << 20) + 2 * count * api.tensor_overhead())
        self.build, self.backend = build, _backend(build)

    def allocate(self) -> int:
        buffer = self.api.backend_alloc_ctx_tensors(self.handle, self.backend)
        return self.own(self.api.backend_buffer_free, buffer)


class Weights(_OnGpu):
    """`count` layers with the same matrices. Each is given as its blocks [originals, N, row] and
    its K, and becomes a stack that takes the originals in turn until it has `experts`."""

    def __init__(
        self, build: Path, format: str, parts: Sequence[tuple[Any, int]], experts: int, count: int
    ) -> None:
        super().__init__(build, count * len(parts))
        shapes = [(experts, data.shape[1], columns) for data, columns in parts]
        self.layers = [[self.tensor(type_number(format), s) for s in shapes] for _ in range(count)]
        self.api.backend_buffer_set_usage(self.allocate(), _HOLDS_WEIGHTS)
        for (data, _), first, *others in zip(parts, *self.layers, strict=True):
            for expert, one in zip(range(experts), itertools.cycle(np.ascontiguousarray(data))):
                self.api.backend_tensor_set(first, one.ctypes.data, expert * one.nbytes, one.nbytes)
            for other in others:
                self.api.backend_tensor_copy(first, other)


class _Graph(_OnGpu):
    def __init__(self, weights: Weights, calls: int) -> None:
        super().__init__(weights.build, calls * _NODES)
        self._nodes = calls * _NODES
        self._graph = self.op("new_graph_custom", self._nodes, 0)

    def inputs(self, arrays: Sequence[Any]) -> list[Tensor]:
        """Call this once, before any op."""
        tensors = [self.tensor(ARRAY_TYPES[array.dtype.name], array.shape) for array in arrays]
        self.allocate()
        for tensor, array in zip(tensors, map(np.ascontiguousarray, arrays), strict=True):
            self.api.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
        return tensors

    def add(self, *nodes: Tensor) -> None:
        for node in nodes:
            self.api.build_forward_expand(self._graph, node)

    def bind(self, out: Tensor, tokens: int) -> Bound:
        api = self.api
        api.set_output(out)
        cpu = self.own(api.backend_free, api.backend_cpu_init())
        backends = (ctypes.c_void_p * 2)(self.backend, cpu)
        scheduler = api.backend_sched_new(backends, 0, 2, self._nodes, 0, 1)
        self.own(api.backend_sched_free, scheduler)

        def run(keeps_the_buffers_alive: object = self) -> None:
            if api.backend_sched_graph_compute(scheduler, self._graph) & 0xFFFFFFFF:
                raise RuntimeError("ggml could not compute a graph")

        for _ in range(3):  # It captures a CUDA graph once a run repeats.
            run()
        if api.backend_sched_get_n_splits(scheduler) & 0xFFFFFFFF != 1:
            raise RuntimeError("ggml ran part of a graph on the CPU")
        result = np.empty((tokens, api.nelements(out) // tokens), np.float32)
        api.backend_tensor_get(out, result.ctypes.data, 0, result.nbytes)
        return run, result


def glu_weights(build: Path, pair: Stored, columns: int, count: int) -> Weights:
    return Weights(build, pair.format, [(half[None], columns) for half in _blocks(pair)], 1, count)


def glus(weights: Weights, x: Any, repeats: int) -> Bound:
    """Runs every layer `repeats` times. x is float32."""
    graph = _Graph(weights, repeats * len(weights.layers))
    (tokens,) = graph.inputs([x])
    outs = [
        graph.op("swiglu_split", *(graph.op("mul_mat", half, tokens) for half in pair))
        for pair in weights.layers * repeats
    ]
    graph.add(*outs)
    return graph.bind(outs[0], len(x))


def moe_weights(
    build: Path, gate_up: Stored, down: Stored, experts: int, count: int
) -> list[Weights]:
    """Returns both of the ways in which files hold them: gate and up in one tensor, and apart."""
    both, last = _blocks(gate_up), (_blocks(down), gate_up.data.shape[1] // 2)
    return [
        Weights(
            build, down.format, [(a, down.data.shape[1]) for a in first] + [last], experts, count
        )
        for first in ([both], np.split(both, 2, axis=1))
    ]


def moes(weights: Weights, calls: Sequence[tuple[Any, Any, Any]]) -> Bound:
    """Each call has float32 x, int32 ids and float32 routing weights, and takes the next layer."""
    graph, outs = _Graph(weights, len(calls)), []
    op, (tokens, hidden), top_k = graph.op, calls[0][0].shape, calls[0][1].shape[1]
    inputs = graph.inputs([a for x, ids, w in calls for a in (x[:, None], ids, w[..., None])])
    for number, (*first, down) in zip(range(len(calls)), itertools.cycle(weights.layers)):
        x, ids, factors = inputs[3 * number : 3 * number + 3]
        products = [op("mul_mat_id", matrix, x, ids) for matrix in first]
        inner = op("swiglu_split" if len(products) == 2 else "swiglu", *products)
        terms = op("mul", op("mul_mat_id", down, inner, ids), factors)
        choices = [
            op("view_2d", terms, hidden, tokens, 4 * top_k * hidden, 4 * choice * hidden)
            for choice in range(top_k)
        ]
        outs.append(functools.reduce(functools.partial(op, "add"), choices))
        graph.add(*choices, outs[-1])
    return graph.bind(outs[0], tokens)
