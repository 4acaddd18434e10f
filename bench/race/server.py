"""Times llama-server with the plug-in beside the same server without it, under eight clients.

Both run on the loopback interface with their default options and a slot for each client. In a turn
all clients send a new prompt at once, and the figure is their new tokens over the time until the
last answer, so it includes the prefill."""

import contextlib
import functools
import http.client
import itertools
import json
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import OURS, Result, Settings, in_turns
from bench.peers import llama
from bench.race import files
from tilewright import _llama

PEERS: list[str] = []  # The server is given with --llama-server.
DEVICES = ["cpu"]
CLIENTS, STOCK, _HOST = 8, "stock", "127.0.0.1"
# Between the two servers' best log-probabilities. Each rounds activations in its own way.
_BOUND = 0.5


class Case(NamedTuple):
    """The tokens of each client."""

    prompt: int
    new: int

    def __str__(self) -> str:
        return f"clients={CLIENTS} prompt={self.prompt} new={self.new}"


CASES = [Case(32, 128), Case(512, 128)]


class Server:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int, log: Path) -> None:
        self.process, self.port, self.log = process, port, log
        self.random = random.Random(0)  # Both servers get the same prompts.

    def failure(self, cause: object) -> llama.PeerError:
        last = "\n".join(self.log.read_text(errors="replace").splitlines()[-5:])
        return llama.PeerError(f"llama-server failed ({cause}):\n{last}")

    def ask(self, path: str, body: object = None) -> Any:
        try:
            with contextlib.closing(http.client.HTTPConnection(_HOST, self.port)) as connection:
                content = json.dumps(body) if body else None
                connection.request("POST" if body else "GET", path, content)
                response = connection.getresponse()
                answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(error) from None
        if response.status != http.HTTPStatus.OK:
            raise self.failure(answer.decode(errors="replace"))
        return json.loads(answer)

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(llama.PeerError):
                self.ask("/health")
                return
            time.sleep(0.05)
        raise self.failure(f"status {self.process.returncode}")

    def complete(self, case: Case, **options: object) -> tuple[float, list[Any]]:
        """Returns the seconds until all clients have their answers, and those."""
        tokens = range(self.ask("/v1/models")["data"][0]["meta"]["n_vocab"])
        options |= {"n_predict": case.new, "temperature": 0}
        options |= {"ignore_eos": True, "cache_prompt": False}
        prompts = [self.random.choices(tokens, k=case.prompt) for _ in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as clients:
            start = time.perf_counter()
            requests = (options | {"prompt": prompt} for prompt in prompts)
            answers = [*clients.map(functools.partial(self.ask, "/completion"), requests)]
            seconds = time.perf_counter() - start
        for timings in (answer["timings"] for answer in answers):
            if (done := Case(timings["prompt_n"], timings["predicted_n"])) != case:
                raise self.failure(f"it ran {done}")
        return seconds, answers

    def seconds(self, case: Case) -> float:
        return self.complete(case)[0]

    def best_logprobs(self) -> list[float]:
        """Of each client's first token. This also warms the server up. A NaN comes as null."""
        _, answers = self.complete(Case(16, 2), n_probs=1)
        found = (a["completion_probabilities"][0]["top_logprobs"][0]["logprob"] for a in answers)
        return [float("nan" if logprob is None else logprob) for logprob in found]


@contextlib.contextmanager
def _serve(command: list[object], environment: dict[str, str]) -> Iterator[Server]:
    with socket.socket() as free:
        free.bind((_HOST, 0))
        port = free.getsockname()[1]
    words = [*map(str, [*command, "--host", _HOST, "--port", port, "--offline"])]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        try:
            server = Server(process, port, Path(log.name))
            server.wait_until_ready()
            yield server
        finally:
            process.kill()


def _race(
    settings: Settings, path: Path, cases: list[Case], isa: str, threads: int
) -> Iterator[tuple[Case, dict[str, list[float]]]]:
    """Both servers stay loaded. An idle one uses no CPU."""
    assert settings.llama_server and settings.llama_plugin
    cells = CLIENTS * (max(map(sum, cases)) // 256 + 1) * 256
    command = [settings.llama_server.absolute(), "-m", path, "-t", threads, "-ngl", 0]
    command += ["-np", CLIENTS, "-c", cells]
    plain = llama.environment()
    loading = _llama.with_plugin(plain, settings.llama_plugin.absolute().parent)
    with (
        _serve(command, loading | {"TILEWRIGHT_ISA": isa}) as ours,
        _serve(command, plain) as stock,
    ):
        llama.check_loading(settings.llama_server, ours.log.read_text(errors="replace"))
        for own, expected in zip(ours.best_logprobs(), stock.best_logprobs(), strict=True):
            if not abs(own - expected) < _BOUND:
                raise RuntimeError(f"{OURS} is wrong: a log-probability is {own}, not {expected}")
        for case in cases:
            timers: dict[str, Callable[[], float]] = {
                OURS: functools.partial(ours.seconds, case),
                STOCK: functools.partial(stock.seconds, case),
            }
            yield case, in_turns(timers, settings.rounds)


def _models(settings: Settings) -> Iterator[tuple[str, Callable[[], Path]]]:
    """The names of the files, and what writes them."""
    for path in settings.ggufs:
        yield path.stem, path.absolute
    for mix, shape in [] if settings.ggufs else files.mixes_and_shapes():
        write = functools.partial(files.written, settings.models, shape, mix, has_tokenizer=True)
        yield f"{shape.name} {mix}", write


def results(settings: Settings) -> Iterator[Result]:
    for name, write in _models(settings):
        cases = [case for case in CASES if settings.wants(f"{name} {case}")]
        for threads, isa in itertools.product(settings.threads, settings.isas) if cases else ():
            for case, seconds in _race(settings, write(), cases, isa, threads):
                tokens = CLIENTS * case.new
                yield Result("server", f"{name} {case}", isa, threads, 0, 0, seconds, tokens=tokens)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    return iter(())
