"""What passes through a pipe: one gRPC stream that carries many calls, and keeps their order.

Calls of their own would share the link, and all arrive late. In a pipe the first arrives first, so
that the server can compute while the next is on its way.

Each request and each reply is a head, followed by its bytes in pieces. An empty piece from the
server only shows that a request is still arriving.
"""

import struct
import time
from enum import IntEnum
from typing import NamedTuple

# The call's name, the request's length, and the size of piece that the caller wants.
REQUEST = struct.Struct("<16sQQ")
# The `Outcome`, the reply's length, the request's `Arrival`, and how long the server then had it.
REPLY = struct.Struct("<BQddd")


class Outcome(IntEnum):
    """Unless a call was answered, its reply is the reason as UTF-8."""

    ANSWERED = 0
    REFUSED = 1
    FORGOTTEN = 2


class Arrival(NamedTuple):
    """For how long nothing came before a message's head, and how long its bytes then took."""

    idle_s: float
    taking_s: float

    @property
    def was_queued(self) -> bool:
        """Whether it came so soon after the last message that it may have waited for that."""
        return self.idle_s < 0.002 + 0.2 * self.taking_s


class ArrivalClock:
    """Times the messages that one end of a pipe receives."""

    def __init__(self) -> None:
        self._head_s = 0.0
        self._end_s = -float("inf")

    def head(self) -> None:
        """A message begins to arrive."""
        self._head_s = time.monotonic()

    def end(self) -> Arrival:
        """It has arrived."""
        idle_s = self._head_s - self._end_s
        self._end_s = time.monotonic()
        return Arrival(idle_s, self._end_s - self._head_s)
