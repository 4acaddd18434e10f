"""Inputs on which a careless chunked form loses its accuracy. docs/numerics.md says why."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
from reference import relative_error, sigmoid
from tests.recurrent.support import call, check, inputs

DIM = 128

# The relative errors allowed in the bfloat16 output and in the float32 state.
BOUNDS = {
    "gaussian": (6e-3, 5e-3),
    "fast_decay": (6e-3, 5e-3),
    "padding": (6e-3, 5e-3),
    "outlier_values": (6e-3, 5e-3),
    "correlated_keys": (2e-2, 8e-3),
    "repeated_token": (4e-3, 1.5e-3),
    "repeated_key": (2e-2, 3.5e-2),
    "negative_eigenvalues": (3.6e-2, 1.5e-2),
    "identical_keys_beta_near_2": (3.6e-2, 1.5e-2),
    "gate_bursts": (1e-2, 5e-3),
    "gate_reset": (1e-2, 5e-3),
    "low_rank_no_decay": (9e-3, 8e-3),
}


@functools.cache
def hard_case(name, seed):
    """One head from a zero state: the arguments, and the right output and state."""
    tokens = 4096 if name == "low_rank_no_decay" else 1024
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal

    def clustered(spread):
        """q and k as SiLU leaves them when the tokens are alike."""
        x = normal(DIM) + spread * normal((2, tokens, DIM))
        return x * sigmoid(x)

    q, k, v = normal((3, tokens, DIM))
    beta = sigmoid(normal(tokens))
    g = -0.1 * np.logaddexp(0, normal(tokens) - 4)
    if name == "fast_decay":
        g = -16 * np.logaddexp(0, normal(tokens) + 1)
    elif name == "padding":
        blank = rng.random(tokens) < 0.2
        blank[300:500] = blank[-40:] = True
        q[blank] = k[blank] = v[blank] = 0
    elif name == "outlier_values":
        v[:, [3, 40, 77, 100]] *= 1000
    elif name in ("correlated_keys", "negative_eigenvalues"):
        q, k = clustered(0.3)
        if name == "negative_eigenvalues":
            beta = 2 * sigmoid(2 * normal(tokens))
    elif name.startswith(("repeated", "identical")):
        q, k = clustered(1.0)
        k[:], beta[:], g[:] = k[0], 0.99, -1e-4
        if name == "repeated_token":
            q[:], v[:] = q[0], v[0]
        if name == "identical_keys_beta_near_2":
            beta[:], g[:] = 1.99, 0
    elif name.startswith("gate"):
        q, k = clustered(1.0)
        g = -rng.uniform(0, 0.02, tokens)
        if name == "gate_bursts":
            g[np.arange(tokens) % 64 < 24] = -1e4
        else:
            g[tokens // 2 + 5] = -np.inf
    elif name == "low_rank_no_decay":
        k, g[:] = normal((tokens, 8)) @ normal((8, DIM)), 0

    named = {"q": q, "k": k, "v": v, "beta": beta}
    args = {key: x.astype(np.float32).astype(bfloat16)[:, None] for key, x in named.items()}
    args["g"] = g.astype(np.float32)[:, None]
    args |= {"state": np.zeros((1, 1, DIM, DIM), np.float32), "l2norm": True}
    return args, *reference.gdn_prefill(**args)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", BOUNDS)
def test_hard_cases(backend, name, seed):
    args, right_out, right_state = hard_case(name, seed)
    out, state = call(args, backend)
    assert relative_error(out, right_out) <= BOUNDS[name][0]
    assert relative_error(state, right_state) <= BOUNDS[name][1]


@pytest.mark.parametrize("name", BOUNDS)
def test_precise_leaves_only_the_rounding_of_the_output(backend, name):
    args, right_out, right_state = hard_case(name, 0)
    out, state = call(args, backend, precise=True)
    assert relative_error(out, right_out) <= 2e-3
    assert relative_error(state, right_state) <= (1e-3 if name.startswith("identical") else 5e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("wide", ["q", "k", "v", "qkv"])
def test_wider_inputs_are_not_rounded_to_bfloat16(backend, wide, dtype):
    args, wider = inputs(70), inputs(70, dtype=dtype)
    check(args | {name: wider[name] for name in wide}, backend)


def test_wider_output_gets_float32_products(backend):
    args = inputs(70)
    check(args, backend, out=np.empty(args["v"].shape, np.float32))


@pytest.mark.parametrize("decay", [1e-12, 1e-40, 0.0])
def test_vanishing_decay(backend, decay):
    args = inputs(64)
    args["g"][:] = np.log(decay) if decay else -np.inf
    check(args, backend)


@pytest.mark.parametrize("g", [-0.2, -0.4, -0.86, -0.87, -1.7, -1.75])
@pytest.mark.parametrize("magnitude", [1e-15, 1, 1e15])
def test_decay_around_the_point_where_it_is_no_longer_deferred(backend, g, magnitude):
    args = inputs(200)
    args["g"][:] = g
    args["v"] = (args["v"].astype(np.float32) * magnitude).astype(bfloat16)
    args["state"] *= magnitude
    check(args, backend)


def test_all_inputs_at_the_top_of_the_documented_range(backend):
    args = inputs(200, dims=(128, 32))
    args["g"][:] = -0.56
    for name in ("q", "k", "v", "state"):
        args[name] = (args[name].astype(np.float32) * 1e11).astype(args[name].dtype)
    check(args, backend)


def test_identical_keys_with_full_overwrite(backend):
    args = inputs(64, dtype=np.float32)
    args["k"][:], args["beta"][:], args["g"][:] = args["k"][0], 1, 0
    check(args | {"state": args["state"].copy()}, backend)
    check(args | {name: args[name].astype(bfloat16) for name in "qkv"}, backend)


@pytest.mark.parametrize(
    ("a_log", "a"),
    [(100, -200), (100, -100), (100, 50), (-200, 1e4), (0, -np.inf), (-3, 30), (-88, 1e37)],
)
def test_extreme_raw_gates(backend, a_log, a):
    args = inputs(40, dtype=np.float32)
    args["g"][:] = a
    check(args | {"a_log": np.full(4, a_log, np.float32)}, backend)


def gate_probe(count):
    """`count` heads of one number each and one token, with k = q = 1."""
    ones = np.ones((1, count, 1), np.float32)
    zeros = np.zeros((1, count), np.float32)
    return {"q": ones, "k": ones, "v": ones, "g": zeros, "beta": zeros, "state": ones[..., None]}


def test_raw_decay_over_its_range(backend):
    a, a_log = (x.ravel() for x in np.meshgrid(np.linspace(-30, 30, 121), [-4.0, 0.0, 2.5, 20.0]))
    args = gate_probe(a.size) | {"g": a[None].astype(np.float32), "a_log": a_log.astype(np.float32)}
    exponent = -np.exp(a_log) * np.logaddexp(0, a)
    decay = call(args, backend)[1].ravel()
    assert np.all(
        np.abs(decay - np.exp(exponent)) <= 4e-7 * (1 - exponent) * np.exp(exponent) + 2e-38
    )


def test_raw_beta_is_not_rounded(backend):
    logits = np.array([[0.5, -1.25, 9, -80, 200, -200, np.inf, -np.inf]], bfloat16)
    args = gate_probe(logits.size) | {"beta": logits, "has_state": [0]}
    beta = call(args, backend, beta_activation="sigmoid")[1].ravel()
    assert beta[0] == pytest.approx(0.622459, abs=1e-6)
    np.testing.assert_allclose(beta, sigmoid(reference.wide(logits[0])), rtol=4e-7, atol=1e-38)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_value_survives_and_ties_round_to_even(backend, dtype):
    """With beta = 0 a state passes through unchanged; with beta = k = q = 1 the output is v."""
    codes = np.arange(0x10000, dtype=np.uint16)
    values = codes.view(dtype).astype(np.float32)
    usable = np.isfinite(values) & (np.abs(values) >= 1e-30) & (np.abs(values) <= 1e30)
    state = np.resize(codes[usable], (1, 1, 255, 255)).view(dtype)
    zeros = np.zeros((1, 1, 255), np.float32)
    args = gate_probe(1) | {"q": zeros, "k": zeros, "v": zeros, "state": state}
    np.testing.assert_array_equal(call(args, backend)[1].view(np.uint16), state.view(np.uint16))

    exact = np.sort(values[usable]).astype(np.float64)
    ties = np.append((exact[1:] + exact[:-1]) / 2, [65519, 65520, 2.0**-25]).astype(np.float32)
    v = np.stack([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)])
    v = np.resize(v, (1, 800, 255))
    args = gate_probe(800) | {"v": v, "beta": np.ones((1, 800), np.float32)}
    args["state"] = np.zeros((1, 800, 255, 1), np.float32)
    out = call(args, backend, out=np.empty(v.shape, dtype))[0]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out.astype(np.float32), v.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF])
@pytest.mark.parametrize("name", ["k", "v", "g", "beta", "state"])
def test_a_nan_is_never_swallowed_and_stays_in_its_head(backend, name, bits):
    args = inputs(200, heads=(2, 2))
    target = args[name][0, 0:1]
    target.view(f"u{target.itemsize}")[...] = bits >> (32 - 8 * target.itemsize)
    out, state = call(args, backend)
    assert np.isnan(out[:, 0].astype(np.float32)).all() and np.isnan(state[:, 0]).all()
    assert np.isfinite(out[:, 1].astype(np.float32)).all() and np.isfinite(state[:, 1]).all()
