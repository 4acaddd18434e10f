"""What is particular to attention on a GPU, as each architecture would launch it."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import reference
import tilewright as tw
from reference.mirror import Mirror
from tests.attention.support import FLOATS, FORMATS, LAYOUTS, attend, check, make_cache, poison
from tests.attention.test_attention import normal
from tests.attention.test_kv_cache import NVFP4, PACKED, good_call, zeros
from tests.support import gpu_context, run_python, same_bits


@pytest.fixture(params=[None, "sm_80"], scope="module")
def gpu(request):
    return gpu_context(request.param)


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_on_the_tensor_cores(gpu, seed):
    rng = np.random.default_rng(seed)
    format, layout = FORMATS[1 + seed % 5], LAYOUTS[seed % 3]
    dim = [64, 128, 256, rng.choice([32, 96, 160, 192, 224])][seed // 15]
    heads, group, count = rng.integers(1, 3), rng.choice([1, 3, 8, 12]), rng.integers(1, 5)
    tokens = [int(rng.choice([1, 2, rng.integers(400 // group)])) for _ in range(count)]
    lengths = [int(rng.choice([n, rng.integers(300), rng.integers(2500)])) for n in tokens]
    cache = make_cache(lengths, heads, dim, format, layout, rng, rng.choice([1, 8, 16, 24, 256]))
    room = cache.args["k"].shape[0 if layout == "packed" else 1]
    room *= cache.args["page_table"].shape[1] if layout == "paged" else 1
    mask = rng.random(room if layout == "packed" else (count, room)) < 0.7
    q = normal(sum(tokens) + seed % 2, heads * group, dim, dtype=FLOATS.get(format, bfloat16))
    options = {"causal": rng.random() < 0.7, "scale": rng.choice([1, 1, -1]) * dim**-0.5}
    check(gpu, q, tokens, cache, key_mask=mask if rng.random() < 0.3 else None, **options)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_jobs_for_each_block(gpu, dim):
    """More sequences than the list's block has threads, and tiles that see no key among them."""
    tokens, lengths = [150, 1, 20, 0, 1] * 2 + [1, 2] * 300, [300, 90, 3, 5, 0] * 2 + [4, 1] * 300
    check(gpu, normal(sum(tokens), 16, dim), tokens, make_cache(lengths, 2, dim), causal=True)


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "q8_0", "fp32"])
def test_long_and_short_sequences_share_the_splits(gpu, format):
    tokens, lengths = [1, 40, 1, 9, 1], [9000, 5000, 10, 2100, 700]
    q = normal(sum(tokens), 4, 64, dtype=FLOATS.get(format, bfloat16))
    check(gpu, q, tokens, make_cache(lengths, 1, 64, format, "paged"), causal=True)


def test_a_prompt_among_as_many_tokens_as_sequences(gpu):
    """It looks like decoding to the host."""
    tokens = [0] * 40 + [41]
    check(gpu, normal(41, 8, 64), tokens, make_cache([5] * 40 + [300], 1, 64), causal=True)


def check_fp8(gpu, q, cache, tokens, **options):
    """The weights' rounding to FP8 is 2.6% in the root mean square, and averages out no further."""
    q, scale, bounds = (
        (16 * q).astype(float8_e4m3fn),
        np.full(1, 1 / 16, "f"),
        np.cumsum([0, *tokens]),
    )
    out, lse = poison(q.shape, "f"), poison(q.shape[:-1], "f")
    attend(gpu, q, **cache.args, **options, q_scale=scale, cu_seqlens=bounds, out=out, lse=lse)
    for i, (k, v) in enumerate(cache.exact):
        rows = slice(*bounds[i : i + 2])
        own = (
            options | {"key_mask": options["key_mask"][i, : len(k)]}
            if "key_mask" in options
            else options
        )
        right, right_lse = reference.attention(reference.wide(q[rows]) / 16, k, v, **own)
        assert reference.relative_error(out[rows], right) < 0.03
        assert (
            np.linalg.norm(out[rows] - right, axis=-1) <= 0.07 * np.linalg.norm(right, axis=-1)
        ).all()
        np.testing.assert_allclose(lse[rows], right_lse, atol=4e-3)


@pytest.mark.parametrize("dim", [64, 96, 128, 160, 256])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_in_fp8(gpu, dim, layout):
    for tokens, lengths in ([300, 1, 33], [421, 70, 20]), ([10], [3000]):
        cache = make_cache(lengths, 2, dim, "fp8", layout, page=32 if dim > 96 else 5)
        check_fp8(gpu, normal(sum(tokens), 16, dim, dtype="f"), cache, tokens, causal=True)


