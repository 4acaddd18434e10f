"""Brings the layouts in which converters write a model to one: the text model alone, with a tensor
for each projection. A fused tensor joins rows after any reordering, so its parts are slices."""

import re
from dataclasses import replace

import numpy as np

from ..._library import UnsupportedError
from ._file import File, Stored

HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
OSS = "gpt-oss"
_OTHER_MODELS = ("v.", "mm.", "mtp.")  # Ollama's vision tower and multi-token prediction.
_UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")


def _check_kind(file: File) -> None:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"gguf: expected a model, got general.type {kind} in {file.path}")
    if file.section("prism.hadamard"):
        raise UnsupportedError(
            f"gguf: the matrices of {file.path} expect inputs rotated by a Hadamard transform "
            "(prism.hadamard.*), which is not supported"
        )


def _parts(file: File, block: str, kind: str, fused: Stored) -> dict[str, int] | None:
    """Returns the rows of each part of a fused tensor. The projection that follows tells how many
    of them are values or queries."""

    def inputs(name: str) -> int:
        if (found := file.tensors.get(f"{block}{name}.weight")) is None:
            raise ValueError(f"gguf: {file.path} has no tensor {block}{name}.weight")
        return found.shape[-1]

    rows = fused.shape[0]
    if kind == "attn_qkv_gate":
        return {"attn_qkv": rows - inputs("ssm_out"), "attn_gate": inputs("ssm_out")}
    if kind == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
    is_gdn = any(f"{block}{name}.weight" in file.tensors for name in ("ssm_conv1d", "ssm_out"))
    if kind == "attn_qkv" and not is_gdn:
        queries = inputs("attn_output") * (2 if file.architecture in HYBRIDS else 1)  # With gates.
        return {"attn_q": queries} | dict.fromkeys(["attn_k", "attn_v"], (rows - queries) // 2)
    return None


def _split(file: File, name: str, tensor: Stored) -> dict[str, Stored]:
    if name.endswith(".ssm_dt"):  # As Ollama names it.
        return {f"{name}.bias": tensor}
    found = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)", name)
    if not found or not (parts := _parts(file, found[1], found[2], tensor)):
        return {name: tensor}
    rows, is_bias = tensor.shape[0], found[3] == ".bias"
    fits = min(parts.values()) > 0 and sum(parts.values()) == rows
    if not fits or len(tensor.shape) != 2 - is_bias or tensor.data.size % rows:
        raise ValueError(
            f"gguf: {name} of {tensor.path} has the shape {list(tensor.shape)}, "
            f"so it cannot be {', '.join(parts)}"
        )
    slices, first, step = {}, 0, len(tensor.data) // rows
    for part, count in parts.items():
        slices[found[1] + part + found[3]] = replace(
            tensor,
            name=f"the {part} of {name}",
            shape=(count, *tensor.shape[1:]),
            data=tensor.data[first * step : (first + count) * step],
        )
        first += count
    return slices


def _text_model(file: File) -> list[str]:
    """Multi-token prediction layers follow the model's own, and transformers does not use them."""
    keys = file.section(file.architecture)
    drafts = {name.partition("nextn.")[0] for name in file.tensors if ".nextn." in name}
    if isinstance(blocks := keys.get("block_count"), int):
        further = min(keys.get("nextn_predict_layers", 0), len(file.tensors))
        drafts |= {f"blk.{block}." for block in range(blocks - further, blocks)}
    return [name for name in file.tensors if not name.startswith((*_OTHER_MODELS, *drafts))]


def _take_scales(tensors: dict[str, Stored]) -> None:
    """Moves each NVFP4 or FP8 matrix's factor into it. Activations and caches are not quantised, so
    their scales are dropped."""
    for name in [name for name in tensors if name.endswith(_UNUSED_SCALES)]:
        del tensors[name]
    for name, weight in [*tensors.items()]:
        if weight.type.name not in ("NVFP4", "F8_E4M3") or len(weight.shape) < 2:
            continue
        experts = weight.shape[:-2]
        if scale := tensors.pop(f"{name[:-7]}.scale", None):
            if scale.type.name != "F32" or scale.shape != (experts or (1,)):
                raise ValueError(
                    f"gguf: expected F32 of {list(experts or (1,))} as {scale.name} of "
                    f"{scale.path}, got {scale.type.name} of {list(scale.shape)}"
                )
            tensors[name] = replace(weight, scale=scale.data.view("f4").reshape(experts))
        elif weight.type.name == "F8_E4M3":  # The converter leaves out a factor of 1.
            tensors[name] = replace(weight, scale=np.ones(experts, np.float32))


def plain(file: File) -> File:
    _check_kind(file)
    tensors: dict[str, Stored] = {}
    _take_scales(stored := {name: file.tensors[name] for name in _text_model(file)})
    for stored_name, tensor in stored.items():
        for name, part in _split(file, stored_name, tensor).items():
            if name in tensors:
                raise ValueError(f"gguf: {file.path} has both {tensors[name].name} and {part.name}")
            tensors[name] = part
    return replace(file, tensors=tensors)
