"""The command line: `python -m tilewright info` and `python -m tilewright generate`."""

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


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def gibibytes(text: str) -> int:
    if not 0 <= float(text) < 2**32:
        raise ValueError
    return int(float(text) * 2**30)


def nodes(text: str) -> list[int] | str:
    return text if text == "near" else [int(node) for node in text.split(",")]


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="python -m tilewright")
    commands = whole.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the ISA in use and why, the topology and the build")
    add = commands.add_parser(
        "generate", help="stream a model's greedy text, and time it"
    ).add_argument
    add("model", help="a name on the Hugging Face Hub, a folder or a .gguf file")
    add("prompt")
    add("--compare", action="store_true", help="then run stock transformers")
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="default: 128")
    add("--raw", action="store_true", help="do not apply the chat template")
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the checkpoint's, or with GGUF bfloat16",
    )
    add("--weights", choices=["int8", "q8_0"], help="hold the weights in 8 bits")
    add("--gguf", metavar="FILE", help="take the weights from here, and the rest from the model")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add(
        "--expert-budget",
        type=gibibytes,
        metavar="GIB",
        help="GPU memory for experts; the others run on the CPU",
    )
    add("--threads", type=positive, metavar="N", help="default: the physical cores")
    add(
        "--nodes",
        type=nodes,
        help="NUMA nodes for threads and weights, such as 0,1; or 'near' the GPU",
    )
    return whole


def main() -> None:
    args = parser().parse_args()
    try:
        if args.command == "info":
            print_info()
        else:
            from .hf._generate import generate

            generate(args)
    except ModuleNotFoundError as problem:
        sys.exit(f"tilewright: {problem}; install the package with its extra, tilewright[hf]")
    except (ValueError, RuntimeError, OSError, MemoryError) as problem:
        sys.exit(f"tilewright: {problem}")


if __name__ == "__main__":
    main()
