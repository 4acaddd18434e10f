"""GDN and KDA with the signatures and meaning of flash-linear-attention 0.5, forward only.

Inputs are torch tensors [B, T, H, ...]. The state is [N, Hv, K, V] unless `state_v_first`; the
initial one is left as it is, and the final one is float32."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ._library import UnsupportedError
from .gdn import gdn_decode, gdn_prefill
from .kda import kda_decode, kda_prefill

Tensor = Any


class _Gates(NamedTuple):
    """The arguments that say how to activate g and beta."""

    use_gate_in_kernel: bool
    A_log: Tensor
    dt_bias: Tensor
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    lower_bound: float | None = None


class _States(NamedTuple):
    """The arguments that describe the sequences and their states."""

    initial_state: Tensor
    output_final_state: bool
    state_v_first: bool
    cu_seqlens: Tensor


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name}: is not supported")


def _check_inputs(inputs: dict[str, Tensor], others: dict[str, Tensor], is_kda: bool) -> None:
    for name, tensor in (inputs | others).items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f"{name}: requires a gradient, but this is forward only")
    for name, tensor in inputs.items():
        rank = 3 if name == "beta" or (name == "g" and not is_kda) else 4
        if tensor is None:
            raise TypeError(f"{name}: expected a tensor, got None")
        if tensor.dim() != rank or tensor.shape[:2] != inputs["q"].shape[:2]:
            raise ValueError(f"{name}: expected {rank} axes from [B, T], got {tuple(tensor.shape)}")


def _gate_options(gates: _Gates, is_kda: bool) -> dict[str, Any]:
    """Checks the gates' arguments, and returns them as the op's keywords."""
    raw, A_log, dt_bias, sigmoid, doubled, lower_bound = gates
    if doubled and not sigmoid:
        raise ValueError("allow_neg_eigval: needs use_beta_sigmoid_in_kernel")
    if raw and A_log is None:
        raise ValueError("A_log: is needed with use_gate_in_kernel")
    if not raw and (A_log is not None or dt_bias is not None):
        raise ValueError(f"{'dt_bias' if A_log is None else 'A_log'}: needs use_gate_in_kernel")
    options: dict[str, Any] = {}
    if sigmoid:
        options["beta_activation"] = "double_sigmoid" if doubled else "sigmoid"
    if is_kda and raw:  # Kimi Linear's A_log is [1, 1, Hv, 1].
        A_log, dt_bias = A_log.flatten(), None if dt_bias is None else dt_bias.flatten()
        options["lower_bound"] = lower_bound
    return options | {"a_log": A_log, "dt_bias": dt_bias}


def _run(
    rule: Callable[..., Tensor],
    tensors: tuple[Tensor, ...],
    scale: float | None,
    l2norm: bool,
    gates: _Gates,
    states: _States,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Runs either form of the rule. `keywords` are the caller's extra keyword arguments."""
    initial_state, output_final_state, state_v_first, cu_seqlens = states
    if "transpose_state_layout" in keywords:
        renamed = "transpose_state_layout: is the deprecated name of state_v_first"
        if state_v_first:
            raise ValueError(f"{renamed}; pass only one")
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            warnings.warn(renamed, DeprecationWarning, stacklevel=3)
        state_v_first = keywords.pop("transpose_state_layout")
    _refuse(**keywords)
    is_kda = rule is kda_prefill or rule is kda_decode
    is_recurrent = rule is gdn_decode or rule is kda_decode
    inputs = dict(zip(("q", "k", "v", "g", "beta"), tensors, strict=True))
    others = {"initial_state": initial_state, "A_log": gates.A_log, "dt_bias": gates.dt_bias}
    _check_inputs(inputs, others, is_kda)
    options = _gate_options(gates, is_kda)

    q, v = inputs["q"], inputs["v"]
    batch, tokens, heads, value_dim = v.shape
    if cu_seqlens is not None and batch != 1:
        raise ValueError(f"cu_seqlens: needs a batch of 1, got {batch}")
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    out = v.new_empty((batch * tokens, heads, value_dim), dtype=(v if is_recurrent else q).dtype)
    # A GPU writes nothing if it finds the caller's bounds wrong, and only a later call can raise.
    if cu_seqlens is not None and v.is_cuda:
        out.fill_(torch.nan)
    # A GPU needs a launch to check the bounds, so they are left out where they are the default.
    if cu_seqlens is None and (tokens if is_recurrent else batch) != 1:
        cu_seqlens = torch.arange(batch + 1, device=v.device) * tokens

    def as_given(state: Tensor) -> Tensor:
        return state if state_v_first else state.mT

    # Whatever layout the caller sees, the state is stored as [V, K], which is fastest.
    allocate = v.new_zeros if initial_state is None else v.new_empty
    state = allocate((sequences, heads, value_dim, q.shape[3]), dtype=torch.float32)
    if initial_state is not None:
        if initial_state.shape != as_given(state).shape:
            expected, got = tuple(as_given(state).shape), tuple(initial_state.shape)
            raise ValueError(f"initial_state: expected shape {expected}, got {got}")
        as_given(state).copy_(initial_state)
    rows = (tensor.flatten(0, 1) for tensor in tensors)
    rule(*rows, state, l2norm=l2norm, scale=scale, cu_seqlens=cu_seqlens, out=out, **options)
    return out.view(v.shape), as_given(state).contiguous() if output_final_state else None


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor = None,
    cu_seqlens_cpu: Tensor = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Runs the chunked form, and returns the output in q's dtype and the final state or None.
    `cu_seqlens_cpu` and `chunk_size` are accepted and ignored, since they do not change the
    result."""
    _refuse(cp_context=cp_context)
    kwargs.pop("chunk_size", None)
    use_gate_in_kernel = kwargs.pop("use_gate_in_kernel", False)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    beta_options = use_beta_sigmoid_in_kernel, allow_neg_eigval
    gates = _Gates(use_gate_in_kernel, A_log, dt_bias, *beta_options)
    states = _States(initial_state, output_final_state, state_v_first, cu_seqlens)
    inputs = q, k, v, g, beta
    return _run(gdn_prefill, inputs, scale, use_qk_l2norm_in_kernel, gates, states, kwargs)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor = None,
    gk: Tensor = None,
    gv: Tensor = None,
    beta: Tensor = None,
    scale: float | None = None,
    initial_state: Tensor = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor = None,
    dt_bias: Tensor = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Runs the recurrent form, and returns the output in v's dtype and the final state or None. By
    default g is 0 and beta is 1."""
    _refuse(gk=gk, gv=gv)
    if use_gate_in_kernel and g is None:
        raise ValueError("g: is needed with use_gate_in_kernel")
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    beta_options = use_beta_sigmoid_in_kernel, allow_neg_eigval
    gates = _Gates(use_gate_in_kernel, A_log, dt_bias, *beta_options)
    states = _States(initial_state, output_final_state, state_v_first, cu_seqlens)
    inputs = q, k, v, g, beta
    return _run(gdn_decode, inputs, scale, use_qk_l2norm_in_kernel, gates, states, kwargs)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor = None,
    cu_seqlens_cpu: Tensor = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Runs KDA's chunked form on the CPU, and returns the output in q's dtype and the final state
    or None. `safe_gate`, `disable_recompute`, `cu_seqlens_cpu` and `chunk_size` do not change the
    result."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states or None)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("lower_bound: is needed with safe_gate and use_gate_in_kernel")
    kwargs.pop("chunk_size", None)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    beta_options = use_beta_sigmoid_in_kernel, allow_neg_eigval
    gates = _Gates(use_gate_in_kernel, A_log, dt_bias, *beta_options, lower_bound)
    states = _States(initial_state, output_final_state, state_v_first, cu_seqlens)
    inputs = q, k, v, g, beta
    return _run(kda_prefill, inputs, scale, use_qk_l2norm_in_kernel, gates, states, kwargs)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor = None,
    dt_bias: Tensor = None,
    scale: float | None = None,
    initial_state: Tensor = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Runs KDA's recurrent form on the CPU, and returns the output in v's dtype and the final state
    or None."""
    beta_options = use_beta_sigmoid_in_kernel, allow_neg_eigval
    gates = _Gates(use_gate_in_kernel, A_log, dt_bias, *beta_options, lower_bound)
    states = _States(initial_state, output_final_state, state_v_first, cu_seqlens)
    inputs = q, k, v, g, beta
    return _run(kda_decode, inputs, scale, use_qk_l2norm_in_kernel, gates, states, kwargs)
