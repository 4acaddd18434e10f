"""What tests and benchmarks may know about each CPU ISA. They ask for a capability here, and ask
the library whether the ISA can run. tests/system/test_isas.py holds this table to the build."""

from dataclasses import dataclass

import tilewright as tw


@dataclass(frozen=True)
class Isa:
    """The capabilities are the flags that cpu/simd/simd.h describes."""

    bf16_dot: bool = False  # GEMMs may round their operands to bfloat16.
    matrix_unit: bool = False
    int16_dot: bool = False  # It has VNNI.
    int16_gemm: bool = False  # GEMMs on GGUF weights may round their operands to int16.
    float32: str | None = None  # The ISA whose kernels it uses for float32, if not its own.
    cpu_flag: str | None = None  # What /proc/cpuinfo shows where it can run.
    may_be_slower: bool = False  # On some CPUs that have it, it is not the default.
    has_twin: bool = False  # -Demulation adds NAME-emulated.


# Best first.
_TABLE = {
    "amx": Isa(
        bf16_dot=True,
        int16_dot=True,
        matrix_unit=True,
        float32="avx512",
        cpu_flag="amx_bf16",
        has_twin=True,
    ),
    "avx512bf16": Isa(
        bf16_dot=True,
        int16_dot=True,
        float32="avx512",
        cpu_flag="avx512_bf16",
        may_be_slower=True,
        has_twin=True,
    ),
    "avx512": Isa(cpu_flag="avx512vl", has_twin=True),
    "avxvnni": Isa(int16_dot=True, int16_gemm=True, cpu_flag="avx_vnni"),
    "avx2": Isa(int16_gemm=True, cpu_flag="avx2"),
    "portable": Isa(),
}

NATIVE = list(_TABLE)
EMULATED = [f"{name}-emulated" for name, isa in _TABLE.items() if isa.has_twin]


def capabilities(name: str) -> Isa:
    """An emulated ISA has its native twin's. A GPU, such as "sm_90", has none of the CPU's."""
    return Isa() if name.startswith("sm_") else _TABLE[name.removesuffix("-emulated")]


def rounds_to_bf16(name: str) -> bool:
    """Whether the GEMMs of this ISA or GPU may round their operands to bfloat16."""
    return name.startswith("sm_") or capabilities(name).bf16_dot


def can_run(name: str) -> bool:
    """Whether the library has this ISA's kernels, and the machine its instructions."""
    return name in tw.default_context().info.available_isas
