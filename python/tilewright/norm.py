"""RMS norm, plain, gated or after a residual add, and attention's output gate."""

from typing import Literal

from ._binding._dispatch import op
from ._binding._op import ArgumentStruct, Bound, choice, finite_float, nonzero_float
from ._binding._outputs import empty_like, traced_like
from ._binding._tensor import Array
from ._library import library
from .context import Context, handle_of

GateActivation = Literal["silu", "sigmoid"]
GATE_ACTIVATIONS = {"silu": 0, "sigmoid": 1}


def _norm_scalars(eps: float, weight_offset: float) -> tuple[float, float]:
    return nonzero_float("eps", eps), finite_float("weight_offset", weight_offset)


_ARGS = ArgumentStruct(("x", "weight", "out"), {"out"}, "ff", _norm_scalars)


@op(output=traced_like("x"))
def rmsnorm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns (weight + weight_offset) * x / sqrt(mean(x ** 2) + eps), over the last axis.

    Args:
        x: [..., D]
        weight: [D]
        weight_offset: 1 for Qwen3.5 and Gemma, whose weights are centred on zero.
        out: Where to write, which may be `x`. By default a new array like `x`.
    """
    if out is None:
        out = empty_like("x", x)
    arrays = [x, weight, out]
    call = _ARGS.pack(arrays, eps, weight_offset)
    return Bound(library.tw_rmsnorm, handle_of(context, call[1]), call, arrays, out)


_ADD_ARGS = ArgumentStruct(
    ("x", "residual", "weight", "out"), {"residual", "out"}, "ff", _norm_scalars
)


@op(output=traced_like("x"), writes=("residual",))
def add_rmsnorm(
    x: Array,
    residual: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Adds x to `residual` in place, and returns the `rmsnorm` of what it has stored there.

    Args:
        x, residual: [..., D]
        weight, eps, weight_offset: As in `rmsnorm`.
        out: Where to write, which may be `x`. By default a new array like `x`.
    """
    if out is None:
        out = empty_like("x", x)
    arrays = [x, residual, weight, out]
    call = _ADD_ARGS.pack(arrays, eps, weight_offset)
    return Bound(library.tw_add_rmsnorm, handle_of(context, call[1]), call, arrays, out)


_GATED_ARGS = ArgumentStruct(
    ("x", "gate", "weight", "out"),
    {"out"},
    "fi",
    lambda eps, activation: (
        nonzero_float("eps", eps),
        choice("activation", activation, GATE_ACTIVATIONS),
    ),
)


@op(output=traced_like("x"))
def gated_rmsnorm(
    x: Array,
    gate: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    activation: GateActivation = "silu",
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns weight * x / sqrt(mean(x ** 2) + eps) * activation(gate), over the last axis.

    Args:
        x, gate: [..., D]
        weight: [D]
        out: Where to write, which may be `x`. By default a new array like `x`.
    """
    if out is None:
        out = empty_like("x", x)
    arrays = [x, gate, weight, out]
    call = _GATED_ARGS.pack(arrays, eps, activation)
    return Bound(library.tw_gated_rmsnorm, handle_of(context, call[1]), call, arrays, out)


_OUTPUT_GATE_ARGS = ArgumentStruct(
    ("x", "gate", "out"),
    {"out"},
    "?",
    lambda activation: (choice("activation", activation, {"sigmoid": False, "silu": True}),),
)


@op(output=traced_like("x"))
def output_gate(
    x: Array,
    gate: Array,
    *,
    activation: GateActivation = "sigmoid",
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns x * activation(gate), as after attention in Qwen3-Next and Qwen3.5.

    Args:
        x, gate: [..., D]. The gate may be a strided view of the q projection.
        out: Where to write, which may be `x`. By default a new array like `x`.
    """
    if out is None:
        out = empty_like("x", x)
    arrays = [x, gate, out]
    call = _OUTPUT_GATE_ARGS.pack(arrays, activation)
    return Bound(library.tw_output_gate, handle_of(context, call[1]), call, arrays, out)
