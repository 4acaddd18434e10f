import sys

import pytest

import tilewright as tw
from reference.isas import EMULATED, NATIVE, can_run, capabilities
from tests.support import gpu_context

sys.modules["fla"] = None  # Or transformers would hand CPU tensors to its Triton kernels.


def pytest_addoption(parser):
    parser.addoption(
        "--all-models", action="store_true", help="sweep every causal LM, not a sample"
    )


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
