"""Random weights in every format, with their values in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import ml_dtypes
import numpy as np

import tilewright as tw
from reference import ops as reference
from reference.ops import Array
from tilewright.weights import GGUF_TYPES, GRID_FORMATS, Format

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
PLAIN: dict[str, Any] = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
BYTES: dict[str, Any] = {"fp8": E4M3, "int8": np.int8}
FORMATS = [*PLAIN, *BYTES, "block_fp8", "mxfp8", "mxfp4", "nvfp4"]  # Their dtypes name them.
K_MULTIPLE = dict.fromkeys(FORMATS, 1) | {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16, "int4": 32}
_D_DTYPES = {"e8m0": E8M0, "e4m3": E4M3}


class GgufBlock(NamedTuple):
    """What it takes to make random blocks. Their values come from the `gguf` package."""

    weights: int
    size: int  # In bytes.
    d_at: int  # The offset of d, which dmin follows if there are mins.
    rms: float  # The root mean square of the integers that d multiplies, if their bits are random.
    has_mins: bool = False
    centre: float = 0  # The ratio of dmin to d that centres the weights.
    d_kind: str = "float16"

    def set_factors(self, blocks: Array, factors: Array) -> None:
        """The last axis of `factors` has d and perhaps dmin, in the format's dtype."""
        own = blocks[..., self.d_at :]
        if self.d_kind == "top nibbles":
            nibbles = factors.view(np.uint16) >> np.array([0, 4, 8, 12], np.uint16) & 15
            own[..., 1:8:2] = own[..., 1:8:2] & 15 | nibbles << 4
        else:
            own[..., : factors.itemsize * factors.shape[-1]] = factors.view(np.uint8)


GGUF_BLOCKS = {
    "q8_0": GgufBlock(32, 34, 0, 74),
    "q4_k": GgufBlock(256, 144, 0, 320, has_mins=True, centre=320 / 42),
    "q5_k": GgufBlock(256, 176, 0, 660, has_mins=True, centre=660 / 42),
    "q6_k": GgufBlock(256, 210, 208, 1370),
    "iq4_xs": GgufBlock(256, 136, 0, 1260),
    "q4_0": GgufBlock(32, 18, 0, 5),
    "q4_1": GgufBlock(32, 20, 0, 5, has_mins=True, centre=-7.5),
    "q5_0": GgufBlock(32, 22, 0, 9),
    "q5_1": GgufBlock(32, 24, 0, 9, has_mins=True, centre=-15.5),
    "q2_k": GgufBlock(256, 84, 80, 14, has_mins=True, centre=1.5),
    "q3_k": GgufBlock(256, 110, 108, 43),
    "iq4_nl": GgufBlock(32, 18, 0, 68),
    "gguf_mxfp4": GgufBlock(32, 17, 0, 3, d_kind="e8m0"),
    "gguf_nvfp4": GgufBlock(64, 36, 0, 3, d_kind="e4m3"),
    "iq1_s": GgufBlock(256, 50, 0, 7.3),
    "iq1_m": GgufBlock(256, 56, 48, 7.3, d_kind="top nibbles"),
    "iq2_xxs": GgufBlock(256, 66, 0, 50),
    "iq2_xs": GgufBlock(256, 74, 0, 50),
    "iq2_s": GgufBlock(256, 82, 0, 50),
    "iq3_xxs": GgufBlock(256, 98, 0, 145),
    "iq3_s": GgufBlock(256, 110, 0, 145),
}
GGUF = list(GGUF_BLOCKS)
INTEGER_FORMATS = [*GGUF, "int4"]  # Beside them, operands of any dtype may be rounded.
GGUF_NAMES: dict[str, str] = {format: name for name, format in GGUF_TYPES.items()}
# This is the binding's own list, so a new format is tested at once, and fails until it is described
# above.
ALL_FORMATS: list[str] = [format for format in get_args(Format) if format != "w8a8"]
# In the GPU's fast kernels, each of the first has a main loop of its own, and the others share one.
FUSED_FORMATS = ALL_FORMATS[1 : ALL_FORMATS.index("q4_1")]
UNPACKED_FORMATS = ALL_FORMATS[ALL_FORMATS.index("q4_1") :]
# For the broad tests, which would take too long on every format. The later formats share their
# kernels with these, and have their own tests of decoding and products.
SAMPLED_FORMATS = [*ALL_FORMATS[: ALL_FORMATS.index("q4_1")], "q5_1", "q2_k", "iq2_xs", "int4"]
K_MULTIPLE |= {format: block.weights for format, block in GGUF_BLOCKS.items()}


