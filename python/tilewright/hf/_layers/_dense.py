"""The rules that patch linears, gated MLPs and RMS norms."""

from collections.abc import Callable
from typing import Any

import torch

from ..._binding._op import Bound
from ...linear import glu, linear
from ...norm import rmsnorm
from .._calls import NO_GPU_KERNEL, Module, Tensor, can_replace, context_for
from .._packed import Packed, column_order, handle, same_order
from . import _repeat
from ._swap import Rule, is_bare, is_copy_of

_ACTIVATIONS = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh",
}  # fmt: skip
_LEAST_EPS = 1e-37


def activation_of(module: Module, name: str = "act_fn", known: Any = _ACTIVATIONS) -> Any:
    """Returns `glu`'s name for the activation of an MLP or of experts, or None if `glu` lacks that
    activation or it is hooked."""
    own = module._modules.get(name)
    if own is None or own._forward_hooks or own._forward_pre_hooks:
        return None
    return known.get(type(own).__name__)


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


def late_clamp(module: Module) -> dict[str, Any] | None:
    """Returns the gating of Ling's MLP or experts as keywords of `glu`, or None if `glu` lacks
    it."""
    if activation_of(module) != "silu":
        return None
    if module.limit is None:
        return {"activation": "silu"}
    gating = {"activation": "silu_late_clamp", "limit": module.limit}
    return gating if is_positive(module.limit) else None


def is_positive(number: Any) -> bool:
    """Returns whether a setting is a positive number in float32."""
    return isinstance(number, int | float) and 1e-37 < number < 1e38


def _bind_glu(x: Tensor, *rest: Any) -> Bound | None:
    *weights, gating = rest
    if not all(can_multiply(x, weight) for weight in weights):
        return None
    gate, up, *_ = *map(handle, weights), None
    return glu.bind(x, gate, up, **dict(gating))


def _mlp_rule(
    original: str,
    gating_of: Callable[[Module], dict[str, Any] | None],
    inputs: tuple[str, ...] = ("gate_proj", "up_proj"),
    output: str = "down_proj",
) -> Rule:
    """`gating_of` gives `glu`'s keywords. A single input linear has up's rows after the gate's."""

    def forward(self: Module, *args: Tensor, **named: Tensor) -> Tensor:
        (x,) = *args, *named.values()  # Its name differs between the classes.
        weights, gating = tuple(bare_weight(getattr(self, n)) for n in inputs), gating_of(self)
        order, other = column_order(weights[0]), column_order(weights[-1])
        if not gating or not same_order(order, other) or _misfit(weights, gating, x):
            return self._stock.forward(self, x)
        if order is not None and not can_multiply(x, weights[0]):
            return self._stock.forward(self, x)
        stored = x if order is None else x.index_select(-1, order)
        inner = _repeat.run(_bind_glu, self, stored, weights, tuple(gating.items()))
        return self._stock.forward(self, x) if inner is None else getattr(self, output)(inner)

    def obstacle(mlp: Module) -> str | None:
        own = mlp._modules.get("act_fn", mlp._modules.get("activation"))
        clamp = f", clamped at {mlp.limit}" if getattr(mlp, "limit", None) is not None else ""
        return None if gating_of(mlp) else f"its activation is {own}{clamp}"

    def falls_back(mlp: Module) -> str | None:
        weights = tuple(bare_weight(getattr(mlp, name)) for name in inputs)
        if any(weight is None for weight in weights):
            return f"its {' or '.join(inputs)} has a bias, or is hooked or replaced"
        return _misfit(weights, gating_of(mlp) or {}, weights[0])

    return Rule(lambda kind: is_copy_of(kind, original), obstacle, forward, falls_back)


def _misfit(weights: tuple[Tensor, ...], gating: dict[str, Any], x: Tensor) -> str | None:
    if "limit" in gating and not x.is_cpu:
        return NO_GPU_KERNEL
    if any(type(weight) is Packed and weight.tail is not None for weight in weights):
        return "its rows are in several formats"
    return None


def _plain_gating(mlp: Module, name: str = "act_fn") -> dict[str, Any] | None:
    activation = activation_of(mlp, name)
    return {"activation": activation} if activation else None


MLP = _mlp_rule("llama.LlamaMLP", _plain_gating)
CLAMPED_MLP = _mlp_rule("bailing_hybrid.BailingHybridMLP", late_clamp)
JOINED_MLP = _mlp_rule(
    "granitemoeshared.GraniteMoeSharedMLP",
    lambda mlp: _plain_gating(mlp, "activation"),
    ("input_linear",),
    "output_linear",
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


_PLAIN_NORMS = "llama.LlamaRMSNorm", "olmo_hybrid.OlmoHybridRMSNorm", "helium.HeliumRMSNorm"
NORM = _norm_rule(
    lambda kind: any(is_copy_of(kind, n) for n in _PLAIN_NORMS), "variance_epsilon", 0
)
CENTRED_NORM = _norm_rule(
    lambda kind: is_copy_of(kind, "qwen3_5.Qwen3_5RMSNorm", "_norm"), "eps", 1
)
