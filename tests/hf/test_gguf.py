"""tilewright.hf.patch with the weights of a GGUF file."""

import itertools
import re
import struct

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from reference.weights import GGUF, random_weights
from tests.hf.gguf_support import (
    config_in,
    described,
    empty_like,
    gguf,
    model_of,
    refused,
    tensors_of,
    whole_gguf,
    write_file,
)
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
    from tilewright.hf._gguf import _weights

    monkeypatch.delitem(_weights._FORMATS, "Q5_0")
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
    assert len(hf._layers._moe.split_of(model.model.layers[0].mlp.experts).experts.resident) == 2
    assert distance(logits_of(model), expected) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {}, "expected the architecture llama, got qwen3"),
        ("llama", {"num_hidden_layers": 2}, ".*gguf has no tensor blk.2.attn_q.weight for model"),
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


def added(name):
    return lambda tensors: tensors.update({name: np.ones(4, np.float32)})


@pytest.fixture(scope="module")
def hybrid():
    return model_of(MOE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.pop("blk.1.attn_output.weight"),
            ".*m.gguf has no tensor blk.1.attn_output.weight for .*1.self_attn.o_proj",
        ),
        (lambda t: t.pop("output.weight"), ".*m.gguf has no tensor output.weight for lm_head"),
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
            r"expected \[4, 32, 32\] for .*gate_up_proj, got \[4, 32, 16\] in blk.0.ffn_up_exps"
            ".weight of .*m.gguf$",
        ),
    ],
)
def test_tensors_that_are_absent_spare_or_wrong(tmp_path, hybrid, change, message):
    refused(hybrid, whole_gguf(hybrid, tmp_path / "m.gguf", change=change), message)


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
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


def with_type(number):
    """The head's entry has its name, the rank, two sizes and the type."""

    def change(data):
        at = data.index(b"\x0d\0\0\0\0\0\0\0output.weight") + 8 + 13 + 4 + 16
        return data[:at] + struct.pack("<I", number) + data[at + 4 :]

    return change


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (with_type(99), tw.UnsupportedError, "output.weight has the type 99, which .*m.gguf$"),
        (with_type(26), tw.UnsupportedError, "output.weight has the type I32, which .*m.gguf$"),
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


def mixed_file(model, path, formats, scaled=False):
    """Returns a file whose matrices are random blocks of the formats in turn, and one of the
    floats that the gguf package makes of them."""
    rng, turns, floats = np.random.default_rng(0), itertools.cycle(formats), {}
    stored = tensors_of(model, path)
    for name, array in [*stored.items()]:
        floats[name] = array
        if array.ndim > 1 and not re.search("conv1d|gate_inp", name):
            format = next(turns)
            if format == "fp8":  # gguf 0.19 does not know F8_E4M3.
                values = array.astype(ml_dtypes.float8_e4m3fn)
                stored[name], floats[name] = (values.view(np.int8), 43), np.float32(values)
            else:
                kind = gguf.GGMLQuantizationType[format.removeprefix("gguf_").upper()]
                stored[name] = random_weights(rng, format, array.shape).data, kind
                floats[name] = gguf.dequantize(*stored[name])
            if scaled and not (format == "fp8" and "ffn_up" in name):
                scale = np.float32(rng.uniform(0.5, 1, array.shape[:-2] or 1))
                stored[name[:-6] + "scale"] = stored[name[:-6] + "input_scale"] = scale
                floats[name] *= scale.reshape(*array.shape[:-2], 1, 1)
    keys, architecture = described(model.config), ARCHITECTURES[model.config.model_type]
    return (
        write_file(path, architecture, keys, stored),
        write_file(path.with_suffix(".floats"), architecture, keys, floats),
    )


def wide_model(family):
    sizes = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256, "num_experts": 2}
    sizes |= {"shared_expert_intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"linear_num_value_heads": 4, "linear_value_head_dim": 64}
    return model_of(family, layer_types=["linear_attention", "full_attention"], **sizes)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("family", "formats"),
    [(MOE, GGUF), ("qwen3_next", GGUF[::-1]), (MOE, ["gguf_nvfp4"]), (MOE, ["fp8"])],
)
def test_a_type_for_each_tensor(tmp_path, family, formats, device):
    """As in dynamic files. NVFP4 and FP8 have a scale beside each matrix, unless it is 1."""
    if device == "cuda":
        gpu_context()
    paths = mixed_file(wide_model(family), tmp_path / "m", formats, scaled=len(formats) == 1)
    model, floats = (hf.load(path, dtype="float32", device=device) for path in paths)
    hf.unpatch(floats)
    torch.testing.assert_close(model.state_dict(), floats.state_dict(), atol=0, rtol=2e-7)
    ids = torch.tensor([[5, 9, 2, 7]], device=device)
    out = model.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    assert typical_distance(torch.cat(out.logits), floats(out.sequences).logits[0, 3:-1]) < 0.03
    report = hf.report_of(model)
    assert not report.widened and report.looped == (3 if device == "cpu" else 0)
