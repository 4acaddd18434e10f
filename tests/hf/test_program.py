"""Decode steps that replay a program, against stock transformers."""

import copy
import functools
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as tw
from tests.hf.program_support import FAMILIES, IDS, assert_close, decode, pair, prefill, step
from tests.hf.support import distance, hf, tiny_model, torch, transformers, write_gguf
from tests.support import spy

PADDING = (torch.arange(IDS.shape[1]) >= torch.tensor([[3], [0]])).long()
HYBRID = "qwen3_5_moe_text"


def generated(model, padded=True, **options):
    """The tokens are forced, so that no near tie parts the models."""
    return model.generate(
        IDS,
        attention_mask=PADDING if padded else torch.ones_like(IDS),
        max_new_tokens=5,
        output_logits=True,
        return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda row, ids: [len(ids) + row],
        **options,
    )


def logits(model, **options):
    return torch.stack(generated(model, **options).logits)


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | more}


ORIGINAL = {"original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"}),
        ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
        ("qwen2", rope("linear")),
        ("qwen3", rope("yarn", **ORIGINAL) | {"max_position_embeddings": 32}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    ],
    ids=str,
)
def test_generate(family, changes):
    stock, model, report = pair(family, **changes)
    assert report.no_program is None and str(report).endswith("decode steps replay a program")
    for padded in False, True:
        assert_close(logits(model, padded=padded), logits(stock, padded=padded))
    assert (report.replayed, report.declined) == (8, {})


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_no_further_from_float32_than_stock(family):
    stock, model, report = pair(family)
    exact = logits(stock.bfloat16().float())
    errors = [distance(logits(m.bfloat16()), exact) for m in (model, stock)]
    assert errors[0] < 2 * errors[1] and report.replayed == 4


def test_a_step_is_one_call_on_the_given_context(monkeypatch):
    model, context = tiny_model(HYBRID), tw.Context(threads=1)
    hf.patch(model, context=context)
    cache = prefill(model)
    ops, replays = spy(monkeypatch, tw.Bound, "__call__"), spy(monkeypatch, tw.Program, "__call__")
    contexts, record = [], tw.Program.__init__
    monkeypatch.setattr(
        tw.Program, "__init__", lambda *a, **k: contexts.append(k["context"]) or record(*a, **k)
    )
    decode(model, cache)
    assert (len(ops), len(replays), contexts) == (0, 3, [context])


def test_weights_are_placed_once_on_a_contexts_nodes(monkeypatch):
    model, placed = tiny_model("llama"), spy(monkeypatch, tw.Program, "place_weights")
    for nodes, count in (None, 0), (tw.Context().info.nodes[:1], 1):
        report = hf.patch(model, context=tw.Context(nodes=nodes))
        logits(model), logits(model)
        assert (len(placed), report.replayed) == (count, 8)


