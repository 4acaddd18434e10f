"""Which of a model's calls an op can stand in for."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

Module = Any
Tensor = Any
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def is_plain_inference(x: Tensor, others: Iterable[Tensor]) -> bool:
    if x.dtype not in DTYPES or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    if forward_ad._current_level >= 0:  # Cheaper than asking every tensor for its tangent.
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *others)))
