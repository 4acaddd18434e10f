"""Weight matrices in the formats that checkpoints use."""

import copy
import ctypes
import functools
import math
import mmap
import numbers
import re
import sys
import weakref
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from ._binding._op import FLAG, ArgumentStruct, Traceable, choice, integer, owned_pointer
from ._binding._outputs import empty_beside
from ._binding._storage import Hold
from ._binding._tensor import Array, bytes_as, read, shape_of
from ._gating import Activation
from ._library import UnsupportedError, check, library
from .context import handle_of

# In the order of tw_format.
Format = Literal[
    "fp32", "fp16", "bf16", "fp8", "int8", "block_fp8", "mxfp8", "mxfp4", "nvfp4",
    "q8_0", "q4_k", "q5_k", "q6_k", "iq4_xs", "q4_0",
    "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "iq4_nl", "gguf_mxfp4", "gguf_nvfp4",
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "int4",
    "w8a8",
]  # fmt: skip
_CODES = {name: code for code, name in enumerate((None, *get_args(Format)))}
_CODES["w8a8"] = 256 + _CODES["int8"]
_FORMATS: dict[int, Any] = {code: name for name, code in _CODES.items()}
DENSE_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

# The format of each GGUF tensor type that has one. The quantised formats keep GGUF's names. GGUF's
# MXFP4 and NVFP4 store their scales among the values, so their formats have a prefix.
GGUF_TYPES: dict[str, Format] = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
GGUF_TYPES |= {name.upper(): name for name in get_args(Format) if re.match(r"i?q\d_", name)}
GGUF_TYPES |= {"MXFP4": "gguf_mxfp4", "NVFP4": "gguf_nvfp4"}
GRID_FORMATS: list[Format] = [name for name in get_args(Format) if re.match(r"iq[123]_", name)]

_NAMES = "data", "scales", "tensor_scale", "zeros", "grid"
_OPTIONS = ArgumentStruct(
    _NAMES,
    set(),
    "i?",
    lambda code, repack: (code, choice("repack", repack, FLAG)),
    stream=False,
    late_tensors=2,
)


class _Info(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("experts", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("format", ctypes.c_int32),
        ("owned_bytes", ctypes.c_int64),
    )


def _gguf_format(tensor: Any, named: Format | None) -> Format:
    kind = tensor.tensor_type.name
    if kind not in GGUF_TYPES:
        raise UnsupportedError(
            f"data: expected one of the GGUF types {', '.join(GGUF_TYPES)}, "
            f"got {kind} in {tensor.name}"
        )
    if not np.asarray(tensor.shape).dtype.isnative:  # Only the shape shows the byte order.
        raise UnsupportedError(f"data: {tensor.name} is from a file of the other byte order")
    if named not in (None, GGUF_TYPES[kind]):
        raise ValueError(f"format: {tensor.name} is {GGUF_TYPES[kind]!r}, got {named!r}")
    return GGUF_TYPES[kind]


@functools.cache
def _package_grid(format: str) -> np.ndarray[Any, np.dtype[np.int8]]:
    try:
        import gguf
    except ImportError as cause:
        raise ValueError(
            f"grid: {format} needs one: pass it, or install the gguf package"
        ) from cause
    kind = getattr(gguf.quants, format.upper())
    kind.init_grid()
    return np.array(kind.grid, np.int8).reshape(kind.grid_shape)


# Gate and up are read together, and two copies of a large grid would not fit a GPU's L1 cache.
_torch_grids: "weakref.WeakValueDictionary[tuple[str, Any], Any]" = weakref.WeakValueDictionary()


def grid_beside(format: str, data: Array) -> Array:
    """Returns the `gguf` package's grid on the device of `data`, as a torch tensor if that is one.
    Weights on the CPU share its memory, and so do torch tensors on one GPU."""
    grid = _package_grid(format)
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        if (shared := _torch_grids.get((format, data.device))) is None:
            with torch.inference_mode(False):
                shared = _torch_grids[format, data.device] = torch.from_numpy(grid).to(data.device)
        return shared
    try:
        beside = empty_beside("data", data, grid.shape, "int8")
    except TypeError:
        raise TypeError(
            f"grid: is needed, since no new {type(data).__name__} can be made"
        ) from None
    if isinstance(beside, np.ndarray):
        return grid
    beside.set(grid)  # CuPy's copy from the host.
    return beside


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"shape: expected a sequence, got {type(shape).__name__}")
    sizes = tuple(integer("shape", size, bits=64) for size in shape)
    if len(sizes) not in (2, 3) or min(sizes) < 1:
        raise ValueError(f"shape: expected [N, K] or [E, N, K], got {list(sizes)}")
    return sizes


def _misfit(shape: tuple[int, ...], got: str) -> ValueError:
    return ValueError(f"data: is truncated or is not of shape {list(shape)}: it holds {got}")


