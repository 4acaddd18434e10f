"""Keeps borrowed memory alive, and detects when its owner replaces it anyway."""

import ctypes
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from . import _dlpack
from ._tensor import Array, _family, check_allocated

_join = b"".join
_WORD = ctypes.sizeof(ctypes.c_size_t)


def owner_of(array: Array) -> Any:
    """Returns the object at the end of a NumPy array's chain of views, or any other array
    itself."""
    base: Any
    while True:
        if isinstance(array, memoryview):
            base = array.obj
        else:  # as_strided puts an object that is no array into the chain.
            base = getattr(array, "base", None) if hasattr(array, "__array_interface__") else None
        if base is None:
            return array
        array = base


def _check_within(name: str, view: Array, tensor: Array) -> None:
    storage = tensor.untyped_storage()
    if not 0 <= view.ctypes.data - storage.data_ptr() < storage.nbytes():
        raise ValueError(f"{name}: is a view of a tensor that has been given other memory")


@functools.lru_cache(1024)
def _window(address: int, words: int) -> memoryview:
    """Calls that share a tensor share its views, which then stay in the CPU's cache."""
    return memoryview((ctypes.c_size_t * words).from_address(address)).cast("B")


def _view_of(address: int, words: int, *expected: int) -> memoryview | None:
    """Returns a view of the words after an object's two-word header, or None if the expected values
    are not among them."""
    view = _window(address + 16, words)
    return view if set(expected) <= set(view.cast("P")) else None


# The outer views and the bytes that they held, then the same for the inner views.
Snapshot = tuple[tuple[memoryview, ...], bytes, tuple[memoryview, ...], bytes]


class Fields:
    """Views of the raw fields that lead from some tensors to their memory, by object address.

    The outer views are into Python objects and storages, which a `Hold` keeps alive. The inner ones
    are into TensorImpls, which are alive only while the Python objects point to them. So the inner
    views may be read only after the outer ones have been found unchanged."""

    __slots__ = ("inner", "outer", "snapshot")

    def __init__(self, outer: dict[int, memoryview], inner: dict[int, memoryview]) -> None:
        self.outer, self.inner = outer, inner
        first, second = tuple(outer.values()), tuple(inner.values())
        self.snapshot: Snapshot = first, _join(first), second, _join(second)


def joint_snapshot(holds: Iterable["Hold | None"]) -> Snapshot | None:
    """Returns one snapshot for holds that have just been found unmoved, with each shared tensor or
    storage in it once. Returns None if any of them has no fields to watch."""
    outer: dict[int, memoryview] = {}
    inner: dict[int, memoryview] = {}
    for hold in holds:
        if hold is None or hold.fields is None:
            return None
        outer |= hold.fields.outer
        inner |= hold.fields.inner
    return Fields(outer, inner).snapshot


class Words:
    """Reads many scattered words with one NumPy gather, which is far quicker than joining views of
    them. Its array spans all the addresses between the words, but only they are read."""

    def __init__(self, addresses: Any) -> None:
        places = np.unique(np.asarray(addresses, np.intp)) // _WORD
        low, high = map(int, places[[0, -1]]) if places.size else (1, 1)
        span = {"data": (low * _WORD, False), "shape": (high - low + 1,), "version": 3}
        owner = types.SimpleNamespace(__array_interface__={**span, "typestr": f"u{_WORD}"})
        self._take, self._places = np.asarray(owner).take, places - low
        self.accept()

    @classmethod
    def of_views(cls, views: Iterable[Any]) -> "Words":
        starts = [(ctypes.addressof(view.obj), view.nbytes) for view in views]
        return cls([word for first, size in starts for word in range(first, first + size, _WORD)])

    def accept(self) -> None:
        self._before = self._take(self._places).tobytes()

    def changed(self) -> bool:
        return self._take(self._places).tobytes() != self._before


class Hold:
    """Keeps the memory of some arrays alive, and tells whether it has moved.

    A reference to an array does not keep its memory. torch can give a tensor other storage (`.data
    =`, `set_`) or a storage other memory (`resize_`, `share_memory_`). So `questions` has functions
    that return a tensor's storage, size and address, whose answers must not change. NumPy arrays
    and buffers are made to refuse a resize instead.

    Calling torch is slow, so the questions are asked only once a byte has changed in `fields`. If
    this version of torch lays its objects out differently, they are asked every time.

    With `reads_only`, the questions do not count as a write to copy-on-write storage."""

    __slots__ = ("_answers", "_kept", "_names", "_tensors", "fields", "questions")

    def __init__(self, arrays: Iterable[tuple[str, Array]] = (), reads_only: bool = False) -> None:
        self._kept: list[object] = []
        self._names: list[str] = []
        self._tensors: list[Array] = []
        self.questions: list[Callable[[], object]] = []
        for name, array in arrays:
            if array is not None:
                questions = self._take(name, array, reads_only)
                self.questions += questions
                self._names += [name] * len(questions)
        self._answers = [ask() for ask in self.questions]  # These keep the storages alive.
        self.fields = self._find_fields()

    def _find_fields(self) -> Fields | None:
        outer: dict[int, Any] = {}
        inner: dict[int, Any] = {}
        for tensor in self._tensors:
            if tensor is None:
                return None
            storage, address = (
                tensor.untyped_storage(),
                sys.modules["torch"]._C._data_address(tensor),
            )
            outer[id(tensor)] = _view_of(id(tensor), 2, tensor._cdata)
            outer[storage._cdata] = _view_of(storage._cdata, 5, address, storage.nbytes())
            inner[tensor._cdata] = _view_of(tensor._cdata, 1, storage._cdata)
        found = all(view is not None for view in (*outer.values(), *inner.values()))
        return Fields(outer, inner) if found else None

    def _take(self, name: str, array: Array, reads_only: bool) -> list[Callable[[], object]]:
        if _family[type(array)] == "other":
            if _dlpack.borrow(name, array).copied:
                return []
            self._tensors.append(None)
            # Borrowing again also orders the exporter's pending work before the call.
            return [lambda: _dlpack.borrow(name, array).address]
        owner = owner_of(array)
        if _family[type(owner)] == "torch":
            check_allocated(name, owner)
            if owner is not array and array.size:
                _check_within(name, array, owner)
            self._tensors.append(owner)
            questions = [owner.untyped_storage, owner.untyped_storage().nbytes]
            if not reads_only:
                return [*questions, owner.data_ptr]
            address = functools.partial(sys.modules["torch"]._C._data_address, owner)
            return [*questions, owner.storage_offset, address]
        if isinstance(owner, np.ndarray):  # A weak reference stops even resize(refcheck=False).
            self._kept.append(weakref.ref(owner))
            return []
        try:  # An mmap cannot be closed, nor a bytearray resized, while it exports a buffer.
            self._kept.append(memoryview(owner))
        except TypeError:  # An owner such as a capsule cannot free its memory early.
            pass
        except ValueError as cause:
            raise ValueError(f"{name}: its memory has been freed: {cause}") from cause
        return []

    def moved(self) -> str | None:
        """Returns the name of an array that is no longer where it was, or None."""
        if (fields := self.fields) is not None:
            outer, outer_bytes, inner, inner_bytes = fields.snapshot
            if _join(outer) == outer_bytes and _join(inner) == inner_bytes:
                return None
        answers = [ask() for ask in self.questions]
        if answers == self._answers:
            if fields is not None:
                self.fields = self._find_fields()
            return None
        pairs = zip(self._names, answers, self._answers, strict=True)
        return next(name for name, now, before in pairs if now != before)
