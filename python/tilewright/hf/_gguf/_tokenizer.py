"""The tokenizer that a GGUF file describes: SentencePiece or byte BPE, with llama.cpp's results.
transformers makes its own from the architecture's name, and ignores much of what the file says."""

import bisect
import functools
import heapq
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

from ..._library import UnsupportedError
from .._tokenizer import END_NAMES, named_ends, render_chat
from ._file import File

_ADVICE = "Name the model itself, and give the file to --gguf."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WHOLE = (_UNKNOWN, _CONTROL, _USER_DEFINED)

# Byte BPE writes a byte as itself if that prints, and the others in order from U+0100.
_PRINTING = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_LETTER_OF = {byte: byte for byte in _PRINTING}
_LETTER_OF |= {byte: 256 + n for n, byte in enumerate(sorted({*range(256)} - {*_PRINTING}))}
_BYTE_OF = {chr(letter): bytes([byte]) for byte, letter in _LETTER_OF.items()}

_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, whose variants differ in the length of numbers and in what a letter is."""
    return (
        rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _cased_words(digits: str, suffix: str = "") -> str:
    """GPT-4o's pattern, in which a capital after a small letter starts a word."""
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Rule:
    patterns: tuple[str, ...]  # Each splits the pieces that the last one left.
    whole_words: bool = False  # A piece that is a token needs no merges.
    adds_bos: bool = False  # Unless the file says otherwise.


# By the values of `tokenizer.ggml.pre`.
_RULES = {
    name: rule
    for names, rule in {
        "default": _Rule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum granite-docling": _Rule(
            (_GPT2,)
        ),
        "smollm starcoder refact command-r codeshell exaone minerva-7b": _Rule((r"\p{N}", _GPT2)),
        "falcon": _Rule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "deepseek-coder": _Rule(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0": _Rule((_words("{1,3}"),), True, True),
        "dbrx smaug-bpe": _Rule((_words("{1,3}"),)),
        "minicpm5": _Rule((r"\p{N}{1,3}", _words("+")), whole_words=True),
        "qwen2 deepseek-r1-qwen megrez kormo stablelm2 f2llmv2 domyn-edge": _Rule((_words(""),)),
        "qwen35": _Rule((_words("", r"\p{L}\p{M}"),)),
        "tekken pixtral": _Rule((_cased_words(""),), True, True),
        "gpt-4o llama4 kanana2 talkie": _Rule((_cased_words("{1,3}", f"(?:{_SUFFIX})?"),)),
    }.items()
    for name in names.split()
}
# Files from before `pre` have their family's rule, and so have those whose converter wrote
# "default" for a tokenizer that it did not know. Llama's architecture has many families.
_FAMILY_RULES = dict.fromkeys(["qwen2", "qwen3", "qwen3moe", "qwen3next"], "qwen2")
_FAMILY_RULES |= dict.fromkeys(["qwen35", "qwen35moe"], "qwen35")
_UNSUPPORTED = (
    "remove_extra_whitespaces", "precompiled_charsmap", "metaspace.prepend_scheme",
    "normalizer.lowercase", "normalizer.strip_accents", "suppress_tokens",
)  # fmt: skip


