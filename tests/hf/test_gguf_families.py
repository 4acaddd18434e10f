"""GGUF files of gpt-oss and Nemotron-H. test_llama_cpp.py has those of the real converter."""

import copy
import importlib

import pytest

from tests.hf.gguf_support import gguf, refused, vocabulary, write_file
from tests.hf.support import distance, hf, logits_of, torch, typical_distance
from tests.hf.test_families import WINDOWED, ops  # noqa: F401
from tests.hf.tiny_models import tiny_causal_lm

NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
    "model.layers": "blk", "input_layernorm": "attn_norm", "mlp.router": "ffn_gate_inp",
    "post_attention_layernorm": "post_attention_norm", "self_attn.sinks": "attn_sinks.weight",
    "self_attn.o_proj": "attn_output", **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
}  # fmt: skip
KEYS = {
    ".block_count": 2, ".context_length": 131072, ".embedding_length": 64,
    ".attention.head_count": 4, ".attention.head_count_kv": 2, ".attention.key_length": 16,
    ".attention.layer_norm_rms_epsilon": 1e-5, ".attention.sliding_window": 8,
    ".expert_count": 8, ".expert_used_count": 2, ".rope.freq_base": 150000.0,
    ".rope.scaling.type": "yarn", ".rope.scaling.factor": 32.0,
    ".rope.scaling.original_context_length": 4096,
}  # fmt: skip
NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"], "n_groups": 2,
    "mamba_num_heads": 4, "mamba_head_dim": 32, "routed_scaling_factor": 2.5, "n_group": 1,
}  # fmt: skip
NEMOTRON_KEYS = {
    ".block_count": 4, ".attention.head_count_kv": [0, 0, 2, 0], ".ssm.conv_kernel": 4,
    ".ssm.state_size": 16, ".ssm.group_count": 2, ".ssm.time_step_rank": 4, ".ssm.inner_size": 128,
    ".expert_weights_norm": True, ".expert_weights_scale": 2.5, ".attention.sliding_window": None,
}  # fmt: skip


@pytest.fixture(scope="module")
def model():
    return tiny_causal_lm("gpt_oss", **WINDOWED).requires_grad_(False)


def write(model, path, kind="F32", keys=None):
    """The experts' matrices get the type `kind`."""
    tensors, kind = {}, gguf.GGMLQuantizationType[kind]
    for name, weight in model.state_dict().items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        block, _, own = name.partition("mlp.experts.")
        if not own:
            tensors[name] = weight.numpy()
            continue
        halves = {"gate": weight[..., ::2], "up": weight[..., 1::2]}
        for part, values in (halves if "gate_up" in own else {"down": weight}).items():
            if own.endswith("bias"):
                tensors[f"{block}ffn_{part}_exps.bias"] = values.numpy()
            else:
                rows = gguf.quants.quantize(values.mT.contiguous().numpy(), kind)
                tensors[f"{block}ffn_{part}_exps.weight"] = rows, kind
    return write_file(path, "gpt-oss", KEYS | vocabulary() | (keys or {}), tensors)


