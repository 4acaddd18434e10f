"""The gated norm and the whole GDN layer."""

import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import tilewright as tw

from . import reference
from .batch_support import FLOATS, POOL, check_batched, random_batch
from .support import guarded, needs, same_bits, scattered, untouched_around

PER_TOKEN = ("qkv", "z", "b", "a")


def layer(tokens, heads=(2, 4), dims=(32, 32), dtype=bfloat16, pool=POOL, length=3, seed=0):
    rng = np.random.default_rng(seed)
    values = heads[1] * dims[1]
    channels = 2 * heads[0] * dims[0] + values
    shapes = {
        "qkv": (tokens, channels),
        "z": (tokens, values),
        "b": (tokens, heads[1]),
        "a": (tokens, heads[1]),
        "conv_state": (pool, channels, length),
        "conv_weight": (channels, 4),
        "dt_bias": heads[1],
        "norm_weight": dims[1],
    }
    args = {
        name: rng.standard_normal(shape, np.float32).astype(dtype) for name, shape in shapes.items()
    }
    state = rng.standard_normal((pool, heads[1], dims[1], dims[0]), np.float32)
    return args | {"state": state, "a_log": rng.uniform(-4, 1, heads[1]).astype(np.float32)}


def advance(args, rows, window, state):
    rest = {name: x for name, x in args.items() if name not in (*PER_TOKEN, "conv_state", "state")}
    return reference.gdn_layer(*(args[name][rows] for name in PER_TOKEN), window, state, **rest)


def check(args, batch, context, precise=False):
    rounded = args["qkv"].dtype == bfloat16 and not precise
    return check_batched(
        lambda: tw.gdn_layer(**args, **batch, precise=precise, context=context),
        lambda *call: advance(args, *call),
        len(args["qkv"]),
        [args["conv_state"], args["state"]],
        batch,
        1e-2 if rounded else 2e-5,
    )


def copied(args):
    return args | {name: args[name].copy() for name in ("conv_state", "state")}


