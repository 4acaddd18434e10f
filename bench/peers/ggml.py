"""ggml through ctypes, driven as llama.cpp drives it.

Its AMX kernels configure each thread's tiles only once, and so fault after any other library has
released them. A build for AMX must have that shortcut taken out of `ggml_tile_config_init`."""

import ctypes
import functools
import itertools
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.gemm.matrices import INT4_GROUPS, ORIGINALS, Matrices, fill, repeated
from reference.weights import Stored, import_gguf
from tilewright.weights import GGUF_TYPES

FILES = ["libggml-base.so", "libggml-cpu.so"]
TYPES: dict[str, str] = {format: name for name, format in GGUF_TYPES.items()}
CPU_TYPES = TYPES | dict.fromkeys(INT4_GROUPS, "Q4_0")
ARRAY_TYPES = {"float32": 0, "int32": 26}
_GRAPH_NODES = 64
_CONTEXT_BYTES = 64 << 10

Tensor = int  # An address


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("at", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Library:
    """ggml's functions, without their prefix. Each argument and result fits an integer register."""

    def __init__(self, folder: Path) -> None:
        self._library = [ctypes.CDLL(str(folder.resolve() / name)) for name in FILES][-1]
        self.device = self.backend_reg_dev_get(self.backend_cpu_reg(), 0)

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = self._library[f"ggml_{name}"]
        function.restype = ctypes.c_int64

        def call(*arguments: Any) -> int:
            return int(function(*(ctypes.c_int64(a) if type(a) is int else a for a in arguments)))

        setattr(self, name, call)
        return call

    def extra_buffer_types(self) -> list[int]:
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), name)
        query = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
        return list(itertools.takewhile(bool, query(self.device)))


load = functools.cache(Library)


@functools.cache
def _backend(api: Library, threads: int) -> int:
    backend, parameters = api.backend_cpu_init(), ctypes.create_string_buffer(4096)
    api.threadpool_params_init(parameters, threads)
    api.backend_cpu_set_n_threads(backend, threads)
    api.backend_cpu_set_threadpool(backend, api.threadpool_new(parameters))
    return backend


def type_number(format: str) -> int:
    return int(import_gguf().GGMLQuantizationType[CPU_TYPES[format]])


def _bytes_at(address: int, size: int) -> Any:
    return np.asarray((ctypes.c_uint8 * size).from_address(address))


