"""The activation of `glu` and of `Experts`, as the fields of a tw_gating."""

from typing import Any, Literal, get_args

from ._binding._op import choice, finite_float, nonzero_float

Activation = Literal["silu", "gelu", "gelu_tanh", "silu_late_clamp", "situ", "relu2"]
_CODES = {name: code for code, name in enumerate(get_args(Activation))}
SWIGLU = "silu", None, None, 0.0, None, None


def gating_scalars(
    activation: str,
    limit: float | None,
    alpha: float | None,
    up_offset: float,
    gate_cap: float | None,
    up_cap: float | None,
) -> tuple[Any, ...]:
    return (
        choice("activation", activation, _CODES),
        nonzero_float("limit", limit),
        nonzero_float("alpha", alpha),
        finite_float("up_offset", up_offset),
        nonzero_float("gate_cap", gate_cap),
        nonzero_float("up_cap", up_cap),
    )
