"""Benchmarks KDA and Mamba-2 on a CPU, beside our own GDN with states of the same size. KDA has
Kimi Linear's 32 heads, and Mamba-2 Nemotron-H's 128 heads of 64 in 8 groups. The states are cold.
The ceiling is GDN's."""

from collections.abc import Callable, Iterator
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
HEADS = {"kda": (32, 32), "mamba2": (8, 64)}  # Those of the GDN.
LENGTHS = {"prefill T=4096": (4096,), "decode B=1": (1,), "decode B=32": (1,) * 32}
_CHECKED_TOKENS = 256
_MAMBA2_DIM = 64

figures = ceilings.figures

# A rule's inputs by token, its other arguments, and its first head's right outputs.
Call = tuple[list[Any], dict[str, Any], Any]


def _delta_rule(work: Workload, rule: str, checked: Any) -> Call:
    g = work.g
    if rule == "kda":
        g = aligned_empty((*work.g.shape, DIM), work.q.dtype)
        g[:] = work.g[..., None] * np.linspace(0, 2, DIM, dtype=np.float32)
    inputs, state = [work.q, work.k, work.v, g, work.beta], np.zeros((1, 1, DIM, DIM))
    q, k, v, g, beta = (x[checked] for x in inputs)
    right, _ = reference.gdn_prefill(q, k, v, g, beta, state, l2norm=True)
    return inputs, {"l2norm": True}, right


def _mamba2(work: Workload, rule: str, checked: Any) -> Call:
    x = work.v.reshape(len(work.v), -1, _MAMBA2_DIM)
    inputs = [x, work.beta.repeat(DIM // _MAMBA2_DIM, 1), work.k, work.q]
    a_log = np.linspace(-7, 0, x.shape[1], dtype=np.float32)
    x, dt, b, c = (each[checked] for each in inputs)
    right, _ = reference.mamba2(x, dt, b, c, np.zeros((1, _MAMBA2_DIM, DIM)), a_log=a_log[:1])
    return inputs, {"a_log": a_log}, right


def _contender(name: str, op: str, work: Workload, context: tw.Context) -> Contender:
    rule, checked = op.split("_")[0], np.s_[: min(work.shape.lengths[0], _CHECKED_TOKENS), :1]
    inputs, options, right = (_mamba2 if rule == "mamba2" else _delta_rule)(work, rule, checked)
    out = aligned_empty(
        (len(work.v), work.v[0].size // right.shape[2], right.shape[2]), work.v.dtype
    )
    options |= {"cu_seqlens": work.cu_seqlens, "out": out, "context": context}

    def bind(pool: Any) -> Callable[[], Any]:
        state = pool.reshape(len(pool), *out.shape[1:], DIM)
        call: Callable[[], Any] = getattr(tw, op).bind(*inputs, state, **options)
        return call

    error = reference.relative_error(bind(work.zero_state())()[checked], right)
    calls = list(map(bind, work.pools))
    return Contender(name, lambda: calls[next(work.turns)](), error)


def results(settings: Settings) -> Iterator[Result]:
    cases = {f"{rule} {case}": (rule, case) for rule in HEADS for case in LENGTHS}
    for name in filter(settings.wants, cases):
        rule, case = cases[name]
        work, form = Workload(shape := Shape(*HEADS[rule], LENGTHS[case])), case.split()[0]
        for context in settings.contexts():
            ops = {OURS: f"{rule}_{form}", "gdn": f"gdn_{form}"}
            contenders = [_contender(*named, work, context) for named in ops.items()]
            info = context.info
            floor = ceilings.measure(info.isa, info.threads).floor(shape.flops, shape.moved_bytes)
            seconds = race(contenders, settings.rounds, ERROR_BOUND)
            yield Result("rules", name, info.isa, info.threads, shape.flops, floor, seconds)
