"""The ops of Gated DeltaNet (GDN): the gated delta rule, and the layer around it."""

from typing import TYPE_CHECKING, Any, Literal

from ._binding import _batch
from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, nonzero_float
from ._binding._outputs import empty_like
from ._binding._tensor import Array
from ._library import library
from ._recurrent import bind_batch, empty_layer_output, form_op, rule_struct, traced_layer_output
from .context import Context
from .norm import GATE_ACTIVATIONS, GateActivation

if TYPE_CHECKING:
    from typing_extensions import Unpack

Pairing = Literal["grouped", "tiled"]
_PAIRINGS = {"grouped": 0, "tiled": 1}
_RULE_ARGS = rule_struct("i", lambda pairing: choice("pairing", pairing, _PAIRINGS))


def _rule(name: str, summary: str) -> Any:
    """Makes `gdn_prefill` or `gdn_decode`, which take the same arguments."""
    function = library[f"tw_{name}"]

    def bind(
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        state: Array,
        *,
        l2norm: bool = False,
        scale: float | None = None,
        precise: bool = False,
        pairing: Pairing = "grouped",
        a_log: Array | None = None,
        dt_bias: Array | None = None,
        beta_activation: Literal["sigmoid", "double_sigmoid"] | None = None,
        out: Array | None = None,
        context: Context | None = None,
        **batch: "Unpack[_batch.Batch]",
    ) -> Bound:
        """Updates `state` in place and returns the output [T, Hv, V]. Per value head:

            S = exp(g_t) S;   u = beta_t (v_t - S k_t);   S = S + u k_t^T;   o_t = scale S q_t

        Args:
            q, k: [T, Hk, K]. Every float array may be float32, float16 or bfloat16.
            v: [T, Hv, V], with Hv a multiple of Hk.
            g: [T, Hv], the log of the decay; with `a_log`, the gate's raw input.
            beta: [T, Hv], from 0 to 2 after `beta_activation`.
            state: [slots, Hv, V, K]. Pass a [slots, Hv, K, V] buffer as a transposed view.
            l2norm: Normalise the rows of q and k.
            scale: By default K ** -0.5.
            precise: Never round GEMM operands to bfloat16.
            pairing: Value head h reads key head h // (Hv // Hk) if "grouped", h % Hk if "tiled".
            a_log, dt_bias: [Hv]. The gate becomes -exp(a_log) * softplus(g + dt_bias).
            beta_activation: Apply sigmoid, or twice the sigmoid, to `beta`.
            out: Where to write, which may be `v`. By default a new array like v.
            context: By default one that is shared by all calls on q's device.
            batch: cu_seqlens, slots and the other keywords of `Batch`.
        """
        if out is None and v is not None:
            out = empty_like("v", v)
        arrays = [q, k, v, g, beta, state, out, a_log, dt_bias]
        options = scale, pairing, beta_activation, l2norm, precise
        return bind_batch(function, _RULE_ARGS, arrays, options, out, context, batch)

    return form_op(bind, name, summary, like="v")


gdn_prefill = _rule(
    "gdn_prefill", "Runs the chunked gated delta rule. By default all tokens are one sequence."
)
gdn_decode = _rule(
    "gdn_decode", "Runs the recurrent gated delta rule. By default each token is a sequence."
)


def _layer_scalars(
    pad_slot: int,
    phase: _batch.Phase,
    scale: float | None,
    eps: float,
    pairing: str,
    activation: str,
    negative_eigenvalues: bool,
    precise: bool,
) -> tuple[Any, ...]:
    return (
        *_batch.scalars(pad_slot, phase),
        nonzero_float("scale", scale),
        nonzero_float("eps", eps),
        choice("pairing", pairing, _PAIRINGS),
        choice("activation", activation, GATE_ACTIVATIONS),
        choice("negative_eigenvalues", negative_eigenvalues, FLAG),
        choice("precise", precise, FLAG),
    )


_LAYER_ARGS = ArgumentStruct(
    (
        *("qkv", "z", "b", "a", "conv_state", "state", "out"),
        *("conv_weight", "conv_bias", "a_log", "dt_bias", "norm_weight", *_batch.TENSORS),
    ),
    {"conv_state", "state", "out"},
    _batch.SCALARS + "ffii??",
    _layer_scalars,
)


@op(output=traced_layer_output("qkv"), writes=("conv_state", "state"), indices=_batch.TENSORS)
def gdn_layer(
    qkv: Array,
    z: Array | None,
    b: Array,
    a: Array | None,
    conv_state: Array,
    state: Array,
    *,
    conv_weight: Array,
    a_log: Array,
    norm_weight: Array,
    dt_bias: Array | None = None,
    conv_bias: Array | None = None,
    scale: float | None = None,
    eps: float = 1e-6,
    activation: GateActivation = "silu",
    negative_eigenvalues: bool = False,
    pairing: Pairing = "grouped",
    precise: bool = False,
    out: Array | None = None,
    context: Context | None = None,
    **batch: "Unpack[_batch.Batch]",
) -> Bound:
    """Runs everything between a GDN layer's input and output projections: `causal_conv1d` with
    SiLU, the gated delta rule with l2norm and raw gates, and `gated_rmsnorm` for each head. It
    takes any mix of prefills and decodes, updates both states in place and returns the output [T,
    Hv V].

    Args:
        qkv: [T, C], with C = 2 Hk K + Hv V. With z=None, Qwen3-Next's [T, C + Hv V].
        z: [T, Hv V], the norm's gate.
        b, a: [T, Hv], the raw inputs of beta and the decay. With a=None, `b` is Qwen3-Next's
            [T, 2 Hv].
        conv_state, state: [slots, C, L] and [slots, Hv, V, K].
        conv_weight, conv_bias: [C, W] and [C].
        a_log, dt_bias: [Hv]
        norm_weight: [V]. `eps` and `activation` also belong to the norm.
        negative_eigenvalues: Use beta = 2 sigmoid(b) instead of sigmoid(b).
        precise: Never round q, k, v or any GEMM operand to bfloat16.
        out: By default a new array with qkv's dtype. It may also be [T, Hk, Hv / Hk, V], whose
            strides can put the heads in another order.
        batch: cu_seqlens, slots and the other keywords of `Batch`. By default one sequence.
    """
    if out is None:
        out = empty_layer_output("qkv", qkv, state)
    arrays = [qkv, z, b, a, conv_state, state, out]
    arrays += [conv_weight, conv_bias, a_log, dt_bias, norm_weight]
    options = scale, eps, pairing, activation, negative_eigenvalues, precise
    return bind_batch(library.tw_gdn_layer, _LAYER_ARGS, arrays, options, out, context, batch)
