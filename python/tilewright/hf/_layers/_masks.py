"""Wraps transformers' mask functions, so that a patched layer knows what a mask means without
reading it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    sdpa_mask,
    sliding_window_causal_mask_function,
    sliding_window_overlay,
)
from transformers.utils.import_utils import is_tracing

from ..._binding._watch import arm
from .._calls import Tensor

CONFIG_CLASSES: set[type] = set()  # Of patched models. A mask function sees a config, but no model.


class Pattern(NamedTuple):
    """A mask in the terms of `attention`."""

    padding: Tensor  # [N or 1, keys in use], or None.
    causal: bool
    window: int | None = None


def _captured(function: Any, like: Any) -> Any:
    """Returns the one variable of a closure that has the code of `like`, or None."""
    is_alike = getattr(function, "__code__", None) is like.__code__
    return function.__closure__[0].cell_contents if is_alike else None


def _window_of(function: Any) -> int | None:
    """Returns the size of the window if this is transformers' causal sliding window and no more."""
    if torch.compiler.is_compiling():
        return None
    parts = _captured(function, sliding_window_causal_mask_function(1))
    if not isinstance(parts, tuple) or parts[1:] != (causal_mask_function,):
        return None
    window = _captured(parts[0], sliding_window_overlay(1))
    return window if isinstance(window, int) and window > 0 else None


def _pattern(mask: Tensor, given: dict[str, Any]) -> Pattern | None:
    """Returns None if the mask is anything more than padding, causality and a sliding window. The
    padding is a copy, since taking the mask's own address would count as a write."""
    function, offset = given.get("mask_function", causal_mask_function), given.get("q_offset", 0)
    # A caller that insists on a mask may write to it, which compiled code would refuse.
    skips = given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip")
    if not skips and torch.compiler.is_compiling():
        return None
    if function is bidirectional_mask_function:
        return Pattern(_visible(mask[:, 0, -1]), False)
    window = None
    if function is not causal_mask_function and not (window := _window_of(function)):
        return None
    if torch.is_tensor(offset):  # A static cache keeps its length in a tensor.
        if is_tracing(offset):
            return None
        offset = int(offset)
    past = offset - given.get("kv_offset", 0)
    keys = past + given["q_length"]
    if past < 0 or keys > given["kv_length"]:
        return None
    if window is None or window >= keys:
        return Pattern(_visible(mask[:, 0, -1, :keys]), True)
    # The first token sees every earlier key that any token sees, and each token sees its own.
    seen = torch.cat([mask[:, 0, 0, :past], mask[:, 0].diagonal(past, 1, 2)], 1)
    return Pattern(_visible(seen), True, window)


def _visible(part: Tensor) -> Tensor:
    return part.clone() if part.dtype == torch.bool else part == 0


def blind_tokens(pattern: Pattern, tokens: int) -> Tensor:
    """Returns which new tokens see no key, as [N or 1, tokens or 1], or None if all see one."""
    padding, causal, window = pattern
    if padding is None:
        return None
    counts = padding.cumsum(1)
    if window:
        counts = counts - torch.nn.functional.pad(counts, (window, 0))[:, :-window]
    blind = counts[:, -(tokens if causal else 1) :] == 0
    return blind if blind.any() else None


class _Note(NamedTuple):
    """What is known of a stock mask, while it has this layout and has not been written."""

    layout: tuple[Any, ...] | None  # None in compiled code.
    pattern: Pattern


def _layout(mask: Tensor) -> tuple[Any, ...]:
    return mask.untyped_storage()._cdata, mask.storage_offset(), mask.shape, mask.stride()


def _noted(stock: Callable[..., Tensor], args: tuple[Any, ...], given: dict[str, Any]) -> Tensor:
    """Makes the stock mask and notes its pattern on it. A tensor derived from the mask has no note,
    and any write to the mask ends its copy-on-write state (see `_watch.py`)."""
    mask = stock(*args, **given)
    if args or given["q_length"] == 1 or type(given.get("config")) not in CONFIG_CLASSES:
        return mask
    if mask is None or torch.jit.is_tracing() or not (pattern := _pattern(mask, given)):
        return mask
    if torch.compiler.is_compiling():
        mask._tilewright_note = _Note(None, pattern)
    elif type(mask) is torch.Tensor and torch._C._has_storage(mask) and arm(mask):
        mask._tilewright_note = _Note(_layout(mask), pattern)
    return mask


def for_sdpa(*args: Any, **given: Any) -> Tensor:
    return _noted(sdpa_mask, args, given)


def for_eager(*args: Any, **given: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return eager_mask(*args, **given)
    return _noted(eager_mask, args, given)


def _refuse_edits(mask: Tensor, pattern: Pattern) -> None:
    """Compiled code can neither see a write nor branch on one, so it compares the whole mask."""
    (tokens, room), keys = mask.shape[2:], pattern.padding.shape[1]
    expected = torch.nn.functional.pad(pattern.padding, (0, room - keys))[:, None, None]
    if pattern.causal:
        positions = torch.arange(room, device=mask.device)
        expected = expected & (positions <= positions[keys - tokens : keys, None])
    message = "attention_mask: was edited inside a patched model, so run it without torch.compile"
    torch._assert_async((mask == expected).all(), message)


def read(mask: Tensor, q: Tensor, k: Tensor, additive: bool) -> Pattern | None:
    """Returns None if the mask may be more than a pattern. An additive mask is eager attention's,
    with 0 for a visible key and the least number of its dtype for a hidden one."""
    if mask.dtype != (q.dtype if additive else torch.bool):
        return None
    if mask.ndim != 4 or len(mask) not in (1, len(q)):
        return None
    if mask.shape[1:] == (1, 1, k.shape[2]):
        row = mask[:, 0, 0]
        if not additive:
            return Pattern(row, False)
        visible = row == 0
        is_plain = (visible | (row <= torch.finfo(row.dtype).min)).all() and not row.requires_grad
        return Pattern(visible, False) if is_plain else None
    note: _Note | None = getattr(mask, "_tilewright_note", None)
    if note is None or mask.shape[1:] != (1, q.shape[2], k.shape[2]):
        return None
    if torch.compiler.is_compiling():
        if note.pattern.window:
            return None
        _refuse_edits(mask, note.pattern)
    elif note.layout != _layout(mask) or not torch._C._is_cow_tensor(mask):
        return None
    return note.pattern
