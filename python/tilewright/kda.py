"""The ops of Kimi Delta Attention (KDA): the delta rule with a decay for each key channel, and the
layer around it."""

from typing import TYPE_CHECKING, Any, Literal

from ._binding import _batch
from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, nonzero_float
from ._binding._outputs import empty_like
from ._binding._tensor import Array
from ._library import library
from ._recurrent import bind_batch, empty_layer_output, form_op, rule_struct, traced_layer_output
from .context import Context

if TYPE_CHECKING:
    from typing_extensions import Unpack

_RULE_ARGS = rule_struct("f", lambda lower_bound: nonzero_float("lower_bound", lower_bound))


def _rule(name: str, summary: str) -> Any:
    """Makes `kda_prefill` or `kda_decode`, which take the same arguments."""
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
        a_log: Array | None = None,
        dt_bias: Array | None = None,
        lower_bound: float | None = None,
        beta_activation: Literal["sigmoid", "double_sigmoid"] | None = None,
        out: Array | None = None,
        context: Context | None = None,
        **batch: "Unpack[_batch.Batch]",
    ) -> Bound:
        """Updates `state` in place and returns the output [T, Hv, V]. Per value head:

            S = S diag(exp(g_t));   u = beta_t (v_t - S k_t);   S += u k_t^T;   o_t = scale S q_t

        It runs only on the CPU. The arguments are those of `gdn_prefill`, but for these:

        Args:
            g: [T, Hv, K], the log of each key channel's decay; with `a_log`, the gate's raw input.
            a_log, dt_bias: [Hv] and [Hv K]. The gate becomes -exp(a_log) * softplus(g + dt_bias).
            lower_bound: Negative. The gate is lower_bound * sigmoid(exp(a_log) * (g + dt_bias)).
        """
        if out is None and v is not None:
            out = empty_like("v", v)
        arrays = [q, k, v, g, beta, state, out, a_log, dt_bias]
        options = scale, lower_bound, beta_activation, l2norm, precise
        return bind_batch(function, _RULE_ARGS, arrays, options, out, context, batch)

    return form_op(bind, name, summary, like="v")


kda_prefill = _rule("kda_prefill", "Runs KDA in chunks. By default all tokens are one sequence.")
kda_decode = _rule("kda_decode", "Runs KDA token by token. By default each token is a sequence.")


def _layer_scalars(
    pad_slot: int,
    phase: _batch.Phase,
    scale: float | None,
    eps: float,
    lower_bound: float | None,
    negative_eigenvalues: bool,
    precise: bool,
) -> tuple[Any, ...]:
    return (
        *_batch.scalars(pad_slot, phase),
        nonzero_float("scale", scale),
        nonzero_float("eps", eps),
        nonzero_float("lower_bound", lower_bound),
        choice("negative_eigenvalues", negative_eigenvalues, FLAG),
        choice("precise", precise, FLAG),
    )


_LAYER_ARGS = ArgumentStruct(
    (
        *("qkv", "z", "b", "f", "conv_state", "state", "out"),
        *("conv_weight", "conv_bias", "a_log", "dt_bias", "norm_weight", *_batch.TENSORS),
    ),
    {"conv_state", "state", "out"},
    _batch.SCALARS + "fff??",
    _layer_scalars,
)


@op(output=traced_layer_output("qkv"), writes=("conv_state", "state"), indices=_batch.TENSORS)
def kda_layer(
    qkv: Array,
    z: Array,
    b: Array,
    f: Array,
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
    lower_bound: float | None = None,
    negative_eigenvalues: bool = False,
    precise: bool = False,
    out: Array | None = None,
    context: Context | None = None,
    **batch: "Unpack[_batch.Batch]",
) -> Bound:
    """Runs everything between a KDA layer's input and output projections, on the CPU. It is
    `gdn_layer` with KDA's rule, and with a sigmoid as the norm's gate.

    Args:
        f: [T, Hv K], the raw input of the decays.
        a_log, dt_bias, lower_bound: As in `kda_prefill`.
    """
    if out is None:
        out = empty_layer_output("qkv", qkv, state)
    arrays = [qkv, z, b, f, conv_state, state, out]
    arrays += [conv_weight, conv_bias, a_log, dt_bias, norm_weight]
    options = scale, eps, lower_bound, negative_eigenvalues, precise
    return bind_batch(library.tw_kda_layer, _LAYER_ARGS, arrays, options, out, context, batch)
