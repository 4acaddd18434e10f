"""A DynamicCache whose keys and values are ggml's q8_0 blocks. A program works in the blocks
themselves. Any other call gets a dequantised copy of one layer at a time, so the cache suits every
attention implementation."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..attention import kv_append
from ._calls import Module, Tensor

_COLUMNS, _BYTES = 32, 34  # Of a block: a float16 d, and an int8 code for each column.


def _dequantise(stored: Tensor, dtype: Any) -> Tensor:
    blocks = stored.unflatten(-1, (-1, _BYTES))
    d, codes = blocks[..., :2].view(torch.float16), blocks[..., 2:].view(torch.int8)
    return (d.float() * codes).flatten(-2).to(dtype)


class Q8Layer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are uint8 [B, Hkv, S, 34 D / 32]."""

    @staticmethod
    def takes(head_size: int) -> bool:
        return head_size % _COLUMNS == 0

    @staticmethod
    def row_bytes(head_size: int) -> int:
        return -(-head_size // _COLUMNS) * _BYTES

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        self.keys, self.values = (key_states.new_empty(0, dtype=torch.uint8) for _ in "kv")

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        new = key_states, value_states
        if torch.is_grad_enabled() and any(x.requires_grad for x in new):
            raise ValueError("past_key_values: q8_0 has no gradients, so use torch.no_grad()")
        if key_states.shape != value_states.shape or not self.takes(key_states.shape[-1]):
            raise ValueError(
                "past_key_values: q8_0 needs keys and values of one head size that is a multiple "
                f"of {_COLUMNS}, got {key_states.shape[-1]} and {value_states.shape[-1]}"
            )
        if not self.is_initialized:
            self.lazy_initialization(*new)
        cached, (batch, heads, tokens, size) = self.get_seq_length(), key_states.shape
        shape = batch, heads, cached + tokens, self.row_bytes(size)
        k, v = (key_states.new_empty(shape, dtype=torch.uint8) for _ in "kv")
        if cached:
            k[:, :, :cached], v[:, :, :cached] = self.keys, self.values
        kv_append(*(x.transpose(1, 2) for x in (*new, k, v)))
        self.keys, self.values = k, v
        return _dequantise(k, key_states.dtype), _dequantise(v, value_states.dtype)


def q8_0_cache(model: Module) -> DynamicCache:
    """Returns an empty cache to pass to the model as `past_key_values`. Its layers of full
    attention hold their keys and values in q8_0, which takes 53% of the memory of 16-bit floats."""
    cache = DynamicCache(config=model.config)
    cache.layers = [Q8Layer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    if Q8Layer not in map(type, cache.layers):
        raise ValueError("model: has no layer of full attention, whose cache could be q8_0")
    return cache
