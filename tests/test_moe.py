"""tw.moe against float64, on both backends. On a GPU the inputs decide the kernels: float32 or
ragged rows take the general warps, one token on 8 or 16 bits the vectorised ones, the rest tiles.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw

from . import reference
from .support import Mirror, gpu_context, guarded, on, same_bits, scattered, untouched_around
from .weights_support import E4M3, E8M0, FORMATS, K_MULTIPLE, Stored, random_weights

# The activations between the products and the output are each rounded once, to x's dtype.
BOUNDS = {np.float32: 3e-6, np.float16: 1e-3, bfloat16: 8e-3}


@pytest.fixture(params=["cpu", "cuda", "cuda-sm_80"], scope="module")
def backend(request):
    """The CPU has one MoE path for all ISAs."""
    if request.param == "cpu":
        return tw.Context()
    return gpu_context(request.param.partition("-")[2] or None)


class Bank:
    """Random experts; a single one if `count` is None."""

    def __init__(self, rng, formats, count, hidden, inner, fused=False):
        gate, up, down = [formats] * 3 if isinstance(formats, str) else formats
        stack = [] if count is None else [count]
        self.gate = random_weights(rng, gate, (*stack, inner * (1 + fused), hidden))
        self.up = None if fused else random_weights(rng, up, (*stack, inner, hidden))
        self.down = random_weights(rng, down, (*stack, hidden, inner))

    def values(self):
        gate = self.gate.values()
        return *([gate, self.up.values()] if self.up else np.split(gate, 2, -2)), self.down.values()

    def experts(self, place):
        return tw.Experts(*(part and part.placed(place).weights() for part in vars(self).values()))


def inputs(rng, tokens, hidden, count, top_k, dtype=bfloat16):
    x = rng.standard_normal((tokens, hidden)).astype(dtype)
    ids = np.argsort(rng.random((tokens, count)))[:, :top_k].copy()
    return x, ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32)


def run(backend, bank, x, ids, weights, *, shared=None, lay=lambda a: a, out=None, **options):
    mirror = Mirror(backend)

    def place(array):
        return mirror(lay(array))

    out = np.full_like(x, np.nan) if out is None else out
    shared = shared and shared.experts(place)
    return on(
        backend, tw.moe, x, bank.experts(place), ids, weights, out=out, shared=shared, **options
    )


def check(backend, bank, x, ids, weights, *, shared=None, shared_gate=None, **options):
    expected = reference.moe(
        x, bank.values(), ids, weights, shared=shared and shared.values(), shared_gate=shared_gate
    )
    bound = BOUNDS[x.dtype.type]
    out = run(backend, bank, x, ids, weights, shared=shared, shared_gate=shared_gate, **options)
    errors = np.linalg.norm(reference.wide(out) - expected, axis=1)
    sizes = np.linalg.norm(expected, axis=1)
    assert (errors <= max(bound, BOUNDS[out.dtype.type]) * sizes).all(), errors / sizes
    return out


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_dtype(backend, format, dtype, tokens):
    rng = np.random.default_rng(1)
    check(backend, Bank(rng, format, 5, 416, 160), *inputs(rng, tokens, 416, 5, 3, dtype))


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


def every_code(format):
    """One matrix [256, 256] that has every value beside many scales."""
    codes = np.add.outer(np.arange(256), np.arange(256)).astype(np.uint8)
    if format.endswith("fp8"):
        data = np.where(codes & 127 == 127, 0, codes).astype(np.uint8).view(E4M3)
    else:
        data = codes[:, :128].copy()
    if format == "block_fp8":
        return Stored(data, format, np.array([[1, 2**-40], [-8, 2**50]], np.float32))
    if format == "nvfp4":
        scales = np.where(codes & 127 == 127, 1, codes).astype(np.uint8)[:, :16].copy()
        return Stored(data, format, scales.view(E4M3), np.array(2**-20, np.float32))
    return Stored(data, format, np.clip(codes[:, :8], 20, 230).view(E8M0))


@pytest.mark.parametrize("call_tokens", [1, 256])
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("format", FORMATS[3:])
def test_decoding_is_exact(backend, format, dtype, call_tokens):
    """silu(32) = 32 in float32, so token t's activations are 32 at t, and pick column t of down."""
    bank = Bank(np.random.default_rng(0), "bf16", None, 256, 256)
    bank.gate.data[:], bank.up.data[:], bank.down = (
        32 * np.eye(256),
        np.eye(256),
        every_code(format),
    )
    columns = np.arange(256) if call_tokens > 1 else np.arange(0, 256, 37)
    for some in columns.reshape(-1, call_tokens):
        x, out = np.eye(256, dtype=dtype)[some], np.zeros((call_tokens, 256), np.float32)
        ids, weights = (
            np.zeros((call_tokens, 1), np.int32),
            np.full((call_tokens, 1), 1 / 32, dtype),
        )
        run(backend, bank, x, ids, weights, out=out)
        np.testing.assert_array_equal(out, bank.down.values().T[some])


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_formats_and_layouts(backend, seed):
    rng = np.random.default_rng(seed)
    ragged, strided = seed % 3 == 0, seed % 6 == 3
    names = FORMATS if ragged else FORMATS[1:]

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
@pytest.mark.parametrize("format", FORMATS)
def test_nothing_past_the_weights_is_read(format, side):
    rng = np.random.default_rng(8)
    hidden, inner = 3 * K_MULTIPLE[format] + 128, 5 * K_MULTIPLE[format]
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