def test_python_does_the_same_for_any_number_of_layers():
    counts = []
    for layers in 2, 8:
        kinds = ["linear_attention", "full_attention"] * (layers // 2)
        model = tiny_model(HYBRID, num_hidden_layers=layers, layer_types=kinds)
        hf.patch(model)
        decode(model, cache := prefill(model))
        events, before = [], sys.getprofile()
        gc.collect()
        sys.setprofile(lambda *event, events=events: events.append(None))
        step(model, cache)
        sys.setprofile(before)
        counts.append(len(events))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("format", ["int8", "q8_0"])
def test_8_bits(format):
    model = tiny_model(HYBRID, tie_word_embeddings=True, linear_value_head_dim=16)
    report = hf.patch(model, weights=format)
    hf.unpatch(stock := copy.deepcopy(model))
    assert distance(logits(model), logits(stock)) < 0.03 and report.replayed == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_gguf(monkeypatch, tmp_path, family):
    """Qwen3.5's out_proj has its columns in another order, and Qwen3-Next's in_proj two parts."""
    model = tiny_model(family)
    report = hf.patch(model, gguf=write_gguf(model, tmp_path / "m.gguf", lambda name: "Q8_0"))
    hf.unpatch(stock := copy.deepcopy(model))
    gathers = spy(monkeypatch, hf._recorded._step.Step, "_gather")
    assert distance(logits(model), logits(stock)) < 0.03 and report.replayed == 4
    assert bool(gathers) == (family == "qwen3_next")


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_are_stocks_and_stay(family):
    stock, model, report = pair(family)
    ours, theirs = (generated(m, output_hidden_states=True).hidden_states for m in (model, stock))
    assert_close(ours[1:], theirs[1:])
    logits(model)  # transformers has left its hooks on the layers.
    assert report.replayed == 8


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_the_forms_of_a_forward_call(family):
    stock, model, report = pair(family)
    ids, embeddings = IDS[:, :1], torch.randn(2, 1, 32)

    def calls(model):
        cache = prefill(model)
        given = {"past_key_values": cache}
        outputs = [
            model(ids, None, torch.tensor([[40], [3]]), cache),
            model(ids.int(), position_ids=torch.tensor([[5]]), logits_to_keep=1, **given),
            model(inputs_embeds=embeddings, **given),
            model(ids, labels=ids, shift_labels=ids.clone().fill_(1), **given),
            model.model(ids, **given),
        ]
        logits, same = model(ids, return_dict=False, **given)
        assert same is cache
        return [(type(out), [*out], [*vars(out)]) for out in outputs], [
            out[0] for out in outputs
        ] + [logits]

    (kinds, ours), (stock_kinds, theirs) = calls(model), calls(stock)
    assert kinds == stock_kinds and report.replayed == 5
    assert_close(ours, theirs)


@torch.no_grad()
@pytest.mark.parametrize("sections", [[3, 3, 2], [11, 11, 10], [6, 1, 1]], ids=str)
def test_three_positions_a_token(sections):
    terms = {"rope_theta": 10.0, "partial_rotary_factor": 1.0, "mrope_section": sections}
    stock, model, report = pair("qwen3_5_text", rope_parameters={"rope_type": "default"} | terms)
    for rows in 3, 4:
        positions = torch.randint(50, (rows, 2, 1))
        assert_close(*(step(m, prefill(m), position_ids=positions) for m in (model, stock)))
    assert report.replayed == 2


def test_a_model_with_a_vision_tower():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    text = tiny_model("qwen3_5_text").config.to_dict()
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    stock = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    report = hf.patch(model := copy.deepcopy(stock))
    for beams in 1, 2:
        assert_close(logits(model, num_beams=beams), logits(stock, num_beams=beams))
    assert report.replayed == 4 and "beam search" in str(report)
    assert_close(logits(pickle.loads(pickle.dumps(model))), logits(stock))
    hf.unpatch(model)
    assert type(model) is type(stock)


def layer(model):
    return model.model.layers[1]


def doubling(module, args, output):
    return 2 * output


def replace_weight(module):
    module.weight = torch.nn.Parameter(module.weight * 2)


def set_data(weight, change):
    weight.data = change(weight.data)


def subclass(module):
    forward = type(module).forward
    members = {"forward": lambda *args, **options: 2 * forward(*args, **options)}
    module.__class__ = type("Doubled", (type(module),), members)


def wrap(module):
    forward = module.forward
    module.forward = lambda *args, **options: 2 * forward(*args, **options)


SERVED = {
    "write": lambda m: layer(m).self_attn.q_proj.weight.data.mul_(2),
    "write a norm": lambda m: layer(m).self_attn.k_norm.weight.data.mul_(2),
    "write inv_freq": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "load": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}, assign=True),
    "replace": lambda m: replace_weight(layer(m).self_attn.o_proj),
    "replace the head's": lambda m: replace_weight(m.lm_head),
    "data": lambda m: set_data(layer(m).mlp.experts.down_proj, lambda data: 2 * data),
    "transpose": lambda m: set_data(layer(m).self_attn.o_proj.weight, torch.t),
    "move and write": lambda m: m.model.norm.weight.share_memory_().data.mul_(2),
    "bias": lambda m: setattr(m.lm_head, "bias", torch.nn.Parameter(torch.ones(99))),
    "scaling": lambda m: setattr(layer(m).self_attn, "scaling", 1.0),
    "top_k": lambda m: setattr(layer(m).mlp.gate, "top_k", 1),
    "eps": lambda m: setattr(m.model.norm, "eps", 1.0),
    "sections": lambda m: m.model.rotary_emb.mrope_section.__setitem__(1, 0),
    "swap": lambda m: setattr(layer(m), "mlp", m.model.layers[0].mlp),
    "hook on the head": lambda m: m.lm_head.register_forward_hook(doubling),
}
DECLINED = {
    "hook": lambda m: layer(m).mlp.register_forward_hook(doubling),
    "pre-hook": lambda m: m.model.norm.register_forward_pre_hook(lambda _, x: x[0].flip(-1)),
    "module": lambda m: setattr(layer(m), "input_layernorm", torch.nn.Identity()),
    "subclass": lambda m: subclass(layer(m)),
    "wrap": lambda m: wrap(layer(m)),
    "config": lambda m: setattr(m.config, "num_hidden_layers", 2),
    "max_norm": lambda m: setattr(m.model.embed_tokens, "max_norm", 0.1),
    "train": lambda m: m.train(),
}


