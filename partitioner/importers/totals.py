"""Telling a table's rows of totals from its layers.

A total may have any name, in any language, and a layer may be called `sum`. So arithmetic decides:
a row is suspect if its times are the sums of other rows' times. Since a layer's can be that by
chance, three further signs are counted:

- Its sizes are the same rows' sums too, or are blank.
- Its name is `total`, `sum` or blank.
- It is the first or last row, and the sum is of many different times.

With two signs it is a total, with none it is a layer, and with one the user is asked. So is the
user about a first or last row that is, to the last digit, the sum of three different times.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

from partitioner.core.errors import PartitionerError
from partitioner.importers.columns import SIZES, TIMES

# A spreadsheet adds exact figures and saves rounded ones.
_ROUNDING = 0.02
_SEVERAL_TIMES = 3
_MANY_TIMES = 4
_SUM_NAME = re.compile(r"(sum|\u03c3|∑)?:?")
_NEVER_A_LAYER = re.compile(r"((grand|sub)[- ]?)?totals?:?|average:?")


class Row(NamedTuple):
    """`figures` holds seconds and bytes by quantity. `fault` is why a cell is missing from it."""

    where: str
    name: str
    inputs: list[str]
    figures: dict[str, float]
    fault: PartitionerError | None


class _Sums:
    """The running sums of some rows."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = dict.fromkeys((*TIMES, *SIZES), 0.0)
        self.rows = 0
        self.forward_times: Counter[float] = Counter()

    def add(self, row: Row) -> None:
        self.rows += 1
        for quantity, figure in row.figures.items():
            self.figures[quantity] += figure
        if row.figures.get("forward"):
            self.forward_times[row.figures["forward"]] += 1

    def match(self, row: Row, quantities: tuple[str, ...], divisor: int = 1) -> bool:
        return all(
            math.isclose(figure * divisor, self.figures[quantity], rel_tol=_ROUNDING)
            for quantity, figure in row.figures.items()
            if quantity in quantities
        )


def split_off_totals(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The layers, and the totals. A row that reads another or is read by one is a layer."""
    read = {name for row in rows for name in row.inputs}
    layers: list[Row] = []
    totals: list[Row] = []
    # A total covers the rows above it, with or without the input, or those since the last total.
    # One that stands first covers the rows below it.
    above, after_input, section, below = _Sums(), _Sums(), _Sums(), _Sums()
    for row in rows[1:]:
        below.add(row)
    for row in rows:
        if not row.inputs and row.name not in read:
            ranges = [above, after_input, section] if layers else [below]
            at_edge = row is rows[0] or row is rows[-1]
            signs = max(_signs(row, sums, at_edge) for sums in ranges)
            if signs >= 2:
                totals.append(row)
                section = _Sums()
                continue
            if signs or _NEVER_A_LAYER.fullmatch(row.name.lower()):
                raise PartitionerError(
                    f"{row.where} is a total or an average, to judge by its name or its figures. "
                    f"Delete it or, if {row.name!r} is a layer, name what it reads in the column "
                    "inputs."
                )
        above.add(row)
        section.add(row)
        if layers:
            after_input.add(row)
        layers.append(row)
    return layers, totals


def _signs(row: Row, sums: _Sums, at_edge: bool) -> int:
    """How many signs say that `row` stands for the rows that `sums` holds."""
    if not row.figures.get("forward"):
        return 0
    name = row.name.lower()
    named = bool(_SUM_NAME.fullmatch(name) or _NEVER_A_LAYER.fullmatch(name))
    many = len(sums.forward_times) >= _MANY_TIMES
    if sums.match(row, TIMES):
        # Two neighbours often take the same time.
        if not named and sums.forward_times.total() < 2:
            return 0
        signs = [sums.match(row, SIZES), named, many and at_edge].count(True)
        is_exact = math.isclose(row.figures["forward"], sums.figures["forward"], rel_tol=1e-6)
        return max(signs, is_exact and at_edge and len(sums.forward_times) >= _SEVERAL_TIMES)
    is_average = many and at_edge and sums.match(row, TIMES + SIZES, sums.rows)
    is_stale_total = named and sums.rows > 2 and sums.match(row, SIZES)
    return 1 if is_average or is_stale_total else 0
