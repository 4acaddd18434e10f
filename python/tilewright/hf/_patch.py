"""Patches a transformers model. Only the given instance changes, and its caches keep their
format."""

import os
from dataclasses import dataclass
from typing import Any, get_args

import torch
from transformers import PreTrainedModel

from .._binding._op import choice, integer
from ..context import Context, as_context
from . import _packed
from ._calls import CONTEXT, Module
from ._layers import (
    _attention,
    _dense,
    _gdn,
    _kda,
    _mamba2,
    _moe,
    _router,
    _split,
    _swap,
    _unknown,
)
from ._packed import EightBits, Packed
from ._recorded import _model
from ._report import Report

_REPORT = "_tilewright_report"

_swap.KINDS.update(
    {
        _gdn.RULE: "GDN",
        _kda.RULE: "KDA",
        _mamba2.RULE: "Mamba-2",
        _attention.LATENT: "attention",
        _dense.LINEAR: "linear",
        _dense.MLP: "MLP",
        _dense.CLAMPED_MLP: "MLP",
        _dense.JOINED_MLP: "MLP",
        _dense.NORM: "norm",
        _dense.CENTRED_NORM: "norm",
        _router.RULE: "router",
        _moe.EXPERTS: "experts",
        _moe.BLOCK: "MoE block",
    }
)


def _usable(model: Module, rule: _swap.Rule) -> list[Module]:
    return [m for m in model.modules() if _swap.rule_for(m) is rule and not rule.obstacle(m)]


def _splittable(model: Module) -> list[Module]:
    return [layer for layer in _usable(model, _moe.EXPERTS) if not _moe.fusion_obstacle(layer)]


def _linears(model: Module) -> set[Module]:
    """Leaves out those that MLA absorbs, which it can only do with floats."""
    absorbed = {layer.kv_b_proj for layer in _usable(model, _attention.LATENT)}
    return {*_usable(model, _dense.LINEAR)} - absorbed


def _multiplied(model: Module) -> set[Module]:
    """Returns the modules whose weights may be quantised. A linear with few outputs is left out: it
    is a gate, which is small and sensitive to rounding."""
    linears = _linears(model)
    return {
        *_usable(model, _moe.EXPERTS),
        *(m for m in linears if 16 * m.out_features > m.in_features),
    }


def _quantise(model: Module, format: EightBits) -> None:
    multiplied = _multiplied(model)
    for holders in _packed.owners(model):
        module, name = holders[0]
        weight, transposed = getattr(module, name), getattr(module, "is_transposed", False)
        wanted = any(m in multiplied and not _swap.common_obstacle(m) for m, _ in holders)
        plain = type(weight) is torch.nn.Parameter and weight.ndim > 1 and weight.numel()
        wanted = wanted and plain and not name.endswith("bias")
        if wanted and _packed.can_quantise(weight, format, transposed):
            _packed.replace(holders, _packed.quantise(weight, format, transposed))
    for weight in model.parameters():  # One mapped weight would keep the whole file mapped.
        if type(weight) is torch.nn.Parameter and weight.is_cpu:
            weight.data = weight.data.clone()


