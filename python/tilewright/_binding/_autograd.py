"""Makes a backward pass through an op raise, since ops have no derivatives.

A tensor that an op writes from tensors that require gradients gets an autograd node that raises.
Without that node, a backward pass would silently leave the op out."""

import weakref
from typing import Any

import torch
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.autograd import forward_ad
from torch.utils.weak import WeakTensorKeyDictionary

from .._library import UnsupportedError

Tensor = Any


def no_backward(op: str) -> RuntimeError:
    return RuntimeError(f"{op}: has no backward pass; detach its inputs, or call it under no_grad")


def refuse_tangents(op: str, tensors: list[Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise UnsupportedError(f"{op}: has no forward-mode derivative; pass the primal values")


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, written: Tensor, op: str, *sources: Tensor) -> Tensor:
        context.op = op
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        raise no_backward(context.op)


def trained_leaf(tensor: Tensor) -> Tensor:
    """Returns the leaf that requires gradients and that this tensor is or is a view of, or None."""
    if tensor._base is not None and tensor._base.requires_grad:
        tensor = tensor._base
    return tensor if tensor.requires_grad and tensor.is_leaf else None


_written_leaves = WeakTensorKeyDictionary()  # The op that wrote each, and its version after that.


def _mark_leaf(op: str, leaf: Tensor) -> None:
    """A leaf cannot have a node, so a hook refuses its gradient until the leaf is written again."""
    reference = weakref.ref(leaf)

    def refuse(gradient: Tensor) -> None:
        if (alive := reference()) is not None:
            writer, version = _written_leaves[alive]
            if version == alive._version:
                raise no_backward(writer)

    if leaf not in _written_leaves:
        leaf.register_hook(refuse)
    _written_leaves[leaf] = op, leaf._version


def _with_history(tensor: Tensor) -> Tensor:
    """Returns the tensor, or its base if torch refuses to give the tensor's history. That happens
    to a view from `split` or `unbind` once its base has been written."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return tensor._base
    return tensor


def _has_edges(node: Any, sources: list[Tensor]) -> bool:
    edges = node.next_functions
    leaves = {id(earlier.variable) for earlier, _ in edges if hasattr(earlier, "variable")}
    return all(id(s) in leaves if s.is_leaf else (s.grad_fn, s.output_nr) in edges for s in sources)


def _add_nodes(op: str, targets: list[Tensor], sources: list[Tensor]) -> None:
    """Gives each target a node, unless one earlier call gave them all theirs from the same sources.
    A loop over the same buffers would otherwise grow the graph with every call."""
    calls = {getattr(target.grad_fn, "call", None) for target in targets}
    if len(calls) == 1 and None not in calls:
        own = {id(target) for target in targets}
        read = [_with_history(s) for s in sources if id(s) not in own and id(s._base) not in own]
        if all(t.grad_fn.op == op and _has_edges(t.grad_fn, read) for t in targets):
            return
    call = object()
    for target in targets:
        _NoBackward.apply(target, op, *map(_with_history, sources))
        target.grad_fn.call = call


def _holder_of_history(tensor: Tensor) -> Tensor:
    """Returns the tensor that gets the node: for a view its base, from which torch derives the
    view's history."""
    if not tensor._is_view():
        return tensor
    if tensor.output_nr == 0:
        _set_creation_meta(tensor, CreationMeta.DEFAULT)
    return tensor._base


def mark(op: str, written: list[Tensor], tensors: list[Tensor]) -> None:
    """Makes `written` depend on those of `tensors` that require gradients."""
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    targets = [t for t in written if t.is_floating_point() and not t.is_inference()]
    leaves = [trained_leaf(target) for target in targets]
    others = [target for target, leaf in zip(targets, leaves, strict=True) if leaf is None]
    _add_nodes(op, [*map(_holder_of_history, others)], sources)
    for leaf in leaves:
        if leaf is not None:
            _mark_leaf(op, leaf)
