"""The rules that patch experts, and the block that adds a shared expert to them."""

import torch
from transformers.integrations import moe as stock_moe

from ...linear import linear
from ...moe import MAX_EXPERTS, MAX_TOP_K, moe
from ...split import SplitExperts
from ...weights import Experts
from .._calls import NO_GPU_KERNEL, Module, Tensor, can_replace, context_for
from .._packed import Packed, column_order, handle
from . import _stacks
from ._dense import MLP, activation_of, bare_weight, can_multiply
from ._split import experts_of, split_of
from ._swap import Rule, is_bare, is_copy_of

_STOCK_FUNCTIONS = {
    function for name, function in vars(stock_moe).items() if name.endswith("_experts_forward")
}


def foreign_function(module: Module) -> str | None:
    """Returns a reason if the experts' implementation is not one of transformers' own. Those all
    compute the same result, but another may compute anything."""
    name = module.config._experts_implementation
    function = stock_moe.ALL_EXPERTS_FUNCTIONS.get(name)
    if function is None or function in _STOCK_FUNCTIONS:
        return None
    return f"its experts implementation {name} is not transformers' own"


def _runnable_on_cpu(module: Module, x: Tensor) -> Experts | None:
    gating = _stacks.gating_of(module)
    if not (x.is_cpu and gating) or _stack_obstacle(module) or _stacks.storage_obstacle(module):
        return None
    if not can_replace(x, *module._parameters.values()):
        return None
    return _stacks.describe(module, gating)


def _runnable(module: Module, x: Tensor) -> Experts | SplitExperts | None:
    if torch.compiler.is_compiling() or x.ndim != 2 or foreign_function(module):
        return None
    if fusion_obstacle(module):
        return _runnable_on_cpu(module, x)
    weights = module.gate_up_proj, module.down_proj
    if (own := split_of(module)) and x.device == own.device:
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        return own.experts if can_replace(x) and not trains else None
    return experts_of(module) if can_multiply(x, *weights) else None


def _can_loop(module: Module) -> bool:
    """Returns whether `_loop` can run the experts. Their own code would dequantise them all."""
    stacks = (module._parameters.get(name) for name in _stacks.names_of(module))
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
    out = out if stack.row_order is None else out[:, stack.row_order]
    return out + getattr(module, f"{name}_bias")[number] if module.has_bias else out


def _loop(module: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Runs quantised experts that `moe` cannot, one at a time, with the model's own activation."""
    out = torch.zeros_like(x, dtype=torch.float32)
    first, down = _stacks.names_of(module)
    activation = module._apply_gate if module.has_gate else module.act_fn
    for number in ids.unique().tolist():
        tokens, places = torch.where(ids == number)
        inner = activation(_multiply_by_expert(module, first, number, x[tokens]))
        part = _multiply_by_expert(module, down, number, inner)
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


def _stack_obstacle(module: Module) -> str | None:
    if obstacle := _structure_obstacle(module):
        return obstacle
    first, down = (getattr(module, name) for name in _stacks.names_of(module))
    if any(column_order(part) is not None for part in (first, getattr(first, "tail", None), down)):
        return "each expert has its columns in an order of its own"
    return "it has too many experts" if len(down) > MAX_EXPERTS else None


def fusion_obstacle(module: Module) -> str | None:
    """Returns why the experts are not plain SwiGLU stacks, or None. `moe` runs those on any device,
    split or in a program."""
    if _stacks.layout_of(module) != _stacks.PLAIN_LAYOUT:
        return "its weights are not gate_up_proj [E, 2 I, H] and down_proj [E, H, I] alone"
    if obstacle := _stack_obstacle(module):
        return obstacle
    if module._apply_gate.__name__ == "_default_apply_gate":
        is_plain = activation_of(module) == "silu"
    else:
        is_plain = _stacks.gating_of(module) == {"activation": "silu"}
    return None if is_plain else "its activation is not SwiGLU"


def _obstacle(module: Module) -> str | None:
    if _can_loop(module):
        return None
    return _stack_obstacle(module) if _stacks.gating_of(module) else fusion_obstacle(module)


def _falls_back(module: Module) -> str | None:
    if foreign_function(module) or _can_loop(module) or not fusion_obstacle(module):
        return foreign_function(module)
    return NO_GPU_KERNEL if module.down_proj.is_cuda else _stacks.storage_obstacle(module)


EXPERTS = Rule(lambda kind: hasattr(kind, "_apply_gate"), _obstacle, _experts, _falls_back)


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
    if fusion_obstacle(block.experts) and not _stacks.gating_of(block.experts):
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