def _move(model: Module, device: Any, budget: int | None, host: Context | None) -> None:
    """Moves the model. With a budget the experts stay on the CPU, and each layer gets an equal
    share of the budget for copies."""
    layers = [] if budget is None else _splittable(model)
    kept = [layer.cpu()._parameters for layer in layers]
    for layer in layers:
        vars(layer).pop(_split.SPLIT, None)
        layer._parameters = {}
    try:
        model.to(device)
    finally:
        for layer, parameters in zip(layers, kept, strict=True):
            layer._parameters = parameters
    for layer in layers:
        _split.split(layer, device, (budget or 0) // len(layers), host)


def _replace(module: Module) -> str | None:
    """Patches one module, or returns why it cannot be. A patched module is checked again."""
    rule = _swap.rule_for(module)
    obstacle = (rule.obstacle(module) or _swap.common_obstacle(module)) if rule else None
    packed = any(type(weight) is Packed for weight in module._parameters.values())
    opaque = packed or _split.split_of(module) is not None
    _swap.apply(module, None if obstacle else rule, opaque)
    return obstacle


def _replace_layers(model: Module, report: Report) -> None:
    obstacles = {module: _replace(module) for module in model.modules()}
    owners: dict[Module, Module] = {}  # The innermost transformers model around each module.
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            owners |= dict.fromkeys(module.modules(), module)
        if _attention.is_attention(module):
            kind, why = "attention", _attention.apply(module, owners.get(module))
        elif rule := _swap.rule_for(module):
            kind, why = _swap.KINDS[rule], obstacles[module] or rule.falls_back(module)
        elif not (why := _unknown.reason(module)):
            continue
        if why:
            report.left[name] = why
        else:
            report.replaced[name] = kind


@dataclass(frozen=True)
class Options:
    """The arguments of `patch` that can be checked before there is a model."""

    weights: EightBits | None = None
    device: Any = None
    expert_budget: int | None = None
    context: Context | None = None

    def __post_init__(self) -> None:
        choice("weights", self.weights, dict.fromkeys([None, *get_args(EightBits)], 0))
        context, budget, device = self.context, self.expert_budget, self.device
        if not isinstance(context, Context | None):
            raise TypeError(f"context: expected a Context, got {type(context).__name__}")
        if context and context._gpu is not None:
            raise ValueError("context: expected a CPU's; name a GPU as `device`")
        if budget is not None and (integer("expert_budget", budget, bits=64) < 0 or device is None):
            raise ValueError("expert_budget: expected a number of bytes, and a `device`")
        if device is not None:
            as_context(str(device))


def _check(model: Module, options: Options, loads: bool) -> None:
    if options.expert_budget is not None and not _splittable(model):
        raise ValueError("expert_budget: the model has no experts that Tilewright runs")
    if loads or options.weights is not None or options.device is not None:
        offloads = any(getattr(vars(m).get("_hf_hook"), "offload", False) for m in model.modules())
        if offloads or (not loads and any(weight.is_meta for weight in model.parameters())):
            raise ValueError(
                "model: its weights are offloaded or not loaded, so they cannot be changed"
            )


def apply(model: Module, options: Options, gguf: Any, progress: bool | None = None) -> Report:
    """Unless `progress` is None, a file's pages are read now, and not by the first token."""
    _check(model, options, gguf is not None)
    report, context = Report(), options.context
    _model.forget(model)
    if gguf is not None:
        from ._gguf import _weights

        # A shared expert's gate, which has one output, is a vector of floats to `moe`.
        linears = (m for m in _linears(model) if m.out_features > 1)
        multiplied = {*linears, *_usable(model, _moe.EXPERTS)}
        plan = _weights.Plan(multiplied, options.weights is not None, options.device)
        report.widened = _weights.load(model, gguf, plan, progress)
    try:
        if options.weights is not None:
            _quantise(model, options.weights)
        if options.device is not None:
            device = torch.empty(0, device=options.device).device
            _move(model, device, options.expert_budget, context)
    finally:  # Even after running out of memory, the weights packed so far need their kernels.
        _replace_layers(model, report)
    for module in model.modules() if context else ():
        vars(module)[CONTEXT] = context
    for weight in model.parameters() if context and context._has_own_nodes else ():
        for part in _packed.stored(weight) if weight.is_cpu else ():
            context.bind_memory(part)  # type: ignore[union-attr]
    report.no_program = _model.apply(model, report)
    model.__dict__[_REPORT] = report
    return report


def patch(
    model: Module,
    *,
    weights: EightBits | None = None,
    gguf: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    expert_budget: int | None = None,
    context: Context | None = None,
) -> Report:
    """Makes a model's recurrent layers, attention, linears, MLPs, norms, routers and experts run on
    Tilewright, and returns a report. A layer still runs its own code in calls that Tilewright
    cannot serve, such as those that need gradients. On the CPU, each decode step of a known
    family replays one `Program`, and so does each piece of a prompt.

    Args:
        weights: Quantises the dense matrices of linears and experts, and frees them.
        gguf: A file of this model, from which all its weights are taken, mapped and still
            quantised. The model's own may be on the meta device.
        device: The device that the model is then moved to.
        expert_budget: The experts stay on the CPU, and `device` gets copies of as many as fit into
            this many bytes. See `rebalance`.
        context: Runs the work on the CPU. If it was given NUMA nodes, the weights move to them.
    """
    return apply(model, Options(weights, device, expert_budget, context), gguf)


def report_of(model: Module) -> Report:
    """Returns the report of the last `patch` of this model, or of its `load`."""
    if _REPORT not in vars(model):
        raise ValueError("model: has not been patched")
    report: Report = vars(model)[_REPORT]
    return report


def rebalance(model: Module) -> None:
    """Refills each split layer's GPU copies with the experts that were used most since the last
    call of this function."""
    for module in model.modules():
        if own := _split.split_of(module):
            own.experts.place(forget=True)


def unpatch(model: Module) -> None:
    """Restores the model's own code. Quantised weights become dense again, with their rounded
    values. Nothing changes device, so move a model whose experts were split before running it."""
    _model.forget(model)
    trains = any(weight.requires_grad for weight in model.parameters())
    for holders in _packed.owners(model):
        if type(weight := getattr(*holders[0])) is Packed:
            _packed.replace(holders, weight.dense(), trains)
    for module in model.modules():
        _attention.restore(module)
        _swap.apply(module, None)
        vars(module).pop(CONTEXT, None)
        vars(module).pop(_REPORT, None)
        vars(module).pop(_model.DECODER, None)
        vars(module).pop(_split.SPLIT, None)
