"""The benchmark of llama-server, on tiny models."""

import json
import sys
from pathlib import Path

import pytest

from bench.__main__ import main
from bench.harness import OURS
from bench.race import files, server
from tests.llama_cpp.host import program
from tilewright._llama import PLUGIN

pytestmark = pytest.mark.toolchain
TINY = files.Shape("tiny", 4, 300, 256, 256, 2, 1, 1, 2, experts=4, top_k=2)


@pytest.fixture
def bench(tmp_path, monkeypatch, rounded):
    """Runs the command, and returns its results."""
    monkeypatch.setattr(files, "shapes", lambda mix: [TINY])
    monkeypatch.setattr(server, "CASES", [server.Case(5, 3)])
    monkeypatch.setattr("bench.__main__.reuse_heap", lambda: None)
    plugin = Path(rounded["LD_LIBRARY_PATH"].split(":")[-1], PLUGIN)

    def run(*options):
        words = ["bench", "--op", "server", "--llama-server", program("llama-server")]
        words += ["--llama-plugin", plugin, "--models", tmp_path, "--json", tmp_path / "json"]
        words += ["--threads", 1, "--rounds", 2, *options]
        monkeypatch.setattr(sys, "argv", [*map(str, words)])
        main()
        return json.loads((tmp_path / "json").read_text())["results"]

    return run


@pytest.mark.parametrize("name", ["tiny Q4_K_M", "llama"])
def test_both_servers_take_their_turns(bench, model, name):
    (result,) = bench("--gguf", model(name)) if name == "llama" else bench("--only", name)
    assert (result["case"], result["tokens"]) == (f"{name} clients=8 prompt=5 new=3", 24)
    assert {peer: len(times) for peer, times in result["seconds"].items()} == {OURS: 2, "stock": 2}


def test_nothing_is_timed_without_the_plug_in_or_the_model(bench, model, monkeypatch):
    with pytest.raises(SystemExit, match="llama-server failed"):
        bench("--gguf", __file__)
    monkeypatch.setenv("TILEWRIGHT_LLAMA_ROUND", "neither")
    with pytest.raises(SystemExit, match="did not load the plug-in"):
        bench("--gguf", model("llama"))
