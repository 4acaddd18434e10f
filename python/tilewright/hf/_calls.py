"""Decides which of a model's calls an op can serve in place of the stock code."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from .._binding._op import is_making_fx
from .._library import UnsupportedError
from ..context import Context, handle_of
from ._packed import DTYPES as DTYPES
from ._packed import Module as Module
from ._packed import Packed
from ._packed import Tensor as Tensor

CONTEXT = "_tilewright_context"
NO_GPU_KERNEL = "on a GPU there is no kernel for it"
_count_modes = torch._C._len_torch_dispatch_stack
_WEIGHT_TYPES = (torch.nn.Parameter, Packed)


def is_plain_inference(x: Tensor, others: Iterable[Tensor]) -> bool:
    if x.dtype not in DTYPES or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    if forward_ad._current_level >= 0:  # Cheaper than asking every tensor for its tangent.
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *others)))


@functools.cache
def has_backend(device: Any) -> bool:
    if device.type != "cuda":
        return bool(device.type == "cpu")
    try:
        handle_of(None, device.index or 0)
    except UnsupportedError:
        return False
    return True


def is_ordinary(x: Tensor, weights: tuple[Tensor, ...]) -> bool:
    """Returns whether torch's modes and the tensors' types let an op replace one that torch has
    too. torch.compile fuses such ops itself, and autocast gives them other dtypes."""
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        return False
    if _count_modes() and is_making_fx(torch):
        return False
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or x.is_neg():
        return False
    for weight in weights:
        if type(weight) not in _WEIGHT_TYPES or weight.layout != torch.strided:
            return False
    return is_plain_inference(x, weights)


def can_replace(x: Tensor, *weights: Tensor) -> bool:
    if not (is_ordinary(x, weights) and x.numel() and has_backend(device := x.device)):
        return False
    return all(weight.dtype == x.dtype and weight.device == device for weight in weights)


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def context_for(module: Module, x: Tensor) -> Context | None:
    """Returns the context that `patch` was given if x is on the CPU, and otherwise None."""
    return module.__dict__.get(CONTEXT) if x.is_cpu else None


class Declined(Exception):
    """A program cannot serve a call. The message is the reason, for the report."""
