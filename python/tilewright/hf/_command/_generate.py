"""`python -m tilewright generate`: loads a model, streams its text and times it."""

import argparse
import gc
import os
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from ...context import Context, as_context
from .. import _checkpoint, _load
from .._calls import Module
from .._kv_cache import q8_0_cache
from .._patch import Options, rebalance, report_of, unpatch
from .._recorded._chooser import Chooser
from .._tokenizer import Tokenizer
from ._stream import Streamer


@dataclass(frozen=True)
class _Job:
    source: _load.Source
    tokenizer: Tokenizer
    prompt: list[int]


@dataclass(frozen=True)
class _Run:
    tokens: list[int]
    first_seconds: float
    rate: float | None  # Of the tokens after the first, if there are any.

    def __str__(self) -> str:
        rate = f", then {self.rate:.1f} tokens/s" if self.rate else ""
        return f"first token in {self.first_seconds:.3f} s{rate} ({len(self.tokens)} tokens)"


def _note(text: object) -> None:
    print(text, file=sys.stderr)


def _positions(config: Any) -> int:
    """Returns the model's context length. A config that scales RoPE may state the unscaled one."""
    config = config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        trained = rope.get("original_max_position_embeddings") or length
        length = max(length, int(trained * (rope.get("factor") or 1)))
    return length if length > 0 else sys.maxsize


def _encode(config: Any, tokenizer: Tokenizer, args: argparse.Namespace) -> list[int]:
    prompt = tokenizer.encode(args.prompt, args.raw, args.think)
    if not prompt:
        raise ValueError("prompt: has no tokens")
    if len(prompt) > (positions := _positions(config)):
        raise ValueError(f"prompt: has {len(prompt)} tokens, and the model's context {positions}")
    return prompt


def _prepare(args: argparse.Namespace) -> _Job:
    """Reads everything but the weights."""
    source = _load.find(args.model, needs_weights=args.gguf is None)
    tokenizer: Tokenizer
    if source.checkpoint is None:
        from .._gguf._tokenizer import FileTokenizer

        tokenizer = FileTokenizer(source.file)
    else:
        tokenizer = _checkpoint.ModelTokenizer(source.checkpoint, source.config)
    prompt = _encode(source.config, tokenizer, args)
    if args.gguf is not None:
        from .._gguf import _config, _tokenizer

        name = _load.name_of(args.gguf)
        path = _load.gguf_path(name) if ":" in args.gguf or os.path.isdir(name) else None
        source = replace(source, file=_load.read_gguf(path or name))
        _config.check(source.file, source.config.get_text_config())
        _tokenizer.check_vocabulary(source.file, tokenizer.vocabulary, prompt)
        tokenizer.ends |= _tokenizer.ends_of(source.file)
    return _Job(source, tokenizer, prompt)


def _model(args: argparse.Namespace, job: _Job, options: Options) -> Module:
    dtype = args.dtype and getattr(torch, args.dtype)
    model = _load.make(job.source, options, dtype, progress=True)
    if max(job.prompt) >= (rows := len(model.get_input_embeddings().weight)):
        raise ValueError(
            f"prompt: has token {max(job.prompt)}, and the model only {rows}; "
            "is the tokenizer another model's?"
        )
    # The model's own generation config may ask for beams or penalties, which the options do not.
    ends = sorted(job.tokenizer.ends) or None
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=ends, pad_token_id=0)
    return model


def _chooser(args: argparse.Namespace, context: Context) -> Chooser:
    names = "temperature", "top_k", "top_p", "min_p", "seed"
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    return Chooser(given, context)


def _continue(
    model: Module,
    prompt: list[int],
    most: int,
    chooser: Chooser,
    cache_type: str | None,
    streamer: Any = None,
) -> list[int]:
    """Generates up to `most` tokens. The last one needs no position, since it is not fed back."""
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(most, _positions(model.config) - len(prompt) + 1),
        logits_processor=LogitsProcessorList([chooser]),
        streamer=streamer,
        **{"past_key_values": q8_0_cache(model)} if cache_type else {},
    )
    return list(out[0, len(prompt) :].tolist())


def _run(model: Module, job: _Job, args: argparse.Namespace, chooser: Chooser) -> _Run:
    # A short warm-up pages in mapped weights, starts the threads and counts the experts' use.
    _continue(model, job.prompt[:8], 2, chooser, args.cache_type)
    rebalance(model)
    gc.collect()  # Loading leaves a full collection due, which would stall a timed token.
    streamer = Streamer(job.tokenizer, job.prompt if args.raw else [])
    tokens = _continue(model, job.prompt, args.max_new_tokens, chooser, args.cache_type, streamer)
    if tokens[-1] not in job.tokenizer.ends:
        full = len(tokens) < args.max_new_tokens
        limit = "the end of the model's context" if full else f"--max-new-tokens {len(tokens)}"
        _note(f"The text is cut off by {limit}.")
    start, first, *later = streamer.times
    rate = len(later) / (later[-1] - first) if later else None
    return _Run(tokens, first - start, rate)


def _comparison(ours: _Run, stock: _Run) -> str:
    pairs = enumerate(zip(ours.tokens, stock.tokens, strict=False), 1)
    parting = next((number for number, (a, b) in pairs if a != b), None)
    text = f"the texts part at token {parting}" if parting else "the texts are the same"
    later = f", {ours.rate / stock.rate:.2f}x after it" if ours.rate and stock.rate else ""
    return f"{stock.first_seconds / ours.first_seconds:.2f}x to the first token{later}; {text}"


def generate(args: argparse.Namespace) -> None:
    """Prints the text to the standard output, and everything else to the standard error."""
    as_context(args.device)  # A device that is wrong or absent is refused before any download.
    where = {"near": args.device} if args.nodes == "near" else {"nodes": args.nodes}
    context = Context(threads=args.threads, round_activations=args.round_activations, **where)
    torch.set_num_threads(context.info.threads)
    budget, chooser = args.expert_budget, _chooser(args, context)
    job = _prepare(args)

    model = _model(args, job, Options(args.weights, args.device, budget, context))
    _note(report := report_of(model))
    _note(f"{len(job.prompt)} prompt tokens, {model.dtype}, {context}")
    ours = _run(model, job, args, chooser)
    if report.declined and not report.no_program:
        _note(report.decode_steps())
    _note(f"Tilewright: {ours}")
    if not args.compare:
        return

    del model
    gc.collect()
    model = _model(args, job, Options())
    unpatch(model)
    args.cache_type = None
    stock = _run(model.to(args.device if budget is None else "cpu"), job, args, chooser)
    _note(f"transformers on {model.device}: {stock}")
    _note(f"Speed-up: {_comparison(ours, stock)}")
