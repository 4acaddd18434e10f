"""llama.cpp keeps the second-level scale of NVFP4 weights in a tensor of its own, which the format
"gguf_nvfp4" has no place for. Such weights are copied into "nvfp4", which has the same size."""

from typing import Any

import numpy as np
import torch

from .._calls import Tensor

_BLOCK, _SCALES, _GROUP_BYTES = 36, 4, 8
_NAN = 0x7F  # In e4m3. As a scale in GGUF it means 0.


def _blocks(data: Any) -> Any:
    return data.reshape(len(data), -1, _BLOCK)


def codes(data: Any) -> Tensor:
    """In GGUF byte j of a group has weights j and j + 8, and in "nvfp4" 2 j and 2 j + 1."""
    groups = _blocks(data)[..., _SCALES:].reshape(len(data), -1, _GROUP_BYTES)
    nibbles = np.concatenate([groups & 15, groups >> 4], -1).reshape(len(data), -1)
    return torch.from_numpy(nibbles[:, ::2] | nibbles[:, 1::2] << 4)


def scales(data: Any) -> Tensor:
    stored = _blocks(data)[..., :_SCALES].reshape(len(data), -1)
    return torch.from_numpy(stored * (stored != _NAN) & _NAN)
