"""What is particular to a q8_0 cache: ggml's bytes, and a d that 16-bit operands must round."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
from tests.attention import test_kv_cache
from tests.attention.support import append, attend, bound, poison
from tests.attention.test_attention import TOKENS, normal
from tests.support import is_gpu, same_bits

place = test_kv_cache.place


def stored_by(context, x):
    k, v = poison((2, *x.shape[:-1], x.shape[-1] // 32 * 34), np.uint8)
    append(context, x, x, k, v)
    assert same_bits(k, v)
    return k


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_the_bytes_are_those_of_the_gguf_package(place, dtype):
    """Blocks of every size, ties between codes and their neighbours, and ties between two d."""
    gguf, rng = pytest.importorskip("gguf"), np.random.default_rng(0)
    sized = rng.uniform(-1, 1, (3000, 32)) * np.geomspace(1e-30, 8.3e6, 3000)[:, None]
    ties = np.float32(np.arange(-126.5, 127)[:, None] * np.ones(32))
    ties[:, 1:3] = np.nextafter(ties[:, 1:3], np.float32([-np.inf, np.inf]))
    ties[:, 31] = 127
    between = 127 * (np.arange(0, 4096, 7)[:, None] + 0.5) * 2.0**-24 * np.linspace(-1, 0.9, 32)
    edges = np.outer([0, -0.0, 127 * 65519 if dtype == np.float32 else 1], np.ones(32))
    x = np.concatenate([sized, ties, ties / 3, between, edges])
    x = x.astype(dtype).reshape(-1, 1, 32)
    right = gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    assert same_bits(stored_by(place, x), right)
    assert same_bits(reference.to_q8_0(x.astype(np.float32)), right)
    assert (
        reference.from_q8_0(right) == gguf.dequantize(right, gguf.GGMLQuantizationType.Q8_0)
    ).all()


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [32, 63])
def test_a_number_that_is_not_finite_makes_its_block_nan(place, special, column):
    x = np.ones((1, 1, 96), np.float32)
    x[..., column] = special
    found = np.isnan(reference.from_q8_0(stored_by(place, x)))
    assert (found == (np.arange(96) // 32 == 1)).all()


def test_d_saturates_a_little_and_never_overflows(place):
    """gguf gives an infinite d here, and beside the tiny blocks codes that are undefined."""
    x = np.ones((4, 1, 32), np.float32) * np.float32([8.33e6, 1e-37, 1e-40, 1e-45])[:, None, None]
    x[0, 0, 1:3] = -8.33e6, 3 * 65504
    stored = stored_by(place, x)
    assert reference.from_q8_0(stored)[0, 0, :3].tolist() == [127 * 65504, -127 * 65504, 3 * 65504]
    assert not stored[1:].any()
    x[0, 0, 0] = 1e7
    with pytest.raises(ValueError, match=r"^k_scale: .* would saturate"):
        stored_by(place, x)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_any_d_costs_no_more_than_rounding_the_operands(backend, tokens, dtype):
    """Keys and values each add an error like that of the weights."""
    for dim in [96, *[64, 128, 256] * is_gpu(backend)]:
        q = normal(tokens, 4, dim, dtype=dtype)
        k, v = reference.to_q8_0(normal(2, 300, 2, dim, dtype=np.float32, seed=2))
        out = attend(backend, q, k, v, causal=True, out=poison(q.shape, np.float32))
        right, _ = reference.attention(q, *map(reference.from_q8_0, (k, v)), causal=True)
        assert reference.relative_error(out, right) < np.sqrt(3) * bound(backend, q, k)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_one_key_gives_back_every_code_under_a_d_of_any_size(backend, tokens, dtype):
    """ggml writes neither a negative d nor the code -128, but the format has them."""
    rng = np.random.default_rng(0)
    d = rng.integers(0x7C00, size=128, dtype=np.uint16) | np.uint16([0, 0x8000] * 64)
    d[:5] = 0x7BFF, 0xFBFF, 1, 0x3FF, 0
    codes = np.tile(np.arange(128, 384).astype(np.uint8), 16).reshape(128, 32)
    v = np.concatenate([d.view(np.uint8).reshape(128, 2), codes], 1).reshape(1, 16, 272)
    q = normal(tokens, 16, 256, dtype=dtype)
    out = attend(backend, q, v, v, scale=2.0**-30, out=poison(q.shape, np.float32))
    right = np.broadcast_to(reference.from_q8_0(v), out.shape)
    rtol = 3 * bound(backend, q, v)
    np.testing.assert_allclose(out, right, rtol, atol=2.0**-18 * is_gpu(backend) * (1 + rtol))
