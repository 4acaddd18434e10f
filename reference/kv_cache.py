"""The quantised formats of a KV cache, rounded as tilewright.kv_append rounds them."""

import ml_dtypes
import numpy as np

from reference.ops import Array, unpack_fp4, wide


def to_e4m3(x: Array) -> Array:
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn)


def to_nvfp4(x: Array) -> tuple[Array, Array]:
    """Quantises float32 [..., D] to bytes [..., D / 2] and their scales [..., D / 16]."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // 16, 16)
    scales = to_e4m3(np.abs(blocks).max(-1) / np.float32(6))
    steps = scales.astype(np.float32)[..., None]
    ratios = np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0)
    codes = np.clip(ratios, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(x.shape)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def from_nvfp4(packed: Array, scales: Array) -> Array:
    return wide(unpack_fp4(packed)) * wide(scales).repeat(16, -1)


def to_q8_0(x: Array) -> Array:
    """Quantises float32 [..., D] within the format's range to bytes [..., 34 D / 32]."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    d = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    ratios = wide(blocks * np.divide(1, d, out=np.zeros_like(d), where=d > 0))
    codes = np.trunc(ratios + np.copysign(0.5, ratios)).astype(np.int8)
    stored = np.concatenate([d.astype(np.float16).view(np.uint8), codes.view(np.uint8)], -1)
    return stored.reshape(*x.shape[:-1], x.shape[-1] // 32 * 34)


def from_q8_0(stored: Array) -> Array:
    *rows, width = stored.shape
    blocks = np.ascontiguousarray(stored).reshape(*rows, width // 34, 34)
    values = wide(blocks[..., :2].view(np.float16)) * blocks[..., 2:].view(np.int8)
    return values.reshape(*rows, width // 34 * 32)
