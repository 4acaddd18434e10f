"""llama-perplexity's log-probabilities with the plug-in, against those without it."""

import re

import numpy as np
import pytest

from reference.isas import can_run
from reference.weights import GGUF, PLAIN, import_gguf
from tests.llama_cpp.host import (
    CLOSE,
    STOCK,
    assert_ran,
    errors,
    execute,
    host_loads,
    left_in,
    program,
    rules_of,
    score,
)
from tests.llama_cpp.models import HEAD_DIM, HYBRIDS, KIMI, NEMOTRON, text, write_lora, write_model

pytestmark = pytest.mark.toolchain
HEAVY_OPS = {"MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "GATED_DELTA_NET", "SSM_CONV", "RMS_NORM"}
HEAVY_OPS |= {"SSM_SCAN", "ADD_ID"}
PREFILL, DECODE = ("-ub", 48), ("-ub", 1)
# For the median token. Rounding to 8 bits puts an error of about 0.7% into each product's input,
# and a token passes through 17 products in a row, whose errors add as squares.
ROUNDED = 3e-2


def assert_close(ours, stock):
    assert errors(ours.logprobs, stock.logprobs).max() < CLOSE
    assert abs(ours.perplexity / stock.perplexity - 1) < 1e-3


def splits(log):
    return max(map(int, re.findall(r"graph.*splits = (\d+)", log)))


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen2", "qwen3", "qwen3moe", *HYBRIDS, KIMI, NEMOTRON, "gpt-oss"]
)
def test_architectures(model, exact, architecture):
    """Two sequences run side by side. No product is left to ggml, and the graph stays whole."""
    path = model(architecture)
    stock = score(path, STOCK, chunks=2)
    for batch in (PREFILL, ("-ub", 2)):
        ours = score(path, exact, *batch, "-v", chunks=2)
        assert_ran(ours.log, *rules_of(architecture), programs=batch != PREFILL)
        assert not left_in(ours.log) & HEAVY_OPS
        assert splits(ours.log) == 1
        assert_close(ours, stock)


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("format", [*PLAIN, *GGUF])
def test_weight_types(tmp_path, exact, rounded, format, architecture):
    """ggml rounds activations, so the reference is its run of the same weights in float32. Between
    them the two models take each setting through prefill and decode. AVX2's kernels never
    round to bfloat16."""
    path = write_model(tmp_path / "model.gguf", architecture, format)
    stock = score(write_model(tmp_path / "floats.gguf", architecture, format, True), STOCK)
    first, second = (PREFILL, DECODE) if architecture == "qwen35" else (DECODE, PREFILL)
    ours = score(path, exact | {"TILEWRIGHT_ISA": "avx2"}, *first)
    coarse = score(path, rounded, *second)
    assert_ran(ours.log, *rules_of(architecture), programs=first == DECODE)
    assert_ran(coarse.log, *rules_of(architecture), programs=second == DECODE)
    assert_close(ours, stock)
    assert np.median(errors(coarse.logprobs, stock.logprobs)) < ROUNDED


def fewest_linears(log):
    return min(map(int, re.findall(r"took (\d+) as linear", log)))


