"""Time stamps that count an accelerator's work where it is done, not where it is asked for."""

import time
from collections.abc import Callable
from typing import Any

import torch


class Clock:
    """The host's clock. With `synchronize`, every mark first waits for the accelerator."""

    # Whether the host goes on while a mark waits its turn on the accelerator.
    runs_ahead = False

    def __init__(
        self,
        name: str,
        synchronize: Callable[[], None] | None = None,
        now_s: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.name = name
        self._synchronize = synchronize
        self._now_s = now_s

    def now_s(self) -> float:
        """The time once all work so far is done."""
        if self._synchronize:
            self._synchronize()
        return self._now_s()

    def mark(self) -> Any:
        """A stamp for this point in the work."""
        return self.now_s()

    def read(self, marks: list[Any]) -> list[float]:
        """The seconds from the first of all stamps since the last read to each."""
        return [mark - marks[0] for mark in marks]


class EventClock(Clock):
    """Stamps are events in the accelerator's queue, with one wait for the whole step.

    Waiting after each layer would stop the host from running ahead, and change what is measured.
    """

    runs_ahead = True

    def __init__(
        self,
        name: str,
        synchronize: Callable[[], None],
        make_event: Callable[[], Any],
        queue: Any,
        now_s: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(name, synchronize, now_s)
        self._make_event = make_event
        # An event that must look up the queue for itself takes three times as long to record.
        self._queue = queue
        self._spare: list[Any] = []

    def mark(self) -> Any:
        event = self._spare.pop() if self._spare else self._make_event()
        event.record(self._queue)
        return event

    def read(self, marks: list[Any]) -> list[float]:
        self.now_s()
        self._spare += marks
        return [marks[0].elapsed_time(event) / 1e3 for event in marks]


def clock_for(device: torch.device) -> Clock:
    """The right clock for work on `device`."""
    if device.type == "cuda":
        return EventClock(
            "CUDA events, synchronized once a step",
            lambda: torch.cuda.synchronize(device),
            lambda: torch.cuda.Event(enable_timing=True),
            torch.cuda.current_stream(device),
        )
    if device.type == "mps":
        return Clock("the host's clock, synchronized at each node", torch.mps.synchronize)
    return Clock("the host's monotonic clock")
