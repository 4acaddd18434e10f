"""KDA against the float64 recurrence. It shares GDN's batches, layouts and scheduling, so these
tests are about its decays."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference import relative_error, wide
from tests.recurrent.batch_support import FLOATS, POOL, check_batched, random_batch
from tests.recurrent.support import (
    BF16_GEMM_BOUND,
    FLOAT32_BOUND,
    STORAGE_BOUND,
    inputs,
    rounds_operands,
    run_rule,
)
from tests.recurrent.test_gdn_numerics import BOUNDS, DIM, hard_case
from tests.recurrent.test_gdn_search import (
    FLOAT32_OUTPUT_BOUND,
    FLOAT32_STATE_BOUND,
    Case,
    drawn_case,
    prefill_bounds,
)
from tests.support import gpu_context, needs, same_bits

FORMS = pytest.mark.parametrize("op", [tw.kda_prefill, tw.kda_decode], ids=["prefill", "decode"])


def with_channels(args, seed=0):
    """Scales GDN's g by 0 to 2 in each key channel."""
    factors = np.random.default_rng(seed).uniform(1e-3, 2, args["k"].shape[2])
    return args | {"g": (args["g"][..., None] * factors).astype(np.float32)}


def call(op, args, context, **options):
    """The output and the new pool, for one sequence."""
    own = args | {"state": args["state"].copy(), "cu_seqlens": [0, len(args["q"])]}
    return run_rule(op, own, context, **options), own["state"]


def check(op, args, context):
    rounded = op is tw.kda_prefill and args["q"].dtype == bfloat16 and rounds_operands(context)
    for result, right in zip(call(op, args, context), reference.gdn_prefill(**args), strict=True):
        bound = (BF16_GEMM_BOUND if rounded else FLOAT32_BOUND) + STORAGE_BOUND[result.dtype]
        assert relative_error(result, right) <= bound


@FORMS
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_sizes_around_the_blocking(context, op, dtype):
    sizes = [(1, 128, 128), (33, 17, 33), (131, 40, 24), (36, 256, 16), (4, 32, 70)]
    for tokens, *dims in sizes:
        check(op, with_channels(inputs(tokens, (1, 2), dims, dtype)), context)


@functools.cache
def hard_channels(name):
    args = with_channels(hard_case(name.partition(" ")[0], 0)[0])
    if name.endswith("vanishing channels"):
        args["g"][..., ::2], args["g"][..., 1::2] = -100, 0
    elif name.endswith("slow"):
        args["g"][:] = -1e-4 * np.linspace(0.5, 1.5, DIM)
    return args, *reference.gdn_prefill(**args)


@pytest.mark.parametrize("name", [*BOUNDS, "gaussian vanishing channels", "low_rank_no_decay slow"])
def test_hard_cases_keep_the_bounds_of_gdn(context, name):
    args, *expected = hard_channels(name)
    errors = map(relative_error, call(tw.kda_prefill, args, context), expected)
    assert np.less_equal([*errors], BOUNDS[name.partition(" ")[0]]).all()


@functools.cache
def drawn_channels(seed):
    return Case(with_channels(drawn_case(seed).args, seed))


@FORMS
def test_drawn_cases(context, op):
    for seed in range(24):
        case = drawn_channels(seed)
        bounds = FLOAT32_OUTPUT_BOUND, FLOAT32_STATE_BOUND
        if op is tw.kda_prefill:
            bounds = prefill_bounds(case.args, context)
        assert np.less_equal(case.errors(*call(op, case.args, context)), bounds).all(), seed


@FORMS
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_raw_gates(context, op, lower_bound):
    """The rates run from none to far past float32's range, with inputs that make up for them."""
    rng, args = np.random.default_rng(1), inputs(40, (1, 5), (24, 16), np.float32)
    a_log = np.array([-200, -3, 1, 30, 100], np.float32)
    offsets = 0 if lower_bound else np.maximum(a_log, 0)[:, None]
    args["g"] = rng.standard_normal((40, 5, 24), np.float32) * 3 - offsets
    args |= {"a_log": a_log, "dt_bias": rng.standard_normal(5 * 24, np.float32)}
    check(op, args | {"lower_bound": lower_bound, "beta_activation": "sigmoid"}, context)


@FORMS
@pytest.mark.parametrize(
    ("a_log", "g", "dt_bias", "lower_bound"),
    [
        (-200, 3e38, 0, None),
        (-92, 3e38, 3e38, None),
        (-200, 3e38, 0, -0.1),
        (-89, -3e38, 0, -0.1),
        (88.5, -2e-38, 0, -0.1),
        (1e3, 0, 0, -0.1),
        (0, -90, 0, -9e37),
    ],
)
def test_gate_factors_outside_float32(context, op, a_log, g, dt_bias, lower_bound):
    """The decays are all ordinary."""
    args = inputs(40, (1, 1), (24, 16), np.float32)
    args |= {"g": np.full((40, 1, 24), g, np.float32), "dt_bias": np.full(24, dt_bias, np.float32)}
    args |= {"a_log": np.float32([a_log]), "lower_bound": lower_bound}
    own = args | {"a_log": np.float32([min(a_log, 700)])}  # The reference's rate must be finite.
    for result, right in zip(call(op, args, context), reference.gdn_prefill(**own), strict=True):
        assert relative_error(result, right) <= FLOAT32_BOUND


