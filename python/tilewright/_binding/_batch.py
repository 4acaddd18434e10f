"""The keywords that map packed sequences to slots, and their place in an argument struct."""

from typing import Literal, TypedDict

from ._op import choice, integer
from ._tensor import Array, indices

TENSORS = ("cu_seqlens", "slots", "has_state", "initial_slots", "accepted", "checkpoints")
Phase = Literal["decode", "prefill"] | None
PHASES = {None: 0, "decode": 1, "prefill": 2}
SCALARS = "q?i"  # These follow TENSORS, which are an op's last tensors.
_PLACES = {name: place for place, name in enumerate(TENSORS)}
_ABSENT = [None] * len(TENSORS)


class Batch(TypedDict, total=False):
    """The keywords that describe a batch of N sequences with T tokens in all, and the slots of
    their states. Index arguments may be arrays or lists. On a GPU, wrong indices are reported
    later; see `Context.check_batches`.

    cu_seqlens: [N + 1], the first token of each sequence, and then the end of the last.
    slots: [N], the slot that gets each sequence's final state. By default 0 to N - 1.
    has_state: [N], false to start a sequence from zero. By default all true.
    initial_slots: [N], the slot that holds each initial state. By default `slots`.
    accepted: [N]. `initial_slots` is then [N, D], and sequence i takes entry accepted[i] - 1.
    checkpoints: [T], a slot for the state just after each token, or -1 for none.
    pad_slot: A sequence with this entry in `slots` has no state and gets zero rows. By default -1.
    phase: Selects a GPU's "decode" or "prefill" kernels. By default it is guessed from T and N.
    """

    cu_seqlens: Array | None
    slots: Array | None
    has_state: Array | None
    initial_slots: Array | None
    accepted: Array | None
    checkpoints: Array | None
    pad_slot: int
    phase: Phase


def add_arrays(arrays: list[Array], batch: Batch) -> tuple[int, Phase]:
    """Appends the batch's arrays to `arrays`, and returns the arguments of `scalars`."""
    start = len(arrays)
    arrays += _ABSENT
    for name, value in batch.items():
        if name in _PLACES:
            arrays[start + _PLACES[name]] = indices(name, value, arrays[0])
        elif name not in ("pad_slot", "phase"):
            raise TypeError(f"{name}: is not an argument of this op")
    return batch.get("pad_slot", -1), batch.get("phase")


def scalars(pad_slot: int, phase: Phase) -> tuple[int, bool, int]:
    return integer("pad_slot", pad_slot, bits=64), True, choice("phase", phase, PHASES)
