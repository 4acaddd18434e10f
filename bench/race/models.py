"""Races whole models: hf.patch under plain `model.generate` beside llama-bench, on the same GGUF
file and threads. The ceiling is the time to read what a step reads, or in prefill the arithmetic
on the layers' weights. With a plug-in, each case has a second result, in which the first
llama-bench with that plug-in stands in our place, and hf.patch is one more peer."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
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
_FLOOR, _PLUGIN = "ceiling", "plug-in"

Timer = Callable[[], float]


def _floor_timer(shape: files.Shape, mix: str, case: Case, info: ContextInfo) -> Timer:
    """A decode step's ceiling is measured anew in each round, next to our turn."""
    if not case.steps:
        flops = case.tokens * files.layer_flops(shape)
        return lambda: flops / ceilings.measure(info.isa, info.threads).flops
    moved = files.step_bytes(shape, mix, case.batch, case.cached + case.steps // 2)
    meter = ceilings.read_meter(info.isa, info.threads)
    return lambda: moved / meter()


def _race(
    result: Result, case: Case, model: Any, floor: Timer, peers: list[Peer], rounds: int
) -> None:
    timers = {_FLOOR: floor, OURS: generation.timer(model, case)}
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
    result.floor_seconds = statistics.median(result.seconds.pop(_FLOOR))


def _with_and_without_plugin(result: Result) -> Iterator[Result]:
    seconds, flags = result.seconds.pop(_PLUGIN, None), result.variants.pop(_PLUGIN, "")
    yield result
    if seconds:
        others = {"hf.patch" if name == OURS else name: s for name, s in result.seconds.items()}
        name = f"{result.case}, {_PLUGIN} {flags}"
        yield dataclasses.replace(result, case=name, seconds={OURS: seconds} | others)


def results(settings: Settings) -> Iterator[Result]:
    for mix, shape in files.mixes_and_shapes():
        cases = [case for case in CASES if settings.wants(f"{shape.name} {mix} {case}")]
        for context in settings.contexts() if cases else ():
            info, path = context.info, files.written(settings.models, shape, mix)
            model = generation.load(files.config(shape), path, context)
            peers = [
                Peer(name, program, path, info.threads, shape.experts > 0)
                for name, program in settings.llama_benches.items()
            ]
            if settings.llama_plugin:
                host = peers[0].program
                peers += [Peer(_PLUGIN, host, path, info.threads, False, settings.llama_plugin)]
            for case in cases:
                name, flops = f"{shape.name} {mix} {case}", case.tokens * files.layer_flops(shape)
                result = Result(
                    "race", name, info.isa, info.threads, flops, 0, {}, tokens=case.tokens
                )
                floor = _floor_timer(shape, mix, case, info)
                _race(result, case, model, floor, peers, settings.rounds)
                yield from _with_and_without_plugin(result)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    """Each case has a read rate of its own."""
    return (figure for figure in ceilings.figures(settings) if not figure[0].startswith("read"))
