"""A client's hold on its tail: opening the session, keeping both sides alike, and fetching."""

import secrets
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Mode
from partitioner.core.units import format_bytes
from partitioner.execution import (
    MOST_LATER_ROUTES,
    CutChoice,
    Homes,
    decode,
    encode,
    no_such_cut,
    same_cut,
)
from partitioner.introspection import internals
from partitioner.introspection.looks import Change, Watch
from partitioner.introspection.modules import Names, unwrap
from partitioner.introspection.templates import OtherPath
from partitioner.runtime import agreement
from partitioner.runtime.call_descriptions import describe_call
from partitioner.runtime.client.mirror import Mirror
from partitioner.runtime.coding import Coder
from partitioner.runtime.comparison import check_samples, sample_stage, trial
from partitioner.runtime.division import Division, Named, all_on_the_device
from partitioner.runtime.heartbeat import Heartbeat
from partitioner.runtime.protocol import (
    Close,
    Closed,
    Entry,
    Fetch,
    Fetched,
    Open,
    Opened,
    Put,
    Sample,
    Sampled,
    Updates,
)
from partitioner.runtime.reliance import check_state_is_the_clients
from partitioner.runtime.traced import TracedWorkload
from partitioner.tracing import Detour, device_for
from partitioner.wire import Connection, Forgotten, Message, gather, size_bytes


