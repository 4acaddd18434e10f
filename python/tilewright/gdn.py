"""Gated Delta Network ops."""

import struct
from typing import Literal

from ._library import library
from ._op import Bound, Op, choice, integer, nonzero_float
from ._tensor import FORMAT, Array, empty_like, pack, pack_indices
from .context import Context, handle_of

_PREFILL_ARGS = struct.Struct(f"N{FORMAT * 12}qfii???0q")  # tw_gdn_prefill_args
_PAIRINGS = {"grouped": 0, "tiled": 1}
_BETA_ACTIVATIONS = {None: 0, "sigmoid": 1, "double_sigmoid": 2}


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
        precise: Use float32 products even when q, k, v and out are all bfloat16.
        pad_slot: A sequence with this entry in `slots` has no state and gets zero rows.
        pairing: Value head h reads key head h // (Hv // Hk) if "grouped", h % Hk if "tiled".
        a_log, dt_bias: [Hv]. The gate becomes -exp(a_log) * softplus(g + dt_bias).
        beta_activation: Apply sigmoid, or twice the sigmoid, to `beta`.
        out: Where to write, which may be `v`. By default a new array of v's kind and dtype.
        context: By default `default_context()`.
    """
    owners: list[object] = []
    packed_v = pack("v", v, owners)
    if out is None and v is not None:
        out = empty_like("v", v)
    arguments = _PREFILL_ARGS.pack(
        _PREFILL_ARGS.size,
        pack("q", q, owners),
        pack("k", k, owners),
        packed_v,
        pack("g", g, owners),
        pack("beta", beta, owners),
        pack("state", state, owners, written=True),
        pack("out", out, owners, written=True),
        pack_indices("cu_seqlens", cu_seqlens, owners),
        pack_indices("slots", slots, owners),
        pack_indices("has_state", has_state, owners),
        pack("a_log", a_log, owners),
        pack("dt_bias", dt_bias, owners),
        integer("pad_slot", pad_slot, bits=64),
        nonzero_float("scale", scale),
        choice("pairing", pairing, _PAIRINGS),
        choice("beta_activation", beta_activation, _BETA_ACTIVATIONS),
        True,  # has_pad_slot
        l2norm,
        precise,
    )
    return Bound(library.tw_gdn_prefill, handle_of(context), arguments, owners, out)
