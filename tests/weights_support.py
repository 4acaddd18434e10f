"""Random weights in every format, with their values in float64."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import tilewright as tw

from . import reference

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
PLAIN = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
FORMATS = [*PLAIN, "block_fp8", "mxfp8", "mxfp4", "nvfp4"]
K_MULTIPLE = dict.fromkeys(FORMATS, 1) | {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


@dataclass
class Stored:
    data: Any
    format: str
    scales: Any = None
    tensor_scale: Any = None

    def values(self):
        return reference.dequantize(**vars(self))

    def _arrays(self):
        return {name: a for name, a in vars(self).items() if name != "format" and a is not None}

    def bytes(self):
        return sum(array.nbytes for array in self._arrays().values())

    def placed(self, place):
        """`place` lays out or moves each array."""
        return Stored(format=self.format, **{name: place(a) for name, a in self._arrays().items()})

    def weights(self):
        return tw.Weights(**vars(self))


def random_weights(rng, format, shape):
    """Rows of about unit length, with scales that differ from block to block."""
    *stack, rows, columns = shape
    size = columns**-0.5
    if format in PLAIN:
        return Stored((rng.standard_normal(shape, np.float32) * size).astype(PLAIN[format]), format)
    if format.endswith("fp8"):
        data, size = (rng.standard_normal(shape, np.float32) * 32).astype(E4M3), size / 32
    else:
        data, size = rng.integers(256, size=(*stack, rows, columns // 2), dtype=np.uint8), size / 3
    if format == "block_fp8":
        blocks = (*stack, -(-rows // 128), -(-columns // 128))
        return Stored(data, format, (rng.uniform(0.3, 1.6, blocks) * size).astype(np.float32))
    scales = rng.uniform(0.3, 1.6, (*stack, rows, columns // K_MULTIPLE[format]))
    if format == "nvfp4":
        tensor_scale = np.array(rng.uniform(0.5, 1.5, stack) * size / 200, np.float32)
        return Stored(data, format, (scales * 200).astype(E4M3), tensor_scale)
    return Stored(data, format, (scales * size).astype(E8M0))
