"""tilewright.hf.patch on KDA and Mamba-2 layers, against the stock model with random weights."""

import copy
import functools

import pytest

import tilewright as tw
from tests.hf.support import distance, hf, torch, transformers
from tests.hf.test_speculative import ROLLS_BACK
from tests.hf.tiny_models import tiny_causal_lm

FAMILIES = {
    "kimi_linear": {},
    "nemotron_h": {"n_groups": 2, "mamba_num_heads": 4, "mamba_head_dim": 32, "time_step_min": 0.9},
    "bamba": {"mamba_n_groups": 2},
    "granitemoehybrid": {"mamba_proj_bias": True},
    "mamba2": {"n_groups": 2, "time_step_limit": (0.02, 0.05)},
}
BOUND = 1e-4


@functools.cache
def stock_model(family):
    return tiny_causal_lm(family, **FAMILIES[family]).requires_grad_(False)


@pytest.fixture(params=FAMILIES)
def models(request):
    """The stock model, the patched one, and the name of the first mixer. The patched mixers fail
    if they run the stock code."""
    stock = stock_model(request.param)
    report = hf.patch(patched := copy.deepcopy(stock))
    names = [name for name, kind in report.replaced.items() if kind in ("KDA", "Mamba-2")]
    for name in names:
        mixer = patched.get_submodule(name)
        mixer._stock = type(mixer._stock.__name__, (), {})
    return stock, patched, names[0]


def feed(model, ids, cache, **options):
    name = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
    return model(ids, use_cache=True, **{name: cache}, **options).logits


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


def fields(cache, layer):
    own = vars(cache.layers[layer.layer_idx])
    return {name: value for name, value in own.items() if name not in ("device", "dtype")}


@pytest.mark.parametrize("first", [1, 70])
def test_logits_and_caches_in_pieces(models, first):
    stock, patched, name = models
    caches, layer = [new_cache(stock), new_cache(patched)], stock.get_submodule(name)
    for piece in torch.randint(1, 99, (2, first + 11)).split([first, 1, 9, 1], 1):
        theirs, ours = feed(stock, piece, caches[0]), feed(patched, piece, caches[1])
        assert distance(ours, theirs) < BOUND
        torch.testing.assert_close(*(fields(c, layer) for c in caches), atol=1e-4, rtol=1e-4)
        caches.reverse()  # Each model goes on from the other's cache.


@pytest.mark.parametrize("how", [{}, {"num_beams": 2}], ids=str)
def test_generate_on_a_left_padded_batch(models, how):
    ids = torch.randint(1, 99, (2, 20))
    ids[0, :7] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True} | how
    theirs, ours = (m.generate(ids, attention_mask=(ids > 0).long(), **options) for m in models[:2])
    assert ours.sequences.equal(theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-3)


def test_a_mask_with_holes(models):
    x, mask = torch.randn(2, 30, 64), torch.rand(2, 30) < 0.7
    theirs, ours = (m.get_submodule(models[2])(x, attention_mask=mask) for m in models[:2])
    assert distance(ours, theirs) < BOUND


@pytest.mark.parametrize(
    ("family", "name", "value", "reason"),
    [
        ("mamba2", "time_step_limit", (0.1, torch.finfo().max), None),
        ("mamba2", "time_step_limit", (None, 0.1), None),
        ("mamba2", "time_step_limit", (0.0, 0.0), "time_step_limit"),
        ("mamba2", "time_step_limit", (0.5, 0.1), "time_step_limit"),
        ("mamba2", "norm.variance_epsilon", 0.0, "epsilon"),
        ("kimi_linear", "o_norm.activation", "silu", "gate is silu"),
    ],
)
def test_odd_settings_before_or_after_patching(family, name, value, reason):
    layer = next(m for m in stock_model(family).modules() if hasattr(m, "conv1d"))
    stock, before, after = (copy.deepcopy(layer) for _ in range(3))
    hf.patch(after)
    owner, _, name = name.rpartition(".")
    for each in stock, before, after:
        setattr(each.get_submodule(owner), name, value)
    report = hf.patch(before)
    assert reason in report.left[""] if reason else "" in report.replaced
    x = torch.randn(2, 9, 64)
    assert max(distance(each(x), stock(x)) for each in (before, after)) < BOUND


def test_a_bfloat16_layer_against_float32(models):
    """The stock code keeps the rule's operands in float32, as the portable kernels do. An ISA with
    bfloat16 products rounds them, and is held to the ops' bound for that."""
    stock, patched = (copy.deepcopy(m.get_submodule(models[2])).bfloat16() for m in models[:2])
    hf.patch(portable := copy.deepcopy(stock), context=tw.Context(isa="portable"))
    x = torch.randn(2, 150, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = copy.deepcopy(stock).float()(x.float())
    errors = [
        (layer(x) - expected).norm() / expected.norm() for layer in (stock, portable, patched)
    ]
    assert errors[1] < 1.1 * errors[0] and errors[2] < 1e-2
    assert patched(x).dtype == torch.bfloat16


@pytest.mark.skipif(not ROLLS_BACK, reason="this transformers cannot roll these layers back")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_that_is_rolled_back(family):
    stock, logits = stock_model(family), []
    hf.patch(patched := copy.deepcopy(stock))
    pieces = torch.randint(1, 99, (2, 29)).split([20, 4, 3, 1, 1], 1)
    for model in stock, patched:
        cache = new_cache(model)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        for piece, back in zip(pieces, [0, 2, 3, 0, 0], strict=True):
            logits.append(feed(model, piece, cache))
            cache.crop(-back)
    assert distance(torch.cat(logits[5:], 1), torch.cat(logits[:5], 1)) < BOUND
