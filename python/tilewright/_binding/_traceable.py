"""The base class of the objects that a compiled graph refers to: contexts, weights and splits."""

import os
import weakref
from typing import Any, ClassVar


class Traceable:
    """An argument that a compiled graph finds again by a random key. Unlike an id, a key is never
    reused, so a graph that outlives the object cannot mistake another object for it."""

    __slots__ = ("__dict__", "__weakref__", "_key")
    by_key: ClassVar[weakref.WeakValueDictionary[str, "Traceable"]] = weakref.WeakValueDictionary()
    _key: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        made._key = os.urandom(12).hex()
        cls.by_key[made._key] = made
        return made

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the key, so that a copy keeps its own."""
        return vars(self)
