"""Takes a model's weights from a GGUF file, mapped and still quantised, and undoes what llama.cpp's
converter does to them."""

import dataclasses
import itertools
import mmap
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import torch

from ..._library import UnsupportedError
from ...weights import GGUF_TYPES
from .. import _progress
from .._calls import Module, Tensor
from .._packed import Packed, replace, stored
from . import _config, _nvfp4
from ._config import ROPE_FACTORS
from ._families import FAMILIES, KIMI, NEMOTRON, NEMOTRON_MOE
from ._file import Stored, read
from ._layout import HYBRIDS, OSS, plain

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FORMATS = GGUF_TYPES | {"F8_E4M3": "fp8"}
_CORRECTION = "e_score_correction_bias"  # The only buffer that a file holds.
_PIECE = 1 << 20  # The weights that are copied at a time.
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
    path: str
    tensors: dict[str, Stored]
    architecture: str
    config: Any
    names: Any
    unused: set[str]
    tied: bool  # Whether the embedding may stand for an absent head.
    is_tiled: bool  # Whether the GDN's value heads are in llama.cpp's order.

    def name_for(self, parameter: str) -> str:
        if family := FAMILIES.get(self.architecture):
            is_tied = parameter == "lm_head.weight" and self.tied
            own = family.name_for(parameter)
            return "token_embd.weight" if is_tied and own not in self.tensors else own
        name = parameter.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        name = name.replace("_proj_bias", "_proj.bias")
        stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias)?", name).groups()  # type: ignore[union-attr]
        found = self.names.get_name(stem) or stem
        if found == "output" and self.tied and "output.weight" not in self.tensors:
            found = "token_embd"
        return str(found + ("" if stem.endswith("A_log") else suffix or ".weight"))

    def sources(self, parameter: str) -> list[Stored]:
        names = [self.name_for(parameter)]
        for fused, halves in _HALVES.items():
            if fused in parameter and names[0] not in self.tensors:
                layer = re.findall(r"layers\.(\d+)\.", parameter)[0]
                suffix = "bias" if parameter.endswith("bias") else "weight"
                names = [f"blk.{layer}.{half}.{suffix}" for half in halves]
        for name in names:
            if name not in self.tensors:
                raise ValueError(f"gguf: {self.path} has no tensor {name} for {parameter}")
        self.unused -= set(names)
        return [self.tensors[name] for name in names]

    def row_order(self, name: str, rows: int, halves: bool) -> Tensor:
        """The stored index of each of the parameter's rows, or None if they are in order."""
        c = self.config
        if self.architecture in ("llama", NEMOTRON, NEMOTRON_MOE) and re.search(
            r"\.[qk]_proj\.", name
        ):
            # The file interleaves the two halves of each head, which RoPE pairs.
            firsts = torch.arange(0, rows, c.head_dim, device="cpu")
            return (firsts[:, None] + _swapped(2, c.head_dim // 2)).flatten()
        if self.architecture == OSS and halves:  # The model alternates gate's and up's rows.
            return _swapped(rows // 2, 2)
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
        if keys == values or not self.is_tiled:
            return None
        return _swapped(keys, values // keys, length // values)

    def column_order(self, name: str, columns: int) -> Tensor:
        return self.value_order(columns) if "linear_attn.out_proj" in name else None


@dataclass
class _Parameter:
    """Where a parameter's values are. `rows` and `columns` have the stored index of each."""

    name: str
    holders: list[tuple[Module, str]]
    like: Tensor  # The one that it replaces, with the axes of the file.
    sources: list[Stored]
    rows: Tensor
    columns: Tensor
    transposed: bool  # Whether the parameter is the transpose of `like`.

    @property
    def types(self) -> set[str]:
        return {source.type.name for source in self.sources}

    @property
    def is_reordered(self) -> bool:
        return self.rows is not None or self.columns is not None


@dataclass(frozen=True)
class Plan:
    """What will be done with the weights."""

    multiplied: set[Module]  # The modules whose matrices may stay packed.
    quantises: bool  # Whether dense matrices will be quantised.
    device: Any  # Where the model will move, if anywhere.


def _values(source: Stored, data: Any) -> Tensor:
    if source.type.name in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[source.type.name])
    return torch.from_numpy(gguf.quants.dequantize(data, source.type))


def _copy_rows(p: _Parameter, out: Tensor, convert: Callable[[Stored, Any], Tensor]) -> Tensor:
    """Fills `out` a piece at a time, and each piece takes the place of its pages of the file."""
    rows = out.view(-1, out.shape[-1])
    places = torch.arange(len(rows), device="cpu")
    if p.rows is not None:  # The matrices of a stack share one order.
        places = places.view(-1, len(p.rows))[:, p.rows.argsort()].flatten()
    parts = [places]
    if p.sources[1:]:
        parts = places.view(out.shape[:-1]).split([s.shape[-2] for s in p.sources], -1)
    step = max(_PIECE // p.like.shape[-1], 1)
    for source, part in zip(p.sources, parts, strict=True):
        data, targets = source.data.reshape(part.numel(), -1), part.flatten()
        for first in range(0, len(data), step):
            piece = convert(source, data[first : first + step])
            rows.index_copy_(0, targets[first : first + step], piece.to(out.dtype))
            source.release(data[max(first - step, 0) : first + step])  # Pages span two pieces.
    return out


def _codes(p: _Parameter) -> tuple[str, Tensor, dict[str, Tensor]]:
    """Returns the format and the arrays of one source."""
    (source,) = p.sources
    codes = torch.from_numpy(source.data)

    def copy(row_bytes: int, convert: Callable[[Any], Tensor]) -> Tensor:
        out = codes.new_empty(*codes.shape[:-1], row_bytes)
        return _copy_rows(p, out, lambda _, data: convert(data))

    format, beside = _FORMATS[source.type.name], {}
    if format == "fp8":
        factors = torch.from_numpy(source.scale)[..., None, None]
        beside["scales"] = factors.expand(*source.shape[:-1], 1).contiguous()
    elif source.scale is not None:
        beside["tensor_scale"] = torch.from_numpy(source.scale)
        beside["scales"] = copy(source.shape[-1] // 16, _nvfp4.scales)
        return "nvfp4", copy(source.shape[-1] // 2, _nvfp4.codes), beside
    codes = codes if p.rows is None else copy(codes.shape[-1], torch.from_numpy)
    return format, codes, beside


def _packed(p: _Parameter) -> Packed:
    """Blocks lie within rows, so rows can be permuted, but not columns. Copying the rows once is
    cheaper than permuting each output, but two parts may differ in type."""
    inner: dict[str, Any] = {"column_order": None if p.columns is None else p.columns.argsort()}
    if p.sources[1:]:
        inner["row_order"] = p.rows
        p, tail = (dataclasses.replace(p, sources=[source], rows=None) for source in p.sources)
        format, codes, beside = _codes(tail)
        inner["tail"] = Packed(tail.sources[0].shape, p.like.dtype, format, codes, **beside)
    format, codes, beside = _codes(p)
    return Packed(p.like.shape, p.like.dtype, format, codes, **beside, **inner)


def _is_as_stored(p: _Parameter) -> bool:
    return not (p.sources[1:] or p.is_reordered) and _FLOATS.get(*p.types) == p.like.dtype


def _matrix(p: _Parameter) -> Tensor:
    if _is_as_stored(p):
        return _values(p.sources[0], p.sources[0].data).view(p.like.shape)
    if any(source.scale is not None for source in p.sources):
        return _packed(p).dense()
    columns = slice(None) if p.columns is None else p.columns
    out = torch.empty(p.like.shape, dtype=p.like.dtype, device="cpu")
    return _copy_rows(p, out, lambda source, data: _values(source, data)[:, columns])


def _is_a_matrix(name: str, like: Tensor) -> bool:
    """Experts have a vector of biases each, and Kimi's A_log has axes of size 1."""
    return bool(like.ndim > 1 and not name.endswith(("bias", "A_log")))


def _vector(p: _Parameter, architecture: str) -> Tensor:
    parts = [_values(source, source.data).view(*p.like.shape[:-1], -1) for source in p.sources]
    values = torch.cat(parts, -1) if parts[1:] else parts[0]
    values = values if p.rows is None else values[..., p.rows]
    if p.name.endswith("A_log"):
        values = (-values.float()).log()
    elif architecture in HYBRIDS and re.search(r"(?<!linear_attn\.)norm\.weight$", p.name):
        values = values.float() - 1
    return values.to(p.like.dtype)


def _stays_packed(p: _Parameter, plan: Plan) -> bool:
    """Floats are packed only if that saves joining two stacks of experts, or widening on the CPU.
    Otherwise a dtype that is not the activations' would take the slower kernels."""
    module = p.holders[0][0]
    if not (module in plan.multiplied or isinstance(module, torch.nn.Embedding)):
        return False
    if not _is_a_matrix(p.name, p.like):
        return False
    if not p.types <= {*_FORMATS} or p.sources[0].data.ndim != p.like.ndim:
        return False
    if p.types - {*_FLOATS}:
        return True
    dtypes, own = {_FLOATS[kind] for kind in p.types}, p.like.dtype
    on_cpu = not p.like.is_cuda and torch.device(plan.device or "cpu").type == "cpu"
    is_narrower = on_cpu and all(dtype.itemsize < own.itemsize for dtype in dtypes)
    is_joined = p.like.ndim == 3 and len(p.sources) > 1
    return not plan.quantises and (is_narrower or (is_joined and dtypes == {own}))


def _convolution(*parts: Tensor) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _expansion(keys: Tensor, values: Tensor) -> Tensor:
    """The file has each head's matrix for keys transposed, as decoding multiplies by it."""
    return torch.cat([keys.mT, values], 1).flatten(0, 1)


_JOINED: dict[str, tuple[tuple[str, ...], Callable[..., Tensor]]] = {
    "ssm_conv1d": (("ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"), _convolution),
    "attn_kv_b": (("attn_k_b", "attn_v_b"), _expansion),
}


def _join(tensors: dict[str, Stored], layers: int) -> None:
    """Joins, as floats, the small tensors into which Kimi Linear's files split a parameter."""
    for layer, (whole, (parts, join)) in itertools.product(range(layers), _JOINED.items()):
        name, *names = (f"blk.{layer}.{each}.weight" for each in (whole, *parts))
        if name in tensors or not all(each in tensors for each in names):
            continue
        sources = [tensors.pop(each) for each in names]
        for source in sources:
            _check_type(source)
            if source.scale is not None:
                raise UnsupportedError(f"gguf: {source.name} of {source.path} has a scale")
        try:
            values = join(*(_values(s, s.data).float().view(s.shape) for s in sources))
        except RuntimeError:
            shapes = ", ".join(f"{source.name} {list(source.shape)}" for source in sources)
            raise ValueError(f"gguf: {shapes} of {sources[0].path} do not fit together") from None
        data, kind = values.contiguous().numpy().view("u1"), gguf.GGMLQuantizationType.F32
        tensors[name] = Stored(name, kind, (*values.shape,), data, sources[0].path, None)


def _open(path: str | os.PathLike[str], whole_config: Any) -> _File:
    config = whole_config.get_text_config()
    expected = _config.architecture_of(config)
    file = plain(read(path))
    _config.check(file, config)
    for name, tensor in file.tensors.items():
        # An interrupted download into a preallocated file leaves zeros.
        if name.endswith("norm.weight") and not tensor.data.any():
            raise ValueError(f"gguf: {tensor.path} is damaged or unfinished: {name} is all zeros")
    names = None
    if expected not in FAMILIES:
        architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[expected]
        names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if expected == KIMI:
        _join(file.tensors, config.num_hidden_layers)
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (whole_config, config))
    is_tiled = file.section(expected).get("ssm.v_head_reordered", expected.startswith("qwen35"))
    unused = file.tensors.keys() - {ROPE_FACTORS}
    return _File(file.path, file.tensors, expected, config, names, unused, tied, is_tiled)


def _check_type(source: Stored) -> None:
    is_read = source.type.name in _FLOATS or source.scale is not None
    if not (is_read or hasattr(gguf.quants, source.type.name)):
        raise UnsupportedError(
            f"gguf: {source.name} has the type {source.type.name}, which is not supported, "
            f"in {source.path}"
        )


def _check_sources(file: _File, name: str, sources: list[Stored], like: Tensor) -> None:
    """Compares shapes without their axes of size 1, which files leave out."""
    shapes = [list(like.shape) for _ in sources]
    if sources[1:]:
        axis = -2 if _is_a_matrix(name, like) else -1
        c, rows = file.config, like.shape[axis]
        last = c.linear_num_value_heads * c.linear_value_head_dim if "qkvz" in name else rows // 2
        shapes[0][axis], shapes[1][axis] = rows - last, last
    if name.endswith("mixer.norm.weight"):  # It has a row for each group.
        shapes = [[file.config.n_groups, len(like) // file.config.n_groups]]
    for source, shape in zip(sources, shapes, strict=True):
        if [size for size in source.shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(
                f"gguf: expected {shape} for {name}, got {list(source.shape)} in {source.name} "
                f"of {source.path}"
            )
        _check_type(source)


def _in_other_axes(stack: Tensor) -> Tensor:
    """Transposes a stack's matrices without copying or dequantising them."""
    if type(stack) is not Packed:
        return stack.detach().mT.requires_grad_(stack.requires_grad)
    shape = stack.shape[0], stack.shape[2], stack.shape[1]
    return Packed(
        shape, stack.dtype, stack.format, transposed=not stack.transposed, **stack._inner()
    )


def _parameters(file: _File, model: Module) -> list[_Parameter]:
    """Finds and checks every parameter's tensors, without reading them."""
    found: dict[str, _Parameter] = {}
    corrections = [(n, x.float()) for n, x in model.named_buffers() if n.endswith(_CORRECTION)]
    for name, like in [*model.named_parameters(remove_duplicate=False), *corrections]:
        if "visual." in name:  # A file's vision tower is not read.
            if like.is_meta:
                raise ValueError("gguf: has no vision tower; use the model's class for causal LM")
            continue
        sources = file.sources(name)
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        transposed = like.ndim == 3 and getattr(module, "is_transposed", False)
        like = _in_other_axes(like) if transposed else like
        _check_sources(file, name, sources, like)
        if sources[0].name not in found:
            count = like.shape[1] if hasattr(module, "_apply_gate") else len(like)
            rows = file.row_order(name, count, halves=len(sources) > 1)
            columns = file.column_order(name, like.shape[-1])
            found[sources[0].name] = _Parameter(name, [], like, sources, rows, columns, transposed)
        found[sources[0].name].holders.append((module, own_name))
    if file.unused:
        spare = file.tensors[min(file.unused)]
        raise ValueError(f"gguf: the model has no place for {spare.name} of {spare.path}")
    return [*found.values()]


def _page_in(p: _Parameter, weight: Tensor) -> None:
    """Reading in order is faster than the page faults of a first token, and shows progress. An
    embedding that is no head is only read at the tokens' rows."""
    if not all(isinstance(module, torch.nn.Embedding) for module, _ in p.holders):
        for part in stored(weight):
            part.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE].max()


def load(
    model: Module, path: str | os.PathLike[str], plan: Plan, progress: bool | None
) -> dict[str, str]:
    """Loads the file's weights. The multiplied matrices and the embedding stay
    quantised if their type has a format. Returns the names and types of the quantised tensors
    that were widened to floats instead. A file that is refused changes nothing.

    Unless `progress` is None, the mapped weights are read now if they fit into memory."""
    if not hasattr(model, "config"):
        raise TypeError(f"model: expected a whole transformers model, got {type(model).__name__}")
    file = _open(path, model.config)
    parameters, weights, widened = _parameters(file, model), [], {}
    sizes = [sum(source.data.nbytes for source in p.sources) for p in parameters]
    fits = sum(sizes) < 0.8 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with _progress.bar(sum(sizes), bool(progress)) as bar:
        for p, size in zip(parameters, sizes, strict=True):
            if _stays_packed(p, plan):
                weight = _packed(p)
            else:
                is_matrix = _is_a_matrix(p.name, p.like)
                weight = _matrix(p) if is_matrix else _vector(p, file.architecture)
                if p.types - {*_FLOATS}:
                    widened[p.name] = " and ".join(sorted(p.types))
            if progress is not None and fits:
                _page_in(p, weight)
            weight = _in_other_axes(weight) if p.transposed else weight
            weights.append(weight if p.like.is_meta else weight.to(p.like.device))
            bar.update(size)
    for p, weight in zip(parameters, weights, strict=True):
        if p.name.endswith(_CORRECTION):
            setattr(*p.holders[0], weight)
        else:
            replace(p.holders, weight, p.like.requires_grad)
    return widened
