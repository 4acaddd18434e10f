"""The KDA layers of Kimi Linear and Ling 3."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...kda import kda_layer
from .._calls import Module, Tensor
from ._recurrent import Mixer, Shapes, Step, rule_of

Gates = Callable[[Module, Tensor], tuple[Tensor, Tensor]]
# Each class's projections to the output gate and to the raw decays.
_GATES: dict[str, Gates] = {
    "KimiLinearDeltaAttention": lambda m, x: (
        m.g_b_proj(m.g_a_proj(x)),
        m.forget_gate.f_b_proj(m.forget_gate.f_a_proj(x)),
    ),
    "BailingHybridDeltaAttention": lambda m, x: (m.g_proj(x), m.forget_gate.f_proj(x)),
}


def _shapes(m: Module) -> Shapes:
    return (m.conv_dim, m.conv_kernel_size), (m.num_heads, m.head_dim, m.head_dim)


def _lower_bound(m: Module) -> float | None:
    return m.forget_gate.lower_bound if getattr(m.forget_gate, "safe_gate", False) else None


def _project(gates: Gates, m: Module, x: Tensor, mask: Tensor, own: Any) -> tuple[Tensor, Step]:
    gate = m.forget_gate
    qkv = torch.cat([m.q_proj(x), m.k_proj(x), m.v_proj(x)], -1)
    qkv, b, z, f = [each.flatten(0, 1) for each in (qkv, m.b_proj(x), *gates(m, x))]

    def step(window: Tensor, state: Tensor, **batch: Any) -> Tensor:
        weights = {"conv_weight": m.conv1d.weight[:, 0], "conv_bias": m.conv1d.bias}
        weights |= {"a_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias}
        weights |= {"norm_weight": m.o_norm.weight, "eps": m.o_norm.variance_epsilon}
        weights["lower_bound"] = _lower_bound(m)
        return kda_layer(qkv, z, b, f, window, state, **weights, **batch)

    return qkv, step


def _odd_setting(m: Module) -> str | None:
    bound = _lower_bound(m)
    if getattr(m.forget_gate, "safe_gate", False) and not -math.inf < (bound or 0) < 0:
        return f"its decay's lower bound is {bound}"
    activation = getattr(m.o_norm, "activation", "sigmoid")
    return None if activation == "sigmoid" else f"its norm's gate is {activation}"


_FUSED = {"o_norm": "RMSNormGated", "forget_gate": "ForgetGate"}
_mixer = partial(Mixer, _FUSED, _shapes, output="o_proj", cpu_only=True, odd_setting=_odd_setting)
RULE = rule_of({name: _mixer(partial(_project, gates)) for name, gates in _GATES.items()})
