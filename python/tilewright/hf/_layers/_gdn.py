"""The GDN layers of Qwen3-Next, Qwen3.5, Qwen3.5-MoE, Qwen4, LaraMini and OLMo Hybrid."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...gdn import gdn_layer
from ...norm import GATE_ACTIVATIONS
from .._calls import Module, Tensor
from ._recurrent import Mixer, Shapes, Step, rule_of
from ._swap import stock_class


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
    "Qwen4TextGatedDeltaNet": _QWEN3_5,
    "Qwen4MoeTextGatedDeltaNet": _QWEN3_5,
    "Qwen4ExpTextGatedDeltaNet": _QWEN3_5,
    "LaraMiniGatedDeltaNet": _QWEN3_5,
    "OlmoHybridGatedDeltaNet": _Family(_project_olmo, "o_norm", "o_proj"),
}
_GPU_FUNCTIONS = {
    "fla": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_update"),
}


def state_shapes(layer: Module) -> Shapes:
    state = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    return (layer.conv_dim, layer.conv_kernel_size), state


def _conv_inputs(layer: Module, qkv: Tensor) -> Tensor:
    """Returns the convolution's input [T, C]. Qwen3-Next interleaves q, k, v and z by key head."""
    if qkv.shape[1] == layer.conv_dim:
        return qkv
    values = layer.value_dim // layer.num_k_heads
    sizes = [layer.head_k_dim, layer.head_k_dim, values, values]
    parts = qkv.unflatten(1, (layer.num_k_heads, -1)).split(sizes, 2)
    return torch.cat([part.flatten(1) for part in parts[:3]], 1)


def options_of(layer: Module) -> dict[str, Any]:
    """Returns the keywords of gdn_layer that come from the layer."""
    norm = getattr(layer, _FAMILIES[layer._stock.__name__].norm)
    return {
        "conv_weight": layer.conv1d.weight[:, 0],
        "conv_bias": layer.conv1d.bias,
        "a_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "norm_weight": norm.weight,
        "eps": norm.variance_epsilon,
        "activation": norm.activation,
        "negative_eigenvalues": getattr(layer, "allow_neg_eigval", False),
    }


def _odd_setting(layer: Module) -> str | None:
    activation = getattr(layer, _FAMILIES[stock_class(layer).__name__].norm).activation
    return None if activation in GATE_ACTIVATIONS else f"its norm's gate is {activation}"


def _project(layer: Module, x: Tensor, mask: Tensor, own: Any) -> tuple[Tensor, Step]:
    family = _FAMILIES[layer._stock.__name__]
    qkv, z, b, a = [p if p is None else p.flatten(0, 1) for p in family.project(layer, x)]

    def step(window: Tensor, state: Tensor, **batch: Any) -> Tensor:
        return gdn_layer(qkv, z, b, a, window, state, **options_of(layer), **batch)

    return qkv, step


def without_kernel_module(function: Any) -> Any:
    """Returns a function of transformers out of the module in which the package `kernels` wraps
    it."""
    if isinstance(function, torch.nn.Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return function


def _in_torch_on_cpu(chosen: Callable[..., Any]) -> Callable[..., Any]:
    reference = inspect.unwrap(without_kernel_module(chosen))  # transformers' torch code.

    @functools.wraps(reference)
    def function(x: Tensor, *args: Any, **options: Any) -> Any:
        # The torch implementation would treat packed sequences as one.
        packed = options.get("cu_seqlens") is not None or options.get("seq_idx") is not None
        return (reference if x.is_cpu and not packed else chosen)(x, *args, **options)

    return function


@functools.cache
def _keep_gpu_kernels_off_cpu(source: str) -> None:
    """Where fla or causal_conv1d is installed, older versions of transformers give their kernels
    CPU tensors too, on which they fail."""
    names = vars(sys.modules[source])
    for package, functions in _GPU_FUNCTIONS.items():
        for name in functions if sys.modules.get(package) else ():
            names[name] = _in_torch_on_cpu(names[name])


def _before_stock_code(layer: Module, x: Tensor) -> None:
    if x.is_cpu and not torch.compiler.is_compiling():
        _keep_gpu_kernels_off_cpu(layer._stock.__module__)


_MIXERS = {
    name: Mixer(
        {family.norm: "RMSNormGated"},
        state_shapes,
        _project,
        family.output,
        _conv_inputs,
        odd_setting=_odd_setting,
        before_stock_code=_before_stock_code,
    )
    for name, family in _FAMILIES.items()
}
RULE = rule_of(_MIXERS, "GatedDeltaNet")
