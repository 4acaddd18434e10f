"""Finds the layers that no rule knows, so that the report can name them."""

import inspect
import re

import torch
from transformers import GradientCheckpointingLayer, PreTrainedModel

from .._calls import Module

# Only a layer that mixes tokens needs a mask or a cache.
_MIXER_ARGUMENTS = {"attention_mask", "cache", "cache_params", "past_key_values", "layer_past"}
_MIXER_NAMES = re.compile(r"(Attention|DeltaNet|Mixer|ShortConv(olution)?|LSTMLayer)$")
_KINDS = {"Experts": "kind of experts", "MLP": "MLP", "RMSNorm": "norm"}


def _mixes(module: Module) -> bool:
    name = type(module).__name__
    if _MIXER_NAMES.search(name):
        return True
    if isinstance(module, GradientCheckpointingLayer | PreTrainedModel):
        return False
    if re.search("Embed|Pool", name) or next(module.parameters(), None) is None:
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return bool(code and _MIXER_ARGUMENTS.intersection(code.co_varnames[: code.co_argcount]))


def reason(module: Module) -> str | None:
    """Returns why a layer of a kind that Tilewright replaces has no rule, or None for any other."""
    name = type(module).__name__
    if isinstance(module, torch.nn.Linear):
        return f"{name} is a subclass of Linear"
    if name.endswith("MLP") and hasattr(getattr(module, "experts", None), "_apply_gate"):
        return None  # It only holds a router and experts, which are listed themselves.
    for ending, kind in _KINDS.items():
        if name.endswith(ending):
            return f"{name} is not a known {kind}"
    # A block or a model passes the mask and the cache on to the mixer within it.
    if _mixes(module) and not any(map(_mixes, [*module.modules()][1:])):
        return f"{name} is not a known mixer"
    return None
