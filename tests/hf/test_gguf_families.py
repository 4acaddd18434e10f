"""GGUF files of gpt-oss, whose experts are stored otherwise than transformers holds them."""

import copy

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
