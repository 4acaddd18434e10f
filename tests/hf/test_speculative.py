"""Speculative decoding on patched GDN layers, whose caches record their past."""

import copy

import pytest

import tilewright as tw
from tests.hf.support import HYBRIDS, hf, tiny_model, torch, transformers

ROLLS_BACK = hasattr(transformers.Cache, "get_recurrent_states_to_keep")


@pytest.fixture(params=HYBRIDS)
def models(request, device):
    stock = tiny_model(request.param)
    hf.patch(patched := copy.deepcopy(stock))
    return stock, patched


@pytest.fixture
def only_ours(monkeypatch):
    """Takes the stock code from a model's GDN layers, and returns the list of the op's calls."""

    def forbid(model):
        made = []
        monkeypatch.setattr(model.model.layers[0].linear_attn._stock, "forward", None)
        monkeypatch.setattr(
            hf._layers._gdn, "gdn_layer", lambda *a, **k: made.append(k) or tw.gdn_layer(*a, **k)
        )
        return made

    return forbid


@pytest.mark.skipif(not ROLLS_BACK, reason="this transformers cannot roll a GDN layer back")
@pytest.mark.parametrize("drafter", ["prompt lookup", "assistant"])
def test_generate(models, only_ours, monkeypatch, drafter):
    stock, patched = models
    ids = torch.cat([torch.arange(1, 99), torch.arange(1, 9)])[None]  # Any token finds a draft.
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    expected = stock.generate(ids, **options)
    if drafter == "assistant":  # Close enough for some of its drafts to be accepted.
        options["assistant_model"] = assistant = copy.deepcopy(patched)
        assistant.lm_head.weight.data += 0.08 * torch.randn_like(assistant.lm_head.weight)
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    else:
        options["prompt_lookup_num_tokens"] = 3
    calls, crops, crop = only_ours(patched), [], hf._layers._recurrent.LinearAttentionLayer.crop
    monkeypatch.setattr(
        hf._layers._recurrent.LinearAttentionLayer,
        "crop",
        lambda own, n: crops.append(n) or crop(own, n),
    )
    result = patched.generate(ids, **options)
    assert result.sequences.equal(expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert any(crops) and any(call.get("checkpoints") is not None for call in calls)


@torch.no_grad()
@pytest.mark.parametrize("first", [2, 40])
def test_a_recording_cache_is_that_of_the_stock_model(models, only_ours, first):
    """Each step is its tokens and how many are then taken back, if any are."""
    steps = [(first, None), (1, None), (2, 1), (3, 3), (4, 0), (9, 2), (1, 1), (5, None)]
    ids = torch.randint(1, 99, (2, first + 25)).split([tokens for tokens, _ in steps], 1)

    def run(model):
        cache, seen = transformers.DynamicCache(config=model.config), []
        cache.activate_past_recording(**{"recurrent_states_to_keep": 3} if ROLLS_BACK else {})
        for piece, (_, back) in zip(ids, steps, strict=True):
            logits = model(piece, past_key_values=cache, use_cache=True).logits
            own = {k: v for k, v in vars(cache.layers[0]).items() if k not in ("device", "dtype")}
            seen.append((logits, copy.deepcopy(own)))
            if back is not None:
                cache.crop(-back)
        return seen

    theirs = run(models[0])
    calls = only_ours(models[1])
    torch.testing.assert_close(run(models[1]), theirs, atol=1e-3, rtol=1e-3)
    assert len(calls) == 2 * len(steps)
