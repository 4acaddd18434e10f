"""Attention for transformers, registered as an implementation beside "sdpa", on which it falls
back. A causal mask travels as uint8 [B, keys], so that no [B, 1, T, keys] is made. "sdpa" takes
no integers, so no mask of a caller's looks like that."""

import copy
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from ..attention import attention
from ._calls import DTYPES, Module, Tensor, context_for, is_plain_inference

NAME = "tilewright"
LARGEST_HEAD = 256


def _is_plain_causal(given: dict[str, Any]) -> bool:
    if given.get("mask_function", causal_mask_function) is not causal_mask_function:
        return False
    # A static cache keeps its length in a tensor.
    if torch.is_tensor(given.get("q_offset")) and is_tracing(given["q_offset"]):
        return False
    # A caller that forbids None goes on to edit the mask.
    return bool(given.get("allow_is_causal_skip", True) and given.get("kv_offset", 0) == 0)


def _mask(**given: Any) -> Tensor:
    """That of "sdpa", except that ours is padding under a causal mask which ends with it."""
    tokens, offset, padding = (
        given["q_length"],
        given.get("q_offset", 0),
        given.get("attention_mask"),
    )
    if given.get("mask_function") is bidirectional_mask_function and given.get(
        "allow_is_bidirectional_skip"
    ):
        return sdpa_mask(**given | {"q_length": 1})  # All rows are alike.
    if torch.jit.is_tracing() or tokens == 1 or not _is_plain_causal(given):
        return sdpa_mask(**given)
    keys = (int(offset) if torch.is_tensor(offset) else offset) + tokens
    if keys > given["kv_length"]:
        return sdpa_mask(**given)
    if padding is None:
        return (
            None
            if keys == tokens
            else torch.ones(
                given["batch_size"], keys, dtype=torch.uint8, device=given.get("device")
            )
        )
    padding = prepare_padding_mask(padding, keys, 0)[:, :keys]
    if keys == tokens and not is_tracing(padding) and padding.all():
        return None  # Which keeps "sdpa" on its quickest kernel, if the call falls back.
    return padding.to(torch.uint8)


def _is_ours(mask: Tensor) -> bool:
    return bool(mask is not None and mask.dtype == torch.uint8 and mask.ndim == 2)


def _suits_device(x: Tensor, head_size: int) -> bool:
    """On a GPU, only the tensor cores' kernels are quicker than torch's."""
    return bool(x.is_cpu or (x.is_cuda and x.element_size() == 2 and head_size % 8 == 0))


def _can_take(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("position_bias") is not None:
        return False
    if not _suits_device(q, q.shape[3]):
        return False
    if not (q.dtype == k.dtype == v.dtype and is_plain_inference(q, (k, v))):
        return False
    if k.shape != v.shape or len(k) != len(q) or options.get("scaling") == 0:
        return False
    if len(q) > 65536 or q.shape[1] > 4096 or q.shape[3] > LARGEST_HEAD:
        return False
    if mask is None or _is_ours(mask):
        return True
    return bool(mask.dtype == torch.bool and mask.shape[1:] == (1, 1, k.shape[2]))


def _as_sdpa_mask(mask: Tensor, tokens: int) -> Tensor:
    """It stays as short as the keys that are in use."""
    keys = mask.shape[1]
    causal = torch.ones(tokens, keys, dtype=torch.bool, device=mask.device).tril(keys - tokens)
    return causal & mask[:, None, None].bool()


def _forward(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    **options: Any,
) -> Any:
    mask, tokens = attention_mask, query.shape[2]
    own_mask = _is_ours(mask)
    if own_mask:
        key, value = key[:, :, : mask.shape[1]], value[:, :, : mask.shape[1]]
    if not _can_take(query, key, value, mask, options):
        mask = _as_sdpa_mask(mask, tokens) if own_mask else mask
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    causal = own_mask
    if mask is None:
        asked = options.get("is_causal")
        causal = tokens > 1 and (getattr(module, "is_causal", True) if asked is None else asked)
        if causal:  # The rest of a static cache is still empty.
            key, value = key[:, :, :tokens], value[:, :, :tokens]
    else:
        mask = mask.flatten(1).expand(len(query), key.shape[2])
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    scale, context = options.get("scaling"), context_for(module, q)
    return attention(q, k, v, causal=causal, scale=scale, key_mask=mask, context=context), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, _mask)


def _obstacle(owner: Module) -> str | None:
    chosen = owner.config._attn_implementation
    if chosen not in ("sdpa", NAME):
        return f"its attention implementation is {chosen}, not sdpa"
    # Models that take flash attention's masks leave them alone on the way to the layers.
    if not (owner._can_set_attn_implementation() and owner._supports_flash_attn):
        return f"{type(owner).__name__} takes no other attention"
    return None


def _layer_obstacle(layer: Module) -> str | None:
    """For the report. Each call is judged by its own tensors."""
    weights = [x for x in layer.parameters() if x.is_floating_point() and x.element_size() > 1]
    if weights and weights[0].dtype not in DTYPES:
        return f"its weights are {weights[0].dtype}"
    size = getattr(layer, "qk_head_dim", getattr(layer, "head_dim", 0))
    if size > LARGEST_HEAD or (size and getattr(layer, "v_head_dim", size) != size):
        return "its heads are too large, or its keys and values differ in size"
    if weights and weights[0].is_cuda and not _suits_device(weights[0], size):
        return "on a GPU it takes 16-bit floats, and head sizes in multiples of 8"
    return None


def route(model: Module) -> dict[str, str | None]:
    """Each attention layer's name, and why it was left if it was."""
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    obstacles: dict[int, str | None] = {}
    for owner in owners:
        obstacles[id(owner.config)] = obstacles.get(id(owner.config)) or _obstacle(owner)
    layers = {
        name: obstacles.get(id(layer.config), "it has no config of a model")
        or _layer_obstacle(layer)
        for name, layer in model.named_modules()
        if hasattr(layer, "is_causal") and hasattr(layer, "config")
    }
    chosen = [owner for owner in owners if not obstacles[id(owner.config)]]
    if any(owner.config._attn_implementation != NAME for owner in chosen):
        copies: dict[int, Any] = {}  # Other models may have been made from the same config.
        for module in model.modules():
            if "config" in vars(module):
                module.config = copy.deepcopy(module.config, copies)
    for owner in chosen:  # The property would also set it in the configs of other parts.
        owner.config._attn_implementation_internal = NAME
    return layers


def restore(model: Module) -> None:
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and owner.config._attn_implementation == NAME:
            owner.config._attn_implementation_internal = "sdpa"
