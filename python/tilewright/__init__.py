"""Inference kernels for hybrid language models, on NumPy arrays and torch tensors."""

from ._library import UnsupportedError, version
from ._op import Bound
from .context import Context, ContextInfo, default_context
from .gdn import gdn_prefill
from .moe import moe_route
from .softmax import softmax

__version__ = version()
__all__ = [
    "Bound",
    "Context",
    "ContextInfo",
    "UnsupportedError",
    "default_context",
    "gdn_prefill",
    "moe_route",
    "softmax",
]