@pytest.mark.parametrize("seed", range(24))
def test_the_norm(context, seed):
    rng = np.random.default_rng(seed)
    shape = *rng.integers(1, 6, rng.integers(4)), rng.choice([1, 31, 128, 200, 5000])

    def random(shape, size=1):
        dtype = FLOATS[rng.integers(3) if seed % 2 else seed // 2 % 3]
        array = (size * rng.standard_normal(shape)).astype(dtype)
        return scattered(array, rng) if seed % 4 == 1 else guarded(array, "end")

    x, gate, weight = random(shape), random(shape, 5), random(shape[-1])
    options = {"eps": rng.choice([1e-6, 0.5]), "activation": rng.choice(["silu", "sigmoid"])}
    right = reference.gated_rmsnorm(x, gate, weight, **options)
    out = tw.gated_rmsnorm(x, gate, weight, **options, out=x, context=context)
    limits = finfo(out.dtype)
    tolerance = {"rtol": float(limits.eps) / 2 + 5e-6, "atol": float(limits.smallest_subnormal)}
    np.testing.assert_allclose(reference.wide(out), right, **tolerance)
    assert seed % 4 != 1 or untouched_around(out)


def test_the_norm_of_zeros_and_extreme_gates(context):
    x, gate = np.ones((2, 4), np.float32), np.float32([[-1e30, -200, 200, 1e30]] * 2)
    x[0] = 0
    out = tw.gated_rmsnorm(x, gate, x[1], context=context)
    np.testing.assert_allclose(out, [[0] * 4, [0, 0, 200, 1e30]], rtol=2e-6)


@pytest.mark.parametrize("seed", range(24))
def test_random_mixed_batches(context, seed):
    rng = np.random.default_rng(seed)
    tokens, batch = random_batch(rng, 140)
    heads, dims = (2, 2 * rng.choice([1, 2, 5])), (rng.choice([20, 32]), rng.choice([24, 32, 160]))
    args = layer(tokens, heads, dims, FLOATS[seed % 3], length=rng.choice([3, 4, 6]), seed=seed)
    if seed % 2:
        args["conv_bias"] = args["conv_weight"][:, 1]
        args = {name: scattered(x, rng) for name, x in args.items()}
    if seed % 4 == 0:
        args |= {
            "pairing": "tiled",
            "activation": "sigmoid",
            "eps": 0.1,
            "negative_eigenvalues": True,
        }
    check(args, batch, context, precise=seed % 5 == 0)


@pytest.mark.parametrize("dims", [(128, 128), (96, 192), (256, 256)])
def test_real_head_sizes(context, dims):
    batch = {"cu_seqlens": [0, 1, 141, 143], "slots": [2, 0, 1]}
    check(layer(143, (1, 2), dims, pool=3, length=4), batch, context)


def test_the_interleaved_projections_of_qwen3_next(context):
    args = layer(40, (2, 6), (16, 24))
    q, k, v = np.split(args["qkv"], [32, 64], 1)

    def interleave(*parts):
        return np.concatenate([part.reshape(40, 2, -1) for part in parts], 2).reshape(40, -1)

    packed = copied(args) | {"z": None, "a": None}
    packed |= {"qkv": interleave(q, k, v, args["z"]), "b": interleave(args["b"], args["a"])}
    plain, other = (
        tw.gdn_layer(**x, cu_seqlens=[0, 1, 40], context=context) for x in (args, packed)
    )
    assert same_bits(plain, other)
    assert all(same_bits(args[name], packed[name]) for name in ("conv_state", "state"))


@needs("openmp")
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("heads", [(1, 1), (1, 4), (3, 6)])
def test_the_thread_count_changes_no_bit(isa, heads, dtype):
    """With many threads, heads are split and the norm runs in a second pass."""
    args, results = layer(603, heads, (16, 128), dtype, pool=3), []
    for threads in 1, 3, 16:
        own, context = copied(args), tw.Context(isa=isa, threads=threads)
        out = tw.gdn_layer(**own, cu_seqlens=[0, 2, 602, 603], context=context)
        results.append((out, own["conv_state"], own["state"]))
    assert all(map(same_bits, results[0] * 2, results[1] + results[2]))


def test_request_threads_share_a_context_and_the_pools():
    args, context = layer(80), tw.Context()
    alone = copied(args)

    def serve(pools, slot):
        steps = [slice(30), *(slice(t, t + 1) for t in range(30, 80))]
        calls = (pools | {name: args[name][rows] for name in PER_TOKEN} for rows in steps)
        return np.concatenate([tw.gdn_layer(**x, slots=[slot], context=context) for x in calls])

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(serve, itertools.repeat(args), range(8)))
    assert all(same_bits(out, serve(alone, slot)) for slot, out in enumerate(together))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"z": None}, r"qkv: expected shape \[T, C \+ Hv V\] without z"),
        (lambda a: {"a": None}, r"b: expected shape \[T, 2 Hv\] without a"),
        (lambda a: {"conv_state": a["conv_state"][:3]}, "conv_state: expected shape"),
        (lambda a: {"conv_state": a["conv_state"][..., :2]}, "conv_state: expected L from 3"),
        (lambda a: {"state": a["state"][..., :30]}, "conv_weight: expected C = 2 Hk K"),
        (lambda a: {"state": a["state"][0]}, "state: expected shape"),
        (lambda a: {"norm_weight": a["a_log"]}, "norm_weight: expected shape"),
        (lambda a: {"a_log": None}, "a_log: expected dtype"),
        (lambda a: {"out": a["z"]}, "out: is written, but its memory overlaps z"),
        (lambda a: {"eps": -1.0}, "eps: expected a positive number"),
        (lambda a: {"slots": [POOL]}, "slots: expected one of"),
    ],
)
def test_refused_calls_write_nothing(change, message):
    args = layer(3)
    before = copied(args)
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.gdn_layer(**args | change(args))
    assert all(same_bits(args[name], before[name]) for name in ("conv_state", "state"))


def test_a_million_decode_steps_neither_grow_nor_drift():
    """4 requests go round a cycle of 8 steps, each with another batch. Decays let the start be
    forgotten, so float64 needs only the last cycles to find the state that they must reach."""
    rng, context = np.random.default_rng(0), tw.Context(threads=1)
    args = layer(8 * 4, (1, 1), (16, 16), np.float32, pool=4)
    args["a_log"][:] = -3
    batches = [np.where(rng.random(4) < 0.7, rng.permutation(4), -1) for _ in range(8)]
    steps = [args | {name: args[name][i::8] for name in PER_TOKEN} for i in range(8)]
    calls = [
        tw.gdn_layer.bind(**step, cu_seqlens=np.arange(5), slots=slots, context=context)
        for step, slots in zip(steps, batches, strict=True)
    ]
    visits = [
        (step, slice(i, i + 1))
        for step, slots in zip(steps, batches, strict=True)
        for i in np.flatnonzero(slots == 1)
    ]
    states = args["conv_state"][1], args["state"][1]
    for step, rows in visits * 150:
        _, *states = advance(step, rows, *states)

    errors, held, resident = [], [], []
    for _ in range(10):
        for _ in range(100_000 // len(calls)):
            for call in calls:
                call()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
        errors.append(reference.relative_error(args["state"][1], states[1]))
        held.append(context.info.scratch_bytes)
    assert max(errors) < 1e-5 and len(set(held)) == 1
    assert resident[-1] - resident[0] < 1 << 20  # A byte for each step.
