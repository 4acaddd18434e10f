"""Loads the C library and turns its statuses into exceptions."""

import ctypes
import os
import sys
from importlib import resources
from pathlib import Path

FILE_NAME = "libtilewright.so"


class UnsupportedError(ValueError):
    """The call is valid, but exceeds a limit of this build or this machine."""


def _locate() -> Path:
    chosen = os.environ.get("TILEWRIGHT_LIBRARY")
    if not chosen:
        return Path(str(resources.files("tilewright") / FILE_NAME))
    location = Path(chosen).absolute()
    return location / FILE_NAME if location.is_dir() else location


def _is_command() -> bool:
    """Returns whether `python -m tilewright` is running, which imports the package before its
    `main` can catch any error. During that import `sys.argv[0]` is "-m"."""
    return (
        sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __package__
    )


# It holds include/ and plugins/. A wheel has them in the package, and a checkout at its root.
_package = Path(__file__).resolve().parent
data_folder = _package if (_package / "include").is_dir() else _package.parent.parent

# With OMP_PROC_BIND set, loading OpenMP pins this thread.
first_affinity = os.sched_getaffinity(0)
path = _locate()
try:
    library = ctypes.CDLL(str(path))
    library.tw_last_error.restype = ctypes.c_char_p
    library.tw_version.restype = ctypes.c_char_p
    library.tw_context_destroy.restype = None
    library.tw_weights_destroy.restype = None
    library.tw_split_destroy.restype = None
    library.tw_program_destroy.restype = None
    library.tw_program_recorder.restype = ctypes.c_void_p
    library.tw_program_length.restype = ctypes.c_int64
except (OSError, AttributeError) as cause:
    _problem = (
        f"cannot load Tilewright's C library: {cause}. Install the package with pip, "
        "or set TILEWRIGHT_LIBRARY to a Meson build folder."
    )
    if _is_command():
        sys.exit(f"tilewright: {_problem}")
    raise ImportError(_problem) from cause

_EXCEPTIONS = {1: ValueError, 2: UnsupportedError, 3: MemoryError, 4: RuntimeError}


def error(status: int) -> Exception:
    """Returns the exception for the status that this thread's last call returned."""
    return _EXCEPTIONS[status](library.tw_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status:
        raise error(status)


def version() -> str:
    return str(library.tw_version().decode())
