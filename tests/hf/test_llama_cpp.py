"""Files from llama.cpp's own converter, quantiser and splitter. The tests are skipped unless
LLAMA_CPP names its source folder and its programs are on the PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.hf.gguf_support import model_of
from tests.hf.support import (
    ARCHITECTURES,
    distance,
    generate,
    hf,
    logits_of,
    torch,
    transformers,
    typical_distance,
)
from tests.hf.test_gguf_families import KIMI, NEMOTRON
from tests.hf.test_real import QUESTION, folder  # noqa: F401
from tests.hf.tiny_models import tiny_causal_lm

SOURCE = os.environ.get("LLAMA_CPP")
pytestmark = [pytest.mark.long, pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP is not set")]


def run(*words):
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not on the PATH")
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-2000:]


def convert(checkpoint, path, *options):
    script = Path(SOURCE, "convert_hf_to_gguf.py")
    if not script.exists():
        pytest.skip("LLAMA_CPP has no converter")
    pytest.importorskip("sentencepiece")
    run(sys.executable, script, checkpoint, "--outfile", path, *options)
    return path


def quantise(source, path, *words):
    run("llama-quantize", *words[:-1], source, path, words[-1], 1)
    return path


@pytest.mark.parametrize("family", sorted(ARCHITECTURES.keys() - {"qwen2"}))
def test_a_tiny_model_with_every_fusion(tmp_path, folder, family):  # noqa: F811
    """The converter knows only published tokenizers, so the model takes SmolLM2's. Beside Qwen2,
    transformers would change that one's rules."""
    sizes = {"vocab_size": 49152, "hidden_size": 256, "head_dim": 128, "initializer_range": 0.05}
    sizes |= {"tie_word_embeddings": True, "linear_num_key_heads": 3, "linear_num_value_heads": 9}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "norm_topk_prob": True}
    sizes["attention_bias"] = family == "llama"
    model, is_hybrid = model_of(family, **sizes), "next" in family or "3_5" in family
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    options = "--outtype", "f32", "--fuse-qkv", *["--fuse-gate-up-exps", "--no-mtp"] * is_hybrid
    path = convert(tmp_path, tmp_path / "m.gguf", *options)
    floats = hf.load(path, dtype="float32")
    torch.testing.assert_close(floats.state_dict(), model.state_dict())
    assert distance(logits_of(floats), logits_of(model)) < 1e-4

    small = hf.load(quantise(path, tmp_path / "q.gguf", "Q5_K_M"), dtype="float32")
    small.generate(torch.tensor([[5, 9]]), max_new_tokens=3, min_new_tokens=3)
    report = hf.report_of(small)
    assert report.looped == 2 and not report.widened
    logits = logits_of(small)
    hf.unpatch(small)
    assert typical_distance(logits, logits_of(small)) < 0.03
    for name, weight in model.named_parameters():
        assert distance(small.get_parameter(name), weight) < 0.06, name


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_oss", {}),
        ("nemotron_h", NEMOTRON),
        ("nemotron_h", NEMOTRON | {"moe_latent_size": 32, "n_group": 2}),
        ("kimi_linear", KIMI | {"q_lora_rank": None, "mlp_layer_types": ["sparse"] * 4}),
    ],
)
def test_a_tiny_model_of_another_family(tmp_path, folder, family, changes):  # noqa: F811
    model = tiny_causal_lm(family, vocab_size=49152, **changes)
    if family == "kimi_linear":  # The converter reads the published config's names.
        linear = {"full_attn_layers": [3], "head_dim": 32, "short_conv_kernel_size": 4}
        model.config.update({"linear_attn_config": linear, "first_k_dense_replace": 0})
        model.config.update({"num_shared_experts": 1, "moe_router_activation_func": "sigmoid"})
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    path = convert(tmp_path, tmp_path / "m.gguf", "--outtype", "f32")
    floats = hf.load(path, dtype="float32")
    torch.testing.assert_close(floats.state_dict(), model.state_dict())
    assert distance(logits_of(floats), logits_of(model)) < 1e-4
    small = hf.load(quantise(path, tmp_path / "q.gguf", "MXFP4_MOE"))
    assert "experts" in hf.report_of(small).replaced.values() and not hf.report_of(small).widened
    for name, weight in model.named_parameters():
        assert distance(small.get_parameter(name), weight) < 0.15, name


def test_smollm2_quantised_and_split(tmp_path, folder):  # noqa: F811
    whole = convert(folder, tmp_path / "m.gguf", "--outtype", "bf16", "--fuse-qkv")
    small, stem = quantise(whole, tmp_path / "q.gguf", "Q5_K_M"), tmp_path / "part"
    run("llama-gguf-split", "--split-max-tensors", 80, "--no-tensor-first-split", small, stem)
    first, *others = sorted(tmp_path.glob("part-*"))
    text, notes = generate(first, QUESTION)
    assert text == "The capital of France is Paris.\n" and len(others) > 1
    assert "widened" not in notes and "decode steps replay a program" in notes
    ours, theirs = hf.load_tokenizer(first), transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": topics["exceptions"]}]
    ids = theirs.apply_chat_template(chat).input_ids
    assert ours.apply_chat_template(chat).input_ids == ids
    assert ours.decode(ids) == theirs.decode(ids)
