"""Checks a call's tokens, positions and mask."""

import torch

from .._calls import Declined, Tensor
from ._step import Layers

_INDEX_DTYPES = (torch.int64, torch.int32)
_OTHER_MASK = "attention_mask is more than the padding of the cache and the new tokens"


def _is_plain(tensor: Tensor, *shapes: tuple[int, ...]) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.shape in shapes


def check_tokens(ids: Tensor, embeddings: Tensor, shape: tuple[int, int], x: Tensor) -> None:
    """`x` has the hidden size and the dtype of the model."""
    if ids is None:
        if not _is_plain(embeddings, (*shape, x.shape[1])) or embeddings.dtype != x.dtype:
            raise Declined("inputs_embeds does not fit the model")
    elif embeddings is not None or not _is_plain(ids, shape) or ids.dtype not in _INDEX_DTYPES:
        raise Declined("input_ids does not fit the model")


def check_vocabulary(least: int, most: int, vocabulary: int) -> None:
    if least < 0 or most >= vocabulary:
        raise Declined("a token is outside the vocabulary")


def check_positions(positions: Tensor, batch: int, length: int, has_sections: bool) -> None:
    shapes: list[tuple[int, ...]] = [(1, length), (batch, length)]
    if has_sections:  # A first row of four is the text's, which only masks use.
        shapes += [(rows, *shape) for shape in shapes for rows in (1, 3, 4)]
    if not _is_plain(positions, *shapes) or positions.dtype not in _INDEX_DTYPES:
        raise Declined("position_ids does not fit the step")


def hides_keys(mask: Tensor) -> bool:
    if mask is not None and not (type(mask) is torch.Tensor and mask.is_cpu and mask.ndim == 2):
        raise Declined(_OTHER_MASK)
    return mask is not None and int(mask.count_nonzero()) < mask.numel()


def key_mask(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Returns the mask of the keys, or None if it hides none."""
    if mask is not None and not _is_plain(mask, (batch, keys)):
        raise Declined(_OTHER_MASK)
    return mask.detach() if hides_keys(mask) else None


class Prompt:
    """Each of `batch` sequences has `length` new tokens after `cached` earlier ones. The tensors
    are views of the caller's, so nothing here grows with the length."""

    def __init__(self, inputs: list[Tensor], cached: int, layers: Layers) -> None:
        ids, embeddings, positions, mask = inputs
        batch, length = (embeddings if ids is None else ids).shape[:2]
        check_tokens(ids, embeddings, (batch, length), layers.x)
        if ids is not None:
            check_vocabulary(int(ids.amin()), int(ids.amax()), layers.vocabulary)
        if positions is not None:
            check_positions(positions, batch, length, layers.positions.ndim == 2)
            positions = positions[-3:] if positions.ndim == 3 else positions
            positions = positions.expand(*positions.shape[:-2], batch, length)
        self.batch, self.length, self.cached = batch, length, cached
        self.ids, self.embeddings, self.positions = ids, embeddings, positions
        self.mask = key_mask(mask, batch, cached + length)
        if mask is None:
            return
        # GDN layers multiply their inputs by the mask.
        if (mask == 1).count_nonzero() != mask.count_nonzero():
            raise Declined("attention_mask has other values than 0 and 1")
        if mask.requires_grad and torch.is_grad_enabled():
            raise Declined("the call needs gradients")
