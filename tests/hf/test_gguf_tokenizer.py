"""The tokenizer of a GGUF file, on cases worked by hand and against the `tokenizers` package."""

import itertools
import json
import random

import pytest

import tilewright as tw
from tests.hf.gguf_support import header, vocabulary
from tests.hf.support import torch

tokenizers = pytest.importorskip("tokenizers")
LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def tokenizer_of(tokens, template=None, architecture="llama", **keys):
    from tilewright.hf._gguf._tokenizer import FileTokenizer

    keys = vocabulary(tokens, **keys) | {"tokenizer.chat_template": template}
    return FileTokenizer(header(keys, architecture))


def pieces(tokenizer, text, raw=True):
    tokens = list(tokenizer.vocabulary)
    return " ".join(tokens[number] for number in tokenizer.encode(text, raw))


def sentence_piece(**changes):
    scores = dict.fromkeys("▁toabc", -9.0) | {"to": -2.0, "▁to": -3.0, "ab": -5.0, "bc": -4.0}
    scores |= {"aa": -1.0, "<think>": 0.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    keys = {"model": "llama", "pre": "default", "merges": None, "eos_token_id": None}
    keys["scores"] = [0.0] * 259 + list(scores.values())
    keys["token_type"] = [2, 3, 3] + [6] * 256 + [1] * (len(scores) - 1) + [4]
    return tokenizer_of(tokens, **keys | changes)


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("to", {}, "<s> ▁to"),
        (" to", {}, "<s> ▁ ▁to"),
        ("to", {"add_space_prefix": False}, "<s> to"),
        ("to", {"add_bos_token": False, "add_eos_token": True}, "▁to </s>"),
        ("abc", {}, "<s> ▁ a bc"),
        ("aaa", {}, "<s> ▁ aa a"),
        ("é\n", {}, "<s> ▁ <0xC3> <0xA9> <0x0A>"),
        ("a<think>to</s>", {}, "<s> ▁ a <think> ▁to </s>"),
        ("", {}, "<s>"),
    ],
)
def test_sentence_piece(text, keys, expected):
    assert pieces(sentence_piece(**keys), text) == expected


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_starts_with_one_bos(start):
    tokenizer = sentence_piece(template=start + "{{ messages[0].content + eos_token }}")
    assert pieces(tokenizer, "to", raw=False) == "<s> ▁to </s>"
    assert tokenizer.ends == {2}


def byte_bpe(merges, special=(), **keys):
    tokens = ["<|endoftext|>", *LETTERS, *dict.fromkeys(a + b for a, b in merges)]
    kinds = [3] + [1] * (len(tokens) - 1) + [kind for _, kind in special]
    tokens += [token for token, _ in special]
    merges = [" ".join(pair) for pair in merges]
    return tokenizer_of(tokens, merges=merges, token_type=kinds, bos_token_id=0, **keys)


MERGES = ["12", ("12", "3"), ("123", "4"), "'S", "aB", "(a", ".Ċ", "eÌ"]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 ' S Ġ aB ( a . Ċ e Ì ģ"),
        ("smollm", "1 2 3 4 ' S Ġ aB ( a . Ċ e Ì ģ"),
        ("default", "123 4 ' S Ġ aB ( a . Ċ e Ì ģ"),
        ("llama-bpe", "<|endoftext|> 123 4 'S Ġ aB (a .Ċ e Ì ģ"),
        ("qwen2", "1 2 3 4 'S Ġ aB (a .Ċ e Ì ģ"),
        ("qwen35", "1 2 3 4 'S Ġ aB (a .Ċ eÌ ģ"),
        ("tekken", "<|endoftext|> 1 2 3 4 'S Ġ a B (a .Ċ eÌ ģ"),
        ("gpt-4o", "123 4 'S Ġ a B (a .Ċ eÌ ģ"),
    ],
)
def test_the_rule_for_splitting_words(pre, expected):
    assert pieces(byte_bpe(MERGES, pre=pre), "1234'S aB(a.\ne\u0301") == expected


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_file_without_a_rule_has_that_of_its_family(pre):
    assert pieces(byte_bpe(MERGES, pre=pre, architecture="qwen3"), "12(a") == "1 2 (a"


def test_only_some_rules_take_a_word_that_no_merge_makes():
    for pre, expected in ("llama-bpe", "xyz"), ("dbrx", "x y z"):
        assert pieces(byte_bpe([], [("xyz", 1)], pre=pre, add_bos_token=False), "xyz") == expected


def test_special_tokens_match_whole_and_only_control_tokens_are_hidden():
    special = [("<think>", 4), ("<c>", 3), ("<c>é", 4), ("<n>", 1), ("<|im_end|>", 1)]
    tokenizer, text = byte_bpe([], special), "a<think><c><c>é<n><|im_end|>"
    assert pieces(tokenizer, text) == "a <think> <c> <c>é < n > <|im_end|>"
    assert tokenizer.decode([*tokenizer.encode(text, True), 9999]) == "a<think><c>é<n>"
    assert tokenizer.decode(tokenizer.numbers(text, matches_control=False)) == text
    assert tokenizer.vocabulary["<think>"] in tokenizer.numbers(text, matches_control=False)


def random_texts(count):
    bits = [*"aaabbc  \n\t'.1", "'s", "é", "中", "🦙", "\u00ad", "\u00a0"]
    choose = random.Random(0).choices
    return ["".join(choose(bits, k=1 + number % 30)) for number in range(count)]


def test_merges_are_those_of_the_tokenizers_package():
    theirs, texts = tokenizers.ByteLevelBPETokenizer(), random_texts(400)
    theirs.train_from_iterator(texts[:200], 400, show_progress=False)
    ours = byte_bpe(json.loads(theirs.to_str())["model"]["merges"], pre="gpt-2")
    for text in texts[200:]:
        assert pieces(ours, text) == " ".join(theirs.encode(text).tokens)


@pytest.mark.parametrize("make", [sentence_piece, lambda: byte_bpe(MERGES)])
def test_streamed_text_is_the_text(capsys, make):
    """Characters span tokens, and lines start with spaces."""
    from tilewright.hf._command._stream import Streamer

    tokenizer = make()
    for start, text in itertools.product(["", "to"], random_texts(40)):
        context, ids = tokenizer.encode(start, True), tokenizer.encode(start + text, True)
        streamer = Streamer(tokenizer, context)
        for token in [0, *ids[len(context) :]]:
            streamer.put(torch.tensor([token]))
        streamer.end()
        assert capsys.readouterr().out == text + "\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "t5"}, "gguf: the tokenizer 't5' is not supported. Name the model"),
        ({"pre": "novel"}, "gguf: tokenizer.ggml.pre 'novel' is not supported. Name the model"),
        ({"pre": None}, "gguf: has no tokenizer.ggml.pre"),
        ({"merges": None}, "gguf: has no list tokenizer.ggml.merges"),
        ({"token_type": [1]}, "gguf: tokenizer.ggml.token_type has 1 values for 2 tokens"),
        ({"normalizer.lowercase": True}, "gguf: tokenizer.ggml.normalizer.lowercase is not"),
        (
            {"add_bos_token": True, "bos_token_id": 7},
            "gguf: expected a token as .*bos_token_id, got 7",
        ),
        ({"tokens": ["x", "y"]}, "prompt: the file's vocabulary has no token for b'a'"),
    ],
)
def test_a_tokenizer_that_cannot_be_followed(keys, message):
    with pytest.raises((ValueError, tw.UnsupportedError), match=f"^{message}"):
        tokenizer_of(**{"tokens": ["x", "a"]} | keys).encode("a", True)
