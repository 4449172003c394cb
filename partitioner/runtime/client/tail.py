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
    Homes,
    decode,
    encode,
    no_such_cut,
    same_cut,
)
from partitioner.introspection import internals
from partitioner.introspection.looks import Change, Watch
from partitioner.runtime import agreement
from partitioner.runtime.call_descriptions import describe_call
from partitioner.runtime.client.handshake import Handshake
from partitioner.runtime.client.mirror import Mirror
from partitioner.runtime.client.splits import Split
from partitioner.runtime.division import Division, Named, all_on_the_device
from partitioner.runtime.heartbeat import Heartbeat
from partitioner.runtime.logs import move_in
from partitioner.runtime.protocol import (
    Close,
    Closed,
    Fetch,
    Fetched,
    Put,
    Ran,
    Ready,
    Sample,
    Updates,
)
from partitioner.runtime.reliance import check_state_is_the_clients
from partitioner.runtime.traced import TracedWorkload
from partitioner.runtime.values import Reader
from partitioner.tracing import Detour, device_for
from partitioner.wire import Connection, Forgotten, Message, NoAnswer, Pipe, size_bytes


class RemoteTail:
    """Unless `keep`, nothing is mirrored or saved. `openings` counts the places it has had."""

    def __init__(
        self,
        traced: TracedWorkload,
        line: Connection,
        splits: list[Split],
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
        self.pipe = Pipe(line)
        self.openings = 1
        self.owes_settings = False
        self._splits = splits
        self._first = splits[0].first
        self._divisions = [first for split in splits for first in split.first.values()]
        self._updates = updates
        self._keep = keep
        # Each path that was traced later, with the request that has a server trace it too.
        self._later: dict[tuple[Mode, int, int], tuple[Division, Message]] = {}
        self._mirror = None
        if keep:
            for division in self._divisions:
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
            self.reopen(reason)
        return self._send(name, message)

    def pack(self, header: object, tensors: Named, division: Division | None = None) -> Message:
        """A message that the server will take. Only a `division`'s tensors are encoded."""
        if division:
            coder = self._splits[division.cut].coder
            coder = coder.for_samples if isinstance(header, Sample) else coder
            message = coder.request(division, header, tensors)
        else:
            message = encode(header, tensors)
        if size_bytes(message) > (limit := self.room_bytes):
            raise PartitionerError(
                f"This step would send {format_bytes(size_bytes(message))}, over the server's "
                f"limit of {format_bytes(limit)}. Use a smaller batch, or raise --max-message."
            )
        return message

    @property
    def room_bytes(self) -> int:
        """The largest message that the server takes."""
        return self.opened.max_message_bytes

    def unpack(self, reply: memoryview, division: Division) -> tuple[Ran, Named]:
        """The reply to a `Run`. The model is given what the tail has changed."""
        traced = self._traced
        known = self._splits[division.cut].coder.known
        header, tensors = decode(reply, Ran, traced.device, lambda _: known)
        if header.stepped:
            self._steps += 1
        if self._mirror and (header.stepped or division.writes_weights):
            self._mirror.model.set_stale(self._fetch_on_use)
        if self._mirror and header.state:
            self._mirror.take(header.state)
        if header.logs:
            reader = Reader(torch.tensor, traced.vocabulary, traced.device)
            move_in(division.logs, header.logs, reader)
        return header, tensors

    def check_changes(self, *, training: bool) -> None:
        """Raise if the user has changed the model's weights, structure or modes."""
        if self._mirror:
            self._mirror.model.check(training=training)

    def changes(self, mode: Mode) -> Message | None:
        """A request with what the user has changed since the last call, if anything."""
        entries, tensors = self._mirror.changed_entries(mode) if self._mirror else ([], {})
        return self.pack(Put(self.key, entries), tensors) if entries else None

    def send_changes(self, changes: Message) -> None:
        """Give them to the server."""
        assert self._mirror
        self.send("Put", changes)
        self._mirror.sent()

    def defer_changes(self) -> None:
        """Note them as `owes_settings`, for a server that may be out of reach for now."""
        assert self._mirror
        self._mirror.sent()
        self.owes_settings = True

    def send_owed_settings(self) -> None:
        """Give the server the present value of all that the user has ever changed."""
        self.send("Put", self._every_setting())
        self.owes_settings = False

    def trace(self, split: Split, mode: Mode, detour: Detour, number: int) -> Division:
        """The division of a call that takes another path, which both sides then have."""
        if self._mirror:
            self._mirror.fetch()
            self._mirror.model.release()  # A trace is led by answers, and needs no fresh weights.
        try:
            division = self._divide(split, mode, detour, number)
            if division.remote.nodes:
                self._have_traced(division, detour)
            return division
        finally:
            self._follow()

    def _divide(self, split: Split, mode: Mode, detour: Detour, number: int) -> Division:
        traced = self._traced.again(mode, detour)
        first = split.first[mode]
        trains = "training" in self._first
        if not first.remote.nodes and len(first.stages) == 2:
            return Division(traced, all_on_the_device(traced), number, first.cut)
        homes = self._homes(self._first.get("training", first))
        stages = same_cut(
            traced.program, first.program, first.stages, split.at, homes, trains=trains
        )
        if (
            traced.program.recording.stays_whole_because
            and not first.program.recording.stays_whole_because
        ):
            stages = None
        if stages is None and not (trains and mode == "inference"):
            remedy = "Serve and connect again"
            raise no_such_cut(traced.program.graph, remedy, first.program.graph, first.stages)
        return Division(traced, stages or all_on_the_device(traced), number, first.cut)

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
        cut = division.cut
        changes = _changes_that_shape_a_trace(self._splits[cut].first[mode])
        request, tensors = describe_call(self.key, self._traced, division, detour, changes)
        known = [key[2] for key in self._later if key[:2] == (mode, cut)]
        request.kept = known[-MOST_LATER_ROUTES:]
        message: Message = [b"".join(self.pack(request, tensors))]
        self.send("Trace", message)
        for number in known[:-MOST_LATER_ROUTES]:
            del self._later[mode, cut, number]
        self._later[mode, cut, division.number] = (division, message)

    def knows(self, division: Division) -> bool:
        """Whether the server has this division, or needs none."""
        is_known = (division.traced.mode, division.cut, division.number) in self._later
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
        self.pipe.close()
        self._line.close()

    def check_is_open(self) -> None:
        """Raise after `hang_up`."""
        if self.closed:
            raise PartitionerError("This client is closed. Connect again.")

    def _send(self, name: str, message: Message) -> memoryview:
        self.check_is_open()
        return self._line.call(name, message)

    def _follow(self) -> None:
        if self._mirror:
            self._mirror.follow([*self._divisions, *(d for d, _ in self._later.values())])

    def _fetch_state(self, numbers: list[int]) -> Named:
        parts = self.parts(Fetch(self.key, numbers=numbers), _at_once)
        device = self._traced.device
        return {name: t.to(device_for(t, device)) for _, part in parts for name, t in part.items()}

    def _open(self) -> None:
        """Ask the server for a place, start its state from the model's, and compare the two."""
        self._handshake = Handshake(self._traced, self.key, self._splits, self._updates, self._keep)
        self.opened = self._handshake.open(self._send)
        try:
            if self._mirror:
                entries, tensors = self._mirror.opening_entries(self.opened.state)
                if entries:
                    self._handshake.put(self._send, self.pack(Put(self.key, entries), tensors))
                self._handshake.compare(self._send, self.pack)
            self._send(*self.ready())
        except PartitionerError:
            self._leave()
            raise
        self._follow()

    def reopen(self, reason: Forgotten) -> None:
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
        try:
            self.check_reopening([self._send(*call) for call in self.reopening()])
            self._send(*self.ready())
        except NoAnswer:
            raise
        except PartitionerError:
            self._leave()
            raise

    def reopening(self) -> list[tuple[str, Message]]:
        """The calls that bring a new session to where this one was. Nothing has to be computed."""
        calls = list(self._handshake.calls)
        if self._mirror:
            calls.append(("Put", self._every_setting()))
        return [*calls, *(("Trace", message) for _, message in self._later.values())]

    def check_reopening(self, replies: list[memoryview]) -> None:
        """Raise unless the replies to those calls show a server that computes the same."""
        self.opened = self._handshake.check(replies)
        self.openings += 1

    def ready(self) -> tuple[str, Message]:
        """The call that ends an opening. Until then the server runs nothing for this client."""
        return "Ready", encode(Ready(self.key), {})

    def roll_call(self) -> tuple[str, Message]:
        """A call that changes nothing, and shows whether the server knows this client."""
        return "Put", encode(Put(self.key, []), {})

    def _every_setting(self) -> Message:
        assert self._mirror
        entries, tensors = self._mirror.opening_entries([])
        return self.pack(Put(self.key, entries), tensors)

    def _leave(self) -> None:
        with suppress(PartitionerError):
            self._send("Close", encode(Close(self.key, 0), {}))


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
