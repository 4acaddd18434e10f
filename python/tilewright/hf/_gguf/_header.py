"""Parses the header of a GGUF file. `gguf.GGUFReader` makes arrays for each string, which takes
many seconds for a vocabulary, and its errors do not tell a new type from a damaged file.

Every count and length has a limit, so a damaged header costs little time and memory."""

import array
import bisect
import itertools
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._library import UnsupportedError

_SCALARS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))  # As `struct` names them.
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# A vocabulary of 250,000 tokens with its merges takes 11 MB, and is 750,000 values.
_MOST_BYTES, _MOST_VALUES, _MOST_ENTRIES = 1 << 28, 1 << 23, 1 << 17
_MOST_NAME_BYTES, _MOST_AXES = 1 << 16, 4

# The types of the keys that are read without a check of their own. Brackets mean a list.
_KEY_TYPES: dict[str, Any] = {
    r"tokenizer\.ggml\.(tokens|merges)": [str],
    r"tokenizer\.ggml\.(token_type|eos_token_ids)|\w+\.rope\.dimension_sections": [int],
    r"tokenizer\.ggml\.scores": [float],
    r"tokenizer\.(ggml\.(model|pre)|chat_template)|general\.architecture": str,
    r"\w+\.rope\.scaling\.type": str,
    r"tokenizer\.ggml\.\w+_token_id|split\.(no|count|tensors\.count)|general\.alignment": int,
    r"\w+\.(nextn_predict_layers|rope\.scaling\.original_context_length)": int,
    r"\w+\.rope\.(scale_linear|scaling\.(factor|yarn_beta_fast|yarn_beta_slow))": float,
}


def _what_else(path: str) -> str | None:
    """What a file's name says that it is, if not a whole GGUF file."""
    if re.search(r"(?i)\.gguf(\.part\d+of\d+|-split-[a-z]+)$", path):
        return "it is a piece of one; join the pieces with cat"
    if re.search(r"(?i)(\.safetensors|config\.json|\.index\.json)$", path):
        return "it is a part of a checkpoint; name its folder"
    return None


def truncated(path: str, how: str) -> ValueError:
    how = _what_else(path) or how
    return ValueError(f"gguf: {path} is truncated or is not a GGUF file: {how}")


def damaged(path: str, how: str) -> ValueError:
    return ValueError(f"gguf: {path} is damaged: {how}")


@dataclass(frozen=True, repr=False)
class Strings(Sequence[str]):
    """A list of strings as the file has it, each after its length. They are decoded when they are
    read, since as objects they would take five times the memory. Some are not UTF-8."""

    data: bytes
    starts: Sequence[int]  # Of each length, and then the end.

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[number] for number in at]
        return str(self.data[self.starts[at] + 8 : self.starts[at + 1]], "utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        data, spans = self.data, itertools.pairwise(self.starts)
        return (data[start + 8 : end].decode("utf-8", "surrogateescape") for start, end in spans)

    def places(self, text: str) -> list[int]:
        """Finds a string without decoding the others."""
        encoded = text.encode(errors="surrogateescape")
        found = re.finditer(re.escape(_LENGTH.pack(len(encoded)) + encoded), self.data)
        places = ((bisect.bisect_left(self.starts, one.start()), one.start()) for one in found)
        return [place for place, start in places if self.starts[place] == start]

    def __repr__(self) -> str:
        return repr(self[:8] + ["..."] * (len(self) > 8))


class Entry(NamedTuple):
    """A line of the tensor table."""

    start: int  # In the file.
    shape: tuple[int, ...]
    type: int


@dataclass
class _Cursor:
    path: str
    data: mmap.mmap
    at: int = 0
    values_left: int = _MOST_VALUES

    def move_to(self, end: int) -> bytes:
        if end > len(self.data):
            raise truncated(self.path, "it ends within its header")
        if end > _MOST_BYTES:
            raise damaged(self.path, f"its header is longer than {_MOST_BYTES} bytes")
        start, self.at = self.at, end
        return self.data[start:end]

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.move_to(self.at + count * struct.calcsize("<" + code))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str, what: str, most: int) -> int:
        if (count := int(self.number(code))) > most:
            raise damaged(self.path, f"it claims {count} {what}, and the limit is {most}")
        return count

    def strings(self, count: int) -> Strings:
        data, first, length_at = self.data, self.at, _LENGTH.unpack_from
        starts, size = array.array("I", [0]), 0
        try:
            for _ in range(count):
                size += 8 + length_at(data, first + size)[0]
                starts.append(size)
        except (struct.error, OverflowError):
            raise truncated(self.path, "it ends within its header") from None
        return Strings(self.move_to(first + size), starts)

    def name(self, taken: dict[str, Any]) -> str:
        at, length = self.at, self.count("Q", "bytes in a name", _MOST_NAME_BYTES)
        name = self.move_to(self.at + length).decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise damaged(self.path, f"expected a name at byte {at}, got {name[:20]!r}")
        if name in taken:
            raise damaged(self.path, f"it has {name} twice")
        return name

    def values(self, key: str, kind: int, count: int, depth: int = 0) -> Sequence[Any]:
        self.values_left -= count
        if self.values_left < 0:
            raise damaged(self.path, f"with {key} it claims more than {_MOST_VALUES} values")
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind], count)
        if kind == _STRING:
            return self.strings(count)
        if kind != _ARRAY:
            raise damaged(self.path, f"{key} has a value of the unknown type {kind}")
        if depth == _MOST_AXES or count > _MOST_ENTRIES:
            raise damaged(self.path, f"{key} has too many lists within lists")
        return [
            self.values(key, self.number("I"), self.number("Q"), depth + 1) for _ in range(count)
        ]


