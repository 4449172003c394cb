"""Taking turns among the frames or micro-batches that are under way, all on the caller's thread.

An *exchange* is a generator that runs one frame or micro-batch. It computes until it needs the
server, and yields an `Ask`. An *errand* sends that, and may be left waiting while others compute.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.profile import Mode
from partitioner.hardware import clock_for
from partitioner.runtime.client.deliveries import Delivery
from partitioner.runtime.client.interrupts import HeldInterrupts
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.division import Division, Named
from partitioner.runtime.protocol import Ran, Run
from partitioner.wire import Message, NoAnswer, Transit, size_bytes

Reply = tuple[Ran, Named]


class Ask(NamedTuple):
    """A request for the server.

    `run_here` does the same work on the device. It is given a function that says whether the
    server's reply has come meanwhile, and then gives up with None.
    """

    request: Run
    tensors: Named
    division: Division
    run_here: Callable[[Callable[[], bool]], Reply | None] | None = None


class Demand(Enum):
    """An exchange that yields one goes on when no other is under way, and then runs to its end."""

    ALONE_TO_TRACE = 1
    ALONE_FOR_STATE = 2


Exchange = Generator[Ask | Demand, Any, Any]
Dispatch = Callable[[Message, Division], Delivery]


@dataclass
class CallRecord:
    """What one call, step or frame sent and took. The bytes are those of whole messages.

    `transfer_s` is all that is not computing: both directions, round trips and packing.
    `packing_s` is the part of it that this device spent on encoding and decoding. `frame` is the
    position of a stream's frame in its source. A client that follows its link chose the `cut` for
    the estimate `link`, and `fell_back` if the server was late or gone.
    """

    up_bytes: int = 0
    down_bytes: int = 0
    device_s: float = 0.0
    server_s: float = 0.0
    packing_s: float = 0.0
    total_s: float = 0.0
    frame: int | None = None
    cut: str = ""
    link: Link | None = None
    fell_back: bool = False

    @property
    def transfer_s(self) -> float:
        """The total, less the device's and the server's computing."""
        return max(0.0, self.total_s - self.device_s - self.server_s)


class Traffic:
    """All of a client's errands that have begun and are not over."""

    def __init__(self, tail: RemoteTail, device: torch.device) -> None:
        self.tail = tail
        self.now_s = clock_for(device).now_s
        self.under_way: dict[Errand, None] = {}

    def drain(self, interrupts: HeldInterrupts) -> None:
        """Bring each to its end, unless it is itself waiting for that. Each keeps its outcome."""
        for errand in list(self.under_way):
            while not errand.is_over and not errand.is_draining:
                errand.advance(interrupts)


class Errand:
    """One exchange. When it `is_over`, it has a `result` or an `error`, unless it was cancelled.

    Its times are added to `record`. `server_stepped` is true once a reply has said so.
    """

    def __init__(
        self,
        mode: Mode,
        exchange: Exchange,
        traffic: Traffic,
        dispatch: Dispatch,
        record: CallRecord,
    ) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_over = False
        self.is_alone = False
        self.changes_state = False
        self.is_draining = False
        self.server_stepped = False
        self.turns = 0
        self.transit: Transit | None = None
        self._mode = mode
        self._exchange = exchange
        self._traffic = traffic
        self._dispatch = dispatch
        self._record = record
        self._is_cancelled = False
        self._asked: tuple[Ask, Delivery] | None = None

    def advance(self, interrupts: HeldInterrupts) -> None:
        """Take one turn: wait for any reply, and compute up to the next request.

        After `NoAnswer` or Ctrl-C, which are raised, the turn can be taken again.
        """
        self._traffic.under_way[self] = None
        self._turn(interrupts)
        while self.is_alone and not self.is_over:
            self._turn(interrupts)
        self.turns += 1

    def is_ready(self) -> bool:
        """Whether its next turn is due."""
        return self._asked is None or self._asked[1].is_ready()

    def cancel(self) -> None:
        """Compute no more. A last turn still reads any reply, which may tell of a change."""
        self._is_cancelled = True

    def abandon(self) -> None:
        """End at once, without any reply."""
        if self._asked:
            self._asked[1].abandon()
        self._end()

    def detach(self) -> None:
        """Let the caller fill its tensors anew."""
        if self._asked:
            self._asked[1].detach()

    def _turn(self, interrupts: HeldInterrupts) -> None:
        if self.is_alone:
            self.is_draining = True
            try:
                self._traffic.drain(interrupts)
            finally:
                self.is_draining = False
        with torch.set_grad_enabled(self._mode == "training"):
            try:
                reply = self._asked and self._await_reply(*self._asked, interrupts)
            except NoAnswer:
                raise
            except Exception as error:
                return self._end(error)
            self._asked = None
            try:
                return self._end() if self._is_cancelled else self._compute(reply)
            except BaseException as error:
                self._end(error)
                if not isinstance(error, Exception):
                    raise

    def _await_reply(self, ask: Ask, delivery: Delivery, interrupts: HeldInterrupts) -> Reply:
        record = self._record
        while True:
            with self._timed():
                message = interrupts.waiting(delivery.collect)
            if message is not None:
                break
            if not ask.run_here:
                raise PartitionerError("The server is late, and this call cannot finish here.")
            with self._timed("device_s"):
                own = ask.run_here(delivery.has_reply)
            if own:
                delivery.replaced()
                record.fell_back = True
                return own
        with self._timed("packing_s"):
            header, tensors = self._traffic.tail.unpack(message, ask.division)
        record.down_bytes += len(message)
        record.server_s += header.compute_s
        self.server_stepped |= header.stepped
        self.transit = delivery.transit
        return header, tensors

    def _compute(self, reply: Reply | None) -> None:
        try:
            with self._timed("device_s"):
                ask = self._exchange.send(reply)
        except StopIteration as end:
            self.result = end.value
            self._end()
            return
        if isinstance(ask, Demand):
            self.is_alone = True
            self.changes_state |= ask is Demand.ALONE_FOR_STATE
            return
        with self._timed("packing_s"):
            message = self._traffic.tail.pack(ask.request, ask.tensors, ask.division)
            self._asked = (ask, self._dispatch(message, ask.division))
        self._record.up_bytes += size_bytes(message)

    def _end(self, error: BaseException | None = None) -> None:
        self.error = error
        self.is_over = True
        self._asked = None
        self._exchange.close()
        self._traffic.under_way.pop(self, None)

    @contextmanager
    def _timed(self, part: str | None = None) -> Iterator[None]:
        start_s = self._traffic.now_s()
        try:
            yield
        finally:
            spent_s = self._traffic.now_s() - start_s
            self._record.total_s += spent_s
            if part:
                vars(self._record)[part] += spent_s
