"""Makes an op's default output, as an array of the same library as its input."""

import math
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from . import _dlpack
from ._tensor import _DATA_OFFSET, Array, _address_at, _family, encode, read

_CACHE_LINE = 64

# Given a call's arguments by name, makes the same output as the eager call, with only such torch
# operations as the compiler can trace. The op's first argument is known to be a tensor with at
# least one axis. It returns None if the others are malformed, and the eager call then says why.
TracedOutput = Callable[[dict[str, Any]], Any]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns an array that starts on a cache line, so that threads which write neighbouring heads
    share no line."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    address = _address_at(id(buffer) + _DATA_OFFSET).value
    return np.ndarray(shape, dtype, buffer, -address % _CACHE_LINE)


def _empty_on_gpu(array: Array, **options: Any) -> Array:
    """Allocates through `np.empty_like`, which NumPy forwards to libraries such as CuPy."""
    if not hasattr(array, "__array_function__"):
        raise TypeError(f"out: is needed, since no new {type(array).__name__} can be made")
    return np.empty_like(array, order="C", **options)


def empty_like(name: str, array: Array) -> Array:
    """Returns a new row-major array of the same library, or of NumPy if that cannot make one."""
    family = _family[type(array)]
    if family == "numpy":
        return aligned_empty(array.shape, array.dtype)
    if family == "torch":
        torch = sys.modules["torch"]
        if array.is_contiguous():  # The keyword would double the time.
            return torch.empty_like(array)
        return torch.empty_like(array, memory_format=torch.contiguous_format)
    view = _dlpack.borrow(name, array)
    if view.gpu is not None:
        return _empty_on_gpu(array)
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().empty_like(array)
    encode(name, (view.dtype, view.shape, view.strides, True, None), written=False)
    return aligned_empty(view.shape, np.dtype(getattr(ml_dtypes, view.dtype, view.dtype)))


def empty_beside(name: str, array: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """Returns a new array of this shape and dtype on the device of `array`. On the CPU it is a
    NumPy array unless `array` is a torch tensor."""
    if _family[type(array)] == "torch":
        return array.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    if _family[type(array)] == "other" and _dlpack.borrow(name, array).gpu is not None:
        return _empty_on_gpu(array, shape=shape, dtype=dtype)
    return np.empty(shape, dtype)


def empty_columns(name: str, array: Array, columns: int) -> Array:
    """Returns a new array with the leading axes and the dtype of `array`. An 8-bit dtype becomes
    bfloat16."""
    family = _family[type(array)]
    if family == "torch" and array.element_size() > 1:
        *leading, _ = array.shape or (1,)  # Slicing the shape or passing a tuple is slower.
        return array.new_empty(*leading, columns)
    if family == "numpy" and not array.dtype.hasobject:
        wide = array.dtype if array.itemsize > 1 else np.dtype(ml_dtypes.bfloat16)
        return aligned_empty((*array.shape[:-1], columns), wide)
    layout = read((name,), [array])[1][0]
    if layout is None:
        return None
    dtype = str(layout[0])
    dtype = "bfloat16" if "8" in dtype or family == "torch" else dtype
    kind = dtype if family == "torch" else getattr(ml_dtypes, dtype, dtype)
    return empty_beside(name, array, (*layout[1][:-1], columns), kind)


def has_axes(value: Any, least: int) -> bool:
    """Returns whether this is a torch tensor with at least so many axes."""
    return isinstance(value, sys.modules["torch"].Tensor) and value.ndim >= least


def traced_like(name: str) -> TracedOutput:
    """Declares an output with the shape and dtype of the named argument."""

    def output(given: dict[str, Any]) -> Array:
        return given[name].new_empty(given[name].shape) if has_axes(given.get(name), 0) else None

    return output


def traced_columns(tensor: Array, columns: int) -> Array:
    """Does what `empty_columns` does, in a form that torch.compile can trace."""
    dtype = tensor.dtype if tensor.element_size() > 1 else sys.modules["torch"].bfloat16
    return tensor.new_empty((*tensor.shape[:-1], columns), dtype=dtype)
