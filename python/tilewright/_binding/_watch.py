"""Detects writes to the weights of split experts, so that their GPU copies can be refreshed.

A tensor's version counter misses writes through `.data`, to inference tensors and through NumPy.
But torch ends a storage's copy-on-write state before it hands out a writable pointer, and copies
nothing if the storage has no clone left. So that state serves as a dirty bit. Memory that torch did
not allocate, or of which NumPy or a DLPack consumer has a view, is compared with a snapshot
instead."""

import ctypes
import gc
import sys
from typing import Any

import numpy as np

from ._storage import owner_of
from ._tensor import Array, _family, read

_WRITES = "_tilewright_writes"  # Kept on the storage, which several splits may watch.


def arm(tensor: Array) -> bool:
    """Makes the tensor's storage copy-on-write, and returns whether torch allowed that."""
    try:
        sys.modules["torch"]._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is mapped, pinned, shared or another library's.
        return False
    return True


def _users(tensor: Array) -> tuple[int, int]:
    """Returns how many tensors share this one's storage, and how many C++ references it has beside
    that of its Python object."""
    storage = tensor.untyped_storage()  # Its Python object is a user too.
    return sys.modules["torch"]._C._storage_Use_Count(storage._cdata) - 1, tensor._use_count() - 1


def _may_be_exported(tensor: Array) -> bool:
    """A DLPack export is a C++ reference to a tensor on the storage. This looks for one that
    neither a view nor a leaf's gradient accumulator explains."""
    torch, (count, references) = sys.modules["torch"], _users(tensor)
    if count == 1 and not references:
        return False
    kinds = type(tensor), torch.Tensor, torch.nn.Parameter
    alive = [x for x in gc.get_referrers(*kinds) if type(x) in kinds and torch._C._has_storage(x)]
    aliases = [x for x in alive if torch._C._is_alias_of(x, tensor)]
    leaves = [x for x in aliases if x.requires_grad and x.is_leaf and not x.is_inference()]
    with torch.inference_mode(False):  # While these live, each leaf has an accumulator.
        edges = [*map(torch.autograd.graph.get_gradient_edge, leaves)]
    explained = len(edges) + sum(x._is_view() for x in aliases)
    return len(aliases) != count or sum(x._use_count() - 1 for x in aliases) != explained


def _has_dirty_bit(array: Array) -> bool:
    """Makes the storage copy-on-write if that can show every write, and returns whether it did."""
    torch, storage = sys.modules["torch"], array.untyped_storage()
    if torch._C._is_cow_tensor(array):
        return True
    # `numpy()` fixes the storage's size for good, and its view holds a tensor of its own.
    if (not storage.resizable() and _users(array)[0] > 1) or _may_be_exported(array):
        return False
    vars(storage)[_WRITES] = vars(storage).get(_WRITES, 0) + 1
    return arm(array)


def _is_constant(array: Array) -> bool:
    """Returns whether the memory is `bytes` or a read-only mapping. An array's own read-only flag
    is not enough, because other views may be writable."""
    owner = owner_of(array)
    try:
        return not isinstance(owner, np.ndarray) and memoryview(owner).readonly
    except TypeError:
        return False


def _as_integers(array: Array) -> np.ndarray[Any, Any]:
    """Views a host array as unsigned integers. The view does not keep the memory alive."""
    (address,), (layout,) = read(("experts",), [array])
    assert layout
    dtype, shape, strides = layout[:3]
    size = next((bits // 8 for bits in (32, 16) if str(dtype).endswith(str(bits))), 1)
    steps = strides if isinstance(dtype, np.dtype) else [size * stride for stride in strides]
    memory: Any = (ctypes.c_char * size).from_address(address)
    first = np.frombuffer(memory, f"u{size}")
    return np.lib.stride_tricks.as_strided(first, shape, steps, writeable=False)


class Watch:
    """Watches one array. Its first axis counts the experts, unless all experts share the array."""

    def __init__(self, array: Array, experts: int) -> None:
        self._array, self._experts = array, experts
        self._constant = _is_constant(array)
        self._writes = 0
        self._users: tuple[int, int] | None = None  # When the dirty bit was last tried.
        self._on_storage = vars(array.untyped_storage()) if _family[type(array)] == "torch" else {}
        self._snapshot: list[tuple[np.ndarray[Any, Any], bytearray]] | None = None

    def _writes_so_far(self) -> int:
        return int(self._on_storage.get(_WRITES, 0))

    def _take_dirty_bit(self) -> bool:
        if _family[type(self._array)] != "torch":
            return False
        self._users = _users(self._array)
        if taken := _has_dirty_bit(self._array):
            self._snapshot, self._writes = None, self._writes_so_far()
        return taken

    def start(self, resident: list[int]) -> None:
        """Records that the copies of these experts are up to date."""
        if self._constant or not resident:
            self._snapshot = []
        elif not self._take_dirty_bit():
            whole = np.atleast_1d(_as_integers(self._array))
            parts = [whole[e : e + 1] for e in resident] if len(whole) == self._experts else [whole]
            self._snapshot = [(part, bytearray(part.tobytes())) for part in parts]

    def changed(self) -> bool:
        """Returns whether the array may have been written. A read through a raw pointer, as in
        saving the weights, can count as a write."""
        if self._snapshot is None:
            clean = sys.modules["torch"]._C._is_cow_tensor(self._array)
            return not clean or self._writes != self._writes_so_far()
        if not self._snapshot:
            return False
        if any(saved != np.ascontiguousarray(part).data for part, saved in self._snapshot):
            return True
        if self._users is not None and self._users != _users(self._array):  # Views may have gone.
            self._take_dirty_bit()
        return False
