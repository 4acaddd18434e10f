"""Benchmarks small GEMVs on cold weights inside a tw.Program, beside the same bound calls made one
by one. Each reads the output of the one before. The ceiling is the time to read the weights."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

import reference
import tilewright as tw
from bench import ceilings
from bench.gemm import driver
from bench.gemm.matrices import ORIGINALS, aligned, aligned_copy
from bench.gemm.workload import Layers
from bench.harness import OURS, Contender, Result, Settings, race

PEERS = ["separate"]
DEVICES = ["cpu"]
FORMATS = ["q4_k", "q6_k", "q8_0", "bf16"]
SIZE = 1024
CHAIN = 8  # After this many products x starts afresh, so that it cannot overflow.


def _result(case: str, layers: Layers, context: tw.Context, settings: Settings) -> Result:
    rng, info = np.random.default_rng(0), context.info
    order = rng.permutation(layers.count).tolist()  # In order they would be one stream in memory.
    x = aligned_copy(rng.standard_normal((1, SIZE)), ml_dtypes.bfloat16)
    outputs = aligned((CHAIN, 1, SIZE), x.dtype)
    steps = itertools.cycle(itertools.pairwise([x, *outputs]))
    calls = [
        tw.linear.bind(source, weights, out=out, context=context)
        for weights, (source, out) in zip(
            driver.handles(layers.stack, order, repack=False), steps, strict=False
        )
    ]
    last = (len(calls) - 1) % CHAIN
    expected: Any = x
    for index in order[-1 - last :]:
        expected = reference.linear(expected, layers.matrices.values()[index % ORIGINALS])

    def contender(name: str, run: Callable[[], object]) -> Contender:
        outputs[...] = 0
        run()
        return Contender(name, run, reference.relative_error(outputs[last], expected), len(calls))

    contenders = [contender(OURS, tw.Program(calls))]
    contenders += [contender(peer, lambda: [call() for call in calls]) for peer in settings.peers]
    read_rate = ceilings.read_meter(info.isa, info.threads)
    before, timed = read_rate(), race(contenders, settings.rounds, driver.BOUND)
    floor = layers.matrices.bytes_each / statistics.fmean([before, read_rate()])
    result = Result("program", case, info.isa, info.threads, 2 * SIZE**2, floor, {})
    result.keep_fastest(contenders, timed)
    return result


def results(settings: Settings) -> Iterator[Result]:
    for format in FORMATS:
        if settings.wants(case := f"linear {format} {SIZE}x{SIZE} T=1"):
            layers = Layers(format, SIZE, SIZE)
            for context in settings.contexts():
                yield _result(case, layers, context, settings)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    yield from ()
