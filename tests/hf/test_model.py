"""tilewright.hf.patch on whole models: linears, MLPs, norms and experts, in 8 bits and split."""

import copy
import gc
import pickle
import weakref
from collections import Counter

import pytest

import tilewright as tw
from tests.hf.support import (
    HYBRIDS,
    assert_same_but_for_tokens,
    distance,
    hf,
    logits_of,
    run_layer_by_layer,
    tiny_model,
    torch,
    transformers,
    typical_distance,
)
from tests.support import gpu_context, needs, resident_kib

MOE = "qwen3_5_moe_text"


@pytest.fixture
def calls(monkeypatch):
    """How often each op of the C library is called, and with which contexts."""
    run_layer_by_layer(monkeypatch)
    made, call = Counter(), tw.Bound.__call__

    def counting(bound):
        made[bound._function.__name__.removeprefix("tw_")] += 1
        made.contexts.add(bound._context.value)
        return call(bound)

    made.contexts = set()
    monkeypatch.setattr(tw.Bound, "__call__", counting)
    return made


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in [*HYBRIDS, "qwen2", "qwen2_moe", "mixtral", "gemma2"]),
        *(("qwen3_moe", {"norm_topk_prob": flag}) for flag in (False, True)),
        *(("llama", {"hidden_act": name}) for name in ("gelu", "gelu_new", "relu")),
        ("llama", {"mlp_bias": True, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_logits(monkeypatch, device, family, changes):
    model = tiny_model(family, **changes)
    expected, places = logits_of(model), [weight.data_ptr() for weight in model.parameters()]
    hf.patch(model)
    assert 0 < distance(logits_of(model), expected) < 2e-5
    run_layer_by_layer(monkeypatch)
    assert 0 < distance(logits_of(model), expected) < 2e-5
    assert places == [weight.data_ptr() for weight in model.parameters()]


@pytest.mark.parametrize(
    ("family", "own"),
    [("qwen3_5_text", {"glu": 3, "linear": 18}), (MOE, {"moe": 3, "moe_route": 3, "linear": 18})],
)
def test_every_gemm_runs_on_the_given_context(calls, family, own):
    model, context = tiny_model(family), tw.Context(threads=1)
    assert not hf.patch(model, context=context).left
    logits_of(copy.deepcopy(model))
    assert calls == {"gdn_layer": 2, "attention": 1, "rmsnorm": 9} | own
    assert calls.contexts == {context._handle.value}


@pytest.mark.parametrize("family", ["qwen3_5_text", "llama"])
def test_bfloat16_is_no_further_from_float32_than_stock(monkeypatch, device, family):
    model = tiny_model(family, initializer_range=0.05).bfloat16()
    exact, stock = logits_of(copy.deepcopy(model).float(), 100), logits_of(model, 100)
    hf.patch(model)
    assert distance(logits_of(model, 100), exact) < 1.1 * distance(stock, exact)
    run_layer_by_layer(monkeypatch)
    assert distance(logits_of(model, 100), exact) < 1.1 * distance(stock, exact)


def hook_a_linear(model):
    model.model.layers[0].mlp.shared_expert.up_proj.register_forward_hook(lambda m, i, out: -out)


def hook_the_experts(model):
    model.model.layers[0].mlp.experts.register_forward_hook(lambda m, i, out: -out)


def replace_a_weight(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def write_weights(model):
    model.model.layers[1].mlp.experts.down_proj.data.neg_()


def change_an_activation(model):
    model.model.layers[0].mlp.shared_expert.act_fn = torch.nn.Tanh()


def widen(model):
    model.set_experts_implementation("eager")
    model.double()


@pytest.mark.parametrize(
    "change",
    [hook_a_linear, hook_the_experts, replace_a_weight, write_weights, change_an_activation, widen],
)
def test_changes_after_patching_count(change):
    stock, patched = tiny_model(MOE), tiny_model(MOE)
    hf.patch(patched)
    logits_of(patched)
    change(stock), change(patched)
    assert distance(logits_of(patched), logits_of(stock)) < 2e-5


@pytest.mark.parametrize(
    "trained", ["gate.weight", "experts.down_proj", "shared_expert.up_proj.weight"]
)
def test_one_weight_that_is_trained_gets_its_gradient(trained):
    gradients = []
    for patched in False, True:
        model = tiny_model(MOE).requires_grad_(False)
        weight = model.get_parameter(f"model.layers.2.mlp.{trained}").requires_grad_()
        assert not patched or hf.patch(model).replaced
        model(torch.tensor([[5, 6, 7]])).logits.square().sum().backward()
        gradients.append(weight.grad)
    assert distance(*gradients) < 1e-4


@torch.no_grad()
def test_router_logits_autocast_and_empty_input():
    stock, patched, ids = tiny_model(MOE), tiny_model(MOE), torch.tensor([[5, 6, 7]])
    hf.patch(patched)
    logits = (model(ids, output_router_logits=True).router_logits for model in (patched, stock))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert patched.lm_head(torch.ones(1, 32)).dtype == torch.bfloat16
    assert patched.lm_head(torch.ones(0, 32)).shape == (0, 99)


@pytest.mark.parametrize("format", ["int8", "q8_0"])
def test_8_bits(device, calls, format):
    """Rounding to 127ths of the largest, which is about 2.3 sigma, gives an error of 0.0053."""
    model = tiny_model(MOE, tie_word_embeddings=True)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    watches = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
    hf.patch(model, weights=format)
    for name, weight in model.named_parameters():
        gate = name.endswith(("gate.weight", "conv1d.weight"))
        assert (watches[name]() is None) == (weight.ndim > 1 and not gate), name
        assert weight.shape == before[name].shape and distance(weight, before[name]) < 7e-3
    stored = sum(part.nbytes for part in hf._packed.stored(model.lm_head.weight))
    assert model.lm_head.weight is model.model.embed_tokens.weight and stored <= 99 * 36

    ours = logits_of(model)
    assert calls["moe"] == 3 and calls["linear"] >= 15
    hf.unpatch(model)
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    if format == "q8_0":
        assert_same_but_for_tokens(ours, model, tw.Context(model.device.type).info.isa)
    else:
        assert distance(ours, logits_of(model)) < 2e-5


def test_quantising_lets_go_of_the_checkpoint(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    logits_of(model)
    assert resident_kib(tmp_path / "model.safetensors")
    hf.patch(model, weights="q8_0")
    gc.collect()
    assert not resident_kib(tmp_path / "model.safetensors")
    hf.unpatch(model)
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.fixture
def quantised():
    model = tiny_model(MOE, tie_word_embeddings=True)
    hf.patch(model, weights="int8")
    return model


def test_patching_in_inference_mode(quantised):
    model = tiny_model(MOE, tie_word_embeddings=True)
    with torch.inference_mode():
        hf.patch(model, weights="int8", device="cpu", expert_budget=20000)
        assert distance(logits_of(model), logits_of(quantised)) < 2e-5
    assert distance(logits_of(model), logits_of(quantised)) < 2e-5


def test_a_quantised_model_is_saved_dense(quantised, tmp_path):
    quantised.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits_of(quantised), logits_of(loaded)) < 2e-5


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.lm_head.weight.__setitem__(3, 0),
        lambda model: model.lm_head.weight.data.zero_(),
        lambda model: model.resize_token_embeddings(104, mean_resizing=False),
    ],
)
def test_quantised_weights_are_not_written(quantised, write):
    with pytest.raises(RuntimeError, match="quantised weights cannot be written"):
        write(quantised)


def test_a_quantised_model_is_copied_converted_and_differentiated(quantised):
    expected, other = logits_of(quantised), copy.deepcopy(quantised)
    assert logits_of(other).equal(expected)
    with torch.inference_mode():
        assert other.lm_head.weight.to("cpu", torch.float16).format == "int8"
        assert logits_of(other).equal(expected)
    other.half()
    assert other.lm_head.weight.codes.dtype == torch.int8 and other.dtype == torch.float16
    assert distance(logits_of(other, 3), logits_of(quantised, 3)) < 2e-2
    ids = torch.tensor([[5, 6, 7]])
    logits = quantised(ids).logits
    logits.sum().backward()
    assert quantised.model.layers[0].input_layernorm.weight.grad.any()
    with torch.no_grad():
        assert distance(logits, quantised(ids).logits) < 2e-5


@torch.no_grad()
@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_patched_block_compiles(format):
    model, x = tiny_model(MOE), torch.randn(1, 5, 32)
    model.set_experts_implementation("batched_mm")
    hf.patch(model, weights=format)
    block = model.model.layers[0].mlp
    assert distance(torch.compile(block, backend="eager", fullgraph=not format)(x), block(x)) < 1e-3


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_split_experts(calls, place, format):
    if place == "cuda":
        gpu_context()
    model = tiny_model(MOE)
    hf.patch(model, weights=format)
    expected, experts = logits_of(model), model.model.layers[1].mlp.experts
    size = 3 * 32 * (32 + 4 if format else 32 * 4)
    hf.patch(model, device=place, expert_budget=3 * 2 * size)
    split = hf._layers._split.split_of(experts).experts
    assert split.resident == [0, 1] and experts.down_proj.is_cpu and model.device.type == place
    assert distance(logits_of(model), expected) < 2e-5
    counts = split.counts
    hf.rebalance(model)
    assert counts.sum() == 80 and sorted(counts[split.resident]) == sorted(counts)[2:]
    assert split.resident != [0, 1] and distance(logits_of(model), expected) < 2e-5
    assert model(torch.tensor([[5, 6]], device=place)).logits.requires_grad
    model.to(place, torch.float16)
    assert logits_of(model).isfinite().all() and bool(hf._layers._split.split_of(experts)) == (
        place == "cpu"
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict({k: -w for k, w in model.state_dict().items()}),
        lambda model: hf.patch(model, weights="int8"),
    ],
    ids=["load", "quantise"],
)
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_split_follows_its_weights(place, change):
    if place == "cuda":
        gpu_context()
    whole, split = tiny_model(MOE), tiny_model(MOE)
    hf.patch(split, device=place, expert_budget=3 * 2 * 12288)
    change(whole), change(split)
    assert distance(logits_of(split), logits_of(whole)) < 2e-5
    assert hf._layers._split.split_of(split.model.layers[0].mlp.experts).experts.counts.sum() == 80


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_split_model_generates_in_bfloat16(place):
    if place == "cuda":
        gpu_context()
    model = tiny_model(MOE, initializer_range=0.05).bfloat16()
    expected = logits_of(model, 100)
    hf.patch(model, device=place, expert_budget=3 * 2 * 6144)
    assert typical_distance(logits_of(model, 100), expected) < 0.03
    model.generate(torch.tensor([[5, 6, 7]], device=place), max_new_tokens=4)
    counts = hf._layers._split.split_of(model.model.layers[0].mlp.experts).experts.counts
    assert counts.sum() == 2 * (200 + 3 + 3)


