"""The formats that have more than data and scales: GGUF's grid types, and grouped int4."""

import copy
import pickle
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.weights import Stored, import_gguf
from tests.gemm.support import FLOATS, KERNELS, check_glu, check_linear, matrix, tokens
from tests.support import guarded, same_bits, scattered
from tilewright.weights import GRID_FORMATS, _package_grid, grid_beside

X = tokens(3, 256)


def own_grid(format):
    import_gguf()
    return grid_beside(format, X).copy()


@pytest.mark.parametrize("format", GRID_FORMATS)
def test_the_given_grid_is_used_in_any_layout(context, format):

    stored, grid, rng = matrix(format, 5, 256), own_grid(format), np.random.default_rng(0)

    def product(grid, **options):
        return tw.linear(X, stored.weights(grid=grid, **options), context=context, precise=True)

    expected = product(None)
    for laid in grid.view(np.uint8), guarded(grid, "end"), scattered(grid, rng):
        np.testing.assert_allclose(product(laid).astype("f"), expected.astype("f"), 2**-7, 1e-5)
        assert same_bits(product(laid, repack=True), expected)
    assert not same_bits(product(grid[::-1].copy()), expected)


@pytest.mark.parametrize("format", GRID_FORMATS)
def test_grid_products_over_long_rows(context, format):
    """17 blocks are more than the kernels unpack at once."""
    stored = matrix(format, 3, 17 * 256)
    for count, kernel in (1, "gemv"), (2, "gemv"), (7, "gemv"), (3, "tiles"):
        x = tokens(count, 17 * 256)
        check_linear(context, x, stored, kernel=kernel, lay=lambda a: guarded(a, "end"))


def test_the_largest_integers_do_not_overflow(context):
    data = np.full((1, 98), 0xFF, np.uint8)
    data[:, :2] = np.float16([1]).view(np.uint8)
    weights = tw.Weights(data, "iq3_xxs", grid=np.full((256, 4), 62, np.int8))
    for kernel in KERNELS:
        out = tw.linear(np.ones((1, 256), "f"), weights, kernel=kernel, context=context)
        np.testing.assert_allclose(out, -256 * 62 * 31 / 4, 2**-8)


@pytest.mark.parametrize(
    "formats",
    ["iq2_s q4_k", "q8_0 iq1_m", "iq3_s iq1_s", "int4 iq2_xxs", "q4_0 int4", "int4 int4"],
)
def test_a_glu_may_mix_them_with_other_formats(context, formats):
    gate, up = (matrix(format, 19, 512, seed) for seed, format in enumerate(formats.split()))
    for kernel in KERNELS:
        check_glu(context, tokens(5, 512), gate, up, kernel=kernel)


