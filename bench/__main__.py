"""Times Tilewright beside its peers and the machine's ceilings."""

import argparse
import dataclasses
import json
import os
import re
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import bench.attention.cpu
import bench.attention.gpu
import bench.moe.cpu
import bench.moe.gpu
import tilewright as tw
from bench import loading, model, prompts, report
from bench.attention import exp2
from bench.gemm import driver, glu_gpu, linear
from bench.harness import MODELS, OURS, WINDOWS, Result, Settings, progress, reuse_heap
from bench.moe import split
from bench.peers import ggml, ggml_cuda, llama
from bench.race import models, perplexity, program, server, step
from bench.recurrent import gdn_gpu, gdn_layer, gdn_prefill, rules
from bench.rowwise import softmax
from reference.isas import NATIVE
from tilewright.context import ROUNDINGS

# Each module has PEERS, DEVICES, results(settings) and figures(settings).
OPS = {
    "gdn_prefill": gdn_prefill,
    "gdn_layer": gdn_layer,
    "gdn_gpu": gdn_gpu,
    "rules": rules,
    "softmax": softmax,
    "moe": bench.moe.gpu,
    "linear": linear,
    "moe_cpu": bench.moe.cpu,
    "glu_gpu": glu_gpu,
    "attention": bench.attention.cpu,
    "attention_gpu": bench.attention.gpu,
    "exp2": exp2,
    "model": model,
    "split": split,
    "race": models,
    "server": server,
    "step": step,
    "program": program,
    "perplexity": perplexity,
    "load": loading,
    "prompts": prompts,
}
# These run on one thread only if asked to.
WHOLE_MODELS = {"race", "server", "step", "perplexity", "load", "prompts"}
NEED_TORCH = OPS.keys() - {"gdn_prefill", "linear", "moe_cpu", "program", "server"}
PEER_PACKAGES = {
    "sglang": ["torch"],
    "onnxruntime": ["onnxruntime", "onnx"],
    "transformers": ["transformers", "torch"],
    "torch": ["torch"],
    "fla": ["fla", "torch"],
    "grouped_mm": ["torch"],
    "sglang_triton": ["sglang", "triton", "torch"],
    "cublas": ["torch"],
    "bare": ["torch"],
    "cudnn": ["torch"],
    "flash": ["torch"],
    "ggml": ["gguf"],
    "kt_kernel": ["kt_kernel", "torch"],
    "onednn": [],
    "onednn_packed": [],
    "unfused": ["torch"],
    "separate": [],
    "layers": [],
    "copy_pinned": ["torch"],
    "copy_pageable": ["torch"],
    **{peer: [] for peer in driver.OWN_PEERS},
}
_DISTRIBUTIONS = {"fla": "fla-core"}
PEER_FLAGS = {"sglang": "sglang", "ggml": "ggml", "onednn": "onednn", "onednn_packed": "onednn"}


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def executable(text: str) -> Path:
    if not (Path(text).is_file() and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not an executable file")
    return Path(text)


def named_executable(text: str) -> tuple[str, Path]:
    """Parses [NAME=]FILE. The default name is that of the project's folder."""
    name, path = text.split("=", 1) if re.match(r"[^/=]+=", text) else ("", text)
    folders = (folder.name for folder in Path(path).absolute().parents)
    name = name or next(folder for folder in folders if not re.match("bin$|build", folder))
    return name or "llama-bench", executable(path)


def check_model_arguments(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    for flag, ops in (
        ("llama-bench", ["race"]),
        ("llama-perplexity", ["perplexity"]),
        ("llama-server", ["server"]),
        ("gguf", ["perplexity", "load", "server"]),
    ):
        if getattr(arguments, flag.replace("-", "_")) and arguments.op not in ops:
            parser.error(f"--{flag} needs --op {' or '.join(ops)}")
    plugin, host = arguments.llama_plugin, arguments.llama_bench or arguments.llama_server
    if plugin and not (host and plugin.is_file()):
        parser.error("--llama-plugin needs a file, and --llama-bench or --llama-server")
    if arguments.op == "server" and not (plugin or arguments.load):
        parser.error("--op server needs --llama-server and --llama-plugin")
    if len({OURS, *dict(arguments.llama_bench)}) <= len(arguments.llama_bench):
        parser.error("--llama-bench: give each peer a name of its own, as NAME=FILE")
    if arguments.op == "perplexity" and not (arguments.gguf or arguments.load):
        parser.error("--op perplexity needs --gguf")
    for file in arguments.gguf:
        if not (file.is_file() or (file.is_dir() and arguments.op == "load")):
            parser.error(f"--gguf: {file} is not a file")
    if arguments.models.exists() and not arguments.models.is_dir():
        parser.error(f"--models: {arguments.models} is not a folder")


def parse_arguments() -> argparse.Namespace:
    info = tw.default_context().info
    native = [isa for isa in info.available_isas if isa in NATIVE]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--op", choices=list(OPS), default="gdn_prefill")
    add("--devices", nargs="+", choices=["cpu", "cuda"], help="default: the op's first")
    add("--isa", nargs="+", choices=native, default=[info.isa])
    add("--threads", nargs="+", type=int, help="default: 1 and all, or all for a GGUF file")
    add(
        "--round-activations",
        nargs="+",
        choices=list(ROUNDINGS),
        default=[],
        help="coarser roundings that our CPU contexts allow",
    )
    add(
        "--peers",
        nargs="*",
        choices=list(PEER_PACKAGES),
        help="default: those installed, but for our own forced kernels and repacked weights",
    )
    add("--sglang", type=Path, help="a library that registers torch.ops.sgl_kernel")
    add(
        "--ggml",
        type=Path,
        metavar="DIR",
        help=f"a folder with {', '.join(ggml.FILES)} and, for a GPU, {ggml_cuda.FILE}",
    )
    add("--onednn", type=Path, metavar="LIB", help="libdnnl.so of version 3, built with OpenMP")
    add(
        "--llama-bench",
        nargs="+",
        default=[],
        type=named_executable,
        metavar="[NAME=]FILE",
        help="the peers of --op race; batches need llama-batched-bench in the same folder",
    )
    add("--llama-server", type=executable, metavar="FILE", help="the program of --op server")
    add(
        "--llama-plugin",
        type=Path,
        metavar="FILE",
        help="libtilewright_llama.so, for the first llama-bench or the server",
    )
    add("--llama-perplexity", type=executable, metavar="FILE", help="the peer of --op perplexity")
    add(
        "--gguf",
        nargs="+",
        default=[],
        type=Path,
        metavar="FILE",
        help="files for --op perplexity, server and load, which also takes folders of safetensors",
    )
    add(
        "--windows",
        type=int,
        choices=range(2, WINDOWS + 1),
        default=WINDOWS,
        metavar="N",
        help="windows of 512 tokens, for --op perplexity (default: %(default)s)",
    )
    add(
        "--models",
        type=Path,
        default=MODELS,
        metavar="DIR",
        help="where GGUF files of random weights are written and reused (default: %(default)s)",
    )
    add(
        "--only",
        nargs="+",
        default=[],
        type=pattern,
        metavar="REGEX",
        help="cases with a match for any of these, such as 'glu q4_k .* T=(1|512)$'",
    )
    add("--rounds", type=int, default=9)
    add("--json", type=Path, help="write every timing here")
    add("--load", type=Path, help="report on this JSON file instead of measuring")
    add("--chart", type=Path, help="draw the speed-up over the first peer, as SVG or PNG")
    add("--title", help="of the chart")
    arguments = parser.parse_args()
    check_model_arguments(parser, arguments)
    least = info.threads if arguments.op in WHOLE_MODELS else 1
    arguments.threads = arguments.threads or sorted({least, info.threads})

    missing = {
        peer: [name for name in names if not find_spec(name)]
        for peer, names in PEER_PACKAGES.items()
    }
    arguments.libraries = {}
    ggml_files = ggml.FILES + [ggml_cuda.FILE] * (arguments.op in ("glu_gpu", "moe"))
    for peer, flag in PEER_FLAGS.items():
        if not (path := getattr(arguments, flag)):
            missing[peer].append(f"--{flag}")
            continue
        arguments.libraries[flag] = path
        for file in [path / name for name in ggml_files] if flag == "ggml" else [path]:
            if not file.is_file():
                parser.error(f"--{flag}: {file} is not a file")
    for peer, needs in missing.items():
        if peer not in OPS[arguments.op].PEERS:
            needs[:] = ["another --op"]
        if needs and peer in (arguments.peers or []):
            parser.error(f"{peer} needs {' and '.join(needs)}")
        if (
            needs
            and arguments.peers is None
            and not arguments.load
            and peer in OPS[arguments.op].PEERS
        ):
            progress(f"leaving out {peer}, which needs {' and '.join(needs)}")
    if arguments.peers is None:
        arguments.peers = [
            peer for peer, needs in missing.items() if not needs and peer not in driver.OWN_PEERS
        ]
    devices = OPS[arguments.op].DEVICES
    arguments.devices = arguments.devices or devices[:1]
    if not set(arguments.devices) <= set(devices):
        parser.error(f"{arguments.op} is measured on {devices[0]} only")
    if arguments.op in NEED_TORCH and not arguments.load and not find_spec("torch"):
        parser.error(f"the {arguments.op} benchmark needs torch: run `make peers`")
    if arguments.rounds < 2 or min(arguments.threads) < 1:
        parser.error("--rounds must be at least 2, and --threads at least 1")
    for path in filter(None, (arguments.json, arguments.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    return arguments


def processor() -> str:
    text = Path("/proc/cpuinfo").read_text()
    fields = (re.search(rf"^{key}\s*: (.*)", text, re.M) for key in ("model name", "model"))
    return ", model ".join(found[1] for found in fields if found)


def save(record: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(record, indent=1))


def measure(op: ModuleType, settings: Settings, path: Path | None) -> dict[str, Any]:
    """Runs a benchmark. It writes to `path` after each case, so an interrupted run keeps its
    results."""
    reuse_heap()
    packages = {name for peer in settings.peers for name in PEER_PACKAGES[peer]}
    record: dict[str, Any] = {
        "processor": processor(),
        "versions": {"tilewright": tw.__version__}
        | {name: version(_DISTRIBUTIONS.get(name, name)) for name in packages},
        "round_activations": settings.round_activations,
        "figures": {},
        "results": [],
    }
    for result in op.results(settings):
        progress(report.line(result))
        record["results"].append(dataclasses.asdict(result))
        save(record, path)
    for label, value in op.figures(settings):
        progress(f"{label}: {value:.4g}")
        record["figures"][label] = value
    return record


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(
        arguments.isa,
        arguments.threads,
        arguments.peers,
        arguments.rounds,
        arguments.only,
        arguments.devices,
        arguments.libraries,
        llama_benches=dict(arguments.llama_bench),
        llama_plugin=arguments.llama_plugin,
        llama_server=arguments.llama_server,
        llama_perplexity=arguments.llama_perplexity,
        models=arguments.models,
        ggufs=arguments.gguf,
        windows=arguments.windows,
        round_activations=arguments.round_activations,
    )
    if arguments.load:
        record = json.loads(arguments.load.read_text())
    else:
        if "transformers" in arguments.peers:  # It would hand CPU tensors to fla's Triton kernels.
            sys.modules["fla"] = None  # type: ignore[assignment]
        if "sglang" in arguments.peers:
            import torch

            torch.ops.load_library(str(arguments.sglang))
        try:
            record = measure(OPS[arguments.op], settings, arguments.json)
        except llama.PeerError as error:
            raise SystemExit(str(error)) from None
    save(record, arguments.json)

    results = [Result(**fields) for fields in record["results"] if settings.wants(fields["case"])]
    print(record["processor"], end="\n\n")
    if roundings := record.get("round_activations"):
        print(f"Our activations may be rounded to {' or '.join(roundings)}.", end="\n\n")
    if results:
        print(report.table(results), end="\n\n")
    for label, value in record["figures"].items():
        print(f"{label}: {value:.5g}")
    if arguments.chart:
        if not any(len(result.seconds) > 1 for result in results):
            raise SystemExit("--chart: no case was run beside a peer")
        title = arguments.title or f"{results[0].op} on {record['processor']}"
        report.chart(results, title, arguments.chart)


if __name__ == "__main__":
    main()
