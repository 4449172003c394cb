"""The one error that bad input raises."""

import difflib
from collections.abc import Iterable, Sequence


class PartitionerError(Exception):
    """An input that cannot be honoured. The message names the cause and the mend."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the known names nearest to `name`."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_lower_case[n]) for n in near)}?" if near else ""


def some_of(names: Sequence[str], most: int = 1) -> str:
    """Such as `fc.weight, fc.bias and 3 more`."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def first_line(error: BaseException) -> str:
    """Somebody else's exception, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def reason_of(error: BaseException) -> str:
    """Why a call to a server failed, as its client is told."""
    if isinstance(error, PartitionerError):
        return str(error)
    return f"The call failed: {first_line(error)}"
