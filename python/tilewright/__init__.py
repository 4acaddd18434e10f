"""Inference kernels for hybrid language models, on NumPy arrays and torch tensors."""

from ._library import UnsupportedError, version
from ._op import Bound
from .context import Context, ContextInfo, default_context
from .gdn import gdn_prefill

__version__ = version()
__all__ = ["Bound", "Context", "ContextInfo", "UnsupportedError", "default_context", "gdn_prefill"]
