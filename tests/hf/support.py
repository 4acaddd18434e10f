"""Small transformers models with random weights, and GGUF files of them."""

import contextlib
import importlib
import io
import re
from unittest import mock

import numpy as np
import pytest

from reference.isas import rounds_to_bf16
from tilewright.__main__ import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = importlib.import_module("tilewright.hf")

HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"]


def tiny_model(family, **changes):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 3, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    sizes |= {"head_dim": 16, "eos_token_id": None}
    if family in HYBRIDS:
        sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
        sizes["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
    if re.search("next|moe", family):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        sizes["shared_expert_intermediate_size"] = 64
    if family != "qwen3_5_moe_text":
        sizes["intermediate_size"] = 32
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Slow decays, so that the state matters.
            parameter.data.uniform_(-4, -1)
        elif parameter.ndim == 1:
            parameter.data += torch.rand_like(parameter) - 0.5
    return model


def run_layer_by_layer(monkeypatch):
    """Steps and prompts replay no program, as on a GPU or with a hook."""
    monkeypatch.setattr(hf._recorded._model, "_decode", lambda *_: None)
    monkeypatch.setattr(hf._recorded._loop, "obstacle", lambda *_: "the test runs layer by layer")


@torch.no_grad()
def logits_of(model, tokens=20):
    ids = torch.arange(2 * tokens, device=model.device).view(2, tokens) * 37 % 98 + 1
    return model(ids).logits.cpu()


@torch.no_grad()
def distance(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def typical_distance(ours, theirs):
    """That of the median token."""
    return float(((ours.double() - theirs).norm(dim=-1) / theirs.double().norm(dim=-1)).median())


def assert_same_but_for_tokens(ours, model, isa):
    """Beside GGUF weights the tokens are rounded: to 16-bit integers, or else to bfloat16, which
    may change some token's experts."""
    theirs = logits_of(model)
    if not rounds_to_bf16(isa):
        assert distance(ours, theirs) < 2e-3
    elif model.config.model_type == "qwen3_5_moe_text":
        assert typical_distance(ours, theirs) < 0.04
    else:
        assert distance(ours, theirs) < 0.04


ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"qwen3_next": "qwen3next", "qwen3_5_text": "qwen35"}
ARCHITECTURES["qwen3_5_moe_text"] = "qwen35moe"


def _tiled(array, config, axis=0):
    """Value heads from key head by key head, to the first of each key head and then the second."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    heads = np.split(array, values, axis)
    return np.concatenate(
        [heads[h % keys * (values // keys) + h // keys] for h in range(values)], axis
    )


def generate(*words):
    """The command's standard output and standard error."""
    text, notes, threads = io.StringIO(), io.StringIO(), torch.get_num_threads()
    command = mock.patch("sys.argv", ["tilewright", "generate", *map(str, words)])
    try:
        with command, contextlib.redirect_stdout(text), contextlib.redirect_stderr(notes):
            main()
    finally:
        torch.set_num_threads(threads)
    return text.getvalue(), notes.getvalue()


def _converted(name, array, config):
    """A parameter as llama.cpp stores it, under names that its table knows."""
    family = config.model_type
    if family == "llama" and re.search("[qk]_proj", name):
        halves = array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    if family in HYBRIDS and name.endswith("norm.weight") and "linear_attn" not in name:
        array = array + 1
    if "conv1d" in name or "shared_expert_gate" in name:
        array = array.squeeze()
    if name.endswith("A_log"):
        array = -np.exp(array)
    if family.startswith("qwen3_5") and "linear_attn" in name and ".norm." not in name:
        if re.search("qkv|conv1d", name):
            keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            array = np.concatenate([array[:keys], _tiled(array[keys:], config)])
        else:
            array = _tiled(array, config, axis=int("out_proj" in name))
    if "qkvz" in name:
        by_head, size = (
            array.reshape(config.linear_num_key_heads, -1, array.shape[1]),
            config.linear_key_head_dim,
        )
        cuts = [size, 2 * size, size + by_head.shape[1] // 2]
        *qkv, z = (part.reshape(-1, array.shape[1]) for part in np.split(by_head, cuts, 1))
        return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): z}
    if "gate_up_proj" in name:
        names = (name.replace("gate_up", half) + ".weight" for half in ("gate", "up"))
        return dict(zip(names, np.split(array, 2, 1), strict=True))
    return {
        re.sub("down_proj$", "down_proj.weight", name).replace("dt_bias", "dt_proj.bias"): array
    }


def write_gguf(model, path, kind_of=lambda name: "F32", describe=lambda writer: None):
    """`kind_of` gives each matrix's type from its name in the file, or None to leave it out."""
    gguf, config = pytest.importorskip("gguf"), model.config
    architecture = ARCHITECTURES[config.model_type]
    number = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer)
    for parameter, weight in model.named_parameters():
        for name, array in _converted(parameter, weight.detach().float().numpy(), config).items():
            name = names.get_name(name, (".weight", ".bias"))
            kind = "F32" if array.ndim == 1 or re.search("conv1d|gate_inp", name) else kind_of(name)
            if kind:
                kind = gguf.GGMLQuantizationType[kind]
                writer.add_tensor(
                    name, gguf.quants.quantize(np.ascontiguousarray(array), kind), raw_dtype=kind
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
