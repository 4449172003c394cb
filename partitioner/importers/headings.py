"""The words and units in the heading of a column."""

import re
import unicodedata

from partitioner.core.units import TIME_UNITS

# Any other character belongs to a word. If `?` did not, `Forward (?s)`, whose µ was lost when the
# file was saved, would be in seconds.
_PUNCTUATION = re.compile(r"""[-\s_()\[\]{}<>/.,:;*#"'\u200b\ufeff]+""")


def words_of(heading: str) -> list[str]:
    """`["forward", "us"]` for `Forward (µs)`."""
    text = unicodedata.normalize("NFKC", heading).lower().replace("μ", "u")
    return [word for word in _PUNCTUATION.split(text) if word]


def time_units(words: list[str]) -> list[str]:
    """Those of `words` that are units of time."""
    return [word for word in words if word in TIME_UNITS]
