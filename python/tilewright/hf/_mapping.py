"""Maps a model's file."""

import mmap
from typing import BinaryIO

_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on.


def map_privately(file: BinaryIO) -> mmap.mmap:
    """The mapping is copy-on-write, so what is written to a weight stays out of the file. It
    reserves no memory for such copies, or Linux would refuse a file that exceeds the memory."""
    return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
