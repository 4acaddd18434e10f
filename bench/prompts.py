"""Measures the time and the working memory of prompts, each in a new process with glibc's default
heap. The peer "layers" is the same patched model when it runs layer by layer.

Working memory is the peak of resident memory, less that of the loaded model and of the cache's
tensors. Its models are one group of layers of each shape, since all layers share their buffers."""

import functools
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reference
from bench.harness import OURS, Contender, Result, Settings, in_a_new_process, in_turns
from bench.loading import status_bytes
from bench.race import files

PEERS = ["layers"]
DEVICES = ["cpu"]
MIX = "Q4_K_M"
TIMED_LENGTHS = 16, 128, 2048
LENGTHS = 4096, 32768
SHAPES = [shape.cut(files.GROUP) for shape in (files.WHOLE, *files.LARGE)]
BOUND = 0.05  # On the distance between the contenders' logits, which are in bfloat16.


def _prompter(name: str, path: Path, settings: Settings) -> Any:
    """Returns a function of a length, which gives the last logits and the cache of a prompt."""
    import torch

    from tilewright import hf

    context = max(settings.contexts(), key=lambda one: one.info.threads)
    torch.set_num_threads(context.info.threads)
    model = hf.load(path, context=context, progress=False)
    if name != OURS:  # No program stands for a model with a hook.
        model.model.embed_tokens.register_forward_hook(lambda *_: None)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def prompt(length: int) -> Any:
        ids = torch.arange(length)[None] % model.config.vocab_size
        return model(ids, use_cache=True, logits_to_keep=1).values()

    prompt(2)  # The first call imports code and starts the threads.
    if hf.report_of(model).prompts != (name == OURS):
        raise RuntimeError(f"{name} took the wrong path:\n{hf.report_of(model)}")
    return prompt


def prompt_seconds(path: Path, length: int, settings: Settings) -> dict[str, list[float]]:
    """Calls are bound once for each length, and real prompts seldom repeat one. So each round has
    a token less than the one before."""
    logits: dict[str, Any] = {}

    def timer(name: str, prompt: Any, lengths: Iterator[int]) -> float:
        start = time.perf_counter()
        logits[name], _ = prompt(next(lengths))
        return time.perf_counter() - start

    timers: dict[str, Any] = {}
    for name in OURS, *settings.peers:
        lengths = itertools.cycle(range(length, length // 2 - 1, -1))
        timers[name] = functools.partial(timer, name, _prompter(name, path, settings), lengths)
    seconds = in_turns(timers, settings.rounds)
    for name in settings.peers:
        error = reference.relative_error(*(logits[one].float().numpy() for one in (name, OURS)))
        Contender(name, timers[name], error).check(BOUND)
    return seconds


def working_bytes(name: str, path: Path, length: int, settings: Settings) -> int:
    prompt = _prompter(name, path, settings)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status_bytes("VmRSS") - status_bytes("RssFile")
    _, cache = prompt(length)
    peak, held = status_bytes("VmHWM") - status_bytes("RssFile"), []  # The weights are mapped.
    for layer in cache.layers:
        if hasattr(layer, "keys"):
            held += [layer.keys, layer.values]
        else:
            held += [layer.conv_states[0], layer.recurrent_states[0]]
    return peak - before - sum(int(tensor.nbytes) for tensor in held)


def results(settings: Settings) -> Iterator[Result]:
    for shape, length in itertools.product(files.shapes(MIX), TIMED_LENGTHS):
        if settings.wants(case := f"{shape.name} {MIX} T={length}"):
            path = files.written(settings.models, shape, MIX)
            seconds = in_a_new_process(prompt_seconds, path, length, settings)
            yield Result("prompts", case, settings.isas[0], max(settings.threads), 0, 0, seconds)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    for shape, name, length in itertools.product(SHAPES, [OURS, *settings.peers], LENGTHS):
        if settings.wants(label := f"{shape.name} {MIX} working memory of {length} tokens"):
            path = files.written(settings.models, shape, MIX)
            size = in_a_new_process(working_bytes, name, path, length, settings)
            yield f"{label}, {name}, MB", size / 1e6
