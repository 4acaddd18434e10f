"""The GDN layers of Qwen3-Next, Qwen3.5, Qwen3.5-MoE and OLMo Hybrid."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from ...gdn import gdn_layer
from .._calls import Module, Tensor, context_for, has_backend, has_global_hooks, is_plain_inference
from ._swap import Rule, is_wrapped, stock_class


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
_GPU_FUNCTIONS = {
    "fla": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_update"),
}


def _fused_modules(stock: type) -> dict[str, Any]:
    """Returns the names and stock classes of the submodules whose work gdn_layer does."""
    norm = stock.__name__.replace("GatedDeltaNet", "RMSNormGated")
    return {
        "conv1d": torch.nn.Conv1d,
        _FAMILIES[stock.__name__].norm: getattr(sys.modules[stock.__module__], norm),
    }


@contextlib.contextmanager
def _weights_in_place(*modules: Module) -> Iterator[None]:
    """Fetches the modules' offloaded weights. accelerate would do so when a module is called, but
    fused modules never are."""
    hooked = [module for module in modules if "_hf_hook" in module.__dict__]
    for module in hooked:
        module._hf_hook.pre_forward(module)
    try:
        yield
    finally:
        for module in hooked:
            module._hf_hook.post_forward(module, ())


_runs_on = torch.compiler.assume_constant_result(lambda device: has_backend(device))


def _altered_module(layer: Module) -> str | None:
    for name, kind in _fused_modules(stock_class(layer)).items():
        module = layer._modules[name]
        if type(module) is not kind or module._forward_hooks or module._forward_pre_hooks:
            return name
        if is_wrapped(module):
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
    return True


def _can_take(layer: Module, x: Tensor, mask: Tensor, cache: Any, options: dict[str, Any]) -> bool:
    if not _runs_on(x.device) or not is_plain_inference(x, layer.parameters()):
        return False
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return False
    if has_global_hooks() or _altered_module(layer):
        return False
    if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
        return False
    return cache is None or _can_update(cache, layer.layer_idx, x)


def _count_tokens(own: Any, tokens: int) -> None:
    if hasattr(own, "cumulative_length_linear"):  # Not in older versions.
        own.cumulative_length_linear.add_(tokens)


def start_states(
    own: Any, like: Tensor, batch: int, window_shape: tuple[int, ...], state_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Returns states of zeros as `_states` does, and gives them to a cache's layer if there is one.
    The shapes are those in the cache, without the batch axis."""
    heads, keys, values = state_shape
    window = like.new_zeros((batch, *window_shape))
    state = like.new_zeros((batch, heads, values, keys), dtype=torch.float32)
    if own is not None:
        own.update_conv_state(window, conv_kernel_size=window_shape[1])
        own.update_recurrent_state(state.mT)
        _count_tokens(own, -window_shape[1])  # The zeros of the first window are not tokens.
    return window, state


def state_shapes(layer: Module) -> tuple[tuple[int, ...], tuple[int, ...]]:
    state = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    return (layer.conv_dim, layer.conv_kernel_size), state


