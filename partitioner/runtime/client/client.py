"""The device's side of a session: its calls, and keeping the server in step between them."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.core.schedule import MOST_FRAMES_UNDER_WAY
from partitioner.execution import CutChoice, present_autocast
from partitioner.hardware import settle_allocator
from partitioner.introspection.modes import overrides_train
from partitioner.runtime.client.calls import Resumable
from partitioner.runtime.client.deliveries import Delivery, Direct, Piped
from partitioner.runtime.client.errands import CallRecord, Errand, Traffic
from partitioner.runtime.client.exchanges import Batch, Exchanges, Task
from partitioner.runtime.client.follower import Follower
from partitioner.runtime.client.head_optimizer import HeadOptimizer
from partitioner.runtime.client.interrupts import HeldInterrupts
from partitioner.runtime.client.menu import Menu
from partitioner.runtime.client.micro_batches import MicroBatching
from partitioner.runtime.client.plans import check_plan, frames_that_fit
from partitioner.runtime.client.snapshot import Snapshot
from partitioner.runtime.client.sources import LiveSource, Source, arguments_of, frames_in
from partitioner.runtime.client.splits import Split, splits_of
from partitioner.runtime.client.streams import Stream, Window, in_frame
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.coding import Coder
from partitioner.runtime.division import Division
from partitioner.runtime.optimizer_watch import FetchOnUse
from partitioner.runtime.protocol import Part
from partitioner.runtime.traced import TracedWorkload
from partitioner.wire import Connection, Forgotten, Message, NoAnswer

log = logging.getLogger("partitioner")


class Client:
    """After a call, `last_call` says what it sent and took.

    With a `Menu` it follows its link, and `coder` gives the codecs of each plan. `micro_batches`
    defaults to the plan's. Unless `keep`, the run is only for timing: no tail is saved, and clients
    may share a model.
    """

    def __init__(
        self,
        traced: TracedWorkload,
        line: Connection,
        at: CutChoice | Menu,
        mode: Mode,
        coder: Coder | Callable[[Plan], Coder],
        *,
        keep: bool = True,
        micro_batches: int | None = None,
    ) -> None:
        self.model = traced.work.model
        self.last_call: CallRecord | None = None
        self._traced = traced
        self._line = line
        self._keep = keep
        settle_allocator()
        # For each mode, the call that was broken off, until a retry claims its result.
        self._calls: dict[Mode, Resumable] = {}
        self._steps_begun = 0
        self._splits = splits_of(traced, at, mode, coder)
        self._first = self._splits[0].first
        for split in self._splits:
            if keep and isinstance(split.at, Plan):
                check_plan(split.at, split.first[mode], split.coder, traced.weights)
        self._batching = MicroBatching(traced, self._splits[0], mode, micro_batches)
        training = self._first.get("training")
        self._optimizer = HeadOptimizer(traced, training) if training else None
        updates = self._optimizer.updates if self._optimizer else {}
        self._tail = RemoteTail(traced, line, self._splits, updates, keep=keep)
        self.server_machine = self._tail.opened.machine
        self._exchanges = Exchanges(traced, self._tail, self._splits, self._fetch)
        self._traffic = Traffic(self._tail, traced.device)
        self._has_own_train = any(map(overrides_train, self.model.modules()))
        self.set_mode(mode)
        self._follower = None
        if isinstance(at, Menu):
            try:
                self._follower = Follower(at, self._tail)
            except BaseException:
                self.close()
                raise

    def set_mode(self, mode: Mode) -> None:
        """Put the model's modules in the modes that they were traced in, if they were.

        A module's own `train` may also clear a cache, which then reaches the server as a change.
        """
        if mode in self._first:
            if self._has_own_train and self.model.training != (mode == "training"):
                self.model.train() if mode == "training" else self.model.eval()
            self._first[mode].set_flags(self.model)

    def infer(self, args: Any, kwargs: Any) -> Any:
        """The model's output in eval mode."""
        self._traced.in_mode("inference")
        batch = (args, kwargs, None)
        call = self._broken_off("inference", batch) or self._new_inference(batch, overlaps=False)
        return self._claim(call, batch)

    def map(
        self, frames: Iterable[Any], *, live: bool = False, drop_stale: bool = False
    ) -> Iterator[Any]:
        """The model's output for each frame, in order. `RemoteModel.map` says more."""
        states = self._traced.in_mode("inference").program.graph.states
        live = live or drop_stale
        if live and any(state.kind == "argument" for state in states):
            raise PartitionerError(
                "The model writes to its arguments, and a live source would give it copies of them."
            )
        if states and not live:
            return self._one_by_one(frames_in(frames))
        return self._overlapped(frames_in(frames), live=live, drop_stale=drop_stale)

    def _one_by_one(self, frames: Iterator[Any]) -> Iterator[Any]:
        """A frame may depend on the state that the last one left, which the user may change."""
        for number, frame in enumerate(frames):
            try:
                output = self.infer(*arguments_of(frame, self._traced.work))
            except Exception as error:
                raise in_frame(number, error) from error
            assert self.last_call
            self.last_call.frame = number
            yield output

    def _overlapped(self, frames: Iterator[Any], *, live: bool, drop_stale: bool) -> Iterator[Any]:
        def begin(frame: Any) -> Resumable:
            for broken_off in self._calls.values():
                broken_off.finish()
            batch = (*arguments_of(frame, self._traced.work), None)
            call = self._new_inference(batch, overlaps=True)
            call.start()
            return call

        pipe = self._tail.pipe
        snapshot = Snapshot(self._first["inference"].program.recording, lambda: self._steps_begun)
        source = LiveSource(frames, pipe.wake, drop_stale=drop_stale) if live else Source(frames)
        with closing(Stream(source, begin, pipe, snapshot, self._window())) as stream:
            for call in stream:
                self.last_call = call.record
                yield call.result

    def _window(self) -> Window:
        planned = [(own.at, own.first["inference"]) for own in self._splits]
        counts = (frames_that_fit(at, first) for at, first in planned if isinstance(at, Plan))
        return Window(min(counts, default=MOST_FRAMES_UNDER_WAY))

    def step(self, args: Any, kwargs: Any, labels: Any, lr: float | None) -> float:
        """Train on one batch, or complete the step on it that was broken off. Returns the loss."""
        if self._optimizer is None:
            raise PartitionerError("This client connected for inference. Pass mode='training'.")
        batch = (args, kwargs, labels)
        call = self._broken_off("training", batch) or self._new_step(self._optimizer, batch, lr)
        return float(self._claim(call, batch))

    def fetch(self) -> None:
        """Copy this client's tail and its state from the server into the model."""
        self._finish_calls()
        self._fetch()

    def _fetch(self) -> None:
        self._tail.fetch_state()
        with HeldInterrupts() as interrupts:
            self._tail.fetch_weights(interrupts.waiting)

    def fetch_optimizer_on_use(self, fetch: Callable[[], None]) -> FetchOnUse | None:
        """Have any use of the state of the user's instance call `fetch`, until that is removed."""
        return self._optimizer.fetch_on_use(fetch) if self._optimizer else None

    def fetch_optimizer(self) -> None:
        """Copy the state of both sides' optimizers into the user's instance."""
        self._finish_calls()
        if self._optimizer:
            self._optimizer.fetch(self._tail)

    def close(self) -> str | None:
        """Give up this client's place. Returns the file on the server that an unfetched tail is in.

        If the server cannot save that tail, this raises and the client stays open.
        """
        if self._tail.closed:
            return None
        saved = None
        try:
            if self._follower and not self._follower.is_reachable():
                raise NoAnswer("The server is away.")
            # The server saves only a tail with steps that were not fetched. Any other is brought up
            # to date here, with the optimizer, which whoever has the weights may want to save too.
            if self._keep and not self._tail.has_unfetched_steps:
                self._fetch()
                if self._optimizer:
                    self._optimizer.fetch(self._tail)
            saved = self._tail.close()
        except (NoAnswer, Forgotten) as error:
            if self._keep and self._tail.has_unfetched_steps:
                log.warning("This client closed without fetching its trained tail. %s", error)
        except PartitionerError as error:
            raise PartitionerError(
                f"{error} The server still holds the tail: call state_dict(), then close again."
            ) from None
        self._tail.hang_up()
        return saved

    def _broken_off(self, mode: Mode, batch: Batch) -> Resumable | None:
        """The call on `batch` that was broken off. If there is none, any other is completed."""
        call = self._calls.get(mode)
        is_retry = call is not None and call.is_for(batch)
        if call and is_retry and not call.failed:
            return call
        self._finish_calls()
        self._calls.pop(mode, None)
        if call and is_retry and call.server_stepped:
            raise PartitionerError(
                "The server has trained on this batch, and the head failed before it could. "
                "Another try would train the tail on it twice, so go on with the next batch."
            )
        return None

    def _begin(self, mode: Mode) -> Split:
        """Bring both sides to what the user has made of the model, and choose the call's cut."""
        tail = self._tail
        tail.check_is_open()
        if present_autocast() and self._first[mode].remote.nodes:
            raise PartitionerError(
                "An autocast around a call would not reach the server. Put it inside the model's "
                "forward, on both sides."
            )
        tail.check_changes(training=mode == "training")
        self.set_mode(mode)
        if changes := tail.changes(mode):
            # The frames that are under way began with the old settings, and keep them.
            self._drain()
            if self._follower:
                tail.defer_changes()
            else:
                tail.send_changes(changes)
        if not self._follower:
            return self._splits[0]
        split = self._splits[self._follower.choose()]
        if tail.owes_settings:
            split = self._reachable(split)
            if split.uses_the_server(mode):
                tail.send_owed_settings()
        return split

    def _reachable(self, split: Split) -> Split:
        """`split`, or all on the device if the server does not answer."""
        assert self._follower
        return self._splits[self._follower.or_on_device(split.first["inference"].cut)]

    def _new_inference(self, batch: Batch, *, overlaps: bool) -> Resumable:
        split = self._begin("inference")
        record = CallRecord(cut=split.label)
        if self._follower:
            record.link = self._follower.link
            record.fell_back = split is not self._splits[self._follower.planned]
        parts, join = self._batching.divide("inference", batch)
        reachable = self._reachable if self._follower else None
        overlaps = overlaps or len(parts) > 1
        tasks = [
            Task("inference", own, split, overlaps, before_tracing=reachable) for own, _ in parts
        ]
        return self._new_call(tasks, batch, join, record)

    def _new_step(self, optimizer: HeadOptimizer, batch: Batch, lr: float | None) -> Resumable:
        def conclude(losses: list[float]) -> float:
            optimizer.end_step()
            return sum(losses)

        split = self._begin("training")
        # An evaluation that was broken off is no answer for the weights to come.
        self._calls.pop("inference", None)
        parts = self._batching.divide("training", batch).parts
        optimizer.follow(self._tail, lr)
        updates = optimizer.begin_step(lr)
        self._steps_begun += 1
        tasks = []
        for number, (own, weight) in enumerate(parts):
            part = Part(self._steps_begun, number, len(parts), weight)
            tasks.append(Task("training", own, split, len(parts) > 1, part, lr, updates))
        return self._new_call(tasks, batch, conclude, CallRecord(cut=split.label))

    def _new_call(
        self,
        tasks: list[Task],
        batch: Batch,
        conclude: Callable[[list[Any]], Any],
        record: CallRecord,
    ) -> Resumable:
        mode = tasks[0].mode
        first = tasks[0].split.first[mode]
        dispatch = functools.partial(self._dispatch, overlaps=tasks[0].overlaps)
        exchanges = map(self._exchanges.of, tasks)
        errands = [Errand(mode, own, self._traffic, dispatch, record) for own in exchanges]
        calls = 2 if mode == "training" and not first.loss_is_remote else 1
        call = Resumable(mode, errands, calls, conclude, record)
        if first.head.overwritten:
            call.remember(batch)
        return call

    def _dispatch(self, message: Message, division: Division, *, overlaps: bool) -> Delivery:
        if self._follower:
            return self._follower.dispatch(message, division)
        return Piped(self._tail, message) if overlaps else Direct(self._tail, message)

    def _claim(self, call: Resumable, batch: Batch) -> Any:
        """Run the call to its end, and give its result. If that fails, keep it for a retry."""
        try:
            self._calls[call.mode] = call
            call.finish()
            self.last_call = call.record
        except BaseException:
            call.remember(batch)
            if call.mode == "inference" and not self._first["inference"].program.graph.states:
                # It has changed nothing. A retry starts afresh, with the model as it then is.
                call.abandon()
                del self._calls["inference"]
            raise
        del self._calls[call.mode]
        return call.result

    def _finish_calls(self) -> None:
        """Complete those that were broken off, and the frames that a stream has under way."""
        for call in self._calls.values():
            call.finish()
        self._drain()

    def _drain(self) -> None:
        if self._traffic.under_way:
            with HeldInterrupts() as interrupts:
                self._traffic.drain(interrupts)
