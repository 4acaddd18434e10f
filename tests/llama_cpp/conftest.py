import functools

import pytest

from tests.llama_cpp.host import COMMAND, SOURCE, execute, program
from tests.llama_cpp.models import write_model


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """The variables under which the command finds a plug-in that it has built."""
    program("llama-server")
    variables = {"XDG_CACHE_HOME": tmp_path_factory.mktemp("cache with a space")}
    execute(*COMMAND, "--build", SOURCE, variables=variables)
    return variables


@pytest.fixture(scope="session")
def rounded(cache):
    """What the command gives a program, with the log on. This saves starting Python each time."""
    listed = execute(*COMMAND, "printenv", "LD_PRELOAD", "LD_LIBRARY_PATH", variables=cache)
    preload, path = listed.splitlines()
    return {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": path, "TILEWRIGHT_LLAMA_LOG": 1}


@pytest.fixture(scope="session")
def exact(rounded):
    return rounded | {"TILEWRIGHT_LLAMA_ROUND": 0}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Returns the file of a tiny model, given its architecture."""

    @functools.cache
    def written(architecture, format="fp32"):
        path = tmp_path_factory.mktemp("model") / f"{architecture}.gguf"
        return write_model(path, architecture, format)

    return written
