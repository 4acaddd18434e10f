"""Benchmarks tw_attention on a CPU. Prefill's ceiling is the arithmetic that the causal mask
leaves, and decode's is reading the KV cache, which is cold. A quantised cache is timed in turns
with ours in bfloat16, as if that were a peer, since the memory's speed drifts between cases."""

import functools
import itertools
from collections.abc import Iterator

import tilewright as tw
from bench import ceilings
from bench.attention.workload import BOUNDS, CACHES, SHAPES, Call, Workload, errors
from bench.harness import OURS, Contender, Result, Settings, race

PEERS = ["torch"]
DEVICES = ["cpu"]
PROMPTS = [512, 4096]
FLOATS = ("fp32", "bf16")


def _contender(name: str, calls: list[Call], work: Workload) -> Contender:
    return Contender(name, lambda: [call() for call in calls], work.error(calls[0]()), len(calls))


def _results(case: str, format: str, work: Workload, settings: Settings) -> Iterator[Result]:
    import torch

    (stored, read), peers = work.stored(format), []
    if "torch" in settings.peers and format in FLOATS:
        peers = [_contender(f"torch {name}", calls, work) for name, calls in work.torch_calls()]
    ours = {OURS: stored} | ({} if format in FLOATS else {"bf16": work.stored("bf16")[0]})
    for context in settings.contexts():
        info, out = context.info, torch.empty_like(work.q)
        torch.set_num_threads(info.threads)
        bind = functools.partial(tw.attention.bind, causal=True, out=out, context=context)
        contenders = [
            _contender(name, [bind(**own) for own in copies], work) for name, copies in ours.items()
        ] + peers
        isa = ceilings.float32_isa(info.isa) if format == "fp32" else info.isa
        floor = ceilings.measure(isa, info.threads).floor(work.flops * (work.tokens > 1), read)
        result = Result("attention", case, info.isa, info.threads, work.flops, floor, {})
        result.keep_fastest(contenders, race(contenders, settings.rounds, BOUNDS[format]))
        yield result


def results(settings: Settings) -> Iterator[Result]:
    for shape, format in itertools.product(SHAPES, (*FLOATS, "q8_0", "fp8", "nvfp4")):
        name = f"{format} {'/'.join(map(str, shape))}"
        cases = {f"decode {name} {n} x {keys}": (n, 1, keys) for n, keys in CACHES}
        if format in FLOATS:
            cases |= {f"prefill {name} T={tokens}": (1, tokens, tokens) for tokens in PROMPTS}
        for case in filter(settings.wants, cases):
            yield from _results(case, format, Workload(format, shape, cases[case], "cpu"), settings)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    yield from ceilings.figures(settings)
    for isa in settings.isas:
        yield from errors(settings, tw.Context(isa=isa), "cpu")
