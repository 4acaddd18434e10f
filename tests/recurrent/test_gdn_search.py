"""A seeded search over hard inputs of the delta rule, and the drift of 16-bit states."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference import relative_error, wide
from reference.mirror import Mirror
from tests.recurrent.support import call, inputs, rounds_operands, run_rule, tokens_of
from tests.support import is_gpu, same_bits

SEEDS = range(48)
# docs/numerics.md states these. The last is for chunks that all have a beta above 1.
OUTPUT_BOUND, STATE_BOUND, SPLIT_STATE_BOUND = 3e-2, 3.5e-2, 3e-3
# With float32 operands. The output's own rounding to bfloat16 is up to 4e-3.
FLOAT32_OUTPUT_BOUND, FLOAT32_STATE_BOUND = 4e-3, 1e-3


def one_head(q, k, v, g, beta, l2norm=True):
    named = {"q": q, "k": k, "v": v}
    args = {name: x.astype(np.float32).astype(bfloat16)[:, None] for name, x in named.items()}
    for name, x in {"g": g, "beta": beta}.items():
        args[name] = np.broadcast_to(x, len(q)).astype(np.float32)[:, None]
    return args | {"state": np.zeros((1, 1, v.shape[1], k.shape[1]), np.float32), "l2norm": l2norm}


class Case:
    """Errors are relative to the state's largest norm, and to what random queries would read, where
    those are the larger. With beta near 2 a state can pass through zero, and a repeated query can
    be almost orthogonal to its key."""

    def __init__(self, args):
        self.args = args
        q, k, v, g, beta = (wide(args[name]) for name in ("q", "k", "v", "g", "beta"))
        if args["l2norm"]:
            q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        q = q / np.sqrt(k.shape[2])
        self.state, outputs, norms = wide(args["state"][0]), [], []
        for token in zip(*(x[:, None] for x in (q, k, v, g, beta)), strict=True):
            out, self.state = reference.delta_rule(*token, self.state)
            outputs.append(out[0])
            norms.append(np.linalg.norm(self.state))
        self.out, self.state_size = np.stack(outputs), max(norms)
        random_reads = np.linalg.norm(q[:, 0], axis=1) * norms / np.sqrt(k.shape[2])
        self.out_size = max(np.linalg.norm(self.out), np.linalg.norm(random_reads))

    def errors(self, out, state):
        return (
            np.linalg.norm(wide(out) - self.out) / (self.out_size or 1),
            np.linalg.norm(wide(state[0]) - self.state) / (self.state_size or 1),
        )


@functools.cache
def drawn_case(seed):
    """Tokens that repeat with some period, around one direction, with any gates."""
    rng = np.random.default_rng(seed)
    normal, choice = rng.standard_normal, rng.choice
    key_dim, value_dim = choice([7, 16, 17, 33, 64, 96, 127, 128, 129]), choice([15, 16, 33, 71])
    tokens = choice([45, 300, 700])
    period = choice([1, 1, 1, 2, 2, 3, 5, 8, 31, 32, 33, tokens])
    phase = np.arange(tokens) % period
    q, k = (normal(key_dim) + choice([0.01, 0.1, 1, 100]) * normal((2, period, key_dim)))[:, phase]
    v = normal((tokens, value_dim))[phase if rng.random() < 0.5 else slice(None)]
    beta = choice([0, 0.01, 0.5, 0.9, 0.99, 1, 1.01, 1.1, 1.5, 1.9, 1.99, 1.999, 2, 2])
    if rng.random() < 0.3:
        beta = beta * rng.random(period)[phase] ** 0.3
    g = -choice([0, 0, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 3, np.inf]) * np.ones(tokens)
    if rng.random() < 0.2:
        g[rng.integers(tokens)] = -np.inf
    args = one_head(q, k, v, g, beta)
    if rng.random() < 0.3:
        args["state"] = normal(args["state"].shape, np.float32)
    return Case(args)


def prefill_bounds(args, context):
    key_dim = args["k"].shape[2]
    if not rounds_operands(context) or key_dim < 16 or (is_gpu(context) and key_dim > 128):
        return FLOAT32_OUTPUT_BOUND, FLOAT32_STATE_BOUND
    return OUTPUT_BOUND, SPLIT_STATE_BOUND if args["beta"].min() > 1.05 else STATE_BOUND


@pytest.mark.parametrize("op", [tw.gdn_prefill, tw.gdn_decode], ids=["prefill", "decode"])
def test_drawn_cases(backend, op):
    for seed in SEEDS:
        case = drawn_case(seed)
        args = case.args | {"state": case.args["state"].copy()}
        out = run_rule(op, args, backend, cu_seqlens=[0, len(case.out)])
        bounds = FLOAT32_OUTPUT_BOUND, FLOAT32_STATE_BOUND
        if op is tw.gdn_prefill:
            bounds = prefill_bounds(args, backend)
        assert np.less_equal(case.errors(out, args["state"]), bounds).all(), f"seed {seed}"


@functools.cache
def tokens_in_turn(count, beta, g, tokens=1023, length=None):
    """The keys have that length if one is given, and are then not normalised."""
    q, k, v = np.random.default_rng(count).standard_normal((3, count, 128))
    if length:
        k *= length / np.linalg.norm(k, axis=1, keepdims=True)
    phase = np.arange(tokens) % count
    args = one_head(q[phase], k[phase], v[phase], g, beta, l2norm=not length)
    return args, *reference.gdn_prefill(**args)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("beta", "g", "more"),
    [
        (1.99, -1e-3, {"tokens": 1024}),
        (2, -1e-3, {"tokens": 1024}),
        (2, -1e-4, {}),
        (1.999, 0, {}),
        (1.999, -1e-5, {"tokens": 4097}),  # A GPU cuts it into segments.
        (0.5, -1e-3, {"length": 1.99}),
    ],
)
def test_repeated_tokens_that_overshoot(backend, count, beta, g, more):
    args, right_out, right_state = tokens_in_turn(count, beta, g, **more)
    out, state = call(args, backend)
    assert relative_error(out, right_out) <= 1.5e-2
    assert relative_error(state, right_state) <= 5e-3


def test_the_roundings_of_a_repeated_key_do_not_add_up(backend):
    """These betas lie midway between two bfloat16."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 256, 128))
    for beta in 1 - 2**-9, 1 + 2**-8:
        args = one_head(q, k[:1].repeat(256, 0), v, 0, beta)
        assert relative_error(call(args, backend)[1], reference.gdn_prefill(**args)[1]) <= 3e-2


