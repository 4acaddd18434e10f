"""The rules that patch linears, gated MLPs and RMS norms."""

from typing import Any

import torch

from ..._binding._op import Bound
from ...linear import glu, linear
from ...norm import rmsnorm
from .._calls import Module, Tensor, can_replace, context_for
from .._packed import Packed, column_order, handle, same_order
from . import _repeat
from ._swap import Rule, is_bare, is_copy_of

_ACTIVATIONS = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh",
}  # fmt: skip
_LEAST_EPS = 1e-37


def activation_of(module: Module) -> Any:
    """Returns `glu`'s name for the activation of an MLP or of experts, or None if `glu` lacks that
    activation or it is hooked."""
    own = module._modules.get("act_fn")
    if own is None or own._forward_hooks or own._forward_pre_hooks:
        return None
    return _ACTIVATIONS.get(type(own).__name__)


def _fits(shape: Any) -> bool:
    return bool(0 not in shape and max(shape) <= 1 << 20)


def can_multiply(x: Tensor, weight: Tensor, *others: Tensor) -> bool:
    if not can_replace(x, weight, *others):
        return False
    shape = weight.shape
    return bool(x.ndim and x.shape[-1] == shape[-1] and _fits(shape))


def _bind_linear(x: Tensor, weight: Tensor, *bias: Tensor) -> Bound | None:
    if not can_multiply(x, weight, *bias):
        return None
    return linear.bind(x, handle(weight), bias=bias[0] if bias else None)


def multiply(module: Module, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """Returns x W^T + bias, or None if the stock code must run."""
    if type(weight) is Packed and (weight.column_order is not None or weight.tail is not None):
        if not can_multiply(x, weight, *bias):
            return None
        x = x if weight.column_order is None else x.index_select(-1, weight.column_order)
        if weight.tail is not None:
            x, context = x.contiguous(), context_for(module, x)
            parts = [linear(x, handle(part), context=context) for part in (weight, weight.tail)]
            out = torch.cat(parts, -1).index_select(-1, weight.row_order)
            return out + bias[0] if bias else out
    return _repeat.run(_bind_linear, module, x, (weight, *bias))


def _linear(self: Module, input: Tensor) -> Tensor:
    weight, bias, out = self.weight, self.bias, None
    # For dense weights on a GPU, torch makes the same call of cuBLAS with less Python.
    if input.is_cpu or type(weight) is Packed:
        out = multiply(self, input, weight) if bias is None else multiply(self, input, weight, bias)
    return self._stock.forward(self, input) if out is None else out


def _linear_falls_back(module: Module) -> str | None:
    if module.weight.is_cuda and type(module.weight) is not Packed:
        return "on a GPU torch runs dense linears, unless an MLP fuses them"
    return None if _fits(module.weight.shape) else "it is empty or too large"


LINEAR = Rule(
    lambda kind: kind is torch.nn.Linear, lambda module: None, _linear, _linear_falls_back
)


def bare_weight(module: Module) -> Tensor:
    """Returns the weight of a patched linear that has no bias and no hooks, or else None."""
    if not is_bare(module, LINEAR) or module.bias is not None:
        return None
    return module.weight


def _bind_glu(x: Tensor, gate: Tensor, up: Tensor, activation: Any) -> Bound | None:
    if not (activation and can_multiply(x, gate) and can_multiply(x, up)):
        return None
    return glu.bind(x, handle(gate), handle(up), activation=activation)


def _mlp(self: Module, x: Tensor) -> Tensor:
    weights = bare_weight(self.gate_proj), bare_weight(self.up_proj)
    order, other = map(column_order, weights)
    if not same_order(order, other) or (order is not None and not can_multiply(x, weights[0])):
        return self._stock.forward(self, x)
    stored = x if order is None else x.index_select(-1, order)
    inner = _repeat.run(_bind_glu, self, stored, weights, activation_of(self))
    return self._stock.forward(self, x) if inner is None else self.down_proj(inner)


def _mlp_falls_back(mlp: Module) -> str | None:
    if bare_weight(mlp.gate_proj) is None or bare_weight(mlp.up_proj) is None:
        return "its gate_proj or up_proj has a bias, or is hooked or replaced"
    return None


MLP = Rule(
    lambda kind: is_copy_of(kind, "llama.LlamaMLP"),
    lambda mlp: None if activation_of(mlp) else f"its activation is {mlp.act_fn}",
    _mlp,
    _mlp_falls_back,
)


def _bind_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Bound | None:
    if type(weight) is Packed or not (can_multiply(x, weight) and eps > _LEAST_EPS):
        return None
    return rmsnorm.bind(x, weight, eps=eps, weight_offset=offset)


def _norm_rule(matches: Any, eps_name: str, offset: float) -> Rule:
    def forward(self: Module, hidden_states: Tensor) -> Tensor:
        eps = getattr(self, eps_name)
        out = _repeat.run(
            _bind_norm, self, hidden_states, (self.weight,), eps, offset, takes_strides=True
        )
        return self._stock.forward(self, hidden_states) if out is None else out

    def falls_back(norm: Module) -> str | None:
        return None if getattr(norm, eps_name) > _LEAST_EPS else "its epsilon is zero"

    return Rule(matches, lambda norm: None, forward, falls_back)


_PLAIN_NORMS = "llama.LlamaRMSNorm", "olmo_hybrid.OlmoHybridRMSNorm"
NORM = _norm_rule(
    lambda kind: any(is_copy_of(kind, n) for n in _PLAIN_NORMS), "variance_epsilon", 0
)
CENTRED_NORM = _norm_rule(
    lambda kind: is_copy_of(kind, "qwen3_5.Qwen3_5RMSNorm", "_norm"), "eps", 1
)
