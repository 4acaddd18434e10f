"""Experts with other activations than SwiGLU, with biases, or without a gate matrix."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference import wide
from reference.mirror import Mirror
from tests.gemm.support import FLOATS, KERNELS
from tests.moe.support import Bank, bound_for, inputs
from tests.support import gpu_context, guarded, same_bits, scattered

GATINGS = [
    {},
    {"limit": 0.7},
    {"limit": 1.0, "alpha": 1.702, "up_offset": 1.0},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "silu_late_clamp", "limit": 0.5},
    {"activation": "situ"},
    {"activation": "situ", "gate_cap": 0.5, "up_cap": 0.8, "limit": 2.0},
    {"activation": "relu2"},
]


def build(rng, form, gating, count, hidden, inner, biased=False, format="fp32"):
    """Returns `Experts`, and a function that gives one expert's outputs in float64."""
    bank = Bank(rng, format, count, hidden, inner, fused=form == "fused")
    values = [part.reshape(-1, *part.shape[-2:]) for part in bank.values()]
    biases = [biased * rng.standard_normal(part.shape[:2]).astype(bfloat16) for part in values]
    given = {"gate_bias": biases[0], "up_bias": biases[1], "down_bias": biases[2]}
    if form == "fused":
        given |= {"gate_bias": np.concatenate(biases[:2], 1), "up_bias": None}
    fields = {
        name: scattered(bias.astype(FLOATS[rng.integers(3)]), rng)
        for name, bias in given.items()
        if biased and bias is not None
    }
    if form == "no gate":
        gating = {name: v for name, v in gating.items() if not name.startswith("up_")}
        fields |= {"gate": None, "gate_bias": None}

    def expert(x, e):
        g, u = (wide(x) @ values[i][e].T + wide(biases[i][e]) for i in range(2))
        opened, linear = reference.glu_factors(u if form == "no gate" else g, u, **gating)
        return (opened if form == "no gate" else opened * linear) @ values[2][e].T + biases[2][e]

    return dataclasses.replace(bank.experts(), **gating, **fields), expert, bank


def expected_of(expert, count, x, ids, weights):
    return sum((weights * (ids == e)).sum(1, keepdims=True) * expert(x, e) for e in range(count))


def test_every_form_and_activation(context):
    rng = np.random.default_rng(0)
    forms = ["apart", "fused", "no gate"]
    for gating, form, kernel in itertools.product(GATINGS, forms, KERNELS):
        tokens, hidden, inner = rng.integers([1, 8, 8], [40, 70, 70])
        experts, expert, _ = build(rng, form, gating, 4, hidden, inner, rng.random() < 0.7)
        shared, common, _ = build(rng, rng.choice(forms), rng.choice(GATINGS), None, hidden, 24)
        x, ids, weights = inputs(rng, tokens, hidden, 5, 2, np.float32)  # Id 4 names no expert.
        out = tw.moe(x, experts, ids, weights, shared=shared, kernel=kernel, context=context)
        expected = expected_of(expert, 4, x, ids, weights) + common(x, 0)
        assert reference.relative_error(out, expected) < 1e-6, (gating, form, kernel)


@pytest.mark.parametrize(
    ("tokens", "inner", "format"), [(1, 544, "gguf_mxfp4"), (70, 544, "mxfp4"), (1100, 32, "bf16")]
)
@pytest.mark.parametrize(("form", "gating"), [("fused", GATINGS[2]), ("no gate", GATINGS[-1])])
def test_several_jobs_in_a_program_on_any_threads(isa, tokens, inner, format, form, gating):
    rng, outs = np.random.default_rng(0), []
    experts, expert, bank = build(rng, form, gating, 8, 192, inner, True, format)
    x, ids, weights = inputs(rng, tokens, 192, 8, 2, np.float32)
    for threads in 1, 3:
        own, out = tw.Context(isa=isa, threads=threads), np.zeros_like(x)
        tw.Program([tw.moe.bind(x, experts, ids, weights, out=out, context=own)])()
        outs.append(out)
    error = reference.relative_error(out, expected_of(expert, 8, x, ids, weights))
    assert same_bits(*outs) and error < bound_for(own, [bank], np.float32)


@pytest.mark.parametrize("gating", GATINGS[5:], ids=str)
def test_the_activations_of_glu_over_their_range(context, gating):
    sizes = np.geomspace(1e-12, 60, 150)
    x = np.float32([[*sizes, *-sizes, 0, 1e15], [*-sizes[::-1], *sizes, 1, 1e-15]]).T
    gate, up = (tw.Weights(guarded(row[None], "end")) for row in np.eye(2, dtype=np.float32))
    out = tw.glu(np.append(x, np.float32([[np.nan, 1]]), 0), gate, up, context=context, **gating)
    expected = np.multiply(*reference.glu_factors(*wide(x).T, **gating))
    bound = (8e-7 + 1e-7 * np.clip(-x[:, 0], 0, None)) * np.abs(expected) + 1e-37
    assert (np.abs(out[:-1, 0] - expected) <= bound).all() and np.isnan(out[-1, 0])


