"""The float64 reference that the tests and the benchmarks share.

The ops and the error measure are exported here. `reference.weights` makes random weights in every
format, and `reference.mirror` copies NumPy inputs to the device of a context."""

from reference.errors import relative_error
from reference.kv_cache import from_nvfp4, from_q8_0, to_e4m3, to_nvfp4, to_q8_0
from reference.ops import (
    attention,
    batched,
    causal_conv1d,
    delta_rule,
    gated_rmsnorm,
    gdn_layer,
    gdn_prefill,
    glu_factors,
    linear,
    mamba2,
    mamba2_layer,
    moe,
    moe_route,
    rmsnorm,
    round_to_mxfp8,
    sigmoid,
    silu,
    softmax,
    swiglu,
    wide,
)

__all__ = [
    "attention",
    "batched",
    "causal_conv1d",
    "delta_rule",
    "from_nvfp4",
    "from_q8_0",
    "gated_rmsnorm",
    "gdn_layer",
    "gdn_prefill",
    "glu_factors",
    "linear",
    "mamba2",
    "mamba2_layer",
    "moe",
    "moe_route",
    "relative_error",
    "rmsnorm",
    "round_to_mxfp8",
    "sigmoid",
    "silu",
    "softmax",
    "swiglu",
    "to_e4m3",
    "to_nvfp4",
    "to_q8_0",
    "wide",
]
