"""What the wrappers of all ops share: argument structs, the bound form and checks of options."""

import ctypes
import functools
import operator
import struct
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, ParamSpec

import numpy as np

from . import _tensor
from ._dlpack import current_stream
from ._library import UnsupportedError, error

Parameters = ParamSpec("Parameters")
FLAG = {False: 0, True: 1}


# A packed argument struct with no stream in it, and the GPU of its first tensor or None.
Call = tuple[bytes, int | None]
Layouts = tuple[_tensor.Layout | None, ...]


class ArgumentStruct:
    """A tw_<op>_args: its size, stream and tensors, then scalars in the `struct` format given.

    A model repeats a few layouts and options, so each combination is checked and encoded once,
    and a call only fills in the addresses. `reshape` may describe the same memory otherwise."""

    def __init__(
        self,
        tensors: tuple[str, ...],
        written: set[str],
        scalars: str,
        encode_scalars: Callable[..., tuple[Any, ...]],
        stream: bool = True,
        reshape: Callable[[Layouts], Layouts] = lambda layouts: layouts,
    ) -> None:
        self._names = tensors
        self._written = written
        self._struct = struct.Struct(
            f"N{'P' if stream else '0s'}{_tensor.FORMAT * len(tensors)}{scalars}0q"
        )
        self._no_stream = 0 if stream else b""
        self._addresses = slice(2, 2 + 2 * len(tensors), 2)
        self._encode_scalars = encode_scalars
        self._reshape = reshape
        self._cached_fields = functools.lru_cache(maxsize=1024, typed=True)(self._fields)

    def _fields(self, layouts: Layouts, *options: Any) -> list[Any]:
        fields: list[Any] = [self._struct.size, self._no_stream]
        for name, layout in zip(self._names, self._reshape(layouts), strict=True):
            fields += [0, _tensor.encode(name, layout, name in self._written)]
        return [*fields, *self._encode_scalars(*options)]

    def pack(self, arrays: list[Any], *options: Any) -> Call:
        """The result is valid while `arrays` is alive."""
        addresses, layouts = _tensor.read(self._names, arrays)
        try:
            fields = self._cached_fields(layouts, *options).copy()
        except TypeError:  # Either an option cannot be hashed, or this raises it again.
            fields = self._fields(layouts, *options)
        fields[self._addresses] = addresses
        first = layouts[0]
        return self._struct.pack(*fields), first[4] if first else None


def address_offset(tensor: int) -> int:
    """Of that tensor's address, in an argument struct with a stream."""
    return struct.calcsize("NP" + _tensor.FORMAT * tensor)


class Bound:
    """An op with its arguments packed once. Each call runs it on what the arrays then hold, on
    torch's current stream if they are on a GPU, and returns `out`. It keeps the arrays alive; they
    must not be resized or given other storage."""

    __slots__ = ("_arguments", "_context", "_function", "_gpu", "_owners", "out")

    def __init__(
        self,
        function: Callable[[ctypes.c_void_p, bytes], int],
        context: ctypes.c_void_p,
        call: Call,
        owners: list[object],
        out: Any,
    ) -> None:
        self._function = function
        self._context = context
        self._arguments, self._gpu = call
        self._owners = owners
        self.out = out

    def __call__(self) -> Any:
        arguments = self._arguments
        if self._gpu is not None:
            stream = current_stream(self._gpu)
            arguments = arguments[:8] + stream.to_bytes(8, sys.byteorder) + arguments[16:]
        if status := self._function(self._context, arguments):
            raise error(status)
        return self.out


class Traceable:
    """An argument that a compiled graph finds again by its id."""

    by_id: ClassVar[weakref.WeakValueDictionary[int, "Traceable"]] = weakref.WeakValueDictionary()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        cls.by_id[id(made)] = made
        return made


class Op(Generic[Parameters]):
    """Makes an op of the function that binds it: `op(...)` runs now, `op.bind(...)` later."""

    def __init__(self, bind: Callable[Parameters, Bound]) -> None:
        self.bind = bind
        self._name = bind.__name__
        self._positional = bind.__code__.co_varnames[: bind.__code__.co_argcount]
        functools.update_wrapper(self, bind)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None:
            if torch.compiler.is_compiling():
                from . import _traced

                return _traced.call(
                    self._name, dict(zip(self._positional, args, strict=False)) | kwargs
                )
            if torch._C._is_tracing():  # The trace would hold the empty output but not the op.
                raise UnsupportedError(
                    f"{self._name}: torch.jit.trace cannot record it; use torch.compile"
                )
        return self.bind(*args, **kwargs)()

    def __reduce__(self) -> str:
        """Pickles by name, as a function does."""
        return self._name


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
    """For a float32 field in which C takes 0 to mean the default."""
    if value is None:
        return 0.0
    if not isinstance(value, float | int | np.floating | np.integer):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    if not (1e-37 < value < 1e38 or -1e38 < value < -1e-37):
        raise ValueError(f"{name}: expected a finite, nonzero float32, got {value}")
    return value


def finite_float(name: str, value: float) -> float:
    return 0.0 if np.isscalar(value) and value == 0 else nonzero_float(name, value)
