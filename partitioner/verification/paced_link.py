"""An emulated link: a relay on loopback that holds bytes back as a slower link would."""

import queue
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from partitioner.core.link import Link

_SLICE_S = 0.002


class PacedLink:
    """Passes connections to `address` on to the local `port`, as slowly as `link` would."""

    def __init__(self, port: int, link: Link) -> None:
        self._port = port
        self.link = link
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _start(self._accept)

    def close(self) -> None:
        """Break every connection, and take no more."""
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._sockets.append(client := self._listener.accept()[0])
                self._sockets.append(server := socket.create_connection(("127.0.0.1", self._port)))
                for source, target, rate_bps in (
                    (client, server, self.link.uplink_bps),
                    (server, client, self.link.downlink_bps),
                ):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                    _start(self._take, source, rate_bps, in_flight)
                    _start(_deliver, in_flight, target)

    def _take(self, source: socket.socket, rate_bps: float, in_flight: Any) -> None:
        """Give each piece the time at which its last bit would arrive."""
        free_at_s = 0.0
        piece_bytes = min(2**20, max(1500, int(rate_bps / 8 * _SLICE_S)))
        with suppress(OSError):
            while piece := source.recv(piece_bytes):
                free_at_s = max(free_at_s, time.perf_counter()) + 8 * len(piece) / rate_bps
                in_flight.put((free_at_s + self.link.rtt_s / 2, piece))
                # A link's queue is short. A long one would hold back gRPC's own acknowledgements.
                time.sleep(max(0.0, free_at_s - 5 * _SLICE_S - time.perf_counter()))
        in_flight.put((0.0, b""))


def _deliver(in_flight: Any, target: socket.socket) -> None:
    with suppress(OSError):
        while (item := in_flight.get())[1]:
            if (wait_s := item[0] - time.perf_counter()) > 0:
                time.sleep(wait_s)
            target.sendall(item[1])
        target.shutdown(socket.SHUT_WR)


def _start(work: Any, *args: Any) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()
