"""Keeps what has been read from a model: its steps, and their programs for each living cache.

Nothing walks over the modules at each step. A `Watch` tells when anything in the model has changed,
and only then is the model read again."""

import copy
import weakref
from typing import Any

import torch
from transformers import DynamicCache
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._library import UnsupportedError
from .._calls import Declined, Module, Tensor
from .._layers._swap import stock_class
from .._packed import Packed, stored
from ._cache import Buffers
from ._changes import Watch
from ._families import Code
from ._step import Kind, Step, StepProgram

OTHER_OUTPUTS = ("output_attentions", "output_router_logits")
_MOST_STEPS = 8


def _is_hooked(module: Module) -> bool:
    """transformers leaves hooks on a model that has once been asked for its hidden states. They do
    nothing in other calls, so they do not count."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    own = "transformers.utils.output_capturing"
    return any(getattr(hook, "__module__", None) != own for hook in hooks)


def is_wrapped(module: Module) -> bool:
    return vars(module).get("forward") is not None or module._compiled_call_impl is not None


class Replay:
    """A step's programs for one cache, with and without padding."""

    def __init__(self, step: Step, cache: DynamicCache, batch: int, length: int) -> None:
        self.step, self.buffers = step, Buffers(cache.layers, length)
        self._key_mask = step.x.new_ones(batch, self.buffers.capacity, dtype=torch.bool)
        self._programs: dict[bool, StepProgram] = {}

    def program(self, mask: Tensor) -> StepProgram:
        """Returns the program for the keys that `mask` leaves, and any that are appended."""
        padded = mask is not None
        if padded not in self._programs:
            try:
                program = self.step.record(self.buffers, self._key_mask if padded else None)
            except (ValueError, TypeError, UnsupportedError) as cause:
                raise Declined(f"its step cannot be recorded: {cause}") from None
            self._programs[padded] = program
        if padded:
            self._key_mask[:, : mask.shape[1]] = mask
        return self._programs[padded]

    def run(self, program: StepProgram) -> None:
        """Appends a token. After Ctrl-C, either all of the cache's layers have it or none has."""
        length = self.buffers.length + 1
        program.statuses.clear()
        try:
            program()
            self.buffers.set_length(length)
        except KeyboardInterrupt:
            if program.statuses:
                self.buffers.set_length(length)
            raise


class Plan:
    """What has been read from a model, valid until it changes. It does not refer to the model's
    outermost module, so that module is freed as soon as its owner drops it."""

    def __init__(self, model: Module, code: Code) -> None:
        self._code, self._has_head = code, stock_class(model) is code.causal_lm
        self._steps: dict[Kind, Step | str] = {}
        self.replays = weakref.WeakKeyDictionary[DynamicCache, Replay]()
        modules = [module for module in model.modules() if module is not model]
        owners = [model, *modules]
        configs = [*{id(m.config): m.config for m in owners if "config" in vars(m)}.values()]
        # A weight may have been replaced by a buffer, or by a tensor that is only an attribute.
        self.weights = [*model.parameters(), *model.buffers()]
        self.weights += [v for m in modules for v in vars(m).values() if torch.is_tensor(v)]
        packed = [weight for weight in self.weights if type(weight) is Packed]
        tensors = [part for weight in self.weights for part in stored(weight)]
        plain = [t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu]
        plain = [tensor for tensor in plain if tensor.layout == torch.strided]
        dicts = [model._modules, *map(vars, modules + configs + packed)]
        for module in modules:
            # A new member of an empty dict would be one that no known code reads.
            dicts += filter(None, [module._modules, module._parameters, module._buffers])
            dicts += [module._forward_hooks, module._forward_pre_hooks]
        self._watch = Watch(dicts, modules, plain)
        self._lists = [
            v for owner in modules + configs for v in vars(owner).values() if _is_flat(v)
        ]
        self._experts = getattr(model.config, "_experts_implementation", None)
        self._others = copy.deepcopy(self._lists), self._unwatched(model)
        self.obstacle = self._obstacle(model, modules, len(plain) == len(tensors))

    def _unwatched(self, model: Module) -> list[Any]:
        """Returns the few things that are cheaper to look up than to watch."""
        return [
            *(id(model._modules), id(model.config), model.training),
            vars(model).get("gradient_checkpointing"),
            *self._code.functions(),
            ALL_ATTENTION_FUNCTIONS["sdpa"],
            ALL_MASK_ATTENTION_FUNCTIONS["sdpa"],
            ALL_EXPERTS_FUNCTIONS.get(self._experts),
        ]

    def is_stale(self, model: Module) -> bool:
        return self._watch.has_changed() or self._others != (self._lists, self._unwatched(model))

    def _base(self, model: Module) -> Module:
        return model.model if self._has_head else model

    def _obstacle(self, model: Module, modules: list[Module], is_on_cpu: bool) -> str | None:
        base, config = self._base(model), model.config
        if not is_on_cpu:
            return "its weights are not all plain tensors on the CPU"
        if stock_class(base) is not self._code.base or base.config is not config:
            return "its base model or its config is replaced"
        if not self._code.is_known():
            return "its code is not that of a supported version of transformers"
        if any(map(_is_hooked, modules)):
            return "a module has a hook"
        if any(map(is_wrapped, modules)):
            return "another library has wrapped a module"
        if base.training and base.gradient_checkpointing:
            return "it is in train mode, with gradient checkpointing"
        for name in OTHER_OUTPUTS:
            if getattr(config, name, None):
                return f"its config sets {name}"
        if not getattr(config, "is_causal", True):
            return "its attention is not causal"
        return None

    def step(self, model: Module, kind: Kind) -> Step:
        if self.obstacle:
            raise Declined(self.obstacle)
        if kind not in self._steps:
            if len(self._steps) >= _MOST_STEPS:
                del self._steps[next(iter(self._steps))]
            head = model.lm_head if self._has_head else None
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self._steps[kind] = Step(self._code, self._base(model), head, kind)
            except Declined as reason:
                self._steps[kind] = str(reason)
            except (ValueError, TypeError, AttributeError, UnsupportedError) as cause:
                self._steps[kind] = f"its step cannot be recorded: {cause}"
        if isinstance(step := self._steps[kind], str):
            raise Declined(step)
        return step


def _is_flat(value: object) -> bool:
    """Returns whether this is a list like `layer_types`, which may be changed in place."""
    return type(value) is list and bool(value) and all(type(x) in (int, str) for x in value)
