"""How each kernel rounds, and the bounds on tw.linear and tw.glu that follow from it.

Rounding errors are taken as independent and uniform within their half steps c. Their sum passes
4 sqrt(sum c^2), which is 7 standard deviations, with a probability under 1e-10, and with up to 16
terms it cannot.
"""

import functools

import numpy as np
from ml_dtypes import bfloat16, finfo

import reference
import tilewright as tw
from reference import wide
from reference.isas import capabilities
from reference.mirror import Mirror
from reference.weights import E4M3, GGUF, GGUF_BLOCKS, INTEGER_FORMATS, PLAIN, random_weights
from tests.support import on
from tilewright.weights import GRID_FORMATS

FLOATS = [np.float32, np.float16, bfloat16]
KERNELS = ["gemv", "tiles"]
SHORT_CODES = [f for f in GGUF if f.startswith("q") and f != "q8_0"] + ["gguf_mxfp4"]
MARGIN = 4
FLOAT32_UNIT = 2.0**-24
INT16_NORM = 31000  # The least that counts as the kernels' "about 32000".
# Hopper keeps 13 bits of the largest term in four sums of 32 FP8 products.
SHORT_SUM_UNIT = 2.0**-11
STEEPEST_ACTIVATION = 1.13


def roundings(context, kernel, precise, formats, dtype):
    """What x and the weights may each be rounded to, in a GEMM on matrices of `formats`."""
    isa, any_x = context.info.isa, "bfloat16" in context.info.round_activations
    on_gpu = isa.startswith("sm_")
    short_sums = dtype == E4M3 and set(formats) == {"fp8"} and kernel in (None, "library")
    dtype = bfloat16 if np.dtype(dtype).itemsize == 1 else dtype
    allowed = all(
        f in INTEGER_FORMATS
        or (dtype == bfloat16 and f not in ("fp32", "fp16"))
        or (dtype == np.float16 and on_gpu and f not in PLAIN)
        or (any_x and f != "fp32")
        for f in formats
    )
    of_x, of_weights = set(), set()
    if precise or not allowed:
        return of_x, of_weights
    all_gguf = set(formats) <= set(GGUF)
    scaled = (
        {"bfloat16"} if set(formats) & {*GGUF, "block_fp8", "int4", "fp16"} else set()
    )  # Others are exact.
    if on_gpu:
        if short_sums:
            return {"short sums"}, set()
        if kernel != "general" and not (kernel == "gemv" and set(formats) <= set(INTEGER_FORMATS)):
            of_x.add("bfloat16")
        if kernel in (None, "gemv") and set(formats) & set(INTEGER_FORMATS):
            of_x.add("int16")
        return of_x, set() if kernel in ("general", "gemv") else scaled
    if kernel != "gemv" and capabilities(isa).bf16_dot:
        of_x, of_weights = {"bfloat16"}, scaled
    has_int16 = all_gguf or set(formats) == {"int4"}
    if kernel != "gemv" and capabilities(isa).int16_gemm and has_int16:
        of_x, of_weights = {"int16"}, {"int16"}
    if kernel != "tiles" and has_int16:
        of_x.add("int16")
    return of_x, of_weights


def _half_steps(rows, kinds):
    steps = np.zeros(rows.shape)
    if "bfloat16" in kinds:
        steps = np.ldexp(1.0, np.frexp(rows)[1] - 9) * (rows.astype(bfloat16) != rows)
    if "int16" in kinds:
        columns = rows.shape[1]
        norms = np.sqrt(np.add.reduceat(rows**2, range(0, columns, 256), axis=1))
        steps = np.maximum(steps, norms.repeat(256, axis=1)[:, :columns] / (2 * INT16_NORM))
    return steps


def gemm_and_bound(x, weights, rounded, bias=0):
    """In float32, each of K additions and a few scalings rounds at most the sum of the terms'
    magnitudes, in whatever order they come, or flushes a subnormal."""
    steps = x.shape[1] + 4
    magnitudes = np.abs(x) @ np.abs(weights).T + np.abs(bias)
    bound = MARGIN * steps**0.5 * FLOAT32_UNIT * magnitudes + steps * 2.0**-126
    if "short sums" in rounded[0]:
        bound += SHORT_SUM_UNIT * magnitudes
    if any(rounded):
        of_x, of_weights = _half_steps(x, rounded[0]), _half_steps(weights, rounded[1])
        bound += MARGIN * np.sqrt(of_x**2 @ weights.T**2 + x**2 @ of_weights.T**2)
    return x @ weights.T + bias, bound


def assert_within(out, expected, bound):
    """Storing the result rounds it once more."""
    stored = finfo(out.dtype)
    size = np.maximum(np.abs(expected) + bound, float(stored.smallest_normal))
    shares = np.abs(wide(out) - expected) / (bound + float(stored.eps) / 2 * size)
    assert out.shape == expected.shape
    assert (shares <= 1).all(), f"{shares.max()} of the bound at {np.argwhere(~(shares <= 1))[:5]}"


@functools.lru_cache(maxsize=64)
def matrix(format, rows, columns, seed=0):
    """Shared between tests, so not to be changed."""
    return random_weights(np.random.default_rng([seed, rows, columns]), format, (rows, columns))


