"""What the lines around a trace's numbers say about its columns."""

import re
from typing import Literal, NamedTuple

from partitioner.core.errors import PartitionerError
from partitioner.core.units import TIME_UNITS, parse_rate
from partitioner.importers.headings import time_units, words_of

Line = tuple[int, str]
Role = Literal["time", "rate"]

_DURATION_WORDS = frozenset({"duration", "durations", "dur", "dauer", "durée", "duración"})
# Words for a time that need not be when a rate starts, nor how long it lasts.
_OTHER_TIMES = frozenset(
    {"interval", "period", "length", "len", "span", "window", "slot", "step", "hold", "dwell"}
    | {"delta", "dt", "δt", "diff", "gap", "end", "stop", "until", "rtt", "latency", "delay"}
)
# Among many columns, these may as well be a vehicle's speed, a channel's width or a battery's.
_VAGUE_RATES = frozenset({"speed", "bandwidth", "bw", "capacity"})
_DIRECTIONS = frozenset({"uplink", "downlink", "upload", "download"})
_ROLE_NAMED: dict[str, Role] = {
    **dict.fromkeys(("t", "ts", "time", "timestamp", "elapsed"), "time"),
    **dict.fromkeys(_DURATION_WORDS, "time"),
    **dict.fromkeys(("rate", "bitrate", "throughput", "tput", "goodput"), "rate"),
    **dict.fromkeys(_VAGUE_RATES, "rate"),
}
# Words that can stand in a heading without being its unit.
_PLAIN_WORDS = frozenset({*_ROLE_NAMED, *_DIRECTIONS, "up", "down"})
_RATE_UNIT = re.compile(
    r"(?<![a-z])(?P<prefix>kilo|mega|giga|[kmg]i?|)[-_ ]?(?P<amount>bits?|bytes?|b)"
    r"(?P<per>ps|(?:\s*/\s*|[-_ ]per[-_ ]|_)(?:seconds?|secs?|s))?(?![a-z])",
    re.IGNORECASE,
)
# `20 Mbit/s` in a title describes the link, and not a column.
_QUANTITY = re.compile(r"(?<![\w.])\d[\d.,]*\s*[^\s,;|]*")
_SEPARATOR = re.compile(r"\s*[,;|\t]\s*")
# In `time (s) rate in kbps`, only the space before `rate` ends a heading.
_SPACE = re.compile(r"(?<!\bin)\s+(?![\s(\[]|in\b)")
_ADVICE = "Head the columns like time_ms,rate_kbps."


class Column(NamedTuple):
    """`factor` turns its numbers into seconds or bit/s, and is None if no unit is stated."""

    role: Role
    factor: float | None
    holds_durations: bool = False


def find_header(titles: list[Line], count: int) -> Line | None:
    """The last of the lines above the numbers that is about `count` columns."""
    return next((line for line in reversed(titles) if _is_header(line[1], count)), None)


def read_header(titles: list[Line], comments: list[Line], count: int) -> list[Column]:
    """What each of `count` columns holds. With no header, they are a time and then a rate.

    `titles` stand above the numbers, and `comments` among or below them.
    """
    roles: list[Role] = ["time", "rate"]
    columns = [Column(role, None) for role in roles[:count]]
    header = find_header(titles, count)
    if header:
        number, text = header
        headings = [text] if count == 1 else _headings(text)
        if len(headings) != count:
            raise PartitionerError(
                f"Line {number} is {text[:60]!r}, which does not head {count} columns. {_ADVICE}"
            )
        columns = [_column(h, c.role, number) for h, c in zip(headings, columns, strict=True)]
        if sorted(column.role for column in columns) != sorted(roles[:count]):
            raise PartitionerError(
                f"Line {number} is {text[:60]!r}, but a trace needs one column of times and, "
                f"unless it is Mahimahi's, one of rates. {_ADVICE}"
            )
    if any(column.factor is None for column in columns):
        for number, text in titles + comments:
            if (number, text) != header and _has_unit(_QUANTITY.sub("", text)):
                raise PartitionerError(
                    f"Line {number} is {text[:60]!r}, which names a unit outside the header. "
                    + _ADVICE
                )
    return columns


