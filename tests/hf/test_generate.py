"""The command line on small models, and on files that it must refuse."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from tests.hf.gguf_support import TOKENS, lettered, refuses, vocabulary, whole_gguf, write_folder
from tests.hf.support import generate, torch, transformers, write_gguf
from tests.support import gpu_context

safetensors = pytest.importorskip("safetensors.torch")
SHORT = "cabd", "--dtype", "float32", "--max-new-tokens", 8
O_PROJ = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def model():
    return lettered()


@pytest.fixture(scope="module")
def greedy(model):
    """The tokens that follow SHORT's prompt, by plain forward passes."""
    ids = [TOKENS.index(token) for token in ("c", "ab", "d")]
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert 0 not in ids and ids[5] not in ids[:5]
    return ids[3:]


def text_of(ids):
    return "".join(TOKENS[token] for token in ids) + "\n"


@pytest.fixture(scope="module")
def clean_folder(model, tmp_path_factory):
    return write_folder(model, tmp_path_factory.mktemp("clean"))


@pytest.fixture
def folder(clean_folder, tmp_path):
    return shutil.copytree(clean_folder, tmp_path / "folder")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = safetensors.load(path.read_bytes())
    change(tensors)
    safetensors.save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("name", ["model.gguf", "M.GGUF", "sha256-0f3a"])
def test_a_gguf_file_alone_gives_the_models_text(tmp_path, model, greedy, name):
    from tilewright.hf._gguf import _file

    with mock.patch.object(_file, "parse", wraps=_file.parse) as parsed:
        text, notes = generate(whole_gguf(model, tmp_path / name), *SHORT, "--compare")
    assert text == text_of(greedy) * 2 and parsed.call_count == 1
    assert notes.count("The text is cut off by --max-new-tokens 8.\n") == 2
    assert notes.endswith("the texts are the same\n")


def test_activations_are_rounded_further_only_if_asked(clean_folder):
    assert "round_activations" not in generate(clean_folder, *SHORT)[1]
    notes = generate(clean_folder, *SHORT, "--round-activations", "int8")[1]
    assert "round_activations=('int8',)" in notes


def test_a_file_beside_a_folder_must_agree_with_it(folder, model, greedy):
    path = folder / "model.gguf"
    assert generate(folder, *SHORT, "--gguf", whole_gguf(model, path))[0] == text_of(greedy)
    whole_gguf(model, path, {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0})
    refuses(
        "gguf: qwen3.rope.scaling is yarn by 4 in the file, but none", folder, "a", "--gguf", path
    )
    whole_gguf(model, path, vocabulary([*TOKENS[:-1], "zy"]))
    refuses(
        "gguf: token 28 is 'zy' in the file, but 'yz' in the model's", folder, "a", "--gguf", path
    )


def stops_after_two(greedy, *words):
    with mock.patch("gc.collect"):  # It takes longer than the runs.
        text, notes = generate(*words, *SHORT, "--compare")
    assert text == text_of(greedy[:2]) * 2
    assert notes.count("(3 tokens)") == 2 and "cut off" not in notes


@pytest.mark.parametrize("key", ["eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids"])
def test_a_files_end_of_turn(tmp_path, clean_folder, model, greedy, key):
    end = [0, greedy[2]] if key.endswith("s") else greedy[2]
    path = whole_gguf(model, tmp_path / "m.gguf", vocabulary(**{key: end}))
    stops_after_two(greedy, path)
    if key == "eot_token_id":
        stops_after_two(greedy, clean_folder, "--gguf", path)


@pytest.mark.parametrize(
    "name", ["<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"]
)
def test_an_end_of_turn_that_only_its_name_tells(tmp_path, model, greedy, name):
    tokens = ["<eos>", *TOKENS[1:]]
    tokens[greedy[2]] = name
    merges = [" ".join(token) for token in tokens[-2:] if len(token) == 2]
    stops_after_two(greedy, whole_gguf(model, tmp_path / "m", vocabulary(tokens, merges=merges)))
    write_folder(model, tmp_path, tokens)
    edit(tmp_path / "tokenizer_config.json", eos_token="<eos>")
    stops_after_two(greedy, tmp_path)


