"""tilewright.fla, tilewright.hf and torch.compile."""

import copy
import importlib

import numpy as np
import pytest

import tilewright as tw

from . import reference
from .support import gpu_context

torch = pytest.importorskip("torch")
fla, hf = map(importlib.import_module, ["tilewright.fla", "tilewright.hf"])
RULES = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]
JIT_WARNINGS = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where the test's new tensors and models go."""
    if request.param == "cuda":
        gpu_context()
    with torch.device(request.param):
        yield


def as_numpy(tensor):
    return tensor.cpu().numpy()


def fla_inputs(batch, tokens, dtype=torch.float16):
    torch.manual_seed(0)
    q, k = torch.randn(2, batch, tokens, 2, 60, dtype=dtype)
    g, beta = torch.rand(2, batch, tokens, 4)
    return {
        "q": q,
        "k": k,
        "v": torch.randn(batch, tokens, 4, 100).to(dtype),
        "g": -g,
        "beta": beta,
    }


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_fla(device, rule, packed):
    inputs, initial = fla_inputs(*(1, 140) if packed else (2, 70)), torch.randn(2, 4, 60, 100)
    bounds, a_log, bias = [0, 30 if packed else 70, 140], torch.randn(4), torch.randn(4)
    options = {"initial_state": initial.clone(), "use_qk_l2norm_in_kernel": True}
    ours = {"l2norm": True, "cu_seqlens": bounds}
    if packed:
        options |= {"cu_seqlens": torch.tensor(bounds), "state_v_first": True, "scale": 0.5}
        options |= {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": bias}
        options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
        options["initial_state"] = initial.mT.clone()
        ours |= {"a_log": as_numpy(a_log), "dt_bias": as_numpy(bias), "scale": 0.5}
        ours["beta_activation"] = "double_sigmoid"
    flat = {name: as_numpy(x.flatten(0, 1)) for name, x in inputs.items()}
    right, pool = reference.gdn_prefill(**flat, state=as_numpy(initial.mT), **ours)
    out, final = rule(**inputs, **options, output_final_state=True)
    assert out.shape == inputs["v"].shape and out.dtype == torch.float16 and final.is_contiguous()
    assert reference.relative_error(as_numpy(out.flatten(0, 1)), right) < 5e-4
    assert reference.relative_error(as_numpy(final if packed else final.mT), pool) < 1e-5
    assert options["initial_state"].equal(initial.mT if packed else initial)
    assert rule(**inputs)[1] is None


@pytest.mark.parametrize(
    "change",
    [
        {"head_first": True},
        {"sigmoid": True},
        {"transpose_state_layout": True, "state_v_first": True},
        {"gk": torch.zeros(1)},
        {"cp_context": object()},
        {"allow_neg_eigval": True},
        {"A_log": torch.zeros(4)},
        {"cu_seqlens": torch.tensor([0, 3])},
        {"initial_state": torch.zeros(2, 4, 100, 60)},
        {"beta": torch.zeros(2, 3, 4, 100)},
        {"g": torch.zeros(2, 3, 4, requires_grad=True)},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.parametrize("rule", RULES)
def test_fla_refuses_by_name(rule, change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: "):
        rule(**fla_inputs(2, 3) | change)


@pytest.mark.parametrize("rule", RULES)
def test_fla_in_bfloat16(device, rule):
    inputs = fla_inputs(1, 140, torch.bfloat16)
    flat = {name: as_numpy(x[0].float()) for name, x in inputs.items()}
    right, _ = reference.gdn_prefill(**flat, state=np.zeros((1, 4, 100, 60)), l2norm=True)
    out, _ = rule(**inputs, use_qk_l2norm_in_kernel=True)
    assert reference.relative_error(as_numpy(out[0].float()), right) < 6e-3


def test_fla_gives_zeros_for_bounds_that_a_gpu_refuses():
    context = gpu_context()
    with torch.device("cuda"):
        out, _ = fla.chunk_gated_delta_rule(**fla_inputs(1, 9), cu_seqlens=torch.tensor([0, 10]))
    with pytest.raises(ValueError, match=r"^cu_seqlens: "):
        context.check_batches()
    assert not out.any()


@pytest.mark.parametrize("wider", ["q", "v"])
def test_fla_output_has_the_dtype_of_q_in_chunks_and_else_of_v(wider):
    inputs = fla_inputs(2, 3)
    inputs[wider] = inputs[wider].float()
    inputs["k"] = inputs["k"].to(inputs["q"].dtype)
    chunked, recurrent = (rule(**inputs, use_qk_l2norm_in_kernel=True)[0] for rule in RULES)
    assert (chunked.dtype, recurrent.dtype) == (inputs["q"].dtype, inputs["v"].dtype)
    torch.testing.assert_close(chunked.half(), recurrent.half())


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1)])
def test_both_forms_of_fla_take_a_sequence_for_each_row(device, shape):
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    chunked, recurrent = (rule(**fla_inputs(*shape, torch.float32), **options) for rule in RULES)
    assert len(chunked[1]) == shape[0] and chunked[1].flatten(1).any(1).all()
    torch.testing.assert_close(chunked, recurrent)


@pytest.mark.parametrize("rule", RULES)
def test_fla_takes_the_old_name_of_state_v_first(rule):
    final = rule(**fla_inputs(2, 3), output_final_state=True, transpose_state_layout=True)[1]
    assert final.shape == (2, 4, 100, 60)


@pytest.mark.parametrize("hint", [{"chunk_size": 32}, {"cu_seqlens_cpu": torch.tensor([0, 3])}])
def test_only_the_chunk_form_of_fla_takes_hints(hint):
    inputs = fla_inputs(1, 3) | hint
    fla.chunk_gated_delta_rule(**inputs)
    with pytest.raises(tw.UnsupportedError, match=f"^{next(iter(hint))}: "):
        fla.fused_recurrent_gated_delta_rule(**inputs)


def tiny_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 3, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "eos_token_id": None}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "head_dim": 16}
    sizes["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
    if family in ("qwen3_next", "qwen3_5_moe_text"):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if family != "qwen3_5_moe_text":
        sizes["intermediate_size"] = 32
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Slow decays, so that the state matters.
            parameter.data.uniform_(-4, -1)
        elif "linear_attn" in name and name.endswith(("norm.weight", "dt_bias")):
            parameter.data.uniform_(0.5, 1.5)
    return model


@pytest.fixture(params=["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"])
def models(request, device):
    stock = tiny_model(request.param)
    patched = copy.deepcopy(stock)
    report = hf.patch(patched)
    assert len(report.replaced) == 2 + (stock.device.type == "cpu") == 3 - len(report.left)
    return stock, patched


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(hf, "gdn_layer", lambda *a, **k: made.append(1) or tw.gdn_layer(*a, **k))
    return made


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


@torch.no_grad()
def test_either_model_continues_from_the_others_cache(models):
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
    assert len(hf.patch(model).replaced) == 3
    first = model(ids[:, :-1], use_cache=True)
    logits = first.logits, model(ids[:, -1:], past_key_values=first.past_key_values).logits
    torch.testing.assert_close(torch.cat(logits, 1), expected, atol=1e-3, rtol=1e-3)
    states = [first.past_key_values.layers[i].recurrent_states[0] for i in (0, 2)]
    assert len(calls) == 4 and states[0].is_cpu and states[1].is_cuda


def packed_by_bounds(layer, x, cache):
    return layer(x[:1], cu_seq_lens_q=torch.tensor([0, 2, 5]))


def packed_by_index(layer, x, cache):
    return layer(x[:1], seq_idx=torch.tensor([[0, 0, 1, 1, 1]]))


def recorded_past(layer, x, cache):
    cache.layers[0].activate_past_recording()
    return layer(x, cache), cache.layers[0].conv_states[0]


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
    return torch.jit.trace(layer, x, check_trace=False)(-x)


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
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out / 2):
        return layer(x)


