"""Keeps what has been read from a model: its steps and pieces, and each living cache's programs.

Nothing walks over the modules at each step. A `Watch` tells when anything in the model has changed,
and only then is the model read again."""

import copy
import functools
import weakref
from collections.abc import Callable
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
from ._binder import Workspace
from ._cache import Buffers, Shapes, cached_tokens
from ._changes import Watch
from ._families import Code
from ._piece import Piece
from ._step import Kind, Step, StepProgram

OTHER_OUTPUTS = ("output_attentions", "output_router_logits")
_MOST_STEPS = 8
# The plan that last had a replay for each cache. A causal LM and its base model have a plan each.
_keepers = weakref.WeakKeyDictionary[DynamicCache, Callable[[], "Plan | None"]]()


def _is_hooked(module: Module) -> bool:
    """transformers leaves hooks on a model that has once been asked for its hidden states. They do
    nothing in other calls, so they do not count."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    own = "transformers.utils.output_capturing"
    return any(getattr(hook, "__module__", None) != own for hook in hooks)


def is_wrapped(module: Module) -> bool:
    return vars(module).get("forward") is not None or module._compiled_call_impl is not None


class Replay:
    """A cache's memory, with room for `new` more tokens, and the latest step's programs for it,
    with and without padding."""

    def __init__(self, cache: DynamicCache, batch: int, length: int, new: int) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.batch, self.buffers = batch, Buffers(cache.layers, length, new)
            shape = batch, self.buffers.capacity
            self._key_mask = torch.ones(shape, dtype=torch.bool, device="cpu")
        self._step: Step | None = None
        self._programs: dict[bool, StepProgram] = {}

    def key_mask(self, mask: Tensor) -> Tensor:
        """Returns the mask of the keys that `mask` leaves and of any later ones, or None."""
        if mask is None:
            return None
        self._key_mask[:, : mask.shape[1]] = mask
        return self._key_mask

    def program(self, step: Step, mask: Tensor) -> StepProgram:
        if step is not self._step:
            self._step, self._programs = step, {}
        key_mask, padded = self.key_mask(mask), mask is not None
        if padded not in self._programs:
            self._programs[padded] = step.record(self.buffers, key_mask)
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


def drop_replay(cache: DynamicCache) -> None:
    """An old replay would keep the cache's old keys and values alive beside the new ones."""
    if (keeper := _keepers.pop(cache, None)) and (plan := keeper()):
        plan.replays.pop(cache, None)


class Plan:
    """What has been read from a model, valid until it changes. It does not refer to the model's
    outermost module, so that module is freed as soon as its owner drops it."""

    def __init__(self, model: Module, code: Code) -> None:
        self._code, self._has_head = code, stock_class(model) is code.causal_lm
        self._steps: dict[Kind, Step | str] = {}
        self._pieces: dict[Kind, Piece | str] = {}
        self._workspace = Workspace(0)  # Of all pieces.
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

    def _bound(
        self, known: dict[Kind, Any], make: Callable[..., Any], model: Module, kind: Kind
    ) -> Any:
        if self.obstacle:
            raise Declined(self.obstacle)
        if kind not in known:
            if len(known) >= _MOST_STEPS:
                del known[next(iter(known))]
            head = model.lm_head if self._has_head else None
            try:
                with torch.inference_mode(False), torch.no_grad():
                    known[kind] = make(self._code, self._base(model), head, kind)
            except Declined as reason:
                known[kind] = str(reason)
            except (ValueError, TypeError, AttributeError, UnsupportedError) as cause:
                known[kind] = f"its step cannot be recorded: {cause}"
        if isinstance(found := known[kind], str):
            raise Declined(found)
        return found

    def step(self, model: Module, kind: Kind) -> Step:
        step: Step = self._bound(self._steps, Step, model, kind)
        return step

    def piece(self, model: Module, kind: Kind) -> Piece:
        if kind.rows >= self._workspace.rows:  # It doubles, and has one more row for padding.
            self.forget_pieces()
            self._workspace = Workspace(2 ** (kind.rows - 1).bit_length() + 1)
        make = functools.partial(Piece, workspace=self._workspace)
        piece: Piece = self._bound(self._pieces, make, model, kind)
        return piece

    def forget_pieces(self) -> None:
        self._pieces, self._workspace = {}, Workspace(0)

    def keep_replay(self, cache: DynamicCache, replay: Replay) -> None:
        self.replays[cache], _keepers[cache] = replay, weakref.ref(self)

    def find_replay(
        self, cache: DynamicCache, shapes: Shapes, batch: int, new: int
    ) -> tuple[Replay | None, int]:
        """Returns the cache's replay if it can take `new` more tokens, and the cache's length."""
        replay = self.replays.get(cache)
        if replay and not (replay.batch == batch and replay.buffers.can_append(cache.layers, new)):
            replay = None
        length = replay.buffers.length if replay else cached_tokens(cache.layers, shapes, batch)
        if int(cache.get_seq_length()) != length:  # GDN layers may keep a count of their own.
            raise Declined("the cache's layers differ in length")
        return replay, length


def _is_flat(value: object) -> bool:
    """Returns whether this is a list like `layer_types`, which may be changed in place."""
    return type(value) is list and bool(value) and all(type(x) in (int, str) for x in value)
