"""What is measured of tw_glu on a GPU, with bfloat16 tokens and cold weights. The ceiling is the
time in which a copy kernel moves the weights' bytes."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import tilewright as tw
from tests import reference
from tests.support import Mirror

from . import products
from .harness import COLD_BYTES, OURS, Contender, Result, Settings, in_graph, race
from .matrices import Matrices
from .moe import copy_of_one_byte
from .products import CHECKED, KERNELS

PEERS = ["cublas", "bare", *KERNELS]
DEVICES = ["cuda"]
SHAPES = [(4096, 14336), (5120, 17408)]  # K, N
TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
SWIGLU = "template <typename T> T swiglu(T g, T u) { return g / (T(1) + ::exp(-g)) * u; }"

Layer = Callable[[Any], Any]


class Layers:
    """Copies of one gate and up on the GPU, each pair in one tensor."""

    def __init__(self, format: str, columns: int, rows: int) -> None:
        self.matrices, mirror = Matrices(format, rows, columns), Mirror(tw.Context("cuda"))
        pair = self.matrices.originals.placed(mirror)
        count = 1 + COLD_BYTES // (2 * self.matrices.bytes_each)
        self.pairs = [pair.placed(lambda array: array.clone()) for _ in range(count)]

    def ours(self, kernel: Any) -> list[Layer]:
        def layer(pair: Any) -> Layer:
            gate, up = (pair.placed(lambda array, i=i: array[i]).weights() for i in range(2))
            return lambda x: tw.glu(x, gate, up, kernel=kernel)

        return list(map(layer, self.pairs))


@functools.cache
def _swiglu() -> Any:
    import torch.cuda.jiterator

    return torch.cuda.jiterator._create_jit_fn(SWIGLU)


def _bare(pair: Any, x: Any) -> Any:
    return x @ pair.flatten(0, 1).T


def _apart(pair: Any, x: Any) -> Any:
    return _swiglu()(x @ pair[0].T, x @ pair[1].T)


def _together(pair: Any, x: Any) -> Any:
    return _swiglu()(*_bare(pair, x).chunk(2, 1))


def _variants(layers: Layers, name: str, tokens: int) -> Iterator[list[Layer]]:
    """cuBLAS multiplies by gate and up apart or together, and one kernel does the rest."""
    if name == OURS or (name in KERNELS and products.own_options(name, tokens)):
        yield layers.ours(None if name == OURS else name)
    elif name not in KERNELS and layers.pairs[0].format == "bf16":
        for way in [_bare] if name == "bare" else [_apart, _together]:
            yield [functools.partial(way, pair.data) for pair in layers.pairs]


def _contender(name: str, calls: list[Layer], x: Any, expected: Any) -> Contender:
    out = calls[0](x)[CHECKED].float().cpu().numpy()
    if name.startswith("bare"):
        out = reference.silu(out[:, : expected.shape[1]]) * out[:, expected.shape[1] :]
    turns = calls * max(1, 512 // max(len(x), 16) // 2)

    def run() -> None:
        for call in turns:
            call(x)

    return Contender(name, in_graph(run), reference.relative_error(out, expected), len(turns))


def _measure(case: str, layers: Layers, tokens: int, settings: Settings) -> Result:
    import torch

    torch.manual_seed(tokens)
    matrices = layers.matrices
    x = torch.randn(tokens, matrices.columns, device="cuda", dtype=torch.bfloat16)
    gate, up = (matrices.product(x[CHECKED].float().cpu().numpy(), i) for i in range(2))
    contenders = []
    for name in [OURS, *settings.peers]:
        for number, calls in enumerate(_variants(layers, name, tokens)):
            try:
                contenders.append(
                    _contender(f"{name} {number}", calls, x, reference.silu(gate) * up)
                )
            except tw.UnsupportedError:
                continue
    timed = race([*contenders, copy_of_one_byte()], settings.rounds, bound=0.01, settle=False)
    floor = 2 * matrices.bytes_each * statistics.median(timed["copy"])
    flops = 4 * tokens * matrices.rows * matrices.columns
    result = Result("glu_gpu", case, tw.Context("cuda").info.isa, 0, flops, floor, {})
    result.keep_fastest(contenders, timed)
    return result


def _cases(shape: tuple[int, int], format: str) -> dict[str, int]:
    return {f"glu {format} {shape[0]}x{shape[1]} T={tokens}": tokens for tokens in TOKENS}


def results(settings: Settings) -> Iterator[Result]:
    for shape in SHAPES:
        for format in products.wanted_formats(settings, functools.partial(_cases, shape)):
            layers, cases = Layers(format, *shape), _cases(shape, format)
            for case in filter(settings.wants, cases):
                yield _measure(case, layers, cases[case], settings)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    seconds = race([copy_of_one_byte()], settings.rounds, bound=1)["copy"]
    yield "copy GB/s", 1e-9 / statistics.median(seconds)
