"""Telling a table's rows of totals from its layers.

A total may have any name, in any language, and a layer may be called `sum`. So arithmetic decides:
a row is suspect if its times are the sums of other rows' times. Since a layer's can be that by
chance, three further signs are counted:

- Its sizes are the same rows' sums too, or are blank.
- Its name is `total`, `sum` or blank.
- It is the first or last row, and the sum is of many different times.

With two signs it is a total, with none it is a layer, and with one the user is asked. So is the
user about a first or last row that is, to the last digit, the sum of three different times.

A total that was timed on its own is only about the sum, which a layer's time is more often. So it
is left out only if its name says what it is. Under another name, at either end of the table, the
user is asked if its size is not its own either, and is otherwise told that it counts as a layer.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

from partitioner.core.errors import PartitionerError
from partitioner.importers.columns import SIZES, TIMES
from partitioner.importers.headings import time_units, words_of

# A spreadsheet adds exact figures and saves rounded ones.
_ROUNDING = 0.02
# A whole that is timed on its own has noise, and includes what happens between its parts.
_LEAST_OF_SUM = 0.95
_MOST_OF_SUM = 1.15
# Beyond this multiple of all the others' time, a size that every layer has is no sign of a total.
_MOST_OF_SUM_IF_DOUBTFUL = 1.5
_SEVERAL_TIMES = 3
_MANY_TIMES = 4
_SUM_NAME = re.compile(r"(sum|\u03c3|∑)?:?")
_TOTAL_WORD = re.compile(r"\b(((grand|sub) ?)?totals?|overall|end ?(to|2) ?end|e2e|whole|wall)\b")
# Words that can stand beside one of those without making it a layer's name, as `loss` does.
_FILLERS = frozenset(
    {"time", "latency", "runtime", "clock", "elapsed", "measured", "in", "per", "batch", "step"}
    | {"forward", "fwd", "pass", "inference", "training", "model", "network"}
)


class Row(NamedTuple):
    """`figures` holds seconds and bytes by quantity. `fault` is why a cell is missing from it."""

    where: str
    name: str
    inputs: list[str]
    figures: dict[str, float]
    fault: PartitionerError | None
    is_returned: bool = False

    @property
    def forward_s(self) -> float:
        return self.figures.get("forward", 0.0)


class _Sums:
    """The running sums of some rows."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = dict.fromkeys((*TIMES, *SIZES), 0.0)
        self.largest: dict[str, float] = {}
        self.rows = 0
        self.forward_times: Counter[float] = Counter()

    def add(self, row: Row) -> None:
        self.rows += 1
        for quantity, figure in row.figures.items():
            self.figures[quantity] += figure
            self.largest[quantity] = max(figure, self.largest.get(quantity, 0.0))
        if row.figures.get("forward"):
            self.forward_times[row.figures["forward"]] += 1

    def match(self, row: Row, quantities: tuple[str, ...], divisor: int = 1) -> bool:
        return all(
            math.isclose(figure * divisor, self.figures[quantity], rel_tol=_ROUNDING)
            for quantity, figure in row.figures.items()
            if quantity in quantities
        )


def is_about(whole_s: float, parts_s: float) -> bool:
    """Whether `whole_s` could be the time of parts that add up to `parts_s`, timed together."""
    return _LEAST_OF_SUM * parts_s <= whole_s <= _MOST_OF_SUM * parts_s


def unconnected(rows: list[Row]) -> set[str]:
    """The names of the rows that read no row, and that no row reads."""
    read = {name for row in rows for name in row.inputs}
    return {row.name for row in rows if not row.inputs and row.name not in read}


