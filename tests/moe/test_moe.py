"""tw.moe against float64, on both backends. On a GPU the inputs decide the kernels: float32 or
ragged rows take the general warps, one token on 8 or 16 bits the vectorised ones, the rest tiles.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference.mirror import Mirror
from reference.weights import FORMATS, GGUF, K_MULTIPLE, PLAIN, SAMPLED_FORMATS, every_code
from tests.moe.support import BOUNDS, Bank, check, inputs, run
from tests.support import gpu_context, guarded, same_bits, scattered, untouched_around


@pytest.fixture(params=["cpu", "cuda", "cuda-sm_80"], scope="module")
def backend(request):
    """test_moe_kernels.py has the CPU's other ISAs."""
    if request.param == "cpu":
        return tw.Context()
    return gpu_context(request.param.partition("-")[2] or None)


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_dtype(backend, format, dtype, tokens):
    rng = np.random.default_rng(1)
    check(backend, Bank(rng, format, 5, 416, 160), *inputs(rng, tokens, 416, 5, 3, dtype))


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize(
    "formats", [*GGUF, ("q4_k", "q5_k", "q6_k"), ("iq4_xs", "bf16", "q8_0")], ids=str
)
def test_gguf_formats(backend, formats, tokens):
    rng = np.random.default_rng(12)
    bank, shared = Bank(rng, formats, 2, 512, 256), Bank(rng, "q8_0", None, 512, 96, fused=True)
    for dtype in BOUNDS:
        check(backend, bank, *inputs(rng, tokens, 512, 2, 2, dtype), shared=shared)


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("format", ["bf16", "block_fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_rows_of_a_real_model(backend, format, tokens):
    rng = np.random.default_rng(2)
    check(backend, Bank(rng, format, 2, 2048, 768, fused=True), *inputs(rng, tokens, 2048, 2, 2))


@pytest.mark.parametrize("format", ["bf16", "block_fp8", "mxfp4", "nvfp4"])
def test_many_tiles_for_each_warp(format):
    """As in a real model: 9000 tiles of several rounds, so that every team finishes whole ones."""
    backend, rng = gpu_context(), np.random.default_rng(10)
    bank, shared = Bank(rng, format, 256, 544, 384, fused=True), Bank(rng, "bf16", None, 544, 64)
    x, ids, weights = inputs(rng, 32, 544, 256, 11)
    check(backend, bank, x, ids, weights, shared=shared, shared_gate=x[0] / bfloat16(32))


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 8), (1, 10), (2, 10), (2, 16)])
@pytest.mark.parametrize("format", ["bf16", "mxfp8"])
def test_few_tokens_with_many_experts_each(backend, format, tokens, top_k):
    rng = np.random.default_rng(11)
    bank, shared = Bank(rng, format, 256, 96, 64), Bank(rng, "nvfp4", None, 96, 96)
    x, ids, weights = inputs(rng, tokens, 96, 256, top_k)
    check(backend, bank, x, ids, weights, shared=shared, shared_gate=x[0] / bfloat16(16))


@pytest.mark.parametrize("tokens", [0, 2, 8, 9, 31, 32, 33, 65, 200])
def test_any_number_of_tokens(backend, tokens):
    rng = np.random.default_rng(tokens)
    x, ids, weights = inputs(rng, tokens, 64, 12, 4)
    ids[:, 0] = 7
    bank, shared = Bank(rng, "bf16", 12, 64, 32), Bank(rng, "bf16", None, 64, 48)
    check(backend, bank, x, ids, weights, shared=shared, shared_gate=x.sum(0) / bfloat16(64))


@pytest.mark.parametrize("distinct", [16, 1024])
def test_the_limits(backend, distinct):
    rng = np.random.default_rng(3)
    x, _, weights = inputs(rng, 32, 32, 16, 16)
    ids = 1023 - np.arange(512).reshape(32, 16) * 7 % distinct
    shared = Bank(rng, "mxfp8", None, 32, 32)
    check(backend, Bank(rng, "mxfp4", 1024, 32, 32), x, ids, weights, shared=shared)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_invalid_ids_add_nothing_and_repeats_count_twice(backend, dtype, tokens):
    rng = np.random.default_rng(4)
    bank = Bank(rng, "bf16", 4, 64, 32)
    x, ids, weights = inputs(rng, tokens, 64, 4, 4, dtype)
    assert np.isnan(run(backend, bank, x * dtype(np.nan), ids, weights)).all()  # So is the scratch.
    ids[0], weights[0] = [-1, 4, 2, 2], [np.nan, np.inf, 0.25, 0.5]
    ids[1:2], ids[2:] = [2**32 + 1, -(2**32), 2**63 - 1, 1024], 3
    out = check(backend, bank, x, ids, weights)
    assert not out[1:2].any()
    assert same_bits(out, run(backend, bank, x, ids, weights))
    assert not run(backend, bank, x, np.full_like(ids, -1), weights).any()


