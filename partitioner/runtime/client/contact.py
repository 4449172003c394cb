"""Whether the server can be counted on, and getting back to one that cannot, without waiting."""

import logging
import math
import time
from enum import Enum

from partitioner.core.errors import PartitionerError
from partitioner.runtime.client.tail import RemoteTail
from partitioner.wire import Forgotten, NoAnswer, Parcel

log = logging.getLogger("partitioner")

# A connection that has owed an answer for so long is dialled anew, since TCP backs off for longer
# and longer in an outage.
_PATIENCE_S = 3.0
_REJOIN_PAUSE_S = 30.0


class State(Enum):
    """A server that misses a call is `LATE` until it has answered all that it was sent.

    One that has lost this client's place has `FORGOTTEN` it, and the client is then `REJOINING`.
    """

    PRESENT = 1
    LATE = 2
    FORGOTTEN = 3
    REJOINING = 4


class Contact:
    """`update` brings `state` up to date with the answers that have come."""

    def __init__(self, tail: RemoteTail) -> None:
        self.state = State.PRESENT
        self._tail = tail
        self._pipe = tail.pipe
        # The calls that no frame waits for, each with the time at which that began.
        self._owed: dict[Parcel, float] = {}
        self._rejoining: list[Parcel] = []
        self._rejoin_at_s = -math.inf

    @property
    def is_quiet(self) -> bool:
        """Whether a probe would have the link to itself, and be of use."""
        return not self._owed and self.state in (State.PRESENT, State.LATE)

    def expect(self, parcel: Parcel) -> None:
        """Watch for the answer to a call that no frame waits for."""
        self._owed[parcel] = time.monotonic()

    def miss(self, parcel: Parcel) -> None:
        """The server has not answered this call in time, or did not know the client."""
        self.expect(parcel)
        self._pipe.forget(parcel)
        if self.state is State.PRESENT:
            self.state = State.LATE

    def update(self) -> None:
        """Read what has come, and take the next step towards a place on the server."""
        try:
            self._read_answers()
            self._rejoin()
        except NoAnswer:
            self._hang_up()
        except PartitionerError as error:
            log.warning("This client cannot rejoin its server, and runs on the device. %s", error)
            self._rejoin_at_s = time.monotonic() + _REJOIN_PAUSE_S
            self._hang_up()

    def _read_answers(self) -> None:
        for parcel in [parcel for parcel in self._owed if self._pipe.is_answered(parcel)]:
            del self._owed[parcel]
            if self.state is State.LATE and not self._owed:
                self.state = State.PRESENT
            if isinstance(parcel.outcome, Forgotten) and self.state is not State.REJOINING:
                self.state = State.FORGOTTEN
        waiting_since_s = max(
            min(self._owed.values(), default=math.inf), self._pipe.meter.answered_s
        )
        if time.monotonic() - waiting_since_s > _PATIENCE_S and self.state is not State.REJOINING:
            self._hang_up()

    def _rejoin(self) -> None:
        if self.state is State.FORGOTTEN and time.monotonic() >= self._rejoin_at_s:
            self._rejoining = [self._pipe.send(*call) for call in self._tail.reopening()]
            self.state = State.REJOINING
        elif self.state is State.REJOINING and all(map(self._pipe.is_answered, self._rejoining)):
            self._tail.check_reopening([parcel.reply() for parcel in self._rejoining])
            self._pipe.send(*self._tail.ready())
            self._rejoining = []
            self._owed.clear()
            self.state = State.PRESENT

    def _hang_up(self) -> None:
        self._pipe.reset()
        self._owed.clear()
        self._rejoining = []
        has_a_place = self.state in (State.PRESENT, State.LATE)
        self.state = State.LATE if has_a_place else State.FORGOTTEN
