"""The driver of the linear, GLU and MoE benchmarks: the sweep over shapes and formats, and for the
CPU the cold weights, the checks and the choice of each peer's best setting."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

import reference
import tilewright as tw
from bench import ceilings
from bench.gemm.matrices import INT4_GROUPS, aligned, aligned_copy, as_torch, repeated
from bench.harness import COLD_BYTES, OURS, Contender, Result, Settings, progress, race
from reference.weights import ALL_FORMATS, GGUF, PLAIN, Stored

CPU_FORMATS = list(dict.fromkeys([*ALL_FORMATS, *INT4_GROUPS, "w8a8"]))
KERNELS = ["gemv", "tiles", "library", "split_k"]
OWN_PEERS = [*KERNELS, "repacked"]
CHECKED = [0, -1]  # The tokens that are compared with the reference.
MOST_GEMV_TOKENS = 128  # With more, a forced GEMV would take seconds.
BOUND = 0.04  # Leaves room for quantised activations.
SPIN_SECONDS = {"kt_kernel": 0.05}

T = TypeVar("T")
Size = TypeVar("Size")  # What sets a case apart from others on the same weights.
Call = Callable[[], Any]  # Returns the output, tokens first.
Variants = Iterable[tuple[str, list[Call]]]  # Named settings, with a call per set of weights.


class Model:
    """Weights in one format, which serve every token count."""

    def __init__(self, format: str) -> None:
        self.format = format
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Caches a contender's own form of the weights, such as a packed copy."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def activations(self, tokens: int, columns: int) -> Any:
        """Returns random tokens. They have the dtype of unquantised weights, float32 for GGUF
        weights as in ggml, and otherwise bfloat16."""
        rows = np.random.default_rng(tokens).standard_normal((min(tokens, 61), columns))
        dtype = np.float32 if self.format in GGUF else PLAIN.get(self.format, ml_dtypes.bfloat16)
        return aligned_copy(rows.astype(dtype).take(range(tokens), axis=0, mode="wrap"))


@dataclass
class Job:
    """One case on one context. Each call, by any contender, takes the next weights, which are
    cold."""

    x: Any
    expected: Any  # The reference for the CHECKED tokens of the first call.
    flops: float
    weight_bytes: float
    context: tw.Context
    libraries: Mapping[str, Path]
    _turns: Iterator[int] = field(default_factory=itertools.count, init=False)

    @property
    def threads(self) -> int:
        return self.context.info.threads

    def output(self, dtype: Any = None) -> Any:
        return aligned((len(self.x), self.expected.shape[1]), dtype or self.x.dtype)

    def contender(self, name: str, calls: list[Call]) -> Contender:
        rows = calls[0]()[CHECKED]
        rows = rows if isinstance(rows, np.ndarray) else rows.float().numpy()
        error = reference.relative_error(rows, self.expected)
        return Contender(name, lambda: calls[next(self._turns) % len(calls)](), error)


def cold_count(bytes_each: int) -> int:
    """Returns how many sets of weights it takes for each to leave the caches between its uses."""
    return math.ceil(2 * COLD_BYTES / bytes_each)


def handles(stack: Stored, parts: Iterable[int | slice], repack: bool) -> list[tw.Weights]:
    views = (stack.placed(operator.itemgetter((part, ...))) for part in parts)
    return [view.weights(repack=repack) for view in views]


def own_options(name: str, tokens: int) -> dict[str, Any] | None:
    """Returns the keywords for one of our own contenders, or None if it skips this case."""
    if name == "gemv" and tokens > MOST_GEMV_TOKENS:
        return None
    return {"kernel": name if name in KERNELS else None}


def packed_by_sglang(originals: Any, count: int) -> Any:
    import torch

    packed = torch.ops.sgl_kernel.convert_weight_packed(as_torch(originals))
    return as_torch(repeated(packed.view(torch.uint8).numpy(), count)).view(packed.dtype)


def sweep(
    settings: Settings,
    shapes: Iterable[Sequence[int]],
    cases_of: Callable[..., Mapping[str, Size]],
    make_weights: Callable[..., T],
    run: Callable[[str, T, Size, Settings], Iterable[Result]],
    formats: Iterable[str] = ALL_FORMATS,
) -> Iterator[Result]:
    """Runs the wanted cases of every shape in every format. `cases_of` and `make_weights` are given
    the format and the shape. The weights are made once for all of their cases."""
    for shape, format in itertools.product(shapes, formats):
        cases = cases_of(format, *shape)
        if not (wanted := list(filter(settings.wants, cases))):
            continue
        if format in GGUF and not find_spec("gguf"):
            progress(f"leaving out {format}, which is checked with the gguf package")
            continue
        weights = make_weights(format, *shape)
        for case in wanted:
            yield from run(case, weights, cases[case], settings)
        del weights  # Their memory is needed for the next ones.


def _fastest(peer: str, variants: Variants, job: Job) -> Contender | None:
    """Picks the peer's fastest setting in a short race. A wrong setting is reported and dropped."""
    right = []
    try:
        for contender in itertools.starmap(job.contender, variants):
            if contender.error < BOUND:
                right.append(replace(contender, spin_seconds=SPIN_SECONDS.get(peer, 0)))
            else:
                progress(f"leaving out {peer} {contender.name}: WRONG by {contender.error:.2g}")
    except tw.UnsupportedError:
        return None
    if len(right) > 1:
        heat = race(right, rounds=2, bound=BOUND, settle=False)
        right.sort(key=lambda contender: min(heat[contender.name]))
    return right[0] if right else None


def _measure(
    case: str, job: Job, variants: Callable[[str], Variants], settings: Settings
) -> Result:
    info, operands = job.context.info, "int8" if "w8a8" in case.split() else "bfloat16"
    floor = ceilings.measure(info.isa, info.threads).floor(job.flops, job.weight_bytes)
    result = Result(case.split()[0], case, info.isa, info.threads, job.flops, floor, {})
    if loop := ceilings.from_l2(info.isa, info.threads, operands):
        result.l2_floor_seconds = loop.floor(job.flops, job.weight_bytes)
    contenders = [job.contender(OURS, calls) for _, calls in variants(OURS)]
    for peer in settings.peers:
        if best := _fastest(peer, variants(peer), job):
            contenders.append(replace(best, name=peer))
            result.variants[peer] = best.name
    result.seconds = race(contenders, settings.rounds, BOUND, settle=False)
    result.errors = {contender.name: contender.error for contender in contenders}
    return result


def on_each_context(
    case: str,
    work: tuple[Any, Any, float, float],
    variants: Callable[[Job, str], Variants],
    settings: Settings,
) -> Iterator[Result]:
    """Measures a case with each ISA and thread count. `work` has the first four fields of `Job`,
    and `variants` binds the calls of the contender that it is given the name of."""
    for context in settings.contexts():
        job = Job(*work, context, settings.libraries)
        yield _measure(case, job, functools.partial(variants, job), settings)
