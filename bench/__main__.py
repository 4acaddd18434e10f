"""Times Tilewright beside its peers and the machine's ceilings."""

import argparse
import dataclasses
import json
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import tilewright as tw

from . import gdn_layer, gdn_prefill, moe, report, softmax
from .harness import Result, Settings, progress, reuse_heap

# Each module has PEERS, DEVICES, results(settings) and figures(settings).
OPS = {"gdn_prefill": gdn_prefill, "gdn_layer": gdn_layer, "softmax": softmax, "moe": moe}
PEER_PACKAGES = {
    "sglang": ["torch"],
    "onnxruntime": ["onnxruntime", "onnx"],
    "transformers": ["transformers", "torch"],
    "torch": ["torch"],
    "grouped_mm": ["torch"],
    "sglang_triton": ["sglang", "triton", "torch"],
}


def parse_arguments() -> argparse.Namespace:
    info = tw.default_context().info
    native = [isa for isa in info.available_isas if not isa.endswith("-emulated")]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--op", choices=list(OPS), default="gdn_prefill")
    add("--devices", nargs="+", choices=["cpu", "cuda"], help="default: the op's first")
    add("--isa", nargs="+", choices=native, default=[info.isa])
    add("--threads", nargs="+", type=int, default=sorted({1, info.threads}))
    add("--peers", nargs="*", choices=list(PEER_PACKAGES), help="default: those installed")
    add("--sglang", type=Path, help="a library that registers torch.ops.sgl_kernel")
    add("--only", nargs="+", default=[], metavar="TEXT", help="cases that contain any of these")
    add("--rounds", type=int, default=9)
    add("--json", type=Path, help="write every timing here")
    add("--load", type=Path, help="report on this JSON file instead of measuring")
    add("--chart", type=Path, help="draw the speed-up over the first peer, as SVG or PNG")
    add("--title", help="of the chart")
    arguments = parser.parse_args()

    missing = {
        peer: [name for name in names if not find_spec(name)]
        for peer, names in PEER_PACKAGES.items()
    }
    if not arguments.sglang:
        missing["sglang"].append("--sglang")
    elif not arguments.sglang.is_file():
        parser.error(f"--sglang: {arguments.sglang} is not a file")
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
        arguments.peers = [peer for peer, needs in missing.items() if not needs]
    devices = OPS[arguments.op].DEVICES
    arguments.devices = arguments.devices or devices[:1]
    if not set(arguments.devices) <= set(devices):
        parser.error(f"{arguments.op} is measured on {devices[0]} only")
    if arguments.op != "gdn_prefill" and not arguments.load and not find_spec("torch"):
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


def measure(op: ModuleType, settings: Settings) -> dict[str, Any]:
    reuse_heap()
    packages = {name for peer in settings.peers for name in PEER_PACKAGES[peer]}
    record: dict[str, Any] = {
        "processor": processor(),
        "versions": {"tilewright": tw.__version__} | {name: version(name) for name in packages},
        "figures": {},
        "results": [],
    }
    for result in op.results(settings):
        progress("  ".join([result.op, *report.cells(result, settings.peers)]))
        record["results"].append(dataclasses.asdict(result))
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
    )
    if arguments.load:
        record = json.loads(arguments.load.read_text())
    else:
        if "sglang" in arguments.peers:
            import torch

            torch.ops.load_library(str(arguments.sglang))
        record = measure(OPS[arguments.op], settings)
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=1))

    results = [Result(**fields) for fields in record["results"] if settings.wants(fields["case"])]
    print(record["processor"], end="\n\n")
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
