"""Checks the logits and chooses each token of `python -m tilewright generate`."""

import math
from typing import Any

import torch

from ... import Context, sample
from .._calls import Tensor
from ._step import Step


def _check(logits: Tensor) -> None:
    """Refuses logits that are NaN, infinite or all equal, whose argmax would be meaningless."""
    least, most = map(float, logits.aminmax())
    if not least < most < math.inf:
        raise ValueError(
            f"the model's logits range from {least} to {most}: its weights are damaged, "
            "or it overflows in this --dtype"
        )


class Chooser:
    """A logits processor for one sequence, whose token is the argmax of what it returns. Our own
    token loop calls `choose` instead, which copies no logits.

    `options` are those of `sample`, or none for a greedy text. Each position has its own random
    number."""

    def __init__(self, options: dict[str, Any], context: Context) -> None:
        self._options, self._context = options, context

    def _draw(self, logits: Tensor, position: int) -> int:
        counters = torch.tensor([position], device="cpu")
        return int(sample(logits, **self._options, counters=counters, context=self._context))

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        _check(logits)
        if not self._options:
            return logits
        chosen = torch.zeros_like(logits)
        chosen[0, self._draw(logits.cpu(), ids.shape[1])] = 1
        return chosen

    def choose(self, position: int, step: Step, is_chosen: bool) -> list[int]:
        """The program has refused NaN and infinity, and of equal logits has chosen the first."""
        best = step.argmax(is_chosen)
        if not is_chosen or best == [0]:
            _check(step.out)
        return [self._draw(step.out[:, 0], position)] if self._options else best
