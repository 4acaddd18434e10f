"""Each way of installing, used from outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import reference
import tilewright as tw
from reference import isas
from tests.support import ROOT, run

pytestmark = pytest.mark.toolchain
CC = os.environ.get("CC", "cc")
CLEAN = {"TILEWRIGHT_LIBRARY": None, "PYTHONPATH": None}
WHEEL_GPUS = "gpus=80" if "cuda" in tw.default_context().info.built_with else "cuda=disabled"
SOME_KERNELS, FEWEST_KERNELS = (
    [f"--config-settings=setup-args=-D{option}" for option in [*options, "werror=true"]]
    for options in ([WHEEL_GPUS, "isas=[]"], ["cuda=disabled", "isas=[]"])
)

SMALLEST_CALL = """
import numpy as np, tilewright as tw
one = np.ones((1, 1, 1), np.float32)
print(tw.__file__, tw.gdn_prefill(one, one, one, 0 * one[0], one[0] / 2, 2 * one[None]).item())
"""


PRINT_VERSION = """#include <stdio.h>
#include <tilewright/tilewright.h>
int main(void) { puts(tw_version()); }
"""


def c_paths(info):
    rows = dict(line.split(":", 1) for line in info.splitlines())
    return Path(rows["Headers"].strip()), Path(rows["Library"].strip())


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree without what builds have left in it."""
    copy = tmp_path_factory.mktemp("source") / "tilewright"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build*", "__pycache__"))
    return copy


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, **CLEAN)
    return folder / "bin" / "python"


def modules_in(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_pip_install(python, source, tmp_path, way):
    """Kernels take long to compile, so each has the portable ones, and only the wheel a GPU's,
    if the build under test has any."""
    pip, target = (python, "-m", "pip"), source
    if way == "wheel":
        run(*pip, "wheel", *SOME_KERNELS, "--no-deps", "--wheel-dir", tmp_path, source, **CLEAN)
        (target,) = tmp_path.glob("tilewright-*.whl")
    elif way == "git":
        require("git")
        repository = shutil.copytree(source, tmp_path / "repository")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            run("git", *command, cwd=repository)
        target = f"git+file://{repository}"

    run(*pip, "uninstall", "--yes", "tilewright", **CLEAN)
    run(*pip, "install", *FEWEST_KERNELS, target, cwd=tmp_path, **CLEAN)
    location, result = run(python, "-c", SMALLEST_CALL, cwd=tmp_path, **CLEAN).split()
    assert location.startswith(str(python.parent.parent)) and result == "1.5"
    assert modules_in(Path(location).parent) == modules_in(source / "python/tilewright")
    info = run(python, "-m", "tilewright", "info", cwd=tmp_path, **CLEAN)
    assert "ISA:" in info and "cannot load" not in info
    shown = run(*pip, "show", "--files", "tilewright", **CLEAN).replace("ml-dtypes", "ml_dtypes")
    assert "Requires: ml_dtypes, numpy\n" in shown and "py.typed" in shown

    headers, library = c_paths(info)
    assert headers.is_relative_to(python.parent.parent)
    plugin, own = (root / "plugins/llama_cpp" for root in (headers.parent, source))
    assert set(os.listdir(plugin)) == set(os.listdir(own)) - {"meson.build"}
    (tmp_path / "main.c").write_text(PRINT_VERSION)
    flags = f"-I{headers}", f"-L{library.parent}", f"-Wl,-rpath,{library.parent}", "-ltilewright"
    run(CC, "main.c", *flags, cwd=tmp_path)
    assert run(tmp_path / "a.out") == f"{tw.__version__}\n"


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    """A plain Meson build without hwloc and oneDNN, and the prefix that it is installed in."""
    require("meson")
    # A build folder inside the source has the commands of the other builds, which ccache shares.
    source = shutil.copytree(source, tmp_path_factory.mktemp("meson") / "tilewright")
    build, prefix = source / "build", tmp_path_factory.mktemp("prefix")
    options = [
        f"--prefix={prefix}",
        "--libdir=lib",
        "-Dhwloc=disabled",
        "-Donednn=disabled",
        "-Dcuda=disabled",
        "-Disas=[]",
        "-Dwerror=true",
    ]
    run("meson", "setup", build, source, *options)
    run("meson", "install", "-C", build)
    return build, prefix


def test_python_on_a_plain_build_without_hwloc(installed, tmp_path):
    there = {"cwd": tmp_path, "TILEWRIGHT_LIBRARY": installed[0], "PYTHONPATH": ROOT / "python"}
    assert run(sys.executable, "-c", SMALLEST_CALL, **there).split()[1] == "1.5"
    info = run(sys.executable, "-m", "tilewright", "info", **there)
    assert "Built without: hwloc" in info and "built without CUDA" in info
    assert c_paths(info) == (ROOT / "include", installed[0] / "libtilewright.so")
    assert "no avx2: this build has no kernels for it" in info
    with pytest.raises(AssertionError, match=r"pin_threads: .* without hwloc"):
        run(sys.executable, "-c", "import tilewright as t; t.Context(pin_threads=True)", **there)


def test_a_build_without_onednn_says_so(installed, tmp_path):
    there = {"cwd": tmp_path, "TILEWRIGHT_LIBRARY": installed[0], "PYTHONPATH": ROOT / "python"}
    code = """import numpy as np, tilewright as tw
x = np.ones((512, 512), np.float32)
assert (tw.linear(x, tw.Weights(x)) == 512).all()
tw.linear(x, tw.Weights(x), kernel="library")"""
    with pytest.raises(AssertionError, match=r"UnsupportedError: kernel: oneDNN .* built without"):
        run(sys.executable, "-c", code, **there)


def test_onednn_2_is_rejected(source, tmp_path):
    require("meson")
    header = tmp_path / "include" / "oneapi" / "dnnl" / "dnnl.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "enum { DNNL_VERSION_MAJOR = 2, DNNL_RUNTIME_OMP = 2, DNNL_CPU_RUNTIME = 2 };"
    )
    options = f"-Donednn_prefix={tmp_path}", "-Dcuda=disabled"
    with pytest.raises(AssertionError, match=r"no oneDNN of version 3|needs gcc"):
        run("meson", "setup", tmp_path / "build", source, *options)