@needs("hwloc")
def test_weights_go_to_the_contexts_nodes(monkeypatch):
    bound, model = [], tiny_model("llama")
    monkeypatch.setattr(
        tw.Context, "bind_memory", lambda self, array: bound.append(array.data_ptr())
    )
    hf.patch(model, context=tw.Context())
    assert not bound
    hf.patch(model, weights="int8", context=tw.Context(nodes=tw.Context().info.nodes[:1]))
    assert {model.lm_head.weight.codes.data_ptr(), model.model.norm.weight.data_ptr()} < {*bound}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int4"}, "weights: expected None or 'int8'"),
        ({"expert_budget": 5}, "expert_budget: expected a number of bytes, and a `device`"),
        ({"expert_budget": 5, "device": "cpu"}, "expert_budget: the model has no experts"),
        ({"device": "meta"}, "device: expected"),
    ],
)
def test_a_refused_patch_changes_nothing(options, message):
    model = tiny_model("llama")
    with pytest.raises(ValueError, match=f"^{message}"):
        hf.patch(model, **{"weights": "int8"} | options)
    assert type(model.lm_head) is torch.nn.Linear
    assert type(model.lm_head.weight) is torch.nn.Parameter


def test_other_kinds_of_experts_are_left():
    model = tiny_model("qwen3_moe", hidden_act="gelu")
    expected, report = logits_of(model), hf.patch(model)
    assert report.left["model.layers.0.mlp.experts"] == "its activation is not SwiGLU"
    assert distance(logits_of(model), expected) < 2e-5


