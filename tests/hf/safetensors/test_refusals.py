"""Folders that `hf.load` must refuse, with the file, the tensor and the cause."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from tests.hf.safetensors.support import (
    AWQ,
    GPTQ,
    SCHEMES,
    compressed,
    dense_model,
    quantised,
    safetensors,
    save,
    tensor_of,
    write,
)
from tests.hf.support import hf, tiny_model, torch
from tests.hf.tiny_models import tiny_causal_lm
from tilewright import UnsupportedError

LAYER = "model.layers.0"
O_PROJ = f"{LAYER}.self_attn.o_proj"
SECOND = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"
INT4 = SCHEMES["ct int4"][1]


def refuses(folder, message):
    with pytest.raises((ValueError, UnsupportedError), match=message):
        hf.load(folder)


@pytest.fixture(scope="module")
def clean_folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clean"), dense_model(), "fp8", shards=3)


@pytest.fixture
def folder(clean_folder, tmp_path):
    return shutil.copytree(clean_folder, tmp_path / "folder")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r": model\S+ is truncated: it ends at byte \d+ of \d+"),
        (lambda data: data[:100], " is truncated within its header"),
        (lambda data: b"", " is truncated within its header"),
        (lambda data: data + b"more", " is damaged: it has 4 bytes after its tensors"),
        (lambda data: data[:100].ljust(len(data), b"\0"), " is damaged or unfinished"),
        (lambda data: b"<!DOCTYPE html>", " is damaged, or is not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), r": \S+ has a damaged entry"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), r": \S+ has \d+ bytes, which is not F16"),
        (lambda data: data.replace(b'"F32"', b'"X32"'), r": \S+ has the type X32, which is not"),
        (lambda data: data.replace(b"E4M3", b"E5M2"), r": \S+ has the type F8_E5M2, which is not"),
        (lambda data: data.replace(b"layers", b"lawyer"), r" lacks model.layers\S+, which model"),
    ],
)
def test_a_damaged_shard(folder, damage, message):
    (folder / SECOND).write_bytes(damage((folder / SECOND).read_bytes()))
    refuses(folder, SECOND + message)


def test_a_missing_shard_or_index(folder):
    os.remove(folder / SECOND)
    refuses(folder, f"{SECOND} is missing; {INDEX} says that it holds model")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": "../b.safetensors"}}))
    refuses(folder, f"{INDEX} puts a outside the folder")
    (folder / INDEX).write_text("{}")
    refuses(folder, f"{INDEX} has no weight_map")
    (folder / INDEX).write_text("{")
    refuses(folder, f"cannot read .*{INDEX}")
    os.remove(folder / INDEX)
    refuses(folder, f"{INDEX} is missing, although model-00001")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 8, "sym": False}, "8 asymmetric bits"),
        (GPTQ | {"dynamic": {"+:.*o_proj": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point False"),
        ({"quant_method": "fp8", "weight_block_size": [0, 64]}, r"weight_block_size \[0, 64\]"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ({"quant_method": "auto-round", "rotation_config": {"a": 1}}, "rotation_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        (INT4 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "the sparsity format '.*'"),
        (INT4 | {"format": "marlin-24"}, "format 'marlin-24'"),
        (INT4 | {"format": "dense"}, "format 'dense'"),
        (compressed("pack-quantized", num_bits=3), "num_bits 3"),
        (compressed("int-quantized", symmetric=False), "asymmetric int8 weights by tensor"),
    ],
)
def test_a_scheme_that_is_not_supported(tmp_path, settings, cause):
    save(tmp_path, dense_model().config, {}, settings)
    refuses(tmp_path, rf"config.json: {settings['quant_method']} with {cause} is not supported")


def test_a_scheme_without_a_layout_is_left_to_transformers(tmp_path, monkeypatch):
    """Unless transformers would ignore what sets it apart."""
    model = dense_model()
    monkeypatch.setattr(hf._checkpoint, "load", lambda *_: model)
    assert hf.load(save(tmp_path, model.config, {}, GPTQ | {"bits": 3})) is model
    save(tmp_path, model.config, {}, GPTQ | {"bits": 3, "adapter": {"rank": 8}})
    refuses(tmp_path, "gptq with adapter is not supported$")


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qzeros", lambda zeros: zeros - 1, "is not 128, although the scheme is symmetric"),
        ("scales", lambda scales: scales.float() * 1.0003, "has a scale that float16 cannot hold"),
    ],
)
def test_8_bits_that_are_not_q8_0(tmp_path, part, change, message):
    def edit(tensors):
        tensors[f"{O_PROJ}.{part}"] = change(tensors[f"{O_PROJ}.{part}"])

    write(tmp_path, dense_model(), "gptq 8 bits act-order", change=edit)
    refuses(tmp_path, f"{O_PROJ}.{part} {message}")


@pytest.mark.parametrize(
    ("named", "stored", "right"), [("gptq", 8, "gptq_v2"), ("gptq_v2", 7, "gptq")]
)
def test_symmetric_gptq_of_the_other_version(tmp_path, named, stored, right):
    """Every weight would be off by a step."""
    tensors = quantised(model := dense_model(), SCHEMES["gptq"][2])
    tensors[f"{O_PROJ}.qzeros"].view(torch.uint8).fill_(0x11 * stored)
    save(tmp_path, model.config, tensors, GPTQ | {"checkpoint_format": named})
    refuses(tmp_path, f"{O_PROJ}.qzeros .* set its checkpoint_format to {right}$")
    for change in {"checkpoint_format": right}, {"checkpoint_format": named, "sym": False}:
        hf.load(save(tmp_path, model.config, tensors, GPTQ | change))


@pytest.mark.parametrize("part", ["weight", "weight_zero_point"])
@pytest.mark.parametrize("number", [-9, 8])
def test_unpacked_int4_that_is_out_of_range(tmp_path, part, number):
    def edit(tensors):
        tensors[f"{O_PROJ}.{part}"][3, -1] = number

    write(tmp_path, dense_model(), "ct int4 unpacked", change=edit)
    refuses(tmp_path, f"{O_PROJ}.{part} .*has a number that does not fit 4 bits")


def test_settings_that_are_malformed_unknown_or_absent(tmp_path):
    tensors = quantised(model := dense_model(), SCHEMES["gptq"][2])
    save(tmp_path, model.config, tensors, INT4 | {"config_groups": ["a"]})
    refuses(tmp_path, "config.json: its quantisation settings are malformed")
    save(tmp_path, model.config, tensors, {"quant_method": "novel"})
    refuses(tmp_path, "quantised by novel, which is not supported")
    (other := save(tmp_path / "other", model.config, tensors) / "quantize_config.json").write_text(
        '{"quant_method": "novel"}'
    )
    refuses(other.parent, "quantize_config.json: novel with a file of settings")
    save(tmp_path, model.config, tensors)
    refuses(tmp_path, r"model.safetensors: \S+qweight is I32, and the config has no scheme for it")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_tensor_of_a_matrix_is_required_with_its_shape(tmp_path, scheme):
    _, settings, draw = SCHEMES[scheme]
    tensors = quantised(model := dense_model(), draw, O_PROJ)
    optional = ("input_scale", "input_global_scale", "weight_shape", "weight_g_idx")
    optional += ("g_idx",) * ("act-order" not in scheme)
    for name in [name for name in tensors if O_PROJ in name and not name.endswith(optional)]:
        save(tmp_path, model.config, {k: v for k, v in tensors.items() if k != name}, settings)
        refuses(tmp_path, rf"the weights of {tmp_path} lack {O_PROJ}\.")
        longer = torch.cat([torch.atleast_1d(tensors[name])] * 3)
        save(tmp_path, model.config, tensors | {name: longer}, settings)
        refuses(tmp_path, rf"model.safetensors: {name} is \w+ \[.*, and the config expects ")


@pytest.mark.parametrize(
    ("scheme", "part", "value", "message"),
    [
        ("gptq", "g_idx", torch.ones(64).int(), "g_idx does not put 64 columns into each group"),
        ("gptq", "bias", torch.ones(128), "no place for .*o_proj.bias, in model.safetensors"),
        ("ct int4", "weight_shape", torch.tensor([128, 60]), r"is \[128, 60\], and the config"),
        ("ct int4", "weight_zero_point", torch.ones(128, 2).char(), "zero_point is not zero"),
        ("ct int8", "weight_zero_point", torch.ones(128, 1).char(), "zero_point is not zero"),
        ("ct nvfp4", "weight_global_scale", torch.zeros(1), "global_scale is zero"),
        ("modelopt fp8", "weight_scale", torch.tensor(torch.nan), "scale that is not finite"),
        ("modelopt nvfp4", "pre_quant_scale", torch.ones(64), "no place for .*pre_quant_scale"),
        ("fp8", "weight", torch.ones(128, 64), "no place for .*o_proj.weight_scale_inv"),
    ],
)
def test_a_tensor_that_would_give_wrong_values(tmp_path, scheme, part, value, message):
    write(tmp_path, dense_model(), scheme, change=lambda t: t.update({f"{O_PROJ}.{part}": value}))
    refuses(tmp_path, message)


def test_columns_that_the_kernels_cannot_take(tmp_path):
    write(tmp_path, dense_model(intermediate_size=72), "awq")
    refuses(tmp_path, "down_proj.qweight has 72 columns, and int4 needs a multiple of 32")


def test_experts_that_are_missing_spare_or_stored_differently(tmp_path):
    model, expert = dense_model("qwen3_moe"), f"{LAYER}.mlp.experts.2.up_proj"
    write(tmp_path, model, "awq", change=lambda tensors: tensors.pop(f"{expert}.qzeros"))
    refuses(tmp_path, f"lack {expert}.qzeros")
    spare = {expert.replace("2", "4") + ".scales": torch.ones(1)}
    write(tmp_path, model, "awq", change=lambda tensors: tensors.update(spare))
    refuses(tmp_path, "no place for .*experts.4.up_proj.scales")
    write(tmp_path, model, "awq", pattern=r"experts\.[013]")
    refuses(tmp_path, "experts.2.gate_proj.weight is in floats, but not as .* in int4 is")


def test_a_layer_that_cannot_be_quantised(tmp_path):
    norm = {"model.norm.weight": torch.ones(128).to(torch.float8_e4m3fn)}
    write(tmp_path, dense_model(), "fp8", change=lambda tensors: tensors.update(norm))
    refuses(tmp_path, "model.norm.weight is F8_E4M3, but its layer needs floats")


def test_tensors_that_transformers_would_join(tmp_path):
    model = tiny_model("olmo_hybrid")
    model.config.quantization_config = {"quant_method": "fp8"}
    model.save_pretrained(tmp_path)
    refuses(tmp_path, r"model.safetensors: \S+_conv1d.weight needs a conversion that is not")


@pytest.mark.parametrize("scheme", ["ct fp8", "ct int4", "awq"])
def test_experts_without_a_gate(tmp_path, scheme):
    model = tiny_causal_lm("nemotron_h")
    model.save_pretrained(tmp_path)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if re.search(r"experts\.\d", name)]:
        parts, _ = SCHEMES[scheme][2](np.random.default_rng(0), (*tensors.pop(name).shape,))
        tensors |= {name.removesuffix("weight") + key: tensor_of(x) for key, x in parts.items()}
    save(tmp_path, model.config, tensors, SCHEMES[scheme][1])
    refuses(tmp_path, r"experts\.0\.up_proj\.\w+ needs a conversion that is not supported")


def test_no_weight_is_read_before_a_refusal(tmp_path, monkeypatch):
    write(tmp_path, dense_model(), "awq", change=lambda tensors: tensors.pop("lm_head.weight"))
    for method in "_fill", "mapped":
        monkeypatch.delattr(hf._safetensors._file.Stored, method)
    refuses(tmp_path, "lack lm_head.weight")
