"""The GEMV on GGUF weights in a context that lets x be rounded to int8.

The tokens here lie near a known int8 form, so a result is held to the float64 product of that form,
within the bound of float32 sums. One wrong step of one column would be far outside it.
"""

import ctypes
import pickle

import numpy as np
import pytest

import reference
import tilewright as tw
from reference.isas import capabilities
from reference.weights import GGUF, K_MULTIPLE
from tests.gemm.support import (
    FLOATS,
    assert_within,
    codes_product_and_bound,
    extremes,
    has_int8_gemm,
    matrix,
    off_the_ties,
    to_int8,
    tokens,
)
from tests.moe.support import Bank, inputs, run
from tests.support import guarded, same_bits
from tilewright import context as contexts
from tilewright._library import check, library
from tilewright.weights import GRID_FORMATS

BYTE_FORMATS = [format for format in GGUF if format not in GRID_FORMATS]
NEED_VNNI = ["q8_0", "iq4_nl", "iq4_xs"]
byte_formats = pytest.mark.parametrize("format", BYTE_FORMATS)


@pytest.fixture(scope="module")
def coarse(isa):
    return tw.Context(isa=isa, round_activations="int8")


def takes_int8(context, format):
    isa = context.info.isa
    return isa != "portable" and (capabilities(isa).int16_dot or format not in NEED_VNNI)


def needs_int8(context, format):
    if not takes_int8(context, format):
        pytest.skip("this ISA keeps 16 bits for this format")


def product(context, x, stored, **options):
    out = np.full((len(x), len(stored.data)), np.nan, np.float32)
    return tw.linear(x, stored.weights(), out=out, context=context, **{"kernel": "gemv"} | options)


def check_product(context, x, stored):
    out = product(context, x, stored)
    assert_within(out, *codes_product_and_bound(x, stored))
    return out


@byte_formats
def test_every_tile_multiplies_the_int8_form_of_x(coarse, format):
    needs_int8(coarse, format)
    rng = np.random.default_rng(0)
    for columns in range(K_MULTIPLE[format], 513, K_MULTIPLE[format]):
        stored = matrix(format, 7, columns).placed(lambda a: guarded(a, "end"))
        for count in 1, 2, 7:
            check_product(coarse, guarded(off_the_ties(rng, count, columns), "end"), stored)


@byte_formats
def test_integer_sums_hold_at_their_extremes(coarse, format):
    needs_int8(coarse, format)
    x, stored = extremes(format)
    for count in 1, 2, 4:
        check_product(coarse, x[:count], stored)


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q5_0"])
def test_outliers_tiny_and_huge_tokens_and_empty_blocks(coarse, format):
    """An outlier costs only the other 31 columns of its block their bits."""
    needs_int8(coarse, format)
    x, stored = off_the_ties(np.random.default_rng(0), 8, 768), matrix(format, 34, 768)
    x[0, 5], x[1, 300], x[2] = 1e3, -1e4, 0
    x[3, 32:512], x[4, :767] = 0, 0
    x[5] *= 1e-30
    x[6, 32:256] *= 1e-30
    x[7] *= 1e35
    assert not check_product(coarse, x, stored)[2].any()


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q5_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_makes_its_token_nan(coarse, format, value):
    x, stored = tokens(3, 512, np.float32), matrix(format, 9, 512)
    clean = product(coarse, x, stored)
    for column in 0, 77, 511:
        spoilt = x.copy()
        spoilt[1, column] = value
        out = product(coarse, spoilt, stored)
        assert np.isnan(out[1]).all() and same_bits(out[::2], clean[::2])


@byte_formats
def test_the_error_is_no_more_than_that_of_ggmls_rounding(coarse, format):
    """Q8_0's float16 scales add about 0.1% to the error of exact ones."""
    gguf = reference.weights.import_gguf()
    kind, stored = gguf.GGMLQuantizationType.Q8_0, matrix(format, 256, 1024)
    x = tokens(4, 1024, np.float32)
    rounded = gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind)
    exact, theirs = (reference.linear(own, stored.values()) for own in (x, rounded))
    ours = reference.relative_error(product(coarse, x, stored), exact)
    assert ours < 1.01 * reference.relative_error(theirs, exact) < 6e-3


def test_tokens_of_any_dtype_and_layout(coarse):
    stored = matrix("q4_0", 9, 352)
    for dtype in FLOATS:
        x = tokens(3, 2 * 352, dtype)[:, ::2]
        assert same_bits(product(coarse, x, stored), product(coarse, x.astype("f"), stored))


