"""Attention for transformers. Models branch on the name "sdpa" and slice its masks, so a patched
model keeps both. The attention and mask functions registered under that name are wrapped instead.
For a layer that is not patched, the wrappers run the stock code."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    bidirectional_mask_function,
    causal_mask_function,
    sdpa_mask,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.import_utils import is_tracing

from ..._binding._watch import arm
from ...attention import attention
from .._calls import DTYPES, Module, Tensor, context_for, has_backend, is_plain_inference

LARGEST_HEAD = 256
_MARK = "_tilewright_attention"
_STOCK_OPTIONS = ("position_bias", "softcap", "cache")  # Continuous batching passes "cache".


class _Mark:
    """Marks a layer as patched. Making or unpickling a mark registers the wrappers."""

    def __init__(self, config_class: type) -> None:
        self.config_class = config_class
        _config_classes.add(config_class)
        for interface, stock, ours in (
            (AttentionInterface, sdpa_attention_forward, _forward),
            (AttentionMaskInterface, sdpa_mask, _mask),
        ):
            if interface()["sdpa"] is stock:
                interface.register("sdpa", ours)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, (self.config_class,)


_config_classes: set[type] = set()  # The mask function sees a config, but no model.
_runs_on = torch.compiler.assume_constant_result(lambda device: has_backend(device))


def _pattern(given: dict[str, Any]) -> tuple[int, bool] | None:
    """Returns the number of keys in use and whether the mask is causal, or None if the mask is
    anything more than padding and causality."""
    function, offset = given.get("mask_function", causal_mask_function), given.get("q_offset", 0)
    # A caller that insists on a mask may write to it, which compiled code would refuse.
    skips = given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip")
    if not skips and torch.compiler.is_compiling():
        return None
    if function is not causal_mask_function:
        return (given["kv_length"], False) if function is bidirectional_mask_function else None
    if torch.is_tensor(offset):  # A static cache keeps its length in a tensor.
        if is_tracing(offset):
            return None
        offset = int(offset)
    keys = offset + given["q_length"]
    return (keys, True) if given.get("kv_offset", 0) == 0 and keys <= given["kv_length"] else None


class _Note(NamedTuple):
    """What is known of a stock mask, while it has this layout and has not been written."""

    layout: tuple[Any, ...] | None  # None in compiled code.
    padding: Tensor  # A copy, since taking the mask's own address would count as a write.
    causal: bool


def _layout(mask: Tensor) -> tuple[Any, ...]:
    return mask.untyped_storage()._cdata, mask.storage_offset(), mask.shape, mask.stride()


def _mask(*args: Any, **given: Any) -> Tensor:
    """Makes the stock mask and notes its pattern on it, so that no layer has to read all of it. A
    tensor derived from the mask has no note, and any write to the mask ends its copy-on-write state
    (see `_watch.py`)."""
    mask = sdpa_mask(*args, **given)
    if args or given["q_length"] == 1 or type(given.get("config")) not in _config_classes:
        return mask
    if mask is None or torch.jit.is_tracing() or not (pattern := _pattern(given)):
        return mask
    keys, causal = pattern
    if torch.compiler.is_compiling():
        mask._tilewright_note = _Note(None, mask[:, 0, -1, :keys].clone(), causal)
    elif type(mask) is torch.Tensor and torch._C._has_storage(mask) and arm(mask):
        mask._tilewright_note = _Note(_layout(mask), mask[:, 0, -1, :keys].clone(), causal)
    return mask


def _refuse_edits(mask: Tensor, note: _Note) -> None:
    """Compiled code can neither see a write nor branch on one, so it compares the whole mask."""
    (tokens, room), keys = mask.shape[2:], note.padding.shape[1]
    expected = torch.nn.functional.pad(note.padding, (0, room - keys))[:, None, None]
    if note.causal:
        positions = torch.arange(room, device=mask.device)
        expected = expected & (positions <= positions[keys - tokens : keys, None])
    message = "attention_mask: was edited inside a patched model, so run it without torch.compile"
    torch._assert_async((mask == expected).all(), message)


def _read_mask(mask: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, bool] | None:
    """Returns the padding of the keys in use and whether the mask is causal, or None if the mask
    may be anything more than that."""
    if mask.dtype != torch.bool or mask.ndim != 4 or len(mask) not in (1, len(q)):
        return None
    if mask.shape[1:] == (1, 1, k.shape[2]):
        return mask[:, 0, 0], False
    note = getattr(mask, "_tilewright_note", None)
    if note is None or mask.shape[1:] != (1, q.shape[2], k.shape[2]):
        return None
    if torch.compiler.is_compiling():
        _refuse_edits(mask, note)
    elif note.layout != _layout(mask) or not torch._C._is_cow_tensor(mask):
        return None
    return note.padding, note.causal


def _suits_device(x: Tensor, head_size: int) -> bool:
    """On a GPU, only our tensor-core kernels are faster than torch's, so only they are used."""
    return bool(x.is_cpu or (x.element_size() == 2 and head_size % 8 == 0 and _runs_on(x.device)))