def _in_rows(data: Array, shape: tuple[int, ...]) -> Array:
    given, rows = shape_of("data", data), math.prod(shape[:-1])
    if len(given) != 1 or not hasattr(data, "reshape"):
        return data
    if given[0] % rows or not given[0]:
        raise _misfit(shape, f"{given[0]} elements for {rows} rows")
    return data.reshape(*shape[:-1], -1)


class WeightsHandle:
    """A tw_weights and the memory that it borrows. It lasts as long as any call that uses it."""

    def __init__(self, arrays: list[Array], code: int, repack: bool) -> None:
        self._owners = arrays.copy()
        options, gpu, roles = _OPTIONS.pack(self._owners, code, repack)
        self.hold = Hold(zip(_NAMES, arrays, strict=True), reads_only=True)
        self.arrays = [array for array in arrays if array is not None]
        self.tensors = [*roles.tensors(arrays)]
        for tensor in self.tensors if gpu is not None else ():
            # As `mark_static_address` does, without importing the compiler. Its CUDA graphs would
            # otherwise copy the weights before each replay.
            vars(tensor).setdefault("_dynamo_static_input_type", "unguarded")
        handle = ctypes.c_void_p()
        check(library.tw_weights_create(handle_of(None, gpu), options, ctypes.byref(handle)))
        self.address = handle.value
        self._pointer = owned_pointer(library.tw_weights_destroy, handle.value)

        info = _Info(size=ctypes.sizeof(_Info))
        check(library.tw_weights_get_info(handle, ctypes.byref(info)))
        self.format: Format = _FORMATS[info.format]
        self.shape: tuple[int, ...] = (info.experts, info.rows, info.columns)[not info.experts :]
        self.owned_bytes: int = info.owned_bytes

    def let_go(self) -> None:
        self._owners, self.hold, self.arrays, self.tensors = [], Hold(), [], []

    @property
    def may_change(self) -> bool:
        return bool(self.hold.questions)

    def check(self) -> str | None:
        name = self.hold.moved()
        return name and f"the {name} of its weights"


class Weights(Traceable):
    """A matrix [N, K] or a stack [E, N, K]. Unless it repacks, it borrows the arrays and keeps them
    alive; calls see what they hold then. It follows a tensor to other storage, as after
    `share_memory_` or `.data =`, and raises if the dtype or shape has changed too.

    Args:
        data: The values, or a tensor of `gguf.GGUFReader`, which brings its format and shape.
            In GGUF's formats a row is uint8 blocks. In "mxfp4", "nvfp4" and "int4" a byte holds two
            values, the first in its low half. uint8 may stand for any 8-bit or 4-bit dtype, here
            and in `scales`, and for the bytes of "fp32", "fp16" and "bf16".
        format: By default the only one that the dtypes allow. "w8a8" is "int8" from a checkpoint
            whose activations are meant to be quantised too: a product may round each token of its
            input to int8.
        scales: The axes of `data`, counting blocks: float32 per 128 x 128 for "block_fp8", e8m0 per
            32 of a row for "mxfp8" and "mxfp4", and e4m3 per 16 for "nvfp4". For "fp8" and "int8",
            float32 per row, with or without a last axis of 1. For "int4", float16, bfloat16 or
            float32 per G of a row, where G is a multiple of 32 that divides K.
        zeros: For "int4", uint8 zero points in the shape of `scales`, by default 8. A weight is
            scale (q - zero).
        grid: For the IQ1, IQ2 and IQ3 formats, int8 [entries, 8 or 4] on the device of `data`. By
            default it comes from the `gguf` package.
        tensor_scale: A factor: a number, or float32 of shape [] or [E]. Optional for "nvfp4"; for
            "fp8" and "int8", in place of `scales`.
        shape: In weights. Data that holds more or fewer is refused. With it, `data` may be flat:
            an array of one axis, bytes, a memoryview or an mmap.
        repack: On the CPU, keep a copy with dense rows on huge pages instead of the
            arrays. It takes `owned_bytes`, at most 1.1 times their size, a grid included,
            and 256 bytes, and cannot be pickled.
    """

    def __init__(
        self,
        data: Array,
        format: Format | None = None,
        *,
        scales: Array | None = None,
        tensor_scale: Array | float | None = None,
        zeros: Array | None = None,
        grid: Array | None = None,
        shape: Sequence[int] | None = None,
        repack: bool = False,
    ) -> None:
        if hasattr(data, "tensor_type"):
            format = _gguf_format(data, format)
            data, shape = data.data, data.shape[::-1] if shape is None else shape
        code = choice("format", format, _CODES)
        if isinstance(data, bytes | bytearray | memoryview | mmap.mmap):
            if shape is None:
                raise TypeError(f"data: expected an array, or a shape with {type(data).__name__}")
            data = np.frombuffer(data, np.uint8)
        if shape is not None:
            shape = _checked_shape(shape)
            data = _in_rows(data, shape)
        if format in DENSE_DTYPES:
            data = bytes_as("data", data, DENSE_DTYPES[format])
        if isinstance(tensor_scale, numbers.Real):
            number, tensor_scale = tensor_scale, empty_beside("data", data, (), "float32")
            tensor_scale[...] = number
        if grid is None and format in GRID_FORMATS and data is not None:
            grid = grid_beside(format, data)
        self._arrays = [data, scales, tensor_scale, zeros, grid]
        self._handle = handle = WeightsHandle(self._arrays, code, repack)
        self.format: Format = handle.format
        self.shape: tuple[int, ...] = handle.shape
        self.owned_bytes: int = handle.owned_bytes
        if shape is not None and shape != self.shape:
            raise _misfit(shape, f"{list(self.shape)} in {self.format}")
        if repack:  # Empty tensors stand for the sources, so that a backward pass still raises.
            trained = [tensor for tensor in handle.tensors if tensor.requires_grad]
            self._let_go()
            handle.tensors = [tensor.new_empty(0, requires_grad=True) for tensor in trained]

    def _let_go(self) -> None:
        self._arrays = []
        self._handle.let_go()

    def _current(self, name: str) -> WeightsHandle:
        """Returns the handle, which is made again if the arrays have moved."""
        if (hold := self._handle.hold).questions and hold.moved():
            try:
                handle = WeightsHandle(self._arrays, _CODES[self.format], repack=False)
                if handle.shape != self.shape:
                    raise _misfit(self.shape, str(list(handle.shape)))
            except (TypeError, ValueError) as cause:
                raise ValueError(f"{name}: have changed since they were made: {cause}") from cause
            self._handle = handle
        return self._handle

    def __reduce__(self) -> tuple[object, ...]:
        """A copy gets a handle of its own."""
        if self.owned_bytes:
            raise TypeError("repacked Weights cannot be pickled: make them again from their source")
        return _rebuild, (self.format, *self._arrays)

    def __copy__(self) -> "Weights":
        """Repacked weights never change, so they serve as their own copy."""
        return self if self.owned_bytes else _rebuild(self.format, *self._arrays)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weights":
        if self.owned_bytes:
            return self
        return _rebuild(self.format, *copy.deepcopy(self._arrays, memo))

    def __repr__(self) -> str:
        return f"Weights(shape={self.shape}, format={self.format!r})"