@pytest.mark.parametrize("format", [*BYTE_FORMATS, "iq2_xs", "int4", "bf16"])
def test_everything_else_keeps_its_bits(context, coarse, format):
    """The default stays 16 bits, whose error is 30 times smaller."""
    x, stored = tokens(3, 512), matrix(format, 34, 512)
    assert same_bits(*(product(own, x, stored, precise=True) for own in (context, coarse)))
    tiled = (product(own, x, stored, kernel="tiles") for own in (context, coarse))
    assert same_bits(*tiled) != has_int8_gemm(coarse, format)
    usual = product(context, x, stored)
    assert reference.relative_error(usual, reference.linear(x, stored.values())) < 2.5e-4
    is_rounded = format in BYTE_FORMATS and takes_int8(coarse, format)
    assert same_bits(usual, product(coarse, x, stored)) != is_rounded


def test_glu_and_several_projections_round_as_linear_does(context, coarse):
    x = tokens(3, 512, np.float32)
    gate, up, grid = (matrix(format, 37, 512) for format in ("q4_k", "q6_k", "iq2_xs"))
    parts = gate, up, grid, matrix("q8_0", 5, 512)
    outs = tw.multi_linear(x, [part.weights() for part in parts], context=coarse)
    assert all(same_bits(a, product(coarse, x, b)) for a, b in zip(outs, parts, strict=True))
    opened, linear = reference.glu_factors(*map(reference.wide, outs[:2]))
    out = tw.glu(x, gate.weights(), up.weights(), context=coarse)
    assert reference.relative_error(out, opened * linear) < 1e-6
    mixed = (tw.glu(x, gate.weights(), grid.weights(), context=own) for own in (context, coarse))
    assert same_bits(*mixed)


@pytest.mark.parametrize("count", [1, 3, 40])
def test_moe_rounds_both_of_its_stages(coarse, count):
    """A rare activation lies on a tie, and moves its token by under 1e-3. Leaving out either
    rounding would move every token by 5e-3."""
    needs_int8(coarse, "q4_k")
    rng = np.random.default_rng(0)
    bank = Bank(rng, ["q4_k", "q4_k", "q6_k"], 4, 256, 256)
    _, ids, weights = inputs(rng, count, 256, 4, 2)
    x, expected = off_the_ties(rng, count, 256), np.zeros((count, 256))
    for expert, (gate, up, down) in enumerate(zip(*bank.values(), strict=True)):
        opened, linear = reference.glu_factors(to_int8(x) @ gate.T, to_int8(x) @ up.T)
        shares = (weights * (ids == expert)).sum(1, keepdims=True)
        expected += shares * (to_int8(opened * linear) @ down.T)
    out = run(coarse, bank, x, ids, weights, kernel="gemv")
    errors = np.linalg.norm(out - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 3e-6 and errors.max() < 1.5e-3


def test_a_program_on_any_threads_gives_the_same_bits(isa, coarse):
    x, stored = tokens(1, 1024), matrix("q4_k", 256, 1024)
    for threads in 1, 3:
        own = tw.Context(threads=threads, isa=isa, round_activations=["int8"])
        out = np.zeros((1, 256), np.float32)
        tw.Program([tw.linear.bind(x, stored.weights(), out=out, context=own)])()
        assert same_bits(out, product(coarse, x, stored))


def test_the_option_is_off_by_default_and_survives_pickling():
    assert tw.default_context().info.round_activations == tw.Context().info.round_activations == ()
    copy = pickle.loads(pickle.dumps(tw.Context(round_activations=iter(["int8", "int8"]))))
    assert copy.info.round_activations == ("int8",) and "int8" in repr(copy)


@pytest.mark.parametrize("names", ["int4", ["int8", 8], True])
def test_an_unknown_rounding_is_refused(names):
    with pytest.raises(ValueError, match=r"^round_activations: expected 'int8'"):
        tw.Context(round_activations=names)


def test_an_unknown_bit_is_refused():
    options = contexts._Options(size=ctypes.sizeof(contexts._Options), round_activations=1 << 40)
    with pytest.raises(tw.UnsupportedError, match=r"^round_activations: .* 0x10000000000"):
        check(library.tw_context_create(ctypes.byref(options), ctypes.byref(ctypes.c_void_p())))
