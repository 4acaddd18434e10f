"""tilewright.hf.patch on GDN layers, against the stock model."""

import copy
import functools
import inspect
import sys
import types

import pytest

from tests.hf.support import distance, hf, run_layer_by_layer, tiny_model, torch, transformers
from tests.support import JIT_WARNINGS, gpu_context, jit_tracer, spy


@pytest.fixture(params=["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"])
def models(request, device):
    stock = tiny_model(request.param)
    patched = copy.deepcopy(stock)
    report = hf.patch(patched)
    assert [*report.replaced.values()].count("GDN") == 2
    assert all(why.startswith("on a GPU") for why in report.left.values())
    assert bool(report.left) == (stock.device.type == "cuda")
    return stock, patched


@pytest.fixture
def calls(monkeypatch):
    run_layer_by_layer(monkeypatch)
    return spy(monkeypatch, hf._layers._gdn, "gdn_layer")


@pytest.mark.parametrize("how", [{}, {"do_sample": True}, {"num_beams": 3}], ids=str)
def test_generate_on_a_left_padded_batch(models, calls, how):
    ids = torch.randint(1, 99, (2, 40))
    ids[0, :13] = 0
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True} | how
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.generate(ids, attention_mask=(ids > 0).long(), **options))
    assert results[0].sequences.equal(results[1].sequences) and len(calls) == 2 * 5
    torch.testing.assert_close(results[1].logits, results[0].logits, atol=1e-3, rtol=1e-3)


