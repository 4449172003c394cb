"""Keeping the estimate of a link fresh where a client's own calls do not."""

import time

from partitioner.runtime.client.menu import Menu
from partitioner.runtime.client.tail import RemoteTail
from partitioner.wire import FEWEST_TELLING_BYTES, Parcel, probe_message

# Probes come at intervals of this share of the time since the server was last used, within bounds.
_BACKOFF = 0.1
_SHORTEST_INTERVAL_S = 0.1
_LONGEST_INTERVAL_S = 2.0
# A probe takes about this long in each direction, and is at most this share of the smallest call.
_PROBE_S = 0.03
_SHARE = 0.25
_SMALLEST_BYTES = 3 * FEWEST_TELLING_BYTES // 2
_FIRST_BYTES = 16_000
_PINGS = 3


class Prober:
    """Makes the first estimate. Later it probes only a direction that has not been timed lately."""

    def __init__(self, menu: Menu, tail: RemoteTail) -> None:
        self._pipe = tail.pipe
        self._most_up_bytes = tail.room_bytes - 4
        remote = [plan for number, plan in enumerate(menu.plans) if number != menu.on_device]
        self._up_bytes = min((plan.up_bytes for plan in remote), default=0)
        self._down_bytes = max((plan.down_bytes for plan in remote), default=0)
        self._has_a_choice = len(menu.plans) > 1
        for _ in range(_PINGS):
            self._pipe.wait(self._send(0, 0))
        self._pipe.wait(self._send(_FIRST_BYTES, _FIRST_BYTES))
        self._used_s = time.monotonic()
        self._probed_s = self._used_s

    def after_a_request(self) -> None:
        """A call has just been sent. It may be too small to time, so a probe may follow it."""
        self._used_s = time.monotonic()
        self._probe(_LONGEST_INTERVAL_S)

    def beside_a_local_call(self) -> Parcel | None:
        """The probe, if one was due."""
        interval_s = _BACKOFF * (time.monotonic() - self._used_s)
        return self._probe(min(max(interval_s, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S))

    def _probe(self, interval_s: float) -> Parcel | None:
        meter = self._pipe.meter
        now_s = time.monotonic()
        if not self._has_a_choice or now_s - self._probed_s < interval_s:
            return None
        sizes_bytes = [
            int(max(min((rate.bps or 0) / 8 * _PROBE_S, _SHARE * call_bytes), _SMALLEST_BYTES))
            if now_s - rate.seen_s >= interval_s
            else 0
            for rate, call_bytes in ((meter.up, self._up_bytes), (meter.down, self._down_bytes))
        ]
        if not any(sizes_bytes):
            return None
        self._probed_s = now_s
        return self._send(*sizes_bytes)

    def _send(self, up_bytes: int, down_bytes: int) -> Parcel:
        return self._pipe.send(
            "Probe", probe_message(min(up_bytes, self._most_up_bytes), down_bytes)
        )
