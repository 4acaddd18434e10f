"""Inference kernels for hybrid language models, on NumPy arrays and torch tensors."""

from ._binding._batch import Batch
from ._binding._op import Bound
from ._library import UnsupportedError, version
from .attention import KVCache, attention, kv_append
from .context import Context, ContextInfo, default_context
from .conv import causal_conv1d
from .embedding import embedding
from .gdn import gdn_decode, gdn_layer, gdn_prefill
from .kda import kda_decode, kda_layer, kda_prefill
from .linear import KernelChoice, explain, glu, linear, multi_linear
from .mamba2 import mamba2_decode, mamba2_layer, mamba2_prefill
from .moe import moe, moe_route
from .norm import add_rmsnorm, gated_rmsnorm, output_gate, rmsnorm
from .program import Program
from .rope import qk_rope, rope_frequencies
from .sample import sample
from .softmax import softmax
from .split import SplitExperts
from .weights import Experts, Weights

__version__ = version()
__all__ = [
    "Batch",
    "Bound",
    "Context",
    "ContextInfo",
    "Experts",
    "KVCache",
    "KernelChoice",
    "Program",
    "SplitExperts",
    "UnsupportedError",
    "Weights",
    "add_rmsnorm",
    "attention",
    "causal_conv1d",
    "default_context",
    "embedding",
    "explain",
    "gated_rmsnorm",
    "gdn_decode",
    "gdn_layer",
    "gdn_prefill",
    "glu",
    "kda_decode",
    "kda_layer",
    "kda_prefill",
    "kv_append",
    "linear",
    "mamba2_decode",
    "mamba2_layer",
    "mamba2_prefill",
    "moe",
    "moe_route",
    "multi_linear",
    "output_gate",
    "qk_rope",
    "rmsnorm",
    "rope_frequencies",
    "sample",
    "softmax",
]