@pytest.mark.parametrize("dim", [128, 256])
def test_all_in_fp8_with_a_mask_and_a_negative_scale(gpu, dim):
    cache = make_cache([700, 257], 2, dim, "fp8", "padded")
    mask = np.random.default_rng(0).random((2, 703)) < 0.7
    check_fp8(
        gpu, normal(90, 16, dim, dtype="f"), cache, [50, 40], key_mask=mask, scale=-(dim**-0.5)
    )


@pytest.mark.parametrize("scale", [1, 4, 5, 6, 100])
def test_huge_scores_in_fp8(gpu, scale):
    """Their last place is as large as the exponent that weights are raised by."""
    q, v = np.full((40, 1, 128), 448, float8_e4m3fn), normal(40, 1, 128, dtype=float8_e4m3fn)
    out = attend(gpu, q, q, v, scale=scale, out=poison(q.shape, "f"))
    np.testing.assert_allclose(
        out, np.broadcast_to(reference.wide(v).mean(0), out.shape), atol=2e-3
    )


@pytest.mark.parametrize("format", ["bf16", "fp16", "nvfp4", "q8_0"])
def test_fp8_queries_beside_another_cache(gpu, format):
    q = normal(41, 8, 256 if format == "q8_0" else 192, dtype=float8_e4m3fn)
    check(gpu, q, [40, 1], make_cache([300, 200], 1, q.shape[-1], format, "paged"), causal=True)


@pytest.mark.parametrize("tokens", [1, 300])
def test_offsets_past_32_bits(gpu, tokens):
    torch = pytest.importorskip("torch")
    q, new = Mirror(gpu)((normal(tokens, 8, 128), normal(tokens, 1, 128, seed=1)))
    far = torch.empty(2**20 + 20, 2, 16, 1, 128, dtype=q.dtype, device="cuda")
    outs = []
    for first in 0, 2**20:
        cache = {
            "k": far[:, 0],
            "v": far[:, 1],
            "page_table": [list(range(first, first + 19))],
            "lengths": [tokens],
        }
        tw.kv_append(new, new, **cache, context=gpu)
        outs.append(tw.attention(q, **cache, causal=True, context=gpu))
        assert far[first, 1, 0].equal(new[0])
        far[:20] = torch.nan
    assert outs[0].equal(outs[1]) and outs[0][0, 0].equal(new[0, 0])


@pytest.mark.parametrize("format", ["fp8", "fp16"])
@pytest.mark.parametrize("sink", [0, 1023])
def test_small_probabilities_survive_a_sink(gpu, format, sink):
    """One key has e^11 times the weight of each of 32767 others, which together have over a third.
    There are so many rows that the keys are not split. In FP8, a sink that ends a tile swamps the
    255 keys before it, but no others."""
    dtype = float8_e4m3fn if format == "fp8" else np.float16
    q, (k, v) = np.zeros((1100, 16, 128), dtype), np.zeros((2, 32768, 1, 128), dtype)
    q[..., 0], k[sink, 0, 0], v[:, 0, 1:3] = 1, 11, 1
    v[sink, 0, :3] = 1, 1, 0
    out = attend(gpu, q, k, v, scale=1, out=poison(q.shape, "f"))
    right, _ = reference.attention(q[:1, :1], k, v, scale=1)
    swamped = 256 / (np.exp(11) + 32767) if sink and format == "fp8" else 0
    np.testing.assert_allclose(out, np.broadcast_to(right, out.shape), atol=swamped or 2e-3)


@pytest.mark.parametrize("format", ["fp8", "bf16"])
def test_scores_that_are_all_negative_and_far_apart(gpu, format):
    """Their bits are in the opposite order."""
    dtype = float8_e4m3fn if format == "fp8" else bfloat16
    q, k, v = (
        np.zeros((20, 8, 128), dtype),
        np.zeros((600, 1, 128), dtype),
        normal(600, 1, 128, dtype=dtype),
    )
    q[..., 0], k[:, 0, 0] = 1, -448
    k[[77, 500], 0, 0] = -192
    out = attend(gpu, q, k, v, scale=1, out=poison(q.shape, "f"))
    right = reference.wide(v[[77, 500]]).mean(0)
    np.testing.assert_allclose(out, np.broadcast_to(right, out.shape), atol=2e-3)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
@pytest.mark.parametrize("format", ["fp8", "q8_0"])
def test_queries_outside_float16_decode_from_an_8_bit_cache(gpu, size, format):
    q = (normal(2, 8, 128, dtype="f") * size).astype(bfloat16)
    check(gpu, q, [1, 1], make_cache([300, 17], 1, 128, format), scale=0.1 / size)