@pytest.fixture(scope="module")
def configure(source, tmp_path_factory):
    """Runs `meson setup` where nvidia-smi prints `listed`, or fails as it does with no driver.
    Returns the summary's line on GPUs, and the code that nvcc would be asked for."""
    require("meson", "nvcc")
    build, tools = tmp_path_factory.mktemp("gpus"), tmp_path_factory.mktemp("tools")

    def configure(listed, *options):
        script = f"printf '{listed}\\n'" if listed else "echo 'No driver 580.1'; exit 9"
        (tools / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tools / "nvidia-smi").chmod(0o755)
        command = "meson", "setup", "--reconfigure", build, source, "-Dcuda=auto", *options
        text = run(*command, PATH=f"{tools}:{os.environ['PATH']}")
        codes = re.findall(r",code=(\w+)", (build / "compile_commands.json").read_text())
        return re.search(r"GPU *: (.*)", text)[1], set(codes)

    return configure


def test_which_gpus_are_built(configure):
    summary, codes = configure(None)
    assert {"sm_80", "sm_90a", "compute_90"} <= codes and "-Dgpus=native" in summary

    for listed, expected in {
        "9.0\\n9.0": {"sm_90a"},
        "8.9\\n7.5\\n9.0": {"sm_80", "sm_90a"},
        "13.0": {"compute_90"},
        "7.5": set(),
        None: set(),
    }.items():
        summary, codes = configure(listed, "-Dgpus=native")
        assert codes == expected and all(code in summary for code in expected or ["none"])

    with pytest.raises(AssertionError, match="nvidia-smi lists no GPU"):
        configure(None, "-Dgpus=native", "-Dcuda=enabled")


def example_output():
    """What examples/prefill.c should print. Its decay makes all but the last tokens negligible."""
    seeds = 3 * (
        np.arange(3072, 4096, dtype=np.uint32)[:, None] * 4096 + np.arange(128, dtype="u4")
    )
    v, q, k = (
        ((s * s * np.uint32(2654435761)) >> 24) / 64 - 2 for s in (seeds, seeds + 1, seeds + 2)
    )
    gate, state = np.ones((len(seeds), 1)), np.zeros((1, 1, 128, 128))
    rows = (x[:, None] for x in (q, k, v))
    return reference.gdn_prefill(*rows, -0.02 * gate, gate / 2, state, l2norm=True)[0][-1, 0, :8]


