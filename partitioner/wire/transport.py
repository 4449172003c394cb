"""Calls that carry bytes over gRPC.

A small message goes whole, which is quickest. A large one goes as a stream of pieces, so that
copying it overlaps with sending it, and so that a slow transfer can be told from a stalled one.

A request starts with its length and the size of piece that the caller wants. A reply starts with
its length. While a streamed request arrives, the server sends empty pieces to show its progress.
"""

import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import grpc
import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.wire.framing import ALIGNMENT, Message

# gRPC would otherwise log closed connections and taken ports to the terminal.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

SERVICE = "partitioner.v2.Split"
PIPE = "Pipe"
LARGEST_MESSAGE_BYTES = 2**31 - 1
PIECE_BYTES = 2**19
SMALLEST_PIECE_BYTES = 2**14
Handler = Callable[[memoryview, Any], Message]

_REQUEST = struct.Struct("<QQ")
_REPLY = struct.Struct("<Q")
# A reply of more pieces than this is never sent whole, since its progress could not be seen.
_MOST_WHOLE_PIECES = 4
_RECEIPT_INTERVAL_S = 0.02
# Frees the threads that wait on a vanished peer. It is long, because on a slow link a ping waits
# behind all the data that was sent before it.
_PING_MS = 300_000


class Stalled(Exception):
    """Nothing of a call has moved for too long."""


def size_bytes(message: Message) -> int:
    """The length of a message."""
    return sum(map(len, message))


def gather(message: Message) -> memoryview:
    """A message as it is received."""
    buffer = Buffer(size_bytes(message))
    for part in message:
        buffer.add(part)
    return buffer.filled()


class Buffer:
    """Aligned memory, which is filled as the parts of a message arrive."""

    def __init__(self, length: int) -> None:
        room = np.empty(length + ALIGNMENT, np.uint8)
        start = -room.ctypes.data % ALIGNMENT
        self._memory = room.data[start : start + length]
        self._end = 0

    @property
    def is_full(self) -> bool:
        """Whether the whole message has arrived."""
        return self._end == len(self._memory)

    def add(self, part: bytes | memoryview) -> None:
        """Append the next part."""
        end = self._end + len(part)
        if end > len(self._memory):
            raise PartitionerError("The message is longer than it announced.")
        self._memory[self._end : end] = part
        self._end = end

    def filled(self) -> memoryview:
        """What has arrived."""
        return self._memory[: self._end]


def pieces(start: bytes, message: Message, piece_bytes: int) -> Iterator[bytes]:
    """`start`, and copies of the message's bytes. A piece costs time, so small parts share one."""
    yield start
    parts: list[memoryview] = []
    room = piece_bytes
    for part in (memoryview(own) for own in message):
        while len(part) >= room:
            yield b"".join([*parts, part[:room]])
            part = part[room:]
            parts = []
            room = piece_bytes
        parts.append(part)
        room -= len(part)
    if room < piece_bytes:
        yield b"".join(parts)


def fitting_piece_bytes(wanted: float) -> int:
    """The allowed size of piece that is nearest to the one `wanted`."""
    return int(min(max(wanted, SMALLEST_PIECE_BYTES), PIECE_BYTES))


def _read_start(start: bytes, limit_bytes: int, context: Any) -> tuple[int, int]:
    """The length of a request, and the size of the pieces of its reply."""
    if len(start) < _REQUEST.size:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is damaged.")
    length, piece_bytes = _REQUEST.unpack_from(start)
    if max(length, len(start) - _REQUEST.size) > limit_bytes:
        reason = f"The message is larger than max ({limit_bytes} bytes)."
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
    return length, fitting_piece_bytes(piece_bytes)


def _whole_handler(handler: Handler, limit_bytes: int) -> Any:
    def handle(request: bytes, context: Any) -> bytes:
        _, piece_bytes = _read_start(request, limit_bytes, context)
        reply = handler(gather([memoryview(request)[_REQUEST.size :]]), context)
        length = size_bytes(reply)
        if length > _MOST_WHOLE_PIECES * piece_bytes:
            return _REPLY.pack(length)
        return b"".join([_REPLY.pack(length), *reply])

    return grpc.unary_unary_rpc_method_handler(handle)


def _stream_handler(handler: Handler, limit_bytes: int) -> Any:
    def handle(arriving: Iterator[bytes], context: Any) -> Iterator[bytes]:
        length, piece_bytes = _read_start(next(arriving, b""), limit_bytes, context)
        request = Buffer(length)
        receipt_s = time.monotonic()
        for piece in arriving:
            request.add(piece)
            if time.monotonic() - receipt_s > _RECEIPT_INTERVAL_S:
                receipt_s = time.monotonic()
                yield b""
        reply = handler(request.filled(), context)
        yield from pieces(_REPLY.pack(size_bytes(reply)), reply, piece_bytes)

    return grpc.stream_stream_rpc_method_handler(handle)


