"""Binds ops to buffers of activations, and projections in any layout that a file gives them."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ... import Bound, Context, Weights, embedding, linear, multi_linear
from .._calls import Declined, Module, Tensor
from .._layers import _dense
from .._layers._swap import Rule, stock_class
from .._packed import Packed, column_order, handle, same_order

# Binds the calls of one layer, given its pair of tensors in the cache and the key mask.
CacheCalls = Callable[[Tensor, Tensor, Tensor], list[Bound]]
_MOST_TABLE_ROWS = 1 << 20  # The limit of `Weights`.


def expect(module: Module, kind: type) -> Module:
    if stock_class(module) is not kind:
        raise Declined(f"it has a {type(module).__name__} in place of a {kind.__name__}")
    return module


def follows(module: Module, rule: Rule) -> bool:
    return vars(type(module)).get("_rule") is rule


def patched(module: Module, rule: Rule) -> Module:
    if not follows(module, rule):
        raise Declined(f"a {type(module).__name__} is not patched")
    if obstacle := rule.obstacle(module):
        raise Declined(f"in a {type(module).__name__}, {obstacle}")
    return module


class Workspace:
    """Blocks of memory for the activations of up to `rows` tokens. Steps that never run at once
    may share it, and each uses the front of a block."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._blocks: list[Tensor] = []

    def take(self, row_bytes: int, in_use: set[int]) -> Tensor:
        """Returns the smallest block that fits and is not in use, and adds it to `in_use`."""
        size, sizes = self.rows * row_bytes, enumerate(map(torch.Tensor.numel, self._blocks))
        fitting = [(own, number) for number, own in sizes if own >= size and number not in in_use]
        _, number = min(fitting, default=(size, len(self._blocks)))
        if not fitting:
            self._blocks.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
        in_use.add(number)
        return self._blocks[number]


class Binder:
    """Collects calls on `rows` tokens. Whatever the ops cannot do raises `Declined`."""

    _shortest_run = 1  # In columns, that `_gather` takes.

    def __init__(self, workspace: Workspace, rows: int, dtype: Any, context: Context) -> None:
        self._workspace, self._rows, self._dtype, self._context = workspace, rows, dtype, context
        self._calls: list[Bound | tuple[int, CacheCalls]] = []
        self._in_use: set[int] = set()
        self._lookups: dict[tuple[int, bytes], Tensor] = {}

    def _add(self, op: Any, *arguments: Any, **options: Any) -> None:
        self._calls.append(op._bind(*arguments, **options, context=self._context))

    def _buffer(self, *shape: int, dtype: Any = None, more_rows: int = 0) -> Tensor:
        dtype, rows = dtype or self._dtype, self._rows + more_rows
        row_bytes = math.prod(shape) * dtype.itemsize
        block = self._workspace.take(row_bytes, self._in_use)
        return block[: rows * row_bytes].view(dtype).view(rows, *shape)

    def _checked(self, weight: Tensor) -> Tensor:
        if weight.dtype != self._dtype:
            raise Declined("its weights differ in dtype")
        return weight

    def _vector(self, weight: Tensor) -> Tensor:
        if type(weight) is Packed:
            raise Declined("a norm, a bias or a gate is quantised")
        return None if weight is None else weight.detach()

    def _matrix(self, module: Module, order: Tensor = None) -> Weights:
        """Returns the weights of a linear that is fused into another op, whose input has its
        columns in `order`."""
        weight = self._checked(patched(module, _dense.LINEAR).weight)
        is_whole = type(weight) is not Packed or weight.tail is None
        if module.bias is not None or not (is_whole and same_order(column_order(weight), order)):
            raise Declined("an MLP has biases or permuted weights")
        return handle(weight)

    def _embedding(self, table: Module, ids: Any, out: Tensor) -> None:
        if table.max_norm is not None or _is_permuted(table.weight):
            raise Declined("its embedding is renormalised or permuted")
        self._add(embedding, ids, handle(table.weight), out=out)

    def _gather(self, x: Tensor, order: Tensor, out: Tensor) -> Tensor:
        """out = x[:, order], as a lookup of the longest runs of columns that stay together."""
        starts = torch.nonzero(order.diff() != 1).flatten() + 1
        run = math.gcd(len(order), *starts.tolist())
        if run < min(self._shortest_run, len(order)):
            raise Declined("a projection's columns are permuted one by one")
        runs = order[::run] // run
        most = _MOST_TABLE_ROWS // len(runs)
        for source, target in zip(x.split(most), out.split(most), strict=True):
            if (key := (len(source), runs.numpy().tobytes())) not in self._lookups:
                rows = torch.arange(len(source), device="cpu")[:, None] * len(runs)
                self._lookups[key] = (rows + runs).flatten()
            table = Weights(source.view(-1, run))
            self._add(embedding, self._lookups[key], table, out=target.view(-1, run))
        return out

    def _in_order(self, x: Tensor, order: Tensor) -> Tensor:
        return x if order is None else self._gather(x, order, self._buffer(len(order)))

    def _project(
        self, x: Tensor, *linears: Module, out: Tensor = None, is_reordered: bool = False
    ) -> list[Tensor]:
        """Returns each linear's output, from one op. A GGUF file may hold a matrix in two parts, or
        with its rows or columns in another order. With `is_reordered`, x already has that one.
        Linears whose columns are in different orders take an op each. `out` is for one linear."""
        orders = [column_order(patched(module, _dense.LINEAR).weight) for module in linears]
        if not all(same_order(order, orders[0]) for order in orders):
            return [self._project(x, one)[0] for one in linears]
        x = x if is_reordered else self._in_order(x, orders[0])
        outs, parts, biases, targets, reordered = [], [], [], [], []
        for module in linears:
            weight = self._checked(module.weight)
            outs.append(self._buffer(len(weight)) if out is None else out)
            if type(weight) is Packed and weight.tail is not None:
                if module.bias is not None:
                    raise Declined("a projection in two parts has a bias")
                stored = self._buffer(len(weight))
                parts += [handle(weight), handle(weight.tail)]
                biases += [None, None]
                targets += stored.tensor_split([len(weight.codes)], 1)
                reordered.append((stored, weight.row_order, outs[-1]))
            else:
                parts.append(handle(weight))
                biases.append(self._vector(module.bias))
                targets.append(outs[-1])
        if parts[1:]:
            self._add(multi_linear, x, parts, biases=biases, out=targets)
        else:
            self._add(linear, x, parts[0], bias=biases[0], out=targets[0])
        for arguments in reordered:
            self._gather(*arguments)
        return outs


def _is_permuted(weight: Tensor) -> bool:
    return type(weight) is Packed and (weight.tail is not None or weight.column_order is not None)