def _can_take(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("scaling") == 0:
        return False
    for name in _STOCK_OPTIONS:
        if options.get(name) is not None:
            return False
    if not _suits_device(q, q.shape[3]):
        return False
    if not (q.dtype == k.dtype == v.dtype and is_plain_inference(q, (k, v))):
        return False
    if k.shape != v.shape or len(k) != len(q):
        return False
    return bool(len(q) <= 65536 and q.shape[1] <= 4096 and q.shape[3] <= LARGEST_HEAD)


def _run(
    module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    """Returns the output, or None if the stock code must run."""
    if mask is None:
        asked, tokens = options.get("is_causal"), q.shape[2]
        causal = tokens > 1 and (getattr(module, "is_causal", True) if asked is None else asked)
        # sdpa aligns its causal mask top-left, and we bottom-right.
        if causal and tokens > k.shape[2]:
            return None
        keys = tokens if causal else k.shape[2]
    elif pattern := _read_mask(mask, q, k):
        padding, causal = pattern
        mask, keys = padding.expand(len(q), -1), padding.shape[1]
    else:
        return None
    if keys != k.shape[2]:  # The rest of a static cache is still empty.
        k, v = k[:, :, :keys], v[:, :, :keys]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    scale, context = options.get("scaling"), context_for(module, q)
    return attention(q, k, v, causal=bool(causal), scale=scale, key_mask=mask, context=context)


def _forward(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *args: Any,
    **options: Any,
) -> Any:
    if (
        _MARK in getattr(module, "__dict__", ())
        and not args
        and _can_take(query, key, value, options)
    ):
        out = _run(module, query, key, value, attention_mask, options)
        if out is not None:
            return out, None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)


def is_attention(layer: Module) -> bool:
    """Returns whether the layer looks up an attention function, as transformers' own layers do."""
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return hasattr(layer, "config") and "ALL_ATTENTION_FUNCTIONS" in getattr(code, "co_names", ())


def _model_obstacle(layer: Module, owner: Module) -> str | None:
    if owner is None:
        return "it is not part of a transformers model"
    if (chosen := layer.config._attn_implementation) != "sdpa":
        return f"its attention implementation is {chosen}, not sdpa"
    if AttentionInterface()["sdpa"] not in (sdpa_attention_forward, _forward):
        return "another library has replaced sdpa"
    # A model that supports flash attention passes its masks to the layers unchanged.
    if not owner._supports_flash_attn:
        return f"{type(owner).__name__} may change its masks, since it takes no flash attention"
    return None


def _window(layer: Module) -> str | None:
    """Returns the name of the layer's local attention, which also hides early keys, or None."""
    kinds, index = getattr(layer.config, "layer_types", None), getattr(layer, "layer_idx", None)
    if kinds and index is not None and index < len(kinds):
        if "chunked" in kinds[index]:
            return "chunked attention"
        if "sliding_attention" in kinds or "sliding" in kinds[index]:
            return "sliding window" if "sliding" in kinds[index] else None
    holder = layer if hasattr(layer, "sliding_window") else layer.config
    return "sliding window" if getattr(holder, "sliding_window", None) else None


def _layer_obstacle(layer: Module) -> str | None:
    """Returns, for the report, why the layer's calls will run the stock code. Each call is still
    checked on its own tensors."""
    weights = [x for x in layer.parameters() if x.is_floating_point() and x.element_size() > 1]
    if weights and weights[0].dtype not in DTYPES:
        return f"its weights are {weights[0].dtype}"
    size = getattr(layer, "qk_head_dim", getattr(layer, "head_dim", 0))
    if size > LARGEST_HEAD or (size and getattr(layer, "v_head_dim", size) != size):
        return "its heads are too large, or its keys and values differ in size"
    if weights and weights[0].is_cuda and not _suits_device(weights[0], size):
        return "on a GPU it takes 16-bit floats, and head sizes in multiples of 8"
    if getattr(layer, "attn_logit_softcapping", None) is not None:
        return "it caps its scores"
    if getattr(layer.config, "alibi", False):
        return "it has a position bias"
    if getattr(layer, "indexer", None) is not None:
        return "an indexer picks its keys"
    window = _window(layer)
    return window and f"its {window} is left to sdpa in prompts that exceed it"


def program_obstacle(layer: Module) -> str | None:
    """Returns why a program cannot stand for the layer's attention function, or None."""
    if (chosen := layer.config._attn_implementation) != "sdpa":
        return f"its attention implementation is {chosen}, not sdpa"
    if _MARK not in vars(layer) or ALL_ATTENTION_FUNCTIONS["sdpa"] is not _forward:
        return "its attention is not patched"
    if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is not _mask:
        return "another library has replaced sdpa's masks"
    if layer.training and layer.attention_dropout:
        return "it is in train mode, with dropout"
    return "its heads are too large" if layer.head_dim > LARGEST_HEAD else None


def apply(layer: Module, owner: Module) -> str | None:
    """Patches an attention layer of the model `owner`, and returns the reason if it is left."""
    if obstacle := _model_obstacle(layer, owner):
        restore(layer)
        return obstacle
    layer.__dict__[_MARK] = _Mark(type(layer.config))
    return _layer_obstacle(layer)


def restore(layer: Module) -> None:
    layer.__dict__.pop(_MARK, None)
