"""A table as booktabs floats that fit the page and need no other package."""

from partitioner.reporting import escapes
from partitioner.reporting.table import Table

# The narrower of the two styles' columns and pages, in ems of 8 pt.
_COLUMN_EM = 30.0
_PAGE_EM = 63.0
# A digit takes half an em, and text a little more. The gap between columns is 8 pt.
_LETTER_EM = 0.54
_GAP_EM = 1.0
_NARROWEST_TEXT_EM = 9.0
_ROWS_IN_A_FLOAT = 32


def to_latex(table: Table, label: str, *, wide: bool) -> str:
    """One column wide if that is possible and `wide` is off. Text wraps only where it must."""
    titles, body = table.printed()
    is_text = [column.kind == "text" for column in table.columns]
    widths = [
        _LETTER_EM * max(map(_length, (*title, *cells)))
        for title, *cells in zip(titles, *body, strict=True)
    ]
    texts = sorted(width for width, text in zip(widths, is_text, strict=True) if text)
    fixed_em = sum(widths) - sum(texts) + _GAP_EM * (len(widths) - 1)
    wide = wide or fixed_em + sum(min(width, _NARROWEST_TEXT_EM) for width in texts) > _COLUMN_EM

    # Narrow text columns keep their width, and the wide ones share what is left.
    room_em = (_PAGE_EM if wide else _COLUMN_EM) - fixed_em
    while texts and texts[0] <= room_em / len(texts):
        room_em -= texts.pop(0)
    most_em = room_em / len(texts) if texts else _PAGE_EM
    wraps = [text and width > most_em for width, text in zip(widths, is_text, strict=True)]
    layout = "".join(
        f"p{{{most_em:.1f}em}}" if w else "l" if t else "r"
        for w, t in zip(wraps, is_text, strict=True)
    )

    def line(cells: list[str]) -> str:
        parts = (
            f"\\raggedright {escapes.latex_breakable(c)}" if w else escapes.latex(c)
            for c, w in zip(cells, wraps, strict=True)
        )
        return " & ".join(parts) + (" \\tabularnewline\n" if wraps[-1] else " \\\\\n")

    names, units = map(list, zip(*titles, strict=True))
    header = line(names) + line(units) if any(units) else line(names)
    environment = "table*" if wide else "table"
    floats = []
    for start in range(0, len(body), _ROWS_IN_A_FLOAT):
        caption = f"\\caption{{{escapes.latex_breakable(table.caption)}}}\n\\label{{{label}}}"
        if start:
            caption = f"\\caption{{Table~\\ref{{{label}}}, continued.}}"
        floats.append(
            f"\\begin{{{environment}}}[tp]\n{caption}\n"
            "\\centering\\footnotesize\\setlength{\\tabcolsep}{4pt}\n"
            f"\\begin{{tabular}}{{@{{}}{layout}@{{}}}}\n\\toprule\n{header}\\midrule\n"
            f"{''.join(map(line, body[start : start + _ROWS_IN_A_FLOAT]))}"
            f"\\bottomrule\n\\end{{tabular}}\n\\end{{{environment}}}\n"
        )
    return "".join(floats)


def _length(text: str) -> float:
    """In typical letters. Capitals and signs are wider, and a code point takes eight."""
    return sum(map(_letter_width, text))


def _letter_width(letter: str) -> float:
    if letter in " .0123456789()" or (letter.islower() and letter.isascii() and letter not in "mw"):
        return 1
    return 1.6 if ord(letter) < 256 else 9