def test_gpt_oss_as_transformers_holds_it():
    torch = pytest.importorskip("torch")
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    config = gpt_oss.GptOssConfig(hidden_size=48, intermediate_size=40, num_local_experts=4)
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    module = gpt_oss.GptOssExperts(config).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_()
    gate, up = (tw.Weights(module.gate_up_proj.mT[:, i::2]) for i in range(2))
    experts = tw.Experts(
        *(gate, up, tw.Weights(module.down_proj.mT)),
        limit=7, alpha=1.702, up_offset=1, down_bias=module.down_proj_bias,
        gate_bias=module.gate_up_proj_bias[:, ::2], up_bias=module.gate_up_proj_bias[:, 1::2],
    )  # fmt: skip
    x, ids, weights = map(torch.from_numpy, inputs(np.random.default_rng(0), 9, 48, 4, 2, "f"))
    compiled = torch.compile(
        lambda: tw.moe(x, experts, ids, weights), backend="eager", fullgraph=True
    )
    out = tw.moe(x, experts, ids, weights)
    assert reference.relative_error(out.numpy(), wide(module(x, ids, weights).numpy())) < 2e-6
    assert compiled().equal(out)


def small(form="apart", biased=False):
    rng = np.random.default_rng(0)
    return build(rng, form, {}, 4, 32, 16, biased)[0], *inputs(rng, 3, 32, 4, 2, np.float32)


def test_they_survive_pickling_and_can_be_keys():
    experts, x, ids, weights = small("no gate", biased=True)
    experts = dataclasses.replace(experts, activation="relu2")
    assert experts in {experts}
    copy = pickle.loads(pickle.dumps(experts))
    assert same_bits(*(tw.moe(x, own, ids, weights) for own in (experts, copy)))


@pytest.mark.parametrize(
    ("form", "fields", "message"),
    [
        ("apart", {"activation": "relu"}, "activation: expected"),
        ("apart", {"limit": -1}, "limit: expected a positive"),
        ("apart", {"gate_cap": 2}, "gate_cap: only SiTU"),
        ("apart", {"activation": "situ", "up_cap": -2}, "up_cap: expected a finite, positive"),
        ("apart", {"activation": "relu2", "alpha": 2}, "alpha: only SiLU"),
        ("apart", {"down_bias": np.zeros((4, 16), "f")}, r"down_bias: expected .*32"),
        ("fused", {"gate_bias": np.zeros((4, 16), "f")}, r"gate_bias: expected .*32"),
        ("fused", {"up_bias": np.zeros((4, 16), "f")}, "up_bias: `gate` holds"),
        ("no gate", {"gate_bias": np.zeros((4, 16), "f")}, "gate_bias: needs a gate"),
        ("no gate", {"up_offset": 1}, "up_offset: needs a gate"),
    ],
)
def test_refusals(form, fields, message):
    experts, x, ids, weights = small(form)
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.moe(x, dataclasses.replace(experts, **fields), ids, weights)


def test_out_may_not_overlap_a_bias():
    (experts, x, ids, weights), bias = small(), np.zeros((4, 32), np.float32)
    with pytest.raises(ValueError, match="overlaps"):
        tw.moe(x, dataclasses.replace(experts, down_bias=bias), ids, weights, out=bias[:3])


def test_what_has_only_swiglu_says_so():
    experts, x, ids, weights = small()
    clamped, biased = dataclasses.replace(experts, limit=7), small(biased=True)[0]
    for own in clamped, biased, small("no gate")[0]:
        with pytest.raises(tw.UnsupportedError, match=r"^experts.* split"):
            tw.SplitExperts(own, "cpu")
    shared = build(np.random.default_rng(0), "apart", {"limit": 7}, None, 32, 16)[0]
    with pytest.raises(tw.UnsupportedError, match=r"^shared: .* only plain SwiGLU"):
        tw.moe(x, tw.SplitExperts(experts, "cpu"), ids, weights, shared=shared)
    with pytest.raises(tw.UnsupportedError, match=r"^shared: .* no biases"):
        tw.moe(x, experts, ids, weights, shared=biased)


def test_a_gpu_refuses_them():
    mirror, rng = Mirror(gpu := gpu_context()), np.random.default_rng(0)
    experts = Bank(rng, "bf16", 4, 32, 32).experts(mirror)
    x, ids, weights = map(mirror, inputs(rng, 3, 32, 4, 2))
    for fields in {"limit": 7}, {"gate": None}, {"down_bias": mirror(np.zeros((4, 32), "f"))}:
        with pytest.raises(tw.UnsupportedError, match=r"^experts: on a GPU"):
            tw.moe(x, dataclasses.replace(experts, **fields), ids, weights, context=gpu)
    gate = tw.Weights(mirror(np.zeros((32, 32), bfloat16)))
    with pytest.raises(tw.UnsupportedError, match=r"^activation: a GPU"):
        tw.glu(x, gate, None, activation="situ", context=gpu)
