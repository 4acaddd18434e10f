"""Replaces a module's `forward` by giving the instance a subclass of its own class."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch

from .._calls import DTYPES, Module, has_backend, has_global_hooks
from .._packed import Packed
from ._split import SPLIT

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Rule:
    """How to patch one kind of layer. `obstacle` returns why a module cannot be patched, or None.
    `forward` calls `self._stock.forward` for calls that it cannot serve."""

    matches: Callable[[Any], bool]  # Given the stock class.
    obstacle: Callable[[Module], str | None]
    forward: Forward
    # For the report: why every call of a replaced layer would run the stock code as things stand.
    falls_back: Callable[[Module], str | None] = lambda module: None
    method: str = "forward"  # The one that `forward` replaces.


# The rules in the order in which they are tried, with their names in a report. The package fills
# this in, since the modules that define the rules import this one.
KINDS: dict[Rule, str] = {}


def rule_for(module: Module) -> Rule | None:
    return next((rule for rule in KINDS if rule.matches(stock_class(module))), None)


def stock_class(module: Module) -> Any:
    return vars(type(module)).get("_stock", type(module))


@functools.cache
def is_copy_of(kind: type, original: str, *methods: str) -> bool:
    """Returns whether `forward` and the other named methods have the same code as in `original`,
    such as "llama.LlamaMLP". transformers copies layers from model to model under new names.
    Nothing is a copy of a model that the installed version lacks."""
    model, name = original.split(".")
    if not importlib.util.find_spec(f"transformers.models.{model}"):
        return False
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")

    def code(owner: type, method: str) -> object:
        found = getattr(inspect.unwrap(getattr(owner, method, object)), "__code__", None)
        return found and (found.co_code, found.co_names, found.co_consts)

    return all(code(kind, m) == code(getattr(module, name), m) for m in ("forward", *methods))


def is_wrapped(module: Module) -> bool:
    """Returns whether another library has replaced the module's `forward`. The hook with which
    accelerate carries out a `device_map` does not count."""
    own = module.__dict__
    if "_hf_hook" not in own:
        return "forward" in own
    return not (
        type(own["_hf_hook"]).__name__ == "AlignDevicesHook"
        and isinstance(own["forward"], functools.partial)
        and getattr(own["_old_forward"], "__func__", None) is type(module).forward
    )


def is_bare(module: Module, rule: Rule) -> bool:
    """Returns whether calling the module runs only the rule, so that its parent may fuse it."""
    if vars(type(module)).get("_rule") is not rule or "forward" in module.__dict__:
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or has_global_hooks())


def common_obstacle(module: Module) -> str | None:
    if is_wrapped(module):
        return "another library has wrapped it"
    own = next(module.parameters(), None)
    if own is None:
        return "it has no weights"
    if type(own) not in (torch.nn.Parameter, Packed) or own.dtype not in DTYPES:
        plain = type(own) is torch.nn.Parameter
        return f"its weights are {own.dtype if plain else type(own).__name__}"
    placed = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    device = own.device if placed is None else torch.device(placed)
    return None if has_backend(device) else f"there is no backend for {device}"


def _save_dense(self: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    self._stock._save_to_state_dict(self, destination, prefix, keep_vars)
    for name, weight in self._parameters.items():
        if type(weight) is Packed:
            destination[prefix + name] = weight.dense()


def _new(stock: Any, has_rule: bool, opaque: bool) -> Any:
    module = object.__new__(stock)
    apply(module, rule_for(module) if has_rule else None, opaque)
    return module


@functools.cache
def _subclass(stock: Any, rule: Rule | None, opaque: bool) -> type:
    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        """pickle finds classes by name, and this class has the stock class's name."""
        state = self.__getstate__()
        if SPLIT in state:  # The copy splits its own weights at its first call.
            state[SPLIT] = replace(state[SPLIT], experts=None, stamps=[])
        return _new, (stock, rule is not None, opaque), state

    members = {"_stock": stock, "_rule": rule, "forward": stock.forward}
    if rule:
        members[rule.method] = rule.forward
    members["__reduce_ex__"] = reduce
    if opaque:
        members["forward"] = torch.compiler.disable(members["forward"])
        members["_save_to_state_dict"] = _save_dense
    return type(stock.__name__, (stock,), members)


def apply(module: Module, rule: Rule | None, opaque: bool = False) -> None:
    """Gives the module the rule's `forward`, or the stock one if there is no rule. torch.compile
    does not trace an `opaque` module, which is one whose weights are packed or split."""
    stock = stock_class(module)
    kind: Any = _subclass(stock, rule, opaque) if rule or opaque else stock
    # accelerate keeps the method that it wrapped.
    if getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward:
        module._old_forward = MethodType(kind.forward, module)
    module.__class__ = kind
