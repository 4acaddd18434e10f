"""Quantised weights that stand where a model's parameters stood."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_only

from ..weights import Weights

Module = Any
Tensor = Any
EightBits = Literal["int8", "q8_0"]
_Q8_BLOCK, _PIECE = 32, 1 << 22
_INNER = ("codes", "scales", "tail", "row_order", "column_order")
_READ_ONLY = "quantised weights cannot be written: call tilewright.hf.unpatch"
aten = torch.ops.aten


class Packed(torch.Tensor):  # type: ignore[misc]
    """It has the shape and dtype of the dense weights. Any op of torch's gets those, made for the
    occasion, so the stock code is right on it, though slow.

    codes, format, scales: As for `Weights`.
    tail: Further rows, in a format of their own.
    row_order: Row i is stored row `row_order[i]`.
    column_order: Stored column j is column `column_order[j]`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Any, dtype: Any, format: str, codes: Tensor, **others: Tensor) -> Any:
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        vars(made).update(dict.fromkeys(_INNER), format=format, codes=codes, **others)
        return made

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _inner(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in _INNER if vars(self)[name] is not None}

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._inner()), (self.dtype, self.format)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> Any:
        return Packed(shape, *rest, **inner)

    def _decoded(self, index: Any) -> Tensor:
        codes = self.codes[index]
        if self.scales is not None:
            return (codes.float() * self.scales[index]).to(self.dtype)
        if self.format == "q8_0":  # Here, so that an embedding on a GPU stays there.
            blocks = codes.unflatten(-1, (-1, 2 + _Q8_BLOCK))
            scales = blocks[..., :2].contiguous().view(torch.float16).float()
            return (blocks[..., 2:].view(torch.int8) * scales).flatten(-2).to(self.dtype)
        import gguf

        kind = gguf.GGMLQuantizationType[self.format.upper().replace("FP", "F")]
        values = gguf.quants.dequantize(codes.cpu().contiguous().numpy(), kind)
        return torch.from_numpy(values).to(codes.device, self.dtype)

    def dense(self, index: Any = ...) -> Tensor:
        """With `index`, only those experts, or those rows of a matrix with no tail or row order."""
        values = self._decoded(index)
        if self.tail is not None:
            values = torch.cat([values, self.tail.dense(index)], -2)
        if self.row_order is not None:
            values = values[..., self.row_order, :]
        return values if self.column_order is None else values[..., self.column_order.argsort()]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op in (aten.detach.default, aten.alias.default):
            return Packed(first.shape, first.dtype, first.format, **first._inner())
        if op in (aten.clone.default, aten._to_copy.default):
            dtype, device = kwargs.get("dtype", first.dtype), kwargs.get("device", first.device)
            copy = op is aten.clone.default
            inner = {
                name: op(part, **kwargs) if name == "tail" else part.to(device, copy=copy)
                for name, part in first._inner().items()
            }
            return Packed(first.shape, dtype, first.format, **inner)
        if op is aten.embedding.default:
            return first.dense(args[1].flatten()).view(*args[1].shape, first.shape[1])
        if op is aten.select.int and first.ndim == 3 and args[1] == 0:
            return first.dense(args[2])
        if op.overloadpacket is aten.to:  # In inference mode it arrives whole.
            return op.decompose(*args, **kwargs)
        if op._schema.is_mutable and (type(first) is Packed or type(kwargs.get("out")) is Packed):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(Packed, Packed.dense, (args, kwargs))
        return op(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Packed({list(self.shape)}, {self.dtype}, {self.format!r}, device={self.device})"


def stored(weight: Tensor) -> list[Tensor]:
    """The plain tensors that hold a weight."""
    if type(weight) is not Packed:
        return [weight]
    return [plain for part in weight._inner().values() for plain in stored(part)]


def can_quantise(weight: Tensor, format: EightBits) -> bool:
    return format != "q8_0" or weight.shape[-1] % _Q8_BLOCK == 0


def _quantise_rows(rows: Tensor, format: EightBits) -> tuple[Tensor, Tensor]:
    blocks = rows.float().view(len(rows), -1, _Q8_BLOCK) if format == "q8_0" else rows.float()
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    if format == "q8_0":
        scales = scales.half()
    codes = (blocks / scales.where(scales > 0, 1)).round().clamp(-127, 127).to(torch.int8)
    if format == "q8_0":
        codes = torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(1)
    return codes, scales


def quantise(weight: Tensor, format: EightBits) -> Packed:
    """Piece by piece, so that it takes little more memory than the result."""
    rows = weight.detach().flatten(0, -2)
    step, sample = max(_PIECE // rows.shape[1], 1), _quantise_rows(rows[:1], format)
    wholes = [
        part.new_empty((len(rows), part.shape[1])) for part in sample[: 1 + (format != "q8_0")]
    ]
    for first in range(0, len(rows), step):
        parts = _quantise_rows(rows[first : first + step], format)
        for whole, part in zip(wholes, parts, strict=False):
            whole[first : first + step] = part
    inner = (whole.unflatten(0, weight.shape[:-1]) for whole in wholes)
    return Packed(weight.shape, weight.dtype, format, **dict(zip(_INNER, inner, strict=False)))


def owners(model: Module) -> Iterator[list[tuple[Module, str]]]:
    """For each parameter, the modules that hold it and their names for it. It keeps no parameter
    alive, so each is freed as soon as it is replaced."""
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
    """Where and how it is stored, without its tail."""
    if type(weight) is not Packed:
        return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, weight.device
    scales = None if weight.scales is None else description(weight.scales)
    return description(weight.codes), weight.format, scales, weight.dtype


def owning_handle(weight: Tensor) -> Weights:
    if type(weight) is Packed:
        return Weights(weight.codes, weight.format, scales=weight.scales)
    return Weights(weight.detach())


def handle(weight: Tensor) -> Weights:
    """Of a dense tensor, or of a packed one without its tail. A handle only describes memory, so it
    is found by that description and owns nothing: weights may move or be freed between calls."""
    key = description(weight)
    found = _handles.get(key)
    if found is None:
        if len(_handles) >= _MOST_HANDLES:
            _handles.clear()
        found = _handles[key] = owning_handle(weight)
        found._arrays.clear()
    return found
