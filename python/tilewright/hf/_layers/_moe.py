"""The rules that patch routers, experts, and the block that adds a shared expert to them."""

from typing import Any

import torch
from transformers.integrations import moe as stock_moe

from ...linear import linear
from ...moe import MAX_EXPERTS, MAX_TOP_K, moe, moe_route
from ...split import SplitExperts
from ...weights import Experts
from .._calls import Module, Tensor, can_replace, context_for
from .._packed import Packed, column_order, handle
from ._dense import MLP, activation_of, bare_weight, can_multiply, multiply
from ._split import experts_of, split_of
from ._swap import Rule, is_bare, is_copy_of, stock_class

_ROUTERS = (
    "qwen3_5_moe.Qwen3_5MoeTopKRouter",
    "qwen3_moe.Qwen3MoeTopKRouter",
    "mixtral.MixtralTopKRouter",
)
_STOCK_FUNCTIONS = {
    function for name, function in vars(stock_moe).items() if name.endswith("_experts_forward")
}


def renormalizes(router: Module) -> bool:
    return not is_copy_of(router._stock, _ROUTERS[1]) or bool(router.norm_topk_prob)


def _route(self: Module, hidden_states: Tensor) -> Any:
    x = hidden_states.reshape(-1, self.hidden_dim)
    logits = multiply(self, x, self.weight)
    if logits is None:
        return self._stock.forward(self, hidden_states)
    context = context_for(self, x)
    shape, wide = (len(x), self.top_k), is_copy_of(self._stock, _ROUTERS[2])
    ids = x.new_empty(shape, dtype=torch.int64)
    weights = x.new_empty(shape, dtype=torch.float32 if wide else x.dtype)
    renormalize = renormalizes(self)
    moe_route(logits, self.top_k, renormalize=renormalize, out=(ids, weights), context=context)
    return logits, weights, ids


def _router_obstacle(router: Module) -> str | None:
    if not any(is_copy_of(stock_class(router), known) for known in _ROUTERS):
        return "its way of routing is not a known one"
    if router.top_k > MAX_TOP_K or len(router.weight) > MAX_EXPERTS:
        return "it has or chooses too many experts"
    return None


ROUTER = Rule(lambda kind: kind.__name__.endswith("Router"), _router_obstacle, _route)


def foreign_function(module: Module) -> str | None:
    """Returns a reason if the experts' implementation is not one of transformers' own. Those all
    compute the same result, but another may compute anything."""
    name = module.config._experts_implementation
    function = stock_moe.ALL_EXPERTS_FUNCTIONS.get(name)
    if function is None or function in _STOCK_FUNCTIONS:
        return None
    return f"its experts implementation {name} is not transformers' own"


def _runnable(module: Module, x: Tensor) -> Experts | SplitExperts | None:
    if torch.compiler.is_compiling() or x.ndim != 2 or fusion_obstacle(module):
        return None
    if foreign_function(module):
        return None
    weights = module.gate_up_proj, module.down_proj
    if (own := split_of(module)) and x.device == own.device:
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        return own.experts if can_replace(x) and not trains else None
    return experts_of(module) if can_multiply(x, *weights) else None


def _can_loop(module: Module) -> bool:
    """Returns whether `_loop` can run the experts. Their own code would dequantise them all."""
    stacks = (module._parameters.get(name) for name in ("gate_up_proj", "down_proj"))
    is_transposed = getattr(module, "is_transposed", None)
    fits = all(type(stack) is Packed and stack.transposed == is_transposed for stack in stacks)
    return fits and not _structure_obstacle(module)


def _multiply_by_expert(module: Module, name: str, number: int, x: Tensor) -> Tensor:
    stack, outs = getattr(module, name), []
    for part in (stack,) if stack.tail is None else (stack, stack.tail):
        weight = part.expert(number)
        stored = x if weight.column_order is None else x.index_select(-1, weight.column_order)
        outs.append(linear(stored, handle(weight), context=context_for(module, x)))
    out = torch.cat(outs, -1)
    return out + getattr(module, f"{name}_bias")[number] if module.has_bias else out


