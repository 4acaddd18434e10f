"""What only the GPU's GDN ops have: segments, indices checked on the device, and graphs."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference import relative_error
from reference.mirror import Mirror
from tests.recurrent.batch_support import POOL, check_batched, random_batch
from tests.recurrent.support import call, check, inputs, run_rule, tokens_of
from tests.recurrent.test_gdn_layer import PER_TOKEN, advance, copied, layer, run_layer
from tests.recurrent.test_gdn_layer import check as check_layer
from tests.recurrent.test_gdn_numerics import BOUNDS, hard_case
from tests.recurrent.test_serving import check_rule
from tests.support import gpu_context, same_bits


@pytest.fixture(params=[None, "sm_80"], scope="module")
def gpu(request):
    return gpu_context(request.param)


@pytest.fixture
def torch(gpu):
    return sys.modules["torch"]


@pytest.mark.parametrize("name", BOUNDS)
def test_hard_cases_in_segments(gpu, name):
    """Padding makes the call long enough to be cut into segments of 256 tokens."""
    args, right_out, right_state = hard_case(name, 0)
    tokens = len(right_out)
    out, state = call(tokens_of(args, np.arange(4096) % tokens), gpu, cu_seqlens=[0, tokens])
    assert relative_error(out[:tokens], right_out) <= BOUNDS[name][0]
    assert relative_error(state, right_state) <= BOUNDS[name][1]


@pytest.mark.parametrize(
    ("tokens", "dims"), [(4099, (128, 128)), (4099, (40, 100)), (32768, (128, 32))]
)
def test_segments_drop_no_history(gpu, tokens, dims):
    """Nothing decays and few tokens write, so the initial state lasts to the end."""
    args = inputs(tokens, (1, 2), dims)
    args["g"][:] = 0
    args["beta"][np.arange(tokens) % (tokens // 20) != 0] = 0
    first = args["state"].copy()
    check(args, gpu)
    assert relative_error(args["state"], first) < 0.8


@pytest.mark.parametrize("seed", range(12))
def test_segments_in_random_batches(gpu, seed):
    rng, tokens, batch = np.random.default_rng(seed), 0, {"slots": []}
    while len(batch["slots"]) < 2 or tokens < 2048 * len(batch["slots"]):
        tokens, batch = random_batch(rng, rng.choice([3072, 3073, 4200]))
    heads, dims = (1, rng.choice([1, 3])), (rng.choice([20, 128]), rng.choice([24, 100]))
    if seed % 3 == 0:
        check_layer(layer(tokens, heads, dims, seed=seed), batch, gpu)
    else:
        args = inputs(tokens, heads, dims, pool=POOL, seed=seed)
        args["g"] /= 20
        check_rule(tw.gdn_prefill, args, tokens, batch, gpu)


def test_checkpoints_at_the_ends_of_segments(gpu):
    marks = np.full(2048, -1)
    marks[[0, 254, 255, 256, 511, 1791, 2047]] = range(1, 8)
    args = inputs(2048, (1, 1), pool=8)
    args["g"] /= 20
    batch = {"cu_seqlens": [0, 2048], "slots": [0], "checkpoints": marks}
    check_rule(tw.gdn_prefill, args, 2048, batch, gpu)


def test_many_sequences_in_a_large_pool(gpu):
    rng, count, pool = np.random.default_rng(0), 1100, 20000
    bounds = np.cumsum([0, *rng.choice([0, 1, 2, 40], count, p=[0.2, 0.5, 0.28, 0.02])])
    args = inputs(bounds[-1], (1, 1), (16, 8), pool=pool)
    args |= {"cu_seqlens": bounds, "slots": rng.permutation(pool)[:count]}
    check(args, gpu)
    args["slots"][[17, 1090]] = pool - 1
    with pytest.raises(ValueError, match=r"^slots: .* in sequences (17 and 1090|1090 and 17)"):
        call(args | {"cu_seqlens": np.arange(count + 1)}, gpu)


def test_a_large_decode_batch_with_bfloat16_states(gpu):
    """With so many heads, one block runs both strips of a head."""
    count = 600
    args = inputs(count, (1, 3), (16, 72), pool=count)
    args["state"] = args["state"].astype(bfloat16)
    slots = np.random.default_rng(0).permutation(count)
    check(args | {"cu_seqlens": np.arange(count + 1), "slots": slots}, gpu)


def refusal(args, batch, context):
    """The argument that is blamed, if any."""
    own, out = copied(args), np.ones_like(args["z"])
    try:
        run_layer(own, context, **batch, out=out)
    except ValueError as problem:
        assert all(same_bits(own[name], args[name]) for name in ("conv_state", "state"))
        assert (out == 1).all()
        return str(problem).partition(":")[0]
    return None


@pytest.mark.parametrize("longest", [1, 40])
def test_a_spoilt_batch_is_refused_as_on_the_cpu(gpu, longest):
    rng, blamed = np.random.default_rng(longest), set()
    for _ in range(150):
        tokens, batch = random_batch(rng, longest)
        arrays = [x for x in batch.values() if np.ndim(x) and x.size and x.dtype != bool]
        spoilt = arrays[rng.integers(len(arrays))]
        wild = [-(2**63), -(2**31), -2, tokens + 1, POOL, 2**31, 2**32 + 1, 2**63 - 1]
        spoilt.flat[rng.integers(spoilt.size)] = rng.choice(rng.choice([wild, range(8)]))
        args = layer(tokens, (1, 1), (16, 8))
        name = refusal(args, batch, gpu)
        assert bool(name) == bool(refusal(args, batch, tw.default_context()))
        blamed.add(name)
    assert blamed == {None, "cu_seqlens", "slots", "initial_slots", "accepted", "checkpoints"}


def test_the_first_refusal_is_kept_until_it_is_asked_for(gpu):
    mirror = Mirror(gpu)
    args = {name: mirror(x) for name, x in inputs(2, pool=2).items()}
    for slots in [0, 1], [0, 7], [8, 1], [1, 0]:
        tw.gdn_decode(**args, slots=slots, context=gpu)
    with pytest.raises(ValueError, match=r"^slots: .* got 7 at index 1"):
        tw.Context("cuda").check_batches()
    gpu.check_batches()


@pytest.mark.parametrize("prefill_on_gpu", [True, False])
def test_a_slot_moves_between_the_backends(gpu, prefill_on_gpu):
    first, second = (gpu, tw.default_context())[:: 1 if prefill_on_gpu else -1]
    args = layer(103, (1, 2), (128, 128), pool=3)
    right = advance(args, slice(None), args["conv_state"][1], args["state"][1])[0]

    def run(pools, rows, slot, context):
        tokens = {name: args[name][rows] for name in PER_TOKEN}
        return run_layer(pools | tokens, context, slots=[slot])

    run(args, slice(100), 1, first)
    other = layer(0, (1, 2), (128, 128), pool=3, seed=1)
    moved = args | {name: other[name] for name in ("conv_state", "state")}
    for name in "conv_state", "state":
        moved[name][2].view(np.uint8)[...] = args[name][1].view(np.uint8)
    for t in range(100, 103):
        assert relative_error(run(moved, slice(t, t + 1), 2, second), right[t]) < 1e-2


class CapturedLayer:
    """Captured with an empty batch, and without a call beforehand."""

    def __init__(self, torch, gpu, tokens, sequences, repeats=1, **options):
        self.args, self.mirror = layer(tokens, (1, 2), (32, 40)), Mirror(gpu)
        self.out = np.ones_like(self.args["z"])
        self.indices = {
            "cu_seqlens": torch.zeros(sequences + 1, dtype=torch.int32, device="cuda"),
            "slots": torch.zeros(sequences, dtype=torch.int32, device="cuda"),
            "initial_slots": torch.zeros(sequences, 2, dtype=torch.int32, device="cuda"),
            "accepted": torch.ones(sequences, dtype=torch.int32, device="cuda"),
        }
        placed = {name: self.mirror(x) for name, x in (self.args | {"out": self.out}).items()}
        self.call = tw.gdn_layer.bind(**placed, **self.indices, **options, context=gpu)
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph):
            for _ in range(repeats):
                self.call()

    def replay(self, batch):
        for name, tensor in self.indices.items():
            tensor.copy_(tensor.new_tensor(batch[name]))
        self.graph.replay()
        for array in self.out, self.args["conv_state"], self.args["state"]:
            self.mirror.fetch(array)
        return self.out


def batch_of(lengths, rng):
    slots = rng.permutation(range(1, POOL))[: len(lengths)]
    return {
        "cu_seqlens": np.cumsum([0, *lengths]),
        "slots": slots,
        "initial_slots": np.stack([slots, 0 * slots], 1),
        "accepted": rng.integers(1, 3, len(lengths)),
    }


@pytest.mark.parametrize("tokens", [4, 100, 8300])
def test_one_graph_replays_with_other_batches(torch, gpu, tokens):
    rng, captured = np.random.default_rng(0), CapturedLayer(torch, gpu, tokens, 4)
    args = captured.args
    pools = [args["conv_state"], args["state"]]
    for lengths in [1, 1, 1, 1], [0, tokens, 0, 0], [1, tokens // 2, 0, tokens // 4], [0] * 4:
        batch = batch_of(lengths, rng)
        check_batched(
            lambda batch=batch: captured.replay(batch),
            lambda *call: advance(args, *call),
            *(tokens, pools, batch, 1e-2),
        )
        gpu.check_batches()
        before = [array.copy() for array in (captured.out, *pools)]
        captured.replay(batch | {"slots": [1, 2, POOL, 3]})
        with pytest.raises(ValueError, match=r"^slots: expected one of"):
            gpu.check_batches()
        assert all(map(same_bits, (captured.out, *pools), before))


@pytest.mark.parametrize(
    ("tokens", "phase", "launches"),
    [(8, None, 2), (16, "decode", 2), (16, None, 6), (8, "prefill", 6), (2048 * 8, None, 8)],
)
def test_the_layer_decodes_in_two_launches(torch, gpu, tokens, phase, launches):
    """And segments, which take two more than prefill, begin at 2048 tokens a sequence."""
    captured, nodes = CapturedLayer(torch, gpu, tokens, 8, phase=phase), ctypes.c_size_t()
    handle = ctypes.c_void_p(captured.graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
    assert nodes.value == launches


@pytest.mark.parametrize("phase", ["decode", "prefill"])
@pytest.mark.parametrize("seed", range(4))
def test_any_batch_is_right_in_any_phase(gpu, phase, seed):
    tokens, batch = random_batch(np.random.default_rng(seed), 2 if seed % 2 else 40)
    args = layer(tokens, (1, 2), (16, 40), seed=seed)
    check_batched(
        lambda: run_layer(args, gpu, **batch, phase=phase),
        lambda *call: advance(args, *call),
        *(tokens, [args["conv_state"], args["state"]], batch, 1e-2),
    )


def test_a_capture_cannot_be_waited_for(torch, gpu):
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(ValueError, match=r"^stream: cannot be waited for"):
            gpu.check_batches()


def test_streams_share_a_context_and_the_pools(torch, gpu):
    args = layer(80)
    together, alone = ({name: Mirror(gpu)(x.copy()) for name, x in args.items()} for _ in range(2))

    def serve(pools, slot):
        with torch.cuda.stream(torch.cuda.Stream()):
            steps = [slice(30), *(slice(t, t + 1) for t in range(30, 80))]
            calls = (pools | {name: pools[name][rows] for name in PER_TOKEN} for rows in steps)
            return torch.cat([tw.gdn_layer(**x, slots=[slot], context=gpu) for x in calls]).cpu()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        outs = list(threads.map(lambda slot: serve(together, slot), range(8)))
    assert all(out.equal(serve(alone, slot)) for slot, out in enumerate(outs))


@pytest.mark.parametrize("lengths", [(1, 1), (1, 70), (4200, 3)])
def test_each_call_sees_what_the_last_one_wrote(torch, gpu, lengths):
    """Kernels start early, and the calls of a graph share their scratch."""
    batch = batch_of(lengths, np.random.default_rng(0)) | {"accepted": [1, 1]}
    singly, together = (CapturedLayer(torch, gpu, sum(lengths), 2, n) for n in (1, 4))
    for _ in range(4):
        singly.replay(batch)
    assert same_bits(together.replay(batch), singly.out)
    assert all(same_bits(together.args[n], singly.args[n]) for n in ("conv_state", "state"))


@pytest.mark.parametrize("op", [tw.gdn_prefill, tw.gdn_decode], ids=["prefill", "decode"])
def test_offsets_past_32_bits(torch, gpu, op):
    args = inputs(3, (1, 2), (128, 128)) | {"cu_seqlens": [0, 3]}
    placed = {name: Mirror(gpu)(x.copy() if hasattr(x, "shape") else x) for name, x in args.items()}
    right = run_rule(op, args, gpu)
    pool = torch.empty(65537, 2, 128, 128, device="cuda")
    far_v = torch.empty(3, 2**30, dtype=torch.bfloat16, device="cuda")[:, :256].view(3, 2, 128)
    pool[0], pool[-1], far_v[:] = 0, placed["state"][0], placed["v"]
    op(**placed | {"state": pool, "v": far_v}, slots=[65536], out=far_v, context=gpu)
    assert same_bits(far_v.float().cpu().numpy().astype(bfloat16), right) and not pool[0].any()
    assert same_bits(pool[-1].cpu().numpy(), args["state"][0])


@pytest.mark.parametrize("heads", [(2, 8), (16, 32)])
def test_real_shapes(gpu, heads):
    args = inputs(2080, heads, (128, 128))
    last = {name: args[name][:, -1:] for name in ("q", "k", "v", "g", "beta", "state")}
    for result, right in zip(call(args, gpu), reference.gdn_prefill(**args | last), strict=True):
        assert relative_error(result[:, -1:], right) < 6e-3