def _rebuild(format: Format | None, *arrays: Array) -> Weights:
    """Older pickles have fewer arrays."""
    return Weights(format=format, **dict(zip(_NAMES, arrays, strict=False)))


_described: dict[object, Weights] = {}
_MOST_DESCRIBED = 16384


def described(format: Format | None, *arrays: Array) -> Weights:
    """Returns weights that own nothing, for one call during which the caller keeps the tensors
    alive. They only describe memory, so they are cached by address and layout."""
    addresses, layouts = read(_NAMES, [*arrays])
    found = _described.get(key := (format, *addresses, layouts))
    if found is None:
        if len(_described) >= _MOST_DESCRIBED:
            _described.clear()
        found = _rebuild(format, *arrays)
        found._let_go()
        _described[key] = found
    return found


@dataclass(frozen=True)
class Experts:
    """Each expert computes down (silu(gate x) * (up x)). `gate` and `up` are [E, I, H] and `down`
    is [E, H, I]. With `up=None`, `gate` is [E, 2 I, H] with up's rows last, like gate_up_proj.

    The rest is only for the CPU, and not for `SplitExperts`. With `gate=None` an expert computes
    down activation(up x). The activation and its numbers are as in `glu`. A bias has an element for
    each row of its weights, such as [E, I]. A shared expert has no biases.
    """

    gate: Weights | None
    up: Weights | None
    down: Weights
    _: KW_ONLY
    activation: Activation = "silu"
    limit: float | None = None
    alpha: float | None = None
    up_offset: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None
    gate_bias: Array | None = field(default=None, hash=False)
    up_bias: Array | None = field(default=None, hash=False)
    down_bias: Array | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        optional = "up" if self.gate is not None or self.up is None else "gate"
        for name, part in ("gate", self.gate), ("up", self.up), ("down", self.down):
            if not isinstance(part, Weights) and (name, part is None) != (optional, True):
                raise TypeError(f"{name}: expected Weights, got {type(part).__name__}")

    @property
    def _gating(self) -> tuple[Any, ...]:
        return self.activation, self.limit, self.alpha, self.up_offset, self.gate_cap, self.up_cap

    @property
    def _biases(self) -> tuple[Array | None, ...]:
        return self.gate_bias, self.up_bias, self.down_bias

    @property
    def _has_biases(self) -> bool:
        return any(bias is not None for bias in self._biases)


def handles_of(
    name: str, experts: Experts | None
) -> tuple[list[WeightsHandle], tuple[int | None, ...]]:
    """Returns the handles that exist, and the addresses of gate, up and down (0 if absent)."""
    if experts is None:
        return [], (0, 0, 0)
    if not isinstance(experts, Experts):
        raise TypeError(f"{name}: expected Experts, got {type(experts).__name__}")
    parts = [part and part._current(name) for part in (experts.gate, experts.up, experts.down)]
    return [part for part in parts if part], tuple([part.address if part else 0 for part in parts])