def _check_preamble(cursor: _Cursor) -> None:
    if cursor.move_to(4) != b"GGUF":
        cause = _what_else(cursor.path) or f"it starts with {cursor.data[:24]!r}"
        if cursor.data[:16] == b"version https://":
            cause = "it is a Git LFS pointer; run git lfs pull"
        raise ValueError(f"gguf: {cursor.path} is not a GGUF file: {cause}")
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise UnsupportedError(f"gguf: {cursor.path} is of the other byte order")
    if version not in (2, 3):
        raise UnsupportedError(f"gguf: {cursor.path} is of version {version}, not 2 or 3")


def _is_of(value: Any, kind: Any) -> bool:
    if isinstance(kind, list):  # A list's values all have one type.
        return isinstance(value, list | Strings) and all(_is_of(x, kind[0]) for x in value[:1])
    return type(value) is kind or (type(value), kind) == (int, float)


def _check_type(path: str, key: str, value: Any) -> None:
    for pattern, kind in _KEY_TYPES.items():
        if re.fullmatch(pattern, key) and not _is_of(value, kind):
            name = f"a list of {kind[0].__name__}" if isinstance(kind, list) else kind.__name__
            raise damaged(path, f"expected {name} as {key}, got {value!r:.60}")


def parse(path: str, data: mmap.mmap) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Returns the keys and the tensor table. An entry has a name, its sizes from the innermost, a
    type and an offset, which counts from the first aligned byte after the header."""
    cursor = _Cursor(path, data)
    _check_preamble(cursor)
    tensor_count = cursor.count("Q", "tensors", _MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("Q", "keys", _MOST_ENTRIES)):
        key = cursor.name(metadata)
        (metadata[key],) = cursor.values(key, cursor.number("I"), 1)
        _check_type(path, key, metadata[key])
    table: dict[str, Entry] = {}
    for _ in range(tensor_count):
        name = cursor.name(table)
        sizes = cursor.numbers("Q", cursor.count("I", f"axes for {name}", _MOST_AXES))
        kind = cursor.number("I")
        table[name] = Entry(cursor.number("Q"), tuple(reversed(sizes)), kind)
    data.madvise(mmap.MADV_DONTNEED, 0, cursor.at)  # Its values have been copied.
    alignment = metadata.get("general.alignment", 32)
    if alignment < 0 or alignment.bit_count() != 1:
        raise damaged(path, f"general.alignment is {alignment}, not a power of two")
    base = cursor.at + -cursor.at % alignment
    return metadata, {name: e._replace(start=base + e.start) for name, e in table.items()}
