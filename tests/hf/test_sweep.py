"""Patched against stock, for every causal LM that the installed transformers has. By default a
sample of them; pytest's --all-models takes all."""

import copy
import random
import re
from collections import Counter

import pytest

import tilewright as tw
from tests.hf.support import distance, hf, run_layer_by_layer, torch, transformers
from tests.hf.tiny_models import tiny_causal_lm

FAMILIES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
ONCE_FAILED = ["gemma4_text", "falcon", "minimax"]
# A dropped term or a wrong mask costs 1e-2 or more, and float32's rounding about 1e-6.
BOUND = 1e-4
MIXERS = "GDN", "KDA", "Mamba-2", "attention"


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        sample = {*ONCE_FAILED, *random.Random(0).sample(FAMILIES, 5)}
        everything = metafunc.config.getoption("all_models")
        chosen = [name for name in FAMILIES if everything or name in sample]
        metafunc.parametrize("family", chosen, scope="module")


IDS = torch.randint(3, 100, (2, 20), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(20) >= torch.tensor([[7], [0]])).long()


def plain(model):
    return model(input_ids=IDS).logits


def left_padded(model):
    return model(input_ids=IDS * PADDING, attention_mask=PADDING).logits[PADDING.bool()]


def last_logits(model):
    """Some models drop the other tokens before their last layers."""
    return model(input_ids=IDS, logits_to_keep=3).logits


def generated(model, **options):
    """The tokens are forced, so that no near tie parts the models."""
    return model.generate(
        input_ids=IDS * PADDING,
        attention_mask=PADDING,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options
        ),
        prefix_allowed_tokens_fn=lambda row, ids: [len(ids) + row],
    )


def cached(model):
    return torch.stack(generated(model).logits)


def cached_in_pieces(model):
    return torch.stack(generated(model, prefill_chunk_size=12).logits)


def static_cache(model):
    return torch.stack(generated(model, cache_implementation="static").logits)


CALLS = [plain, left_padded, last_logits, cached, cached_in_pieces, static_cache]


def cause(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@pytest.fixture
def usage(monkeypatch):
    """For each module that was called, the number of Tilewright's ops that its own code ran."""
    run_layer_by_layer(monkeypatch)
    counts, running = Counter(), []
    call_module, call_op = torch.nn.Module._call_impl, tw.Bound.__call__

    def module_call(module, *args, **options):
        counts[module] += 0
        running.append(module)
        try:
            return call_module(module, *args, **options)
        finally:
            running.pop()

    monkeypatch.setattr(torch.nn.Module, "_call_impl", module_call)
    monkeypatch.setattr(tw.Bound, "__call__", lambda op: counts.update(running[-1:]) or call_op(op))
    return counts


@pytest.fixture(scope="module")
def models(family):
    try:
        stock = tiny_causal_lm(family)
    except Exception as error:
        pytest.skip(f"{family} cannot be built: {cause(error)}")
    patched = copy.deepcopy(stock)
    return stock, patched, hf.patch(patched)


def stock_result(model, call):
    torch.manual_seed(0)  # Reformer hashes at random.
    try:
        expected = call(model)
    except Exception as error:
        pytest.skip(f"stock {model.config.model_type} fails: {cause(error)}")
    if not expected.isfinite().all():
        pytest.skip(f"stock {model.config.model_type} gives logits that are not finite")
    return expected


@torch.no_grad()
@pytest.mark.parametrize("call", CALLS)
def test_patched_equals_stock(models, call):
    stock, patched, _ = models
    expected = stock_result(stock, call)
    torch.manual_seed(0)
    assert distance(call(patched), expected) < BOUND


@torch.no_grad()
def test_the_report_is_true(models, usage):
    stock, patched, report = models
    stock_result(stock, plain)
    assert not any(usage.values())
    plain(patched)
    ran = {name: usage[module] for name, module in patched.named_modules() if module in usage}
    assert [name for name in report.replaced if ran.get(name) == 0] == []
    assert [name for name in ran if ran[name] and name not in report.replaced | report.left] == []
    # A layer of transformers' that knows its place in the cache is listed, or has a part that is.
    listed = [name for name, kind in report.replaced.items() if kind in MIXERS]
    listed += [name for name in report.left if not re.search("mlp|norm|expert|router", name)]
    for name, module in patched.named_modules():
        if hasattr(module, "layer_idx") and re.search("Attention$|Mixer$", type(module).__name__):
            assert any(f"{part}.".startswith(f"{name}.") for part in listed), name
    assert listed
