"""Loading the CUDA backend, and streams, graphs and devices."""

import shutil
import sys

import pytest

import tilewright as tw

from .support import BUILD, gpu_context, needs, run, run_python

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
    x = torch.zeros(1, 1, 1, device="cuda")
    with pytest.raises(tw.UnsupportedError, match=r"^context: gdn_prefill"):
        tw.gdn_prefill(x, x, x, x[0], x[0], x[None])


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
