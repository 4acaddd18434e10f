"""Tensor subclasses that hold quantised weights in place of a model's parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import Weights, embedding
from ..weights import GGUF_TYPES, GRID_FORMATS, grid_beside
from ._scaled import dequantise

Module = Any
Tensor = Any
EightBits = Literal["int8", "q8_0"]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_Q8_BLOCK, _PIECE = 32, 1 << 22
_BESIDE = ("scales", "zeros", "tensor_scale")  # What `Weights` takes beside the codes.
_INNER = ("codes", *_BESIDE, "divisor", "tail", "row_order", "column_order")
_READ_ONLY = "quantised weights cannot be written: call tilewright.hf.unpatch"
_NO_MEMORY = "quantised weights have no dense memory: call tilewright.hf.unpatch"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
aten = torch.ops.aten


def _refuse_writes(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for place, formal in enumerate(op._schema.arguments):
        if formal.alias_info and formal.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(formal.name)
            if any(isinstance(tensor, _ReadOnly) for tensor in tree_leaves(given)):
                raise RuntimeError(_READ_ONLY)


def _mode_of(base: Tensor) -> Any:
    """Returns the inference mode in which to make a view. A view shares its base's version counter,
    so it must be an inference tensor exactly if its base is one."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(base.is_inference())


def _as_view(op: Any, first: Tensor, compute: Callable[[], Any]) -> Any:
    """Returns `compute()`, as a read-only tensor if `op` is a view op."""
    if not op.is_view or is_fake(first):
        return compute()
    below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
    with _mode_of(first), torch.no_grad(), below_autograd():
        return tree_map_only(torch.Tensor, _View, compute())


