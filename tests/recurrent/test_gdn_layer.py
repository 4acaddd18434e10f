"""The gated norm and the whole GDN layer."""

import ctypes
import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import reference
import tilewright as tw
from tests.recurrent.batch_support import FLOATS, POOL, check_batched, random_batch
from tests.support import guarded, is_gpu, needs, on, same_bits, scattered, untouched_around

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


def run_layer(args, context, **options):
    out = np.full((len(args["qkv"]), args["state"][0, ..., 0].size), np.nan, args["qkv"].dtype)
    return on(context, tw.gdn_layer, **args, **{"out": out} | options)


def check(args, batch, context, precise=False):
    allowed = args["qkv"].dtype == bfloat16 or "bfloat16" in context.info.round_activations
    rounded = allowed and not precise
    return check_batched(
        lambda: run_layer(args, context, **batch, precise=precise),
        lambda *call: advance(args, *call),
        len(args["qkv"]),
        [args["conv_state"], args["state"]],
        batch,
        1e-2 if rounded else 2e-5,
    )


def copied(args):
    return args | {name: args[name].copy() for name in ("conv_state", "state")}


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("pairing", ["grouped", "tiled"])
def test_an_output_by_key_head(backend, tokens, pairing):
    """It is stored in the order of the other pairing."""
    args = layer(tokens, heads=(2, 6), pool=1) | {"pairing": pairing}
    right = advance(args, slice(None), args["conv_state"][0].copy(), args["state"][0].copy())[0]
    if pairing == "grouped":
        right = right.reshape(tokens, 2, 3, 32)
        out = np.full((tokens, 3, 2, 32), np.nan, np.float32).swapaxes(1, 2)
    else:
        right = right.reshape(tokens, 3, 2, 32).swapaxes(1, 2)
        out = np.full((tokens, 2, 3, 32), np.nan, np.float32)
    got = run_layer(args, backend, out=out, precise=True)
    np.testing.assert_allclose(got, right, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match=r"out: expected .* 2 x 3 heads, got 3 x 2"):
        run_layer(args, backend, out=out.swapaxes(1, 2))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("gated", [False, True])
