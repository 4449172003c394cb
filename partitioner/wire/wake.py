"""A signal from other threads to the one that waits for them."""

import queue
from contextlib import suppress


class Wake:
    """Like `threading.Event`, but with no lock that Ctrl-C could leave held for good."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        """End the present wait, or else the next."""
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, most_s: float) -> None:
        """Return once `set` has been called since the last wait, or after `most_s`."""
        with suppress(queue.Empty):
            self._signals.get(timeout=max(0.0, most_s))
