"""tilewright.hf.patch with the weights of a GGUF file."""

import struct

import numpy as np
import pytest

import tilewright as tw
from reference.weights import GGUF, random_weights
from tests.hf.gguf_support import config_in, empty_like, gguf, model_of, whole_gguf, write_file
from tests.hf.support import (
    ARCHITECTURES,
    assert_same_but_for_tokens,
    distance,
    hf,
    logits_of,
    tiny_model,
    torch,
    typical_distance,
    write_gguf,
)
from tests.support import gpu_context
from tilewright.weights import GGUF_TYPES

MOE = "qwen3_5_moe_text"


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_file_of_floats_gives_the_model_back(tmp_path, family):
    model = model_of(family)
    loaded = empty_like(model.config)
    hf.patch(loaded, gguf=write_gguf(model, tmp_path / "model.gguf"))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5_text", MOE])
def test_quantised_weights_stay_in_the_file(tmp_path, family, context):
    """Up and z are of another type than the rows that they follow."""
    model = model_of(family, tie_word_embeddings=True)
    path = write_gguf(
        model,
        tmp_path / "model.gguf",
        lambda name: "F16" if "_up" in name or "attn_gate" in name else "Q8_0",
    )
    loaded = empty_like(model.config)
    assert not hf.patch(loaded, gguf=path, context=context).widened
    head = loaded.lm_head.weight
    assert head is loaded.model.embed_tokens.weight and head.format == "q8_0"
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    assert any(int(first, 16) <= head.codes.data_ptr() < int(end, 16) for first, end in spans)
    for name, weight in model.named_parameters():
        assert distance(loaded.get_parameter(name), weight) < 7e-3, name
    ours = logits_of(loaded)
    hf.unpatch(loaded)
    assert_same_but_for_tokens(ours, loaded, context.info.isa)


def test_transformers_reads_the_same_from_a_qwen3_5_file(tmp_path):
    """Its loader is independent of ours, and of the tests' writer."""
    model = model_of("qwen3_5_text")
    path = write_gguf(model, tmp_path / "model.gguf", lambda name: "Q8_0")
    theirs = type(model).from_pretrained(tmp_path, gguf_file=path.name, config=model.config)
    hf.patch(model, gguf=path)
    torch.testing.assert_close(model.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("format", [None, "int8"])
def test_types_without_a_kernel_are_widened(tmp_path, format, monkeypatch):
    monkeypatch.delitem(GGUF_TYPES, "Q5_0")
    model = model_of("llama")
    path = write_gguf(
        model, tmp_path / "model.gguf", lambda name: "Q5_0" if name == "output.weight" else "BF16"
    )
    before = model.lm_head.weight
    assert hf.patch(model, gguf=path, weights=format).widened == {"lm_head.weight": "Q5_0"}
    assert getattr(model.lm_head.weight, "format", None) == format
    assert 1e-2 < distance(model.lm_head.weight, before) < 6e-2


@pytest.mark.parametrize("family", ["llama", "qwen3_next", MOE])
def test_a_file_on_a_gpu(tmp_path, family):
    gpu_context()
    model = model_of(family, initializer_range=0.05)
    path, loaded = (
        write_gguf(model, tmp_path / "model.gguf", lambda name: "Q8_0"),
        empty_like(model.config),
    )
    hf.patch(model, gguf=path)
    hf.patch(loaded, gguf=path, device="cuda")
    assert typical_distance(logits_of(loaded), logits_of(model)) < 0.03


def test_a_vision_tower_without_weights_is_refused(tmp_path):
    model = model_of("llama")
    path = write_gguf(model, tmp_path / "model.gguf")
    model.visual = torch.nn.Linear(2, 2, device="meta")
    with pytest.raises(ValueError, match=r"^gguf: has no vision tower"):
        hf.patch(model, gguf=path)


def test_split_experts_from_a_file(tmp_path):
    model = model_of(MOE)
    hf.patch(model, gguf=write_gguf(model, tmp_path / "model.gguf", lambda name: "Q8_0"))
    expected = logits_of(model)
    hf.patch(model, device="cpu", expert_budget=20000)
    assert len(hf._moe.split_of(model.model.layers[0].mlp.experts).experts.resident) == 2
    assert distance(logits_of(model), expected) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {}, "expected the architecture llama, got qwen3"),
        ("llama", {"num_hidden_layers": 2}, "has no tensor blk.2.attn_q.weight for model.layers.2"),
        ("llama", {"num_hidden_layers": 4}, "the model has no place for blk.3"),
        (
            "llama",
            {"intermediate_size": 64},
            r"expected \[32, 32\] for .*gate_proj.weight, got \[64, 32\]",
        ),
    ],
)
def test_a_file_of_another_model_changes_nothing(tmp_path, family, changes, message):
    model, path = (
        model_of("llama"),
        write_gguf(model_of(family, **changes), tmp_path / "model.gguf"),
    )
    before = [*map(id, model.parameters())]
    with pytest.raises(ValueError, match=f"^gguf: {message}"):
        hf.patch(model, gguf=path)
    assert before == [*map(id, model.parameters())]


