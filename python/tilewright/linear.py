"""Linear layers and gated linear units (GLU) on weights in any format."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, Layouts, choice
from ._binding._outputs import empty_columns, traced_columns
from ._binding._tensor import Array, Layout
from ._gating import Activation, gating_scalars
from ._library import UnsupportedError, check, library
from .context import Context, handle_of
from .weights import Weights

Kernel = Literal["gemv", "tiles", "library", "split_k", "general"]
_KERNELS = {name: code for code, name in enumerate([None, *get_args(Kernel)])}


def gemm_scalars(kernel: Kernel | None, precise: bool) -> tuple[int, int]:
    return choice("kernel", kernel, _KERNELS), choice("precise", precise, FLAG)


@dataclass(frozen=True)
class KernelChoice:
    """What `explain` returns: the kernel that a call takes, and the reason."""

    kernel: Kernel | None  # None if it is chosen per expert, or if there are no tokens.
    matrix_units: bool  # Tensor cores or AMX.
    reason: str


class _Choice(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("kernel", ctypes.c_int),
        ("matrix_units", ctypes.c_bool),
        ("reason", ctypes.c_char * 251),
    )


def explain(call: Bound) -> KernelChoice:
    """Returns which kernel a call from `linear.bind`, `glu.bind` or `moe.bind` takes, and why."""
    name = call._name if isinstance(call, Bound) else None
    if name not in ("linear", "glu", "moe"):
        raise TypeError("call: expected the result of linear.bind, glu.bind or moe.bind")
    found = _Choice(ctypes.sizeof(_Choice))
    check(library[f"tw_explain_{name}"](call._context, call._arguments, ctypes.byref(found)))
    return KernelChoice(list(_KERNELS)[found.kernel], found.matrix_units, found.reason.decode())


def _as_matrix(name: str, layout: Layout) -> Layout:
    dtype, shape, strides, writable, gpu = layout
    if not shape:
        raise ValueError(f"{name}: expected at least one axis, got none")
    rows, inner = math.prod(shape[:-1]), 1
    axes = [(n, stride) for n, stride in zip(shape[:-1], strides, strict=False) if n > 1]
    step = axes[-1][1] if axes else 0
    for n, stride in reversed(axes):
        if rows and stride != inner * step:
            raise ValueError(
                f"{name}: expected leading axes that merge into one without a copy, "
                f"got shape {list(shape)} with strides {list(strides)}"
            )
        inner *= n
    return dtype, (rows, shape[-1]), (step, strides[-1]), writable, gpu


def _merge_leading_axes(layouts: Layouts, name: str = "out") -> Layouts:
    x, scales, out, *others = layouts
    if x is None or out is None:
        return layouts
    if scales is not None:
        scales = _by_token(scales, x[1][:-1])
    if len(x[1]) == len(out[1]) == 2:
        return x, scales, out, *others
    matrices = _as_matrix("x", x), scales, _as_matrix(name, out)
    if x[1][:-1] != out[1][:-1]:
        raise ValueError(
            f"{name}: expected the leading axes of x, {list(x[1][:-1])}, got shape {list(out[1])}"
        )
    return *matrices, *others


def _by_token(scales: Layout, leading: tuple[int, ...]) -> Layout:
    """Reshapes `x_scales` to a scalar, or to one axis with a scale for each token."""
    dtype, shape, strides = scales[:3]
    if math.prod(shape) == 1:
        return dtype, (), (), *scales[3:]
    if tuple(shape) not in (tuple(leading), (*leading, 1)):
        raise ValueError(
            f"x_scales: expected one, or the leading axes of x, {list(leading)}, "
            f"got shape {list(shape)}"
        )
    column = dtype, (*leading, 1), (*strides[: len(leading)], 0), *scales[3:]
    _, (tokens, _), (step, _), *_ = _as_matrix("x_scales", column)
    return dtype, (tokens,), (step,), *scales[3:]


def _not_weights(name: str, value: object) -> TypeError:
    return TypeError(f"{name}: expected Weights, got {type(value).__name__}")


_LINEAR_ARGS = ArgumentStruct(
    ("x", "x_scales", "out", "bias"),
    {"out"},
    "Pi??",
    lambda weights, kernel, precise, tf32: (
        weights,
        *gemm_scalars(kernel, precise),
        choice("tf32", tf32, FLAG),
    ),
    reshape=_merge_leading_axes,
)


def _linear_output(given: dict[str, Any]) -> Array:
    weights = given.get("weights")
    return traced_columns(given["x"], weights.shape[-2]) if isinstance(weights, Weights) else None


@op(output=_linear_output)
def linear(
    x: Array,
    weights: Weights,
    *,
    x_scales: Array | None = None,
    bias: Array | None = None,
    precise: bool = False,
    tf32: bool = False,
    kernel: Kernel | None = None,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns x_scales * (x W^T) + bias, accumulated in float32.

    Args:
        x: [..., K], float32, float16, bfloat16, e4m3 or int8. Its leading axes must merge without
            a copy.
        weights: [N, K]
        x_scales: float32, either one number or one for each token, as [...] or [..., 1].
        bias: [N], any of the float dtypes.
        precise: Keep the operands in float32. Otherwise they may be rounded to bfloat16 or to
            scaled 16-bit integers: with GGUF weights always, and with bfloat16, 8-bit and FP4
            weights if x is bfloat16 or of 8 bits. On a GPU, also with 8-bit and FP4 weights if x
            is float16.
        tf32: Lets a GPU round float32 operands to TF32, which has 11 significant bits.
        kernel: "gemv" streams the weights once for a few tokens. "tiles" is a blocked GEMM that
            dequantises each panel of weights once for many tokens. "library" is oneDNN or cuBLASLt,
            for dense weights of x's dtype. A GPU also has "split_k" and "general". By default the
            fastest is chosen, and `explain` tells which.
        out: [..., N], any of the float dtypes. By default a new array with x's dtype,
            or of bfloat16 if x has 8 bits.
        context: By default one that is shared by all calls on the device of `x`.
    """
    if not isinstance(weights, Weights):
        raise _not_weights("weights", weights)
    if out is None:
        out = empty_columns("x", x, weights.shape[-2])
    arrays = [x, x_scales, out, bias]
    handle = weights._current("weights")
    call = _LINEAR_ARGS.pack(arrays, handle.address, kernel, precise, tf32)
    return Bound(library.tw_linear, handle_of(context, call[1]), call, arrays, out, (handle,))


