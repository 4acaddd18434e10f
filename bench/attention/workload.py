"""The inputs of the attention benchmarks, torch's SDPA as their peer, and each format's error."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import reference
import tilewright as tw
from bench.harness import COLD_BYTES, Settings

SHAPES = [(16, 2, 256), (32, 4, 128)]  # H, Hkv, D
CACHES = [(1, 4096), (8, 32768), (1, 131072)]  # Sequences, and the keys of each
# Against the unquantised inputs. "all-fp8" has q in FP8 too.
BOUNDS = {
    "fp32": 1e-4,
    "fp16": 1e-3,
    "bf16": 6e-3,
    "q8_0": 0.012,
    "fp8": 0.06,
    "all-fp8": 0.08,
    "nvfp4": 0.25,
}

Call = Callable[[], Any]


def _dtype(format: str) -> Any:
    import torch

    return {"fp32": torch.float32, "fp16": torch.float16}.get(format, torch.bfloat16)


def _noise(shape: tuple[int, ...], dtype: Any, device: str) -> Any:
    """Returns repeating noise. The period is odd, so that no two nearby rows are equal."""
    import torch

    count, period = torch.Size(shape).numel(), torch.randn(1_000_003, device=device).to(dtype)
    return period.repeat(count // len(period) + 1)[:count].view(shape)


def _numpy(x: Any) -> Any:
    return x.float().cpu().numpy()


def _stored(q: Any, k: Any, v: Any, format: str) -> dict[str, Any]:
    import torch

    if format in ("fp32", "fp16", "bf16"):
        return {"q": q, "k": k, "v": v}
    dim = k.shape[-1]
    columns = dict.fromkeys("kv", {"nvfp4": dim // 2, "q8_0": dim // 32 * 34}.get(format, dim))
    if format == "nvfp4":
        columns |= dict.fromkeys(("k_block_scales", "v_block_scales"), dim // 16)
    cache = {
        name: k.new_empty((*k.shape[:-1], n), dtype=torch.uint8) for name, n in columns.items()
    }
    tw.kv_append(k, v, **cache)
    return cache | {"q": q.to(torch.float8_e4m3fn) if format == "all-fp8" else q}


class Workload:
    """The inputs of one case. `sizes` is the number of sequences, and the tokens and keys of each.
    Decode goes through enough copies of the cache to keep each cold."""

    def __init__(
        self, format: str, shape: tuple[int, ...], sizes: tuple[int, ...], device: str
    ) -> None:
        (heads, kv_heads, dim), (count, self.tokens, keys) = shape, sizes
        self.q = _noise((count, self.tokens, heads, dim), _dtype(format), device)
        self.k, self.v = (_noise((count, keys, kv_heads, dim), self.q.dtype, device) for _ in "kv")
        self.flops = 4 * count * heads * dim * self.tokens * (keys - (self.tokens - 1) / 2)
        checked = self.q[0, -2:, :1], self.k[0, :, :1], self.v[0, :, :1]
        self._right, _ = reference.attention(*map(_numpy, checked), causal=True)

    def error(self, out: Any) -> float:
        """Returns the error of the first head's last two tokens."""
        return float(reference.relative_error(_numpy(out[0, -2:, :1]), self._right))

    def _copies(self, size: int) -> range:
        return range(-(-COLD_BYTES // size) if self.tokens == 1 else 1)

    def stored(self, format: str) -> tuple[list[dict[str, Any]], int]:
        """Returns the tensors of each call, and the bytes of one call's cache."""
        tensors = _stored(self.q, self.k, self.v, format)
        size = sum(x.nbytes for name, x in tensors.items() if name != "q")
        return [{name: x.clone() for name, x in tensors.items()} for _ in self._copies(size)], size

    def torch_calls(self) -> Iterator[tuple[str, list[Call]]]:
        """Yields the ways to call SDPA, with heads before tokens in memory, as it prefers. In
        decode, the query heads of a GQA group can also be passed as tokens."""
        from torch.nn.functional import scaled_dot_product_attention as attend

        q, k, v = (x.transpose(1, 2).contiguous() for x in (self.q, self.k, self.v))
        caches = [(k.clone(), v.clone()) for _ in self._copies(2 * k.nbytes)]
        forms: dict[str, Callable[..., Any]] = {
            "plain": lambda k, v: attend(q, k, v, is_causal=self.tokens > 1, enable_gqa=True)
        }
        if self.tokens == 1:
            groups = q.view(len(q), k.shape[1], -1, q.shape[3])
            forms["grouped"] = lambda k, v: attend(groups, k, v).reshape(q.shape)
        for name, form in forms.items():
            yield name, [functools.partial(_tokens_first, form, *kv) for kv in caches]


def _tokens_first(form: Callable[..., Any], k: Any, v: Any) -> Any:
    return form(k, v).transpose(1, 2)


def errors(settings: Settings, context: tw.Context, device: str) -> Iterator[tuple[str, float]]:
    """Yields each format's error against float64, on inputs that were never rounded."""
    import torch

    for keys in (1024, 8192, 32768, 131072):
        if not settings.wants(case := f"error at {keys} keys"):
            continue
        generator = torch.Generator().manual_seed(0)
        exact = [torch.randn(n, 1, 128, generator=generator) for n in (64, keys, keys)]
        right, _ = reference.attention(*map(_numpy, exact), causal=True)
        for format in BOUNDS:
            q, k, v = (x.to(device, _dtype(format)) for x in exact)
            out = tw.attention(**_stored(q, k, v, format), causal=True, context=context)
            yield (
                f"{case}, {format}, {context.info.isa}",
                reference.relative_error(_numpy(out), right),
            )