@dataclass
class Stored:
    """The arrays of one matrix or stack, as `tw.Weights` takes them."""

    data: Array
    format: str
    scales: Array = None
    tensor_scale: Array = None
    zeros: Array = None

    def values(self) -> Array:
        if self.format not in GGUF:
            return reference.dequantize(**vars(self))
        gguf = import_gguf()
        kind = gguf.GGMLQuantizationType[GGUF_NAMES[self.format]]
        return reference.wide(gguf.quants.dequantize(np.ascontiguousarray(self.data), kind))

    def arrays(self) -> dict[str, Array]:
        return {name: a for name, a in vars(self).items() if name != "format" and a is not None}

    def bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    def placed(self, place: Callable[[Array], Array]) -> "Stored":
        """Applies `place`, which lays out or moves an array, to each array."""
        return Stored(format=self.format, **{name: place(a) for name, a in self.arrays().items()})

    def weights(self, **options: Any) -> tw.Weights:
        if self.format in GRID_FORMATS:
            import_gguf()
        return tw.Weights(**vars(self), **options)


def import_gguf() -> Any:
    """Skips the calling test if the package is missing. pytest is imported only then, since the
    benchmarks use this module without it."""
    try:
        import gguf
    except ImportError:
        import pytest

        pytest.skip("needs the gguf package")
    return gguf


