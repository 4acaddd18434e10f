"""Rotary position embedding (RoPE), fused with the norm before it and the cache write after it."""

import ctypes
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, finite_float, integer, nonzero_float
from ._binding._outputs import empty_like, traced_like
from ._binding._tensor import Array, indices
from ._library import UnsupportedError, check, library
from .attention import _CACHE, _INDICES, _WRITTEN, KVCache, _cache_arrays
from .context import Context, handle_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_DIM, MAX_SECTIONS = 512, 4
_SCALINGS = {None: 0, "linear": 1, "yarn": 2, "llama3": 3}
_SECTIONS = struct.Struct(f"{MAX_SECTIONS}i")
_FREQUENCIES_ARGS = struct.Struct("Niiddq6d?0q")


def rope_frequencies(
    rotary_dim: int,
    base: float,
    *,
    scaling: Literal["linear", "yarn", "llama3"] | None = None,
    factor: float | None = None,
    original_max_position_embeddings: int | None = None,
    low_freq_factor: float | None = None,
    high_freq_factor: float | None = None,
    beta_fast: float | None = None,
    beta_slow: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    truncate: bool = True,
) -> tuple[Array, float]:
    """Returns the `inv_freq` and `attention_factor` for `qk_rope`. The first is a float32 NumPy
    array [rotary_dim / 2].

    The options mean what they do in transformers' `rope_parameters`. One that the scaling does not
    use is refused.

    Args:
        rotary_dim: How many columns of a head are rotated.
        base: Also known as theta. The plain frequencies are base ** (-2 i / rotary_dim).
        factor: For every scaling, what the interpolated frequencies are divided by.
        original_max_position_embeddings: For YaRN and Llama 3, the context before scaling.
        low_freq_factor, high_freq_factor: For Llama 3. By default 1 and 4.
        beta_fast, beta_slow: For YaRN. By default 32 and 1.
        mscale, mscale_all_dim: For YaRN's attention factor. They count only if both are given.
        truncate: For YaRN, round the ends of the ramp to whole pairs.
    """

    def number(name: str, value: float | None) -> float:
        return 0.0 if value is None else finite_float(name, value)

    original = original_max_position_embeddings
    arguments = _FREQUENCIES_ARGS.pack(
        _FREQUENCIES_ARGS.size,
        integer("rotary_dim", rotary_dim, bits=32),
        choice("scaling", scaling, _SCALINGS),
        number("base", base),
        number("factor", factor),
        0 if original is None else integer("original_max_position_embeddings", original, bits=64),
        nonzero_float("low_freq_factor", low_freq_factor),
        nonzero_float("high_freq_factor", high_freq_factor),
        number("beta_fast", beta_fast),
        number("beta_slow", beta_slow),
        number("mscale", mscale),
        number("mscale_all_dim", mscale_all_dim),
        not choice("truncate", truncate, FLAG),
    )
    inv_freq, attention_factor = (ctypes.c_float * (MAX_DIM // 2))(), ctypes.c_float()
    check(library.tw_rope_frequencies(arguments, inv_freq, ctypes.byref(attention_factor)))
    return np.array(inv_freq[: rotary_dim // 2], np.float32), attention_factor.value


def _scalars(
    eps: float,
    weight_offset: float,
    attention_factor: float,
    interleaved_sections: bool,
    interleaved: bool,
    *sections: int,
) -> tuple[Any, ...]:
    if len(sections) > MAX_SECTIONS:
        raise UnsupportedError(f"sections: expected at most {MAX_SECTIONS}, got {len(sections)}")
    sizes = [integer("sections", size, bits=32) for size in sections]
    return (
        nonzero_float("eps", eps),
        finite_float("weight_offset", weight_offset),
        nonzero_float("attention_factor", attention_factor),
        len(sections),
        _SECTIONS.pack(*sizes, *[0] * (MAX_SECTIONS - len(sizes))),
        choice("interleaved_sections", interleaved_sections, FLAG),
        choice("interleaved", interleaved, FLAG),
    )


_CACHE_WRITTEN = ("k_cache", "v_cache", *_WRITTEN[2:])
_ARGS = ArgumentStruct(
    (
        *("q", "k", "positions", "inv_freq", "q_out", "k_out", "q_weight", "k_weight"),
        *("v", "cu_seqlens", "k_cache", "v_cache", *_CACHE[2:]),
    ),
    {"q_out", "k_out", *_CACHE_WRITTEN},
    f"fffi{_SECTIONS.size}s??",
    _scalars,
)
_LIKE_Q, _LIKE_K = traced_like("q"), traced_like("k")


def _output(given: dict[str, Any]) -> tuple[Array, Array] | None:
    k_out = _LIKE_K(given)
    return None if k_out is None else (_LIKE_Q(given), k_out)


@op(output=_output, writes=_CACHE_WRITTEN, indices=("positions", "cu_seqlens", *_INDICES))
def qk_rope(
    q: Array,
    k: Array,
    positions: Array,
    inv_freq: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    attention_factor: float = 1.0,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    interleaved_sections: bool = False,
    v: Array | None = None,
    k_cache: Array | None = None,
    v_cache: Array | None = None,
    cu_seqlens: Array | None = None,
    out: tuple[Array, Array] | None = None,
    context: Context | None = None,
    **cache: "Unpack[KVCache]",
) -> Bound:
    """Returns q and k after an optional RMS norm of each head, and RoPE. With a cache, it also
    appends the new k and `v` as `kv_append` does. If that is refused, nothing is written.

    Args:
        q, k: [T, H, D] and [T, Hkv, D]; float32, float16 or bfloat16.
        positions: [T], or with `sections` also [len(sections), T]; int32 or int64.
        inv_freq: [R / 2]. Pair i of the first R columns is rotated by position * inv_freq[i].
        q_weight, k_weight: [D]. With one, those heads are first normalised as by `rmsnorm`.
        eps, weight_offset: As in `rmsnorm`.
        attention_factor: Multiplies the R rotated columns.
        interleaved: Pair i is columns 2 i and 2 i + 1, instead of i and i + R / 2.
        sections: For M-RoPE, how many consecutive pairs each row of `positions` serves.
        interleaved_sections: The rows take turns instead, as in Qwen3-VL and Qwen3.5.
        v: With a cache, the new values [T, Hkv, Dv].
        k_cache, v_cache, cu_seqlens, cache: The `k`, `v` and other arguments of `kv_append`.
        out: Where to write, which may be `(q, k)`. By default new arrays like them.
        context: By default one that is shared by all calls on q's device.
    """
    if out is None:
        out = empty_like("q", q), empty_like("k", k)
    elif not isinstance(out, tuple) or len(out) != 2:
        raise TypeError("out: expected the tuple (q_out, k_out)")
    if not isinstance(sections, list | tuple | None):
        raise TypeError(f"sections: expected a list or a tuple, got {type(sections).__name__}")
    arrays = [q, k, indices("positions", positions, q), inv_freq, *out, q_weight, k_weight, v]
    arrays += [indices("cu_seqlens", cu_seqlens, q), *_cache_arrays(k_cache, v_cache, cache)]
    options = eps, weight_offset, attention_factor, interleaved_sections, interleaved
    call = _ARGS.pack(arrays, *options, *(sections or ()))
    return Bound(library.tw_qk_rope, handle_of(context, call[1]), call, arrays, out)
