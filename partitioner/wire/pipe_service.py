"""A server's end of a pipe. It goes on receiving and sending while the calls are computed."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc

from partitioner.core.errors import PartitionerError, reason_of
from partitioner.wire import transport
from partitioner.wire.connection import Forgotten
from partitioner.wire.framing import Message
from partitioner.wire.pipe_format import REPLY, REQUEST, Arrival, ArrivalClock, Outcome

# Starts the call of that name from that address, after all that were started before it.
Submit = Callable[[str, memoryview, str], "Future[Message]"]

# While the server holds this many of a pipe's calls, it reads no further one.
_MOST_HELD = 8
# An open pipe takes one of the server's threads, so one that is not in use is ended.
_IDLE_S = 10.0
_POLL_S = 0.1


class _Oversized(PartitionerError):
    """A request is over the server's limit."""


class _Reply(NamedTuple):
    head: bytes
    message: Message
    piece_bytes: int


def pipe_handler(submit: Submit, limit_bytes: int, stopping: threading.Event) -> Any:
    """The gRPC handler. Once `stopping` is set, each pipe ends with the calls that it holds."""

    def handle(pieces: Iterator[bytes], context: Any) -> Iterator[bytes]:
        return _ServedPipe(submit, limit_bytes, stopping, context).serve(pieces)

    return grpc.stream_stream_rpc_method_handler(handle)


class _ServedPipe:
    def __init__(
        self, submit: Submit, limit_bytes: int, stopping: threading.Event, context: Any
    ) -> None:
        self._context = context
        self._peer = context.peer()
        self._submit = submit
        self._limit_bytes = limit_bytes
        self._stopping = stopping
        # None stands for a sign that a request is still arriving.
        self._outbox: queue.SimpleQueue[_Reply | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MOST_HELD)
        self._begun = 0
        self._submitted = 0
        self._is_reading = True
        self._is_over = False
        self._refusal: PartitionerError | None = None

    def serve(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        threading.Thread(target=self._read, args=(pieces,), daemon=True).start()
        try:
            yield from self._write()
        finally:
            self._is_over = True
            self._room.release()
        if isinstance(self._refusal, _Oversized):
            self._context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(self._refusal))
        if self._refusal:
            self._context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(self._refusal))

    def _write(self) -> Iterator[bytes]:
        answered = 0
        used_s = time.monotonic()
        while True:
            is_idle = answered == self._begun and time.monotonic() - used_s > _IDLE_S
            takes_more = self._is_reading and not is_idle and not self._stopping.is_set()
            if not takes_more and answered >= self._submitted:
                return
            try:
                reply = self._outbox.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if reply is None:
                yield b""
                continue
            yield from transport.pieces(reply.head, reply.message, reply.piece_bytes)
            answered += 1
            used_s = time.monotonic()
            self._room.release()

    def _read(self, pieces: Iterator[bytes]) -> None:
        clock = ArrivalClock()
        try:
            while self._room.acquire() and not self._is_over and not self._stopping.is_set():
                head = next(pieces)
                clock.head()
                self._begun += 1
                self._read_request(head, pieces, clock)
        except PartitionerError as error:
            self._refusal = error
        except (grpc.RpcError, StopIteration):
            pass  # The client has hung up.
        finally:
            self._is_reading = False

    def _read_request(self, head: bytes, pieces: Iterator[bytes], clock: ArrivalClock) -> None:
        if len(head) != REQUEST.size:
            raise PartitionerError("The message is damaged.")
        name, length, piece_bytes = REQUEST.unpack(head)
        if length > self._limit_bytes:
            raise _Oversized(f"The message is larger than max ({self._limit_bytes} bytes).")
        request = transport.Buffer(length)
        receipt_s = time.monotonic()
        while not request.is_full:
            request.add(next(pieces))
            if time.monotonic() - receipt_s > _POLL_S and not request.is_full:
                receipt_s = time.monotonic()
                self._outbox.put(None)
        answer = functools.partial(self._answer, clock.end(), time.monotonic(), piece_bytes)
        future = self._submit(
            name.rstrip(b"\0").decode(errors="replace"), request.filled(), self._peer
        )
        self._submitted += 1
        future.add_done_callback(answer)

    def _answer(
        self, arrival: Arrival, arrived_s: float, piece_bytes: int, future: "Future[Message]"
    ) -> None:
        if (error := future.exception()) is None:
            outcome = Outcome.ANSWERED
            message = future.result()
        else:
            outcome = Outcome.FORGOTTEN if isinstance(error, Forgotten) else Outcome.REFUSED
            message = [reason_of(error)[:1000].encode(errors="replace")]
        held_s = time.monotonic() - arrived_s
        head = REPLY.pack(outcome, transport.size_bytes(message), *arrival, held_s)
        self._outbox.put(_Reply(head, message, transport.fitting_piece_bytes(piece_bytes)))
