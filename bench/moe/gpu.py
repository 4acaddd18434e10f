"""Benchmarks tw_moe on a GPU. The ceiling is the time in which a copy kernel moves as many bytes as
the distinct experts hold."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import reference
import tilewright as tw
from bench.ceilings import copy_of_one_byte
from bench.gemm.driver import sweep
from bench.gemm.matrices import draw_weights
from bench.harness import OURS, Contender, Result, Settings, in_graph, race
from bench.peers import ggml, ggml_cuda
from bench.peers.moe import grouped_mm, sglang_variants
from reference.mirror import Mirror
from reference.weights import Stored

PEERS = ["grouped_mm", "sglang_triton", "ggml"]
DEVICES = ["cuda"]
HIDDEN = 2048
SHAPES = [(128, 8, 768), (256, 8, 512), (512, 10, 512)]  # Experts, top-k, intermediate
BATCHES = [1, 2, 4, 8, 16, 32, 64, 256, 512, 1024, 4096]
CALLS = 100  # The most in one graph, each with its own routing, taking the layers in turn.
MODEL_BYTES = 8 << 30  # The cache holds under 1% of them.
CHECKED = 32  # How many tokens are compared with the reference.
ORIGINALS = 3  # Only so many experts differ, which keeps the reference quick.

Layer = Callable[[Any, Any, Any], Any]  # x, ids, weights


@dataclass
class Model:
    """Layers of random experts on the GPU."""

    experts: int
    top_k: int
    values: tuple[Any, ...]  # The originals' gate, up and down in float64.
    layers: list[tuple[Stored, Stored]]  # gate_up and down
    expert_bytes: int
    originals: tuple[Stored, Stored]  # On the host.
    _in_ggml: list[ggml_cuda.Weights] = field(default_factory=list)

    def in_ggml(self, folder: Path) -> list[ggml_cuda.Weights]:
        self._in_ggml = self._in_ggml or ggml_cuda.moe_weights(
            folder / ggml_cuda.FILE, *self.originals, self.experts, len(self.layers)
        )
        return self._in_ggml

    def inputs(self, batch: int) -> list[tuple[Any, Any, Any]]:
        import torch

        torch.manual_seed(batch)
        calls = min(CALLS, max(8192 // batch, len(self.layers)))
        x = torch.randn(calls, batch, HIDDEN, device="cuda", dtype=torch.bfloat16)
        logits = torch.randn(calls * batch, self.experts, device="cuda")
        ids, weights = (a.view(calls, batch, -1) for a in tw.moe_route(logits, self.top_k))
        return list(zip(x, ids, weights, strict=True))

    def ours(self) -> list[Layer]:
        def call(experts: tw.Experts, x: Any, ids: Any, weights: Any) -> Any:
            return tw.moe(x, experts, ids, weights)

        return [
            functools.partial(call, tw.Experts(gate_up.weights(), None, down.weights()))
            for gate_up, down in self.layers
        ]


def make_model(format: str, experts: int, top_k: int, inner: int) -> Model:
    import torch

    rng, mirror = np.random.default_rng(0), Mirror(tw.Context("cuda"))
    gate_up = draw_weights(rng, format, (ORIGINALS, 2 * inner, HIDDEN))
    down = draw_weights(rng, format, (ORIGINALS, HIDDEN, inner))
    expert_bytes = (gate_up.bytes() + down.bytes()) // ORIGINALS

    def copies(array: Any) -> Any:
        originals = mirror(array)
        return torch.cat([originals] * -(-experts // ORIGINALS))[:experts]

    count = -(-MODEL_BYTES // (experts * expert_bytes))
    layers = [(gate_up.placed(copies), down.placed(copies)) for _ in range(count)]
    values = *np.split(gate_up.values(), 2, axis=1), down.values()
    return Model(experts, top_k, values, layers, expert_bytes, (gate_up, down))


def _variants(model: Model, peers: list[str]) -> Iterator[tuple[str, list[Layer]]]:
    """Yields each contender as one function per layer. A peer appears once for each setting."""
    yield OURS, model.ours()
    format = model.layers[0][0].format
    if "grouped_mm" in peers and format == "bf16":

        def grouped(gate_up: Stored, down: Stored) -> Layer:
            return lambda x, *routing: grouped_mm(x, gate_up.data, down.data, *routing)

        yield "grouped_mm", list(itertools.starmap(grouped, model.layers))
    if "sglang_triton" in peers and format in ("bf16", "block_fp8"):
        per_layer = [
            sglang_variants(gate_up.data, down.data, gate_up.scales, down.scales)
            for gate_up, down in model.layers
        ]
        for layers in zip(*per_layer, strict=True):
            yield "sglang_triton", list(layers)


def contender(name: str, layers: list[Layer], inputs: list[Any], expected: Any) -> Contender:
    def run() -> None:
        for layer, call in zip(itertools.cycle(layers), inputs):
            layer(*call)

    first = layers[0](*inputs[0])[:CHECKED]
    error = reference.relative_error(first.float().cpu().numpy(), expected)
    return Contender(name, in_graph(run), error, len(inputs))


def _by_ggml(model: Model, folder: Path, inputs: list[Any], expected: Any) -> Iterator[Contender]:
    calls = [
        tuple(a.cpu().numpy() for a in (x.float(), ids.int(), w.float())) for x, ids, w in inputs
    ]
    for number, weights in enumerate(model.in_ggml(folder)):
        run, first = ggml_cuda.moes(weights, calls)
        error = reference.relative_error(first[:CHECKED], expected)
        yield Contender(f"ggml {number}", run, error, len(calls))


def _run(case: str, model: Model, batch: int, settings: Settings) -> Iterator[Result]:
    inputs = model.inputs(batch)
    x, ids, weights = (a[:CHECKED].float().cpu().numpy() for a in inputs[0])
    expected = reference.moe(x, model.values, ids.astype(int) % ORIGINALS, weights)
    contenders = [
        contender(f"{name} {number}", layers, inputs, expected)
        for number, (name, layers) in enumerate(_variants(model, settings.peers))
    ]
    if "ggml" in settings.peers and model.layers[0][0].format in ggml.CPU_TYPES:
        contenders += _by_ggml(model, settings.libraries["ggml"], inputs, expected)
    contenders[0].check(bound=0.01)  # The peers' bound lets them quantise their activations.
    timed = race([*contenders, copy_of_one_byte()], settings.rounds, bound=0.08)
    distinct = statistics.mean(len(call[1].unique()) for call in inputs)
    floor = distinct * model.expert_bytes * statistics.median(timed["copy"])
    result = Result("moe", case, tw.Context("cuda").info.isa, 0, 0, floor, {})
    result.keep_fastest(contenders, timed)
    yield result


def _cases(format: str, *shape: int) -> dict[str, int]:
    return {f"{'/'.join(map(str, shape))} {format} T={batch}": batch for batch in BATCHES}


def results(settings: Settings) -> Iterator[Result]:
    return sweep(settings, SHAPES, _cases, make_model, _run)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    """Measures the error of MXFP8 experts, and the error that MXFP8 activations in both GEMMs would
    give."""
    if not settings.wants("mxfp8 error"):
        return
    model = make_model("mxfp8", *SHAPES[0])
    call = model.inputs(CHECKED)[0]
    x, ids, weights = (a.float().cpu().numpy() for a in call)
    layer = functools.partial(reference.moe, x, model.values, ids.astype(int) % ORIGINALS, weights)
    ours = model.ours()[0](*call).float().cpu().numpy()
    yield "mxfp8 error", reference.relative_error(ours, layer())
    quantised = layer(rounding=reference.round_to_mxfp8)
    yield "mxfp8 error with quantised activations", reference.relative_error(quantised, layer())
