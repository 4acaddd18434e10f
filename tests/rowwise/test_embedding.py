"""tw.embedding gives the dequantised values exactly, and refuses ids that are out of range."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference import wide
from reference.mirror import Mirror
from reference.weights import ALL_FORMATS, GRID_FORMATS, K_MULTIPLE, every_code, import_gguf
from tests.gemm.support import FLOATS, matrix
from tests.support import guarded, on, same_bits, scattered, untouched_around, zeros
from tilewright.weights import grid_beside


def look_up(context, ids, stored, out, **options):
    mirror, grid = Mirror(context), None
    if mirror.on_gpu and stored.format in GRID_FORMATS:  # No grid can be made beside a GpuView.
        import_gguf()
        grid = mirror(grid_beside(stored.format, stored.data))
    weights = stored.placed(mirror).weights(grid=grid)
    return on(context, tw.embedding, ids, weights, out=out, **options)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_code(backend, format):
    stored = every_code(format).placed(lambda array: guarded(array, "end"))
    expected = stored.values().astype(np.float32)[::-1]
    out = look_up(backend, np.arange(len(expected))[::-1], stored, zeros(*expected.shape))
    flushed = (np.abs(expected) < 2.0**-126) & (out == 0)
    assert ((out == expected) | flushed).all()


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_any_layout_dtype_and_scale(backend, format):
    rng = np.random.default_rng(ALL_FORMATS.index(format))
    for i, (shape, least) in enumerate([((), 1), ((3,), 1100), ((2, 1, 3), 70), ((2,) * 5, 300)]):
        columns = -(-least // K_MULTIPLE[format]) * K_MULTIPLE[format]
        stored, scale = matrix(format, 9, columns), np.float32([1, 45.25, -0.3, 1][i])
        ids = rng.integers(9, size=shape).astype([np.int32, np.int64][i % 2])
        out = scattered(zeros(*shape, columns, dtype=FLOATS[rng.integers(3)]), rng)
        laid = stored.placed(lambda a: scattered(a, rng) if a.ndim and rng.random() < 0.5 else a)
        look_up(backend, scattered(ids, rng) if shape else ids, laid, out, scale=scale)
        expected = (stored.values().astype(np.float32)[ids] * scale).astype(out.dtype)
        assert np.array_equal(wide(out), wide(expected))
        assert untouched_around(out)


def test_several_jobs(backend):
    stored, ids = matrix("q4_k", 9, 256), np.random.default_rng(0).integers(9, size=(7, 31))
    out = look_up(backend, ids, stored, zeros(7, 31, 256))
    assert np.array_equal(out, stored.values().astype(np.float32)[ids])


@pytest.mark.parametrize("wrong", [-1, 9, 2**32 + 1, -(2**63)])
def test_an_id_out_of_range_writes_nothing(backend, wrong):
    ids, out = np.zeros((3, 200), np.int64), np.ones((3, 200, 32), np.float32)
    ids[2, 5] = ids[2, 199] = wrong
    message = f"ids: expected one of the 9 rows of weights, got {wrong} at index 405"
    with pytest.raises(ValueError, match=message):
        look_up(backend, ids, matrix("q8_0", 9, 32), out)
    assert (out == 1).all()


def test_a_bound_call_reads_its_ids_each_time():
    stored, ids = matrix("bf16", 9, 40), np.array([0])
    bound = tw.embedding.bind(ids, stored.weights())
    for ids[0] in (3, 8):
        assert same_bits(bound(), stored.data[ids])


def test_the_result_s_dtype():
    dense, quantised = matrix("fp16", 9, 32).weights(), matrix("q8_0", 9, 32).weights(repack=True)
    assert tw.embedding([1], dense).dtype == np.float16
    assert tw.embedding([[1, 2]], quantised).dtype == np.float32
    for dtype in ("bfloat16", bfloat16, np.dtype(bfloat16)):
        assert tw.embedding([1], quantised, dtype=dtype).dtype == bfloat16
    assert tw.embedding([], dense).shape == (0, 32)


def test_refusals():
    data = zeros(4, 8)
    weights, ids = tw.Weights(data), np.array([1, 2])
    for error, message, arguments, options in [
        (TypeError, "weights: expected Weights", (ids, data), {}),
        (ValueError, "weights: expected one matrix", (ids, tw.Weights(zeros(2, 4, 8))), {}),
        (ValueError, "ids: expected dtype int32 or int64", (zeros(2), weights), {}),
        (TypeError, "dtype: expected float32", (ids, weights), {"dtype": np.float64}),
        (ValueError, "scale: expected a finite, nonzero", (ids, weights), {"scale": 0}),
        (ValueError, "out: expected shape", (ids, weights), {"out": zeros(2, 9)}),
        (ValueError, "out: expected the dtype", (ids, weights), {"out": data, "dtype": bfloat16}),
        (ValueError, "out: .* overlaps weights", (ids, weights), {"out": data[:2]}),
    ]:
        with pytest.raises(error, match=message):
            tw.embedding(*arguments, **options)
