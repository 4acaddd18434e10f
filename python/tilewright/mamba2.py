"""The ops of Mamba-2: its scan, and the layer around it."""

from typing import TYPE_CHECKING, Any

from ._binding import _batch
from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, finite_float, integer, nonzero_float
from ._binding._outputs import empty_like
from ._binding._tensor import Array
from ._library import library
from ._recurrent import bind_batch, empty_layer_output, form_op, traced_layer_output
from .context import Context

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _limits(dt_min: float, dt_max: float | None) -> tuple[float, float]:
    """A model's config gives infinity for no limit."""
    most = None if dt_max == float("inf") else dt_max
    return finite_float("dt_min", dt_min), nonzero_float("dt_max", most)


def _scan_scalars(
    pad_slot: int, phase: _batch.Phase, dt_min: float, dt_max: float | None, precise: bool
) -> tuple[Any, ...]:
    flag = choice("precise", precise, FLAG)
    return *_batch.scalars(pad_slot, phase), *_limits(dt_min, dt_max), flag


_SCAN_ARGS = ArgumentStruct(
    ("x", "dt", "b", "c", "state", "out", "a_log", "dt_bias", "d", *_batch.TENSORS),
    {"state", "out"},
    _batch.SCALARS + "ff?",
    _scan_scalars,
)


def _scan(name: str, summary: str) -> Any:
    """Makes `mamba2_prefill` or `mamba2_decode`, which take the same arguments."""
    function = library[f"tw_{name}"]

    def bind(
        x: Array,
        dt: Array,
        b: Array,
        c: Array,
        state: Array,
        *,
        a_log: Array,
        dt_bias: Array | None = None,
        d: Array | None = None,
        dt_min: float = 0.0,
        dt_max: float | None = None,
        precise: bool = False,
        out: Array | None = None,
        context: Context | None = None,
        **batch: "Unpack[_batch.Batch]",
    ) -> Bound:
        """Updates `state` in place and returns the output [T, H, P]. It runs only on the CPU.

            delta = clamp(softplus(dt_t + dt_bias), dt_min, dt_max)
            S = exp(-exp(a_log) delta) S + delta x_t b_t^T;   y_t = S c_t + d x_t

        Args:
            x, dt: [T, H, P] and [T, H]. Every float array may be float32, float16 or bfloat16.
            b, c: [T, G, N]. Head h reads group h // (H // G).
            state: [slots, H, P, N]
            a_log, dt_bias, d: [H]
            precise: Never round GEMM operands to bfloat16.
            out: Where to write, which may be `x`. By default a new array like x.
            batch: cu_seqlens, slots and the other keywords of `Batch`.
        """
        if out is None and x is not None:
            out = empty_like("x", x)
        arrays = [x, dt, b, c, state, out, a_log, dt_bias, d]
        options = dt_min, dt_max, precise
        return bind_batch(function, _SCAN_ARGS, arrays, options, out, context, batch)

    return form_op(bind, name, summary, like="x")


mamba2_prefill = _scan("mamba2_prefill", "Scans in chunks. By default all tokens are one sequence.")
mamba2_decode = _scan("mamba2_decode", "Scans token by token. By default each token is a sequence.")


def _layer_scalars(
    pad_slot: int,
    phase: _batch.Phase,
    dt_min: float,
    dt_max: float | None,
    eps: float,
    norm_groups: int | None,
    norm_before_gate: bool,
    precise: bool,
) -> tuple[Any, ...]:
    return (
        *_batch.scalars(pad_slot, phase),
        *_limits(dt_min, dt_max),
        nonzero_float("eps", eps),
        0 if norm_groups is None else integer("norm_groups", norm_groups, 32),
        choice("norm_before_gate", norm_before_gate, FLAG),
        choice("precise", precise, FLAG),
    )


_LAYER_ARGS = ArgumentStruct(
    (
        *("xbc", "z", "dt", "conv_state", "state", "out"),
        *("conv_weight", "conv_bias", "a_log", "dt_bias", "d", "norm_weight", *_batch.TENSORS),
    ),
    {"conv_state", "state", "out"},
    _batch.SCALARS + "fffi??",
    _layer_scalars,
)


@op(output=traced_layer_output("xbc"), writes=("conv_state", "state"), indices=_batch.TENSORS)
def mamba2_layer(
    xbc: Array,
    z: Array,
    dt: Array,
    conv_state: Array,
    state: Array,
    *,
    conv_weight: Array,
    a_log: Array,
    norm_weight: Array | None,
    dt_bias: Array | None = None,
    d: Array | None = None,
    conv_bias: Array | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    eps: float = 1e-6,
    norm_groups: int | None = None,
    norm_before_gate: bool = False,
    precise: bool = False,
    out: Array | None = None,
    context: Context | None = None,
    **batch: "Unpack[_batch.Batch]",
) -> Bound:
    """Runs everything between a Mamba-2 layer's input and output projections, on the CPU:
    `causal_conv1d` with SiLU, the scan of `mamba2_prefill`, and rmsnorm(y * silu(z)). It takes any
    mix of prefills and decodes, updates both states in place and returns the output [T, H P].

    Args:
        xbc: [T, C], with C = H P + 2 G N.
        z, dt: [T, H P] and [T, H].
        conv_state, state: [slots, C, L] and [slots, H, P, N].
        conv_weight, conv_bias: [C, W] and [C].
        norm_weight: [H P], or None for no norm.
        norm_groups: The equal parts of a row that are normalised apart. By default G.
        norm_before_gate: Compute rmsnorm(y) * silu(z) instead.
        batch: cu_seqlens, slots and the other keywords of `Batch`. By default one sequence.
    """
    if out is None:
        out = empty_layer_output("xbc", xbc, state)
    arrays = [xbc, z, dt, conv_state, state, out]
    arrays += [conv_weight, conv_bias, a_log, dt_bias, d, norm_weight]
    options = dt_min, dt_max, eps, norm_groups, norm_before_gate, precise
    return bind_batch(library.tw_mamba2_layer, _LAYER_ARGS, arrays, options, out, context, batch)
