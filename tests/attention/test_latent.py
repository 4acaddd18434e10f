"""Values of another size than the keys, and the latent cache of MLA."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from tests.attention.support import (
    FLOATS,
    FORMATS,
    STORED,
    as_latent,
    bound,
    check,
    make_cache,
    poison,
)
from tests.attention.test_attention import normal
from tests.support import guarded, needs, same_bits, zeros

SCALE = 192**-0.5


def emptied(args):
    return args | {
        name: poison(args[name].shape, args[name].dtype) for name in args.keys() & STORED
    }


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (32, 288)])
def test_values_of_another_size(context, format, dim, value_dim):
    """One sequence's keys are split."""
    cache = make_cache([300, 37, 40], 2, dim, format, "paged", value_dim=value_dim)
    q = normal(15, 4, dim, dtype=FLOATS.get(format, bfloat16))
    out = check(context, q, [1, 5, 9], cache, causal=True)
    assert tw.attention(q[:3], **cache.args).shape == (3, *out.shape[1:])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (32, 576), (576, 64)])
def test_they_are_appended(format, dim, value_dim):
    cache = make_cache([50, 3], 2, dim, format, "paged", value_dim=value_dim)
    args = emptied(cache.args)
    tw.kv_append(
        *map(np.concatenate, zip(*cache.given, strict=True)), **args, cu_seqlens=[0, 50, 53]
    )
    assert all(same_bits(args[name], cache.args[name]) for name in args.keys() & STORED)


def test_every_column_of_larger_values_is_judged():
    """Both the new row and the cached rows that excuse a small one."""
    k, v = zeros(2, 1, 16, dtype=np.uint8), zeros(2, 1, 64, dtype=np.uint8)
    new_k, new_v = np.ones((1, 1, 16), np.float32), zeros(1, 1, 64)
    new_v[..., 60] = 1e-4
    with pytest.raises(ValueError, match=r"^v_scale: .* would underflow"):
        tw.kv_append(new_k, new_v, k, v)
    tw.kv_append(new_k, new_v * 1e4, k, v, lengths=[1])
    tw.kv_append(new_k, new_v, k, v)


@pytest.mark.parametrize(
    ("format", "heads", "layout"),
    [
        *[("bf16", 16, "paged"), ("bf16", 128, "paged"), ("fp32", 5, "packed")],
        *[("fp16", 32, "padded"), ("fp8", 20, "paged"), ("nvfp4", 40, "paged")],
        ("q8_0", 33, "paged"),
    ],
)
def test_mla_decode(context, format, heads, layout):
    """With a draft. A copy of the values gives the same bits as the view."""
    cache = as_latent(make_cache([150, 9], 1, 576, format, layout), 512)
    q = normal(3, heads, 576, dtype=FLOATS.get(format, bfloat16))
    out = check(context, q, [1, 2], cache, causal=True)
    copies = {name: x.copy() for name, x in cache.args.items()}
    again = tw.attention(
        q, **copies, cu_seqlens=[0, 1, 3], causal=True, out=0 * out, context=context
    )
    assert same_bits(out, again)


@pytest.mark.parametrize("value_dim", [7, 32, 64])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_view_of_any_width_beside_hidden_nans(context, value_dim, tokens):
    cache = as_latent(make_cache([300], 2, 64, layout="padded"), value_dim)
    cache.args["k"][0, 5:9] = np.nan
    mask = (np.arange(303)[None] - 5) // 4 != 0
    check(context, normal(tokens, 4, 64), [tokens], cache, mask, causal=True)


def test_a_long_latent_is_split_and_windowed(context):
    cache = as_latent(make_cache([900], 1, 288, layout="paged", page=1), 256)
    sinks = np.linspace(0, 9, 18, dtype=np.float32)
    check(context, normal(1, 18, 288), [1], cache, causal=True, window=700, sinks=sinks, softcap=3)


@needs("openmp")
def test_many_heads_on_any_threads_and_in_a_program():
    """The program reserves the scratch of all its splits beforehand."""
    cache = as_latent(make_cache([2400], 1, 576, layout="paged", page=64), 512)
    q = normal(1, 128, 576)
    out = check(tw.Context(threads=1), q, [1], cache)
    call = tw.attention.bind(q, **cache.args, out=0 * out, context=tw.Context(threads=5))
    tw.Program([call])()
    assert same_bits(call.out, out)


@pytest.mark.parametrize("heads", [3, 64, 256])
def test_the_largest_rows_stay_within_their_arrays_and_the_scratch(isa, heads):
    """A NaN that is hidden brings the repair pass, which takes the most scratch."""
    q, k = guarded(normal(1, heads, 576), "end"), guarded(normal(5, 1, 576, seed=2), "end")
    right, _ = reference.attention(q, k[1:], k[1:])
    k[0], context = np.nan, tw.Context(isa=isa, threads=1)
    out = guarded(zeros(*q.shape), "end")
    tw.attention(q, k, k, key_mask=np.arange(5) > 0, out=out, context=context)
    assert reference.relative_error(out, right) <= bound(context, q, k)


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "q8_0"])
def test_a_latent_cache_is_filled_in_its_two_parts(format):
    """By kv_append, and by qk_rope at position 0, where it rotates nothing."""
    cache = as_latent(make_cache([20], 1, 576, format, "paged"), 512)
    latent, key = np.split(cache.given[0][0], [512], -1)
    for fused in False, True:
        whole = emptied(cache.args)
        parts = whole.copy()
        for name in whole.keys() & {"k", "k_block_scales"}:
            parts["v" + name[1:]], parts[name] = np.split(
                whole[name], [whole[name].shape[-1] * 8 // 9], -1
            )
        if fused:
            parts["k_cache"], parts["v_cache"] = parts.pop("k"), parts.pop("v")
            tw.qk_rope(key, key, [0] * 20, np.ones(32, np.float32), v=latent, **parts)
        else:
            tw.kv_append(key, latent, **parts)
        assert same_bits(whole["k"], cache.args["k"])
