"""Drives the test programs that are written in C."""

import re

import pytest

from reference.isas import can_run
from tests.support import ROOT, built, needs, run

LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=1", "LD_PRELOAD": None}


def test_c_api():
    run(built("tests/api"), **LEAK_CHECK)


def fuzz(test, calls):
    """How many calls of each function were accepted, and how many refused."""
    lines = run(built("tests/fuzz/fuzz"), test, 1, calls, **LEAK_CHECK).splitlines()
    return {name: (int(good), int(bad)) for name, good, bad, _ in map(str.split, lines)}


def test_mutated_calls_of_every_function():
    headers = "".join(path.read_text() for path in ROOT.glob("include/tilewright/*.h"))
    functions = set(re.findall(r"TW_API tw_status (\w+)\(", headers))
    assert set(fuzz("arguments", 6000)) == functions, "list each in tests/fuzz/ops.h"


def test_replays_of_every_op():
    refused = {name for name, (_, count) in fuzz("replays", 2000).items() if count}
    assert refused == {"tw_moe", "tw_program_create", "tw_split_create"}


def test_each_allocation_failing():
    failed = {name for name, (_, refused) in fuzz("allocations", 1000).items() if refused}
    ops = ["gdn_prefill", "gdn_decode", "gdn_layer", "causal_conv1d", "softmax", "attention"]
    ops += ["moe", "linear", "glu", "context_create", "weights_create", "split_create"]
    assert failed >= {f"tw_{op}" for op in ops}


def test_kernels_have_their_own_float_mode():
    run(built("tests/system"), "float-mode")


def test_an_executor_gets_every_job_and_no_thread_is_started():
    run(built("tests/system"), "executor")


def test_a_hosts_threads_keep_their_float_mode_and_tile_configuration():
    run(built("tests/host"))


def test_the_choice_among_a_gpus_kernels():
    run(built("tests/gpu_plan"), **LEAK_CHECK)


def test_listener():
    run(built("tests/system"), "listener", timeout=60)


def test_work_stealing():
    run(built("tests/system"), "work-stealing", timeout=60)


@needs("openmp")
@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {}, 0),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "200000 50000"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "max 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "600000 100000"}, 6),
        ("0::/a", {"b/cpu.max": "100000 100000", "a/cpu.max": "nonsense"}, 0),
        (
            "5:cpuset:/b\n4:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "500000", "cpu/a/cpu.cfs_period_us": "100000"},
            5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
    ],
)
def test_default_threads_follow_the_cgroup_quota(tmp_path, membership, files, quota):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    threads = run(built("tests/system"), "quota", tmp_path, OMP_NUM_THREADS=None)
    assert int(threads) == (quota or 64)


@needs("hwloc")
@pytest.mark.parametrize(
    ("allowed", "cores", "nodes", "places"),
    [
        (range(8), 4, 2, [0, 2, 4, 6, 1, 3, 5, 7]),
        ([4, 5, 7], 2, 1, [4, 7, 5]),
        ([1, 6], 2, 2, [1, 6]),
    ],
)
def test_places_fill_cores_before_their_siblings(allowed, cores, nodes, places):
    machine = "package:2 [numa] core:2 pu:2"
    text = run(built("tests/system"), "places", *allowed, HWLOC_SYNTHETIC=machine)
    assert list(map(int, text.split())) == [cores, nodes, *places]


@pytest.mark.skipif(not can_run("amx"), reason="needs AMX")
def test_the_next_isa_runs_when_the_kernel_refuses_amx():
    text = run(built("tests/system"), "refuse-amx", TILEWRIGHT_ISA=None)
    assert text.startswith("avx512: ") and "no amx: the kernel refused permission" in text


@needs("hwloc")
def test_a_topology_that_hwloc_does_not_know_is_no_failure():
    text = run(built("tests/system"), "places", 9, HWLOC_SYNTHETIC="core:1 pu:1")
    assert text.startswith("0 0")