def _random_blocks(rng: np.random.Generator, format: str, shape: Sequence[int]) -> Array:
    """Any bits are valid but those of the factors. The mins centre the weights."""
    *leading, columns = shape
    block = GGUF_BLOCKS[format]
    blocks = rng.integers(
        256, size=(*leading, columns // block.weights, block.size), dtype=np.uint8
    )
    count = 4 if block.d_kind == "e4m3" else 1
    d = rng.uniform(0.3, 1.6, (*blocks.shape[:-1], count)) * columns**-0.5 / block.rms
    if block.has_mins:
        d = np.concatenate([d, d * rng.uniform(0.8, 1.2, d.shape) * block.centre], -1)
    block.set_factors(blocks, d.astype(_D_DTYPES.get(block.d_kind, np.float16)))
    return blocks.reshape(*leading, -1)


def _random_int4(rng: np.random.Generator, shape: Sequence[int]) -> Stored:
    """Any group size and dtype of scales, mostly with zero points."""
    *leading, columns = shape
    group = rng.choice([size for size in (32, 64, 96, 128, columns) if columns % size == 0])
    data = rng.integers(256, size=(*leading, columns // 2), dtype=np.uint8)
    scales = rng.uniform(0.3, 1.6, (*leading, columns // group)) * columns**-0.5 / 5
    zeros = rng.integers(5, 11, scales.shape, np.uint8) if rng.random() < 0.7 else None
    return Stored(data, "int4", scales.astype([*PLAIN.values()][rng.integers(3)]), zeros=zeros)


def random_weights(rng: np.random.Generator, format: str, shape: Sequence[int]) -> Stored:
    """Rows of about unit length, with scales that differ from block to block."""
    *stack, rows, columns = shape
    size = columns**-0.5
    if format in GGUF:
        return Stored(_random_blocks(rng, format, shape), format)
    if format == "int4":
        return _random_int4(rng, shape)
    if format not in FORMATS:
        raise ValueError(f"format: there are no random weights for {format}")
    if format in PLAIN:
        return Stored((rng.standard_normal(shape, np.float32) * size).astype(PLAIN[format]), format)
    data: Array
    if format == "int8":
        data, size = rng.integers(-128, 128, shape, np.int8), size / 74
    elif format.endswith("fp8"):
        data, size = (rng.standard_normal(shape, np.float32) * 32).astype(E4M3), size / 32
    else:
        data, size = rng.integers(256, size=(*stack, rows, columns // 2), dtype=np.uint8), size / 3
    if format in BYTES:
        return Stored(data, format, (rng.uniform(0.3, 1.6, (*stack, rows, 1)) * size).astype("f"))
    if format == "block_fp8":
        blocks = (*stack, -(-rows // 128), -(-columns // 128))
        return Stored(data, format, (rng.uniform(0.3, 1.6, blocks) * size).astype(np.float32))
    scales = rng.uniform(0.3, 1.6, (*stack, rows, columns // K_MULTIPLE[format]))
    if format == "nvfp4":
        tensor_scale = np.array(rng.uniform(0.5, 1.5, stack) * size / 200, np.float32)
        return Stored(data, format, (scales * 200).astype(E4M3), tensor_scale)
    return Stored(data, format, (scales * size).astype(E8M0))


def every_code(
    format: str, gguf_shape: Sequence[int] = (40, 512), e8m0: tuple[int, int] = (20, 230)
) -> Stored:
    """One matrix that has every finite value beside many scales. It is [256, 256] but for GGUF's
    formats, whose factors are any finite float16, any e4m3, or e8m0 within the range given."""
    rng = np.random.default_rng(0)
    if format in GGUF:
        stored, block = random_weights(rng, format, gguf_shape), GGUF_BLOCKS[format]
        blocks = stored.data.reshape(-1, block.size)
        if block.d_kind == "e8m0":
            factors = np.clip(np.arange(len(blocks))[:, None] % 256, max(e8m0[0], 2), e8m0[1])
        elif block.d_kind == "e4m3":
            factors = np.arange(4 * len(blocks)).reshape(-1, 4) % 256
        else:
            shape = len(blocks), 1 + block.has_mins
            factors = rng.integers(0x7C00, size=shape) | rng.integers(2, size=shape) << 15
            factors[:4, 0] = [0, 1, 0x83FF, 0x7BFF]
        block.set_factors(blocks, factors.astype("u1" if block.d_kind in _D_DTYPES else "u2"))
        return stored
    if format in PLAIN:
        bits = np.arange(65536, dtype=np.uint32).reshape(256, 256)
        floats = (bits * 65537 if format == "fp32" else bits.astype(np.uint16)).view(PLAIN[format])
        with np.errstate(invalid="ignore"):
            floats[~np.isfinite(floats)] = 0
        return Stored(floats, format)
    codes = np.add.outer(np.arange(256), np.arange(256)).astype(np.uint8)
    data: Array
    if format == "int8":
        data = codes.view(np.int8)
    elif format.endswith("fp8"):
        data = np.where(codes & 127 == 127, 0, codes).astype(np.uint8).view(E4M3)
    else:
        data = codes[:, :128].copy()
    if format in BYTES:
        return Stored(
            data, format, np.tile(np.array([[1], [2**-40], [-8], [2**50]], np.float32), (64, 1))
        )
    if format == "block_fp8":
        return Stored(data, format, np.array([[1, 2**-40], [-8, 2**50]], np.float32))
    if format == "int4":
        halves = rng.integers(0x7C00, size=(256, 8)) | rng.integers(2, size=(256, 8)) << 15
        return Stored(data, format, halves.astype("u2").view("f2"), zeros=codes[:, :8].copy())
    if format == "nvfp4":
        scales = np.where(codes & 127 == 127, 1, codes).astype(np.uint8)[:, :16].copy()
        return Stored(data, format, scales.view(E4M3), np.array(2**-20, np.float32))
    return Stored(data, format, np.clip(codes[:, :8], *e8m0).view(E8M0))
