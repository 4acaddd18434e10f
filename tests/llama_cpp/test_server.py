"""llama-server's features with the plug-in. The reference is a stock server that is given one
request at a time, with nothing cached."""

import contextlib
import functools
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.llama_cpp.host import CLOSE, STOCK, assert_ran, errors, left_in, rules_of
from tests.llama_cpp.models import (
    HIDDEN,
    KIMI,
    LETTERS,
    NEMOTRON,
    TOKENS,
    text,
    write_lora,
    write_model,
)
from tests.llama_cpp.server import OLD_ENDPOINT, logprobs_of, serve, wait_until

pytestmark = [pytest.mark.toolchain, OLD_ENDPOINT]
plain_and_hybrid = pytest.mark.parametrize("architecture", ["llama", "qwen35moe"])
PROMPT, ANSWER = text(1, 40), text(2, 12)


@pytest.fixture(scope="module")
def stock(model):
    """Returns the expected log-probabilities of an answer."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def server(architecture):
            return servers.enter_context(serve(STOCK, "-m", model(architecture), "-np", 1))

        yield functools.cache(
            lambda name, prompt, answer: server(name).scores(prompt, answer, cache_prompt=False)
        )


def assert_close(logprobs, expected, bound=CLOSE):
    assert errors(logprobs, expected).max() < bound


@pytest.mark.parametrize(
    ("architecture", "cache_kind"),
    [
        *itertools.product(["llama", "qwen35", "qwen35moe"], ["--kv-unified", "--no-kv-unified"]),
        *itertools.product([KIMI, NEMOTRON, "gpt-oss"], ["--kv-unified"]),
    ],
)
def test_four_slots_joining_and_leaving(model, exact, stock, architecture, cache_kind):
    """The prompts of one request are queued at once. With small batches their lengths decide when
    each starts to decode and when it leaves, so recurrent states move and cells interleave. Then
    several clients come and go as they like."""
    prompts = [text(n, n) for n in (5, 70, 18, 41, 3, 33, 9, 52, 26)]
    requests = [(prompt, text(n, 4 + 3 * n)) for n, prompt in enumerate(prompts[:6])]
    with serve(exact, "-m", model(architecture), "-np", 4, cache_kind, "-b", 32, "-ub", 16) as ours:
        choices = ours.force(prompts, ANSWER).choices
        assert ours.metric("n_busy_slots_per_decode") > 2
        with ThreadPoolExecutor(5) as clients:
            results = list(clients.map(lambda request: ours.scores(*request), requests))
        # Newer versions never repeat a graph of Kimi's that has several sequences.
        assert_ran(ours.log, *rules_of(architecture), programs=architecture != KIMI)
        assert "FLASH_ATTN_EXT" not in left_in(ours.log)
    for prompt, choice in zip(prompts, sorted(choices, key=lambda c: c.index), strict=True):
        assert_close(logprobs_of(choice), stock(architecture, prompt, ANSWER))
    for request, logprobs in zip(requests, results, strict=True):
        assert_close(logprobs, stock(architecture, *request))


@plain_and_hybrid
def test_cached_prompts(model, exact, stock, architecture):
    """A chat goes on, is put aside for another, and is taken up again. Then its end is changed,
    which takes a hybrid back to a checkpoint."""
    second = PROMPT + ANSWER + text(3, 70)
    third = second + ANSWER + text(4, 9)
    turns = [(PROMPT, 0), (second, 40), (text(5, 30), 0), (third, 120), (third[:-2] + "ab", 40)]
    with serve(exact, "-m", model(architecture), "-np", 1) as ours:
        for prompt, least_cached in turns:
            done = ours.force(prompt, ANSWER)
            assert done.timings["cache_n"] >= least_cached
            assert_close(logprobs_of(done.choices[0]), stock(architecture, prompt, ANSWER))
        assert_ran(ours.log, *rules_of(architecture), programs=True)


@plain_and_hybrid
def test_a_cancelled_request(model, exact, stock, architecture):
    """Another request runs beside it, and a later one takes its slot."""
    with serve(exact, "-m", model(architecture), "-np", 2, "-kvu", "-c", 8192) as ours:
        with ours.complete(text(3, 20), 2000, stream=True, id_slot=0) as stream:
            next(stream)
            beside = ours.scores(PROMPT, ANSWER, id_slot=1)
        after = ours.scores(PROMPT, ANSWER, id_slot=0, cache_prompt=False)
        wait_until(lambda: "cancel task" in ours.log)
        assert_ran(ours.log, *rules_of(architecture), programs=True)
    assert_close(beside, stock(architecture, PROMPT, ANSWER))
    assert_close(after, stock(architecture, PROMPT, ANSWER))


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_draft_model(tmp_path, exact, architecture):
    """The draft has another norm before its head, so only some of its tokens are accepted. A server
    gives no log-probabilities for those. So each must be stock's best, or as good as tied."""
    target = write_model(tmp_path / "target.gguf", architecture)
    norm = {"output_norm.weight": np.ones(HIDDEN)}
    draft = write_model(tmp_path / "draft.gguf", architecture, extra=norm)
    drafting = "--spec-type", "draft-simple", "--spec-draft-n-max", 4, "--spec-draft-p-min", 0
    banned = [[number, False] for number in range(len(LETTERS), len(TOKENS))]
    with serve(exact, "-m", target, "-md", draft, "-np", 1, *drafting) as ours:
        done = ours.complete(PROMPT, 40, logit_bias=banned)
        assert 0 < done.timings["draft_n_accepted"] < done.timings["draft_n"]
        assert_ran(ours.log, *rules_of(architecture), programs=True)
    answer = done.choices[0].text
    with serve(STOCK, "-m", target) as stock:
        expected = stock.scores(PROMPT, answer)[:, : len(LETTERS)]
    chosen = expected[np.arange(40), [*map(LETTERS.index, answer)]]
    assert (expected.max(-1) - chosen).max() < 2 * CLOSE


