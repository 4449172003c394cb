"""Reading a stream's frames. Each is copied, since a camera may fill the same tensor again."""

import atexit
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from partitioner.core.errors import PartitionerError
from partitioner.introspection.places import detached_copy
from partitioner.wire import Wake
from partitioner.workloads import Workload

_EXIT_WAIT_S = 2.0


class Frame(NamedTuple):
    """`number` is its position in the source, from 0."""

    number: int
    value: Any


class Source:
    """Reads on the caller's thread. `error` is what the user's iterator has raised."""

    is_live = False

    def __init__(self, frames: Iterator[Any]) -> None:
        self._frames = frames
        self._count = 0
        self._has_ended = False
        self.error: Exception | None = None

    def take(self) -> Frame | None:
        """The next frame, if there is one now."""
        if self._has_ended:
            return None
        try:
            frame = Frame(self._count, detached_copy(next(self._frames)))
        except Exception as error:
            self.error = None if isinstance(error, StopIteration) else error
            self._has_ended = True
            return None
        self._count += 1
        return frame

    @property
    def is_exhausted(self) -> bool:
        """Whether there will be no more frames."""
        return self._has_ended

    def close(self) -> None:
        """Read no more."""


class LiveSource(Source):
    """Reads on a thread of its own, so that no result waits for the next frame to come.

    It holds one frame. If it may `drop_stale` frames, it reads on and keeps the newest. `wake` is
    set when it has news.
    """

    is_live = True

    def __init__(self, frames: Iterator[Any], wake: Wake, *, drop_stale: bool) -> None:
        super().__init__(frames)
        self._wake = wake
        self._drop_stale = drop_stale
        self._changed = threading.Condition()
        self._held: Frame | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._earlier = [own for own in list(_READING) if own._frames is frames]  # noqa: SLF001
        _READING.add(self)
        self._thread.start()

    def take(self) -> Frame | None:
        with self._changed:
            frame = self._held
            self._held = None
            self._changed.notify()
        return frame

    @property
    def is_exhausted(self) -> bool:
        return self._has_ended and self._held is None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def stop(self, wait_s: float | None = None) -> None:
        """Close it, and wait for a frame that it is in the middle of reading."""
        self.close()
        self._thread.join(wait_s)

    def _read(self) -> None:
        try:
            # An iterator cannot be read by two threads at once.
            while self._earlier:
                self._earlier.pop().stop()
            while not self._is_closed and (frame := super().take()):
                with self._changed:
                    self._held = frame
                    self._wake.set()
                    self._changed.wait_for(self._wants_a_frame)
        finally:
            self._has_ended = True
            _READING.discard(self)
            self._wake.set()

    def _wants_a_frame(self) -> bool:
        return self._held is None or self._drop_stale or self._is_closed


_READING: set[LiveSource] = set()


@atexit.register
def _stop_reading() -> None:
    """A thread that is inside torch when Python exits would abort the process."""
    for source in list(_READING):
        source.stop(_EXIT_WAIT_S)


def frames_in(frames: Any) -> Iterator[Any]:
    """Iterating over one frame would give its samples or its keys, so that is refused."""
    if isinstance(frames, torch.Tensor | Mapping | str) or not isinstance(frames, Iterable):
        raise PartitionerError(
            f"map takes an iterable of frames, and not a {type(frames).__name__}. Give a list or a "
            "generator, or divide a batch with batch.split(1)."
        )
    return iter(frames)


def arguments_of(frame: Any, work: Workload) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A frame is the model's one argument, a tuple or a list of its arguments, or a dict of them.

    If the example's one argument is itself a list or a dict, so is the frame.
    """
    for kind in (list, Mapping):
        if len(work.args) == 1 and isinstance(work.args[0], kind) and isinstance(frame, kind):
            return (frame,), {}
    if isinstance(frame, Mapping):
        return (), dict(frame)
    if not isinstance(frame, tuple | list):
        return (frame,), {}
    if len(frame) > (most := len(work.args) + len(work.kwargs)):
        raise PartitionerError(
            f"It has {len(frame)} parts, and the example has {most}. Leave any labels out, as in "
            "map(x for x, _ in loader), or give the arguments by name in a dict."
        )
    return tuple(frame), {}
