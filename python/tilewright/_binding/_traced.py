"""Runs ops under torch.compile.

The tracer cannot follow ctypes, so it sees one custom operator that is given the op's name, the
tensors that it reads and writes, and the whole call as text. When the graph runs, that operator
makes the eager call, which checks the arguments. Nothing here knows any op by name."""

import ast
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..split import SplitExperts
from ..weights import Experts, Weights, described
from ._autograd import Tensor, no_backward, trained_leaf
from ._op import Bound
from ._outputs import TracedOutput, has_axes
from ._traceable import Traceable

_SCALARS = (int, float, torch.SymInt, torch.SymFloat)
_parse = functools.lru_cache(maxsize=4096)(ast.literal_eval)


class _Declared(Protocol):
    """What an op declares about itself. `_dispatch.op` explains the last three."""

    _name: str
    _bind: Callable[..., Bound]
    _positional: tuple[str, ...]
    _output: TracedOutput | None
    _writes: tuple[str, ...]
    _indices: tuple[str, ...]


def _find(key: str) -> Traceable:
    try:
        return Traceable.by_key[key]
    except KeyError:
        raise ReferenceError(
            "the Context, Weights or SplitExperts that this graph was traced with no longer exists"
        ) from None


_EXPERTS_FIELDS = [field.name for field in dataclasses.fields(Experts)]
_MAKERS: dict[str, Any] = {
    "float": float,
    "object": _find,
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "weights": described,
    "experts": lambda *parts: Experts(**dict(zip(_EXPERTS_FIELDS, parts, strict=True))),
}


def _run(name: str, read: list[Tensor], written: list[Tensor], text: str) -> None:
    def make(node: Any) -> Any:
        if type(node) is not tuple:
            return node
        kind, *parts = node
        if kind in _MAKERS:
            return _MAKERS[kind](*map(make, parts))
        return (read if kind == "read" else written)[parts[0]]

    args, kwargs = _parse(text)
    op = getattr(sys.modules["tilewright"], name)
    with torch.no_grad():
        op._bind(*map(make, args), **{key: make(node) for key, node in kwargs.items()})()


_operator = torch.library.custom_op(
    "tilewright::run",
    _run,
    mutates_args=["written"],
    schema="(str name, Tensor[] read, Tensor(a!)[] written, str text) -> ()",
)
_operator.register_fake(lambda *arguments: None)


@torch.library.custom_op("tilewright::refuse", mutates_args=())  # type: ignore[untyped-decorator]
def _refuse(name: str, gradient: torch.Tensor) -> torch.Tensor:
    """Raises for a nonzero gradient. The backward graph is traced together with the forward graph,
    so only an operator inside it can raise at run time. That operator also runs, with zeros, for
    outputs that the loss does not depend on."""
    if gradient.float().any():
        raise no_backward(name)
    return gradient.new_zeros((), dtype=torch.float32)


@torch.library.custom_op("tilewright::depend", mutates_args=())  # type: ignore[untyped-decorator]
def _depend(name: str, value: torch.Tensor, sources: list[torch.Tensor]) -> torch.Tensor:
    return value.clone()


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.op, _, sources = inputs
    ctx.layouts = [(source.shape, source.device, source.dtype) for source in sources]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    zero = _refuse(ctx.op, gradient)
    return None, None, [zero.to(*kind).expand(shape) for shape, *kind in ctx.layouts]


_refuse.register_fake(lambda name, gradient: gradient.new_empty((), dtype=torch.float32))
_depend.register_fake(lambda name, value, sources: torch.empty_like(value))
_depend.register_autograd(_backward, setup_context=_remember)


