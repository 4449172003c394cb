"""Measuring the link to a running server. No torch here."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.wire.connection import Connection
from partitioner.wire.framing import Message

_PINGS = 15
# Calls overlap, so that the link never waits for one to be packed.
_AT_ONCE = 3
_FIRST_BYTES = 16_000
_MOST_BYTES = 4_000_000
_ENOUGH_S = 1.0


def probe_message(up_bytes: int, down_bytes: int) -> Message:
    """A request with so many bytes of padding, for a reply of so many."""
    return [min(down_bytes, _MOST_BYTES).to_bytes(4, "big"), bytes(up_bytes)]


def answer_probe(message: memoryview) -> Message:
    """The server's side: as many bytes as the first four ask for."""
    size_bytes = int.from_bytes(message[:4], "big")
    if size_bytes > _MOST_BYTES:
        raise PartitionerError(f"A probe may ask for at most {_MOST_BYTES} bytes.")
    return [bytes(size_bytes)]


def measure_link(address: str, **connection: Any) -> Link:
    """Both rates and the round trip to a server. `connection` is token, tls_ca and timeout."""
    with closing(Connection(address, **connection)) as line:

        def probe(up_bytes: int, down_bytes: int) -> float:
            message = probe_message(up_bytes, down_bytes)
            start_s = time.perf_counter()
            line.call("Probe", message)
            return time.perf_counter() - start_s

        rtt_s = min(probe(0, 0) for _ in range(_PINGS))
        return Link(
            _rate_bps(lambda n: probe(n, 0), rtt_s), _rate_bps(lambda n: probe(0, n), rtt_s), rtt_s
        )


def _rate_bps(send: Callable[[int], float], rtt_s: float) -> float:
    """Send more and more, until it takes long enough for the round trip not to matter."""
    total_bytes = _FIRST_BYTES
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        while True:
            calls = max(_AT_ONCE, -(-total_bytes // _MOST_BYTES))
            start_s = time.perf_counter()
            list(pool.map(send, [total_bytes // calls] * calls))
            sending_s = time.perf_counter() - start_s - rtt_s
            if sending_s >= max(_ENOUGH_S, 5 * rtt_s):
                return 8 * total_bytes / sending_s
            total_bytes *= 2 if sending_s > _ENOUGH_S / 4 else 4
