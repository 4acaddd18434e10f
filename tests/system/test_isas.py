"""Holds each ISA's SIMD operations to their generic forms, and reference/isas.py to the build."""

import re

import pytest

import tilewright as tw
from reference.isas import EMULATED, NATIVE, can_run, capabilities
from tests.support import ROOT, built, run

# The functions of cpu/simd/generic/ that only serve those headers.
HELPERS = {"clamp_to_exponents", "flush_denormals"}
HELPERS |= {"tile_model_check", "tile_model_check_dot", "tile_model_require"}


def generic_operations(headers="*.h"):
    text = "".join(path.read_text() for path in ROOT.glob(f"cpu/simd/generic/{headers}"))
    return set(re.findall(r"^(?:static |TW_INLINE |#define )[^(\n]*?(\w+)\(", text, re.M)) - HELPERS


def is_built(name):
    try:
        tw.Context(isa=name)
    except tw.UnsupportedError as problem:
        return "this build has no kernels for it" not in str(problem)
    except ValueError:
        return False
    return True


def test_simd_operations_agree_with_their_generic_forms(isa):
    checked = set(run(built("tests/simd"), isa, 1, 3000).split())
    own = capabilities(isa)
    headers = ["float32.h", "exponent.h"]
    headers += ["bf16x2.h"] * own.bf16_dot + ["matrix_unit.h"] * own.matrix_unit
    assert checked >= set().union(*map(generic_operations, headers))


def test_the_checker_has_every_operation():
    table = (ROOT / "tests/c/simd_operations.c").read_text().partition("simd_operation table[]")[2]
    rows = re.findall(r'ROW\((\w+)|\{"([\w ]+)"', table)
    assert {name for row in rows for name in " ".join(row).split()} == generic_operations()


def test_the_tests_know_every_isa_of_the_library():
    with pytest.raises(ValueError, match=r"^isa: expected one of ") as refusal:
        tw.Context(isa="")
    names = re.search(r"one of (.*), got", str(refusal.value))[1].split(", ")
    assert names == NATIVE + EMULATED * ("emulation" in tw.default_context().info.built_with)


@pytest.mark.parametrize("name", NATIVE + EMULATED)
def test_the_tests_know_each_isas_capabilities(name):
    if not is_built(name):
        pytest.skip(f"{name} is not in this build")
    flags = dict(flag.split("=") for flag in run(built("tests/simd"), name).split())
    assert flags == {flag: str(int(getattr(capabilities(name), flag))) for flag in flags}


@pytest.mark.parametrize("name", [name for name in NATIVE if capabilities(name).cpu_flag])
def test_an_isa_can_run_if_linux_lists_its_flag(name):
    if not is_built(name):
        pytest.skip(f"{name} is not in this build")
    with open("/proc/cpuinfo") as file:
        found = re.search(r"^(?:flags|Features)\s*:(.*)", file.read(), re.M)
    assert can_run(name) == (capabilities(name).cpu_flag in found[1].split())
