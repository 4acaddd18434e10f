"""tw.kv_append, and what both it and tw.attention refuse."""

import contextlib
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import reference
import tilewright as tw
from tests.attention.support import (
    FORMATS,
    LAYOUTS,
    STORED,
    append,
    make_cache,
    poison,
    whole_blocks,
)
from tests.support import gpu_context, needs, same_bits, scattered, untouched_around, zeros


@pytest.fixture(params=[1, pytest.param(3, marks=needs("openmp")), "cuda"])
def place(request):
    return gpu_context() if request.param == "cuda" else tw.Context(threads=request.param)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_appends_fill_a_cache_and_nothing_else(place, format, layout):
    rng = np.random.default_rng(place.info.threads)
    lengths, firsts = [300, 1, 0, 40, 17], [123, 0, 0, 40, 16]
    dim = whole_blocks(48, format)
    cache = make_cache(lengths, 3, dim, format, layout)
    stored = [name for name in STORED if name in cache.args]
    args = cache.args | {
        n: scattered(poison(cache.args[n].shape, cache.args[n].dtype), rng) for n in stored
    }
    for starts, ends in ([0] * 5, firsts), (firsts, lengths):
        parts = [x[:, start:end] for x, start, end in zip(cache.given, starts, ends, strict=True)]
        parts[2] = np.ones((2, 2, 3, dim), np.float32)  # Padding, as are the rows after the last.
        bounds = np.cumsum([0, *(part.shape[1] for part in parts)])
        new = scattered(np.concatenate([*parts, parts[2]], 1), rng)
        append(place, *new, **args | {"lengths": ends}, cu_seqlens=bounds)
    for name in stored:
        assert same_bits(args[name], cache.args[name]) and untouched_around(args[name])


def test_a_padded_batch_is_appended(backend):
    new = np.random.default_rng(0).standard_normal((2, 3, 5, 2, 40)).astype(np.float16)
    cache = np.zeros((2, 3, 9, 2, 40), bfloat16)
    append(backend, *new, *cache, lengths=[5, 9, 0])
    right = np.zeros_like(cache)
    right[:, 0, :5], right[:, 1, 4:] = new[:, 0].astype(np.float32), new[:, 1].astype(np.float32)
    assert same_bits(cache, right)


@pytest.mark.parametrize("axis", range(4))
def test_keys_and_values_may_be_interleaved(place, axis):
    new = np.random.default_rng(0).standard_normal((2, 3, 4, 2, 8), np.float32)
    cache = np.moveaxis(np.zeros(np.moveaxis(new, 0, axis + 1).shape, np.float32), axis + 1, 0)
    append(place, *new, *cache)
    assert (cache == new).all()


def test_no_overlap_of_keys_and_values_goes_unnoticed():
    rng, memory, new, accepted = np.random.default_rng(0), zeros(999), zeros(3, 2, 2), 0
    for _ in range(1000):
        k, v = (
            np.lib.stride_tricks.as_strided(
                memory[500 + rng.integers(12) :],
                new.shape,
                4 * rng.choice([24, -24, 48, 8, 4, -1, 2], 3),
            )
            for _ in "kv"
        )
        with contextlib.suppress(ValueError):
            tw.kv_append(new, new, k, v)
            accepted += np.may_share_memory(k, v)
            assert not np.shares_memory(k, v)
    assert accepted


