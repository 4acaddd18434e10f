"""The GPU's kernels that unpack sub-blocks. test_linear_gpu.py has their other tests."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.mirror import Mirror
from reference.weights import GGUF, GGUF_BLOCKS, K_MULTIPLE, UNPACKED_FORMATS
from tests.gemm.support import FLOATS, KERNELS, check_glu, check_linear, matrix, tokens
from tests.gemm.test_grids_and_groups import int4, own_grid
from tests.moe import support as moe
from tests.support import gpu_context, on, same_bits, scattered
from tilewright.weights import GRID_FORMATS


@pytest.fixture(params=[None, "sm_80"], scope="module")
def gpu(request):
    return gpu_context(request.param)


def shifted(array, by):
    """Each row starts `by` bytes later than in a dense array, and 0xff lies between them."""
    wide = np.full((*array.shape[:-1], array.shape[-1] + by), 0xFF, np.uint8)
    wide[..., by:] = array
    return wide[..., by:]


@pytest.mark.parametrize("format", [f for f in UNPACKED_FORMATS if f in GGUF])
def test_rows_at_every_alignment_that_their_blocks_have(gpu, format):
    size, columns = GGUF_BLOCKS[format].size, 9 * K_MULTIPLE[format]
    stored = matrix(format, 34, columns)
    for by, kernel in itertools.product([size & -size, 2 * (size & -size)], KERNELS):
        options = {"lay": lambda a, by=by: shifted(a, by) if a is stored.data else a}
        check_glu(gpu, tokens(3, columns), stored, None, kernel=kernel, **options)


@pytest.mark.parametrize("format", ["q5_0", "q3_k", "iq2_s", "int4"])
def test_rows_longer_than_the_gemv_holds_at_once(gpu, format):
    stored = matrix(format, 7, 67 * 256)
    for count in 1, 2, 3, 9:
        check_linear(gpu, tokens(count, 67 * 256, FLOATS[count % 3]), stored, kernel="gemv")


def test_more_rows_than_a_wave_of_the_gemv_takes(gpu):
    check_linear(gpu, tokens(2, 32), matrix("q4_1", 140001, 32), bias=tokens(1, 140001)[0])


@pytest.mark.parametrize("group", [32, 96, 128, 384])
def test_int4_with_any_groups_scales_and_zeros(gpu, group):
    rng = np.random.default_rng(0)
    for dtype, has_zeros, kernel in itertools.product(FLOATS, [False, True], KERNELS):
        gate, up = int4(384, group, dtype, has_zeros), int4(384, 64, np.float16, True)

        def lay(array, dense=(gate.data, up.data)):
            return array if any(array is a for a in dense) else scattered(array, rng, True)

        check_glu(gpu, tokens(3, 384, dtype), gate, up, kernel=kernel, lay=lay)


@pytest.mark.parametrize("format", GRID_FORMATS)
def test_gate_and_up_each_use_their_own_grid(gpu, format):
    mirror, stored, x = Mirror(gpu), matrix(format, 20, 512), tokens(3, 512)
    grid, out = own_grid(format), np.zeros((3, 20), np.float32)
    grids = grid, grid[::-1].copy()
    expected = tw.glu(x, *(stored.weights(grid=g) for g in grids), out=out.copy(), precise=True)
    for kernel, lay in [("gemv", np.copy), ("tiles", np.copy), (None, np.asfortranarray)]:
        pair = (stored.placed(mirror).weights(grid=mirror(lay(g))) for g in grids)
        on(gpu, tw.glu, x, *pair, out=out, kernel=kernel)
        assert np.linalg.norm(out - expected) < 2**-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("formats", ["iq2_s q4_k", "q8_0 iq1_m", "bf16 q5_1", "int4 mxfp4"])
def test_a_glu_may_mix_them_with_other_formats(gpu, formats):
    gate, up = (matrix(format, 19, 512) for format in formats.split())
    for count, kernel in itertools.product([1, 7], [*KERNELS, "split_k"]):
        check_glu(gpu, tokens(count, 512), gate, up, kernel=kernel)


@pytest.mark.parametrize("kernel", KERNELS)
def test_what_is_not_finite_stays_in_its_token_or_row(gpu, kernel):
    stored, x, out = int4(96, 32, np.float32, True), tokens(7, 96), np.zeros((7, 9), np.float32)
    stored.scales[5, 2], x[1, 0], x[4, 95] = np.nan, np.nan, np.inf
    on(gpu, tw.linear, x, stored.placed(Mirror(gpu)).weights(), out=out, kernel=kernel)
    spoilt = np.isin(range(7), [1, 4])[:, None] | (np.arange(9) == 5)
    assert (np.isfinite(out) != spoilt).all()


@pytest.mark.parametrize("format", UNPACKED_FORMATS)
def test_no_automatic_choice_is_the_general_kernel(gpu, format):
    mirror, rng = Mirror(gpu), np.random.default_rng(0)
    weights = matrix(format, 64, 256).placed(mirror).weights()
    experts = moe.Bank(rng, format, 2, 256, 256).experts(mirror)
    for count, dtype in itertools.product([1, 20, 200], FLOATS):
        x, ids, factors = mirror(moe.inputs(rng, count, 256, 2, 1, dtype))
        calls = (
            tw.linear.bind(x, weights, context=gpu),
            tw.moe.bind(x, experts, ids, factors, context=gpu),
        )
        assert "general" not in [tw.explain(call).kernel for call in calls]


@pytest.mark.parametrize("count", [1, 3, 11, 32])
@pytest.mark.parametrize(
    ("routed", "shared", "hidden", "inner"),
    [
        ("iq2_xs iq2_xs q6_k", "q8_0 q8_0 q5_k", 1280, 768),
        ("q4_k q4_k iq3_s", "iq4_xs iq4_xs q2_k", 256, 256),
        ("int4 int4 int4", "bf16 bf16 bf16", 416, 160),
        ("int4 int4 gguf_mxfp4", "q5_0 q5_0 int4", 1120, 96),
        ("q5_1 q5_1 mxfp4", "nvfp4 nvfp4 iq4_nl", 96, 32),
    ],
)
def test_experts_may_mix_formats(gpu, routed, shared, hidden, inner, count):
    rng = np.random.default_rng(count)
    bank = moe.Bank(rng, routed.split(), 6, hidden, inner, fused=True)
    options = {"shared": moe.Bank(rng, shared.split(), None, hidden, 2 * inner)}
    x, ids, weights = moe.inputs(rng, count, hidden, 6, 5)
    options["shared_gate"] = x[0] / bfloat16(hidden)
    assert np.isnan(moe.run(gpu, bank, x * bfloat16(np.nan), ids, weights)).all()  # So is scratch.
    ids[0], weights[0, :2] = [-1, 6, 2, 2, 0], np.nan
    out = moe.check(gpu, bank, x, ids, weights, **options)
    assert same_bits(out, moe.run(gpu, bank, x, ids, weights, out=x, **options))


@pytest.mark.parametrize("count", [1, 2, 12])
def test_as_many_neurons_as_a_real_model_has(gpu, count):
    rng = np.random.default_rng(count)
    bank = moe.Bank(rng, "q4_1", 16, 256, 800, fused=True)
    moe.check(gpu, bank, *moe.inputs(rng, count, 256, 16, 16))
