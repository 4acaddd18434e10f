"""The cases of graphs.c, with the plug-in and without it."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.llama_cpp.host import SOURCE, STOCK, assert_ran, execute, left_in, program

pytestmark = pytest.mark.toolchain
LIBRARY_FLAGS = "-L", "-Wl,-rpath,"


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = program("llama-server").resolve().parent
    libraries = [f"{flag}{f}" for f in (folder, folder.parent / "lib") for flag in LIBRARY_FLAGS]
    source, path = Path(__file__).with_name("graphs.c"), tmp_path_factory.mktemp("c") / "graphs"
    execute(
        "cc", source, f"-I{SOURCE}/ggml/include", *libraries, "-lggml", "-lggml-base", "-o", path
    )
    return path


def compared(graphs, case, variables, bound=1e-4):
    """Returns the plug-in's log."""
    logs = [execute(graphs, *case.split(), variables=each) for each in (STOCK, variables)]
    stock, ours = (np.array(re.findall(r"value (.*)", log), float) for log in logs)
    assert len(ours) == len(stock) > 0, logs[1]
    assert abs(ours - stock).max() < bound * abs(stock).max()
    return logs[1]


def test_an_abort_callback_stops_a_graph(graphs, rounded):
    """Programs that embed llama.cpp cancel a long prefill so. The next graph runs to its end."""
    log = execute(graphs, "abort", variables=rounded)
    assert_ran(log, "linear")
    for output in (execute(graphs, "abort"), log):
        assert "status 1 after 2 products\nstatus 0 after 8 products" in output


def test_an_eval_callback_reads_its_nodes_input(graphs, exact):
    """As llama-imatrix does, but for one product alone. The other MLP stays fused."""
    assert_ran(compared(graphs, "callback", exact), "linear", "MLP")


def test_streams_that_share_caches(graphs, exact):
    assert left_in(compared(graphs, "caches", exact)) == {"FLASH_ATTN_EXT"}


@pytest.mark.parametrize(
    "masks",
    [
        "789,890,901,012,123,234",  # The cache wraps around.
        "01,12,23,456,567,678",  # Two windows
        "01,12,123,1234,5,56",  # A token sees more than the window.
        "0,01,012,023,234,345",  # A key leaves out of turn.
        "012345678,123456789,234567890,345678901,456789012,567890123",  # Keys come back.
        "01,12,23,34,45,56/012,123,234,345,456,567/0,01,012,0123,01234,012345",
    ],
)
def test_unusual_windows(graphs, exact, masks):
    assert_ran(compared(graphs, f"masks {masks}", exact), "attention")


def test_large_results_are_fetched_whole(graphs, exact):
    assert "runs the CPU's graphs" in compared(graphs, "fetch", exact)


def test_a_node_inside_a_group_keeps_its_memory(graphs, exact):
    assert_ran(compared(graphs, "between", exact), "MLP")


@pytest.mark.parametrize(
    ("variant", "rule"),
    [
        ("usual", "attention layer"),
        ("given", "attention layer"),
        ("queries_as_gate", "attention layer"),
        ("keys_as_values", "attention"),
        ("epsilons", "attention"),
        ("reshaped", "attention"),
    ],
)
def test_unusual_attention_layers(graphs, exact, variant, rule):
    """RoPE must not overwrite what another node reads. ggml sums the values in float16."""
    assert_ran(compared(graphs, f"layer {variant}", exact, bound=3e-3), rule)