STOCK_CALLS = [packed_by_bounds, packed_by_index, recorded_past, smaller_batch_than_the_cache]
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
    x = torch.randn(2, 5, 32)
    patched[0](x)
    results = [call(layer, x, cache) for layer, cache in (patched, stock)]
    assert len(calls) == 1
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_report_names_what_was_left():
    model = tiny_model("qwen3_5_text")
    model.model.layers[2].linear_attn.activation = "gelu"
    report = hf.patch(model)
    assert report.replaced == ["model.layers.0.linear_attn", "model.layers.1.self_attn"]
    assert "left model.layers.2.linear_attn: its convolution's activation is gelu" in str(report)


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
    assert hf.patch(layers) == hf.Report([], dict(zip("01234", reasons, strict=True)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.long
def test_every_op_compiles_without_a_graph_break(backend):
    context, weight = tw.Context(threads=1), torch.randn(24, 4)
    matrix = tw.Weights(torch.randn(3, 24, 24))
    experts = tw.Experts(matrix, matrix, matrix)
    fused, down = tw.Weights(torch.randn(32, 24) / 5), tw.Weights(torch.randn(24, 16), repack=True)

    def block(x, window, state):
        y = tw.causal_conv1d(x, weight, window, cu_seqlens=[0, 2, 5], context=context)
        y = tw.moe(y, experts, *tw.moe_route(y[:, :3], 2), kernel="gemv")
        hidden = tw.glu(y[None], fused, None, limit=7.0, alpha=1.702, up_offset=1.0)
        y = tw.linear(hidden, down, bias=x[0], precise=True)[0] + tw.glu(x[0, :16], down, down)
        q, k, v = tw.softmax(y, scale=0.5).view(5, 3, 1, 8).unbind(1)
        g, beta = -x[:, :1].abs(), x[:, 1:2].sigmoid()
        v = tw.gdn_prefill(q, k, v, g, beta, state, l2norm=True)
        v = tw.gdn_decode(q, k, v, g, beta, state, cu_seqlens=[0, 1, 5])
        z = tw.gated_rmsnorm(v, q, x[0, :8], eps=1e-3)[:, 0]
        parameters = {"conv_weight": weight, "a_log": x[0, :1], "norm_weight": x[1, :8]}
        return 2 * tw.gdn_layer(x, z, g, beta, window, state, **parameters)

    eager = torch.randn(5, 24), torch.randn(2, 24, 3), torch.randn(2, 1, 8, 8)
    traced = copy.deepcopy(eager)
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled(*traced), block(*eager))
        torch.testing.assert_close(traced, eager)


def test_compiled_code_takes_changing_scalars_and_numpy_indices():
    def decode(state, **options):
        return tw.gdn_decode(q, k, v, g, beta, state, **options), state

    q, k, v, g, beta = (x[0] for x in fla_inputs(1, 2, torch.float32).values())
    compiled = torch.compile(decode, fullgraph=True, backend="eager")
    state = torch.randn(3, 4, 100, 60)
    for scale, pad_slot in (0.5, 0), (0.25, 2), (0.125, 1):
        options = {"scale": scale, "pad_slot": pad_slot, "slots": np.array([2, 1])}
        results = (run(state.clone(), **options) for run in (compiled, decode))
        torch.testing.assert_close(*results, atol=0, rtol=0)


@torch.no_grad()
def test_a_patched_layer_compiles_with_dynamic_shapes(device):
    model = tiny_model("qwen3_5_text")
    hf.patch(model)
    layer = model.model.layers[0].linear_attn
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for batch, tokens in (2, 5), (3, 7):
        cache = model(torch.randint(1, 99, (batch, 3)), use_cache=True).past_key_values
        x, other_cache = torch.randn(batch, tokens, 32), copy.deepcopy(cache)
        assert compiled(x, cache).equal(layer(x, other_cache))
        assert cache.layers[0].recurrent_states[0].equal(other_cache.layers[0].recurrent_states[0])


@JIT_WARNINGS
def test_ops_refuse_jit_trace():
    with pytest.raises(tw.UnsupportedError, match=r"^softmax: torch\.jit\.trace"):
        torch.jit.trace(lambda x: tw.softmax(x), torch.randn(2, 8))
