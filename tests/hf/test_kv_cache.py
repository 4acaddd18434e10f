"""hf.q8_0_cache, against a float cache that rounds its keys and values with the reference."""

import copy

import pytest

import reference
from tests.hf.gguf_support import lettered, write_folder
from tests.hf.program_support import IDS, decode, pair, step
from tests.hf.support import generate, hf, run_layer_by_layer, tiny_model, torch, transformers
from tests.support import spy
from tilewright.hf._kv_cache import Q8Layer


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **options):
        stored = (reference.to_q8_0(x.numpy()) for x in (keys, values))
        rounded = (torch.tensor(reference.from_q8_0(x)).float() for x in stored)
        return super().update(*rounded, *args, **options)


def assert_close(ours, theirs):
    """A few keys may round the other way."""
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("replays", [True, False])
@torch.no_grad()
def test_prompts_and_steps_work_in_the_blocks(monkeypatch, family, replays):
    if not replays:
        run_layer_by_layer(monkeypatch)
    stock, model, report = pair(family, head_dim=32)
    results, ours = [], hf.q8_0_cache(model)
    for one, cache in (model, ours), (stock, RoundingCache(config=stock.config)):
        first = one(IDS, past_key_values=cache).logits, decode(one, cache)
        cache.reorder_cache(torch.tensor([1, 0]))
        later = one(IDS, past_key_values=cache).logits, decode(one, copy.deepcopy(cache))
        results.append((first, later))
    assert_close(*results)
    assert (report.prompts, report.replayed) == (2 * replays, 6 * replays) and not report.declined
    stored = [layer.keys for layer in ours.layers if hasattr(layer, "keys")]
    assert {(x.dtype, x.shape[2:]) for x in stored} == {(torch.uint8, (15, 34))}


@torch.no_grad()
def test_a_cache_that_is_only_partly_q8_0_runs_layer_by_layer():
    _, model, report = pair("llama", head_dim=32)
    cache = hf.q8_0_cache(model)
    cache.layers[1] = transformers.cache_utils.DynamicLayer()
    model(IDS, past_key_values=cache)
    assert step(model, cache).isfinite().all() and report.declined and not report.replayed


def test_refusals_name_the_cause():
    model = tiny_model("llama", head_dim=48)
    with pytest.raises(ValueError, match="no gradients"):
        model.requires_grad_()(IDS, past_key_values=hf.q8_0_cache(model))
    with pytest.raises(ValueError, match="multiple of 32, got 48 and 48"):
        step(model, hf.q8_0_cache(model))
    model.config.sliding_window = 4
    with pytest.raises(ValueError, match=r"^model: has no layer of full attention"):
        hf.q8_0_cache(model)


def test_the_command_takes_the_cache_type(tmp_path, monkeypatch):
    model, layers = lettered(head_dim=32), spy(monkeypatch, Q8Layer, "lazy_initialization")
    command = write_folder(model, tmp_path), "cabd", "--dtype", "float32", "--max-new-tokens", 8
    plain, _ = generate(*command)
    assert not layers
    text, notes = generate(*command, "--cache-type", "q8_0", "--compare")
    assert text == 2 * plain and "layer by layer" not in notes
    assert len(layers) == 2 * len(model.model.layers)  # In the warm-up's prompt and the run's.
