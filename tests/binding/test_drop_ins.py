"""tilewright.fla and torch.compile."""

import copy
import importlib

import numpy as np
import pytest

import reference
import tilewright as tw
from tests.support import JIT_WARNINGS, gpu_context, jit_tracer

torch = pytest.importorskip("torch")
fla = importlib.import_module("tilewright.fla")
RULES = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]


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


@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("rule", [fla.chunk_kda, fla.fused_recurrent_kda])
def test_fla_kda(rule, lower_bound):
    given = fla_inputs(2, 40, torch.float32) | {"g": torch.randn(2, 40, 4, 60)}
    state, a_log, dt_bias = torch.randn(2, 4, 60, 100), torch.randn(4), torch.randn(240)
    out, final = rule(
        **given, A_log=a_log.view(1, 1, 4, 1), dt_bias=dt_bias, lower_bound=lower_bound,
        initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
    )  # fmt: skip
    right_out, right_state = reference.gdn_prefill(
        *(x.flatten(0, 1).numpy() for x in given.values()), state.mT.numpy(), l2norm=True,
        a_log=a_log.numpy(), dt_bias=dt_bias.numpy(), lower_bound=lower_bound,
        cu_seqlens=[0, 40, 80],
    )  # fmt: skip
    assert reference.relative_error(out.flatten(0, 1).numpy(), right_out) < 1e-5
    assert reference.relative_error(final.mT.numpy(), right_state) < 1e-5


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


def test_fla_gives_nan_for_bounds_that_a_gpu_refuses():
    context = gpu_context()
    with torch.device("cuda"):
        out, _ = fla.chunk_gated_delta_rule(**fla_inputs(1, 9), cu_seqlens=torch.tensor([0, 10]))
    with pytest.raises(ValueError, match=r"^cu_seqlens: "):
        context.check_batches()
    assert out.isnan().all()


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
    for flag, shape in (True, (2, 4, 100, 60)), (False, (2, 4, 60, 100)):
        with pytest.warns(DeprecationWarning, match="transpose_state_layout") as caught:
            _, final = rule(
                **fla_inputs(2, 3), output_final_state=True, transpose_state_layout=flag
            )
        assert final.shape == shape and [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("hint", [{"chunk_size": 32}, {"cu_seqlens_cpu": torch.tensor([0, 3])}])
def test_only_the_chunk_form_of_fla_takes_hints(hint):
    inputs = fla_inputs(1, 3) | hint
    fla.chunk_gated_delta_rule(**inputs)
    with pytest.raises(tw.UnsupportedError, match=f"^{next(iter(hint))}: "):
        fla.fused_recurrent_gated_delta_rule(**inputs)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.long
def test_every_op_compiles_without_a_graph_break(backend):
    context, weight = tw.Context(threads=1), torch.randn(24, 4)
    matrix = tw.Weights(torch.randn(3, 24, 24))
    experts = tw.Experts(matrix, matrix, matrix)
    fused, down = tw.Weights(torch.randn(32, 24) / 5), tw.Weights(torch.randn(24, 16), repack=True)
    codes, scales = torch.randint(256, (24, 16)).byte(), torch.full((24, 1), 120).byte()
    fp4 = tw.Weights(codes.view(torch.float4_e2m1fn_x2), scales=scales.view(torch.float8_e8m0fnu))

    def block(x, window, state):
        y = tw.causal_conv1d(x, weight, window, cu_seqlens=[0, 2, 5], context=context)
        y = tw.moe(y, experts, *tw.moe_route(y[:, :3], 2), kernel="gemv")
        hidden = tw.glu(y[None], fused, None, limit=7.0, alpha=1.702, up_offset=1.0)
        y = tw.linear(hidden, down, bias=x[0], precise=True)[0] + tw.glu(x[0, :16], down, down)
        y = y + tw.linear(x.flatten()[:32], fp4)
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


@JIT_WARNINGS
def test_ops_refuse_jit_trace():
    with pytest.raises(tw.UnsupportedError, match=r"^softmax: torch\.jit\.trace"):
        jit_tracer()(lambda x: tw.softmax(x), torch.randn(2, 8))
    bound = tw.softmax.bind(torch.randn(2, 8))
    with pytest.raises(tw.UnsupportedError, match=r"^softmax: torch\.jit\.trace"):
        jit_tracer()(lambda x: x + bound(), torch.randn(2, 8))
