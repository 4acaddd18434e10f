"""Threads and memory on NUMA nodes. The two sockets are made up, with one real CPU each."""

import ctypes
import os

import numpy as np
import pytest

import tilewright as tw
from tests.support import built, gpu_context, needs, resident_kib, run, run_python
from tilewright._binding._tensor import host_extent

pytestmark = needs("hwloc")
CPUS = sorted(os.sched_getaffinity(0))[:2]


def made_up_machine(tmp_path, gpu_nodes=False):
    """The environment for a machine with a GPU on each socket. With `gpu_nodes` it is like Grace
    Hopper: nodes 2 and 3 are the GPUs' memory, and 4 is held for a partition and has no label."""
    if len(CPUS) < 2 or CPUS[1] > 31:
        pytest.skip("needs two of the first 32 CPUs")

    def tag(kind, index, cpus, nodes, inside="", label=""):
        sets = {"cpuset": cpus, "nodeset": nodes}
        fields = "".join(f' {n}="{s:#x}" complete_{n}="{s:#x}"' for n, s in sets.items())
        return f'<object type="{kind}" os_index="{index}"{fields}{label}>{inside}</object>'

    def socket(n):
        sets = 1 << CPUS[n], 1 << n
        memory, nodes = tag("NUMANode", n, *sets), 1 << n
        if gpu_nodes:
            memory += tag("NUMANode", 2 + n, sets[0], 4 << n, label=' subtype="GPUMemory"')
            nodes |= 4 << n | 16
        cores = tag("Core", n, sets[0], nodes, tag("PU", CPUS[n], sets[0], nodes))
        gpu = f'pci_busid="0000:{n}b:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"'
        return tag("Package", n, sets[0], nodes, f'{memory}{cores}<object type="PCIDev" {gpu}/>')

    cpus = sum(1 << cpu for cpu in CPUS)
    held = tag("NUMANode", 4, cpus, 16) if gpu_nodes else ""
    machine = tag("Machine", 0, cpus, 31 if gpu_nodes else 3, held + socket(0) + socket(1))
    (tmp_path / "machine.xml").write_text(f'<topology version="2.0">{machine}</topology>')
    return {"HWLOC_XMLFILE": tmp_path / "machine.xml"}


@pytest.fixture
def two_sockets(tmp_path):
    return made_up_machine(tmp_path)


@pytest.mark.parametrize("node", [0, 1])
def test_threads_keep_to_their_node(two_sockets, node):
    code = f"""
import os, numpy as np, tilewright as tw
info = tw.Context(nodes=[{node}]).info
before = set(os.listdir("/proc/self/task"))
tw.softmax(np.ones((4096, 256), "f"), context=tw.Context(threads=2, nodes=[{node}]))
(worker,) = set(os.listdir("/proc/self/task")) - before
print(tw.Context().info.nodes, info.nodes, info.threads, info.pin_threads)
print(os.sched_getaffinity(int(worker)))
"""
    expected = [f"(0, 1) ({node},) 1 True", str({CPUS[node]})]
    assert run_python(code, **two_sockets).splitlines() == expected


def test_the_node_nearest_to_a_gpu(two_sockets):
    found = [run(built("tests/system"), "near", f"0000:{n}b:00.0", **two_sockets) for n in range(3)]
    assert found == [f"1 {CPUS[0]}", f"2 {CPUS[1]}", "near: hwloc finds no PCI device 0000:2b:00.0"]


def test_a_gpus_memory_is_chosen_only_by_number(tmp_path):
    machine, system = made_up_machine(tmp_path, gpu_nodes=True), built("tests/system")
    found = [run(system, "near", f"0000:{n}b:00.0", **machine) for n in range(2)]
    assert found == [f"1 {CPUS[0]}", f"2 {CPUS[1]}"]
    assert run(system, "bind", 0, 6, **machine).split()[-1] == "1+6:3i"
    assert run(system, "bind", 8, 6, **machine).strip() == "1+6:8"


@pytest.mark.parametrize(
    ("mask", "calls"), [(2, "1+6:2"), (3, "1+1:1 2+2:2 4+2:1 6+1:2 1+6:3i")], ids=["one", "both"]
)
def test_memory_goes_to_the_nodes(two_sockets, mask, calls):
    """Each call is MiB from + MiB long : node mask."""
    assert run(built("tests/system"), "bind", mask, 6, **two_sockets).strip() == calls