def test_the_end_of_a_thought_in_gpt_oss_is_no_end_of_turn():
    from tilewright.hf._tokenizer import named_ends

    assert named_ends({"<|end|>": 1, "<|return|>": 2, "<|call|>": 3, "a": 4}) == {2, 3}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("config.json", "utf-8"),
        ("generation_config.json", "utf-8"),
        ("generation_config.json", "utf-16"),
    ],
)
def test_a_folders_end_of_turn(folder, model, greedy, name, encoding):
    edit(folder / name, eos_token_id=[0, greedy[2]])
    (folder / name).write_text((folder / name).read_text(), encoding)
    stops_after_two(greedy, folder)
    stops_after_two(greedy, folder, "--gguf", write_gguf(model, folder / "m.gguf"))


def test_the_text_is_greedy_whatever_the_generation_config(folder, greedy):
    edit(folder / "generation_config.json", num_beams=2, repetition_penalty=9.0, temperature=0.5)
    assert generate(folder, *SHORT)[0] == text_of(greedy)


@pytest.mark.parametrize(
    "words", [("--temperature", 0), ("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)], ids=str
)
def test_sampling_among_one_token_is_greedy(clean_folder, greedy, words):
    assert generate(clean_folder, *SHORT, *words)[0] == text_of(greedy)


@pytest.mark.parametrize("words", [(), ("--temperature", 3)], ids=str)
def test_only_the_prompts_logits_are_copied(clean_folder, words):
    from tilewright.hf._recorded._chooser import Chooser

    with mock.patch.object(
        Chooser, "__call__", autospec=True, side_effect=Chooser.__call__
    ) as call:
        notes = generate(clean_folder, *SHORT, *words)[1]
    assert "tokens/s" in notes and call.call_count == 2  # One is the warm-up's.


def test_the_seed_selects_the_text(clean_folder, greedy):
    words = clean_folder, *SHORT, "--temperature", 3, "--seed"
    both, notes = generate(*words, 1, "--compare")
    first, second = (generate(*words, seed)[0] for seed in (1, 2))
    assert both == 2 * first and len({first, second, text_of(greedy)}) == 3
    assert "decode steps replay a program\n" in notes and "layer by layer" not in notes


def test_the_context_bounds_the_prompt_and_the_text(folder, greedy):
    edit(folder / "config.json", max_position_embeddings=6)
    text, notes = generate(folder, *SHORT)
    assert text == text_of(greedy[:4]) and "cut off by the end of the model's context" in notes
    refuses("prompt: has 7 tokens, and the model's context 6", folder, "c" * 7)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    edit(folder / "config.json", rope_parameters=rope)
    assert "(6 tokens)" in generate(folder, "c" * 7)[1]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if", "the chat template fails .*--raw"),
        ("{{ raise_exception('no users') }}", r"the chat template fails \(no users\)"),
        ("{{ 1 + messages }}", "the chat template fails"),
        (
            "{% for part in messages[0].content %}{{ part.text }}{% endfor %}a",
            "the chat template leaves out",
        ),
    ],
)
def test_a_template_that_fails(folder, model, template, message):
    (folder / "chat_template.jinja").write_text(template)
    refuses(message, folder, "a")
    refuses(message, whole_gguf(model, folder / "m", {"tokenizer.chat_template": template}), "a")


def test_a_template_with_a_byte_order_mark(folder, model, greedy):
    template = "\ufeffc{{ messages[0].content }}d"
    path = whole_gguf(model, folder / "m", {"tokenizer.chat_template": template})
    assert generate(path, "ab", *SHORT[1:])[0] == text_of(greedy)
    assert generate(path, *SHORT, "--raw")[0] == text_of(greedy)


def test_a_gguf_file_that_is_not_whole(folder, model):
    path = write_gguf(model, folder / "model.gguf")
    refuses(
        "gguf: expected a positive number as qwen3.embedding_length, got no such key", path, "a"
    )
    whole_gguf(model, path, vocabulary(tokens=TOKENS, model=None) | {"tokenizer.ggml.tokens": None})
    refuses("gguf: has no list tokenizer.ggml.tokens. Name the model", path, "a")
    for length in (9000, 300, 10, 0):
        os.truncate(path, length)
        refuses("gguf: .* is truncated or is not a GGUF file", path, "a")
    refuses("gguf: .*config.json is not a GGUF file", folder / "config.json", "a")
    (folder / "config.json").unlink()
    refuses(".* has no config.json; name a file, as .*model.gguf", folder, "a")


