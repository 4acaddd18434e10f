"""Softmax and log-softmax over the last axis, with masks."""

from typing import Any

from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, nonzero_float
from ._binding._outputs import empty_like, traced_like
from ._binding._tensor import Array
from ._library import library
from .context import Context, handle_of


def _scalars(scale: float, causal: bool, log: bool) -> tuple[Any, ...]:
    return nonzero_float("scale", scale), choice("causal", causal, FLAG), choice("log", log, FLAG)


_ARGS = ArgumentStruct(("x", "out", "mask"), {"out"}, "f??", _scalars)


@op(output=traced_like("x"))
def softmax(
    x: Array,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    log: bool = False,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns softmax(scale * x + mask) over the last axis, computed in float32 on x's device.

    Args:
        x: [..., N], float32, float16 or bfloat16, with any strides.
        mask: Broadcast against x. Floats are added; booleans keep the elements that are true.
            A row with nothing left gives zeros, or with `log` -inf.
        causal: For x [..., M, N], row i keeps only the columns j <= i + N - M.
        log: Give the logarithm of the softmax.
        out: Where to write, which may be `x`. By default a new array like x.
        context: By default one that is shared by all calls on x's device.
    """
    if out is None and x is not None:
        out = empty_like("x", x)
    arrays = [x, out, mask]
    call = _ARGS.pack(arrays, scale, causal, log)
    return Bound(library.tw_softmax, handle_of(context, call[1]), call, arrays, out)