@pytest.mark.parametrize(
    ("architecture", "format", "merged"),
    [
        ("qwen35", "q4_k", []),
        ("qwen35", "fp16", ["attn_qkv", "attn_qkv_gate"]),
        ("qwen2", "fp16", ["attn_qkv"]),
        (KIMI, "q8_0", []),
        (NEMOTRON, "q8_0", []),
        ("gpt-oss", "gguf_mxfp4", []),
    ],
)
def test_a_prompts_values_in_bfloat16_on_amx(tmp_path, rounded, architecture, format, merged):
    """With merged projections, a layer's inputs are views of one result."""
    isa = next(filter(can_run, ["amx", "amx-emulated"]), None)
    if not isa or ("attn_qkv_gate" in merged and not host_loads("attn_qkv_gate")):
        pytest.skip("needs AMX or its emulation, and a llama.cpp that loads the file")
    path = write_model(tmp_path / "model.gguf", architecture, format, merged=merged)
    floats = write_model(tmp_path / "floats.gguf", architecture, format, True)
    ours = score(path, rounded | {"TILEWRIGHT_ISA": isa}, "-ub", 80, tokens=96)
    assert_ran(ours.log, *rules_of(architecture), "embedding")
    assert not left_in(ours.log) & HEAVY_OPS
    if (
        architecture == "qwen35" and not merged
    ):  # Each of the three GDN layers takes its output projection too.
        apart = score(path, rounded | {"TILEWRIGHT_ISA": "avx2"}, "-ub", 80, tokens=96)
        assert fewest_linears(ours.log) <= fewest_linears(apart.log) - 3
    assert errors(ours.logprobs, score(floats, STOCK, tokens=96).logprobs).max() < ROUNDED


@pytest.mark.parametrize(
    ("architecture", "merged"),
    [
        ("qwen2", ["attn_qkv"]),
        ("qwen35moe", ["ffn_gate_up_exps"]),
        ("qwen35", ["attn_qkv", "attn_qkv_gate", "ssm_beta_alpha"]),
    ],
)
def test_merged_projections(tmp_path, model, exact, architecture, merged):
    """The converter can stack matrices that share an input. The results are then strided views."""
    if "attn_qkv_gate" in merged and not host_loads("attn_qkv_gate"):
        pytest.skip("needs a llama.cpp that loads attn_qkv_gate")
    path = write_model(tmp_path / "model.gguf", architecture, merged=merged)
    stock = score(model(architecture), STOCK, chunks=2)
    for batch in (PREFILL, ("-ub", 2)):
        ours = score(path, exact, *batch, chunks=2)
        assert_ran(ours.log, *rules_of(architecture))
        assert not left_in(ours.log) & HEAVY_OPS
        assert_close(ours, stock)


def test_experts_without_their_sum(model, exact):
    """One expert for each token needs no sum. Nor does the CPU's share beside a GPU."""
    options = "--override-kv", "qwen35moe.expert_used_count=int:1"
    stock = score(model("qwen35moe"), STOCK, *options)
    for batch in (PREFILL, DECODE):
        ours = score(model("qwen35moe"), exact, *options, *batch)
        assert_ran(ours.log, "experts", programs=batch == DECODE)
        assert_close(ours, stock)


@pytest.mark.parametrize(
    ("placement", "rules"),
    [(("-ngl", 99, "--n-cpu-moe", 99), ["experts"]), (("-ngl", 2), ["MoE", "linear"])],
)
def test_the_cpus_share_beside_a_gpu(model, exact, placement, rules):
    """ggml would copy the weights to the GPU for a batch of 32 tokens or more."""
    if "CUDA0" not in execute(program("llama-perplexity"), "--list-devices"):
        pytest.skip("needs a llama.cpp with its CUDA backend, and a GPU")
    for batch in (8, 1):
        options = *placement, "-ub", batch, "-v"
        stock, ours = (score(model("qwen35moe"), each, *options) for each in (STOCK, exact))
        assert_ran(ours.log, *rules)
        assert splits(ours.log) == splits(stock.log) > 1
        assert_close(ours, stock)


@pytest.mark.parametrize(("format", "tokens"), [("gguf_mxfp4", 64), ("q4_k", 640)])
def test_experts_with_lora(tmp_path, exact, format, tokens):
    """ggml would have repacked these, so it must not be left with them. With many tokens, an
    expert's are cut into groups."""
    path = write_model(tmp_path / "model.gguf", "qwen3moe", format)
    floats = write_model(tmp_path / "floats.gguf", "qwen3moe", format, True)
    lora = "--lora", write_lora(tmp_path / "lora.gguf", "qwen3moe")
    stock, exact = score(floats, STOCK, *lora, tokens=tokens), exact | {"TILEWRIGHT_ISA": "avx2"}
    for batch, threads in [(tokens, 1), (tokens, 3), (1 if tokens < 100 else 48, 2)]:
        ours = score(path, exact, *lora, "-ub", batch, "-t", threads, tokens=tokens)
        assert_ran(ours.log, "expert linear")
        assert not left_in(ours.log) & HEAVY_OPS
        assert_close(ours, stock)


