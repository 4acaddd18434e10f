"""The delta rule in a context that may round float32 and float16 operands to bfloat16."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from tests.recurrent import test_gdn_layer as layers
from tests.recurrent.batch_support import FLOATS, random_batch
from tests.recurrent.support import call, check, inputs, run_rule
from tests.recurrent.test_gdn_numerics import BOUNDS, hard_case
from tests.support import same_bits, scattered


def plain(context):
    return tw.Context(isa=context.info.isa)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("most_beta", [1, 2])
def test_prefill_with_any_strides(rounding, dtype, most_beta):
    args, rng = inputs(150, dims=(64, 40), dtype=dtype), np.random.default_rng(0)
    args["beta"] *= most_beta
    out, state = call(args, rounding)
    assert not same_bits(state, call(args, plain(rounding))[1])
    strided = args | {name: scattered(args[name], rng) for name in "qkv"}
    assert same_bits(out, check(strided, rounding, out=scattered(np.empty_like(out), rng)))
    assert same_bits(state, strided["state"])


@pytest.mark.parametrize("name", ["repeated_key", "identical_keys_beta_near_2", "gate_bursts"])
def test_hard_cases_keep_the_bounds_of_bfloat16_inputs(rounding, name):
    """These inputs are not exact in bfloat16, and the reference does not round them."""
    args, rng = hard_case(name, 0)[0], np.random.default_rng(0)
    off = 1 + rng.uniform(-(2**-9), 2**-9, 128).astype(np.float32)
    args = args | {key: args[key].astype(np.float32) * off for key in "qkv"}
    results = zip(call(args, rounding), reference.gdn_prefill(**args), BOUNDS[name], strict=True)
    for result, right, bound in results:
        assert reference.relative_error(result, right) <= bound


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_nan_with_a_full_payload_stays_one(rounding, name, dtype):
    args = inputs(64, heads=(1, 1), dtype=dtype)
    args[name].view(f"i{args[name].itemsize}")[40, 0, 3] = -1
    assert np.isnan(call(args, rounding)[0][40, 0, 3])


@pytest.mark.parametrize(
    ("op", "key_dim", "options"),
    [("gdn_prefill", 32, {"precise": True}), ("gdn_prefill", 8, {}), ("gdn_decode", 32, {})],
)
def test_what_it_leaves_alone(rounding, op, key_dim, options):
    outs = []
    for context in rounding, plain(rounding):
        args = inputs(40, dims=(key_dim, 32), dtype=np.float32)
        outs.append(run_rule(getattr(tw, op), args, context, cu_seqlens=[0, 40], **options))
    assert same_bits(*outs)


@pytest.mark.parametrize("seed", range(6))
def test_the_layer_on_random_batches(rounding, seed):
    rng = np.random.default_rng(seed)
    tokens, batch = random_batch(rng, 140)
    args = layers.layer(tokens, (1, 2), (32, rng.choice([24, 64])), FLOATS[seed % 2], seed=seed)
    if seed % 3 == 2:
        args = {name: scattered(x, rng) for name, x in args.items()}
    layers.check(args, batch, rounding)


def test_the_layer_rounds_only_sequences_that_take_chunks(rounding):
    args = layers.layer(143, (1, 2), (128, 128), np.float32, pool=3)
    batch = {"cu_seqlens": [0, 1, 3, 143], "slots": [2, 0, 1]}
    exact = layers.run_layer(layers.copied(args), plain(rounding), **batch)
    assert same_bits(exact, layers.run_layer(layers.copied(args), rounding, **batch, precise=True))
    out = layers.run_layer(layers.copied(args), rounding, **batch)
    assert same_bits(out[:3], exact[:3]) and not same_bits(out[3:], exact[3:])
    assert (out != out.astype(bfloat16)).any()
    layers.check(args, batch, rounding)
