"""Building the plug-in, and getting it into llama.cpp's programs."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.llama_cpp.host import (
    COMMAND,
    SOURCE,
    STOCK,
    assert_ran,
    execute,
    own_lines,
    program,
    rules_of,
    score,
)
from tests.support import BUILD, ROOT

pytestmark = pytest.mark.toolchain
HEADERS = "include/ggml include/ggml-backend src/ggml-impl src/ggml-backend-impl src/ggml-common"


def write_version(source, *numbers):
    parts = zip(["MAJOR", "MINOR", "PATCH"], numbers, strict=False)
    lines = (f"set(GGML_VERSION_{part} {number})\n" for part, number in parts)
    (source / "ggml/CMakeLists.txt").write_text("".join(lines))


@pytest.fixture
def hollow(tmp_path):
    """A source folder whose headers are empty."""
    for header in HEADERS.split():
        path = tmp_path / f"source/ggml/{header}.h"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    write_version(tmp_path / "source", 1, 2, 3)
    return tmp_path / "source"


def refusal(cache, *arguments, **variables):
    """The command's message. It must have left the cache's files as they were."""

    def files():
        own = (cache / "tilewright").rglob("*")  # ccache may keep files beside it.
        return {path: path.read_bytes() for path in own if path.is_file()}

    before = files()
    text = execute(*COMMAND, *arguments, variables=variables | {"XDG_CACHE_HOME": cache}, status=1)
    assert files() == before and text.startswith("tilewright: ")
    return text


def test_refusals(tmp_path, hollow):
    cache = tmp_path / "cache"
    assert "needs a program to run, or --build" in refusal(cache)
    assert "not built yet; run `python -m tilewright llama --build" in refusal(cache, "true")
    assert "is not llama.cpp's source folder" in refusal(cache, "--build", tmp_path)
    assert "no C compiler named no-cc" in refusal(cache, "--build", hollow, CC="no-cc")
    write_version(hollow, 1, 2)
    assert "does not give ggml's version" in refusal(cache, "--build", hollow)


def test_a_failed_build_keeps_the_last(cache, hollow):
    folder = cache["XDG_CACHE_HOME"]
    assert "does not compile against ggml 1.2.3" in refusal(folder, "--build", hollow)
    assert "no program named no-server" in refusal(folder, "no-server")


@pytest.mark.parametrize("name", ["llama-cli", "llama-bench"])
def test_the_command_runs_a_program(cache, model, name):
    """It logs one line, unless it is asked for more."""
    options = {
        "llama-cli": [
            "-p",
            "Hello",
            "-n",
            8,
            "-c",
            256,
            "--single-turn",
            "--ignore-eos",
            "--offline",
        ],
        "llama-bench": ["-p", 16, "-n", 8, "-r", 1, "-fa", 1],
    }
    command = *COMMAND, program(name), "-m", model("qwen35"), "-t", 2, *options[name]
    (line,) = own_lines(execute(*command, variables=cache))
    assert "runs the CPU's graphs" in line
    log = execute(*command, variables=cache | {"TILEWRIGHT_LLAMA_LOG": 1})
    assert_ran(log, *rules_of("qwen35"), programs=True)


def test_the_program_inherits_nothing_else(cache):
    """OpenMP pins the thread that loads it, and Python ignores some signals."""
    variables = cache | {"OMP_PROC_BIND": "true", "LD_PRELOAD": "libm.so.6"}
    command = "grep", "-E", "^(Cpus_allowed|SigIgn)", "/proc/self/status"
    assert execute(*COMMAND, *command, variables=variables) == execute(*command)
    assert execute(*COMMAND, "printenv", "LD_PRELOAD", variables=variables).startswith("libm.so.6:")
    imports = execute(sys.executable, "-X", "importtime", *COMMAND[1:], "true", variables=cache)
    assert "tilewright._llama" in imports and "torch" not in imports


@pytest.mark.parametrize("options", [(), ("-ot", "ffn_up=CPU"), ("-cmoe",), ("-ncmoe", 1)], ids=str)
def test_options_that_place_tensors_are_unaffected(cache, model, options):
    """llama.cpp says the same about overrides and about fitting, and has no further warning."""

    def remarks(log):
        pattern = r"(?:tensor blk\S+ .* overridden|warn:|fit params|^[\d.]+ [WE] )[^\d\n]*"
        return [re.sub(r"^[\d.]+", "", line) for line in re.findall(pattern, log, re.M)]

    path, logging = model("qwen35moe"), cache | {"TILEWRIGHT_LLAMA_LOG": 1}
    stock = remarks(score(path, STOCK, "-v", *options).log)
    ours = score(path, logging, "-v", *options, launcher=COMMAND).log
    assert_ran(ours, *rules_of("qwen35moe"))
    assert any("overridden" in line for line in stock) == bool(options)
    assert remarks(re.sub(r"tilewright: .*\n", "", ours)) == stock


def assert_left_alone(path, variables, reason, **options):
    ours = score(path, variables | {"TILEWRIGHT_LLAMA_LOG": 1}, **options)
    (line,) = own_lines(ours.log)
    assert line.startswith(f"leaving llama.cpp as it is, since {reason}")
    assert np.array_equal(ours.logprobs, score(path, STOCK).logprobs)


def test_a_bad_setting(model, rounded):
    variables = rounded | {"TILEWRIGHT_LLAMA_ROUND": "yes"}
    assert_left_alone(model("qwen35", "q4_k"), variables, "TILEWRIGHT_LLAMA_ROUND is neither")


def test_another_version_of_ggml(tmp_path, model, hollow):
    program("llama-perplexity")
    for folder in ("include", "src"):
        for header in Path(SOURCE, "ggml", folder).glob("*.h"):
            shutil.copy(header, hollow / "ggml" / folder)
    variables = {"XDG_CACHE_HOME": tmp_path}
    execute(*COMMAND, "--build", hollow, variables=variables)
    path = model("qwen35", "q4_k")
    assert_left_alone(path, variables, "its ggml has another version", launcher=COMMAND)


def test_a_host_that_lacks_a_function(tmp_path, rounded):
    """The stand-in for llama.cpp has none of ggml's. It comes in with a library that is opened
    privately, as an extension of Python is, and is reached by a tail call."""
    (tmp_path / "llama.c").write_text('int puts(); void llama_backend_init() { puts("ran"); }')
    (tmp_path / "user.c").write_text(
        "void llama_backend_init(); void f() { llama_backend_init(); }"
    )
    shared = "cc", "-O2", "-shared", "-fPIC", "-o"
    execute(*shared, tmp_path / "llama.so", tmp_path / "llama.c")
    execute(*shared, tmp_path / "user.so", tmp_path / "user.c", tmp_path / "llama.so")
    code = f"import ctypes; ctypes.CDLL('{tmp_path}/user.so').f()"
    log = execute(sys.executable, "-c", code, variables=rounded)
    (line,) = own_lines(log)
    assert "does not load into it" in line and "undefined symbol: ggml_" in line and "ran\n" in log


def test_static_linking_is_reported(tmp_path, cache, rounded):
    """The stand-in reads the variable that ggml's registry reads."""
    code = '#include <stdlib.h>\nint main(void) { return !!getenv("GGML_BACKEND_PATH"); }'
    (tmp_path / "main.c").write_text(code)
    server = tmp_path / "llama-server"
    execute("cc", tmp_path / "main.c", "-o", server)
    assert "linked statically" in refusal(cache["XDG_CACHE_HOME"], server)
    (line,) = own_lines(execute(server, variables=rounded))
    assert "linked statically" in line and "-DBUILD_SHARED_LIBS=ON" in line


def test_mesons_build(model):
    """llama-bench also obeys ggml's own variable."""
    bench, folder = program("llama-bench"), BUILD / "plugins/llama_cpp"
    if not (folder / "libtilewright_llama.so").exists():
        pytest.skip("needs a build folder with -Dllama_cpp")
    for name, file in {"LD_PRELOAD": "llama_loader", "GGML_BACKEND_PATH": "llama"}.items():
        variables = {name: folder / f"libtilewright_{file}.so", "TILEWRIGHT_LLAMA_LOG": 1}
        log = execute(
            bench, "-m", model("llama"), "-t", 2, "-p", 0, "-n", 8, "-fa", 1, variables=variables
        )
        assert_ran(log, *rules_of("llama"), programs=True)


def test_meson_refuses_another_folder(tmp_path):
    if not shutil.which("meson"):
        pytest.skip("needs meson")
    options = f"-Dllama_cpp={tmp_path}", "-Dcuda=disabled", "-Disas=[]"
    text = execute("meson", "setup", tmp_path / "build", ROOT, *options, status=1)
    assert "is not llama.cpp's source folder" in text
