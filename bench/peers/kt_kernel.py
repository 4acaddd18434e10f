"""KTransformers' CPU experts, from the package kt-kernel. Its Python wrappers read checkpoints and
need a GPU's stream, so this calls the extension module under them."""

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from bench.gemm.driver import Call, Job, Variants
from bench.gemm.matrices import INT4_GROUPS, Matrices, aligned_copy, repeated
from bench.moe.cpu_workload import HIDDEN, TOKENS, Layers, Routing
from reference.weights import import_gguf

BF16 = ml_dtypes.bfloat16
# The classes that can hold each format's weights. Those named AMX also have AVX-512 kernels, and
# the package's AVX2 build lacks them.
CLASSES = {
    "bf16": ["AMXBF16_MOE"],
    "int4_g32": ["AMXInt4_KGroup_MOE", "AMXInt4_KGroupBlocked_MOE"],
    "int4_row": ["AMXInt4_MOE"],  # It quantises bfloat16 weights as it loads them.
    "q4_k": ["MOE"],  # llamafile's kernels
}
AVX2_CLASSES = {"bf16": ["AVX2BF16_MOE"], "int4_g32": ["AVX2RawInt4_MOE"]}
_PROJECTIONS = "gate", "up", "down"


def _extension() -> Any:
    import kt_kernel

    return kt_kernel.kt_kernel_ext


@functools.cache
def _pool(threads: int) -> Any:
    config = _extension().WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [threads]
    return _extension().CPUInfer(config)


def _split(gate_up: Any, down: Any) -> Iterator[tuple[str, Any]]:
    return zip(_PROJECTIONS, [*np.split(gate_up, 2, axis=1), down], strict=True)


def _fields(layers: Layers) -> dict[str, Any]:
    """Returns one layer's arrays, by their names in MOEConfig."""

    def data(part: Matrices) -> Any:
        return part.values().astype(BF16) if layers.format == "int4_row" else part.originals.data

    fields = {f"{name}_proj": x for name, x in _split(*map(data, layers.matrices))}
    if layers.format == "int4_g32":
        scales = (part.originals.scales.astype(BF16) for part in layers.matrices)
        fields |= {f"{name}_scale": x for name, x in _split(*scales)}
    return {name: repeated(x, layers.experts) for name, x in fields.items()}


def _load(layers: Layers, kind: Any, pool: Any) -> list[tuple[Any, Any]]:
    """Returns the layers, each beside the arrays that it reads in place. Only llamafile's kernels
    do that: the others pack a copy."""
    modules = []
    for _ in range(layers.count):
        fields = _fields(layers)
        config = _extension().moe.MOEConfig(layers.experts, layers.top_k, HIDDEN, layers.inner)
        config.pool, config.max_len = pool.backend_, max(TOKENS)
        for name, array in fields.items():
            setattr(config, name, array.ctypes.data)
        if layers.format == "int4_g32":
            config.quant_config.bits, config.quant_config.zero_point = 4, False
            config.quant_config.group_size = INT4_GROUPS[layers.format]
        if layers.format == "q4_k":
            types = import_gguf().GGMLQuantizationType
            config.gate_type = config.up_type = config.down_type = int(types.Q4_K)
            config.hidden_type = int(types.BF16)
            config.m_block, config.group_min_len, config.group_max_len = 32, 10, max(TOKENS)
        module = kind(config)
        pool.submit(module.load_weights_task())
        pool.sync()
        modules.append((module, fields if layers.format == "q4_k" else None))
    return modules


def variants(layers: Layers, routing: Routing, job: Job) -> Variants:
    x, out = aligned_copy(job.x, BF16), job.output(BF16)
    tokens = np.array([len(x)], np.int32)

    def bind(pool: Any, module: Any, chosen: Any) -> Call:
        arrays = aligned_copy(chosen, np.int64), routing.weights, x, out
        addresses = tokens.ctypes.data, layers.top_k, *(array.ctypes.data for array in arrays)

        def call(keeps_the_arrays_alive: object = (tokens, arrays)) -> Any:
            pool.submit(module.forward_task(*addresses, False))
            pool.sync()
            return out

        return call

    built = vars(_extension().moe)
    names = [name for name in CLASSES.get(layers.format, []) if name in built]
    for name in names or AVX2_CLASSES.get(layers.format, []):
        load = functools.partial(_load, layers, built[name], pool := _pool(job.threads))
        modules = layers.once((name, job.threads), load)
        yield name, [bind(pool, modules[layer][0], ids) for layer, ids in routing.turns]
