"""Replays a program for a model's decode step or its prompt, in place of its `forward`.

The causal LM's program ends with the head. If that one declines, the stock code calls the base
model, whose program ends with the last norm. This serves a hooked head, labels, and models with a
vision tower. If it declines too, the layers run one by one."""

import contextvars
import dataclasses
import functools
import inspect
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from ...context import default_context
from .._calls import CONTEXT, Declined, Module, Tensor, has_global_hooks, is_ordinary
from .._report import Report
from ._inputs import check_positions, check_tokens, check_vocabulary, key_mask
from ._plan import OTHER_OUTPUTS, Plan, Replay, drop_replay
from ._prefill import prefill
from ._step import Kind, Step, StepProgram

_INPUTS = "input_ids", "inputs_embeds", "position_ids", "attention_mask"
# The model ignores the last two. Older callers pass one, and `generate` the other for stop strings.
_KNOWN = (*_INPUTS, "cache_position", "tokenizer")
CACHE_NAMES = ("past_key_values", "cache")  # Before and after it was renamed.
_ANY_FLOATS = torch.zeros(1, dtype=torch.float32, device="cpu")
# The modes that a streamer could enter and leave on.
_MODES = (
    torch.is_grad_enabled,
    torch._C._is_any_autocast_enabled,
    torch._C._len_torch_dispatch_stack,
)
# Gives the next tokens, as `Step.argmax` does.
Choose = Callable[[Step, bool], list[int]]
in_beam_search = contextvars.ContextVar("in_beam_search", default=False)


@functools.cache
def _argument_names(forward: Any) -> list[str]:
    return [*inspect.signature(forward).parameters][1:-1]


@functools.cache
def _output_class(forward: Any) -> tuple[Any, dict[str, None], str]:
    """Returns the class that a known `forward` returns, its fields, and its name for the cache."""
    forward = inspect.unwrap(forward)
    name = next(name for name in forward.__code__.co_names if name.endswith("OutputWithPast"))
    kind = forward.__globals__[name]
    fields = dict.fromkeys(field.name for field in dataclasses.fields(kind))
    return kind, fields, next(name for name in fields if name in CACHE_NAMES)


def _output(
    forward: Any, out: Tensor, cache: DynamicCache, hidden_states: tuple[Tensor, ...]
) -> Any:
    """A ModelOutput's own constructor is avoided, since with cold caches it takes a tenth of a
    millisecond."""
    kind, fields, cache_name = _output_class(forward)
    values = {"logits" if "logits" in fields else "last_hidden_state": out, cache_name: cache}
    if hidden_states:
        values["hidden_states"] = hidden_states
    output = kind.__new__(kind)
    vars(output).update(fields | values)
    for name, value in values.items():
        OrderedDict.__setitem__(output, name, value)
    return output


def _check_options(given: dict[str, Any], config: Any) -> tuple[bool, bool, int]:
    """Returns whether the call wants the hidden states, whether it wants a ModelOutput instead of a
    tuple, and its `logits_to_keep`."""
    hidden_states = given.pop("output_hidden_states", config.output_hidden_states)
    as_dict = given.pop("return_dict", None)
    uses_cache, kept = given.pop("use_cache", None), given.pop("logits_to_keep", 0)
    if not (config.use_cache if uses_cache is None else uses_cache):
        raise Declined("use_cache is off")
    if type(kept) is not int or kept < 0:
        raise Declined("logits_to_keep is not a count")
    if hidden_states is not None and type(hidden_states) is not bool:
        raise Declined("output_hidden_states selects layers")
    if hidden_states and getattr(config, "tie_last_hidden_states", None) is False:
        raise Declined("its config unties the last hidden state")
    for name, value in given.items():
        if not (value is None or name in _KNOWN or (value is False and name in OTHER_OUTPUTS)):
            raise Declined(f"the call has {name}")
    return bool(hidden_states), config.return_dict if as_dict is None else as_dict, kept


def _fill_tokens(step: Step, ids: Tensor, embeddings: Tensor) -> None:
    check_tokens(ids, embeddings, (len(step.ids), 1), step.x)
    if ids is None:
        step.residual.copy_(embeddings.detach()[:, 0])
        return
    tokens = [token for (token,) in ids.tolist()]
    check_vocabulary(min(tokens), max(tokens), step.vocabulary)
    step.ids[:] = tokens


