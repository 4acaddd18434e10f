"""Mixture-of-experts ops."""

import sys
from typing import Any, Literal

from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, Handle, choice, integer, nonzero_float
from ._binding._outputs import empty_beside, empty_like, traced_like
from ._binding._tensor import Array, indices, shape_of
from ._gating import SWIGLU, gating_scalars
from ._library import UnsupportedError, library
from .context import Context, handle_of
from .linear import Kernel, gemm_scalars
from .split import SplitExperts
from .weights import Experts, handles_of

MAX_EXPERTS, MAX_TOP_K = 1024, 16


def _route_scalars(
    scoring: str, groups: int, top_groups: int | None, scale: float, renormalize: bool
) -> tuple[Any, ...]:
    return (
        choice("scoring", scoring, {"softmax": 0, "sigmoid": 1}),
        integer("groups", groups, bits=32),
        0 if top_groups is None else integer("top_groups", top_groups, bits=32),
        nonzero_float("scale", scale),
        choice("renormalize", renormalize, FLAG),
    )


_ROUTE_ARGS = ArgumentStruct(
    ("logits", "ids", "weights", "bias"), {"ids", "weights"}, "iiif?", _route_scalars
)


def _route_output(given: dict[str, Any]) -> tuple[Array, Array] | None:
    torch, logits = sys.modules["torch"], given["logits"]
    if not isinstance(top_k := given.get("top_k"), int | torch.SymInt) or top_k < 0:
        return None
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@op(output=_route_output)
def moe_route(
    logits: Array,
    top_k: int,
    *,
    renormalize: bool = True,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: tuple[Array, Array] | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns the ids and weights [T, top_k] of each token's experts, best first. A tie goes to the
    lower id, and every backend chooses the same ids.

    Args:
        logits: [T, E], float32, float16 or bfloat16.
        renormalize: Divide each token's weights by their sum.
        scoring: The weights are the softmax over all experts, or each one's sigmoid.
        bias: [E], with sigmoid. It is added for the ranking, but not to the weights.
        groups, top_groups: With sigmoid, the experts form `groups` equal consecutive groups, each
            ranked by the sum of its two best scores. Only the best `top_groups` are chosen from.
        scale: Multiplies the weights last.
        out: Where to write ids and weights. By default new int32 and float32 arrays.
        context: By default one that is shared by all calls on the device of `logits`.
    """
    if not 1 <= integer("top_k", top_k, bits=64) <= MAX_TOP_K:
        kind = ValueError if top_k < 1 else UnsupportedError
        raise kind(f"top_k: expected a number from 1 to {MAX_TOP_K}, got {top_k}")
    shape = (*shape_of("logits", logits)[:1], top_k)
    if out is None:
        out = (
            empty_beside("logits", logits, shape, "int32"),
            empty_beside("logits", logits, shape, "float32"),
        )
    elif not isinstance(out, tuple) or len(out) != 2:
        raise TypeError("out: expected a pair of ids and weights")
    elif shape_of("ids", out[0]) != shape:
        raise ValueError(f"ids: expected shape {shape}, got {shape_of('ids', out[0])}")
    arrays = [logits, *out, bias]
    call = _ROUTE_ARGS.pack(arrays, scoring, groups, top_groups, scale, renormalize)
    return Bound(library.tw_moe_route, handle_of(context, call[1]), call, arrays, out)


def _moe_scalars(kernel: Kernel | None, precise: bool, split: int, *rest: Any) -> tuple[Any, ...]:
    handles, gating, shared = rest[:6], gating_scalars(*rest[6:12]), gating_scalars(*rest[12:])
    return *handles, *gemm_scalars(kernel, precise), split, *gating, *shared


_MOE_ARGS = ArgumentStruct(
    ("x", "ids", "weights", "out", "shared_gate", "gate_bias", "up_bias", "down_bias"),
    {"out"},
    "6Pi?Pi5fi5f",
    _moe_scalars,
    late_tensors=3,
)


@op(output=traced_like("x"), indices=("ids",))
def moe(
    x: Array,
    experts: Experts | SplitExperts,
    ids: Array,
    weights: Array,
    *,
    shared: Experts | None = None,
    shared_gate: Array | None = None,
    precise: bool = False,
    kernel: Kernel | None = None,
    out: Array | None = None,
    context: Context | None = None,
) -> Bound:
    """Returns, for each token, the weighted sum of its experts' outputs.

    Args:
        x: [T, H], float32, float16 or bfloat16.
        experts: E experts, as `Experts` or `SplitExperts`.
        ids: [T, top_k], int32 or int64. An id outside [0, E) adds nothing, and a repeated id
            counts each time.
        weights: [T, top_k], any of the float dtypes.
        shared: One more expert, which every token takes. Its size and formats are its own.
        shared_gate: [H] or [1, H]. The shared expert is multiplied by sigmoid(shared_gate . x).
        precise: As in `linear`.
        kernel: "gemv" or "tiles" for every expert. By default the faster; `explain` tells which.
        out: [T, H], any of the float dtypes, and may be `x`. By default a new array like `x`.
        context: By default one that is shared by all calls on the device of `x`.
    """
    if out is None:
        out = empty_like("x", x)
    arrays = [x, indices("ids", ids, x), weights, out, shared_gate]
    handles: list[Handle]
    more, common = handles_of("shared", shared)
    if shared and shared._has_biases:
        raise UnsupportedError("shared: a shared expert takes no biases")
    if isinstance(experts, SplitExperts):
        experts._handle.check()
        handles, addresses = [experts._handle, *more], [experts._handle.pointer.value, 0, 0, 0]
    else:
        own, routed = handles_of("experts", experts)
        handles, addresses = [*own, *more], [0, *routed]
    arrays += experts._biases if isinstance(experts, Experts) else (None, None, None)
    gating = experts._gating if isinstance(experts, Experts) else SWIGLU
    gating += shared._gating if shared else SWIGLU
    call = _MOE_ARGS.pack(arrays, kernel, precise, *addresses, *common, *gating)
    return Bound(library.tw_moe, handle_of(context, call[1]), call, arrays, out, handles)