@pytest.mark.parametrize("change", [*SERVED, *DECLINED])
def test_a_change_after_recording_is_seen(change):
    stock, model, report = pair(HYBRID, attention_dropout=0.5)
    positions = torch.tensor([6, 30, 60]).view(3, 1, 1).expand(3, 2, 1)
    results = []
    for one in model, stock:
        step(one, cache := prefill(one))
        unchanged = step(one, copy.deepcopy(cache), position_ids=positions)
        (SERVED | DECLINED)[change](one)
        torch.manual_seed(0)
        results.append(step(one, cache, position_ids=positions))
    assert_close(*results)
    assert distance(results[1], unchanged) > 1e-3
    assert (report.replayed, report.declined.total()) == ((3, 0) if change in SERVED else (2, 1))


def test_a_weight_that_is_only_an_attribute():
    """Pruning and meta-learning leave such weights."""
    results = []
    for model in pair("llama")[:2]:
        linear = layer(model.requires_grad_(False)).self_attn.o_proj
        old = linear._parameters.pop("weight").data
        linear.weight = old.detach()
        step(model, cache := prefill(model))
        linear.weight.data = 2 * old
        changed = step(model, cache)
        linear.weight.requires_grad_()
        model(IDS[:, :1], past_key_values=cache).logits.sum().backward()
        results.append((changed, linear.weight.grad))
    assert_close(*results)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="its dicts' version tags may miss changes")
def test_the_raw_words_show_changes():
    assert hf._recorded._changes._words_show_changes()


def test_changes_are_seen_without_the_raw_words(monkeypatch):
    monkeypatch.setattr(hf._recorded._changes, "_words_show_changes", lambda: False)
    for change in "data", "hook", "subclass", "transpose":
        test_a_change_after_recording_is_seen(change)


def test_the_program_returns_when_a_hook_is_removed():
    _, model, report = pair("llama")
    cache = prefill(model)
    for register in (
        layer(model).register_forward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *_: None):
            step(model, cache)
        step(model, cache)
    assert (report.replayed, report.declined) == (2, {"a module has a hook": 2})
    assert str(report).endswith(
        "program: 2\nand that ran layer by layer: 2, as a module has a hook"
    )


@pytest.mark.parametrize(
    "name",
    [
        "LlamaDecoderLayer.forward",
        "LlamaModel.forward",
        "rotate_half",
        "create_causal_mask",
        "DynamicCache.update",
    ],
)
def test_changed_code_of_transformers_runs(monkeypatch, name):
    _, model, report = pair("llama")
    step(model, cache := prefill(model))
    path = f"transformers.models.llama.modeling_llama.{name}"
    original, calls = functools.reduce(getattr, path.split(".")[1:], transformers), []
    wrapper = functools.wraps(original)(lambda *a, **k: calls.append(1) or original(*a, **k))
    monkeypatch.setattr(path, wrapper)
    step(model, cache)
    assert calls and report.declined == {
        "its code is not that of a supported version of transformers": 1
    }


def test_other_code_of_transformers_is_not_taken_for_the_known(monkeypatch):
    """Granite's layer is Llama's, but for a factor on each residual branch."""
    llama, granite = (
        transformers.models.llama.modeling_llama,
        transformers.models.granite.modeling_granite,
    )
    monkeypatch.setattr(llama.LlamaDecoderLayer, "forward", granite.GraniteDecoderLayer.forward)
    assert "its code is not" in hf.patch(tiny_model("llama")).no_program


