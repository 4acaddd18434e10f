"""Benchmarks tw_attention on a GPU. The first contender is ours in bfloat16. Our other cache
formats and our paged cache are timed like peers, so their "speed-ups" are below 1 if they are
faster. The ceiling is the time in which a copy kernel moves the bytes of the bfloat16 cache."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import tilewright as tw
from bench.attention.workload import BOUNDS, CACHES, SHAPES, Call, Workload, errors
from bench.ceilings import copy_of_one_byte
from bench.harness import OURS, Contender, Result, Settings, in_graph, race

PEERS = ["cudnn", "flash"]
DEVICES = ["cuda"]
PROMPTS = [512, 2048, 8192, 32768]
PAGE = 16


def _contender(name: str, calls: list[Call], work: Workload, format: str) -> Contender:
    turns = calls * max(1, min(int(2e12 / work.flops), 16 // len(calls)))
    error = work.error(calls[0]())
    contender = Contender(name, in_graph(lambda: [call() for call in turns]), error, len(turns))
    contender.check(BOUNDS[format])
    return contender


def _in_pages(tensors: dict[str, Any]) -> dict[str, Any]:
    """Turns the cache into shuffled pages with a page table and lengths, as a server has it."""
    import torch

    count, keys = tensors["k"].shape[:2]
    order = torch.randperm(count * keys // PAGE, device="cuda")
    pages = {name: tensors[name].flatten(0, 1).unflatten(0, (-1, PAGE))[order] for name in "kv"}
    table, lengths = order.argsort().view(count, -1).int(), order.new_full((count,), keys).int()
    return tensors | pages | {"page_table": table, "lengths": lengths}


def _ours(work: Workload) -> Iterator[Contender]:
    others = ["q8_0", "fp8", "nvfp4"] if work.tokens == 1 else ["all-fp8", "fp8", "q8_0"]
    for name, format in {OURS: "bf16", **{f: f for f in others}, "paged": "bf16"}.items():
        stored, out = work.stored(format)[0], work.q.new_empty(work.q.shape)
        stored = list(map(_in_pages, stored)) if name == "paged" else stored
        calls: list[Call] = [tw.attention.bind(**own, causal=True, out=out) for own in stored]
        yield _contender(name, calls, work, format)


def _peers(work: Workload, names: list[str]) -> Iterator[Contender]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    for form, calls in work.torch_calls() if names else []:
        for name in names:
            with sdpa_kernel(backends[name]):
                works = False
                with contextlib.suppress(RuntimeError):  # It has no kernel for this form.
                    works = calls[0]() is not None
                if works:
                    yield _contender(f"{name} {form}", calls, work, "bf16")


def results(settings: Settings) -> Iterator[Result]:
    for shape in SHAPES:
        name = "/".join(map(str, shape))
        cases = {f"prefill {name} T={tokens}": (1, tokens, tokens) for tokens in PROMPTS}
        cases |= {f"decode {name} {n} x {keys}": (n, 1, keys) for n, keys in CACHES}
        for case in filter(settings.wants, cases):
            work = Workload("bf16", shape, cases[case], "cuda")
            contenders = [*_ours(work), *_peers(work, settings.peers)]
            timed = race([*contenders, copy_of_one_byte()], settings.rounds, 1, settle=False)
            floor = 2 * work.k.nbytes * statistics.median(timed["copy"])
            isa = tw.Context("cuda").info.isa
            result = Result("attention_gpu", case, isa, 0, work.flops, floor, {})
            result.keep_fastest(contenders, timed)
            yield result


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    yield from errors(settings, tw.Context("cuda"), "cuda")
