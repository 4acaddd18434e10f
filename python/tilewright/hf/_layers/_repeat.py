"""Caches packed calls. A layer makes the same call for every token, apart from the addresses of its
input and output. So the call is checked and packed once, and looked up by a description of its
arguments."""

import struct
from collections.abc import Callable
from typing import Any

from ..._binding._op import Bound, Roles, address_offset
from ...context import handle_of
from .._calls import Module, Tensor, context_for, is_ordinary
from .._packed import description

_MOST_CALLS = 16384
_UNSEEN = Roles()  # The output is new and nothing needs a gradient, so autograd has no part.


class _Call:
    """A packed call with the addresses of x and the output left open. It owns no tensor, so weights
    may be freed between calls."""

    def __init__(self, first: Bound) -> None:
        self._function, self._gpu, self._shape = first._function, first._gpu, [*first.out.shape]
        out = next(i for i, owner in enumerate(first._owners) if owner is first.out)
        x_at, out_at, whole = address_offset(0), address_offset(out), first._arguments
        self._pieces = whole[:x_at], whole[x_at + 8 : out_at], whole[out_at + 8 :]
        self._pack = struct.Struct("{}sP{}sP{}s".format(*map(len, self._pieces))).pack
        self._handles = first._handles

    def on(self, module: Module, x: Tensor) -> Tensor:
        out, (start, middle, end) = x.new_empty(*self._shape), self._pieces
        arguments = self._pack(start, x.data_ptr(), middle, out.data_ptr(), end)
        context = handle_of(context_for(module, x), self._gpu)
        return Bound(self._function, context, (arguments, self._gpu, _UNSEEN), self._handles, out)()


_calls: dict[tuple[Any, ...], _Call] = {}


def run(
    bind: Callable[..., Bound | None],
    module: Module,
    x: Tensor,
    weights: tuple[Tensor, ...],
    *options: Any,
    takes_strides: bool = False,
) -> Tensor:
    """Runs `bind(x, *weights, *options)` on the module's context and returns its output. Returns
    None if `bind` does, or if the stock code must run. The op's first tensor must be x, and its
    output must have x's dtype."""
    if not is_ordinary(x, weights):
        return None
    x = x if takes_strides else x.contiguous()
    key = bind, x.shape, x.stride(), x.dtype, x.device, options, *map(description, weights)
    call = _calls.get(key)
    if call is None:
        first = bind(x, *weights, *options)
        if first is None:
            return None
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        call = _calls[key] = _Call(first)
    return call.on(module, x)
