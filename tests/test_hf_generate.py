"""The command line on small models, and on files that it must refuse."""

import os
import string

import numpy as np
import pytest

from .hf_support import generate, tiny_model, torch, transformers, write_gguf

pytest.importorskip("accelerate")
TOKENS = ["<|endoftext|>", *string.ascii_lowercase, "ab", "yz"]


def model_of(family):
    return tiny_model(family, vocab_size=len(TOKENS))


def whole_gguf(model, path, add=lambda writer: None):
    """With the config and the tokenizer."""
    c = model.config

    def describe(writer):
        writer.add_block_count(c.num_hidden_layers)
        writer.add_embedding_length(c.hidden_size)
        writer.add_feed_forward_length(c.intermediate_size)
        writer.add_head_count(c.num_attention_heads)
        writer.add_head_count_kv(c.num_key_value_heads)
        writer.add_key_length(c.head_dim)
        writer.add_rope_freq_base(c.rope_parameters["rope_theta"])
        writer.add_layer_norm_rms_eps(c.rms_norm_eps)
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(TOKENS)
        writer.add_token_types([3] + [1] * (len(TOKENS) - 1))
        writer.add_token_merges(["a b", "y z"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)
        add(writer)

    return write_gguf(model, path, describe=describe)


@pytest.fixture
def folder(tmp_path):
    model_of("qwen3").save_pretrained(tmp_path)
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    transformers.Qwen2Tokenizer(vocabulary, [("a", "b")]).save_pretrained(tmp_path)
    return tmp_path


def refuses(message, *words):
    with pytest.raises(SystemExit, match=f"^tilewright: {message}"):
        generate(*words)


def test_a_gguf_file_alone_gives_the_models_text(tmp_path):
    model = model_of("qwen3")
    ids = torch.tensor([[TOKENS.index(token) for token in ("c", "ab", "d")]])
    expected = model.generate(ids, max_new_tokens=8, eos_token_id=0)[0, 3:].tolist()
    path = whole_gguf(model, tmp_path / "model.gguf")
    text, notes = generate(path, "cabd", "--dtype", "float32", "--max-new-tokens", 8, "--compare")
    assert len(expected) == 8
    assert text == ("".join(TOKENS[token] for token in expected) + "\n") * 2
    assert notes.endswith("the texts are the same\n")


@pytest.mark.parametrize(
    "scale",
    [
        lambda writer: writer.add_string("qwen3.rope.scaling.type", "yarn"),
        lambda writer: writer.add_rope_scaling_factor(4),
        lambda writer: writer.add_float32("qwen3.rope.scale_linear", 2),
        lambda writer: writer.add_tensor("rope_freqs.weight", np.ones(8, np.float32)),
    ],
)
def test_scaled_rope_needs_the_models_own_config(folder, scale):
    path = whole_gguf(model_of("qwen3"), folder / "model.gguf", scale)
    refuses("gguf: transformers does not read its scaling of RoPE. Name the model", path, "a")
    words = "abc", "--max-new-tokens", 4, "--dtype", "float32"
    assert generate(folder, *words, "--gguf", path)[0] == generate(folder, *words)[0]


@pytest.mark.parametrize("length", [0, 10, 300, 9000])
def test_a_truncated_gguf_file(tmp_path, length):
    path = whole_gguf(model_of("qwen3"), tmp_path / "model.gguf")
    os.truncate(path, length)
    refuses("gguf: .* is truncated or is not a GGUF file", path, "a")


def test_a_gguf_file_of_weights_alone(tmp_path):
    path = write_gguf(model_of("qwen3"), tmp_path / "model.gguf")
    refuses("gguf: transformers reads no (config|tokenizer) from it .* Name the model", path, "a")


def test_a_damaged_folder(folder):
    refuses("there is no folder", folder / "missing", "a")
    os.truncate(folder / "model.safetensors", 5000)
    refuses("the weights of .* are damaged", folder, "a")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    refuses("prompt: has no tokens; are the model's tokenizer files missing", folder, "a")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["", "--raw"], "prompt: has no tokens$"),
        (["a", "--gguf", "missing.gguf"], "there is no file missing.gguf"),
        (["a", "--expert-budget", 1], "expert_budget: the model has no experts"),
    ],
)
def test_wrong_arguments(folder, words, message):
    refuses(message, folder, *words)