@pytest.mark.parametrize("dims", [(128, 128), (96, 192), (40, 21)])
def test_split_and_plain_chunks_in_one_batch(backend, dims):
    args = inputs(400, dims=dims, pool=5)
    args["beta"][[3, 70, 71, 200, 399], [0, 1, 3, 2, 0]] = 1.7
    args["beta"][230:330] *= 2
    batch = {"cu_seqlens": [0, 77, 400], "slots": [1, 0], "checkpoints": np.full(400, -1)}
    batch["checkpoints"][[70, 240, 300]] = 2, 3, 4
    out, pool = call(args, backend, **batch)

    def advance(rows, state):
        out, (state,) = reference.gdn_prefill(**tokens_of(args, rows) | {"state": state[None]})
        return out, state

    outputs, (right_pool,) = reference.batched(advance, 400, [args["state"]], **batch)
    assert relative_error(out, np.stack([outputs[t] for t in range(400)])) <= 6e-3
    assert all(relative_error(*slot) <= 6e-3 for slot in zip(pool, right_pool, strict=True))


@pytest.mark.parametrize(("g", "beta"), [(0.02, 0.5), (-0.05, -0.02), (-0.3, 2.2)])
def test_gates_outside_their_ranges_follow_the_recurrence(backend, g, beta):
    q, k, v = np.random.default_rng(0).standard_normal((3, 200, 32))
    args = one_head(q, k[:1] + k / 10, v, g, beta)
    for result, right in zip(call(args, backend), reference.gdn_prefill(**args), strict=True):
        assert relative_error(result, right) <= 1e-2


def state_after_steps(context, op, args, dtype):
    """One call for each token."""
    mirror, state = Mirror(context), args["state"].astype(dtype)
    tokens = [mirror(args[name]) for name in ("q", "k", "v", "g", "beta")]
    one = [mirror(args[name][:1].copy()) for name in ("q", "k", "v", "g", "beta")]
    step = op.bind(*one, mirror(state), l2norm=True, context=context)
    for t in range(len(args["q"])):
        for to, source in zip(one, tokens, strict=True):
            to[0] = source[t]
        step()
    mirror.fetch(state)
    return state


@functools.cache
def slow_head(g, beta, steps, dim):
    """A small head's error varies by a tenth with the noise, so there are several of those."""
    args = inputs(steps, heads=(1, 8 if dim < 128 else 1), dims=(dim, dim))
    args["g"][:], args["beta"][:] = g, beta
    if not beta:  # Then nothing but the state itself changes from step to step.
        args["q"][:] = args["k"][:] = args["v"][:] = 0
    return args, reference.gdn_prefill(**args)[1]


@pytest.mark.parametrize(
    ("op", "dtype", "g", "beta", "steps", "dim", "bound"),
    [
        (tw.gdn_decode, bfloat16, -1e-3, 0.01, 4000, 128, 0.15),
        (tw.gdn_decode, bfloat16, -1e-3, 0, 1000, 32, 0.1),
        (tw.gdn_decode, bfloat16, -2e-4, 0, 1000, 40, 0.05),
        (tw.gdn_decode, np.float16, -1e-4, 0, 1000, 32, 0.01),
        (tw.gdn_prefill, bfloat16, -1e-3, 0.01, 500, 32, 0.08),
        (tw.gdn_prefill, np.float16, -1e-4, 0, 500, 32, 0.01),
    ],
)
def test_a_16_bit_state_does_not_drift(backend, op, dtype, g, beta, steps, dim, bound):
    args, right = slow_head(g, beta, steps, dim)
    assert relative_error(state_after_steps(backend, op, args, dtype), right) <= bound


