"""What the wrappers of all ops share: packed argument structs, bound calls and option checks."""

import ctypes
import functools
import operator
import struct
import sys
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .._library import UnsupportedError, error
from . import _tensor
from ._storage import Hold, Snapshot, joint_snapshot
from ._streams import current_stream, hand_back
from ._traceable import Traceable as Traceable

FLAG = {False: 0, True: 1}
_join = b"".join
_NEVER_EQUAL: Snapshot = (), b"?", (), b""  # Makes every call run the full checks.


class _Torch:
    """The torch functions that every call uses, looked up once."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self.is_grad_enabled, self.forward_ad = torch.is_grad_enabled, torch.autograd.forward_ad
        self.any_requires_grad = torch._C._any_requires_grad
        self.increment_version = torch._C._increment_version
        self.is_tracing, self.count_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


_torch = functools.cache(_Torch)


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns a function that picks these positions as a sequence, even if there is only one."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Roles:
    """The names of a call's arrays, and functions that pick from those arrays the torch tensors,
    the torch tensors that are written, and the DLPack exporters."""

    __slots__ = ("exported", "names", "tensors", "torch", "written")

    def __init__(
        self, names: Sequence[str] = (), layouts: "Layouts" = (), written: Container[str] = ()
    ) -> None:
        # The type of a dtype tells which library the array is from.
        kinds = {i: type(layout[0]) for i, layout in enumerate(layouts) if layout}
        tensors = [i for i, kind in kinds.items() if kind.__module__ == "torch"]
        targets = [i for i in tensors if names[i] in written]
        exported = [i for i, kind in kinds.items() if kind is str]
        self.names = names
        self.tensors, self.written = _picker(tensors), _picker(targets)  # Only torch tensors.
        self.exported = _picker(exported) if exported else None  # Through DLPack.
        self.torch = _torch() if targets else None


# A packed argument struct with no stream in it, the GPU of its first tensor or None, and the roles.
Call = tuple[bytes, int | None, Roles]
Layouts = tuple[_tensor.Layout | None, ...]


class ArgumentStruct:
    """Packs a tw_<op>_args: its size, stream and tensors, then scalars in a `struct` format.

    A model repeats a few layouts and options, so each combination is checked and encoded once, and
    a call only fills in the addresses. `reshape` may give the arrays other shapes over the same
    memory. The last `late_tensors` follow the scalars, since the struct gained them later."""

    def __init__(
        self,
        tensors: tuple[str, ...],
        written: set[str],
        scalars: str,
        encode_scalars: Callable[..., tuple[Any, ...]],
        stream: bool = True,
        reshape: Callable[[Layouts], Layouts] = lambda layouts: layouts,
        late_tensors: int = 0,
    ) -> None:
        self._names = tensors
        self._written = written
        self._struct = struct.Struct(
            f"N{'P' if stream else '0s'}{_tensor.FORMAT * (len(tensors) - late_tensors)}{scalars}"
            f"{_tensor.FORMAT * late_tensors}0q"
        )
        self._pack: Callable[..., bytes] = self._struct.pack
        if late_tensors:
            end = 2 + 2 * len(tensors)
            late = end - 2 * late_tensors
            self._pack = lambda *f: self._struct.pack(*f[:late], *f[end:], *f[late:end])
        self._no_stream = 0 if stream else b""
        self._addresses = slice(2, 2 + 2 * len(tensors), 2)
        self._encode_scalars = encode_scalars
        self._reshape = reshape
        self._cached_fields = functools.lru_cache(maxsize=1024, typed=True)(self._fields)

    def _fields(self, layouts: Layouts, *options: Any) -> tuple[list[Any], Roles]:
        fields: list[Any] = [self._struct.size, self._no_stream]
        for name, layout in zip(self._names, self._reshape(layouts), strict=True):
            fields += [0, _tensor.encode(name, layout, name in self._written)]
        roles = Roles(self._names, layouts, self._written)
        return [*fields, *self._encode_scalars(*options)], roles

    def pack(self, arrays: list[Any], *options: Any) -> Call:
        """Packs a call, which stays valid while `arrays` is alive."""
        addresses, layouts = _tensor.read(self._names, arrays)
        try:
            fields, roles = self._cached_fields(layouts, *options)
        except TypeError:  # An option is unhashable, or else the same error is raised again.
            fields, roles = self._fields(layouts, *options)
        fields = fields.copy()
        fields[self._addresses] = addresses
        first = layouts[0]
        return self._pack(*fields), first[4] if first else None, roles


def owned_pointer(
    destroy: Callable[..., None], value: int | None, *kept: object
) -> ctypes.c_void_p:
    """Returns a pointer that calls `destroy` when it is collected, and keeps `kept` until then.

    The cycle collector runs finalizers before a cycle's `__del__` methods, which may still call
    ops. It does not track NumPy arrays, so the pointer is stored in one. Nothing is destroyed at
    exit, because a daemon thread may still be inside an op."""
    cell: Any = np.array([value], np.uintp)
    weakref.finalize(cell, lambda *_: destroy(ctypes.c_void_p(value)), *kept).atexit = False
    return ctypes.c_void_p.from_buffer(cell)


def address_offset(tensor: int) -> int:
    """Returns the offset of that tensor's data pointer in an argument struct with a stream."""
    return struct.calcsize("NP" + _tensor.FORMAT * tensor)


