"""tw.linear and tw.glu against float64, on every ISA. support.py derives the bounds."""

import itertools
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.isas import capabilities
from reference.weights import (
    ALL_FORMATS,
    GGUF,
    GGUF_BLOCKS,
    K_MULTIPLE,
    SAMPLED_FORMATS,
    every_code,
    random_weights,
)
from tests.gemm.support import FLOATS, KERNELS, check_glu, check_linear, matrix, tokens
from tests.support import guarded, needs, same_bits, scattered, untouched_around

PATHS = [{"kernel": kernel, "precise": precise} for kernel in KERNELS for precise in (False, True)]
EDGES = [1, 2, 3, 15, 16, 17, 31, 32, 33, 255, 256, 257]
FLOAT16_D = [format for format in GGUF if GGUF_BLOCKS[format].d_kind == "float16"]
every_format = pytest.mark.parametrize("format", ALL_FORMATS)
sampled_formats = pytest.mark.parametrize("format", SAMPLED_FORMATS)
# One of each way to round and to scale.
some_formats = pytest.mark.parametrize("format", ["fp32", "bf16", "block_fp8", "mxfp4", "q4_k"])


def fitting(columns, *formats):
    step = max(K_MULTIPLE[format] for format in formats)
    return -(-columns // step) * step


@every_format
def test_decoding_is_exact(context, format):
    stored = every_code(format, e8m0=(1, 246))
    expected = stored.values().T
    expected[np.abs(expected) < 2.0**-126] = 0
    identity = np.eye(len(expected), dtype=np.float32)
    for kernel in KERNELS:
        out = tw.linear(identity, stored.weights(), precise=True, kernel=kernel, context=context)
        np.testing.assert_array_equal(out, expected, kernel)


@pytest.mark.parametrize("format", ["block_fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_decoding_is_exact_where_bfloat16_holds_the_weights(context, format):
    stored = every_code(format)
    identity = np.eye(256, dtype=bfloat16)
    for kernel in KERNELS:
        out = np.zeros((256, 256), np.float32)
        tw.linear(identity, stored.weights(), out=out, kernel=kernel, context=context)
        np.testing.assert_array_equal(out, stored.values().T, kernel)


@pytest.mark.parametrize("format", FLOAT16_D)
def test_gguf_blocks_are_rounded_once_to_bfloat16(context, format):
    """Each row has one block with an odd d or dmin. The identity would turn an infinite weight
    into NaN, so such a row is multiplied by its own signs."""
    if not capabilities(context.info.isa).bf16_dot:
        pytest.skip("this ISA does not round weights to bfloat16")
    rng, block, columns = np.random.default_rng(0), GGUF_BLOCKS[format], 512
    odd = [0, -0.0, 2.0**-24, -(2.0**-24), 1023 * 2.0**-24, 65504, -65504, np.inf, -np.inf, np.nan]
    stored = random_weights(rng, format, (16 * len(odd) + 3, columns))
    for row, blocks in enumerate(stored.data.reshape(len(stored.data), -1, block.size)):
        own = blocks[rng.integers(len(blocks))]
        if row // len(odd) % 4 > 1:  # No code or scale of these is zero, so nothing becomes NaN.
            kept = own[block.d_at :][: 2 + 2 * block.has_mins].copy()
            own[:] = 0x55
            own[block.d_at :][: len(kept)] = kept
        at = block.d_at + 2 * (block.has_mins and row // len(odd) % 2)
        own[at : at + 2] = np.array([odd[row % len(odd)]], np.float16).view(np.uint8)
    with np.errstate(invalid="ignore"):
        weights = stored.values().astype(bfloat16).astype(np.float64)
        signs = np.sign(np.nan_to_num(weights)) + (weights == 0)
        sums = (signs * weights).sum(1)
    is_finite = np.isfinite(sums)
    assert is_finite.any() and np.isnan(sums).any() and np.isinf(sums).any()

    def product(x):
        out = np.zeros((len(x), len(weights)), np.float32)
        return tw.linear(
            x.astype(bfloat16), stored.weights(), out=out, kernel="tiles", context=context
        )

    out = product(np.eye(columns)).T
    np.testing.assert_array_equal(out[is_finite], weights[is_finite])
    np.testing.assert_array_equal(product(signs).diagonal()[~is_finite], sums[~is_finite])


def test_the_subnormal_mx_scale_counts_as_zero(context):
    weights = tw.Weights(
        np.full((1, 16), 0x77, np.uint8), "mxfp4", scales=np.zeros((1, 1), np.uint8)
    )
    for kernel in KERNELS:
        x = np.eye(1, 32, dtype=np.float32)
        assert tw.linear(x, weights, precise=True, kernel=kernel, context=context) == 0


@pytest.mark.parametrize("format", GGUF)
def test_integer_sums_hold_at_their_extremes(context, format):
    """Each row of weights repeats one byte, so some are all zero and must give zero. Each token is
    its own int16 form: the first two have the extreme low bytes, and the rest the largest sums of
    high bytes."""
    stored, block = (
        random_weights(np.random.default_rng(0), format, (256, 256)),
        GGUF_BLOCKS[format],
    )
    size = {"float16": 2 + 2 * block.has_mins, "e8m0": 1, "e4m3": 4, "top nibbles": 8}[block.d_kind]
    factors = range(block.d_at, block.d_at + size)
    others = np.setdiff1d(range(block.size), factors)
    stored.data.reshape(256, -1, block.size)[..., others] = np.arange(256)[:, None, None]
    x = np.zeros((8, 256), np.float32)
    x[:2] = [[-128], [127]]
    x[:2, -1] = np.sqrt(32000**2 - 255 * x[:2, 0] ** 2)
    x[2, [0, 1, 4, 5, 8, 9, 12, 13]] = 32000 / 8**0.5
    x[3, :16], x[4, 37], x[5] = -8000, 32000, 2000
    x[6, :32].reshape(8, 4)[:, :2] = 8000
    x[7, :32] = 32000 / 32**0.5
    check_linear(context, x, stored, kernel="gemv")


@pytest.mark.parametrize("format", GGUF)
def test_every_tile_of_the_gemv_at_every_ragged_end(context, format):
    for columns in range(K_MULTIPLE[format], 513, K_MULTIPLE[format]):
        for count in (1, 2, 3):
            stored = matrix(format, 7, columns)
            x = tokens(count, columns)
            check_linear(context, x, stored, kernel="gemv", lay=lambda a: guarded(a, "end"))
    x = tokens(3, K_MULTIPLE[format])  # Short rows are padded 32 at a time.
    check_linear(context, x, matrix(format, 70, x.shape[1]), lay=lambda a: guarded(a, "start"))


@every_format
def test_every_format_and_dtype(context, format):
    gate, up = matrix(format, 37, 768), matrix(format, 37, 768, seed=1)
    for dtype, path in itertools.product(FLOATS, PATHS):
        x = tokens(7, 768, dtype)
        check_linear(context, x, gate, **path)
        check_glu(context, x, gate, up, **path)


@sampled_formats
def test_edge_sizes(context, format):
    """Each of T, N and K takes every edge, with the large ones apart."""
    for i, count in enumerate(EDGES):
        rows, columns = EDGES[(i + 4) % 12], fitting(EDGES[(i + 8) % 12], format)
        x, stored = tokens(count, columns), matrix(format, rows, columns)
        for path in PATHS[i % 2 :: 2]:
            check_linear(context, x, stored, bias=tokens(1, rows)[0], **path)
        for path in PATHS[1 - i % 2 :: 2]:
            check_glu(context, x, stored, matrix(format, rows, columns, seed=1), **path)


@pytest.mark.parametrize("format", ["bf16", "mxfp8", "q6_k"])
def test_the_chosen_kernel_at_any_number_of_tokens(context, format):
    stored = matrix(format, 34, 256)
    for count in [*range(14), 24, 48, 65]:
        check_linear(context, tokens(count, 256), stored)
        check_glu(context, tokens(count, 256), stored, None)


@pytest.mark.parametrize(
    ("format", "count", "rows", "columns"),
    [
        ("q5_k", 600, 70, 512),
        ("bf16", 600, 70, 300),
        ("q8_0", 2100, 6, 32),
        ("bf16", 2100, 6, 40),
        ("iq4_xs", 5, 34, 8448),
        ("q8_0", 35, 34, 4128),
        ("block_fp8", 35, 260, 1100),
        ("fp16", 3, 34, 9001),
        ("nvfp4", 18, 1100, 80),
    ],
)
def test_sizes_past_the_blocking(context, format, count, rows, columns):
    x, stored = tokens(count, columns), matrix(format, rows, columns)
    for kernel in KERNELS:
        check_linear(context, x, stored, bias=tokens(1, rows)[0], kernel=kernel)
        check_glu(context, x, stored, None, kernel=kernel)


@pytest.mark.parametrize(
    ("format", "count", "rows", "columns"),
    [("bf16", 130, 270, 4100), ("block_fp8", 400, 40, 1100), ("q4_k", 200, 40, 2304)],
)
def test_high_and_deep_panels(isa, monkeypatch, format, count, rows, columns):
    """With one thread and the L2 of a core with AMX, a matrix unit takes high panels, deep ones of
    one K block, and deep ones of two."""
    monkeypatch.setenv("HWLOC_THISSYSTEM", "1")
    monkeypatch.setenv("HWLOC_SYNTHETIC", f"l2:{os.cpu_count()}(size=2097152) core:1 pu:1")
    context = tw.Context(isa=isa, threads=1)
    x, stored = tokens(count, columns), matrix(format, rows, columns)
    check_linear(context, x, stored, bias=tokens(1, rows)[0])
    check_glu(context, x, stored, None)


@pytest.mark.parametrize(
    ("format", "columns"), [("q4_k", 256), ("q6_k", 1280), ("q8_0", 1024), ("q4_1", 800)]
)
def test_low_panels_of_gguf_blocks(context, format, columns):
    """A matrix unit multiplies the first 32 tokens one run of 256 columns behind the dequantising.
    The last run may be short, and in either half of A. The last panel has part of one group."""
    stored = matrix(format, 74, columns)
    for count in (16, 17, 40):
        x = tokens(count, columns)
        check_linear(context, x, stored, kernel="tiles")
        check_glu(context, x, stored, None, kernel="tiles")


@pytest.mark.parametrize("format", ["bf16", "q8_0"])
def test_every_mix_of_dtypes(context, format):
    stored = matrix(format, 38, 96)
    for x_dtype, out_dtype, kernel in itertools.product(FLOATS, FLOATS, KERNELS):
        x = tokens(5, 96, x_dtype)
        for bias_dtype in FLOATS:
            bias, out = tokens(1, 38, bias_dtype)[0], np.zeros((5, 38), out_dtype)
            check_linear(context, x, stored, bias=bias, out=out, kernel=kernel)
        check_glu(context, x, stored, None, out=np.zeros((5, 19), out_dtype), kernel=kernel)


GATINGS = [
    {},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0},
    {"alpha": -0.5},
    {"activation": "gelu", "limit": 0.5},
    {"activation": "gelu_tanh", "limit": 2, "up_offset": -3},
]


@pytest.mark.parametrize("gating", GATINGS, ids=lambda gating: "-".join(map(str, gating.values())))
def test_activations_and_clamps(context, gating):
    """With K = 1 the products are all but exact, so the bound is that of the activation."""
    gate, up = matrix("fp32", 35, 1), matrix("fp32", 35, 1, seed=1)
    sizes = np.float32([0, *np.geomspace(1e-3, 200, 40), 1e4, 1e15])[:, None]
    for kernel in KERNELS:
        check_glu(context, np.concatenate([sizes, -sizes]), gate, up, gating=gating, kernel=kernel)
        x, fused = tokens(6, 64) * bfloat16(6), matrix("bf16", 70, 64)
        check_glu(context, x, fused, None, gating=gating, kernel=kernel)


@pytest.mark.parametrize(
    "formats",
    ["q4_k q5_k", "q6_k iq4_xs", "q8_0 fp32", "bf16 q4_k", "mxfp4 q8_0", "fp16 block_fp8"],
)
def test_gate_and_up_in_different_formats(context, formats):
    gate, up = (matrix(format, 41, 512) for format in formats.split())
    for dtype, path in itertools.product([np.float32, bfloat16], PATHS):
        check_glu(context, tokens(6, 512, dtype), gate, up, **path)


@every_format
def test_fused_gate_and_up(context, format):
    """Up starts inside one of block FP8's blocks, and runs into the next."""
    for path in PATHS:
        check_glu(context, tokens(3, 256), matrix(format, 2 * 75, 256), None, **path)


@every_format
def test_nothing_past_a_buffer_is_touched(context, format):
    columns = fitting(77, format) + K_MULTIPLE[format] * (format in ("mxfp8", "mxfp4"))
    x, stored = tokens(3, columns), matrix(format, 2 * 9, columns)
    for side, path in itertools.product(["start", "end"], PATHS):
        options = path | {"lay": lambda array, side=side: guarded(array, side)}
        check_linear(context, x, stored, bias=tokens(1, 18)[0], **options)
        check_glu(context, x, stored, None, **options)


@every_format
def test_unaligned_addresses(context, format):
    def shifted(array, offset):
        memory = np.empty(array.nbytes + 128, np.uint8)
        copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
        copy[...] = array
        return copy

    for offset, kernel in itertools.product([1, 2], KERNELS):
        options = {"kernel": kernel, "lay": lambda array, offset=offset: shifted(array, offset)}
        check_linear(context, tokens(3, 512), matrix(format, 34, 512), **options)


@pytest.mark.parametrize("seed", range(len(ALL_FORMATS) + 10))
def test_random_shapes_formats_and_layouts(context, seed):
    rng = np.random.default_rng(seed)
    formats = [ALL_FORMATS[seed % len(ALL_FORMATS)]] * 2
    formats[1] = rng.choice(ALL_FORMATS) if seed >= len(ALL_FORMATS) else formats[1]
    count, rows, columns = rng.integers(1, [40, 70, 600])
    columns = fitting(columns, *formats)
    gate, up = (random_weights(rng, format, (rows, columns)) for format in formats)
    x = tokens(count, columns, FLOATS[min(rng.integers(4), 2)])

    def lay(array):
        return scattered(array, rng) if array.ndim else array

    for kernel in KERNELS:
        outs = [lay(np.zeros((count, rows), FLOATS[i])) for i in rng.integers(3, size=2)]
        options = {"kernel": kernel, "precise": rng.random() < 0.3, "lay": lay}
        check_linear(context, x, gate, bias=tokens(1, rows)[0], out=outs[0], **options)
        check_glu(context, x, gate, up, out=outs[1], gating=rng.choice(GATINGS), **options)
        assert all(map(untouched_around, outs))


@some_formats
def test_broadcast_tokens_rows_and_bias(context, format):
    x = np.broadcast_to(tokens(1, 256), (5, 256))
    stored = matrix(format, 1, 256).placed(lambda a: np.broadcast_to(a, (20, a.shape[1])))
    stored.scales = stored.scales[:1] if format == "block_fp8" else stored.scales
    for kernel in KERNELS:
        check_linear(context, x, stored, bias=np.broadcast_to(np.float32(2), 20), kernel=kernel)


@sampled_formats
def test_outliers_tiny_and_huge_rows_and_empty_blocks(context, format):
    x, stored = tokens(9, 768, np.float32), matrix(format, 34, 768)
    x[0, 5], x[1, 300], x[2] = 1e3, -1e4, 0
    x[3, 256:512], x[4, :767] = 0, 0
    x[5] = 3  # Every block's sum is as large as its norm allows.
    x[6] *= 1e-30
    x[7, :256] *= 1e-30
    x[8] *= 1e30
    for dtype, path in itertools.product([np.float32, bfloat16], PATHS):
        assert not check_linear(context, x.astype(dtype), stored, **path)[2].any()
    for kernel in KERNELS:
        check_glu(context, x[:8].astype(bfloat16), stored, None, kernel=kernel)


def test_the_smallest_normal_number(context):
    x = tokens(2, 512)
    x[:, :256] = 2.0**-126
    for kernel in KERNELS:
        check_linear(context, x, matrix("q8_0", 34, 512), kernel=kernel)


@pytest.mark.parametrize("format", FLOAT16_D)
def test_integer_sums_do_not_overflow(context, format):
    """Tokens that are parallel to the rows give the largest sums, as do rows of one repeated
    byte. The last rows are all zeros."""
    stored = matrix(format, 18, 512).placed(np.copy)
    stored.data.view(np.uint8)[12:] = np.uint8([0x7B, 0x77, 0xF7, 0x80, 0, 0])[:, None]
    x = stored.values()[8:16].astype(bfloat16)
    x = np.concatenate([x, -np.sign(x)])
    for kernel in KERNELS:
        out = tw.linear(
            x, stored.weights(), kernel=kernel, out=np.zeros((16, 18), "f"), context=context
        )
        # Equal values round alike, so only the worst case holds: 2^-8 of each operand.
        weights, wide = stored.values(), x.astype(np.float64)
        sizes = np.outer(np.linalg.norm(wide, axis=1), np.linalg.norm(weights, axis=1))
        assert (np.abs(out - wide @ weights.T) <= 2**-7 * sizes).all()


@some_formats
def test_nan_and_infinity_stay_in_their_token(context, format):
    clean, weights = tokens(7, 512), matrix(format, 38, 512).weights()
    x = clean.copy()
    x[1, 0], x[3, 511], x[4, 100] = np.nan, np.inf, -np.inf
    for path in PATHS:
        for op, extra in (tw.linear, {}), (tw.glu, {"up": None, "limit": 7}):
            out, other = (op(a, weights, context=context, **extra, **path) for a in (x, clean))
            assert same_bits(out[[0, 2, 5, 6]], other[[0, 2, 5, 6]])
            assert np.isnan(out[1]).all()
            assert op is tw.glu or not np.isfinite(out[3:5]).any()


@pytest.mark.parametrize(
    "format", ["fp32", "fp16", "bf16", "block_fp8", "mxfp8", "nvfp4", *FLOAT16_D]
)
def test_a_nan_weight_stays_in_its_row(context, format):
    stored, x = matrix(format, 20, 512).placed(np.copy), tokens(3, 512)
    (stored.scales if format == "nvfp4" else stored.data).view(np.uint8)[5, :210] = 0xFF
    for path in PATHS:
        out = tw.linear(x, stored.weights(), context=context, **path)
        assert np.isnan(out[:, 5]).all() and np.isfinite(np.delete(out, 5, 1)).all()


@needs("openmp")
@some_formats
def test_the_same_bits_for_any_thread_count(isa, format):
    x, weights = tokens(40, 512), matrix(format, 2 * 150, 512).weights()
    results = [
        [
            op(
                x[:count],
                weights,
                *up,
                kernel=kernel,
                context=context,
                out=np.zeros((count, n), "f"),
            )
            for count, kernel in [(3, "gemv"), (40, "tiles")]
            for op, up, n in [(tw.linear, [], 300), (tw.glu, [None], 150)]
        ]
        for context in (tw.Context(isa=isa, threads=threads) for threads in (1, 2, 5))
    ]
    assert all(all(map(same_bits, results[0], other)) for other in results[1:])


@needs("openmp")
def test_the_same_bits_when_threads_share_the_tokens(isa):
    x, weights = tokens(130, 256, np.float32), matrix("q8_0", 64, 256).weights()
    for kernel in KERNELS:
        contexts = (tw.Context(isa=isa, threads=threads) for threads in (1, 2))
        assert same_bits(*(tw.linear(x, weights, kernel=kernel, context=c) for c in contexts))


@needs("openmp")
@pytest.mark.parametrize("shape", [(2100, 600, 32), (33000, 8, 32), (2050, 4, 1100)])
def test_long_prompts_on_any_threads(isa, shape):
    """There are fewer cuts of the tokens than threads, and more, and more than one pass takes."""
    count, rows, columns = shape
    x, stored = tokens(count, columns), matrix("bf16", rows, columns)
    options = {"bias": tokens(1, rows)[0], "x_scales": np.linspace(1, 2, count, dtype="f")}
    contexts = [tw.Context(isa=isa, threads=threads) for threads in (1, 3, 70)]
    first, *others = (check_linear(context, x, stored, **options) for context in contexts)
    assert all(same_bits(first, other) for other in others)
    check_glu(contexts[1], x, stored, None)


@every_format
def test_repacked_weights_give_the_same_bits(context, format):
    source = matrix(format, 2 * 21, 1024).placed(lambda array: array.copy(order="F"))
    x, borrowed = tokens(5, 1024), matrix(format, 2 * 21, 1024).weights()
    repacked = source.weights(repack=True)
    source.placed(lambda array: array.fill(1))
    for kernel in KERNELS:
        for op, up in (tw.linear, []), (tw.glu, [None]):
            outs = (op(x, w, *up, kernel=kernel, context=context) for w in (borrowed, repacked))
            assert same_bits(*outs)


@pytest.mark.parametrize("format", ["fp16", "q4_k"])
def test_scratch_is_small_and_does_not_grow(isa, format):
    """The matrix would take 16 MiB in float32."""
    context, x = tw.Context(isa=isa, threads=1), tokens(4, 1024)
    row = matrix(format, 1, 1024)
    weights = row.placed(lambda a: np.broadcast_to(a, (4096, a.shape[1]))).weights()
    sizes = []
    for count in 4, 2:
        for kernel in KERNELS:
            tw.linear(x[:count], weights, kernel=kernel, context=context)
            tw.glu(x[:count], weights, None, kernel=kernel, context=context)
        sizes.append(context.info.scratch_bytes)
    assert sizes[0] == sizes[1] <= 2 << 20
