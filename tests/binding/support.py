"""A small call of every op, on torch tensors."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
WRITTEN = {"out", "lse", "state", "conv_state", "k_cache", "v_cache", "residual"}


def _rule(*channels):
    q, k, v = (torch.randn(3, 2, 8) for _ in range(3))
    gates = {"g": -torch.rand(3, 2, *channels), "beta": torch.rand(3, 2)}
    return {"q": q, "k": k, "v": v, **gates, "state": torch.randn(3, 2, 8, 8)}


def _shaped(**shapes):
    return lambda: {name: torch.randn(shape) for name, shape in shapes.items()}


_X, _HEADS, _PAGE = (3, 8), (3, 2, 8), (1, 3, 2, 8)
_scan = _shaped(x=_HEADS, dt=(3, 2), b=_HEADS, c=_HEADS, state=(3, 2, 8, 8), a_log=2, d=2)
_TENSORS = {
    "add_rmsnorm": _shaped(x=_X, residual=_X, weight=8),
    "attention": _shaped(q=_HEADS, k=_HEADS, v=_HEADS, lse=(3, 2)),
    "causal_conv1d": _shaped(x=_X, weight=(8, 4), state=(1, 8, 3), bias=8),
    "embedding": _shaped(weights=(4, 8)),
    "gated_rmsnorm": _shaped(x=_X, gate=_X, weight=8),
    "gdn_decode": _rule,
    "gdn_layer": _shaped(
        qkv=(3, 24), z=_X, b=(3, 1), a=(3, 1), conv_state=(1, 24, 3), state=(1, 1, 8, 8),
        conv_weight=(24, 4), a_log=1, norm_weight=8,
    ),
    "gdn_prefill": _rule,
    "glu": _shaped(x=_X, gate=(4, 8), up=(4, 8)),
    "kda_decode": lambda: _rule(8),
    "kda_layer": _shaped(
        qkv=(3, 24), z=_X, b=(3, 1), f=_X, conv_state=(1, 24, 3), state=(1, 1, 8, 8),
        conv_weight=(24, 4), a_log=1, norm_weight=8,
    ),
    "kda_prefill": lambda: _rule(8),
    "kv_append": _shaped(new_k=_PAGE, new_v=_PAGE, k=_PAGE, v=_PAGE),
    "linear": _shaped(x=_X, weights=(4, 8), bias=4),
    "mamba2_decode": _scan,
    "mamba2_layer": _shaped(
        xbc=(3, 24), z=_X, dt=(3, 1), conv_state=(1, 24, 3), state=(1, 1, 8, 8),
        conv_weight=(24, 4), a_log=1, norm_weight=8,
    ),
    "mamba2_prefill": _scan,
    "moe": _shaped(x=_X, experts=(2, 8, 8), weights=(3, 1), shared=(8, 8), shared_gate=8),
    "moe_route": _shaped(logits=_X),
    "multi_linear": _shaped(x=_X, weights=(4, 8)),
    "output_gate": _shaped(x=_X, gate=_X),
    "qk_rope": _shaped(
        q=_HEADS, k=_HEADS, inv_freq=2, q_weight=8, v=_HEADS, k_cache=_PAGE, v_cache=_PAGE
    ),
    "rmsnorm": _shaped(x=_X, weight=8),
    "sample": _shaped(logits=_X),
    "softmax": _shaped(x=_X, mask=8),
}  # fmt: skip
_MATRICES = {"glu": ("gate", "up"), "linear": ("weights",), "moe": ("experts", "shared")}
_MATRICES |= {"embedding": ("weights",), "multi_linear": ("weights",)}
OPS = [name for name in tw.__all__ if hasattr(getattr(tw, name), "bind")]


def tensors_of(op):
    """Its float tensors by name, those behind `Weights` and `Experts` included."""
    torch.manual_seed(0)
    return _TENSORS[op]()


def arguments_of(op, tensors):
    arguments = dict(tensors)
    for name in _MATRICES.get(op, ()):
        made = tw.Weights(tensors[name])
        arguments[name] = tw.Experts(made, made, made) if op == "moe" else made
    if op == "multi_linear":
        arguments["weights"] = [made, made]
    if op == "embedding":
        arguments |= {"ids": torch.tensor([3, 0]), "dtype": torch.float32}
    if op == "qk_rope":
        arguments["positions"] = [0, 1, 2]
    others = {"moe": {"ids": [[0], [1], [1]]}, "moe_route": {"top_k": 2}, "sample": {"seed": 0}}
    return arguments | others.get(op, {})


def written_by(op, tensors):
    return [name for name in tensors if name in ({"k", "v"} if op == "kv_append" else WRITTEN)]


def results(op, tensors, out):
    """Every tensor that the call wrote, but for moe_route's ids."""
    outs = [] if out is None else [out[1] if op == "moe_route" else out]
    outs = list(out) if op in ("multi_linear", "qk_rope") and out is not None else outs
    return outs + [tensors[name] for name in written_by(op, tensors)]
