"""llama-server on the loopback interface, and an OpenAI client of it."""

import contextlib
import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from tests.llama_cpp.host import environment, program
from tests.llama_cpp.models import TOKENS

# The client calls completions deprecated. Chats would need a template, and give the same graphs.
OLD_ENDPOINT = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def logprobs_of(choice):
    """[tokens, vocabulary], from before the sampler and its grammar."""
    rows = [sorted(t["top_logprobs"], key=lambda t: t["id"]) for t in choice.logprobs.content]
    return np.array([[token["logprob"] for token in row] for row in rows])


class Server:
    def __init__(self, port, process, log_file):
        self.openai, self.process, self.log_file = pytest.importorskip("openai"), process, log_file
        self.address = f"http://127.0.0.1:{port}"
        self.client = self.openai.OpenAI(
            base_url=f"{self.address}/v1",
            api_key="none",
            max_retries=0,
            timeout=120,
            http_client=self.openai.DefaultHttpxClient(trust_env=False),  # No proxy.
        )

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def get(self, path):
        return self.client.get(self.address + path, cast_to=object)

    def is_ready(self):
        assert self.process.poll() is None, self.log[-4000:]
        with contextlib.suppress(self.openai.APIError):
            return self.get("/health")

    def metric(self, name):
        text = self.client.get(f"{self.address}/metrics", cast_to=str)
        return float(re.search(rf"^llamacpp:{name} (\S+)", text, re.M)[1])

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    def complete(self, prompt, tokens, model="any", stream=False, logprobs=None, **options):
        return self.client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=tokens,
            temperature=0,
            logprobs=logprobs,
            stream=stream,
            extra_body={"ignore_eos": True} | options,
        )

    def force(self, prompt, answer, **options):
        """A grammar dictates the answer, so two servers score the same tokens."""
        grammar = f"root ::= {json.dumps(answer + '!')}"
        options |= {"logprobs": len(TOKENS), "grammar": grammar, "ignore_eos": False}
        done = self.complete(prompt, len(answer), **options)
        assert {choice.text for choice in done.choices} == {answer}
        return done

    def scores(self, prompt, answer, **options):
        return logprobs_of(self.force(prompt, answer, **options).choices[0])


@contextlib.contextmanager
def serve(variables, *options):
    pytest.importorskip("openai")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [program("llama-server"), "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["-t", 2, "-c", 1024, "--metrics", *options]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            [*map(str, command)],
            env=environment(variables | {"LLAMA_CACHE": folder}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            server = Server(port, process, Path(log.name))
            with server.client:
                wait_until(server.is_ready)
                yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
        assert process.returncode == 0, server.log[-4000:]
