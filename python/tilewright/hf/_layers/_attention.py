"""Attention for transformers. Models branch on the names "sdpa" and "eager" and slice their masks,
so a patched model keeps both. The attention and mask functions that those names stand for are
wrapped instead. For a layer that is not patched, the wrappers run the stock code."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...attention import attention
from .._calls import (
    DTYPES,
    NO_GPU_KERNEL,
    Module,
    Tensor,
    context_for,
    has_backend,
    has_global_hooks,
    is_ordinary,
    is_plain_inference,
)
from . import _latent, _masks
from ._swap import Rule, stock_class

LARGEST_HEAD, _LARGEST_CPU_HEAD = 256, 576
_MARK = "_tilewright_attention"
_STOCK_OPTIONS = ("position_bias", "softcap", "cache")  # Continuous batching passes "cache".

Terms = Callable[[Module, dict[str, Any]], dict[str, Any]]
# The models that need what sdpa lacks, and so have an eager function of their own. Given a layer
# and that function's options, an entry returns the further keywords of `attention`.
_EAGER: dict[str, Terms] = {
    f"transformers.models.{name}.modeling_{name}": terms
    for name, terms in {
        "gemma2": lambda layer, options: {"softcap": options.get("softcap")},
        "gpt_oss": lambda layer, options: {"sinks": layer.sinks},
    }.items()
}


class _Mark:
    """Marks a layer as patched. Making or unpickling a mark registers the wrappers."""

    def __init__(self, config_class: type, source: str = "") -> None:
        self.config_class, self.source = config_class, source
        _masks.CONFIG_CLASSES.add(config_class)
        wrappers = [
            (AttentionInterface, "sdpa", sdpa_attention_forward, _forward),
            (AttentionMaskInterface, "sdpa", sdpa_mask, _masks.for_sdpa),
        ]
        if source in _EAGER and _has_own_eager(source):
            wrappers += [(AttentionMaskInterface, "eager", eager_mask, _masks.for_eager)]
            _wrap_eager(source)
        for interface, name, stock, ours in wrappers:
            if interface()[name] is stock:
                interface.register(name, ours)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, (self.config_class, self.source)


_runs_on = torch.compiler.assume_constant_result(lambda device: has_backend(device))


def _suits_device(x: Tensor, head_size: int) -> bool:
    """On a GPU, only our tensor-core kernels are faster than torch's, so only they are used."""
    return bool(x.is_cpu or (x.element_size() == 2 and head_size % 8 == 0 and _runs_on(x.device)))


def _suits_sizes(is_cpu: bool, key_size: int, value_size: int) -> bool:
    if is_cpu:
        return max(key_size, value_size) <= _LARGEST_CPU_HEAD
    return key_size == value_size <= LARGEST_HEAD


