"""Multi-head latent attention (MLA). transformers caches a latent c and a rotated key r for each
token, and expands all of them to every head's keys and values at each call. For few new tokens it
is cheaper to absorb that projection [Wk; Wv] into the queries and the output:

    p = softmax(scale [Wk^T q_nope, q_rope] . [c, r]);   out = Wv sum(p c)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._calls import Module, Tensor, can_replace
from .._packed import Packed
from ._dense import bare_weight
from ._swap import is_copy_of

# These hand the results of `expand_kv` straight to the attention function.
_CLASSES = (
    "deepseek_v3.DeepseekV3Attention",
    "kimi_linear.KimiLinearAttention",
    "bailing_hybrid.BailingHybridAttention",
)


class Latent(NamedTuple):
    """Stands for the keys and values until the attention function has seen the queries."""

    c: Tensor  # [N, 1, keys, rank]
    r: Tensor


def is_known(kind: Any) -> bool:
    return hasattr(kind, "expand_kv") and any(is_copy_of(kind, n, "expand_kv") for n in _CLASSES)


def can_absorb(layer: Module, c: Tensor) -> bool:
    if not c.is_cpu or torch.compiler.is_compiling():
        return False
    weight = bare_weight(layer.kv_b_proj)
    return type(weight) is not Packed and can_replace(c, weight)


def _is_cheaper(layer: Module, tokens: int, keys: int) -> bool:
    """Compares the multiplications for one head."""
    rank, nope, values = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.v_head_dim
    saved = (keys - tokens) * rank * (nope + values)
    return bool(saved > tokens * keys * (2 * rank - nope - values) and keys > tokens)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies x [N, T, H, K] by matrices [H, K, M]."""
    out = torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices)
    return out.transpose(0, 1).unflatten(0, x.shape[:2])


def absorbed(layer: Module, q: Tensor, latent: Latent, attend: Callable[..., Tensor]) -> Tensor:
    """Returns the heads' outputs, or None if the latents must be expanded. `attend` takes q, k and
    v as transformers lays them out, and may return None."""
    heads, tokens, nope = q.shape[1], q.shape[2], layer.qk_nope_head_dim
    if q.dtype != latent.c.dtype or not _is_cheaper(layer, tokens, latent.c.shape[2]):
        return None
    matrices, q = layer.kv_b_proj.weight.unflatten(0, (heads, -1)), q.transpose(1, 2)
    q = torch.cat([_by_head(q[..., :nope], matrices[:, :nope]), q[..., nope:]], -1)
    k = torch.cat(latent, -1)
    out = attend(q.transpose(1, 2), k, k[..., : layer.kv_lora_rank])
    return None if out is None else _by_head(out, matrices[:, nope:].mT).contiguous()
