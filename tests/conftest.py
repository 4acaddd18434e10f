import functools

import pytest

import tilewright as tw

NATIVE = ["amx", "avx512bf16", "avx512", "avx2", "portable"]
EMULATED = ["amx-emulated", "avx512bf16-emulated", "avx512-emulated"]


def pytest_report_header():
    info = tw.default_context().info
    return f"tilewright: {', '.join(info.available_isas)}; built with {', '.join(info.built_with)}"


@functools.cache
def _available():
    return tw.default_context().info.available_isas


@pytest.fixture(params=NATIVE + EMULATED, scope="session")
def isa(request):
    if request.param not in _available():
        pytest.skip(f"{request.param} cannot run on this machine or is not in this build")
    return request.param


@pytest.fixture(scope="session")
def context(isa):
    """One per ISA for the whole run, so its scratch holds whatever earlier tests left there."""
    return tw.Context(isa=isa)
