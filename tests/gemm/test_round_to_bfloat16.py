"""Linear, GLU and MoE in a context that may round float32 and float16 operands to bfloat16."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.weights import FORMATS
from tests.gemm.support import check_glu, check_linear, matrix, tokens
from tests.moe import support as moe
from tests.support import same_bits, scattered

ROUNDED = [name for name in FORMATS if name != "fp32"]


def plain(context):
    return tw.Context(isa=context.info.isa)


@pytest.mark.parametrize("format", ROUNDED)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tiles_give_the_bits_of_rounded_tokens(rounding, format, dtype):
    x, stored = tokens(37, 608, dtype), matrix(format, 48, 608)
    out = check_linear(rounding, x, stored)
    assert same_bits(out, check_linear(rounding, x.astype(bfloat16), stored))
    assert not same_bits(out, check_linear(plain(rounding), x, stored))


@pytest.mark.parametrize("columns", [40, 288])
def test_strides_do_not_change_the_bits(rounding, columns):
    rng = np.random.default_rng(0)
    x, stored = tokens(33, columns, np.float32), matrix("fp16", 32, columns)
    out = check_linear(rounding, x, stored)
    assert same_bits(out, check_linear(rounding, scattered(x, rng), stored))


@pytest.mark.parametrize(
    ("format", "count", "options"),
    [("fp32", 40, {}), ("q4_k", 40, {}), ("bf16", 40, {"precise": True}), ("fp16", 3, {})],
)
def test_what_it_leaves_alone(rounding, format, count, options):
    x, stored = tokens(count, 256, np.float32), matrix(format, 32, 256)
    out = check_linear(rounding, x, stored, **options)
    assert same_bits(out, check_linear(plain(rounding), x, stored, **options))


def test_an_isa_that_would_gain_nothing_does_not_round():
    x, stored = tokens(40, 64, np.float32), matrix("bf16", 32, 64)
    allowed = tw.Context(isa="portable", round_activations="bfloat16")
    assert same_bits(check_linear(allowed, x, stored), check_linear(plain(allowed), x, stored))


@pytest.mark.parametrize("up", ["fp16", "fp32"])
def test_glu(rounding, up):
    check_glu(rounding, tokens(40, 96, np.float32), matrix("bf16", 48, 96), matrix(up, 48, 96, 1))


def test_each_projection_chooses_for_itself_in_a_program_too(rounding):
    x, stored = tokens(40, 96, np.float32), [matrix(name, 32, 96) for name in ("fp16", "fp32")]
    outs = [np.empty((40, 32), np.float32) for _ in stored]
    weights = [part.weights() for part in stored]
    tw.Program([tw.multi_linear.bind(x, weights, out=outs, context=rounding)], context=rounding)()
    for out, part in zip(outs, stored, strict=True):
        assert same_bits(out, check_linear(rounding, x, part))


@pytest.mark.parametrize("format", ["bf16", "fp16", "mxfp4"])
def test_moe(rounding, format):
    rng = np.random.default_rng(0)
    bank, shared = moe.Bank(rng, format, 4, 64, 96), moe.Bank(rng, format, None, 64, 32)
    call = moe.inputs(rng, 70, 64, 4, 2, np.float32)
    out = moe.check(rounding, bank, *call, shared=shared)
    exact = moe.check(rounding, bank, *call, shared=shared, precise=True)
    assert not same_bits(out, exact)
    assert same_bits(exact, moe.check(plain(rounding), bank, *call, shared=shared))
