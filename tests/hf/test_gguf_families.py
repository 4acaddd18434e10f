"""GGUF files of gpt-oss, Nemotron-H and Kimi Linear.
test_llama_cpp.py has those of the real converter."""

import copy
import importlib

import pytest

import tilewright as tw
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
KIMI = {"v_head_dim": 32, "num_local_experts": 8, "num_experts_per_tok": 2, "n_group": 1}
KIMI |= {"linear_head_dim": 32, "qk_nope_head_dim": 32, "routed_scaling_factor": 2.5}
KIMI_KEYS = {
    ".block_count": 4, ".attention.head_count_kv": [0, 0, 1, 0], ".ssm.conv_kernel": 4,
    ".kda.head_dim": 32, ".attention.kv_lora_rank": 32, ".attention.key_length_mla": 40,
    ".attention.value_length_mla": 32, ".rope.dimension_count": 8, ".expert_gating_func": 2,
    ".expert_weights_scale": 2.5, ".attention.sliding_window": None,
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


def assert_runs_its_rounded_weights(loaded, model, rounding):
    """The portable kernels do not round tokens to bfloat16, which would change some experts."""
    hf.unpatch(dense := copy.deepcopy(loaded))
    hf.patch(portable := copy.deepcopy(loaded), context=tw.Context(isa="portable"))
    assert distance(logits_of(portable), logits_of(dense)) < 2e-3
    for name, weight in model.state_dict().items():
        assert distance(dense.state_dict()[name], weight) < rounding, name


@pytest.mark.parametrize("kind", ["F32", "MXFP4"])
@pytest.mark.parametrize("weights", [None, "int8"])
def test_gpt_oss(model, tmp_path, kind, weights, ops, monkeypatch):  # noqa: F811
    loaded = hf.load(write(model, tmp_path / "m.gguf", kind), dtype="float32", weights=weights)
    report, logits = hf.report_of(loaded), logits_of(loaded)
    assert not report.left and not report.widened and ops["moe"] == ops["attention"] == 2
    assert_runs_its_rounded_weights(loaded, model, 0.15)
    if (kind, weights) == ("F32", None):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert distance(logits, logits_of(model)) < 1e-4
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


def name_for(architecture, parameter):
    families = importlib.import_module("tilewright.hf._gguf._families").FAMILIES
    return families[architecture].name_for(parameter)


def write_nemotron(model, path, kind="F32", keys=None):
    architecture = "nemotron_h_moe" if "moe" in model.config.layers_block_type else "nemotron_h"
    tensors, kind = {}, gguf.GGMLQuantizationType[kind]
    for parameter, weight in model.state_dict().items():
        name = name_for(architecture, parameter)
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


def kimi_tensors(name, weight):
    if "conv1d" in name:
        parts = zip("qkv", weight[None].chunk(3, 1), strict=True)
        return {name.replace("conv1d", f"conv1d_{x}"): part for x, part in parts}
    if "kv_b" in name:
        keys, values = weight.unflatten(0, (4, -1)).chunk(2, 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if "gate_up" in name:
        halves = zip(("gate", "up"), weight.chunk(2, 1), strict=True)
        return {name.replace("gate_up", x): half for x, half in halves}
    return {name: -weight.exp() if name.endswith("ssm_a") else weight}


def write_kimi(model, path, kind="F32", keys=None):
    tensors, kind = {}, gguf.GGMLQuantizationType[kind]
    for parameter, whole in model.state_dict().items():
        for name, weight in kimi_tensors(name_for("kimi-linear", parameter), whole).items():
            tensors[name] = array = weight.contiguous().numpy()
            if weight.ndim in (2, 3) and "gate_inp" not in name:
                tensors[name] = gguf.quants.quantize(array, kind), kind
    return write_file(path, "kimi-linear", KEYS | KIMI_KEYS | vocabulary() | (keys or {}), tensors)


DENSE = {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]}


@pytest.mark.parametrize(
    ("family", "changes", "writer", "counts"),
    [
        ("nemotron_h", NEMOTRON, write_nemotron, {"mamba2_layer": 1, "moe": 2}),
        ("nemotron_h", NEMOTRON | DENSE, write_nemotron, {"mamba2_layer": 1, "moe": 0}),
        ("kimi_linear", KIMI, write_kimi, {"kda_layer": 3, "moe": 3}),
        ("kimi_linear", KIMI | {"q_lora_rank": None}, write_kimi, {"kda_layer": 3, "moe": 3}),
    ],
)
def test_a_hybrid(tmp_path, family, changes, writer, counts, ops):  # noqa: F811
    model = tiny_causal_lm(family, **changes)
    for correction in model.buffers():
        correction.uniform_(-0.3, 0.3)
    floats = hf.load(path := writer(model, tmp_path / "m.gguf"), dtype="float32")
    torch.testing.assert_close(floats.state_dict(), model.state_dict())
    assert distance(logits_of(floats), logits_of(model)) < 1e-4
    assert ops["attention"] == 1 and {name: ops[name] for name in counts} == counts
    small = hf.load(writer(model, tmp_path / "q.gguf", "Q8_0"), dtype="float32")
    assert not hf.report_of(small).widened
    assert_runs_its_rounded_weights(small, model, 0.01)
    small = hf.load(tmp_path / "q.gguf")  # In bfloat16.
    assert small.generate(torch.tensor([[5, 9]]), min_new_tokens=3, max_new_tokens=3).numel() == 5
    hf.patch(again := copy.deepcopy(model), gguf=path)
    assert logits_of(again).equal(logits_of(floats))
    for key, name in (
        ("attention.layer_norm_rms_epsilon", ".*_eps.*"),
        ("attention.scale", ".*attention.scale"),
    ):
        path = writer(model, tmp_path / "other.gguf", keys={f".{key}": 4})
        refused(model, path, f"{name} is 4 in the file")
