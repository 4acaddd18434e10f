"""Runs a transformers model on Tilewright. `load` makes one from a file, a folder or the Hub, and
`patch` changes one that exists. docs/patching.md says which layers are replaced."""

from ._kv_cache import q8_0_cache
from ._load import load, load_tokenizer
from ._patch import patch, rebalance, report_of, unpatch
from ._report import Report

__all__ = [
    "Report",
    "load",
    "load_tokenizer",
    "patch",
    "q8_0_cache",
    "rebalance",
    "report_of",
    "unpatch",
]
