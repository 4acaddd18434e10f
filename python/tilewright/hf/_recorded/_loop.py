"""The token loop of `generate`, in place of transformers' `_sample`.

A step flushes the caches, after which each op of torch costs tens of microseconds. So this loop
keeps its tokens in lists, and replays the program with no `forward` around it. Tensors are made
only for those who read them: the streamer, logits processors, and criteria other than the length
and the end tokens. A step that the program declines is an ordinary call of the model."""

import array
import functools
import operator
from typing import Any

import torch
from transformers import (
    DynamicCache,
    EosTokenCriteria,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
)
from transformers.generation import utils

from .._calls import Module, Tensor, has_global_hooks
from ._chooser import Chooser
from ._decode import CACHE_NAMES, Choose, Decoder, Run
from ._families import digest_of_functions
from ._step import Step

# One for each form that the code in `digest` has in the supported versions of transformers.
DIGESTS = "c80f7301 20f65b70 de22d0ba f1606292 626fd838 5b17e55f 64f1af94"
_METHODS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)
_get_methods = operator.attrgetter("__class__", "forward", "_compiled_call_impl", *_METHODS)
_digest = functools.lru_cache(8)(digest_of_functions)


def digest(stock: Any = GenerationMixin) -> str | None:
    """Returns the digest of the code that the loop stands for."""
    methods = [getattr(stock, name) for name in ("_sample", *_METHODS)]
    called = [MaxLengthCriteria, EosTokenCriteria, StoppingCriteriaList, utils.StopCheck]
    return _digest((*methods, *(kind.__call__ for kind in called)))


def _has_hooks(model: Module) -> bool:
    return bool(model._forward_hooks or model._forward_pre_hooks)


def _cache_in(options: dict[str, Any]) -> Any:
    return next((options[name] for name in CACHE_NAMES if name in options), None)


def _pads(criteria: Any) -> bool:
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


def obstacle(
    model: Module, ids: Tensor, processors: Any, criteria: Any, config: Any, options: dict[str, Any]
) -> str | None:
    """Returns why transformers' own loop must run, or None."""
    kind = type(model)
    if any(name in vars(model) or name in vars(kind) for name in _METHODS):
        return "a method of generation is replaced"
    if "_stock" not in vars(kind) or getattr(model.forward, "__func__", None) is not kind._forward:
        return "the model is subclassed or wrapped"
    if _has_hooks(model) or model._compiled_call_impl is not None:
        return "the model has a hook or is compiled"
    if digest(kind._stock) not in DIGESTS.split():
        return "its code is not that of a supported version of transformers"
    if not (type(ids) is torch.Tensor and ids.is_cpu and model.device.type == "cpu"):
        return "the model or the tokens are not on the CPU"
    if options.get("synced_gpus"):
        return "the call has synced_gpus"
    if config.output_attentions or config.output_hidden_states:
        return "the call returns attentions or hidden states"
    cache = _cache_in(options)
    if type(cache) is not DynamicCache or cache.is_compileable or not options.get("use_cache"):
        return "the call has no DynamicCache"
    if type(processors) is not LogitsProcessorList or type(criteria) is not StoppingCriteriaList:
        return "the list of processors or of criteria is of another class"
    if _pads(criteria) and (config._pad_token_tensor is None or config._pad_token_tensor.ndim):
        return "there is no single padding token"
    return None


class _Sequences:
    """The prompts and their new tokens, which are joined only on demand."""

    def __init__(self, prompts: Tensor) -> None:
        self._joined, self.length = prompts, prompts.shape[1]
        self._columns: list[list[int]] = []

    def append(self, tokens: list[int]) -> None:
        self._columns.append(tokens)
        self.length += 1

    def joined(self) -> Tensor:
        if self._columns:
            new = torch.tensor([*zip(*self._columns, strict=True)], device="cpu")
            self._joined, self._columns = torch.cat([self._joined, new], 1), []
        return self._joined

    def last(self) -> list[int]:
        """A criterion may have rewritten the tokens that it was given."""
        return self._columns[-1] if self._columns else self._joined[:, -1].tolist()


def _still_open(
    is_open: list[bool], sequences: _Sequences, criteria: Any, scores: Any
) -> list[bool]:
    ends, length, is_full = [], sequences.length, False
    for criterion in criteria:
        if type(criterion) is EosTokenCriteria and criterion.eos_token_id.ndim == 1:
            ends += criterion.eos_token_id.tolist()
        elif type(criterion) is MaxLengthCriteria and length <= (
            criterion.max_position_embeddings or length  # Beyond that it warns.
        ):
            is_full |= length >= criterion.max_length
        else:
            is_done = criteria(sequences.joined(), scores)
            return (torch.tensor(is_open, device="cpu") & ~is_done).flatten().tolist()  # type: ignore[no-any-return]
    pairs = zip(is_open, sequences.last(), strict=True)
    return [was_open and not is_full and token not in ends for was_open, token in pairs]


