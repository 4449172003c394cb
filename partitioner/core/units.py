"""Reading and writing rates, durations, sizes and shapes."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from partitioner.core.errors import PartitionerError

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*")
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12} | {
    f"{letter}i": 1024.0**power for power, letter in enumerate("kmgt", 1)
}
_RATE_UNIT = re.compile(r"((?i:[kmgt]i?)?)(b|B|(?i:bits?|bytes?))(?i:ps|/s|/sec)")
TIME_UNITS = {
    name: seconds
    for seconds, names in {
        1e-9: ("ns", "nsec", "nsecs", "nanos", "nanosecond", "nanoseconds"),
        1e-6: ("us", "µs", "μs", "usec", "usecs", "micros", "microsecond", "microseconds"),
        1e-3: ("ms", "msec", "msecs", "millis", "millisec", "millisecond", "milliseconds"),
        1.0: ("s", "sec", "secs", "second", "seconds"),
        60.0: ("min", "mins", "minute", "minutes"),
        3600.0: ("h", "hour", "hours"),
    }.items()
    for name in names
}
_BYTES = {f"{prefix}b": factor for prefix, factor in _PREFIXES.items()} | {"bytes": 1.0}


def parse_rate(rate: str | float) -> float:
    """Bit/s from a number of them, or from text such as `20Mbps`, `20 Mbit/s` or `2.5MB/s`."""
    units = {}
    if isinstance(rate, str) and (match := _RATE_UNIT.search(rate)):
        if match[0].isupper() and match[0].endswith("BPS"):
            raise PartitionerError(
                f"The rate {rate!r} could mean bits or bytes. Write it as Mbit/s or as MB/s."
            )
        in_bytes = match[2] == "B" or match[2].lower().startswith("byte")
        units[match[0].lower()] = _PREFIXES[match[1].lower()] * (8 if in_bytes else 1)
    rate_bps = parse_quantity(rate, "rate", units, "20Mbps, 20 Mbit/s or 2.5MB/s")
    if rate_bps == 0:
        raise PartitionerError(f"The rate {rate!r} is zero. Give a rate such as 20Mbps.")
    return rate_bps


def parse_seconds(duration: str | float) -> float:
    """Seconds from a number of them, or from text such as `30ms`."""
    return parse_quantity(duration, "duration", TIME_UNITS, "30ms or 1.5s")


def parse_bytes(size: str | float) -> int:
    """Bytes from a number of them, or from text such as `512MB` or `2GiB`."""
    return round(parse_quantity(size, "size", _BYTES, "150kB, 512MB or 2GiB"))


def parse_watts(power: str | float) -> float:
    """Watts from a number of them, or from text such as `5W`."""
    return parse_quantity(power, "power", {"w": 1.0, "mw": 1e-3}, "5W or 800mW")


def parse_share(share: str | float) -> float:
    """A fraction, from `1%` or `0.01`. A bare 1 or more could be either, and is refused."""
    text = str(share).strip()
    try:
        fraction = float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction < (math.inf if text.endswith("%") else 1):
        raise PartitionerError(f"Cannot read the share {share!r}. Write it like 1% or 0.01.")
    return fraction


def parse_quantity(given: str | float, what: str, units: Mapping[str, float], like: str) -> float:
    """A finite, non-negative number. Text needs one of `units` (lower case), unless it is zero."""
    if isinstance(given, str):
        match = _QUANTITY.fullmatch(given)
        if not match:
            raise PartitionerError(f"Cannot read the {what} {given!r}. Write it like {like}.")
        value = float(match[1])
        unit = match[2].lower()
        if unit not in units and (unit or value):
            problem = "an unknown unit" if unit else "no unit"
            raise PartitionerError(f"The {what} {given!r} has {problem}. Write it like {like}.")
        value *= units.get(unit, 1.0)
    else:
        value = float(given)
    if not math.isfinite(value) or value < 0:
        raise PartitionerError(f"The {what} {given!r} must be finite and not negative.")
    return value


def format_number(value: float, digits: int = 3) -> str:
    """`value` to `digits` significant digits, with no exponent."""
    rounded = float(f"{value:.{digits}g}")
    if rounded == 0:
        return "0"
    return f"{rounded:.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def format_seconds(duration_s: float) -> str:
    """Such as `12.3 ms`."""
    return _format(duration_s, {"µs": 1e-6, "ms": 1e-3, "s": 1.0}) if duration_s else "0 s"


def format_bytes(size_bytes: float) -> str:
    """Such as `4.82 MB`, in powers of 1,000."""
    if size_bytes < 1000:
        return f"{size_bytes:.0f} B"
    return _format(size_bytes, {"kB": 1e3, "MB": 1e6, "GB": 1e9})


def format_rate(rate_bps: float) -> str:
    """Such as `20.0 Mbit/s`."""
    return _format(rate_bps, {"bit/s": 1.0, "kbit/s": 1e3, "Mbit/s": 1e6, "Gbit/s": 1e9})


def format_share(fraction: float) -> str:
    """Such as `0.4%`, with up to two significant digits."""
    return f"{Decimal(f'{100 * fraction + 0:.2g}'):f}%"


def format_shape(shape: Iterable[int]) -> str:
    """Such as `8x3x224x224`."""
    return "x".join(map(str, shape)) or "scalar"


def format_dtype(dtype: object) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def _format(value: float, units: Mapping[str, float]) -> str:
    reached = [unit for unit, factor in units.items() if float(f"{abs(value):.3g}") >= factor]
    unit = reached[-1] if reached else next(iter(units))
    return f"{format_number(value / units[unit])} {unit}"