def without_totals(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """The layers, and notes. A row that reads another or is read by one is a layer."""
    candidates = unconnected(rows)
    layers, totals = _split_off_sums(rows, candidates)
    doubts = []
    # A total stands last or first, and the first place is before or after the input.
    for index in (-1, 0, 1):
        if len(layers) <= _SEVERAL_TIMES or layers[index].name not in candidates:
            continue
        row = layers[index]
        others = [other for other in layers if other is not row]
        others_s = sum(other.forward_s for other in others)
        if not others_s or row.forward_s < _LEAST_OF_SUM * others_s:
            continue
        is_named = not row.name or bool(_TOTAL_WORD.search(" ".join(words_of(row.name))))
        if is_named and is_about(row.forward_s, others_s):
            totals.append(layers.pop(index))
        elif is_named:
            raise _refusal(row)
        # Under any other name, the first row is the input, whose time is data loading.
        elif index != 0 and len({other.forward_s for other in others} - {0}) >= _SEVERAL_TIMES:
            if not _has_own_size(row, others, others_s):
                raise _refusal(row)
            doubts.append(
                f"{row.where}, {row.name!r}, takes about as long as all other rows together, or "
                "longer, and counts as a layer. Delete it if it is a total."
            )
    return layers, [f"{row.where} adds up other rows, and is left out." for row in totals] + doubts


def _has_own_size(row: Row, others: list[Row], others_s: float) -> bool:
    """Whether its size is none that a total gives: nothing, the model's output's, or the sum."""
    sizes = [other.figures.get("output", 0.0) for other in others]
    is_usual_size = set(sizes[1:]) == {row.figures.get("output")}
    if is_usual_size and row.forward_s > _MOST_OF_SUM_IF_DOUBTFUL * others_s:
        return True
    return not any(
        math.isclose(row.figures.get("output", 0.0), size, rel_tol=_ROUNDING)
        for size in (0.0, sizes[-1], sum(sizes), sum(sizes[1:]))
    )


def _names_a_total(name: str) -> bool:
    """Whether a name, such as `Total time (ms)`, says that and nothing else."""
    rest, found = _TOTAL_WORD.subn(" ", " ".join(words_of(name)))
    words = rest.split()
    return bool(found) and set(words) <= _FILLERS.union(time_units(words))


def _is_never_a_layer(name: str) -> bool:
    return _names_a_total(name) or words_of(name) == ["average"]


def _refusal(row: Row) -> PartitionerError:
    return PartitionerError(
        f"{row.where} is a total, an average or a maximum, to judge by its name or its figures. "
        f"Delete it or, if {row.name!r} is a layer, name what it reads in the column inputs."
    )


def _split_off_sums(rows: list[Row], candidates: set[str]) -> tuple[list[Row], list[Row]]:
    """The other rows, and those that add up the rows next to them."""
    layers: list[Row] = []
    totals: list[Row] = []
    # A total covers the rows above it, with or without the input, or those since the last total.
    # One that stands first covers the rows below it.
    above = _Sums()
    after_input = _Sums()
    section = _Sums()
    below = _Sums()
    for row in rows[1:]:
        below.add(row)
    for row in rows:
        if row.name in candidates:
            ranges = [above, after_input, section] if layers else [below]
            at_edge = row is rows[0] or row is rows[-1]
            signs = max(_signs(row, sums, at_edge) for sums in ranges)
            if signs >= 2 or _is_timed_total(row, ranges, below):
                totals.append(row)
                section = _Sums()
                continue
            if signs or _is_never_a_layer(row.name):
                raise _refusal(row)
        above.add(row)
        section.add(row)
        if layers:
            after_input.add(row)
        layers.append(row)
    return layers, totals


def _is_timed_total(row: Row, ranges: list[_Sums], after_first: _Sums) -> bool:
    """Whether a row is named as a total, and takes about as long as a range or as all the rest."""
    if not row.forward_s or not _names_a_total(row.name):
        return False
    rest_s = after_first.figures["forward"] - row.forward_s
    sums_s = [rest_s, *(sums.figures["forward"] for sums in ranges)]
    return any(is_about(row.forward_s, sum_s) for sum_s in sums_s)


def _signs(row: Row, sums: _Sums, at_edge: bool) -> int:
    """How many signs say that `row` stands for the rows that `sums` holds."""
    if not row.figures.get("forward"):
        return 0
    name = row.name.lower()
    named = bool(_SUM_NAME.fullmatch(name)) or _is_never_a_layer(name)
    many = len(sums.forward_times) >= _MANY_TIMES
    if sums.match(row, TIMES):
        # Two neighbours often take the same time.
        if not named and sums.forward_times.total() < 2:
            return 0
        signs = [sums.match(row, SIZES), named, many and at_edge].count(True)
        is_exact = math.isclose(row.figures["forward"], sums.figures["forward"], rel_tol=1e-6)
        return max(signs, is_exact and at_edge and len(sums.forward_times) >= _SEVERAL_TIMES)
    is_average = (
        (many or name in ("mean", "avg")) and at_edge and sums.match(row, TIMES + SIZES, sums.rows)
    )
    is_largest = name in ("max", "maximum") and at_edge and row.figures == sums.largest
    is_stale_total = named and sums.rows > 2 and sums.match(row, SIZES)
    return 1 if is_average or is_largest or is_stale_total else 0
