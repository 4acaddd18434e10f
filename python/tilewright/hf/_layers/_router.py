"""The rule that patches the routers of experts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ...linear import linear
from ...moe import MAX_EXPERTS, MAX_TOP_K, moe_route
from .._calls import DTYPES, Module, Tensor, context_for, has_backend, is_ordinary
from .._packed import Packed, handle
from ._dense import is_positive, multiply
from ._swap import Rule, is_copy_of, stock_class

_MOST_GROUPS = 64
_GRANITE = "granitemoe.GraniteMoeTopKRouter"


@dataclass(frozen=True)
class _Routing:
    options: Callable[[Module], dict[str, Any]] = lambda router: {}  # Keywords of `moe_route`.
    has_bias: bool = False
    flattens: bool = True  # Whether it takes inputs of any rank.
    # Which results are float32 whatever the input is.
    wide_product: bool = False
    wide_logits: bool = False
    wide_weights: bool = False
    is_recorded: bool = False  # Whether a program can stand for it.


def _renormalize(router: Module) -> dict[str, Any]:
    return {"renormalize": bool(router.norm_topk_prob)}


def _grouped_sigmoid(router: Module) -> dict[str, Any]:
    options = {"scoring": "sigmoid", "bias": router.e_score_correction_bias}
    options |= {"groups": router.num_group, "top_groups": router.topk_group}
    return options | {"scale": router.routed_scaling_factor} | _renormalize(router)


# A softmax over the chosen logits equals a renormalised softmax over all of them.
_ROUTINGS = {
    "qwen3_5_moe.Qwen3_5MoeTopKRouter": _Routing(is_recorded=True),
    "qwen3_moe.Qwen3MoeTopKRouter": _Routing(_renormalize, is_recorded=True),
    "mixtral.MixtralTopKRouter": _Routing(wide_weights=True, is_recorded=True),
    "deepseek_v3.DeepseekV3TopkRouter": _Routing(
        _grouped_sigmoid, wide_product=True, wide_weights=True
    ),
    "gpt_oss.GptOssTopKRouter": _Routing(has_bias=True, flattens=False),
    _GRANITE: _Routing(flattens=False, wide_logits=True),
    "lara_mini.LaraMiniTopKRouter": _Routing(_renormalize, wide_product=True),
}


@functools.cache
def _routing_of(kind: type) -> Any:
    return next((own for name, own in _ROUTINGS.items() if is_copy_of(kind, name)), None)


def recorded_options(router: Module) -> dict[str, Any] | None:
    """Returns the keywords of `moe_route` in a program, or None if a program cannot route so."""
    routing = _routing_of(stock_class(router))
    return routing.options(router) if routing.is_recorded else None


@functools.cache
def _gives_ids_first(kind: Any) -> bool:
    """Granite's router returns its results backwards in older versions of transformers."""
    if not is_copy_of(kind, _GRANITE):
        return False
    one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    return not kind.forward(SimpleNamespace(weight=one, top_k=1), one)[0].is_floating_point()


def _wide_product(router: Module, x: Tensor) -> Tensor:
    """Returns float32 logits, or None. The weights are often float32 in a 16-bit model."""
    weight = router.weight
    if not (x.numel() and has_backend(x.device)) or weight.device != x.device:
        return None
    if not x.is_cpu or type(weight) is Packed or weight.dtype not in DTYPES:
        return torch.nn.functional.linear(x.float(), weight.float())
    out = x.new_empty((len(x), len(weight)), dtype=torch.float32)
    return linear(x, handle(weight), out=out, context=context_for(router, x))


def _route(self: Module, hidden_states: Tensor) -> Any:
    if not is_ordinary(hidden_states, (self.weight,)) or _obstacle(self):
        return self._stock.forward(self, hidden_states)
    routing, x = _routing_of(self._stock), hidden_states
    if routing.flattens:
        x = x.reshape(-1, self.hidden_dim)
    if x.ndim != 2:
        logits = None
    elif routing.wide_product:
        logits = _wide_product(self, x)
    else:
        logits = multiply(self, x, self.weight, *([self.bias] if routing.has_bias else []))
    if logits is None:
        return self._stock.forward(self, hidden_states)
    shape, context = (len(x), self.top_k), context_for(self, x)
    ids = x.new_empty(shape, dtype=torch.int64)
    weights = x.new_empty(shape, dtype=torch.float32 if routing.wide_weights else x.dtype)
    moe_route(logits, self.top_k, **routing.options(self), out=(ids, weights), context=context)
    results = logits.float() if routing.wide_logits else logits, weights, ids
    return results[::-1] if _gives_ids_first(self._stock) else results


def _groups_obstacle(router: Module) -> str | None:
    groups, chosen, experts = router.num_group or 0, router.topk_group or 0, len(router.weight)
    fits = 1 <= chosen <= groups <= min(_MOST_GROUPS, experts // 2) and experts % groups == 0
    if not fits or experts // groups * chosen < router.top_k:
        return f"it takes {router.top_k} of {experts} experts from {chosen} of {groups} groups"
    if router.e_score_correction_bias.dtype not in DTYPES:
        return f"its correction is {router.e_score_correction_bias.dtype}"
    scale = router.routed_scaling_factor
    return None if is_positive(scale) else f"it scales its weights by {scale}"


def _obstacle(router: Module) -> str | None:
    routing = _routing_of(stock_class(router))
    if routing is None:
        return "its way of routing is not a known one"
    if router.top_k > MAX_TOP_K or len(router.weight) > MAX_EXPERTS:
        return "it has or chooses too many experts"
    return _groups_obstacle(router) if routing.options is _grouped_sigmoid else None


RULE = Rule(lambda kind: kind.__name__.endswith("Router"), _obstacle, _route)
