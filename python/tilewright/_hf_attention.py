"""Attention for transformers, registered as an implementation beside "sdpa", on which it falls
back. A causal mask travels as [B, keys], so that no [B, 1, T, keys] is made."""

import copy
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

from ._hf_calls import Module, Tensor, is_plain_inference
from .attention import attention

NAME = "tilewright"


def _mask(**given: Any) -> Tensor:
    """That of "sdpa", except that [B, keys] is padding under a causal mask which ends there."""
    tokens, offset, padding = (
        given["q_length"],
        given.get("q_offset", 0),
        given.get("attention_mask"),
    )
    plain = given.get("mask_function", causal_mask_function) is causal_mask_function
    if not plain or tokens == 1 or given.get("kv_offset", 0) != 0 or torch.jit.is_tracing():
        return sdpa_mask(**given)
    # A static cache keeps its length in a tensor, and a caller that forbids None edits the mask.
    if (torch.is_tensor(offset) and torch.compiler.is_compiling()) or not given.get(
        "allow_is_causal_skip", True
    ):
        return sdpa_mask(**given)
    keys = (int(offset) if torch.is_tensor(offset) else offset) + tokens
    if padding is not None:
        return prepare_padding_mask(padding, keys, 0)[:, :keys]
    if keys == tokens:
        return None
    return torch.ones(given["batch_size"], keys, dtype=torch.bool, device=given["device"])


def _is_key_mask(mask: Tensor) -> bool:
    return bool(mask.dtype == torch.bool and (mask.ndim == 2 or mask.shape[1:3] == (1, 1)))


def _can_take(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("position_bias") is not None:
        return False
    if not (q.is_cpu and q.dtype == k.dtype == v.dtype and is_plain_inference(q, (k, v))):
        return False
    if k.shape != v.shape or len(k) != len(q) or q.shape[3] > 256:
        return False
    return mask is None or _is_key_mask(mask)


def _as_sdpa_mask(mask: Tensor, tokens: int) -> Tensor:
    """It stays as short as the keys that are in use."""
    keys = mask.shape[1]
    causal = torch.ones(tokens, keys, dtype=torch.bool, device=mask.device).tril(keys - tokens)
    return causal & mask[:, None, None]


def _forward(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    **options: Any,
) -> Any:
    mask, tokens = attention_mask, query.shape[2]
    own_mask = mask is not None and mask.ndim == 2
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
    return attention(q, k, v, causal=causal, scale=options.get("scaling"), key_mask=mask), None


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


def route(model: Module) -> dict[str, str | None]:
    """Each attention layer's name, and why it was left if it was."""
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    obstacles: dict[int, str | None] = {}
    for owner in owners:
        obstacles[id(owner.config)] = obstacles.get(id(owner.config)) or _obstacle(owner)
    layers = {
        name: obstacles.get(id(layer.config), "it has no config of a model")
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
