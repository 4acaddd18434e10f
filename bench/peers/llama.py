"""Runs the benchmark programs of llama.cpp and ik_llama.cpp, and finds the flags that suit them."""

import functools
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bench.harness import progress
from bench.race.generation import Case

BATCHED = "llama-batched-bench"
_ATTEMPTS = 5


class Option(NamedTuple):
    """A departure from the defaults, as llama-bench and llama-batched-bench spell it."""

    single: str
    batched: str


FLASH, NO_FLASH = Option("-fa 1", "-fa on"), Option("-fa 0", "-fa off")
# Each is tried if llama-bench's help has its flag. None changes the weights or quantises the cache.
WEIGHT_OPTIONS = [
    Option("-rtr 1", "-rtr"),
    Option("--repack 0", "--no-repack"),
    Option("-mmp 0", "--no-mmap"),
    Option("-lm none", "-lm none"),
]
EXPERT_OPTIONS = [Option("-fmoe 0", "-no-fmoe"), Option("-muge 1", "-muge")]
PREFILL_OPTIONS = [Option("-ub 2048", "-ub 2048")]


class PeerError(RuntimeError):
    """A peer's program failed, or printed no result."""


def environment() -> dict[str, str]:
    """ggml has an OpenMP barrier after each op, which a passive wait policy would put to sleep."""
    left_out = "OMP_WAIT_POLICY", "GGML_BACKEND_PATH"
    return {name: value for name, value in os.environ.items() if name not in left_out}


def check_loading(program: Path, log: str) -> None:
    if "runs the CPU's graphs" not in log:
        raise PeerError(f"{program} did not load the plug-in:\n{log[:500]}")


def run(
    program: Path, *arguments: object, plugin: Path | None = None
) -> subprocess.CompletedProcess[str]:
    variables = environment()
    if plugin:  # llama-batched-bench looks for backends only if it is to override a tensor.
        variables["GGML_BACKEND_PATH"] = str(plugin.absolute())
        variables["LLAMA_ARG_OVERRIDE_TENSOR"] = "^$=CPU"
    command = [str(a.absolute() if isinstance(a, Path) else a) for a in (program, *arguments)]
    with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs.
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=variables, cwd=folder
        )
    if plugin:
        check_loading(program, done.stderr)
    return done


def failure(done: subprocess.CompletedProcess[str]) -> PeerError:
    last = "\n".join((done.stdout + done.stderr).strip().splitlines()[-5:])
    return PeerError(f"`{' '.join(done.args)}` gave no result (status {done.returncode}):\n{last}")


@functools.cache
def _flags(program: Path) -> set[str]:
    done = run(program, "--help")
    return set(re.findall(r"(?<!\S)--?[a-z][\w-]*", done.stdout + done.stderr))


@dataclass
class Peer:
    """One llama-bench on one file."""

    name: str
    program: Path
    file: Path
    threads: int
    has_experts: bool
    plugin: Path | None = None
    _best: dict[Case, list[Option]] = field(default_factory=dict)

    def lacks(self, case: Case) -> str | None:
        """What it would need to run the case."""
        if case.batch > 1 and not self.program.with_name(BATCHED).is_file():
            return f"{BATCHED} beside it"
        if case.steps and case.cached and not _flags(self.program) & {"-d", "-gp"}:
            return "the flag -d or -gp"
        return None

    def spelled(self, case: Case, options: list[Option]) -> str:
        return " ".join(option.batched if case.batch > 1 else option.single for option in options)

    def seconds(self, case: Case, options: list[Option]) -> float:
        """Times one step, or the prefill. Both programs warm up first."""
        common = ["-m", self.file, "-t", self.threads, "-ngl", 0]
        common += self.spelled(case, options).split()
        rate = self._batched_rate(case, common) if case.batch > 1 else self._rate(case, common)
        return case.tokens / rate

    def _rate(self, case: Case, common: list[object]) -> float:
        test: list[object]
        if not case.steps:
            test = ["-p", case.cached, "-n", 0]
        elif not case.cached:
            test = ["-p", 0, "-n", case.steps]
        elif "-d" in _flags(self.program):
            test = ["-p", 0, "-n", case.steps, "-d", case.cached]
        else:  # ik_llama.cpp's way to time generation after a prompt.
            test = ["-p", 0, "-n", 0, "-gp", f"{case.cached},{case.steps}"]
        done = run(self.program, *common, *test, "-r", 1, "-o", "json", plugin=self.plugin)
        # ik_llama.cpp's messages can fall inside its JSON, so only the one field is parsed.
        found = re.findall(r'"avg_ns": (\d+)', done.stdout)
        if done.returncode or len(found) != 1:
            raise failure(done)
        return (case.steps or case.cached) / (int(found[0]) * 1e-9)

    def _batched_rate(self, case: Case, common: list[object]) -> float:
        """ik_llama.cpp gives all sequences the same token, so they share their experts. That
        flatters it on a model with experts."""
        prompt = max(case.cached, 1)
        # llama.cpp may exit before its logging thread has printed the last lines. So a batch of 1
        # follows, and a run that still lacks the row is repeated.
        sizes = ["-npp", prompt, "-ntg", case.steps, "-npl", f"{case.batch},1"]
        cells = case.batch * -(-(prompt + case.steps) // 256) * 256
        for _ in range(_ATTEMPTS):
            program = self.program.with_name(BATCHED)
            done = run(program, *common, *sizes, "-c", cells, plugin=self.plugin)
            if done.returncode:
                break
            lines = (done.stdout + done.stderr).splitlines()
            table = [[*map(str.strip, line.split("|"))] for line in lines if line.count("|") > 8]
            if len(table) > 2:  # The header and a rule come first.
                return float(table[2][table[0].index("S_TG t/s")])
        raise failure(done)

    def best(self, case: Case) -> list[Option]:
        """Tries the options one at a time, and keeps each that is faster. Filling a long cache is
        slow, so there only flash attention is tried, on top of the best for an empty cache."""
        if case in self._best:
            return self._best[case]
        if case.steps and case.cached:
            best, trials = [FLASH, *self.best(case._replace(cached=0))[1:]], []
        else:
            best, trials = [FLASH], WEIGHT_OPTIONS + EXPERT_OPTIONS * self.has_experts
            trials += PREFILL_OPTIONS * (not case.steps)
        least = self.seconds(case, best)
        for option in [NO_FLASH, *trials]:
            if option.single.split()[0] not in _flags(self.program):
                continue
            options = [option, *best[1:]] if option is NO_FLASH else [*best, option]
            try:
                seconds = self.seconds(case, options)
            except PeerError as error:
                progress(f"{self.name} cannot use {self.spelled(case, [option])}: {error}")
                continue
            if seconds < least:
                best, least = options, seconds
        self._best[case] = best
        return best
