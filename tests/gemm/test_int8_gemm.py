"""The GEMM on GGUF and int4 weights in a context that lets x be rounded to int8. A result is held
to the float64 product of both operands' int8 forms, within the bound of float32 sums."""

import numpy as np
import pytest

import reference
import tilewright as tw
from reference.isas import capabilities
from reference.weights import INTEGER_FORMATS, K_MULTIPLE
from tests.gemm.support import (
    FLOATS,
    SHORT_CODES,
    assert_within,
    codes_product_and_bound,
    extremes,
    gemm_and_bound,
    has_int8_gemm,
    matrix,
    off_the_ties,
    to_int8,
    tokens,
)
from tests.moe.support import Bank, inputs, run
from tests.support import guarded, same_bits


@pytest.fixture(scope="module")
def coarse(isa):
    context = tw.Context(isa=isa, round_activations="int8")
    if not has_int8_gemm(context, "q4_k"):
        pytest.skip("this ISA has no int8 GEMM")
    return context


def requantised(weights):
    """Each 256 columns in steps of their largest magnitude over 127, and the doubt in each weight.
    Those on a tie may go either way, so they stay there with a doubt of half a step."""
    columns = weights.shape[-1]
    largest = np.maximum.reduceat(np.abs(weights), range(0, columns, 256), -1)
    steps = (largest / 127).repeat(256, -1)[..., :columns]
    codes = weights / np.where(steps, steps, 1)
    is_tie = np.abs(codes % 1 - 0.5) < 1e-4
    return np.where(is_tie, codes, np.rint(codes)) * steps, is_tie * steps / 2


def product(context, x, stored):
    out = np.full((len(x), len(stored.data)), np.nan, np.float32)
    return tw.linear(x, stored.weights(), out=out, context=context, kernel="tiles")


def check_product(context, x, stored):
    """Only with VNNI are the weights rounded."""
    out = product(context, x, stored)
    if capabilities(context.info.isa).int16_dot:
        (weights, doubt), rounded = requantised(stored.values()), to_int8(x)
        expected, bound = gemm_and_bound(rounded, weights, ((), ()))
        assert_within(out, expected, bound + np.abs(rounded) @ doubt.T)
    else:
        assert_within(out, *codes_product_and_bound(x, stored))
    return out


@pytest.mark.parametrize("format", [name for name in INTEGER_FORMATS if name != "q8_0"])
def test_it_multiplies_the_int8_forms(coarse, format):
    if not has_int8_gemm(coarse, format):
        pytest.skip("this ISA keeps 16 bits for this format")
    rng, multiple = np.random.default_rng(0), K_MULTIPLE[format]
    for count, rows, columns in (3, 7, multiple), (17, 33, 256 + multiple), (70, 40, 512):
        stored = matrix(format, rows, columns).placed(lambda a: guarded(a, "end"))
        check_product(coarse, guarded(off_the_ties(rng, count, columns), "end"), stored)


@pytest.mark.parametrize("format", SHORT_CODES)
def test_integer_sums_hold_at_their_extremes(coarse, format):
    check_product(coarse, *extremes(format))


def test_random_shapes_on_any_threads(isa, coarse):
    rng, three = np.random.default_rng(1), tw.Context(threads=3, isa=isa, round_activations="int8")
    for count, rows, blocks in [(530, 20, 2), (66, 290, 9), *rng.integers(1, [90, 70, 20], (6, 3))]:
        x, stored = off_the_ties(rng, count, 32 * blocks), matrix("q5_1", rows, 32 * blocks)
        assert same_bits(check_product(coarse, x, stored), product(three, x, stored))


def test_outliers_tiny_and_huge_tokens_and_empty_blocks(coarse):
    x, stored = off_the_ties(np.random.default_rng(0), 8, 768), matrix("q4_k", 34, 768)
    stored = stored.placed(np.copy)
    stored.data[1], stored.data[2, :144] = 0, 0
    x[0, 5], x[1, 300], x[2] = 1e3, -1e4, 0
    x[3, 32:512], x[4, :767] = 0, 0
    x[5] *= 1e-30
    x[6, 32:256] *= 1e-30
    x[7] *= 1e35
    out = check_product(coarse, x, stored)
    assert not out[2].any() and not out[:, 1].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_only_its_token_or_row(coarse, value):
    x, stored = tokens(3, 512, np.float32), matrix("q4_0", 3, 512)
    clean = product(coarse, x, stored)
    for column in 0, 77, 511:
        spoilt, weights = x.copy(), stored.placed(np.copy)
        spoilt[1, column] = value
        weights.data.view(np.float16)[1, column // 32 * 9] = value
        for out, expected in [
            (product(coarse, spoilt, stored), clean),
            (product(coarse, x, weights).T, clean.T),
        ]:
            assert not np.isfinite(out[1]).any() and same_bits(out[::2], expected[::2])


def test_tokens_of_any_dtype_and_layout(coarse):
    stored = matrix("q4_0", 9, 352)
    for dtype in FLOATS:
        x = tokens(19, 2 * 352, dtype)[:, ::2]
        assert same_bits(product(coarse, x, stored), product(coarse, x.astype("f"), stored))


def test_glu_rounds_as_linear_does(context, coarse):
    x = tokens(70, 512, np.float32)
    gate, up, fine = (matrix(format, 150, 512) for format in ("q4_k", "q6_k", "q8_0"))
    parts = (reference.wide(product(coarse, x, part)) for part in (gate, up))
    out = tw.glu(x, gate.weights(), up.weights(), context=coarse)
    assert reference.relative_error(out, np.multiply(*reference.glu_factors(*parts))) < 1e-6
    mixed = (tw.glu(x, gate.weights(), fine.weights(), context=own) for own in (context, coarse))
    assert same_bits(*mixed)


@pytest.mark.parametrize("count", [5, 150])
def test_moe_is_its_experts_products(coarse, count):
    rng = np.random.default_rng(0)
    bank = Bank(rng, ["q4_k", "q4_k", "q6_k"], 4, 256, 256)
    x, ids, weights = inputs(rng, count, 256, 4, 2, np.float32)
    expected = np.zeros((count, 256))
    for expert in range(4):
        gate, up, down = (part.placed(lambda a, e=expert: a[e]) for part in vars(bank).values())
        inner = tw.glu(x, gate.weights(), up.weights(), context=coarse, kernel="tiles")
        expected += (weights * (ids == expert)).sum(1)[:, None] * product(coarse, inner, down)
    out = run(coarse, bank, x, ids, weights, kernel="tiles")
    assert reference.relative_error(out, expected) < 1e-6