@pytest.mark.parametrize("length", [0, 3, 100, -100])
def test_a_truncated_file(tmp_path, length):
    model = model_of("llama")
    path = write_gguf(model, tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"^gguf: .* is truncated or is not a GGUF file"):
        hf.patch(model, gguf=path)


def test_an_unknown_family_and_a_model_without_weights(tmp_path):
    with pytest.raises(tw.UnsupportedError, match=r"^gguf: expected a model of .* got olmo_hybrid"):
        hf.patch(tiny_model("olmo_hybrid"), gguf=tmp_path)
    with pytest.raises(ValueError, match=r"^model: its weights are offloaded or not loaded"):
        hf.patch(empty_like(model_of("llama").config), weights="int8")


def refused(model, path, message, kind=ValueError):
    before = [*map(id, model.parameters())]
    with pytest.raises(kind, match=f"^gguf: {message}"):
        hf.patch(model, gguf=path)
    assert before == [*map(id, model.parameters())]


def joined(fused, *parts):
    return lambda tensors: tensors.update({fused: np.concatenate([*map(tensors.pop, parts)])})


def added(name):
    return lambda tensors: tensors.update({name: np.ones(4, np.float32)})


def renamed(old, new):
    return lambda tensors: tensors.update({new: tensors.pop(old)})


@pytest.fixture(scope="module")
def hybrid():
    return model_of(MOE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.pop("blk.1.attn_output.weight"),
            "has no tensor blk.1.attn_output.weight for .*1.self_attn.o_proj",
        ),
        (lambda t: t.pop("output.weight"), "has no tensor output.weight for lm_head"),
        (added("blk.1.attn_output.bias"), "the model has no place for blk.1.attn_output.bias"),
        (added("blk.1.attn_q.scale"), "the model has no place for blk.1.attn_q.scale"),
        (added("rope_factors_long.weight"), "the model has no place for rope_factors_long"),
        (added("dotless"), "the model has no place for dotless"),
        (
            lambda t: t["output_norm.weight"].fill(0),
            ".* unfinished: output_norm.weight is all zeros",
        ),
        (
            lambda t: t.update({"blk.0.ffn_up_exps.weight": np.ones((4, 32, 16), np.float32)}),
            r"expected \[4, 32, 32\] for .*gate_up_proj, got \[4, 32, 16\] in blk.0.ffn_up_exps",
        ),
    ],
)
def test_tensors_that_are_absent_spare_or_wrong(tmp_path, hybrid, change, message):
    refused(hybrid, whole_gguf(hybrid, tmp_path / "m.gguf", change=change), message)


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        (
            {},
            joined("blk.0.attn_qkv_gate.weight", "blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"),
            "fused GDN projections .* blk.0.attn_qkv_gate",
        ),
        (
            {},
            joined(
                "blk.2.ssm_beta_alpha.weight", "blk.2.ssm_beta.weight", "blk.2.ssm_alpha.weight"
            ),
            "fused GDN projections .* blk.2.ssm_beta_alpha",
        ),
        (
            {},
            joined("blk.1.attn_qkv.weight", *(f"blk.1.attn_{part}.weight" for part in "qkv")),
            "--fuse-qkv.* blk.1.attn_qkv",
        ),
        (
            {".attention.head_count_kv": [0, 1, 0]},
            renamed("blk.0.ssm_dt.bias", "blk.0.ssm_dt"),
            "Ollama .* blk.0.ssm_dt",
        ),
        ({}, added("v.patch_embed.weight"), "Ollama .* v.patch_embed"),
        ({}, added("mtp.fc.weight"), "Ollama .* mtp.fc"),
        ({"prism.hadamard.weight_names": ["output.weight"]}, len, "Hadamard"),
        ({"general.type": "adapter"}, len, "general.type adapter"),
        ({".rope.scaling.novel": 2}, len, "qwen35moe.rope.scaling.novel is not supported"),
    ],
)
def test_layouts_that_are_not_supported(tmp_path, hybrid, keys, change, message):
    path = whole_gguf(hybrid, tmp_path / "m.gguf", keys, change)
    refused(hybrid, path, f".*{message}", tw.UnsupportedError)
    with pytest.raises(tw.UnsupportedError, match=message):
        config_in(path)


