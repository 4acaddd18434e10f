"""Keeps a layer's `SplitExperts` in step with its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...context import Context
from ...split import SplitExperts
from ...weights import Experts
from .._calls import DTYPES, Module, Tensor
from .._packed import Packed, handle, owning_handle

SPLIT = "_tilewright_split"
_PASS_TOKENS = 2048  # Each pass reads the host's experts once, and its buffers grow with this.


def experts_of(module: Module, describe: Any = handle) -> Experts:
    gate, down = module.gate_up_proj, module.down_proj
    up = gate.tail if type(gate) is Packed else None
    return Experts(describe(gate), None if up is None else describe(up), describe(down))


def _weights(module: Module) -> tuple[Tensor, Tensor]:
    return module.gate_up_proj, module.down_proj


def _stamps(module: Module) -> list[object]:
    """Identifies the module's weights. The split keeps them alive, so their ids are not reused."""
    stamps: list[object] = []
    for weight in _weights(module):
        stamps += (
            (id(weight.codes),)
            if type(weight) is Packed
            else (id(weight), weight.shape, weight.stride(), weight.storage_offset())
        )
    return stamps


@dataclass(frozen=True)
class Split:
    experts: SplitExperts
    device: Any
    budget: int
    host: Context | None
    stamps: list[object]  # Of the weights that it was made from.


def _is_in_a_checkpoint(weight: Tensor) -> bool:
    """Returns whether the weight lies in a private mapping of a file."""
    address = weight.data_ptr()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def split(module: Module, device: Any, budget: int, host: Context | None) -> Split:
    for weight in _weights(module):  # On torch's heap, writes are noticed at no cost.
        if type(weight) is not Packed and _is_in_a_checkpoint(weight):
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()
    options = {"budget": budget, "host": host, "pass_tokens": _PASS_TOKENS}
    experts = SplitExperts(experts_of(module, owning_handle), str(device), **options)  # type: ignore[arg-type]
    made = module.__dict__[SPLIT] = Split(experts, device, budget, host, _stamps(module))
    return made


def split_of(module: Module) -> Split | None:
    """Returns the module's split. It is made again if the weights have been replaced, and dropped
    if they have left the CPU. `SplitExperts` detects writes to the weights itself."""
    own: Split | None = module.__dict__.get(SPLIT)
    if own is None or (own.stamps == _stamps(module) and not own.experts._handle.moved()):
        return own
    terms = own.device, own.budget, own.host
    del own, module.__dict__[SPLIT]  # The old copies make room for the new.
    if all(weight.is_cpu and weight.dtype in DTYPES for weight in _weights(module)):
        return split(module, *terms)
    return None
