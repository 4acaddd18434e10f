"""Makes a patched model, and its tokenizer, from a GGUF file, a folder or the Hugging Face Hub."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from ..context import Context
from . import _checkpoint, _hub, _patch
from ._calls import DTYPES, Module
from ._packed import EightBits
from ._safetensors import _folder


@dataclass(frozen=True)
class Source:
    """A model whose config has been read, but none of its weights."""

    config: Any
    checkpoint: str | None  # The folder or the name on the Hub, unless a GGUF file stands alone.
    file: Any  # The GGUF file with the weights, if there is one.


def read_gguf(path: str) -> Any:
    from ._gguf import _file

    if not Path(path).is_file():
        raise ValueError(
            f"{path} is not a file" if os.path.exists(path) else f"there is no file {path}"
        )
    return _file.read(path)


def gguf_path(name: str) -> str | None:
    """A file is read as GGUF whatever its name, since Ollama's have no suffix."""
    if name and Path(name).is_dir():
        return _hub.gguf_in(Path(name))
    is_local = name.startswith((".", "/")) or not name
    if os.path.exists(name) or (name.lower().endswith(".gguf") and (is_local or ":" not in name)):
        return name
    return None if is_local else _hub.gguf_of(name)


def name_of(name_or_path: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(os.fsdecode(name_or_path))
    return name if os.path.exists(name) else _hub.without_host(name)


def find(name_or_path: str | os.PathLike[str], needs_weights: bool = True) -> Source:
    name = name_of(name_or_path)
    is_described = not needs_weights and os.path.exists(os.path.join(name, "config.json"))
    if is_described or (path := gguf_path(name)) is None:
        return Source(_checkpoint.config_of(name), name, None)
    from ._gguf import _config

    file = read_gguf(path)
    return Source(_config.config_of(file), None, file)


def _without_weights(source: Source, dtype: Any) -> Module:
    from ._gguf._tokenizer import generation_tokens

    config = copy.deepcopy(source.config.get_text_config())
    config.tie_word_embeddings |= getattr(source.config, "tie_word_embeddings", False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype or torch.bfloat16)
    with torch.device("cpu"):  # RoPE's frequencies are the only buffers that files lack.
        if hasattr(model.model, "rotary_emb"):
            model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.generation_config = GenerationConfig(**generation_tokens(source.file, config.vocab_size))
    return model


def make(source: Source, options: _patch.Options, dtype: Any, progress: bool) -> Module:
    widened: dict[str, str] = {}
    if source.file is None:
        assert source.checkpoint is not None
        name, config = source.checkpoint, source.config
        generation_config = _checkpoint.generation_config_of(name, config)
        model, widened = _folder.load(name, config, dtype=dtype, progress=progress)
        model.generation_config = generation_config
    else:
        model = _without_weights(source, dtype)
    report = _patch.apply(model.eval().requires_grad_(False), options, source.file, progress)
    report.widened |= widened
    return model


def load(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    weights: EightBits | None = None,
    device: str | torch.device | None = None,
    expert_budget: int | None = None,
    context: Context | None = None,
    progress: bool = True,
) -> Module:
    """Returns a patched causal language model, ready for inference. Quantised weights stay
    quantised, and those of a GGUF file stay mapped. `report_of` says what was patched.

    Args:
        name_or_path: A GGUF file or any part of a split one, a model's folder, a name on the
            Hugging Face Hub, or `repo:QUANT` for a GGUF file there, such as `owner/name:Q4_K_M`.
        dtype: That of the activations. The default is the checkpoint's, or with GGUF bfloat16.
        weights, device, expert_budget, context: As for `patch`.
        progress: Shows a bar on the standard error if reading the weights takes long.
    """
    options = _patch.Options(weights, device, expert_budget, context)
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (None, *DTYPES):
        raise ValueError(f"dtype: expected float32, float16 or bfloat16, got {dtype!r}")
    return make(find(name_or_path), options, chosen, progress)


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Any:
    """Returns the transformers tokenizer, with its chat template, of what `load` takes. That of a
    GGUF file gives llama.cpp's tokens."""
    source = find(name_or_path)
    if source.checkpoint is not None:
        return _checkpoint.ModelTokenizer(source.checkpoint, source.config).own
    from ._gguf._pretrained import GGUFTokenizer

    return GGUFTokenizer(source.file)
