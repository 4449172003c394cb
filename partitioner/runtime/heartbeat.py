"""The signs of life by which a client keeps its place on a server."""

import threading
from contextlib import closing, suppress

from partitioner.core.errors import PartitionerError
from partitioner.wire import Connection

INTERVAL_S = 2.0
# A server that is full takes a client for dead after this long without a sign.
SILENCE_S = 5 * INTERVAL_S


class Heartbeat:
    """Sends the session's key at intervals, over a connection of its own, until `stop`."""

    def __init__(self, line: Connection, key: str) -> None:
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, args=(line, key), daemon=True).start()

    def stop(self) -> None:
        """Send no more."""
        self._stopped.set()

    def _beat(self, line: Connection, key: str) -> None:
        with closing(line.another(SILENCE_S / 2)) as own:
            while not self._stopped.wait(INTERVAL_S):
                # The client's next call reports whatever is wrong.
                with suppress(PartitionerError):
                    own.call("Beat", [key.encode()])
