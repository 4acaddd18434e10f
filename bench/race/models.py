"""Races whole models: hf.patch under plain `model.generate` beside llama-bench, on the same GGUF
file and threads. The ceiling is the time to read what a step reads, or in prefill the arithmetic
on the layers' weights."""

import functools
from collections.abc import Iterator
from typing import Any

from bench import ceilings
from bench.harness import OURS, Result, Settings, in_turns, progress
from bench.peers.llama import Peer, PeerError
from bench.race import files, generation
from bench.race.generation import Case
from tilewright.context import ContextInfo

PEERS: list[str] = []  # They are given with --llama-bench.
DEVICES = ["cpu"]
CASES = [*generation.DECODES, Case(2048, 0)]
figures = ceilings.figures


def _result(shape: files.Shape, mix: str, case: Case, info: ContextInfo) -> Result:
    limits = ceilings.measure(info.isa, info.threads)
    flops = case.tokens * files.layer_flops(shape)
    if case.steps:
        moved = files.step_bytes(shape, mix, case.batch, case.cached + case.steps // 2)
        floor = moved / limits.bytes_per_second
    else:
        floor = flops / limits.flops
    name = f"{shape.name} {mix} {case}"
    return Result("race", name, info.isa, info.threads, flops, floor, {}, tokens=case.tokens)


def _race(result: Result, case: Case, model: Any, peers: list[Peer], rounds: int) -> None:
    timers = {OURS: generation.timer(model, case)}
    for peer in peers:
        if needed := peer.lacks(case):
            progress(f"{result.case}: leaving out {peer.name}, which needs {needed}")
            continue
        try:
            options = peer.best(case)
        except PeerError as error:
            if case.batch == 1:
                raise
            # ik_llama.cpp's graph has no room for 16 sequences of these models.
            progress(f"{result.case}: leaving out {peer.name}: {error}")
            continue
        timers[peer.name] = functools.partial(peer.seconds, case, options)
        result.variants[peer.name] = peer.spelled(case, options)
    result.seconds = in_turns(timers, rounds)


def results(settings: Settings) -> Iterator[Result]:
    for mix, shape in files.mixes_and_shapes():
        cases = [case for case in CASES if settings.wants(f"{shape.name} {mix} {case}")]
        for context in settings.contexts() if cases else ():
            path = files.written(settings.models, shape, mix)
            model = generation.load(files.config(shape), path, context)
            peers = [
                Peer(name, program, path, context.info.threads, shape.experts > 0)
                for name, program in settings.llama_benches.items()
            ]
            for case in cases:
                result = _result(shape, mix, case, context.info)
                _race(result, case, model, peers, settings.rounds)
                yield result
