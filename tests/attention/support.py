"""Batches of attention in every layout and format, and their check against the reference."""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from reference.isas import capabilities
from reference.mirror import Mirror
from tests.support import is_gpu

FLOATS = {"fp32": np.float32, "fp16": np.float16, "bf16": bfloat16}
FORMATS = [*FLOATS, "fp8", "nvfp4", "q8_0"]
LAYOUTS = ["packed", "padded", "paged"]
STORED = ("k", "v", "k_block_scales", "v_block_scales")


def encode(x, format, scale=1):
    """float32 [S, Hkv, D] as a cache stores it, and what that stands for."""
    if format in FLOATS:
        return [x.astype(FLOATS[format])], reference.wide(x.astype(FLOATS[format]))
    scale = np.asarray(scale, np.float32).reshape(-1, 1)
    if format == "fp8":
        stored = reference.to_e4m3(x / scale)
        return [stored], reference.wide(stored) * scale
    if format == "q8_0":
        stored = reference.to_q8_0(x / scale)
        return [stored], reference.from_q8_0(stored) * scale
    stored = reference.to_nvfp4(x / scale)
    return list(stored), reference.from_nvfp4(*stored) * scale


def whole_blocks(dim, format):
    return -(-dim // 32) * 32 if format == "q8_0" else dim


def make_d_powers_of_two(x, scale):
    """Then 16-bit operands hold q8_0 exactly, and it meets the bounds of the other formats."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    d = np.abs(blocks).max(-1, keepdims=True) / scale[:, None, None] / 127
    blocks *= np.exp2(np.round(np.log2(d))) / d


def poison(shape, dtype):
    """Every byte is 0xff, which is NaN."""
    return np.full((*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), 0xFF, np.uint8).view(dtype)


@dataclass
class Cache:
    args: dict  # For tw.attention or tw.kv_append.
    places: list  # Per sequence, the index of its keys in the arrays.
    given: list  # Per sequence, k and v before they were rounded.
    exact: list  # And after.


def make_cache(
    lengths, heads, dim, format="bf16", layout="packed", rng=None, page=16, value_dim=None
):
    """All that is no sequence's key is NaN, and so are the pages that the table does not need."""
    rng, count, most = rng or np.random.default_rng(0), len(lengths), max(lengths, default=0)
    args = {"lengths": np.array(lengths, np.int32)}
    if layout == "packed":
        args["cu_seqlens_k"] = np.cumsum([0, *(n + 2 for n in lengths)])
        shape = (args["cu_seqlens_k"][-1] + 1,)
        places = [(args["cu_seqlens_k"][i] + np.arange(n),) for i, n in enumerate(lengths)]
    elif layout == "padded":
        shape, places = (count, most + 3), [(i, np.arange(n)) for i, n in enumerate(lengths)]
    else:
        columns = most // page + 1
        shape, table = (count * columns, page), rng.permutation(count * columns).reshape(count, -1)
        places = [
            (table[i, np.arange(n) // page], np.arange(n) % page) for i, n in enumerate(lengths)
        ]
        args["page_table"] = np.where(
            np.arange(columns) * page < args["lengths"][:, None], table, -1
        )
    dims = dim, value_dim or dim
    given = [rng.standard_normal((2, n, heads, max(dims)), np.float32) for n in lengths]
    if value_dim:
        given = [[k[..., :dim].copy(), v[..., :value_dim].copy()] for k, v in given]
    exact = [[] for _ in lengths]
    for which, name in enumerate("kv"):
        scale = 1
        if format not in FLOATS:
            scale = args[f"{name}_scale"] = rng.uniform(0.02, 0.2, heads).astype(np.float32)
        empty, _ = encode(np.zeros((0, heads, dims[which]), np.float32), format, scale)
        arrays = [poison((*shape, *like.shape[1:]), like.dtype) for like in empty]
        args |= dict(zip([name, f"{name}_block_scales"], arrays, strict=False))
        for i, place in enumerate(places):
            if format == "q8_0":
                make_d_powers_of_two(given[i][which], scale)
            stored, meant = encode(given[i][which], format, scale)
            exact[i].append(meant)
            for array, part in zip(arrays, stored, strict=True):
                array[place] = part
    return Cache(args, places, given, exact)


def as_latent(cache, value_dim):
    """The same cache, but with the keys' first columns as its values."""
    args, dim = cache.args.copy(), cache.exact[0][0].shape[-1]
    for name in args.keys() & {"k", "k_block_scales"}:
        args["v" + name[1:]] = args[name][..., : args[name].shape[-1] * value_dim // dim]
    if "k_scale" in args:
        args["v_scale"] = args["k_scale"]
    given, exact = ([[k, k[..., :value_dim]] for k, _ in x] for x in (cache.given, cache.exact))
    return Cache(args, cache.places, given, exact)


def _run(context, op, names, arrays, options, written):
    mirror, given = Mirror(context), dict(zip(names, arrays, strict=False)) | options
    placed = {n: mirror(np.array(x) if isinstance(x, list) else x) for n, x in given.items()}
    op(**placed, context=context)
    for name in written & given.keys():
        mirror.fetch(given[name])
    context.check_batches()


def attend(context, q, *arrays, **options):
    """tw.attention on NumPy arrays, wherever the context is."""
    options.setdefault("out", poison(q.shape, q.dtype if q.itemsize > 1 else bfloat16))
    _run(context, tw.attention, "qkv", (q, *arrays), options, {"out", "lse"})
    return options["out"]


def append(context, *arrays, **options):
    _run(context, tw.kv_append, ("new_k", "new_v", "k", "v"), arrays, options, set(STORED))


def bound(context, q, k):
    """Weights are rounded to 16 bits only if q and the cache are exact in those."""
    kinds = {q.dtype.name, k.dtype.name}
    if is_gpu(context) and "float32" not in kinds and kinds != {"float16", "bfloat16"}:
        is_q8_0, dim = k.shape[-1] > q.shape[-1], q.shape[-1]
        is_general = dim not in (64, 128, 256) if is_q8_0 else k.shape[-1] * k.itemsize % 16
        return 4e-6 if is_general else 3e-4 if "float16" in kinds else 2.5e-3
    rounds = capabilities(context.info.isa).bf16_dot
    return 2.5e-3 if rounds and not kinds & {"float32", "float16"} else 4e-6


def assert_close(out, lse, right, right_lse, limit):
    """Row by row, so that no row hides behind the others."""
    errors = np.linalg.norm(reference.wide(out) - right, axis=-1)
    sizes = np.maximum(np.linalg.norm(right, axis=-1), np.sqrt(out.shape[-1] / 32))
    assert (errors <= 2 * limit * sizes).all()
    assert reference.relative_error(out, right) <= limit
    np.testing.assert_allclose(lse, right_lse, atol=min(limit, 2e-4), rtol=1e-6)


def check(context, q, tokens, cache, key_mask=None, **options):
    """`tokens` is each sequence's number. The output is float32, which hides no error."""
    bounds = np.cumsum([0, *tokens])
    shape = (*q.shape[:-1], cache.exact[0][1].shape[-1])
    out, lse = poison(shape, np.float32), poison(q.shape[:-1], np.float32)
    attend(
        context, q, **cache.args, **options, cu_seqlens=bounds, key_mask=key_mask, out=out, lse=lse
    )
    right, right_lse = np.zeros(shape), np.full(q.shape[:-1], -np.inf)
    if options.get("sinks") is not None:
        right_lse[:] = reference.wide(options["sinks"])
    for i, (k, v) in enumerate(cache.exact):
        rows, mask = slice(*bounds[i : i + 2]), None
        if key_mask is not None:
            mask = key_mask[cache.places[i]] if key_mask.ndim == 1 else key_mask[i, : len(k)]
        right[rows], right_lse[rows] = reference.attention(q[rows], k, v, key_mask=mask, **options)
    assert_close(out, lse, right, right_lse, bound(context, q, cache.args["k"]))
    return out
