"""Benchmarks KDA on a CPU, with Kimi Linear's 32 heads, beside our own GDN on the same q, k and v.
The states are cold. The ceiling is GDN's, with g's bytes added."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import reference
import tilewright as tw
from bench import ceilings
from bench.harness import OURS, Contender, Result, Settings, race
from bench.recurrent.gdn_workload import DIM, ERROR_BOUND, Shape, Workload
from tilewright._binding._outputs import aligned_empty

PEERS: list[str] = []
DEVICES = ["cpu"]
CASES = {"prefill T=4096": (4096,), "decode B=1": (1,), "decode B=32": (1,) * 32}
_CHECKED_TOKENS = 256

figures = ceilings.figures


def _contender(name: str, op: Any, work: Workload, g: Any, context: tw.Context) -> Contender:
    inputs, out = (work.q, work.k, work.v, g, work.beta), aligned_empty(work.v.shape, work.v.dtype)
    bind = functools.partial(
        op.bind, *inputs, l2norm=True, cu_seqlens=work.cu_seqlens, out=out, context=context
    )
    checked = np.s_[: min(work.shape.lengths[0], _CHECKED_TOKENS), :1]
    state = work.zero_state()
    right, _ = reference.gdn_prefill(*(x[checked] for x in inputs), state[:1, :1], l2norm=True)
    error = reference.relative_error(bind(state)()[checked], right)
    calls = [bind(pool) for pool in work.pools]
    return Contender(name, lambda: calls[next(work.turns)](), error)


def results(settings: Settings) -> Iterator[Result]:
    for case in filter(settings.wants, CASES):
        work = Workload(shape := Shape(32, 32, CASES[case]))
        channels = aligned_empty((*work.g.shape, DIM), work.q.dtype)
        channels[:] = work.g[..., None] * np.linspace(0, 2, DIM, dtype=np.float32)
        ops = (
            (tw.kda_decode, tw.gdn_decode) if "decode" in case else (tw.kda_prefill, tw.gdn_prefill)
        )
        for context in settings.contexts():
            contenders = [
                _contender(OURS, ops[0], work, channels, context),
                _contender("gdn", ops[1], work, work.g, context),
            ]
            info = context.info
            limits = ceilings.measure(info.isa, info.threads)
            floor = limits.floor(shape.flops, shape.moved_bytes + channels.nbytes)
            seconds = race(contenders, settings.rounds, ERROR_BOUND)
            yield Result("kda", case, info.isa, info.threads, shape.flops, floor, seconds)
