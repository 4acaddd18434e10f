"""Runs a transformers model's attention on Tilewright, and the GDN layers of Qwen3-Next, Qwen3.5,
Qwen3.5-MoE and OLMo Hybrid. Only the given instance changes; its weights and caches do not."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from ._hf_calls import DTYPES, Module, Tensor, is_plain_inference
from ._library import UnsupportedError
from .context import handle_of
from .gdn import gdn_layer


@dataclass(frozen=True)
class _Family:
    project: Callable[[Module, Tensor], tuple[Tensor, ...]]  # To qkv, z, b and a.
    norm: str = "norm"
    output: str = "out_proj"


def _project_olmo(m: Module, x: Tensor) -> tuple[Tensor, ...]:
    qkv = torch.cat([m.q_proj(x), m.k_proj(x), m.v_proj(x)], -1)
    return qkv, m.g_proj(x), m.b_proj(x), m.a_proj(x)


_QWEN3_5 = _Family(lambda m, x: (m.in_proj_qkv(x), m.in_proj_z(x), m.in_proj_b(x), m.in_proj_a(x)))
_FAMILIES = {
    "Qwen3NextGatedDeltaNet": _Family(
        lambda m, x: (m.in_proj_qkvz(x), None, m.in_proj_ba(x), None)
    ),
    "Qwen3_5GatedDeltaNet": _QWEN3_5,
    "Qwen3_5MoeGatedDeltaNet": _QWEN3_5,
    "OlmoHybridGatedDeltaNet": _Family(_project_olmo, "o_norm", "o_proj"),
}


def _fused_modules(stock: type) -> dict[str, Any]:
    """The names and stock classes of the submodules whose work gdn_layer does."""
    norm = stock.__name__.replace("GatedDeltaNet", "RMSNormGated")
    return {
        "conv1d": torch.nn.Conv1d,
        _FAMILIES[stock.__name__].norm: getattr(sys.modules[stock.__module__], norm),
    }


def _is_wrapped(module: Module) -> bool:
    """The hook with which accelerate carries out a `device_map` does not count."""
    own = module.__dict__
    if "_hf_hook" not in own:
        return "forward" in own
    return not (
        type(own["_hf_hook"]).__name__ == "AlignDevicesHook"
        and isinstance(own["forward"], functools.partial)
        and getattr(own["_old_forward"], "__func__", None) is type(module).forward
    )


@contextlib.contextmanager
def _weights_in_place(*modules: Module) -> Iterator[None]:
    """accelerate fetches offloaded weights when their module is called, which these are not."""
    hooked = [module for module in modules if "_hf_hook" in module.__dict__]
    for module in hooked:
        module._hf_hook.pre_forward(module)
    try:
        yield
    finally:
        for module in hooked:
            module._hf_hook.post_forward(module, ())


@functools.cache
def _has_backend(device: Any) -> bool:
    if device.type != "cuda":
        return bool(device.type == "cpu")
    try:
        handle_of(None, device.index or 0)
    except UnsupportedError:
        return False
    return True


_runs_on = torch.compiler.assume_constant_result(lambda device: _has_backend(device))


def _altered_module(layer: Module, fused: dict[str, Any]) -> str | None:
    for name, kind in fused.items():
        module = layer._modules[name]
        if type(module) is not kind or module._forward_hooks or module._forward_pre_hooks:
            return name
        if _is_wrapped(module):
            return name
    return None


def _can_update(cache: Any, index: int, x: Tensor) -> bool:
    if index >= len(cache.layers):
        return False
    own = cache.layers[index]
    for state in own.conv_states[0], own.recurrent_states[0]:
        # Even under no_grad: autograd would not notice that a tensor it saved was overwritten.
        if state is not None and (
            state.requires_grad or state.shape[0] != x.shape[0] or state.device != x.device
        ):
            return False
    return not own.record_past


def _can_take(layer: Module, x: Tensor, cache: Any, options: dict[str, Any]) -> bool:
    if not _runs_on(x.device) or not is_plain_inference(x, layer.parameters()):
        return False
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
        return False
    return cache is None or _can_update(cache, layer.layer_idx, x)


def _states(layer: Module, cache: Any, batch: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The conv state, and the recurrent one as [B, Hv, V, K]. The cache holds that transposed."""
    own = None if cache is None else cache.layers[layer.layer_idx]
    if own is None or not own.has_previous_state[0]:
        window = like.new_zeros((batch, layer.conv_dim, layer.conv_kernel_size))
        shape = batch, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim
        state = like.new_zeros(shape, dtype=torch.float32)
        if own is None:
            return window, state
        own.update_conv_state(window, conv_kernel_size=layer.conv_kernel_size)
        own.update_recurrent_state(state.mT)
    return own.conv_states[0], own.recurrent_states[0].mT


