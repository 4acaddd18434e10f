"""The command line: `python -m tilewright` with `info`, `generate` or `llama`."""

import argparse
import contextlib
import io
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from . import Context, UnsupportedError, __version__, _library, _llama
from .context import ROUNDINGS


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
        "Tilewright": __version__,
        "Library": str(_library.path),
        "Headers": str(_library.data_folder / "include"),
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


def number(kind: type, least: float, most: float, expected: str) -> Callable[[str], object]:
    def parse(text: str) -> object:
        with contextlib.suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive = number(int, 1, math.inf, "a whole number above 0")


def gibibytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 2**32:
            return int(float(text) * 2**30)
    raise argparse.ArgumentTypeError(f"expected a number of GiB, such as 7.5, got {text!r}")


def nodes(text: str) -> list[int] | str:
    with contextlib.suppress(ValueError):
        return text if text == "near" else [int(node) for node in text.split(",")]
    raise argparse.ArgumentTypeError(f"expected numbers such as 0,1, or 'near', got {text!r}")


def prompt(text: str) -> str:
    """Python hands over a byte that it cannot decode as a lone surrogate."""
    for letter in text:
        if "\udc80" <= letter <= "\udcff":
            byte, encoding = ord(letter) - 0xDC00, sys.getfilesystemencoding()
            raise argparse.ArgumentTypeError(
                f"has the byte {byte:#x}, which is not {encoding} text"
            )
    return text


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="python -m tilewright")
    commands = whole.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the ISA in use and why, and where the C library is")
    generate = commands.add_parser("generate", help="stream a model's text, and time it")
    add = generate.add_argument
    add("model", help="a GGUF file, a folder, or a name or repo:QUANT on the Hugging Face Hub")
    add("prompt", type=prompt)
    add("--compare", action="store_true", help="then run stock transformers")
    add("--max-new-tokens", type=positive, default=1024, metavar="N", help="default: 1024")
    chat = generate.add_mutually_exclusive_group()
    chat.add_argument("--raw", action="store_true", help="do not apply the chat template")
    chat.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="turn the model's reasoning on or off; default: as its chat template has it",
    )
    add(
        "--temperature",
        type=number(float, 0, 1e30, "a number from 0"),
        metavar="T",
        help="default: 0, which is greedy, or 1 with another sampling option",
    )
    add(
        "--top-k",
        type=number(int, 0, 2**31 - 1, "a whole number from 0"),
        metavar="K",
        help="sample among the K likeliest tokens",
    )
    add(
        "--top-p",
        type=number(float, 1e-30, 1, "a number above 0 and up to 1"),
        metavar="P",
        help="sample among the fewest tokens whose probability reaches P",
    )
    add(
        "--min-p",
        type=number(float, 0, 1, "a number from 0 to 1"),
        metavar="P",
        help="sample among the tokens that are at least P times as likely as the best",
    )
    add(
        "--seed",
        type=number(int, 0, 2**63 - 1, "a whole number from 0"),
        metavar="N",
        help="of the sampling; default: 0",
    )
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the checkpoint's, or with GGUF bfloat16",
    )
    add("--weights", choices=["int8", "q8_0"], help="hold the weights in 8 bits")
    add("--cache-type", choices=["q8_0"], help="hold the keys and values in 8 bits")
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
    add(
        "--round-activations",
        action="append",
        default=[],
        choices=list(ROUNDINGS),
        help="allow a coarser rounding for speed; int8 is what llama.cpp does with GGUF weights",
    )
    llama = commands.add_parser("llama", help="run a llama.cpp program with the plug-in")
    llama.add_argument(
        "--build",
        type=Path,
        metavar="FOLDER",
        help="first build the plug-in against this source folder of llama.cpp",
    )
    llama.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="with its arguments, such as: llama-server -m model.gguf",
    )
    return whole


def run_llama(source: Path | None, command: list[str]) -> None:
    command = command[1:] if command[:1] == ["--"] else command
    if not source and not command:
        raise ValueError("llama needs a program to run, or --build with llama.cpp's source folder")
    if source:
        version = _llama.build(source)
        print(f"Built for ggml {version} in {_llama.build_folder()}", file=sys.stderr)
    if command:
        _llama.run(command)


def run(args: argparse.Namespace) -> None:
    if args.command == "info":
        print_info()
    elif args.command == "llama":
        run_llama(args.build, args.program)
    else:
        from .hf._command._generate import generate

        generate(args)
    print(end="", flush=True)


def main() -> None:
    """Every failure is a message. Under `python -X dev` it is a traceback."""
    args = parser().parse_args()
    try:
        run(args)
    except Exception as problem:
        if sys.flags.dev_mode:
            raise
        if isinstance(problem, BrokenPipeError):  # The reader has had enough, as `head` does.
            sys.exit(128 + signal.SIGPIPE)
        text = str(problem)
        if isinstance(problem, ModuleNotFoundError):
            text += "; install the package with its extra, tilewright[hf]"
        elif not text or not isinstance(problem, ValueError | RuntimeError | OSError | MemoryError):
            text = repr(problem)
        sys.exit(f"tilewright: {text}")


def as_a_process() -> None:
    """`main`, with the signal and the streams set up for a process of its own."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C also ends a kernel or a download.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except SystemExit as stop:
        if stop.code:  # Python would try again to write what the output refused, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        raise


if __name__ == "__main__":
    as_a_process()