@pytest.mark.parametrize("kind", ["F32", "MXFP4"])
@pytest.mark.parametrize("weights", [None, "int8"])
def test_gpt_oss(model, tmp_path, kind, weights, ops, monkeypatch):  # noqa: F811
    loaded = hf.load(write(model, tmp_path / "m.gguf", kind), dtype="float32", weights=weights)
    report, logits = hf.report_of(loaded), logits_of(loaded)
    assert not report.left and not report.widened and ops["moe"] == ops["attention"] == 2
    hf.unpatch(dense := copy.deepcopy(loaded))
    assert typical_distance(logits, logits_of(dense)) < 0.02
    if (kind, weights) == ("F32", None):
        torch.testing.assert_close(dense.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert distance(logits, logits_of(model)) < 1e-4
    for name, weight in model.named_parameters():
        assert distance(dense.get_parameter(name), weight) < 0.15, name
    monkeypatch.setattr(hf._layers._moe, "_runnable", lambda *_: None)  # As on a GPU.
    assert typical_distance(logits_of(loaded), logits) < 0.02


def test_a_patched_model_takes_a_file_again(model, tmp_path):
    path, patched = write(model, tmp_path / "m.gguf", "MXFP4"), copy.deepcopy(model)
    for _ in range(2):
        hf.patch(patched, gguf=path)
        assert logits_of(patched).equal(logits_of(hf.load(path, dtype="float32")))


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({".attention.sliding_window": 9}, {}, "gpt-oss.attention.sliding_window is 9"),
        ({".attention.sliding_window_pattern": 3}, {}, "gpt-oss.attention.sliding_window_pattern"),
        ({".rope.freq_base_swa": 1e4}, {}, "gpt-oss.rope.freq_base_swa"),
        ({}, {"layer_types": ["full_attention"] * 2}, "the pattern of windows"),
        ({}, {"swiglu_limit": 5.0}, "swiglu_limit is 7"),
    ],
)
def test_a_file_that_contradicts_the_config(model, tmp_path, keys, changes, message):
    other = copy.deepcopy(model)
    other.config.update(changes)
    refused(other, write(model, tmp_path / "m.gguf", keys=keys), message)


def write_nemotron(model, path, kind="F32", keys=None):
    architecture = "nemotron_h_moe" if "moe" in model.config.layers_block_type else "nemotron_h"
    tensors, kind = {}, gguf.GGMLQuantizationType[kind]
    for parameter, weight in model.state_dict().items():
        name = importlib.import_module("tilewright.hf._gguf._nemotron").name_for(parameter)
        if "attn_q" in name or "attn_k" in name:
            weight = weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        if name.endswith(("ssm_a", "ssm_d")):
            weight = (-weight.exp() if name.endswith("a") else weight)[:, None]
        elif "ssm_norm" in name or "conv1d.weight" in name:
            weight = weight.view(2, -1) if "norm" in name else weight[:, 0]
        elif weight.ndim > 1 and "gate_inp" not in name:
            tensors[name] = gguf.quants.quantize(weight.numpy(), kind), kind
            continue
        tensors[name] = weight.numpy()
    keys = KEYS | NEMOTRON_KEYS | vocabulary() | (keys or {})
    return write_file(path, architecture, keys, tensors)


@pytest.mark.parametrize("last", ["moe", "mlp"])
def test_nemotron_h(tmp_path, last, ops):  # noqa: F811
    kinds = ["linear_attention", last, "full_attention", last]
    model = tiny_causal_lm("nemotron_h", **NEMOTRON | {"layers_block_type": kinds})
    for correction in model.buffers():
        correction.uniform_(-0.3, 0.3)
    floats = hf.load(path := write_nemotron(model, tmp_path / "m.gguf"), dtype="float32")
    torch.testing.assert_close(floats.state_dict(), model.state_dict())
    assert distance(logits_of(floats), logits_of(model)) < 1e-4
    assert ops["mamba2_layer"] == ops["attention"] == 1 and ops["moe"] == kinds.count("moe")
    small = hf.load(write_nemotron(model, tmp_path / "q.gguf", "Q8_0"))
    assert not hf.report_of(small).widened
    assert typical_distance(logits_of(small), logits_of(model)) < 0.04
    assert small.generate(torch.tensor([[5, 9]]), min_new_tokens=3, max_new_tokens=3).numel() == 5
    hf.patch(again := copy.deepcopy(model), gguf=path)
    assert logits_of(again).equal(logits_of(floats))
    for key, name in ("ssm.group_count", "n_groups"), ("attention.scale", ".*attention.scale"):
        path = write_nemotron(model, tmp_path / "other.gguf", keys={f".{key}": 4})
        refused(model, path, f"{name} is 4 in the file")
