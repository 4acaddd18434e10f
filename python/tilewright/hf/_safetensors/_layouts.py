"""The ways in which checkpoints store a quantised matrix [N, K], and how each becomes `Weights`.

A layout names the tensors of a matrix by what follows the module's name. G is the group size, and
nibbles fill a byte or an int32 from its lowest bits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._library import UnsupportedError
from .._calls import Tensor
from .._scaled import FP8_BLOCK, nibbles
from ._file import Stored

Parts = dict[str, Stored]
Shape = tuple[int, ...]
# The arguments of a `Packed`. What the kernels can read as it is stays `Stored`.
Fields = dict[str, Any]
FLOATS = ("BF16", "F16", "F32", "F64")
_E4M3, _E8M0 = ("F8_E4M3",), ("U8", "F8_E8M0")
_INT4_GROUP = 32  # The kernels' groups are multiples of this.
_Q8_BLOCK = 32
_AWQ_ROWS = (0, 2, 4, 6, 1, 3, 5, 7)  # The row that each nibble of a word belongs to.


@dataclass(frozen=True)
class Wanted:
    dtypes: tuple[str, ...]
    shape: Shape
    is_optional: bool = False

    def fits(self, stored: Stored) -> bool:
        """Makers differ in the axes of size 1 that they give to scales."""
        same = stored.shape == self.shape or (
            stored.dtype in FLOATS and _squeezed(stored.shape) == _squeezed(self.shape)
        )
        return same and stored.dtype in self.dtypes


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True)
class Layout:
    format: str
    wanted: Callable[[Shape], dict[str, Wanted]]  # The first holds the codes.
    convert: Callable[[Parts, Shape], Fields]
    columns: int = 1  # K must be a multiple of this.
    has_stacks: bool = True  # Whether one set of tensors may hold [E, N, K].
    is_widened: bool = False  # No kernel reads it, so `convert` gives its "values" in float32.


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _finite(stored: Stored) -> Tensor:
    if not (values := stored.read()).isfinite().all():
        raise ValueError(f"{stored} has a scale that is not finite")
    return values


def _require_zeros(parts: Parts) -> None:
    """Older symmetric checkpoints store their zero points all the same."""
    if (zeros := parts.get("weight_zero_point")) and zeros.read().any():
        raise UnsupportedError(f"{zeros} is not zero, although the scheme is symmetric")


def eight_bits(format: str, by: str, scale: str = "weight_scale") -> Layout:
    """FP8 or INT8 with a scale for the "tensor" or for each "channel"."""

    def wanted(shape: Shape) -> dict[str, Wanted]:
        grid = shape[:-1] if by == "channel" else shape[:-2]
        dtypes = _E4M3 if format == "fp8" else ("I8",)
        parts = {"weight": Wanted(dtypes, shape), scale: Wanted(FLOATS, grid)}
        return parts | {"weight_zero_point": Wanted(dtypes, (*grid, 1), is_optional=True)}

    def convert(parts: Parts, shape: Shape) -> Fields:
        _require_zeros(parts)
        scales = _finite(parts[scale]).float().view(*shape[:-2], -1, 1)
        return {"codes": parts["weight"], "scales": scales.expand(*shape[:-1], 1).contiguous()}

    return Layout(format, wanted, convert)


def block_fp8(block: Shape, scale: str) -> Layout:
    """Blocks at the edges may be partial. Unless the block's sides are multiples of the kernels',
    the weights are widened."""
    is_widened = any(side % FP8_BLOCK for side in block)

    def grid(shape: Shape, sides: Shape) -> Shape:
        return *shape[:-2], *map(_blocks, shape[-2:], sides)

    def wanted(shape: Shape) -> dict[str, Wanted]:
        return {"weight": Wanted(_E4M3, shape), scale: Wanted(FLOATS + _E8M0, grid(shape, block))}

    def convert(parts: Parts, shape: Shape) -> Fields:
        scales = _finite(parts[scale]).view(grid(shape, block))
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        side = 1 if is_widened else FP8_BLOCK
        ours = grid(shape, (side, side))
        for axis in -2, -1:
            wide = scales.float().repeat_interleave(block[axis] // side, axis)
            scales = wide.narrow(axis, 0, ours[axis])
        if is_widened:
            return {"values": parts["weight"].read().view(torch.float8_e4m3fn).float().mul_(scales)}
        return {"codes": parts["weight"], "scales": scales.contiguous()}

    format = "fp8 in blocks of {} x {}".format(*block) if is_widened else "block_fp8"
    return Layout(format, wanted, convert, is_widened=is_widened)


def microscaled(format: str, codes: str, scale: str = "weight_scale") -> Layout:
    """MXFP8 or MXFP4. gpt-oss's `weight_blocks` have an axis for the bytes of a block."""

    def wanted(shape: Shape) -> dict[str, Wanted]:
        *rows, columns = shape
        halves = (columns // 32, 16) if codes == "weight_blocks" else (columns // 2,)
        values = Wanted(_E4M3, shape) if format == "mxfp8" else Wanted(("U8",), (*rows, *halves))
        return {codes: values, scale: Wanted(_E8M0, (*rows, columns // 32))}

    return Layout(format, wanted, lambda p, _: {"codes": p[codes], "scales": p[scale]}, 32)


def nvfp4(codes: str, whole: str) -> Layout:
    """ModelOpt multiplies by its `weight_scale_2`, and compressed-tensors divides by its
    `weight_global_scale`."""

    def wanted(shape: Shape) -> dict[str, Wanted]:
        *rows, columns = shape
        return {
            codes: Wanted(("U8",), (*rows, columns // 2)),
            "weight_scale": Wanted(_E4M3, (*rows, columns // 16)),
            whole: Wanted(FLOATS, shape[:-2]),
        }

    def convert(parts: Parts, shape: Shape) -> Fields:
        number = _finite(parts[whole]).float().view(shape[:-2])
        beside = {"scales": parts["weight_scale"], "tensor_scale": number}
        if whole == "weight_global_scale":
            beside |= {"tensor_scale": 1 / number, "divisor": number}
            if not beside["tensor_scale"].isfinite().all():
                raise ValueError(f"{parts[whole]} is zero, and the weights are divided by it")
        return {"codes": parts[codes], **beside}

    return Layout("nvfp4", wanted, convert, 16)


def _groups(columns: int, group: int | None) -> int:
    return _blocks(columns, group or columns)


def _column_order(stored: Stored | None, group: int) -> Tensor:
    """Returns the order of the columns that brings each group together, or None if they are."""
    if stored is None:
        return None
    groups = stored.read()
    in_order = torch.arange(len(groups), dtype=groups.dtype, device="cpu") // group
    if groups.equal(in_order) or (groups == -1).all():  # compressed-tensors leaves -1 if unused.
        return None
    ordered, order = groups.sort(stable=True)
    if not ordered.equal(in_order):
        raise ValueError(f"{stored} does not put {group} columns into each group")
    return order


def _permute_columns(codes: Tensor, order: Tensor) -> None:
    halves = [(half // 2, (half % 2 * 4).byte()) for half in (order[::2], order[1::2])]
    for rows in codes.split(max((1 << 19) // codes.shape[1], 1)):
        low, high = (rows.gather(1, at.expand_as(rows)) >> shift for at, shift in halves)
        rows.copy_(low & 15 | high << 4)


def _int4(
    codes: Any, scales: Tensor, zeros: Tensor, g_idx: Stored | None, group: int | None, columns: int
) -> Fields:
    """Takes scales and zeros as [N, groups]. If the last group is partial, all are subdivided."""
    group = min(group or columns, columns)
    beside = {"scales": scales.float() if scales.dtype == torch.float64 else scales}
    if zeros is not None and (zeros != 8).any():
        beside["zeros"] = zeros
    if (ours := math.gcd(group, columns)) != group:
        wanted = torch.arange(0, columns, ours, device="cpu") // group
        beside = {name: part[:, wanted] for name, part in beside.items()}
    beside = {name: part.contiguous() for name, part in beside.items()}
    if (order := _column_order(g_idx, group)) is not None:
        codes = codes.read().view(torch.uint8) if isinstance(codes, Stored) else codes
        _permute_columns(codes, order)
        beside["column_order"] = order
    return {"codes": codes, **beside}


def _q8_0(
    unsigned: Tensor, scales: Tensor, origin: Stored, g_idx: Stored | None, group: int
) -> Fields:
    """Symmetric int8 in groups is GGUF's Q8_0, with each scale repeated. `unsigned` is [N, K] with
    128 added. float16 holds a bfloat16 scale exactly, down to 2^-17."""
    rows, columns = unsigned.shape
    halves = scales.half()
    if ((halves.float() - scales.float()).abs() > 2**-25).any():
        raise UnsupportedError(f"{origin} has a scale that float16 cannot hold")
    order = _column_order(g_idx, group)
    unsigned = unsigned if order is None else unsigned[:, order]
    groups = torch.arange(0, columns, _Q8_BLOCK, device="cpu") // group
    parts = halves[:, groups].contiguous().view(torch.uint8), unsigned.bitwise_xor_(128)
    blocks = torch.cat([part.reshape(rows, len(groups), -1) for part in parts], -1)
    return {"codes": blocks} | ({} if order is None else {"column_order": order})


def _check_stated_shape(parts: Parts, shape: Shape) -> None:
    if (stated := parts.get("weight_shape")) and (got := stated.read().tolist()) != [*shape]:
        raise ValueError(f"{stated} is {got}, and the config expects {[*shape]}")


def packed_integers(bits: int, group: int | None, is_symmetric: bool) -> Layout:
    """compressed-tensors' `pack-quantized`, which adds 2^(bits - 1) to values and to zero points.
    A `group` of None is a whole row."""
    format = "q8_0" if bits == 8 and group else f"int{bits}"

    def wanted(shape: Shape) -> dict[str, Wanted]:
        rows, columns = shape[-2:]
        groups, each = _groups(columns, group), 32 // bits
        parts = {
            "weight_packed": Wanted(("I32",), (rows, columns // each)),
            "weight_scale": Wanted(FLOATS, (rows, groups)),
            "weight_shape": Wanted(("I64", "I32"), (2,), is_optional=True),
        }
        if is_symmetric:
            parts["weight_zero_point"] = Wanted(("I8",), (rows, groups), is_optional=True)
        else:
            parts["weight_zero_point"] = Wanted(("I32",), (_blocks(rows, each), groups))
        if group:
            parts["weight_g_idx"] = Wanted(("I32", "I64"), (columns,), is_optional=True)
        return parts

    def convert(parts: Parts, shape: Shape) -> Fields:
        _check_stated_shape(parts, shape)
        if is_symmetric:
            _require_zeros(parts)
        codes, scales = parts["weight_packed"], _finite(parts["weight_scale"]).view(shape[0], -1)
        if format == "q8_0":
            unsigned, g_idx = codes.read().view(torch.uint8), parts.get("weight_g_idx")
            return _q8_0(unsigned, scales, parts["weight_scale"], g_idx, group or shape[1])
        if bits == 8:
            signed = codes.read().view(torch.uint8).bitwise_xor_(128).view(torch.int8)
            return {"codes": signed, "scales": scales.float()}
        zeros = None
        if not is_symmetric:
            zeros = _split_words(parts["weight_zero_point"].read().T).T[: shape[0]]
        return _int4(codes, scales, zeros, parts.get("weight_g_idx"), group, shape[1])

    return Layout(format, wanted, convert, 4 if format == "int8" else _INT4_GROUP, has_stacks=False)


def unpacked_integers(bits: int, group: int | None, is_symmetric: bool) -> Layout:
    """compressed-tensors' `int-quantized` and `naive-quantized`, which have an int8 for each value
    and zero point. With 8 bits the scheme is symmetric and has groups."""

    def wanted(shape: Shape) -> dict[str, Wanted]:
        grid = shape[-2], _groups(shape[-1], group)
        return {
            "weight": Wanted(("I8",), shape),
            "weight_scale": Wanted(FLOATS, grid),
            "weight_zero_point": Wanted(("I8",), grid, is_optional=is_symmetric),
            "weight_g_idx": Wanted(("I32", "I64"), shape[-1:], is_optional=True),
        }

    def unsigned(stored: Stored) -> Tensor:
        biased = stored.read().view(torch.uint8).add_(2 ** (bits - 1))
        if int(biased.max()) >> bits:
            raise ValueError(f"{stored} has a number that does not fit {bits} bits")
        return biased

    def convert(parts: Parts, shape: Shape) -> Fields:
        if is_symmetric:
            _require_zeros(parts)
        codes, g_idx = unsigned(parts["weight"]), parts.get("weight_g_idx")
        scales = _finite(parts["weight_scale"]).view(shape[0], -1)
        if bits == 8:
            return _q8_0(codes, scales, parts["weight_scale"], g_idx, group or shape[1])
        zeros = None if is_symmetric else unsigned(parts["weight_zero_point"])
        return _int4(codes[:, ::2] | codes[:, 1::2] << 4, scales, zeros, g_idx, group, shape[1])

    return Layout("int4" if bits == 4 else "q8_0", wanted, convert, _INT4_GROUP, has_stacks=False)


def _split_words(words: Tensor) -> Tensor:
    """Returns the 8 nibbles of each int32 of the last axis."""
    return nibbles(words.flatten().view(torch.uint8)).view(len(words), -1)


def _by_group(shape: Shape, group: int | None, bits: int = 4) -> dict[str, Wanted]:
    rows, groups = shape[-2], _groups(shape[-1], group)
    return {
        "qzeros": Wanted(("I32",), (groups, _blocks(rows, 32 // bits))),
        "scales": Wanted(FLOATS, (groups, rows)),
    }


def gptq(
    bits: int, group: int | None, version: int, needs_order: bool, is_symmetric: bool
) -> Layout:
    """Version 1 subtracts 1 from each field of a word of zero points, so a zero point of 0 has
    borrowed from the next. Adding it to the whole word undoes that, as in GPTQModel. With 8 bits
    the scheme must be symmetric."""
    each, ones = 32 // bits, {4: 0x11111111, 8: 0x01010101}[bits] * (version == 1)

    def wanted(shape: Shape) -> dict[str, Wanted]:
        rows, columns = shape[-2:]
        order = Wanted(("I32", "I64"), (columns,), is_optional=not needs_order)
        codes = Wanted(("I32",), (columns // each, rows))
        return {"qweight": codes, **_by_group(shape, group, bits), "g_idx": order}

    def convert(parts: Parts, shape: Shape) -> Fields:
        rows, columns = shape
        words = torch.empty(rows, columns // each, dtype=torch.int32, device="cpu")
        for place, piece in parts["qweight"].pieces(16):
            words[:, place] = piece.T
        codes, zeros = words.view(torch.uint8), parts["qzeros"].read() + ones
        scales, g_idx = _finite(parts["scales"]).view(-1, rows).T, parts.get("g_idx")
        if bits == 4:
            zeros = _split_words(zeros).T[:rows]
            if is_symmetric and (zeros == (9 if version == 1 else 7)).all():
                raise ValueError(
                    f"{parts['qzeros']} has the symmetric zero points of GPTQ's version "
                    f"{3 - version}, and the config names version {version}; set its "
                    f"checkpoint_format to {'gptq_v2' if version == 1 else 'gptq'}"
                )
            return _int4(codes, scales, zeros, g_idx, group, columns)
        if (zeros.view(torch.uint8)[:, :rows] != 128).any():
            raise UnsupportedError(
                f"{parts['qzeros']} is not 128, although the scheme is symmetric"
            )
        return _q8_0(codes, scales, parts["scales"], g_idx, min(group or columns, columns))

    return Layout("int4" if bits == 4 else "q8_0", wanted, convert, _INT4_GROUP, has_stacks=False)


def awq(group: int | None) -> Layout:
    """AWQ's `gemm` version, whose words hold 8 rows of one column."""

    def wanted(shape: Shape) -> dict[str, Wanted]:
        codes = Wanted(("I32",), (shape[-1], _blocks(shape[-2], 8)))
        return {"qweight": codes, **_by_group(shape, group)}

    def convert(parts: Parts, shape: Shape) -> Fields:
        rows, columns = shape
        codes = torch.empty(_blocks(rows, 8), 8, columns // 2, dtype=torch.uint8, device="cpu")
        for place, piece in parts["qweight"].pieces(128):
            # Each pair of columns gives a byte to each of the word's rows.
            even, odd = piece[::2].T.contiguous(), piece[1::2].T.contiguous()
            for nibble, row in enumerate(_AWQ_ROWS):
                low, high = even >> 4 * nibble & 15, odd >> 4 * nibble & 15
                codes[:, row, place.start // 2 : place.stop // 2] = low | high << 4
        stored = _split_words(parts["qzeros"].read()).unflatten(1, (-1, 8))
        zeros = stored[..., [*map(_AWQ_ROWS.index, range(8))]].flatten(1).T[:rows]
        scales = _finite(parts["scales"]).view(-1, rows).T
        return _int4(codes.flatten(0, 1)[:rows], scales, zeros, None, group, columns)

    return Layout("int4", wanted, convert, _INT4_GROUP, has_stacks=False)
