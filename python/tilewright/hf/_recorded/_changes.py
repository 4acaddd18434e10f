"""Detects changes to thousands of dicts, objects and tensors without a loop in Python.

Asking each of them in Python would take longer than a small model's decode step. So the raw words
that a change would alter are gathered with one call of NumPy: a dict's version tag, an object's
type, and the fields of a TensorImpl and of its storage. The objects themselves are asked only once
a word has changed, or every time if this Python or this torch lays them out differently."""

import ctypes
import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..._binding._storage import Words
from .._calls import Tensor

# Words from the start of each C structure. Reference counts are left out.
_TYPE, _VERSION_TAG, _TO_IMPL = [1], [3], [2, 3]
_IMPL, _STORAGE = range(2, 22), range(2, 7)


def _words(*groups: tuple[Iterable[int], Sequence[int]]) -> Words:
    """Each group has some structures' addresses, and the words to read in each."""
    size = ctypes.sizeof(ctypes.c_size_t)
    parts = [np.fromiter(starts, np.intp)[:, None] + size * np.array(at) for starts, at in groups]
    return Words(np.concatenate([part.ravel() for part in parts]))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()
    where = tensor._cdata, storage._cdata, storage.nbytes(), torch._C._data_address(tensor)
    return *where, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Watch:
    """Tells whether some dicts still hold the same objects, some objects still have their types,
    and some tensors still have their memory and layout. It keeps all of them alive. Writes to a
    tensor's elements are no change."""

    def __init__(self, dicts: list[Any], objects: list[Any], tensors: list[Tensor]) -> None:
        self._dicts, self._objects, self._tensors = dicts, objects, tensors
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._contents, self._layouts = self._list_contents(), [*map(_layout, tensors)]
        self._outer = _words(
            (map(id, dicts), _VERSION_TAG),
            (map(id, objects), _TYPE),
            (map(id, tensors), _TO_IMPL),
            ((storage._cdata for storage in self._storages), _STORAGE),
        )
        # A TensorImpl is alive only while its Python object points to it, so it is read second.
        self._inner = _words(((tensor._cdata for tensor in tensors), _IMPL))

    def _list_contents(self) -> list[Any]:
        keys, values = self._dicts, map(dict.values, self._dicts)
        return [*itertools.chain(*keys, *values, map(type, self._objects))]

    def _has_same_words(self) -> bool:
        return not (self._outer.changed() or self._inner.changed())

    def has_changed(self) -> bool:
        if _words_show_changes() and self._has_same_words():
            return False
        now = self._list_contents()
        if len(now) != len(self._contents) or not all(map(operator.is_, now, self._contents)):
            return True
        if [*map(_layout, self._tensors)] != self._layouts:
            return True
        self._outer.accept()
        self._inner.accept()
        return False

    def accept_layouts(self) -> None:
        """Takes the tensors' layouts as they are now. Any later change of a word then counts, since
        describing the layouts again would be slow."""
        self._inner.accept()
        self._layouts = [] if _words_show_changes() else [*map(_layout, self._tensors)]


@functools.cache
def _words_show_changes() -> bool:
    """Tries each kind of change, and returns whether the words showed them all."""

    class Owner:
        value = 0

    def set_data(view: Callable[[Tensor], Tensor]) -> None:
        tensor.data = view(tensor.data)

    with torch.inference_mode(False):
        owner, hooks = Owner(), OrderedDict[int, int]()
        tensor, other = (torch.zeros(9, 4, dtype=torch.float16, device="cpu") for _ in range(2))
        changes: list[Callable[[], object]] = [
            lambda: setattr(owner, "value", 1),
            lambda: setattr(owner, "value", 2),
            lambda: setattr(owner, "__class__", type("Other", (Owner,), {})),
            lambda: hooks.update({0: 0}),
            lambda: torch.utils.swap_tensors(tensor, other),
            lambda: set_data(torch.clone),
            lambda: set_data(lambda data: data[:4]),
            lambda: set_data(torch.t),
            lambda: set_data(lambda data: data.as_strided(data.shape, data.stride(), 1)),
            lambda: set_data(lambda data: data.view(torch.bfloat16)),
            lambda: tensor.untyped_storage().resize_(1000),
        ]
        for change in changes:
            watch = Watch([vars(owner), hooks], [owner], [tensor])
            change()
            if watch._has_same_words():
                return False
    return True
