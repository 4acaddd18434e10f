"""Finds and checks the safetensors files of a folder, and gives their tensors mapped or copied.

The headers are read here, since the safetensors package does not say which tensor is faulty."""

import functools
import glob
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._library import UnsupportedError
from .._calls import Tensor
from .._mapping import map_privately

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.uint8, "F8_E8M0": torch.uint8,
}  # fmt: skip
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_PIECE_BYTES = 1 << 20


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size

    @functools.cached_property
    def mapping(self) -> Tensor:
        with open(self.path, "rb") as file:
            return torch.frombuffer(map_privately(file), dtype=torch.uint8)


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor in a file. 8-bit floats are given as uint8."""

    file: _File
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.file.path}: {self.name}"

    def mapped(self) -> Tensor:
        """A small tensor is copied, since a page fault also maps its neighbours."""
        dtype = DTYPES[self.dtype]
        if self.nbytes < _PIECE_BYTES // 16 or self.start % dtype.itemsize:
            return self.read()
        return self.file.mapping[self.start : self.start + self.nbytes].view(dtype).view(self.shape)

    def _fill(self, out: Tensor, skipped_bytes: int) -> Tensor:
        with open(self.file.path, "rb") as file:
            file.seek(self.start + skipped_bytes)
            if file.readinto(out.view(-1).view(torch.uint8).numpy()) != out.nbytes:
                raise ValueError(f"{self} was truncated while it was being read")
        return out

    def read(self) -> Tensor:
        """Returns a copy. No page of the file is mapped for it, so none stays resident."""
        return self._fill(torch.empty(self.shape, dtype=DTYPES[self.dtype], device="cpu"), 0)

    def pieces(self, multiple: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yields slices of the first axis, and a copy of each."""
        row_bytes = max(self.nbytes // max(self.shape[0], 1), 1)
        step = max(_PIECE_BYTES // row_bytes // multiple, 1) * multiple
        for first in range(0, self.shape[0], step):
            shape = min(step, self.shape[0] - first), *self.shape[1:]
            piece = torch.empty(shape, dtype=DTYPES[self.dtype], device="cpu")
            yield slice(first, first + step), self._fill(piece, first * row_bytes)

    def read_into(self, out: Tensor) -> None:
        """`out` is contiguous and has this shape, but may have another dtype."""
        if out.dtype == DTYPES[self.dtype]:
            self._fill(out, 0)
        elif not self.shape:
            out.copy_(self.read())
        else:
            for rows, piece in self.pieces():
                out[rows] = piece


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as cause:
        raise ValueError(f"cannot read {path}: {cause}") from None
    if not isinstance(found, dict):
        raise ValueError(f"cannot read {path}: expected a JSON object")
    return found


def _header(file: _File) -> tuple[dict[str, Any], int]:
    with open(file.path, "rb") as stream:
        start = stream.read(8)
        if start == b"version ":
            raise ValueError(f"{file.path} is a Git LFS pointer: run git lfs pull")
        length = int.from_bytes(start, "little")
        if length > _MOST_HEADER_BYTES:
            raise ValueError(f"{file.path} is damaged, or is not a safetensors file")
        if 8 + length > file.size:
            raise ValueError(f"{file.path} is truncated within its header, at {file.size} bytes")
        try:
            header = json.loads(stream.read(length))
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        raise ValueError(f"{file.path} is damaged or unfinished: its header is not a JSON object")
    header.pop("__metadata__", None)
    return header, 8 + length


def _entry(file: _File, name: str, entry: Any, base: int) -> Stored:
    try:
        dtype, shape, (start, end) = entry["dtype"], (*entry["shape"],), entry["data_offsets"]
        is_sound = type(dtype) is str and all(
            type(number) is int and number >= 0 for number in (*shape, start, end)
        )
    except (TypeError, KeyError, ValueError):
        is_sound = False
    if not is_sound or end < start:
        raise ValueError(f"{file.path}: {name} has a damaged entry in the header")
    stored = Stored(file, name, dtype, shape, base + start, end - start)
    if dtype in DTYPES and math.prod(shape) * DTYPES[dtype].itemsize != stored.nbytes:
        raise ValueError(f"{stored} has {stored.nbytes} bytes, which is not {dtype} {[*shape]}")
    return stored


def _tensors_of(path: Path) -> dict[str, Stored]:
    file = _File(path)
    header, end = _header(file)
    tensors = {name: _entry(file, name, entry, end) for name, entry in header.items()}
    for stored in sorted(tensors.values(), key=lambda stored: (stored.start, stored.nbytes)):
        if stored.start != end:
            raise ValueError(f"{stored} does not start where the tensor before it ends")
        end += stored.nbytes
        if end > file.size:
            raise ValueError(f"{stored} is truncated: it ends at byte {end} of {file.size}")
    if end != file.size:  # As after a download that was resumed at the wrong place.
        raise ValueError(f"{path} is damaged: it has {file.size - end} bytes after its tensors")
    return tensors


def places_in(index: Path) -> dict[str, str]:
    """Returns the shard of each tensor."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(type(name) is str for name in places.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    for shard, name in {shard: name for name, shard in reversed(places.items())}.items():
        if os.path.isabs(shard) or ".." in Path(shard).parts:
            raise ValueError(f"{index} puts {name} outside the folder, in {shard}")
    return places


def _sharded(index: Path) -> dict[str, Stored]:
    places = places_in(index)
    shards: dict[str, dict[str, Stored]] = {}
    for name, shard in places.items():
        if shard not in shards:
            if not (path := index.parent / shard).is_file():
                raise ValueError(f"{path} is missing; {index.name} says that it holds {name}")
            shards[shard] = _tensors_of(path)
        if name not in shards[shard]:
            raise ValueError(f"{index.parent / shard} lacks {name}, which {index.name} puts there")
    unlisted = {name: stored for shard in shards.values() for name, stored in shard.items()}
    return unlisted | {name: shards[shard][name] for name, shard in places.items()}


def weight_patterns(folder: Path, is_quantised: bool) -> list[str]:
    """Returns the names of the files that `tensors_in` would read, given only the JSON files."""
    if (folder / _INDEX).is_file():
        return [_WHOLE, *map(glob.escape, {*places_in(folder / _INDEX).values()})]
    return ["*.safetensors" if is_quantised else _WHOLE]


def tensors_in(folder: Path, is_quantised: bool) -> dict[str, Stored] | None:
    """Returns a folder's tensors by name, from the headers, or None if it has no safetensors."""
    if (folder / _WHOLE).is_file():
        return _tensors_of(folder / _WHOLE)
    if (folder / _INDEX).is_file():
        return _sharded(folder / _INDEX)
    files = sorted(folder.glob("[!.]*.safetensors"))
    if any(re.search(r"-\d+-of-\d+\.", path.name) for path in files):
        raise ValueError(f"{folder / _INDEX} is missing, although {files[0].name} is there")
    # Quantisers such as AutoGPTQ name their one file after the scheme.
    return _tensors_of(files[0]) if len(files) == 1 and is_quantised else None


def require_known_dtype(stored: Stored) -> None:
    if stored.dtype not in DTYPES:
        raise UnsupportedError(f"{stored} has the type {stored.dtype}, which is not supported")
