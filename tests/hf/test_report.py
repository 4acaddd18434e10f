"""What the report of tilewright.hf.patch says is left. The sweep checks what it says is not."""

import pytest

from tests.hf.support import hf, tiny_model, torch
from tests.hf.tiny_models import tiny_causal_lm
from tests.support import gpu_context


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("deepseek_v32", "model.layers.0.self_attn", "an indexer picks its keys"),
        ("jamba", "model.layers.0.mamba", "JambaMambaMixer is not a known mixer"),
        ("lfm2_moe", "model.layers.0.conv", "Lfm2MoeShortConv is not a known mixer"),
        ("bloom", "transformer.h.0.self_attention", "BloomAttention is not a known mixer"),
        ("deepseek_v2", "model.layers.1.mlp.gate", "its way of routing is not a known one"),
        ("phi3", "model.layers.0.mlp", "Phi3MLP is not a known MLP"),
        ("gemma3n_text", "model.norm", "Gemma3nRMSNorm is not a known norm"),
        ("llama4_text", "model.layers.0.feed_forward.experts", "Llama4TextExperts is not a known"),
    ],
)
def test_layers_that_no_op_takes(family, name, reason):
    report = hf.patch(tiny_causal_lm(family))
    assert report.left[name].startswith(reason) and name not in report.replaced


def test_a_position_bias():
    assert "transformer.h.0.self_attention" in hf.patch(tiny_causal_lm("falcon", alibi=True)).left


def test_a_window_on_both_sides():
    report = hf.patch(tiny_causal_lm("gemma3_text", use_bidirectional_attention=True))
    assert report.left["model.layers.0.self_attn"].startswith("its sliding window is left")


def test_a_mixer_is_known_by_its_arguments():
    class Novel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(4, 4)

        def forward(self, x, attention_mask=None):
            return self.inner(x).cumsum(1)

    model = tiny_model("llama")
    model.model.layers[1].self_attn = Novel()
    assert hf.patch(model).left == {"model.layers.1.self_attn": "Novel is not a known mixer"}


def test_layers_whose_every_call_would_fall_back():
    report = hf.patch(tiny_model("llama", mlp_bias=True, rms_norm_eps=0.0))
    assert set(report.replaced.values()) == {"linear", "attention"}
    assert str(report).splitlines()[1:-1] == [
        "left model.layers.0.mlp and 2 more: its gate_proj or up_proj has a bias, or is hooked or"
        " replaced",
        "left model.layers.0.input_layernorm and 6 more: its epsilon is zero",
    ]
    model = tiny_model("qwen3_5_moe_text")
    model.model.layers[0].mlp.experts.register_forward_hook(lambda *_: None)
    model.model.layers[1].mlp.shared_expert.act_fn = torch.nn.Tanh()
    left = {name.removeprefix("model.layers.") for name in hf.patch(model).left}
    assert left == {"0.mlp", "1.mlp", "1.mlp.shared_expert"}


def test_dense_linears_on_a_gpu():
    gpu_context()
    model = tiny_model("llama").cuda()
    assert hf.patch(model).left["lm_head"].startswith("on a GPU torch runs dense linears")
    assert hf.patch(model, weights="int8").replaced["lm_head"] == "linear"