class Handle(Protocol):
    """An object of the C library that a call reads and that borrows memory, such as weights."""

    tensors: list[Any]  # The torch tensors that its values come from.

    @property
    def hold(self) -> Hold | None:
        """The one hold that `check` asks, or None if `check` does more than that."""

    @property
    def may_change(self) -> bool:
        """Whether `check` can ever fail."""

    def check(self) -> str | None:
        """Returns None if a call may still use the object. Otherwise raises, or returns the name of
        the array that has moved."""


class Bound:
    """An op with its arguments packed once, as `op.bind(...)` returns it.

    Each call runs the op on the arrays' current contents and returns `out`. On a GPU it uses
    torch's current stream. It keeps the arrays alive, and raises ValueError if one of them has been
    given other memory since it was bound."""

    __slots__ = (
        *("_arguments", "_context", "_function", "_gpu", "_handles", "_hold", "_owners"),
        *("_roles", "_snapshot", "_targets", "_tensors", "_torch", "out"),
    )

    def __init__(
        self,
        function: Callable[[ctypes.c_void_p, bytes], int],
        context: ctypes.c_void_p,
        call: Call,
        owners: Sequence[Any],
        out: Any,
        handles: Sequence[Handle] = (),
    ) -> None:
        """`owners` starts with the arrays of the call, in the struct's order."""
        self._function = function
        self._context = context
        self._arguments, self._gpu, self._roles = call
        self._owners = owners
        self._handles = handles
        self._snapshot: Snapshot | None = None  # A call that runs at once has nothing to check.
        self._torch = torch = self._roles.torch
        self._targets = self._roles.written(owners) if torch else ()
        self._tensors: list[Any] | None = None
        self.out = out

    def __call__(self) -> Any:
        if (snapshot := self._snapshot) is not None:  # This is `Hold.moved` for all holds at once.
            outer, outer_bytes, inner, inner_bytes = snapshot
            if _join(outer) != outer_bytes or _join(inner) != inner_bytes:
                self._check_memory()
        torch = self._torch
        if torch is not None:
            if torch.is_tracing() or torch.count_modes():
                refuse_tracers(self._name)
            if torch.forward_ad._current_level >= 0:
                _autograd().refuse_tangents(self._name, self._gather())
        status = 0
        try:
            if self._gpu is None:
                status = self._function(self._context, self._arguments)
            else:
                status = self._enqueue(current_stream(self._gpu))
            if torch is not None and not status and (targets := self._targets):
                torch.increment_version(targets)  # This is `_announce_writes`, without a call.
                if torch.is_grad_enabled() and torch.any_requires_grad(
                    self._tensors or self._gather()
                ):
                    _autograd().mark(self._name, targets, self._gather())
        except BaseException:  # Python raises for Ctrl-C just after the op has written.
            if not status:
                self._announce_writes()
            raise
        if status:
            raise error(status)
        return self.out

    def _announce_writes(self) -> None:
        """Makes a backward pass fail if it has saved a written tensor, or goes through one."""
        if (torch := self._torch) is not None and (targets := self._targets):
            torch.increment_version(targets)
            if torch.is_grad_enabled() and torch.any_requires_grad(self._gather()):
                _autograd().mark(self._name, targets, self._gather())

    def _enqueue(self, stream: int) -> int:
        arguments = self._arguments[:8] + stream.to_bytes(8, sys.byteorder) + self._arguments[16:]
        status = 0
        try:
            status = self._function(self._context, arguments)
        finally:
            if self._roles.exported and not status:
                hand_back(self._roles.exported(self._owners), stream)
        return status

    def _gather(self) -> list[Any]:
        """Collects and remembers all torch tensors of the call, including those of its weights."""
        tensors = [*self._roles.tensors(self._owners)]
        for handle in self._handles:
            tensors += handle.tensors
        self._tensors = tensors
        return tensors

    def _take_hold(self) -> None:
        """Prepares the call for running later, when its arrays may have been given other memory."""
        self._hold = Hold(zip(self._roles.names, self._owners, strict=False))
        self._take_snapshot()
        # Inference tensors have no version to increment, and trying is slow with cold caches.
        if all(target.is_inference() for target in self._targets):
            self._targets = ()

    def _take_snapshot(self) -> None:
        holds = [handle.hold for handle in self._handles if handle.may_change]
        if holds or self._hold.questions:
            self._snapshot = joint_snapshot([self._hold, *holds]) or _NEVER_EQUAL

    def _check_memory(self) -> None:
        name = self._hold.moved()
        for handle in self._handles:
            name = name or (handle.check() if handle.may_change else None)
        if name:
            raise ValueError(f"{name}: has been given other memory; bind the call again")
        if self._snapshot is not _NEVER_EQUAL:  # A field has changed, but no memory has moved.
            self._take_snapshot()

    @property
    def _name(self) -> str:
        return self._function.__name__.removeprefix("tw_")


