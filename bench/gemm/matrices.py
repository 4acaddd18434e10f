"""Quickly makes more weights than any cache holds, by repeating a few random rows."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

import reference
from reference.weights import Stored, random_weights

ORIGINALS = 2  # Matrices that differ.
# The rows that differ. They divide no expert's size, so that gate and up differ too.
PERIOD, BLOCK_FP8_PERIOD = 160, 640
# The group sizes of GPTQ and AWQ, which store zero points, and of compressed-tensors' finest int4.
# 0 is a whole row, as in kt-kernel's AMXINT4.
INT4_GROUPS = {"int4": 128, "int4_g32": 32, "int4_row": 0}
_ALIGNMENT = 4096
_FILL_THREADS = 8


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns an uninitialised, page-aligned array. NumPy's own arrays straddle cache lines, which
    no runtime's tensors do."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned_copy(array: Any, dtype: Any = None) -> Any:
    copy = aligned(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy


def fill(stack: Any, originals: Any) -> None:
    """Fills the stack with the originals in turn. It uses several threads, since the page faults
    take longer than the copy."""

    def copy(first: int) -> None:
        for index in range(first, len(stack), _FILL_THREADS):
            stack[index] = originals[index % len(originals)]

    with ThreadPoolExecutor(_FILL_THREADS) as threads:
        list(threads.map(copy, range(_FILL_THREADS)))


def repeated(originals: Any, count: int) -> Any:
    stack = aligned((count, *originals.shape[1:]), originals.dtype)
    fill(stack, originals)
    return stack


def as_torch(array: Any) -> Any:
    import torch

    if array.dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _symmetric_int4(rng: np.random.Generator, format: str, shape: tuple[int, ...]) -> Stored:
    """Any zero points are 8, so that ggml's Q4_0 can hold the same weights. With one scale for a
    row the integers are -7 to 7, so that rounding the row to 4 bits again changes nothing."""
    *leading, columns = shape
    group = INT4_GROUPS[format] or columns
    data = rng.integers(256, size=(*leading, columns // 2), dtype=np.uint8)
    if format == "int4_row":
        data = np.maximum(data & 15, 1) | np.maximum(data & 240, 16)
    sizes = rng.uniform(0.3, 1.6, (*leading, columns // group)) * columns**-0.5 / 5
    scales = (sizes * rng.choice([-1, 1], sizes.shape)).astype(np.float16)
    zeros = np.full(scales.shape, 8, np.uint8) if format == "int4" else None
    return Stored(data, "int4", scales, zeros=zeros)


def draw_weights(rng: np.random.Generator, format: str, shape: tuple[int, ...]) -> Stored:
    """As `random_weights`, but int4 has a fixed group size, and weights that ggml can hold."""
    if format == "w8a8":
        return dataclasses.replace(random_weights(rng, "int8", shape), format=format)
    return (_symmetric_int4 if format in INT4_GROUPS else random_weights)(rng, format, shape)


class Matrices:
    """ORIGINALS matrices [rows, columns], whose rows repeat."""

    def __init__(self, format: str, rows: int, columns: int) -> None:
        period = BLOCK_FP8_PERIOD if format == "block_fp8" else PERIOD

        def grown(array: Any) -> Any:
            if array.ndim == 1:  # A scale per matrix.
                return array
            return array.take(range(array.shape[1] * rows // period), axis=1, mode="wrap")

        rng = np.random.default_rng([rows, columns])
        block = draw_weights(rng, format, (ORIGINALS, period, columns))
        self.rows, self.columns = rows, columns
        self.originals: Stored = block.placed(grown)
        self.bytes_each: int = self.originals.bytes() // ORIGINALS
        self._values = block.values()

    def copies(self, count: int) -> Stored:
        """Returns a stack of `count` matrices that takes the originals in turn."""
        stack: Stored = self.originals.placed(lambda array: repeated(array, count))
        return stack

    def values(self) -> Any:
        """Returns the originals in float64."""
        return self._values.take(range(self.rows), axis=1, mode="wrap")

    def expected(self, op: str, x: Any) -> Any:
        """Returns the reference's "linear" with the first original, or its "glu" with both. Only
        the distinct rows are multiplied."""
        gate, up = self._values
        distinct = reference.linear(x, gate) if op == "linear" else reference.swiglu(x, gate, up)
        return distinct.take(range(self.rows), axis=-1, mode="wrap")
