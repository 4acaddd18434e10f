"""`hf.load` on folders in each scheme: exact values, the dense model's logits, and its program."""

import copy
import json
import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.hf.gguf_support import TOKENS, write_folder
from tests.hf.program_support import decode, prefill
from tests.hf.safetensors.support import (
    GPTQ,
    QUANTISED,
    SCHEMES,
    as_published,
    assert_same_weights,
    compressed,
    dense_model,
    formats_of,
    quantised,
    save,
    tensor_of,
    write,
)
from tests.hf.support import generate, hf, logits_of, torch, transformers, typical_distance
from tests.support import gpu_context

O_PROJ = "model.layers.0.self_attn.o_proj"
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "data_type": "int"}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}}


def check(folder, model, has_program=True):
    """The bound allows for tokens that are rounded to bfloat16. A wrong layout gives about 1."""
    loaded = hf.load(folder)
    report = hf.report_of(loaded)
    assert_same_weights(loaded, model)
    assert typical_distance(logits_of(loaded), logits_of(model)) < 0.02
    ours, theirs = (torch.cat(decode(one, prefill(one))) for one in (loaded, model))
    assert typical_distance(ours, theirs) < 0.02
    loaded.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=3)
    if has_program:
        assert not (report.left or report.no_program or report.declined or report.stock_loops)
        assert (report.replayed, report.looped) == (5, 2)
    return loaded


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_dense_model(tmp_path, scheme):
    model = dense_model("qwen2", hidden_size=640, intermediate_size=512, initializer_range=0.04)
    loaded = check(write(tmp_path, model, scheme), model)
    wanted = [name for name in model.state_dict() if re.search(QUANTISED, name)]
    assert formats_of(loaded) == dict.fromkeys(wanted, SCHEMES[scheme][0])
    report, permuted = hf.report_of(loaded), "a projection's columns are permuted one by one"
    assert not report.widened and [*report.declined_prompts] == [permuted] * ("act-order" in scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_hybrid_with_experts_in_shards(tmp_path, scheme):
    model = dense_model("qwen3_5_moe_text")
    loaded = check(write(tmp_path, model, scheme, shards=3), model, "act-order" not in scheme)
    for stack in "gate_up_proj", "down_proj":
        assert formats_of(loaded)[f"model.layers.1.mlp.experts.{stack}"] == SCHEMES[scheme][0]
    assert hf.report_of(loaded).replaced["model.layers.1.mlp.experts"] == "experts"


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "gptq act-order"),
        ("qwen3_5_text", "gptq act-order"),
        ("qwen3_next", "fp8"),
        ("qwen3_moe", "awq"),
        ("mixtral", "ct nvfp4"),
        ("gemma2", "modelopt fp8"),
    ],
)
def test_other_families(tmp_path, family, scheme):
    model = dense_model(family)
    check(write(tmp_path, model, scheme), model, family not in ("mixtral", "gemma2"))


@pytest.mark.parametrize(
    ("family", "pattern", "has_program"),
    [
        ("llama", r"(self_attn.*|down_proj).weight", True),
        ("llama", QUANTISED, False),
        ("qwen3_5_moe_text", QUANTISED, False),
    ],
)
def test_each_matrix_in_an_order_of_its_own(tmp_path, family, pattern, has_program):
    model, draw = dense_model(family), partial(SCHEMES["gptq"][2], group=32, permutes="own")
    settings = GPTQ | {"group_size": 32, "desc_act": True}
    save(tmp_path, model.config, quantised(model, draw, pattern), settings)
    check(tmp_path, model, has_program)


def test_experts_of_which_only_some_have_zero_points_or_an_order(tmp_path):
    def draw(rng, shape):
        options = {"has_zeros": rng.random() < 0.5, "permutes": rng.choice(["", "own"])}
        return SCHEMES["gptq"][2](rng, shape, group=32, **options)

    model = dense_model("qwen3_moe")
    save(tmp_path, model.config, quantised(model, draw), GPTQ | {"group_size": 32})
    check(tmp_path, model, has_program=False)