def test_blocks_that_predict_further_tokens_are_skipped(tmp_path, hybrid):
    def change(tensors):
        added("blk.3.nextn.enorm.weight")(tensors)
        added("blk.3.attn_q.weight")(tensors)

    keys = {".block_count": 4, ".nextn_predict_layers": 1}
    path, loaded = whole_gguf(hybrid, tmp_path / "m.gguf", keys, change), empty_like(hybrid.config)
    hf.patch(loaded, gguf=path)
    torch.testing.assert_close(loaded.state_dict(), hybrid.state_dict())
    assert config_in(path).num_hidden_layers == 3


def test_a_split_file_names_its_missing_part(tmp_path, hybrid):
    parts = [tmp_path / f"m-0000{number}-of-00004.gguf" for number in (1, 2, 3, 4)]
    for number, part in enumerate(parts):
        write_file(part, "qwen35moe", {"split.no": number, "split.count": 4}, {})
    refused(hybrid, parts[1], "is one of 4 parts; merge them", tw.UnsupportedError)
    parts[2].unlink()
    refused(hybrid, parts[0], "part 3 of 4 is missing: .*m-00003-of-00004.gguf")


def with_type(number):
    """The head's entry has its name, the rank, two sizes and the type."""

    def change(data):
        at = data.index(b"\x0d\0\0\0\0\0\0\0output.weight") + 8 + 13 + 4 + 16
        return data[:at] + struct.pack("<I", number) + data[at + 4 :]

    return change


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (with_type(99), tw.UnsupportedError, "output.weight has the type 99, which"),
        (with_type(26), tw.UnsupportedError, "output.weight has the type I32, which"),
        (with_type(12), ValueError, r".* output.weight cannot have the shape \[99, 32\] in Q4_K"),
        (
            lambda data: data[:100] + bytes(len(data) - 100),
            ValueError,
            ".* is damaged: expected a name",
        ),
        (
            lambda data: data[:4] + b"\0\0\0\3" + data[8:],
            tw.UnsupportedError,
            ".* other byte order",
        ),
        (lambda data: data[:4] + b"\1\0\0\0" + data[8:], tw.UnsupportedError, ".* of version 1"),
        (
            lambda data: b"<!DOCTYPE html>",
            ValueError,
            ".* is not a GGUF file: it starts with b'<!DOC",
        ),
    ],
)
def test_a_header_that_cannot_be_followed(tmp_path, hybrid, change, kind, message):
    path = whole_gguf(hybrid, tmp_path / "m.gguf")
    path.write_bytes(change(path.read_bytes()))
    refused(hybrid, path, message, kind)


