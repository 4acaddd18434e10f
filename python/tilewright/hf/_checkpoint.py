"""Loads a checkpoint from a folder or the Hub with transformers, and refuses a faulty one.
transformers itself only warns of an unknown quantisation format, or of a missing tensor, which it
fills with random values."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from .._library import UnsupportedError
from ._calls import Module
from ._tokenizer import named_ends, render_chat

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
def reading(what: str, name: str) -> Iterator[None]:
    """Turns the parsers' many kinds of error into a ValueError that names the file."""
    try:
        yield
    except SafetensorError as cause:
        raise ValueError(f"the weights of {name} are damaged: {cause}") from None
    except MemoryError:
        raise
    except Exception as cause:
        plain = isinstance(cause, OSError | ValueError | RuntimeError | ImportError)
        why = str(cause) if plain else " ".join(f"{type(cause).__name__}: {cause}".split())
        raise ValueError(f"cannot read the {what} of {name}: {_unreadable(name) or why}") from cause


def config_of(name: str) -> Any:
    folder = Path(name)
    if name.startswith((".", "/")) and not folder.is_dir():  # Such a name cannot be on the Hub.
        raise ValueError(f"there is no folder {name}")
    if name and folder.is_dir() and not (folder / "config.json").exists():
        files = sorted(folder.glob("[!.]*.[gG][gG][uU][fF]"))
        raise ValueError(
            f"{name} has no config.json" + (f"; name a file, as {files[0]}" if files else "")
        )
    with reading("config", name):
        config = AutoConfig.from_pretrained(name)
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    # transformers would run BERT, or BART's decoder alone, as a causal language model.
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or [])
    if not known or masked or config.is_encoder_decoder:
        raise UnsupportedError(f"{name} is not a causal language model, but a {config.model_type}")
    return config


def _generation_settings(name: str) -> dict[str, Any]:
    """They are read here, because transformers ignores a file that it cannot parse."""
    try:
        path = cached_file(name, "generation_config.json")
    except OSError:
        return {}
    with reading("generation config", name):
        return dict(json.loads(Path(path).read_bytes()))


def generation_config_of(name: str, config: Any) -> Any:
    settings = _generation_settings(name)
    with reading("generation config", name):
        if settings:
            return GenerationConfig.from_dict(settings)
        return GenerationConfig.from_model_config(config)


def _configured_ends(name: str, config: Any) -> set[int]:
    """Returns the end-of-sequence tokens in the configs."""
    listed = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config())]
    listed.append(_generation_settings(name).get("eos_token_id"))
    ends = [end for part in listed if part is not None for end in np.ravel(part).tolist()]
    if not all(isinstance(end, int) for end in ends):
        raise ValueError(
            f"expected whole numbers as the eos_token_id of {name}, got {listed[-1]!r}"
        )
    return set(ends)


class ModelTokenizer:
    def __init__(self, name: str, config: Any) -> None:
        with reading("tokenizer", name):
            own = self.own = AutoTokenizer.from_pretrained(name)
            own("a", verbose=False)  # Some settings are first read here.
        self.vocabulary: Mapping[str, int] = own.get_vocab()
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


def _check_format(name: str, format: dict[str, Any]) -> None:
    method = format.get("quant_method")
    if not method or not AutoHfQuantizer.supports_quant_method(format):
        raise UnsupportedError(
            f"the weights of {name} are quantised by {method or 'an unnamed method'}, "
            "which is not supported; take the unquantised model, or a GGUF file"
        )


def modules_of(model: Module) -> dict[str, Module]:
    """Some checkpoints, such as GPT-2's, name their tensors from the base model."""
    return dict(model.base_model.named_modules()) | dict(model.named_modules())


def matters(modules: dict[str, Module], key: str) -> bool:
    """Returns whether the output depends on a tensor that the model has no place for. A bias or a
    scale beside a weight matters, and so does a weight among the layers. Old masks, vision towers,
    multi-token prediction layers and activation scales do not."""
    config = modules[""].config.get_text_config()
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
    """Loads the model. If it is quantised, transformers names any package that it needs."""
    config, what = copy.deepcopy(config), "weights"
    for part in (config, config.get_text_config()):
        if (format := getattr(part, "quantization_config", None)) is not None:
            _check_format(name, format)
            what = f"{format['quant_method']} weights"
    with reading(what, name):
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
    modules = modules_of(model)
    if unused := [key for key in report["unexpected_keys"] if matters(modules, key)]:
        raise ValueError(f"the config of {name} has no place for {_first_of(unused)}")
    return model
