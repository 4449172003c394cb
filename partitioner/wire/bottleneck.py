"""When bytes arrive that share one direction of an emulated link. No clock and no sockets here.

Bytes leave in slices, one at a time, at the link's rate of the moment, and arrive a fixed delay
later. Senders take turns, slice by slice. Times are worked out from when the bytes were added, and
not from when the caller looks, so a caller that wakes late loses none of the link's capacity.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

# Each slice costs a wake-up. A slice never joins bytes that were added apart, so the end of a
# message is not held back by the start of the next.
_SLICE_S = 0.01
_PACKET_BYTES = 1500

Sender = TypeVar("Sender", bound=Hashable)


class Rates:
    """Rates that follow one another from `origin_s`, and start again when they run out."""

    def __init__(
        self, durations_s: Sequence[float], rates_bps: Sequence[float], origin_s: float = 0.0
    ) -> None:
        self._origin_s = origin_s
        self._rates_bps = rates_bps
        self._edges_s = [0.0, *itertools.accumulate(durations_s)]
        bits = (time_s * rate for time_s, rate in zip(durations_s, rates_bps, strict=True))
        self._bits = [0.0, *itertools.accumulate(bits)]

    def bits_between(self, start_s: float, end_s: float) -> float:
        """How much can pass in that time."""
        return self._bits_until(end_s) - self._bits_until(start_s)

    def end_s(self, start_s: float, bits: float) -> float:
        """When `bits` have passed."""
        if bits <= 0:
            return start_s
        laps, rest_bits = divmod(self._bits_until(start_s) + bits, self._bits[-1])
        if not rest_bits:
            laps -= 1
            rest_bits = self._bits[-1]
        # The first interval that reaches the goal is never an outage, so its rate is not 0.
        last = bisect.bisect_left(self._bits, rest_bits) - 1
        within_s = self._edges_s[last] + (rest_bits - self._bits[last]) / self._rates_bps[last]
        return max(start_s, self._origin_s + laps * self._edges_s[-1] + within_s)

    def _bits_until(self, time_s: float) -> float:
        laps, within_s = divmod(time_s - self._origin_s, self._edges_s[-1])
        now = bisect.bisect_right(self._edges_s, within_s, hi=len(self._rates_bps)) - 1
        since_bits = (within_s - self._edges_s[now]) * self._rates_bps[now]
        return laps * self._bits[-1] + self._bits[now] + since_bits


class Bottleneck(Generic[Sender]):
    """One direction. Every `now_s` must be at least the one before."""

    def __init__(self, rates: Rates, delay_s: float) -> None:
        self._rates = rates
        self._delay_s = delay_s
        # The state below is that at this time.
        self._now_s = 0.0
        # In the order of the senders' turns. The first one's first bytes are now leaving.
        self._waiting: dict[Sender, deque[memoryview]] = {}
        self._slice_bytes = 0
        self._unsent_bits = 0.0
        self._in_flight: deque[tuple[float, Sender, memoryview]] = deque()

    def add(self, now_s: float, sender: Sender, data: bytes) -> None:
        """Send `data` after the sender's earlier bytes. Empty data takes its turn like any."""
        self._advance(now_s)
        was_idle = not self._waiting
        self._waiting.setdefault(sender, deque()).append(memoryview(data))
        if was_idle:
            self._begin_slice()

    def drop(self, now_s: float, sender: Sender) -> None:
        """Forget what a sender has not yet sent."""
        self._advance(now_s)
        was_sending = next(iter(self._waiting), None) == sender
        self._waiting.pop(sender, None)
        if was_sending:
            self._begin_slice()

    def change(self, now_s: float, rates: Rates, delay_s: float) -> None:
        """From now on, the link is another. That holds for the rest of a slice too."""
        self._advance(now_s)
        self._rates = rates
        self._delay_s = delay_s

    def arrived(self, now_s: float) -> list[tuple[Sender, memoryview]]:
        """Take what has arrived, in order."""
        self._advance(now_s)
        found = []
        while self._in_flight and self._in_flight[0][0] <= now_s:
            _, sender, data = self._in_flight.popleft()
            found.append((sender, data))
        return found

    @property
    def next_arrival_s(self) -> float:
        """Infinite if nothing is on its way."""
        if self._in_flight:
            return self._in_flight[0][0]
        if self._waiting:
            return self._rates.end_s(self._now_s, self._unsent_bits) + self._delay_s
        return math.inf

    def _advance(self, now_s: float) -> None:
        while self._waiting:
            end_s = self._rates.end_s(self._now_s, self._unsent_bits)
            if end_s > now_s:
                self._unsent_bits -= self._rates.bits_between(self._now_s, now_s)
                break
            self._now_s = end_s
            self._end_slice()
            self._begin_slice()
        self._now_s = now_s

    def _begin_slice(self) -> None:
        if queue := next(iter(self._waiting.values()), None):
            fitting_bytes = self._rates.bits_between(self._now_s, self._now_s + _SLICE_S) / 8
            self._slice_bytes = min(len(queue[0]), max(_PACKET_BYTES, int(fitting_bytes)))
            self._unsent_bits = 8.0 * self._slice_bytes

    def _end_slice(self) -> None:
        sender = next(iter(self._waiting))
        queue = self._waiting.pop(sender)
        data = queue.popleft()
        self._in_flight.append((self._now_s + self._delay_s, sender, data[: self._slice_bytes]))
        if len(data) > self._slice_bytes:
            queue.appendleft(data[self._slice_bytes :])
        if queue:
            self._waiting[sender] = queue
