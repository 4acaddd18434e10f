"""Weights from the files that the gguf and safetensors packages write, as they read them."""

import mmap

import numpy as np
import pytest

import tilewright as tw
from reference.weights import FORMATS, GGUF, PLAIN, Stored, import_gguf, random_weights
from tests.gemm.support import matrix, tokens
from tests.support import same_bits

X = tokens(3, 512)
GGUF_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
GGUF_TYPES |= {format: format.removeprefix("gguf_").upper() for format in GGUF}


def through_gguf(path, arrays, **options):
    """`arrays` maps names to the name of a type and its data."""
    gguf = import_gguf()
    writer = gguf.GGUFWriter(path, "test", **options)
    for name, (kind, data) in arrays.items():
        writer.add_tensor(name, data.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("format", GGUF_TYPES)
def test_gguf_tensors_are_used_from_the_mapped_file(tmp_path, format):
    stored, path = matrix(format, 10, 512), tmp_path / "model.gguf"
    tensor = through_gguf(path, {"w": (GGUF_TYPES[format], stored.data)})["w"]
    assert not tensor.data.flags.writeable
    start, size = tensor.data_offset, tensor.n_bytes
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    made = [
        tw.Weights(tensor),
        tw.Weights(tensor, format),
        tw.Weights(tensor.data, format),
        tw.Weights(memoryview(mapped)[start : start + size], format, shape=(10, 512)),
    ]
    repacked, expected = tw.Weights(tensor, repack=True), tw.linear(X, stored.weights())
    del tensor, mapped
    for weights in *made, repacked:
        assert (weights.format, weights.shape) == (format, (10, 512))
        assert same_bits(tw.linear(X, weights), expected)

    np.memmap(path, mode="r+")[start:] = 0
    assert not any(tw.linear(X, weights).any() for weights in made)
    assert same_bits(tw.linear(X, repacked), expected)


def test_gguf_experts_of_mixed_types(tmp_path):
    rng = np.random.default_rng(0)
    parts = [
        random_weights(rng, format, (3, *shape))
        for format, shape in [("q4_k", (32, 512)), ("q5_k", (32, 512)), ("q8_0", (512, 32))]
    ]
    arrays = {part.format: (GGUF_TYPES[part.format], part.data) for part in parts}
    read = tw.Experts(*map(tw.Weights, through_gguf(tmp_path / "model.gguf", arrays).values()))
    routing = [[0, 2], [1, 0], [2, 1]], np.ones((3, 2), np.float32)
    expected = tw.moe(X, tw.Experts(*(part.weights() for part in parts)), *routing)
    assert same_bits(tw.moe(X, read, *routing), expected)


def test_what_gguf_quantises():
    gguf, values = import_gguf(), matrix("fp32", 10, 512).data
    stored = Stored(gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q8_0), "q8_0")
    out = tw.linear(np.eye(512, dtype=np.float32), stored.weights(), precise=True)
    np.testing.assert_array_equal(out.T, stored.values())
    np.testing.assert_allclose(out.T, values, atol=np.abs(values).max() / 200)


def test_refused_gguf_tensors(tmp_path):
    blocks = matrix("q4_k", 4, 512).data
    arrays = {
        "good": ("Q4_K", blocks),
        "activations": ("Q8_K", np.zeros((4, 292), np.uint8)),
        "interleaved": ("MXFP4", np.zeros((4, 17), np.uint8)),
        "norm": ("F32", np.zeros(8, np.float32)),
    }
    read = through_gguf(tmp_path / "model.gguf", arrays)
    good = read["good"]
    swapped = through_gguf(tmp_path / "big.gguf", arrays, endianess=import_gguf().GGUFEndian.BIG)
    for tensor, format, kind, message in [
        (read["activations"], None, tw.UnsupportedError, "data: .* Q4_K, .* got Q8_K in activ"),
        (read["interleaved"], "mxfp4", ValueError, "format: interleaved is 'gguf_mxfp4', got"),
        (read["norm"], None, ValueError, r"shape: expected \[N, K\] or \[E, N, K\], got \[8\]"),
        (swapped["good"], None, tw.UnsupportedError, "data: good .* other byte order"),
        (good, "q5_k", ValueError, "format: good is 'q4_k', got 'q5_k'"),
        (good._replace(data=good.data[:3]), None, ValueError, r"data: is truncated .*\[3, 512\]"),
        (good._replace(data=good.data.ravel()[:-1]), None, ValueError, "data: is truncated"),
    ]:
        with pytest.raises(kind, match=f"^{message}"):
            tw.Weights(tensor, format)


@pytest.mark.parametrize("format", FORMATS)
def test_safetensors_through_numpy(tmp_path, format):
    """That loader has no small floats, so they are stored as bytes."""
    safetensors = pytest.importorskip("safetensors.numpy")
    stored, path = matrix(format, 10, 512), tmp_path / "model.safetensors"
    plain = stored.placed(lambda a: a.view(np.uint8) if a.itemsize == 1 else a)
    safetensors.save_file(plain.arrays(), path)
    weights = tw.Weights(format=format, **safetensors.load_file(path))
    assert same_bits(tw.linear(X, weights), tw.linear(X, stored.weights()))


@pytest.mark.parametrize("format", FORMATS)
def test_safetensors_through_torch(tmp_path, format):
    torch, safetensors = map(pytest.importorskip, ["torch", "safetensors.torch"])
    stored, path = matrix(format, 10, 512), tmp_path / "model.safetensors"

    def as_torch(array):
        name = "float4_e2m1fn_x2" if array.dtype == np.uint8 else array.dtype.name
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, name))

    safetensors.save_file(stored.placed(as_torch).arrays(), path)
    made = [tw.Weights(**safetensors.load_file(path))]
    if format in PLAIN:
        raw = safetensors.load_file(path)["data"].view(torch.uint8).flatten()
        made.append(tw.Weights(raw, format, shape=(10, 512)))
    assert all(same_bits(tw.linear(X, w), tw.linear(X, stored.weights())) for w in made)
