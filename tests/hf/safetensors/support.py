"""Folders in each quantisation scheme, with random codes whose values are known in float64."""

import copy
import json
import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tests.hf.support import tiny_model, torch

safetensors = pytest.importorskip("safetensors.torch")
_E4M3, _E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
QUANTISED = r"(_proj|_qkv|_qkvz|_z|\.w\d)\.weight$"


def tensor_of(array):
    array = np.array(array, order="C")
    if array.dtype == _E4M3:
        return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _scales(rng, shape, columns, spread, dtype):
    """They keep the scale of the input, for codes with this spread."""
    return np.asarray(rng.uniform(0.5, 1.5, shape) / spread / columns**0.5).astype(dtype)


def _spread(scales, shape, block):
    rows, columns = (np.arange(size) // side for size, side in zip(shape, block, strict=True))
    return scales.astype(float)[rows[:, None], columns]


def _words(codes, bits=4, order=range(8)):
    """Packs the last axis into int32, from the lowest bits."""
    each = 32 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)]).reshape(len(codes), -1, each)
    fields = codes[..., [*order][:each]].astype(np.int64) << bits * np.arange(each)
    return fields.sum(-1).astype(np.uint32).view(np.int32)


def _eight_bits(rng, shape, kind=_E4M3, block=None, scale="weight_scale", dtype=np.float32):
    """`block` is None for the tensor, and has a width of 0 for a row."""
    sides = [side or size for side, size in zip(block or shape, shape, strict=True)]
    codes = rng.normal(0, 30, shape).clip(-127, 127).astype(np.float32).astype(kind)
    scales = _scales(rng, -(-np.array(shape) // sides), shape[1], 30, dtype)
    values = codes.astype(float) * _spread(scales, shape, sides)
    return {"weight": codes, scale: scales if block else scales[0, 0]}, values


def _packed_int8(rng, shape):
    parts, values = _eight_bits(rng, shape, np.int8, (1, 0))
    parts["weight_packed"] = _words(parts.pop("weight").astype(int) + 128, 8)
    return parts, values


def _fp4(rng, shape):
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2], codes.view(_E2M1).astype(float)


def _microscaled(rng, shape, bits=4, names=("weight_packed", "weight_scale")):
    codes, values = _fp4(rng, shape)
    if bits == 8:
        codes = rng.normal(0, 3, shape).astype(_E4M3)
        values = codes.astype(float)
    scales = rng.integers(120, 123, (shape[0], shape[1] // 32), np.uint8)
    codes = codes.reshape(shape[0], -1, 16) if names[0] == "weight_blocks" else codes
    values = values * 2 ** (_spread(scales, shape, (1, 32)) - 127)
    return dict(zip(names, (codes, scales), strict=True)), values


def _nvfp4(rng, shape, divides):
    codes, values = _fp4(rng, shape)
    scales = rng.uniform(50, 150, (shape[0], shape[1] // 16)).astype(_E4M3)
    whole, wide = _scales(rng, (), shape[1], 300, np.float32), _spread(scales, shape, (1, 16))
    if divides:
        parts = {"weight_packed": codes, "weight_global_scale": (1 / whole)[None]}
        parts["input_global_scale"], wide = whole[None], wide / parts["weight_global_scale"]
    else:
        parts, wide = {"weight": codes, "weight_scale_2": whole, "input_scale": whole}, wide * whole
    return parts | {"weight_scale": scales}, values * wide.astype(np.float32)


def _int4(rng, shape, maker, group, has_zeros=True, permutes=None):
    """With `permutes` "shared", matrices of the same width have the same order."""
    rows, columns = shape
    groups = np.arange(columns) // (group or columns)
    if permutes:
        groups = (np.random.default_rng(0) if permutes == "shared" else rng).permutation(groups)
    codes, grid = rng.integers(16, size=shape), (rows, groups.max() + 1)
    zeros = rng.integers(16, size=grid) if has_zeros else np.full(grid, 8)
    scales = _scales(rng, grid, columns, 6, ml_dtypes.bfloat16 if maker == "ct" else np.float16)
    values = (codes - zeros[:, groups]) * scales.astype(float)[:, groups]
    if maker == "ct":
        parts = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": shape}
        parts |= {"weight_zero_point": _words(zeros.T).T} if has_zeros else {}
        return parts | ({"weight_g_idx": groups.astype(np.int32)} if permutes else {}), values
    if maker == "ct bytes":
        parts = {"weight": np.int8(codes - 8), "weight_scale": scales}
        return parts | {"weight_zero_point": np.int8(zeros - 8)}, values
    if maker == "awq":
        pack = partial(_words, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, values
    stored = _words(zeros.T) - np.int32(0x11111111 if maker == "gptq" else 0)
    parts = {"qweight": _words(codes).T, "qzeros": stored, "scales": scales.T}
    return parts | {"g_idx": groups.astype(np.int32)}, values


def _int8(rng, shape, maker, group=64):
    """Symmetric, by group. GPTQ's is in act-order."""
    groups = np.arange(shape[1]) // group
    groups = groups if maker == "ct" else np.random.default_rng(0).permutation(groups)
    codes, grid = rng.integers(256, size=shape), (shape[0], groups.max() + 1)
    scales = _scales(rng, grid, shape[1], 80, ml_dtypes.bfloat16 if maker == "ct" else np.float16)
    values = (codes - 128) * scales.astype(float)[:, groups]
    if maker == "ct":
        return {"weight_packed": _words(codes, 8), "weight_scale": scales}, values
    parts = {"qweight": _words(codes, 8).T, "qzeros": _words(np.full(grid, 127).T, 8)}
    return parts | {"scales": scales.T, "g_idx": groups.astype(np.int32)}, values


def compressed(format, inputs=None, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


_FP8 = partial(compressed, "float-quantized", type="float", num_bits=8)
_INT4 = partial(compressed, "pack-quantized", type="int", num_bits=4, strategy="group")
_FP4 = partial(compressed, type="float", num_bits=4)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
# The format that it must have once loaded, its config, and what draws a matrix.
SCHEMES = {
    "fp8": (
        "block_fp8",
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(_eight_bits, block=(128, 128), scale="weight_scale_inv", dtype=ml_dtypes.bfloat16),
    ),
    "fp8 by tensor": ("fp8", {"quant_method": "fp8"}, _eight_bits),
    "mxfp8": (
        "mxfp8",
        {"quant_method": "mxfp8"},
        partial(_microscaled, bits=8, names=("weight", "weight_scale_inv")),
    ),
    "mxfp4": (
        "mxfp4",
        {"quant_method": "mxfp4"},
        partial(_microscaled, names=("weight_blocks", "weight_scales")),
    ),
    "modelopt fp8": ("fp8", {"quant_method": "modelopt", "quant_algo": "FP8"}, _eight_bits),
    "modelopt nvfp4": ("nvfp4", {"quant_algo": "NVFP4"}, partial(_nvfp4, divides=False)),
    "ct fp8": ("fp8", _FP8(strategy="channel"), partial(_eight_bits, block=(1, 0))),
    "ct fp8 blocks": (
        "block_fp8",
        _FP8(strategy="block", block_structure=[256, 128]),
        partial(_eight_bits, block=(256, 128)),
    ),
    "ct int8": (
        "int8",
        compressed("int-quantized", strategy="channel"),
        partial(_eight_bits, kind=np.int8, block=(1, 0), dtype=np.float16),
    ),
    "ct packed int8": ("int8", compressed("pack-quantized", strategy="channel"), _packed_int8),
    "ct int8 by group": (
        "q8_0",
        compressed("pack-quantized", group_size=64),
        partial(_int8, maker="ct"),
    ),
    "ct nvfp4": (
        "nvfp4",
        _FP4("nvfp4-pack-quantized", strategy="tensor_group", group_size=16),
        partial(_nvfp4, divides=True),
    ),
    "ct mxfp4": ("mxfp4", _FP4("mxfp4-pack-quantized", group_size=32), _microscaled),
    "ct int4": (
        "int4",
        _INT4(group_size=32),
        partial(_int4, maker="ct", group=32, has_zeros=False),
    ),
    "ct int4 act-order": (
        "int4",
        _INT4(group_size=64, symmetric=False),
        partial(_int4, maker="ct", group=64, permutes="shared"),
    ),
    "ct int4 unpacked": (
        "int4",
        compressed("int-quantized", num_bits=4, group_size=64, symmetric=False),
        partial(_int4, maker="ct bytes", group=64),
    ),
    "gptq": ("int4", GPTQ, partial(_int4, maker="gptq", group=128)),
    "gptq v2 by row": (
        "int4",
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
        partial(_int4, maker="gptq_v2", group=None),
    ),
    "gptq act-order": (
        "int4",
        GPTQ | {"desc_act": True},
        partial(_int4, maker="gptq", group=128, permutes="shared"),
    ),
    "gptq 8 bits act-order": (
        "q8_0",
        GPTQ | {"bits": 8, "group_size": 64, "desc_act": True},
        partial(_int8, maker="gptq"),
    ),
    "awq": ("int4", AWQ, partial(_int4, maker="awq", group=64)),
}


def dense_model(family="qwen3", **changes):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "head_dim": 32, "initializer_range": 0.08}
    if family.startswith(("qwen3_5", "qwen3_next")):
        sizes |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        sizes["linear_value_head_dim"] = 32
    if re.search("next|moe", family):  # One and a half of FP8's blocks and of GPTQ's groups.
        sizes["moe_intermediate_size"] = 192
    if family != "qwen3_5_moe_text":
        sizes["intermediate_size"] = 192
    return tiny_model(family, **sizes | changes).requires_grad_(False)


def as_published(model):
    """Views of the weights, with a tensor for each expert's matrix and none for a tied head."""
    tensors, is_mixtral = {}, model.config.model_type == "mixtral"
    names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    names = {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]} if is_mixtral else names
    for name, weight in model.state_dict().items():
        name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
        owner, _, own_name = name.rpartition(".")
        if own_name in names:
            for number, expert in enumerate(weight):
                halves = zip(names[own_name], expert.chunk(len(names[own_name])), strict=True)
                tensors |= {f"{owner}.{number}.{half}.weight": rows for half, rows in halves}
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors[name] = weight
    return tensors


def quantised(model, draw, pattern=QUANTISED):
    """Returns the tensors of a checkpoint, and gives the model their values."""
    tensors, rng = as_published(model), np.random.default_rng(1)
    for name in [name for name in tensors if re.search(pattern, name)]:
        weight = tensors.pop(name)
        parts, values = draw(rng, tuple(weight.shape))
        weight.copy_(torch.as_tensor(values))
        parts = {
            key: part if torch.is_tensor(part) else tensor_of(part) for key, part in parts.items()
        }
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    return tensors


def save(folder, config, tensors, settings=None, shards=1):
    """Shards take the tensors in turn, so those of one matrix lie in several."""
    config = copy.deepcopy(config)
    if settings:
        config.quantization_config = settings
    config.save_pretrained(folder)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        own = {name: tensors[name].contiguous().clone() for name in places if places[name] == file}
        safetensors.save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write(folder, model, scheme, shards=1, pattern=QUANTISED, change=lambda tensors: None):
    _, settings, draw = SCHEMES[scheme]
    change(tensors := quantised(model, draw, pattern))
    return save(folder, model.config, tensors, settings, shards)


def formats_of(model):
    return {name: w.format for name, w in model.named_parameters() if hasattr(w, "format")}


def assert_same_weights(loaded, model):
    ours, theirs = loaded.state_dict(), model.state_dict()
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].dtype == weight.dtype and ours[name].equal(weight), name