def channel_options(max_message_bytes: int) -> list[tuple[str, int]]:
    """What every server and channel is made with."""
    receive_bytes = min(max_message_bytes + _REQUEST.size, LARGEST_MESSAGE_BYTES)
    return [
        ("grpc.max_receive_message_length", receive_bytes),
        ("grpc.max_send_message_length", LARGEST_MESSAGE_BYTES),
        # Otherwise a second server could listen on the same port, and get half of the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]


def listen(
    address: str,
    handlers: Mapping[str, Handler],
    *,
    workers: int,
    max_message_bytes: int = LARGEST_MESSAGE_BYTES,
    credentials: Any = None,
    gate: Any = None,
    health: Any = None,
    pipe: Any = None,
) -> tuple[Any, int]:
    """A started server, and its port. A `Gate` sees each call first, and a `Health` answers too.

    `pipe` is the handler of the stream that carries overlapping calls.
    """
    methods = {PIPE: pipe} if pipe else {}
    for name, handler in handlers.items():
        methods[name] = _whole_handler(handler, max_message_bytes)
        methods[f"{name}Stream"] = _stream_handler(handler, max_message_bytes)
    # gRPC would drop a larger message unseen. A client's reach the handler, which says why not.
    taken_bytes = max(max_message_bytes, PIECE_BYTES)
    pings = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")
    server = grpc.server(
        ThreadPoolExecutor(workers),
        [grpc.method_handlers_generic_handler(SERVICE, methods)],
        [gate] if gate else None,
        [*channel_options(taken_bytes), *((name, _PING_MS) for name in pings)],
        maximum_concurrent_rpcs=workers,
    )
    if health:
        health.add_to(server)
    return server, start(server, address, credentials)


def start(server: Any, address: str, credentials: Any = None) -> int:
    """Have a gRPC server listen. Returns its port."""
    try:
        port: int = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise PartitionerError(f"Cannot listen on {address}. Is the port in use?") from None
    server.start()
    return port


def dial(address: str, credentials: Any = None, via: str | None = None) -> Any:
    """A channel, which connects when it is first used.

    `via` is the address of a relay to the server. TLS still checks the server's own name.
    """
    options: list[tuple[str, int | str]] = [
        *channel_options(LARGEST_MESSAGE_BYTES),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if via:
        options.append(("grpc.default_authority", address))
    if credentials:
        return grpc.secure_channel(via or address, credentials, options)
    return grpc.insecure_channel(via or address, options)


class Method:
    """The call `name` on a channel. It expects a reply to be about as large as the last one.

    If a reply is much larger, the request is sent again as a stream. So a handler must give the
    same reply to a request that it gets twice.
    """

    def __init__(self, channel: Any, name: str, metadata: Any = ()) -> None:
        self._whole = channel.unary_unary(f"/{SERVICE}/{name}")
        self._stream = channel.stream_stream(f"/{SERVICE}/{name}Stream")
        self._metadata = metadata
        self._reply_bytes = 0

    def __call__(
        self, message: Message, stall_s: float = 60.0, piece_bytes: int = PIECE_BYTES
    ) -> memoryview:
        """The reply. Raises `Stalled` if no piece crosses, either way, for `stall_s`."""
        length = size_bytes(message)
        start = _REQUEST.pack(length, piece_bytes)
        reply = None
        if max(length, self._reply_bytes) <= piece_bytes:
            reply = self._call_whole(b"".join([start, *message]), stall_s)
        if reply is None:
            reply = self._call_in_pieces(pieces(start, message, piece_bytes), stall_s)
        self._reply_bytes = len(reply)
        return reply

    def _call_whole(self, request: bytes, stall_s: float) -> memoryview | None:
        """None if the reply is too large to come whole."""
        try:
            reply = self._whole(request, timeout=stall_s, metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Stalled from None
            raise
        body = memoryview(reply)[_REPLY.size :]
        (length,) = _REPLY.unpack_from(reply)
        return gather([body]) if len(body) == length else None

    def _call_in_pieces(self, request: Iterator[bytes], stall_s: float) -> memoryview:
        call = self._stream(request, metadata=self._metadata)
        with closing(_Watchdog(call, stall_s)) as watchdog:
            arriving = filter(None, watchdog.pieces())
            reply = Buffer(*_REPLY.unpack(next(arriving)))
            for piece in arriving:
                reply.add(piece)
        return reply.filled()


class _Watchdog:
    """Cancels a streamed call once nothing has come from it for `stall_s`."""

    def __init__(self, call: Any, stall_s: float) -> None:
        self._call = call
        self._stall_s = stall_s
        self._deadline_s = time.monotonic() + stall_s
        self._stalled = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def pieces(self) -> Iterator[bytes]:
        try:
            for piece in self._call:
                self._deadline_s = time.monotonic() + self._stall_s
                yield piece
        except grpc.RpcError:
            if self._stalled:
                raise Stalled from None
            raise

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()

    def _watch(self) -> None:
        while not self._closed.wait(self._deadline_s - time.monotonic()):
            if time.monotonic() >= self._deadline_s:
                self._stalled = True
                self._call.cancel()
                return
