"""Inputs for the delta rule in the shapes of real models, and Tilewright as a contender on them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import reference
import tilewright as tw
from bench.harness import COLD_BYTES, OURS, Contender, race
from tilewright._binding._outputs import aligned_empty

DIM = 128
ERROR_BOUND = 0.02
_CHECKED_TOKENS = 512


@dataclass(frozen=True)
class Shape:
    key_heads: int
    value_heads: int
    lengths: tuple[int, ...]
    most_beta: int = 1

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def flops(self) -> float:
        """Counts only the three matrix products with the state, which every form of the rule
        has."""
        return 6.0 * DIM * DIM * self.value_heads * self.tokens

    @property
    def moved_bytes(self) -> float:
        """Counts q, k, v and the output once each, and every state twice: read and written."""
        per_token = 2 * DIM * (2 * self.key_heads + 2 * self.value_heads)
        return per_token * self.tokens + 8 * DIM * DIM * self.value_heads * len(self.lengths)

    def __str__(self) -> str:
        packed = f" in {len(self.lengths)} sequences" if len(self.lengths) > 1 else ""
        return f"{self.key_heads}/{self.value_heads} T={self.tokens}{packed}"


@functools.cache
def _noise() -> NDArray[Any]:
    return np.random.default_rng(0).standard_normal(1_000_003).astype(ml_dtypes.bfloat16)


def _filled(shape: tuple[int, ...], pattern: NDArray[Any]) -> NDArray[Any]:
    """Returns `pattern` repeated, in an array that starts on a cache line as torch's tensors do."""
    array: NDArray[Any] = aligned_empty(shape, pattern.dtype)
    flat = array.reshape(-1)
    for start in range(0, flat.size, pattern.size):
        flat[start : start + pattern.size] = pattern[: flat.size - start]
    return array


@functools.cache
def _state_memory() -> NDArray[np.float32]:
    return _filled((2 * COLD_BYTES // 4,), 0.1 * _noise().astype(np.float32))


class Workload:
    """Random bfloat16 tokens, and a pool of float32 states so large that each is cold when its
    turn comes again. Heads range from forgetting in a token or two to remembering thousands."""

    def __init__(self, shape: Shape) -> None:
        rng = np.random.default_rng(1)
        tokens, heads = shape.tokens, shape.value_heads
        self.shape = shape
        self.q, self.k, self.v = (
            _filled((tokens, count, DIM), np.roll(_noise(), 1000 * shift))
            for shift, count in enumerate((shape.key_heads, shape.key_heads, heads))
        )
        softplus = np.logaddexp(0, rng.standard_normal((tokens, heads)))
        self.g = (-rng.permutation(np.geomspace(1e-3, 2, heads)) * softplus).astype(np.float32)
        beta = shape.most_beta * reference.sigmoid(rng.standard_normal((tokens, heads)))
        self.beta = beta.astype(self.v.dtype)
        self.cu_seqlens = np.cumsum((0, *shape.lengths), dtype=np.int32)

        memory, per_call = _state_memory(), len(shape.lengths) * heads * DIM * DIM
        self.pools = memory[: memory.size // per_call * per_call].reshape(
            -1, len(shape.lengths), heads, DIM, DIM
        )
        self.turns: Iterator[int] = itertools.cycle(range(len(self.pools)))

    def zero_state(self) -> NDArray[np.float32]:
        return np.zeros(self.pools.shape[1:], np.float32)

    @functools.cached_property
    def _expected(self) -> NDArray[np.float64]:
        """The reference for the last value head over the first tokens, from zero states."""
        bounds = np.minimum(self.cu_seqlens, _CHECKED_TOKENS)
        inputs = (self.q, self.k, self.v, self.g, self.beta)
        q, k, v, g, beta = (x[: bounds[-1], -1:] for x in inputs)
        state = self.zero_state()[:, -1:]
        out, _ = reference.gdn_prefill(q, k, v, g, beta, state, l2norm=True, cu_seqlens=bounds)
        return np.asarray(out)

    def error(self, out: NDArray[Any]) -> float:
        return float(reference.relative_error(out[: len(self._expected), -1:], self._expected))


def cost_of_large_beta(
    contender: Callable[[Shape], Contender], shapes: list[Shape], rounds: int
) -> Iterator[tuple[Shape, float]]:
    """Yields the time with beta up to 2 divided by the time with beta up to 1. With the larger
    beta, almost every chunk splits its operands into two bfloat16 parts."""
    for shape in shapes:
        pair = [replace(contender(replace(shape, most_beta=n)), name=str(n)) for n in (1, 2)]
        plain, split = race(pair, rounds, ERROR_BOUND).values()
        yield shape, float(np.median(np.divide(split, plain)))


def tilewright(work: Workload, context: tw.Context) -> Contender:
    """Makes our contender from the plain Python call, which allocates its output as the peers
    do."""

    def run(state: NDArray[np.float32]) -> Any:
        inputs = (work.q, work.k, work.v, work.g, work.beta)
        return tw.gdn_prefill(
            *inputs, state, l2norm=True, cu_seqlens=work.cu_seqlens, context=context
        )

    return Contender(
        OURS, lambda: run(work.pools[next(work.turns)]), work.error(run(work.zero_state()))
    )
