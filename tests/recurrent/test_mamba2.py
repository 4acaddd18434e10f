"""Mamba-2 against the float64 recurrence, and its layer against transformers'."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference import relative_error, wide
from tests.recurrent.batch_support import FLOATS, POOL, check_batched, random_batch
from tests.recurrent.support import BF16_GEMM_BOUND, FLOAT32_BOUND, STORAGE_BOUND, rounds_operands
from tests.support import gpu_context, needs, on, same_bits

FORMS = pytest.mark.parametrize(
    "op", [tw.mamba2_prefill, tw.mamba2_decode], ids=["prefill", "decode"]
)


def inputs(tokens, heads=(2, 10), dims=(24, 40), dtype=bfloat16, seed=0):
    """`heads` are G and H, and `dims` P and N. The heads' rates span three orders of magnitude."""
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    args = {name: normal((tokens, heads[0], dims[1])).astype(dtype) for name in "bc"}
    args |= {
        "x": normal((tokens, heads[1], dims[0])).astype(dtype),
        "dt": normal((tokens, heads[1])),
    }
    args |= {"dt_bias": normal(heads[1]), "d": normal(heads[1]), "state": normal((heads[1], *dims))}
    return args | {"a_log": np.linspace(-6, 1, heads[1], dtype=np.float32)}


def call(op, args, context):
    """The output and the new state, for one sequence."""
    state = args["state"][None].copy()
    out = op(**args | {"state": state}, cu_seqlens=[0, len(args["x"])], context=context)
    return out, state[0]


def check(op, args, context):
    rounded = op is tw.mamba2_prefill and args["x"].dtype == bfloat16 and rounds_operands(context)
    (out, state), (right_out, right_state) = call(op, args, context), reference.mamba2(**args)
    bound = BF16_GEMM_BOUND if rounded else FLOAT32_BOUND
    for head in range(len(state)):
        assert relative_error(out[:, head], right_out[:, head]) <= bound + STORAGE_BOUND[out.dtype]
        assert relative_error(state[head], right_state[head]) <= bound + STORAGE_BOUND[state.dtype]


@FORMS
@pytest.mark.parametrize("dtype", FLOATS)
def test_sizes_around_the_blocking(context, op, dtype):
    sizes = [(1, 64, 128), (33, 33, 17), (131, 16, 40), (36, 16, 256), (4, 70, 32)]
    for tokens, *dims in sizes:
        check(op, inputs(tokens, (2, 10) if tokens < 34 else (1, 2), dims, dtype), context)


@FORMS
@pytest.mark.parametrize("name", ["limits", "bare", "no decay", "resets", "repeated", "16 bits"])
def test_hard_cases(context, op, name):
    args = inputs(600 if name in ("no decay", "repeated") else 70, (1, 2), (16, 64))
    if name == "limits":
        args |= {"dt_min": 0.5, "dt_max": 1.0}
    elif name == "bare":
        del args["dt_bias"], args["d"]
    elif name == "no decay":
        args["a_log"][:] = -200
    elif name == "resets":
        args["dt"][::9], args["dt"][4::9], args["a_log"][1] = 1e4, -1e4, 80
    elif name == "repeated":
        for each in "x", "b", "c", "dt":
            args[each][:] = args[each][0]
    else:
        args["state"] = args["state"].astype(bfloat16)
    check(op, args, context)


@FORMS
@pytest.mark.parametrize(
    ("a_log", "dt", "limits"),
    [
        (85, -88, {}),
        (91, -95, {}),
        (200, -203, {}),
        (82, -86, {"dt_min": 2e-37, "dt_max": 1e-36}),
        (-88, 3e36, {}),
        (-88, 3e38, {"dt_max": 3e36}),
    ],
)
def test_gate_factors_outside_float32(context, op, a_log, dt, limits):
    """The decays are all ordinary. A huge step has a tiny x, so that the state stays in range."""
    args = inputs(70, (1, 2), (16, 32), np.float32) | limits
    args["a_log"][:] = a_log
    args["dt"] = args["dt"].round() + np.float32(dt)
    args["x"] *= np.float32(1e-30 if dt > 0 else 1)
    check(op, args, context)


@FORMS
@pytest.mark.parametrize("name", ["dt", "x"])
def test_a_nan_stays_in_its_head(context, op, name):
    """This NaN has the full payload that GPUs give theirs, and a limit on dt does not hide it."""
    args = inputs(70, (1, 2)) | {"dt_min": 0.1, "dt_max": 2.0}
    clean = call(op, args, context)
    bits = args[name].view(f"u{args[name].itemsize}")
    bits[20, 1] = np.iinfo(bits.dtype).max >> 1
    out, state = call(op, args, context)
    assert np.isnan(wide(out[20:, 1])).all() and np.isnan(state[1]).all()
    assert same_bits(out[:, 0], clean[0][:, 0]) and same_bits(state[0], clean[1][0])


