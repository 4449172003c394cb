"""A server's counts and times, for Prometheus. Every label is a word of the server's own."""

from collections.abc import Callable

import prometheus_client as prometheus

from partitioner.core.errors import PartitionerError
from partitioner.runtime.server.refusals import MEANINGS
from partitioner.wire import split_address

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """The registry is this server's alone, so that a process can have several servers."""

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._calls = self._counter("calls", "Calls that were handled.", "call", "outcome")
        self._refusals = self._counter("refusals", "Refusals, also of unread calls.", "kind")
        self._received = self._counter("received_bytes", "Bytes of requests.", "call")
        self._sent = self._counter("sent_bytes", "Bytes of replies.", "call")
        self._connections = self._counter("connections", "Clients that were admitted.", "mode")
        self._waiting = self._histogram("waiting_seconds", "A call's wait for its turn.")
        self._computing = self._histogram("computing_seconds", "A call's time in its turn.")
        # A series that first appears as 1 shows no increase.
        for kind in MEANINGS:
            self._refusals.labels(kind)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a figure that is read when it is asked for, on another thread."""
        prometheus.Gauge(f"partitioner_{name}", meaning, registry=self._registry).set_function(read)

    def count_call(
        self, call: str, outcome: str, waiting_s: float, computing_s: float, received_bytes: int
    ) -> None:
        """`outcome` is `ok`, or a kind of refusal."""
        self._calls.labels(call, outcome).inc()
        self._waiting.labels(call).observe(waiting_s)
        self._computing.labels(call).observe(computing_s)
        self._received.labels(call).inc(received_bytes)

    def count_reply(self, call: str, sent_bytes: int) -> None:
        self._sent.labels(call).inc(sent_bytes)

    def count_refusal(self, kind: str) -> None:
        self._refusals.labels(kind).inc()

    def count_connection(self, mode: str) -> None:
        self._connections.labels(mode).inc()

    def listen(self, address: str) -> int:
        """Answer over HTTP until `close`. Returns the port."""
        host, port = split_address(address)
        try:
            self._http, _ = prometheus.start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            raise PartitionerError(f"Cannot listen on {address}: {error.strerror}.") from None
        return int(self._http.server_port)

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"partitioner_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"partitioner_{name}", meaning, ["call"], registry=self._registry, buckets=_BUCKETS_S
        )