def test_experts_with_a_norm_after_each_are_left():
    model = tiny_model("qwen3_moe")
    model.model.layers[0].mlp.experts.has_post_expert_norm = True
    assert hf.patch(model).left == {"model.layers.0.mlp.experts": "it has a norm after each expert"}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@torch.no_grad()
def test_a_repeated_call_follows_its_arguments():
    """The second pass finds every call packed already, and then each thing changes in turn."""
    stock = tiny_model("qwen2")
    ours = copy.deepcopy(stock)
    hf.patch(ours)
    changes = [
        lambda layer: None,
        lambda layer: None,
        lambda layer: layer.self_attn.q_proj.bias.neg_(),
        lambda layer: setattr(layer.self_attn.q_proj, "bias", None),
        lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight.data.T),
        lambda layer: setattr(layer.mlp, "act_fn", transformers.activations.GELUActivation()),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
        lambda layer: setattr(
            layer.mlp.down_proj,
            "weight",
            torch.nn.Parameter(layer.mlp.down_proj.weight.to_sparse_csr()),
        ),
    ]
    for change in changes:
        for model in ours, stock:
            change(model.model.layers[0])
        assert distance(logits_of(ours), logits_of(stock)) < 2e-5


@pytest.mark.parametrize("name", ["batched_mm", "grouped_mm", "mine"])
def test_an_experts_function_that_is_not_transformers_own_runs(calls, monkeypatch, name):
    interface = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    stock, patched, usual = tiny_model(MOE), tiny_model(MOE), interface["batched_mm"]
    hf.patch(patched)
    monkeypatch.setitem(interface._global_mapping, name, lambda *args: -usual(*args))
    for model in stock, patched:
        model.set_experts_implementation(name)
    assert distance(logits_of(patched), logits_of(stock)) < 2e-5 and not calls["moe"]
    assert hf.patch(patched).left["model.layers.0.mlp.experts"].endswith("not transformers' own")
    patched.set_experts_implementation("eager")
    logits_of(patched)
    assert calls["moe"] == 3


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_patched_model_is_pickled_whole(calls, format):
    model = tiny_model(MOE, tie_word_embeddings=True)
    hf.patch(model, weights=format, context=tw.Context(threads=1))
    expected, ops = logits_of(model), calls.copy()
    other = pickle.loads(pickle.dumps(model))
    calls.clear()
    assert logits_of(other).equal(expected) and calls == ops and ops["attention"]
    assert other.lm_head.weight is other.model.embed_tokens.weight
    hf.unpatch(other)
    assert type(other.lm_head) is torch.nn.Linear


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_split_model_is_copied(place, how):
    if place == "cuda":
        gpu_context()
    model = tiny_model(MOE)
    hf.patch(model, device=place, expert_budget=3 * 2 * 12288)
    expected = logits_of(model)
    other = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    experts = model.model.layers[0].mlp.experts
    with torch.no_grad():
        experts.down_proj.neg_()
    assert distance(logits_of(other), expected) < 2e-5 < distance(logits_of(model), expected)
    own = hf._layers._split.split_of(other.model.layers[0].mlp.experts).experts
    assert own.counts.sum() == 80 and own is not hf._layers._split.split_of(experts).experts
