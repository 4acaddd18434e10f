"""Whatever may be done to a cache that a program works in gives what it gives with stock."""

import copy
import io
import pickle
import random

import pytest

import tilewright as tw
from tests.hf.program_support import IDS, assert_close, decode, pair, prefill, step
from tests.hf.support import hf, torch, transformers
from tests.support import spy


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def models(request):
    return pair(request.param)


def tensors(cache):
    found = []
    for layer in cache.layers:
        if hasattr(layer, "keys"):
            found += [layer.keys, layer.values]
        else:
            found += [layer.conv_states[0], layer.recurrent_states[0]]
    return found


def counts(cache):
    """GDN layers count their tokens in newer versions of transformers."""
    return [
        count
        for layer in cache.layers
        for name, count in vars(layer).items()
        if "cumulative" in name
    ]


def assert_alike(models, run):
    """`run` gets a model and a cache that has already served some steps."""
    stock, model, report = models
    results, declined, replayed = [], report.declined.total(), report.replayed
    for one in model, stock:
        decode(one, cache := prefill(one))
        results.append((run(one, cache), tensors(cache), counts(cache)))
    assert_close(*results)
    assert report.declined.total() == declined and report.replayed > replayed + 3


def test_growth(models, monkeypatch):
    monkeypatch.setattr(hf._recorded._cache, "_ROOM", 1)
    records = spy(monkeypatch, tw.Program, "__init__")
    assert_alike(models, lambda model, cache: [step(model, cache, i) for i in range(25)])
    assert len(records) == 6  # For the prompt, and at 6, 9, 13, 19 and 28 tokens.


def test_the_cache_keeps_its_classes_and_fields(models):
    def fields(model):
        decode(model, cache := prefill(model))
        return [(type(part), [*vars(part)]) for part in (cache, *cache.layers)]

    assert fields(models[0]) == fields(models[1])


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[:, :, 1:], torch.Tensor.detach])
def test_crop_leaves_a_held_tensor_alone(hold):
    def run(model, cache):
        held = hold(cache.layers[1].keys)
        cache.crop(-2)
        return decode(model, cache, 20), held

    assert_alike(pair("llama"), run)


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[:, :, 1:], torch.Tensor.detach])
def test_a_held_tensor_is_apart_from_later_ones(models, hold):
    def run(model, cache):
        keys, values = hold(cache.layers[1].keys), hold(cache.layers[1].values)
        step(model, cache)
        keys.zero_()
        cache.layers[1].values.mul_(2)
        return decode(model, cache), keys, values

    assert_alike(models, run)


def saved(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def with_shared_tensors(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(x) if hasattr(x, "keys") else copy.deepcopy(x) for x in cache.layers]
    return other


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, with_shared_tensors, saved, lambda c: pickle.loads(pickle.dumps(c))],
)
def test_two_caches_continue_one_prefix_in_turn(models, duplicate):
    def run(model, cache):
        other = duplicate(cache)
        logits = [step(model, own, i) for i, own in enumerate([cache, other] * 3)]
        return logits, tensors(other)

    assert_alike(models, run)


def set_data(tensor, change):
    tensor.data = change(tensor.data)


def shorten_in_place(cache):
    for layer in cache.layers:
        for tensor in (layer.keys, layer.values) if hasattr(layer, "keys") else ():
            set_data(tensor, lambda data: data[:, :, 2:])
    for count in counts(cache):
        count -= 2


EDITS = {
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
    "write": lambda cache: [tensor.mul_(2) for tensor in tensors(cache)],
    "replace": lambda cache: setattr(cache.layers[1], "values", 2 * cache.layers[1].values),
    "data": lambda cache: [set_data(tensor, lambda x: 2 * x) for tensor in tensors(cache)],
    "shorten": shorten_in_place,
    "share": lambda cache: [tensor.share_memory_() for tensor in tensors(cache)],
    "layer": lambda cache: cache.layers.__setitem__(1, copy.deepcopy(cache.layers[1])),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits(models, edit):
    def run(model, cache):
        EDITS[edit](cache)
        return decode(model, cache)

    assert_alike(models, run)


def test_layers_that_differ_in_length():
    logits = []
    for model in pair("qwen3_5_text")[:2]:
        decode(model, cache := prefill(model))
        cache.layers[1].crop(-2)
        logits.append(decode(model, cache))
    assert_close(*logits)


def test_one_layer_in_two_places():
    logits = []
    for model in pair("llama")[:2]:
        decode(model, cache := prefill(model))
        cache.layers[2] = cache.layers[0]
        logits.append(decode(model, cache))
    assert_close(*logits)


def test_the_batch_changes():
    def run(model, cache):
        cache.batch_select_indices(torch.tensor([1]))
        logits = decode(model, cache, batch=1)
        cache.batch_repeat_interleave(3)
        return logits, decode(model, cache, batch=3)

    assert_alike(pair("qwen3"), run)


@torch.no_grad()
def test_a_prompt_follows_steps_or_a_reset(models):
    def run(model, cache):
        logits = [model(IDS, past_key_values=cache).logits, *decode(model, cache)]
        cache.reset()
        return logits, model(IDS, past_key_values=cache).logits, decode(model, cache)

    assert_alike(models, run)


def test_stock_and_patched_models_take_turns(models):
    stock = models[0]
    assert_alike(models, lambda model, cache: [decode(m, cache) for m in (stock, model) * 2])


def test_inference_mode_and_no_grad_take_turns():
    def run(model, cache):
        with torch.inference_mode():
            other = prefill(model)
            logits = (
                decode(model, cache),
                decode(model, other),
                decode(model, prefill(model, IDS[:1]), batch=1),
            )
        return logits, decode(model, cache), decode(model, other)

    assert_alike(pair("llama"), run)


def test_a_cache_that_needs_gradients_gets_them():
    grads = []
    for model in pair("llama")[:2]:
        decode(model.requires_grad_(False), cache := prefill(model))
        keys = cache.layers[1].keys.requires_grad_()
        model(IDS[:, :1], past_key_values=cache).logits.sum().backward()
        grads.append(keys.grad)
    assert_close(*grads)


def test_a_first_token_with_an_empty_cache(models):
    def run(model):
        return decode(model, transformers.DynamicCache(config=model.config))

    assert_close(run(models[1]), run(models[0]))


@pytest.mark.parametrize("seed", range(4))
def test_random_histories(monkeypatch, seed):
    monkeypatch.setattr(hf._recorded._cache, "_ROOM", 1)

    def run(model, cache):
        draw, caches, seen = random.Random(seed), [cache], []
        for _ in range(40):
            own, action = draw.choice(caches), draw.randrange(9)
            if action == 0:
                caches.append(draw.choice([copy.deepcopy, with_shared_tensors, copy.copy])(own))
            elif action == 1 and own.get_seq_length() > 5:
                own.crop(-draw.randint(1, 2))
            elif action == 2:
                seen.append(own.layers[draw.randrange(3)].keys)
            elif action == 3:
                EDITS[draw.choice(["reorder", "replace", "layer"])](own)
            else:
                mask = torch.ones(2, own.get_seq_length() + 1)
                mask[0, : draw.randrange(3)] = 0
                seen.append(step(model, own, draw.randrange(90), attention_mask=mask))
        return seen, [*map(tensors, caches)]

    assert_alike(pair("llama"), run)
