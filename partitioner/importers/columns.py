"""Which column of a table holds what, and in which unit."""

import difflib
from typing import NamedTuple

from partitioner.core.errors import PartitionerError
from partitioner.core.spreadsheets import as_text
from partitioner.core.units import TIME_UNITS
from partitioner.importers.cells import Cells
from partitioner.importers.headings import time_units

TIMES = ("forward", "backward", "update")
SIZES = ("output", "parameter")

_SIZE_UNITS = {"bytes": 1.0, "kib": 1024.0, "mib": 1024.0**2, "gib": 1024.0**3}
_NAMES = {
    "layer": ("layer",),
    "inputs": ("inputs", "parents", "predecessors"),
    "returned": ("returned",),
    "forward": ("forward", "fwd", "fw"),
    "backward": ("backward", "bwd", "bw"),
    "update": ("update", "optimizer"),
    "output": ("output", "outputs"),
    "parameter": ("parameter", "parameters", "param", "params", "weight", "weights"),
}
_QUANTITY_NAMED = {name: quantity for quantity, names in _NAMES.items() for name in names}
# The headings that messages offer, and that a mistyped one is compared with.
_SPELLINGS = {
    "layer": ["layer"],
    "inputs": ["inputs"],
    **{time: [f"{time}_{unit}" for unit in ("s", "ms", "us")] for time in TIMES},
    **{size: [f"{size}_{unit}" for unit in ("bytes", "kib", "mib")] for size in SIZES},
}
_FILLERS = ("time", "size", "in")
# Words that mark a column as derived from the others.
_STATISTICS = frozenset({"total", "sum", "cumulative", "std", "stdev", "stddev", "sd", "error"})


class Column(NamedTuple):
    """`factor` turns its numbers into seconds or bytes."""

    position: int
    heading: str
    factor: float


def find_columns(cells: Cells, *, may_train: bool) -> tuple[dict[str, Column], list[str]]:
    """Each quantity's column, and the headings of the columns that are not read.

    A column is left unread only if it cannot be one that the table otherwise lacks.
    """
    columns: dict[str, Column] = {}
    others = []
    for position, heading in enumerate(cells.header):
        if not (meaning := _meaning(heading)):
            others.append(position)
            continue
        quantity, factor = meaning
        if quantity in columns:
            raise PartitionerError(
                f"The columns {columns[quantity].heading} and {heading} say the same. Keep one."
            )
        columns[quantity] = Column(position, heading, factor)

    missing = [quantity for quantity in _SPELLINGS if quantity not in columns]
    layers = [as_text(row[columns["layer"].position]) for _, row in cells.rows]
    unread = []
    for position in others:
        heading = cells.header[position]
        texts = [as_text(row[position]) for _, row in cells.rows]
        if not any(texts):
            continue
        meant = _resembled(heading, missing)
        if not meant and may_train:
            meant = _times_it_may_hold(heading, missing)
        if not meant and "inputs" in missing and _names_other_layers(texts, layers):
            meant = ["inputs"]
        label = heading or f"number {position + 1}"
        if meant:
            raise PartitionerError(
                f"The column {label} is unknown. Name it {' or '.join(meant)}, or delete it."
            )
        unread.append(label)
    for quantity, example in (("forward", "forward_ms"), ("output", "output_bytes")):
        if quantity in missing:
            raise PartitionerError(f"It lacks the column {example}.")
    return columns, unread


def _meaning(heading: str) -> tuple[str, float] | None:
    """The quantity and the factor of a heading such as `bwd_time_ms`."""
    name, *rest = heading.split("_")
    quantity = _QUANTITY_NAMED.get(name)
    if quantity is None:
        return None
    if quantity not in TIMES + SIZES:
        return None if rest else (quantity, 1.0)
    units = TIME_UNITS if quantity in TIMES else _SIZE_UNITS
    factor = units.get("_".join(word for word in rest if word not in _FILLERS))
    return None if factor is None else (quantity, factor)


def _resembled(heading: str, missing: list[str]) -> list[str]:
    """The spellings of the missing quantity that a heading mistypes or gives no known unit."""
    named = [_QUANTITY_NAMED.get(word) for word in heading.split("_")]
    for quantity in missing:
        if quantity in TIMES and quantity in named:
            return _SPELLINGS[quantity]
    quantities = {spelling: quantity for quantity in missing for spelling in _SPELLINGS[quantity]}
    near = difflib.get_close_matches(heading, quantities, 1, 0.7)
    if near and named[0] in (None, *missing):
        return _SPELLINGS[quantities[near[0]]]
    return []


def _times_it_may_hold(heading: str, missing: list[str]) -> list[str]:
    """Names for a column of times that says nothing else that is known, such as `grad_ms`."""
    words = heading.split("_")
    units = time_units(words)
    if not units or any(
        word in _STATISTICS or _QUANTITY_NAMED.get(word) in TIMES for word in words
    ):
        return []
    return [f"{time}_{units[-1]}" for time in TIMES if time in missing]


def _names_other_layers(texts: list[str], layers: list[str]) -> bool:
    """Whether most of a column's cells name the layer of another row, as a list of edges does."""
    known = set(layers)
    filled = [(text, layer) for text, layer in zip(texts, layers, strict=True) if text]
    naming = 0
    for text, layer in filled:
        names = set(layers_named(text, known))
        if names <= known and layer not in names:
            naming += 1
    return naming > len(filled) / 2


def layers_named(text: str, known: set[str]) -> list[str]:
    """The names in a cell such as `conv block`, `conv, block` or `['conv', 'block']`."""
    if text and text in known:
        return [text]
    names = []
    for word in map(as_text, text.split()):
        if word in known:
            names.append(word)
        else:
            parts = word.replace(";", ",").split(",")
            names += [part.strip("[]'\"") for part in parts]
    return [name for name in names if name]
