"""The progress bar of a load."""

from typing import Any

from tqdm.auto import tqdm  # type: ignore[import-untyped]

_QUIET_SECONDS = 2


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Otherwise even a disabled bar leaves a thread behind.


def bar(total_bytes: int, is_wanted: bool) -> Any:
    """Returns a bar on the standard error, which only a long load shows."""
    options = {"unit": "B", "unit_scale": True, "miniters": 1, "delay": _QUIET_SECONDS}
    return _Bar(desc="Loading weights", total=total_bytes, disable=not is_wanted, **options)
