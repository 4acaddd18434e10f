"""Lets a program work in a DynamicCache, which keeps its classes and its format.

A GDN layer's states are updated in place, as stock code does. Stock code makes new keys and values
at each step. Here they are the front of larger buffers, and are lengthened in place. Nobody can
tell the difference while only the cache refers to them. If anyone else does, or they have been
replaced, the next step copies them to new buffers and leaves the old ones alone."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from .._calls import Declined, Tensor
from .._kv_cache import Q8Layer
from .._layers._recurrent import start_states
from ._changes import Watch

_ROOM = 256  # In tokens.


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


def _check_layers(layers: list[Any], shapes: Shapes) -> tuple[int, Any]:
    """Returns the length and the dtype of a stored key."""
    if len(layers) != len(shapes.states):
        raise Declined("the cache is empty, or has another number of layers")
    if len({*map(id, layers)}) < len(layers):
        raise Declined("the cache holds one layer twice")
    width, dtype, kind = shapes.heads[1], shapes.dtype, DynamicLayer
    if Q8Layer in map(type, layers):
        if not Q8Layer.takes(width):
            raise Declined("the heads are not whole blocks of q8_0")
        width, dtype, kind = Q8Layer.row_bytes(width), torch.uint8, Q8Layer
    for layer, states in zip(layers, shapes.states, strict=True):
        if type(layer) is not (LinearAttentionLayer if states else kind):
            raise Declined(f"the cache has a {type(layer).__name__}")
        if any(callable(value) for value in vars(layer).values()):
            raise Declined("a method of the cache is replaced")
        if states and layer.record_past:
            raise Declined("the cache records its past for a rollback")
    return width, dtype


def _layers_of(cache: DynamicCache, shapes: Shapes) -> list[Any]:
    """A cache that was made without a config gets its layers in the first call."""
    is_lazy = not cache.layers and cache.layer_class_to_replicate is DynamicLayer
    return [DynamicLayer() for _ in shapes.states] if is_lazy else list(cache.layers)


def is_empty(cache: DynamicCache, shapes: Shapes, batch: int) -> bool:
    """Returns whether the cache is new or reset, so that `initialise` can take it."""
    _check_layers(layers := _layers_of(cache, shapes), shapes)
    for layer, states in zip(layers, shapes.states, strict=True):
        if layer.has_previous_state[0] if states else layer.get_seq_length():
            return False
        if getattr(layer, "cumulative_length_linear", 0):
            return False
        for tensor, shape in zip(_states_of(layer), states or (), strict=False):
            _check(tensor, (batch, *shape))
    return True


def initialise(cache: DynamicCache, shapes: Shapes, batch: int) -> None:
    """Gives an empty cache keys and values of no tokens, and states of zeros."""
    cache.layers[:] = _layers_of(cache, shapes)
    width, dtype = _check_layers(cache.layers, shapes)
    like = torch.empty(0, dtype=shapes.dtype, device="cpu")
    for layer, states in zip(cache.layers, shapes.states, strict=True):
        if states:
            start_states(layer, like, batch, *states)
        else:
            layer.lazy_initialization(like, like)
            layer.keys = layer.values = like.new_empty(
                batch, shapes.heads[0], 0, width, dtype=dtype
            )


def _states_of(layer: Any) -> list[Tensor]:
    if isinstance(layer, DynamicLayer):
        return []
    return [x for x in (layer.conv_states[0], layer.recurrent_states[0]) if x is not None]


@contextlib.contextmanager
def all_or_nothing(cache: DynamicCache, length: int) -> Iterator[None]:
    """Puts a cache of this length back as it is now if the block raises, even for Ctrl-C. Keys and
    values are only appended to, so they need no copy."""
    layers = cache.layers.copy()
    filled = [layer for layer in layers if length and isinstance(layer, DynamicLayer)]
    dicts = [vars(layer) for layer in layers if layer not in filled]
    values = [value for fields in dicts for value in fields.values()]
    dicts += [value for value in values if type(value) is dict]
    tensors = [*filter(torch.is_tensor, values), *itertools.chain(*map(_states_of, layers))]
    saved_dicts, saved_tensors = [*map(dict.copy, dicts)], [*map(torch.clone, tensors)]
    try:
        yield
    except BaseException:
        cache.layers[:] = layers
        for layer in filled:
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
        for fields, saved in zip(dicts, saved_dicts, strict=True):
            fields.clear()
            fields.update(saved)
        with torch._C._InferenceMode(True):  # In it, tensors from either mode may be written.
            list(map(torch.Tensor.copy_, tensors, saved_tensors))
        raise


def cached_tokens(layers: list[Any], shapes: Shapes, batch: int) -> int:
    """Returns the length of a cache that holds tokens, if a program can work in it."""
    length, heads, (width, dtype) = None, shapes.heads[0], _check_layers(layers, shapes)
    for layer, states in zip(layers, shapes.states, strict=True):
        if states is None:
            length = layer.get_seq_length() if length is None else length
            for tensor in layer.keys, layer.values:
                _check(tensor, (batch, heads, length, width), dtype)
        elif not layer.has_previous_state[0]:
            raise Declined("the cache's GDN layers are empty")
        else:
            _check(layer.conv_states[0], (batch, *states[0]))
            _check(layer.recurrent_states[0], (batch, *states[1]))
    if not length:
        raise Declined("the cache holds no keys")
    if any(getattr(layer, "cumulative_length_linear", length) != length for layer in layers):
        raise Declined("the cache's layers differ in length")
    return int(length)


def _capacity(length: int, new: int) -> int:
    """More steps follow a step. But none may follow a prompt, and in a large batch of short ones
    a fixed room would be most of the memory."""
    if new == 1:
        return length + max(length // 2, _ROOM)
    return length + new + min((length + new) // 8, _ROOM)


class Buffers:
    """The memory of one cache. `pairs` has each layer's keys and values as [B, capacity, Hkv, D],
    or its conv state and recurrent state. It does not refer to the cache itself."""

    def __init__(self, layers: list[Any], length: int, new: int) -> None:
        self.length, self.capacity = length, _capacity(length, new)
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
        buffer = old.new_empty(*old.shape[:2], self.capacity, old.shape[3])
        buffer[:, :, self.length :] = 0  # pickle and torch.save write a tensor's whole storage.
        front = old.new_empty(0).set_(buffer.untyped_storage(), 0, old.shape, buffer.stride())
        self._fronts.append(front.copy_(old))
        setattr(layer, name, front)
        return buffer.transpose(1, 2)

    def _count_references(self) -> list[int]:
        of_memory = map(torch._C._storage_Use_Count, self._storages)
        return [*map(sys.getrefcount, self._fronts), *of_memory]

    def can_append(self, layers: list[Any], new: int = 1) -> bool:
        return (
            self.length + new <= self.capacity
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
