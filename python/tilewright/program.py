"""`Program`: bound calls that are recorded once, and replayed with one call of the C library."""

import ctypes
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from ._binding._op import Bound, _autograd, owned_pointer, refuse_tracers
from ._binding._storage import Words, joint_snapshot
from ._binding._streams import current_stream, hand_back
from ._library import check, error, library
from .context import Context, handle_of


class OpTime(NamedTuple):
    """An entry of `Program.profile()`."""

    name: str
    seconds: float


class _OpTime(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("seconds", ctypes.c_double))


def _at_call(number: int, call: Bound, cause: Exception) -> Exception:
    return type(cause)(f"op {number} ({call._name}): {cause}")


def _distinct(arrays: Iterable[Any]) -> list[Any]:
    return [*{id(array): array for array in arrays}.values()]


class Program:
    """A sequence of `op.bind(...)` calls, which `program()` runs in order.

    A replay reads the arrays' current contents, such as lengths, slots, positions and routing, and
    gives the bits of the separate calls. On the CPU it is one parallel region. On a GPU it is a
    CUDA graph, which is launched on torch's current stream.

    `context` defaults to the one that all the calls were bound with. The program keeps its calls'
    arrays and weights alive, and raises ValueError if one of them has been given other memory."""

    def __init__(self, calls: Iterable[Bound], *, context: Context | None = None) -> None:
        self._calls = calls = tuple(calls)
        for call in calls:
            if not isinstance(call, Bound):
                raise TypeError(f"calls: expected results of op.bind, got {type(call).__name__}")
        if context is not None or not calls:
            handle = handle_of(context, None)
        elif len({call._context.value for call in calls}) == 1:
            handle = calls[0]._context
        else:
            raise ValueError("context: expected one, since the calls were bound with several")
        self._check_memory()
        made = ctypes.c_void_p()
        check(library.tw_program_create(handle, ctypes.byref(made)))
        self._handle = owned_pointer(library.tw_program_destroy, made.value, handle)
        self._numbers = self._record()
        self._find_arrays()

    def __len__(self) -> int:
        return len(self._calls)

    def __call__(self) -> None:
        self._replay(library.tw_program_run)

    def __reduce__(self) -> NoReturn:
        raise TypeError("program: holds addresses, so it cannot be copied; bind the calls again")

    def profile(self) -> list[OpTime]:
        """Replays the calls once, and returns the name and the seconds of each. On a GPU it waits
        for them."""
        times = (_OpTime * len(self._numbers))()
        self._replay(library.tw_program_profile, times, ctypes.c_int64(len(times)))
        seconds = [0.0] * len(self._calls)
        for number, time in zip(self._numbers, times, strict=True):
            seconds[number] += time.seconds
        return [OpTime(call._name, s) for call, s in zip(self._calls, seconds, strict=True)]

    def place_weights(self) -> None:
        """Moves the weights' rows to the NUMA nodes of the threads that read them. That needs a
        context with pinned threads. With one node, and on a GPU, it does nothing."""
        self._check_memory()
        if status := library.tw_program_place_weights(self._handle):
            raise self._failure(status)

    def _record(self) -> list[int]:
        """Returns the number of the call that each recorded op came from. A call with nothing to do
        records none."""
        recorder = ctypes.c_void_p(library.tw_program_recorder(self._handle))
        numbers: list[int] = []
        for number, call in enumerate(self._calls):
            if status := call._function(recorder, call._arguments):
                raise _at_call(number, call, error(status))
            numbers += [number] * (library.tw_program_length(self._handle) - len(numbers))
        return numbers

    def _find_arrays(self) -> None:
        calls = self._calls
        self._gpu = calls[0]._gpu if calls else None
        self._torch = next((call._torch for call in calls if call._torch), None)
        self._targets = _distinct(target for call in calls for target in call._targets)
        self._tensors = _distinct(t for call in calls if call._torch for t in call._gather())
        self._exported = [
            array
            for call in calls
            if call._roles.exported
            for array in call._roles.exported(call._owners)
        ]

    def _check_memory(self) -> None:
        """Asks each call whether its memory has moved, and takes one snapshot for all that can."""
        self._is_watched = False
        holds = []
        self._unwatched: list[int] = []  # The calls that must be asked at every replay.
        for number, call in enumerate(self._calls):
            self._check_call(number)
            own = [call._hold, *(handle.hold for handle in call._handles if handle.may_change)]
            if all(hold and hold.fields for hold in own):
                holds += own
            else:
                self._unwatched.append(number)
        outer, _, inner, _ = joint_snapshot(holds) or ((), b"", (), b"")
        self._outer, self._inner = Words.of_views(outer), Words.of_views(inner)
        self._is_watched = True

    def _check_call(self, number: int) -> None:
        try:
            self._calls[number]._check_memory()
        except ValueError as cause:
            raise _at_call(number, self._calls[number], cause) from None

    def _replay(self, function: Any, *arguments: Any) -> None:
        if not self._is_watched or self._outer.changed() or self._inner.changed():
            self._check_memory()
        for number in self._unwatched:
            self._check_call(number)
        if (torch := self._torch) is not None:
            if torch.is_tracing() or torch.count_modes():
                refuse_tracers("program")
            if torch.forward_ad._current_level >= 0:
                _autograd().refuse_tangents("program", self._tensors)
        stream = 0 if self._gpu is None else current_stream(self._gpu)
        try:
            status = function(self._handle, ctypes.c_void_p(stream), *arguments)
            self._announce_writes(stream)  # Ops have run even if a later one has failed.
        except BaseException:  # Python raises for Ctrl-C just after the replay has written.
            self._announce_writes(stream)
            raise
        if status:
            raise self._failure(status)

    def _announce_writes(self, stream: int) -> None:
        if self._exported and self._gpu is not None:
            hand_back(self._exported, stream)
        if (torch := self._torch) is None or not self._targets:
            return
        torch.increment_version(self._targets)
        if torch.is_grad_enabled() and torch.any_requires_grad(self._tensors):
            for call in self._calls:
                if call._targets and torch.any_requires_grad(tensors := call._gather()):
                    _autograd().mark(call._name, call._targets, tensors)

    def _failure(self, status: int) -> Exception:
        cause = error(status)
        found = re.fullmatch(r"op (\d+) \(\w+\): (.*)", str(cause), re.DOTALL)
        if not found or "an earlier op on this GPU" in found[2]:  # It may be another program's.
            return cause
        number = self._numbers[int(found[1])]
        return _at_call(number, self._calls[number], type(cause)(found[2]))
