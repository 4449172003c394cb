"""Estimating a link from the calls that cross it."""

import math
from collections import deque
from typing import NamedTuple

from partitioner.core.link import Link
from partitioner.wire.pipe_format import Arrival

# The round trip is the shortest of so many, since a longer one has waited for something.
_ROUND_TRIPS = 32
# A rate that was seen this long ago counts e times less than one that is seen now.
_MEMORY_S = 0.5
# A message of a few packets may arrive all at once, whatever the rate.
FEWEST_TELLING_BYTES = 4000
# Threads wake too unevenly to time anything shorter.
_SHORTEST_S = 1e-4


class Transit(NamedTuple):
    """How one call travelled. The server had it for `held_s`. The two moments are the client's."""

    up_bytes: int
    up: Arrival
    held_s: float
    down_bytes: int
    down: Arrival
    sent_s: float
    answered_s: float

    @property
    def round_trip_s(self) -> float:
        """The time in which the call was neither arriving anywhere nor being computed."""
        elapsed_s = self.answered_s - self.sent_s
        return max(0.0, elapsed_s - self.up.taking_s - self.held_s - self.down.taking_s)


class Rate:
    """One direction's rate. The mean is geometric, so that it rises as quickly as it falls."""

    def __init__(self) -> None:
        self.bps: float | None = None
        self.seen_s = -math.inf

    def add(self, size_bytes: int, taking_s: float, now_s: float) -> None:
        """Learn from a message, if it is long enough to tell anything."""
        if size_bytes < FEWEST_TELLING_BYTES:
            return
        seen_bps = 8 * size_bytes / max(taking_s, _SHORTEST_S)
        kept = math.exp((self.seen_s - now_s) / _MEMORY_S)
        self.bps = (self.bps or seen_bps) ** kept * seen_bps ** (1 - kept)
        self.seen_s = now_s


class LinkMeter:
    """Each end of a pipe times the messages that it receives, so the clocks need not agree."""

    def __init__(self) -> None:
        self.rtt_s = 0.0
        self.answered_s = -math.inf
        self._round_trips_s: deque[float] = deque(maxlen=_ROUND_TRIPS)
        self.up = Rate()
        self.down = Rate()

    def add(self, transit: Transit) -> None:
        """Learn from a call that was answered."""
        up_s = transit.up.taking_s
        if not transit.up.was_queued and not transit.down.was_queued:
            self._round_trips_s.append(transit.round_trip_s)
            self.rtt_s = min(self._round_trips_s)
            # The rest of this round trip is a pause of the link, which its rate has to show.
            up_s += transit.round_trip_s - self.rtt_s
        self.up.add(transit.up_bytes, up_s, transit.answered_s)
        self.down.add(transit.down_bytes, transit.down.taking_s, transit.answered_s)
        self.answered_s = transit.answered_s

    @property
    def link(self) -> Link | None:
        """None until a large enough request has crossed.

        A downlink that has carried only short replies is taken to be as fast as the uplink.
        """
        return Link(self.up.bps, self.down.bps, self.rtt_s) if self.up.bps else None
