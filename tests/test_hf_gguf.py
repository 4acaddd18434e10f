"""tilewright.hf.patch with the weights of a GGUF file."""

import pytest

import tilewright as tw

from .hf_support import (
    ARCHITECTURES,
    assert_same_but_for_tokens,
    distance,
    hf,
    logits_of,
    tiny_model,
    torch,
    transformers,
    typical_distance,
    write_gguf,
)
from .support import gpu_context

accelerate = pytest.importorskip("accelerate")
MOE = "qwen3_5_moe_text"


def model_of(family, **changes):
    """With three value heads for each key head, the order of heads is not its own inverse."""
    heads = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
    return tiny_model(family, **(heads if "next" in family or "3_5" in family else {}) | changes)


def empty_like(model):
    with accelerate.init_empty_weights():
        return transformers.AutoModelForCausalLM.from_config(model.config).eval()


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_file_of_floats_gives_the_model_back(tmp_path, family):
    model = model_of(family)
    loaded = empty_like(model)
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
    loaded = empty_like(model)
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
def test_types_without_a_kernel_are_widened(tmp_path, format):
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
        empty_like(model),
    )
    hf.patch(model, gguf=path)
    hf.patch(loaded, gguf=path, device="cuda")
    assert typical_distance(logits_of(loaded), logits_of(model)) < 0.03


def test_the_config_has_the_files_sizes(tmp_path):
    def describe(writer):
        writer.add_block_count(3)
        writer.add_key_length(16)
        writer.add_expert_feed_forward_length(32)

    from tilewright.hf._gguf import config_of

    config = config_of(write_gguf(model_of("qwen3_moe"), tmp_path / "m.gguf", describe=describe))
    assert (config.num_hidden_layers, config.head_dim, config.moe_intermediate_size) == (3, 16, 32)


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
        hf.patch(empty_like(model_of("llama")), weights="int8")
