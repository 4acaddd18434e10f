"""Loads a checkpoint from a folder or the Hub with transformers, and refuses a faulty one.
transformers itself only warns of an unknown quantisation format, or of a missing tensor, which it
fills with random values."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from .._library import UnsupportedError
from ._calls import Module
from ._tokenizer import named_ends, render_chat

_WIDENED = ("fp8", "mxfp4")  # transformers dequantises these by itself.
# A folder may hold other text files, which need not be well formed.
_TEXT_FILES = re.compile(
    r"(config|generation_config|tokenizer\w*|vocab|special_tokens_map|added_tokens|\w.*index)\.json"
    r"|chat_template\.jinja|merges\.txt"
)


def _unreadable(name: str) -> str | None:
    """Returns which of a folder's text files cannot be parsed and why, or None."""
    for path in sorted(Path(name).glob("*")):
        try:
            if _TEXT_FILES.fullmatch(path.name):
                text = path.read_text(encoding="utf-8")
                if path.suffix == ".json":
                    json.loads(text)
        except (ValueError, OSError) as cause:
            return f"{path}: {cause}"
    return None


@contextlib.contextmanager
def _reading(what: str, name: str) -> Iterator[None]:
    """Turns the parsers' many kinds of error into a ValueError that names the file."""
    try:
        yield
    except SafetensorError as cause:
        raise ValueError(f"the weights of {name} are damaged: {cause}") from None
    except MemoryError:
        raise
    except Exception as cause:
        plain = isinstance(cause, OSError | ValueError | RuntimeError | ImportError)
        why = str(cause) if plain else repr(cause)
        raise ValueError(f"cannot read the {what} of {name}: {_unreadable(name) or why}") from cause


def config_of(name: str) -> Any:
    folder = Path(name)
    if name.startswith((".", "/")) and not folder.is_dir():  # Such a name cannot be on the Hub.
        raise ValueError(f"there is no folder {name}")
    if name and folder.is_dir() and not (folder / "config.json").exists():
        files = sorted(folder.glob("*.[gG][gG][uU][fF]"))
        raise ValueError(
            f"{name} has no config.json" + (f"; name a file, as {files[0]}" if files else "")
        )
    with _reading("config", name):
        config = AutoConfig.from_pretrained(name)
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    # transformers would run BERT, or BART's decoder alone, as a causal language model.
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or [])
    if not known or masked or config.is_encoder_decoder:
        raise UnsupportedError(f"{name} is not a causal language model, but a {config.model_type}")
    return config


def _configured_ends(name: str, config: Any) -> set[int]:
    """Returns the end-of-sequence tokens in the configs. The generation config is read here,
    because transformers ignores one that it cannot parse."""
    listed = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config())]
    try:
        path = cached_file(name, "generation_config.json")
    except OSError:
        path = None
    if path:
        with _reading("generation config", name):
            listed.append(json.loads(Path(path).read_bytes()).get("eos_token_id"))
    ends = [end for part in listed if part is not None for end in np.ravel(part).tolist()]
    if not all(isinstance(end, int) for end in ends):
        raise ValueError(
            f"expected whole numbers as the eos_token_id of {name}, got {listed[-1]!r}"
        )
    return set(ends)


class ModelTokenizer:
    def __init__(self, name: str, config: Any) -> None:
        with _reading("tokenizer", name):
            own = self.own = AutoTokenizer.from_pretrained(name)
            own("a", verbose=False)  # Some settings are first read here.
        self.vocabulary: dict[str, int] = own.get_vocab()
        if not self.vocabulary.keys() - {*own.get_added_vocab(), *own.all_special_tokens, "▁"}:
            raise ValueError("prompt: has no tokens; are the model's tokenizer files missing?")
        self.ends = named_ends(self.vocabulary) | _configured_ends(name, config)
        self.ends |= {own.eos_token_id} - {None}

    def encode(self, text: str, raw: bool, thinks: bool | None = None) -> list[int]:
        if chat := bool(self.own.chat_template and not raw):
            text = render_chat(
                self.own.get_chat_template(), text, self.own.special_tokens_map, thinks
            )
        return list(self.own(text, add_special_tokens=not chat, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(
            self.own.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )


def _check_fp8(name: str, block: list[int] | None) -> None:
    """Refuses FP8 weights that transformers would dequantise wrongly. It takes a missing scale for
    1, and divides a matrix evenly among its scales whatever the block size."""
    shapes, quantised = {}, []
    with _reading("weights", name):
        pattern = "model*.safetensors"
        folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=pattern)
        for path in Path(folder).glob(pattern):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    shapes[key] = file.get_slice(key).get_shape()
                    quantised += [key] * file.get_slice(key).get_dtype().startswith("F8_E4M3")
    for key in quantised:
        if (grid := shapes.get(f"{key}_scale_inv")) is None:
            raise UnsupportedError(f"the fp8 weights of {name} have no {key}_scale_inv")
        sizes = zip(shapes[key][-2:], grid[-2:], block or [], strict=False)
        if any(count > 1 and count * side != size for size, count, side in sizes):
            raise UnsupportedError(
                f"fp8 blocks of {block} do not divide {key}, of {shapes[key]}, into its {grid} "
                "scales, which is not supported"
            )


def _check_format(name: str, format: dict[str, Any]) -> None:
    method = format.get("quant_method")
    if not method or not AutoHfQuantizer.supports_quant_method(format):
        raise UnsupportedError(
            f"the weights of {name} are quantised by {method or 'an unnamed method'}, "
            "which is not supported; take the unquantised model, or a GGUF file"
        )
    if method in ("fp8", "mxfp8"):
        _check_fp8(name, format.get("weight_block_size"))


def _matters(model: Module, key: str) -> bool:
    """Returns whether the output depends on a tensor that the model has no place for. A bias or a
    scale beside a weight matters, and so does a weight among the layers. Old masks, vision towers,
    multi-token prediction layers and activation scales do not."""
    config = model.config.get_text_config()
    # Some checkpoints, such as GPT-2's, name their tensors from the base model.
    modules = dict(model.base_model.named_modules()) | dict(model.named_modules())
    owner, _, own_name = key.rpartition(".")
    if hasattr(modules.get(owner), "weight"):
        return own_name not in ("input_scale", "k_scale", "v_scale")
    found = re.fullmatch(r"(.*?)\.(\d+)\..*weight", key)
    if not found or found[1] not in modules:
        return False
    further = int(found[2]) - len(modules[found[1]])
    return further not in range(getattr(config, "num_nextn_predict_layers", None) or 0)


def _first_of(keys: list[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if keys[1:] else "")


def load(name: str, config: Any, dtype: Any) -> Module:
    """Loads the model. Quantised weights are made dense where transformers can do that, even if
    there is a GPU. For its other quantisation methods, transformers names the package that it
    needs."""
    config, what = copy.deepcopy(config), "weights"
    for part in (config, config.get_text_config()):
        if (format := getattr(part, "quantization_config", None)) is not None:
            _check_format(name, format)
            what = f"{format['quant_method']} weights"
            if format["quant_method"] in _WIDENED:
                format["dequantize"] = True
    with _reading(what, name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            generation_config=GenerationConfig(),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if missing := list(report["missing_keys"]):
        raise ValueError(f"the weights of {name} lack {_first_of(missing)}")
    for key, got, expected in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"expected {list(expected)} for {key} by the config of {name}, got {list(got)}"
        )
    if unused := [key for key in report["unexpected_keys"] if _matters(model, key)]:
        raise ValueError(f"the config of {name} has no place for {_first_of(unused)}")
    return model