@plain_and_hybrid
def test_lora(tmp_path, model, exact, architecture):
    """Each request has its own scale. An adapter's nodes stand between those of a layer."""
    options = "-m", model(architecture), "--lora", write_lora(tmp_path / "a.gguf", architecture)

    def at_each_scale(server):
        scales = ([{"id": 0, "scale": scale}] for scale in (1, 0, 0.5))
        return np.array([server.scores(PROMPT, ANSWER, lora=s, cache_prompt=False) for s in scales])

    with serve(STOCK, *options) as stock, serve(exact, *options) as ours:
        expected = at_each_scale(stock)
        assert errors(expected[0], expected[1]).min() > 10 * CLOSE
        assert_close(at_each_scale(ours), expected)
        alone = ["delta rule", "expert linear"] * (architecture != "llama")
        assert_ran(ours.log, *alone, *rules_of(architecture), programs=True)


@plain_and_hybrid
def test_a_q8_0_cache(model, exact, stock, architecture):
    """A key that differs in its last bit may be rounded the other way, and ggml rounds queries to 8
    bits too. So ours must be as near as ggml's to the results with a float16 cache."""
    options = "-m", model(architecture), "-ctk", "q8_0", "-ctv", "q8_0", "-np", 4, "-kvu"
    prompts = [text(n, n) for n in (5, 70, 18, 41)]
    expected = np.array([stock(architecture, prompt, ANSWER) for prompt in prompts])

    def typical_error(server):
        choices = sorted(server.force(prompts, ANSWER).choices, key=lambda c: c.index)
        return np.median(errors(np.array([*map(logprobs_of, choices)]), expected))

    with serve(STOCK, *options) as theirs, serve(exact, *options) as ours:
        assert typical_error(ours) < 1.25 * typical_error(theirs)
        assert_ran(ours.log, "linear", programs=True)
        assert "FLASH_ATTN_EXT" not in left_in(ours.log)


@plain_and_hybrid
def test_flash_attention_off(model, exact, stock, architecture):
    with serve(exact, "-m", model(architecture), "-fa", "off") as ours:
        assert_close(ours.scores(PROMPT, ANSWER), stock(architecture, PROMPT, ANSWER))
        assert_ran(ours.log, *set(rules_of(architecture)) - {"attention layer"}, programs=True)
        assert "SOFT_MAX" in left_in(ours.log)


def test_another_model_in_the_same_process(tmp_path, exact, stock):
    """An idle server frees its model, and reads the file again for the next request. By then that
    has other weights of the same shapes, which are likely to get the same addresses."""
    path = write_model(tmp_path / "model.gguf", "qwen35moe", seed=1)
    with serve(exact, "-m", path, "--sleep-idle-seconds", 1) as ours:
        before = ours.scores(PROMPT, ANSWER)
        write_model(tmp_path / "next.gguf", "qwen35moe").replace(path)
        wait_until(lambda: ours.get("/props")["is_sleeping"])
        start = len(ours.log)
        after = ours.scores(PROMPT, ANSWER, cache_prompt=False)
        assert_ran(ours.log[start:], *rules_of("qwen35moe"), programs=True)
    assert errors(before, after).min() > 10 * CLOSE
    assert_close(after, stock("qwen35moe", PROMPT, ANSWER))


def test_a_router_unloads_a_model_for_another(tmp_path, model, exact, stock):
    """Each model has a child process, which inherits the plug-in."""
    for architecture in ("llama", "qwen35moe"):
        shutil.copy(model(architecture), tmp_path)
    with serve(exact, "--models-dir", tmp_path, "--models-max", 1) as ours:
        for architecture in ("llama", "qwen35moe"):
            start = len(ours.log)
            logprobs = ours.scores(PROMPT, ANSWER, model=architecture)
            assert_close(logprobs, stock(architecture, PROMPT, ANSWER))
            assert_ran(ours.log[start:], *rules_of(architecture))
        states = {entry.id: entry.status["value"] for entry in ours.client.models.list()}
    assert states == {"llama": "unloaded", "qwen35moe": "loaded"}


def test_a_long_context_costs_no_more_memory_than_in_stock(model, rounded):
    """A list of keys for each token of a batch would take 16 MiB."""

    def peak(variables):
        context = "-c", 8192, "--override-kv", "llama.context_length=int:8192"
        with serve(variables, "-m", model("llama"), "-np", 1, *context) as server:
            server.complete(text(3, 8000), 2)
            return server.peak_memory(), server.log

    (stock, _), (ours, log) = peak(STOCK), peak(rounded)
    assert_ran(log, "attention layer")
    assert ours - stock < 12 << 10  # KiB