def every_16_bit_number(most):
    """Those that saturate are too few to be refused."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    x = np.concatenate([bits.view(dtype).astype(np.float32) for dtype in (np.float16, bfloat16)])
    return np.where(np.abs(x) <= most, x, 0).reshape(-1, 1, 32)


def test_fp8_rounds_to_even_and_saturates(place):
    x = every_16_bit_number(496)
    x = np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf), x[:1] + np.nan])
    k, v = np.zeros((2, *x.shape), float8_e4m3fn)
    append(place, x, x, k, v)
    assert same_bits(k, reference.to_e4m3(x))


def test_nvfp4_rounds_to_even_and_saturates(place):
    x = every_16_bit_number(3500)
    beside_six = np.clip(x, -6, 6)
    beside_six[..., ::16] = 6
    x = np.concatenate([x, beside_six])
    (k, v), scales = np.zeros((2, len(x), 1, 16), np.uint8), np.zeros((2, len(x), 1, 2), np.uint8)
    append(place, x, x, k, v, k_block_scales=scales[0], v_block_scales=scales[1])
    right, right_scales = reference.to_nvfp4(x)
    assert same_bits(k, right) and same_bits(scales[0], right_scales.view(np.uint8))


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_nan_survives_nvfp4_and_an_infinity_becomes_one(place, special):
    x = np.ones((1, 1, 32), np.float32)
    x[..., 20] = special
    (k, v), scales = np.zeros((2, 1, 1, 16), np.uint8), np.zeros((2, 1, 1, 2), float8_e4m3fn)
    append(place, x, x, k, v, k_block_scales=scales[0], v_block_scales=scales[1])
    assert np.isnan(reference.from_nvfp4(k, scales[0]))[0, 0].tolist() == [False] * 16 + [True] * 16


def repeated(*shape):
    return np.broadcast_to(np.float32(0), shape)


PACKED = {"k": zeros(20, 2, 32), "v": zeros(20, 2, 32), "page_table": None, "lengths": None}
NVFP4 = {name: zeros(6, 4, 2, 2 if "scales" in name else 16, dtype=np.uint8) for name in STORED}
Q8_0 = {name: zeros(6, 4, 2, 68, dtype=np.uint8) for name in "kv"}

# {x} is the name of the op's first tensor.
REFUSED_BY_BOTH = [
    ({"x": zeros(5, 32)}, "{x}: expected shape [T, H, D] or [N, T, H, D], got rank 2"),
    ({"x": zeros(5, 2, 32, dtype=np.int32)}, "{x}: expected dtype"),
    ({"x": zeros(5, 2, 577)}, "{x}: expected D"),
    ({"x": repeated(1, 4098, 32)}, "{x}: expected H"),
    ({"x": repeated(1 << 30, 2, 32)}, "{x}: expected T"),
    ({"x": zeros(2, 3, 2, 32)}, "cu_seqlens: needs {x} with three axes"),
    ({"k": None}, "k: expected dtype"),
    ({"k": zeros(6, 4, 2, 16)}, "k: expected shape [..., Hkv, D] = [6, 4, 2, 32]"),
    ({"k": zeros(6, 4, 0, 32)}, "k: expected Hkv"),
    ({"v": zeros(6, 4, 2, 32, dtype=np.float16)}, "v: expected dtype float32"),
    ({"v": zeros(5, 4, 2, 32)}, "v: expected shape"),
    ({"v": zeros(6, 4, 2, 577)}, "v: expected Dv from 1 to 576, got 577"),
    ({"v": zeros(6, 4, 2, 0)}, "v: expected Dv from 1 to 576, got 0"),
    (NVFP4 | {"v": zeros(6, 4, 2, 12, dtype=np.uint8)}, "v: expected rows of whole blocks of 8"),
    (NVFP4 | {"v": zeros(6, 4, 2, 8, dtype=np.uint8)}, "v_block_scales: expected shape"),
    ({"v_scale": zeros(1)}, "v_scale: needs a cache in FP8, NVFP4 or q8_0"),
    (NVFP4 | {"k_scale": zeros(3)}, "k_scale: expected shape [Hkv] = [2]"),
    (NVFP4 | {"v_block_scales": None}, "v_block_scales: expected dtype"),
    (NVFP4 | {"x": zeros(5, 2, 24)}, "{x}: NVFP4 needs D in multiples of 16"),
    (Q8_0, "k: expected shape [..., Hkv, 34 D / 32] = [6, 4, 2, 34]"),
    (Q8_0 | {"x": zeros(5, 2, 48)}, "{x}: q8_0 needs D in multiples of 32"),
    ({"cu_seqlens": [1, 2, 5]}, "cu_seqlens: expected 0 first"),
    ({"cu_seqlens": [0, 2, 6]}, "cu_seqlens: expected 2 to T = 5 at index 2, got 6"),
    ({"cu_seqlens": None}, "cu_seqlens: is needed for 5 tokens in 2 sequences"),
    ({"cu_seqlens": np.zeros(65538, np.int32)}, "cu_seqlens: expected N"),
    ({"cu_seqlens_k": [0, 4, 8]}, "cu_seqlens_k: needs k with three axes"),
    ({"lengths": [5, 13]}, "lengths: expected 0 to the room for 12 keys at index 1, got 13"),
    ({"lengths": [-1, 9]}, "lengths: expected 0 to"),
    ({"lengths": [5]}, "lengths: expected shape [N] = [2]"),
    (
        {"page_table": [[0, 1, 2], [3, 4, 6]]},
        "page_table: expected one of the 6 pages, got 6 at [1, 2]",
    ),
    ({"page_table": [[0, -1, 2], [3, 4, 5]]}, "page_table: expected one of the 6 pages, got -1"),
    ({"page_table": [0, 1]}, "page_table: expected shape [N, M], got rank 1"),
    ({"page_table": np.broadcast_to(0, (2, 1 << 29))}, "page_table: expected M"),
    (PACKED | {"page_table": [[0], [1]]}, "page_table: needs k with four axes"),
    (PACKED, "cu_seqlens_k: is needed for 20 packed keys in 2 sequences"),
    (PACKED | {"cu_seqlens_k": [2, 9, 20]}, "cu_seqlens_k: expected 0 first"),
    (PACKED | {"cu_seqlens_k": [0, 9, 21]}, "cu_seqlens_k: expected 9 to S = 20 at index 2"),
    (PACKED | {n: zeros(1, 9, 2, 32) for n in "kv"}, "k: expected a page for each of 2 sequences"),
]
REFUSED_BY_ATTENTION = [
    ({"x": zeros(5, 3, 32)}, "q: expected a multiple of Hkv = 2 heads, got 3"),
    ({"out": zeros(5, 2, 31)}, "out: expected shape [..., H, Dv] = [5, 2, 32]"),
    ({"lse": zeros(5, 2, dtype=np.float16)}, "lse: expected dtype float32"),
    ({"key_mask": np.ones((2, 9), bool)}, "key_mask: expected shape [N, M P] = [2, 12]"),
    ({"key_mask": zeros(2, 12)}, "key_mask: expected dtype"),
    ({"q_scale": zeros(1)}, "q_scale: needs q in FP8"),
    ({"scale": float("nan")}, "scale: expected a finite"),
    ({"window": 4}, "window: needs causal"),
    ({"window": 0, "causal": True}, "window: expected a positive number"),
    ({"softcap": -1.0}, "softcap: expected a number from 1e-09 to 1e+09, got -1"),
    ({"softcap": 1e30}, "softcap: expected a number from"),
    ({"sinks": zeros(3)}, "sinks: expected shape [H] = [2]"),
    (
        {"window": 4, "causal": True, "page_table": [[0, 1, 2], [-1, 4, 5]]},
        "page_table: expected one of the 6 pages, got -1 at [1, 0]",
    ),
]
REFUSED_BY_APPEND = [
    ({"x": zeros(5, 4, 32)}, "new_k: expected shape [..., Hkv, D] = [5, 2, 32]"),
    ({"new_v": zeros(4, 2, 32)}, "new_v: expected shape [..., Hkv, Dv] = [5, 2, 32]"),
    (NVFP4 | {"v_scale": zeros(1)}, "v_scale: expected finite, nonzero numbers, got 0"),
    ({"lengths": [5, 2]}, "lengths: sequence 1 appends 3 tokens, but has 2 keys"),
    (dict.fromkeys("kv", zeros(6, 4, 2, 32)), "k: is written, but its memory overlaps v"),
    ({"k": repeated(6, 4, 2, 32)}, "k: is written, but the array is read-only"),
]


def good_call():
    args = {"x": np.ones((5, 2, 32), np.float32), "k": zeros(6, 4, 2, 32), "v": zeros(6, 4, 2, 32)}
    return args | {"cu_seqlens": [0, 2, 5], "lengths": [5, 9], "page_table": [[0, 1, 2], [3, 4, 5]]}


@pytest.mark.parametrize(("change", "message"), REFUSED_BY_BOTH + REFUSED_BY_ATTENTION)
def test_attention_errors_name_the_cause_and_write_nothing(change, message):
    args = good_call() | change
    q = args.pop("x")
    out = args.setdefault("out", zeros(*(min(n, 300) for n in q.shape)))
    out[...] = 7
    with pytest.raises(ValueError, match="^" + re.escape(message.format(x="q"))):
        tw.attention(q, **args)
    assert (out == 7).all()


@pytest.mark.parametrize(("change", "message"), REFUSED_BY_BOTH + REFUSED_BY_APPEND)
def test_append_errors_name_the_cause_and_write_nothing(change, message):
    args = good_call() | change
    new_k = args.pop("x")
    with pytest.raises(ValueError, match="^" + re.escape(message.format(x="new_k"))):
        tw.kv_append(new_k, **{"new_v": new_k} | args)
    assert not args["v"].any()


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match=r"^dropout: is not an argument"):
        tw.attention(*zeros(3, 1, 1, 8), dropout=0.5)