def test_a_damaged_folder(folder):
    refuses("there is no folder", folder / "missing", "a")
    os.truncate(folder / "model.safetensors", 5000)
    refuses(".*model.safetensors: lm_head.weight is truncated", folder, "a")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    refuses("prompt: has no tokens; are the model's tokenizer files missing", folder, "a")


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer", "tokenizer_config"])
def test_a_text_file_that_is_cut_short_is_named(folder, name):
    os.truncate(folder / f"{name}.json", 20)
    refuses(f"cannot read the .*/{name}.json: ", folder, "a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(O_PROJ), f"the weights of .* lack {O_PROJ}$"),
        (lambda t: t.pop("lm_head.weight"), "the weights of .* lack lm_head.weight$"),
        (
            lambda t: t.update({O_PROJ: torch.ones(32, 16)}),
            rf"expected \[32, 32\] for {O_PROJ} .* got \[32, 16\]",
        ),
        (
            lambda t: t.update({f"{O_PROJ}_scale": torch.ones(1)}),
            f".* has no place for {O_PROJ}_scale",
        ),
        (
            lambda t: t.update({O_PROJ.replace("1", "3"): torch.ones(1)}),
            ".* has no place for model.layers.3",
        ),
        (lambda t: t[O_PROJ].fill_(torch.nan), "the model's logits range from nan to nan"),
        (lambda t: t["model.norm.weight"].zero_(), "the model's logits range from -?0.0 to -?0.0"),
    ],
)
def test_a_folder_with_wrong_tensors(folder, change, message):
    edit_weights(folder, change)
    refuses(message, folder, "a")


def test_a_spare_layer_that_is_named_from_the_base_model(folder, greedy):
    edit_weights(folder, lambda t: [t.update({k.removeprefix("model."): t.pop(k)}) for k in [*t]])
    assert generate(folder, *SHORT)[0] == text_of(greedy)
    edit(folder / "config.json", num_hidden_layers=2, layer_types=None)
    refuses(".* has no place for .*layers.2", folder, "a")


def test_a_file_that_is_not_read_is_not_blamed(folder):
    (folder / "._config.json").write_bytes(b"\0\5\xff")  # macOS leaves these on other disks.
    (folder / "results.json").write_text("{}\n{}\n")
    (folder / "model.safetensors").unlink()
    refuses("cannot read the weights .*model.safetensors", folder, "a")


def test_a_folder_without_one_expert(tmp_path):
    write_folder(lettered("qwen3_moe"), tmp_path)
    edit_weights(tmp_path, lambda t: t.pop("model.layers.1.mlp.experts.2.down_proj.weight"))
    refuses(".* lack model.layers.1.mlp.experts.2.down_proj.weight", tmp_path, "a")


def test_a_tied_head_may_be_absent_and_other_parts_present(tmp_path):
    model = lettered(tie_word_embeddings=True)
    write_folder(model, tmp_path)
    expected = generate(whole_gguf(model, tmp_path / "m.gguf"), *SHORT)[0]
    spare = "visual.blocks.0.norm.weight", "mtp.fc.weight", "model.layers.0.self_attn.masked_bias"
    edit_weights(tmp_path, lambda t: t.update({name: torch.ones(1) for name in spare}))
    assert "lm_head.weight" not in safetensors.load_file(tmp_path / "model.safetensors")
    assert generate(tmp_path, *SHORT)[0] == expected


