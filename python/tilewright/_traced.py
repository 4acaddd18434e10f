"""Ops under torch.compile. The tracer cannot follow ctypes, so it sees one custom operator that is
given the op's name, the tensors that it reads and writes, and the other arguments as text."""

import ast
import sys
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ._batch import TENSORS
from ._op import Traceable
from .attention import INDICES, WRITTEN

_WRITTEN = ("state", "conv_state", "lse")
_INDICES = (*TENSORS, *INDICES, "ids")
_SCALARS = (int, float, torch.SymInt, torch.SymFloat)


def _run(name: str, keys: str, read: list[Any], written: list[Any], options: str) -> None:
    plain, objects = ast.literal_eval(options)
    names = keys.split()
    arguments = plain | dict(zip(names, read + written, strict=False))
    arguments |= {key: Traceable.by_id[number] for key, number in objects.items()}
    if outs := (read + written)[len(names) :]:
        arguments["out"] = tuple(outs) if outs[1:] else outs[0]
    getattr(sys.modules["tilewright"], name)(**arguments)


_operator = torch.library.custom_op(
    "tilewright::run",
    _run,
    mutates_args=["written"],
    schema="(str name, str keys, Tensor[] read, Tensor(a!)[] written, str options) -> ()",
)
_operator.register_fake(lambda *arguments: None)


def _new_out(name: str, given: dict[str, Any]) -> Any:
    if name == "kv_append":
        return None
    if name == "attention":
        q = given["q"]
        return q.new_empty(q.shape, dtype=q.dtype if q.element_size() > 1 else torch.bfloat16)
    if name == "moe_route":
        logits = given["logits"]
        shape = logits.shape[0], given["top_k"]
        return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(
            shape, dtype=torch.float32
        )
    if name == "gdn_layer":
        qkv, state = given["qkv"], given["state"]
        return qkv.new_empty((qkv.shape[0], state.shape[1] * state.shape[2]))
    if name in ("linear", "glu"):
        x, rows = given["x"], given["gate" if name == "glu" else "weights"].shape[-2]
        fused = name == "glu" and given["up"] is None
        dtype = x.dtype if x.element_size() > 1 else torch.bfloat16
        return x.new_empty((*x.shape[:-1], rows // 2 if fused else rows), dtype=dtype)
    like = given["v"] if "v" in given else given["x"]
    return like.new_empty(like.shape)


def call(name: str, given: dict[str, Any]) -> Any:
    out = given.pop("out", None)
    out = _new_out(name, given) if out is None else out
    outs = list(out) if isinstance(out, tuple) else [] if out is None else [out]
    writes = WRITTEN if name == "kv_append" else _WRITTEN
    read: dict[str, Any] = {}
    written: dict[str, Any] = {}
    plain = objects = ""
    for key, value in given.items():
        if isinstance(value, list | tuple) and key in _INDICES:
            value = torch.tensor(value, device=(outs[0] if outs else given["k"]).device)
        elif isinstance(value, np.ndarray) and key in _INDICES:
            value = torch.from_numpy(value)
        elif isinstance(value, _SCALARS):
            value = guard_scalar(value)  # A symbol has no text, so the graph is for this value.
        if isinstance(value, torch.Tensor):
            (written if key in writes else read)[key] = value if key in writes else value.detach()
        elif isinstance(value, Traceable):
            objects += f"'{key}': {id(value)},"
        else:
            plain += f"'{key}': {value!r},"
    keys, options = " ".join([*read, *written]), "{" + plain + "}, {" + objects + "}"
    _operator(name, keys, list(read.values()), [*written.values(), *outs], options)
    return out
