"""Holding Ctrl-C back until a call can be taken up again."""

# `signal` wraps these functions in a search for enum members, which would slow every call.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class HeldInterrupts:
    """Within this block, Ctrl-C takes effect only during `waiting`, or at the block's end.

    A backward pass or an optimizer's step that is broken off can be neither finished nor undone.
    A second Ctrl-C takes effect at once, so that a model that hangs can still be stopped.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self._pending = False
        self._waiting = False

    def __enter__(self) -> "HeldInterrupts":
        # Python runs signal handlers on the main thread only.
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(signal.SIGINT, self._handler)
            self._deliver()

    def waiting(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that may be interrupted."""
        self._waiting = True
        try:
            self._deliver()
            return function(*args)
        finally:
            self._waiting = False

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        at_once = self._waiting or self._pending
        self._pending = True
        if at_once:
            self._deliver(frame)

    def _deliver(self, frame: FrameType | None = None) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, frame)