def test_bad_grids_are_refused(monkeypatch):
    stored, grid = matrix("iq2_xs", 5, 256), own_grid("iq2_xs")
    for bad, message in [
        (own_grid("iq2_s"), r"grid: expected shape .*\[512, 8\]"),
        (own_grid("iq3_s"), r"grid: expected shape .*\[512, 8\]"),
        (grid.astype(np.float32), "grid: expected .*int8"),
        (own_grid("iq1_s")[:512], "grid: entry 0 has -1, which is not one of iq2_xs's numbers"),
        (np.where(grid == 25, grid - 1, grid), "grid: entry 2 has 24, which is not one of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            stored.weights(grid=bad)
    with pytest.raises(ValueError, match="grid: q4_k has none"):
        matrix("q4_k", 5, 256).weights(grid=grid)
    with pytest.raises(ValueError, match="out: is written, but its memory overlaps weights"):
        tw.linear(X, stored.weights(grid=grid), out=grid.reshape(-1)[:60].view("f").reshape(3, 5))
    _package_grid.cache_clear()
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ValueError, match="grid: iq2_xs needs one: pass it, or install the gguf"):
        tw.Weights(stored.data, "iq2_xs")
    assert tw.Weights(stored.data, "iq2_xs", grid=grid).shape == (5, 256)


def int4(columns, group, dtype, has_zeros, rows=9):
    rng = np.random.default_rng(group)
    data = rng.integers(256, size=(rows, columns // 2), dtype=np.uint8)
    scales = rng.uniform(-0.02, 0.02, (rows, columns // group)).astype(dtype)
    zeros = rng.integers(17, size=scales.shape, dtype=np.uint8) if has_zeros else None
    return Stored(data, "int4", scales, zeros=zeros)


@pytest.mark.parametrize("group", [32, 96, 128, 384])
def test_int4_with_any_groups_scales_and_zeros(context, group):
    rng = np.random.default_rng(0)
    for dtype in FLOATS:
        for has_zeros, kernel in zip([False, True] * 2, sorted(KERNELS * 2), strict=True):
            stored = int4(384, group, dtype, has_zeros)
            for lay in (lambda a: guarded(a, "end")), (lambda a: scattered(a, rng)):
                check_linear(context, tokens(3, 384, bfloat16), stored, kernel=kernel, lay=lay)


@pytest.mark.parametrize("seed", range(12))
def test_int4_in_random_shapes(context, seed):
    """Rows may end within a step of the GEMV, and have more groups than it widens at once."""
    rng = np.random.default_rng(seed)
    group = 32 * [1, 2, 3, 5, 4, 7][seed % 6]
    columns = group * int(rng.integers(513, 560) if seed < 4 else rng.integers(1, 40))
    rows = int(rng.integers(1, 7 if seed < 4 else 150))
    stored = int4(columns, group, FLOATS[seed % 3], seed % 4 > 0, rows)
    for count, kernel in (1, "gemv"), (2, "gemv"), (7, "gemv"), (3, "tiles"):
        x = tokens(count, columns, FLOATS[rng.integers(3)])
        check_linear(context, x, stored, kernel=kernel, lay=lambda a: guarded(a, "end"))


def test_int4_with_dense_data_and_strided_factors(context):
    stored, rng = int4(640, 32, np.float16, True), np.random.default_rng(0)

    def scatter(a):
        return scattered(a, rng)

    for lay in np.asfortranarray, scatter, lambda a: np.repeat(a, 2, 1)[:, ::2]:
        laid = Stored(stored.data, "int4", lay(stored.scales), zeros=lay(stored.zeros))
        for kernel in KERNELS:
            check_linear(context, tokens(3, 640), laid, kernel=kernel)


def test_an_int4_scale_that_is_not_finite_stays_in_its_row(context):
    stored = int4(96, 32, np.float32, True)
    stored.scales[1::2] = np.nan
    for kernel in KERNELS:
        out = tw.linear(tokens(1, 96), stored.weights(), kernel=kernel, context=context)
        assert np.isnan(out[0].astype("f")).tolist() == [row % 2 == 1 for row in range(9)]


def test_int4_has_its_first_weight_in_the_low_nibble():
    data, scales = np.full((1, 16), 0xF1, np.uint8), np.float32([[2]])
    for zeros, expected in (None, [-14, 14]), (np.uint8([[3]]), [-4, 24]):
        weights = tw.Weights(data, "int4", scales=scales, zeros=zeros)
        out = tw.linear(np.eye(2, 32, dtype=np.float32), weights, precise=True)
        assert out[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": None}, "format: zeros are for int4, which must be named"),
        ({"scales": None}, "scales: expected"),
        ({"scales": np.ones((9, 16), "f")}, "multiple of 32 and divides K = 256, got 16 scales"),
        ({"scales": np.ones((9, 3), "f")}, "multiple of 32 and divides K = 256, got 3 scales"),
        ({"scales": np.ones((9, 0), "f")}, "got 0 scales"),
        ({"scales": np.ones((4, 9), "f")}, r"scales: expected shape \[N, K / G\]"),
        ({"scales": np.ones((9, 4), "u1")}, "scales: expected .*float16"),
        ({"zeros": np.ones((9, 2), "u1")}, r"zeros: expected shape \[N, K / G\]"),
        ({"zeros": np.ones((9, 4), "i4")}, "zeros: expected .*uint8"),
        ({"data": np.ones((9, 24), "u1")}, "K to be a multiple of int4's block of 32, got 48"),
        ({"tensor_scale": 2}, "tensor_scale: int4 has none"),
        ({"format": "mxfp4", "scales": np.ones((9, 8), "u1")}, "zeros: mxfp4 has none"),
    ],
)
def test_bad_int4_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.Weights(**vars(int4(256, 64, np.float16, True)) | changes)


def test_copies_keep_zeros_and_grids():
    reversed_grid = matrix("iq3_s", 5, 256).weights(grid=own_grid("iq3_s")[::-1].copy())
    for weights in reversed_grid, int4(256, 64, np.float16, True).weights():
        for other in (
            copy.copy(weights),
            copy.deepcopy(weights),
            pickle.loads(pickle.dumps(weights)),
        ):
            assert same_bits(tw.linear(X, other), tw.linear(X, weights))