def _autograd() -> Any:
    from . import _autograd  # It imports torch.

    return _autograd


def is_making_fx(torch: Any) -> bool:
    if not torch._C._len_torch_dispatch_stack():
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def refuse_tracers(op: str) -> None:
    """Raises under jit.trace and make_fx, whose traces would hold the empty output but no op."""
    torch = sys.modules["torch"]
    if torch._C._is_tracing() or is_making_fx(torch):
        tracer = "torch.jit.trace" if torch._C._is_tracing() else "make_fx"
        raise UnsupportedError(f"{op}: {tracer} cannot record it; use torch.compile")


def choice(name: str, value: Any, codes: Mapping[Any, int]) -> int:
    try:
        return codes[value]
    except (KeyError, TypeError):
        expected = " or ".join(map(repr, codes))
        raise ValueError(f"{name}: expected {expected}, got {value!r}") from None


def integer(name: str, value: int, bits: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}") from None
    if value.bit_length() >= bits:
        raise ValueError(f"{name}: expected a {bits}-bit integer, got {value}")
    return value


def nonzero_float(name: str, value: float | None) -> float:
    """Checks a value for a float32 field in which the C library takes 0 to mean the default."""
    if value is None:
        return 0.0
    if not isinstance(value, float | int | np.floating | np.integer):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    if not (1e-37 < value < 1e38 or -1e38 < value < -1e-37):
        raise ValueError(f"{name}: expected a finite, nonzero float32, got {value}")
    return value


def finite_float(name: str, value: float) -> float:
    return 0.0 if np.isscalar(value) and value == 0 else nonzero_float(name, value)
