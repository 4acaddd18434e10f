"""tw.attention against float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import reference
import tilewright as tw
from tests.attention.support import (
    FLOATS,
    FORMATS,
    LAYOUTS,
    STORED,
    as_latent,
    assert_close,
    attend,
    bound,
    check,
    make_cache,
    whole_blocks,
)
from tests.support import guarded, is_gpu, needs, same_bits, scattered, untouched_around

# With a group of 4, these are few rows and many.
TOKENS = [1, 40]


def normal(*shape, dtype=bfloat16, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def check_plain(context, q, k, v, slack=1, **options):
    out, lse = np.empty(q.shape, np.float32), np.empty(q.shape[:-1], np.float32)
    attend(context, q, k, v, **options, out=out, lse=lse)
    assert_close(out, lse, *reference.attention(q, k, v, **options), slack * bound(context, q, k))


def test_the_reference_agrees_with_torch():
    torch = pytest.importorskip("torch")
    q, (k, v) = normal(9, 6, 8, dtype=float), normal(2, 14, 2, 8, dtype=float, seed=2)
    keep = np.arange(14) % 3 != 1
    mask = torch.ones(9, 14, dtype=torch.bool).tril(5) & torch.tensor(keep)
    heads_first = (torch.tensor(x).transpose(0, 1) for x in (q, k, v))
    right = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    out, _ = reference.attention(q, k, v, causal=True, key_mask=keep)
    np.testing.assert_allclose(out, right.transpose(0, 1), atol=1e-12)


@pytest.mark.parametrize(("heads", "dim"), [((8, 1), 256), ((4, 2), 128), ((2, 2), 64)])
@pytest.mark.parametrize("causal", [False, True])
def test_a_prompt(backend, heads, dim, causal):
    tokens = 600 // heads[0]
    k, v = normal(2, tokens + 220, heads[1], dim, seed=2)
    check_plain(backend, normal(tokens, heads[0], dim), k, v, causal=causal)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_cache_under_a_mixed_batch(backend, format, layout):
    """Decoding, drafts, a prompt, a chunk of one, no tokens, no keys, and rows of padding."""
    tokens, lengths = [1, 2, 33, 9, 0, 1, 20], [300, 17, 33, 280, 5, 0, 7]
    q = normal(sum(tokens) + 3, 6, 64, dtype=FLOATS.get(format, bfloat16))
    check(backend, q, tokens, make_cache(lengths, 2, 64, format, layout), causal=True)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(backend, seed):
    rng = np.random.default_rng(seed)
    format, layout = FORMATS[seed % 6], LAYOUTS[seed // 6 % 3]
    dim = 16 * rng.integers(1, 17) if format == "nvfp4" else rng.choice([1, 7, 33, 80, 96, 200])
    dim = whole_blocks(dim, format)
    heads, group, count = rng.integers(1, 4), rng.choice([1, 2, 3, 5, 17]), rng.integers(1, 5)
    tokens = [int(rng.choice([0, 1, 2, rng.integers(80 // group + 1)])) for _ in range(count)]
    lengths = [int(rng.choice([n, rng.integers(40), rng.integers(600)])) for n in tokens]
    cache = make_cache(lengths, heads, dim, format, layout, rng, page=rng.choice([1, 5, 16, 300]))
    room = cache.args["k"].shape[0 if layout == "packed" else 1]
    room *= cache.args["page_table"].shape[1] if layout == "paged" else 1
    mask = rng.random(room if layout == "packed" else (count, room)) < 0.7
    dtype = bfloat16 if rng.random() < 0.7 else rng.choice([np.float16, np.float32])
    q = normal(sum(tokens) + seed % 2, heads * group, dim, dtype=dtype)
    check(
        backend,
        *(q, tokens, cache),
        key_mask=mask.astype(rng.choice([bool, np.int64])) if rng.random() < 0.5 else None,
        causal=bool(rng.integers(2)),
        scale=rng.choice([1, -1, 0.1]) * dim**-0.5,
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(6))
def test_random_decoding(context, format, seed):
    """Up to 16 rows, against whole and partial blocks of keys and columns. Rows that are not dense
    take another path to the same bits."""
    rng = np.random.default_rng(seed)
    dim, page = [64, 96, 128, 144, 224, 256][seed], [16, 300, 5, 48, 1, 32][seed]
    dim = whole_blocks(dim, format)
    group, lengths = [3, 8, 5, 4, 6, 2][seed], rng.integers(2, 200, 3).tolist()
    cache = make_cache(lengths, 2, dim, format, "paged", rng, page)
    q = normal(5, 2 * group, dim, dtype=FLOATS.get(format, bfloat16))
    out = check(context, q, [1, 2, 2], cache, causal=True)
    for name in cache.args.keys() & STORED:
        cache.args[name] = np.repeat(cache.args[name], 2, axis=-1)[..., ::2]
    assert same_bits(check(context, q, [1, 2, 2], cache, causal=True), out)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "q8_0"])
def test_the_long_kv_tiles_of_long_splits(context, format):
    """The page table repeats 16 pages, so that each of 128 splits has more than 512 keys."""
    cache, keys = make_cache([256], 1, 64, format, "paged"), 70001
    pages = np.random.default_rng(0).integers(16, size=-(-keys // 16))
    cache.args |= {"page_table": cache.args["page_table"][:, pages], "lengths": [keys]}
    order = (16 * pages[:, None] + np.arange(16)).ravel()[:keys]
    cache.exact = [[x[order] for x in cache.exact[0]]]
    check(context, normal(2, 2, 64), [2], cache, causal=True)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("hidden", [0, 2500])
def test_long_keys_are_split_and_merged(backend, tokens, hidden):
    cache = make_cache([4001], 2, 32, layout="padded")
    mask = np.arange(4004)[None] >= hidden
    check(backend, normal(tokens, 8, 32), [tokens], cache, key_mask=mask, causal=True)


def test_split_keys_that_are_all_hidden_give_zeros(backend):
    cache = make_cache([2000], 1, 32, layout="padded")
    assert not check(backend, normal(1, 4, 32), [1], cache, np.zeros((1, 2003), bool)).any()


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("shape", ["rising", "slowly", "falling", "spike", "low"])
def test_maxima_that_move(backend, tokens, shape):
    """The first column of each key adds its own amount to every score, or in odd heads takes it."""
    j = np.arange(1024.0)
    offsets = {"rising": j / 4, "slowly": j / 64, "falling": -j / 4, "low": j * 0 - 200}
    offsets["spike"] = np.where(j == 700, 200, 0)
    q, (k, v) = normal(tokens, 4, 32), normal(2, 1024, 1, 32, seed=2)
    q[:, :, 0], k[:, 0, 0] = [4, -4, 4, -4], offsets[shape]
    # Scores in the hundreds have float32's roundings of that size.
    slack = 1 if bound(backend, q, k) > 1e-3 else 16
    check_plain(backend, q, k, v, slack, scale=0.25, causal=True)


@pytest.mark.parametrize("tokens", TOKENS)
def test_huge_scores_pick_one_value(backend, tokens):
    q, (k, v) = normal(tokens, 4, 32), normal(2, 600, 1, 32, seed=2)
    out = attend(backend, q, k, v, scale=1e25)
    assert same_bits(out, v[(reference.wide(q) @ reference.wide(k[:, 0]).T).argmax(-1), 0])


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_nan_stays_in_its_row_and_a_hidden_key_may_be_one(backend, tokens):
    q, (k, v) = normal(tokens, 4, 32), normal(2, 600, 1, 32, seed=2)
    k[300] *= 64  # Some rows overflow there, beside the one that is NaN.
    mask = np.arange(600) != 7
    right, _ = reference.attention(q, k, v, key_mask=mask)
    q[0, 1, 5] = k[7] = np.nan
    out = attend(backend, q, k, v, key_mask=mask).astype(np.float32)
    assert np.isnan(out[0, 1]).all()
    out[0, 1] = right[0, 1]
    assert reference.relative_error(out, right) < 4e-3


def test_results_merge_by_their_log_sum_exp(backend):
    q, (k, v) = normal(9, 4, 32, dtype=np.float32), normal(2, 90, 2, 32, dtype=np.float32, seed=2)
    lse = np.empty((2, 9, 4), np.float32)
    first = attend(backend, q, k[:50], v[:50], lse=lse[0])
    second = attend(backend, q, k[50:], v[50:], causal=True, lse=lse[1])
    shares = np.exp(lse - np.logaddexp(*lse))[..., None]
    right, _ = reference.attention(q, k, v, causal=True)
    assert reference.relative_error(shares[0] * first + shares[1] * second, right) < 2e-6


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("scale", [0.25, [0.25], [0.5, 0.125]])
def test_queries_in_fp8(backend, tokens, scale):
    q, scale = (4 * normal(tokens, 8, 64)).astype(float8_e4m3fn), np.array(scale, np.float32)
    cache = make_cache([70], 2, 64, "fp8")
    out = attend(backend, q, **cache.args, q_scale=scale)
    assert tw.attention(q, **cache.args).dtype == bfloat16
    meant = reference.wide(q) * np.broadcast_to(scale, 2).repeat(4)[:, None]
    assert reference.relative_error(out, reference.attention(meant, *cache.exact[0])[0]) < 3e-3


@pytest.mark.parametrize("tokens", TOKENS)
def test_one_key_gives_back_every_quantised_value(context, tokens):
    """In NVFP4 each scale byte, even NaN, meets all 16 codes. Only the probability is rounded."""
    every_byte = np.arange(256, dtype=np.uint8)
    fp8 = np.broadcast_to(every_byte, (1, 16, 256)).view(float8_e4m3fn)
    fp4 = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), 256).reshape(1, 16, 128)
    scales = every_byte.reshape(1, 16, 16).view(float8_e4m3fn)
    block_scales = {"k_block_scales": np.zeros_like(scales), "v_block_scales": scales}
    q, out = normal(tokens, 16, 256), np.empty((tokens, 16, 256), np.float32)
    for v, options, right in [
        (fp8, {}, reference.wide(fp8)),
        (fp4, block_scales, reference.from_nvfp4(fp4, scales)),
    ]:
        tw.attention(q, np.zeros_like(v), v, out=out, context=context, **options)
        np.testing.assert_allclose(out, np.broadcast_to(right, out.shape), rtol=2.0**-9)


@pytest.mark.parametrize("tokens", TOKENS)
def test_the_ways_to_describe_a_batch_agree(backend, tokens):
    q, (k, v) = normal(3, tokens, 4, 32), normal(2, 3, tokens, 1, 32, seed=2)
    right = np.stack([attend(backend, *own, causal=True) for own in zip(q, k, v, strict=True)])
    flat_q, flat_k, flat_v = (x.reshape(3 * tokens, -1, 32) for x in (q, k, v))
    bounds = [i * tokens for i in range(4)]
    for args, batch in [
        ((q, k, v), {}),
        ((flat_q, k, v), {}),
        ((flat_q, k, v), {"lengths": [tokens] * 3}),
        ((flat_q, k[::-1], v[::-1]), {"page_table": [[2], [1], [0]]}),
        ((flat_q, flat_k, flat_v), {"cu_seqlens": bounds}),
        ((flat_q, flat_k, flat_v), {"cu_seqlens_k": bounds}),
        ((q, flat_k, flat_v), {"cu_seqlens_k": bounds}),
    ]:
        assert same_bits(attend(backend, *args, **batch, causal=True).reshape(q.shape), right)
    assert attend(backend, q[:0], k, v).shape == (0, tokens, 4, 32)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(2))
def test_strides_and_alignment_do_not_change_the_bits(backend, format, seed):
    rng, q = np.random.default_rng(seed), normal(13, 8, whole_blocks(80, format))
    args = make_cache([30, 70], 2, q.shape[-1], format, "paged").args
    args |= {"q": q, "cu_seqlens": np.array([0, 1, 13]), "key_mask": rng.random((2, 80)) < 0.9}
    args |= {"out": np.empty_like(q), "lse": np.empty((13, 8), np.float32)}
    others = {name: scattered(x, rng) for name, x in args.items()}
    for given in args, others:
        attend(backend, **given)
    for name in "out", "lse":
        if is_gpu(backend):  # There they choose the kernel.
            assert reference.relative_error(others[name], reference.wide(args[name])) < 4e-3
        else:
            assert same_bits(others[name], args[name])
        assert untouched_around(others[name])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_outside_the_arrays_is_touched(context, format, side):
    for tokens, dim in (1, 48), (1, 64), (1, 96), (11, 64), (11, 48):
        if dim != whole_blocks(dim, format):
            continue
        stored = make_cache([37], 1, dim, format, "padded").args
        args = {name: x[:, :37] if x.ndim == 4 else x for name, x in stored.items()}
        args |= {"q": normal(tokens, 3, dim), "out": np.empty((tokens, 3, dim), bfloat16)}
        out = tw.attention(**{n: guarded(x, side) for n, x in args.items()}, context=context)
        assert same_bits(out, tw.attention(**args, context=context))


@needs("openmp")
def test_the_thread_count_does_not_change_the_bits(isa):
    q, args = normal(304, 16, 16), make_cache([1500, 300, 900], 4, 16, layout="paged").args
    args |= {"cu_seqlens": [0, 1, 301, 304], "causal": True}
    outs = [tw.attention(q, **args, context=tw.Context(isa=isa, threads=n)) for n in (1, 3, 32)]
    assert same_bits(outs[0], outs[1]) and same_bits(outs[0], outs[2])


@needs("openmp")
def test_nor_does_a_hidden_key_that_only_some_jobs_reach(isa):
    q, (k, v) = normal(128, 16, 32, dtype=np.float32), normal(2, 439, 1, 32, dtype=np.float32)
    options = {"causal": True, "key_mask": np.arange(439) != 327}
    outs = [
        tw.attention(q, k, v, **options, context=tw.Context(isa=isa, threads=n)) for n in (1, 8)
    ]
    assert same_bits(*outs)


def test_the_most_heads_and_the_largest_jobs(backend):
    """These fill a thread's scratch."""
    alone = backend if is_gpu(backend) else tw.Context(isa=backend.info.isa, threads=1)
    check_plain(alone, normal(1, 4096, 256), *normal(2, 3, 1, 256, seed=2))
    check(alone, normal(2, 512, 256), [1, 1], make_cache([3, 3], 32, 256, "nvfp4"))