class _ReadOnly(torch.Tensor):  # type: ignore[misc]
    """Overrides the tensor methods that bypass `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _values(self) -> Tensor:
        return self.detach().new_empty(self.shape).copy_(self.detach())

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().numpy(force=force)
        array.flags.writeable = False
        return array

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)


class _View(_ReadOnly):
    """A slice or transpose of packed weights. It holds a dense copy, so it refuses writes, which
    would never reach the weights."""

    def __new__(cls, values: Tensor) -> Any:
        return torch.Tensor._make_subclass(cls, values)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _refuse_writes(op, args, kwargs)
        if op.has_kernel_for_dispatch_key(_COMPOSITE):
            return op.decompose(*args, **kwargs)
        args, kwargs = tree_map_only(Packed, Packed.dense, (args, kwargs))

        def compute() -> Any:
            with torch._C._DisableTorchDispatch():
                return op(*args, **kwargs)

        return _as_view(op, args[0], compute)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._values()


class Packed(_ReadOnly):
    """Quantised weights with the shape and dtype of the dense ones. A torch op gets a temporary
    dense copy, so the stock code stays correct, though slow.

    codes, format, scales, zeros, tensor_scale: As for `Weights`.
    divisor: The checkpoint's number, if `tensor_scale` is only its rounded reciprocal.
    tail: Further rows, in a format and a column order of their own.
    row_order: Row i is stored row `row_order[i]`.
    column_order: Stored column j is column `column_order[j]`. A stack has an order for each expert.
    transposed: The stack's shape is [E, K, N], although it is stored as [E, N, K].
    """

    def __new__(
        cls,
        shape: Any,
        dtype: Any,
        format: str,
        codes: Tensor,
        transposed: bool = False,
        **others: Tensor,
    ) -> "Packed":
        made: Packed = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=codes.device
        )
        made.__dict__.update(dict.fromkeys(_INNER), format=format, codes=codes, **others)
        made.transposed = transposed
        # Code that goes round the dispatcher would otherwise read through a null pointer.
        storage = torch.Tensor.untyped_storage(made)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        return made

    def _inner(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in _INNER if vars(self)[name] is not None}

    def _fields(self) -> dict[str, Any]:
        return self._inner() | {"transposed": self.transposed}

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._inner()), (self.dtype, self.format, self.transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> Any:
        return Packed(shape, rest[0], rest[1], transposed=rest[2], **inner)

    def _decoded(self, index: Any) -> Tensor:
        if self.scales is not None:
            return dequantise(self, index).to(self.dtype)
        codes = self.codes[index]
        if self.format in ("q8_0", "q4_0"):  # In torch, so that an embedding on a GPU stays there.
            has_bytes = self.format == "q8_0"
            blocks = codes.unflatten(-1, (-1, 2 + _Q8_BLOCK // (1 if has_bytes else 2)))
            scales = blocks[..., :2].contiguous().view(torch.float16).float()
            integers = blocks[..., 2:].view(torch.int8)
            if not has_bytes:
                integers = torch.cat([integers & 15, integers >> 4 & 15], -1) - 8
            return (integers * scales).flatten(-2).to(self.dtype)
        import gguf

        kind = gguf.GGMLQuantizationType[
            {own: name for name, own in GGUF_TYPES.items()}[self.format]
        ]
        values = gguf.quants.dequantize(codes.cpu().contiguous().numpy(), kind)
        return torch.from_numpy(values).to(codes.device, self.dtype)

    def dense(self, index: Any = ...) -> Tensor:
        """Dequantises the weights. `index` picks experts, or rows of a matrix that has no tail and
        no row order."""
        values = self._decoded(index)
        if (order := self.column_order) is not None:
            places = order.argsort() if order.ndim == 1 else order[index].argsort().unsqueeze(-2)
            values = values.gather(-1, places.expand_as(values))
        if self.tail is not None:
            values = torch.cat([values, self.tail.dense(index)], -2)
        if self.row_order is not None:
            values = values[..., self.row_order, :]
        return values.mT.contiguous() if self.transposed else values

    def expert(self, number: int) -> "Packed":
        """Returns one matrix of a stack, as it is stored and without its tail."""
        own = self._inner()
        inner = {name: own[name][number] for name in own.keys() - {"tail", "row_order"}}
        shape = self.codes.shape[1], self.shape[1 if self.transposed else 2]
        return Packed(shape, self.dtype, self.format, **inner)

    def _look_up(self, ids: Tensor) -> Tensor:
        is_plain = type(ids) is torch.Tensor and not is_fake(self) and self.column_order is None
        is_plain = is_plain and not (torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing())
        if is_plain and self.is_cpu and ids.is_cpu and self.dtype in DTYPES:
            out = ids.new_empty(*ids.shape, self.shape[1], dtype=self.dtype)
            try:
                return embedding(ids, handle(self), out=out)
            except ValueError as cause:  # As torch does for an id that is out of range.
                raise IndexError(str(cause)) from None
        rows = ids.flatten()  # A negative id must be refused, not counted from the end.
        return self.dense(rows.where(rows >= 0, len(self))).view(*ids.shape, self.shape[1])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        _refuse_writes(op, args, kwargs)
        if op in (aten.detach.default, aten.alias.default):
            with _mode_of(first):
                return Packed(first.shape, first.dtype, first.format, **first._fields())
        if op in (aten.clone.default, aten._to_copy.default):
            dtype, device = kwargs.get("dtype", first.dtype), kwargs.get("device", first.device)
            copy = op is aten.clone.default
            inner = {
                name: op(part, **kwargs) if name == "tail" else part.to(device, copy=copy)
                for name, part in first._inner().items()
            }
            return Packed(first.shape, dtype, first.format, **first._fields() | inner)
        if op is aten.embedding.default and first.tail is None and first.row_order is None:
            return first._look_up(args[1])
        if op is aten.select.int and first.ndim == 3 and args[1] == 0:
            return _as_view(op, first, lambda: first.dense(args[2]))
        if op.is_view and op.has_kernel_for_dispatch_key(_COMPOSITE):
            return op.decompose(*args, **kwargs)  # Inference mode does not decompose ops like `to`.

        def compute() -> Any:
            dense_args, dense_kwargs = tree_map_only(Packed, Packed.dense, (args, kwargs))
            return op(*dense_args, **dense_kwargs)

        return _as_view(op, first, compute)

    def share_memory_(self) -> "Packed":
        for part in stored(self):
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in stored(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _restore(self.detach().clone(), self.requires_grad, self._is_parameter())

    def __reduce_ex__(self, protocol: Any) -> Any:
        fields = self.shape, self.dtype, self.format, self._fields()
        return _unpickle, (*fields, self.requires_grad, self._is_parameter())

    def _is_parameter(self) -> bool:
        return isinstance(self, torch.nn.Parameter)

    def __repr__(self) -> str:
        return f"Packed({list(self.shape)}, {self.dtype}, {self.format!r}, device={self.device})"


def _restore(weight: Packed, trains: bool, is_parameter: bool) -> Tensor:
    return torch.nn.Parameter(weight, trains) if is_parameter else weight.requires_grad_(trains)


def _unpickle(
    shape: Any, dtype: Any, format: str, inner: dict[str, Tensor], *flags: bool
) -> Tensor:
    return _restore(Packed(shape, dtype, format, **inner), *flags)


def stored(weight: Tensor) -> list[Tensor]:
    """Returns the plain tensors that hold a weight."""
    if type(weight) is not Packed:
        return [weight]
    return [plain for part in weight._inner().values() for plain in stored(part)]


def can_quantise(weight: Tensor, format: EightBits, transposed: bool = False) -> bool:
    return format != "q8_0" or weight.shape[-2 if transposed else -1] % _Q8_BLOCK == 0


def _quantise_rows(rows: Tensor, format: EightBits) -> tuple[Tensor, Tensor]:
    blocks = rows.float().view(len(rows), -1, _Q8_BLOCK) if format == "q8_0" else rows.float()
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    if format == "q8_0":
        scales = scales.half()
    codes = (blocks / scales.where(scales > 0, 1)).round().clamp(-127, 127).to(torch.int8)
    if format == "q8_0":
        codes = torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(1)
    return codes, scales


def quantise(weight: Tensor, format: EightBits, transposed: bool = False) -> Packed:
    """Quantises a few rows at a time, so that it takes little more memory than the result."""
    matrices = weight.detach().mT if transposed else weight.detach()
    rows = matrices.flatten(0, -2)
    step, sample = max(_PIECE // rows.shape[1], 1), _quantise_rows(rows[:1], format)
    wholes = [
        part.new_empty((len(rows), part.shape[1])) for part in sample[: 1 + (format != "q8_0")]
    ]
    for first in range(0, len(rows), step):
        parts = _quantise_rows(rows[first : first + step], format)
        for whole, part in zip(wholes, parts, strict=False):
            whole[first : first + step] = part
    inner = (whole.unflatten(0, matrices.shape[:-1]) for whole in wholes)
    fields = dict(zip(_INNER, inner, strict=False))
    return Packed(weight.shape, weight.dtype, format, transposed=transposed, **fields)


def owners(model: Module) -> Iterator[list[tuple[Module, str]]]:
    """Yields, for each parameter, the modules that hold it and their names for it. It keeps no
    parameter alive, so each is freed as soon as it is replaced."""
    found: dict[int, list[tuple[Module, str]]] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                found.setdefault(id(weight), []).append((module, name))
    return iter(found.values())


def replace(holders: list[tuple[Module, str]], weight: Tensor, trains: bool = False) -> None:
    parameter = torch.nn.Parameter(weight, requires_grad=trains and type(weight) is not Packed)
    for module, name in holders:
        module._parameters[name] = parameter


_handles: dict[tuple[Any, ...], Weights] = {}
_MOST_HANDLES = 16384


def description(weight: Tensor) -> tuple[Any, ...]:
    """Returns a hashable key for where and how a weight is stored, without its tail."""
    if type(weight) is not Packed:
        return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, weight.device
    beside = [description(part) for name in _BESIDE if (part := vars(weight)[name]) is not None]
    return description(weight.codes), weight.format, weight.dtype, *beside


def column_order(weight: Tensor) -> Tensor:
    return weight.column_order if type(weight) is Packed else None


def same_order(first: Tensor, second: Tensor) -> bool:
    """Compares two column orders, either of which may be None."""
    return first is second or (first is not None and second is not None and first.equal(second))


@functools.cache
def _grid(format: str, device: Any) -> Tensor:
    """A `handle` owns nothing, so a GPU's copy of the grid must be kept here."""
    with torch.inference_mode(False):
        return grid_beside(format, torch.empty(0, device=device))


def owning_handle(weight: Tensor) -> Weights:
    if type(weight) is Packed:
        beside = {name: part for name, part in weight._inner().items() if name in _BESIDE}
        if weight.format in GRID_FORMATS:
            beside["grid"] = _grid(weight.format, weight.device)
        made = Weights(weight.codes, weight.format, **beside)
        made._handle.arrays = []  # Nothing writes them, so split experts need not watch them.
        return made
    return Weights(weight)


def handle(weight: Tensor) -> Weights:
    """Returns `Weights` for a dense tensor, or for a packed one without its tail. They are cached
    by `description` and own nothing, so the tensors may move or be freed between calls."""
    key = description(weight)
    found = _handles.get(key)
    if found is None:
        if len(_handles) >= _MOST_HANDLES:
            _handles.clear()
        found = owning_handle(weight)
        found._let_go()
        _handles[key] = found
    return found
