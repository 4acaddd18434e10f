"""Shows where a token's time goes under `model.generate`: by op within the replayed program, in
Python around it, and with one core kept busy by another process."""

import collections
import contextlib
import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tilewright as tw
from bench.harness import Result, Settings, in_turns
from bench.race import files, generation
from bench.race.generation import DECODES, Case
from tilewright._library import library

PEERS: list[str] = []
DEVICES = ["cpu"]
CASE = DECODES[0]
# Python's time is measured on narrow layers, with the real vocabulary for generate's own work.
NARROW = files.Shape("narrow", 4, files.WHOLE.vocabulary, 256, 256, 2, 1, 1, 2, tied=True)
LAYERS = [4, 16, 64]
# It ends by itself if the benchmark is killed.
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"

Figures = Iterator[tuple[str, float]]


def _watch(timer: Callable[[], float], steps: int, replay: Callable[[Any], Any]) -> Any:
    """Generates with `replay` in place of each program's call. Returns the seconds of a step, and
    what `replay` gave in each timed step."""
    given: list[Any] = []
    with mock.patch.object(tw.Program, "__call__", lambda program: given.append(replay(program))):
        seconds = timer()
    if not steps <= len(given) <= steps + 1:  # The prompt's one token may be replayed too.
        raise RuntimeError(f"{steps} decode steps replayed {len(given)} programs, not one each")
    return seconds, given[-steps:]


def _profile(label: str, model: Any, case: Case) -> Figures:
    """Ops are told apart by the op before them, which separates a layer's projections."""
    _, profiles = _watch(generation.timer(model, case), case.steps, tw.Program.profile)
    medians = [statistics.median(op.seconds for op in same) for same in zip(*profiles, strict=True)]
    names = [op.name for op in profiles[0]]
    groups = collections.defaultdict(list)
    for before, name, seconds in zip([None, *names], names, medians, strict=False):
        groups[f"{name} after {before}" if before else name].append(seconds)
    yield f"{label}: us in all {len(names)} ops", sum(medians) * 1e6
    for name, times in sorted(groups.items(), key=lambda group: -sum(group[1])):
        yield f"{label}: us in {len(times)} x {name}", sum(times) * 1e6


def _outside_the_program(model: Any, rounds: int) -> float:
    """Returns the seconds of a step that are not spent in the C library's replay. They include the
    streamer, the checks that follow it, and a share of the first step's recording."""
    timer, replay, run = generation.timer(model, CASE), tw.Program.__call__, library.tw_program_run
    inside = []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        status = run(*arguments)
        inside.append(time.perf_counter() - start)
        return status

    def once() -> float:
        seconds, _ = _watch(timer, CASE.steps, replay)
        return float(seconds - statistics.fmean(inside[-CASE.steps :]))

    with mock.patch.object(library, "tw_program_run", timed):
        return statistics.median(once() for _ in range(rounds))


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    """Keeps the last of this process's CPUs busy with another process."""
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE) as child:
        try:
            os.sched_setaffinity(child.pid, [max(os.sched_getaffinity(0))])
            child.stdout.readline()  # type: ignore[union-attr]
            yield
        finally:
            child.kill()


def _share_when_busy(model: Any, rounds: int) -> float:
    timer = generation.timer(model, CASE)
    seconds = in_turns({"quiet": timer, "busy": busy_core()(timer)}, rounds)
    return statistics.median(a / b for a, b in zip(seconds["quiet"], seconds["busy"], strict=True))


def _where(context: tw.Context) -> str:
    return f"{context.info.isa}, {context.info.threads} threads"


def _python_figures(settings: Settings, context: tw.Context) -> Figures:
    for layers in LAYERS:
        if settings.wants(label := f"python {layers} layers"):
            shape = dataclasses.replace(NARROW, layers=layers)
            model = generation.random_model(settings.models, shape, "Q4_K_M", context)
            seconds = _outside_the_program(model, settings.rounds)
            yield f"{label}, {_where(context)}: us a token", seconds * 1e6


def _model_figures(
    settings: Settings, shape: files.Shape, mix: str, context: tw.Context
) -> Figures:
    name, where = f"{shape.name} {mix}", _where(context)
    model = functools.cache(lambda: generation.random_model(settings.models, shape, mix, context))

    for case in DECODES:
        if settings.wants(label := f"profile {name} {case}"):
            yield from _profile(f"{label}, {where}", model(), case)
    if settings.wants(label := f"python {name}"):
        yield f"{label}, {where}: us a token", _outside_the_program(model(), settings.rounds) * 1e6
    if settings.wants(label := f"busy core {name}"):
        share = _share_when_busy(model(), settings.rounds)
        yield f"{label}, {where}: share of the undisturbed speed", share


def results(settings: Settings) -> Iterator[Result]:
    yield from ()


def figures(settings: Settings) -> Figures:
    for context in settings.contexts():
        yield from _python_figures(settings, context)
        for mix, shape in files.mixes_and_shapes():
            yield from _model_figures(settings, shape, mix, context)
