"""tilewright.hf.patch on whole models with latent attention, windows, sinks, capped scores, and
routers and experts other than Qwen's. The stock model has the same random weights."""

import copy
import functools
import pickle
import sys
from collections import Counter

import pytest

import tilewright as tw
from tests.hf import test_mixers
from tests.hf.support import distance, hf, torch, transformers
from tests.hf.test_attention import EDITS, edit_the_second_layers_mask
from tests.hf.test_sweep import BOUND, IDS, PADDING, generated, left_padded, plain
from tests.hf.tiny_models import tiny_causal_lm
from tests.support import gpu_context

LATENT = {"v_head_dim": 24, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
CLAMPS = {"swiglu_limits": [0, 0.7, 0, 0.5], "swiglu_limits_shared": [0, 0.6, 0.4, 0]}
TWO = {"num_hidden_layers": 2}
WINDOWED = TWO | {"layer_types": ["sliding_attention", "full_attention"]}
EVERY_KEY = {"indexer_budget": 32}
INDEXED = TWO | EVERY_KEY | {"layer_types": ["linear_attention", "indexed_attention"]}
MOE = "moe moe_route"
# Each family's changes to the tiny config, and its ops besides linear.
FAMILIES = {
    "kimi_linear": (LATENT | EXPERTS, f"kda_layer attention glu rmsnorm {MOE}"),
    "bailing_hybrid": (LATENT | EXPERTS | CLAMPS, f"kda_layer attention glu rmsnorm {MOE}"),
    "deepseek_v3": (LATENT | TWO | {"norm_topk_prob": False}, f"attention glu rmsnorm {MOE}"),
    "nemotron_h": (
        test_mixers.FAMILIES["nemotron_h"] | {"moe_latent_size": 32},
        f"mamba2_layer attention rmsnorm {MOE}",
    ),
    "granitemoehybrid": ({}, f"mamba2_layer attention glu rmsnorm {MOE}"),
    "bamba": (TWO, "mamba2_layer attention glu rmsnorm"),
    "gpt_oss": (WINDOWED, f"attention rmsnorm {MOE}"),
    "gemma2": (
        WINDOWED | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
        "attention glu rmsnorm",
    ),
    "gemma3_text": (WINDOWED, "attention glu rmsnorm"),
    "lara_mini": ({}, f"gdn_layer attention glu rmsnorm {MOE}"),
    "qwen4_text": (INDEXED | {"output_gate_type": "sigmoid"}, "gdn_layer glu"),
    "qwen4_moe_text": (INDEXED, f"gdn_layer {MOE}"),
    "qwen4_exp_text": (EVERY_KEY, f"gdn_layer {MOE}"),
}
LEFT = "NemotronHMLP", "Qwen4", "an indexer picks its keys"
OPS = {"attention": "attention", "experts": "moe", "router": "moe_route", "GDN": "gdn_layer"}
OPS |= {"KDA": "kda_layer", "Mamba-2": "mamba2_layer"}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
each_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
def stock_model(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = tiny_causal_lm(family, **FAMILIES[family][0]).requires_grad_(False)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias.uniform_(-0.3, 0.3)
        if hasattr(module, "sinks"):
            module.sinks.uniform_(-1, 3)
        if hasattr(module, "alpha"):  # Low enough for gpt-oss's clamps to matter.
            module.limit = 0.8
            for stack in module.gate_up_proj, module.down_proj:  # By rows, as files have them.
                stack.data = stack.mT.contiguous().mT
    return model


def pair(family, **options):
    patched = copy.deepcopy(stock := stock_model(family))
    hf.patch(patched, **options)
    return stock, patched


@pytest.fixture
def ops(monkeypatch):
    """Counts the calls of each op."""
    counts, call = Counter(), tw.Bound.__call__

    def counting(op):
        counts[op._function.__name__.removeprefix("tw_")] += 1
        return call(op)

    monkeypatch.setattr(tw.Bound, "__call__", counting)
    return counts


def assert_every_layer_ran(model, ops, calls, skip=()):
    for kind, count in Counter(hf.report_of(model).replaced.values()).items():
        if kind in OPS and kind not in skip:
            assert ops[OPS[kind]] == calls * count, kind


@each_family
def test_a_prompt_and_unpatching(family, ops):
    stock, patched = pair(family)
    assert all(why.startswith(LEFT) for why in hf.report_of(patched).left.values())
    assert distance(plain(patched), plain(stock)) < BOUND
    assert set(ops) == {"linear", *FAMILIES[family][1].split()}
    assert_every_layer_ran(patched, ops, 1)
    assert plain(pickle.loads(pickle.dumps(patched))).equal(plain(patched))
    hf.unpatch(patched)
    ops.clear()
    assert plain(patched).equal(plain(stock)) and not ops


@each_family
def test_padded_pieces_and_steps_past_the_window(family, ops):
    models = pair(family)
    caches = [test_mixers.new_cache(model) for model in models]
    for start, end in (0, 9), (9, 10), (10, 13), (13, 19), (19, 20):
        theirs, ours = (
            test_mixers.feed(model, IDS[:, start:end], cache, attention_mask=PADDING[:, :end])
            for model, cache in zip(models, caches, strict=True)
        )
        real = PADDING[:, start:end].bool()
        assert distance(ours[real], theirs[real]) < BOUND
        caches.reverse()  # Each model goes on from the other's cache.
    assert_every_layer_ran(models[1], ops, 5, skip=["Mamba-2"])  # With padding it runs other ops.


@each_family
def test_beams(family):
    theirs, ours = (
        model.generate(IDS[:1], num_beams=2, max_new_tokens=3, eos_token_id=None)
        for model in pair(family)
    )
    assert ours.equal(theirs)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "gemma2", "gemma3_text"])