def layer_inputs(rng, tokens, dtype, groups=2, heads=10):
    inner, channels = heads * 12, heads * 12 + 2 * groups * 20
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    pools = [normal((POOL, channels, 3)).astype(dtype), normal((POOL, heads, 12, 20))]
    parameters = {"conv_weight": normal((channels, 4)) / 2, "conv_bias": normal(channels)}
    parameters |= {name: normal(heads) for name in ("a_log", "dt_bias", "d")}
    parameters["norm_weight"] = normal(inner)
    return [normal((tokens, n)).astype(dtype) for n in (channels, inner, heads)], pools, parameters


NORMS = [
    {},
    {"norm_groups": 1},
    {"norm_groups": 5, "norm_before_gate": True},
    {"norm_weight": None},
]


@pytest.mark.parametrize("seed", range(8))
def test_the_layer_on_random_batches(context, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 3]
    tokens, batch = random_batch(rng, 150)
    rows, pools, parameters = layer_inputs(rng, tokens, dtype, groups=2 if seed < 4 else 5)
    parameters |= NORMS[seed % 4]

    def advance(some, *states):
        return reference.mamba2_layer(*(x[some] for x in rows), *states, **parameters)

    run = functools.partial(tw.mamba2_layer, *rows, *pools, context=context, **parameters, **batch)
    check_batched(run, advance, tokens, pools, batch, 1e-2 if dtype == bfloat16 else 2e-5)


@pytest.mark.parametrize("gate", [60000, -17])
def test_the_gated_product_may_leave_the_range_of_float16(context, gate):
    """The state is unused and d is 1, so the norm is that of equal values."""
    xbc, z = np.array([[300] * 4 + [0, 0]], np.float16), np.full((1, 4), gate, np.float16)
    pools = np.zeros((1, 6, 0), np.float16), np.zeros((1, 1, 4, 1), np.float32)
    ones = functools.partial(np.ones, dtype=np.float32)
    parameters = {"conv_weight": ones((6, 1)), "a_log": ones(1), "d": ones(1), "eps": 1e-20}
    out = tw.mamba2_layer(
        xbc, z, z[:, :1], *pools, norm_weight=ones(4), context=context, **parameters
    )
    assert (out == np.sign(gate)).all()


@needs("openmp")
def test_the_same_bits_on_any_threads_and_in_a_program(isa):
    rows, pools, parameters = layer_inputs(np.random.default_rng(0), 300, bfloat16, 1, 3)
    results = []
    for threads in 1, 2, 5:
        own, context = [pool[:1].copy() for pool in pools], tw.Context(isa=isa, threads=threads)
        out = np.empty_like(rows[1])
        bound = tw.mamba2_layer.bind(*rows, *own, **parameters, out=out, context=context)
        if threads == 2:
            assert [name for name, _ in tw.Program([bound]).profile()] == ["mamba2_layer"]
        else:
            bound()
        results.append([out, *own])
    assert all(map(same_bits, results[0] * 2, results[1] + results[2]))


def test_the_layer_is_nemotron_hs():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 16}
    config = transformers.NemotronHConfig(**sizes, n_groups=2, chunk_size=16, time_step_min=0.7)
    mixer = NemotronHMamba2Mixer(config, 0).eval().requires_grad_(False)
    for parameter in mixer.dt_bias, mixer.A_log, mixer.D, mixer.norm.weight:
        parameter.normal_()
    x = torch.randn(1, 40, 32)
    z, xbc, dt = mixer.in_proj(x[0]).split([48, mixer.conv_dim, 6], 1)
    out = tw.mamba2_layer(
        xbc, z, dt, torch.zeros(1, mixer.conv_dim, 3), torch.zeros(1, 6, 8, 16),
        conv_weight=mixer.conv1d.weight[:, 0], conv_bias=mixer.conv1d.bias, a_log=mixer.A_log,
        dt_bias=mixer.dt_bias, d=mixer.D, norm_weight=mixer.norm.weight,
        eps=config.layer_norm_epsilon, dt_min=0.7, dt_max=float("inf"),
    )  # fmt: skip
    assert relative_error(mixer.out_proj(out).numpy(), mixer(x)[0].numpy()) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt_min": -1.0}, "dt_min: expected 0 or a positive"),
        ({"dt_min": 2.0, "dt_max": 1.0}, "dt_max: expected at least dt_min"),
        ({"norm_groups": 7}, "norm_groups: expected a divisor of H P = 120"),
        ({"norm_weight": np.ones(12, "f")}, r"norm_weight: .*\[H P\]"),
    ],
)
def test_refusals_leave_the_states_alone(change, message):
    rows, pools, parameters = layer_inputs(np.random.default_rng(0), 3, np.float32)
    before = [pool.copy() for pool in pools]
    with pytest.raises(ValueError, match=message):
        tw.mamba2_layer(*rows, *pools, **parameters | change)
    assert all(map(same_bits, pools, before))


def test_a_gpu_refuses():
    args = inputs(3)
    with pytest.raises(tw.UnsupportedError, match="only the CPU"):
        on(
            gpu_context(),
            tw.mamba2_prefill,
            **args | {"state": args["state"][None], "out": args["x"]},
        )