def test_the_norm(backend, seed, gated):
    rng = np.random.default_rng(seed)
    shape = *rng.integers(1, 6, rng.integers(4)), rng.choice([1, 31, 128, 200, 5000])

    def random(shape, size=1):
        dtype = FLOATS[rng.integers(3) if seed % 2 else seed // 2 % 3]
        array = (size * rng.standard_normal(shape)).astype(dtype)
        return scattered(array, rng) if seed % 4 == 1 else guarded(array, "end")

    x, gate, weight = random(shape), random(shape, 5), random(shape[-1])
    options = {"eps": rng.choice([1e-6, 0.5])}
    if gated:
        op, args = "gated_rmsnorm", (x, gate, weight)
        options["activation"] = rng.choice(["silu", "sigmoid"])
    else:
        op, args = "rmsnorm", (x, weight)
        options["weight_offset"] = rng.choice([0.0, 1.0, -3.0])
    right = getattr(reference, op)(*args, **options)
    out = on(backend, getattr(tw, op), *args, **options, out=x)
    limits = finfo(out.dtype)
    tolerance = {"rtol": float(limits.eps) / 2 + 5e-6, "atol": float(limits.smallest_subnormal)}
    np.testing.assert_allclose(reference.wide(out), right, **tolerance)
    assert seed % 4 != 1 or untouched_around(out)


def test_the_norm_of_zeros_and_extreme_gates(backend):
    x, gate = np.ones((2, 4), np.float32), np.float32([[-1e30, -200, 200, 1e30]] * 2)
    x[0] = 0
    out = on(backend, tw.gated_rmsnorm, x, gate, x[1], out=np.empty_like(x))
    np.testing.assert_allclose(out, [[0] * 4, [0, 0, 200, 1e30]], rtol=2e-6)


@pytest.mark.parametrize("seed", range(24))
def test_random_mixed_batches(backend, seed):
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
    check(args, batch, backend, precise=seed % 5 == 0)


@pytest.mark.parametrize("dims", [(128, 128), (96, 192), (256, 256)])
def test_real_head_sizes(backend, dims):
    batch = {"cu_seqlens": [0, 1, 141, 143], "slots": [2, 0, 1]}
    check(layer(143, (1, 2), dims, pool=3, length=4), batch, backend)


def test_the_interleaved_projections_of_qwen3_next(backend):
    args = layer(40, (2, 6), (16, 24))
    q, k, v = np.split(args["qkv"], [32, 64], 1)

    def interleave(*parts):
        return np.concatenate([part.reshape(40, 2, -1) for part in parts], 2).reshape(40, -1)

    packed = copied(args) | {"z": None, "a": None}
    packed |= {"qkv": interleave(q, k, v, args["z"]), "b": interleave(args["b"], args["a"])}
    plain, other = (run_layer(x, backend, cu_seqlens=[0, 1, 40]) for x in (args, packed))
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
        (lambda a: {"phase": "draft"}, "phase: expected None or 'decode' or"),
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


@pytest.mark.parametrize(
    ("drafts", "threads"), [(4, 1), (9, 1), pytest.param(260, 3, marks=needs("openmp"))]
)
def test_drafts_give_the_bits_of_decoding_one_by_one(backend, drafts, threads):
    """Beside a prompt that is shorter or longer, and before padding that is the longest."""
    context = backend if is_gpu(backend) else tw.Context(isa=backend.info.isa, threads=threads)
    prompt = 8
    args = layer(2 * (drafts + prompt) + 1, (1, 2), (16, 40), pool=drafts + 1)
    alone = copied(args)

    def advance_alone(rows, slot):
        tokens = {name: args[name][rows] for name in PER_TOKEN}
        return run_layer(alone | tokens, context, slots=[slot])

    marks = np.full(len(args["qkv"]), -1)
    marks[:drafts] = range(drafts)
    batch = {"cu_seqlens": [0, drafts, drafts + prompt], "slots": [drafts - 1, drafts]}
    out = run_layer(args, context, **batch, checkpoints=marks)
    for t in range(drafts):
        assert same_bits(out[t : t + 1], advance_alone(slice(t, t + 1), drafts - 1))
        assert all(same_bits(args[n][t], alone[n][drafts - 1]) for n in ("conv_state", "state"))
    rows = slice(drafts, drafts + prompt)
    assert same_bits(out[rows], advance_alone(rows, drafts)) and not out[rows.stop :].any()


class Mallinfo(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in names.split())


def allocated_bytes():
    """What malloc has handed out, plus Python's small objects at their largest size. The resident
    size would also move when the system pages a library in, or merges pages into a huge one."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    info = mallinfo()
    return info.uordblks + info.hblkhd + 512 * sys.getallocatedblocks()


@pytest.mark.long
def test_a_million_decode_steps_neither_grow_nor_drift():
    """4 requests go round a cycle of 8 steps, each with another batch, and 1 in 50 unbound. Keys
    hardly write to the second head and it hardly decays, so it remembers thousands of steps.

    A cycle is an affine map of the state, so float64 reaches any step by powers of a matrix."""
    rng, context = np.random.default_rng(0), tw.Context(threads=1)
    args = layer(8 * 4, (1, 2), (16, 16), np.float32, pool=4)
    args["a_log"][:], args["b"][:, 1] = (-3, -8), -5
    steps = []
    for i in range(8):
        size = rng.integers(2, 5)
        slots = np.where(rng.random(size) < 0.8, rng.permutation(4)[:size], -1)
        tokens = {name: args[name][i::8][:size] for name in PER_TOKEN}
        steps.append(args | tokens | {"cu_seqlens": np.arange(size + 1), "slots": slots})
    bound = [tw.gdn_layer.bind(**step, context=context) for step in steps]
    unbound = [functools.partial(tw.gdn_layer, **step, context=context) for step in steps]

    def cycle(window, state):
        for step in steps:
            inputs = {name: step[name] for name in args}
            for i in np.flatnonzero(step["slots"] == 1):
                _, window, state = advance(inputs, slice(i, i + 1), window, state)
        return window, state

    # The window repeats from then on, and each row s of a state becomes s A + B.
    window, state = cycle(*cycle(*cycle(args["conv_state"][1], args["state"][1])))
    offset = cycle(window, np.zeros_like(state))[1]
    linear = cycle(window, np.stack([np.eye(16)] * 2))[1] - offset
    one = np.block([[linear, np.zeros_like(linear)], [offset, np.stack([np.eye(16)] * 2)]])
    start = np.concatenate([state, np.stack([np.eye(16)] * 2)], -1)

    errors, held, allocated = [], [], []
    for cycles in range(1, 125_001):
        for call in bound if cycles % 50 else unbound:
            call()
        if cycles % 12_500 == 0:
            right = (start @ np.linalg.matrix_power(one, cycles - 3))[..., :16]
            errors.append(list(map(reference.relative_error, args["state"][1], right)))
            held.append(context.info.scratch_bytes)
            allocated.append(allocated_bytes())
    assert (np.max(errors, 0) < [1e-5, 1e-4]).all() and len(set(held)) == 1
    assert (errors[-1] <= 1.1 * np.array(errors[0])).all()
    assert allocated[-1] - allocated[0] < 1 << 20  # A byte for each step.