def _can_take(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    if options.get("dropout") or options.get("scaling") == 0:
        return False
    if not _suits_device(q, q.shape[3]):
        return False
    if not (q.dtype == k.dtype == v.dtype and is_plain_inference(q, (k, v))):
        return False
    if k.shape[:3] != v.shape[:3] or len(k) != len(q):
        return False
    return len(q) <= 65536 and q.shape[1] <= 4096 and _suits_sizes(q.is_cpu, q.shape[3], v.shape[3])


def _attend(
    module: Module, q: Tensor, k: Tensor, v: Tensor, pattern: _masks.Pattern | None, **terms: Any
) -> Tensor:
    """Returns the output, or None if the stock code must run."""
    if pattern is None or (pattern.window and not q.is_cpu):
        return None
    padding, causal, window = pattern
    if padding is not None:
        padding = padding.expand(len(q), -1)
        if (keys := padding.shape[1]) != k.shape[2]:  # The rest of a static cache is still empty.
            k, v = k[:, :, :keys], v[:, :, :keys]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    terms |= {"causal": causal, "window": window, "key_mask": padding}
    return attention(q, k, v, **terms, context=context_for(module, q))


def _as_sdpa(
    module: Module, mask: Tensor, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    for name in _STOCK_OPTIONS:
        if options.get(name) is not None:
            return None
    if not _can_take(q, k, v, options):
        return None
    if mask is not None:
        pattern = _masks.read(mask, q, k, additive=False)
    else:
        asked, tokens = options.get("is_causal"), q.shape[2]
        causal = tokens > 1 and (getattr(module, "is_causal", True) if asked is None else asked)
        # sdpa aligns its causal mask top-left, and we bottom-right.
        if causal and tokens > k.shape[2]:
            return None
        if causal and tokens < k.shape[2]:
            k, v = k[:, :, :tokens], v[:, :, :tokens]
        pattern = _masks.Pattern(None, bool(causal))
    return _attend(module, q, k, v, pattern, scale=options.get("scaling"))


def _forward(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *args: Any,
    **options: Any,
) -> Any:
    out = None
    if isinstance(key, _latent.Latent):
        attend = functools.partial(_as_sdpa, module, attention_mask, options)
        if (out := _latent.absorbed(module, query, key, attend)) is None:
            key, value = module._stock.expand_kv(module, *key)
    if out is None and _MARK in getattr(module, "__dict__", ()) and not args:
        out = _as_sdpa(module, attention_mask, options, query, key, value)
    if out is not None:
        return out, None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)


def _expand_kv(self: Module, kv_nope: Tensor, k_rot: Tensor) -> Any:
    """Leaves the expansion to `_forward`, which may not need it."""
    function = ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation)
    if _latent.can_absorb(self, kv_nope) and _MARK in vars(self) and function is _forward:
        return _latent.Latent(kv_nope, k_rot), None
    return self._stock.expand_kv(self, kv_nope, k_rot)


LATENT = Rule(_latent.is_known, lambda layer: None, _expand_kv, method="expand_kv")


def _may_want_weights(layer: Module, options: dict[str, Any]) -> bool:
    """Eager attention also returns its probabilities. transformers' own hooks stay on a layer, but
    collect them only on request."""
    if options.get("output_attentions") or layer.config.output_attentions or has_global_hooks():
        return True
    sources = (getattr(hook, "__module__", None) or "" for hook in layer._forward_hooks.values())
    return not all(source.startswith("transformers.") for source in sources)


def _is_a_cap(cap: Any) -> bool:
    return cap is None or 1e-9 <= cap <= 1e9


def _as_eager(
    terms_of: Terms, layer: Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any
) -> Tensor:
    terms = terms_of(layer, options)
    sinks = (terms["sinks"],) if "sinks" in terms else ()
    if not (q.is_cpu and is_ordinary(q, sinks) and _can_take(q, k, v, options)):
        return None
    if _may_want_weights(layer, options) or not _is_a_cap(terms.get("softcap")):
        return None
    if any(each.dtype not in DTYPES or not each.is_cpu for each in sinks):
        return None
    pattern = _masks.Pattern(None, False) if mask is None else _masks.read(mask, q, k, True)
    blind = None if sinks or pattern is None else _masks.blind_tokens(pattern, q.shape[2])
    if blind is not None and q.dtype == torch.float16:  # Its least number does not swamp a score.
        return None
    out = _attend(layer, q, k, v, pattern, scale=options.get("scaling"), **terms)
    if blind is None:
        return out
    # A softmax over hidden keys alone is uniform. A loss reads the last token of left padding.
    mean = v.mean(2).repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.where(blind[:, :, None, None], mean[:, None], out)


def _has_own_eager(source: str) -> bool:
    function = importlib.import_module(source).eager_attention_forward
    return getattr(function, "__globals__", {}).get("__name__") in (source, __name__)


def _wrap_eager(source: str) -> None:
    """A model's eager function is in no registry: its layers look it up in their own module."""
    names = vars(importlib.import_module(source))
    stock, terms_of = names["eager_attention_forward"], _EAGER[source]
    if stock.__globals__ is not names:
        return

    @functools.wraps(stock)
    def forward(module: Module, *args: Any, **options: Any) -> Any:
        if len(args) == 4 and _MARK in vars(module) and not torch.compiler.is_compiling():
            out = _as_eager(terms_of, module, *args, **options)
            if out is not None:
                return out, None
        return stock(module, *args, **options)

    names["eager_attention_forward"] = forward


