"""Gives a causal LM or a base model of a known family a subclass that replays programs."""

import copy
import functools
import math
from typing import Any

import torch
from transformers import TopPLogitsWarper

from ...context import default_context
from .._calls import CONTEXT, Declined, Module, Tensor
from .._layers._swap import stock_class
from .._report import Report
from . import _loop
from ._decode import Decoder, in_beam_search
from ._families import code_of, has_vision_tower
from ._plan import Plan, is_wrapped
from ._step import Kind

DECODER = "_tilewright_decoder"
_decode = torch.compiler.disable(Decoder.forward)


class _TopPOfTheRest(TopPLogitsWarper):  # type: ignore[misc]
    """Top-p over the tokens that top-k has left. The stock code sorts the whole vocabulary, which
    takes longer than a small model's step. Its sort is not stable, so it still runs when the cut
    falls between equal scores, as it may with 16-bit logits."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.is_cpu and self.filter_value == -math.inf:
            left = torch.nonzero(scores.amax(0) != -math.inf).flatten()
            if len(left):
                rest = scores[:, left]
                kept = super().__call__(input_ids, rest)
                is_cut = kept == -math.inf
                least = kept.masked_fill(is_cut, math.inf).amin(1, keepdim=True)
                if not (is_cut & (rest == least)).any():
                    return scores.index_copy(1, left, kept)
        return super().__call__(input_ids, scores)


def _generation_methods(stock: Any) -> dict[str, Any]:
    @functools.wraps(stock._beam_search)
    def beam_search(self: Module, *args: Any, **options: Any) -> Any:
        token = in_beam_search.set(True)
        try:
            return stock._beam_search(self, *args, **options)
        finally:
            in_beam_search.reset(token)

    @functools.wraps(stock._sample)
    def sample(
        self: Module,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        processors = copy.copy(logits_processor)
        for place, processor in enumerate(processors):
            if type(processor) is TopPLogitsWarper:
                processors[place] = copy.copy(processor)
                processors[place].__class__ = _TopPOfTheRest
        call = input_ids, processors, stopping_criteria, generation_config
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not (args or is_traced) and (decoder := vars(self).get(DECODER)):
            if not (why := _loop.obstacle(self, *call, options)):
                return _loop.sample(self, decoder, *call, options)
            decoder.report.stock_loops[why] += 1
        return stock._sample(self, *call, *args, **options)

    return {"_beam_search": beam_search, "_sample": sample}


def _new(stock: type) -> Any:
    return object.__new__(_subclass(stock))


@functools.cache
def _subclass(stock: Any) -> type:
    @functools.wraps(stock.forward)  # `generate` reads its signature.
    def forward(self: Module, *args: Any, **options: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        decoder = None if is_traced else vars(self).get(DECODER)
        output = None if decoder is None else _decode(decoder, self, args, options)
        return stock.forward(self, *args, **options) if output is None else output

    def convert(self: Module, *args: Any, **options: Any) -> Any:
        forget(self)
        return stock._apply(self, *args, **options)

    # transformers looks a model's properties up by its class's module and name.
    members = {"__module__": stock.__module__, "_stock": stock, "_code": code_of(stock)}
    members |= {"forward": forward, "_forward": forward, "_apply": convert}
    members["__reduce_ex__"] = lambda self, protocol: (_new, (stock,), self.__getstate__())
    if hasattr(stock, "_beam_search"):
        members |= _generation_methods(stock)
    return type(stock.__name__, (stock,), members)


def apply(model: Module, report: Report) -> str | None:
    """Gives programs to the known models within `model`, whose layers must have been patched.
    Returns why no decode step would be replayed as things stand, or None."""
    why: str | None = "it has no base model of a known family"
    for module in model.modules():
        if has_vision_tower(stock_class(module)) and not is_wrapped(module):
            module.__class__ = _subclass(stock_class(module))  # For its generation methods.
        if (code := code_of(stock_class(module))) is None:
            continue
        if is_wrapped(module):
            why = "another library has wrapped a module"
            continue
        module.__class__ = _subclass(stock_class(module))
        vars(module)[DECODER] = Decoder(report)
        if stock_class(module) is code.base:
            context = vars(module).get(CONTEXT) or default_context()
            try:
                Plan(module, code).step(module, Kind(1, True, False, context))
                why = None
            except Declined as reason:
                why = str(reason)
    return why


def forget(model: Module) -> None:
    """Drops the programs within `model`, which would keep its old weights alive."""
    for module in model.modules():
        if decoder := vars(module).get(DECODER):
            decoder.forget()
