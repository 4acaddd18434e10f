"""Linears, gated MLPs and RMS norms."""

from typing import Any

import torch

from .._op import Bound
from ..linear import glu, linear
from ..norm import rmsnorm
from . import _repeat
from ._calls import Module, Tensor, can_replace, context_for
from ._packed import Packed, handle
from ._swap import Rule, is_bare, is_copy_of

_ACTIVATIONS = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh",
}  # fmt: skip


def activation_of(module: Module) -> Any:
    """Of an MLP or of experts, as `glu` names it. None if it has no such name, or is hooked."""
    own = module._modules.get("act_fn")
    if own is None or own._forward_hooks or own._forward_pre_hooks:
        return None
    return _ACTIVATIONS.get(type(own).__name__)


def can_multiply(x: Tensor, weight: Tensor, *others: Tensor) -> bool:
    if not can_replace(x, weight, *others):
        return False
    shape = weight.shape
    return bool(x.ndim and x.shape[-1] == shape[-1] and 0 not in shape and max(shape) <= 1 << 20)


def _bind_linear(x: Tensor, weight: Tensor, *bias: Tensor) -> Bound | None:
    if not can_multiply(x, weight, *bias):
        return None
    return linear.bind(x, handle(weight), bias=bias[0] if bias else None)


def multiply(module: Module, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """None if the stock code must run."""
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


LINEAR = Rule(lambda kind: kind is torch.nn.Linear, lambda module: None, _linear)


def bare_weight(module: Module) -> Tensor:
    """That of a linear whose call is only a product, or else None."""
    if not is_bare(module, LINEAR) or module.bias is not None:
        return None
    return module.weight


def _bind_glu(x: Tensor, gate: Tensor, up: Tensor, activation: Any) -> Bound | None:
    if not (activation and can_multiply(x, gate) and can_multiply(x, up)):
        return None
    return glu.bind(x, handle(gate), handle(up), activation=activation)


def _mlp(self: Module, x: Tensor) -> Tensor:
    weights = bare_weight(self.gate_proj), bare_weight(self.up_proj)
    inner = _repeat.run(_bind_glu, self, x, weights, activation_of(self))
    return self._stock.forward(self, x) if inner is None else self.down_proj(inner)


MLP = Rule(
    lambda kind: is_copy_of(kind, "llama.LlamaMLP"),
    lambda mlp: None if activation_of(mlp) else f"its activation is {mlp.act_fn}",
    _mlp,
)


def _bind_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Bound | None:
    if type(weight) is Packed or not (can_multiply(x, weight) and eps > 1e-37):
        return None
    return rmsnorm.bind(x, weight, eps=eps, weight_offset=offset)


def _norm_rule(matches: Any, eps_name: str, offset: float) -> Rule:
    def forward(self: Module, hidden_states: Tensor) -> Tensor:
        eps = getattr(self, eps_name)
        out = _repeat.run(
            _bind_norm, self, hidden_states, (self.weight,), eps, offset, takes_strides=True
        )
        return self._stock.forward(self, hidden_states) if out is None else out

    return Rule(matches, lambda norm: None, forward)


_PLAIN_NORMS = "llama.LlamaRMSNorm", "olmo_hybrid.OlmoHybridRMSNorm"
NORM = _norm_rule(
    lambda kind: any(is_copy_of(kind, n) for n in _PLAIN_NORMS), "variance_epsilon", 0
)
CENTRED_NORM = _norm_rule(
    lambda kind: is_copy_of(kind, "qwen3_5.Qwen3_5RMSNorm", "_norm"), "eps", 1
)
