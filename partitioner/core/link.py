"""The network between two machines."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from partitioner.core.errors import PartitionerError
from partitioner.core.files import Document
from partitioner.core.units import format_rate, format_seconds, parse_rate, parse_seconds


class Radio(msgspec.Struct, frozen=True):
    """A radio draws α × rate + β. The two α are in mW per Mbit/s, and β is in mW."""

    alpha_up: float
    alpha_down: float
    beta: float

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in msgspec.structs.astuple(self)):
            raise PartitionerError(f"{self} needs finite values that are not negative.")


@dataclass(frozen=True, init=False, repr=False)
class Link(Document):
    """Two rates and a round trip, given as text with units or as bit/s and seconds.

    The downlink defaults to the uplink. `radio` is needed for energy only.
    """

    FORMAT: ClassVar[str] = "link"

    uplink_bps: float
    downlink_bps: float
    rtt_s: float
    radio: Radio | None = None
    name: str | None = None

    def __init__(
        self,
        uplink: str | float,
        downlink: str | float | None = None,
        rtt: str | float = 0.0,
        *,
        radio: Radio | None = None,
        name: str | None = None,
    ) -> None:
        vars(self).update(
            uplink_bps=parse_rate(uplink),
            downlink_bps=parse_rate(uplink if downlink is None else downlink),
            rtt_s=parse_seconds(rtt),
            radio=radio,
            name=name,
        )

    def __post_init__(self) -> None:
        """Check a link that was read from a file, which does not pass through `__init__`."""
        Link(self.uplink_bps, self.downlink_bps, self.rtt_s)

    def __repr__(self) -> str:
        return f"<Link {self.describe()}>"

    @staticmethod
    def preset(name: str) -> "Link":
        """The link `3g`, `4g` or `wifi`."""
        if name.lower() not in PRESETS:
            raise PartitionerError(f"No link preset is named {name!r}. Use 3g, 4g or wifi.")
        return PRESETS[name.lower()]

    def at(self, uplink_bps: float) -> "Link":
        """This link at another uplink, with the downlink the same multiple of it."""
        downlink_bps = uplink_bps * (self.downlink_bps / self.uplink_bps)
        return Link(uplink_bps, downlink_bps, self.rtt_s, radio=self.radio)

    def describe(self) -> str:
        """Such as `4g (5.85 Mbit/s up, 13.8 Mbit/s down, 50.0 ms round trip)`."""
        figures = (
            f"{format_rate(self.uplink_bps)} up, {format_rate(self.downlink_bps)} down, "
            f"{format_seconds(self.rtt_s)} round trip"
        )
        return f"{self.name} ({figures})" if self.name else figures


PRESETS = {
    "3g": Link(1.1e6, 2.0275e6, 0.1, radio=Radio(868.98, 122.12, 817.88), name="3g"),
    "4g": Link(5.85e6, 13.76e6, 0.05, radio=Radio(438.39, 51.97, 1288.04), name="4g"),
    "wifi": Link(18.88e6, 54.97e6, 0.01, radio=Radio(283.17, 137.01, 132.86), name="wifi"),
}


def as_link(link: Link | str) -> Link:
    """`link`, or the preset that it names."""
    if isinstance(link, str):
        return Link.preset(link)
    if not isinstance(link, Link):
        raise PartitionerError(f"{link!r} is not a link. Use pt.Link(uplink='20Mbps') or '4g'.")
    return link


class RateTrace(msgspec.Struct, frozen=True):
    """One direction's rate over time: `rates_bps[k]` lasts for `durations_s[k]`, and may be 0."""

    durations_s: tuple[float, ...]
    rates_bps: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.durations_s) != len(self.rates_bps):
            raise PartitionerError("A trace needs one duration for each rate.")
        if not all(0 < duration_s < math.inf for duration_s in self.durations_s):
            raise PartitionerError("A trace's durations must be positive and finite.")
        if not any(self.rates_bps) or not all(0 <= rate < math.inf for rate in self.rates_bps):
            raise PartitionerError("A trace's rates must be finite, not negative and not all 0.")

    def part(self, start_s: float, duration_s: float) -> "RateTrace":
        """The rates from `start_s` on, for up to `duration_s`."""
        durations_s = []
        rates_bps = []
        edges_s = itertools.pairwise(itertools.accumulate(self.durations_s, initial=-start_s))
        for (begin_s, end_s), rate_bps in zip(edges_s, self.rates_bps, strict=True):
            if (within_s := min(end_s, duration_s) - max(begin_s, 0.0)) > 0:
                durations_s.append(within_s)
                rates_bps.append(rate_bps)
        if not any(rates_bps):
            raise PartitionerError(
                f"A trace's rate is 0 for all of the {format_seconds(duration_s)} that are used."
            )
        return RateTrace(tuple(durations_s), tuple(rates_bps))