@pytest.mark.parametrize("name", hf._recorded._families.FAMILIES)
def test_the_installed_code_is_known(name):
    """If this fails, compare the family's code with _step.py before listing the new digest."""
    family = hf._recorded._families.FAMILIES[name]
    code = hf._recorded._families.code_of(getattr(transformers, f"{family.prefix}ForCausalLM"))
    assert code.digest() in family.digests.split()


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "window",
        ),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, "window"),
        ("llama", rope("dynamic") | {"max_position_embeddings": 4}, "RoPE is of the type dynamic"),
        ("llama", {"hidden_act": "relu"}, "LlamaMLP is not patched"),
        ("llama", {"mlp_bias": True}, "biases"),
        ("llama", {"attn_implementation": "eager"}, "eager"),
        ("gemma2", {}, "no base model of a known family"),
    ],
    ids=str,
)
def test_models_without_a_program(family, changes, why):
    stock, model, report = pair(family, **changes)
    assert_close(logits(model, padded=False), logits(stock, padded=False))
    assert why in report.no_program and not report.replayed


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"output_router_logits": True}, "output_router_logits"),
    ],
    ids=str,
)
def test_calls_without_a_program(options, why):
    stock, model, report = pair("qwen3_moe")
    if "output_router_logits" in options:
        assert_close(*(step(m, prefill(m), **options) for m in (model, stock)))
    else:
        assert_close(logits(model, **options), logits(stock, **options))
    assert not report.replayed and why in str(report)


def test_gradients_autocast_and_compiled_code():
    stock, model, report = pair("llama")
    for one in stock, model:
        one(IDS[:, :1], past_key_values=prefill(one)).logits.sum().backward()
    assert_close(model.lm_head.weight.grad, stock.lm_head.weight.grad)
    caches = [prefill(model) for _ in range(2)]
    with torch.autocast("cpu"):
        assert step(model, caches[0]).dtype == torch.bfloat16
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(step(compiled, caches[1]), step(stock, prefill(stock)))
    assert (report.replayed, len(report.declined)) == (0, 2)
    model.requires_grad_(False)(IDS[:, :1], past_key_values=prefill(model))
    assert report.replayed == 1


@pytest.mark.parametrize("token", [-1, 99])
def test_a_wrong_token_is_refused_and_changes_nothing(token):
    stock, model, _ = pair(HYBRID)
    caches = [prefill(model), prefill(stock)]
    with pytest.raises(IndexError):
        step(model, caches[0], token)
    assert_close(*map(decode, (model, stock), caches))


def test_top_p_samples_stocks_tokens(monkeypatch):
    texts, calls = [], spy(monkeypatch, torch.Tensor, "index_copy")
    for model in pair("qwen3")[:2]:
        torch.manual_seed(0)
        texts.append(model.generate(IDS, do_sample=True, top_k=9, top_p=0.6, max_new_tokens=20))
    assert texts[0].equal(texts[1]) and len(calls) == 20


@pytest.mark.parametrize("batch", [1, 3])
def test_top_p_cuts_between_equal_logits_as_stock_does(batch):
    torch.manual_seed(0)
    for _ in range(20):
        scores = torch.randn(batch, 5000).bfloat16().float()
        scores = transformers.TopKLogitsWarper(50)(None, scores)
        expected = transformers.TopPLogitsWarper(0.8)(None, scores)
        assert hf._recorded._model._TopPOfTheRest(0.8)(None, scores).equal(expected)


def test_threads_share_a_model():
    stock, model, report = pair(HYBRID)

    def run(model, token):
        cache = prefill(model)
        return [step(model, cache, token + i) for i in range(10)]

    with ThreadPoolExecutor(4) as pool:
        ours = [*pool.map(run, [model] * 4, range(4))]
    assert_close(ours, [run(stock, token) for token in range(4)])
    assert report.replayed == 40


def test_a_model_with_a_program_is_copied_saved_and_unpatched(monkeypatch, tmp_path):
    stock, model, report = pair(HYBRID)
    step(model, cache := prefill(model))
    expected, replays = logits(stock), spy(monkeypatch, tw.Program, "__call__")
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(logits(other), expected)
    assert (len(replays), report.replayed) == (10, 1)
    model.save_pretrained(tmp_path)
    assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
    hf.unpatch(model)
    step(model, cache)
    assert type(model) is type(stock) and type(model.model) is type(stock.model)
    assert vars(model).keys() == vars(stock).keys() and len(replays) == 10


def test_a_program_keeps_nothing_alive():
    model = tiny_model(HYBRID)
    hf.patch(model)
    caches = [prefill(model), prefill(model)]
    for number in 0, 1:
        step(model, caches[number])
    gc.disable()
    try:
        held = [caches[0], caches[0].layers[1].keys, caches[0].layers[0].recurrent_states[0]]
        held = [*map(weakref.ref, held)]
        del caches[0]
        assert not any(ref() is not None for ref in held)
        held = [
            weakref.ref(model),
            weakref.ref(layer(model).self_attn.q_proj.weight.untyped_storage()),
        ]
        del model
        assert not any(ref() is not None for ref in held)
    finally:
        gc.enable()
