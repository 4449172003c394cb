"""Traces of a changing rate."""

import csv
import re

import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.core.link import RateTrace
from partitioner.importers.numbers import NumberReader
from partitioner.importers.trace_header import Column, Line, find_header, read_header, time_and_rate

MAX_TRACE_LINES = 5_000_000
_MAHIMAHI_BITS = 1500 * 8
_MAHIMAHI_INTERVAL_MS = 1000
_MOST_INTERVALS = 1_000_000
# A line with a cell that is a number is data, however damaged; those above it are titles.
_DATA = re.compile(
    r'(^|[,;|\t])\s*"?[-+]?[\d.]+([eE][-+]?\d+)?"?\s*([,;|\t]|$)|^[-+]?[\d.,]+ +\S+$|^(?i:nan|inf) '
)
# The factor of a column with no stated unit, and the largest number that can be in that unit. Unix
# time in milliseconds is above the first. Few links reach the second, and most do in kbit/s.
_ASSUMED = {"time": (1.0, 1e11), "rate": (1e6, 2500)}
# The headings of columns that have no names: pandas counts from 0, and others from 1.
_NUMBERED_HEADINGS = (["0", "1"], ["1", "2"])
# A first step that is more than this many times the longest other one does not belong with them.
_ODD_STEP_FACTOR = 2


