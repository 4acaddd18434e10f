"""The ops by their definitions, in float64. Nothing here uses the library."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

Array = Any  # A NumPy array of any dtype, or a list for an index argument.
Rounding = Callable[[Array], Array]


def wide(x: Array) -> Array:
    """Returns a float64 copy."""
    return np.asarray(x).astype(np.float64)


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """Runs the recurrent form, with one key head per value head. `g` is [T, H], or for KDA
    [T, H, K]. Returns the output and the new state."""
    out, state = np.empty_like(v), state.copy()
    for t in range(len(v)):
        state *= np.exp(g[t]).reshape(len(state), 1, -1)
        update = beta[t][:, None] * (v[t] - (state @ k[t][:, :, None])[..., 0])
        state += update[:, :, None] * k[t][:, None, :]
        out[t] = (state @ q[t][:, :, None])[..., 0]
    return out, state


def gdn_prefill(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, *, l2norm: bool = False,
    scale: float | None = None, cu_seqlens: Array = None, slots: Array = None,
    has_state: Array = None, pad_slot: int = -1, pairing: str = "grouped", a_log: Array = None,
    dt_bias: Array = None, beta_activation: str | None = None, lower_bound: float | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """As tilewright.gdn_prefill, or by the shape of `g` kda_prefill, but returns the output and a
    new pool."""
    q, k, v, g, beta, pool = map(wide, (q, k, v, g, beta, state))
    tokens, key_heads, key_dim = q.shape
    heads = np.arange(v.shape[1])
    if l2norm:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q = q * (key_dim**-0.5 if scale is None else scale)
    source = heads % key_heads if pairing == "tiled" else heads // (len(heads) // key_heads)
    q, k = q[:, source], k[:, source]
    if a_log is not None:
        rate = np.exp(wide(a_log)).reshape(-1, *[1] * (g.ndim - 2))
        g = g + (0 if dt_bias is None else wide(dt_bias).reshape(g.shape[1:]))
        g = lower_bound * sigmoid(rate * g) if lower_bound else -rate * np.logaddexp(0, g)
    if beta_activation is not None:
        beta = sigmoid(beta) * (2 if beta_activation == "double_sigmoid" else 1)

    out = np.zeros_like(v)
    bounds = [0, tokens] if cu_seqlens is None else cu_seqlens
    for i in range(len(bounds) - 1):
        rows = slice(bounds[i], bounds[i + 1])
        slot = i if slots is None else slots[i]
        if rows.start == rows.stop or (slots is not None and slot == pad_slot):
            continue
        start = pool[slot] if has_state is None or has_state[i] else np.zeros_like(pool[slot])
        out[rows], pool[slot] = delta_rule(q[rows], k[rows], v[rows], g[rows], beta[rows], start)
    return out, pool


def softmax(
    x: Array, *, scale: float = 1.0, mask: Array = None, causal: bool = False, log: bool = False
) -> Array:
    y = wide(x) * scale
    if mask is not None:
        y = np.where(mask, y, -np.inf) if mask.dtype in (bool, np.uint8) else y + wide(mask)
    if causal:
        rows, columns = y.shape[-2:]
        y = np.where(np.tri(rows, columns, columns - rows, bool), y, -np.inf)
    top = y.max(-1, keepdims=True, initial=-np.inf)
    blank = top == -np.inf
    with np.errstate(invalid="ignore"):
        y = y - np.where(blank, 0, top)
        y = y - np.log(np.where(blank, 1, np.exp(y).sum(-1, keepdims=True)))
    return y if log else np.exp(y)


def moe_route(
    logits: Array, top_k: int, *, renormalize: bool = True, scoring: str = "softmax",
    bias: Array = None, groups: int = 1, top_groups: int = 1, scale: float = 1.0,
) -> tuple[Array, Array]:  # fmt: skip
    scores = softmax(logits) if scoring == "softmax" else sigmoid(wide(logits))
    rank = wide(logits) if scoring == "softmax" else scores + (0 if bias is None else wide(bias))
    if groups > 1:
        grouped = rank.reshape(len(rank), groups, -1)
        merit = np.sort(grouped, -1)[..., -2:].sum(-1)
        losers = np.argsort(-merit, -1, kind="stable")[:, top_groups:]
        np.put_along_axis(grouped, losers[..., None], -np.inf, 1)
        rank = grouped.reshape(rank.shape)
    ids = np.argsort(-rank, -1, kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, ids, -1)
    if renormalize:
        weights = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return ids, scale * weights


def unpack_fp4(data: Array) -> Array:
    """Splits each byte into two E2M1 values, the low half first."""
    nibbles = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return nibbles.view(ml_dtypes.float4_e2m1fn)


def dequantize(
    data: Array, format: str, scales: Array = None, tensor_scale: Array = None, zeros: Array = None
) -> Array:
    """The dtypes are ml_dtypes', but for pairs of 4-bit values, which are bytes."""
    if format == "int4":
        q = wide(np.stack([data & 15, data >> 4], -1)).reshape(*scales.shape, -1)
        centred = q - (8 if zeros is None else wide(zeros)[..., None])
        return (centred * wide(scales)[..., None]).reshape(*data.shape[:-1], -1)
    values = wide(unpack_fp4(data) if format.endswith("fp4") else data)
    if scales is not None:
        row = 1, values.shape[-1]
        blocks = {"fp8": row, "int8": row, "w8a8": row, "block_fp8": (128, 128), "nvfp4": (1, 16)}
        rows, columns = blocks.get(format, (1, 32))
        factors = wide(scales).repeat(rows, -2).repeat(columns, -1)
        values = values * factors[..., : values.shape[-2], : values.shape[-1]]
    return values if tensor_scale is None else values * wide(tensor_scale)[..., None, None]