@FORMS
@pytest.mark.parametrize("name", ["g", "beta", "k"])
def test_a_nan_reaches_its_heads_later_outputs_and_no_other_head(context, op, name):
    """This NaN has the full payload that GPUs give theirs."""
    args = with_channels(inputs(70, (2, 2)))
    clean = call(op, args, context)
    bits = args[name].view(f"u{args[name].itemsize}")
    bits[(20, 1, 5)[: bits.ndim]] = np.iinfo(bits.dtype).max >> 1
    out, state = call(op, args, context)
    assert np.isnan(wide(out[20:, 1])).all() and np.isnan(state[0, 1]).any()
    assert same_bits(out[:, 0], clean[0][:, 0]) and same_bits(state[0, 0], clean[1][0, 0])


def test_a_bfloat16_state_follows_a_slow_decay(context):
    """Rounding to nearest would leave the slow channels where they began."""
    args = with_channels(inputs(1, (1, 1), (128, 64), np.float32))
    args["g"][..., ::2], args["g"][..., 1::2], args["beta"][:] = -1e-3, 0, 0
    args["state"] = args["state"].astype(bfloat16)
    expected = wide(args["state"]) * np.exp(400 * args["g"])
    step = tw.kda_decode.bind(**args, context=context)
    for _ in range(400):
        step()
    for channels in (np.s_[..., ::2], np.s_[..., 1::2]):
        state, right = wide(args["state"])[channels], expected[channels]
        assert abs(np.vdot(state, right) / np.vdot(right, right) - 1) < 0.01


def layer_inputs(rng, tokens, dtype, heads=(2, 4), dims=(20, 40)):
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    widths = channels, value_heads * value_dim, value_heads, value_heads * key_dim
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    pools = [normal((POOL, channels, 3)).astype(dtype)]
    pools += [normal((POOL, value_heads, value_dim, key_dim))]
    parameters = {"conv_weight": normal((channels, 4)) / 2, "conv_bias": normal(channels)}
    parameters |= {"a_log": normal(value_heads) - 2, "dt_bias": normal(widths[-1])}
    parameters["norm_weight"] = normal(value_dim)
    return [normal((tokens, width)).astype(dtype) for width in widths], pools, parameters


@pytest.mark.parametrize("seed", range(8))
def test_the_layer_on_random_batches(context, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 3]
    tokens, batch = random_batch(rng, 150)
    rows, pools, parameters = layer_inputs(rng, tokens, dtype)
    parameters |= {"lower_bound": -5.0 if seed % 2 else None, "negative_eigenvalues": seed > 5}

    def advance(some, *states):
        qkv, z, b, f = (x[some] for x in rows)
        f = f.reshape(len(f), 4, -1)
        return reference.gdn_layer(qkv, z, b, f, *states, activation="sigmoid", **parameters)

    run = functools.partial(tw.kda_layer, *rows, *pools, context=context, **parameters, **batch)
    check_batched(run, advance, tokens, pools, batch, 1e-2 if dtype == bfloat16 else 2e-5)


@needs("openmp")
def test_the_same_bits_on_any_threads_and_in_a_program(isa):
    rows, pools, parameters = layer_inputs(
        np.random.default_rng(0), 300, bfloat16, (1, 2), (32, 96)
    )
    results = []
    for threads in 1, 2, 5:
        own, context = [pool[:1].copy() for pool in pools], tw.Context(isa=isa, threads=threads)
        out = np.empty_like(rows[1])
        bound = tw.kda_layer.bind(*rows, *own, **parameters, out=out, context=context)
        if threads == 2:
            assert [name for name, _ in tw.Program([bound]).profile()] == ["kda_layer"]
        else:
            bound()
        results.append([out, *own])
    assert all(map(same_bits, results[0] * 2, results[1] + results[2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": np.zeros((3, 4), np.float32)}, r"g: .*\[T, Hv, K\]"),
        ({"lower_bound": -5.0}, "lower_bound: needs a_log"),
        ({"lower_bound": 5.0, "a_log": np.zeros(4, "f")}, "lower_bound: expected a negative"),
        ({"a_log": np.zeros(4, "f"), "dt_bias": np.zeros(4, "f")}, r"dt_bias: .*\[Hv K\]"),
    ],
)
def test_refusals_leave_the_state_alone(change, message):
    args = with_channels(inputs(3)) | change
    before = args["state"].copy()
    with pytest.raises(ValueError, match=message):
        tw.kda_prefill(**args)
    assert same_bits(args["state"], before)


def test_a_gpu_refuses():
    with pytest.raises(tw.UnsupportedError, match="only the CPU"):
        call(tw.kda_prefill, with_channels(inputs(3)), gpu_context())
