"""Following a link that changes: which cut each call takes, and what to do without the server."""

import logging
import math
import time
from contextlib import suppress

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.runtime.client.deliveries import Delivery, Piped
from partitioner.runtime.client.menu import Menu
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.division import Division
from partitioner.wire import FEWEST_TELLING_BYTES, Forgotten, Message, NoAnswer, Parcel

log = logging.getLogger("partitioner")

# A reply is late after this many times its predicted wait, within these bounds on the excess.
_LATE_FACTOR = 1.5
_LEAST_EXCESS_S = 0.03
_MOST_EXCESS_S = 1.0
# A connection that has owed an answer for so long is dialled anew, since TCP backs off for longer
# and longer in an outage.
_PATIENCE_S = 3.0
# Probes come at intervals of this share of the time since the server was last used, within bounds.
_PROBE_BACKOFF = 0.1
_PROBE_INTERVALS_S = (0.1, 2.0)
# A probe takes about this long on the link, and is at most this share of the smallest request.
_PROBE_S = 0.03
_PROBE_SHARE = 0.25
_SMALLEST_PROBE_BYTES = 3 * FEWEST_TELLING_BYTES // 2
_FIRST_PROBES_BYTES = (0, 0, 0, 16_000)
_REJOIN_PAUSE_S = 30.0


class Follower:
    """Chooses among the cuts of a `Menu`, by their numbers. `planned` is the best for the link.

    Once the server is late or gone, calls run on the device until it has answered all that it was
    sent. Nothing here waits for it, so an outage delays only the calls that were under way.
    """

    def __init__(self, menu: Menu, tail: RemoteTail) -> None:
        self._menu = menu
        self._tail = tail
        self._pipe = tail.pipe
        for size_bytes in _FIRST_PROBES_BYTES:
            self._pipe.wait(self._send_probe(size_bytes))
        self.planned = menu.best(self.link)
        # The calls that no frame waits for, each with the time at which that began.
        self._owed: dict[Parcel, float] = {}
        self._missed_s = -math.inf
        self._used_s = time.monotonic()
        self._probed_s = self._used_s
        self._rejoin_at_s: float | None = None
        self._rejoining: list[Parcel] = []

    @property
    def link(self) -> Link:
        """The estimate."""
        link = self._pipe.meter.link
        assert link
        return link

    def choose(self) -> int:
        """The cut of the next call."""
        menu = self._menu
        self._read_answers()
        chosen = menu.next_after(self.planned, self.link)
        if chosen != self.planned:
            log.info("Moved to %s at %s.", menu.plans[chosen].label, self.link.describe())
            self.planned = chosen
        if menu.on_device is not None and (chosen == menu.on_device or self._is_away()):
            self._reach_out()
            return menu.on_device
        self._used_s = time.monotonic()
        return chosen

    def or_on_device(self, cut: int) -> int:
        """`cut` if the server answers now. For a call that would otherwise wait for it."""
        if self._menu.on_device in (None, cut):
            return cut
        parcel = self._send_probe(0)
        with suppress(NoAnswer):
            if self._pipe.wait(parcel, time.monotonic() + self.link.rtt_s + _MOST_EXCESS_S):
                return cut
        self.miss(parcel)
        assert self._menu.on_device is not None
        return self._menu.on_device

    def dispatch(self, message: Message, division: Division) -> Delivery:
        """Send a request. If the device is allowed to, it takes over when the reply is late."""
        if self._menu.on_device is None:
            return Piped(self._tail, message)
        wait_s = self._menu.wait_s(division.cut, self.link)
        excess_s = min(max((_LATE_FACTOR - 1) * wait_s, _LEAST_EXCESS_S), _MOST_EXCESS_S)
        return _Hedged(self._tail, message, self, wait_s + excess_s)

    def miss(self, parcel: Parcel) -> None:
        """The server has not answered this in time, and nobody waits for it any more."""
        self._missed_s = time.monotonic()
        self._owed[parcel] = self._missed_s
        self._pipe.forget(parcel)

    def _is_away(self) -> bool:
        is_behind = any(since_s <= self._missed_s for since_s in self._owed.values())
        is_silent = self._pipe.meter.answered_s < self._missed_s
        return is_behind or is_silent or self._rejoin_at_s is not None

    def _read_answers(self) -> None:
        now_s = time.monotonic()
        try:
            for parcel in [parcel for parcel in self._owed if self._pipe.is_answered(parcel)]:
                del self._owed[parcel]
                if isinstance(parcel.outcome, Forgotten) and self._rejoin_at_s is None:
                    self._rejoin_at_s = now_s
            if self._rejoining and all(map(self._pipe.is_answered, self._rejoining)):
                self._rejoin_at_s = now_s + _REJOIN_PAUSE_S
                self._tail.check_reopening([parcel.reply() for parcel in self._rejoining])
                self._rejoin_at_s = None
                self._rejoining = []
        except NoAnswer:
            self._give_up()
        except PartitionerError as error:
            log.warning("This client cannot rejoin its server, and runs on the device. %s", error)
            self._give_up()
        if any(now_s - since_s > _PATIENCE_S for since_s in self._owed.values()):
            self._give_up()

    def _give_up(self) -> None:
        self._pipe.reset()
        self._owed.clear()
        self._rejoining = []
        self._missed_s = time.monotonic()

    def _reach_out(self) -> None:
        """Ask a server that has forgotten this client for a place, or else probe the link."""
        now_s = time.monotonic()
        if self._owed or self._rejoining:
            return
        if self._rejoin_at_s is not None:
            if now_s >= self._rejoin_at_s:
                self._rejoining = [self._pipe.send(*call) for call in self._tail.reopening()]
            return
        least_s, most_s = _PROBE_INTERVALS_S
        interval_s = min(max(_PROBE_BACKOFF * (now_s - self._used_s), least_s), most_s)
        if now_s - self._probed_s >= interval_s and self._menu.least_up_bytes is not None:
            size_bytes = min(
                self.link.uplink_bps / 8 * _PROBE_S, _PROBE_SHARE * self._menu.least_up_bytes
            )
            self._owed[self._send_probe(max(int(size_bytes), _SMALLEST_PROBE_BYTES))] = now_s
            self._probed_s = now_s

    def _send_probe(self, size_bytes: int) -> Parcel:
        """Its first four bytes ask for an empty reply."""
        return self._pipe.send("Probe", [bytes(4 + min(size_bytes, self._tail.room_bytes - 4))])


class _Hedged(Piped):
    """A call whose work the device takes up after `patience_s`. Whichever is done first counts."""

    def __init__(
        self, tail: RemoteTail, message: Message, follower: Follower, patience_s: float
    ) -> None:
        super().__init__(tail, message)
        self._follower = follower
        self._patience_s = patience_s
        self._sent_s = time.monotonic()

    @property
    def _late_s(self) -> float:
        """In a stream a request waits behind earlier ones, so each reply gives it more time."""
        return max(self._sent_s, self._tail.pipe.meter.answered_s) + self._patience_s

    def collect(self) -> memoryview | None:
        while not self.is_ready():
            self._tail.pipe.pause(self._late_s - time.monotonic())
            self._tail.pipe.wake.clear()
        if self._parcel.outcome is None or isinstance(self._parcel.outcome, Forgotten):
            return None
        return self._parcel.reply()

    def is_ready(self) -> bool:
        try:
            return super().is_ready() or time.monotonic() >= self._late_s
        except NoAnswer:
            self._patience_s = 0.0
            return True

    def abandon(self) -> None:
        self._follower.miss(self._parcel)