def _fill_positions(step: Step, positions: Tensor, length: int) -> None:
    if positions is None:
        step.positions[:] = length
        return
    check_positions(positions, len(step.ids), 1, step.positions.ndim == 2)
    values = positions.tolist()
    step.positions[..., None] = values[-3:] if positions.ndim == 3 else values


def _is_plain_cache(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading and "update" not in vars(cache)


class Run:
    """Steps in one cache that follow each other. The first has passed all of a call's checks, and
    each later one differs from it only in its tokens, and in that its positions have advanced.

    `cache` is None if nobody can see it before `end`, which then shows it all the new tokens."""

    def __init__(
        self, decoder: "Decoder", cache: Any, step: Step, replay: Replay, program: StepProgram
    ) -> None:
        self._decoder, self._plan, self._cache = decoder, decoder._plan, cache
        self._replay, self._program, self._step = replay, program, step
        self._first_length, self.count = replay.buffers.length, 0
        self._first_positions = self._step.positions.ravel().tolist()
        indices = self._step.indices
        self._fill = functools.partial(struct.Struct(f"{indices.size}q").pack_into, indices.data, 0)

    def _is_current(self, model: Module) -> bool:
        if self._plan is None or self._plan.is_stale(model) or has_global_hooks():
            return False
        if any(is_on() for is_on in _MODES):
            return False
        self._step.update_inv_freq()
        cache, buffers = self._cache, self._replay.buffers
        return cache is None or (_is_plain_cache(cache) and buffers.can_append(cache.layers))

    def end(self) -> None:
        if self._cache is None:
            self._replay.buffers.set_length(self._first_length + self.count)

    def step(self, model: Module, tokens: list[int], choose: Choose | None, checks: bool) -> Any:
        """Returns the float32 logits, or with `choose` its list of tokens. Returns None if the
        run is over. `checks` looks for changes to the model and the cache since the last step."""
        decoder, step, buffers, count = self._decoder, self._step, self._replay.buffers, self.count
        length = self._first_length + count
        with decoder._lock:
            if decoder._plan is not self._plan or not buffers.length == length < buffers.capacity:
                return None
            if min(tokens) < 0 or max(tokens) >= step.vocabulary:
                return None
            if checks and not self._is_current(model):
                return None
            positions = [position + count for position in self._first_positions]
            self._fill(*tokens, *[length + 1] * len(tokens), *positions)
            if self._cache is None:
                self._program()
                buffers.length += 1
            else:
                self._replay.run(self._program)
            self.count, status = count + 1, self._program.statuses.pop()
            decoder.report.replayed += 1
            decoder.report.looped += 1
            if choose:
                return choose(step, not status)
            return step.out[:, 0].to(torch.float32, copy=True)


class Decoder:
    """A model's programs. They share their buffers, so threads take turns."""

    def __init__(self, report: Report) -> None:
        self.report, self._lock = report, threading.RLock()
        self._plan: Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model records its own programs."""
        return Decoder, (self.report,)

    def forget(self) -> None:
        self._plan = None

    def plan(self, model: Module) -> Plan:
        if (plan := self._plan) is None or plan.is_stale(model):
            self._plan = plan = Plan(model, model._code)
        return plan

    def forward(self, model: Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Returns the model's output, or None if its own code must run."""
        names = _argument_names(model._stock.forward)
        given = dict(zip(names, args, strict=False)) | options
        is_well_formed = len(given) == len(args) + len(options)
        cache = given.pop(
            "cache" if "cache" in names and "cache" in given else "past_key_values", None
        )
        tokens: Tensor = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        length = tokens.shape[1] if torch.is_tensor(tokens) and tokens.ndim > 1 else 0
        is_step, report = length == 1 and cache is not None, self.report
        with self._lock:
            if is_well_formed and (is_step or length > 1):
                try:
                    return (self._step if is_step else self._prompt)(model, cache, given)
                except Declined as reason:
                    if model._stock is model._code.base:  # A causal LM goes on to its base model.
                        (report.declined if is_step else report.declined_prompts)[str(reason)] += 1
            # Old weights and old keys are not kept alive until the next step.
            if (plan := self._plan) is not None and plan.is_stale(model):
                self.forget()
            elif plan is not None and type(cache) is DynamicCache:
                plan.replays.pop(cache, None)
        return None

    def begin(self, model: Module, inputs: dict[str, Any], is_private: bool) -> Run | None:
        """Returns the run whose first step is `model(**inputs)`, or None if that must be called."""
        given = inputs.copy()
        cache = given.pop(_output_class(model._stock.forward)[2], None)
        with self._lock:
            try:
                _check_options(given, model.config)
                prepared = self._prepare(model, cache, given, False)
                return Run(self, None if is_private else cache, *prepared)
            except Declined:
                return None

    def _step(self, model: Module, cache: Any, given: dict[str, Any]) -> Any:
        hidden_states, as_dict, _ = _check_options(given, model.config)
        step, replay, program = self._prepare(model, cache, given, hidden_states)
        replay.run(program)
        self.report.replayed += 1
        kept = (*step.hidden_states, step.x) if hidden_states else ()
        copies = tuple(x[:, None].clone() for x in kept)
        output = _output(model._stock.forward, step.out.clone(), cache, copies)
        return output if as_dict else output.to_tuple()

    def _prompt(self, model: Module, cache: Any, given: dict[str, Any]) -> Any:
        hidden_states, as_dict, kept = _check_options(given, model.config)
        has_head = model._stock is not model._code.base
        if has_head and hidden_states:
            raise Declined("the base model returns the hidden states")
        cache = DynamicCache(config=model.config) if cache is None else cache
        plan, kind = self._admit(model, cache, given, hidden_states)
        inputs = [*map(given.get, _INPUTS)]
        out, layer_inputs, pieces = prefill(model, plan, kind, cache, inputs, kept * has_head)
        self.report.prompts += 1
        self.report.pieces += pieces
        output = _output(model._stock.forward, out, cache, (*layer_inputs, out) * hidden_states)
        return output if as_dict else output.to_tuple()

    def _admit(
        self, model: Module, cache: Any, given: dict[str, Any], hidden_states: bool
    ) -> tuple[Plan, Kind]:
        """Makes the checks that steps and prompts share."""
        ids = given.get("input_ids")
        tokens: Tensor = given.get("inputs_embeds") if ids is None else ids
        if not (tokens.is_cpu and (batch := len(tokens))):
            raise Declined("the tokens are not on the CPU, or there are none")
        if not _is_plain_cache(cache):
            raise Declined(f"the cache is a {type(cache).__name__}, or is offloaded or wrapped")
        if has_global_hooks():
            raise Declined("a module has a hook")
        if torch._C._len_torch_dispatch_stack() or not is_ordinary(_ANY_FLOATS, ()):
            raise Declined("the call is under autocast, a dispatch mode or a transform")
        plan, context = self.plan(model), vars(model).get(CONTEXT) or default_context()
        if torch.is_grad_enabled() and torch._C._any_requires_grad(tokens, plan.weights):
            raise Declined("the call needs gradients")
        return plan, Kind(batch, ids is not None, hidden_states, context)

    def _prepare(
        self, model: Module, cache: Any, given: dict[str, Any], hidden_states: bool
    ) -> tuple[Step, Replay, StepProgram]:
        """Checks a call, and fills its step's inputs."""
        ids, embeddings, positions, mask = map(given.get, _INPUTS)
        if in_beam_search.get():
            raise Declined("beam search reorders the cache at each step")
        plan, kind = self._admit(model, cache, given, hidden_states)
        step = plan.step(model, kind)
        _fill_tokens(step, ids, embeddings)
        replay, length = plan.find_replay(cache, step.shapes, kind.batch, 1)
        _fill_positions(step, positions, length)
        mask = key_mask(mask, kind.batch, length + 1)
        if mask is not None and not mask[:, -1].all():
            raise Declined("a new token is padding")
        step.lengths[:] = length + 1
        step.update_inv_freq()
        if replay is None:
            drop_replay(cache)
            plan.keep_replay(cache, replay := Replay(cache, kind.batch, length, 1))
        return step, replay, replay.program(step, mask)
