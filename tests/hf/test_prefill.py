"""Prompts that replay a program in pieces, against stock transformers."""

import copy
import ctypes
import gc

import pytest

import tilewright as tw
from tests.hf.program_support import FAMILIES, assert_close, decode, pair
from tests.hf.support import (
    distance,
    hf,
    run_layer_by_layer,
    tiny_model,
    torch,
    transformers,
    write_gguf,
)
from tests.hf.test_program_cache import counts, tensors
from tests.support import spy

StorageWeakRef = pytest.importorskip("torch.multiprocessing.reductions").StorageWeakRef
HYBRID, PIECE = "qwen3_5_moe_text", 16
IDS = torch.randint(1, 99, (3, 23), generator=torch.Generator().manual_seed(0))
# The first sequence's padding is longer than a piece, and the last one's is within it and after it.
MASK = torch.ones_like(IDS)
MASK[0, :18] = MASK[2, 5:7] = MASK[2, 21:] = 0


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(hf._recorded._prefill, "piece_tokens", lambda config: PIECE)
    with torch.no_grad():
        yield


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


def contents(out):
    """An output's tensors, with those of its cache."""
    return [
        (tensors(x), counts(x)) if isinstance(x, transformers.Cache) else x for x in out.values()
    ]


def assert_alike(models, run, prompts=1):
    stock, model, report = models
    assert_close(run(model), run(stock))
    assert (report.prompts, report.declined_prompts) == (prompts, {})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "padded"])
def test_an_empty_cache_and_then_a_filled_one(family, mask):
    def run(model):
        cache, results = new_cache(model), []
        for begin, end in (0, 12), (12, 20), (20, 21), (21, 23):
            given = None if mask is None else mask[:, :end]
            out = model(IDS[:, begin:end], attention_mask=given, past_key_values=cache)
            results.append(copy.deepcopy(contents(out)))
        return results

    assert_alike(models := pair(family), run, 3)
    assert "prompts that replayed a program: 3, in 6 pieces\n" in str(models[2])


@pytest.mark.parametrize("family", ["llama", HYBRID])
@pytest.mark.parametrize("shape", [(1, 2), (1, 16), (1, 17), (2, 16), (3, 23), (23, 3)], ids=str)
def test_logits_to_keep(family, shape):
    ids = IDS.flatten()[: shape[0] * shape[1]].view(shape)
    kept = [0, 1, 2, 20, 99, torch.tensor([1, 0])]
    assert_alike(pair(family), lambda m: [contents(m(ids, logits_to_keep=k)) for k in kept], 6)


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_the_forms_of_a_forward_call(family):
    embeddings, positions = torch.randn(3, 30, 32)[:, 7:], torch.randint(50, (4, 3, 23))
    kinds = []

    def run(model):
        outputs = [
            model(IDS.int(), MASK.bool(), positions[0]),
            model(IDS, attention_mask=MASK.float(), position_ids=positions[0, :1].int()),
            model(IDS, position_ids=positions if family == HYBRID else None),
            model(inputs_embeds=embeddings, attention_mask=MASK),
            model(IDS, labels=IDS),
            model(IDS, output_hidden_states=True, logits_to_keep=1),
            model.model(IDS, logits_to_keep=1),
        ]
        kinds.append([(type(out), [*out], [*vars(out)]) for out in outputs])
        return [*map(contents, outputs)], model(IDS, return_dict=False)[0]

    assert_alike(pair(family), run, 8)
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_no_further_from_float64_than_stock(family):
    stock, model, report = pair(family)
    stock.config._experts_implementation = "eager"  # The others take no float64.
    exact = stock.bfloat16().double()(IDS).logits
    errors = [distance(m.bfloat16()(IDS).logits, exact) for m in (model, stock)]
    assert errors[0] < 2 * errors[1] and report.prompts == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen3_5_text"])
def test_gguf(monkeypatch, tmp_path, family):
    """Qwen3-Next's in_proj is reordered, here in several lookups for each piece."""
    monkeypatch.setattr(hf._recorded._binder, "_MOST_TABLE_ROWS", 50)
    model = tiny_model(family)
    report = hf.patch(model, gguf=write_gguf(model, tmp_path / "m.gguf", lambda name: "Q8_0"))
    hf.unpatch(stock := copy.deepcopy(model))
    ours, theirs = (m(IDS, attention_mask=MASK).logits for m in (model, stock))
    assert distance(ours, theirs) < 0.03 and report.prompts == 1
    run_layer_by_layer(monkeypatch)
    assert distance(model(IDS, attention_mask=MASK).logits, theirs) < 0.03


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_generate(family):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options["attention_mask"] = MASK.sort().values

    def run(model):
        return [contents(model.generate(IDS, **options, num_beams=beams)) for beams in (1, 2)]

    assert_alike(pair(family), run, 2)


