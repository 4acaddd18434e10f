"""The CUDA backend on part of a GPU, from PTX, beside a cuBLASLt that refuses, and mismatched."""

import ctypes
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16

import reference
import tilewright as tw
from tests.gemm.support import assert_within, check_glu, gemm_and_bound, matrix, tokens
from tests.gemm.test_linear_gpu import choice
from tests.rowwise import test_softmax
from tests.support import BUILD, ROOT, gpu_context, needs, run, run_python
from tests.system.cuda_driver import DriverArray, green_stream


def in_new_process(call, **variables):
    return run_python(f"from tests.system.test_cuda_platforms import *; {call}", **variables)


def check_ops_with_clusters(gpu):
    for columns in 20000, 131072, 250000:
        for log in False, True:
            test_softmax.check(gpu, test_softmax.logits(3, columns), log=log)
    for format, count, rows in ("bf16", 250, 11600), ("mxfp4", 512, 1024):
        pair = (matrix(format, rows, 256, seed) for seed in range(2))
        check_glu(
            gpu, tokens(count, 256), *pair, out=np.zeros((count, rows), bfloat16), kernel="tiles"
        )


def run_on_parts_of_the_gpu():
    import torch

    gpu = tw.Context("cuda")
    check_ops_with_clusters(gpu)
    for multiprocessors in 8, 2:
        with torch.cuda.stream(torch.cuda.ExternalStream(green_stream(multiprocessors))):
            check_ops_with_clusters(gpu)


def test_clusters_fit_a_part_of_the_gpu():
    if int(gpu_context().info.isa[3:]) < 90:
        pytest.skip("this GPU has no clusters")
    in_new_process("run_on_parts_of_the_gpu()")


def run_from_ptx():
    """torch has no PTX for this GPU, so it may only copy."""
    try:
        gpu = tw.Context("cuda")
    except tw.UnsupportedError as problem:
        print(problem)
        return
    x, gate = tokens(512, 256), matrix("bf16", 64, 256)
    assert "mma.sync" in choice(gpu, x, gate, gate, kernel="tiles").reason
    check_ops_with_clusters(gpu)


def test_kernels_are_chosen_for_the_ptx_that_runs(tmp_path):
    gpu_context()
    refusal = in_new_process("run_from_ptx()", CUDA_FORCE_PTX_JIT=1, CUDA_CACHE_PATH=tmp_path)
    if refusal:
        assert refusal.startswith("device: this build has no code for sm_")
        pytest.skip("this build has no PTX for this GPU")


NO_ALGORITHMS = """
int asked, status;
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    asked++;
    *found = 0;
    return status;
}
const char *cublasLtGetStatusString(void) { return "not supported"; }
int cublasLtMatmul(void) { return 13; }
"""
OTHER_FUNCTIONS = """Create MatmulDescInit_internal MatmulDescSetAttribute MatrixLayoutInit_internal
MatmulPreferenceInit_internal MatmulPreferenceSetAttribute"""


def multiply_without_algorithms(*paths):
    """A library that is already loaded is found again by its soname."""
    stand_ins, gpu, not_supported = [*map(ctypes.CDLL, paths)], tw.Context("cuda"), 15
    for status, format in (0, "bf16"), (not_supported, "bf16"), (0, "fp32"):
        for library in stand_ins:
            ctypes.c_int.in_dll(library, "status").value = status
        stored = matrix(format, 48, 256)
        x, weights = tokens(4200, 256, stored.data.dtype), stored.placed(DriverArray).weights()
        out = DriverArray(np.zeros((4200, 48), np.float32))
        with pytest.raises(tw.UnsupportedError, match=r"^kernel: cuBLASLt .* no algorithm"):
            tw.linear(DriverArray(x), weights, out=out, kernel="library", context=gpu)
        assert not out.fetch().any()
        call = tw.linear.bind(DriverArray(x), weights, out=out, context=gpu)
        assert tw.explain(call).kernel != "library"
        right = gemm_and_bound(reference.wide(x), stored.values(), ((), ()))
        assert_within(call().fetch(), *right)
    assert sum(ctypes.c_int.in_dll(library, "asked").value for library in stand_ins) == 9

    stored = [matrix(format, 48, 256) for format in ("q8_0", "bf16")]
    x, weights = tokens(300, 256), [one.placed(DriverArray).weights() for one in stored]
    outs = [DriverArray(np.zeros((300, 48), np.float32)) for _ in stored]
    tw.multi_linear(DriverArray(x), weights, out=outs, context=gpu)
    for out, own in zip(outs, weights, strict=True):
        alone = DriverArray(np.zeros((300, 48), np.float32))
        tw.linear(DriverArray(x), own, out=alone, context=gpu)
        assert out.fetch().any() and (out.fetch() == alone.fetch()).all()


def test_our_kernels_take_what_cublaslt_has_no_algorithm_for(tmp_path):
    gpu_context()
    others = "".join(
        f"int cublasLt{name}(void) {{ return 0; }}\n" for name in OTHER_FUNCTIONS.split()
    )
    (source := tmp_path / "stand_in.c").write_text(NO_ALGORITHMS + others)
    paths = [tmp_path / f"libcublasLt.so.{major}" for major in (12, 13)]
    for path in paths:
        run("cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path)
    in_new_process(f"multiply_without_algorithms(*{[*map(str, paths)]})")


def fingerprint(root):
    return run("sh", "common/fingerprint.sh", cwd=root).strip()


def test_the_fingerprint_follows_the_sources_wherever_they_lie(tmp_path):
    for folder in "include", "common", "cuda":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    seen = [fingerprint(tmp_path)]
    assert seen == [fingerprint(ROOT)]
    for name in (
        "include/tilewright/moe.h",
        "common/moe/split.h",
        "common/moe/moe.c",
        "cuda/moe/route.cu",
    ):
        with (tmp_path / name).open("a") as file:
            file.write("\n")
        seen.append(fingerprint(tmp_path))
    assert len(set(seen)) == 5


@needs("cuda")
def test_a_module_from_another_build_is_refused(tmp_path):
    """It has the same version."""
    own, module = fingerprint(ROOT).encode(), (BUILD / "libtilewright_cuda.so").read_bytes()
    assert own in module
    (tmp_path / "libtilewright_cuda.so").write_bytes(module.replace(own, own[::-1]))
    shutil.copy(BUILD / "libtilewright.so", tmp_path)
    code = "import pytest, tilewright as tw\n"
    code += "print(pytest.raises(tw.UnsupportedError, tw.Context, 'cuda').value)"
    text = run_python(code, TILEWRIGHT_LIBRARY=tmp_path)
    assert text.startswith("device: libtilewright_cuda.so is from another build")