@needs("openmp")
def test_scratch_does_not_grow_with_the_tokens():
    """Only the first key is in sight, so that 131072 tokens are quick."""
    sizes = []
    for tokens in 4096, 131072:
        context, x = tw.Context(threads=2), normal(tokens, 1, 8)
        out = tw.attention(x, x, x, causal=True, key_mask=np.arange(tokens) == 0, context=context)
        assert (out == x[0]).all()
        sizes.append(context.info.scratch_bytes)
    assert sizes[0] == sizes[1] < 4 << 20


def test_compiled_code_appends_and_attends():
    torch = pytest.importorskip("torch")

    def step(q, new, cache, lse):
        tw.kv_append(new[0], new[1], cache[0], cache[1], lengths=[3, 5])
        return tw.attention(q, cache[0], cache[1], lengths=[3, 5], causal=True, lse=lse)

    results = []
    for run in step, torch.compile(step, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(0)
        q, new, lse = torch.randn(2, 4, 8), torch.randn(2, 2, 1, 8), torch.zeros(2, 4)
        cache = [torch.randn(2, 6, 1, 8) for _ in "kv"]
        results.append([run(q, new, cache, lse), *cache, lse])
        assert cache[1][1, 4].equal(new[1, 1]) and lse.all()
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(("dim", "latent"), [(64, None), (320, 256)])
def test_a_cache_that_prefill_reads_in_place(context, dim, latent, window):
    """That takes bfloat16 rows on cache lines, in whole blocks of keys. The second sequence's last
    tile is not whole. Rows with a stride between their columns are copied, to the same bits."""
    cache = make_cache([288, 300], 1, dim, layout="padded")
    q, outputs = normal(80, 2, dim), []
    for lay in (lambda x: guarded(x, "start"), lambda x: x.repeat(2, -1)[..., ::2]):
        cache.args |= {name: lay(cache.args[name]) for name in "kv"}
        laid = as_latent(cache, latent) if latent else cache
        outputs.append(check(context, q, [40, 40], laid, causal=True, window=window))
    assert same_bits(*outputs)
