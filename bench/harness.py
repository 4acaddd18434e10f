"""Times several implementations of one job against each other, in interleaved rounds."""

import ctypes
import functools
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import tilewright as tw

COLD_BYTES = 400 << 20  # More than a last-level cache holds.
OURS = "tilewright"
WINDOWS = 16  # The most that the text of --op perplexity has.
MODELS = Path("build/models")
_TURN_SECONDS = 0.01
_IDLE_SECONDS = 0.03
_SETTLE_SECONDS = 0.3  # NumPy's BLAS threads spin this long after the reference has run.

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    isas: list[str]
    threads: list[int]
    peers: list[str]
    rounds: int
    only: list[str]
    devices: list[str]
    # The peers' paths, by command-line flag.
    libraries: dict[str, Path] = field(default_factory=dict)
    llama_benches: dict[str, Path] = field(default_factory=dict)  # By the peer's name.
    llama_plugin: Path | None = None  # For the first of those, or for the server.
    llama_server: Path | None = None
    llama_perplexity: Path | None = None
    models: Path = MODELS  # The folder for GGUF files of random weights.
    ggufs: list[Path] = field(default_factory=list)  # Files of a trained model.
    windows: int = WINDOWS  # Of its text.
    round_activations: list[str] = field(default_factory=list)  # What our contexts allow.

    def contexts(self) -> list[tw.Context]:
        return [
            tw.Context(threads=count, isa=isa, round_activations=self.round_activations)
            for count in self.threads
            for isa in self.isas
        ]

    def wants(self, case: str) -> bool:
        return not self.only or any(re.search(pattern, case) for pattern in self.only)


@dataclass(frozen=True)
class Contender:
    """One implementation to time: ours, a peer's, or a copy that gives the ceiling."""

    name: str
    run: Callable[[], object]
    error: float  # Against float64, on the inputs that `run` uses.
    calls: int = 1  # How many calls of the op one run makes.
    spin_seconds: float = 0  # How long its threads spin after a run, if that is unusually long.

    def check(self, bound: float) -> None:
        if not self.error < bound:
            raise RuntimeError(f"{self.name} is wrong: error {self.error:.2g}")


@dataclass
class Result:
    """The timings of one case. `floor_seconds` is the time that the machine's ceiling allows."""

    op: str
    case: str
    isa: str
    threads: int
    flops: float
    floor_seconds: float
    seconds: dict[str, list[float]]  # Per contender, one figure for each round.
    errors: dict[str, float] = field(default_factory=dict)
    variants: dict[str, str] = field(default_factory=dict)  # The setting that each peer ran with.
    tokens: int = 0  # How many tokens a whole model takes in that time.
    l2_floor_seconds: float = 0  # The floor with the L2 loop in place of the peak, for a GEMM.

    def keep_fastest(self, contenders: list[Contender], timed: dict[str, list[float]]) -> None:
        """Records the fastest variant of each contender. Variants share their name's first word."""
        for best in sorted(contenders, key=lambda c: statistics.median(timed[c.name])):
            self.seconds.setdefault(best.name.split()[0], timed[best.name])
            self.errors.setdefault(best.name.split()[0], best.error)

    def median(self, name: str = OURS) -> float:
        return statistics.median(self.seconds[name])

    def speedup(self, peer: str) -> tuple[float, float, float]:
        """Returns the quartiles of the peer's time over ours, taken within each round."""
        pairs = zip(self.seconds[peer], self.seconds[OURS], strict=True)
        low, middle, high = statistics.quantiles(
            [theirs / ours for theirs, ours in pairs], method="inclusive"
        )
        return low, middle, high


def reuse_heap() -> None:
    """Makes glibc keep freed memory, so that no contender pays page faults for its temporaries."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)


def in_a_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Its heap is empty, and has glibc's default settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_graph(run: Callable[[], object]) -> Callable[[], None]:
    """Captures `run` in a CUDA graph, and returns a function that replays it and waits."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay(keeps_the_tensors_alive: object = run) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _turn(contender: Contender) -> float:
    """Returns the median time of one contender's calls. The first call wakes the threads, so it
    counts only if it is long enough to hide that."""
    first = _seconds(contender.run)
    times = [first] if first > 10 * _TURN_SECONDS else []
    while sum(times) < _TURN_SECONDS:
        times.append(_seconds(contender.run))
    time.sleep(contender.spin_seconds)
    return statistics.median(times) / contender.calls


def in_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Calls every timer once in each round, so that drift affects all alike. Each waits until the
    previous one's threads are idle."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        for name in reversed(timers) if number % 2 else timers:
            time.sleep(_IDLE_SECONDS)
            seconds[name].append(timers[name]())
    return seconds


def race(
    contenders: list[Contender], rounds: int, bound: float, settle: bool = True
) -> dict[str, list[float]]:
    """Times the contenders in turns. Each must first have an error below `bound`. `settle` waits
    for BLAS threads that the reference left spinning."""
    for contender in contenders:
        contender.check(bound)
    time.sleep(_SETTLE_SECONDS * settle)
    return in_turns({c.name: functools.partial(_turn, c) for c in contenders}, rounds)
