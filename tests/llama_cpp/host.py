"""Runs llama.cpp's programs, with the plug-in and without it, and reads its log."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.llama_cpp.models import KIMI, NEMOTRON, text

SOURCE, PROGRAMS = os.environ.get("LLAMA_CPP"), os.environ.get("LLAMA_CPP_HOST")
COMMAND = [sys.executable, "-m", "tilewright", "llama"]
STOCK = {}
# A random model's log-probabilities spread by about 1. ggml's attention rounds its queries and its
# sums to float16, and our products with quantised weights round activations to 16 bits.
CLOSE = 4e-3


def program(name):
    if not (SOURCE and PROGRAMS):
        pytest.skip("needs LLAMA_CPP_HOST, the folder of llama.cpp's programs, and LLAMA_CPP")
    return Path(PROGRAMS, name)


def host_loads(tensor):
    """Whether llama.cpp's library knows a tensor of this name."""
    folder = program("llama-server").resolve().parent
    library = next(p for f in (folder, folder.parent / "lib") for p in f.glob("libllama.so"))
    return f"blk.%d.{tensor}\0".encode() in library.read_bytes()


def environment(variables):
    """The user's own settings of llama.cpp are left out."""
    ours = "LLAMA_ARG_", "TILEWRIGHT_LLAMA_", "GGML_"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return inherited | {name: str(value) for name, value in variables.items()}


def execute(*command, variables=STOCK, status=0):
    """Returns both of the output streams."""
    done = subprocess.run(
        [*map(str, command)],
        env=environment(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=300,
    )
    assert done.returncode == status, done.stdout[-4000:]
    return done.stdout


def own_lines(log):
    """llama.cpp logs from another thread, and may be in the middle of a line."""
    return re.findall(r"tilewright: (.*)", log)


def left_in(log):
    """The ops that any graph left to ggml."""
    return set(re.findall(r"tilewright:   left \d+ (\w+):", log))


def assert_ran(log, *rules, programs=False):
    taken = set(re.findall(r"tilewright:   took \d+ as ([\w -]+)", log))
    assert rules and taken >= set(rules), "\n".join(own_lines(log)) or log[-4000:]
    assert not programs or re.search(r"tilewright: ran .* and [1-9]\d* programs", log)


def rules_of(architecture):
    """The largest groups, which a model gets unless something stands in their way."""
    if architecture == "gpt-oss":
        return ["attention layer", "MoE", "residual and norm", "linear"]
    if architecture in (KIMI, NEMOTRON):
        mixers = ["KDA layer", "head linear"] if architecture == KIMI else ["Mamba-2 layer"]
        return [*mixers, "attention", "MoE", "residual and norm", "linear"]
    feed_forward = "MoE" if architecture.endswith("moe") else "MLP"
    mixers = ["attention layer"] + ["GDN layer"] * architecture.startswith("qwen35")
    return [*mixers, feed_forward, "residual and norm", "linear"]


@dataclass
class Scores:
    logprobs: np.ndarray  # [tokens, vocabulary], for the second half of each chunk.
    perplexity: float
    log: str


def score(model, variables, *options, tokens=64, chunks=1, corpus=None, launcher=()):
    """Runs llama-perplexity. Its file has each token's log-probabilities in 16 bits. The
    perplexity comes from those, since the program may exit before its last lines are logged."""
    with tempfile.TemporaryDirectory() as folder:
        words, saved = Path(folder, "text"), Path(folder, "logits")
        words.write_text(corpus or text(0, (chunks + 1) * tokens))
        command = [*launcher, program("llama-perplexity"), "-m", model, "-f", words, "--no-warmup"]
        command += ["-t", 2, "-c", tokens, "-b", chunks * tokens, "--chunks", chunks]
        log = execute(*command, "--save-all-logits", saved, *options, variables=variables)
        content = saved.read_bytes()
    vocabulary = int.from_bytes(content[12:16], sys.byteorder)
    rows = np.frombuffer(content, np.uint16, offset=20 + 4 * chunks * tokens)
    rows = rows.reshape(chunks * (tokens // 2 - 1), -1)
    step, least = rows[:, :4].copy().view(np.float32).T[..., None]
    logprobs = least + step * rows[:, 4 : 4 + vocabulary]
    ids = np.frombuffer(content, np.int32, chunks * tokens, offset=20).reshape(chunks, tokens)
    of_the_text = logprobs[np.arange(len(rows)), ids[:, tokens // 2 + 1 :].ravel()]
    return Scores(logprobs, np.exp(-of_the_text.mean()), log)


def errors(logprobs, expected):
    """Each token's root mean square error."""
    assert logprobs.shape == expected.shape
    return np.sqrt(np.mean((logprobs - expected) ** 2, -1))
