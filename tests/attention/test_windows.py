"""Sliding windows, sinks and soft-capping."""

import ctypes
import importlib
import mmap
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from tests.attention.support import (
    FLOATS,
    FORMATS,
    LAYOUTS,
    bound,
    check,
    make_cache,
    poison,
    whole_blocks,
)
from tests.attention.test_attention import TOKENS, check_plain, normal
from tests.support import gpu_context, guarded, needs, same_bits, scattered, zeros


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_the_formulas_are_those_of_transformers(family):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from transformers.masking_utils import sliding_window_causal_mask_function

    model = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    torch.manual_seed(0)
    q, (k, v), sinks = 3 * torch.randn(9, 6, 8), torch.randn(2, 14, 2, 8), 3 * torch.randn(6)
    sees = sliding_window_causal_mask_function(4)(
        0, 0, torch.arange(5, 14)[:, None], torch.arange(14)
    )
    layer = SimpleNamespace(num_key_value_groups=3, sinks=sinks, training=False)
    own = {"softcap": 2.0} if family == "gemma2" else {}
    right, _ = model.eager_attention_forward(
        layer,
        *(x.transpose(0, 1)[None] for x in (q, k, v)),
        torch.where(sees, 0.0, -torch.inf)[None, None],
        scaling=0.3,
        **own,
    )
    options = {"causal": True, "scale": 0.3, "window": 4} | (own or {"sinks": sinks.numpy()})
    arrays = [x.numpy() for x in (q, k, v)]
    for out in tw.attention(*arrays, **options), reference.attention(*arrays, **options)[0]:
        np.testing.assert_allclose(out, right[0], atol=2e-6)


