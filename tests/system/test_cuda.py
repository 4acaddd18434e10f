"""Loading the CUDA backend, and streams, graphs and devices."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import reference
import tilewright as tw
from tests.support import BUILD, gpu_context, needs, run, run_python

ASK_FOR_A_GPU = """
import numpy as np, tilewright as tw
assert "tilewright_cuda" not in open("/proc/self/maps").read()
try:
    tw.Context("cuda")
except tw.UnsupportedError as problem:
    print(problem)
assert tw.softmax(np.zeros(4, np.float32)).tolist() == [0.25] * 4
"""


@needs("cuda")
def test_without_a_driver_or_gpu():
    text = run_python(ASK_FOR_A_GPU, CUDA_VISIBLE_DEVICES="")
    assert text.startswith("device: no CUDA driver or GPU is usable: ")
    assert "GPU:           none (no CUDA" in run(
        sys.executable, "-m", "tilewright", "info", CUDA_VISIBLE_DEVICES=""
    )


@needs("cuda")
def test_without_the_module(tmp_path):
    shutil.copy(BUILD / "libtilewright.so", tmp_path)
    text = run_python(ASK_FOR_A_GPU, TILEWRIGHT_LIBRARY=tmp_path)
    assert text.startswith("device: cannot load the CUDA backend: ")


@pytest.fixture
def torch():
    gpu_context()
    return sys.modules["torch"]


def test_the_backend_follows_the_data(torch):
    x = torch.randn(4, 100, device="cuda")
    torch.testing.assert_close(tw.softmax(x), x.softmax(-1))
    with pytest.raises(ValueError, match=r"^mask: expected the context's device cuda:0, got cpu"):
        tw.softmax(x, mask=x.cpu())
    with pytest.raises(ValueError, match=r"^x: expected the context's device cpu:0, got cuda"):
        tw.softmax(x, context=tw.Context())


def test_refusals(torch):
    with pytest.raises(ValueError, match=r"^device: expected a GPU from 0"):
        tw.Context("cuda:999")
    with pytest.raises(ValueError, match=r"^threads: "):
        tw.Context("cuda", threads=2)
    with pytest.raises(tw.UnsupportedError, match=r"^isa: "):
        tw.Context("cuda", isa="avx2")


@pytest.mark.parametrize("columns", [100, 200000])
def test_a_bound_call_is_captured_from_the_current_stream(torch, columns):
    x = torch.zeros(3, columns, device="cuda")
    bound, graph = tw.softmax.bind(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bound()
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(bound.out, x.softmax(-1), rtol=1e-5, atol=0)


def test_offsets_past_32_bits(torch):
    x = torch.zeros(2**20 + 1, 2048, dtype=torch.bfloat16, device="cuda")
    x[-1, 5] = 100
    tw.softmax(x, out=x)
    assert x[-1, 5] == 1 and (x[-2] == 2**-11).all() and (x[0] == 2**-11).all()


class Layer:
    """An MoE layer on the GPU, with a check against the reference."""

    def __init__(self, torch, tokens):
        self.gate_up, self.down, self.x = (
            torch.randn(shape, device="cuda").div(size).bfloat16()
            for shape, size in [((8, 512, 512), 23), ((8, 512, 256), 16), ((tokens, 512), 1)]
        )
        self.logits = torch.randn(tokens, 8, device="cuda")
        self.experts = tw.Experts(tw.Weights(self.gate_up), None, tw.Weights(self.down))

    def __call__(self, context=None):
        return tw.moe(self.x, self.experts, *tw.moe_route(self.logits, 2), context=context)

    def check(self, out):
        tensors = out, self.x, self.logits, *self.gate_up.chunk(2, 1), self.down
        out, x, logits, *experts = (tensor.double().cpu().numpy() for tensor in tensors)
        right = reference.moe(x, experts, *reference.moe_route(logits, 2))
        assert reference.relative_error(out, right) < 0.008


@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_a_graph_keeps_its_scratch_and_takes_new_routing(torch, tokens):
    """Neither warmed up, nor with its context alive."""
    layer, graph = Layer(torch, tokens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(tw.Context("cuda"))
    for _ in range(3):
        Layer(torch, 32)()
        layer.x.normal_()
        layer.logits.normal_()
        graph.replay()
        layer.check(out)


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_see_ids_that_an_overlapping_kernel_writes(torch, tokens):
    """`sample` lets the next kernel start before it stores its tokens, always to one address."""
    layer, graph = Layer(torch, tokens), torch.cuda.CUDAGraph()
    logits, weights = torch.randn(200, tokens, 8, device="cuda"), layer.logits[:, :1]
    ids, outs = logits[0].argmax(1), layer.x.new_zeros(len(logits), *layer.x.shape)
    with torch.cuda.graph(graph):
        for step, out in zip(logits, outs, strict=True):
            tw.sample(step, temperature=0, out=ids)
            tw.moe(layer.x, layer.experts, ids[:, None], weights, out=out)
    graph.replay()
    for step, out in zip(logits, outs, strict=True):
        assert out.equal(tw.moe(layer.x, layer.experts, step.argmax(1)[:, None], weights))


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("tokens", [1, 9])
def test_streams_share_no_scratch(torch, tokens, captured):
    """torch captures every graph on the same stream."""
    layers, outs, runs = [Layer(torch, tokens) for _ in range(4)], [[], [], [], []], []
    for layer, results in zip(layers, outs, strict=True):

        def repeat(layer=layer, results=results):
            results += [layer() for _ in range(50)]

        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                repeat()
        runs.append(graph.replay if captured else repeat)
    torch.cuda.synchronize()

    def on_own_stream(run):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # So that all four have work queued when they start.
            run()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(on_own_stream, runs))
    torch.cuda.synchronize()
    for layer, results in zip(layers, outs, strict=True):
        layer.check(results[0])
        assert all(map(results[0].equal, results))


def test_a_context_may_go_while_its_work_is_queued(torch):
    layer = Layer(torch, 32)
    for _ in range(20):
        torch.cuda._sleep(5_000_000)
        out = layer(tw.Context("cuda"))
        torch.cuda.synchronize()
        layer.check(out)


def test_scratch_is_reused(torch):
    layer, context = Layer(torch, 32), tw.Context("cuda")
    layer(context)
    held = context.info.scratch_bytes
    for _ in range(2000):
        layer(context)
    assert context.info.scratch_bytes == held > 0


def test_each_call_sees_what_the_last_one_wrote(torch):
    """Kernels start early, so this fails if one reads x before its turn."""
    for tokens in 1, 9:
        layer, graph = Layer(torch, tokens), torch.cuda.CUDAGraph()
        ids, weights = tw.moe_route(layer.logits, 2)
        start, call = (
            layer.x.clone(),
            tw.moe.bind(layer.x, layer.experts, ids, weights, out=layer.x),
        )
        for _ in range(4):
            call()
            torch.cuda.synchronize()
        expected = layer.x.clone()
        with torch.cuda.graph(graph):
            layer.x.copy_(start)
            for _ in range(4):
                call()
        graph.replay()
        assert expected.any() and layer.x.equal(expected)


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_see_the_weights_that_the_last_op_wrote(torch, tokens):
    """Their second kernel reads those without waiting. Each norm starts early too, and in place it
    flips the signs, so any stale copy in a cache is wrong."""
    layer, graph = Layer(torch, tokens), torch.cuda.CUDAGraph()
    ids, weights = tw.moe_route(layer.logits, 2)
    flips = [(a, -a.new_ones(a.shape[-1])) for a in (layer.down, weights)]
    start = [a.clone() for a, _ in flips]

    def run(wait):
        outs = []
        for (array, _), first in zip(flips, start, strict=True):
            array.copy_(first)
        for array, minus in flips * 10:
            tw.rmsnorm(array, minus, out=array)
            wait()
            outs.append(tw.moe(layer.x, layer.experts, ids, weights))
        return torch.stack(outs)

    expected = run(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        replayed = run(lambda: None)
    for _ in range(20):
        graph.replay()
        assert replayed.equal(expected)


@pytest.mark.parametrize("tokens", [1, 3])
def test_experts_past_32_bits(torch, tokens):
    layer = Layer(torch, tokens)
    apart = torch.empty(8, 2**29, dtype=torch.bfloat16, device="cuda")
    gate_up, down = (
        apart[:, : 512 * 512].view(8, 512, 512),
        apart[:, -512 * 256 :].view(8, 512, 256),
    )
    layer.logits[:, 7] = 9
    layer.experts = tw.Experts(
        tw.Weights(gate_up.copy_(layer.gate_up)), None, tw.Weights(down.copy_(layer.down))
    )
    layer.check(layer())


def test_weights_stay_on_their_device(torch):
    layer = Layer(torch, 1)
    on_cpu = tw.Experts(layer.experts.gate, None, tw.Weights(layer.down.cpu()))
    with pytest.raises(ValueError, match=r"^experts.down: is not on the context's device"):
        tw.moe(layer.x, on_cpu, *tw.moe_route(layer.logits, 2))
    with pytest.raises(ValueError, match=r"^scales: expected the context's device cuda:0, got cpu"):
        tw.Weights(layer.x.to(torch.float8_e4m3fn), scales=torch.ones(1, 4))


def test_dlpack_exporters_on_the_gpu(torch):
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(12, dtype="float32").reshape(3, 4)[:, ::-1] / 4
    out, (ids, weights) = tw.softmax(x), tw.moe_route(x, 1)
    assert all(isinstance(array, cupy.ndarray) for array in (out, ids, weights))
    assert cupy.allclose(out, cupy.exp(x) / cupy.exp(x).sum(1, keepdims=True))
    assert not ids.any() and (weights == 1).all()


@pytest.mark.parametrize("columns", [7, 40000])
def test_elements_at_odd_addresses(torch, columns):
    """torch cannot describe them, but C and DLPack can."""
    cupy = pytest.importorskip("cupy")

    def odd(array):
        memory = cupy.zeros(array.nbytes + 1, "uint8")
        memory[1:] = cupy.asarray(array.view("uint8").ravel())
        return cupy.ndarray(array.shape, array.dtype, memory.data + 1), memory[1:]

    def fetch(memory, dtype):
        return memory.get().view(dtype).reshape(2, -1)

    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((2, 2, columns), np.float32)
    out, written = odd(x)
    tw.softmax(odd(x)[0], mask=odd(mask)[0], out=out)
    np.testing.assert_allclose(fetch(written, "f4"), reference.softmax(x, mask=mask), rtol=1e-5)

    matrices = [rng.standard_normal((1, 8, 8), np.float32) for _ in range(3)]
    call = rng.standard_normal((2, 8), np.float32), np.zeros((2, 1), int), x[:, :1].copy()
    experts = tw.Experts(*(tw.Weights(odd(matrix)[0]) for matrix in matrices))
    (tokens, written), (ids, _), (weights, _) = map(odd, call)
    tw.moe(tokens, experts, ids, weights, out=tokens)
    right = reference.moe(call[0], matrices, *call[1:])
    assert reference.relative_error(fetch(written, "f4"), right) < 3e-6
