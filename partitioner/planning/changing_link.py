"""How long a step's transfers take while the link's rates change.

A transfer goes on through each change. With 8 Mbit to send from second 1 of

    second   0   1   2   3
    Mbit/s   4   4   0   8

it sends 4 Mbit in the first second, waits for one, and ends half a second later. A rate trace that
runs out starts again.
"""

from typing import NamedTuple

import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.core.link import RateTrace
from partitioner.planning.cost import Floats

# A longer run of steps takes its pace from this many, rounded up to whole laps of the rates.
_ENOUGH_STEPS = 500
_STEPS_AT_ONCE = 256


class Exchange(NamedTuple):
    """One step as the link sees it: up, a wait for the far side, down, and the device's work."""

    up_bits: float
    wait_s: float
    down_bits: float
    device_s: float


class Transfers(NamedTuple):
    """An exchange that starts at each of `starts_s`, for `shares` of the rate trace's time."""

    starts_s: Floats
    shares: Floats
    up_s: Floats
    down_s: Floats


class Direction:
    """The first `duration_s` of one direction's rate trace, multiplied by `factor`."""

    def __init__(self, rate_trace: RateTrace, duration_s: float, factor: float = 1.0) -> None:
        starts_s = np.append(0.0, np.cumsum(rate_trace.durations_s)[:-1])
        within = starts_s < duration_s
        self.duration_s = duration_s
        self.edges_s = np.append(starts_s[within], duration_s)
        self.rates_bps = factor * np.array(rate_trace.rates_bps)[within]
        self._sent_bits = np.append(0.0, np.cumsum(self.rates_bps * np.diff(self.edges_s)))
        self.mean_bps = float(self._sent_bits[-1] / duration_s)
        if not self.mean_bps:
            raise PartitionerError("One trace has a rate of 0 for as long as the other lasts.")

    def rates_at(self, times_s: Floats) -> Floats:
        """The rate at each time within the first lap."""
        rates_bps: Floats = self.rates_bps[np.searchsorted(self.edges_s, times_s, side="right") - 1]
        return rates_bps

    def ends_s(self, starts_s: Floats, bits: float) -> Floats:
        """When `bits` have passed, from each start. Negative bits look back from an end."""
        if not bits:
            return starts_s
        lap_bits = self._sent_bits[-1]
        laps, within_s = np.divmod(starts_s, self.duration_s)
        goal_bits = np.interp(within_s, self.edges_s, self._sent_bits) + bits
        more_laps = np.ceil(goal_bits / lap_bits) - 1
        last_bits = np.clip(goal_bits - more_laps * lap_bits, np.finfo(float).tiny, lap_bits)
        # The first interval that reaches the goal is never an outage, so its rate is not 0.
        last = np.searchsorted(self._sent_bits, last_bits) - 1
        rest_s = (last_bits - self._sent_bits[last]) / self.rates_bps[last]
        ends_s: Floats = (laps + more_laps) * self.duration_s + self.edges_s[last] + rest_s
        return ends_s


class ChangingLink:
    """Both directions, for as long as both last. `ratio` gives the downlink if that is None."""

    def __init__(self, uplink: RateTrace, downlink: RateTrace | None, ratio: float) -> None:
        self.duration_s = min(sum(way.durations_s) for way in (uplink, downlink or uplink))
        self.up = Direction(uplink, self.duration_s)
        if downlink:
            self.down = Direction(downlink, self.duration_s)
        else:
            self.down = Direction(uplink, self.duration_s, ratio)
        # Between two of these, both rates are steady.
        self.edges_s = np.union1d(self.up.edges_s, self.down.edges_s)

    def transfers(self, exchange: Exchange) -> Transfers:
        """The exchange at enough starts to give its exact mean over the rate trace.

        Its times are linear in its start, except where a transfer begins or ends just as its rate
        changes. So the middle of each span between such starts has that span's mean.
        """
        up = self.up
        down = self.down
        down_starts_s = np.append(down.edges_s, down.ends_s(down.edges_s, -exchange.down_bits))
        up_ends_s = np.append(up.edges_s, down_starts_s - exchange.wait_s)
        bends_s = up.ends_s(up_ends_s, -exchange.up_bits) % self.duration_s
        bounds_s = np.union1d(self.edges_s, bends_s)
        starts_s = (bounds_s[:-1] + bounds_s[1:]) / 2
        shares = np.diff(bounds_s) / self.duration_s
        return Transfers(starts_s, shares, *self._transfer_s(exchange, starts_s))

    def in_a_row_s(self, exchange: Exchange, count: int) -> float:
        """How long `count` steps take, one after another from the start of the rate trace."""
        now_s = 0.0
        done = 0
        while done < min(count, _ENOUGH_STEPS):
            lap_end_s = now_s + self.duration_s
            while done < count and now_s < lap_end_s:
                steps_s = self._equal_steps_s(exchange, now_s, lap_end_s)[: count - done]
                now_s += float(steps_s.sum())
                done += len(steps_s)
        return now_s * count / done

    def _equal_steps_s(self, exchange: Exchange, from_s: float, to_s: float) -> Floats:
        """The step that starts at `from_s`, and those after it that take just as long."""
        first_s = self._step_s(exchange, np.array([from_s])).item()
        starts_s = from_s + first_s * np.arange(_STEPS_AT_ONCE)
        steps_s = self._step_s(exchange, starts_s[starts_s < to_s])
        is_equal = np.abs(steps_s - first_s) <= 1e-6 * first_s
        return steps_s[np.logical_and.accumulate(is_equal)]

    def _step_s(self, exchange: Exchange, starts_s: Floats) -> Floats:
        up_s, down_s = self._transfer_s(exchange, starts_s)
        return up_s + exchange.wait_s + down_s + exchange.device_s

    def _transfer_s(self, exchange: Exchange, starts_s: Floats) -> tuple[Floats, Floats]:
        up_ends_s = self.up.ends_s(starts_s, exchange.up_bits)
        down_starts_s = up_ends_s + exchange.wait_s
        down_ends_s = self.down.ends_s(down_starts_s, exchange.down_bits)
        return np.maximum(up_ends_s - starts_s, 0), np.maximum(down_ends_s - down_starts_s, 0)