def round_to_mxfp8(x: Array) -> Array:
    """Rounds to MXFP8, with the smallest scales under which nothing saturates."""
    blocks = wide(x).reshape(-1, 32)
    scales = np.exp2(np.ceil(np.log2(np.abs(blocks).max(1, keepdims=True) / 448)))
    return (wide((blocks / scales).astype(ml_dtypes.float8_e4m3fn)) * scales).reshape(x.shape)


def linear(x: Array, weights: Array) -> Array:
    """Returns x W^T for float64 weights. One or two tokens, which is what the CPU benchmarks check,
    bypass BLAS, because its threads would keep spinning into the timings."""
    x = wide(x)
    return np.einsum("...k,nk", x, weights) if x.size <= 2 * x.shape[-1] else x @ weights.T


def swiglu(x: Array, gate: Array, up: Array) -> Array:
    return silu(linear(x, gate)) * linear(x, up)


def expert(x: Array, gate: Array, up: Array, down: Array, rounding: Rounding = wide) -> Array:
    """`rounding` is applied to the input of each GEMM."""
    return linear(rounding(swiglu(rounding(x), gate, up)), down)


def moe(
    x: Array, experts: Sequence[Array], ids: Array, weights: Array, *,
    shared: Sequence[Array] | None = None, shared_gate: Array = None, rounding: Rounding = wide,
) -> Array:  # fmt: skip
    """`experts` is gate, up and down as float64 stacks, and `shared` as single matrices."""
    out, (gate, up, down) = np.zeros(x.shape), experts
    for e in np.intersect1d(ids, range(len(gate))):
        rows = (ids == e).any(1)
        share = np.where(ids == e, wide(weights), 0).sum(1, keepdims=True)
        out[rows] += share[rows] * expert(x[rows], gate[e], up[e], down[e], rounding)
    if shared is not None:
        share = 1 if shared_gate is None else sigmoid(wide(x) @ wide(shared_gate).reshape(-1, 1))
        out += share * expert(x, *shared)
    return out


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def glu_factors(
    g: Array, u: Array, *, activation: str = "silu", limit: float = np.inf, alpha: float = 1,
    up_offset: float = 0, gate_cap: float = 4, up_cap: float = 25,
) -> tuple[Array, Array]:  # fmt: skip
    """Returns the two factors whose product is the output of tilewright.glu."""
    u = np.clip(u, -limit, limit) + up_offset
    if activation == "silu_late_clamp":
        return np.minimum(silu(g), limit), u
    g = np.minimum(g, limit)
    if activation == "situ":
        return gate_cap * np.tanh(g / gate_cap) * sigmoid(g), up_cap * np.tanh(u / up_cap)
    if activation == "relu2":
        return np.maximum(g, 0) ** 2, u
    if activation == "gelu":
        opening = np.vectorize(math.erfc, otypes=[float])(-g / 2**0.5) / 2
    elif activation == "gelu_tanh":
        opening = (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2
    else:
        opening = sigmoid(alpha * g)
    return g * opening, u


def causal_conv1d(
    x: Array, weight: Array, window: Array, *, bias: Array = None, activation: str | None = "silu"
) -> tuple[Array, Array]:
    """Convolves one sequence that follows `window` [C, L]. Returns the output and the new
    window."""
    inputs = np.concatenate([wide(window).T, wide(x)])
    length, width = window.shape[1], weight.shape[1]
    first = length - (width - 1)
    out = sum(inputs[first + j :][: len(x)] * wide(weight[:, j]) for j in range(width))
    out = out + (0 if bias is None else wide(bias))
    return silu(out) if activation else out, inputs[len(inputs) - length :].T


def rmsnorm(x: Array, weight: Array, *, eps: float = 1e-6, weight_offset: float = 0) -> Array:
    x = wide(x)
    return (wide(weight) + weight_offset) * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def gated_rmsnorm(
    x: Array, gate: Array, weight: Array, *, eps: float = 1e-6, activation: str = "silu"
) -> Array:
    return rmsnorm(x, weight, eps=eps) * {"silu": silu, "sigmoid": sigmoid}[activation](wide(gate))


def gdn_layer(
    qkv: Array, z: Array, b: Array, a: Array, window: Array, state: Array, *, conv_weight: Array,
    a_log: Array, norm_weight: Array, dt_bias: Array = None, conv_bias: Array = None,
    eps: float = 1e-6, activation: str = "silu", negative_eigenvalues: bool = False, **options: Any,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Runs the layer on one sequence. Returns the output, the new window and the new state."""
    mixed, window = causal_conv1d(qkv, conv_weight, window, bias=conv_bias)
    heads, value_dim, key_dim = state.shape
    keys, tokens = (qkv.shape[1] - heads * value_dim) // 2, len(qkv)
    q, k = (mixed[:, i * keys : (i + 1) * keys].reshape(tokens, -1, key_dim) for i in range(2))
    out, (state,) = gdn_prefill(
        *(q, k, mixed[:, 2 * keys :].reshape(tokens, heads, -1), a, b, state[None]),
        l2norm=True, a_log=a_log, dt_bias=dt_bias, **options,
        beta_activation="double_sigmoid" if negative_eigenvalues else "sigmoid",
    )  # fmt: skip
    out = gated_rmsnorm(out, z.reshape(out.shape), norm_weight, eps=eps, activation=activation)
    return out.reshape(tokens, -1), window, state


def mamba2(
    x: Array, dt: Array, b: Array, c: Array, state: Array, *, a_log: Array, dt_bias: Array = 0,
    d: Array = 0, dt_min: float = 0, dt_max: float = np.inf,
) -> tuple[Array, Array]:  # fmt: skip
    """Scans one sequence. Returns the output and the new state."""
    x, dt, b, c, state = map(wide, (x, dt, b, c, state))
    b, c = (each.repeat(x.shape[1] // b.shape[1], 1) for each in (b, c))
    steps = np.logaddexp(0, dt + dt_bias).clip(dt_min, dt_max)[..., None, None]
    out, rates = x * np.reshape(d, (-1, 1)), np.exp(wide(a_log))[:, None, None]
    for t, step in enumerate(steps):
        state = np.exp(-rates * step) * state + step * x[t][:, :, None] * b[t][:, None, :]
        out[t] += (state @ c[t][:, :, None])[..., 0]
    return out, state


def mamba2_layer(
    xbc: Array, z: Array, dt: Array, window: Array, state: Array, *, conv_weight: Array,
    norm_weight: Array, conv_bias: Array = None, eps: float = 1e-6, norm_groups: int = 0,
    norm_before_gate: bool = False, **options: Any,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Runs the layer on one sequence. Returns the output, the new window and the new state."""
    mixed, window = causal_conv1d(xbc, conv_weight, window, bias=conv_bias)
    (tokens, inner), (heads, _, size) = z.shape, state.shape
    b, c = (each.reshape(tokens, -1, size) for each in np.split(mixed[:, inner:], 2, 1))
    y, state = mamba2(mixed[:, :inner].reshape(tokens, heads, -1), dt, b, c, state, **options)
    y, gate = (each.reshape(tokens, norm_groups or b.shape[1], -1) for each in (y, silu(wide(z))))
    if norm_weight is None:
        out = y * gate
    elif norm_before_gate:
        out = rmsnorm(y, norm_weight.reshape(y.shape[1:]), eps=eps) * gate
    else:
        out = rmsnorm(y * gate, norm_weight.reshape(y.shape[1:]), eps=eps)
    return out.reshape(tokens, inner), window, state


def batched(
    advance: Callable[..., Sequence[Array]], tokens: int, pools: Sequence[Array], *,
    cu_seqlens: Array, slots: Array, has_state: Array = None, initial_slots: Array = None,
    accepted: Array = None, checkpoints: Array = None, pad_slot: int = -1,
) -> tuple[dict[int, Array], list[Array]]:  # fmt: skip
    """Runs advance(rows, *states) -> (out, *states) over a batch, from checkpoint to checkpoint.
    Returns the outputs by row, where there are any, and the new pools."""
    outputs: dict[int, Array] = {}
    new = [wide(pool) for pool in pools]
    marks = np.full(tokens, -1) if checkpoints is None else np.asarray(checkpoints)
    for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens)):
        if start == end or slots[i] == pad_slot:
            continue
        source = slots[i] if initial_slots is None else initial_slots[i]
        source = source if accepted is None else source[accepted[i] - 1]
        fresh = has_state is not None and not has_state[i]
        states = [np.zeros(pool.shape[1:]) if fresh else wide(pool[source]) for pool in pools]
        stops = [(t + 1, marks[t]) for t in range(start, end) if marks[t] not in (-1, pad_slot)]
        for stop, slot in [*stops, (end, slots[i])]:
            if stop > start:
                out, *states = advance(slice(start, stop), *states)
                outputs |= zip(range(start, stop), out, strict=True)
            for pool, state in zip(new, states, strict=True):
                pool[slot] = state
            start = stop
    return outputs, new


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array = None,
    key_mask: Array = None,
) -> tuple[Array, Array]:
    """One sequence: q [T, H, D] against k [S, Hkv, D] and v [S, Hkv, Dv]. Returns out and the
    log-sum-exp."""
    (tokens, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    visible = np.ones((tokens, keys), bool)
    if causal:
        visible = np.tril(visible, keys - tokens)
    if window:
        visible = np.triu(visible, max(keys - tokens - window + 1, -tokens))
    if key_mask is not None:
        visible &= np.asarray(key_mask, bool)
    out, lse = np.zeros((tokens, heads, v.shape[-1])), np.zeros((tokens, heads))
    for head in range(heads):
        own = head // (heads // kv_heads)
        scores = wide(q[:, head]) @ wide(k[:, own]).T * (scale or dim**-0.5)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores = np.where(visible, scores, -np.inf)
        sink = -np.inf if sinks is None else wide(sinks)[head]
        top = scores.max(1, initial=max(sink, -1e300))[:, None]
        weights = np.exp(scores - top)
        total = weights.sum(1, keepdims=True) + np.exp(sink - top)
        out[:, head] = weights @ wide(v[:, own]) / np.where(total == 0, 1, total)
        with np.errstate(divide="ignore"):
            lse[:, head] = (top + np.log(total))[:, 0]
    return out, lse
