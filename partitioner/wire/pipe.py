"""A client's end of a pipe: calls that are sent at once, and whose replies are collected later."""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import grpc

from partitioner.core.errors import PartitionerError
from partitioner.wire import transport
from partitioner.wire.connection import RECONNECT_S, Connection
from partitioner.wire.framing import Message
from partitioner.wire.link_meter import LinkMeter, Transit
from partitioner.wire.pipe_format import REPLY, REQUEST, Arrival, ArrivalClock, Outcome
from partitioner.wire.wake import Wake

_POLL_S = 0.05


class Parcel:
    """One call. It holds a copy of its request, so the caller may reuse its tensors at once."""

    def __init__(self, name: str, message: Message, piece_bytes: int) -> None:
        self.size_bytes = transport.size_bytes(message)
        head = REQUEST.pack(name.encode(), self.size_bytes, piece_bytes)
        self.pieces = list(transport.pieces(head, message, piece_bytes))
        self.sent_s = time.monotonic()
        self.outcome: memoryview | PartitionerError | None = None
        self.transit: Transit | None = None

    def reply(self) -> memoryview:
        """The server's reply, once there is an outcome. Raises if that is a refusal."""
        if isinstance(self.outcome, PartitionerError):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


class Pipe:
    """Calls are answered in the order in which they were sent, and `meter` learns from them.

    `wake` is set whenever something has happened. A broken connection is mended only within
    `is_answered`, which sends every unanswered call again. Only one thread may use a pipe.
    """

    def __init__(self, line: Connection) -> None:
        self.wake = Wake()
        self.meter = LinkMeter()
        self._line = line
        self._unanswered: deque[Parcel] = deque()
        self._stream: _Stream | None = None
        self._give_up_s: float | None = None

    def send(self, name: str, message: Message) -> Parcel:
        """Start a call, without waiting for anything."""
        parcel = Parcel(name, message, self._line.piece_bytes)
        while self._unanswered and self._unanswered[0].outcome is not None:
            self._unanswered.popleft()
        self._unanswered.append(parcel)
        if self._stream and not self._stream.has_ended:
            self._stream.put(parcel)
        elif not self._stream or len(self._unanswered) == 1:
            self._open()
        return parcel

    def is_answered(self, parcel: Parcel) -> bool:
        """Whether it has its outcome. Raises if the server is gone, and may then be asked again."""
        stream = self._stream
        has_ended = stream is None or stream.has_ended
        if parcel.outcome is not None:
            self._give_up_s = None
            return True
        if stream is None:
            self._open()
        elif has_ended:
            self._mend(stream)
        elif time.monotonic() - stream.moved_s > self._line.timeout_s:
            self._hang_up()
            raise self._line.stalled()
        return False

    def wait(self, parcel: Parcel, until_s: float = float("inf")) -> bool:
        """`is_answered`, after waiting for that until the monotonic clock shows `until_s`."""
        while True:
            if self.is_answered(parcel):
                return True
            if (left_s := until_s - time.monotonic()) <= 0:
                return False
            self.pause(left_s)

    def pause(self, most_s: float = _POLL_S) -> None:
        """Wait a moment for `wake`."""
        self.wake.wait(min(most_s, _POLL_S))

    def forget(self, parcel: Parcel) -> None:
        """Never send this call again."""
        if parcel in self._unanswered:
            self._unanswered.remove(parcel)

    def reset(self) -> None:
        """Give up on every unanswered call, and on the connection."""
        self._unanswered.clear()
        self._hang_up()

    def close(self) -> None:
        """Send and receive no more."""
        if self._stream:
            self._stream.cancel()
        self._stream = None

    def _hang_up(self) -> None:
        self.close()
        self._give_up_s = None
        self._line.redial()

    def _mend(self, ended: "_Stream") -> None:
        now_s = time.monotonic()
        if self._give_up_s is None:
            self._give_up_s = now_s + min(self._line.timeout_s, RECONNECT_S)
        # A server ends a pipe that was idle, and the line is dialled again when a call stalls.
        passing = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        if now_s > self._give_up_s or (ended.error and ended.error.code() not in passing):
            self._hang_up()
            raise self._line.explain(ended.error) if ended.error else self._line.stalled()
        if now_s - ended.opened_s > _POLL_S:
            self._open()

    def _open(self) -> None:
        stream = _Stream(self._line, self.meter, self.wake)
        try:
            for parcel in self._unanswered:
                if parcel.outcome is None:
                    stream.put(parcel)
        except KeyboardInterrupt:
            stream.cancel()
            raise
        self._stream = stream


class _Stream:
    """One gRPC stream. gRPC has a thread that sends, and this has one that receives."""

    def __init__(self, line: Connection, meter: LinkMeter, wake: Wake) -> None:
        self.opened_s = time.monotonic()
        self.moved_s = self.opened_s
        self.has_ended = False
        self.error: Any = None
        self._line = line
        self._meter = meter
        self._wake = wake
        self._awaited: deque[Parcel] = deque()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call = line.stream(transport.PIPE, iter(self._outbox.get, None))
        threading.Thread(target=self._receive, daemon=True).start()

    def put(self, parcel: Parcel) -> None:
        parcel.sent_s = time.monotonic()
        if not self._awaited:
            self.moved_s = parcel.sent_s
        self._awaited.append(parcel)
        for piece in parcel.pieces:
            self._outbox.put(piece)

    def cancel(self) -> None:
        self._call.cancel()

    def _receive(self) -> None:
        clock = ArrivalClock()
        pieces = self._pieces()
        try:
            while True:
                head = next(pieces)
                clock.head()
                self._receive_reply(head, pieces, clock)
                self._wake.set()
        except grpc.RpcError as error:
            self.error = error
        except StopIteration:
            pass
        finally:
            self.has_ended = True
            self._outbox.put(None)
            self._wake.set()

    def _pieces(self) -> Iterator[bytes]:
        for piece in self._call:
            self.moved_s = time.monotonic()
            if piece:
                yield piece

    def _receive_reply(self, head: bytes, pieces: Iterator[bytes], clock: ArrivalClock) -> None:
        outcome, length, idle_s, taking_s, held_s = REPLY.unpack(head)
        reply = transport.Buffer(length)
        while not reply.is_full:
            reply.add(next(pieces))
        parcel = self._awaited.popleft()
        up = Arrival(idle_s, taking_s)
        parcel.transit = Transit(
            parcel.size_bytes, up, held_s, length, clock.end(), parcel.sent_s, time.monotonic()
        )
        self._meter.add(parcel.transit)
        if outcome == Outcome.ANSWERED:
            parcel.outcome = reply.filled()
        else:
            reason = bytes(reply.filled()).decode(errors="replace")
            parcel.outcome = self._line.refusal(reason, forgotten=outcome == Outcome.FORGOTTEN)