def _forward(layer: Module, family: _Family, x: Tensor, cache: Any, mask: Tensor) -> Tensor:
    if mask is not None:
        x = (x * mask[:, :, None]).to(x.dtype)
    batch, tokens, _ = x.shape
    projections = [p if p is None else p.flatten(0, 1) for p in family.project(layer, x)]
    qkv, z, b, a = projections
    norm = getattr(layer, family.norm)
    with _weights_in_place(layer.conv1d, norm):
        out = gdn_layer(
            *(qkv, z, b, a),
            *_states(layer, cache, batch, qkv),
            conv_weight=layer.conv1d.weight[:, 0],
            conv_bias=layer.conv1d.bias,
            a_log=layer.A_log,
            dt_bias=layer.dt_bias,
            norm_weight=norm.weight,
            eps=norm.variance_epsilon,
            activation=norm.activation,
            negative_eigenvalues=getattr(layer, "allow_neg_eigval", False),
            cu_seqlens=None if batch == 1 else torch.arange(batch + 1, device=x.device) * tokens,
        )
    return getattr(layer, family.output)(out.view(batch, tokens, out.shape[1]))


@functools.cache
def _patched_class(stock: Any) -> type:
    family, fused = _FAMILIES[stock.__name__], _fused_modules(stock)

    def forward(
        self: Module,
        hidden_states: Tensor,
        cache_params: Any = None,
        attention_mask: Tensor = None,
        **options: Any,
    ) -> Tensor:
        if _can_take(self, hidden_states, cache_params, options) and not _altered_module(
            self, fused
        ):
            return _forward(self, family, hidden_states, cache_params, attention_mask)
        return stock.forward(self, hidden_states, cache_params, attention_mask, **options)

    return type(stock.__name__, (stock,), {"forward": forward, "_tilewright_stock": stock})


def _obstacle(layer: Module, kind: type) -> str | None:
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not a known layer"
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation}"
    if max(layer.head_k_dim, layer.head_v_dim) > 256 or layer.conv_kernel_size > 16:
        return "its heads or its convolution are too large"
    if _is_wrapped(layer):
        return "another library has wrapped it"
    if name := _altered_module(layer, _fused_modules(kind)):
        return f"its {name} is hooked or replaced"
    if layer.conv1d.weight.dtype not in DTYPES:
        return f"its weights are {layer.conv1d.weight.dtype}"
    placed = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    device = layer.A_log.device if placed is None else torch.device(placed)
    return None if _has_backend(device) else f"there is no backend for {device}"


def _set_class(layer: Module, kind: Any) -> None:
    """accelerate keeps the method that it wrapped."""
    if getattr(vars(layer).get("_old_forward"), "__func__", None) is type(layer).forward:
        layer._old_forward = MethodType(kind.forward, layer)
    layer.__class__ = kind


@dataclass
class Report:
    """The names of the layers that now run on Tilewright, and of the others with the reason."""

    replaced: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"replaced {len(self.replaced)} GDN and attention layers; other kinds are unchanged"
        ]
        return "\n".join([*lines, *(f"left {name}: {why}" for name, why in self.left.items())])


def patch(model: Module) -> Report:
    """A replaced layer still runs its own code in calls that Tilewright cannot stand in for, such
    as those that need gradients. docs/integration.md lists them."""
    from . import _hf_attention  # It imports transformers, which takes seconds.

    report = Report()
    for name, layer in model.named_modules():
        # A layer that is already patched is judged again, since it may have changed.
        stock = vars(type(layer)).get("_tilewright_stock", type(layer))
        if not any(base.__name__.endswith("GatedDeltaNet") for base in stock.__mro__):
            continue
        if obstacle := _obstacle(layer, stock):
            _set_class(layer, stock)
            report.left[name] = obstacle
        else:
            _set_class(layer, _patched_class(stock))
            report.replaced.append(name)
    for name, obstacle in _hf_attention.route(model).items():
        if obstacle:
            report.left[name] = obstacle
        else:
            report.replaced.append(name)
    return report


def unpatch(model: Module) -> None:
    from . import _hf_attention

    _hf_attention.restore(model)
    for layer in model.modules():
        if hasattr(layer, "_tilewright_stock"):
            _set_class(layer, layer._tilewright_stock)