def _states(layer: Module, own: Any, batch: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the conv state, and the recurrent state as [B, Hv, V, K], which is a transposed view
    of the cache's."""
    if own is None or not own.has_previous_state[0]:
        zeros = start_states(own, like, batch, *state_shapes(layer))
        if own is None:
            return zeros
    return own.conv_states[0], own.recurrent_states[0].mT


def _conv_inputs(layer: Module, qkv: Tensor) -> Tensor:
    """Returns the convolution's input [T, C]. Qwen3-Next interleaves q, k, v and z by key head."""
    if qkv.shape[1] == layer.conv_dim:
        return qkv
    values = layer.value_dim // layer.num_k_heads
    sizes = [layer.head_k_dim, layer.head_k_dim, values, values]
    parts = qkv.unflatten(1, (layer.num_k_heads, -1)).split(sizes, 2)
    return torch.cat([part.flatten(1) for part in parts[:3]], 1)


def _recording(
    layer: Module, own: Any, batch: int, qkv: Tensor, step: Callable[..., Tensor]
) -> Tensor:
    """Runs `step` for a cache that can be rolled back, as in speculative decoding. Such a cache
    needs every token's input to the convolution, and the states after the last few tokens. It saves
    its old state itself, so the op works on a separate pool with a row of slots for each kept
    state."""
    tokens, width = len(qkv) // batch, layer.conv_kernel_size
    kept = min(getattr(own, "recurrent_states_to_keep", 0) + 1, tokens)
    windows = qkv.new_zeros((kept, batch, layer.conv_dim, width))
    shape = kept, batch, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim
    states = qkv.new_zeros(shape, dtype=torch.float32)
    if own.has_previous_state[0]:
        past = own.conv_states[0][..., -width:]
        windows[-1, :, :, width - past.shape[-1] :] = past
        states[-1] = own.recurrent_states[0].mT
    slots = torch.arange(kept * batch, device=qkv.device).view(kept, batch)
    checkpoints = None
    if kept > 1:
        checkpoints = torch.nn.functional.pad(slots.T, (tokens - kept, 0), value=-1).flatten()
    out = step(
        windows.flatten(0, 1), states.flatten(0, 1), slots=slots[-1], checkpoints=checkpoints
    )
    inputs = _conv_inputs(layer, qkv).unflatten(0, (batch, tokens))
    own.update_conv_state(inputs.mT, conv_kernel_size=width)
    own.update_recurrent_state([*states.mT] if kept > 1 else states[0].mT)
    return out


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


def _run(layer: Module, x: Tensor, cache: Any, mask: Tensor) -> Tensor:
    family = _FAMILIES[layer._stock.__name__]
    if mask is not None:
        x = (x * mask[:, :, None]).to(x.dtype)
    batch, tokens, _ = x.shape
    projections = [p if p is None else p.flatten(0, 1) for p in family.project(layer, x)]
    qkv, z, b, a = projections
    norm = getattr(layer, family.norm)
    own = None if cache is None else cache.layers[layer.layer_idx]

    def step(window: Tensor, state: Tensor, **slots: Tensor) -> Tensor:
        return gdn_layer(
            qkv,
            z,
            b,
            a,
            window,
            state,
            **options_of(layer),
            cu_seqlens=None if batch == 1 else torch.arange(batch + 1, device=x.device) * tokens,
            context=context_for(layer, x),
            **slots,
        )

    with _weights_in_place(layer.conv1d, norm):
        if own is not None and own.record_past:
            out = _recording(layer, own, batch, qkv, step)
        else:
            out = step(*_states(layer, own, batch, qkv))
            _count_tokens(own, tokens)
    return getattr(layer, family.output)(out.view(batch, tokens, out.shape[1]))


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


def _forward(self: Module, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
    """Finds the cache by its type, since its name differs between versions of transformers."""
    cache = next((given for given in (*args, *options.values()) if isinstance(given, Cache)), None)
    mask = args[1] if len(args) > 1 else options.get("attention_mask")
    if _can_take(self, hidden_states, mask, cache, options):
        return _run(self, hidden_states, cache, mask)
    if hidden_states.is_cpu and not torch.compiler.is_compiling():
        _keep_gpu_kernels_off_cpu(self._stock.__module__)
    return self._stock.forward(self, hidden_states, *args, **options)


# A cache that held anything else would not be kept up to date.
_CACHE_FIELDS = {
    "conv_states", "recurrent_states", "is_conv_states_initialized",
    "is_recurrent_states_initialized", "has_previous_state", "conv_kernel_size", "number_of_states",
    "device", "dtype", "record_past", "cumulative_length_linear",
}  # fmt: skip


def _obstacle(layer: Module) -> str | None:
    kind = stock_class(layer)
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not a known layer"
    if unknown := vars(LinearAttentionLayer()).keys() - _CACHE_FIELDS:
        return f"the cache of this version of transformers also holds {min(unknown)}"
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation}"
    if max(layer.head_k_dim, layer.head_v_dim) > 256 or layer.conv_kernel_size > 16:
        return "its heads or its convolution are too large"
    name = _altered_module(layer)
    return name and f"its {name} is hooked or replaced"


RULE = Rule(
    lambda kind: any(base.__name__.endswith("GatedDeltaNet") for base in kind.__mro__),
    _obstacle,
    _forward,
)
