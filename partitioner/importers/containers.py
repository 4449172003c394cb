"""Telling a table's rows for containers from its layers.

Hooks on `named_modules()` time `features` as well as `features.0` and `features.1`, which it
holds. But a layer `conv` may stand beside a layer `conv.relu`. So the names say which rows a row
could hold, and its forward time says whether it does:

- About their sum, or no time and no size at all: it is a container.
- Under half or over twice their sum: it is a layer.
- In between: the user is asked.

The user is also asked where the names contradict the times. One child that takes as long as its
parent may be chance, and only a container has a child numbered 0.
"""

import re
from collections import defaultdict
from collections.abc import Container

from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.units import format_seconds
from partitioner.importers.totals import Row, is_about, unconnected

# Within this factor of its children's time, a row may be a container with work of its own.
_DOUBTFUL_FACTOR = 2
_SEPARATOR = re.compile(r"[./]")
_FIRST_OF_A_SEQUENCE = re.compile(r"[./]0(#\d+)?$")


def without_containers(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """The other rows, and notes. A row that reads another or is read by one is a layer."""
    names = {row.name for row in rows}
    candidates = unconnected(rows)
    if rows and not rows[0].forward_s and rows[0].figures.get("output"):
        candidates.discard(rows[0].name)  # It is the input.
    children: dict[str, list[str]] = defaultdict(list)
    children_s: dict[str, float] = defaultdict(float)
    containers: set[str] = set()
    notes = []
    # Children come first, since what a row adds to its parent depends on what it turns out to be.
    for row in sorted(rows, key=lambda row: -len(_SEPARATOR.findall(row.name))):
        held = children[row.name]
        held_s = children_s[row.name]
        whole_s = row.forward_s + held_s
        if held and row.name in candidates:
            if _is_container(row, held, held_s):
                containers.add(row.name)
                whole_s = row.forward_s or held_s
            else:
                notes.append(f"{_comparison(row, held, held_s)} It counts as a layer of its own.")
        if parent := parent_of(row.name, names):
            children[parent].append(row.name)
            children_s[parent] += whole_s
    if left_out := [row.name for row in rows if row.name in containers]:
        notes.append(f"These rows contain other rows, and are left out: {some_of(left_out, 10)}.")
    return [row for row in rows if row.name not in containers], notes


def parent_of(name: str, names: Container[str]) -> str | None:
    """The nearest of `names` that `name` lies within. `a.b#2` is within `a#2`, or else `a`."""
    path, mark, call = name.partition("#")
    for separator in reversed(list(_SEPARATOR.finditer(path))):
        prefix = path[: separator.start()]
        for parent in (prefix + mark + call, prefix):
            if prefix and parent in names:
                return parent
    return None


def _is_container(row: Row, children: list[str], children_s: float) -> bool:
    if not row.forward_s and not row.figures.get("output"):
        return True  # Such as a ModuleList, which is never called.
    is_sequence = any(_FIRST_OF_A_SEQUENCE.search(child) for child in children)
    if is_about(row.forward_s, children_s) and (is_sequence or len(children) > 1):
        return True
    if is_sequence or children_s / _DOUBTFUL_FACTOR < row.forward_s < children_s * _DOUBTFUL_FACTOR:
        raise PartitionerError(
            f"{_comparison(row, children, children_s)} If its time includes theirs, delete "
            "either it or them. If it is a layer of its own, rename it, or name what it reads in "
            "the column inputs."
        )
    return False


def _comparison(row: Row, children: list[str], children_s: float) -> str:
    return (
        f"{row.where}, {row.name!r}, takes {format_seconds(row.forward_s)} forward, against "
        f"{format_seconds(children_s)} for {some_of(children, 2)}."
    )
