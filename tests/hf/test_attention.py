"""tilewright.hf.patch on attention layers, against the stock model."""

import copy
import functools

import pytest

from tests.hf.support import run_layer_by_layer
from tests.support import gpu_context, spy

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.hf.tiny_models import tiny_causal_lm  # noqa: E402
from tilewright import hf  # noqa: E402

SIZES = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "eos_token_id": None}


def pair(family="llama", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    patched = copy.deepcopy(stock)
    assert "model.layers.1.self_attn" in hf.patch(patched).replaced
    return stock, patched


@pytest.fixture
def calls(monkeypatch):
    run_layer_by_layer(monkeypatch)
    return spy(monkeypatch, hf._layers._attention, "attention")


def assert_alike(models, run):
    stock, patched = map(run, models)
    torch.testing.assert_close(patched, stock, atol=1e-4, rtol=1e-4)


def tokens(padding):
    ids = torch.randint(1, 99, (2, 30))
    ids[0, {"left": slice(11), "right": slice(19, None), "none": slice(0)}[padding]] = 0
    return ids


@pytest.mark.parametrize("padding", ["left", "none"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_generate(calls, family, cache, padding):
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    models, ids = pair(family, **hybrid if family != "llama" else {}), tokens(padding)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": (ids > 0).long(), "cache_implementation": cache}
    assert_alike(models, lambda model: model.generate(ids, **options).logits)
    assert len(calls) == 4 * (2 if family == "llama" else 1)


@pytest.mark.parametrize("padding", ["left", "right", "none"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_prompt_in_pieces(calls, padding, static, gradients):
    models, ids = pair(), tokens(padding)

    def run(model):
        cache = transformers.StaticCache(model.config, 40) if static else None
        logits = []
        for start, end in (0, 14), (14, 15), (15, 30):
            mask = None if padding == "none" else ids[:, :end] > 0
            result = model(ids[:, start:end], mask, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            logits.append(result.logits)
        return torch.cat(logits, 1)

    with torch.set_grad_enabled(gradients):
        assert_alike(models, run)
    assert len(calls) == (0 if gradients else 6)


@torch.no_grad()
@pytest.mark.parametrize("padding", ["left", "right", "none"])
@pytest.mark.parametrize("static", [False, True])
def test_on_a_gpu(calls, padding, static):
    """It is no further from float32 than the stock model in the same dtype is."""
    gpu_context()
    (stock, patched), ids = pair(), tokens(padding).cuda()

    def run(model):
        cache, logits = transformers.StaticCache(model.config, 40) if static else None, []
        for start, end in (0, 14), (14, 15), (15, 30):
            result = model(ids[:, start:end], ids[:, :end] > 0, past_key_values=cache)
            cache = result.past_key_values
            logits.append(result.logits.float())
        return torch.cat(logits, 1)[ids > 0]

    right = run(patched.cuda())
    assert not calls and "16-bit" in hf.patch(patched).left["model.layers.0.self_attn"]
    theirs, ours = ((run(model.cuda().half()) - right).norm() for model in (stock, patched))
    assert len(calls) == 6 and ours < 1.3 * theirs


@torch.no_grad()
@pytest.mark.parametrize("padding", ["left", "right", "none"])
@pytest.mark.parametrize("window", [1, 8, 29, 30])
def test_a_sliding_window(calls, window, padding):
    models, ids = pair("mistral", sliding_window=window), tokens(padding)
    assert_alike(models, lambda model: model(ids, ids > 0, use_cache=False).logits)
    assert len(calls) == 2


@torch.no_grad()
def test_other_masks_are_left_to_sdpa(calls):
    models, ids = pair(), tokens("none")
    own = (torch.rand(2, 1, 30, 30) < 0.5) | torch.eye(30, dtype=torch.bool)
    assert_alike(models, lambda model: model(ids, own).logits)
    packed = torch.arange(30).expand(2, 30) % 11
    assert_alike(models, lambda model: model(ids, position_ids=packed, use_cache=False).logits)
    square = {"full_attention": torch.ones(2, 2, dtype=torch.bool).tril()}
    assert_alike(pair("qwen3"), lambda model: model(ids[:, :2], square).logits)
    assert_alike(models, lambda model: torch.vmap(lambda x: model(x[None]).logits)(ids))
    assert not calls


@torch.no_grad()
@pytest.mark.parametrize(
    ("sizes", "reason"),
    [({"head_dim": 578}, "its heads are too large"), ({"dtype": "float64"}, "its weights are")],
)
def test_the_report_names_what_cannot_run(calls, sizes, reason):
    stock = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES | sizes))
    patched, ids = copy.deepcopy(stock), tokens("left")
    assert hf.patch(patched).left["model.layers.0.self_attn"].startswith(reason)
    assert_alike((stock, patched), lambda model: model(ids, ids > 0).logits)
    assert not calls


def test_a_call_that_falls_back_gets_no_mask_that_it_would_not_have_had(monkeypatch):
    (_, patched), ids, masks = pair(), tokens("none"), []
    sdpa = hf._layers._attention.sdpa_attention_forward
    monkeypatch.setattr(
        hf._layers._attention,
        "sdpa_attention_forward",
        lambda *a, **k: masks.append(a[4]) or sdpa(*a, **k),
    )
    patched(ids, ids > 0)
    assert masks == [None, None]


@torch.no_grad()
@pytest.mark.parametrize("padding", ["none", "right"])
def test_attention_that_is_not_causal(calls, padding):
    models, ids = pair(is_causal=False), tokens(padding)
    assert_alike(models, lambda model: model(ids, ids > 0).logits)
    assert len(calls) == 2


@torch.no_grad()
def test_a_padded_encoder(calls):
    stock, ids = transformers.BertModel(transformers.BertConfig(**SIZES)).eval(), tokens("right")
    hf.patch(patched := copy.deepcopy(stock))
    assert_alike((stock, patched), lambda model: model(ids, ids > 0).last_hidden_state)
    assert len(calls) == 2


@torch.no_grad()
def test_a_compiled_model(monkeypatch):
    (stock, patched), ids = pair(), tokens("left")
    expected = stock(ids, ids > 0).logits
    monkeypatch.setattr(hf._layers._attention, "sdpa_attention_forward", None)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    logits = compiled(ids, ids > 0, use_cache=False).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_only_the_patched_instance_changes(calls, tmp_path):
    config, ids = transformers.LlamaConfig(**SIZES), tokens("none")
    other, model = (transformers.LlamaForCausalLM(config) for _ in range(2))
    before = copy.deepcopy(vars(config))
    hf.patch(model)
    assert model.config is config and vars(config) == before
    model.save_pretrained(tmp_path)
    assert "tilewright" not in (tmp_path / "config.json").read_text()
    other(ids)
    transformers.LlamaForCausalLM(model.config)(ids)
    hf.unpatch(model)
    model(ids)
    assert not calls and model.config._attn_implementation == "sdpa"


def test_another_implementation_is_left():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model.set_attn_implementation("eager")
    report = hf.patch(model)
    assert (
        "attention" not in report.replaced.values() and model.config._attn_implementation == "eager"
    )
    assert (
        report.left["model.layers.0.self_attn"] == "its attention implementation is eager, not sdpa"
    )


@torch.no_grad()
@pytest.mark.parametrize("padding", ["left", "none"])
@pytest.mark.parametrize("kept", [1, 3])
def test_gemma_4_with_shared_kv_layers(calls, padding, kept):
    """Newer versions drop all but the kept tokens before those layers, and slice the masks."""
    stock, ids = tiny_causal_lm("gemma4_text", sliding_window=64), tokens(padding)
    hf.patch(patched := copy.deepcopy(stock))
    assert_alike((stock, patched), lambda model: model(ids, ids > 0, logits_to_keep=kept).logits)
    assert stock.config.num_kv_shared_layers and calls


def test_continuous_batching():
    models, prompts = pair("qwen3", head_dim=8), [[5, 6, 7, 8, 9], [11, 12], [*range(20, 50)]]
    options = transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1, pad_token_id=0)
    memory = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)

    def run(model):
        results = model.generate_batch(prompts, options, memory, progress_bar=False)
        return [results[name].generated_tokens for name in sorted(results)]

    theirs, ours = map(run, models)
    assert ours == theirs and [*map(len, ours)] == [6, 6, 6]


@torch.no_grad()
def test_the_implementation_can_be_switched_and_switched_back(calls):
    (stock, patched), ids = pair(), tokens("left")
    assert patched.config._attn_implementation == "sdpa"
    for name, total in ("eager", 0), ("sdpa", 2):
        for model in stock, patched:
            model.set_attn_implementation(name)
        assert_alike((stock, patched), lambda model: model(ids, ids > 0).logits)
        assert len(calls) == total


@torch.no_grad()
def test_an_inner_model_is_patched_alone(calls):
    (stock, _), ids = pair(), tokens("left")
    patched = copy.deepcopy(stock)
    hf.patch(patched.model)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": (ids > 0).long(), "cache_implementation": "static"}
    assert_alike((stock, patched), lambda model: model.generate(ids, **options).logits)
    assert len(calls) == 4 and patched.config is patched.model.config


def hide_some(mask):
    mask[:, :, 20:25, 12:15] = False


EDITS = {
    "in place": hide_some,
    "data": lambda mask: hide_some(mask.data),
    "numpy": lambda mask: hide_some(mask.numpy()),
    "dlpack": lambda mask: hide_some(torch.from_dlpack(mask)),
    "other data": lambda mask: setattr(mask, "data", mask.triu(-5)),
    "other strides": lambda mask: setattr(mask, "data", mask.mT),
}


def edit_the_second_layers_mask(models, edit):
    def hook(layer, args, options):
        edit(options["attention_mask"])

    for model in models:
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_a_mask_that_is_edited_between_layers(calls, edit, mode):
    models, ids = pair(), tokens("left")
    edit_the_second_layers_mask(models, EDITS[edit])
    with mode():
        assert_alike(models, lambda model: model(ids, ids > 0).logits)
    assert len(calls) == 1


@torch.no_grad()
def test_a_mask_that_is_edited_in_compiled_code_is_refused():
    (_, patched), ids = pair(), tokens("left")
    torch.compiler.reset()
    patched.model.layers[1].compile(fullgraph=True, backend="aot_eager")
    edit_the_second_layers_mask([patched], lambda mask: mask.copy_(mask.triu(-5)))
    with pytest.raises(RuntimeError, match="attention_mask: was edited"):
        patched(ids, ids > 0, use_cache=False)


@torch.no_grad()
@pytest.mark.parametrize("name", ["softcap", "cache", "position_bias"])
def test_options_that_only_the_stock_function_knows(monkeypatch, name):
    layer, x = pair()[1].model.layers[0].self_attn, torch.randn(1, 2, 3, 8)
    monkeypatch.setattr(
        hf._layers._attention, "sdpa_attention_forward", lambda *a, **options: options
    )
    assert transformers.AttentionInterface()["sdpa"](layer, x, x, x, None, **{name: 1}) == {name: 1}


def test_another_librarys_sdpa_stays(monkeypatch):
    stock, _ = pair()
    function = functools.partial(hf._layers._attention.sdpa_attention_forward)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", function)
    assert hf.patch(stock).left["model.layers.0.self_attn"] == "another library has replaced sdpa"
    assert transformers.AttentionInterface()["sdpa"] is function