class _Steps:
    """Runs the model on the last tokens. `options` are the model's, as transformers updates them,
    except that they lag behind while a `Run` lasts. So does a cache that nobody else can see."""

    def __init__(self, model: Module, decoder: Decoder, options: dict[str, Any]) -> None:
        self._model, self._decoder, self.options = model, decoder, options
        self._methods = _get_methods(model)
        self._catch_up = functools.partial(model._update_model_kwargs_for_generation, {})
        self._run: Run | None = None
        is_callers = getattr(_cache_in(options), "_is_user_defined", False)
        self._is_private = not (is_callers or has_global_hooks() or decoder.plan(model).obstacle)

    def logits_of(self, outputs: Any) -> Tensor:
        self.options = self._model._update_model_kwargs_for_generation(
            outputs, self.options, is_encoder_decoder=False
        )
        return outputs.logits[:, -1].to("cpu", torch.float32, copy=True)

    def _is_plain(self) -> bool:
        return _get_methods(self._model) == self._methods and not _has_hooks(self._model)

    def end_run(self) -> None:
        if self._run is not None:
            self._run.end()
            self.options = self._catch_up(self.options, num_new_tokens=self._run.count)
            self._run = None

    def next(self, sequences: _Sequences, choose: Choose | None, checks: bool) -> Any:
        """Returns the float32 logits. With `choose` it may return a list of tokens."""
        model = self._model
        if self._run is not None and (not checks or self._is_plain()):
            result = self._run.step(model, sequences.last(), choose, checks)
            if result is not None:
                return result
        self.end_run()
        inputs = model.prepare_inputs_for_generation(
            sequences.joined(), next_sequence_length=1, **self.options
        )
        if self._is_plain():
            self._run = self._decoder.begin(model, inputs, self._is_private)
        if self._run is not None:
            return self.next(sequences, choose, False)
        self._is_private = False  # A hook may keep the cache.
        return self.logits_of(model(**inputs, return_dict=True))


def _shortcut(processors: Any, sequences: _Sequences) -> Choose | None:
    """Returns what gives the argmax of the processors' scores without making them, if any does."""
    if [*map(type, processors)] == [Chooser]:
        return lambda step, is_chosen: processors[0].choose(sequences.length, step, is_chosen)
    return None if processors else Step.argmax


def sample(
    model: Module,
    decoder: Decoder,
    ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    options: dict[str, Any],
) -> Any:
    """Does what `_sample` does in a call that has no `obstacle`."""
    options.pop("synced_gpus", None)
    streamer, as_dict = options.pop("streamer", None), config.return_dict_in_generate
    all_scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    padding = int(config._pad_token_tensor) if _pads(criteria) else None
    draws = config.do_sample
    # The model and the cache can change between steps only if the caller's code runs there.
    is_known = all(type(one) in (EosTokenCriteria, MaxLengthCriteria) for one in criteria)
    checks = streamer is not None or bool(processors) or not is_known

    sequences, is_open = _Sequences(ids), [True] * len(ids)
    is_argmax = not draws and all_scores is None and all_logits is None
    choose = _shortcut(processors, sequences) if is_argmax else None
    steps = _Steps(model, decoder, options)
    result = steps.logits_of(
        model._prefill(ids, config, options, is_first_iteration=not config.is_assistant)
    )
    while True:
        if type(result) is list:
            tokens = result
        else:
            scores = processors(sequences.joined(), result) if processors else result
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, result)
            chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if draws else scores.argmax(-1)
            tokens = chosen.tolist()
        if padding is not None and not all(is_open):
            tokens = [token if on else padding for token, on in zip(tokens, is_open, strict=True)]
        sequences.append(tokens)
        is_open = _still_open(is_open, sequences, criteria, all_scores)
        if streamer is not None:
            streamer.put(torch.frombuffer(array.array("q", tokens), dtype=torch.int64))
        if not any(is_open):
            break
        result = steps.next(sequences, choose, checks)

    steps.end_run()
    if streamer is not None:
        streamer.end()
    if not as_dict:
        return sequences.joined()
    cache = {name: steps.options[name] for name in CACHE_NAMES if name in steps.options}
    return utils.GenerateDecoderOnlyOutput(
        sequences=sequences.joined(), scores=all_scores, logits=all_logits, **cache
    )