@pytest.mark.parametrize(
    ("dtype", "g", "beta", "columns"),
    [
        (bfloat16, -1e-5, 0, 32),
        (bfloat16, -1e-5, 0.5, 32),
        (bfloat16, -1e-4, 0, 1),
        (bfloat16, 0, 1e-5, 32),
        (np.float16, -3e-6, 0, 32),
    ],
)
def test_a_16_bit_state_does_not_freeze_on_one_token(backend, dtype, g, beta, columns):
    """The error of one element is random, so this measures how far they have all gone."""
    steps, mirror, args = 4000, Mirror(backend), inputs(1, heads=(1, 4), dims=(32, 64))
    args["g"][:], args["beta"][:], args["state"][..., columns:] = g, beta, 0
    state = args.pop("state").astype(dtype)
    start, k = wide(state), wide(args["k"][0, 0])
    k /= np.linalg.norm(k)
    arrays = {name: mirror(x) for name, x in args.items()}
    step = tw.gdn_decode.bind(**arrays, state=mirror(state), context=backend)
    for _ in range(steps):
        step()
    mirror.fetch(state)
    if g:  # The update never reaches the directions that are orthogonal to k.
        way = np.expm1(g * steps) * (start - np.sign(beta) * (start @ k)[..., None] * k)
    else:
        way = -np.expm1(steps * np.log1p(-beta)) * (wide(args["v"]) - start @ k)[..., None] * k
    assert abs(((wide(state) - start) * way).sum() / (way * way).sum() - 1) < 0.15


@pytest.mark.parametrize("slowing", [1, 1e-3])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("op", [tw.gdn_prefill, tw.gdn_decode], ids=["prefill", "decode"])
def test_a_16_bit_state_has_the_same_bits_in_either_layout(backend, op, dtype, slowing):
    args = inputs(3, dims=(128, 70)) | {"cu_seqlens": [0, 3]}
    args["g"] *= slowing
    dense = args["state"].astype(dtype)
    transposed = np.ascontiguousarray(dense.swapaxes(2, 3)).swapaxes(2, 3)
    for state in dense, transposed:
        run_rule(op, args | {"state": state}, backend)
    assert same_bits(dense, np.ascontiguousarray(transposed))


def slow_steps(tokens, dtype):
    args = inputs(tokens, dims=(128, 70), pool=4) | {"cu_seqlens": [0, tokens]}
    return args | {"g": args["g"] * 1e-3, "state": args["state"].astype(dtype)}


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_a_fresh_16_bit_state_gives_the_bits_of_zeros(backend, dtype):
    args = slow_steps(1, dtype)
    args["state"][0] = 0
    run_rule(tw.gdn_decode, args, backend, slots=[0])
    run_rule(tw.gdn_decode, args, backend, slots=[1], has_state=[False])
    assert same_bits(args["state"][0], args["state"][1])


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_drafts_may_overwrite_the_16_bit_state_that_they_start_from(backend, dtype):
    args, drafts = slow_steps(3, dtype), {"slots": [2], "checkpoints": [0, 1, 2]}
    args["state"][3] = args["state"][0]
    apart = args["state"].copy()
    run_rule(tw.gdn_decode, args, backend, **drafts, initial_slots=[0])
    run_rule(tw.gdn_decode, args | {"state": apart}, backend, **drafts, initial_slots=[3])
    assert same_bits(args["state"], apart)


@pytest.mark.parametrize("op", [tw.gdn_prefill, tw.gdn_decode], ids=["prefill", "decode"])
def test_float16s_denormals_decay(backend, op):
    args = inputs(1, heads=(1, 2), dims=(64, 64))
    args["g"][:], args["beta"][:] = -2e-3, 0
    state = (args.pop("state") * 1e-5).astype(np.float16)
    start, mirror = wide(state), Mirror(backend)
    args = {name: mirror(x) if isinstance(x, np.ndarray) else x for name, x in args.items()}
    step = op.bind(**args, state=mirror(state), context=backend)
    for _ in range(500):
        step()
    mirror.fetch(state)
    assert abs((wide(state) * start).sum() / (start * start).sum() - np.exp(-1)) < 0.01


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("op", [tw.gdn_prefill, tw.gdn_decode], ids=["prefill", "decode"])
def test_the_noise_does_not_carry_a_nan_away(backend, op, dtype, bits):
    for name in "k", "v", "g", "beta":
        args = inputs(1, heads=(1, 1), dtype=np.float32)
        args[name].view(np.uint32)[...] = bits
        args["state"] = args["state"].astype(dtype)
        run_rule(op, args, backend)
        assert np.isnan(wide(args["state"])).all()