MAX_PROJECTIONS = 8
_WEIGHTS, _OUTS, _BIASES = (
    tuple(f"{name}[{i}]" for i in range(MAX_PROJECTIONS)) for name in ("weights", "out", "bias")
)


def _merge_for_each_output(layouts: Layouts) -> Layouts:
    x, scales, *rest = layouts
    merged = [
        _merge_leading_axes((x, scales, out), name) for name, out in zip(_OUTS, rest, strict=False)
    ]
    return *merged[0][:2], *(out for _, _, out in merged), *rest[MAX_PROJECTIONS:]


_MULTI_ARGS = ArgumentStruct(
    ("x", "x_scales", *_OUTS, *_BIASES),
    set(_OUTS),
    f"{MAX_PROJECTIONS}P??",
    lambda precise, tf32, *weights: (
        *weights,
        choice("precise", precise, FLAG),
        choice("tf32", tf32, FLAG),
    ),
    reshape=_merge_for_each_output,
)


def _as_tuple(name: str, values: Sequence[Any], count: int | None = None) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name}: expected a list or a tuple, got {type(values).__name__}")
    if count is not None and len(values) != count:
        raise ValueError(f"{name}: expected one for each of {count} matrices, got {len(values)}")
    return tuple(values)


def _multi_linear_output(given: dict[str, Any]) -> Array:
    weights = given.get("weights")
    if not isinstance(weights, list | tuple) or not all(isinstance(w, Weights) for w in weights):
        return None
    return tuple([traced_columns(given["x"], w.shape[-2]) for w in weights])


