"""The calls with which a client takes its place on a server, and finds that the two agree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from partitioner.execution import decode, encode
from partitioner.introspection.modules import Names, unwrap
from partitioner.introspection.templates import OtherPath
from partitioner.runtime.client.splits import Split
from partitioner.runtime.comparison import check_samples, sample_stage, trial
from partitioner.runtime.division import Division, Named
from partitioner.runtime.protocol import Open, Opened, Sample, Sampled, Updates
from partitioner.runtime.traced import TracedWorkload
from partitioner.wire import Message, gather

Send = Callable[[str, Message], memoryview]
Pack = Callable[[object, Named, Division], Message]


class _Expected(NamedTuple):
    """What the client's own copy of a tail computed, and its nodes that drew at random."""

    division: Division
    sampled: Sampled
    drew: set[int]


class Handshake:
    """An inference client keeps its `calls`. Sent to a restarted server, they test that one too."""

    def __init__(
        self, traced: TracedWorkload, key: str, splits: list[Split], updates: Updates, keep: bool
    ) -> None:
        self.calls: list[tuple[str, Message]] = []
        self._traced = traced
        self._key = key
        self._splits = splits
        # By the position of the call that each is for.
        self._expected: dict[int, _Expected] = {}
        model = traced.work.model
        first = splits[0].first
        self._trains = "training" in first
        self._request = Open(
            key,
            [division.blueprint() for division in first.values()],
            traced.weights,
            updates,
            traced.state_checksums() if self._trains else {},
            [split.coder.coding for split in splits],
            keep,
            leads=isinstance(traced.work.optimizer, torch.optim.Optimizer),
            wrappers=list(Names(model).paths[id(unwrap(model))]),
            other_cuts=[split.first["inference"].stages for split in splits[1:]],
        )

    def open(self, send: Send) -> Opened:
        """Ask for a place."""
        self._opened = decode(self._call(send, "Open", encode(self._request, {})), Opened)[0]
        return self._opened

    def put(self, send: Send, message: Message) -> None:
        """Have the tail start from the client's state."""
        self._call(send, "Put", message)

    def compare(self, send: Send, pack: Pack) -> None:
        """Run each tail on both sides, unless it is part of another, and raise if they differ."""
        compared: dict[str, set[int]] = {}
        for split in self._splits:
            for mode, division in split.first.items():
                nodes = compared.setdefault(mode, set())
                if not nodes.issuperset(division.remote.nodes):
                    nodes.update(division.remote.nodes)
                    self._compare(division, send, pack)

    def check(self, replies: list[memoryview]) -> Opened:
        """Raise unless a server that gave these replies to the `calls` agrees with the client."""
        self._opened = decode(replies[0], Opened)[0]
        for position, expected in self._expected.items():
            self._check_sampled(expected, replies[position])
        return self._opened

    def _call(self, send: Send, name: str, message: Message) -> memoryview:
        if not self._trains:
            self.calls.append((name, [b"".join(message)]))
        return send(name, message)

    def _compare(self, division: Division, send: Send, pack: Pack) -> None:
        model = self._traced.work.model
        roots = self._traced.roots
        known = self._splits[division.cut].coder.known
        given = division.program.recording.inputs
        shapes: dict[int, Any] = {slot: tuple(tensor.shape) for slot, tensor in given.items()}
        flags = [(module, module.training) for module in model.modules()]
        try:
            division.set_flags(model)
            with trial(division.head, model, roots):
                made = given | division.head.run(model, given, shapes)
            needed = [tuple(shapes[slot]) for slot in division.remote.shapes]
            request = Sample(self._key, division.traced.mode, needed, division.cut)
            message = gather(pack(request, division.going_up(made), division))
            # The client's own tail gets what the server's does, encoded in the same way.
            arrived = decode(message, Sample, self._traced.device, lambda _: known)[1]
            inputs = division.leaves(arrived, division.up)
            expected = _Expected(division, *sample_stage(division, model, roots, inputs, shapes))
        except OtherPath:
            return  # Without dropout or gradients the example takes another path.
        finally:
            for module, training in flags:
                module.training = training
        self._expected[len(self.calls)] = expected
        self._check_sampled(expected, self._call(send, "Sample", [message]))

    def _check_sampled(self, expected: _Expected, reply: memoryview) -> None:
        on_cpus = self._traced.device.type == self._opened.machine.device == "cpu"
        like = on_cpus and self._opened.platform == self._traced.weights.platform
        theirs = decode(reply, Sampled)[0]
        check_samples(expected.division, expected.sampled, theirs, expected.drew, like=like)
