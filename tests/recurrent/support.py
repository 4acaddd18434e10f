"""Random calls of the delta rule, and their comparison with float64."""

import numpy as np
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference.isas import rounds_to_bf16
from tests.support import on

# Relative errors in the norm: one rounding to the stored dtype at its worst, plus the arithmetic's.
STORAGE_BOUND = {np.dtype(bfloat16): 4e-3, np.dtype(np.float16): 5e-4, np.dtype(np.float32): 0}
FLOAT32_BOUND = 1e-5
BF16_GEMM_BOUND = 6e-3


def inputs(tokens, heads=(2, 4), dims=(32, 32), dtype=bfloat16, pool=1, seed=0):
    """The arguments of a call with a random initial state."""
    rng = np.random.default_rng(seed)
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    return {
        "q": normal(tokens, key_heads, key_dim).astype(dtype),
        "k": normal(tokens, key_heads, key_dim).astype(dtype),
        "v": normal(tokens, value_heads, value_dim).astype(dtype),
        "g": -0.05 * np.abs(normal(tokens, value_heads)),
        "beta": reference.sigmoid(normal(tokens, value_heads)),
        "state": normal(pool, value_heads, value_dim, key_dim),
        "l2norm": True,
    }


def run_rule(op, args, context=None, **options):
    """In place, and wherever the context is."""
    args = {"out": None} | args | options
    if args["out"] is None:
        args["out"] = np.full(args["v"].shape, np.nan, args["v"].dtype)
    return on(context or tw.default_context(), op, **args)


def call(args, context=None, **options):
    """The output and the new pool. Leaves `args` as it was."""
    state = args["state"].copy()
    return run_rule(tw.gdn_prefill, args | {"state": state}, context, **options), state


def tokens_of(args, rows):
    return args | {name: args[name][rows] for name in ("q", "k", "v", "g", "beta")}


def rounds_operands(context):
    return rounds_to_bf16(context.info.isa)


def check(args, context, precise=False, out=None):
    """Runs the call in place and holds each head of its results to the bound of its precision."""
    expected = reference.gdn_prefill(**args)
    out = run_rule(tw.gdn_prefill, args, context, precise=precise, out=out)
    all_bf16 = all(x.dtype == bfloat16 for x in (args["q"], args["k"], args["v"], out))
    allowed = all_bf16 or "bfloat16" in context.info.round_activations
    rounded = allowed and args["k"].shape[2] >= 16 and not precise and rounds_operands(context)
    for result, right in zip((out, args["state"]), expected, strict=True):
        bound = (BF16_GEMM_BOUND if rounded else FLOAT32_BOUND) + STORAGE_BOUND[result.dtype]
        # The error of a handful of numbers does not average out, so those are judged together.
        parts = range(right.shape[1]) if right[:, 0].size >= 256 else [slice(None)]
        for head in parts:
            assert reference.relative_error(result[:, head], right[:, head]) <= bound
    return out
