"""The process behind a `PacedLink`: it passes connections on through two bottlenecks.

It is started with the server's host and port. Each line of its input is a `Setting`, which it
answers with its own port once the setting holds. It ends when its input does.
"""

import asyncio
import json
import math
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

from partitioner.wire.bottleneck import Bottleneck, Rates

# A sender is held up while this much of it is under way. It is 0.25 s of 500 Mbit/s.
_MOST_HELD_BYTES = 2**24


class Setting(NamedTuple):
    """Each direction is its durations and its rates. They begin at `origin_s` of `monotonic`."""

    up: tuple[list[float], list[float]]
    down: tuple[list[float], list[float]]
    rtt_s: float
    origin_s: float


class _Direction:
    """A bottleneck on the real clock, which wakes only when something arrives."""

    def __init__(self) -> None:
        self._bottleneck: Bottleneck[_Socket] = Bottleneck(Rates([1.0], [1.0]), 0.0)
        self._timer: asyncio.TimerHandle | None = None

    def send(self, source: "_Socket", data: bytes) -> None:
        self._bottleneck.add(time.monotonic(), source, data)
        if not self._timer:
            self._set_timer()

    def drop(self, source: "_Socket") -> None:
        self._bottleneck.drop(time.monotonic(), source)
        self._set_timer()

    def change(self, rates: Rates, delay_s: float) -> None:
        self._bottleneck.change(time.monotonic(), rates, delay_s)
        self._set_timer()

    def _deliver(self) -> None:
        for source, data in self._bottleneck.arrived(time.monotonic()):
            source.deliver(data)
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if (wait_s := self._bottleneck.next_arrival_s - time.monotonic()) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._deliver)


class _Socket(asyncio.Protocol):
    """What is read here is written to `other`, once it has crossed. No bytes stand for the end."""

    other: "_Socket"

    def __init__(self, direction: _Direction) -> None:
        self._direction = direction
        self.transport: Any = None
        self.is_full = False
        self.has_ended = False
        self._held_bytes = 0

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.regulate()
        self.other.regulate()

    def data_received(self, data: bytes) -> None:
        self._held_bytes += len(data)
        self._direction.send(self, data)
        self.regulate()

    def eof_received(self) -> bool:
        self._direction.send(self, b"")
        return True

    def connection_lost(self, error: Exception | None) -> None:
        """As after a reset, the bytes of a broken connection take no more of the link."""
        if error:
            self._direction.drop(self)
            self._direction.send(self, b"")
            self.other.hang_up()

    def pause_writing(self) -> None:
        self.is_full = True
        self.other.regulate()

    def resume_writing(self) -> None:
        self.is_full = False
        self.other.regulate()

    def hang_up(self) -> None:
        """Read no more, since the other socket is gone."""
        self._direction.drop(self)
        self.has_ended = True

    def deliver(self, data: memoryview) -> None:
        target = self.other.transport
        if not target or target.is_closing():
            return
        if data:
            target.write(data)
            self._held_bytes -= len(data)
            self.regulate()
            return
        self.has_ended = True
        if self.other.has_ended:
            target.close()
            self.transport.close()
        else:
            with suppress(OSError):
                target.write_eof()

    def regulate(self) -> None:
        """Read only while there is room for more."""
        if not self.transport:
            return
        if not self.other.transport or self.other.is_full or self._held_bytes > _MOST_HELD_BYTES:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()


class _Relay:
    def __init__(self, host: str, port: int) -> None:
        self._target = (host, port)
        self._up = _Direction()
        self._down = _Direction()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        accepting = loop.create_task(self._accept(listener))
        while line := await loop.run_in_executor(None, sys.stdin.readline):
            up, down, rtt_s, origin_s = Setting(*json.loads(line))
            self._up.change(Rates(*up, origin_s), rtt_s / 2)
            self._down.change(Rates(*down, origin_s), rtt_s / 2)
            print(listener.getsockname()[1], flush=True)
        accepting.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        joining = set()
        while True:
            accepted, _ = await loop.sock_accept(listener)
            task = loop.create_task(self._join(accepted))
            joining.add(task)
            task.add_done_callback(joining.discard)

    async def _join(self, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        client = _Socket(self._up)
        server = _Socket(self._down)
        client.other = server
        server.other = client
        try:
            await loop.create_connection(lambda: server, *self._target)
        except OSError:
            accepted.close()
        else:
            await loop.connect_accepted_socket(lambda: client, accepted)


if __name__ == "__main__":
    # The program that uses the link decides what Ctrl-C means, and may go on using it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # `select` waits to the microsecond, where `epoll` rounds up to a millisecond.
    events = asyncio.SelectorEventLoop(selectors.SelectSelector())
    events.run_until_complete(_Relay(sys.argv[1], int(sys.argv[2])).run())