class _Call:
    """Writes a call's arguments as Python literals, and collects its tensors. Each tuple in the
    text starts with its kind, which is a key of `_MAKERS`, "read" or "written"."""

    def __init__(self) -> None:
        self.read: list[Tensor] = []
        self.written: list[Tensor] = []
        self.behind: list[Tensor] = []  # Trainable tensors inside `Traceable` arguments.
        self.traceable = True

    def _node(self, kind: str, parts: Any, writes: bool = False) -> str:
        return f"('{kind}'," + "".join([self.text(part, writes) + "," for part in parts]) + ")"

    def text(self, value: Any, writes: bool) -> str:
        if isinstance(value, torch.Tensor):
            kind, tensors = ("written", self.written) if writes else ("read", self.read)
            tensors.append(value)
            return f"('{kind}',{len(tensors) - 1})"
        if value is None or isinstance(value, str):
            return f"{value!r}"
        if isinstance(value, torch.dtype):  # Ops take a dtype by its name too.
            return f"'{value}'"
        if isinstance(value, _SCALARS):
            value = guard_scalar(value)  # Specialises the graph, since a symbol has no text.
            return f"('float','{value!r}')" if isinstance(value, float) else f"{value!r}"
        if isinstance(value, list | tuple):
            return self._node("list" if isinstance(value, list) else "tuple", value, writes)
        if isinstance(value, Experts):
            return self._node(
                "experts", (value.gate, value.up, value.down, *value._gating, *value._biases)
            )
        # Passing the weights as graph inputs orders the op after the graph's writes to them.
        if isinstance(value, Weights) and _are_tensors(value._arrays):
            return self._node("weights", (value.format, *map(_as_input, value._arrays)))
        if isinstance(value, Weights | SplitExperts):
            self.behind += [tensor for tensor in value._handle.tensors if tensor.requires_grad]
        if isinstance(value, Traceable):
            return f"('object','{value._key}')"
        self.traceable = False
        return ""


def _as_input(part: Tensor) -> Tensor:
    """Views 4-bit and e8m0 tensors as uint8, which `Weights` accepts too. Inductor refuses them."""
    rare = part is not None and part.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    return part.view(torch.uint8) if rare else part


def _are_tensors(arrays: list[Any]) -> bool:
    return len(arrays) > 0 and all(x is None or isinstance(x, torch.Tensor) for x in arrays)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eager(op: _Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Breaks the graph and runs eagerly, for a call that cannot be recorded."""
    return op._bind(*args, **kwargs)()


def _index_tensor(value: Any, beside: Tensor) -> Any:
    if isinstance(value, list | tuple):
        return torch.tensor(value, dtype=None if value else torch.int64, device=beside.device)
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def call(op: _Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records one call of an op in the graph that is being traced, and returns its output."""
    name, given = op._name, dict(zip(op._positional, args, strict=False)) | kwargs
    first, out = given.get(op._positional[0]), kwargs.get("out")
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or not has_axes(first, 1):
        return _eager(op, args, kwargs)
    new_output = op._output if out is None else None
    if new_output is not None and (out := new_output(given)) is None:
        return _eager(op, args, kwargs)

    made = _Call()

    def text(key: str, value: Any) -> str:
        value = _index_tensor(value, first) if key in op._indices else value
        return made.text(value, key in op._writes)

    keys = (*op._positional, *[""] * len(args))
    positional = "".join([text(key, value) + "," for key, value in zip(keys, args, strict=False)])
    keywords = "".join([f"'{key}':{text(key, value)}," for key, value in kwargs.items()])
    if new_output is not None:
        new = text("out", out)  # Python's message for too many arguments would count it.
        keywords += f"'out':{new}" if len(args) <= len(op._positional) else ""
    tensors = [*made.read, *made.written, *made.behind] if torch.is_grad_enabled() else []
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    writes_leaf = sources and any(trained_leaf(tensor) is not None for tensor in made.written)
    # A graph would drop an op that writes nothing.
    if writes_leaf or not (made.traceable and made.written):
        return _eager(op, args, kwargs)

    read = [tensor.detach() for tensor in made.read]
    _operator(name, read, made.written, "[" + positional + "],{" + keywords + "}")
    for tensor in made.written if sources else []:
        if tensor.is_floating_point():
            tensor.copy_(_depend(name, tensor.detach(), sources))
    return out
