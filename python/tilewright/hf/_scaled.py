"""Dequantises, in torch, the formats that keep their scales in a tensor of their own. Each product
is taken in float32 and in the order of the format's makers, so the values have the same bits."""

from typing import Any

import torch

Tensor = Any
FP8_BLOCK = 128
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def nibbles(codes: Tensor) -> Tensor:
    """Splits each byte of the last axis, with the low half first."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _numbers(format: str, codes: Tensor) -> Tensor:
    if format.endswith("fp8"):
        return codes.view(torch.float8_e4m3fn).float()
    if format.endswith("fp4"):
        return codes.new_tensor(_E2M1, dtype=torch.float32)[nibbles(codes).int()]
    return (nibbles(codes) if format == "int4" else codes).float()


def dequantise(weight: Any, index: Any) -> Tensor:
    """Returns the rows or the experts `index` of a `Packed`, as they are stored, in float32."""
    format, is_stack = weight.format, weight.codes.ndim == 3
    values = _numbers(format, weight.codes[index])
    if format == "block_fp8":
        rows = torch.arange(weight.codes.shape[-2], device=values.device) // FP8_BLOCK
        scales = weight.scales[index][..., rows, :] if is_stack else weight.scales[rows[index]]
        return values * scales.repeat_interleave(FP8_BLOCK, -1)[..., : values.shape[-1]]
    scales = weight.scales[index]
    if format.startswith("mx"):
        scales = scales.view(torch.float8_e8m0fnu)
    elif format == "nvfp4":
        whole = weight.tensor_scale if weight.divisor is None else weight.divisor
        whole = whole[index][..., None, None] if is_stack else whole
        scales = scales.view(torch.float8_e4m3fn).float()
        scales = scales * whole if weight.divisor is None else scales / whole
    groups = values.unflatten(-1, (scales.shape[-1], -1))
    if format == "int4":
        groups = groups - (8 if weight.zeros is None else weight.zeros[index][..., None])
    return (groups * scales.float()[..., None]).flatten(-2)
