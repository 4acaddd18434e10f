"""What is measured of tw_attention on a CPU. Prefill's ceiling is its arithmetic below the causal
mask, and decode's is reading the cache, which is cold."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tilewright as tw
from tests import reference

from . import ceilings, products
from .harness import COLD_BYTES, OURS, Contender, Result, Settings, race

PEERS = ["torch"]
DEVICES = ["cpu"]
SHAPES = [(16, 2, 256), (32, 4, 128)]  # H, Hkv, D
PROMPTS = [512, 4096]
CACHES = [(1, 4096), (8, 32768), (1, 131072)]  # Sequences, and the keys of each
BOUNDS = {"fp32": 1e-4, "bf16": 6e-3, "fp8": 0.06, "nvfp4": 0.25}  # Against the unquantised cache.


def _noise(shape: tuple[int, ...], dtype: Any) -> Any:
    """The period is odd, so no two rows near each other are the same."""
    import torch

    count = torch.Size(shape).numel()
    return torch.randn(1_000_003).to(dtype).repeat(count // 1_000_003 + 1)[:count].view(shape)


def _stored(k: Any, v: Any, format: str) -> dict[str, Any]:
    import torch

    if format not in ("fp8", "nvfp4"):
        return {"k": k, "v": v}
    columns = dict.fromkeys("kv", k.shape[-1] // (2 if format == "nvfp4" else 1))
    if format == "nvfp4":
        columns |= dict.fromkeys(("k_block_scales", "v_block_scales"), k.shape[-1] // 16)
    cache = {
        name: k.new_empty((*k.shape[:-1], n), dtype=torch.uint8) for name, n in columns.items()
    }
    tw.kv_append(k, v, **cache)
    return cache


def _torch_calls(q: Any, k: Any, v: Any, copies: int) -> Iterator[tuple[str, list[Any]]]:
    """Heads come first in memory, as it prefers. In decode, a group can also pass for tokens."""
    from torch.nn.functional import scaled_dot_product_attention as attend

    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    caches = [(k.clone(), v.clone()) for _ in range(copies)]
    forms: dict[str, Callable[..., Any]] = {
        "torch": lambda k, v: attend(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    }
    if q.shape[2] == 1:
        groups = q.view(len(q), k.shape[1], -1, q.shape[3])
        forms["torch grouped"] = lambda k, v: attend(groups, k, v).reshape(q.shape)
    for name, form in forms.items():
        yield name, [lambda form=form, kv=kv: form(*kv).transpose(1, 2) for kv in caches]


def _contender(name: str, calls: list[Any], expected: Any) -> Contender:
    error = reference.relative_error(calls[0]()[0, -len(expected) :].float().numpy(), expected)
    return Contender(name, lambda: [call() for call in calls], error, len(calls))


def _results(
    case: str, format: str, shape: tuple[int, ...], sizes: tuple[int, ...], settings: Settings
) -> Iterator[Result]:
    import torch

    (heads, cached_heads, dim), (count, tokens, keys) = shape, sizes
    dtype = torch.float32 if format == "fp32" else torch.bfloat16
    q = _noise((count, tokens, heads, dim), dtype)
    k, v = (_noise((count, keys, cached_heads, dim), dtype) for _ in range(2))
    checked = (x.float().numpy() for x in (q[0, -2:], k[0], v[0]))
    expected, _ = reference.attention(*checked, causal=True)
    cache = _stored(k, v, format)
    read = sum(x.nbytes for x in cache.values())
    copies = -(-COLD_BYTES // read) if tokens == 1 else 1
    caches = [{name: x.clone() for name, x in cache.items()} for _ in range(copies)]
    flops = 4 * count * heads * dim * tokens * (keys - (tokens - 1) / 2)
    peers = []
    if "torch" in settings.peers and format in ("fp32", "bf16"):
        peers = [_contender(*peer, expected) for peer in _torch_calls(q, k, v, copies)]
    for context in products.contexts(settings):
        info, out = context.info, torch.empty_like(q)
        torch.set_num_threads(info.threads)
        calls = [
            tw.attention.bind(q, **own, causal=True, out=out, context=context) for own in caches
        ]
        contenders = [_contender(OURS, calls, expected), *peers]
        isa = "avx512" if format == "fp32" and info.isa in ("amx", "avx512bf16") else info.isa
        floor = ceilings.measure(isa, info.threads).floor(flops * (tokens > 1), read)
        result = Result("attention", case, info.isa, info.threads, flops, floor, {})
        result.keep_fastest(contenders, race(contenders, settings.rounds, BOUNDS[format]))
        yield result


def results(settings: Settings) -> Iterator[Result]:
    for shape, format in itertools.product(SHAPES, BOUNDS):
        name = f"{format} {'/'.join(map(str, shape))}"
        cases = {f"decode {name} {n} x {keys}": (n, 1, keys) for n, keys in CACHES}
        if format in ("fp32", "bf16"):
            cases |= {f"prefill {name} T={tokens}": (1, tokens, tokens) for tokens in PROMPTS}
        for case in filter(settings.wants, cases):
            yield from _results(case, format, shape, cases[case], settings)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    """The ceilings, and each format's error against float64 on inputs that were never rounded."""
    import torch

    yield from products.figures(settings)
    dtypes = {"fp32": torch.float32, "fp16": torch.float16}
    generator = torch.Generator().manual_seed(0)
    for keys in (1024, 8192, 32768, 131072):
        if not settings.wants(f"error at {keys} keys"):
            continue
        q, k, v = (torch.randn(n, 1, 128, generator=generator) for n in (64, keys, keys))
        expected, _ = reference.attention(q.numpy(), k.numpy(), v.numpy(), causal=True)
        for format, isa in itertools.product(("fp16", *BOUNDS), settings.isas):
            own_q, own_k, own_v = (x.to(dtypes.get(format, torch.bfloat16)) for x in (q, k, v))
            cache = _stored(own_k, own_v, format)
            out = tw.attention(own_q, **cache, causal=True, context=tw.Context(isa=isa))
            error = reference.relative_error(out.float().numpy(), expected)
            yield f"error at {keys} keys, {format}, {isa}", error
