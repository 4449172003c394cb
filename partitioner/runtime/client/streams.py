"""A stream of frames, of which several are under way at once."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.introspection.places import detached_copy
from partitioner.runtime.client.calls import Resumable
from partitioner.runtime.client.snapshot import Snapshot
from partitioner.wire import Pipe
from partitioner.workloads import Workload

MOST_FRAMES_UNDER_WAY = 32
# Until the first reply shows what the parts take, there is a frame for each of them.
_FIRST_FRAMES_UNDER_WAY = 4
_TIMED_FRAMES = 8


class Frame(NamedTuple):
    """`number` is its position in the source, from 0."""

    number: int
    value: Any


class Source:
    """Reads frames on a thread of its own, so that no result waits for the next frame to come.

    It holds one frame, as a copy, since a camera may fill the same tensor again. If it may
    `drop_stale` frames, it reads on and keeps the newest. `wake` is set when it has news.
    """

    def __init__(self, frames: Iterator[Any], wake: threading.Event, *, drop_stale: bool) -> None:
        self._wake = wake
        self._drop_stale = drop_stale
        self._changed = threading.Condition()
        self._held: Frame | None = None
        self._has_ended = False
        self._is_closed = False
        self.error: BaseException | None = None
        threading.Thread(target=self._read, args=(frames,), daemon=True).start()

    def take(self) -> Frame | None:
        """The next frame, if it has come."""
        with self._changed:
            frame = self._held
            self._held = None
            self._changed.notify()
        return frame

    @property
    def is_exhausted(self) -> bool:
        """Whether there will be no more frames."""
        return self._has_ended and self._held is None

    def close(self) -> None:
        """Read no more."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _read(self, frames: Iterator[Any]) -> None:
        try:
            for number, value in enumerate(frames):
                frame = Frame(number, detached_copy(value))
                with self._changed:
                    self._held = frame
                    self._wake.set()
                    self._changed.wait_for(self._wants_a_frame)
                    if self._is_closed:
                        return
        except BaseException as error:
            self.error = error
        finally:
            self._has_ended = True
            self._wake.set()

    def _wants_a_frame(self) -> bool:
        return self._held is None or self._drop_stale or self._is_closed


class Window:
    """How many frames to have under way: enough to keep the slowest part busy, and one more.

    Any further frame would only wait in a queue, and grow stale.
    """

    def __init__(self) -> None:
        self._needed = deque([_FIRST_FRAMES_UNDER_WAY], maxlen=_TIMED_FRAMES)
        self._most = MOST_FRAMES_UNDER_WAY

    @property
    def size(self) -> int:
        """The most that one of the latest frames called for."""
        return min(max(self._needed), self._most)

    def shut(self) -> None:
        """Allow one frame, and one more after each result, since the model may change again."""
        self._most = 1

    def add(self, call: Resumable, rtt_s: float) -> None:
        """Learn from a frame that is done."""
        self._most = min(self._most + 1, MOST_FRAMES_UNDER_WAY)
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
        self, source: Source, begin: Callable[[Any], Resumable], pipe: Pipe, snapshot: Snapshot
    ) -> None:
        self._source = source
        self._begin = begin
        self._pipe = pipe
        self._snapshot = snapshot
        self._window = Window()
        self._begun: deque[_Begun] = deque()
        # Frames that were read and are not under way. With a `_failure`, the first of them has it.
        self._waiting: deque[Frame] = deque()
        self._failure: BaseException | None = None

    def __iter__(self) -> Iterator[Resumable]:
        while self._begun or not (self._failure or self._is_exhausted()):
            self._pipe.wake.clear()
            if self._begun and (call := self._finish_the_oldest()):
                self._snapshot.renew()
                yield call
                if self._snapshot.renew():
                    self._start_over()
            elif not self._begin_another():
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
        frame = self._waiting.popleft() if self._waiting else self._source.take()
        if frame is None:
            return False
        start_s = time.perf_counter()
        try:
            self._begun.append(_Begun(frame, self._begin(frame.value), start_s))
        except Exception as error:
            self._waiting.appendleft(frame)
            self._failure = in_frame(frame.number, error)
        return True

    def _finish_the_oldest(self) -> Resumable | None:
        """Its call, or None if a reply has yet to come."""
        frame, call, start_s = self._begun[0]
        try:
            if not call.is_ready():
                return None
            call.finish()
        except Exception as error:
            raise in_frame(frame.number, error) from error
        self._begun.popleft()
        call.record.frame = frame.number
        call.record.total_s = time.perf_counter() - start_s
        self._window.add(call, self._pipe.meter.rtt_s)
        return call

    def _start_over(self) -> None:
        """A frame that has changed the model's state cannot run twice, and keeps its result."""
        while self._begun and not any(own.changes_state for own in self._begun[-1].call.errands):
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
