"""Reads how a folder is quantised, and refuses a scheme that no layout describes.

A scheme is a list of layouts. Which of them a matrix has, if any, shows in its tensors, so the
configs' patterns of targets and of ignored layers are not needed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._library import UnsupportedError
from .._scaled import FP8_BLOCK
from . import _layouts as layouts
from ._file import read_json
from ._layouts import Layout

Settings = dict[str, Any]
_COMPRESSED_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_FP8_SCALES = "weight_scale", "weight_scale_inv"
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2", "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq", "auto_round:gptq": "gptq", "auto_round:awq": "awq",
}  # fmt: skip


class _Refused(Exception):
    """The message names the setting."""


class _Forbidden(_Refused):
    """transformers would ignore the setting."""


class NoLayoutError(UnsupportedError):
    """The scheme is not read here, but its method's own package may read it."""


def _require(settings: Settings, key: str, *allowed: Any) -> Any:
    """Returns a setting, whose default is the first that is allowed."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise _Refused(f"{key} {value!r}")
    return value.lower() if isinstance(value, str) else value


def _forbid(settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise _Forbidden(key)


def _group(size: Any) -> int | None:
    if size != -1 and (type(size) is not int or size < 1 or size % 32):
        raise _Refused(f"group_size {size!r}")
    return None if size == -1 else size


def _block_fp8(key: str, block: Any, scale: str) -> Layout:
    if len(block) != 2 or any(type(n) is not int or n < 1 for n in block):
        raise _Refused(f"{key} {block}")
    return layouts.block_fp8(tuple(block), scale)


def _fp8(settings: Settings) -> list[Layout]:
    _require(settings, "fmt", "e4m3")
    block = settings.get("weight_block_size")
    if settings["quant_method"] == "mxfp8" or block == [1, 32]:
        return [layouts.microscaled("mxfp8", "weight", "weight_scale_inv")]
    if block is not None:
        return [_block_fp8("weight_block_size", block, "weight_scale_inv")]
    found = [layouts.eight_bits("fp8", by, n) for n in _FP8_SCALES for by in ("tensor", "channel")]
    return [*found, layouts.block_fp8((FP8_BLOCK, FP8_BLOCK), "weight_scale_inv")]


def _modelopt_layouts(algorithm: Any) -> list[Layout]:
    found = {
        "FP8": [layouts.eight_bits("fp8", "tensor")],
        "FP8_PER_CHANNEL_PER_TOKEN": [layouts.eight_bits("fp8", "channel")],
        "FP8_PB_WO": [layouts.block_fp8((FP8_BLOCK, FP8_BLOCK), name) for name in _FP8_SCALES],
        "MXFP8": [layouts.microscaled("mxfp8", "weight")],
        "NVFP4": [layouts.nvfp4("weight", "weight_scale_2")],
        "W4A16_NVFP4": [layouts.nvfp4("weight", "weight_scale_2")],
    }.get(str(algorithm).upper())
    if found is None:
        raise _Refused(f"quant_algo {algorithm!r}")
    return found


def _modelopt(settings: Settings) -> list[Layout]:
    settings = settings.get("quantization", settings)
    algorithms = [settings["quant_algo"]]
    if algorithms == ["MIXED_PRECISION"]:
        algorithms = [layer["quant_algo"] for layer in settings["quantized_layers"].values()]
    # Without an algorithm only the KV cache is quantised.
    names = (name for name in dict.fromkeys(algorithms) if name is not None)
    return [layout for name in names for layout in _modelopt_layouts(name)]


def _integers(bits: int, group: int | None, is_symmetric: bool) -> list[Layout]:
    """Whether they are packed depends on the activations' scheme and on the package's version."""
    kinds = layouts.packed_integers, layouts.unpacked_integers
    return [kind(bits, group, is_symmetric) for kind in kinds]


def _is_w8a8(groups: list[Settings]) -> bool:
    """Layouts are told apart by their tensors, so every group of int8 weights must ask for it."""

    def is_int8(scheme: Settings) -> bool:
        return (scheme.get("type") or "int").lower() == "int" and scheme.get("num_bits") in (
            8,
            None,
        )

    def has_one_scale(scheme: Settings) -> bool:
        by = (scheme.get("strategy") or "tensor").lower()
        return by in ("token", "tensor") and scheme.get("symmetric", True)

    inputs = [g.get("input_activations") for g in groups if is_int8(g["weights"])]
    return all(x and is_int8(x) and has_one_scale(x) for x in inputs)


def _compressed_group(weights: Settings, is_w8a8: bool) -> list[Layout]:
    kind, bits = _require(weights, "type", "int", "float"), _require(weights, "num_bits", 8, 4)
    size, is_symmetric = weights.get("group_size"), weights.get("symmetric", True)
    by = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if (kind, bits) == ("int", 4) and by in ("group", "channel"):
        return _integers(4, _group(size) if by == "group" else None, is_symmetric)
    if is_symmetric:
        match kind, bits, by, size:
            case "float", 4, "tensor_group", 16:
                return [layouts.nvfp4("weight_packed", "weight_global_scale")]
            case "float", 4, "group", 32:
                return [layouts.microscaled("mxfp4", "weight_packed")]
            case "float", 8, "group", 32:
                return [layouts.microscaled("mxfp8", "weight")]
            case "float", 8, "block", _:
                return [_block_fp8("block_structure", weights["block_structure"], "weight_scale")]
            case "float", 8, "tensor" | "channel", _:
                return [layouts.eight_bits("fp8", by)]
            case "int", 8, "tensor" | "channel", _:
                unpacked = layouts.eight_bits("w8a8" if is_w8a8 else "int8", by)
                return [unpacked, layouts.packed_integers(8, None, True)]
            case "int", 8, "group", _:
                return _integers(8, _group(size), True)
    raise _Refused(f"{'a' * (not is_symmetric)}symmetric {kind}{bits} weights by {by}")


def _compressed_tensors(settings: Settings) -> list[Layout]:
    if settings.get("transform_config"):
        raise _Refused("transform_config")
    # Zeros that are stored like other values need nothing.
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Refused(f"the sparsity format {sparsity!r}")
    found = []
    groups = [g for g in (settings.get("config_groups") or {}).values() if g.get("weights")]
    for group in groups:
        _require(group if group.get("format") else settings, "format", *_COMPRESSED_FORMATS)
        found += _compressed_group(group["weights"], _is_w8a8(groups))
    # Unpacked int4 has the tensors of int8, which holds the values of both.
    return sorted(found, key=lambda layout: layout.format == "int4")


def _gptq(settings: Settings) -> list[Layout]:
    _forbid(settings, "is_marlin_format", "rotation", "adapter")
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = 1 + (_require(settings, key, "gptq", "gptq_v2") == "gptq_v2")
    found = []
    for changes in None, *(settings.get("dynamic") or {}).values():  # Those of some layers.
        own = settings | (changes or {})
        bits, is_symmetric = _require(own, "bits", 4, 8), bool(own.get("sym", True))
        if bits == 8 and not is_symmetric:
            raise _Refused("8 asymmetric bits")
        permutes = bool(own.get("desc_act")) and not own.get("static_groups")
        group = _group(own.get("group_size", 128))
        needs_order = permutes and group is not None
        found.append(layouts.gptq(bits, group, version, needs_order, is_symmetric))
    return found


def _awq(settings: Settings) -> list[Layout]:
    _forbid(settings, "rotation", "adapter")
    _require(settings, "bits", 4)
    _require(settings, "zero_point", True)
    _require(settings, "version" if settings.get("version") else "format", "gemm")
    if settings.get("backend") == "llm-awq":
        raise _Refused("backend 'llm-awq'")
    return [layouts.awq(_group(settings.get("group_size", 128)))]


def _auto_round(settings: Settings) -> list[Layout]:
    """AutoRound packs as GPTQ or AWQ does. `extra_config` has the changes of some layers."""
    _forbid(settings, *(key for key in settings if re.search("rotation|hadamard|transform", key)))
    packing = _require(settings, "packing_format", *_AUTO_ROUND_PACKINGS)
    format, found = _AUTO_ROUND_PACKINGS[packing], []
    for changes in None, *(settings.get("extra_config") or {}).values():
        own = settings | (changes or {})
        if own.get("bits", 4) < 16:
            _require(own, "data_type", "int")
            own = {key: own[key] for key in ("bits", "group_size", "sym") if key in own}
            found += _awq(own) if format == "awq" else _gptq(own | {"format": format})
    return found


_METHODS: dict[str, Callable[[Settings], list[Layout]]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_mixed": _modelopt,
    "mxfp4": lambda _: [layouts.microscaled("mxfp4", "weight_blocks", "weight_scales")],
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "fbgemm_fp8": lambda _: [layouts.eight_bits("fp8", "channel")],
}


def _configured(config: Any) -> Any:
    for part in config, config.get_text_config():
        for key in "quantization_config", "compression_config":
            if (settings := getattr(part, key, None)) is not None:
                return settings
    return None


def _lacks_algorithms(settings: Any) -> bool:
    """Returns whether a config's settings may be ModelOpt's, but do not say all that is needed."""
    if not isinstance(settings, dict):
        return False
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    is_modelopt = str(settings.get("quant_method", "modelopt")).startswith("modelopt")
    return is_modelopt and ("quantized_layers" if is_mixed else "quant_algo") not in settings


def _settings(folder: Path, config: Any) -> tuple[Path, Any]:
    """ModelOpt and AutoGPTQ also describe a checkpoint in a file of their own, and in older ones
    only there."""
    settings = _configured(config)
    for name, method, is_needed in (
        ("hf_quant_config.json", "modelopt", settings is None or _lacks_algorithms(settings)),
        ("quantize_config.json", "gptq", settings is None),
    ):
        if is_needed and (path := folder / name).is_file():
            return path, {"quant_method": method} | read_json(path)
    if isinstance(settings, dict) and "quant_algo" in settings:
        settings = {"quant_method": "modelopt"} | settings
    return folder / "config.json", settings


def scheme_of(folder: Path, config: Any) -> list[Layout] | None:
    """Returns no layouts for an unquantised folder, and None for a method that is not known."""
    path, settings = _settings(folder, config)
    if settings is None:
        return []
    try:
        method = str(settings.get("quant_method")).lower()
        settings = settings | {"quant_method": method}
        if method not in _METHODS and path.name != "config.json":
            raise _Forbidden("a file of settings that transformers does not read")
        return _METHODS[method](settings) if method in _METHODS else None
    except _Refused as setting:
        kind = UnsupportedError if isinstance(setting, _Forbidden) else NoLayoutError
        raise kind(f"{path}: {method} with {setting} is not supported") from None
    except (AttributeError, KeyError, TypeError) as cause:
        raise ValueError(f"{path}: its quantisation settings are malformed: {cause!r}") from None
