"""A stream of frames, of which several are under way at once."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from partitioner.core.errors import PartitionerError, first_line
from partitioner.runtime.client.calls import Resumable
from partitioner.runtime.client.snapshot import Snapshot
from partitioner.runtime.client.sources import Frame, Source
from partitioner.wire import Pipe

# Until the first reply shows what the parts take, there is a frame for each of them.
_FIRST_FRAMES_UNDER_WAY = 4
_TIMED_FRAMES = 8


class Window:
    """How many frames to have under way: enough to keep the slowest part busy, and one more.

    Any further frame would only wait in a queue, and grow stale. There are never over `limit`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._needed = deque([_FIRST_FRAMES_UNDER_WAY], maxlen=_TIMED_FRAMES)
        self._most = limit

    @property
    def size(self) -> int:
        """The most that one of the latest frames called for."""
        return min(max(self._needed), self._most)

    def shut(self) -> None:
        """Allow one frame, and one more after each result, since the model may change again."""
        self._most = 1

    def add(self, call: Resumable, rtt_s: float) -> None:
        """Learn from a frame that is done."""
        self._most = min(self._most + 1, self._limit)
        if transits := [errand.transit for errand in call.errands if errand.transit]:
            parts_s = (
                call.record.device_s + call.record.packing_s,
                sum(transit.up.taking_s for transit in transits),
                call.record.server_s,
                sum(transit.down.taking_s for transit in transits),
            )
            self._needed.append(math.ceil((sum(parts_s) + rtt_s) / max(parts_s)) + 1)


class _Begun(NamedTuple):
    frame: Frame
    call: Resumable
    start_s: float


class Stream:
    """Iterating gives each frame's finished call, in order. `begin` makes the call of a frame.

    The results are those of a plain loop. If the user changes the model between two of them, the
    frames under way are begun again. A failure is raised in its own frame's turn.
    """

    def __init__(
        self,
        source: Source,
        begin: Callable[[Any], Resumable],
        pipe: Pipe,
        snapshot: Snapshot,
        window: Window,
    ) -> None:
        self._source = source
        self._begin = begin
        self._pipe = pipe
        self._snapshot = snapshot
        self._window = window
        self._begun: deque[_Begun] = deque()
        # Frames that were read and are not under way. With a `_failure`, the first of them has it.
        self._waiting: deque[Frame] = deque()
        self._failure: BaseException | None = None
        # A call may change the model too, as a pruning hook does. Looking takes time, so such a
        # change is set aside only before reading, and once one has been taken for the user's.
        self._has_computed = False
        self._has_started_over = False

    def __iter__(self) -> Iterator[Resumable]:
        while self._begun or not (self._failure or self._is_exhausted()):
            if self._begun and (call := self._finish_the_oldest()):
                yield call
                self._start_over_if_changed()
            elif not self._begin_another() and (self._begun or self._source.is_live):
                self._pipe.pause()
        if failure := self._failure or self._source.error:
            raise failure

    def close(self) -> None:
        """Read no more frames, and drop those that are under way."""
        self._source.close()
        for begun in self._begun:
            begun.call.abandon()

    def _is_exhausted(self) -> bool:
        return not self._waiting and self._source.is_exhausted

    def _begin_another(self) -> bool:
        if self._failure or len(self._begun) >= self._window.size:
            return False
        frame = self._waiting.popleft() if self._waiting else self._read()
        if frame is None:
            return False
        start_s = time.perf_counter()
        try:
            self._begun.append(_Begun(frame, self._begin(frame.value), start_s))
        except Exception as error:
            self._waiting.appendleft(frame)
            self._failure = in_frame(frame.number, error)
        self._has_computed = True
        return True

    def _read(self) -> Frame | None:
        if self._source.is_live:
            return self._source.take()
        if self._has_computed:
            self._snapshot.renew()
        self._has_computed = False
        frame = self._source.take()
        if frame and self._snapshot.renew() and self._begun:
            raise PartitionerError(
                "The source of the frames has changed the model, while earlier frames were under "
                "way. Change it in the loop over the outputs, or call the model for each frame."
            )
        return frame

    def _finish_the_oldest(self) -> Resumable | None:
        """Its call, or None if a reply has yet to come."""
        frame, call, start_s = self._begun[0]
        try:
            if not call.is_ready():
                return None
            call.finish()
        except Exception as error:
            raise in_frame(frame.number, error) from error
        if self._has_started_over:
            self._snapshot.renew()
        self._begun.popleft()
        call.record.frame = frame.number
        call.record.total_s = time.perf_counter() - start_s
        self._window.add(call, self._pipe.meter.rtt_s)
        return call

    def _start_over_if_changed(self) -> None:
        """A frame that has changed the model's state cannot run twice, and keeps its result."""
        self._has_computed = False
        if not self._snapshot.renew():
            return
        self._has_started_over = True
        while self._begun and not self._begun[-1].call.changes_state:
            frame, call, _ = self._begun.pop()
            call.abandon()
            self._waiting.appendleft(frame)
        self._failure = None
        self._window.shut()


def in_frame(number: int, error: Exception) -> PartitionerError:
    """An error that names the frame, in its message and as `frame`."""
    if isinstance(error, PartitionerError):
        named = type(error)(f"Frame {number} failed. {error}")
    else:
        named = PartitionerError(f"Frame {number} failed: {first_line(error)}")
    vars(named)["frame"] = number
    named.__cause__ = error
    return named