def time_and_rate(headings: list[str], number: int) -> list[int]:
    """The positions of the only time and the only rate, among more than two columns."""
    found: dict[Role, list[int]] = {"time": [], "rate": []}
    for position, heading in enumerate(headings):
        words = words_of(heading)
        roles = {_ROLE_NAMED[word] for word in set(words) - _VAGUE_RATES if word in _ROLE_NAMED}
        if any(unit["per"] or _rate_factor(unit) for unit in _RATE_UNIT.finditer(heading)):
            roles.add("rate")
        # `upload` and `upload_speed` are rates, but `upload_bytes` and `upload_time` are not.
        if _DIRECTIONS.intersection(words) and _DIRECTIONS.issuperset(set(words) - _VAGUE_RATES):
            roles.add("rate")
        # `ms` is the time, but `rtt_ms` is not.
        if words and time_units(words) == words:
            roles.add("time")
        for role in roles:
            found[role].append(position)
    # Times say when each rate starts, which makes durations beside them needless.
    starts = [p for p in found["time"] if _DURATION_WORDS.isdisjoint(words_of(headings[p]))]
    found["time"] = starts or found["time"]
    for role, positions in found.items():
        if len(positions) != 1:
            raise PartitionerError(
                f"Line {number} heads {len(positions)} columns that clearly hold a {role}. Keep "
                f"only the time and the rate. {_ADVICE}"
            )
    return found["time"] + found["rate"]


def _is_header(text: str, count: int) -> bool:
    """Whether a line is about the columns, as opposed to a title or a comment."""
    without_quantities = _QUANTITY.sub("", text)
    words = words_of(without_quantities)
    if _has_unit(without_quantities) or any(word in _ROLE_NAMED for word in words):
        return True
    if text.startswith("#") or not words:
        return False
    return len(_SEPARATOR.split(text)) == count and (count > 1 or len(text.split()) == 1)


def _has_unit(text: str) -> bool:
    # A lone letter is more often the end of `Anna's` than a unit.
    units = time_units(words_of(text)) + [match[0].strip() for match in _RATE_UNIT.finditer(text)]
    return any(len(unit) > 1 for unit in units)


def _headings(text: str) -> list[str]:
    text = text.lstrip("# \t,;")
    return (_SEPARATOR if _SEPARATOR.search(text) else _SPACE).split(text)


def _column(heading: str, usual: Role, number: int) -> Column:
    """A heading must state one known unit, or have no word that could be an unknown one."""
    words = words_of(heading)
    rates = list(_RATE_UNIT.finditer(heading))
    times = {TIME_UNITS[unit] for unit in time_units(words_of(_RATE_UNIT.sub(" ", heading)))}
    named = {_ROLE_NAMED[word] for word in words if word in _ROLE_NAMED}
    is_scaled = any(re.match(r"[x×]?\d+(?!g\b)", word) for word in words)
    if not is_scaled and len(rates) + len(times) == 1:
        if times and "rate" not in named and "/" not in heading and "per" not in words:
            return _time_column(heading, times.pop(), number)
        if rates and (factor := _rate_factor(rates[0])):
            return Column("rate", factor)
    if len(named) <= 1 and _PLAIN_WORDS.issuperset(words):
        role = named.pop() if named else usual
        return _time_column(heading, None, number) if role == "time" else Column(role, None)
    raise PartitionerError(
        f"Line {number} has the heading {heading[:60]!r}, whose unit is not a known one of time "
        f"or rate. {_ADVICE}"
    )


def _time_column(heading: str, factor: float | None, number: int) -> Column:
    words = words_of(heading)
    holds_durations = not _DURATION_WORDS.isdisjoint(words)
    if not holds_durations and not _OTHER_TIMES.isdisjoint(words):
        raise PartitionerError(
            f"Line {number} has the heading {heading[:60]!r}, which does not say what its times "
            "are. Head them like time_s if each rate starts then, or like duration_s if it lasts "
            "that long."
        )
    return Column("time", factor, holds_durations)


def _rate_factor(unit: re.Match[str]) -> float | None:
    """Bit/s. `Mbit` is short for a rate, but `bytes` is an amount for each row, and gives None."""
    prefix, amount, per = unit.group("prefix", "amount", "per")
    if not per and not (prefix and amount.lower() == "bit"):
        return None
    if len(prefix) > 2:
        prefix = prefix[0]
    ending = per if per and per.lower() == "ps" else "/s"
    return parse_rate(f"1 {prefix}{amount}{ending}")
