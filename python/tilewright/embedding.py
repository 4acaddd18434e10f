"""Embedding lookup from weights in any format."""

import sys
from typing import Any

import numpy as np

from ._binding._dispatch import op
from ._binding._op import ArgumentStruct, Bound, nonzero_float
from ._binding._outputs import empty_beside
from ._binding._tensor import Array, indices, read, shape_of
from ._library import library
from .context import Context, handle_of
from .weights import DENSE_DTYPES, Weights

_FLOATS = tuple(DENSE_DTYPES.values())
_ARGS = ArgumentStruct(
    ("ids", "out"), {"out"}, "Pf", lambda weights, scale: (weights, nonzero_float("scale", scale))
)


def _dtype_name(dtype: Any, weights: Weights) -> str:
    if dtype is None:
        return DENSE_DTYPES.get(weights.format, "float32")
    return str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")


def _traced_output(given: dict[str, Any]) -> Array:
    ids, weights = given["ids"], given.get("weights")
    if not isinstance(weights, Weights):
        return None
    if (name := _dtype_name(given.get("dtype"), weights)) not in _FLOATS:
        return None
    return ids.new_empty((*ids.shape, weights.shape[-1]), dtype=getattr(sys.modules["torch"], name))


@op(output=_traced_output)
def embedding(
    ids: Array,
    weights: Weights,
    *,
    scale: float = 1.0,
    dtype: Any = None,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns scale * weights[ids], dequantised and scaled in float32.

    Args:
        ids: [...], int32 or int64, or a list. An id outside 0 to N - 1 is refused. A GPU reports it
            later; see `Context.check_batches`.
        weights: [N, K], in any format.
        dtype: The result's: float32, float16 or bfloat16, as a name or a NumPy or torch dtype. By
            default that of `out`, or else that of unquantised weights, or else float32.
        out: [..., K]. By default a new array of the same library as `ids`, or for a list as the
            weights' data.
    """
    if not isinstance(weights, Weights):
        raise TypeError(f"weights: expected Weights, got {type(weights).__name__}")
    if (name := _dtype_name(dtype, weights)) not in _FLOATS:
        raise TypeError(f"dtype: expected {' or '.join(_FLOATS)}, got {dtype!r}")
    beside = ids
    if isinstance(ids, list | tuple):
        beside = weights._arrays[0] if weights._arrays else np.empty(0)
        ids = indices("ids", ids, beside)
    if out is None:
        out = empty_beside("ids", beside, (*shape_of("ids", ids), weights.shape[-1]), name)
    elif dtype is not None:
        layout = read(("out",), [out])[1][0]
        if layout and _dtype_name(layout[0], weights) != name:
            raise ValueError(f"out: expected the dtype that was asked for, {name}, got {layout[0]}")
    arrays = [ids, out]
    handle = weights._current("weights")
    call = _ARGS.pack(arrays, handle.address, scale)
    return Bound(library.tw_embedding, handle_of(context, call[1]), call, arrays, out, (handle,))
