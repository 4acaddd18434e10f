"""Benchmarks tw_moe on a CPU. The experts are always cold, and our calls are bound beforehand. The
ceiling is the longer of reading each distinct expert and doing the arithmetic."""

import functools
from collections.abc import Iterator

import tilewright as tw
from bench import ceilings
from bench.gemm import driver
from bench.gemm.driver import CHECKED, Job, Variants
from bench.harness import Result, Settings
from bench.moe.cpu_workload import HIDDEN, TOKENS, Layers, Routing
from bench.peers.moe_cpu import BUILDERS

PEERS = [*BUILDERS, "gemv", "tiles", "repacked"]
DEVICES = ["cpu"]
SHAPES = [(128, 8, 768), (256, 8, 512)]  # Experts, top-k, intermediate

figures = ceilings.figures


def _experts(layers: Layers, repack: bool) -> list[tw.Experts]:
    parts = [slice(i * layers.experts, (i + 1) * layers.experts) for i in range(layers.count)]
    gate_ups, downs = (driver.handles(stack, parts, repack) for stack in layers.stacks)
    return [tw.Experts(gate_up, None, down) for gate_up, down in zip(gate_ups, downs, strict=True)]


def _variants(layers: Layers, routing: Routing, job: Job, name: str) -> Variants:
    if name in BUILDERS:
        yield from BUILDERS[name](layers, routing, job)
    elif options := driver.own_options(name, len(job.x)):
        repack = name == "repacked"
        experts = layers.once(("ours", repack), lambda: _experts(layers, repack))
        options |= {"out": job.output(), "context": job.context}
        turns = ((experts[layer], ids, routing.weights) for layer, ids in routing.turns)
        yield "", [tw.moe.bind(job.x, *turn, **options) for turn in turns]


def _cases(format: str, *shape: int) -> dict[str, int]:
    return {f"moe {format} {'/'.join(map(str, shape))} T={tokens}": tokens for tokens in TOKENS}


def _run(case: str, layers: Layers, tokens: int, settings: Settings) -> Iterator[Result]:
    x, routing = layers.activations(tokens, HIDDEN), layers.route(tokens)
    expected = layers.expected(*(a[CHECKED] for a in (x, routing.turns[0][1], routing.weights)))
    flops = 6 * x.size * layers.top_k * layers.inner
    work = x, expected, flops, routing.distinct * layers.expert_bytes
    variants = functools.partial(_variants, layers, routing)
    return driver.on_each_context(case, work, variants, settings)


def results(settings: Settings) -> Iterator[Result]:
    return driver.sweep(settings, SHAPES, _cases, Layers, _run, driver.CPU_FORMATS)
