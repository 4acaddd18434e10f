"""Arrays in awkward memory, and child processes."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from reference.mirror import Mirror
from tilewright import _library
from tilewright._binding import _batch

ROOT = Path(__file__).resolve().parent.parent
BUILD = _library.path.parent
JIT_WARNINGS = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


def needs(part):
    present = part in tw.default_context().info.built_with
    return pytest.mark.skipif(not present, reason=f"built without {part}")


def built(name):
    if not (BUILD / name).exists():
        pytest.skip("needs a build folder with -Ddevelopment=true")
    return BUILD / name


def run(*command, cwd=ROOT, timeout=600, **variables):
    """The command's output. A variable of None is unset."""
    env = {
        name: str(value) for name, value in (os.environ | variables).items() if value is not None
    }
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, timeout=timeout, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(code, **variables):
    return run(sys.executable, "-c", code, timeout=180, **variables)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def guarded(array, side):
    """A dense copy whose "start" or "end" touches a page that cannot be read or written."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    for offset in (0, page + inner):
        address = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + inner - array.nbytes
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


def scattered(array, rng, for_torch=False):
    """A copy with permuted, padded, stepped or reversed axes at any byte offset. What lies between
    its elements is 0xff, which is NaN; `untouched_around` checks that it still is.
    torch can describe neither reversed axes nor odd addresses."""
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = rng.choice([1, 1, 1, 1, 2, 1 if for_torch else -1], array.ndim)
    sizes = [array.shape[axis] * abs(steps[axis]) + rng.integers(3) for axis in order]
    offset = rng.integers(64) & (~7 if for_torch else ~0)
    memory = np.full(offset + np.prod(sizes) * array.itemsize + 64, 0xFF, np.uint8)
    whole = np.ndarray(sizes, array.dtype, memory, offset).transpose(np.argsort(order))
    copy = whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, array.shape))]
    copy[...] = array
    return copy


def untouched_around(array):
    """For an array from `scattered`, which this overwrites."""
    array.view(f"i{array.itemsize}")[...] = -1
    return bool((array.base == 0xFF).all())


def gpu_context(isa=None):
    try:
        context = tw.Context("cuda", isa=isa)
    except tw.UnsupportedError as problem:
        pytest.skip(str(problem))
    pytest.importorskip("torch")
    context.check_batches()  # So wrong indices are reported there, whichever test is first.
    return context


def is_gpu(context):
    return context.info.isa.startswith("sm_")


def on(context, op, *args, out, **options):
    """Runs an op on NumPy arrays, wherever the context is. Pass states by name."""
    mirror = Mirror(context)
    written = [*out] if isinstance(out, tuple) else [out]
    written += [options[name] for name in ("state", "conv_state") if name in options]
    for name, value in options.items():
        listed = mirror.on_gpu and name in _batch.TENSORS and isinstance(value, list)
        options[name] = mirror(np.array(value) if listed else value)
    op(*mirror(args), out=mirror(out), context=context, **options)
    for array in written:
        mirror.fetch(array)
    context.check_batches()
    return out


class Exporter:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def spy(monkeypatch, module, name):
    """Returns a list that grows by one with each call of that function of the module."""
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def resident_kib(path):
    """Of this process's mappings of a file."""
    pattern = re.escape(str(path)) + r"\n(?:.*\n)*?Rss: +(\d+)"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def jit_tracer():
    jit = pytest.importorskip("torch").jit
    return jit.trace if hasattr(jit, "trace") else pytest.skip("this torch has no jit.trace")
