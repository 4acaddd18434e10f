"""llama.cpp's calls: float32 queries, and a cache of cells, which are pages of one row."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference.isas import capabilities
from tests.attention.support import STORED, attend, check, encode, make_cache, poison
from tests.attention.test_attention import normal
from tests.support import same_bits

LENGTHS, TOKENS = [300, 700, 45], [1, 20, 2]  # A piece of a prompt, among sequences that decode.

# Rounding q, k, v and the softmax's weights costs Gaussian inputs 0.17% each, and 0.33% together.
ROUNDED_BOUND = 4e-3


def in_cells(cache, rng):
    """A padded cache's arguments with its rows in cells. Runs of 1 to 80 cells are shuffled, and a
    run may have two cells swapped, so that only its ends are where they would be."""
    count, room = cache.args["k"].shape[:2]
    ends = np.cumsum(rng.choice([1, 1, 2, 15, 16, 17, 80], count * room))
    runs = np.split(np.arange(count * room), ends[ends < count * room])
    for run in runs[::3]:
        run[1:3] = run[1:3][::-1].copy()
    table = np.concatenate([runs[i] for i in rng.permutation(len(runs))]).reshape(count, room)
    args = dict(cache.args)
    for name in set(STORED) & set(args):
        rows = args[name]
        args[name] = np.empty((count * room, 1, *rows.shape[2:]), rows.dtype)
        args[name][table, 0] = rows
    known = np.arange(room) < args["lengths"][:, None]
    return args | {"page_table": np.where(known, table, -1).astype(np.int32)}


def run(context, q, args):
    bounds, out = np.cumsum([0, *TOKENS]), poison(q.shape, np.float32)
    return attend(context, q, **args, cu_seqlens=bounds, causal=True, out=out)


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp16", np.float32), ("bf16", bfloat16), ("nvfp4", bfloat16)]
)
def test_cells_give_the_bits_of_contiguous_rows(context, format, dtype):
    rng, q = np.random.default_rng(0), normal(8, sum(TOKENS), 64, dtype=dtype).swapaxes(0, 1)
    cache = make_cache(LENGTHS, 2, 64, format, "padded", rng)
    right, args = check(context, q, TOKENS, cache, causal=True), in_cells(cache, rng)
    assert same_bits(run(context, q, args), right)
    strided = np.asfortranarray(args["page_table"], np.int64)
    assert same_bits(run(context, q, args | {"page_table": strided}), right)


@pytest.mark.parametrize(
    ("format", "dim"), [("fp16", 64), ("fp16", 80), ("fp16", 256), ("bf16", 128), ("q8_0", 128)]
)
def test_a_context_that_allows_bfloat16(rounding, format, dim):
    rng, q = np.random.default_rng(dim), normal(sum(TOKENS), 8, dim, dtype=np.float32)
    cache = make_cache(LENGTHS, 1, dim, format, "padded", rng)
    out = run(rounding, q, in_cells(cache, rng))
    for rows, (k, v) in zip(np.split(range(len(q)), np.cumsum(TOKENS)), cache.exact, strict=False):
        right = reference.attention(q[rows], k, v, causal=True)[0]
        assert reference.relative_error(out[rows], right) <= ROUNDED_BOUND
    rounded = {name: cache.args[name].astype(bfloat16) for name in "kv" if format == "fp16"}
    narrow = run(rounding, q.astype(bfloat16), cache.args | rounded)
    assert same_bits(out[1:21], narrow[1:21])
    if capabilities(rounding.info.isa).matrix_unit:
        exact = run(tw.Context(isa=rounding.info.isa), q, cache.args)
        assert not same_bits(out[0], exact[0])


def test_it_does_not_round_beside_a_float32_cache(rounding):
    q = normal(sum(TOKENS), 4, 32, dtype=np.float32)
    check(rounding, q, TOKENS, make_cache(LENGTHS, 1, 32, "fp32"), causal=True)


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_rounded_cache_keeps_its_nan_to_the_rows_that_see_it(rounding, tokens):
    q, (k, v) = normal(tokens, 4, 64, dtype=np.float32), normal(2, 90, 1, 64, dtype=np.float16)
    clean = attend(rounding, q, k, v, causal=True)
    v.view(np.int16)[-1, 0, 5] = -1
    clean[-1, :, 5] = np.nan
    np.testing.assert_array_equal(attend(rounding, q, k, v, causal=True), clean)


@pytest.mark.parametrize("wrong", [-1, -(2**31), 100, 2**31 - 1])
@pytest.mark.parametrize("column", [0, 37, 90])
def test_each_cell_is_checked(wrong, column):
    q, k = np.zeros((1, 1, 8), np.float32), np.zeros((100, 1, 1, 8), np.float16)
    table = np.arange(99, -1, -1, dtype=np.int32)[None].copy()
    table[0, column] = wrong
    with pytest.raises(ValueError, match=rf"100 pages, got {wrong} at \[0, {column}\]"):
        tw.attention(q, k, k, page_table=table, lengths=[91])
    tw.attention(q, k, k, page_table=table, lengths=[column])


@pytest.mark.parametrize("format", ["fp16", "bf16", "q8_0"])
def test_qk_rope_writes_each_token_to_its_cell(format):
    q, k, v = normal(3, 4096, 2, 32, dtype=np.float32)
    cells = np.random.default_rng(0).permutation(5000)[:4096]
    like = encode(v, format)[0][0]
    k_cache, v_cache = poison((2, 5000, 1, *like.shape[1:]), like.dtype)
    cache = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "page_table": cells[:, None]}
    _, rotated = tw.qk_rope(q, k, cells, np.full(16, 0.01, np.float32), **cache)
    for stored, given in (k_cache, rotated), (v_cache, v):
        right = poison(stored.shape, stored.dtype)
        right[cells, 0] = encode(given, format)[0][0]
        assert same_bits(stored, right)
    cells[-1] = cells[7]
    with pytest.raises(ValueError, match=f"both append to row 0 of page {cells[7]}"):
        tw.qk_rope(q, k, cells, np.full(16, 0.01, np.float32), **cache)
