"""Stopping a trace before it uses up an iterator that outlives the call.

Python cannot put an item back. A trace, a timed run or a call that is tried again would each take
items that the model's later calls should have had.
"""

import functools
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals
from partitioner.introspection.origins import source_line
from partitioner.introspection.places import Place


def guard_next(file_globals: dict[str, Any], kept: Mapping[int, Place], undo: ExitStack) -> None:
    """Until `undo` closes, have `next` in one file refuse the iterators with the `kept` ids."""
    guarded = functools.partial(_next, kept, threading.get_ident())
    internals.shadow_builtin(undo, file_globals, "next", guarded)


def _next(kept: Mapping[int, Place], thread: int, iterator: Any, *default: Any) -> Any:
    if id(iterator) in kept and threading.get_ident() == thread:
        raise PartitionerError(
            f"The model takes an item from the iterator {kept[id(iterator)].name} "
            f"({source_line()}), and tracing could not put it back. Keep a list and a position "
            "instead: `self.values[self.position]`, then `self.position += 1`."
        )
    return next(iterator, *default)
