"""`generate` in Tilewright's own loop. It must give the very bits of transformers' loop around the
same programs, which test_program.py compares with the stock model."""

import copy
import functools
import gc
import math
import random
import signal
import sys
from unittest import mock

import pytest

import tilewright as tw
from tests.hf.program_support import FAMILIES, IDS, assert_close, decode, pair, prefill
from tests.hf.support import hf, tiny_model, torch, transformers
from tests.hf.test_program import DECLINED, HYBRID, PADDING, SERVED
from tests.hf.test_program_cache import EDITS, counts, tensors
from tilewright._library import library
from tilewright.hf._recorded._chooser import Chooser

NEW = 8


class Streamer:
    """Keeps what it is given, and calls `action` once it has three new tokens."""

    def __init__(self, action=lambda: None):
        self.calls, self._action = [], action

    def put(self, tokens):
        self.calls.append(tokens)
        if len(self.calls) == 4:
            self._action()

    def end(self):
        self.calls.append(torch.tensor([]))


def generate(model, **options):
    torch.manual_seed(0)
    given = {"inputs": IDS, "attention_mask": PADDING, "max_new_tokens": NEW, "pad_token_id": 0}
    out = model.generate(
        **given | {"eos_token_id": None, "return_dict_in_generate": True} | options
    )
    if torch.is_tensor(out):
        return out, torch.rand(1)
    *values, cache = out.values()
    return [len(name) for name in out], values, tensors(cache), counts(cache), torch.rand(1)


def assert_as_in_stocks_loop(model, run):
    """Returns the report of our loop. `run` gets a patched copy of the model."""
    report = hf.patch(ours := copy.deepcopy(model))
    other = hf.patch(theirs := copy.deepcopy(model))
    with mock.patch.object(hf._recorded._loop, "DIGESTS", ""):
        expected = run(theirs)
    torch.testing.assert_close(run(ours), expected, rtol=0, atol=0, equal_nan=True)
    assert (report.replayed, report.declined) == (other.replayed, other.declined)
    assert other.stock_loops and not other.looped
    return report


def streamed(model, **options):
    return generate(model, streamer=(streamer := Streamer()), **options), streamer.calls


@pytest.fixture(scope="module")
def hybrid():
    return tiny_model(HYBRID, attention_dropout=0.5)


def test_the_installed_loop_is_known():
    """If this fails, compare transformers' `_sample` with _loop.py before listing the digest."""
    assert hf._recorded._loop.digest() in hf._recorded._loop.DIGESTS.split()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_the_stock_models(family):
    stock, model, report = pair(family)
    assert_close(streamed(model), streamed(stock))
    assert_close(*(generate(m, attention_mask=torch.ones_like(IDS)) for m in (model, stock)))
    assert report.looped == report.replayed == 2 * (NEW - 1)
    assert str(report).endswith("program: 14, 14 of them in Tilewright's loop")


def rewriting(ids, scores, **_):
    ids[0, -1] = 5
    return ids[:, -1] % 7 == 0


