"""What a server tells its operator: a log line for each client and refusal, and the metrics.

Neither holds anything that a client sent. A client is known by a number, and by its address as
gRPC gives it.
"""

import functools
import itertools
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import unquote

from partitioner.core.profile import Mode
from partitioner.runtime.server.refusals import MEANINGS, kind_of
from partitioner.runtime.server.server_log import ServerLog
from partitioner.wire import Message, size_bytes

if TYPE_CHECKING:
    from partitioner.runtime.server.metrics import Metrics

Job = Callable[[memoryview], Message]

_SPARE_LINES = 100
# The address of the client whose job is running on this thread.
_PEER: ContextVar[str | None] = ContextVar("peer", default=None)


class Monitor:
    """Any thread may call it."""

    def __init__(self, max_clients: int, metrics: "Metrics | None") -> None:
        self._log = ServerLog(max_clients + _SPARE_LINES)
        self._metrics = metrics
        self._numbers = itertools.count(1)

    def watched(
        self, call: str, job: Job, message: memoryview, peer: str | None
    ) -> Callable[[], Message]:
        """`job(message)`, to be run later. It is counted, and its wait is timed from now."""
        return functools.partial(self._run, call, job, message, peer, time.perf_counter())

    def _run(
        self, call: str, job: Job, message: memoryview, peer: str | None, queued_s: float
    ) -> Message:
        _PEER.set(peer)
        start_s = time.perf_counter()
        outcome = "ok"
        try:
            reply = job(message)
        except Exception as error:
            outcome = kind_of(error)
            self.refused(outcome, peer, f"the call {call}")
            raise
        finally:
            if self._metrics:
                computing_s = time.perf_counter() - start_s
                waiting_s = start_s - queued_s
                self._metrics.count_call(call, outcome, waiting_s, computing_s, len(message))
        if self._metrics:
            self._metrics.count_reply(call, size_bytes(reply))
        return reply

    def refused(self, kind: str, peer: str | None, what: str = "a call") -> None:
        """`kind` is a key of `MEANINGS`."""
        line = f"Refused {what}{_from(peer)} ({kind}): {MEANINGS[kind]}."
        self._log.write(kind, logging.WARNING, line)
        if self._metrics:
            self._metrics.count_refusal(kind)

    def connected(self, mode: Mode) -> int:
        """The running job has admitted a client. Returns the number by which the log knows it."""
        number = next(self._numbers)
        line = f"Client {number} connected{_from(_PEER.get())}, for {mode}."
        self._log.write("connected", logging.INFO, line)
        if self._metrics:
            self._metrics.count_connection(mode)
        return number

    def left(self, number: int, why: str) -> None:
        """A client has lost its place."""
        self._log.write("left", logging.INFO, f"Client {number} left: {why}.")

    def unsaved(self, number: int, cause: str) -> None:
        """A client's tail could not be written."""
        line = f"The trained tail of client {number} could not be saved. {cause}"
        self._log.write("save_failed", logging.ERROR, line)

    def close(self) -> None:
        """The server has stopped."""
        self._log.close()


def _from(peer: str | None) -> str:
    """gRPC writes an address like `ipv6:%5B::1%5D:4711`."""
    return f" from {unquote(peer.partition(':')[2])}" if peer else ""
