"""Routing on every backend."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import tilewright as tw

from . import reference
from .support import gpu_context, on, scattered, untouched_around

FLOATS = [np.float32, np.float16, bfloat16]


@pytest.fixture(params=["cpu", "cuda"])
def router(request):
    """Routing has no kernel per ISA."""
    return gpu_context() if request.param == "cuda" else tw.default_context()


def route(router, logits, top_k, **options):
    out = np.full((len(logits), top_k), -7, np.int32), np.ones((len(logits), top_k), np.float32)
    return on(router, tw.moe_route, logits, top_k, out=out, **options)


@pytest.mark.parametrize("seed", range(48))
def test_random_calls(router, seed):
    rng = np.random.default_rng(seed)
    groups, size = [(1, 1), (1, 60), (8, 32), (4, 3), (64, 16), (16, 1)][seed % 6]
    experts, tokens = groups * size, rng.integers(1, 20)
    options = {"renormalize": rng.random() < 0.5, "scale": rng.choice([1, 2.5])}
    eligible = experts

    def move(array):
        return scattered(array, rng, for_torch=router.info.isa.startswith("sm_"))

    if seed // 6 % 2:
        top_groups = int(rng.integers(1, groups + 1))
        bias = move(rng.normal(0, 0.2, experts).astype(FLOATS[rng.integers(3)]))
        options |= {"scoring": "sigmoid", "bias": bias, "groups": groups, "top_groups": top_groups}
        eligible = top_groups * size
    top_k = int(rng.integers(1, min(16, eligible) + 1))
    logits = move(rng.normal(0, 2, (tokens, experts)).astype(FLOATS[rng.integers(3)]))
    ids = move(np.zeros((tokens, top_k), [np.int32, np.int64][rng.integers(2)]))
    weights = move(np.zeros((tokens, top_k), FLOATS[rng.integers(3)]))

    on(router, tw.moe_route, logits, top_k, out=(ids, weights), **options)
    right_ids, right_weights = reference.moe_route(logits, top_k, **options)
    np.testing.assert_array_equal(ids, right_ids)
    rounding = float(finfo(weights.dtype).eps) / 2
    np.testing.assert_allclose(reference.wide(weights), right_weights, rounding + 5e-6, 6e-8)
    assert untouched_around(ids) and untouched_around(weights)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_go_to_the_lower_number(router, scoring):
    logits = np.zeros((2, 100), np.float32)
    logits[0, ::2], logits[1, [70, 5, 37]] = -0.0, 1
    ids, _ = route(router, logits, 4, scoring=scoring)
    assert ids.tolist() == [[0, 1, 2, 3], [5, 37, 70, 0]]


def test_tied_groups_go_to_the_lower_number(router):
    logits = np.array([[0, 0, 1, 2, 2, 1, 2, 1]], np.float32)
    ids, _ = route(router, logits, 3, scoring="sigmoid", groups=4, top_groups=2)
    assert ids.tolist() == [[3, 4, 2]]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_special_values_still_give_distinct_experts(router, scoring, renormalize):
    logits = np.array([[-np.inf] * 3, [np.nan] * 3, [1, 2, np.nan], [-1e30, 1e30, 0]], np.float32)
    ids, weights = route(router, logits, 2, scoring=scoring, renormalize=renormalize)
    assert ids.tolist() == [[0, 1], [0, 1], [2, 1], [1, 2]]
    assert not weights[0].any() and np.isnan(weights[1:3, 0]).all() and weights[3, 0] > 0.6


def test_both_backends_break_near_ties_alike():
    """The bias cancels each expert's usual score, so roundings decide the order."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 3, 256)
    logits = (centres + rng.normal(0, 3e-7, (500, 256))).astype(np.float32)
    options = {"scoring": "sigmoid", "bias": -reference.sigmoid(centres).astype(np.float32)}
    on_gpu, on_cpu = (route(d, logits, 16, **options)[0] for d in (gpu_context(), tw.Context()))
    np.testing.assert_array_equal(on_gpu, on_cpu)


@pytest.mark.parametrize("tokens", [0, 3])
def test_new_outputs(tokens):
    ids, weights = tw.moe_route(np.zeros((tokens, 8), bfloat16), 2)
    assert (ids.dtype, ids.shape, weights.dtype) == (np.int32, (tokens, 2), np.float32)
    assert (weights == 0.5).all()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("logits: expected shape", {"logits": np.zeros((2, 8, 1), np.float32)}),
        ("logits: expected E from 1 to 1024", {"logits": np.zeros((2, 1025), np.float32)}),
        ("top_k: expected a number from 1 to 16", {"top_k": 17}),
        ("top_k: .* the 2 eligible", {"scoring": "sigmoid", "groups": 4, "top_groups": 1}),
        ("ids: expected shape", {"top_k": 2}),
        ("bias: needs sigmoid", {"bias": np.zeros(8, np.float32)}),
        ("bias: expected shape", {"bias": np.zeros(7, np.float32)}),
        ("groups: needs sigmoid", {"groups": 2}),
        ("groups: expected a divisor", {"scoring": "sigmoid", "groups": 3}),
        ("groups: expected a number", {"groups": -1}),
        ("top_groups: expected 1 to 1", {"top_groups": 2}),
        ("scoring:", {"scoring": "tanh"}),
    ],
)
def test_refused_by_name_with_nothing_written(message, options):
    out = np.ones((2, 3), np.int32), np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.moe_route(**{"logits": np.zeros((2, 8), np.float32), "top_k": 3, "out": out} | options)
    assert all((array == 1).all() for array in out)
