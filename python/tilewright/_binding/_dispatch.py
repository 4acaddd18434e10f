"""`Op`, which runs a call eagerly or records it in a torch.compile graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec

from ._op import Bound, refuse_tracers
from ._outputs import TracedOutput

Parameters = ParamSpec("Parameters")


class Op(Generic[Parameters]):
    """An op: `op(...)` runs at once, and `op.bind(...)` returns a `Bound` to run later."""

    def __init__(
        self,
        bind: Callable[Parameters, Bound],
        output: TracedOutput | None,
        writes: tuple[str, ...],
        indices: tuple[str, ...],
    ) -> None:
        @functools.wraps(bind)
        def bind_and_hold(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Bound:
            bound = bind(*args, **kwargs)
            bound._take_hold()
            return bound

        self.bind, self._bind = bind_and_hold, bind
        self._name = bind.__name__
        self._output, self._writes, self._indices = output, writes, indices
        self._positional = bind.__code__.co_varnames[: bind.__code__.co_argcount]
        functools.update_wrapper(self, bind)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None:
            if torch.compiler.is_compiling():
                from . import _traced  # It imports torch.

                return _traced.call(self, args, kwargs)
            if torch._C._is_tracing():  # jit.trace makes sizes tensors, which cannot be packed.
                refuse_tracers(self._name)
        return self._bind(*args, **kwargs)()

    def __reduce__(self) -> str:
        """Pickles by name, as a function does."""
        return self._name


def op(
    *, output: TracedOutput | None, writes: tuple[str, ...] = (), indices: tuple[str, ...] = ()
) -> Callable[[Callable[Parameters, Bound]], Op[Parameters]]:
    """Makes an `Op` of a function that packs a call, and declares what torch.compile must know.

    Args:
        output: Makes the default `out` while tracing. It is None for an op that has no `out`.
        writes: The arguments that the op updates in place, apart from `out`.
        indices: The arguments for which a list may stand in for an index tensor.
    """
    return lambda bind: Op(bind, output, ("out", *writes), indices)
