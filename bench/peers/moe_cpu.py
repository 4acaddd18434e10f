"""Other implementations of the MoE layer on a CPU. A builder yields nothing for a format that it
does not take."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.gemm.driver import Call, Job, Variants, packed_by_sglang
from bench.gemm.matrices import aligned_copy, as_torch
from bench.moe.cpu_workload import HIDDEN, Layers, Routing
from bench.peers import ggml, kt_kernel
from bench.peers.moe import FP8_BLOCK
from reference.weights import PLAIN

SGLANG_METHODS = {"bf16": 0, "block_fp8": 2}
MOST_BATCHED_TOKENS = 4  # transformers' batched_mm copies an expert for every choice of it.


def by_ggml(layers: Layers, routing: Routing, job: Job) -> Variants:
    """The graph that llama.cpp builds when gate and up are one tensor."""
    if layers.format not in ggml.CPU_TYPES:
        return
    api, tokens = ggml.load(job.libraries["ggml"]), len(job.x)

    def place() -> list[tuple[str, list[ggml.Weights]]]:
        stacks = [
            (layers.by_layer(ggml.blocks(part, stack)), part.columns)
            for stack, part in zip(layers.stacks, layers.matrices, strict=True)
        ]
        return list(ggml.placements(api, layers.format, stacks))

    for name, (gate_up, down) in layers.once("ggml", place):
        graphs, calls = ggml.Graphs(api, job.threads, len(routing.turns)), []
        x = graphs.borrow(aligned_copy(job.x, np.float32)[:, None])
        weights = graphs.borrow(routing.weights[..., None])
        op, row_bytes = graphs.op, 4 * HIDDEN
        for layer, chosen in routing.turns:
            ids = graphs.borrow(chosen)
            inner = op("swiglu", op("mul_mat_id", gate_up.tensors[layer], x, ids))
            terms = op("mul", op("mul_mat_id", down.tensors[layer], inner, ids), weights)
            choices = [
                op("view_2d", terms, HIDDEN, tokens, layers.top_k * row_bytes, choice * row_bytes)
                for choice in range(layers.top_k)
            ]
            total = functools.reduce(functools.partial(op, "add"), choices)
            calls.append(graphs.bind(total, tokens, first=choices))
        yield name, calls


def by_sglang(layers: Layers, routing: Routing, job: Job) -> Variants:
    if layers.format not in SGLANG_METHODS:
        return
    import torch

    def pack() -> list[Any]:
        count = layers.count * layers.experts
        return [layers.by_layer(packed_by_sglang(m.originals.data, count)) for m in layers.matrices]

    torch.set_num_threads(job.threads)
    x, weights, packed = as_torch(job.x), as_torch(routing.weights), layers.once("sglang", pack)
    fp8 = layers.format == "block_fp8"

    def bind(layer: int, ids: Any) -> Call:
        scales = [
            as_torch(layers.by_layer(s.scales)[layer]) if fp8 else None for s in layers.stacks
        ]
        return functools.partial(
            torch.ops.sgl_kernel.fused_experts_cpu.default,
            *(x, packed[0][layer], packed[1][layer], weights, as_torch(ids)),
            False,  # Not in place
            *(SGLANG_METHODS[layers.format], *scales, None, None, FP8_BLOCK if fp8 else None),
            *[None] * 4,  # No biases or clamping
            True,  # Packed already
        )

    yield "", [bind(*turn) for turn in routing.turns]


def by_transformers(layers: Layers, routing: Routing, job: Job) -> Variants:
    """Qwen3-MoE's experts, in each implementation that runs on a CPU."""
    if layers.format not in PLAIN:
        return
    import torch
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    torch.set_num_threads(job.threads)
    gate_up, down = (as_torch(layers.by_layer(stack.data)) for stack in layers.stacks)
    x, weights = (as_torch(array).to(down.dtype) for array in (job.x, routing.weights))

    def module(implementation: str, layer: int) -> Any:
        config = Qwen3MoeConfig(
            hidden_size=HIDDEN,
            moe_intermediate_size=layers.inner,
            num_experts=layers.experts,
            experts_implementation=implementation,
        )
        with torch.device("meta"):
            experts = Qwen3MoeExperts(config)
        experts.gate_up_proj = torch.nn.Parameter(gate_up[layer], requires_grad=False)
        experts.down_proj = torch.nn.Parameter(down[layer], requires_grad=False)
        return torch.inference_mode()(experts.forward)

    for name in ["eager", "grouped_mm"] + ["batched_mm"] * (len(x) <= MOST_BATCHED_TOKENS):
        modules = [module(name, layer) for layer in range(layers.count)]
        turns = ((modules[layer], as_torch(ids).long()) for layer, ids in routing.turns)
        yield name, [functools.partial(forward, x, ids, weights) for forward, ids in turns]


BUILDERS: dict[str, Callable[[Layers, Routing, Job], Variants]] = {
    "ggml": by_ggml,
    "kt_kernel": kt_kernel.variants,
    "sglang": by_sglang,
    "transformers": by_transformers,
}
