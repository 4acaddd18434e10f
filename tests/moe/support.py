"""Random experts, and tw.moe against float64."""

import numpy as np
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference.mirror import Mirror
from reference.weights import INTEGER_FORMATS, random_weights
from tests.gemm.support import roundings
from tests.support import on

# The activations between the GEMMs and the output are each rounded once, to x's dtype.
BOUNDS = {np.float32: 3e-6, np.float16: 1e-3, bfloat16: 8e-3}

# Where the CPU rounds operands, x goes into two GEMMs, and three matrices and the activations
# are rounded too. With SiLU's gain of 1.2 that makes 2.6 times the error of one rounding, which is
# 1.7e-3 for bfloat16 and sqrt(256 / 12) / 32000 for int16. Twice that covers single tokens.
ROUNDED_BOUNDS = {"bfloat16": 9e-3, "int16": 7.5e-4}


class Bank:
    """Random experts; a single one if `count` is None."""

    def __init__(self, rng, formats, count, hidden, inner, fused=False):
        gate, up, down = [formats] * 3 if isinstance(formats, str) else formats
        stack = [] if count is None else [count]
        self.gate = random_weights(rng, gate, (*stack, inner * (1 + fused), hidden))
        self.up = None if fused else random_weights(rng, up, (*stack, inner, hidden))
        self.down = random_weights(rng, down, (*stack, hidden, inner))

    def values(self):
        gate = self.gate.values()
        return *([gate, self.up.values()] if self.up else np.split(gate, 2, -2)), self.down.values()

    def experts(self, place=lambda a: a, **options):
        parts = vars(self).values()
        return tw.Experts(*(part and part.placed(place).weights(**options) for part in parts))


def inputs(rng, tokens, hidden, count, top_k, dtype=bfloat16):
    x = rng.standard_normal((tokens, hidden)).astype(dtype)
    ids = np.argsort(rng.random((tokens, count)))[:, :top_k].copy()
    return x, ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32)


def run(backend, bank, x, ids, weights, *, shared=None, lay=lambda a: a, out=None, **options):
    mirror = Mirror(backend)

    def place(array):
        return mirror(lay(array))

    out = np.full_like(x, np.nan) if out is None else out
    shared = shared and shared.experts(place)
    return on(
        backend, tw.moe, x, bank.experts(place), ids, weights, out=out, shared=shared, **options
    )


def bound_for(backend, banks, dtype, kernel=None, precise=False):
    if Mirror(backend).on_gpu:
        parts = (part for bank in banks for part in vars(bank).values() if part)
        rounds = not precise and any(part.format in INTEGER_FORMATS for part in parts)
        if rounds and kernel == "gemv":
            return max(ROUNDED_BOUNDS["int16"], BOUNDS[dtype])
        return ROUNDED_BOUNDS["bfloat16"] if rounds and dtype != bfloat16 else BOUNDS[dtype]
    kinds = set()
    for bank in banks:
        for parts in (bank.gate, bank.up or bank.gate), (bank.down,):
            formats = [part.format for part in parts]
            kinds |= roundings(backend, kernel, precise, formats, dtype)[0]
    if "bfloat16" in kinds and dtype == bfloat16:  # x is exact, which leaves 2.1 times.
        return BOUNDS[bfloat16]
    return max([BOUNDS[np.float32], *(ROUNDED_BOUNDS[kind] for kind in kinds)])


def check(backend, bank, x, ids, weights, *, shared=None, shared_gate=None, **options):
    expected = reference.moe(
        x, bank.values(), ids, weights, shared=shared and shared.values(), shared_gate=shared_gate
    )
    banks = [bank, shared] if shared else [bank]
    bound = bound_for(backend, banks, x.dtype.type, options.get("kernel"), options.get("precise"))
    out = run(backend, bank, x, ids, weights, shared=shared, shared_gate=shared_gate, **options)
    errors = np.linalg.norm(reference.wide(out) - expected, axis=1)
    sizes = np.linalg.norm(expected, axis=1)
    assert (errors <= max(bound, BOUNDS[out.dtype.type]) * sizes).all(), errors / sizes
    return out
