"""Softmax attention, and the KV cache that it reads."""

from typing import TYPE_CHECKING, Any, TypedDict

from ._binding._dispatch import op
from ._binding._op import FLAG, ArgumentStruct, Bound, choice, integer, nonzero_float
from ._binding._outputs import empty_columns, has_axes, traced_columns
from ._binding._tensor import Array, indices, shape_of
from ._library import library
from .context import Context, handle_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class KVCache(TypedDict, total=False):
    """The keywords that describe a KV cache beside `k` and `v`. Index arguments may be lists.
    The cache is ggml's q8_0 if the rows of `k` and `v` are 34 D / 32 of uint8.

    k_block_scales, v_block_scales: [..., Hkv, D / 16] in FP8. With them the cache is NVFP4.
    k_scale, v_scale: For a quantised cache, float32 arrays of one number or [Hkv].
    cu_seqlens_k: [N + 1], the bounds of packed keys. By default cu_seqlens, if S = T.
    page_table: [N, M], the pages of each sequence. By default sequence i has page i.
    lengths: [N], each sequence's number of keys. By default as many as it has room for.
    """

    k_block_scales: Array | None
    v_block_scales: Array | None
    k_scale: Array | None
    v_scale: Array | None
    cu_seqlens_k: Array | None
    page_table: Array | None
    lengths: Array | None


_CACHE = ("k", "v", *KVCache.__annotations__)
_INDICES = ("cu_seqlens_k", "page_table", "lengths")
_WRITTEN = ("k", "v", "k_block_scales", "v_block_scales")
_MAX_DIM = 576


def _cache_arrays(k: Array, v: Array, cache: KVCache) -> list[Array]:
    for name in cache.keys() - _CACHE:
        raise TypeError(f"{name}: is not an argument of this op")
    others = ((name, cache.get(name)) for name in _CACHE[2:])
    return [k, v, *(indices(name, x, k) if name in _INDICES else x for name, x in others)]


def _scalars(
    scale: float | None, causal: bool, window: int | None, softcap: float | None
) -> tuple[Any, ...]:
    if window is not None and (window := integer("window", window, 32)) < 1:
        raise ValueError(f"window: expected a positive number of keys, got {window}")
    options = nonzero_float("scale", scale), choice("causal", causal, FLAG)
    return *options, window or 0, nonzero_float("softcap", softcap)


def _value_dim(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> int:
    """Returns Dv, given the shapes. In every format a row's length is proportional to its columns.
    The library refuses shapes for which this makes no sense."""
    if not (k and v) or k[-1] in (0, v[-1]):
        return q[-1]
    return min(q[-1] * v[-1] // k[-1], _MAX_DIM)


def _traced_output(given: dict[str, Any]) -> Array:
    q = given["q"]
    k, v = (given[name].shape if has_axes(given.get(name), 1) else () for name in "kv")
    return traced_columns(q, _value_dim(q.shape, k, v))


_ATTENTION_ARGS = ArgumentStruct(
    ("q", "out", "lse", "q_scale", "cu_seqlens", "key_mask", *_CACHE, "sinks"),
    {"out", "lse"},
    "f?if",
    _scalars,
    late_tensors=1,
)
_APPEND_ARGS = ArgumentStruct(("new_k", "new_v", "cu_seqlens", *_CACHE), set(_WRITTEN), "", tuple)


@op(
    output=_traced_output,
    writes=("lse",),
    indices=("cu_seqlens", *_INDICES),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    cu_seqlens: Array | None = None,
    key_mask: Array | None = None,
    q_scale: Array | None = None,
    lse: Array | None = None,
    out: Array | None = None,
    context: Context | None = None,
    **cache: "Unpack[KVCache]",
) -> Bound:
    """Returns softmax(scale * q k^T) v for each sequence and head, with grouped-query attention if
    there are fewer KV heads than query heads. A row that sees no key is zero.

    Only the CPU has `window`, `softcap`, `sinks`, Dv other than D, and heads larger than 256.

    Args:
        q: [T, H, D], or [N, T, H, D]; float32, float16, bfloat16 or FP8. H is a multiple of Hkv.
        k, v: Packed as [S, Hkv, D], or in pages as [pages, P, Hkv, D]. Floats, FP8, NVFP4
            or q8_0. `v` may have Dv columns for D, and may be a view of the first columns of `k`,
            as in MLA's latent cache, which is then read once.
        causal: In a sequence of n tokens and m keys, token i sees the keys j <= i + m - n.
        scale: By default 1 / sqrt(D).
        window: With `causal`, a token sees only so many keys, its own included.
        softcap: Each scaled score s becomes softcap * tanh(s / softcap).
        sinks: [H] floats. exp(sinks[h]) joins the denominator of head h's softmax.
        cu_seqlens: [N + 1], the bounds of packed tokens. By default the lengths are equal.
        key_mask: [S], or for pages [N, M * P]. False hides a key and its value, whatever they hold.
        q_scale: For q in FP8, a float32 array of one number or [Hkv].
        lse: Where to write the log-sum-exp of each row's scores and sink, as float32 [..., H].
        out: Where to write [..., H, Dv]. By default a new array of q's dtype, or for FP8 bfloat16.
        context: By default one that is shared by all calls on q's device.
        cache: See `KVCache`.
    """
    if out is None and (shape := shape_of("q", q)):
        out = empty_columns("q", q, _value_dim(shape, shape_of("k", k), shape_of("v", v)))
    arrays = [q, out, lse, q_scale, indices("cu_seqlens", cu_seqlens, q), key_mask]
    arrays += [*_cache_arrays(k, v, cache), sinks]
    call = _ATTENTION_ARGS.pack(arrays, scale, causal, window, softcap)
    return Bound(library.tw_attention, handle_of(context, call[1]), call, arrays, out)


@op(output=None, writes=_WRITTEN, indices=("cu_seqlens", *_INDICES))
def kv_append(
    new_k: Array,
    new_v: Array,
    k: Array,
    v: Array,
    *,
    cu_seqlens: Array | None = None,
    context: Context | None = None,
    **cache: "Unpack[KVCache]",
) -> Bound:
    """Writes new keys and values to the end of each sequence in a KV cache, and quantises them if
    the cache is quantised.

    `lengths` must already count the new tokens, so the same keywords serve the `attention` that
    follows. A sequence of length 0 is padding, and writes nothing.

    It fails if a row would be written twice, or if the numbers are too small or too large for a
    quantised cache. The message then gives the `k_scale` or `v_scale` to pass.

    Args:
        new_k, new_v: [T, Hkv, D] or [N, T, Hkv, D], with Dv in `new_v`; any float dtype.
        k, v: The cache, as in `attention`. They and their block scales are written.
        cu_seqlens, context, cache: As in `attention`.
    """
    arrays = [new_k, new_v, indices("cu_seqlens", cu_seqlens, k), *_cache_arrays(k, v, cache)]
    call = _APPEND_ARGS.pack(arrays)
    return Bound(library.tw_kv_append, handle_of(context, call[1]), call, arrays, None)
