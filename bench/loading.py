"""Measures `hf.load` in a new process: the time from the call to the first token of a chat, and the
peak of resident memory. Without --gguf the file is a random Qwen3.5-0.8B, with a vocabulary of
the real one's size. The file is in the page cache, and `tilewright.hf` is imported first."""

import dataclasses
import glob
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness import Result, Settings, in_a_new_process
from bench.race import files

PEERS: list[str] = []
DEVICES = ["cpu"]
SHAPE = files.WHOLE
# What a model of these sizes adds to a process is taken for the runtime's own memory.
SMALLEST = dataclasses.replace(
    files.WHOLE, name="smallest", layers=4, vocabulary=512, hidden=256, intermediate=256,
    heads=1, kv_heads=1, gdn_key_heads=2, gdn_value_heads=2,
)  # fmt: skip
_SPECIAL = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    # The peaks count from the resident memory after the imports.
    loading_bytes: int
    peak_bytes: int  # This includes a sequence's states, its activations and the ops' scratch.


def _vocabulary(size: int) -> tuple[list[str], list[str]]:
    """Returns tokens and merges. Each merge adds a letter to an earlier token. Some letters take
    two bytes, so that a token has about 10, as in Qwen3.5."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens, merges = sorted(ByteLevel.alphabet()), {}
    rng = np.random.default_rng(0)
    while len(tokens) < size - len(_SPECIAL):
        first, letter = (tokens[int(count * rng.random())] for count in (len(tokens), 120))
        if first + letter not in merges:
            merges[first + letter] = f"{first} {letter}"
            tokens.append(first + letter)
    return tokens + _SPECIAL, [*merges.values()]


def with_vocabulary(folder: Path, shape: files.Shape) -> Path:
    """Returns a copy of the random Q4_K_M file that has a tokenizer."""
    import gguf

    source = files.written(folder, shape, "Q4_K_M")
    if (path := source.with_stem(f"{source.stem}-chat")).exists():
        return path
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".unfinished"), "qwen35")
    for key, field in reader.fields.items():
        if key.startswith("qwen35."):
            writer.add_key_value(key, field.contents(), *field.types)
    tokens, merges = _vocabulary(shape.vocabulary)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_token_types([3 if token in _SPECIAL else 1 for token in tokens])
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_chat_template(_TEMPLATE)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.replace(path)


def stored_bytes(path: Path) -> int:
    """The size of a folder's safetensors, or of all the parts of a GGUF file."""
    if path.is_dir():
        return sum(file.stat().st_size for file in path.glob("*.safetensors"))
    parts = re.sub(r"-\d{5}(?=-of-\d{5}\.)", "-?????", glob.escape(path.name))
    return sum(file.stat().st_size for file in path.parent.glob(parts))


def status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def first_token(path: Path, isa: str, threads: int) -> Run:
    import torch

    from tilewright import Context, hf

    torch.set_num_threads(threads)
    before, start, cpu_start = status_bytes("VmRSS"), time.perf_counter(), time.process_time()
    model = hf.load(path, context=Context(threads=threads, isa=isa), progress=False)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer, loaded = hf.load_tokenizer(path), status_bytes("VmHWM")
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    model.generate(**inputs, max_new_tokens=8, min_new_tokens=8)  # This records the decode step.
    return Run(*seconds, loaded - before, status_bytes("VmHWM") - before)


def results(settings: Settings) -> Iterator[Result]:
    yield from ()


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    isa, threads = settings.isas[0], max(settings.threads)
    smallest = with_vocabulary(settings.models, SMALLEST)
    own = in_a_new_process(first_token, smallest, isa, threads).peak_bytes
    yield "the runtime's own memory, MB", own / 1e6
    for path in settings.ggufs or [with_vocabulary(settings.models, SHAPE)]:
        runs = [in_a_new_process(first_token, path, isa, threads) for _ in range(settings.rounds)]
        seconds, cpu_seconds, loading, peaks = zip(*runs, strict=True)
        size = stored_bytes(path)
        yield f"{path.name}, seconds to the first token", statistics.median(seconds)
        yield f"{path.name}, CPU seconds to the first token", statistics.median(cpu_seconds)
        yield f"{path.name}, MB", size / 1e6
        yield f"{path.name}, peak memory of loading over that", max(loading) / size
        yield f"{path.name}, peak memory of loading and 8 tokens over that", max(peaks) / size
        yield f"{path.name}, the same without the runtime's own", (max(peaks) - own) / size
