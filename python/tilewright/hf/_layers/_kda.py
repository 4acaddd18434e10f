"""The KDA layers of Kimi Linear."""

from typing import Any

import torch

from ...kda import kda_layer
from .._calls import Module, Tensor
from ._recurrent import Mixer, Shapes, Step, rule_of


def _shapes(m: Module) -> Shapes:
    return (m.conv_dim, m.conv_kernel_size), (m.num_heads, m.head_dim, m.head_dim)


def _project(m: Module, x: Tensor, mask: Tensor, own: Any) -> tuple[Tensor, Step]:
    gate = m.forget_gate
    qkv = torch.cat([m.q_proj(x), m.k_proj(x), m.v_proj(x)], -1)
    projections = qkv, m.g_b_proj(m.g_a_proj(x)), m.b_proj(x), gate.f_b_proj(gate.f_a_proj(x))
    qkv, z, b, f = [each.flatten(0, 1) for each in projections]

    def step(window: Tensor, state: Tensor, **batch: Any) -> Tensor:
        weights = {"conv_weight": m.conv1d.weight[:, 0], "conv_bias": m.conv1d.bias}
        weights |= {"a_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias}
        weights |= {"norm_weight": m.o_norm.weight, "eps": m.o_norm.variance_epsilon}
        return kda_layer(qkv, z, b, f, window, state, **weights, **batch)

    return qkv, step


def _odd_setting(m: Module) -> str | None:
    activation = getattr(m.o_norm, "activation", "sigmoid")
    return None if activation == "sigmoid" else f"its norm's gate is {activation}"


_FUSED = {"o_norm": "RMSNormGated", "forget_gate": "ForgetGate"}
_MIXER = Mixer(_FUSED, _shapes, _project, "o_proj", cpu_only=True, odd_setting=_odd_setting)
RULE = rule_of({"KimiLinearDeltaAttention": _MIXER})
