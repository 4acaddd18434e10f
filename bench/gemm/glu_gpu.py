"""Benchmarks tw_glu on a GPU, with bfloat16 tokens and cold weights. The ceiling is the time in
which a copy kernel moves the weights' bytes."""

import ctypes
import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import reference
import tilewright as tw
from bench.ceilings import copy_of_one_byte
from bench.gemm import driver
from bench.gemm.driver import BOUND, CHECKED, KERNELS
from bench.gemm.matrices import Matrices
from bench.harness import COLD_BYTES, OURS, Contender, Result, Settings, in_graph, race
from bench.peers import ggml, ggml_cuda
from reference.mirror import Mirror
from reference.weights import FUSED_FORMATS, GGUF
from tilewright import _library

PEERS = ["cublas", "bare", "ggml", *KERNELS]
DEVICES = ["cuda"]
SHAPES = [(4096, 14336), (5120, 17408)]  # K, N
TOKENS = [1, 2, 4, 8, 16, 24, 32, 64, 96, 128, 160, 256, 320, 512, 600, 800, 1024, 1300, 2048, 4096]
GGUF_BY_CUBLAS = [format for format in GGUF if format in FUSED_FORMATS]  # See unfused.cu.
SWIGLU = "template <typename T> T swiglu(T g, T u) { return g / (T(1) + ::exp(-g)) * u; }"

Layer = Callable[[Any], Any]


class Layers:
    """Enough copies of one gate and up on the GPU to stay cold, with each pair in one tensor."""

    def __init__(self, format: str, columns: int, rows: int) -> None:
        self.matrices, mirror = Matrices(format, rows, columns), Mirror(tw.Context("cuda"))
        pair = self.matrices.originals.placed(mirror)
        count = 1 + COLD_BYTES // (2 * self.matrices.bytes_each)
        self.pairs = [pair.placed(lambda array: array.clone()) for _ in range(count)]
        self._in_ggml: list[ggml_cuda.Weights] = []

    def ours(self, kernel: Any) -> list[Layer]:
        def layer(pair: Any) -> Layer:
            gate, up = (pair.placed(lambda array, i=i: array[i]).weights() for i in range(2))
            return lambda x: tw.glu(x, gate, up, kernel=kernel)

        return list(map(layer, self.pairs))

    def in_ggml(self, folder: Path) -> list[ggml_cuda.Weights]:
        """Returns the same copies in each build of ggml."""
        stored, columns = self.matrices.originals, self.matrices.columns
        self._in_ggml = self._in_ggml or [
            ggml_cuda.glu_weights(build, stored, columns, len(self.pairs))
            for build in ggml_cuda.builds(folder)
        ]
        return self._in_ggml


def _launch(kernel: str, source: Any, out: Any, *arguments: int | bytes) -> None:
    import torch

    function = ctypes.CDLL(str(_library.path.parent / "bench" / "libunfused.so"))[kernel]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    addresses = (ctypes.c_void_p(t.data_ptr()) for t in (source, out))
    if error := function(*addresses, *arguments, stream):
        raise RuntimeError(f"{kernel}: CUDA error {error}")


def _dequantized(pair: Any, columns: int) -> Any:
    import torch

    if pair.format == "bf16":
        return pair.data
    dense = pair.data.new_empty((*pair.data.shape[:-1], columns), dtype=torch.bfloat16)
    _launch("dequantize", pair.data, dense, pair.format.encode(), dense.numel())
    return dense


@functools.cache
def _swiglu() -> Any:
    import torch.cuda.jiterator

    return torch.cuda.jiterator._create_jit_fn(SWIGLU)


def _bare(pair: Any, x: Any) -> Any:
    return x @ pair.flatten(0, 1).T


def _apart(pair: Any, x: Any) -> Any:
    return _swiglu()(x @ pair[0].T, x @ pair[1].T)


def _together(pair: Any, x: Any) -> Any:
    out = x.new_empty(len(x), pair.shape[1])
    _launch("swiglu", _bare(pair, x), out, *out.shape)
    return out


def _by_cublas(way: Callable[[Any, Any], Any], pair: Any, x: Any) -> Any:
    return way(_dequantized(pair, x.shape[1]), x)


def _variants(layers: Layers, name: str, tokens: int) -> Iterator[list[Layer]]:
    """Yields each variant of a contender. The unfused baseline runs cuBLAS on gate and up, apart or
    together, and then one SwiGLU kernel. It first dequantises GGUF weights to memory."""
    if name == OURS or (name in KERNELS and driver.own_options(name, tokens)):
        yield layers.ours(None if name == OURS else name)
    elif name in ("cublas", "bare") and layers.pairs[0].format in ["bf16", *GGUF_BY_CUBLAS]:
        for way in [_bare] if name == "bare" else [_apart, _together]:
            yield [functools.partial(_by_cublas, way, pair) for pair in layers.pairs]


def _repeats(tokens: int) -> int:
    """Returns enough repeats to make the cost of launching the graph negligible."""
    return max(2, min(16, 4096 // tokens))


def _contender(name: str, calls: list[Layer], x: Any, expected: Any) -> Contender:
    out = calls[0](x)[CHECKED].float().cpu().numpy()
    if name.startswith("bare"):
        out = reference.silu(out[:, : expected.shape[1]]) * out[:, expected.shape[1] :]
    turns = calls * _repeats(len(x))

    def run() -> None:
        for call in turns:
            call(x)

    return Contender(name, in_graph(run), reference.relative_error(out, expected), len(turns))


def _run(case: str, layers: Layers, tokens: int, settings: Settings) -> Iterator[Result]:
    import torch

    torch.manual_seed(tokens)
    matrices = layers.matrices
    x = torch.randn(tokens, matrices.columns, device="cuda", dtype=torch.bfloat16)
    expected, contenders = matrices.expected("glu", x[CHECKED].float().cpu().numpy()), []
    for name in [OURS, *settings.peers]:
        for number, calls in enumerate(_variants(layers, name, tokens)):
            try:
                contenders.append(_contender(f"{name} {number}", calls, x, expected))
            except tw.UnsupportedError:
                continue
    for contender in contenders:
        contender.check(0.01)
    if "ggml" in settings.peers and layers.pairs[0].format in ggml.CPU_TYPES:
        for weights in layers.in_ggml(settings.libraries["ggml"]):
            run, out = ggml_cuda.glus(weights, x.float().cpu().numpy(), _repeats(tokens))
            error = reference.relative_error(out[CHECKED], expected)
            count = _repeats(tokens) * len(layers.pairs)
            contenders.append(Contender(f"ggml {weights.build.name}", run, error, count))
    timed = race([*contenders, copy_of_one_byte()], settings.rounds, BOUND, settle=False)
    floor = 2 * matrices.bytes_each * statistics.median(timed["copy"])
    flops = 4 * tokens * matrices.rows * matrices.columns
    result = Result("glu_gpu", case, tw.Context("cuda").info.isa, 0, flops, floor, {})
    result.keep_fastest(contenders, timed)
    yield result


def _cases(format: str, columns: int, rows: int) -> dict[str, int]:
    return {f"glu {format} {columns}x{rows} T={tokens}": tokens for tokens in TOKENS}


def results(settings: Settings) -> Iterator[Result]:
    return driver.sweep(settings, SHAPES, _cases, Layers, _run)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    seconds = race([copy_of_one_byte()], settings.rounds, bound=1)["copy"]
    yield "copy GB/s", 1e-9 / statistics.median(seconds)