def test_the_header_is_parsed_as_the_gguf_package_does(tmp_path, hybrid):
    from tilewright.hf._gguf_file import read

    def describe(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(kind, -100 if kind[0] != "u" else 200)
        writer.add_array("words", ["", "größer"])
        writer.add_custom_alignment(256)

    path = write_gguf(hybrid, tmp_path / "m.gguf", lambda name: "Q8_0", describe)
    ours, theirs = read(path), gguf.GGUFReader(path)
    assert ours.metadata == {k: v.contents() for k, v in theirs.fields.items() if "GGUF." not in k}
    assert [(t.name, t.type, t.shape, t.data.tobytes()) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs.tensors
    ]


def test_a_header_with_random_damage_is_parsed_or_named(tmp_path):
    from tilewright.hf._gguf_file import read

    tensors = {name: np.ones((2, 8), np.float32) for name in ("a.weight", "b.weight")}
    path = write_file(tmp_path / "m.gguf", "llama", {"list": ["a", "b"], "size": 3}, tensors)
    data, random, causes = path.read_bytes(), np.random.default_rng(0), []
    for _ in range(400):
        damaged = bytearray(data)
        damaged[random.integers(len(data) - 128)] = random.integers(256)
        path.write_bytes(damaged)
        try:
            read(path)
        except (ValueError, tw.UnsupportedError) as cause:
            causes.append(str(cause))
    assert all(cause.startswith("gguf: ") for cause in causes)
    assert len(causes) > 100
    at = data.index(b"b.weight") + 8 + 4 + 16 + 4  # Its offset follows its rank, sizes and type.
    path.write_bytes(data[:at] + bytes(8) + data[at + 8 :])
    with pytest.raises(ValueError, match=r"is damaged: a.weight overlaps b.weight"):
        read(path)


@pytest.mark.parametrize("format", GGUF)
def test_every_format_stays_at_its_own_size(tmp_path, format, context):
    """The tied embedding is both looked up and multiplied."""
    model = model_of("llama", hidden_size=256, num_hidden_layers=1, tie_word_embeddings=True)
    stored = random_weights(np.random.default_rng(0), format, (99, 256))
    number = gguf.GGMLQuantizationType[format.removeprefix("gguf_").upper()]
    path = write_gguf(
        model,
        tmp_path / "m.gguf",
        lambda name: None if name in ("token_embd.weight", "output.weight") else "F32",
        lambda writer: writer.add_tensor("token_embd.weight", stored.data, raw_dtype=number),
    )
    loaded, values = empty_like(model.config), stored.values()
    assert not hf.patch(loaded, gguf=path, context=context).widened
    head = loaded.lm_head.weight
    assert (head.format, head.codes.nbytes) == (format, stored.bytes())
    assert np.array_equal(head.dense(), values)
    with torch.no_grad():
        assert np.array_equal(loaded.model.embed_tokens(torch.arange(99)), values)
        assert distance(loaded.lm_head(torch.eye(256)).T, torch.from_numpy(values)) < 5e-3


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_widened_types_have_the_values_of_the_gguf_package(tmp_path, kind):
    model = model_of("llama", hidden_size=256, num_hidden_layers=1)
    number = gguf.GGMLQuantizationType[kind]
    shape = gguf.quant_shape_to_byte_shape((99, 256), number)
    codes = np.random.default_rng(0).integers(64, size=shape, dtype=np.uint8)  # Finite scales.
    path = write_gguf(
        model,
        tmp_path / "m.gguf",
        lambda name: None if name == "output.weight" else "F32",
        lambda writer: writer.add_tensor("output.weight", codes, raw_dtype=number),
    )
    assert hf.patch(model, gguf=path).widened == {"lm_head.weight": kind}
    assert np.array_equal(model.lm_head.weight.detach(), gguf.dequantize(codes, number))