def _merged(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Starts from characters, and joins the neighbours of the lowest rank, the leftmost first,
    until none has a rank. A piece is kept at the index of its first character."""
    pieces, before = [*text, ""], list(range(-1, len(text)))
    queue: list[tuple[float, int, str, str]] = []

    def offer(at: int) -> None:
        left, right = pieces[at], pieces[at + len(pieces[at])]
        if left and right and (order := rank(left, right)) is not None:
            heapq.heappush(queue, (order, at, left, right))

    for at in range(len(text)):
        offer(at)
    while queue:
        _, at, left, right = heapq.heappop(queue)
        if pieces[at] == left and pieces[at + len(left)] == right:
            pieces[at], pieces[at + len(left)] = left + right, ""
            before[at + len(left + right)] = at
            offer(before[at])
            offer(at)
    return [piece for piece in pieces if piece]


class _Index(Mapping[str, int]):
    """Each string's place in a list, found by its hash. A dict would need the strings as objects,
    which for Qwen3.5's tokens and merges take 80 MB. A repeated string has its first place, or with
    `takes_last` its last."""

    def __init__(self, strings: Sequence[str], takes_last: bool = False) -> None:
        self._strings, self._takes_last = strings, takes_last
        hashes = np.fromiter(map(hash, strings), np.int64, len(strings)).astype(np.uint32)
        places = hashes.argsort().astype(np.int32)
        self._hashes, self._places = hashes[places].data, places.data

    def get(self, text: Any, default: Any = None) -> Any:
        at, found = bisect.bisect_left(self._hashes, key := hash(text) & 0xFFFFFFFF), []
        while at < len(self._hashes) and self._hashes[at] == key:
            found += [self._places[at]] * (self._strings[self._places[at]] == text)
            at += 1
        return (max if self._takes_last else min)(found) if found else default

    def __getitem__(self, text: str) -> int:
        if (place := self.get(text)) is None:
            raise KeyError(text)
        return int(place)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(self._strings))

    def __len__(self) -> int:
        return len({*self._strings})

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process has its own hashes."""
        return _Index, (self._strings, self._takes_last)


def _list(keys: dict[str, Any], key: str, default: Any = None) -> Sequence[Any]:
    """One of the vocabulary's lists. With a default it has a value for each token."""
    if default is not None and key not in keys:
        return [default] * len(keys["tokens"])
    if not isinstance(values := keys.get(key), Sequence):
        raise ValueError(f"gguf: has no list tokenizer.ggml.{key}. {_ADVICE}")
    if default is not None and len(values) < len(keys["tokens"]):
        raise ValueError(
            f"gguf: tokenizer.ggml.{key} has {len(values)} values for {len(keys['tokens'])} tokens"
        )
    return values


def ends_of(file: File, vocabulary: Mapping[str, int] | None = None) -> set[int]:
    """The tokens that end a turn."""
    keys = file.section("tokenizer.ggml")
    ends = [keys.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    if ends[0] is None and keys.get("model") == "llama":
        ends[0] = 2
    ends += keys.get("eos_token_ids", [])
    if vocabulary is None:
        tokens = keys.get("tokens")
        vocabulary = {name: n for name in END_NAMES if tokens for n in tokens.places(name)}
    ends += named_ends(vocabulary)
    return {end for end in ends if end is not None}


def generation_tokens(file: File, vocabulary_size: int) -> dict[str, Any]:
    """The special tokens of a generation config. Some files give -1 for one that is absent."""
    keys, known = file.section("tokenizer.ggml"), range(vocabulary_size)
    ends = sorted(end for end in ends_of(file) if end in known)

    def first(*numbers: int) -> int | None:
        return next((number for number in numbers if number in known), None)

    return {
        "bos_token_id": first(keys.get("bos_token_id", -1)),
        "eos_token_id": ends or None,
        "pad_token_id": first(*(keys.get(f"{n}_token_id", -1) for n in ("padding", "eos")), *ends),
    }


def check_vocabulary(file: File, vocabulary: Mapping[str, int], prompt: list[int]) -> None:
    """Refuses another model's tokenizer. Converters rename spare tokens and write some spaces as
    U+2581, so only the ordinary tokens and those of the prompt must agree."""
    keys, used = file.section("tokenizer.ggml"), set(prompt)
    if "tokens" not in keys:
        return
    names = {number: token for token, number in vocabulary.items()}
    stored = zip(_list(keys, "tokens"), _list(keys, "token_type", _NORMAL), strict=False)
    for number, (token, kind) in enumerate(stored):
        own = names.get(number, token)
        if (kind == _NORMAL or number in used) and own.replace("▁", " ") != token.replace("▁", " "):
            raise ValueError(
                f"gguf: token {number} is {token!r} in the file, "
                f"but {own!r} in the model's tokenizer"
            )


class FileTokenizer:
    def __init__(self, file: File) -> None:
        keys = self._keys = file.section("tokenizer.ggml")
        self.tokens = _list(keys, "tokens")
        if (model := keys.get("model")) not in ("llama", "gpt2"):
            raise UnsupportedError(f"gguf: the tokenizer {model!r} is not supported. {_ADVICE}")
        for key in filter(keys.get, _UNSUPPORTED):
            raise UnsupportedError(f"gguf: tokenizer.ggml.{key} is not supported. {_ADVICE}")
        self.vocabulary: Mapping[str, int] = _Index(self.tokens, takes_last=True)
        self.ends = ends_of(file, self.vocabulary)
        self.template = file.metadata.get("tokenizer.chat_template")
        self._kinds = np.array(_list(keys, "token_type", _NORMAL)).clip(0, 255).astype(np.uint8)
        keys.pop("token_type", None)
        # Some converters took the ends of turns for words.
        for name in filter(self.vocabulary.__contains__, END_NAMES):
            if self._kinds[self.vocabulary[name]] != _USER_DEFINED:
                self._kinds[self.vocabulary[name]] = _CONTROL
        numbers = np.flatnonzero(np.isin(self._kinds[: len(self.tokens)], _WHOLE))
        whole = filter(None, (self.tokens[number] for number in numbers.tolist()))
        self._whole = sorted(whole, key=lambda token: -len(token.encode(errors="surrogateescape")))
        # Phi-3's special tokens swallow the white space after them, which only its name tells.
        self._strips = bool(re.search("phi-?3", str(file.metadata.get("general.name")).lower()))
        self._rule = None if model == "llama" else self._rule_of(file)
        if self._rule:
            self._ranks = _Index(_list(keys, "merges"))
        else:
            self._scores = _list(keys, "scores", 0.0)
            self._keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | keys
        self._space_first = not self._rule and keys.get("add_space_prefix", True)

    def _rule_of(self, file: File) -> _Rule:
        name = self._keys.get("pre") or None
        if name in (None, "default"):
            name = _FAMILY_RULES.get(file.architecture, name)
        if name is None:
            raise ValueError(
                f"gguf: has no tokenizer.ggml.pre to say how text is split into words. {_ADVICE}"
            )
        if name not in _RULES:
            raise UnsupportedError(f"gguf: tokenizer.ggml.pre {name!r} is not supported. {_ADVICE}")
        return _RULES[name]

    def _special(self, name: str) -> int:
        number: Any = self._keys.get(f"{name}_token_id")
        if number not in range(len(self.tokens)):
            raise ValueError(
                f"gguf: expected a token as tokenizer.ggml.{name}_token_id, got {number}"
            )
        return int(number)

    def _parts(self, text: str, matches_control: bool) -> list[str | int]:
        """The special tokens, which match whole and the longest first, and the text between."""
        parts: list[str | int] = [text]
        for token in (token for token in self._whole if token in text):
            if not matches_control and self.is_control(self.vocabulary[token]):
                continue
            strips = self._strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            pattern = re.compile(re.escape(token) + r"\s*" * strips, re.ASCII)
            earlier, parts = parts, []
            for part in earlier:
                first, *others = pattern.split(part) if isinstance(part, str) else [part]
                parts.append(first)
                for other in others:
                    parts += [self.vocabulary[token], other]
        return [part for part in parts if part != ""]

    def _sentence_pieces(self, text: str) -> list[str]:
        @functools.cache
        def rank(left: str, right: str) -> float | None:
            number = self.vocabulary.get(left + right)
            return None if number is None else -self._scores[number]

        pieces = []
        for piece in _merged((" " * self._space_first + text).replace(" ", "▁"), rank):
            known = piece in self.vocabulary
            pieces += [piece] if known else [f"<0x{byte:02X}>" for byte in piece.encode()]
        return pieces

    def _word_pieces(self, word: str, rule: _Rule) -> list[str]:
        letters = word.encode().decode("latin-1").translate(_LETTER_OF)
        if rule.whole_words and letters in self.vocabulary:
            return [letters]
        return _merged(letters, lambda left, right: self._ranks.get(f"{left} {right}"))

    def _byte_pieces(self, text: str, rule: _Rule) -> list[str]:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
        words = [word for word, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str(text)]
        pieces = {word: self._word_pieces(word, rule) for word in {*words}}
        return [piece for word in words for piece in pieces[word]]

    def _numbers(self, text: str) -> list[int]:
        if self._keys.get("normalizer.nfc"):
            text = unicodedata.normalize("NFC", text)
        pieces = self._byte_pieces(text, self._rule) if self._rule else self._sentence_pieces(text)
        numbers = {}
        for piece in dict.fromkeys(pieces):
            if (number := self.vocabulary.get(piece)) is None:
                missing = self._bytes(piece, _NORMAL if self._rule else _BYTE)
                raise ValueError(f"prompt: the file's vocabulary has no token for {missing!r}")
            numbers[piece] = number
        return [numbers[piece] for piece in pieces]

    def numbers(self, text: str, matches_control: bool = True) -> list[int]:
        """The text's own tokens, without BOS and EOS."""
        ids = []
        for part in self._parts(text, matches_control):
            ids += self._numbers(part) if isinstance(part, str) else [part]
        return ids

    def _start(self) -> list[int]:
        adds = self._keys.get("add_bos_token", not self._rule or self._rule.adds_bos)
        return [self._special("bos")] if adds else []

    def framed(self, ids: list[int]) -> list[int]:
        """Adds BOS and EOS, where the file wants them."""
        end = [self._special("eos")] if self._keys.get("add_eos_token") else []
        return self._start() + ids + end

    def named_tokens(self) -> dict[str, str]:
        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        return {
            f"{short}_token": self.tokens[number]
            for short, name in names.items()
            if (number := self._keys.get(f"{name}_token_id", -1)) in range(len(self.tokens))
        }

    def encode(self, text: str, raw: bool, thinks: bool | None = None) -> list[int]:
        if raw or not self.template:
            return self.framed(self.numbers(text))
        ids = self.numbers(render_chat(str(self.template), text, self.named_tokens(), thinks))
        return ids if ids[:1] == self._start() else self._start() + ids  # A template may have BOS.

    def is_control(self, number: int) -> bool:
        return self._kinds[number] in (_UNKNOWN, _CONTROL, _UNUSED)

    def _bytes(self, token: str, kind: int) -> bytes:
        if kind == _BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        if kind not in _WHOLE and self._rule and _BYTE_OF.keys() >= {*token}:
            return b"".join(_BYTE_OF[letter] for letter in token)
        plain = token if kind in _WHOLE or self._rule else token.replace("▁", " ")
        return plain.encode(errors="surrogateescape")

    def decode(self, ids: list[int], shows_control: bool = False) -> str:
        known = (number for number in ids if number in range(len(self.tokens)))  # Not padding.
        shown = (number for number in known if shows_control or not self.is_control(number))
        data = b"".join(self._bytes(self.tokens[n], self._kinds[n]) for n in shown)
        return data.decode(errors="replace").removeprefix(" " * self._space_first)
