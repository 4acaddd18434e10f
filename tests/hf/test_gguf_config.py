"""A GGUF file's keys: a file alone is followed, and one that contradicts a model is refused."""

import math
import re

import numpy as np
import pytest

import tilewright as tw
from tests.hf.gguf_support import config_in, empty_like, model_of, whole_gguf, write_file
from tests.hf.support import ARCHITECTURES, distance, hf, logits_of

MOE = "qwen3_5_moe_text"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN_KEYS = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}
YARN_KEYS[".rope.scaling.original_context_length"] = 16
LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def scaled(rope, family="llama"):
    rope = {"rope_theta": 1e4} | rope
    return model_of(family, rope_parameters=rope, max_position_embeddings=64)


def llama3_factors(tensors, length=32):
    """A frequency that turns under once in the trained context is divided by 8, one that turns over
    4 times is kept, and those between are blended."""
    turns = length * 1e4 ** (-np.arange(8) / 8) / (2 * math.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / 8))


def assert_followed(model, path):
    """From the file alone, and beside the model's config."""
    expected = logits_of(model)
    for config in (config_in(path), model.config):
        loaded = empty_like(config)
        hf.patch(loaded, gguf=path)
        hf.unpatch(loaded)
        assert distance(logits_of(loaded), expected) < 1e-5


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_file_alone_gives_the_models_logits(tmp_path, family):
    """No value is a default of transformers."""
    rope = {"rope_type": "default", "rope_theta": 5e6}
    changes = {"rms_norm_eps": 0.03, "rope_parameters": rope, "num_attention_heads": 4}
    changes |= {"num_key_value_heads": 2, "tie_word_embeddings": "qwen3" in family}
    if "next" in family or "3_5" in family:
        changes |= {"linear_num_key_heads": 3, "linear_num_value_heads": 9}
        changes |= {"linear_conv_kernel_dim": 3, "linear_value_head_dim": 8}
        rope["partial_rotary_factor"] = 0.5
    if family == "llama":
        changes["mlp_bias"] = True
    if family == "qwen3_moe":
        changes |= {"norm_topk_prob": True, "attention_bias": True}
    model = model_of(family, **changes)
    assert_followed(model, whole_gguf(model, tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("rope", "keys", "change"),
    [
        (YARN, YARN_KEYS, len),
        (YARN | {"beta_slow": 0.1}, YARN_KEYS | {".rope.scaling.yarn_beta_slow": 0.1}, len),
        (YARN, YARN_KEYS | {".rope.scaling.yarn_attn_factor": 0.8782488562869419}, len),
        (LINEAR, {".rope.scaling.type": "linear", ".rope.scaling.factor": 2.0}, len),
        (LINEAR, {".rope.scaling.factor": 2.0}, len),
        (LINEAR, {".rope.scale_linear": 2.0}, len),
        (LLAMA3, {}, llama3_factors),
        ({}, {".rope.scaling.type": "none", ".rope.scaling.factor": 4.0}, len),
        ({"rope_type": "dynamic", "factor": 2.0}, {}, len),
        ({}, {".rope.freq_base": None, ".attention.sliding_window": 64}, len),
        ({}, {".attention.head_count_kv": [1, 1, 1], ".logit_scale": 0.0}, len),
    ],
)
def test_keys_that_agree_are_followed(tmp_path, rope, keys, change):
    model = scaled(rope)
    assert_followed(model, whole_gguf(model, tmp_path / "m.gguf", keys, change))


def test_another_attention_factor_needs_the_models_config(tmp_path):
    """The key does not say whether it replaces YaRN's scale or multiplies it."""
    model = scaled(YARN | {"attention_factor": 1.5})
    path = whole_gguf(
        model, tmp_path / "m.gguf", YARN_KEYS | {".rope.scaling.yarn_attn_factor": 1.5}
    )
    with pytest.raises(tw.UnsupportedError, match=r"yarn_attn_factor is 1\.5"):
        hf.load(path)
    hf.patch(loaded := empty_like(model.config), gguf=path)
    assert distance(logits_of(loaded), logits_of(model)) < 1e-4


@pytest.mark.parametrize("rope", [YARN, LINEAR])
def test_a_config_may_scale_rope_where_the_file_is_silent(tmp_path, rope):
    model = scaled(rope)
    loaded = empty_like(model.config)
    hf.patch(loaded, gguf=whole_gguf(model, tmp_path / "m.gguf"))
    assert distance(logits_of(loaded), logits_of(model)) < 1e-4


def test_llama_3_1_alone_replays_a_program(tmp_path):
    rope = {"rope_theta": 1e4} | LLAMA3 | {"original_max_position_embeddings": 8192}
    model = model_of("llama", rope_parameters=rope, max_position_embeddings=131072)
    path = whole_gguf(model, tmp_path / "m", change=lambda tensors: llama3_factors(tensors, 8192))
    loaded = hf.load(path, dtype="float32")
    assert loaded.model.rotary_emb.inv_freq.equal(model.model.rotary_emb.inv_freq)
    loaded.generate(loaded.dummy_inputs["input_ids"][:1], max_new_tokens=3, min_new_tokens=3)
    assert hf.report_of(loaded).looped == 2


@pytest.mark.parametrize("key", [".expert_weights_norm", ".norm_top_k_prob"])
def test_experts_weights_that_are_not_normalised(tmp_path, key):
    model = model_of("qwen3_moe", norm_topk_prob=False)
    assert_followed(model, whole_gguf(model, tmp_path / "m.gguf", {key: False}))


def contradicts(model, path, name, stated, own):
    message = f"{name} is {stated} in the file, but {own} in the config"
    with pytest.raises(ValueError, match=f"^gguf: .*{re.escape(message)}"):
        hf.patch(model, gguf=path)


@pytest.fixture(scope="module")
def hybrid():
    return model_of(MOE, rope_parameters={"rope_theta": 1e6})


# For each key, a value in the file and what the message says that the model has instead.
CONTRADICTIONS = {
    "rope.freq_base": (5e6, "1000000"),
    "rope.dimension_count": (16, "4"),
    "rope.dimension_sections": ([1, 1, 0, 0], "[11, 11, 10]"),
    "rope.scaling.attn_factor": (1.5, "1"),
    "attention.layer_norm_rms_epsilon": (1e-5, "1e-06"),
    "attention.head_count": (8, "2"),
    "attention.head_count_kv": (2, "1"),
    "attention.key_length": (64, "16"),
    "attention.value_length": (64, "16"),
    "attention.sliding_window": (8, "0"),
    "attention.scale": (0.5, "0.25"),
    "attention.causal": (False, "True"),
    "block_count": (4, "3"),
    "ssm.conv_kernel": (2, "4"),
    "ssm.state_size": (8, "16"),
    "ssm.group_count": (4, "2"),
    "ssm.time_step_rank": (3, "6"),
    "ssm.inner_size": (48, "96"),
    "rope.mrope_interleaved": (False, "True"),
    "expert_count": (8, "4"),
    "expert_used_count": (1, "2"),
    "expert_weights_norm": (False, "True"),
    "expert_weights_scale": (2.5, "1"),
    "expert_gating_func": (2, "1"),
    "final_logit_softcapping": (30.0, "0"),
}


@pytest.mark.parametrize("key", CONTRADICTIONS)
def test_a_key_that_contradicts_the_model(tmp_path, hybrid, key):
    value, own = CONTRADICTIONS[key]
    path = write_file(tmp_path / "m.gguf", "qwen35moe", {f".{key}": value}, {})
    contradicts(hybrid, path, f"qwen35moe.{key}", str(value).removesuffix(".0"), own)


def test_a_key_by_layer_that_contradicts_the_model(tmp_path, hybrid):
    path = write_file(tmp_path / "m.gguf", "qwen35moe", {".attention.head_count_kv": [0, 2, 0]}, {})
    contradicts(hybrid, path, "qwen35moe.attention.head_count_kv", 2, 1)


def test_heads_that_have_the_same_shapes(tmp_path):
    many = model_of("llama", num_attention_heads=8, num_key_value_heads=8, head_dim=16)
    few = model_of("llama", num_attention_heads=2, num_key_value_heads=2, head_dim=64)
    contradicts(few, whole_gguf(many, tmp_path / "m.gguf"), "llama.attention.head_count", 8, 2)


@pytest.mark.parametrize(
    ("rope", "keys", "change", "conflict"),
    [
        ({}, YARN_KEYS, len, ("rope.scaling", "yarn by 4", "none")),
        ({}, {".rope.scale_linear": 2.0}, len, ("rope.scaling", "linear by 2", "none")),
        (YARN, {".rope.scaling.type": "none"}, len, ("rope.scaling", "none", "yarn by 4")),
        (YARN | {"factor": 2.0}, YARN_KEYS, len, ("rope.scaling", "yarn by 4", "yarn by 2")),
        (
            YARN | {"original_max_position_embeddings": 32},
            YARN_KEYS,
            len,
            ("context_length", 16, 32),
        ),
        (YARN, YARN_KEYS | {".rope.scaling.yarn_beta_fast": 8.0}, len, ("beta_fast", 8, 32)),
        ({}, {}, llama3_factors, ("rope_freqs.weight[1]", "3.2995", 1)),
        (
            LLAMA3 | {"factor": 32.0},
            {},
            llama3_factors,
            ("rope_freqs.weight[1]", "3.2995", "4.3782"),
        ),
        (LLAMA3, {}, len, ("rope_freqs.weight", "absent", "the scaling llama3")),
    ],
)
def test_scaling_that_contradicts_the_model(tmp_path, rope, keys, change, conflict):
    model = scaled(rope)
    contradicts(model, whole_gguf(model, tmp_path / "m.gguf", keys, change), *conflict)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({".expert_count": 8}, "llama.expert_count is 8, and only 0 is supported"),
        ({".attention.sliding_window": 8}, "llama.attention.sliding_window is 8, and only 0"),
        ({".rope.dimension_count": 8}, "llama.rope.dimension_count is 8, and only 16"),
        ({".rope.scaling.type": "longrope"}, "llama.rope.scaling is longrope, and only none"),
        (YARN_KEYS | {".rope.scaling.yarn_log_multiplier": 0.1}, ".*multiplier is 0.1, and only 0"),
        (
            {".attention.layer_norm_rms_epsilon": None},
            ".* as llama.attention.layer_norm_rms_epsilon, got no such key",
        ),
        ({".attention.head_count": 0}, "expected a positive number as llama.attention.head_count"),
        (
            {".attention.head_count_kv": [1, 2, 1]},
            r".* as llama.attention.head_count_kv, got \[1, 2",
        ),
    ],
)
def test_a_file_alone_that_cannot_be_followed(tmp_path, keys, message):
    path = whole_gguf(model_of("llama"), tmp_path / "m.gguf", keys)
    with pytest.raises((ValueError, tw.UnsupportedError), match=f"^gguf: {message}"):
        config_in(path)


def test_another_architecture_alone(tmp_path):
    with pytest.raises(tw.UnsupportedError, match=r"^gguf: expected one of .* got gemma3"):
        config_in(write_file(tmp_path / "m.gguf", "gemma3", {}, {}))