WRONG_VALUES = [
    ({"cu_seqlens": [1, 2, 5]}, "cu_seqlens: expected 0 first"),
    ({"cu_seqlens": [0, 2, 1 << 40]}, "cu_seqlens: expected 2 to T = 5 at index 2"),
    ({"lengths": [5, 13]}, "lengths: expected 0 to the room for 12 keys at index 1, got 13"),
    ({"lengths": [-1, 9]}, "lengths: expected 0 to"),
    ({"page_table": [[0, 1, 2], [3, 4, 6]]}, "page_table: expected one of the 6 pages, got 6"),
    ({"page_table": [[0, -1, 2], [3, 4, 5]]}, "page_table: expected one of the 6 pages, got -1"),
    (PACKED | {"cu_seqlens_k": [0, 9, 21]}, "cu_seqlens_k: expected 9 to S = 20 at index 2"),
]
NO_INDICES = dict.fromkeys(("cu_seqlens", "lengths", "page_table"))
WRONG_TO_APPEND = [
    (NVFP4 | {"v_scale": zeros(1)}, "v_scale: expected finite, nonzero numbers, got 0"),
    ({"lengths": [5, 2]}, "lengths: sequence 1 appends 3 tokens, but has 2 keys"),
    (NO_INDICES | {n: zeros(4, 2, 32) for n in "kv"}, "lengths: sequence 0 appends 5 tokens"),
]


@pytest.mark.parametrize(("change", "message"), WRONG_VALUES + WRONG_TO_APPEND)
def test_wrong_values_are_reported_later_and_nothing_is_written(gpu, change, message):
    mirror = Mirror(gpu)
    args = {name: mirror(x) for name, x in (good_call() | change).items()}
    x, out = args.pop("x"), mirror(zeros(5, 2, 32) + 7)
    calls = [lambda: tw.kv_append(x, x, **args, context=gpu)]
    if not any(message == other for _, other in WRONG_TO_APPEND):
        calls.append(lambda: tw.attention(x, **args, out=out, context=gpu))
    for call in calls:
        call()
        with pytest.raises(ValueError, match="^" + re.escape(message)):
            gpu.check_batches()
    assert (out == 7).all() and not args["v"].any()


def test_a_graph_replays_with_another_batch(gpu):
    torch, mirror = pytest.importorskip("torch"), Mirror(gpu)
    cache = make_cache([2000] * 3, 2, 128, "fp8", "paged")
    args = {name: mirror(x) for name, x in cache.args.items()}
    q, new, bounds = mirror((normal(60, 8, 128), normal(60, 2, 128), np.array([0, 1, 2, 3])))

    def step():
        tw.kv_append(new, new, **args, cu_seqlens=bounds, context=gpu)
        return tw.attention(q, **args, cu_seqlens=bounds, causal=True, context=gpu)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for ends, lengths in ([1, 2, 3], [2000, 5, 900]), ([50, 51, 60], [50, 1999, 1500]):
        bounds[1:], args["lengths"][:] = torch.tensor(ends), torch.tensor(lengths)
        graph.replay()
        assert torch.equal(out, step()) and out[: ends[-1]].any(-1).all()
        assert not out[ends[-1] :].any()
    gpu.check_batches()


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize("dim", [128, 256])
def test_the_bits_repeat_on_a_full_gpu(gpu, format, dim):
    """A race in the pipeline shows as a few wrong rows in some runs."""
    dtype = float8_e4m3fn if format == "fp8" else bfloat16
    q, k, v = (normal(2100, heads, dim, dtype=dtype, seed=heads) for heads in (16, 2, 2))
    outs = [attend(gpu, q, k, v, causal=True, out=poison(q.shape, bfloat16)) for _ in range(4)]
    assert all(same_bits(out, outs[0]) for out in outs)
    right, _ = reference.attention(q[-40:], k, v, causal=True)
    assert reference.relative_error(outs[0][-40:], right) < (0.03 if format == "fp8" else 4e-3)


SCRATCH = """
import torch, tilewright as tw
for tokens in 4096, 131072:
    x = torch.ones(tokens, 1, 128, device="cuda", dtype=torch.bfloat16)
    out = tw.attention(x, x, x, causal=True, cu_seqlens=[0, tokens])
    assert (out - 1).abs().max() < 0.01
    print(tw.Context("cuda").info.scratch_bytes)
"""


def test_scratch_does_not_grow_with_the_tokens():
    gpu_context()
    short, long = map(int, run_python(SCRATCH).split())
    assert 0 < long <= short <= 64 << 20
