"""Takes a model's weights from a GGUF file, mapped and still quantised, and undoes what llama.cpp's
converter does to them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from .._library import UnsupportedError
from ..weights import GGUF_TYPES
from ._calls import Module, Tensor
from ._packed import Packed, replace

_ARCHITECTURES = {
    "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe",
}  # fmt: skip
_ADVICE = "Name the model itself, and give the file to --gguf."
_HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A parameter that the file may hold as two tensors.
_HALVES = {
    "gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "in_proj_qkvz": ("attn_qkv", "attn_gate"),
}


def _swapped(outer: int, inner: int, size: int = 1) -> Tensor:
    """Where each element of [outer, inner, size] lies if it is stored as [inner, outer, size]."""
    return (
        torch.arange(outer * inner * size, device="cpu")
        .view(inner, outer, size)
        .transpose(0, 1)
        .flatten()
    )


@dataclass
class _File:
    tensors: dict[str, Any]
    architecture: str
    config: Any
    names: Any
    unused: set[str]

    def name_for(self, parameter: str) -> str:
        name = parameter.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias)?", name).groups()  # type: ignore[union-attr]
        found = self.names.get_name(stem) or stem
        if found == "output" and "output.weight" not in self.tensors:
            found = "token_embd"
        return str(found + ("" if stem.endswith("A_log") else suffix or ".weight"))

    def sources(self, parameter: str) -> list[Any]:
        names = [self.name_for(parameter)]
        for fused, halves in _HALVES.items():
            if fused in parameter and names[0] not in self.tensors:
                layer = re.findall(r"layers\.(\d+)\.", parameter)[0]
                names = [f"blk.{layer}.{half}.weight" for half in halves]
        for name in names:
            if name not in self.tensors:
                raise ValueError(f"gguf: has no tensor {name} for {parameter}")
        self.unused -= set(names)
        return [self.tensors[name] for name in names]

    def row_order(self, name: str, rows: int, halves: bool) -> Tensor:
        """The stored place of each of the parameter's rows, or None if they are in order."""
        c = self.config
        if self.architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
            # The two halves of a head that the rotation pairs are interleaved.
            firsts = torch.arange(0, rows, c.head_dim, device="cpu")
            return (firsts[:, None] + _swapped(2, c.head_dim // 2)).flatten()
        if ".linear_attn." not in name:
            return None
        heads, keys = c.linear_num_key_heads, 2 * c.linear_num_key_heads * c.linear_key_head_dim
        if self.architecture == "qwen3next":  # The model interleaves q, k, v and z by key head.
            if not halves:
                return None
            parts = torch.arange(rows, device="cpu").split(
                [keys // 2] * 2 + [(rows - keys) // 2] * 2
            )
            return torch.cat([part.view(heads, -1) for part in parts], 1).flatten()
        if re.search(r"\.(norm|out_proj)\.", name):
            return None
        first = keys if re.search("in_proj_qkv|conv1d", name) else 0
        order = self.value_order(rows - first)
        return (
            None if order is None else torch.cat([torch.arange(first, device="cpu"), first + order])
        )

    def value_order(self, length: int) -> Tensor:
        """Qwen3.5's files pair value head h with key head h % Hk, and the model with h // group."""
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return None if keys == values else _swapped(keys, values // keys, length // values)

    def column_order(self, name: str, columns: int) -> Tensor:
        is_tiled = self.architecture.startswith("qwen35") and "linear_attn.out_proj" in name
        return self.value_order(columns) if is_tiled else None


def _shape(source: Any) -> list[int]:
    return [int(size) for size in source.shape[::-1]]


def _values(source: Any) -> Tensor:
    if source.tensor_type.name in _FLOATS:
        return torch.from_numpy(source.data).view(_FLOATS[source.tensor_type.name])
    try:
        return torch.from_numpy(gguf.quants.dequantize(source.data, source.tensor_type))
    except NotImplementedError as cause:
        raise UnsupportedError(f"gguf: cannot read {source.name}: {cause}") from None


def _packed(sources: list[Any], like: Tensor, rows: Tensor, columns: Tensor) -> Packed:
    first, *second = sources
    codes = torch.from_numpy(first.data.view(np.uint8))
    inner: dict[str, Tensor] = {}
    if second:
        inner["tail"] = _packed(second, like.new_empty(_shape(second[0])), None, None)
        inner["row_order"] = rows
    elif rows is not None:  # No block spans two rows. Columns cannot be moved in that way.
        codes = codes[rows]
    inner["column_order"] = None if columns is None else columns.argsort()
    return Packed(like.shape, like.dtype, GGUF_TYPES[first.tensor_type.name], codes, **inner)


def _dense(
    file: _File, name: str, sources: list[Any], like: Tensor, rows: Tensor, columns: Tensor
) -> Tensor:
    parts = [_values(source) for source in sources]
    values = (torch.cat(parts, -2) if parts[1:] else parts[0]).view(like.shape)
    values = values if rows is None else values[rows]
    values = values if columns is None else values[:, columns]
    if name.endswith("A_log"):
        values = (-values.float()).log()
    elif file.architecture in _HYBRIDS and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
        values = values.float() - 1
    return values.to(like.dtype)


def _read(path: str | os.PathLike[str]) -> Any:
    try:
        reader = gguf.GGUFReader(path, "c")  # What is written stays out of the file.
    except (ValueError, IndexError) as cause:
        raise ValueError(f"gguf: {path} is truncated or is not a GGUF file: {cause}") from None
    if reader.byte_order != "I":
        raise UnsupportedError(f"gguf: {path} is of the other byte order")
    return reader


def _entry(reader: Any, key: str) -> Any:
    return reader.fields[key].contents() if key in reader.fields else None


def _open(path: str | os.PathLike[str], config: Any) -> _File:
    expected = _ARCHITECTURES.get(config.model_type)
    if expected is None:
        raise UnsupportedError(
            f"gguf: expected a model of {', '.join(_ARCHITECTURES)}, got {config.model_type}"
        )
    reader = _read(path)
    found, parts = _entry(reader, "general.architecture"), _entry(reader, "split.count")
    if found != expected:
        raise ValueError(f"gguf: expected the architecture {expected}, got {found}")
    if (parts or 1) > 1:
        raise UnsupportedError(f"gguf: is one of {parts} parts; merge them with llama-gguf-split")
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[expected]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    # Blocks that predict further tokens follow the model's, and transformers has no use for them.
    extra = {name.split(".")[1] for name in tensors if ".nextn." in name}
    needed = {name for name in tensors if name.split(".")[1] not in extra} - {"rope_freqs.weight"}
    return _File(tensors, expected, config, names, needed)


def _by_transformers(auto: Any, path: str | os.PathLike[str], what: str) -> Any:
    try:
        return auto.from_pretrained(Path(path).parent, gguf_file=Path(path).name)
    except (ValueError, KeyError, TypeError) as cause:
        message = f"gguf: transformers reads no {what} from it ({cause!r}). {_ADVICE}"
        raise ValueError(message) from None


def _scales_rope(reader: Any, architecture: str) -> bool:
    """A factor with no type is linear scaling."""
    keys = "scaling.type", "scaling.factor", "scale_linear"
    kind, *factors = (_entry(reader, f"{architecture}.rope.{key}") for key in keys)
    by_keys = kind != "none" if kind else any(factor not in (None, 0, 1) for factor in factors)
    return by_keys or any(tensor.name == "rope_freqs.weight" for tensor in reader.tensors)


def config_of(path: str | os.PathLike[str]) -> Any:
    """transformers reads it, except for these sizes and the scaling of RoPE, which it leaves at
    their defaults."""
    reader = _read(path)
    architecture = _entry(reader, "general.architecture")
    if _scales_rope(reader, architecture):
        raise UnsupportedError(f"gguf: transformers does not read its scaling of RoPE. {_ADVICE}")
    config = _by_transformers(AutoConfig, path, "config").get_text_config()
    sizes = {
        "head_dim": "attention.key_length",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    for name, key in sizes.items():
        if size := _entry(reader, f"{architecture}.{key}"):
            setattr(config, name, size)
    return config


def tokenizer_of(path: str | os.PathLike[str]) -> Any:
    return _by_transformers(AutoTokenizer, path, "tokenizer")


def _check_shape(name: str, sources: list[Any], like: Tensor) -> None:
    shapes = [_shape(source) for source in sources]
    got = list(shapes[0])
    if shapes[1:]:
        got[-2] += shapes[1][-2]
    if [size for size in got if size != 1] != [size for size in like.shape if size != 1]:
        raise ValueError(f"gguf: expected {list(like.shape)} for {name}, got {got}")


def load(model: Module, path: str | os.PathLike[str], multiplied: set[Module]) -> dict[str, str]:
    """The matrices of the `multiplied` modules and the embedding stay quantised. Returns those that
    had to be widened, with their types. A file that is refused changes nothing."""
    if not hasattr(model, "config"):
        raise TypeError(f"model: expected a whole transformers model, got {type(model).__name__}")
    file = _open(path, model.config.get_text_config())
    made: dict[str, tuple[list[tuple[Module, str]], Tensor]] = {}
    widened = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if "visual." in name:  # A vision tower has a file of its own.
            if weight.is_meta:
                raise ValueError("gguf: has no vision tower; use the model's class for causal LM")
            continue
        owner, _, own_name = name.rpartition(".")
        module, sources = model.get_submodule(owner), file.sources(name)
        like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        _check_shape(name, sources, like)
        if sources[0].name not in made:
            kinds = {source.tensor_type.name for source in sources}
            rows = file.row_order(name, len(like), halves=len(sources) > 1)
            columns = file.column_order(name, like.shape[-1])
            takes = module in multiplied or isinstance(module, torch.nn.Embedding)
            if (
                takes
                and kinds - {*_FLOATS}
                and kinds <= {*GGUF_TYPES}
                and sources[0].data.ndim == like.ndim
            ):
                values = _packed(sources, like, rows, columns)
            else:
                values = _dense(file, name, sources, like, rows, columns)
                if kinds - {*_FLOATS}:
                    widened[name] = " and ".join(sorted(kinds))
            made[sources[0].name] = [], values if weight.is_meta else values.to(weight.device)
        made[sources[0].name][0].append((module, own_name))
    if file.unused:
        raise ValueError(f"gguf: the model has no place for {min(file.unused)}")
    for holders, values in made.values():
        replace(holders, values, getattr(*holders[0]).requires_grad)
    return widened
