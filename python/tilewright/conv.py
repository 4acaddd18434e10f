"""Depthwise causal convolution."""

from typing import TYPE_CHECKING, Literal

from ._binding import _batch
from ._binding._dispatch import op
from ._binding._op import ArgumentStruct, Bound, choice
from ._binding._outputs import empty_like, traced_like
from ._binding._tensor import Array
from ._library import library
from .context import Context, handle_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ARGS = ArgumentStruct(
    ("x", "weight", "state", "out", "bias", *_batch.TENSORS),
    {"state", "out"},
    _batch.SCALARS + "i",
    lambda pad_slot, phase, activation: (
        *_batch.scalars(pad_slot, phase),
        choice("activation", activation, {"silu": 0, None: 1}),
    ),
)


@op(output=traced_like("x"), writes=("state",), indices=_batch.TENSORS)
def causal_conv1d(
    x: Array,
    weight: Array,
    state: Array,
    *,
    bias: Array | None = None,
    activation: Literal["silu"] | None = "silu",
    out: Array | None = None,
    context: Context | None = None,
    **batch: "Unpack[_batch.Batch]",
) -> Bound:
    """Applies a depthwise causal convolution to packed sequences, updates `state` in place and
    returns the output [T, C].

    Args:
        x: [T, C]. By default all the tokens are one sequence.
        weight: [C, W]. The last tap multiplies the newest input.
        state: [slots, C, L], the last L >= W - 1 inputs, newest last.
        bias: [C]
        activation: "silu", or None for no activation.
        out: By default a new array like `x`. It may not be `x`.
        batch: cu_seqlens, slots and the other keywords of `Batch`.
    """
    if out is None:
        out = empty_like("x", x)
    arrays = [x, weight, state, out, bias]
    call = _ARGS.pack(arrays, *_batch.add_arrays(arrays, batch), activation)
    return Bound(library.tw_causal_conv1d, handle_of(context, call[1]), call, arrays, out)
