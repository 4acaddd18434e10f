"""Lets a program work in a DynamicCache, which keeps its classes and its format.

A GDN layer's states are updated in place, as stock code does. Stock code makes new keys and values
at each step. Here they are the front of larger buffers, and are lengthened in place. Nobody can
tell the difference while only the cache refers to them. If anyone else does, or they have been
replaced, the next step copies them to new buffers and leaves the old ones alone."""

import itertools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from .._calls import Declined, Tensor
from .._kv_cache import Q8Layer
from ._changes import Watch

_LEAST_ROOM = 256  # In tokens. A longer cache grows by half.


@dataclass(frozen=True)
class Shapes:
    """What a model needs of its cache's layers, without the batch axis."""

    dtype: Any
    heads: tuple[int, int]  # The number and the size of the KV heads.
    states: list[tuple[tuple[int, ...], tuple[int, ...]] | None]  # None for an attention layer.


def _check(tensor: Tensor, shape: tuple[int, ...], dtype: Any = None) -> None:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.requires_grad:
        raise Declined("the cache is empty, needs gradients or is not plain tensors on the CPU")
    if tensor.shape != shape or dtype not in (None, tensor.dtype):
        raise Declined("the cache has another shape or dtype than the step")


def cached_tokens(layers: list[Any], shapes: Shapes, batch: int) -> int:
    """Returns the length of a cache, if a program can work in it."""
    if len(layers) != len(shapes.states):
        raise Declined("the cache is empty, or has another number of layers")
    if len({*map(id, layers)}) < len(layers):
        raise Declined("the cache holds one layer twice")
    length, (heads, width), dtype, kind = None, shapes.heads, shapes.dtype, DynamicLayer
    if Q8Layer in map(type, layers):
        width, dtype, kind = Q8Layer.row_bytes(width), torch.uint8, Q8Layer
    for layer, states in zip(layers, shapes.states, strict=True):
        if type(layer) is not (LinearAttentionLayer if states else kind):
            raise Declined(f"the cache has a {type(layer).__name__}")
        if any(callable(value) for value in vars(layer).values()):
            raise Declined("a method of the cache is replaced")
        if states is None:
            length = layer.get_seq_length() if length is None else length
            for tensor in layer.keys, layer.values:
                _check(tensor, (batch, heads, length, width), dtype)
        elif layer.record_past or not layer.has_previous_state[0]:
            raise Declined("the cache is empty, or records its past for a rollback")
        else:
            _check(layer.conv_states[0], (batch, *states[0]))
            _check(layer.recurrent_states[0], (batch, *states[1]))
    if not length:
        raise Declined("the cache holds no keys")
    if any(getattr(layer, "cumulative_length_linear", length) != length for layer in layers):
        raise Declined("the cache's layers differ in length")
    return int(length)


class Buffers:
    """The memory of one cache. `pairs` has each layer's keys and values as [B, capacity, Hkv, D],
    or its conv state and recurrent state. It does not refer to the cache itself."""

    def __init__(self, layers: list[Any], length: int) -> None:
        self.length = length
        self.capacity = self.length + max(self.length // 2, _LEAST_ROOM)
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self._layers = layers.copy()
        self._fronts: list[Tensor] = []
        self._counts: list[Tensor] = []
        states, dicts = [], [*map(vars, layers)]
        for layer in layers:
            if isinstance(layer, DynamicLayer):
                self.pairs.append((self._move(layer, "keys"), self._move(layer, "values")))
                continue
            states += [layer.conv_states[0], layer.recurrent_states[0]]
            self.pairs.append((states[-2].detach(), states[-1].detach().mT))
            dicts += [layer.conv_states, layer.recurrent_states, layer.has_previous_state]
            if hasattr(layer, "cumulative_length_linear"):  # Not in older versions.
                self._counts.append(layer.cumulative_length_linear)
        self._states, self._tensors = states, self._fronts + states
        self._storages = [front.untyped_storage()._cdata for front in self._fronts]
        self._shape, self._strides = self._fronts[0].shape, self._fronts[0].stride()
        self._watch = Watch(dicts, self._layers, self._tensors)
        self._references: list[int] = []

    def _move(self, layer: Any, name: str) -> Tensor:
        old = getattr(layer, name)
        # The room is zeroed, since pickle and torch.save write a tensor's whole storage.
        buffer = old.new_zeros(*old.shape[:2], self.capacity, old.shape[3])
        front = old.new_empty(0).set_(buffer.untyped_storage(), 0, old.shape, buffer.stride())
        self._fronts.append(front.copy_(old))
        setattr(layer, name, front)
        return buffer.transpose(1, 2)

    def _count_references(self) -> list[int]:
        of_memory = map(torch._C._storage_Use_Count, self._storages)
        return [*map(sys.getrefcount, self._fronts), *of_memory]

    def can_append(self, layers: list[Any]) -> bool:
        return (
            self.length < self.capacity
            and layers == self._layers
            and not self._watch.has_changed()
            and not torch._C._any_requires_grad(self._tensors)
            and self._count_references() == self._references
        )

    def set_length(self, length: int) -> None:
        """Shows the cache the tokens that the program has written. It may be called again."""
        self.length = length
        shape = *self._shape[:2], length, self._shape[3]
        layout = itertools.repeat(shape), itertools.repeat(self._strides)
        list(map(torch.Tensor.as_strided_, self._fronts, *layout))
        torch._C._increment_version(self._states)
        if self._counts:
            with torch._C._InferenceMode(True):  # In it, tensors from either mode may be written.
                list(map(torch.Tensor.fill_, self._counts, itertools.repeat(length)))
        self._watch.accept_layouts()
        self._references = self._references or self._count_references()
