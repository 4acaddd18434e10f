"""That the benchmark runs and adds up. Nothing here asserts a speed."""

import json
import sys
from importlib.util import find_spec

import pytest

from bench.harness import OURS, Contender, Result, race

from .support import built, run


def test_speedup_is_the_median_of_ratios_within_rounds():
    seconds = {OURS: [1, 10, 2, 4, 1], "peer": [2, 30, 8, 20, 6]}
    assert Result("op", "case", "avx2", 1, 1, 1, seconds).speedup("peer") == (3, 4, 5)


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_wrong_contender_is_not_timed(error):
    with pytest.raises(RuntimeError, match="peer is wrong"):
        race([Contender("peer", pytest.fail, error)], rounds=2, bound=0.1)


@pytest.mark.toolchain
def test_json_table_and_chart(tmp_path):
    built("bench/libceilings.so")
    bench, record = (sys.executable, "-m", "bench"), tmp_path / "record.json"
    table = run(*bench, "--only", "2/4 T=64", "--threads", 1, "--rounds", 2, "--json", record)
    (result,) = json.loads(record.read_text())["results"]
    assert "| 2/4 T=64 " in table and run(*bench, "--load", record) == table
    assert all(len(seconds) == 2 for seconds in result["seconds"].values())

    if not all(map(find_spec, ["onnxruntime", "transformers", "matplotlib"])):
        pytest.skip("the peers and the chart need `make peers`")
    assert set(result["seconds"]) == {OURS, "onnxruntime", "transformers"}
    run(*bench, "--load", record, "--chart", tmp_path / "chart.svg")
    assert "times as fast as onnxruntime" in (tmp_path / "chart.svg").read_text()