def test_nan_stays_with_its_token_or_expert(backend):
    rng = np.random.default_rng(5)
    bank = Bank(rng, "mxfp8", 4, 64, 32)
    x, _, weights = inputs(rng, 4, 64, 4, 2)
    x[1, 5] = bank.down.data[3, :, 0] = np.nan
    out = run(backend, bank, x, np.array([[0, 1], [0, 1], [1, 3], [2, 0]]), weights)
    assert np.isnan(out[1:3]).all() and np.isfinite(out[[0, 3]]).all()


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("format", ["bf16", "block_fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_tiny_and_large_activations(backend, format, tokens):
    rng = np.random.default_rng(6)
    bank = Bank(rng, format, 3, 64, 64)
    x, ids, weights = inputs(rng, tokens, 64, 3, 2)
    assert not run(backend, bank, x * bfloat16(1e-30), ids, weights).any()
    for size in 1e-13, 1e13:
        check(backend, bank, x * bfloat16(size), ids, weights)


@pytest.mark.parametrize("call_tokens", [1, 256])
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("format", [f for f in SAMPLED_FORMATS if f not in PLAIN])
def test_decoding_is_exact(backend, format, dtype, call_tokens):
    """silu(32) = 32 in float32, so token t's activations are 32 at t, and pick column t of down."""
    bank = Bank(np.random.default_rng(0), "bf16", None, 256, 256)
    bank.gate.data[:], bank.up.data[:], bank.down = (
        32 * np.eye(256),
        np.eye(256),
        every_code(format, (256, 256)),
    )
    expected = bank.down.values().T
    columns = np.arange(256) if call_tokens > 1 else np.arange(0, 256, 37)
    for some in columns.reshape(-1, call_tokens):
        x, out = np.eye(256, dtype=dtype)[some], np.zeros((call_tokens, 256), np.float32)
        ids, weights = (
            np.zeros((call_tokens, 1), np.int32),
            np.full((call_tokens, 1), 1 / 32, dtype),
        )
        run(backend, bank, x, ids, weights, out=out, precise=True)
        np.testing.assert_array_equal(out, expected[some])


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_formats_and_layouts(backend, seed):
    rng = np.random.default_rng(seed)
    ragged, strided = seed % 3 == 0, seed % 6 == 3
    names = [f for f in FORMATS if ragged or f != "fp32"]

    def size(*formats):
        step = max(K_MULTIPLE[name] for name in formats) if ragged else 32
        step = 8 if not ragged and set(formats) <= {"bf16", "fp16"} else step
        return step * int(rng.integers(8 // step + 1, 300 // step))

    def formats():
        gate, up, down = rng.choice(names[: rng.choice([2, len(names)])], 3)
        return gate, up if seed % 5 == 0 else gate, down

    def lay(array):
        return scattered(array, rng, Mirror(backend).on_gpu) if strided and array.ndim else array

    routed, shared = formats(), formats()
    hidden, count = size(*routed[:2], *shared[:2]), int(rng.integers(1, 9))
    bank = Bank(rng, routed, count, hidden, size(routed[2]), fused=rng.random() < 0.5)
    options = {}
    if rng.random() < 0.6:
        options["shared"] = Bank(rng, shared, None, hidden, size(shared[2]), rng.random() < 0.5)
    if options and rng.random() < 0.7:
        options["shared_gate"] = lay(rng.standard_normal((1, hidden)).astype(np.float16) / 16)
    dtype, weights_dtype, out_dtype = (list(BOUNDS)[i] for i in rng.integers([1 - ragged, 0, 0], 3))
    x = lay(rng.standard_normal((rng.choice([1, 2, 7, 20, 35]), hidden)).astype(dtype))
    shape = (len(x), rng.integers(1, 6))
    ids = rng.integers(-1, count + 1, shape).astype(rng.choice([np.int32, np.int64]))
    weights = rng.uniform(0.1, 1, shape).astype(weights_dtype)
    ids, weights, out = (
        scattered(array, rng, Mirror(backend).on_gpu)
        for array in (ids, weights, np.zeros(x.shape, out_dtype))
    )
    check(backend, bank, x, ids, weights, lay=lay, out=out, **options)
    assert untouched_around(out)


@pytest.mark.parametrize("tokens", [1, 40])
def test_in_place(backend, tokens):
    rng = np.random.default_rng(7)
    x, ids, weights = inputs(rng, tokens, 64, 4, 2)
    bank, shared = Bank(rng, "bf16", 4, 64, 32), Bank(rng, "bf16", None, 64, 32)
    check(backend, bank, x, ids, weights, shared=shared, shared_gate=x[0] / bfloat16(16), out=x)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("format", SAMPLED_FORMATS)
def test_nothing_past_the_weights_is_read(format, side):
    rng = np.random.default_rng(8)
    step = K_MULTIPLE[format]
    hidden, inner = (256, 256) if step == 256 else (3 * step + 128, 5 * step)
    bank, call = Bank(rng, format, 2, hidden, inner), inputs(rng, 2, hidden, 2, 2, np.float32)
    check(tw.Context(), bank, *call, lay=lambda array: guarded(array, side))


def test_mxfp8_is_closer_than_with_quantised_activations(backend):
    rng = np.random.default_rng(9)
    bank = Bank(rng, "mxfp8", 1, 512, 256)
    x, ids, weights = inputs(rng, 8, 512, 1, 1)
    exact = reference.moe(x, bank.values(), ids, weights)
    quantised = reference.moe(x, bank.values(), ids, weights, rounding=reference.round_to_mxfp8)
    ours = reference.relative_error(run(backend, bank, x, ids, weights), exact)
    assert reference.relative_error(quantised, exact) > 1.4 * ours