@needs("openmp")
def test_a_programs_rows_go_to_the_nodes_of_their_threads(two_sockets):
    calls = run(built("tests/system"), "place", "pinned", **two_sockets).split()
    linear, glu = ["8+4:1", "12+4:2"], ["16+2:1", "20+2:1", "18+2:2", "22+2:2"]
    halves = (stack + expert for expert in (0, 2) for stack in (32, 36, 40))
    experts = [f"{first + node}+1:{1 << node}" for first in halves for node in (0, 1)]
    assert [call for call in calls if not call.endswith(":3i")] == linear + glu + experts
    refusal = run(built("tests/system"), "place", "unpinned", **two_sockets)
    assert refusal.startswith("program: expected a context with pin_threads")


@needs("openmp")
def test_layers_give_the_same_bits_on_two_nodes(two_sockets):
    code = """
from tests.system.test_program import check_replays, tw
for threads in 2, 3:
    check_replays(tw.Context(threads=threads, pin_threads=True), 10, tw.Context(threads=1))
"""
    run_python(code, **two_sockets)


def test_placing_weights_from_python(two_sockets):
    code = """
import numpy as np, tilewright as tw
x, w = np.ones((1, 512), "f"), tw.Weights(np.ones((512, 512), "f"))
for options in {"nodes": [0]}, {"pin_threads": True}, {}:
    call = tw.linear.bind(x, w, context=tw.Context(**options))
    program = tw.Program([call])
    try:
        program.place_weights()
    except ValueError as cause:
        print(str(cause)[:8])
    program()
    print(call.out.min())
"""
    assert run_python(code, **two_sockets).split() == ["512.0", "512.0", "program:", "512.0"]


def test_binding_real_memory():
    context = tw.Context(nodes=tw.default_context().info.nodes[:1])
    array = np.arange(1 << 24, dtype=np.float32)
    numa = ctypes.CDLL("libhwloc.so.15")
    machine, nodes, policy = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    numa.hwloc_bitmap_alloc.restype = ctypes.c_size_t
    nodes.value = numa.hwloc_bitmap_alloc()
    assert numa.hwloc_topology_init(ctypes.byref(machine)) == numa.hwloc_topology_load(machine) == 0

    def policy_of_array():
        area = map(ctypes.c_size_t, (array.ctypes.data, array.nbytes))
        if numa.hwloc_get_area_membind(machine, *area, nodes, ctypes.byref(policy), 0):
            pytest.skip("this system has no memory policies")
        return policy.value

    before, bind = policy_of_array(), 2
    context.bind_memory(array[::-1])
    assert before != policy_of_array() == bind and array[-1] == len(array) - 1
    numa.hwloc_topology_destroy(machine)


def test_a_mapped_file_is_read_in_so_that_it_can_move(tmp_path):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (5, 14):
        pytest.skip("needs Linux 5.14")
    np.ones(1 << 23, np.uint8).tofile(tmp_path / "weights")
    mapped = np.memmap(tmp_path / "weights", mode="c")
    tw.Context(nodes=tw.default_context().info.nodes[:1]).bind_memory(mapped[5:])
    assert resident_kib(tmp_path / "weights") == 8192


def test_the_extent_of_an_array():
    array = np.zeros((4, 6), np.float32)
    assert host_extent("a", array[::-1, 1:3]) == (array.ctypes.data + 4, 80)
    assert host_extent("a", array[:0])[1] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": [63]}, "node_mask: this process has no NUMA node 63"),
        ({"nodes": [64]}, "nodes: expected some numbers from 0 to 63"),
        ({"nodes": []}, "nodes: expected some"),
        ({"near": "cpu"}, "near: expected a GPU's context"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.Context(**options)


def test_a_gpu_binds_no_memory():
    with pytest.raises(ValueError, match=r"^context: expected a CPU's"):
        gpu_context().bind_memory(np.zeros(1))


def test_threads_near_a_real_gpu():
    gpu_context()
    try:
        info = tw.Context(near="cuda").info
    except tw.UnsupportedError as problem:  # Virtual machines may hide the PCI bus.
        pytest.skip(str(problem))
    assert info.pin_threads and set() < set(info.nodes) <= set(tw.default_context().info.nodes)
