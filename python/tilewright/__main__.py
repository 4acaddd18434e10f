"""The command line: `python -m tilewright info`."""

import argparse
import sys

from . import Context, UnsupportedError, __version__, _library


def describe_gpu() -> str:
    try:
        info = Context("cuda").info
    except UnsupportedError as problem:
        return f"none ({str(problem).removeprefix('device: ')})"
    return f"{info.isa} ({info.isa_reason})"


def print_info() -> None:
    info = Context().info
    topology = f"logical CPUs {info.cpus}, "
    if info.cores is None:
        topology += "cores and NUMA nodes unknown (they need hwloc)"
    else:
        topology += f"physical cores {info.cores}, NUMA nodes {info.numa_nodes}"
    rows = {
        "Tilewright": f"{__version__} ({_library.path})",
        "ISA": f"{info.isa} ({info.isa_reason})",
        "Available": ", ".join(info.available_isas),
        "Threads": f"{info.threads} ({info.threads_reason})",
        "Topology": topology,
        "GPU": describe_gpu(),
        "Built with": ", ".join(info.built_with) or "nothing optional",
        "Built without": ", ".join(info.built_without) or "nothing",
    }
    for label, text in rows.items():
        print(f"{label + ':':15}{text}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tilewright")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the ISA in use and why, the topology and the build")
    parser.parse_args()
    try:
        print_info()
    except (ValueError, RuntimeError) as problem:
        sys.exit(f"tilewright: {problem}")


if __name__ == "__main__":
    main()
