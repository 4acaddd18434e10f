"""Other implementations of linear and GLU. Each gets x in its preferred dtype, converted outside
the timing. A builder yields nothing for a case that it does not take."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.gemm.driver import Call, Job, Variants, packed_by_sglang
from bench.gemm.matrices import ORIGINALS, aligned_copy, as_torch, repeated
from bench.gemm.workload import Layers, turns
from bench.peers import ggml, onednn
from reference.weights import PLAIN


def _torch_calls(op: str, job: Job, linear: Callable[[Any], Any], stack: Any) -> list[Call]:
    import torch

    def glu(gate: Any, up: Any) -> Any:
        return torch.nn.functional.silu(linear(gate), inplace=True).mul_(linear(up))

    torch.set_num_threads(job.threads)
    step = linear if op == "linear" else glu
    return [functools.partial(step, *weights) for weights in turns(op, stack.unbind())]


def by_torch(op: str, layers: Layers, job: Job) -> Variants:
    if layers.format in PLAIN:
        import torch

        stack = as_torch(layers.stack.data)
        linear = functools.partial(torch.nn.functional.linear, as_torch(job.x).to(stack.dtype))
        yield "", _torch_calls(op, job, linear, stack)


def by_sglang(op: str, layers: Layers, job: Job) -> Variants:
    if layers.format == "bf16":
        import torch

        originals = layers.matrices.originals.data
        stack = layers.once("sglang", lambda: packed_by_sglang(originals, layers.count))
        x, linear = as_torch(job.x), torch.ops.sgl_kernel.weight_packed_linear.default
        yield "", _torch_calls(op, job, lambda weights: linear(x, weights, None, True), stack)


def _reordered(layers: Layers, matmul: onednn.Matmul) -> Any:
    """Returns the weights in oneDNN's packed layout, which can change with the token count."""
    known: list[tuple[onednn.Matmul, Any]] = layers.once("onednn", list)
    for other, stack in known:
        if matmul.same_layout(other):
            return stack
    originals = np.stack([matmul.reorder(matrix) for matrix in layers.stack.data[:ORIGINALS]])
    known.append((matmul, repeated(originals, layers.count)))
    return known[-1][1]


def by_onednn(op: str, layers: Layers, job: Job, packed: bool = False) -> Variants:
    """A GLU is the matmul with up, then the matmul with gate, with SwiGLU as its post-ops."""
    if layers.format not in PLAIN:
        return
    api, dtype = onednn.load(job.libraries["onednn"]), layers.stack.data.dtype
    api.c.omp_set_num_threads(job.threads)
    x, first = aligned_copy(job.x, dtype), job.output(dtype)
    layout = onednn.ANY if packed else onednn.COLUMNS
    try:
        matmuls = [onednn.Matmul(api, x, first, layout)]
        if op == "glu":
            matmuls.insert(0, onednn.Matmul(api, x, job.output(dtype), layout, factor=first))
    except NotImplementedError:
        return
    stacks = [_reordered(layers, matmul) if packed else layers.stack.data for matmul in matmuls]

    def bind(indices: tuple[int, ...]) -> Call:
        steps = [m.bind(stack[i]) for m, stack, i in zip(matmuls, stacks, indices, strict=True)]
        return lambda: [step() for step in reversed(steps)][-1]

    yield matmuls[0].name, list(map(bind, turns(op, range(layers.count))))


def by_ggml(op: str, layers: Layers, job: Job) -> Variants:
    if layers.format not in ggml.CPU_TYPES:
        return
    api = ggml.load(job.libraries["ggml"])

    def place() -> list[tuple[str, list[ggml.Weights]]]:
        stack = ggml.blocks(layers.matrices, layers.stack), layers.matrices.columns
        return list(ggml.placements(api, layers.format, [stack]))

    for name, (weights,) in layers.once("ggml", place):
        graphs, calls = ggml.Graphs(api, job.threads, layers.count), []
        x = graphs.borrow(aligned_copy(job.x, np.float32))
        for matrices in turns(op, weights.tensors):
            products = [graphs.op("mul_mat", matrix, x) for matrix in matrices]
            out = products[0] if op == "linear" else graphs.op("swiglu_split", *products)
            calls.append(graphs.bind(out, len(job.x)))
        yield name, calls


BUILDERS: dict[str, Callable[[str, Layers, Job], Variants]] = {
    "ggml": by_ggml,
    "onednn": by_onednn,
    "onednn_packed": functools.partial(by_onednn, packed=True),
    "torch": by_torch,
    "sglang": by_sglang,
}