OPTIONS = {
    "tensor": {"return_dict_in_generate": False},
    "scores": {"output_scores": True, "output_logits": True, "repetition_penalty": 1.5},
    "logits": {"output_logits": True},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7},
    "sampled plainly": {"do_sample": True, "top_k": None, "num_return_sequences": 2},
    "ends": {"eos_token_id": [*range(0, 99, 4)]},
    "least length": {"eos_token_id": [*range(90)], "min_new_tokens": 4},
    "length": {"max_new_tokens": None, "max_length": 9},
    "criterion": {"stopping_criteria": [rewriting]},
    "criterion and ends": {"stopping_criteria": [rewriting], "eos_token_id": 98},
    "time": {"max_time": 1e6},
    "int32": {"inputs": IDS.int()},
    "positions": {"position_ids": torch.arange(6) + torch.tensor([[3], [40]])},
    "chunks": {"prefill_chunk_size": 4},
    "embeddings": {"inputs": None, "inputs_embeds": torch.linspace(-1, 1, 384).view(2, 6, 32)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(hybrid, name):
    report = assert_as_in_stocks_loop(
        hybrid, lambda model: [run(model, **OPTIONS[name]) for run in (generate, streamed)]
    )
    assert report.looped == report.replayed > 0


@pytest.mark.parametrize("seed", range(4))
def test_random_ends_while_the_cache_grows(monkeypatch, seed):
    monkeypatch.setattr(hf._recorded._cache, "_ROOM", 1)

    def run(model):
        draw = random.Random(seed)
        ends = [draw.sample(range(99), draw.randint(1, 6)) for _ in range(4)]
        return [generate(model, eos_token_id=end, max_new_tokens=25) for end in ends]

    model = tiny_model(["llama", "qwen3_5_text"][seed % 2])
    report = assert_as_in_stocks_loop(model.bfloat16() if seed < 2 else model, run)
    assert report.looped == report.replayed > 25


def test_stop_strings(hybrid):
    tokenizers = pytest.importorskip("tokenizers")
    words = {chr(ord("0") + token): token for token in range(99)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    whole = generate(hybrid, return_dict_in_generate=False)[0]
    stops = [tokenizer.decode(whole[0, 7:9]), tokenizer.decode(whole[1, 9:11])]
    options = {"stop_strings": stops, "tokenizer": tokenizer}
    assert 0 < assert_as_in_stocks_loop(hybrid, lambda m: streamed(m, **options)).looped <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_choice_among_odd_logits_is_torchs(dtype):
    model, tiny = tiny_model("llama").to(dtype), torch.finfo(dtype).tiny
    model.lm_head.weight.data.zero_()
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(99, dtype=dtype))
    report = hf.patch(model)
    for rest, some in [
        (1, [2, 2, 2]),
        (1, [2, math.nan, math.nan]),
        (1, [math.inf, math.inf, 2]),
        (1, [math.inf, 2, math.nan]),
        (-math.inf, [-math.inf] * 3),
        (-math.inf, [-math.inf, -3, -3]),
        (-1, [-0.0, 0, tiny / 4]),
    ]:
        model.lm_head.bias.data.fill_(rest)[[7, 30, 98]] = torch.tensor(some, dtype=dtype)
        _, (_, logits), *_ = generate(model, output_logits=True)
        tokens = generate(model, return_dict_in_generate=False)[0][:, -NEW:]
        assert tokens.equal(torch.stack(logits, 1).argmax(-1))
    assert report.looped == 14 * (NEW - 1)


@pytest.mark.parametrize("options", [{}, {"temperature": 2, "top_k": 30, "seed": 1}], ids=str)
def test_the_commands_chooser(options):
    """Only the prompt's logits are passed to it as a copy."""
    chooser = Chooser(options, tw.default_context())
    given = {"inputs": IDS[:1], "attention_mask": None, "logits_processor": [chooser]}
    spy = mock.patch.object(Chooser, "__call__", autospec=True, side_effect=Chooser.__call__)
    with spy as call:
        assert_as_in_stocks_loop(tiny_model(HYBRID).bfloat16(), lambda m: streamed(m, **given))
    assert call.call_count == NEW + 1


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0, 1])
def test_the_commands_chooser_refuses_later_logits(value):
    model = tiny_model("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(99))
    report = hf.patch(model)

    def damage():
        model.lm_head.weight.data.zero_()
        model.lm_head.bias.data[0 if value < math.inf else 98 :] = value

    given = {"inputs": IDS[:1], "attention_mask": None, "streamer": Streamer(damage)}
    with pytest.raises(ValueError, match="the model's logits range from"):
        generate(model, **given, logits_processor=[Chooser({}, tw.default_context())])
    assert report.looped == 3


def test_a_custom_generate_passes_a_cache_of_its_own(hybrid):
    """transformers has not marked that cache as the caller's."""

    def method(model, input_ids, logits_processor, stopping_criteria, generation_config, **options):
        name = next(name for name in hf._recorded._decode.CACHE_NAMES if name in options)
        options[name] = cache = transformers.DynamicCache(config=model.config)
        model._sample(input_ids, logits_processor, stopping_criteria, generation_config, **options)
        return cache

    def run(model):
        cache = model.generate(IDS, custom_generate=method, max_new_tokens=NEW, eos_token_id=None)
        return tensors(cache), counts(cache)

    assert assert_as_in_stocks_loop(hybrid, run).looped == NEW - 1


def test_padding_outside_the_vocabulary_fails_as_in_stock():
    for model in pair(HYBRID)[:2]:
        end = int(generate(model, return_dict_in_generate=False)[0][0, -5])
        with pytest.raises(IndexError):
            generate(model, eos_token_id=end, pad_token_id=99)


def shift_the_tokens(model):
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def shifted(ids, **options):
        return prepare((ids + 1) % 99, **options)

    model.prepare_inputs_for_generation = shifted


def flip(module, args, output):
    output.logits = output.logits.flip(-1)


CHANGES = SERVED | DECLINED
CHANGES |= {
    "hook on the model": lambda m: m.register_forward_hook(flip),
    "method": shift_the_tokens,
    "autocast": lambda m: torch.set_autocast_enabled("cpu", True),
    "unpatch": hf.unpatch,
    "another cache": lambda m: decode(m, prefill(m)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_streamer_changes_the_model(hybrid, change):
    def run(model):
        with torch.autocast("cpu", enabled=False):
            return generate(model, streamer=Streamer(lambda: CHANGES[change](model)))

    assert assert_as_in_stocks_loop(hybrid, run).looped >= 2


@pytest.mark.parametrize("place", ["logits_processor", "stopping_criteria"])
def test_a_processor_or_a_criterion_changes_the_model(hybrid, place):
    def run(model):
        def change(ids, scores):
            SERVED["replace"](model)
            return False if scores is None else scores

        return generate(model, **{place: [change]})

    assert assert_as_in_stocks_loop(hybrid, run).looped == NEW - 1


@pytest.mark.parametrize("edit", [*sorted(EDITS.keys() - {"shorten"}), "hold"])
def test_a_streamer_changes_the_callers_cache(hybrid, edit):
    def run(model):
        cache, held = transformers.DynamicCache(config=model.config), []
        action = EDITS.get(edit, lambda cache: held.append(cache.layers[1].keys))
        streamer = Streamer(lambda: action(cache))
        return generate(model, past_key_values=cache, streamer=streamer), held

    assert assert_as_in_stocks_loop(hybrid, run).looped == NEW - 1


def test_a_hook_keeps_the_cache_for_a_streamer(hybrid):
    def run(model):
        def keep(module, args, output):
            caches.append([*output.values()][-1])
            hook.remove()

        caches, lengths, hook = [], [], model.model.register_forward_hook(keep)
        generate(
            model, streamer=Streamer(lambda: lengths.append(caches[0].layers[1].keys.shape[2]))
        )
        return lengths

    assert assert_as_in_stocks_loop(hybrid, run).looped == NEW - 1


def test_a_streamer_shortens_the_text(hybrid):
    def run(model):
        limit = transformers.MaxLengthCriteria(99)
        streamer = Streamer(lambda: setattr(limit, "max_length", 0))
        return generate(model, stopping_criteria=[limit], streamer=streamer)

    assert assert_as_in_stocks_loop(hybrid, run).looped == 3


@pytest.mark.parametrize("has_run", [False, True])
def test_ctrl_c_leaves_all_layers_at_one_token(monkeypatch, request, has_run):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    stock, model, _ = pair(HYBRID)
    replay, calls = library.tw_program_run, []

    def interrupt_before(*arguments):
        calls.append(None)
        if len(calls) == 4 and not has_run:  # The first is the prompt's.
            raise KeyboardInterrupt
        return replay(*arguments)

    def interrupt_after(program, call=hf._recorded._step.StepProgram.__call__):
        call(program)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(library, "tw_program_run", interrupt_before)
    monkeypatch.setattr(hf._recorded._step.StepProgram, "__call__", interrupt_after)
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        generate(model, past_key_values=cache)
    expected = generate(stock, max_new_tokens=3 + has_run)[2:4]
    assert_close((tensors(cache), counts(cache)), expected)


def subclass(model):
    model.__class__ = type("Own", (type(model),), {})


def wrap_forward(model):
    model.forward = functools.wraps(model.forward)(functools.partial(type(model).forward, model))


@pytest.mark.parametrize(
    ("change", "options", "why"),
    [
        (shift_the_tokens, {}, "method"),
        (subclass, {}, "subclassed"),
        (wrap_forward, {}, "wrapped"),
        (CHANGES["hook on the model"], {}, "hook"),
        (id, {"output_hidden_states": True}, "hidden states"),
        (id, {"use_cache": False}, "no DynamicCache"),
        (id, {"cache_implementation": "static"}, "no DynamicCache"),
    ],
)
def test_calls_that_take_transformers_loop(change, options, why):
    stock, model, report = pair("llama")
    change(stock), change(model)
    assert_close(*(generate(m, return_dict_in_generate=False, **options) for m in (model, stock)))
    assert not report.looped and why in str(report).splitlines()[-1]
    assert "calls of generate that ran transformers' loop: 1" in str(report)


@pytest.mark.parametrize(
    "name",
    [
        "GenerationMixin._sample",
        "GenerationMixin._update_model_kwargs_for_generation",
        "MaxLengthCriteria.__call__",
    ],
)
def test_changed_code_of_the_loop_runs(monkeypatch, name):
    _, model, report = pair("llama")
    original, calls = functools.reduce(getattr, name.split("."), transformers), []
    wrapper = functools.wraps(original)(lambda *a, **k: calls.append(1) or original(*a, **k))
    monkeypatch.setattr(f"transformers.{name}", wrapper)
    generate(model)
    assert len(calls) in (1, NEW) and not report.looped and "its code is not" in str(report)


def test_python_does_little_and_the_same_for_any_number_of_layers():
    def events_of_a_token(layers):
        kinds = ["linear_attention", "full_attention"] * (layers // 2)
        hf.patch(model := tiny_model(HYBRID, num_hidden_layers=layers, layer_types=kinds))
        events, marks, before = [], [], sys.getprofile()
        streamer = Streamer()
        streamer.put = lambda tokens: marks.append(len(events))
        gc.collect()
        sys.setprofile(lambda *event: events.append(None))
        generate(model, streamer=streamer)
        sys.setprofile(before)
        return marks[-1] - marks[-2]

    assert events_of_a_token(2) == events_of_a_token(8) < 300
