"""tw.linear, tw.glu and the grouped tw.moe on a GPU, as each architecture would launch them."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference.mirror import Mirror
from reference.weights import (
    ALL_FORMATS,
    FUSED_FORMATS,
    GGUF,
    INTEGER_FORMATS,
    K_MULTIPLE,
    PLAIN,
    UNPACKED_FORMATS,
    every_code,
    random_weights,
)
from tests.gemm.support import FLOATS, check_glu, check_linear, matrix, tokens
from tests.gemm.test_linear import GATINGS, every_format
from tests.moe import support as moe_support
from tests.support import gpu_context, on, same_bits, scattered, untouched_around

TENSOR_KERNELS = ["gemv", "tiles", "split_k"]
streamed_formats = pytest.mark.parametrize("format", [*FUSED_FORMATS, *UNPACKED_FORMATS])
# Those with a main loop of their own, and some that share one.
INTEGERS = [*(format for format in GGUF if format in FUSED_FORMATS), "q5_1", "iq2_xs", "int4"]


@pytest.fixture(params=[None, "sm_80", "sm_120"], scope="module")
def gpu(request):
    return gpu_context(request.param)


def own_dtype(format):
    return PLAIN.get(format, bfloat16)


def choice(gpu, x, *matrices, **options):
    mirror = Mirror(gpu)
    handles = [part and part.placed(mirror).weights() for part in matrices]
    op = tw.linear if len(handles) == 1 else tw.glu
    return tw.explain(op.bind(mirror(x), *handles, context=gpu, **options))


@streamed_formats
def test_weights_are_rounded_once(gpu, format):
    stored, dtype = every_code(format), own_dtype(format)
    exact = stored.values().T
    identity, mirror = np.eye(len(exact), dtype=dtype), Mirror(gpu)
    weights = stored.placed(mirror).weights()
    # An offset that is taken out in float32 may move a GGUF weight across a tie.
    slack = 2.0**-16 * np.abs(exact).reshape(-1, 32, exact.shape[1]).max(1).repeat(32, 0)
    bound = 2.0**-8 * np.abs(exact) + slack if format in INTEGER_FORMATS else 2.0**-126
    for kernel in TENSOR_KERNELS:
        out = on(gpu, tw.linear, identity, weights, out=np.zeros(exact.shape, "f"), kernel=kernel)
        assert (np.abs(out - exact) <= bound).all(), kernel


@every_format
def test_the_general_kernel_decodes_exactly(gpu, format):
    stored, mirror = every_code(format), Mirror(gpu)
    expected, weights = stored.values().T, stored.placed(mirror).weights()
    identity, out = np.eye(len(expected), dtype=np.float32), np.zeros(expected.shape, "f")
    np.testing.assert_array_equal(
        on(gpu, tw.linear, identity, weights, out=out, kernel="general"), expected
    )


@streamed_formats
@pytest.mark.parametrize("kernel", TENSOR_KERNELS)
def test_edge_sizes(gpu, format, kernel):
    step = max(K_MULTIPLE[format], {"mxfp8": 128, "mxfp4": 128, "nvfp4": 64}.get(format, 16))
    for count, rows, columns in [
        (1, 1, 1),
        (7, 9, 300),
        (9, 130, 700),
        (33, 64, 1800),
        (257, 17, 520),
    ]:
        columns = -(-columns // step) * step
        x, stored = tokens(count, columns, own_dtype(format)), matrix(format, rows, columns)
        check_linear(gpu, x, stored, bias=tokens(1, rows)[0], kernel=kernel)
        check_glu(gpu, x, stored, matrix(format, rows, columns, seed=1), kernel=kernel)


@pytest.mark.parametrize("format", ["bf16", "fp16", "block_fp8", "nvfp4", *INTEGERS])
@pytest.mark.parametrize(
    ("count", "rows"),
    [(3, 30000), (3, 40000), (30, 40000), (60, 40000), (120, 20000), (1000, 9000)],
)
def test_many_tiles_for_each_block(gpu, format, count, rows):
    """Each count takes another size of tile, and the least the GEMV."""
    x, mirror = tokens(count, 512, own_dtype(format)), Mirror(gpu)
    pair, repeats = [matrix(format, 128, 512, seed=seed) for seed in range(2)], rows // 128
    tall = [m.placed(lambda a: mirror(np.tile(a, (repeats, 1)) if a.ndim else a)) for m in pair]
    out = np.full((count, repeats * 128), np.nan, np.float32)
    kernel = "tiles" if count > 8 else "gemv"
    on(gpu, tw.glu, x, *(m.weights() for m in tall), out=out, kernel=kernel)
    expected = check_glu(gpu, x, *pair, kernel=kernel)
    np.testing.assert_allclose(out, np.tile(expected, repeats), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format", ["bf16", "int8", "block_fp8", "q6_k", "q3_k"])
def test_the_last_rows_are_split_along_k(gpu, format):
    """Their scales, bias and outputs must all start at the right row."""
    rng, count, columns = np.random.default_rng(0), 1024, 8192 if format == "bf16" else 2048
    x = tokens(count, columns, own_dtype(format))
    gate, up = (random_weights(rng, format, (2216, columns)) for _ in range(2))
    assert "the last rows" in choice(gpu, x, gate, up, kernel="tiles").reason
    check_glu(gpu, x, gate, up, out=np.zeros((count, 2216), bfloat16), kernel="tiles")
    tall = random_weights(rng, format, (4432, columns))
    check_linear(gpu, x, tall, bias=tokens(1, 4432)[0], kernel="tiles")


def test_replays_finish_their_own_sums_of_the_last_rows(gpu):
    """The calls share their scratch, so the sums and flags of the one before are always there."""
    torch, mirror = pytest.importorskip("torch"), Mirror(gpu)
    stored, inputs = matrix("int8", 4432, 2048), mirror(tokens(3 * 1024, 2048)).chunk(3)
    assert "the last rows" in choice(gpu, tokens(1024, 2048), stored, None, kernel="tiles").reason
    weights, x = stored.placed(mirror).weights(), torch.empty_like(inputs[0])

    def glu(x):
        return tw.glu(x, weights, None, kernel="tiles", context=gpu)

    rights = [glu(own).cpu() for own in inputs]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = glu(x), glu(inputs[2])
    for turn in range(30):
        x.copy_(inputs[turn % 2])
        graph.replay()
        assert outs[0].cpu().equal(rights[turn % 2]) and outs[1].cpu().equal(rights[2])


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4", *INTEGERS])
@pytest.mark.parametrize(
    ("count", "kernel"), [(8, "gemv"), *((n, "tiles") for n in (32, 128, 512, 700, 1024))]
)
def test_the_bits_repeat_on_a_full_gpu(gpu, format, count, kernel):
    """A race in the pipelines gives a few wrong rows in some runs. Two inputs show stale sums."""
    torch, mirror = pytest.importorskip("torch"), Mirror(gpu)
    weights = matrix(format, 128, 2048).placed(lambda a: mirror(np.tile(a, (272, 1)))).weights()
    inputs = mirror(tokens(2 * count, 2048)).chunk(2)
    dtype = torch.float32 if count == 700 else torch.bfloat16  # Which dense tiles do not write.
    outs = [
        tw.glu(
            x,
            weights,
            None,
            out=x.new_empty(count, 136 * 128, dtype=dtype),
            kernel=kernel,
            context=gpu,
        )
        for x in inputs * 25
    ]
    assert all(map(torch.equal, outs, outs[2:]))
    repeats = torch.stack(outs[:2]).float().unflatten(-1, (-1, 128))
    torch.testing.assert_close(repeats[:, :, -1], repeats[:, :, 0], rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("count", [5, 50, 100, 300])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_16_bit_results_stay_within_out(gpu, count, dtype):
    """Rows of whole octets leave through shared memory."""
    for rows, op, matrices in [(200, check_linear, 1), (72, check_glu, 2)]:
        around = np.full((count + 1, rows + 16), np.nan, dtype)
        parts = [matrix("q4_k", rows, 256, seed) for seed in range(matrices)]
        op(gpu, tokens(count, 256), *parts, out=around[:-1, 8:-8], kernel="tiles")
        assert np.isnan(around).sum() == around.size - count * rows


@every_format
def test_every_dtype_on_the_chosen_kernel(gpu, format):
    gate, up = matrix(format, 40, 768), matrix(format, 40, 768, seed=1)
    for dtype, count, precise in itertools.product(FLOATS, [3, 70], [False, True]):
        x = tokens(count, 768, dtype)
        for out_dtype in dtype, FLOATS[count % 3]:
            out, bias = np.zeros((count, 40), out_dtype), tokens(1, 40, dtype)[0]
            check_linear(gpu, x, gate, bias=bias, precise=precise, out=out)
        check_glu(gpu, x, gate, up, precise=precise)


@pytest.mark.parametrize("gating", GATINGS, ids=str)
def test_activations_and_clamps(gpu, gating):
    x, fused = tokens(6, 512) * bfloat16(6), matrix("bf16", 70, 512)
    for kernel in [*TENSOR_KERNELS, "general", "library"]:
        check_glu(gpu, x, fused, None, gating=gating, kernel=kernel)


@pytest.mark.parametrize("formats", ["q4_k q5_k", "q8_0 fp32", "bf16 q4_k", "fp16 block_fp8"])
def test_gate_and_up_in_different_formats(gpu, formats):
    gate, up = (matrix(format, 41, 2048) for format in formats.split())
    for dtype, count in itertools.product(FLOATS, [2, 50]):
        check_glu(gpu, tokens(count, 2048, dtype), gate, up)


@pytest.mark.parametrize("kernel", TENSOR_KERNELS)
def test_formats_whose_steps_differ(gpu, kernel):
    for formats in itertools.permutations(["bf16", "q8_0", "q4_k"], 2):
        gate, up = (matrix(format, 41, 2048) for format in formats)
        check_glu(gpu, tokens(50, 2048), gate, up, kernel=kernel)


@pytest.mark.parametrize("columns", [64, 128, 192, 256])
def test_many_short_tiles(gpu, columns):
    """The K loop is no longer than the pipelines, so warpgroups can be whole tiles apart."""
    check_glu(gpu, tokens(1025, columns), matrix("bf16", 12000, columns), None, kernel="tiles")


@pytest.mark.parametrize("format", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("count", "columns", "rows", "tile"),
    [
        (250, 64, 11600, 128),
        (250, 520, 5800, 128),
        (1000, 136, 11592, 256),
        (4090, 200, 2904, 256),
        (380, 520, 5800, 128),
    ],
)
def test_dense_tiles(format, count, columns, rows, tile):
    """Edges are ragged, some tiles are shorter than the pipeline, and some lie past the tokens."""
    gpu = gpu_context()
    if (
        gpu.info.isa != "sm_90"
        or sys.modules["torch"].cuda.get_device_properties(0).multi_processor_count != 132
    ):
        pytest.skip("these shapes suit a Hopper with 132 multiprocessors")
    x = tokens(count, columns, own_dtype(format))
    gate, up = (matrix(format, rows, columns, seed) for seed in range(2))
    reason = choice(gpu, x, gate, up, kernel="tiles").reason
    assert f"{tile} tokens at a time on wgmma, in dense tiles" in reason
    around = np.full((count + 1, rows + 16), np.nan, FLOATS[1 + (columns > 150)])
    gating = GATINGS[columns // 64 % len(GATINGS)]
    check_glu(gpu, x, gate, up, out=around[:-1, 8:-8], gating=gating, kernel="tiles")
    assert np.isnan(around).sum() == around.size - count * rows


def test_a_thread_that_has_never_used_cuda(gpu):
    mirror = Mirror(gpu)
    x, weights = mirror(tokens(256, 128)), matrix("bf16", 512, 128).placed(mirror).weights()
    right = tw.glu(x, weights, None, kernel="tiles", context=gpu)
    call = tw.glu.bind(x, weights, None, out=right * 0, kernel="tiles", context=gpu)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call).result().equal(right)


@pytest.mark.parametrize("format", ["bf16", "block_fp8", "mxfp4", "nvfp4", *INTEGERS])
def test_a_rows_neighbours_do_not_reach_it(gpu, format):
    """Rows end inside a K tile, and what follows them and the tokens is NaN."""
    columns = 256 if K_MULTIPLE[format] == 256 else 160

    def padded(array):
        if array.ndim < 2:
            return array
        wide = np.full((len(array), array.nbytes // len(array) // 16 * 16 + 32), 0xFF, np.uint8)
        inner = wide.view(array.dtype)[:, : array.shape[1]]
        inner[...] = array
        return inner

    for kernel in TENSOR_KERNELS:
        check_glu(
            gpu, tokens(5, columns), matrix(format, 38, columns), None, lay=padded, kernel=kernel
        )


@pytest.mark.parametrize("seed", range(len(ALL_FORMATS) + 9))
def test_random_shapes_formats_and_layouts(gpu, seed):
    rng = np.random.default_rng(seed)
    format, (count, rows, columns) = (
        ALL_FORMATS[seed % len(ALL_FORMATS)],
        rng.integers(1, [70, 70, 900]),
    )
    columns = -(-columns // K_MULTIPLE[format]) * K_MULTIPLE[format]
    gate, up = (random_weights(rng, format, (rows, columns)) for _ in range(2))

    def lay(array):
        return scattered(array, rng, for_torch=True) if array.ndim else array

    x = lay(tokens(count, columns, own_dtype(format)))
    outs = [lay(np.zeros((count, rows), FLOATS[i])) for i in rng.integers(3, size=2)]
    options = {"lay": lay} if seed % 2 else {}
    check_linear(gpu, x, gate, bias=lay(tokens(1, rows)[0]), out=outs[0], **options)
    check_glu(gpu, x, gate, up, out=outs[1], **options)
    assert all(map(untouched_around, outs))


@pytest.mark.parametrize("kernel", [*TENSOR_KERNELS, "general", "library"])
def test_more_tokens_than_a_pass(gpu, kernel):
    check_glu(gpu, tokens(4200, 64), matrix("bf16", 16, 64), None, kernel=kernel)


def test_tf32_only_on_request(gpu):
    x, stored, mirror = tokens(256, 256, np.float32), matrix("fp32", 256, 256), Mirror(gpu)
    weights, expected = stored.placed(mirror).weights(), x @ stored.values().T
    errors = [
        reference.relative_error(on(gpu, tw.linear, x, weights, out=0 * x, **options), expected)
        for options in ({}, {"tf32": True, "precise": True}, {"tf32": True})
    ]
    assert max(errors[:2]) < 1e-6 and 1e-5 < errors[2] < 1e-3


def test_explanations(gpu):
    dense, blocks = matrix("bf16", 64, 8192), matrix("q4_k", 1024, 8192)
    for expected, count, matrices, options in [
        (("gemv", True), 1, [dense], {}),
        (("library", True), 512, [dense], {}),
        (("split_k", True), 512, [blocks, None], {}),
        (("tiles", True), 1, [blocks], {"kernel": "tiles"}),
        (("general", False), 1, [blocks], {"precise": True}),
    ]:
        found = choice(gpu, tokens(count, 8192), *matrices, **options)
        assert (found.kernel, found.matrix_units) == expected and found.reason


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"kernel": "library"}, "not dense ones"), ({"kernel": "tiles", "precise": True}, "precise")],
)
def test_a_kernel_that_cannot_take_the_call(gpu, options, cause):
    with pytest.raises(tw.UnsupportedError, match=f"^kernel: .*{cause}"):
        check_linear(gpu, tokens(2, 256), matrix("q4_k", 8, 256), **options)


def test_a_graph_replays_with_new_tokens_and_routing(gpu):
    torch, rng, mirror = pytest.importorskip("torch"), np.random.default_rng(0), Mirror(gpu)
    experts = moe_support.Bank(rng, "q4_k", 8, 256, 256).experts(mirror)
    blocks, dense = (matrix(f, 256, 256).placed(mirror).weights() for f in ("q8_0", "bf16"))
    x, ids, weights = mirror(moe_support.inputs(rng, 100, 256, 8, 2))

    def model():
        y = tw.moe(x, experts, ids, weights, context=gpu)
        y = tw.linear(tw.glu(y, blocks, blocks, context=gpu), dense, context=gpu)
        return tw.linear(y[:3], blocks, context=gpu)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model()
    for _ in range(3):
        x.copy_(torch.randn_like(x))
        ids.copy_(torch.randint_like(ids, 8))
        graph.replay()
        assert torch.equal(out, model()) and out.any()


@streamed_formats
@pytest.mark.parametrize(("count", "experts"), [(1, 5), (70, 12), (300, 6), (1100, 3)])
def test_grouped_experts(gpu, format, count, experts):
    rng = np.random.default_rng(count)
    bank, shared = (
        moe_support.Bank(rng, format, experts, 256, 256, fused=True),
        moe_support.Bank(rng, format, None, 256, 512),
    )
    x, ids, weights = moe_support.inputs(rng, count, 256, experts, 2, own_dtype(format))
    ids[1::7, 0], ids[2::9, 1], ids[3::5, 1] = -1, experts, ids[3::5, 0]
    options = {"shared": shared, "shared_gate": x[0] / x.dtype.type(16), "kernel": "tiles"}
    out = moe_support.check(gpu, bank, x, ids, weights, **options)
    assert same_bits(out, moe_support.run(gpu, bank, x, ids, weights, out=x, **options))
