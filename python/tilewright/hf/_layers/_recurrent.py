"""What the GDN, KDA and Mamba-2 layers share: their states in transformers' cache, and the checks
of a layer and of a call."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from .._calls import (
    NO_GPU_KERNEL,
    Module,
    Tensor,
    context_for,
    has_backend,
    has_global_hooks,
    is_plain_inference,
)
from ._swap import Rule, is_wrapped, stock_class

Shapes = tuple[tuple[int, ...], tuple[int, ...]]
# The layer's op, given the conv states, the recurrent states, a context and a batch's keywords.
Step = Callable[..., Tensor]


@dataclass(frozen=True)
class Mixer:
    """Describes one class of transformers."""

    # The attributes whose work the op does, besides conv1d, and how their stock classes' names end.
    # The beginnings differ between versions of transformers.
    fused: dict[str, str]
    # Those of a sequence's conv state and recurrent state in the cache.
    shapes: Callable[[Module], Shapes]
    # Given the layer, x, the mask and the cache's layer, runs the input projections. Returns the
    # one that the convolution reads, and the step.
    project: Callable[[Module, Tensor, Tensor, Any], tuple[Tensor, Step]]
    output: str = "out_proj"
    # The convolution's input [T, C] out of that projection.
    conv_inputs: Callable[[Module, Tensor], Tensor] = lambda layer, projected: projected
    transposed: bool = True  # Whether the op's state is the transpose of the cache's.
    cpu_only: bool = False
    # Why the op cannot take the layer's settings, or None.
    odd_setting: Callable[[Module], str | None] = lambda layer: None
    # Whether the op follows the stock code on this layer of a cache.
    follows: Callable[[Module, Any], bool] = lambda layer, own: True
    before_stock_code: Callable[[Module, Tensor], None] = lambda layer, x: None

    def view(self, state: Tensor) -> Tensor:
        """Turns the cache's state into the op's, or back."""
        return state.mT if self.transposed else state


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


def _altered_module(layer: Module, mixer: Mixer) -> str | None:
    source = sys.modules[stock_class(layer).__module__]
    for name, ending in {"conv1d": "Conv1d", **mixer.fused}.items():
        module = layer._modules.get(name)
        kind = type(module).__name__
        stock = getattr(torch.nn if name == "conv1d" else source, kind, None)
        if type(module) is not stock or not kind.endswith(ending):
            return name
        if module._forward_hooks or module._forward_pre_hooks or is_wrapped(module):
            return name
    return None


def _odd_setting(layer: Module, mixer: Mixer) -> str | None:
    for name in mixer.fused:
        if (eps := getattr(layer._modules[name], "variance_epsilon", 1)) <= 0:
            return f"the epsilon of its {name} is {eps}"
    return mixer.odd_setting(layer)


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


def _can_take(
    layer: Module, mixer: Mixer, x: Tensor, mask: Tensor, cache: Any, options: dict[str, Any]
) -> bool:
    if mixer.cpu_only and not x.is_cpu:
        return False
    if not _runs_on(x.device) or not is_plain_inference(x, layer.parameters()):
        return False
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return False
    if has_global_hooks() or _altered_module(layer, mixer) or _odd_setting(layer, mixer):
        return False
    if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
        return False
    index = layer.layer_idx
    return cache is None or (
        _can_update(cache, index, x) and mixer.follows(layer, cache.layers[index])
    )


def _count_tokens(own: Any, tokens: int) -> None:
    if hasattr(own, "cumulative_length_linear"):  # Not in older versions.
        own.cumulative_length_linear.add_(tokens)


def start_states(
    own: Any,
    like: Tensor,
    batch: int,
    window_shape: tuple[int, ...],
    state_shape: tuple[int, ...],
    transposed: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns states of zeros as `_states` does, and gives them to a cache's layer if there is one.
    The shapes are those in the cache, without the batch axis."""
    heads, *matrix = state_shape
    window = like.new_zeros((batch, *window_shape))
    shape = batch, heads, *(matrix[::-1] if transposed else matrix)
    state = like.new_zeros(shape, dtype=torch.float32)
    if own is not None:
        own.update_conv_state(window, conv_kernel_size=window_shape[1])
        own.update_recurrent_state(state.mT if transposed else state)
        _count_tokens(own, -window_shape[1])  # The zeros of the first window are not tokens.
    return window, state