@pytest.mark.parametrize("scheme", ["fp8", "ct nvfp4", "gptq", "awq"])
def test_a_quantised_embedding_head_router_and_gates(tmp_path, scheme):
    model = dense_model("qwen3_5_moe_text", vocab_size=203)
    pattern = r"(embed_tokens|lm_head|gate|in_proj_[ab])\.weight"
    loaded = check(write(tmp_path, model, scheme, pattern=pattern), model)
    assert {"lm_head.weight", "model.embed_tokens.weight"} < formats_of(loaded).keys()
    widened = {name.split(".")[-2] for name in hf.report_of(loaded).widened}
    assert widened == {"gate", "shared_expert_gate"}
    rows = torch.tensor([202, 0, 130])
    assert loaded.lm_head.weight.dense(rows).equal(model.lm_head.weight[rows])


def test_schemes_that_are_mixed(tmp_path):
    model, settings, tensors = dense_model(), compressed("mixed-precision"), {}
    settings["config_groups"].clear()
    chosen = {"[qk]": "ct fp8", "v": "ct int8", "gate": "ct nvfp4", "up": "ct int4"}
    for name, scheme in chosen.items():
        _, own, draw = SCHEMES[scheme]
        settings["config_groups"][name] = own["config_groups"]["group_0"]
        found = quantised(model, draw, rf"\.{name}_proj")
        tensors |= {key: part for key, part in found.items() if re.search(rf"\.{name}_proj", key)}
    floats = {
        k: w for k, w in as_published(model).items() if not re.search(r"(\.[qkv]|gate|up)_p", k)
    }
    loaded = check(save(tmp_path, model.config, tensors | floats, settings), model)
    assert [*formats_of(loaded).values()] == ["fp8", "fp8", "int8", "nvfp4", "int4"]


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("modelopt fp8", "hf_quant_config.json", MIXED),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "dynamic": {"+:.": GPTQ}}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, scheme, file, settings):
    model = dense_model()
    save(tmp_path, model.config, quantised(model, SCHEMES[scheme][2]))
    (tmp_path / file).write_text(json.dumps(settings))
    assert_same_weights(hf.load(tmp_path), model)


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "modelopt"}, {"quant_algo": "MIXED_PRECISION"}, {"ignore": ["lm_head"]}],
)
def test_modelopts_file_completes_the_config(tmp_path, settings):
    model = dense_model()
    save(tmp_path, model.config, quantised(model, SCHEMES["modelopt fp8"][2]), settings)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MIXED}))
    assert_same_weights(hf.load(tmp_path), model)


