"""Linears, gated MLPs and RMS norms."""

from typing import Any

import torch

from ..context import Context
from ..linear import glu, linear
from ..norm import rmsnorm
from ._calls import Module, Tensor, can_replace, context_for
from ._packed import Packed, handle
from ._swap import Rule, is_bare, is_copy_of

_ACTIVATIONS = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh",
}  # fmt: skip
_WEIGHT_TYPES = (torch.nn.Parameter, Packed)


def activation_of(module: Module) -> Any:
    """Of an MLP or of experts, as `glu` names it. None if it has no such name, or is hooked."""
    own = module._modules.get("act_fn")
    if own is None or own._forward_hooks or own._forward_pre_hooks:
        return None
    return _ACTIVATIONS.get(type(own).__name__)


def can_multiply(x: Tensor, weight: Tensor, *others: Tensor) -> bool:
    if type(weight) not in _WEIGHT_TYPES or not can_replace(x, weight, *others):
        return False
    shape = weight.shape
    return bool(x.ndim and x.shape[-1] == shape[-1] and 0 not in shape and max(shape) <= 1 << 20)


def multiply(x: Tensor, weight: Tensor, context: Context | None, bias: Tensor = None) -> Tensor:
    if type(weight) is not Packed:
        return linear.bind(x.contiguous(), handle(weight), bias=bias, context=context)()
    x = x.contiguous() if weight.column_order is None else x.index_select(-1, weight.column_order)
    if weight.tail is None:
        return linear.bind(x, handle(weight), bias=bias, context=context)()
    parts = [linear(x, handle(part), context=context) for part in (weight, weight.tail)]
    out = torch.cat(parts, -1).index_select(-1, weight.row_order)
    return out if bias is None else out + bias


def _linear(self: Module, input: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    # For dense weights on a GPU, torch makes the same call of cuBLAS with less Python.
    if input.is_cpu or type(weight) is Packed:  # noqa: SIM102
        if can_multiply(input, weight) if bias is None else can_multiply(input, weight, bias):
            return multiply(input, weight, context_for(self, input), bias)
    return self._stock.forward(self, input)


LINEAR = Rule(lambda kind: kind is torch.nn.Linear, lambda module: None, _linear)


def bare_weight(module: Module) -> Tensor:
    """That of a linear whose call is only a product, or else None."""
    if not is_bare(module, LINEAR) or module.bias is not None:
        return None
    return module.weight


def _mlp(self: Module, x: Tensor) -> Tensor:
    gate, up, activation = (
        bare_weight(self.gate_proj),
        bare_weight(self.up_proj),
        activation_of(self),
    )
    if (
        gate is None
        or up is None
        or not (activation and can_multiply(x, gate) and can_multiply(x, up))
    ):
        return self._stock.forward(self, x)
    options = {"activation": activation, "context": context_for(self, x)}
    return self.down_proj(glu.bind(x.contiguous(), handle(gate), handle(up), **options)())


MLP = Rule(
    lambda kind: is_copy_of(kind, "llama.LlamaMLP"),
    lambda mlp: None if activation_of(mlp) else f"its activation is {mlp.act_fn}",
    _mlp,
)


def _norm_rule(matches: Any, eps_name: str, offset: float) -> Rule:
    def forward(self: Module, hidden_states: Tensor) -> Tensor:
        x, weight, eps = hidden_states, self.weight, getattr(self, eps_name)
        if type(weight) is torch.nn.Parameter and can_multiply(x, weight) and eps > 1e-37:
            return rmsnorm.bind(
                x, weight, eps=eps, weight_offset=offset, context=context_for(self, x)
            )()
        return self._stock.forward(self, x)

    return Rule(matches, lambda norm: None, forward)


_PLAIN_NORMS = "llama.LlamaRMSNorm", "olmo_hybrid.OlmoHybridRMSNorm"
NORM = _norm_rule(
    lambda kind: any(is_copy_of(kind, n) for n in _PLAIN_NORMS), "variance_epsilon", 0
)
CENTRED_NORM = _norm_rule(
    lambda kind: is_copy_of(kind, "qwen3_5.Qwen3_5RMSNorm", "_norm"), "eps", 1
)
