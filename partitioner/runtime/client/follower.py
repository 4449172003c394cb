"""Following a link that changes: which cut each call takes, and what to do without the server."""

import logging
import time
from contextlib import suppress

from partitioner.core.link import Link
from partitioner.runtime.client.contact import Contact, State
from partitioner.runtime.client.deliveries import Delivery, Piped
from partitioner.runtime.client.menu import Menu
from partitioner.runtime.client.probes import Prober
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.division import Division
from partitioner.wire import Forgotten, Message, NoAnswer

log = logging.getLogger("partitioner")

# A reply is late after this many times its predicted wait, within these bounds on the excess.
_LATE_FACTOR = 1.5
_LEAST_EXCESS_S = 0.03
_MOST_EXCESS_S = 1.0


class Follower:
    """Chooses among the cuts of a `Menu`, by their numbers. `planned` is the best for the link.

    While the server is away, calls run on the device. None waits for it, so an outage delays only
    the calls that were under way. All that holds only if the menu allows running on the device.
    """

    def __init__(self, menu: Menu, tail: RemoteTail) -> None:
        self._menu = menu
        self._tail = tail
        self._prober = Prober(menu, tail)
        self._contact = Contact(tail)
        self.planned = menu.best(self.link)

    @property
    def link(self) -> Link:
        """The estimate."""
        link = self._tail.pipe.meter.link
        assert link
        return link

    def choose(self) -> int:
        """The cut of the next call."""
        menu = self._menu
        contact = self._contact
        contact.update()
        chosen = menu.next_after(self.planned, self.link)
        if chosen != self.planned:
            log.info("Moved to %s at %s.", menu.plans[chosen].label, self.link.describe())
            self.planned = chosen
        if menu.on_device is None or (chosen != menu.on_device and contact.state is State.PRESENT):
            return chosen
        if contact.is_quiet and (probe := self._prober.beside_a_local_call()):
            contact.expect(probe)
        return menu.on_device

    def is_reachable(self) -> bool:
        """Whether the server answers now, and knows this client. Ask before waiting for it."""
        if self._menu.on_device is None:
            return True
        if self._contact.state is not State.PRESENT:
            return False
        pipe = self._tail.pipe
        parcel = pipe.send(*self._tail.roll_call())
        with suppress(NoAnswer):
            pipe.wait(parcel, time.monotonic() + self.link.rtt_s + _MOST_EXCESS_S)
        if not isinstance(parcel.outcome, memoryview):
            self._contact.miss(parcel)
        return self._contact.state is State.PRESENT

    def or_on_device(self, cut: int) -> int:
        """`cut` if that needs no server, or the server is reachable."""
        on_device = self._menu.on_device
        return cut if on_device is None or cut == on_device or self.is_reachable() else on_device

    def dispatch(self, message: Message, division: Division) -> Delivery:
        """Send a request. If the device is allowed to, it takes over when the reply is late."""
        if self._menu.on_device is None:
            delivery = Piped(self._tail, message)
        else:
            wait_s = self._menu.wait_s(division.cut, self.link)
            excess_s = min(max((_LATE_FACTOR - 1) * wait_s, _LEAST_EXCESS_S), _MOST_EXCESS_S)
            delivery = _Hedged(self._tail, message, self._contact, wait_s + excess_s)
        self._prober.after_a_request()
        return delivery


class _Hedged(Piped):
    """A call whose work the device takes up after `patience_s`. Whichever is done first counts."""

    def __init__(
        self, tail: RemoteTail, message: Message, contact: Contact, patience_s: float
    ) -> None:
        super().__init__(tail, message)
        self._contact = contact
        self._patience_s = patience_s
        self._sent_s = time.monotonic()

    @property
    def _late_s(self) -> float:
        """In a stream a request waits behind earlier ones, so each reply gives it more time."""
        return max(self._sent_s, self._tail.pipe.meter.answered_s) + self._patience_s

    def collect(self) -> memoryview | None:
        while not self.is_ready():
            self._tail.pipe.pause(self._late_s - time.monotonic())
        if self._parcel.outcome is None or isinstance(self._parcel.outcome, Forgotten):
            return None
        return self._parcel.reply()

    def is_ready(self) -> bool:
        try:
            return super().is_ready() or time.monotonic() >= self._late_s
        except NoAnswer:
            self._patience_s = 0.0
            return True

    def replaced(self) -> None:
        self._contact.miss(self._parcel)
