"""Inputs of a MoE layer on a CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import reference
from bench.gemm.driver import Model, cold_count
from bench.gemm.matrices import ORIGINALS, Matrices, aligned_copy

HIDDEN = 2048
TOKENS = [1, 2, 4, 8, 32, 128, 512, 4096]


@dataclass(frozen=True)
class Routing:
    turns: list[tuple[int, Any]]  # The layer and ids of each call.
    weights: Any
    distinct: int  # Experts in each call.


class Layers(Model):
    """The stacks hold the experts of all layers, one layer after another."""

    def __init__(self, format: str, experts: int, top_k: int, inner: int) -> None:
        super().__init__(format)
        self.experts, self.top_k, self.inner = experts, top_k, inner
        self.matrices = Matrices(format, 2 * inner, HIDDEN), Matrices(format, HIDDEN, inner)
        self.expert_bytes = sum(part.bytes_each for part in self.matrices)
        self.count = cold_count(experts * self.expert_bytes)
        self.stacks = [part.copies(self.count * experts) for part in self.matrices]

    def by_layer(self, array: Any) -> Any:
        return array.reshape(self.count, self.experts, *array.shape[1:])

    def route(self, tokens: int) -> Routing:
        """Makes the routing of each call. All calls have the same random pattern of choices, on
        disjoint sets of experts, so that no expert is used again while it could still be in a
        cache."""
        rng = np.random.default_rng(tokens)
        choices = rng.random((tokens, self.experts)).argsort()[:, : self.top_k]
        used, pattern = np.unique(choices, return_inverse=True)
        turns = []
        for layer in range(self.count):
            shuffled = rng.permutation(self.experts)
            subsets = shuffled[: self.experts // len(used) * len(used)].reshape(-1, len(used))
            ids = subsets[:, pattern.reshape(choices.shape)]
            turns += [(layer, aligned_copy(one, np.int32)) for one in ids]
        weights = aligned_copy(rng.dirichlet(np.full(self.top_k, 4), tokens), np.float32)
        return Routing(turns, weights, len(used))

    def expected(self, x: Any, ids: Any, weights: Any) -> Any:
        """Returns the reference's output for the first layer."""
        gate_up, down = (part.values() for part in self.matrices)
        return reference.moe(x, [*np.split(gate_up, 2, axis=1), down], ids % ORIGINALS, weights)