@pytest.mark.parametrize("method", ["novel", None])
def test_unknown_quantisation_is_refused_by_name(folder, method):
    edit(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    refuses(
        f"the weights of .* are quantised by {method or 'an unnamed method'}, which", folder, "a"
    )


@pytest.mark.parametrize(
    ("method", "package"), [("bitsandbytes", "bitsandbytes"), ("aqlm", "aqlm")]
)
def test_quantisation_without_its_package_is_refused_by_name(folder, method, package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    edit(folder / "config.json", quantization_config={"quant_method": method, "load_in_4bit": True})
    refuses(f"cannot read the {method} weights of .*pip install", folder, "a")


def test_quantisation_that_another_package_brings_to_transformers(folder, greedy):
    from transformers import quantizers
    from transformers.utils.quantization_config import QuantizationConfigMixin

    class Config(QuantizationConfigMixin):
        def __init__(self, quant_method):
            self.quant_method = quant_method

    class Negated(quantizers.HfQuantizer):
        is_trainable = is_serializable = False

        def _process_model_after_weight_loading(self, model, **_):
            model.lm_head.weight.data.neg_()

    edit_weights(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    edit(folder / "config.json", quantization_config={"quant_method": "negated"})
    with (
        mock.patch.dict(quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, negated=Config),
        mock.patch.dict(quantizers.auto.AUTO_QUANTIZER_MAPPING, negated=Negated),
    ):
        assert generate(folder, *SHORT)[0] == text_of(greedy)


def test_text_on_a_gpu(folder, model, greedy):
    gpu_context()
    words = *SHORT, "--device", "cuda", "--compare"
    assert generate(whole_gguf(model, folder / "m.gguf"), *words)[0] == text_of(greedy) * 2
    assert generate(folder, *words)[0] == generate(folder, *SHORT)[0] * 2


def test_the_text_model_of_a_folder_with_a_vision_tower(tmp_path):
    text = lettered("qwen3_5_text", tie_word_embeddings=True)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    write_folder(whole, tmp_path)
    path = whole_gguf(text, tmp_path / "m.gguf")
    expected = generate(path, *SHORT)[0]
    assert (
        generate(tmp_path, *SHORT)[0] == generate(tmp_path, *SHORT, "--gguf", path)[0] == expected
    )


def test_a_model_of_another_kind(folder):
    edit(folder / "config.json", architectures=["BertForMaskedLM"])
    refuses(".* is not a causal language model", folder, "a")


def test_the_tokenizer_of_a_larger_model(tmp_path):
    write_folder(lettered(vocab_size=20), tmp_path)
    refuses("prompt: has token 26, and the model only 20", tmp_path, "z")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["", "--raw"], "prompt: has no tokens$"),
        (["a", "--gguf", "missing.gguf"], "there is no file missing.gguf"),
        (["a", "--gguf", "/"], "/ is not a file"),
        (["a", "--expert-budget", 1], "expert_budget: the model has no experts"),
        (["a", "--device", "gpu"], "device: "),
        (["a", "--threads", 10**20], "threads: "),
        (["a", "--nodes", "-1"], "nodes: "),
    ],
)
def test_wrong_arguments(clean_folder, words, message):
    refuses(message, clean_folder, *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([os.fsdecode(b"a\xff")], "prompt: has the byte 0xff"),
        (["a", "--max-new-tokens", "0"], "expected a whole number above 0, got '0'"),
        (["a", "--temperature", "nan"], "expected a number from 0, got 'nan'"),
        (["a", "--top-p", "0"], "expected a number above 0 and up to 1"),
        (["a", "--expert-budget", "8G"], "expected a number of GiB"),
        (["a", "--nodes", "0-1"], "expected numbers such as 0,1"),
    ],
)
def test_wrong_words(capsys, words, message):
    from tilewright.__main__ import parser

    with pytest.raises(SystemExit):
        parser().parse_args(["generate", "model", *words])
    assert message in capsys.readouterr().err


def test_a_missing_package(clean_folder):
    with mock.patch.dict(sys.modules, {"tilewright.hf._command._generate": None}):
        refuses(r".*_generate.* tilewright\[hf\]", clean_folder, "a")


def test_an_unforeseen_error_is_a_message():
    with mock.patch("tilewright.hf._command._generate._prepare", side_effect=KeyError("key")):
        refuses(r"KeyError\('key'\)$", "model", "a")


def process(body, stdout=subprocess.PIPE):
    """The exit status and the outputs of the command, with `body` as its work."""
    code = f"import os, tilewright.__main__ as m\ndef work(): {body}\n"
    code += "m.print_info = work\nm.as_a_process()"
    done = subprocess.run(
        [sys.executable, "-c", code, "info"],
        stdout=stdout,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    return done.returncode, done.stdout, done.stderr


def test_the_process_ends_without_a_traceback():
    interrupted = "print('\\u4e2d', flush=True); os.kill(os.getpid(), 2)"
    assert process(interrupted) == (-signal.SIGINT, b"\\u4e2d\n", b"")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed, open("/dev/full", "wb") as full:
        assert process("print('a')", closed) == (128 + signal.SIGPIPE, None, b"")
        status, _, notes = process("print('a')", full)
    assert status == 1 and notes.endswith(b"No space left on device\n") and notes.count(b"\n") == 1
