"""int8 weights beside int8 tokens on the CPU, whose sums are exact."""

import pickle

import numpy as np
import pytest

import reference
import tilewright as tw
from reference.isas import capabilities
from reference.weights import Stored
from tests.gemm.support import FLOAT32_UNIT, FLOATS, matrix, off_the_ties, to_int8, tokens
from tests.moe.support import Bank, inputs, run
from tests.support import guarded, same_bits, scattered


@pytest.fixture
def vnni(context):
    if not capabilities(context.info.isa).int16_dot:
        pytest.skip("this ISA has no int8 dot product")
    return context


def w8a8(stored):
    return Stored(stored.data, "w8a8", stored.scales)


def product(context, x, stored, **options):
    out = np.full((len(x), len(stored.data)), np.nan, np.float32)
    return tw.linear(x, stored.weights(), out=out, context=context, **{"kernel": "tiles"} | options)


def check_product(context, x, stored):
    """Only the conversion of the sum and the scales round."""
    out, rounded = product(context, x, w8a8(stored)), to_int8(x, x.shape[1])
    noise = 1e-15 * np.abs(rounded) @ np.abs(stored.values()).T
    expected = rounded @ stored.values().T
    assert (np.abs(out - expected) <= 5 * FLOAT32_UNIT * np.abs(expected) + noise).all()
    return out


def test_float_tokens_are_rounded_each_by_its_own_scale(vnni):
    rng, three = np.random.default_rng(0), tw.Context(threads=3, isa=vnni.info.isa)
    fixed = (1, 1, 1), (16, 32, 64), (33, 64, 4160), (70, 290, 1100), (530, 20, 96), (17, 32, 96)
    for count, rows, columns in [*fixed, *rng.integers(1, [90, 70, 600], (6, 3))]:
        x = guarded(off_the_ties(rng, count, columns, columns), "end")
        stored = matrix("int8", rows, columns).placed(lambda a: guarded(a, "end"))
        assert same_bits(check_product(vnni, x, stored), product(three, x, w8a8(stored)))


def test_tiny_huge_and_empty_tokens(vnni):
    x = off_the_ties(np.random.default_rng(0), 4, 300, 300) * np.float32(
        [[1e-30], [1e35], [0], [1]]
    )
    assert not check_product(vnni, x, matrix("int8", 5, 300))[2].any()


@pytest.mark.parametrize("columns", [2**17 - 1, 2**17])
def test_the_largest_sums_do_not_overflow(vnni, columns):
    x = np.repeat(np.int8([[-128], [127]]), columns, 1)
    out = product(vnni, x, Stored(x, "int8", np.ones(2, np.float32)))
    exact = reference.wide(x) @ reference.wide(x).T
    assert same_bits(out, np.float32(exact)) if columns < 2**17 else np.allclose(out, exact, 1e-2)


def test_int8_tokens_give_exact_sums(vnni):
    """In float32, sums of this size would be rounded on the way."""
    rng = np.random.default_rng(0)
    x, data = (rng.integers(100, 128, (rows, 3000), np.int8) for rows in (37, 33))
    x[::2] *= -1
    exact = np.float32(reference.wide(x) @ reference.wide(data).T)
    for lay in np.asarray, lambda a: scattered(a, rng):
        stored = Stored(lay(data), "int8", np.ones(33, np.float32))
        assert same_bits(product(vnni, lay(x), stored), exact)


def test_any_dtype_and_layout(vnni):
    rng, stored = np.random.default_rng(0), w8a8(matrix("int8", 32, 320))
    for dtype in FLOATS:
        x = tokens(19, 320, dtype)
        out = product(vnni, scattered(x, rng), stored.placed(lambda a: scattered(a, rng)))
        assert same_bits(out, product(vnni, x.astype("f"), stored))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_makes_its_token_nan(vnni, value):
    x, stored = tokens(3, 300, np.float32), w8a8(matrix("int8", 9, 300))
    clean = product(vnni, x, stored)
    for column in 0, 77, 299:
        spoilt = x.copy()
        spoilt[1, column] = value
        out = product(vnni, spoilt, stored)
        assert np.isnan(out[1]).all() and same_bits(out[::2], clean[::2])


def test_only_tiles_of_w8a8_weights_round(context):
    x, stored = tokens(20, 96, np.float32), matrix("int8", 32, 96)
    plain = product(context, x, stored)
    assert reference.relative_error(plain, reference.linear(x, stored.values())) < 1e-6
    rounds = capabilities(context.info.isa).int16_dot
    assert same_bits(plain, product(context, x, w8a8(stored))) != rounds
    for options in {"precise": True}, {"kernel": "gemv"}:
        assert same_bits(*(product(context, x, own, **options) for own in (stored, w8a8(stored))))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_glu_and_projections_beside_other_formats_in_a_program(vnni, dtype):
    x = (tokens(70, 256, np.float32) * 20).astype(dtype)
    parts = (
        w8a8(matrix("int8", 150, 256)),
        w8a8(matrix("int8", 150, 256, 1)),
        matrix("q4_k", 150, 256),
    )
    weights, outs = [part.weights() for part in parts], np.zeros((4, 70, 150), np.float32)
    calls = [
        tw.multi_linear.bind(x, weights, out=list(outs[:3]), context=vnni),
        tw.glu.bind(x, *weights[:2], out=outs[3], context=vnni),
    ]
    tw.Program(calls)()
    assert all(same_bits(a, product(vnni, x, b)) for a, b in zip(outs[:3], parts, strict=True))
    expected = np.multiply(*reference.glu_factors(*map(reference.wide, outs[:2])))
    assert reference.relative_error(outs[3], expected) < 1e-6


@pytest.mark.parametrize(("count", "experts"), [(5, 4), (150, 4), (1100, 8)])
def test_moe_is_its_experts_products(vnni, count, experts):
    rng = np.random.default_rng(0)
    bank = Bank(rng, "int8", experts, 96, 40)
    vars(bank).update({name: w8a8(part) for name, part in vars(bank).items()})
    x, ids, weights = inputs(rng, count, 96, experts, 2, np.float32)
    expected = np.zeros((count, 96))
    for expert in range(experts):
        gate, up, down = (part.placed(lambda a, e=expert: a[e]) for part in vars(bank).values())
        inner = tw.glu(x, gate.weights(), up.weights(), context=vnni, kernel="tiles")
        expected += (weights * (ids == expert)).sum(1)[:, None] * product(vnni, inner, down)
    out = run(vnni, bank, x, ids, weights, kernel="tiles")
    assert reference.relative_error(out, expected) < 1e-6


def test_the_format_is_kept_and_never_inferred():
    stored = matrix("int8", 4, 32)
    assert tw.Weights(stored.data, scales=stored.scales).format == "int8"
    assert w8a8(stored).weights(repack=True).format == "w8a8"
    assert pickle.loads(pickle.dumps(w8a8(stored).weights())).format == "w8a8"