def as_q4_0(int4: Stored) -> Any:
    """Returns the blocks that hold the same weights. Any zero points must be 8."""
    *leading, _ = int4.data.shape
    codes = np.stack([int4.data & 15, int4.data >> 4], -1).reshape(*leading, -1, 2, 16)
    scales = int4.scales.repeat(codes.shape[-3] // int4.scales.shape[-1], -1)
    fields = scales[..., None].view(np.uint8), codes[..., 0, :] | codes[..., 1, :] << 4
    return np.concatenate(fields, -1).reshape(*leading, -1)


def blocks(matrices: Matrices, stack: Stored) -> Any:
    """Returns a stack of copies of `matrices` in ggml's type, which is Q4_0 for grouped int4."""
    if stack.format == "int4":
        return repeated(as_q4_0(matrices.originals), len(stack.data))
    return stack.data


class Context:
    """Owns tensors and their buffers. Shapes are in NumPy's order."""

    def __init__(self, api: Library, size: int = _CONTEXT_BYTES) -> None:
        self.api, self.handle = api, api.init(_InitParams(size, None, True))
        self.kept: list[object] = []
        self.own(api.free, self.handle)

    def own(self, free: Callable[[int], object], handle: int) -> int:
        weakref.finalize(self, free, handle).atexit = False
        return handle

    def op(self, name: str, *arguments: Any) -> Tensor:
        return int(getattr(self.api, name)(self.handle, *arguments))

    def tensor(self, type: int, shape: Sequence[int]) -> Tensor:
        return self.op("new_tensor", type, len(shape), (ctypes.c_int64 * len(shape))(*shape[::-1]))

    def borrow(self, array: Any, tensor: Tensor | None = None) -> Tensor:
        tensor = tensor or self.tensor(ARRAY_TYPES[array.dtype.name], array.shape)
        buffer = self.api.backend_cpu_buffer_from_ptr(array.ctypes.data, array.nbytes)
        self.own(self.api.backend_buffer_free, buffer)
        self.api.backend_tensor_alloc(buffer, tensor, array.ctypes.data)
        self.kept.append(array)
        return tensor


class Weights(Context):
    """A tensor for each item of `data`, which is [count, N, row] or [count, E, N, row]."""

    def __init__(self, api: Library, format: str, data: Any, columns: int) -> None:
        super().__init__(api, _CONTEXT_BYTES + len(data) * api.tensor_overhead())
        self._data, self._shape = data, (*data.shape[1:-1], columns)
        self._type = type_number(format)
        self.tensors = [self.tensor(self._type, self._shape) for _ in data]

    def in_place(self) -> None:
        for array, tensor in zip(self._data, self.tensors, strict=True):
            self.borrow(array, tensor)

    def repack(self, buffer_type: int) -> bool:
        """Returns False if that buffer type cannot multiply them. Each matrix is packed on its own,
        so only the ORIGINALS go through ggml, which takes one thread, and the rest are copied."""
        api, count = self.api, len(self.tensors)
        size = api.backend_buft_get_alloc_size(buffer_type, self.tensors[0])
        buffer = api.backend_buft_alloc_buffer(buffer_type, count * size + mmap.PAGESIZE)
        start = api.backend_buffer_get_base(self.own(api.backend_buffer_free, buffer))
        start += -start % mmap.PAGESIZE
        for index, tensor in enumerate(self.tensors):
            api.backend_tensor_alloc(buffer, tensor, start + index * size)
        if not api.backend_dev_supports_op(api.device, self._any_product()) & 0xFF:
            return False
        span = ctypes.c_void_p(start), ctypes.c_size_t(count * size)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)  # As NumPy does for ours.
        matrices = self._data.reshape(-1, *self._data.shape[-2:])
        packed = _bytes_at(start, count * size).reshape(len(matrices), -1)
        for matrix, to in zip(matrices[:ORIGINALS], packed, strict=False):
            tensor = self.tensor(self._type, self._shape[-2:])
            api.backend_tensor_alloc(buffer, tensor, to.ctypes.data)
            api.backend_tensor_set(tensor, matrix.ctypes.data, 0, matrix.nbytes)
        fill(packed[ORIGINALS:], packed[:ORIGINALS])
        return True

    def _any_product(self) -> Tensor:
        x = self.tensor(ARRAY_TYPES["float32"], (1, 1, self._shape[-1]))
        if len(self._shape) == 2:
            return self.op("mul_mat", self.tensors[0], x)
        return self.op("mul_mat_id", self.tensors[0], x, self.tensor(ARRAY_TYPES["int32"], (1, 1)))


def placements(
    api: Library, format: str, stacks: Sequence[tuple[Any, int]]
) -> Iterator[tuple[str, list[Weights]]]:
    """The stacks (data, columns) in each type of buffer that can multiply by them all."""
    for buffer_type in api.extra_buffer_types():
        placed = [Weights(api, format, *stack) for stack in stacks]
        if all(weights.repack(buffer_type) for weights in placed):
            yield ctypes.string_at(api.backend_buft_name(buffer_type)).decode(), placed
    placed = [Weights(api, format, *stack) for stack in stacks]
    for weights in placed:
        weights.in_place()
    yield "CPU", placed


class Graphs(Context):
    """Graphs of one shape, which share the memory for their results."""

    def __init__(self, api: Library, threads: int, count: int) -> None:
        super().__init__(api, (count + 1) * _CONTEXT_BYTES)
        self._backend = _backend(api, threads)
        self._allocator = self.own(api.gallocr_free, api.gallocr_new(api.backend_cpu_buffer_type()))

    def bind(self, out: Tensor, tokens: int, first: Sequence[Tensor] = ()) -> Callable[[], Any]:
        """`first` are nodes to place before the others that `out` needs."""
        api, graph = self.api, self.op("new_graph_custom", _GRAPH_NODES, 0)
        api.set_output(out)
        for node in (*first, out):
            api.build_forward_expand(graph, node)
        if not api.gallocr_alloc_graph(self._allocator, graph) & 0xFF:
            raise MemoryError("ggml could not allocate a graph")
        result = _bytes_at(api.get_data(out), api.nbytes(out)).view(np.float32).reshape(tokens, -1)

        def call() -> Any:
            api.backend_graph_compute(self._backend, graph)
            return result

        return call