@pytest.mark.parametrize("seed", range(36))
def test_random_calls(context, seed):
    rng = np.random.default_rng(seed)
    format, layout = FORMATS[seed % 6], LAYOUTS[seed // 6 % 3]
    dims = 16 * rng.integers(1, 6, 2) if format == "nvfp4" else rng.choice([7, 32, 64, 80], 2)
    dim, value_dim = (whole_blocks(n, format) for n in dims)
    heads, group = rng.integers(1, 3), rng.choice([1, 2, 3, 5])
    tokens = [1, int(rng.integers(1, 5)), int(rng.integers(100 // group)), 0]
    lengths = [
        int(rng.choice([n, rng.integers(40), rng.integers(700)], p=[0.2, 0.2, 0.6])) for n in tokens
    ]
    page = rng.choice([1, 5, 16, 300])
    cache = make_cache(lengths, heads, dim, format, layout, rng, page, value_dim)
    room = cache.args["k"].shape[0 if layout == "packed" else 1]
    room *= cache.args["page_table"].shape[1] if layout == "paged" else 1
    mask = rng.random(room if layout == "packed" else (4, room)) < 0.7
    sinks = (4 * rng.standard_normal(heads * group)).astype([*FLOATS.values()][rng.integers(3)])
    options = {
        "softcap": rng.choice([0.5, 5, 50]),
        "sinks": scattered(sinks, rng),
        "key_mask": mask,
    }
    check(
        context,
        normal(sum(tokens) + 1, heads * group, dim, dtype=FLOATS.get(format, bfloat16)),
        *(tokens, cache),
        causal=True,
        window=int(rng.choice([1, 2, 31, 32, 129, 400])),
        scale=rng.choice([1, -1]) * dim**-0.5,
        **{name: x for name, x in options.items() if rng.random() < 0.5},
    )


@pytest.mark.parametrize("window", [1, 17, 128, 290])
def test_a_window_slides_over_many_tiles_and_jobs(context, window):
    q, (k, v) = normal(600, 1, 16), normal(2, 645, 1, 16, seed=2)
    check_plain(context, q, k, v, causal=True, window=window)


@pytest.mark.parametrize("tokens", TOKENS)
def test_options_that_limit_nothing_change_no_bit(context, tokens):
    q, (k, v) = normal(tokens, 4, 32), normal(2, 600, 1, 32, seed=2)
    plain = tw.attention(q, k, v, causal=True, context=context)
    for option in {"window": 600}, {"window": 2**31 - 1}, {"sinks": np.full(4, -np.inf, "f")}:
        assert same_bits(tw.attention(q, k, v, causal=True, **option, context=context), plain)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("hidden", [0, 2500, 4004])
def test_a_sink_counts_once_in_split_keys(context, tokens, hidden):
    """The sinks weigh from nothing to everything. Hidden keys leave the first splits empty."""
    cache, sinks = make_cache([4001], 1, 16, layout="padded"), np.float32([-200, 7, 9, 200])
    mask = np.arange(4004)[None] >= hidden
    check(
        context, normal(tokens, 4, 16), [tokens], cache, mask, causal=True, window=3000, sinks=sinks
    )


@pytest.mark.parametrize(("tokens", "keys"), [(1, 20), (1, 900), (9, 20)])
def test_a_sink_that_is_no_number_stays_in_its_head(context, tokens, keys):
    q, (k, v) = normal(tokens, 3, 16), normal(2, keys, 1, 16, seed=2)
    out = tw.attention(q, k, v, sinks=np.float32([np.nan, 1, np.inf]), context=context)
    assert np.isnan(out[:, ::2]).all() and np.isfinite(out[:, 1]).all()


@pytest.mark.parametrize(("tokens", "keys"), [(1, 20), (1, 900), (9, 20)])
def test_the_largest_sinks_take_all_or_nothing(context, tokens, keys):
    q, (k, v) = normal(tokens, 3, 16), normal(2, keys, 1, 16, seed=2)
    sinks, lse = np.float32([3e38, 1e38, -3e38]), zeros(tokens, 3)
    out = tw.attention(q, k, v, sinks=sinks, lse=lse, context=context)
    assert not out[:, :2].any() and np.allclose(lse[:, :2], sinks[:2], rtol=1e-6)
    assert same_bits(out[:, 2], tw.attention(q, k, v, context=context)[:, 2])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("scale", "softcap"), [(0.2, 1e9), (0.2, 1e-9), (1, 8), (1e25, 50)])
def test_caps_far_from_the_scores(context, tokens, scale, softcap):
    q, (k, v) = normal(tokens, 4, 32), normal(2, 300, 1, 32, seed=2)
    check_plain(context, q, k, v, scale=scale, softcap=softcap)


@pytest.mark.parametrize("tokens", TOKENS)
def test_keys_before_the_window_are_not_read(context, tokens):
    """They lie in memory that cannot be read."""
    q, (k, v), first = normal(tokens, 4, 64), normal(2, 700, 1, 64, seed=2), 700 - tokens - 202
    right = tw.attention(q, k, v, causal=True, window=203, context=context)
    cache = []
    for x in k, v:
        unread = -(-x[:first].nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = guarded(np.zeros(unread + x[first:].nbytes, np.uint8), "start")
        cache.append(memory[unread - x[:first].nbytes :].view(x.dtype).reshape(x.shape))
        cache[-1][:] = x
        address = ctypes.c_void_p(memory.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(unread), 0) == 0
    out = tw.attention(q, *cache, causal=True, window=203, context=context)
    assert same_bits(out, right)


@pytest.mark.parametrize("page", [1, 4])
def test_a_ring_of_pages_serves_a_recorded_step(context, page):
    """Pages that leave the window are taken out of the table, and used again."""
    window, steps, ring = 9, 40, 8 // page + 1
    q, (new_k, new_v) = normal(steps, 2, 16), normal(2, steps, 1, 16, seed=2)
    options = {"causal": True, "window": window, "softcap": 2, "sinks": np.float32([1, 2])}
    step, out = np.empty((3, 1, 2, 16), bfloat16), np.empty(q.shape, np.float32)
    cache = dict(zip("kv", poison((2, ring, page, 1, 16), bfloat16), strict=True))
    cache |= {"page_table": np.empty((1, steps), np.int32), "lengths": np.empty(1, np.int32)}
    append = tw.kv_append.bind(step[1, :, :1], step[2, :, :1], **cache, context=context)
    attend = tw.attention.bind(step[0], **cache, **options, out=zeros(1, 2, 16), context=context)
    program, columns = tw.Program([append, attend]), np.arange(steps)
    for t in range(steps):
        step[0], step[1], step[2], cache["lengths"][0] = q[t], new_k[t], new_v[t], t + 1
        cache["page_table"][0] = np.where(columns < (t + 1 - window) // page, -1, columns % ring)
        program()
        out[t] = attend.out[0]
    right, _ = reference.attention(q, new_k, new_v, **options)
    assert reference.relative_error(out, right) <= bound(context, q, new_k)


@pytest.mark.parametrize(("tokens", "window"), [(8, 2), (8, 600), (90, 2), (90, 600)])
def test_a_value_that_is_not_finite_reaches_only_the_windows_that_hold_it(context, tokens, window):
    q, (k, v) = normal(tokens, 2, 32), normal(2, 700, 1, 32, seed=2)
    right, _ = reference.attention(q, k, v, causal=True, window=window)
    last = np.arange(700 - tokens, 700)
    spoiled = [(last[1] - window, 3, np.inf), (last[2], 3, -np.inf), (last[6], 3, np.inf)]
    for key, column, value in [*spoiled, (last[3] - window, 20, np.nan), (0, 9, np.nan)]:
        v[key, 0, column] = value
        with np.errstate(invalid="ignore"):
            right[(last - window < key) & (key <= last), :, column] += value
    out = tw.attention(q, k, v, causal=True, window=window, out=zeros(*q.shape), context=context)
    finite = np.isfinite(right)
    np.testing.assert_array_equal(np.where(finite, 0, out), np.where(finite, 0, right))
    assert reference.relative_error(out[finite], right[finite]) <= bound(context, q, k)


@needs("openmp")
def test_the_thread_count_does_not_change_the_bits(isa):
    q, args = normal(404, 3, 16), make_cache([1500, 700, 900], 1, 16, layout="paged").args
    args |= {"cu_seqlens": [0, 1, 401, 404], "causal": True, "softcap": 9, "sinks": q[0, :, 0]}
    contexts = [tw.Context(isa=isa, threads=n) for n in (1, 8)]
    for window in 45, 300:
        outs = [
            tw.attention(q, **args, window=window, out=zeros(*q.shape), context=c) for c in contexts
        ]
        assert same_bits(*outs)


def test_compiled_code_takes_the_options_and_smaller_values():
    torch = pytest.importorskip("torch")

    def step(q, k, sinks):
        return tw.attention(q, k, k[..., :4], causal=True, window=3, softcap=1.5, sinks=sinks)

    arrays = torch.randn(5, 2, 8), torch.randn(7, 1, 8), torch.randn(2)
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(*arrays)
    assert out.shape == (5, 2, 4) and out.equal(step(*arrays))


def test_a_gpu_refuses_what_it_has_no_kernel_for():
    context = gpu_context()
    x = pytest.importorskip("torch").ones(3, 2, 2, 288, device="cuda")
    q, k, v = x[..., :64]
    for name, value in {"window": 1, "softcap": 1, "sinks": q[0, :, 0]}.items():
        with pytest.raises(tw.UnsupportedError, match=f"^{name}: is not supported on a GPU"):
            tw.attention(q, k, v, causal=True, **{name: value}, context=context)
    for q, k, v in x, (*x[:2, ..., :64], x[2, ..., :32]):
        with pytest.raises(tw.UnsupportedError, match="on a GPU"):
            tw.attention(q, k, v, context=context)
        with pytest.raises(tw.UnsupportedError, match="on a GPU"):
            tw.kv_append(k.clone(), v.clone(), k, v, context=context)
