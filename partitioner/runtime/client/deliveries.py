"""The ways in which a request gets to the server, and its reply comes back."""

from abc import ABC, abstractmethod

from partitioner.runtime.client.tail import RemoteTail
from partitioner.wire import Forgotten, Message, Transit


class Delivery(ABC):
    """One `Run` request on its way."""

    @abstractmethod
    def collect(self) -> memoryview | None:
        """Wait for the reply. After `NoAnswer`, this can be called again.

        None means that the device should do the server's work itself, unless `has_reply` soon.
        """

    def is_ready(self) -> bool:
        """Whether waiting elsewhere would bring `collect` no nearer to its end."""
        return True

    def has_reply(self) -> bool:
        """Whether the reply is here."""
        return False

    @property
    def transit(self) -> Transit | None:
        """How the request and its reply travelled, if that was timed."""
        return None

    def detach(self) -> None:  # noqa: B027
        """Stop depending on the tensors that the message was made from."""

    def replaced(self) -> None:  # noqa: B027
        """The device has done the server's work, since no reply came."""

    def abandon(self) -> None:  # noqa: B027
        """The reply is no longer wanted."""


class Direct(Delivery):
    """A call of its own, which is the quickest way when nothing overlaps."""

    def __init__(self, tail: RemoteTail, message: Message) -> None:
        self._tail = tail
        self._message = message

    def collect(self) -> memoryview:
        return self._tail.send("Run", self._message)

    def detach(self) -> None:
        self._message = [b"".join(self._message)]


class Piped(Delivery):
    """A call in the tail's pipe. It travels while the device goes on computing."""

    def __init__(self, tail: RemoteTail, message: Message) -> None:
        self._tail = tail
        self._parcel = tail.pipe.send("Run", message)
        self._openings = tail.openings

    def collect(self) -> memoryview | None:
        tail = self._tail
        tail.pipe.wait(self._parcel)
        if isinstance(self._parcel.outcome, Forgotten):
            # Every request that was under way gets this answer, and the first one mends it.
            if self._openings == tail.openings:
                tail.reopen(self._parcel.outcome)
            self._openings = tail.openings
            self._parcel = tail.pipe.send("Run", list(self._parcel.pieces[1:]))
            tail.pipe.wait(self._parcel)
        return self._parcel.reply()

    def is_ready(self) -> bool:
        return self._tail.pipe.is_answered(self._parcel)

    def has_reply(self) -> bool:
        return isinstance(self._parcel.outcome, memoryview)

    @property
    def transit(self) -> Transit | None:
        return self._parcel.transit

    def abandon(self) -> None:
        self._tail.pipe.forget(self._parcel)
