"""`python -m tilewright generate`: loads a model, streams its greedy text and times it."""

import argparse
import copy
import gc
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer

from ..context import Context
from . import patch, rebalance, unpatch
from ._calls import Module, Tensor


class _TimedStreamer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # Of the prompt, and then of each token.

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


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


def _config_and_tokenizer(model: str) -> tuple[Any, Any]:
    if model.endswith(".gguf"):
        from ._gguf import config_of, tokenizer_of

        return config_of(model), tokenizer_of(model)
    if model.startswith((".", "/")) and not Path(model).is_dir():  # No name on the Hub starts so.
        raise ValueError(f"there is no folder {model}")
    return AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)


def _load(args: argparse.Namespace, config: Any) -> Module:
    """With a GGUF file the weights are left for `patch` to fill in."""
    dtype = args.dtype and getattr(torch, args.dtype)
    if args.gguf is None:
        try:
            return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype or "auto")
        except SafetensorError as cause:
            raise ValueError(f"the weights of {args.model} are damaged: {cause}") from None
    from accelerate import init_empty_weights

    config = copy.deepcopy(config.get_text_config())
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(config, dtype=dtype or torch.bfloat16).eval()


def _run(model: Module, tokenizer: Any, prompt: Any, most: int) -> _Run:
    prompt = prompt.to(model.device)
    # A model from a config alone does not know the token that ends a chat's turn.
    ends = [tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id).tolist()]
    ends = [token for token in ends if token is not None]
    options = {
        "do_sample": False,
        "eos_token_id": ends or None,
        "pad_token_id": tokenizer.eos_token_id,
    }
    # Two tokens bring in mapped weights, start the threads and show which experts are used.
    model.generate(
        **{name: part[:, :8] for name, part in prompt.items()}, max_new_tokens=2, **options
    )
    rebalance(model)
    streamer = _TimedStreamer(tokenizer)
    out = model.generate(**prompt, max_new_tokens=most, streamer=streamer, **options)
    start, first, *later = streamer.times
    rate = len(later) / (later[-1] - first) if later else None
    return _Run(out[0, prompt["input_ids"].shape[1] :].tolist(), first - start, rate)


def _comparison(ours: _Run, stock: _Run) -> str:
    pairs = enumerate(zip(ours.tokens, stock.tokens, strict=False), 1)
    parting = next((number for number, (a, b) in pairs if a != b), None)
    text = f"the texts part at token {parting}" if parting else "the texts are the same"
    later = f", {ours.rate / stock.rate:.2f}x after it" if ours.rate and stock.rate else ""
    return f"{stock.first_seconds / ours.first_seconds:.2f}x to the first token{later}; {text}"


def _encode(tokenizer: Any, text: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        prompt = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    else:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    if not prompt["input_ids"].numel():
        hint = "; are the model's tokenizer files missing?" if text.strip() else ""
        raise ValueError(f"prompt: has no tokens{hint}")
    return prompt


def generate(args: argparse.Namespace) -> None:
    """The text goes to the standard output, and all else to the standard error."""
    if args.model.endswith(".gguf"):
        args.gguf = args.gguf or args.model
    if args.gguf and not Path(args.gguf).is_file():
        raise ValueError(f"there is no file {args.gguf}")
    where = {"near": args.device} if args.nodes == "near" else {"nodes": args.nodes}
    context = Context(threads=args.threads, **where)
    torch.set_num_threads(context.info.threads)
    budget = args.expert_budget
    config, tokenizer = _config_and_tokenizer(args.model)
    prompt = _encode(tokenizer, args.prompt, args.raw)

    model = _load(args, config)
    options = {"weights": args.weights, "device": args.device, "expert_budget": budget}
    _note(patch(model, gguf=args.gguf, context=context, **options))
    _note(f"{prompt['input_ids'].shape[1]} prompt tokens, {model.dtype}, {context}")
    ours = _run(model, tokenizer, prompt, args.max_new_tokens)
    _note(f"Tilewright: {ours}")
    if not args.compare:
        return

    del model
    gc.collect()
    model = _load(args, config)
    if args.gguf:
        patch(model, gguf=args.gguf)
        unpatch(model)
    stock = _run(
        model.to(args.device if budget is None else "cpu"), tokenizer, prompt, args.max_new_tokens
    )
    _note(f"transformers on {model.device}: {stock}")
    _note(f"Speed-up: {_comparison(ours, stock)}")
