"""Keeping users' names as text in each kind of document."""

import re
import unicodedata

_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": r"\`{}",
    # After a line break in a table, these two would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "×": r"\ensuremath{\times}",
    "±": r"\ensuremath{\pm}",
    "µ": r"\ensuremath{\mu}",
    "α": r"\ensuremath{\alpha}",
    "β": r"\ensuremath{\beta}",
    "–": "--",
    "…": r"\ldots{}",
}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"'}


def one_line(text: str) -> str:
    """`text` with nothing in it that could steer a terminal or break a row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def latex(text: str) -> str:
    """ASCII that pdflatex sets as `text`. What its fonts may lack is set as its code point."""
    return "".join(map(_latex_character, one_line(text).replace("--", "-\0-"))).replace("\0", "{}")


def latex_breakable(text: str) -> str:
    """Like `latex`, and a line may break within a long name."""
    return " ".join(r"\allowbreak{}".join(map(latex, _pieces(word))) for word in text.split())


def _pieces(word: str) -> list[str]:
    """A codec such as `transform:0.074` may break before its number, and never within it."""
    if len(word) <= 14:
        return [word]
    if codec := re.fullmatch(r"([a-z]{1,12}:)(\d+\.\d{1,8}[.,:;]?)", word):
        return list(codec.groups())
    return re.findall(r"[^._]{1,12}[._]?|[._]", word)


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"


def markdown(text: str) -> str:
    """Text for a paragraph or a table's cell."""
    return re.sub(r"([\\`*_\[\]<>|$~&#!])", r"\\\1", one_line(text))


def shortened(text: str, most: int) -> str:
    """At most `most` characters. The end of a layer's path says the most, so the middle goes."""
    if len(text) <= most:
        return text
    start = (most - 1) // 3
    return f"{text[:start]}…{text[start + 1 - most :]}"
