"""tw.moe's CPU kernels on every ISA. test_moe.py has what both backends share."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.weights import ALL_FORMATS, K_MULTIPLE
from tests.gemm.support import FLOATS, KERNELS
from tests.moe.support import Bank, check, inputs, run
from tests.support import guarded, needs, same_bits, scattered, untouched_around

MIXED = "q4_k", "q5_k", "q8_0"


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_format(context, format):
    rng = np.random.default_rng(0)
    step = K_MULTIPLE[format]
    hidden, inner = -(-135 // step) * step, -(-37 // step) * step
    bank = Bank(rng, format, 2, hidden, inner, fused=True)
    for kernel in KERNELS:
        for dtype, precise in (bfloat16, False), (np.float32, False), (bfloat16, True):
            x, ids, weights = inputs(rng, 3, hidden, 2, 2, dtype)
            options = {"kernel": kernel, "precise": precise, "lay": lambda a: guarded(a, "end")}
            check(context, bank, x, ids, weights, out=np.zeros(x.shape, np.float32), **options)


@pytest.mark.parametrize("kernel", [None, *KERNELS])
@pytest.mark.parametrize("formats", ["bf16", MIXED], ids=["bf16", "mixed"])
def test_crowded_rare_and_unused_experts(context, formats, kernel):
    rng = np.random.default_rng(1)
    bank, shared = Bank(rng, formats, 6, 256, 32), Bank(rng, "mxfp8", None, 256, 64, fused=True)
    x, _, weights = inputs(rng, 37, 256, 6, 3)
    ids = np.stack([np.full(37, 4), np.arange(37) // 17, np.full(37, -1)], 1)
    ids[:4, 2], weights[3, 2] = [4, 5, 0, 6], np.nan
    options = {"shared": shared, "shared_gate": x[0] / bfloat16(32), "kernel": kernel}
    check(context, bank, x, ids, weights, out=x, **options)


@pytest.mark.parametrize(
    ("format", "kernel", "count"), [("q8_0", "gemv", 5), ("q8_0", "tiles", 5), ("bf16", None, 17)]
)
def test_more_tokens_than_one_pass_takes(context, format, kernel, count):
    rng = np.random.default_rng(2)
    bank, shared = Bank(rng, format, count, 64, 32), Bank(rng, "bf16", None, 64, 32)
    x, ids, weights = inputs(rng, 4200, 64, count, 2)
    ids[:, 0] = 3
    check(context, bank, x, ids, weights, shared=shared, out=x, kernel=kernel)


@pytest.mark.parametrize("seed", range(6))
def test_any_strides_and_dtypes(context, seed):
    rng = np.random.default_rng(seed)
    bank = Bank(
        rng, [*rng.choice(ALL_FORMATS, 2), rng.choice(["bf16", "mxfp4", "q8_0"])], 3, 256, 64
    )
    call = inputs(rng, 9, 256, 3, 2, FLOATS[seed % 3])
    for kernel in KERNELS:
        x, ids, weights, out = (scattered(a, rng) for a in (*call, np.zeros((9, 256), np.float32)))
        options = {"lay": lambda a: scattered(a, rng) if a.ndim else a, "kernel": kernel}
        check(context, bank, x, ids, weights, out=out, **options)
        assert untouched_around(out)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_token_does_not_disturb_the_others(context, kernel):
    rng = np.random.default_rng(3)
    bank = Bank(rng, MIXED, 2, 256, 32)
    x, ids, weights = inputs(rng, 7, 256, 2, 2)
    clean = run(context, bank, x, ids, weights, kernel=kernel)
    x[1, 5], x[2, 255], x[4] = np.nan, np.inf, x[4] * bfloat16(1e-30)
    out = run(context, bank, x, ids, weights, kernel=kernel)
    assert same_bits(out[[0, 3, 5, 6]], clean[[0, 3, 5, 6]])
    assert not np.isfinite(out[1:3]).any() and not out[4].any()


@needs("openmp")
@pytest.mark.parametrize("tokens", [2, 40])
def test_the_same_bits_for_any_thread_count_and_when_repacked(isa, tokens):
    rng = np.random.default_rng(4)
    bank, shared = Bank(rng, MIXED, 8, 256, 64), Bank(rng, "bf16", None, 256, 48)
    x, ids, weights = inputs(rng, tokens, 256, 8, 3)
    outs = np.zeros((3, *x.shape), np.float32)
    for out, (threads, repack) in zip(outs, [(1, False), (2, True), (5, False)], strict=True):
        context = tw.Context(isa=isa, threads=threads)
        experts, common = bank.experts(repack=repack), shared.experts(repack=repack)
        call = tw.moe.bind(x, experts, ids, weights, shared=common, out=out, context=context)
        call()
        scratch = context.info.scratch_bytes
        assert same_bits(call(), outs[0]) and context.info.scratch_bytes == scratch


@needs("openmp")
@pytest.mark.parametrize("longest", [17, 512, 2049])
def test_a_shorter_call_needs_no_more_scratch(isa, longest):
    """Jobs are whole groups from 512 tokens, and 2049 are two short passes."""
    rng, context = np.random.default_rng(0), tw.Context(isa=isa, threads=2)
    experts, sizes = Bank(rng, "bf16", 8, 512, 32).experts(), set()
    x, ids, weights = inputs(rng, longest, 512, 8, 4)
    for n in longest, longest - 1, 511, 16, 1:
        tw.moe(x[:n], experts, np.full_like(ids[:n], -1), weights[:n], context=context)
        sizes.add(context.info.scratch_bytes)
    assert len(sizes) == 1


@needs("openmp")
@pytest.mark.parametrize(("format", "inner"), [("bf16", 40), ("q8_0", 544)])
def test_whole_groups_give_the_bits_of_shared_ones(isa, format, inner):
    """Only the smaller teams have groups enough to take them whole. One expert is crowded, and
    one has a single token."""
    rng = np.random.default_rng(5)
    bank, shared = Bank(rng, format, 9, 96, inner), Bank(rng, "bf16", None, 96, 64)
    x, ids, weights = inputs(rng, 700, 96, 7, 2)
    ids[:600, 0], ids[0, 1], ids[1, 1] = 3, 8, -1
    options = {"shared": shared, "shared_gate": x[0] / bfloat16(32)}
    first, *others = (
        check(tw.Context(isa=isa, threads=threads), bank, x, ids, weights, **options)
        for threads in (1, 2, 3)
    )
    assert all(same_bits(first, other) for other in others)


@needs("openmp")
def test_stolen_columns_give_the_same_bits(isa):
    """The down stage's last job is narrow, so its thread is soon idle."""
    rng = np.random.default_rng(7)
    bank = Bank(rng, "bf16", 64, 200, 32)
    call = inputs(rng, 150, 200, 64, 8)
    first, *others = (check(tw.Context(isa=isa, threads=n), bank, *call) for n in (1, 2, 2, 3, 3))
    assert all(same_bits(first, other) for other in others)


@needs("openmp")
@pytest.mark.parametrize("shared_format", ["q4_k", "fp16"])
def test_few_tokens_whose_groups_share_one_packed_x(isa, shared_format):
    """Experts 0 and 3 to 6 have consecutive tokens. Expert 1 has tokens 0, 0 and 2, which only
    span as many as it has, and expert 2 has a gap. With fp16 the banks' kernels differ."""
    rng = np.random.default_rng(6)
    bank, shared = Bank(rng, "q4_k", 7, 256, 256), Bank(rng, shared_format, None, 256, 256)
    x, _, weights = inputs(rng, 4, 256, 7, 3)
    ids = np.array([[1, 1, 3], [0, 2, 4], [0, 1, 5], [0, 2, 6]])
    options = {"shared": shared, "shared_gate": x[0] / bfloat16(64)}
    first, *others = (
        check(tw.Context(isa=isa, threads=threads), bank, x, ids, weights, **options)
        for threads in (1, 2, 5)
    )
    assert all(same_bits(first, other) for other in others)