def tokens(count, columns, dtype=bfloat16):
    return np.random.default_rng(count).standard_normal((count, columns), np.float32).astype(dtype)


def has_int8_gemm(context, format):
    """Whether `tiles` rounds to int8 beside this format, in a context that allows it."""
    isa = capabilities(context.info.isa)
    if isa.int16_dot:
        return not isa.matrix_unit and format in {*INTEGER_FORMATS} - {"q8_0", *GRID_FORMATS}
    return context.info.isa != "portable" and format in SHORT_CODES


def to_int8(x, block=32):
    """Rounds each block of columns to multiples of its largest magnitude over 127."""
    blocks = wide(x).reshape(len(x), -1, block)
    steps = np.abs(blocks).max(2, keepdims=True) / 127
    return (np.rint(blocks / np.where(steps, steps, 1)) * steps).reshape(x.shape)


def off_the_ties(rng, count, columns, block=32):
    """Every block has a scale of its own, and each number is within 0.4 of a step."""
    shape = count, columns // block, block
    blocks = rng.integers(-126, 127, shape) + rng.uniform(-0.4, 0.4, shape)
    places = rng.integers(block, size=(*shape[:2], 1))
    np.put_along_axis(blocks, places, rng.choice([-127, 127], places.shape), 2)
    return (blocks * rng.uniform(1e-3, 1e-2, places.shape)).reshape(count, -1).astype(np.float32)


def codes_product_and_bound(x, stored):
    """For the int8 form of x. The mins are summed apart from the rest of the weights, so the bound
    counts both parts."""
    block, without_mins = GGUF_BLOCKS[stored.format], stored.placed(np.copy)
    without_mins.data.reshape(-1, block.size)[:, block.d_at + 2 :][:, : 2 * block.has_mins] = 0
    weights, scaled, rounded = stored.values(), without_mins.values(), to_int8(x)
    _, bound = gemm_and_bound(rounded, np.abs(scaled) + np.abs(weights - scaled), ((), ()))
    return rounded @ weights.T, bound


def extremes(format):
    """Each row of weights repeats one byte in its codes and one in its scales. Tokens of equal
    magnitudes are all 127 in int8."""
    block = GGUF_BLOCKS[format]
    stored = random_weights(np.random.default_rng(0), format, (256, 256))
    size = {"float16": 2 + 2 * block.has_mins, "e8m0": 1, "e4m3": 4}[block.d_kind]
    others = np.setdiff1d(range(block.size), range(block.d_at, block.d_at + size))
    blocks = stored.data.reshape(256, -1, block.size)
    blocks[..., others] = np.arange(256)[:, None, None]
    if format == "q6_k":
        blocks[[0, 255], :, 192:208] = 0x80
    x = np.ones((4, 256), np.float32)
    x[1], x[2, 1::2], x[3, 32:] = -1, -1, 0
    return x, stored


def _run(op, context, x, matrices, rows, lay, options):
    mirror = Mirror(context)
    handles = [part and part.placed(lambda a: mirror(lay(a))).weights() for part in matrices]
    out = options.pop("out", None)
    out = lay(np.full((len(x), rows), np.nan, np.float32)) if out is None else out
    formats = [part.format for part in matrices if part]
    rounded = roundings(context, options.get("kernel"), options.get("precise"), formats, x.dtype)
    return on(context, op, lay(x), *handles, out=out, **options), rounded


def _scaled_gemm(x, weights, rounded, options, bias=0):
    """The tokens' scales go to the sums, after x is rounded."""
    scales = options.get("x_scales")
    if scales is None:
        return gemm_and_bound(wide(x), weights, rounded, bias)
    sums, bound = gemm_and_bound(wide(x), weights, rounded)
    scales = wide(scales)[..., None]
    return sums * scales + bias, bound * np.abs(scales) + FLOAT32_UNIT * np.abs(bias)


def check_linear(context, x, stored, *, lay=lambda a: a, bias=None, **options):
    weights = stored.values()
    options["bias"] = None if bias is None else lay(bias)
    out, rounded = _run(tw.linear, context, x, [stored], len(weights), lay, options)
    bias = 0 if bias is None else wide(bias)
    assert_within(out, *_scaled_gemm(x, weights, rounded, options, bias))
    return out


def check_glu(context, x, gate, up, *, lay=lambda a: a, gating=None, **options):
    """The activation is held to 8 units of its argument."""
    gating = gating or {}
    halves = [gate.values(), up.values()] if up else np.split(gate.values(), 2)
    out, rounded = _run(tw.glu, context, x, [gate, up], len(halves[0]), lay, options | gating)
    (g, g_bound), (u, u_bound) = (_scaled_gemm(x, half, rounded, options) for half in halves)
    opened, linear = reference.glu_factors(g, u, **gating)
    g_bound = STEEPEST_ACTIVATION * g_bound + 8 * FLOAT32_UNIT * np.abs(g)
    bound = g_bound * (np.abs(linear) + u_bound) + np.abs(opened) * u_bound + 2.0**-126
    assert_within(out, opened * linear, bound)
    return out
