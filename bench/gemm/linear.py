"""Benchmarks tw_linear and tw_glu on a CPU. The weights are always cold, and our calls are bound
beforehand. The ceiling is the longer of reading the weights and doing the arithmetic. On AMX
a second ceiling does that arithmetic at the rate of the L2 loop."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tilewright as tw
from bench import ceilings
from bench.gemm import driver
from bench.gemm.driver import CHECKED, Call, Job, Variants
from bench.gemm.matrices import as_torch
from bench.gemm.workload import Layers, turns
from bench.harness import Result, Settings
from bench.peers.linear import BUILDERS

PEERS = [*BUILDERS, "unfused", *driver.OWN_PEERS]
DEVICES = ["cpu"]
SHAPES = [(4096, 12288), (1024, 3584)]  # K, N
TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 512, 2048]
OPS = {"linear": 1, "glu": 2}  # Matrices in a call

figures = ceilings.figures


def _handles(layers: Layers, repack: bool) -> list[tw.Weights]:
    make = functools.partial(driver.handles, layers.stack, range(layers.count), repack)
    return layers.once(("ours", repack), make)


def _unfused(layers: Layers, job: Job) -> list[Call]:
    import torch

    torch.set_num_threads(job.threads)
    outputs = job.output(), job.output()
    gated, factor = map(as_torch, outputs)

    def bind(pair: tuple[tw.Weights, ...]) -> Call:
        gate, up = (
            tw.linear.bind(job.x, weights, out=out, context=job.context)
            for weights, out in zip(pair, outputs, strict=True)
        )

        def call() -> Any:
            gate()
            up()
            return torch.nn.functional.silu(gated, inplace=True).mul_(factor)

        return call

    return list(map(bind, turns("glu", _handles(layers, repack=False))))


def _variants(op: str, layers: Layers, job: Job, name: str) -> Variants:
    if name in BUILDERS:
        yield from BUILDERS[name](op, layers, job)
    elif name == "unfused":
        if op == "glu":
            yield "", _unfused(layers, job)
    elif options := driver.own_options(name, len(job.x)):
        bind = functools.partial(getattr(tw, op).bind, out=job.output(), context=job.context)
        handles = _handles(layers, repack=name == "repacked")
        yield "", [bind(job.x, *weights, **options) for weights in turns(op, handles)]


def _cases(format: str, columns: int, rows: int) -> dict[str, tuple[str, int]]:
    pairs = itertools.product(OPS, TOKENS)
    return {f"{op} {format} {columns}x{rows} T={tokens}": (op, tokens) for op, tokens in pairs}


def _run(case: str, layers: Layers, size: tuple[str, int], settings: Settings) -> Iterator[Result]:
    (op, tokens), matrices = size, layers.matrices
    x = layers.activations(tokens, matrices.columns)
    flops, weight_bytes = OPS[op] * 2 * x.size * matrices.rows, OPS[op] * matrices.bytes_each
    work = x, matrices.expected(op, x[CHECKED]), flops, weight_bytes
    return driver.on_each_context(case, work, functools.partial(_variants, op, layers), settings)


def results(settings: Settings) -> Iterator[Result]:
    return driver.sweep(settings, SHAPES, _cases, Layers, _run, driver.CPU_FORMATS)
