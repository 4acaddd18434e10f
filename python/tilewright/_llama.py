"""Builds the llama.cpp plug-in, and runs llama.cpp's programs with it."""

import mmap
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from . import _library

PLUGIN, LOADER = "libtilewright_llama.so", "libtilewright_llama_loader.so"
# With -O3, compilers vectorise the scan of attention's mask.
_FLAGS = ["-std=c11", "-O3", "-D_GNU_SOURCE", "-shared", "-fPIC", "-fvisibility=hidden"]


def build_folder() -> Path:
    """The plug-in is linked to one copy of the C library, so each copy has a folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    copy = f"{_library.version()}-{zlib.crc32(os.fsencode(_library.path)):08x}"
    return cache / "tilewright" / f"llama_cpp-{copy}"


def _output(failure: str, *command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(failure + done.stderr.strip())
    return done.stdout.strip()


def build(llama_cpp: Path) -> str:
    """Returns ggml's version. An earlier build is replaced only by a complete one."""
    sources = _library.data_folder / "plugins" / "llama_cpp"
    version = _output("", "/bin/sh", sources / "ggml_version.sh", llama_cpp.absolute())
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(compiler[0]):
        raise RuntimeError(f"found no C compiler named {compiler[0]}; install gcc, or set CC")
    loader = sources / "loader.c"
    inputs: dict[str, list[str | Path]] = {
        PLUGIN: [
            f'-DGGML_SOURCE_VERSION="{version}"',
            "-Werror=implicit-function-declaration",
            f"-I{_library.data_folder / 'include'}",
            *(f"-isystem{llama_cpp.absolute() / 'ggml' / part}" for part in ("include", "src")),
            *sorted(set(sources.rglob("*.c")) - {loader}),
            _library.path,
            *("-lm", "-Wl,-z,nodelete", "-Xlinker", f"-rpath={_library.path.parent}"),
        ],
        LOADER: [loader, "-ldl"],
    }
    folder = build_folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as scratch:
        failure = f"the plug-in does not compile against ggml {version} in {llama_cpp}:\n"
        for name, arguments in inputs.items():
            _output(failure, *compiler, *_FLAGS, *arguments, "-o", Path(scratch, name))
        folder.mkdir(exist_ok=True)
        for name in inputs:
            Path(scratch, name).replace(folder / name)
    return version


def _holds_ggml(program: str) -> bool:
    """Whether ggml's registry of backends, which reads this variable, is inside the executable."""
    if not os.access(program, os.R_OK):
        return False
    with open(program, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"GGML_BACKEND_PATH\0") >= 0


def with_plugin(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The variables under which a program loads the plug-in in a folder. LD_PRELOAD cannot hold a
    path with a space."""
    changed = dict(environment)
    for name, value in {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": LOADER}.items():
        changed[name] = ":".join(filter(None, [changed.get(name), value]))
    return changed


def run(command: list[str]) -> NoReturn:
    """Replaces this process with the command."""
    folder, program = build_folder(), shutil.which(command[0])
    if not all((folder / name).is_file() for name in (PLUGIN, LOADER)):
        raise RuntimeError(
            "the plug-in is not built yet; run `python -m tilewright llama --build FOLDER` "
            "with the source folder of your llama.cpp"
        )
    if not program:
        raise RuntimeError(f"found no program named {command[0]}; give its path")
    if _holds_ggml(program):
        raise RuntimeError(
            f"{program} is linked statically, so it cannot load the plug-in; "
            "build llama.cpp with -DBUILD_SHARED_LIBS=ON"
        )
    if set(":;") & set(str(folder)):
        raise RuntimeError(f"no library loads from a path like {folder}; set XDG_CACHE_HOME")
    # The program would inherit what Python and OpenMP have changed.
    os.sched_setaffinity(0, _library.first_affinity)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(program, command, with_plugin(os.environ, folder))
