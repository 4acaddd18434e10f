"""This machine's limits: arithmetic from registers or, on a matrix unit, from L2, and reading
from memory."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import tilewright as tw
from bench.gemm.matrices import aligned
from bench.harness import COLD_BYTES, Contender, Settings, in_graph
from reference.isas import EMULATED, capabilities
from tilewright import _library


@dataclass(frozen=True)
class Ceilings:
    flops: float
    bytes_per_second: float

    def floor(self, flops: float, moved_bytes: float) -> float:
        """The least time that this much work can take."""
        return max(flops / self.flops, moved_bytes / self.bytes_per_second)


def rate_meter(loop: str, isa: str, threads: int, seconds: float, runs: int) -> Callable[[], float]:
    """Returns a function that measures a loop's rate. It takes the best of several short runs,
    which gives the scheduler time to spread the threads."""
    if isa in EMULATED:
        raise ValueError(f"isa: {isa} is for tests, and its speed means nothing")
    module = ctypes.CDLL(str(_library.path.parent / "bench" / "libceilings.so"))
    module.ceiling_rate.restype = ctypes.c_double
    context = tw.Context(threads=threads, isa=isa)
    rng = np.random.default_rng(0)
    noise: Any = rng.standard_normal(1 << 19).astype(ml_dtypes.bfloat16)
    if loop.endswith("int8"):
        noise = rng.integers(-128, 128, noise.nbytes, np.int8)
    copies = max(2 * COLD_BYTES // noise.nbytes * (loop == "read"), 2 * threads)
    data = aligned((copies, len(noise)), noise.dtype)  # A tile's row must not straddle cache lines.
    data[:] = noise

    def once() -> float:
        memory = ctypes.c_void_p(data.ctypes.data), ctypes.c_int64(data.nbytes)
        function = module[f"ceiling_{loop}_{isa}"]
        return float(
            module.ceiling_rate(context._handle, function, *memory, ctypes.c_double(seconds))
        )

    return lambda: max(once() for _ in range(runs))


def best_rate(loop: str, isa: str, threads: int, seconds: float, runs: int) -> float:
    return rate_meter(loop, isa, threads, seconds, runs)()


@functools.lru_cache(1)
def read_meter(isa: str, threads: int) -> Callable[[], float]:
    """For a ceiling that is measured beside each case, since other guests move a virtual machine's
    read rate from minute to minute."""
    return rate_meter("read", isa, threads, 0.1, 3)


@functools.cache
def measure(isa: str, threads: int) -> Ceilings:
    return Ceilings(
        best_rate("compute", isa, threads, 0.02, 50), best_rate("read", isa, threads, 0.15, 3)
    )


@functools.cache
def from_l2(isa: str, threads: int, operands: str) -> Ceilings | None:
    """The ceilings with the L2 loop on "bfloat16" or "int8" in place of the peak. Only a matrix
    unit has that loop."""
    if not capabilities(isa).matrix_unit:
        return None
    flops = best_rate(f"l2_{operands}", isa, threads, 0.02, 50)
    return Ceilings(flops, measure(isa, threads).bytes_per_second)


@functools.cache
def copy_of_one_byte() -> Contender:
    """A GPU copy, timed per byte read or written. A memcpy would be slower than this kernel."""
    import torch

    source, to = torch.randn(2, 4, COLD_BYTES // 4, device="cuda")
    repeats = 10  # To drown the time of the launch.
    run = in_graph(lambda: [torch.neg(source, out=to) for _ in range(repeats)])
    return Contender("copy", run, 0, 2 * repeats * source.nbytes)


def float32_isa(isa: str) -> str:
    """The ISA whose kernels `isa` uses for float32."""
    return capabilities(isa).float32 or isa


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    """The ceilings that the results were held against."""
    for threads, isa in itertools.product(settings.threads, settings.isas):
        limits = measure(isa, threads)
        yield f"peak GFLOP/s, {isa}, {threads} threads", limits.flops / 1e9
        yield f"read GB/s, {isa}, {threads} threads", limits.bytes_per_second / 1e9
        for operands, unit in ("bfloat16", "GFLOP/s"), ("int8", "GOP/s"):
            if loop := from_l2(isa, threads, operands):
                yield f"L2 loop {unit}, {operands}, {isa}, {threads} threads", loop.flops / 1e9
