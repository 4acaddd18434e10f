"""The model families whose decode steps and prompts are recorded as programs.

A program replaces the code of a whole model, so that code must be exactly what the program was
tested against. It is recognised by a digest of its syntax trees, which leaves out comments,
docstrings, annotations and decorators."""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._layers._gdn import without_kernel_module


@dataclass(frozen=True)
class Family:
    prefix: str  # Of its classes' names.
    digests: str  # One for each form that its code has in the supported versions of transformers.
    qk_norm: bool = False
    gated: bool = False  # q_proj also gives each head's output gate.
    sections: bool = False  # RoPE takes interleaved sections of three positions.
    text: str = ""  # What the names of the base model and its RoPE have after the prefix.


FAMILIES = {
    "llama": Family("Llama", "45dcea72 29e7e5fe 8fe698a3 293f7d99 b42f8c08"),
    "qwen2": Family("Qwen2", "0aad3dc7 04a7f178 746a5f2b ea423c8a 0b025c79"),
    "qwen3": Family("Qwen3", "77e79fce e9801343 8b98e802 3934dbfe a2182fad", qk_norm=True),
    "qwen3_moe": Family(
        "Qwen3Moe", "c958e7d4 172d983a 0553b371 a7d35df1 de6ceea9 8272ffe5", qk_norm=True
    ),
    "qwen3_next": Family(
        "Qwen3Next",
        "af520078 b07e2b47 888a1891 a7c201ea 111a167a cb49ecaa",
        qk_norm=True,
        gated=True,
    ),
    "qwen3_5": Family(
        "Qwen3_5",
        "8e6ab4f4 622d1366 819c9db2 15ad76d2 af3627d3 5441d77c",
        qk_norm=True,
        gated=True,
        sections=True,
        text="Text",
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5Moe",
        "59da95e4 01203309 45b38ca7 c31b20e6 ce40db70 7521dc61 7d665798",
        qk_norm=True,
        gated=True,
        sections=True,
        text="Text",
    ),
}
_OWN_PACKAGES = ("transformers.", "kernels.", "torch.")
_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": f for name, f in FAMILIES.items()}


class Code:
    """A family's classes, as the installed transformers defines them."""

    def __init__(self, family: Family, module: Any) -> None:
        def named(ending: str) -> Any:
            return getattr(module, family.prefix + ending, None)

        self.family = family
        self.causal_lm, self.base = named("ForCausalLM"), named(family.text + "Model")
        self.layer, self.attention = named("DecoderLayer"), named("Attention")
        self.rotary, self.block = named(family.text + "RotaryEmbedding"), named("SparseMoeBlock")
        classes = self.causal_lm, self.base, self.layer, self.attention, self.rotary, self.block
        self._places = [(kind, "forward") for kind in classes]
        self._places += [(self.rotary, "recomposition_frequencies")]
        self._places += [(module, "apply_rotary_pos_emb"), (module, "rotate_half")]
        # These change too often for a digest, but must at least be transformers' and torch's own.
        self._helpers = [(module, "create_causal_mask"), (torch.nn.Embedding, "forward")]
        self._helpers += [(DynamicCache, "update"), (DynamicLayer, "update")]

    def functions(self) -> list[Any]:
        """Returns the functions that a program stands for, beside those of the layers' rules."""
        return [getattr(owner, name, None) for owner, name in self._places + self._helpers]

    def digest(self) -> str | None:
        helpers = len(self._helpers)
        return digest_of_functions([*filter(None, self.functions())], helpers)

    def is_known(self) -> bool:
        return self.digest() in self.family.digests.split()


@functools.cache
def code_of(kind: type) -> Code | None:
    """Returns the code of the family whose causal LM or base model is exactly this class."""
    if family := _BY_MODULE.get(kind.__module__):
        code = Code(family, sys.modules[kind.__module__])
        return code if kind in (code.causal_lm, code.base) else None
    return None


def has_vision_tower(kind: type) -> bool:
    """Returns whether this is a family's model that generates from images and text."""
    return kind.__module__ in _BY_MODULE and kind.__name__.endswith("ForConditionalGeneration")


def digest_of_functions(functions: Sequence[Any], left_out: int = 0) -> str | None:
    """Returns None if a function has no source, or is replaced or wrapped. The last `left_out` of
    them are checked for that, but are no part of the digest."""
    try:
        inner = [*map(_unwrapped, functions)]
        if any(map(_is_foreign, inner)):
            return None
        return digest_of(_definition(f.__code__) for f in inner[: len(inner) - left_out])
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None


def _is_foreign(function: Any) -> bool:
    return not function.__globals__["__name__"].startswith(_OWN_PACKAGES)


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(without_kernel_module(function), stop=_is_foreign)


@functools.cache
def _definition(code: CodeType) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]


def _words(node: Any) -> Iterator[str]:
    """Spells a tree out. Unlike `ast.dump`, this is the same in every version of Python."""
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in ("annotation", "returns", "decorator_list") and value not in (None, []):
                yield name
                yield from _words(value)
        yield "end"


def digest_of(definitions: Iterable[Any]) -> str:
    return hashlib.sha256(" ".join(_words([*definitions])).encode()).hexdigest()[:8]