def test_the_cache_gets_stocks_classes_and_fields():
    def fields(model, cache):
        model(IDS, past_key_values=cache)
        return [
            (
                type(layer),
                {name: repr(x) for name, x in vars(layer).items() if "tensor" not in repr(x)},
            )
            for layer in cache.layers
        ]

    for family, make in (HYBRID, new_cache), ("llama", lambda _: transformers.DynamicCache()):
        stock, model, report = pair(family)
        assert fields(model, make(model)) == fields(stock, make(stock)) and report.prompts == 1


def test_steps_and_short_prompts_go_on_in_a_prompts_buffers(monkeypatch):
    _, model, report = pair(HYBRID)
    moves = spy(monkeypatch, hf._recorded._cache.Buffers, "__init__")
    model(IDS[:2].repeat(1, 3), past_key_values=(cache := new_cache(model)))
    decode(model, cache)
    model(IDS[:2, :2], past_key_values=cache)
    decode(model, cache)
    assert (len(moves), report.prompts, report.replayed) == (1, 2, 6)


def test_short_prompts_take_about_stocks_memory_for_their_keys():
    keys = pair("llama")[1](IDS).past_key_values.layers[0].keys
    assert keys.nbytes < keys.untyped_storage().nbytes() <= keys.nbytes * 9 / 8


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("order", [1, -1])
def test_a_causal_lm_and_its_base_model_keep_no_old_keys_alive(tokens, order):
    _, model, report = pair("llama")
    first, second = [model, model.model][::order]
    cache = first(IDS).past_key_values
    old = StorageWeakRef(cache.layers[0].keys.untyped_storage())
    second(IDS[:, :tokens], past_key_values=cache)
    assert old.expired() and report.prompts + report.replayed == 2


def test_a_tensor_that_is_held_after_a_prompt_is_left_alone():
    def run(model):
        model(IDS, past_key_values=(cache := new_cache(model)))
        keys = cache.layers[1].keys
        return model(IDS, past_key_values=cache).logits, keys

    assert_alike(pair("llama"), run, 2)


def test_outputs_are_the_callers_own_in_any_mode():
    def run(model):
        with torch.inference_mode():
            outputs = [model(IDS, past_key_values=(cache := new_cache(model))).logits]
        outputs += [
            model.model(IDS.flip(i), output_hidden_states=True).hidden_states for i in (0, 1)
        ]
        with torch.inference_mode():
            return outputs, model(IDS, past_key_values=cache).logits

    assert_alike(pair(HYBRID), run, 4)


def test_a_piece_is_one_replay_and_later_prompts_take_no_new_activations(monkeypatch):
    _, model, _ = pair(HYBRID)
    model(IDS, attention_mask=MASK)
    workspace = vars(model)[hf._recorded._model.DECODER].plan(model)._workspace
    blocks = [*map(id, workspace._blocks)]
    replays, ops = spy(monkeypatch, tw.Program, "__call__"), spy(monkeypatch, tw.Bound, "__call__")
    model(IDS.view(1, -1), logits_to_keep=1)
    assert (len(replays), len(ops)) == (5, 8)  # The last MoE block and the head are for one token.
    model(IDS[:1, :7])
    assert vars(model)[hf._recorded._model.DECODER].plan(model)._workspace is workspace
    assert [*map(id, workspace._blocks)] == blocks


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("start", ["new", "reset", "filled"])
@pytest.mark.parametrize("where", ["__call__", "set_length"])
def test_an_interrupt_leaves_the_cache_as_it_was(monkeypatch, error, start, where):
    stock, model, _ = pair(HYBRID)
    caches = []
    for one in model, stock:
        caches.append(cache := new_cache(one))
        if start != "new":
            one(IDS[:, :5], past_key_values=cache)
        if start == "reset":
            cache.layers[1].crop(-5)
            cache.reset()
    owner, count = (tw.Program, 3) if where == "__call__" else (hf._recorded._cache.Buffers, 1)
    real, calls = getattr(owner, where), []

    def fail(*arguments):
        calls.append(real(*arguments))
        if len(calls) == count:
            raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(owner, where, fail)
        model(IDS, past_key_values=caches[0])
    assert_close(*((tensors(cache), counts(cache)) for cache in caches))
    assert caches[0].has_previous_state() == (start == "filled")
    assert_close(
        *(contents(m(IDS, past_key_values=c)) for m, c in zip((model, stock), caches, strict=True))
    )


