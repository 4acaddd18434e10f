"""Describes to `moe` the experts that only its CPU kernels take: those with clamps, with biases,
with alternating gate and up rows, or with no gate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...weights import Experts
from .._calls import Module, Tensor
from .._packed import Packed, handle
from ._dense import activation_of, is_positive, late_clamp
from ._split import experts_of
from ._swap import is_copy_of, stock_class

_LAYOUT = "has_gate", "is_concatenated", "has_bias", "is_transposed"
PLAIN_LAYOUT = True, True, False, False
_GATELESS_LAYOUT = False, True, False, False
_OSS_LAYOUT = True, False, True, True


def layout_of(module: Module) -> tuple[Any, ...]:
    return tuple(getattr(module, name, None) for name in _LAYOUT)


def names_of(module: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _oss(module: Module) -> dict[str, Any] | None:
    gating = {"limit": module.limit, "alpha": module.alpha}
    return gating | {"up_offset": 1.0} if all(map(is_positive, gating.values())) else None


def _relu2(module: Module) -> dict[str, Any] | None:
    activation = activation_of(module, known={"ReLUSquaredActivation": "relu2"})
    return {"activation": activation} if activation else None


# For each class, its layout and a function that gives its gating as keywords of `Experts`.
_KINDS: dict[str, tuple[tuple[bool, ...], Callable[[Module], dict[str, Any] | None]]] = {
    "bailing_hybrid.BailingHybridExperts": (PLAIN_LAYOUT, late_clamp),
    "gpt_oss.GptOssExperts": (_OSS_LAYOUT, _oss),
    "nemotron_h.NemotronHExperts": (_GATELESS_LAYOUT, _relu2),
}


def gating_of(module: Module) -> dict[str, Any] | None:
    """Returns None unless the experts are of one of these kinds, with settings that `moe` takes."""
    kind, own = stock_class(module), layout_of(module)
    for name, (layout, gating) in _KINDS.items():
        if own == layout and is_copy_of(kind, name, "_apply_gate"):
            return None if "_apply_gate" in vars(module) else gating(module)
    return None


def _has_rows_in_memory(stack: Tensor) -> bool:
    """Returns whether a transposed stack is stored as [E, N, K], in rows that can be picked."""
    if type(stack) is not Packed:
        return bool(stack.stride(1) == 1)
    is_in_order = (stack.tail is None) == (stack.row_order is None)
    return stack.transposed and is_in_order and stack.format != "block_fp8"


def storage_obstacle(module: Module) -> str | None:
    """`moe` is several times slower than torch on stacks that are stored as [E, K, N]."""
    stacks = (getattr(module, name) for name in names_of(module))
    if module.is_transposed and not all(map(_has_rows_in_memory, stacks)):
        return "its weights are not stored row by row"
    return None


def _rows(stack: Tensor, rows: slice) -> Tensor:
    """Returns some rows of each matrix of a transposed stack, as they are stored."""
    if type(stack) is not Packed:
        return stack.detach().mT[:, rows]
    inner = stack._inner()
    inner |= {name: inner[name][:, rows] for name in inner.keys() & {"codes", "scales", "zeros"}}
    return Packed((*inner["codes"].shape[:2], stack.shape[1]), stack.dtype, stack.format, **inner)


def describe(module: Module, gating: dict[str, Any]) -> Experts:
    first, down = (getattr(module, name) for name in names_of(module))
    if not module.has_gate:
        return Experts(None, handle(first), handle(down), **gating)
    if not module.is_transposed:
        return replace(experts_of(module), **gating)
    gate, up, bias = slice(0, None, 2), slice(1, None, 2), module.gate_up_proj_bias
    if type(first) is Packed and first.tail is not None:  # A GGUF file has gate and up apart.
        halves = first, first.tail
    else:
        halves = _rows(first, gate), _rows(first, up)
    parts = [*map(handle, (*halves, _rows(down, slice(None))))]
    biases = {"gate_bias": bias[:, gate], "up_bias": bias[:, up]}
    return replace(Experts(*parts), **gating, **biases, down_bias=module.down_proj_bias)
