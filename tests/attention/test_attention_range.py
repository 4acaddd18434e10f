"""Attention over numbers that are hidden, not finite or huge."""

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import reference
import tilewright as tw
from tests.attention.support import (
    FLOATS,
    FORMATS,
    STORED,
    attend,
    bound,
    check,
    make_cache,
    poison,
)
from tests.attention.test_attention import normal
from tests.support import is_gpu, needs, same_bits

# With a group of 2: few rows, whose keys are split, and many.
BATCH = {"tokens": [1, 3, 70], "lengths": [700, 40, 300]}


def spoil(cache, place, rng):
    """Any bytes, as in memory that was never cleared. In floats, some are infinities."""
    for name in [name for name in STORED if name in cache.args]:
        stored = cache.args[name].view(np.uint8)
        noise = rng.integers(256, size=stored[place].shape, dtype=np.uint8)
        noise[rng.random(noise.shape) < 0.5] = noise[..., :4] = 0xFF
        if cache.args[name].itemsize > 1:
            noise.view(cache.args[name].dtype)[..., 1:3] = np.inf, -np.inf
        stored[place] = noise


def hide_and_spoil(cache, rng):
    """The mask of a padded or paged cache: left padding, and a few keys anywhere."""
    room = cache.args["k"].shape[1] * np.shape(cache.args.get("page_table", [[0]]))[1]
    mask = rng.random((len(cache.places), room)) < 0.9
    for own, (pages, rows) in zip(mask, cache.places, strict=True):
        own[: len(rows) // 2 + 1] = False
        hidden = ~own[: len(rows)]
        spoil(cache, (np.broadcast_to(pages, rows.shape)[hidden], rows[hidden]), rng)
    return mask


@pytest.mark.parametrize("format", FORMATS)
def test_what_the_key_mask_hides_changes_no_bit(backend, format):
    """What lies past the lengths is NaN too."""
    for layout, dim in [("padded", 64), *[("paged", 128), ("padded", 256)] * is_gpu(backend)]:
        clean, spoiled = (make_cache(BATCH["lengths"], 2, dim, format, layout) for _ in range(2))
        mask = hide_and_spoil(spoiled, np.random.default_rng(0))
        q = normal(sum(BATCH["tokens"]), 4, dim, dtype=FLOATS.get(format, bfloat16))
        outs = [check(backend, q, BATCH["tokens"], c, mask, causal=True) for c in (clean, spoiled)]
        assert (outs[0] == outs[1]).all()


@pytest.mark.parametrize("dim", [128, 256])
def test_nor_with_queries_in_fp8(backend, dim):
    clean, spoiled = (make_cache([600], 1, dim, "fp8", "padded") for _ in range(2))
    mask = hide_and_spoil(spoiled, np.random.default_rng(0))
    q = normal(1, 20, 2, dim, dtype=float8_e4m3fn)
    outs = [attend(backend, q, **c.args, key_mask=mask, causal=True) for c in (clean, spoiled)]
    assert np.isfinite(outs[0]).all() and (outs[0] == outs[1]).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "keys"), [(4, 700), (70, 70), (40, 1100)])
def test_later_tokens_do_not_spoil_earlier_ones(backend, format, tokens, keys):
    cache = make_cache([keys], 1, 64, format, "paged")
    q = normal(tokens, 2, 64, dtype=FLOATS.get(format, bfloat16))
    kept = tokens // 2
    spoil(cache, tuple(x[kept - tokens :] for x in cache.places[0]), np.random.default_rng(0))
    out, lse = poison(q.shape, np.float32), poison(q.shape[:-1], np.float32)
    attend(backend, q, **cache.args, causal=True, out=out, lse=lse)
    right, right_lse = reference.attention(q, *cache.exact[0], causal=True)
    limit = bound(backend, q, cache.args["k"])
    assert reference.relative_error(out[:kept], right[:kept]) <= limit
    np.testing.assert_allclose(lse[:kept], right_lse[:kept], atol=2e-4)
    assert np.isnan(out[kept:]).all()


@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize(("tokens", "keys"), [(4, 700), (40, 64)])
def test_a_value_that_is_not_finite_reaches_only_its_column_of_later_rows(
    backend, dtype, tokens, keys
):
    q, (k, v) = normal(tokens, 4, 32, dtype=dtype), normal(2, keys, 2, 32, dtype=dtype, seed=2)
    right, _ = reference.attention(q, k, v, causal=True)
    v[5, 1, 9] = right[:, 2:, 9] = np.inf
    v[-3, 1, [2, 20]] = right[-3:, 2:, [2, 20]] = -np.inf, np.nan
    v[-2, 1, 9], right[-2:, 2:, 9] = -np.inf, np.nan
    out = attend(backend, q, k, v, causal=True, out=poison(q.shape, np.float32))
    finite = np.isfinite(right)
    assert (np.isfinite(out) == finite).all()
    assert reference.relative_error(out[finite], right[finite]) <= bound(backend, q, k)
    np.testing.assert_array_equal(out[-1], np.where(finite, out, right)[-1])


def test_rows_that_see_no_key_stay_zero(backend):
    q, (k, v) = normal(40, 2, 32), normal(2, 30, 1, 32, seed=2)
    v[:] = np.nan
    out = attend(backend, q, k, v, causal=True)
    assert (out[:10] == 0).all() and np.isnan(out[10:]).all()


@needs("openmp")
def test_the_thread_count_does_not_change_the_bits_beside_a_nan(isa):
    q, (k, v) = normal(128, 8, 32), normal(2, 128, 1, 32, seed=2)
    clean = tw.attention(q, k, v, causal=True, context=tw.Context(isa=isa, threads=1))
    v[100] = np.nan
    for threads in 1, 8:
        out = tw.attention(q, k, v, causal=True, context=tw.Context(isa=isa, threads=threads))
        assert same_bits(out[:100], clean[:100])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 50), (1, 1500), (20, 50), (10, 1500)])
def test_values_near_the_largest_do_not_overflow(backend, dtype, tokens, keys):
    """Column 1 overflows only when the splits are merged, and column 2 is tiny beside them."""
    q, (k, v) = normal(tokens, 2, 32, dtype=dtype), normal(2, keys, 1, 32, dtype=dtype, seed=2)
    largest = float(ml_dtypes.finfo(dtype).max)
    v[:, 0, :3] = 0.9 * largest, largest / 256, 1e-30
    right, _ = reference.attention(q, k, v, causal=True)
    out = attend(backend, q, k, v, causal=True, out=poison(q.shape, np.float32))
    np.testing.assert_allclose(out[..., :3], right[..., :3], rtol=bound(backend, q, k))
    assert reference.relative_error(out[..., 3:], right[..., 3:]) <= bound(backend, q, k)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "q8_0"])
def test_float16_queries_keep_their_bits_beside_a_quantised_cache(backend, format):
    """Scores are large, so rounding q to bfloat16 would cost over 1%."""
    for dim in [64, *[128, 256] * is_gpu(backend)]:
        cache, q = make_cache([90, 200], 1, dim, format, "paged"), normal(21, 2, dim, dtype="f2")
        options = {"scale": 16 * dim**-0.5, "causal": True}
        out = poison(q.shape, np.float32)
        attend(backend, q, **cache.args, **options, cu_seqlens=[0, 1, 21], out=out)
        for rows, exact in zip([slice(1), slice(1, 21)], cache.exact, strict=True):
            right, _ = reference.attention(q[rows], *exact, **options)
            assert reference.relative_error(out[rows], right) < 3e-4