def test_generate_continues_from_a_cache(models, calls):
    ids, more = torch.randint(1, 99, (2, 2, 6))
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    logits = []
    for model in models:
        first = model.generate(ids, **options)
        longer = torch.cat([first.sequences, more], 1)
        second = model.generate(longer, past_key_values=first.past_key_values, **options)
        logits.append(second.logits)
    assert len(calls) == 2 * 4
    torch.testing.assert_close(logits[1], logits[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("replays", [True, False])
@torch.no_grad()
def test_either_model_continues_from_the_others_cache(monkeypatch, models, replays):
    if not replays:
        run_layer_by_layer(monkeypatch)
    ids = torch.randint(1, 99, (2, 50))
    expected = models[0](ids, use_cache=False).logits
    torch.testing.assert_close(
        models[1](ids, use_cache=False).logits, expected, atol=1e-3, rtol=1e-3
    )
    for order in models, models[::-1]:
        cache, logits = None, []
        for turn, piece in enumerate(ids.split([2, 27, 1, 1, 19], 1)):
            result = order[turn % 2](piece, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            logits.append(result.logits)
        torch.testing.assert_close(torch.cat(logits, 1), expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_every_field_of_the_cache_is_that_of_the_stock_model(models, calls):
    caches = [None, None]
    for piece in torch.randint(1, 99, (2, 12)).split([2, 1, 9], 1):
        caches = [
            model(piece, past_key_values=cache, use_cache=True).past_key_values
            for model, cache in zip(models, caches, strict=True)
        ]
        theirs, ours = (dict(vars(cache.layers[0])) for cache in caches)
        for name in "device", "dtype":
            assert ours.pop(name) == theirs.pop(name)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2 * 3


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_layer_is_no_further_from_float32_than_the_stock_one(models, dtype):
    stock, patched = (model.model.layers[0].linear_attn.to(dtype) for model in models)
    x = torch.randn(2, 150, 32).to(dtype)
    expected = copy.deepcopy(stock).float()(x.float())
    ours, theirs = ((layer(x) - expected).norm() for layer in (patched, stock))
    assert patched(x).dtype == dtype and ours < 1.1 * theirs


def test_gradients_and_unpatching_leave_the_stock_code_in_charge(models, calls):
    stock, patched = models
    ids = torch.randint(1, 99, (1, 9))
    patched(ids, use_cache=False).logits.sum().backward()
    assert patched.model.layers[0].linear_attn.A_log.grad.any()
    assert hf.patch(patched).replaced and patched.state_dict().keys() == stock.state_dict().keys()
    hf.unpatch(patched)
    with torch.no_grad():
        assert patched(ids).logits.equal(stock(ids).logits) and not calls


@torch.no_grad()
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("places", [("cpu", "disk"), (0, "cpu"), (0, "disk")], ids=str)
def test_a_model_that_accelerate_has_placed(calls, tmp_path, places, patch_first):
    """Beside a GPU, "cpu" means that the weights wait there."""
    accelerate = pytest.importorskip("accelerate")
    if places[0] == 0:
        gpu_context()
    model, ids = tiny_model("qwen3_5_text"), torch.randint(1, 99, (2, 20))
    expected = model(ids).logits
    names = ["lm_head", *(f"model.{n}" for n, _ in model.model.named_children() if n != "layers")]
    device_map = dict.fromkeys([*names, "model.layers.0", "model.layers.1"], places[0])
    device_map["model.layers.2"] = places[1]
    steps = [hf.patch, lambda m: accelerate.dispatch_model(m, device_map, offload_dir=tmp_path)]
    for step in steps if patch_first else reversed(steps):
        step(model)
    for _ in range(2):
        torch.testing.assert_close(model(ids).logits.cpu(), expected, atol=1e-3, rtol=1e-3)
        assert len(calls) == 2 and model.model.layers[2].linear_attn.conv1d.weight.is_meta
        hf.unpatch(model)


@torch.no_grad()
def test_a_model_whose_layers_run_on_the_cpu_and_on_a_gpu(calls):
    hooks = pytest.importorskip("accelerate.hooks")
    gpu_context()
    model, ids = tiny_model("qwen3_5_text"), torch.randint(1, 99, (2, 20))
    expected = model(ids).logits
    to_gpu = hooks.AlignDevicesHook(
        0, io_same_device=True, place_submodules=True, skip_keys="past_key_values"
    )
    hooks.add_hook_to_module(model.model.layers[2], to_gpu)
    assert [*hf.patch(model).replaced.values()].count("GDN") == 2
    first = model(ids[:, :-1], use_cache=True)
    logits = first.logits, model(ids[:, -1:], past_key_values=first.past_key_values).logits
    torch.testing.assert_close(torch.cat(logits, 1), expected, atol=1e-3, rtol=1e-3)
    states = [first.past_key_values.layers[i].recurrent_states[0] for i in (0, 2)]
    assert len(calls) == 4 and states[0].is_cpu and states[1].is_cuda


def packed(layer, x, **bounds):
    """Later versions of transformers refuse that, unless fla is installed."""
    try:
        return layer(x[:1], **bounds)
    except ValueError as refusal:
        assert "can't keep packed sequences apart" in str(refusal)
        return None


def packed_by_bounds(layer, x, cache):
    return packed(layer, x, cu_seq_lens_q=torch.tensor([0, 2, 5]))


def packed_by_index(layer, x, cache):
    return packed(layer, x, seq_idx=torch.tensor([[0, 0, 1, 1, 1]]))


def conv_state_gradient(layer, x, cache):
    states = cache.layers[0].conv_states
    states[0] = states[0].requires_grad_().clone()
    return layer(x, cache).requires_grad


def recurrent_state_gradient(layer, x, cache):
    states = cache.layers[0].recurrent_states
    states[0] = states[0].requires_grad_().clone()
    return layer(x, cache).requires_grad


def smaller_batch_than_the_cache(layer, x, cache):
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        layer(x[:1], cache)


def dual_input(layer, x, cache):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


def jit_trace(layer, x, cache):
    return jit_tracer()(layer, x, check_trace=False)(-x)


def norm_of(layer):
    return getattr(layer, "norm", None) or layer.o_norm


def hooked_norm(layer, x, cache):
    norm_of(layer).register_forward_hook(lambda module, inputs, out: -out)
    return layer(x)


def wrapped_norm(layer, x, cache):
    norm_of(layer).forward = torch.mul
    return layer(x)


def replaced_norm(layer, x, cache):
    norm = norm_of(layer)
    norm.__class__ = type("Product", (type(norm),), {"forward": lambda self, x, gate: x * gate})
    return layer(x)


def hooked_convolution(layer, x, cache):
    layer.conv1d.register_forward_pre_hook(lambda module, inputs: None)
    return layer(x)


def hook_on_every_module(layer, x, cache):
    def halve(module, inputs, out):
        return out / 2 if torch.is_tensor(out) else out

    with torch.nn.modules.module.register_module_forward_hook(halve):
        return layer(x)


STOCK_CALLS = [packed_by_bounds, packed_by_index, smaller_batch_than_the_cache]
STOCK_CALLS += [conv_state_gradient, recurrent_state_gradient, dual_input, jit_trace]
STOCK_CALLS += [hooked_norm, wrapped_norm, replaced_norm, hooked_convolution, hook_on_every_module]


@pytest.fixture(scope="module", params=["qwen3_5_text", "olmo_hybrid"])
def layer_and_cache(request):
    model = tiny_model(request.param).requires_grad_(False)
    cache = model(torch.randint(1, 99, (2, 3)), use_cache=True).past_key_values
    return model.model.layers[0].linear_attn, cache


@JIT_WARNINGS
@pytest.mark.parametrize("call", STOCK_CALLS)
def test_calls_that_the_stock_code_gets(layer_and_cache, calls, call):
    stock, patched = (copy.deepcopy(layer_and_cache) for _ in range(2))
    hf.patch(patched[0])
    for child in stock[0].children():  # So that only the layer's own code differs.
        hf.patch(child)
    x = torch.randn(2, 5, 32)
    patched[0](x)
    results = [call(layer, x, cache) for layer, cache in (patched, stock)]
    assert len(calls) == 1
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_report_names_what_was_left():
    model = tiny_model("qwen3_5_text")
    model.model.layers[2].linear_attn.activation = "gelu"
    report = hf.patch(model)
    assert report.replaced["model.layers.0.linear_attn"] == "GDN"
    assert str(report).startswith("replaced 1 GDN, 24 linear, 3 MLP, 9 norm, 1 attention\n")
    assert "left model.layers.2.linear_attn: its convolution's activation is gelu" in str(report)


def test_a_cache_with_unknown_fields_is_left_to_the_stock_code(monkeypatch):
    kind = hf._layers._recurrent.LinearAttentionLayer
    start = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self: start(self) or setattr(self, "newer", 0))
    report = hf.patch(tiny_model("qwen3_5_text"))
    assert report.left["model.layers.0.linear_attn"].endswith("transformers also holds newer")


def test_the_report_leaves_layers_that_would_never_run_on_tilewright(layer_and_cache):
    layers = torch.nn.ModuleList(copy.deepcopy(layer_and_cache[0]) for _ in range(5))
    hf.patch(layers[0])
    layers[:2].double()
    layers[2].__class__ = type("Subclass", (type(layers[2]),), {})
    layers[3].conv1d = torch.nn.Identity()
    layers[4].to("meta")
    reasons = 2 * ["its weights are torch.float64"]
    reasons += ["Subclass is not a known layer", "its conv1d is hooked or replaced"]
    reasons += ["there is no backend for meta"]
    report = hf.patch(layers)
    assert [report.left[name] for name in "01234"] == reasons
    assert "GDN" not in report.replaced.values()


@torch.no_grad()
def test_a_patched_layer_compiles_with_dynamic_shapes(device):
    model = tiny_model("qwen3_5_text")
    hf.patch(model)
    layer = model.model.layers[0].linear_attn
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for batch, tokens in (2, 5), (3, 7):
        cache = model(torch.randint(1, 99, (batch, 3)), use_cache=True).past_key_values
        x, other_cache = torch.randn(batch, tokens, 32), copy.deepcopy(cache)
        torch.testing.assert_close(compiled(x, cache), layer(x, other_cache))
        states = (each.layers[0].recurrent_states[0] for each in (cache, other_cache))
        torch.testing.assert_close(*states)


@functools.cache
@torch.no_grad()
def runs_of_one_token(bias, place):
    """The key repeats and the state hardly decays, so each token all but flips its sign. Returns
    the model, its input, float32's logits and the stock model's distance from them."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.05}
    model = tiny_model("olmo_hybrid", linear_allow_neg_eigval=True, **sizes)
    for layer in model.model.layers[::2]:
        mixer = layer.linear_attn
        mixer.b_proj.weight.zero_()
        mixer.b_proj.bias = torch.nn.Parameter(torch.full_like(mixer.A_log, bias))
        mixer.a_proj.weight.zero_()
        mixer.dt_bias.zero_()
        mixer.A_log.fill_(-6.5)
    model.to(place, torch.bfloat16)
    ids = torch.arange(5, 8, device=place)[:, None].expand(3, 512)
    exact = copy.deepcopy(model).float()(ids).logits
    return model, ids, exact, distance(model(ids).logits, exact)


@torch.no_grad()
@pytest.mark.parametrize("bias", [5.3, 20.0], ids=["beta 1.99", "beta 2"])
def test_olmo_hybrid_in_bfloat16_on_a_run_of_one_token(backend, bias):
    """Both errors are then those of rounding the other layers' outputs, which fall differently."""
    on_gpu = backend.info.isa.startswith("sm_")
    stock, ids, exact, theirs = runs_of_one_token(bias, "cuda" if on_gpu else "cpu")
    hf.patch(patched := copy.deepcopy(stock), context=None if on_gpu else backend)
    assert distance(patched(ids).logits, exact) < 1.1 * theirs


def test_the_stock_code_gives_no_cpu_tensors_to_fla(monkeypatch):
    def triton_kernel(query, key, value, **options):
        raise RuntimeError("Pointer argument cannot be accessed from Triton")

    model, ids = tiny_model("qwen3_5_text"), torch.tensor([[5, 6, 7]])
    expected, source = model(ids).logits, sys.modules[type(model).__module__]
    fla = types.ModuleType("fla")
    fla.ops = types.SimpleNamespace(gated_delta_rule=fla)
    fla.chunk_gated_delta_rule = fla.fused_recurrent_gated_delta_rule = triton_kernel
    monkeypatch.setitem(sys.modules, "fla", fla)
    choose = transformers.integrations.use_kernel_func_from_hub_with_fallback
    for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
        chosen = choose("chunk_gated_delta_rule", "fla")(
            inspect.unwrap(hf._layers._gdn.without_kernel_module(getattr(source, name)))
        )
        monkeypatch.setattr(source, name, chosen)
    hf._layers._gdn._keep_gpu_kernels_off_cpu.cache_clear()
    hf.patch(model)
    logits = model(ids).logits
    assert logits.requires_grad and distance(logits, expected) < 2e-5
