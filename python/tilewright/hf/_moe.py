"""Routers, experts, and the block that adds a shared expert to them."""

from dataclasses import dataclass
from typing import Any

import torch

from ..context import Context
from ..moe import MAX_EXPERTS, MAX_TOP_K, moe, moe_route
from ..split import SplitExperts
from ..weights import Experts
from ._calls import DTYPES, Module, Tensor, can_replace, context_for
from ._dense import MLP, activation_of, bare_weight, can_multiply, multiply
from ._packed import Packed, handle, owning_handle, stored
from ._swap import Rule, is_bare, is_copy_of, stock_class

SPLIT = "_tilewright_split"
_PASS_TOKENS = 2048  # Each pass reads the host's experts once, and its buffers grow with this.
_ROUTERS = (
    "qwen3_5_moe.Qwen3_5MoeTopKRouter",
    "qwen3_moe.Qwen3MoeTopKRouter",
    "mixtral.MixtralTopKRouter",
)


def _route(self: Module, hidden_states: Tensor) -> Any:
    x = hidden_states.reshape(-1, self.hidden_dim)
    logits = multiply(self, x, self.weight)
    if logits is None:
        return self._stock.forward(self, hidden_states)
    context = context_for(self, x)
    shape, wide = (len(x), self.top_k), is_copy_of(self._stock, _ROUTERS[2])
    ids = x.new_empty(shape, dtype=torch.int64)
    weights = x.new_empty(shape, dtype=torch.float32 if wide else x.dtype)
    renormalize = not is_copy_of(self._stock, _ROUTERS[1]) or bool(self.norm_topk_prob)
    moe_route.bind(
        logits, self.top_k, renormalize=renormalize, out=(ids, weights), context=context
    )()
    return logits, weights, ids


def _router_obstacle(router: Module) -> str | None:
    if not any(is_copy_of(stock_class(router), known) for known in _ROUTERS):
        return "its way of routing is not a known one"
    if router.top_k > MAX_TOP_K or len(router.weight) > MAX_EXPERTS:
        return "it has or chooses too many experts"
    return None


ROUTER = Rule(lambda kind: kind.__name__.endswith("Router"), _router_obstacle, _route)


def _experts_of(module: Module, describe: Any = handle) -> Experts:
    gate, down = module.gate_up_proj, module.down_proj
    up = gate.tail if type(gate) is Packed else None
    return Experts(describe(gate), None if up is None else describe(up), describe(down))


def _stamps(module: Module) -> list[tuple[int, int]]:
    own = (stored(weight)[0] for weight in (module.gate_up_proj, module.down_proj))
    return [(part.data_ptr(), 0 if part.is_inference() else part._version) for part in own]


@dataclass(frozen=True)
class Split:
    experts: SplitExperts
    device: Any
    budget: int
    host: Context | None
    stamps: list[tuple[int, int]]  # Of the weights that it was made from.


def split(module: Module, device: Any, budget: int, host: Context | None) -> Split:
    options = {"budget": budget, "host": host, "pass_tokens": _PASS_TOKENS}
    experts = SplitExperts(_experts_of(module, owning_handle), str(device), **options)  # type: ignore[arg-type]
    made = module.__dict__[SPLIT] = Split(experts, device, budget, host, _stamps(module))
    return made


def split_of(module: Module) -> Split | None:
    """It is made again when the weights have changed, and ends when they leave the CPU."""
    own: Split | None = module.__dict__.get(SPLIT)
    if own is None or own.stamps == _stamps(module):
        return own
    terms = own.device, own.budget, own.host
    del own, module.__dict__[SPLIT]  # The old copies make room for the new.
    if all(w.is_cpu and w.dtype in DTYPES for w in (module.gate_up_proj, module.down_proj)):
        return split(module, *terms)
    return None


def _runnable(module: Module, x: Tensor) -> Experts | SplitExperts | None:
    if torch.compiler.is_compiling() or x.ndim != 2 or activation_of(module) != "silu":
        return None
    weights = module.gate_up_proj, module.down_proj
    if (own := split_of(module)) and x.device == own.device:
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        return own.experts if can_replace(x) and not trains else None
    return _experts_of(module) if can_multiply(x, *weights) else None


def _experts(
    self: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    trains = torch.is_grad_enabled() and weights.requires_grad
    if not trains and ids.shape[-1] <= MAX_TOP_K and (experts := _runnable(self, x)):
        return moe.bind(x, experts, ids, weights, context=context_for(self, x))()
    there = (given.to(self.down_proj.device) for given in (x, ids, weights))
    return self._stock.forward(self, *there).to(x.device)


def _experts_obstacle(module: Module) -> str | None:
    layout = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    if any(getattr(module, name, None) != value for name, value in layout.items()):
        return "its weights are not gate_up_proj [E, 2 I, H] and down_proj [E, H, I] alone"
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if module._apply_gate.__name__ != "_default_apply_gate" or activation_of(module) != "silu":
        return "its activation is not SwiGLU"
    return "it has too many experts" if len(module.down_proj) > MAX_EXPERTS else None


EXPERTS = Rule(lambda kind: hasattr(kind, "_apply_gate"), _experts_obstacle, _experts)


def _shared_parts(block: Module, x: Tensor) -> list[Tensor] | None:
    """Gate, up, down, and the gate of the whole."""
    mlp = block.shared_expert
    if not is_bare(mlp, MLP) or activation_of(mlp) != "silu":
        return None
    linears = mlp.gate_proj, mlp.up_proj, mlp.down_proj, block.shared_expert_gate
    parts = [bare_weight(linear) for linear in linears]
    if any(part is None for part in parts) or type(parts[3]) is Packed:
        return None
    return parts if can_multiply(x, *parts) else None


def _block(self: Module, hidden_states: Tensor) -> Tensor:
    x = hidden_states.view(-1, hidden_states.shape[-1])
    experts = is_bare(self.experts, EXPERTS) and _runnable(self.experts, x)
    shared = experts and _shared_parts(self, x)
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.gate.parameters())
    if not experts or not shared or trains or self.gate.top_k > MAX_TOP_K:
        return self._stock.forward(self, hidden_states)
    _, weights, ids = self.gate(x)
    options = {"shared": Experts(*map(handle, shared[:3])), "shared_gate": shared[3]}
    out = moe.bind(x, experts, ids, weights, **options, context=context_for(self, x))()
    return out.view(hidden_states.shape)


BLOCK = Rule(
    lambda kind: is_copy_of(kind, "qwen3_5_moe.Qwen3_5MoeSparseMoeBlock"),
    lambda block: None,
    _block,
)