class RemoteTail:
    """`first` are the example's divisions. Unless `keep`, nothing is mirrored or saved."""

    def __init__(
        self,
        traced: TracedWorkload,
        line: Connection,
        first: dict[Mode, Division],
        coder: Coder,
        updates: Updates,
        *,
        keep: bool,
    ) -> None:
        self.key = secrets.token_urlsafe(24)
        self.closed = False
        self._steps = 0
        self._fetched_steps = 0
        self._traced = traced
        self._line = line
        self._first = first
        self._coder = coder
        self._updates = updates
        self._keep = keep
        # Each path that was traced later, with the request that has a server trace it too.
        self._later: dict[tuple[Mode, int], tuple[Division, Message]] = {}
        self._mirror = None
        if keep:
            for division in first.values():
                check_state_is_the_clients(division)
            self._mirror = Mirror(traced.roots, traced.vocabulary, traced.device, self._fetch_state)
            self._follow()
        try:
            self._open()
        except BaseException:
            if self._mirror:
                self._mirror.model.release()
            raise
        # A client that is dropped without `close` falls silent, and so gives up its place.
        self.stop_heartbeat = weakref.finalize(self, Heartbeat(line, self.key).stop)

    def send(self, name: str, message: Message) -> memoryview:
        """The server's reply. One that has forgotten this client is first asked for a seat."""
        try:
            return self._send(name, message)
        except Forgotten as reason:
            self._reopen(reason)
        return self._send(name, message)

    def pack(self, header: object, tensors: Named, division: Division | None = None) -> Message:
        """A message that the server will take. Only a `division`'s tensors are encoded."""
        if division:
            message = self._coder.request(division, header, tensors)
        else:
            message = encode(header, tensors)
        if size_bytes(message) > (limit := self.opened.max_message_bytes):
            raise PartitionerError(
                f"This step would send {format_bytes(size_bytes(message))}, over the server's "
                f"limit of {format_bytes(limit)}. Use a smaller batch, or raise --max-message."
            )
        return message

    def check_changes(self, *, training: bool) -> None:
        """Raise if the user has changed the model's weights, structure or modes."""
        if self._mirror:
            self._mirror.model.check(training=training)

    def send_changes(self, mode: Mode) -> None:
        """Give the server what the user has changed since the last call, or raise."""
        if self._mirror:
            entries, tensors = self._mirror.changed_entries(mode)
            if entries:
                self.send("Put", self.pack(Put(self.key, entries), tensors))
                self._mirror.sent()

    def take_state(self, entries: list[Entry]) -> None:
        """Give the model what the tail has changed."""
        if self._mirror and entries:
            self._mirror.take(entries)

    def trace(self, mode: Mode, at: CutChoice, detour: Detour, number: int) -> Division:
        """The division of a call that takes another path, which both sides then have."""
        if self._mirror:
            self._mirror.fetch()
            self._mirror.model.release()  # A trace is led by answers, and needs no fresh weights.
        try:
            division = self._divide(mode, at, detour, number)
            if division.remote.nodes:
                self._have_traced(division, detour)
            return division
        finally:
            self._follow()

    def _divide(self, mode: Mode, at: CutChoice, detour: Detour, number: int) -> Division:
        traced = self._traced.again(mode, detour)
        first = self._first[mode]
        trains = "training" in self._first
        if not first.remote.nodes and len(first.stages) == 2:
            return Division(traced, all_on_the_device(traced), number)
        homes = self._homes(self._first.get("training", first))
        stages = same_cut(traced.program, first.program, first.stages, at, homes, trains=trains)
        if (
            traced.program.recording.stays_whole_because
            and not first.program.recording.stays_whole_because
        ):
            stages = None
        if stages is None and not (trains and mode == "inference"):
            remedy = "Serve and connect again"
            raise no_such_cut(traced.program.graph, remedy, first.program.graph, first.stages)
        return Division(traced, stages or all_on_the_device(traced), number)

    def _homes(self, division: Division) -> Homes:
        """Weights that the example does not use are the server's."""
        model = self._traced.work.model
        homes: Homes = {}
        for stage, runner in enumerate(division.runners):
            for tensor in division.state(model, runner):
                homes.setdefault(id(tensor), set()).add(stage)
        return {id(parameter): {1} for parameter in model.parameters()} | homes

    def _have_traced(self, division: Division, detour: Detour) -> None:
        if self._keep:
            check_state_is_the_clients(division)
        mode = division.traced.mode
        changes = _changes_that_shape_a_trace(self._first[mode])
        request, tensors = describe_call(self.key, self._traced, division, detour, changes)
        request.kept = [number for own, number in self._later if own == mode][-MOST_LATER_ROUTES:]
        message: Message = [b"".join(self.pack(request, tensors))]
        self.send("Trace", message)
        for own, number in list(self._later):
            if own == mode and number not in request.kept:
                del self._later[own, number]
        self._later[mode, division.number] = (division, message)

    def knows(self, division: Division) -> bool:
        """Whether the server has this division, or needs none."""
        is_known = (division.traced.mode, division.number) in self._later
        return is_known or not division.number or not division.remote.nodes

    def parts(
        self, request: Fetch, waiting: Callable[..., memoryview]
    ) -> Iterator[tuple[Fetched, Named]]:
        """What the request asks for, one message at a time. `waiting` makes each call."""
        while True:
            header, tensors = decode(waiting(self._send, "Fetch", encode(request, {})), Fetched)
            yield header, tensors
            if not header.remaining:
                return
            request.start += len(tensors)

    def fetch_state(self) -> None:
        """Give the model the real tensors of the tail's state."""
        if self._mirror:
            self._mirror.fetch()

    def fetch_weights(self, waiting: Callable[..., memoryview]) -> None:
        """Copy the trained tail into the model, if it is stale."""
        if not (self._mirror.model.is_stale if self._mirror else self.has_unfetched_steps):
            return
        watch = self._mirror and self._mirror.model
        with internals.subclasses_ignored():
            own = agreement.named_tensors(self._traced.work.model)
            for header, tensors in self.parts(Fetch(self.key), waiting):
                steps = header.steps
                for key, tensor in tensors.items():
                    _overwrite(own[key], tensor)
                if watch:
                    watch.settle()
        self._steps = steps
        self._fetched_steps = steps
        if watch:
            watch.set_stale(None)

    @property
    def has_unfetched_steps(self) -> bool:
        """Whether the server has trained since the weights were last fetched."""
        return self._steps > self._fetched_steps

    def note_change(self, *, stepped: bool) -> None:
        """The server has trained or written to weights, so those here are stale."""
        if stepped:
            self._steps += 1
        if self._mirror:
            self._mirror.model.set_stale(self._fetch_on_use)

    def _fetch_on_use(self) -> None:
        self.fetch_weights(_at_once)

    def close(self) -> str | None:
        """End the session. Returns the file on the server that an unfetched tail is in."""
        with suppress(PartitionerError):
            self.fetch_state()
        reply = self._send("Close", encode(Close(self.key, self._fetched_steps), {}))
        return decode(reply, Closed)[0].saved

    def hang_up(self) -> None:
        """Send nothing more."""
        if self._mirror:
            self._mirror.give_up()
            self._mirror.model.release()
        self.closed = True
        self.stop_heartbeat()
        self._line.close()

    def _send(self, name: str, message: Message) -> memoryview:
        if self.closed:
            raise PartitionerError("This client is closed. Connect again.")
        return self._line.call(name, message)

    def _follow(self) -> None:
        if self._mirror:
            self._mirror.follow([*self._first.values(), *(d for d, _ in self._later.values())])

    def _fetch_state(self, numbers: list[int]) -> Named:
        parts = self.parts(Fetch(self.key, numbers=numbers), _at_once)
        device = self._traced.device
        return {name: t.to(device_for(t, device)) for _, part in parts for name, t in part.items()}

    def _open(self) -> None:
        """Ask the server for a place, start its state from the model's, and compare the two."""
        traced = self._traced
        model = traced.work.model
        request = Open(
            self.key,
            [division.blueprint() for division in self._first.values()],
            traced.weights,
            self._updates,
            traced.state_checksums() if "training" in self._first else {},
            self._coder.coding,
            self._keep,
            leads=isinstance(traced.work.optimizer, torch.optim.Optimizer),
            wrappers=list(Names(model).paths[id(unwrap(model))]),
        )
        self.opened = decode(self._send("Open", encode(request, {})), Opened)[0]
        if not self._mirror:
            return
        try:
            entries, tensors = self._mirror.opening_entries(self.opened.state)
            if entries:
                self._send("Put", self.pack(Put(self.key, entries), tensors))
            for division in self._first.values():
                self._compare(division)
        except PartitionerError:
            with suppress(PartitionerError):
                self._send("Close", encode(Close(self.key, 0), {}))
            raise
        self._follow()

    def _reopen(self, reason: Forgotten) -> None:
        """Take a new place on a server that has forgotten this client, unless that loses work."""
        if "training" in self._first:
            raise reason
        if self._first["inference"].remote.changing or (self._mirror and self._mirror.has_state):
            raise Forgotten(
                "The server no longer has the state that this client's tail kept, such as a cache. "
                "Close this client, reset the model's state, and connect again."
            ) from reason
        if self._mirror:
            self._mirror.give_up()
        self._open()
        for _, message in self._later.values():
            self._send("Trace", message)

    def _compare(self, division: Division) -> None:
        """Run the server's stage on both sides, and raise if the results differ."""
        if not division.remote.nodes:
            return
        model = self._traced.work.model
        roots = self._traced.roots
        given = division.program.recording.inputs
        shapes: dict[int, Any] = {slot: tuple(tensor.shape) for slot, tensor in given.items()}
        flags = [(module, module.training) for module in model.modules()]
        try:
            division.set_flags(model)
            with trial(division.head, model, roots):
                made = given | division.head.run(model, given, shapes)
            request = Sample(
                self.key, division.traced.mode, [tuple(shapes[s]) for s in division.remote.shapes]
            )
            message = gather(self.pack(request, division.going_up(made), division))
            # The client's own tail gets what the server's does, encoded in the same way.
            arrived = decode(message, Sample, self._traced.device, lambda _: self._coder.known)[1]
            own, drew = sample_stage(
                division, model, roots, division.leaves(arrived, division.up), shapes
            )
        except OtherPath:
            return  # Without dropout or gradients the example takes another path.
        finally:
            for module, training in flags:
                module.training = training
        theirs = decode(self._send("Sample", [message]), Sampled)[0]
        on_cpus = self._traced.device.type == self.opened.machine.device == "cpu"
        like = on_cpus and self.opened.platform == self._traced.weights.platform
        check_samples(division, own, theirs, drew, like=like)


def _at_once(call: Callable[..., memoryview], *args: Any) -> memoryview:
    return call(*args)


def _changes_that_shape_a_trace(first: Division) -> list[Change]:
    """Those to what traced code reads, and to the numbers of the device's own actions.

    The server has heard of the others. A loss here may, for one, have begun to read an output.
    """
    remote = set(first.remote_actions)
    settings = first.program.recording.settings
    local = Watch(
        look for action, looks in settings.items() if action not in remote for look in looks
    )
    numbers = [change for change in local.changes() if type(change.new) in (bool, int, float)]
    return [*first.premises.values.changes(), *numbers]


def _overwrite(own: torch.Tensor, fetched: torch.Tensor) -> None:
    with torch.no_grad():
        if own.layout != torch.strided:
            own.resize_as_sparse_(fetched)
        elif own.shape != fetched.shape:
            # Quantization observers resize their buffers as they learn.
            own.resize_(fetched.shape)
        own.copy_(fetched)