def _loop(module: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Runs quantised experts that `moe` cannot, one at a time, with the model's own activation."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for number in ids.unique().tolist():
        tokens, places = torch.where(ids == number)
        inner = module._apply_gate(_multiply_by_expert(module, "gate_up_proj", number, x[tokens]))
        part = _multiply_by_expert(module, "down_proj", number, inner)
        out.index_add_(0, tokens, part.float() * weights[tokens, places, None])
    return out.to(x.dtype)


def _experts(
    self: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    trains = torch.is_grad_enabled() and weights.requires_grad
    if not trains and ids.shape[-1] <= MAX_TOP_K and (experts := _runnable(self, x)):
        return moe(x, experts, ids, weights, context=context_for(self, x))
    loops = not trains and x.ndim == 2 and _can_loop(self) and not foreign_function(self)
    if loops and can_replace(x, *self.parameters()):
        return _loop(self, x, ids, weights)
    there = (given.to(self.down_proj.device) for given in (x, ids, weights))
    return self._stock.forward(self, *there).to(x.device)


def _structure_obstacle(module: Module) -> str | None:
    if getattr(module, "_is_expert_parallel", False):
        return "it holds only one process's share of the experts"
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    return None


def fusion_obstacle(module: Module) -> str | None:
    """Returns why `moe` cannot run the experts, or None."""
    layout = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    if any(getattr(module, name, None) != value for name, value in layout.items()):
        return "its weights are not gate_up_proj [E, 2 I, H] and down_proj [E, H, I] alone"
    if obstacle := _structure_obstacle(module):
        return obstacle
    gate, down = module.gate_up_proj, module.down_proj
    if any(column_order(part) is not None for part in (gate, getattr(gate, "tail", None), down)):
        return "each expert has its columns in an order of its own"
    if module._apply_gate.__name__ != "_default_apply_gate" or activation_of(module) != "silu":
        return "its activation is not SwiGLU"
    return "it has too many experts" if len(module.down_proj) > MAX_EXPERTS else None


EXPERTS = Rule(
    lambda kind: hasattr(kind, "_apply_gate"),
    lambda module: None if _can_loop(module) else fusion_obstacle(module),
    _experts,
    foreign_function,
)


def _shared_parts(block: Module) -> list[Tensor] | None:
    """Returns the shared expert's gate, up and down weights and the weight of its sigmoid gate, or
    None if they cannot be fused."""
    mlp = block.shared_expert
    if not is_bare(mlp, MLP) or activation_of(mlp) != "silu":
        return None
    linears = mlp.gate_proj, mlp.up_proj, mlp.down_proj, block.shared_expert_gate
    parts = [bare_weight(linear) for linear in linears]
    if (
        any(part is None or column_order(part) is not None for part in parts)
        or type(parts[3]) is Packed
    ):
        return None
    return parts


def _block(self: Module, hidden_states: Tensor) -> Tensor:
    x = hidden_states.view(-1, hidden_states.shape[-1])
    experts = is_bare(self.experts, EXPERTS) and _runnable(self.experts, x)
    shared = experts and _shared_parts(self)
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.gate.parameters())
    fuses = shared and can_multiply(x, *shared) and self.gate.top_k <= MAX_TOP_K
    if not experts or not shared or not fuses or trains:
        return self._stock.forward(self, hidden_states)
    _, weights, ids = self.gate(x)
    options = {"shared": Experts(*map(handle, shared[:3])), "shared_gate": shared[3]}
    out = moe(x, experts, ids, weights, **options, context=context_for(self, x))
    return out.view(hidden_states.shape)


def _block_falls_back(block: Module) -> str | None:
    if not is_bare(block.experts, EXPERTS) or foreign_function(block.experts):
        return "its experts are left, hooked or replaced"
    if fusion_obstacle(block.experts):
        return "its experts run one at a time"
    if _shared_parts(block) is None:
        return "its shared expert is left, hooked, replaced or permuted"
    return "it chooses too many experts" if block.gate.top_k > MAX_TOP_K else None


BLOCK = Rule(
    lambda kind: is_copy_of(kind, "qwen3_5_moe.Qwen3_5MoeSparseMoeBlock"),
    lambda block: None,
    _block,
    _block_falls_back,
)