def read_trace(text: str) -> RateTrace:
    """Mahimahi's one column of milliseconds, or a column of times and one of rates."""
    if text.count("\n") > MAX_TRACE_LINES:
        raise PartitionerError(f"It is over the limit of {MAX_TRACE_LINES:,} lines.")
    titles, lines, comments = _sort_lines(text)
    # The line in the middle shows the layout, since damage is more often at the ends.
    middle = lines[len(lines) // 2] if lines else (0, "")
    separator = _separator(middle[1])
    count = len(_filled(_cells(middle, separator)))
    if count == 1:
        (column,) = read_header(titles, comments, 1)
        if column.factor not in (None, 1e-3) or column.holds_durations:
            raise PartitionerError("It has one column, which must be Mahimahi's milliseconds.")
        return _mahimahi([(number, line.strip(' \t,;"')) for number, line in lines])
    if len(lines) < 2:
        raise PartitionerError("It has fewer than two lines of numbers.")
    rows = [_cells(line, separator) for line in lines]
    number, header = titles[-1] if titles else (0, "")
    headings = _cells((number, header.lstrip("# ")), separator)
    if len(headings) > 2 and any(len(_filled(row)) > 2 for row in rows):
        positions = time_and_rate(headings, number)
        rows = [_picked(row, positions, len(headings)) for row in rows]
        titles[-1] = (number, ",".join(headings[position] for position in positions))
    return _two_columns(lines, list(map(_filled, rows)), titles, comments)


def _sort_lines(text: str) -> tuple[list[Line], list[Line], list[Line]]:
    """The titles above the data, the data, and the comments among or below it."""
    comments: list[Line] = []
    titles: list[Line] = []
    lines: list[Line] = []
    for number, written in enumerate(text.splitlines(), 1):
        line = written.strip(" ").rstrip(" \t,;")
        if not line.strip() or line.startswith("sep="):
            continue
        if not line.startswith("# ") and (lines or _DATA.search(line)):
            lines.append((number, line))
        elif lines:
            comments.append((number, line))
        else:
            titles.append((number, line))
    return titles, lines, comments


def _mahimahi(lines: list[Line]) -> RateTrace:
    """Each line is a millisecond at which one packet can be delivered."""
    for number, line in lines:
        if not line.isdecimal() or int(line[:20]) > _MOST_INTERVALS * _MAHIMAHI_INTERVAL_MS:
            raise PartitionerError(
                f"Line {number} is {line[:40]!r}, not a count of milliseconds up to 1e9."
            )
    times_ms = np.array([int(line) for _, line in lines])
    _check_rising(np.diff(times_ms) >= 0, lines)
    length_ms = max(1, int(times_ms[-1]))
    # What is left over joins the last interval, where a few milliseconds would be mostly noise.
    edges_ms = np.append(
        np.arange(max(1, length_ms // _MAHIMAHI_INTERVAL_MS)) * _MAHIMAHI_INTERVAL_MS, length_ms
    )
    durations_s = np.diff(edges_ms) / 1e3
    rates_bps = np.histogram(times_ms, edges_ms)[0] * _MAHIMAHI_BITS / durations_s
    return RateTrace(tuple(durations_s.tolist()), tuple(rates_bps.tolist()))


def _two_columns(
    lines: list[Line], rows: list[list[str]], titles: list[Line], comments: list[Line]
) -> RateTrace:
    """A rate lasts for its duration or until the next time, which for the last is one step on."""
    for (number, line), row in zip(lines, rows, strict=True):
        if len(row) != 2:
            raise PartitionerError(f"Line {number} is {line[:40]!r}, not a time and a rate.")
    columns = read_header(titles, comments, 2)
    cells = [cell for row in rows for cell in row]
    may_use_commas = ";" in lines[0][1] or any("," in cell for cell in cells)
    reader = NumberReader(cells, None if may_use_commas else ".")
    pairs = [
        [reader.read(cell, f"Line {number}") for cell in row]
        for (number, _), row in zip(lines, rows, strict=True)
    ]
    figures = {
        column.role: _in_base_units(numbers, column, lines)
        for column, numbers in zip(columns, np.array(pairs).T, strict=True)
    }
    rates_bps = tuple(figures["rate"].tolist())
    if any(column.holds_durations for column in columns):
        _check_durations(figures["time"], lines)
        return RateTrace(tuple(figures["time"].tolist()), rates_bps)
    steps_s = np.diff(figures["time"])
    if rows[0] in _NUMBERED_HEADINGS and not find_header(titles, 2):
        _check_first_line_is_data(steps_s, lines[0])
    _check_rising(steps_s > 0, lines)
    return RateTrace((*steps_s.tolist(), float(steps_s[-1])), rates_bps)


def _separator(line: str) -> str:
    """A comma separates cells only if no other mark does, since it may be a decimal comma."""
    unquoted = re.sub(r'"[^"]*"|(?<=,) +', "", line.strip())
    return next((mark for mark in ";\t| " if mark in unquoted), ",")


def _cells(line: Line, separator: str) -> list[str]:
    number, text = line
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise PartitionerError(f"Line {number} is not a time and a rate: {error}.") from None
    return [cell.strip() for cell in cells]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _picked(row: list[str], positions: list[int], width: int) -> list[str]:
    """The cells at `positions`, or none if the row does not line up with its header."""
    return [row[position] for position in positions] if max(positions) < len(row) <= width else []


def _in_base_units(numbers: np.ndarray, column: Column, lines: list[Line]) -> np.ndarray:
    """Seconds since the first time, durations in seconds, or bit/s."""
    assumed, largest = _ASSUMED[column.role]
    if column.factor is None and numbers.max() > largest:
        number, line = lines[int(numbers.argmax())]
        raise PartitionerError(
            f"Line {number} is {line[:40]!r}, too large for seconds and Mbit/s. "
            "State the units in a header, like time_s,rate_kbps."
        )
    if column.role == "time" and not column.holds_durations:
        # Before scaling, which would round away the steps of a large timestamp.
        numbers = numbers - numbers[0]
    return np.asarray(numbers * (column.factor or assumed))


def _check_durations(durations_s: np.ndarray, lines: list[Line]) -> None:
    if not durations_s.all():
        raise PartitionerError(
            f"Line {lines[int(durations_s.argmin())][0]} has a duration of 0. Delete it or, if "
            "the column says when each rate starts, head it like time_s."
        )


def _check_first_line_is_data(steps_s: np.ndarray, first: Line) -> None:
    """`0,1` is a time and a rate only if the step from it is like the other steps."""
    first_s, *others_s = steps_s.tolist()
    if others_s and not 0 < first_s <= _ODD_STEP_FACTOR * max(others_s):
        raise PartitionerError(
            f"Line {first[0]} is {first[1]!r}, which looks like the columns' numbers, as pandas "
            "writes them. Replace it with a header like time_s,rate_mbps or, if it is data, put "
            "one above it."
        )


def _check_rising(rises: np.ndarray, lines: list[Line]) -> None:
    if not rises.all():
        raise PartitionerError(
            f"Line {lines[int(rises.argmin()) + 1][0]} goes back in time, or repeats one."
        )
