"""The one thread that computes for all of a server's clients, as the cost model has it."""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from partitioner.runtime.stand_ins import NO_FETCHING

_POLL_S = 0.2


class Worker:
    """A background thread works through the jobs, unless a caller lends its own with `work_until`.

    A process's main thread is the one to lend. Any other gets a second pool of OpenMP threads and
    a heap of its own, and runs a step up to a third slower than the profiler did.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._start()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Wait for the worker to run a function."""
        return self.submit(function, *args).result()

    def submit(self, function: Callable[..., Any], *args: Any) -> "Future[Any]":
        """Have the worker run a function, after the jobs so far."""
        outcome: Future[Any] = Future()
        self._jobs.put((outcome, function, args))
        return outcome

    def work_until(self, stopping: threading.Event) -> None:
        """Do the work on this thread for a while."""
        self.close()
        try:
            self._work(stopping)
        finally:
            self._start()

    def close(self) -> None:
        """Finish the jobs so far, and end the background thread."""
        self._jobs.put(None)
        self._thread.join()

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._work, args=(threading.Event(),), daemon=True)
        self._thread.start()

    def _work(self, stopping: threading.Event) -> None:
        contextvars.copy_context().run(self._work_without_fetching, stopping)

    def _work_without_fetching(self, stopping: threading.Event) -> None:
        """A client in this process may have been given the server's very model."""
        NO_FETCHING.set(True)
        while not stopping.is_set():
            try:
                job = self._jobs.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if job is None:
                return
            outcome, function, args = job
            try:
                outcome.set_result(function(*args))
            except Exception as error:
                outcome.set_exception(error)
