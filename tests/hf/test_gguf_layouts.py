"""The layouts in which converters write a model: fused, Ollama's and split."""

import os
import re
import shutil

import numpy as np
import pytest

from tests.hf.gguf_support import (
    empty_like,
    gguf,
    model_of,
    refused,
    whole_gguf,
    write_file,
    write_parts,
)
from tests.hf.support import ARCHITECTURES, hf, logits_of, torch

QWEN3_5 = ["qwen3_5_text", "qwen3_5_moe_text"]
HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_value_head_dim": 32}


def model_for(family):
    if family == "llama":
        return model_of(family, attention_bias=True)
    if family == "qwen3_moe":
        return model_of(family, norm_topk_prob=True)
    return model_of(family, **HEADS if "3_5" in family else {})


def fusing(**fusions):
    def change(tensors):
        for fused, parts in fusions.items():
            for name in [name for name in tensors if f".{parts[-1]}." in name]:
                arrays = [tensors.pop(name.replace(parts[-1], part)) for part in parts]
                axis = int("exps" in fused)
                tensors[name.replace(parts[-1], fused)] = np.concatenate(arrays, axis)

    return change


GDN = {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}
QKV = {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}
EXPERTS = {"ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}
OLLAMA = {".attention.head_count_kv": [0, 1, 0], ".rope.dimension_sections": [11, 11, 10]}
OLLAMA |= {".ssm.v_head_reordered": True, ".rope.mrope_interleaved": True, ".vision.block_count": 1}


def as_ollama(tensors):
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)
    for name in "v.blk.0.attn_qkv.weight", "v.post_norm.weight", "mtp.layers.0.norm.weight":
        tensors[name] = np.zeros(4, np.float32)


def with_draft_layer(tensors):
    for name in "blk.3.nextn.enorm.weight", "blk.3.attn_qkv.weight":
        tensors[name] = np.ones(4, np.float32)


LAYOUTS = {
    "fused GDN": (QWEN3_5, {}, fusing(**GDN)),
    "fused qkv": (ARCHITECTURES, {}, fusing(**QKV)),
    "all fused": (QWEN3_5[1:], {}, fusing(**GDN, **QKV, **EXPERTS)),
    "Ollama": (QWEN3_5, OLLAMA, as_ollama),
    "draft": (QWEN3_5[:1], {".block_count": 4, ".nextn_predict_layers": 1}, with_draft_layer),
    "split": (["llama", *QWEN3_5], None, None),
}


