"""What the bindings of GDN, KDA and Mamba-2 share."""

from collections.abc import Callable
from typing import Any

from ._binding import _batch
from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, nonzero_float
from ._binding._outputs import TracedOutput, empty_columns, has_axes, traced_columns, traced_like
from ._binding._tensor import Array, shape_of
from .context import Context, handle_of

_BETA_ACTIVATIONS = {None: 0, "sigmoid": 1, "double_sigmoid": 2}


def rule_struct(code: str, encode: Callable[[Any], float]) -> ArgumentStruct:
    """Makes the struct of a delta rule. GDN's and KDA's differ only in the scalar after `scale`,
    which has the `struct` format `code`."""

    def scalars(
        pad_slot: int,
        phase: _batch.Phase,
        scale: float | None,
        own: Any,
        beta_activation: str | None,
        l2norm: bool,
        precise: bool,
    ) -> tuple[Any, ...]:
        return (
            *_batch.scalars(pad_slot, phase),
            nonzero_float("scale", scale),
            encode(own),
            choice("beta_activation", beta_activation, _BETA_ACTIVATIONS),
            choice("l2norm", l2norm, FLAG),
            choice("precise", precise, FLAG),
        )

    tensors = "q", "k", "v", "g", "beta", "state", "out", "a_log", "dt_bias", *_batch.TENSORS
    return ArgumentStruct(tensors, {"state", "out"}, f"{_batch.SCALARS}f{code}i??", scalars)


def bind_batch(
    function: Any,
    struct: ArgumentStruct,
    arrays: list[Array],
    options: tuple[Any, ...],
    out: Array,
    context: Context | None,
    batch: _batch.Batch,
) -> Bound:
    """Packs a call. The batch's arrays follow `arrays`, and its scalars precede `options`."""
    call = struct.pack(arrays, *_batch.add_arrays(arrays, batch), *options)
    return Bound(function, handle_of(context, call[1]), call, arrays, out)


def form_op(bind: Callable[..., Bound], name: str, summary: str, like: str) -> Any:
    """Makes the prefill or the decode op of a rule, whose output is like the argument `like`."""
    bind.__name__ = bind.__qualname__ = name
    bind.__doc__ = f"{summary}\n\n        {bind.__doc__}"
    return op(output=traced_like(like), writes=("state",), indices=_batch.TENSORS)(bind)


def empty_layer_output(name: str, x: Array, state: Array) -> Array:
    """A layer's output has the rows and the dtype of its input, and the columns of its heads."""
    _, heads, value_dim, *_ = *shape_of("state", state), 0, 0, 0
    return empty_columns(name, x, heads * value_dim)


def traced_layer_output(name: str) -> TracedOutput:
    def output(given: dict[str, Any]) -> Array:
        if not has_axes(given.get("state"), 3):
            return None
        _, heads, value_dim, *_ = given["state"].shape
        return traced_columns(given[name], heads * value_dim)

    return output