def test_keys_that_q8_0_refuses_leave_the_cache_as_it_was():
    _, model, _ = pair("llama", head_dim=32)
    model(IDS, past_key_values=(cache := hf.q8_0_cache(model)))
    before = copy.deepcopy(tensors(cache))
    model.model.layers[2].self_attn.v_proj.weight *= 1e9
    with pytest.raises(ValueError, match="v_scale"):
        model(IDS, past_key_values=cache)
    torch.testing.assert_close(tensors(cache), before)


def hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, x, out: 2 * out)
    return {}


def unpatch_the_last_mlp(model):
    model.model.layers[2].mlp.act_fn = torch.nn.Tanh()
    return {}


@pytest.mark.parametrize(
    ("prepare", "why"),
    [
        (hook, "hook"),
        (unpatch_the_last_mlp, "activation"),
        (lambda m: {"use_cache": False}, "use_cache"),
        (lambda m: {"attention_mask": MASK * 2}, "other values"),
        (lambda m: {"attention_mask": MASK + 1}, "other values"),
        (lambda m: {"attention_mask": torch.ones(3, 1, 23, 23).bool()}, "more than the padding"),
        (lambda m: {"past_key_values": transformers.StaticCache(m.config, 30)}, "StaticCache"),
    ],
)
def test_prompts_that_run_layer_by_layer(monkeypatch, prepare, why):
    stock, model, report = pair("qwen3_5_text")
    replays = spy(monkeypatch, tw.Program, "__call__")
    assert_close(*(m(IDS, **prepare(m)).logits for m in (model, stock)))
    assert not (report.prompts or replays) and why in next(iter(report.declined_prompts))
    assert "prompts that ran layer by layer: 1, as " in str(report)


def test_gradients_reach_a_mask_and_embeddings_through_frozen_weights():
    def gradients(model):
        mask, embeddings = MASK.float(), torch.linspace(-1, 1, 3 * 23 * 32).view(3, 23, 32)
        for x in mask, embeddings:
            x.requires_grad_()
            with torch.enable_grad():
                out = model(inputs_embeds=embeddings, attention_mask=mask)
                yield torch.autograd.grad(out.logits.mean(), x)
            x.requires_grad_(False)

    stock, model, report = pair("qwen3_5_text")
    assert_close(*([*gradients(m.requires_grad_(False))] for m in (model, stock)))
    assert report.declined_prompts == {"the call needs gradients": 2}


@pytest.mark.parametrize("token", [-1, 99])
def test_a_wrong_token_is_refused_and_changes_nothing(token):
    _, model, _ = pair(HYBRID)
    ids, cache = IDS.clone(), new_cache(model)
    ids[-1, -1] = token
    with pytest.raises(IndexError):
        model(ids, past_key_values=cache)
    assert not cache.get_seq_length() and not cache.has_previous_state()


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t))
    _fields_ += (("between", ctypes.c_size_t * 2), ("used", ctypes.c_size_t))
    _fields_ += (("after", ctypes.c_size_t * 2),)


@pytest.fixture
def allocated():
    """Counts the bytes that malloc has handed out, to torch, NumPy and the C library alike."""
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("it needs glibc's mallinfo2")
    libc.mallinfo2.restype = _Heap

    def count():
        return (heap := libc.mallinfo2()).mapped + heap.used

    before, held = count(), torch.empty(1 << 22)
    if count() - before < held.nbytes / 2:
        pytest.skip("torch does not use glibc's malloc here")
    return count


@pytest.mark.parametrize("family", ["llama", HYBRID])
@pytest.mark.parametrize("kept", [1, 0])
def test_working_memory_does_not_grow_with_the_prompt(monkeypatch, allocated, family, kept):
    """It is counted after each replay and each separate op."""
    monkeypatch.setattr(hf._recorded._prefill, "piece_tokens", lambda config: 128)
    model, samples = tiny_model(family, hidden_size=256), []
    for kind in tw.Program, tw.Bound:

        def sampled(self, call=kind.__call__):
            out = call(self)
            samples.append(allocated())
            return out

        monkeypatch.setattr(kind, "__call__", sampled)

    def working_bytes(length):
        hf.patch(model, context=tw.Context(threads=1))
        ids = torch.ones(1, length, dtype=torch.int64)
        mask = ids.index_fill(1, torch.tensor(0), 0)
        samples.clear()
        gc.collect()
        before = allocated()
        out = model(ids, attention_mask=mask, logits_to_keep=kept)
        logits, cache = out.values()
        return max(samples) - before - sum(x.nbytes for x in (logits, *tensors(cache)))

    working_bytes(256)  # This fills the caches of Python and torch.
    one_activation = (2048 - 256) * 256 * 4
    assert working_bytes(2048) - working_bytes(256) < one_activation / 16
    hook(model)
    assert working_bytes(2048) - working_bytes(256) > one_activation
