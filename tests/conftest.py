import gc
import itertools
import sys
import zlib

import pytest

import tilewright as tw
from reference.isas import EMULATED, NATIVE, can_run, capabilities
from tests.support import gpu_context

sys.modules["fla"] = None  # Or transformers would hand CPU tensors to its Triton kernels.


def pytest_addoption(parser):
    parser.addoption(
        "--all-models", action="store_true", help="sweep every causal LM, not a sample"
    )
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="run one in N of each test's cases"
    )
    parser.addoption(
        "--generic-one-in", type=int, default=1, metavar="N", help="the same for each generic ISA"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The installs take longest, so they go first. --one-in samples each test's cases by a hash of
    their names, and keeps at least one. Cases on an ISA that cannot run here are sampled apart, so
    that they take no other's place."""
    items.sort(key=lambda item: item.path.name != "test_install.py")

    def test_of(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        isas = [params[name] for name in ("isa", "rounding", "backend") if name in params]
        return item.nodeid.partition("[")[0], all(map(can_run, isas))

    def sample(some, one_in):
        if one_in > 1:
            hashed = sorted(
                some, key=lambda item: (test_of(item), zlib.crc32(item.nodeid.encode()))
            )
            groups = itertools.groupby(hashed, test_of)
            left = {item for _, cases in groups for i, item in enumerate(cases) if i % one_in}
            config.hook.pytest_deselected(items=[*left])
            items[:] = [item for item in items if item not in left]

    sample(items, config.getoption("one_in"))
    for isa in "portable", "amx-emulated", "avx512bf16-emulated", "avx512-emulated":
        sample([item for item in items if isa in item.name], config.getoption("generic_one_in"))


def pytest_collection_finish():
    """Or each garbage collection would walk the suite's cases and all of torch."""
    gc.freeze()


def pytest_report_header():
    info = tw.default_context().info
    return f"tilewright: {', '.join(info.available_isas)}; built with {', '.join(info.built_with)}"


def _runnable(name):
    if not can_run(name):
        pytest.skip(f"{name} cannot run on this machine or is not in this build")
    return name


@pytest.fixture(params=NATIVE + EMULATED, scope="session")
def isa(request):
    return _runnable(request.param)


@pytest.fixture(scope="session")
def context(isa):
    """One per ISA for the whole run, so its scratch holds whatever earlier tests left there."""
    return tw.Context(isa=isa)


@pytest.fixture(
    params=[name for name in NATIVE + EMULATED if capabilities(name).bf16_dot], scope="session"
)
def rounding(request):
    """A context that may round to bfloat16, for each ISA that gains by it."""
    return tw.Context(isa=_runnable(request.param), round_activations="bfloat16")


@pytest.fixture(params=[*NATIVE, *EMULATED, "cuda", "cuda-sm_80", "cuda-sm_120"], scope="session")
def backend(request):
    """Like `context`, for the ops that a GPU has too. Call through `support.on`."""
    if request.param.startswith("cuda"):
        return gpu_context(request.param.partition("-")[2] or None)
    return tw.Context(isa=_runnable(request.param))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where the test's new tensors and models go."""
    if request.param == "cuda":
        gpu_context()
    with pytest.importorskip("torch").device(request.param):
        yield
