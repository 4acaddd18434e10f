"""Maps a GGUF file, or all the parts of a split one."""

import enum
import itertools
import math
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..._library import UnsupportedError
from .._mapping import map_privately
from ._header import Entry, damaged, parse, truncated


class _Newer(enum.IntEnum):
    """Types that llama.cpp has and gguf 0.19 has not."""

    F8_E4M3 = 43


# Each type, with the weights and the bytes of its block.
_TYPES = {int(kind): (kind, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
_TYPES[_Newer.F8_E4M3] = _Newer.F8_E4M3, 1, 1


@dataclass(frozen=True)
class Stored:
    """A tensor. `data` is bytes of `mapping`, and has its shape but for the last axis."""

    name: str
    type: Any
    shape: tuple[int, ...]
    data: Any
    path: str
    mapping: mmap.mmap | None  # None if it was computed from other tensors.
    scale: Any = None  # A float32 factor, or one for each expert.

    def release(self, part: Any) -> None:
        """Takes some of `data` out of the process's memory, once it has been copied. A later read
        would fetch it from the file again."""
        if self.mapping is None:
            return
        start = part.ctypes.data - np.frombuffer(self.mapping, np.uint8).ctypes.data
        first, end = start + -start % mmap.PAGESIZE, start + part.nbytes
        if (length := end - end % mmap.PAGESIZE - first) > 0:
            self.mapping.madvise(mmap.MADV_DONTNEED, first, length)


@dataclass(frozen=True)
class File(os.PathLike[str]):
    """A parsed file. It can be passed as a path, so that `patch` need not parse it again."""

    path: str
    metadata: dict[str, Any]
    tensors: dict[str, Stored]

    def __fspath__(self) -> str:
        return self.path

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def section(self, prefix: str) -> dict[str, Any]:
        """The keys that start with `prefix` and a dot, with that prefix removed."""
        found = self.metadata.items()
        return {k[len(prefix) + 1 :]: value for k, value in found if k.startswith(prefix + ".")}


def _stored(path: str, mapping: mmap.mmap, name: str, entry: Entry) -> Stored:
    start, shape, number = entry
    if number not in _TYPES:
        raise UnsupportedError(
            f"gguf: {name} has the type {number}, which the installed gguf package does not know, "
            f"in {path}"
        )
    kind, block, size = _TYPES[number]
    if not shape or 0 in shape or shape[-1] % block:
        raise damaged(path, f"{name} cannot have the shape {list(shape)} in {kind.name}")
    in_bytes = (*shape[:-1], shape[-1] // block * size)
    if (end := start + math.prod(in_bytes)) > len(mapping):
        raise truncated(path, f"it has {len(mapping)} bytes, and {name} ends at {end}")
    if start % 4:
        raise damaged(path, f"{name} starts at byte {start}, which is not aligned")
    data = np.frombuffer(mapping, np.uint8, end - start, start)
    return Stored(name, kind, shape, data.reshape(in_bytes), path, mapping)


def _part(path: str) -> File:
    with open(path, "rb") as opened:
        if not os.fstat(opened.fileno()).st_size:
            raise truncated(path, "it is empty")
        mapping = map_privately(opened)
    metadata, table = parse(path, mapping)
    names = sorted(table, key=table.__getitem__)
    tensors = {name: _stored(path, mapping, name, table[name]) for name in names}
    for first, second in itertools.pairwise(names):
        if table[first].start + tensors[first].data.size > table[second].start:
            raise damaged(path, f"{first} overlaps {second}")
    return File(path, metadata, tensors)


def _joined(given: File, count: int) -> File:
    """The first part has the model's keys, and each has its own number and the tensors' count."""
    if not (found := re.fullmatch(r"(?is)(.*-)\d{5}(-of-\d{5}\.gguf)", given.path)):
        raise ValueError(
            f"gguf: {given.path} is one of {count} parts, but its name does not end as "
            f"-00001-of-{count:05}.gguf does, so the others cannot be found"
        )
    parts: list[File] = []
    tensors: dict[str, Stored] = {}
    total = given.metadata.get("split.tensors.count")
    for number in range(count):
        if not Path(path := f"{found[1]}{number + 1:05}{found[2]}").is_file():
            raise ValueError(f"gguf: part {number + 1} of {count} is missing: {path}")
        parts.append(part := given if path == given.path else _part(path))
        for key, value in {"no": number, "count": count, "tensors.count": total}.items():
            if (own := part.metadata.get(f"split.{key}")) != value:
                raise ValueError(
                    f"gguf: {path} is not part {number + 1} of this model: "
                    f"its split.{key} is {own}, not {value}"
                )
        for name in sorted(part.tensors.keys() & tensors.keys()):
            raise ValueError(f"gguf: {name} is in both {tensors[name].path} and {path}")
        tensors |= part.tensors
    if len(tensors) != total:
        raise damaged(parts[0].path, f"its parts have {len(tensors)} tensors, not {total}")
    return File(parts[0].path, parts[0].metadata, tensors)


def read(path: str | os.PathLike[str]) -> File:
    """Any part of a split file stands for the whole."""
    if isinstance(path, File):
        return path
    file = _part(os.fsdecode(path))
    return _joined(file, count) if (count := file.metadata.get("split.count", 0)) > 1 else file
