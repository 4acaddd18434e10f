"""The progress bar of a load."""

from typing import Any

from tqdm.auto import tqdm

_QUIET_SECONDS = 2


def bar(total_bytes: int, is_wanted: bool) -> Any:
    """Returns a bar on the standard error, which only a long load shows."""
    options = {"unit": "B", "unit_scale": True, "delay": _QUIET_SECONDS}
    return tqdm(desc="Loading weights", total=total_bytes, disable=not is_wanted, **options)
