"""Numbers as spreadsheets in any country write them."""

import math
import re
from collections.abc import Iterable

from partitioner.core.errors import PartitionerError

_SPACING = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
# One mark with three digits after it: 1,234 is a little over one in Paris and a thousand in London.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WITH_MARK = {
    mark: re.compile(
        rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:\{group}\d{{3}})+)(?:\{mark}\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


class NumberReader:
    """Takes the decimal mark from those `cells` that leave no doubt about it, or else `usual`."""

    def __init__(self, cells: Iterable[object], usual: str | None) -> None:
        texts = {_cleaned(cell) for cell in cells if isinstance(cell, str)}
        marks = {found[0] for text in texts if len(found := _possible_marks(text)) == 1}
        self._shown_marks = marks
        self._mark = next(iter(marks)) if len(marks) == 1 else None if marks else usual

    def read(self, cell: object, where: str, *, whole: bool = False) -> float:
        """A finite number that is not negative. `whole` says that it can have no fraction."""
        if cell is None or cell == "":
            raise PartitionerError(f"{where} is empty. Write 0 if that is meant.")
        value = math.nan
        if isinstance(cell, int | float) and not isinstance(cell, bool):
            value = float(cell)
        elif isinstance(cell, str) and re.search(r"^[-+]?[.,]?\d", text := _cleaned(cell)):
            marks = _possible_marks(text)
            if _AMBIGUOUS.fullmatch(text):
                is_grouped = whole and not text.endswith("000")
                # The fourth character from the end is the mark.
                contradicted = is_grouped and self._shown_marks == {text[-4]}
                if is_grouped and not contradicted:
                    marks = ["," if "." in text else "."]
                elif contradicted or self._mark is None:
                    raise PartitionerError(
                        f"{where} is {cell!r}, whose mark may be for decimals or for thousands. "
                        "Save the file with decimal points, commas between cells and no grouping."
                    )
                else:
                    marks = [self._mark]
            if marks:
                value = float(text.replace("," if marks[0] == "." else ".", "").replace(",", "."))
        if not math.isfinite(value):
            raise PartitionerError(f"{where} is {cell!r}, which is not a finite number.")
        if value < 0:
            raise PartitionerError(f"{where} is {cell!r}, and cannot be negative.")
        return value


def _cleaned(cell: str) -> str:
    return _SPACING.sub("", cell.strip().replace("−", "-"))


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(text)]
