"""Making weights, and the calls that tw.moe refuses."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.weights import ALL_FORMATS, E4M3, E8M0, FORMATS, random_weights
from tests.support import Exporter, same_bits, zeros
from tilewright.weights import GRID_FORMATS, grid_beside

RNG = np.random.default_rng(0)


def weights(*shape):
    return tw.Weights(zeros(*shape))


def apply(matrix):
    """A layer that has the square `matrix` three times."""
    x = np.random.default_rng(0).standard_normal((2, matrix.shape[-1]), np.float32)
    return tw.moe(x, tw.Experts(matrix, matrix, matrix), [[0], [0]], np.ones((2, 1), np.float32))


@pytest.mark.parametrize("shape", [(130, 160), (3, 130, 160)])
@pytest.mark.parametrize("format", FORMATS)
def test_the_dtypes_give_the_format(format, shape):
    """Bytes beside e8m0 could be either MX format."""
    named = format if format == "mxfp4" else None
    made = tw.Weights(**vars(random_weights(RNG, format, shape)) | {"format": named})
    assert (made.format, made.shape) == (format, shape)


@pytest.mark.parametrize("format", FORMATS[3:])
def test_bytes_and_torch_stand_for_small_floats(format):
    stored = random_weights(RNG, format, (64, 64))
    as_bytes = stored.placed(lambda a: a.view(np.uint8) if a.itemsize == 1 else a)
    assert same_bits(apply(as_bytes.weights()), apply(stored.weights()))

    torch = pytest.importorskip("torch")

    def as_torch(a):
        name = "float4_e2m1fn_x2" if a.dtype == np.uint8 else a.dtype.name
        return torch.from_numpy(a.view(np.uint8) if a.itemsize == 1 else a).view(
            getattr(torch, name)
        )

    for convert in as_torch, lambda a: Exporter(as_torch(a)):
        assert same_bits(apply(stored.placed(convert).weights()), apply(stored.weights()))


def test_one_tensor_scale_for_all_experts():
    stored = random_weights(RNG, "nvfp4", (2, 32, 32))
    results = [
        apply(tw.Weights(stored.data, scales=stored.scales, tensor_scale=scale))
        for scale in (np.float32([0.25] * 2), np.float32([0.25]), np.float32(0.25), 0.25)
    ]
    assert results[0].any() and all(same_bits(results[0], other) for other in results)


def test_weights_borrow_their_arrays_and_keep_them_alive():
    data = zeros(8, 8)
    made = tw.Weights(data)
    assert not apply(made).any()
    data[:] = np.eye(8)
    expected, copies = apply(made), [copy.copy(made), pickle.loads(pickle.dumps(made))]
    bound = tw.moe.bind(
        np.ones((1, 8), np.float32), tw.Experts(made, made, made), [[0]], zeros(1, 1) + 1
    )
    del data, made
    gc.collect()
    assert expected.any() and all(same_bits(apply(other), expected) for other in copies)
    np.testing.assert_allclose(bound(), 1 / (1 + np.exp(-1)), rtol=1e-6)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_flat_bytes_with_a_shape(format):
    stored = random_weights(RNG, format, (2, 256, 256))
    raw, options = stored.data.tobytes(), vars(stored) | {"shape": (2, 256, 256)}
    assert same_bits(apply(tw.Weights(**options | {"data": raw})), apply(stored.weights()))
    for length in 0, len(raw) - 1, len(raw) - 512, len(raw) // 2, len(raw) // 256 * 255:
        with pytest.raises(ValueError, match=r"^(data|scales): "):
            tw.Weights(**options | {"data": raw[:length]})


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_the_size_of_repacked_weights(format):
    for shape in (1, 256), (3, 5, 768), (7, 4096):
        stored = random_weights(RNG, format, shape)
        assert stored.weights().owned_bytes == 0
        size = stored.bytes() + (
            grid_beside(format, stored.data).size if format in GRID_FORMATS else 0
        )
        assert size <= stored.weights(repack=True).owned_bytes <= 1.1 * size + 256


def test_repacked_weights_let_their_arrays_go():
    """At 2 MiB they ask for huge pages."""
    stored = random_weights(RNG, "fp32", (2, 512, 512))
    expected, made = apply(stored.weights()), stored.weights(repack=True)
    source = weakref.ref(stored.data)
    stored.data[:] = np.nan
    del stored
    assert source() is None
    assert all(same_bits(apply(w), expected) for w in (made, copy.copy(made), copy.deepcopy(made)))
    with pytest.raises(TypeError, match=r"^repacked Weights cannot be pickled"):
        pickle.dumps(made)


def test_a_deep_copy_borrows_the_copied_array():
    data = zeros(8, 8)
    other, made = copy.deepcopy((data, tw.Weights(data)))
    other[:] = 1
    assert apply(made).any() and not data.any()


FP8, BYTES = zeros(4, 64, dtype=E4M3), zeros(4, 32, dtype=np.uint8)
Q8_0 = zeros(4, 34, dtype=np.uint8)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (zeros(4, 4), {"format": "int3"}, "format: expected .*'q4_k' or .*, got 'int3'"),
        (FP8, {}, "scales: data of float8_e4m3fn needs them"),
        (None, {}, "data: expected a tensor"),
        (zeros(4, 4, dtype=np.int32), {}, "format: there is none that has data of int32 with no"),
        (BYTES, {"scales": zeros(4, 2, dtype=E8M0)}, "format: must be named"),
        (zeros(4, 4), {"format": "bf16"}, "data: expected dtype bfloat16, got float32"),
        (zeros(4), {}, r"data: expected shape \[N, K\] or \[E, N, K\]"),
        (zeros(0, 4, 4), {}, "data: expected E from 1"),
        (zeros(4, 0), {}, "data: expected K from 1"),
        (np.broadcast_to(np.float32(0), (2**20 + 1, 4)), {}, "data: expected N from 1 to 1048576"),
        (FP8[:, :48], {"format": "mxfp8"}, "data: .* multiple of mxfp8's block of 32, got 48"),
        (FP8, {"format": "mxfp8"}, "scales: expected dtype .*e8m0fnu, got no tensor"),
        (FP8, {"scales": zeros(4, 1, dtype=E8M0)}, r"scales: .* = \[4, 2\], got \[4, 1\]"),
        (FP8, {"format": "block_fp8", "scales": zeros(1, 1, dtype=bfloat16)}, "scales: .* float32"),
        (zeros(4, 4), {"format": "fp32", "scales": zeros(1, 1)}, "scales: fp32 has none"),
        (FP8, {"scales": zeros(1, 1), "tensor_scale": 2}, "tensor_scale: block_fp8 has none"),
        (BYTES, {"scales": FP8[:, :4], "tensor_scale": zeros(4)}, "tensor_scale: expected shape"),
        (BYTES, {}, "format: uint8 data needs scales, or the name of a GGUF format"),
        (BYTES, {"format": "q8_k"}, "format: expected .* got 'q8_k'"),
        (BYTES, {"format": "q8_0"}, "data: .* whole q8_0 blocks of 34 bytes, got 32 bytes"),
        (zeros(4, 144), {"format": "q4_k"}, "data: expected dtype uint8, got float32"),
        (Q8_0, {"format": "q8_0", "scales": zeros(4, 1)}, "scales: q8_0 has none"),
        (Q8_0, {"format": "q8_0", "shape": (4, 64)}, r"data: is truncated .* \[4, 32\] in q8_0"),
        (Q8_0.ravel()[1:], {"format": "q8_0", "shape": (4, 32)}, "data: is truncated .* 135 elem"),
        (Q8_0, {"format": "fp32"}, "data: expected rows of bytes that hold whole float32"),
        (zeros(4), {"shape": (4,)}, r"shape: expected \[N, K\] or \[E, N, K\], got \[4\]"),
        (zeros(4), {"shape": (-1, 2)}, "shape: expected"),
        (zeros(4, 4), {"repack": "yes"}, "repack: expected False or True"),
    ],
)
def test_refused_weights(data, options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.Weights(data, **options)


GATE, DOWN, SHARED = (
    weights(3, 4, 8),
    weights(3, 8, 4),
    tw.Experts(weights(4, 8), None, weights(8, 2)),
)
INSIDE = zeros(3, 8, 8)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": zeros(2, 7), "out": None}, ValueError, r"experts.down: .* = \[7, 4\], got \[8, 4\]"),
        ({"x": zeros(8)}, ValueError, r"x: expected shape \[T, H\]"),
        ({"ids": zeros(2, 2)}, ValueError, "ids: expected dtype int32 or int64"),
        ({"ids": [[0, 0]]}, ValueError, r"ids: expected shape \[T, top_k\] = \[2, any\]"),
        ({"weights": zeros(2, 3)}, ValueError, r"weights: .* = \[2, 2\], got \[2, 3\]"),
        ({"ids": [[0] * 17] * 2, "weights": zeros(2, 17)}, tw.UnsupportedError, "ids: .* to 16"),
        ({"experts": tw.Experts(GATE, None, DOWN)}, ValueError, r"experts.gate: .*\[2 I, H\]"),
        ({"experts": tw.Experts(GATE, DOWN, DOWN)}, ValueError, r"experts.up: .*\[I, H\]"),
        ({"experts": tw.Experts(weights(2, 4, 8), GATE, DOWN)}, ValueError, "experts.gate: .* 3 m"),
        (
            {"experts": tw.Experts(weights(1025, 2, 8), None, weights(1025, 8, 1))},
            tw.UnsupportedError,
            "experts: expected E from 1 to 1024",
        ),
        (
            {"experts": tw.Experts(tw.Weights(INSIDE), None, DOWN), "out": INSIDE[1, :2]},
            ValueError,
            "out: is written, but its memory overlaps experts.gate",
        ),
        ({"experts": (GATE, GATE, DOWN)}, TypeError, "experts: expected Experts, got tuple"),
        ({"kernel": "library"}, tw.UnsupportedError, "kernel: no library takes experts"),
        ({"kernel": "fast"}, ValueError, "kernel: expected None or 'gemv'"),
        ({"experts": None}, ValueError, "experts.gate: expected weights"),
        (
            {"shared": tw.Experts(GATE, GATE, DOWN)},
            ValueError,
            "shared: expected one expert, got 3",
        ),
        ({"shared_gate": zeros(8)}, ValueError, "shared_gate: needs a shared expert"),
        ({"shared": SHARED, "shared_gate": zeros(2, 8)}, ValueError, "shared_gate: expected shape"),
    ],
)
def test_refused_calls_write_nothing(change, kind, message):
    out = zeros(2, 8) + 5
    good = {"x": zeros(2, 8), "ids": [[0, 1]] * 2, "weights": zeros(2, 2), "out": out}
    with pytest.raises(kind, match=f"^{message}"):
        tw.moe(**good | {"experts": tw.Experts(GATE, GATE, DOWN)} | change)
    assert (out == 5).all()


def test_experts_are_made_of_weights():
    with pytest.raises(TypeError, match=r"^down: expected Weights, got ndarray"):
        tw.Experts(GATE, GATE, zeros(3, 8, 4))


def test_transformers_experts_without_a_copy():
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextSparseMoeBlock

    torch.manual_seed(0)
    sizes = {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "num_experts": 12}
    config = transformers.Qwen3NextConfig(hidden_size=48, num_experts_per_tok=3, **sizes)
    config._experts_implementation = "eager"
    block, x = Qwen3NextSparseMoeBlock(config), torch.randn(5, 48)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    shared = block.shared_expert
    out = tw.moe(
        x,
        tw.Experts(
            tw.Weights(block.experts.gate_up_proj), None, tw.Weights(block.experts.down_proj)
        ),
        *tw.moe_route(x @ block.gate.weight.T, 3),
        shared=tw.Experts(
            *(tw.Weights(m.weight) for m in (shared.gate_proj, shared.up_proj, shared.down_proj))
        ),
        shared_gate=block.shared_expert_gate.weight,
    )
    torch.testing.assert_close(out, block(x[None])[0])


def test_flat_bytes_need_a_shape():
    with pytest.raises(TypeError, match=r"^data: expected an array, or a shape with bytes"):
        tw.Weights(bytes(144), "q4_k")
