"""One table, for a terminal, a paper, a page or a spreadsheet."""

import statistics
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from partitioner.core.spreadsheets import to_csv
from partitioner.core.tabular import Row, Tabular
from partitioner.core.units import (
    format_bytes,
    format_number,
    format_rate,
    format_seconds,
    format_share,
)
from partitioner.reporting import escapes

# A `percent` has one decimal. A `share` has two significant digits, so that a small one is not 0.
Kind = Literal[
    "text", "seconds", "bytes", "rate", "joules", "factor", "percent", "share", "number", "small"
]

UNITS: dict[Kind, dict[str, float]] = {
    "seconds": {"ms": 1e-3, "s": 1.0},
    "bytes": {"kB": 1e3, "MB": 1e6},
    "rate": {"Mbit/s": 1e6},
    "joules": {"mJ": 1e-3, "J": 1.0},
}
_MISSING = "–"
# A smaller share would be printed with a long run of zeros.
_LEAST_SHARE = 1e-6


class Column(NamedTuple):
    """`key` names the value in each row, and is the column's name in CSV."""

    key: str
    title: str
    kind: Kind = "text"


def unit_for(kind: Kind, values: list[float]) -> tuple[str, float]:
    """The largest unit of which the median value is at least one."""
    median = statistics.median([value for value in values if value] or [0])
    units = list(UNITS[kind].items())
    return next((unit for unit in reversed(units) if median >= unit[1]), units[0])


def short_number(value: float) -> str:
    """At most three significant digits, with no exponent: `0.1`, `5.85` or `1000`."""
    text = format_number(value)
    return text.rstrip("0").rstrip(".") if "." in text else text


def short_share(fraction: float) -> str:
    """Such as `0.03%` or `<0.0001%`. Only 0 is `0%`."""
    if 0 < fraction < _LEAST_SHARE:
        return f"<{format_share(_LEAST_SHARE)}"
    if -_LEAST_SHARE < fraction < 0:
        return f">{format_share(-_LEAST_SHARE)}"
    return format_share(fraction)


def format_value(value: Any, kind: Kind) -> str:
    """One value, with its own unit."""
    if value is None:
        return _MISSING
    formats: dict[Kind, Any] = {
        "text": str,
        "seconds": format_seconds,
        "bytes": format_bytes,
        "rate": format_rate,
        "joules": lambda energy_j: f"{format_number(energy_j)} J",
        "factor": lambda factor: f"{format_number(factor)}×",
        "percent": lambda fraction: f"{round(fraction, 3) + 0:.1%}",
        "share": short_share,
        "number": format_number,
        "small": lambda number: f"{number:.1e}" if number else "0",
    }
    return str(formats[kind](value))


@dataclass(frozen=True, repr=False)
class Table(Tabular):
    """`caption` is plain text, which each format escapes as it does the cells."""

    caption: str
    columns: list[Column]
    data: list[Row]

    def __repr__(self) -> str:
        return self.caption

    def rows(self) -> list[Row]:
        return [{column.key: row.get(column.key) for column in self.columns} for row in self.data]

    def _cells(self) -> list[list[str]]:
        """The titles, then each row with a unit on each value."""
        body = [[format_value(row.get(c.key), c.kind) for c in self.columns] for row in self.data]
        lines = ([column.title for column in self.columns], *body)
        return [[escapes.one_line(cell) for cell in line] for line in lines]

    def __rich__(self) -> Any:
        """For a terminal, in whose width it fits by wrapping names."""
        from rich import table, text

        titles, *rows = ([text.Text(cell) for cell in line] for line in self._cells())
        shown = table.Table(box=None, pad_edge=False)
        for title, column in zip(titles, self.columns, strict=True):
            shown.add_column(
                title, justify="left" if column.kind == "text" else "right", overflow="fold"
            )
        for row in rows:
            shown.add_row(*row)
        return shown

    def to_text(self) -> str:
        """Aligned columns, of any width."""
        lines = self._cells()
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        aligns = ["<" if column.kind == "text" else ">" for column in self.columns]
        return "\n".join(
            "  ".join(f"{c:{a}{w}}" for c, a, w in zip(line, aligns, widths, strict=True)).rstrip()
            for line in lines
        )

    def to_csv(self) -> str:
        """Unrounded values, in the base units that the keys name."""
        return to_csv(self.rows())

    def printed(self) -> tuple[list[tuple[str, str]], list[list[str]]]:
        """Each column's title and unit, and the rows to three significant digits in those units."""
        titles = []
        columns = []
        for key, title, kind in self.columns:
            values = [row.get(key) for row in self.data]
            alike = [
                row.get(c.key) or 0 for c in self.columns if c.kind == kind for row in self.data
            ]
            unit, factor = unit_for(kind, alike) if kind in UNITS else ("", 1.0)
            titles.append((title, f"({unit})" if unit else ""))
            columns.append(
                [
                    format_number(value / factor)
                    if unit and value is not None
                    else format_value(value, kind)
                    for value in values
                ]
            )
        return titles, [list(row) for row in zip(*columns, strict=True)]

    def to_markdown(self) -> str:
        """A pipe table, under its caption."""
        titles, body = self.printed()
        rule = ["---" if column.kind == "text" else "---:" for column in self.columns]
        header, *rows = (
            [*map(escapes.markdown, line)]
            for line in ([" ".join(t).strip() for t in titles], *body)
        )
        lines = (f"| {' | '.join(cells)} |\n" for cells in (header, rule, *rows))
        return f"{escapes.markdown(self.caption)}\n\n{''.join(lines)}"