@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_c_example(installed, tmp_path, linkage):
    require("pkg-config")
    lib = installed[1] / "lib"
    query = ["--cflags", "--libs", "tilewright"] + ["--static"] * (linkage == "static")
    flags = run("pkg-config", *query, PKG_CONFIG_PATH=lib / "pkgconfig").split()
    if linkage == "static":
        flags[flags.index("-ltilewright")] = "-l:libtilewright.a"
    strict = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    run(CC, *strict, ROOT / "examples" / "prefill.c", *flags, "-o", tmp_path / "prefill")
    text = run(tmp_path / "prefill", LD_LIBRARY_PATH=lib if linkage == "shared" else None)
    printed = np.array(text.splitlines()[1:], float)
    assert reference.relative_error(printed, example_output()) < 1e-2


CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.19)
project(user C)
foreach(version ${refused})
  find_package(tilewright ${version} CONFIG QUIET)
  if(tilewright_FOUND)
    message(FATAL_ERROR "${tilewright_VERSION} was accepted for ${version}")
  endif()
endforeach()
foreach(version ${accepted})
  find_package(tilewright ${version} CONFIG REQUIRED)
endforeach()
find_package(tilewright ${exact} EXACT CONFIG REQUIRED)
find_package(tilewright CONFIG REQUIRED)
add_executable(main main.c)
target_link_libraries(main tilewright::tilewright)
"""


def test_cmake_finds_a_moved_installation(installed, tmp_path):
    require("cmake")
    version = tw.__version__
    major, minor, _ = map(int, version.split("."))
    later = f"{major}.{minor + 1}"
    settings = {
        "CMAKE_PREFIX_PATH": tmp_path / "moved prefix",
        "refused": f"{later};{major + 1};{major}...<{version}",
        "accepted": f"{major};{major}.{minor};{major}...<{later};{major}...{version}",
        "exact": version,
    }
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    (tmp_path / "main.c").write_text(PRINT_VERSION)
    moved = installed[1].rename(settings["CMAKE_PREFIX_PATH"])
    try:
        run("cmake", "-B", "build", *(f"-D{k}={v}" for k, v in settings.items()), cwd=tmp_path)
        run("cmake", "--build", "build", cwd=tmp_path)
        assert run(tmp_path / "build" / "main", LD_LIBRARY_PATH=None) == f"{version}\n"
    finally:
        moved.rename(installed[1])


def test_the_serving_example(installed, tmp_path):
    """It checks itself, on threads of its own."""
    prefix = installed[1]
    flags = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{prefix}/include"]
    libraries = [f"-L{prefix}/lib", "-ltilewright", "-pthread"]
    run(CC, *flags, ROOT / "examples" / "serve.c", *libraries, "-o", tmp_path / "serve")
    assert "12 requests" in run(tmp_path / "serve", LD_LIBRARY_PATH=prefix / "lib")


def test_headers_work_from_cpp(installed, tmp_path):
    require("c++")
    prefix = installed[1]
    main = tmp_path / "main.cpp"
    main.write_text("#include <tilewright/tilewright.h>\nint main() { return !*tw_version(); }\n")
    flags = ["-Wall", "-pedantic", "-Werror", f"-I{prefix}/include", f"-L{prefix}/lib"]
    run("c++", main, *flags, "-ltilewright", "-o", tmp_path / "main")
    run(tmp_path / "main", LD_LIBRARY_PATH=prefix / "lib")


def test_only_the_public_functions_are_exported(installed):
    require("nm")
    prefix = installed[1]
    headers = "".join(path.read_text() for path in (prefix / "include" / "tilewright").iterdir())
    declared = {
        line.split("(")[0].split()[-1].lstrip("*")
        for line in headers.splitlines()
        if line.startswith("TW_API")
    }
    listing = run("nm", "-D", "--defined-only", prefix / "lib" / "libtilewright.so.0")
    assert {line.split()[-1] for line in listing.splitlines()} == declared


def test_native_isas_are_those_that_can_run(source, tmp_path):
    require("meson")
    text = run("meson", "setup", tmp_path, source, "-Dcuda=disabled", "-Disas=native")
    flags = Path("/proc/cpuinfo").read_text().split()
    listed = {name for name in isas.NATIVE if isas.capabilities(name).cpu_flag in [None, *flags]}
    built = set(re.search(r"CPU *: (.*);", text)[1].split(", "))
    assert set(filter(isas.can_run, isas.NATIVE)) <= built <= listed
