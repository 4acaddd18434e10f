"""Measures the perplexity of GGUF files beside llama-perplexity's, by its rule: the text is cut
into windows, and the tokens after the middle of each are scored. A file gives the tokenizer too."""

import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from bench.harness import WINDOWS, Result, Settings
from bench.peers import llama

PEERS: list[str] = []  # It is given with --llama-perplexity.
DEVICES = ["cpu"]
WINDOW = 512
TOPICS = ["execmodel", "exceptions", "objects", "types"]  # Of Python's language reference.


def of_prefill(model: Any, windows: Any) -> float:
    kept = windows.shape[1] - windows.shape[1] // 2
    logits = (model(ids[None, :-1], logits_to_keep=kept - 1).logits[0] for ids in windows)
    return _perplexity(logits, windows)


def of_decode(model: Any, windows: Any) -> float:
    """Feeds the scored tokens one at a time, which takes the few-token kernels."""
    import torch

    middle = windows.shape[1] // 2

    def logits(ids: Any) -> Any:
        cache = model(ids[None, :middle], use_cache=True, logits_to_keep=1).past_key_values
        steps = ids[None, middle:-1].split(1, 1)
        return torch.cat([model(step, past_key_values=cache).logits[0] for step in steps])

    return _perplexity(map(logits, windows), windows)


def _perplexity(logits: Iterator[Any], windows: Any) -> float:
    from torch.nn.functional import cross_entropy

    pairs = zip(logits, windows[:, windows.shape[1] // 2 + 1 :], strict=True)
    return math.exp(sum(float(cross_entropy(x.float(), ids)) for x, ids in pairs) / len(windows))


def of_peer(program: Path, file: Path, text: str, threads: int, windows: int = WINDOWS) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as stored:
        stored.write(text)
        stored.flush()
        sizes = ["-c", WINDOW, "-b", WINDOW, "--chunks", windows, "-t", threads, "-ngl", 0]
        done = llama.run(program, "-m", file, "-f", stored.name, *sizes)
    found = re.search(r"Final estimate: PPL[^=]*=.*?([\d.]+) \+/-", done.stdout + done.stderr)
    if done.returncode or not found:
        raise llama.failure(done)
    return float(found[1])


def results(settings: Settings) -> Iterator[Result]:
    yield from ()


def windows_of(tokenizer: Any, text: str, count: int) -> Any:
    """If the tokenizer adds BOS, that replaces the first token of each window."""
    import torch

    ids = tokenizer(text, split_special_tokens=True, verbose=False).input_ids
    windows = torch.tensor(ids[: min(count, len(ids) // WINDOW) * WINDOW]).view(-1, WINDOW)
    if ids[0] == tokenizer.bos_token_id:
        windows[:, 0] = ids[0]
    return windows


def _file_figures(settings: Settings, file: Path, text: str) -> Iterator[tuple[str, float]]:
    from tilewright import hf

    windows = windows_of(hf.load_tokenizer(file), text, settings.windows)
    others: dict[str, float] = {}
    if settings.wants(label := f"{file.name}, dequantised to float32"):
        hf.unpatch(model := hf.load(file, dtype="float32"))
        others["float32"] = of_prefill(model, windows)
        yield label, others["float32"]
    program = settings.llama_perplexity
    if program and settings.wants(label := f"{file.name}, llama-perplexity"):
        others["llama-perplexity"] = of_peer(
            program, file, text, max(settings.threads), len(windows)
        )
        yield label, others["llama-perplexity"]
    # Results do not depend on the thread count.
    for isa, context in {context.info.isa: context for context in settings.contexts()}.items():
        model = hf.load(file, context=context)
        for way, measure in {"prefill": of_prefill, "decode": of_decode}.items():
            if settings.wants(label := f"{file.name}, tilewright {isa} {way}"):
                yield label, (ours := measure(model, windows))
                for name, theirs in others.items():
                    yield f"{label}, % above {name}", 100 * (ours / theirs - 1)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    import torch

    torch.set_num_threads(max(settings.threads))
    text = "\n".join(topics[name] for name in TOPICS)
    with torch.no_grad():
        for file in settings.ggufs:
            yield from _file_figures(settings, file, text)