@op(output=_multi_linear_output)
def multi_linear(
    x: Array,
    weights: Sequence[Weights],
    *,
    x_scales: Array | None = None,
    biases: Sequence[Array | None] | None = None,
    precise: bool = False,
    tf32: bool = False,
    out: Sequence[Array] | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns a tuple of several projections of x, with the bits of separate `linear` calls.

    Args:
        weights: 1 to 8 matrices [N_i, K], in any formats.
        biases: For each matrix, [N_i] or None.
        out: For each matrix, [..., N_i]. They may be slices of one array.
        x, x_scales, precise, tf32, context: As in `linear`.
    """
    count = len(_as_tuple("weights", weights))
    if not 1 <= count <= MAX_PROJECTIONS:
        refusal = UnsupportedError if count else ValueError
        raise refusal(f"weights: expected 1 to {MAX_PROJECTIONS} matrices, got {count}")
    handles = []
    for name, matrix in zip(_WEIGHTS, weights, strict=False):
        if not isinstance(matrix, Weights):
            raise _not_weights(name, matrix)
        handles.append(matrix._current(name))
    if out is None:
        out = [empty_columns("x", x, matrix.shape[-2]) for matrix in weights]
    out = _as_tuple("out", out, count)
    biases = (None,) * count if biases is None else _as_tuple("biases", biases, count)
    unused = MAX_PROJECTIONS - count
    arrays = [x, x_scales, *out, *[None] * unused, *biases, *[None] * unused]
    addresses = [handle.address for handle in handles] + [0] * unused
    call = _MULTI_ARGS.pack(arrays, precise, tf32, *addresses)
    return Bound(library.tw_multi_linear, handle_of(context, call[1]), call, arrays, out, handles)


def _glu_scalars(
    gate: int, up: int, kernel: Kernel | None, precise: bool, tf32: bool, *gating: Any
) -> tuple[Any, ...]:
    fields, flags = gating_scalars(*gating), gemm_scalars(kernel, precise)
    return gate, up, *fields[:4], *flags, choice("tf32", tf32, FLAG), *fields[4:]


_GLU_ARGS = ArgumentStruct(
    ("x", "x_scales", "out"), {"out"}, "PPifffi??ff", _glu_scalars, reshape=_merge_leading_axes
)


def _glu_output(given: dict[str, Any]) -> Array:
    if not isinstance(gate := given.get("gate"), Weights):
        return None
    return traced_columns(given["x"], gate.shape[-2] // (2 if given.get("up") is None else 1))


@op(output=_glu_output)
def glu(
    x: Array,
    gate: Weights,
    up: Weights | None,
    *,
    x_scales: Array | None = None,
    activation: Activation = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    up_offset: float = 0.0,
    gate_cap: float | None = None,
    up_cap: float | None = None,
    precise: bool = False,
    tf32: bool = False,
    kernel: Kernel | None = None,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns activation(min(g, limit)) * (clamp(u, -limit, limit) + up_offset), with g = x gate^T
    and u = x up^T, as one fused GEMM. gpt-oss has limit 7, alpha 1.702 and up_offset 1.

    Args:
        gate, up: [N, K], in any two formats. With `up=None`, `gate` is [2 N, K] with up last.
        activation: The CPU also has "silu_late_clamp", which is min(silu(g), limit); "relu2",
            which is max(g, 0)^2; and "situ", which is cap(g) sigmoid(g) and takes cap(u) for u.
        gate_cap, up_cap: For "situ", the c of cap(y) = c tanh(y / c). By default 4 and 25.
        limit: A positive bound for the clamps. By default nothing is clamped.
        alpha: Makes "silu" compute g sigmoid(alpha g). By default 1.
        precise: As in `linear`. Operands are rounded only if both matrices allow it.
        x, x_scales, tf32, kernel, out, context: As in `linear`.
    """
    if not isinstance(gate, Weights):
        raise _not_weights("gate", gate)
    if up is not None and not isinstance(up, Weights):
        raise _not_weights("up", up)
    if out is None:
        out = empty_columns("x", x, gate.shape[-2] // (1 if up else 2))
    arrays = [x, x_scales, out]
    handles = [gate._current("gate"), up._current("up")] if up else [gate._current("gate")]
    addresses = handles[0].address, handles[1].address if up else 0
    call = _GLU_ARGS.pack(
        arrays,
        *addresses,
        kernel,
        precise,
        tf32,
        activation,
        limit,
        alpha,
        up_offset,
        gate_cap,
        up_cap,
    )
    return Bound(library.tw_glu, handle_of(context, call[1]), call, arrays, out, handles)