def test_a_static_cache(family, ops):
    models, options = pair(family), {"cache_implementation": "static", "prefill_chunk_size": 12}
    theirs, ours = (torch.stack(generated(model, **options).logits) for model in models)
    assert distance(ours, theirs) < BOUND
    assert_every_layer_ran(models[1], ops, 4)


@each_family
def test_bfloat16_against_float32(family, ops):
    """A random model amplifies errors erratically, so each layer gets the float32 model's input."""
    stock = copy.deepcopy(stock_model(family)).bfloat16()
    for router in stock.modules():  # With every expert chosen, rounding changes no choice.
        if type(router).__name__.endswith("Router"):
            router.top_k, router.topk_group = len(router.weight), getattr(router, "num_group", 1)
    exact = copy.deepcopy(stock).float()
    for name, weight in stock.named_parameters():  # As `from_pretrained` leaves them.
        if any(part in name for part in stock._keep_in_fp32_modules_strict or ()):
            weight.data = weight.data.float()
    hf.patch(patched := copy.deepcopy(stock))
    inputs = []

    def run(model):
        cache, outputs = test_mixers.new_cache(model), []

        def before(layer, args):
            if model is exact:
                inputs.append(args[0].bfloat16())
            return inputs[len(outputs)].to(args[0].dtype), *args[1:]

        def after(layer, args, out):
            outputs.append((out[0] if isinstance(out, tuple) else out).flatten())

        for layer in model.model.layers:
            layer.register_forward_pre_hook(before)
            layer.register_forward_hook(after)
        for piece in IDS.split([17, 2, 1], 1):
            test_mixers.feed(model, piece, cache)
        return torch.cat(outputs)

    expected, theirs, ours = map(run, (exact, stock, patched))
    assert ours.dtype == theirs.dtype
    assert distance(ours, expected) < 1.3 * distance(theirs, expected)
    assert_every_layer_ran(patched, ops, 3)


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "gpt_oss", "granitemoehybrid", "lara_mini", "nemotron_h"]
)
def test_a_router_gives_the_stock_dtypes(family):
    stock = next(m for m in stock_model(family).modules() if type(m).__name__.endswith("Router"))
    stock, x = copy.deepcopy(stock).bfloat16(), torch.randn(5, 64).bfloat16()
    patched = copy.deepcopy(stock)
    assert hf.patch(patched).replaced == {"": "router"}
    for ours, theirs in zip(patched(x), stock(x), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.shape[1] == 8 and family != "granitemoehybrid":  # Granite's were bfloat16.
            torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("weights", ["int8", "q8_0"])
@pytest.mark.parametrize("family", ["bailing_hybrid", "gpt_oss", "nemotron_h"])
def test_quantised_experts(family, weights, ops, monkeypatch):
    stock, patched = pair(family, weights=weights)
    name = next(n for n, kind in hf.report_of(patched).replaced.items() if kind == "experts")
    ours, theirs = patched.get_submodule(name), stock.get_submodule(name)
    assert type(ours.down_proj) is hf._packed.Packed
    hf.unpatch(rounded := copy.deepcopy(ours))
    x = torch.randn(9, 32 if family == "nemotron_h" else 64)
    inputs = x, torch.rand(9, 8).topk(2).indices, torch.rand(9, 2)
    expected = rounded(*inputs)
    assert 0 < distance(expected, theirs(*inputs)) < 0.03
    assert distance(ours(*inputs), expected) < 1e-2 and ops == {"moe": 1}
    monkeypatch.setattr(hf._layers._moe, "_runnable", lambda *_: None)  # As on a GPU.
    assert distance(ours(*inputs), expected) < 1e-2 and ops["linear"]


@pytest.mark.parametrize("family", ["kimi_linear", "bailing_hybrid", "deepseek_v3"])
def test_a_step_does_not_expand_the_latent_cache(family, monkeypatch):
    _, patched = pair(family)
    layer = next(m for m in patched.modules() if hasattr(m, "kv_b_proj"))
    cache = patched(IDS).past_key_values
    monkeypatch.setattr(layer._stock, "expand_kv", None)
    test_mixers.feed(patched, IDS[:, :1], cache)


@pytest.mark.parametrize("change", ["hook", "eager", "bias", "gradients"])
def test_a_latent_cache_is_expanded_where_it_must_be(change):
    models, results = pair("deepseek_v3"), []
    for model in copy.deepcopy(models):
        layer, mask = model.model.layers[1].self_attn, None
        cache = model(IDS).past_key_values
        if change == "hook":
            layer.kv_b_proj.register_forward_hook(lambda module, args, out: 2 * out)
        elif change == "eager":
            model.set_attn_implementation("eager")
        elif change == "bias":
            mask = torch.linspace(-2, 2, 21).expand(2, 1, 1, 21)
        else:
            layer.q_b_proj.requires_grad_()
        out = test_mixers.feed(model, IDS[:, :1], cache, attention_mask=mask)
        if change == "gradients":
            (out,) = torch.autograd.grad(out.square().sum(), layer.q_b_proj.weight)
        results.append(out)
    assert distance(*results) < BOUND


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_eager_attention_still_gives_its_probabilities(family, ops):
    stock, patched = pair(family)
    theirs, ours = (model(IDS, output_attentions=True).attentions for model in (stock, patched))
    torch.testing.assert_close(ours, theirs)
    assert not ops["attention"]
    seen, layer = [], patched.model.layers[0].self_attn
    layer.register_forward_hook(lambda module, args, out: seen.append(out[1]))
    plain(patched)
    assert distance(seen[0], theirs[0]) < BOUND and ops["attention"] == 1


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text"])
def test_other_masks_are_left_to_transformers(family, ops):
    models = [copy.deepcopy(model) for model in pair(family)]
    packed = torch.arange(20).expand(2, 20) % 11
    assert distance(*(m(IDS, position_ids=packed, use_cache=False).logits for m in models)) < BOUND
    ops.clear()
    caches, bias = [m(IDS[:, :3]).past_key_values for m in models], torch.randn(2, 1, 1, 4)
    steps = [
        test_mixers.feed(model, IDS[:, :1], cache, attention_mask=bias)
        for model, cache in zip(models, caches, strict=True)
    ]
    assert distance(*steps) < BOUND and ops["attention"] == 2
    edit_the_second_layers_mask(models, EDITS["other strides"])
    theirs, ours = map(left_padded, models)
    assert distance(ours, theirs) < BOUND and ops["attention"] == 3


def test_another_librarys_eager_attention_stays(monkeypatch):
    model = copy.deepcopy(stock_model("gpt_oss"))
    source = sys.modules[type(model).__module__]
    function = functools.partial(source.eager_attention_forward)
    monkeypatch.setattr(source, "eager_attention_forward", function)
    assert "another library" in hf.patch(model).left["model.layers.0.self_attn"]
    assert source.eager_attention_forward is function


def test_gpt_oss_keeps_experts_in_transformers_own_strides(ops):
    """Optimisers and safetensors need them contiguous, so `patch` does not store them by rows."""
    stock = tiny_causal_lm("gpt_oss", **FAMILIES["gpt_oss"][0]).requires_grad_(False)
    report = hf.patch(patched := copy.deepcopy(stock))
    assert "not stored row by row" in report.left["model.layers.0.mlp.experts"]
    assert distance(plain(patched), plain(stock)) < BOUND
    assert ops["attention"] and not ops["moe"]
    assert all(weight.is_contiguous() for weight in patched.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("padding", [PADDING, PADDING.flip(1) * (torch.arange(20) < 9)])
def test_gemma2_where_padding_sees_no_key(padding, dtype, ops):
    """A loss with left padding reads the logits of the last padding token."""
    models = [copy.deepcopy(model).to(dtype) for model in pair("gemma2")]
    caches = [test_mixers.new_cache(model) for model in models]
    for start, end in (0, 3), (3, 4), (4, 19), (19, 20):
        theirs, ours = (
            test_mixers.feed(model, IDS[:, start:end], cache, attention_mask=padding[:, :end])
            for model, cache in zip(models, caches, strict=True)
        )
        assert distance(ours, theirs) < (BOUND if dtype == torch.float32 else 1e-2)
    assert ops["attention"] == 8 or dtype == torch.float16


@pytest.mark.parametrize(
    ("family", "place", "value", "reason"),
    [
        ("deepseek_v3", "1.mlp.gate.routed_scaling_factor", 0.0, "scales its weights"),
        ("deepseek_v3", "1.mlp.gate.top_k", 5, "5 of 8 experts from 2 of 4 groups"),
        ("bailing_hybrid", "1.mlp.experts.limit", -0.5, "activation"),
        ("bailing_hybrid", "1.mlp.shared_experts.limit", -0.5, "clamped at -0.5"),
        ("bailing_hybrid", "0.self_attn.forget_gate.lower_bound", 0.0, "lower bound"),
        ("bailing_hybrid", "0.self_attn.forget_gate.safe_gate", False, None),
        ("nemotron_h", "1.mixer.experts.act_fn", torch.nn.Tanh(), "its weights are not"),
        ("gpt_oss", "0.mlp.experts.alpha", 0.0, "its weights are not"),
        ("gemma2", "0.self_attn.attn_logit_softcapping", 1e12, "caps its scores"),
        ("gemma2", "0.self_attn.attn_logit_softcapping", None, None),
        ("lara_mini", "0.linear_attn.norm.activation", "gelu", "gate is gelu"),
    ],
    ids=str,
)
def test_odd_settings_before_or_after_patching(family, place, value, reason):
    (stock, after), (owner, _, name) = pair(family), place.rpartition(".")
    stock, before = copy.deepcopy(stock), copy.deepcopy(stock)
    for model in stock, before, after:
        setattr(model.model.layers.get_submodule(owner), name, value)
    left = [why for why in hf.patch(before).left.values() if not why.startswith(LEFT)]
    assert [reason in why for why in left] == [True] * bool(reason)
    assert max(distance(plain(model), plain(stock)) for model in (before, after)) < BOUND


@each_family
def test_on_a_gpu(family):
    gpu_context()
    stock, patched = (copy.deepcopy(model).cuda() for model in pair(family))
    theirs, ours = (model(IDS.cuda()).logits for model in (stock, patched))
    assert distance(ours, theirs) < 10 * BOUND