def _states(
    layer: Module, mixer: Mixer, own: Any, batch: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the conv state and the recurrent state as the op takes them: views of the cache's."""
    if own is None or not own.has_previous_state[0]:
        zeros = start_states(own, like, batch, *mixer.shapes(layer), mixer.transposed)
        if own is None:
            return zeros
    return own.conv_states[0], mixer.view(own.recurrent_states[0])


def _recording(
    layer: Module, mixer: Mixer, own: Any, batch: int, inputs: Tensor, step: Step
) -> Tensor:
    """Runs `step` for a cache that can be rolled back, as in speculative decoding. Such a cache
    needs every token's input to the convolution, and the states after the last few tokens. It saves
    its old state itself, so the op works on a separate pool with a row of slots for each kept
    state."""
    tokens, width = len(inputs) // batch, layer.conv_kernel_size
    kept = min(getattr(own, "recurrent_states_to_keep", 0) + 1, tokens)
    zeros = start_states(None, inputs, kept * batch, *mixer.shapes(layer), mixer.transposed)
    windows, states = (pool.unflatten(0, (kept, batch)) for pool in zeros)
    if own.has_previous_state[0]:
        past = own.conv_states[0][..., -width:]
        windows[-1, :, :, width - past.shape[-1] :] = past
        states[-1] = mixer.view(own.recurrent_states[0])
    slots = torch.arange(kept * batch, device=inputs.device).view(kept, batch)
    checkpoints = None
    if kept > 1:
        checkpoints = torch.nn.functional.pad(slots.T, (tokens - kept, 0), value=-1).flatten()
    out = step(*zeros, slots=slots[-1], checkpoints=checkpoints)
    own.update_conv_state(inputs.unflatten(0, (batch, tokens)).mT, conv_kernel_size=width)
    own.update_recurrent_state([*mixer.view(states)] if kept > 1 else mixer.view(states[0]))
    return out


def _run(layer: Module, mixer: Mixer, x: Tensor, cache: Any, mask: Tensor) -> Tensor:
    if mask is not None:
        x = (x * mask[:, :, None]).to(x.dtype)
    batch, tokens, _ = x.shape
    own = None if cache is None else cache.layers[layer.layer_idx]
    projected, op = mixer.project(layer, x, mask, own)

    def step(window: Tensor, state: Tensor, **slots: Tensor) -> Tensor:
        bounds = None if batch == 1 else torch.arange(batch + 1, device=x.device) * tokens
        return op(window, state, cu_seqlens=bounds, context=context_for(layer, x), **slots)

    with _weights_in_place(layer.conv1d, *(getattr(layer, name) for name in mixer.fused)):
        if own is not None and own.record_past:
            out = _recording(layer, mixer, own, batch, mixer.conv_inputs(layer, projected), step)
        else:
            out = step(*_states(layer, mixer, own, batch, projected))
            _count_tokens(own, tokens)
    return getattr(layer, mixer.output)(out.view(batch, tokens, out.shape[1]))


# A cache that held anything else would not be kept up to date.
_CACHE_FIELDS = {
    "conv_states", "recurrent_states", "is_conv_states_initialized",
    "is_recurrent_states_initialized", "has_previous_state", "conv_kernel_size", "number_of_states",
    "device", "dtype", "record_past", "cumulative_length_linear",
}  # fmt: skip


def _obstacle(layer: Module, mixers: dict[str, Mixer]) -> str | None:
    kind = stock_class(layer)
    if kind.__name__ not in mixers or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not a known layer"
    if unknown := vars(LinearAttentionLayer()).keys() - _CACHE_FIELDS:
        return f"the cache of this version of transformers also holds {min(unknown)}"
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation}"
    mixer = mixers[kind.__name__]
    if max(mixer.shapes(layer)[1][1:]) > 256 or layer.conv_kernel_size > 16:
        return "its heads or its convolution are too large"
    name = _altered_module(layer, mixer)
    return f"its {name} is hooked or replaced" if name else _odd_setting(layer, mixer)


def rule_of(mixers: dict[str, Mixer], ending: str | None = None) -> Rule:
    """Returns the rule for the classes that `mixers` names. It also matches their subclasses and
    those whose names have the ending, so that a report says why they are left."""
    endings = ending or tuple(mixers)

    def forward(self: Module, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        # The cache is found by its type, since its name differs between versions of transformers.
        cache = next((x for x in (*args, *options.values()) if isinstance(x, Cache)), None)
        mask = args[1] if len(args) > 1 else options.get("attention_mask")
        mixer = mixers[self._stock.__name__]
        if _can_take(self, mixer, hidden_states, mask, cache, options):
            return _run(self, mixer, hidden_states, cache, mask)
        mixer.before_stock_code(self, hidden_states)
        return self._stock.forward(self, hidden_states, *args, **options)

    def falls_back(layer: Module) -> str | None:
        mixer = mixers[stock_class(layer).__name__]
        on_gpu = mixer.cpu_only and layer.conv1d.weight.is_cuda
        return NO_GPU_KERNEL if on_gpu else None

    return Rule(
        lambda kind: any(base.__name__.endswith(endings) for base in kind.__mro__),
        lambda layer: _obstacle(layer, mixers),
        forward,
        falls_back,
    )
