"""The rows of a CSV or xlsx file, from its header on."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.files import PathLike, read_bytes
from partitioner.importers.headings import words_of
from partitioner.importers.layers import MAX_FILE_BYTES, MAX_LAYERS
from partitioner.importers.text import read_any_text

_TITLE_ROWS = 100
_MAX_COLUMNS = 200
_NO_HEADER = "No row has the column 'layer'. The header needs layer, forward_ms and output_bytes."


class Cells(NamedTuple):
    """Normalized headings, numbered rows as long as the header, and the likely decimal mark."""

    header: list[str]
    rows: list[tuple[int, list[Any]]]
    decimal_mark: str | None


def csv_cells(path: PathLike) -> Cells:
    """The delimiter is the one that makes a header of some row."""
    text = read_any_text(path)
    try:
        for delimiter in ",;\t|":
            lines = io.StringIO(text, newline=None)
            if cells := _from_header(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
                _check_quotes(cells, delimiter)
                return cells._replace(decimal_mark="." if delimiter == "," else None)
    except csv.Error as error:
        raise PartitionerError(f"It is not a CSV table: {error}.") from None
    raise PartitionerError(_NO_HEADER)


def xlsx_cells(path: PathLike) -> Cells:
    """The one sheet that has a header."""
    import openpyxl

    content = io.BytesIO(read_bytes(path, MAX_FILE_BYTES))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > 2 * MAX_FILE_BYTES:
            raise PartitionerError(
                f"Unpacked, it is over the limit of {2 * MAX_FILE_BYTES // 10**6} MB."
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles, which are not read.
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                # Some writers state too small a range, beyond which openpyxl would not read.
                sheet.reset_dimensions()
                rows = sheet.iter_rows(max_col=_MAX_COLUMNS, values_only=True)
                sheets[sheet.title] = _from_header(rows)
    except PartitionerError:
        raise
    except Exception as error:
        raise PartitionerError(f"It is not an xlsx workbook: {first_line(error)}") from None
    tables = {title: cells for title, cells in sheets.items() if cells}
    if len(tables) > 1:
        raise PartitionerError(f"The sheets {' and '.join(tables)} each hold a table. Keep one.")
    if not tables:
        raise PartitionerError(_NO_HEADER)
    return next(iter(tables.values()))


def is_workbook(path: PathLike) -> bool:
    """By the file's ending."""
    return Path(path).suffix.lower() in (".xlsx", ".xlsm")


def read_cells(path: PathLike) -> Cells:
    """The table in a workbook or a text file."""
    return xlsx_cells(path) if is_workbook(path) else csv_cells(path)


def _check_quotes(cells: Cells, delimiter: str) -> None:
    """A quote that is not closed makes the rows after it part of one cell."""
    for number, row in cells.rows:
        for cell in row:
            later_lines = (cell or "").partition("\n")[2]
            if later_lines.count(delimiter) >= len(cells.header) - 1:
                raise PartitionerError(
                    f"Row {number} has a cell that holds further rows. Close its quotation mark."
                )


def _from_header(rows: Iterable[Sequence[Any]]) -> Cells | None:
    numbered = enumerate(rows, 1)
    headers = (
        [_column_name(cell) for cell in row] for _, row in itertools.islice(numbered, _TITLE_ROWS)
    )
    header = next(
        (names for names in headers if "layer" in names and sum(map(bool, names)) > 1), None
    )
    if header is None:
        return None
    stripped = ((n, [c.strip() if isinstance(c, str) else c for c in row]) for n, row in numbered)
    filled = (pair for pair in stripped if any(cell not in (None, "") for cell in pair[1]))
    kept = list(itertools.islice(filled, MAX_LAYERS + 1))
    if len(kept) > MAX_LAYERS:
        raise PartitionerError(f"It is over the limit of {MAX_LAYERS:,} rows.")
    for number, row in kept:
        if any(cell not in (None, "") for cell in row[len(header) :]):
            raise PartitionerError(
                f"Row {number} has more cells than the header. Is a decimal comma unquoted?"
            )
        row += [None] * (len(header) - len(row))
    return Cells(header, kept, None)


def _column_name(cell: Any) -> str:
    """`forward_us` for `Forward (µs)`."""
    return "_".join(words_of(str(cell))) if cell else ""
