"""Choosing the next token from a row of logits."""

import sys
from typing import Any

from ._binding._dispatch import op
from ._binding._op import ArgumentStruct, Bound, finite_float, integer
from ._binding._outputs import empty_beside
from ._binding._tensor import Array, indices, shape_of
from ._library import library
from .context import Context, handle_of

_LEAST_TOP_P = 1e-36  # It stands for 0, which in C selects the default.


def _number(name: str, value: float) -> float:
    """Refuses None, which turns an option off in transformers but as 0 would be greedy."""
    if value is None:
        raise TypeError(f"{name}: expected a number, got NoneType")
    return finite_float(name, value)


def _scalars(
    seed: int, top_k: int, temperature: float, top_p: float, min_p: float
) -> tuple[Any, ...]:
    return (
        integer("seed", seed, bits=65) % 2**64,
        integer("top_k", top_k, bits=64),
        _number("temperature", temperature),
        _number("top_p", top_p) or _LEAST_TOP_P,
        _number("min_p", min_p),
    )


_ARGS = ArgumentStruct(("logits", "out", "counters"), {"out"}, "Qqfff", _scalars)


def _output(given: dict[str, Any]) -> Array:
    return given["logits"].new_empty(given["logits"].shape[:1], dtype=sys.modules["torch"].int64)


@op(output=_output, indices=("counters",))
def sample(
    logits: Array,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: int | None = None,
    counters: Array | None = None,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns a token for each row, drawn from softmax(logits / temperature) after top-k, top-p and
    min-p, in that order. Equal logits are kept or dropped together.

    A logit of -inf is never drawn. It fails if a row has a NaN or +inf, or only -inf.

    Args:
        logits: [T, V], float32, float16 or bfloat16.
        temperature: 0 is greedy, and takes the first of the largest logits.
        top_k: Keeps a token if fewer than this many logits are larger. 0 keeps all.
        top_p: Keeps it if the larger ones have less than this share of what `top_k` left.
        min_p: Keeps it if its probability is at least this fraction of the largest.
        seed: With the row's index and its counter, it fixes the row's random number. The default
            is 0. The op has no state, so a draw must be given `seed` or `counters`.
        counters: [T], int32 or int64; by default zeros. To get new random numbers at each step,
            pass the positions, or else change `seed`.
        out: [T], int32 or int64. By default a new int64 array.
        context: By default one that is shared by all calls on the device of `logits`.
    """
    if out is None:
        out = empty_beside("logits", logits, shape_of("logits", logits)[:1], "int64")
    arrays = [logits, out, indices("counters", counters, logits)]
    call = _ARGS.pack(arrays, 0 if seed is None else seed, top_k, temperature, top_p, min_p)
    if temperature and seed is None and counters is None:
        raise ValueError(
            "counters: expected the positions, or else a seed, since every call would draw the "
            "same random numbers"
        )
    return Bound(library.tw_sample, handle_of(context, call[1]), call, arrays, out)