def is_attention(layer: Module) -> bool:
    """Returns whether the layer looks up an attention function, as transformers' own layers do."""
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return hasattr(layer, "config") and "ALL_ATTENTION_FUNCTIONS" in getattr(code, "co_names", ())


def _model_obstacle(layer: Module, owner: Module) -> str | None:
    if owner is None:
        return "it is not part of a transformers model"
    if getattr(layer, "indexer", None) is not None:
        return "an indexer picks its keys"
    chosen, source = layer.config._attn_implementation, stock_class(layer).__module__
    if chosen == "eager" and source in _EAGER:
        masks = ALL_MASK_ATTENTION_FUNCTIONS["eager"] in (eager_mask, _masks.for_eager)
        if not (masks and _has_own_eager(source)) or "eager" in ALL_ATTENTION_FUNCTIONS:
            return "another library has replaced its eager attention"
    elif chosen != "sdpa":
        return f"its attention implementation is {chosen}, not sdpa"
    elif AttentionInterface()["sdpa"] not in (sdpa_attention_forward, _forward):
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


def _has_plain_window(layer: Module) -> bool:
    """Gemma 4 slices its masks for the layers that share keys."""
    return getattr(layer, "is_causal", False) and not getattr(layer, "is_kv_shared_layer", False)


def _layer_obstacle(layer: Module) -> str | None:
    """Returns, for the report, why the layer's calls will run the stock code. Each call is still
    checked on its own tensors."""
    weights = [x for x in layer.parameters() if x.is_floating_point() and x.element_size() > 1]
    if weights and weights[0].dtype not in DTYPES:
        return f"its weights are {weights[0].dtype}"
    on_gpu = bool(weights and weights[0].is_cuda)
    size = getattr(layer, "qk_head_dim", getattr(layer, "head_dim", 0))
    if size and not _suits_sizes(not on_gpu, size, getattr(layer, "v_head_dim", size)):
        return "its heads are too large" + ", or its keys and values differ in size" * on_gpu
    if on_gpu and not _suits_device(weights[0], size):
        return "on a GPU it takes 16-bit floats, and head sizes in multiples of 8"
    is_eager = layer.config._attn_implementation == "eager"
    if is_eager and on_gpu:
        return NO_GPU_KERNEL
    cap = getattr(layer, "attn_logit_softcapping", None)
    if cap is not None and not is_eager:
        return "it caps its scores, which sdpa does not do; choose eager attention"
    if not _is_a_cap(cap):
        return f"it caps its scores at {cap}"
    if getattr(layer.config, "alibi", False):
        return "it has a position bias"
    if getattr(layer.config, "use_bidirectional_attention", None) == "vision":
        return "its masks may let an image's tokens see each other"
    window = _window(layer)
    if window == "sliding window" and not on_gpu and _has_plain_window(layer):
        return None
    return window and f"its {window} is left to transformers in prompts that exceed it"


def program_obstacle(layer: Module) -> str | None:
    """Returns why a program cannot stand for the layer's attention function, or None."""
    if (chosen := layer.config._attn_implementation) != "sdpa":
        return f"its attention implementation is {chosen}, not sdpa"
    if _MARK not in vars(layer) or ALL_ATTENTION_FUNCTIONS["sdpa"] is not _forward:
        return "its attention is not patched"
    if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is not _masks.for_sdpa:
        return "another library has replaced sdpa's masks"
    if layer.training and layer.attention_dropout:
        return "it is in train mode, with dropout"
    return "its heads are too large" if layer.head_dim > LARGEST_HEAD else None


def apply(layer: Module, owner: Module) -> str | None:
    """Patches an attention layer of the model `owner`, and returns the reason if it is left."""
    if obstacle := _model_obstacle(layer, owner):
        restore(layer)
        return obstacle
    layer.__dict__[_MARK] = _Mark(type(layer.config), stock_class(layer).__module__)
    return _layer_obstacle(layer)


def restore(layer: Module) -> None:
    layer.__dict__.pop(_MARK, None)