def test_mamba2_with_lora(tmp_path, model, exact):
    """The layer reads its input where ggml has put it."""
    lora = "--lora", write_lora(tmp_path / "lora.gguf", NEMOTRON)
    stock, ours = (score(model(NEMOTRON), each, *lora, *PREFILL) for each in (STOCK, exact))
    assert_ran(ours.log, "Mamba-2 layer")
    assert not left_in(ours.log) & HEAVY_OPS
    assert_close(ours, stock)


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3"])
def test_a_sliding_window(model, exact, architecture):
    """Gemma also scales its queries, and has GELU and a norm after each block. Gemma 2 caps its
    scores."""
    stock = score(model(architecture), STOCK, chunks=2)
    for batch in (PREFILL, ("-ub", 14), ("-ub", 2)):
        ours = score(model(architecture), exact, *batch, chunks=2)
        assert_ran(ours.log, "MLP", "norm", "attention")
        assert "FLASH_ATTN_EXT" not in left_in(ours.log)
        assert_close(ours, stock)


YARN = "--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 32
SHORTER = "--rope-scaling", "yarn", "--rope-scale", 0.5, "--yarn-orig-ctx", 32
LINEAR = "--rope-scaling", "linear", "--rope-scale", 4


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", YARN), ("qwen3", SHORTER), ("qwen35", YARN), ("qwen2", LINEAR), ("llama", ())],
)
def test_scaled_rope(tmp_path, model, exact, architecture, options):
    """Llama 3's file has a divisor for each frequency."""
    path = plain = model(architecture)
    if not options:
        divisors = {"rope_freqs.weight": np.linspace(-4, 16, HEAD_DIM // 2).clip(1, 8)}
        path = write_model(tmp_path / "model.gguf", architecture, extra=divisors)
    stock, ours = score(path, STOCK, *options), score(path, exact, *options)
    assert errors(stock.logprobs, score(plain, STOCK).logprobs).max() > 10 * CLOSE
    assert_ran(ours.log, "attention layer")
    assert_close(ours, stock)


@pytest.mark.parametrize("architecture", ["qwen35moe", "gpt-oss", KIMI])
def test_the_thread_count_changes_nothing(model, rounded, architecture):
    path = model(architecture, "q4_0" if architecture == KIMI else "q4_k")
    one, three = (score(path, rounded, "-ub", 20, "-t", threads) for threads in (1, 3))
    assert_ran(three.log, *rules_of(architecture))
    assert np.array_equal(one.logprobs, three.logprobs)


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe", KIMI])
def test_an_eval_callback_sees_every_products_input(tmp_path, model, exact, architecture):
    """llama-imatrix stops the graph at each product, and sums the squares of its input."""
    (tmp_path / "text").write_text(text(0, 200))

    def collect(name, variables):
        command = [program("llama-imatrix"), "-m", model(architecture), "-f", tmp_path / "text"]
        options = "-c", 64, "-b", 64, "-t", 2, "-o", tmp_path / name
        log = execute(*command, *options, variables=variables)
        tensors = import_gguf().GGUFReader(tmp_path / name).tensors
        return {t.name: t.data for t in tensors if t.name.endswith("in_sum2")}, log

    (stock, _), (ours, log) = collect("stock.gguf", STOCK), collect("ours.gguf", exact)
    assert_ran(log, "linear", "attention", *["delta rule"] * (architecture != "llama"))
    assert stock and ours.keys() == stock.keys()
    for name in stock:
        assert abs(ours[name] - stock[name]).max() <= 1e-3 * abs(stock[name]).max(), name
