"""Gated Delta Network ops."""

from typing import Any, Literal

from ._library import library
from ._op import FLAG, ArgumentStruct, Bound, Op, choice, integer, nonzero_float
from ._tensor import Array, empty_like, indices
from .context import Context, handle_of


def _prefill_scalars(
    pad_slot: int,
    scale: float | None,
    pairing: str,
    beta_activation: str | None,
    l2norm: bool,
    precise: bool,
) -> tuple[Any, ...]:
    return (
        integer("pad_slot", pad_slot, bits=64),
        nonzero_float("scale", scale),
        choice("pairing", pairing, {"grouped": 0, "tiled": 1}),
        choice("beta_activation", beta_activation, {None: 0, "sigmoid": 1, "double_sigmoid": 2}),
        True,  # has_pad_slot
        choice("l2norm", l2norm, FLAG),
        choice("precise", precise, FLAG),
    )


_PREFILL_ARGS = ArgumentStruct(
    tensors=(
        *("q", "k", "v", "g", "beta", "state", "out"),
        *("cu_seqlens", "slots", "has_state", "a_log", "dt_bias"),
    ),
    written={"state", "out"},
    scalars="qfii???",
    encode_scalars=_prefill_scalars,
)


@Op
def gdn_prefill(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    l2norm: bool = False,
    scale: float | None = None,
    cu_seqlens: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    precise: bool = False,
    pad_slot: int = -1,
    pairing: Literal["grouped", "tiled"] = "grouped",
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    beta_activation: Literal["sigmoid", "double_sigmoid"] | None = None,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Runs the gated delta rule over packed sequences, updates `state` in place and returns the
    output [T, Hv, V]. Forward only. Per value head:

        S = exp(g_t) S;   u = beta_t (v_t - S k_t);   S = S + u k_t^T;   o_t = scale S q_t

    Args:
        q, k: [T, Hk, K]. Every float array may be float32, float16 or bfloat16, with any strides.
        v: [T, Hv, V], with Hv a multiple of Hk.
        g: [T, Hv], the log of the decay; with `a_log`, the raw a.
        beta: [T, Hv], from 0 to 2 after `beta_activation`.
        state: [slots, Hv, V, K]. Pass a KV buffer as a transposed view.
        l2norm: Normalise the rows of q and k.
        scale: By default K ** -0.5.
        cu_seqlens: [N + 1], where each sequence starts and the last ends. By default one sequence.
        slots: [N], each sequence's slot in `state`. By default 0 to N - 1.
        has_state: [N], false to start a sequence from zero. By default all true.
        precise: Never round the operands of products to bfloat16.
        pad_slot: A sequence with this entry in `slots` has no state and gets zero rows.
        pairing: Value head h reads key head h // (Hv // Hk) if "grouped", h % Hk if "tiled".
        a_log, dt_bias: [Hv]. The gate becomes -exp(a_log) * softplus(g + dt_bias).
        beta_activation: Apply sigmoid, or twice the sigmoid, to `beta`.
        out: Where to write, which may be `v`. By default a new array of v's kind and dtype.
        context: By default `default_context()`.
    """
    if out is None and v is not None:
        out = empty_like("v", v)
    cu_seqlens, slots = indices("cu_seqlens", cu_seqlens), indices("slots", slots)
    has_state = indices("has_state", has_state)
    arrays = [q, k, v, g, beta, state, out, cu_seqlens, slots, has_state, a_log, dt_bias]
    call = _PREFILL_ARGS.pack(arrays, pad_slot, scale, pairing, beta_activation, l2norm, precise)
    return Bound(library.tw_gdn_prefill, handle_of(context, call[1]), call, arrays, out)