@pytest.mark.parametrize("group", [64, -1])
def test_unpacked_int4_beside_int8_with_the_same_groups(tmp_path, group):
    def draw(rng, shape):
        top = 8 if shape[0] > shape[1] else 128
        codes = rng.integers(-top, top, shape, np.int8)
        scales = rng.uniform(0.01, 0.02, (shape[0], max(shape[1] // group, 1))).astype(np.float16)
        values = codes * scales.astype(float).repeat(shape[1] // scales.shape[1], 1)
        return {"weight": codes, "weight_scale": scales}, values

    groups = {str(n): {"weights": {"num_bits": n, "group_size": group}} for n in (4, 8)}
    tensors = quantised(model := dense_model(), draw)
    save(tmp_path, model.config, tensors, compressed("int-quantized") | {"config_groups": groups})
    assert_same_weights(hf.load(tmp_path), model)


def test_tensors_that_change_nothing(tmp_path):
    model = dense_model()
    spare = {f"{O_PROJ}.bias": torch.zeros(128), f"{O_PROJ}.input_scale": torch.ones(())}
    for name in "k_scale", "v_proj.v_scale", "rotary_emb.inv_freq":
        spare[f"model.layers.0.self_attn.{name}"] = torch.ones(1)
    write(tmp_path, model, "gptq", change=lambda tensors: tensors.update(spare))
    assert_same_weights(hf.load(tmp_path), model)


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4", "modelopt nvfp4"])
def test_experts_that_are_quantised_as_stacks(tmp_path, scheme):
    model = dense_model("qwen3_moe")
    check(save(tmp_path, model.config, stacks(model, scheme), SCHEMES[scheme][1]), model)


def stacks(model, scheme):
    tensors, rng = model.state_dict(), np.random.default_rng(2)
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name)
        stack = stack.mT if model.config.model_type == "gpt_oss" else stack
        drawn = [SCHEMES[scheme][2](rng, tuple(matrix.shape)) for matrix in stack]
        stack.copy_(torch.as_tensor(np.stack([values for _, values in drawn])))
        for key in drawn[0][0].keys() - {"input_scale"}:
            tensors[name + key.removeprefix("weight")] = tensor_of([part[key] for part, _ in drawn])
    return tensors


def test_gpt_oss_multiplies_its_mxfp4_experts_as_they_are(tmp_path, monkeypatch):
    model = dense_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    save(tmp_path, model.config, stacks(model, "mxfp4"), SCHEMES["mxfp4"][1])
    loaded = check(tmp_path, model, has_program=False)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(loaded)))
    hf.unpatch(loaded)
    assert logits_of(loaded).equal(logits_of(model))
    monkeypatch.delattr(hf._packed.Packed, "dense")
    assert typical_distance(logits_of(twin), logits_of(model)) < 0.02


@pytest.mark.parametrize("scheme", [None, "fp8"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_beside_a_vision_tower_and_mtp(tmp_path, family, scheme):
    model = dense_model(f"{family}_text", tie_word_embeddings=True)
    _, settings, draw = SCHEMES.get(scheme, [None] * 3)
    tensors = quantised(model, draw) if scheme else model.state_dict()
    tensors.pop("lm_head.weight", None)
    mtp = {k.replace("model.", "mtp."): w for k, w in tensors.items() if ".layers.1." in k}
    tensors = {k.replace("model.", "model.language_model."): w for k, w in tensors.items()} | mtp
    tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.ones(4, 4)
    text = model.config.to_dict() | {"tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, text_config=text, tie_word_embeddings=True)
    loaded = check(save(tmp_path, config, tensors, settings, shards=2), model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("kept", ["embedding", "head", "both", "both, differing"])
def test_a_tied_head(tmp_path, kept):
    model = dense_model(tie_word_embeddings=True)
    if differs := kept.endswith("differing"):
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight, False)
    tensors = model.state_dict()
    tensors.pop({"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(kept), 0)
    loaded = check(save(tmp_path, model.config, tensors), model)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) != differs


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5_moe_text"])
def test_floats_are_loaded_as_by_transformers(tmp_path, family, dtype):
    model = dense_model(family).bfloat16()
    model.generation_config.eos_token_id = [5, 7]
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype or "auto")
    loaded = hf.load(tmp_path, dtype=dtype)
    assert_same_weights(loaded, stock)
    assert loaded.generation_config.eos_token_id == [5, 7]
    hf.unpatch(loaded)
    assert logits_of(loaded).equal(logits_of(stock))


def test_matrices_that_are_read_in_several_pieces(tmp_path):
    for scheme in "gptq act-order", "awq":
        model = dense_model(vocab_size=5003, hidden_size=640)
        write(tmp_path, model, scheme, pattern="lm_head")
        assert_same_weights(hf.load(tmp_path, dtype="bfloat16"), model.bfloat16())


def test_a_loaded_model_is_copied_converted_and_saved(tmp_path):
    model = dense_model("qwen3_moe")
    loaded = hf.load(write(tmp_path / "packed", model, "ct nvfp4"))
    assert logits_of(pickle.loads(pickle.dumps(loaded))).equal(logits_of(loaded))
    assert_same_weights(copy.deepcopy(loaded).half(), copy.deepcopy(model).half())
    loaded.save_pretrained(tmp_path / "dense")
    assert_same_weights(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), model
    )


def resident_bytes(path):
    found = re.findall(
        rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text()
    )
    return 1024 * sum(map(int, found))


@pytest.mark.parametrize(("scheme", "stays_mapped"), [("ct nvfp4", True), ("awq", False)])
def test_codes_are_mapped_or_else_leave_no_page_resident(tmp_path, scheme, stays_mapped):
    model = dense_model(vocab_size=4096, tie_word_embeddings=True)
    path = write(tmp_path, model, scheme, pattern="proj|embed") / "model.safetensors"
    loaded = hf.load(tmp_path)
    logits_of(loaded)
    assert (resident_bytes(path) >= loaded.lm_head.weight.codes.nbytes) == stays_mapped
    held = [part for weight in loaded.parameters() for part in hf._packed.stored(weight)]
    assert sum(part.nbytes for part in held) < 1.1 * path.stat().st_size


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text"])
def test_fp8_blocks_without_a_kernel_are_widened(tmp_path, family):
    model, draw = dense_model(family), partial(SCHEMES["fp8"][2], block=(48, 64))
    settings = {"quant_method": "fp8", "weight_block_size": [48, 64]}
    loaded = check(save(tmp_path, model.config, quantised(model, draw), settings), model)
    wanted = [name for name in model.state_dict() if re.search(rf"{QUANTISED}|_proj$", name)]
    assert hf.report_of(loaded).widened == dict.fromkeys(wanted, "fp8 in blocks of 48 x 64")


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("gptq", {"quant_method": "GPTQ", "bits": 4}),
        ("ct fp8", {"quant_method": "fbgemm_fp8"}),
        ("gptq", {"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 16}}}),
        ("gptq v2 by row", AUTO_ROUND | {"packing_format": "auto_round", "group_size": -1}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "group_size": 64}),
        (
            "gptq 8 bits act-order",
            AUTO_ROUND | {"extra_config": {"a": {"bits": 8, "group_size": 64}}},
        ),
        ("gptq", AUTO_ROUND | {"packing_format": "auto_round:gptq"}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:awq", "group_size": 64}),
        ("modelopt fp8", {"quant_method": "modelopt_mixed", **MIXED}),
        ("fp8", {"quant_algo": "FP8_PB_WO"}),
    ],
    ids=range(10),
)
def test_other_names_for_a_scheme_and_for_its_file(tmp_path, scheme, settings):
    tensors = quantised(model := dense_model(), SCHEMES[scheme][2])
    save(tmp_path, model.config, tensors, settings)
    (tmp_path / "model.safetensors").rename(tmp_path / "4bit-128g.safetensors")
    assert_same_weights(hf.load(tmp_path), model)


def test_an_adapter_is_left_to_transformers(tmp_path, monkeypatch):
    model = dense_model()
    (save(tmp_path, model.config, model.state_dict()) / "adapter_config.json").touch()
    monkeypatch.setattr(hf._safetensors._folder, "is_peft_available", lambda: True)
    monkeypatch.setattr(hf._checkpoint, "load", lambda *_: model)
    assert hf.load(tmp_path) is model


def test_a_write_to_a_weight_does_not_reach_the_file(tmp_path):
    model = dense_model()
    hf.load(save(tmp_path, model.config, model.state_dict())).model.layers[
        0
    ].mlp.up_proj.weight.zero_()
    assert_same_weights(hf.load(tmp_path), model)


def test_the_command_line(tmp_path):
    model = dense_model(vocab_size=len(TOKENS))
    write(write_folder(model, tmp_path), model, "awq")
    _, notes = generate(tmp_path, "cabd", "--max-new-tokens", 3, "--compare")
    assert "decode steps replay a program" in notes and notes.endswith("the texts are the same\n")


@pytest.mark.parametrize("scheme", ["fp8", "modelopt nvfp4", "awq", "gptq act-order"])
def test_on_a_gpu(tmp_path, scheme):
    gpu_context()
    model = dense_model("qwen3_5_moe_text")
    loaded = hf.load(write(tmp_path, model, scheme), dtype="bfloat16", device="cuda")
    assert typical_distance(logits_of(loaded), logits_of(model)) < 0.05


@pytest.mark.parametrize(
    ("inputs", "format"),
    [({"strategy": "token"}, "w8a8"), ({"symmetric": False}, "int8"), ({"num_bits": 4}, "int8")],
)
def test_int8_activations(tmp_path, inputs, format):
    int8, model = {"type": "int", "num_bits": 8}, dense_model("qwen3_moe")
    settings = compressed("int-quantized", int8 | inputs, strategy="channel", **int8)
    loaded = hf.load(
        save(tmp_path, model.config, quantised(model, SCHEMES["ct int8"][2]), settings)
    )
    assert {*formats_of(loaded).values()} == {format}
    assert_same_weights(loaded, model)
    assert typical_distance(logits_of(loaded), logits_of(model)) < 0.05
