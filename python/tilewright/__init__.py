"""Inference kernels for hybrid language models, on NumPy arrays and torch tensors."""

from ._library import UnsupportedError, version
from ._op import Bound
from .context import Context, ContextInfo, default_context
from .gdn import gdn_prefill
from .moe import Experts, moe, moe_route
from .softmax import softmax
from .weights import Weights

__version__ = version()
__all__ = [
    "Bound",
    "Context",
    "ContextInfo",
    "Experts",
    "UnsupportedError",
    "Weights",
    "default_context",
    "gdn_prefill",
    "moe",
    "moe_route",
    "softmax",
]