def decoded(model):
    """The logits of a prompt and of three steps, which must take the program and its loop."""
    out = model.generate(
        torch.tensor([[5, 9, 2, 7]]),
        max_new_tokens=4,
        min_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    report = hf.report_of(model)
    assert report.looped == 3 and not (report.declined or report.left or report.widened)
    return torch.stack(out.logits)


@pytest.mark.parametrize(
    ("layout", "family"), [(name, family) for name in LAYOUTS for family in LAYOUTS[name][0]]
)
def test_a_layout_gives_the_plain_files_logits(tmp_path, layout, family):
    model, (_, keys, change) = model_for(family), LAYOUTS[layout]
    plain = hf.load(whole_gguf(model, tmp_path / "plain", kind="Q8_0"), dtype="float32")
    if change:
        path = whole_gguf(model, tmp_path / "sha256-0f3a", keys, change, "Q8_0")
    else:
        path = write_parts(model, tmp_path / "m", kind="Q8_0")[2]
    assert torch.equal(decoded(hf.load(path, dtype="float32")), decoded(plain))
    beside_config = empty_like(model.config)
    hf.patch(beside_config, gguf=path)
    assert torch.equal(logits_of(beside_config), logits_of(plain))


def test_fused_floats_give_the_model_back(tmp_path):
    model = model_for(QWEN3_5[1])
    path = whole_gguf(model, tmp_path / "m", change=fusing(**GDN, **QKV, **EXPERTS))
    torch.testing.assert_close(hf.load(path, dtype="float32").state_dict(), model.state_dict())


def test_value_heads_in_the_models_own_order(tmp_path, monkeypatch):
    model = model_for(QWEN3_5[0])
    monkeypatch.setattr("tests.hf.support._tiled", lambda array, *_, **__: array)
    path = whole_gguf(model, tmp_path / "m", OLLAMA | {".ssm.v_head_reordered": False}, as_ollama)
    torch.testing.assert_close(hf.load(path, dtype="float32").state_dict(), model.state_dict())


@pytest.fixture(scope="module")
def hybrid():
    return model_for(QWEN3_5[0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1.attn_qkv", lambda t: t[:-1], r"blk.1.attn_qkv.weight of .*m has the shape \[95, 32\]"),
        ("1.attn_qkv", lambda t: t[:64], ".*, so it cannot be attn_q, attn_k, attn_v"),
        ("1.attn_qkv", lambda t: t[:-2], r".* got \[15, 32\] in the attn_k of blk.1.attn_qkv.w"),
        ("0.ssm_beta_alpha", lambda t: t[:, 0], r"blk.0.ssm_beta_alpha.weight .* shape \[18\]"),
        ("2.attn_qkv_gate", lambda t: t[1:], r"expected \[384, 32\] .* of blk.2.attn_qkv_gate"),
        ("2.ssm_out", lambda t: None, ".*m has no tensor blk.2.ssm_out.weight"),
        ("1.attn_k", lambda t: np.ones((16, 32), "f"), ".*m has both .*attn_k"),
    ],
)
def test_a_fused_tensor_that_is_wrong(tmp_path, hybrid, name, change, message):
    def edit(tensors):
        fusing(**GDN, **QKV)(tensors)
        if (array := change(tensors.pop(f"blk.{name}.weight", None))) is not None:
            tensors[f"blk.{name}.weight"] = array

    refused(hybrid, whole_gguf(hybrid, tmp_path / "m", change=edit), message)


def rewritten(path, keys=(), change=len):
    reader = gguf.GGUFReader(path)
    own = {key: field.contents() for key, field in reader.fields.items() if "split." in key}
    tensors = {tensor.name: tensor.data.copy() for tensor in reader.tensors}
    change(tensors)
    write_file(path, "qwen35", own | dict(keys), tensors)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[2].unlink(), "part 3 of 4 is missing: {2}"),
        (lambda parts: parts[0].unlink(), "part 1 of 4 is missing: {0}"),
        (lambda parts: os.truncate(parts[3], 9000), r"{3} is truncated .* and \S+ ends at \d+"),
        (lambda parts: shutil.copy(parts[1], parts[2]), "{2} is not part 3 .* split.no is 1, not"),
        (lambda parts: rewritten(parts[3], {"split.count": 5}), "{3} is not part 4 .* is 5, not 4"),
        (lambda parts: rewritten(parts[3], change=dict.popitem), r"{0} is damaged: its parts have"),
        (
            lambda parts: rewritten(parts[3], change=lambda t: t.update(x=t.popitem()[1])),
            r"{0} has no tensor \S+ for ",
        ),
        (
            lambda parts: rewritten(
                parts[3], change=lambda t: t.update({"token_embd.weight": t.popitem()[1]})
            ),
            "token_embd.weight is in both {1} and {3}",
        ),
    ],
)
def test_a_split_file_that_is_not_whole(tmp_path, hybrid, damage, message):
    parts = write_parts(hybrid, tmp_path / "m")
    damage(parts)
    refused(hybrid, parts[1], message.format(*(re.escape(str(part)) for part in parts)))


def test_a_part_that_has_been_renamed(tmp_path, hybrid):
    path = write_parts(hybrid, tmp_path / "m")[0].rename(tmp_path / "m.gguf")
    refused(hybrid, path, ".*m.gguf is one of 4 parts, but its name does not end as -00001-of-")
