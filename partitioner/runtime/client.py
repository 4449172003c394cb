"""The device's side of a session: its own stages, and the calls between them."""

import logging
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.precision import parse_precision
from partitioner.core.profile import Mode
from partitioner.core.units import format_bytes
from partitioner.profiling.machine import settle_allocator
from partitioner.runtime import agreement, optimizer_state
from partitioner.runtime.calls import Call, Exchange
from partitioner.runtime.changes import ChangeWatch
from partitioner.runtime.connection import Connection, Forgotten, NoAnswer
from partitioner.runtime.division import Division, Named, backward, divide, gradients, tune, update
from partitioner.runtime.heartbeat import Heartbeat
from partitioner.runtime.interrupts import HeldInterrupts
from partitioner.runtime.plans import check_plan
from partitioner.runtime.protocol import (
    Blueprint,
    Close,
    Closed,
    Fetch,
    Fetched,
    Load,
    Open,
    Opened,
    Run,
    Updates,
    with_tuples,
)
from partitioner.runtime.traced import TracedWorkload
from partitioner.tracing.cutting import Cut
from partitioner.tracing.layers import unwrap
from partitioner.tracing.optimizers import OptimizerWatch, group_settings, make_optimizer, put_state
from partitioner.tracing.stages import Shapes, Tensors
from partitioner.tracing.templates import Scope, fill
from partitioner.wire.codec import decode, encode, in_parts
from partitioner.wire.transport import Message, size_bytes

log = logging.getLogger("partitioner")


class Client:
    """After a call, `device_s` and `server_s` are what each side spent computing.

    Unless `keep`, the run is only for timing: no tail is saved, and clients may share a model.
    """

    def __init__(
        self,
        traced: TracedWorkload,
        line: Connection,
        at: Cut,
        mode: Mode,
        precision: str,
        *,
        keep: bool = True,
    ) -> None:
        self.model = traced.work.model
        self.device_s = 0.0
        self.server_s = 0.0
        self._traced = traced
        self._line = line
        self._precision = parse_precision(precision)
        self._keep = keep
        settle_allocator()
        self._key = secrets.token_urlsafe(24)
        self._closed = False
        self._sequence = 0
        self._steps = 0
        self._fetched_steps = 0
        # For each mode, the call that was broken off, until a retry claims its result.
        self._calls: dict[Mode, Call] = {}
        self._divisions = divide(traced, at, mode)
        if keep and isinstance(at, Plan):
            check_plan(at, self._divisions[mode], self._precision)
        self._optimizer = None
        self._optimizer_watch = None
        self._updates: Updates = {}
        self._groups = self._read_groups()
        if division := self._divisions.get("training"):
            state = division.state(division.head, division.last)
            self._optimizer = make_optimizer(traced.work.optimizer, state)
            self._updates = traced.updates()
        self._opened = self._open()
        self.server_machine = self._opened.machine
        # A client that is dropped without `close` falls silent, and so gives up its place.
        self._stop_heartbeat = weakref.finalize(self, Heartbeat(line, self._key).stop)
        self.set_mode(mode)
        self._watch = ChangeWatch(self._divisions.values()) if keep else None
        self._state_is_sent = True
        if division and isinstance(given := traced.work.optimizer, torch.optim.Optimizer):
            self._optimizer_watch = OptimizerWatch(given)
            self._state_is_sent = not given.state

    def set_mode(self, mode: Mode) -> None:
        """Put the model's modules in the modes that they were traced in, if they were."""
        if mode in self._divisions:
            self._divisions[mode].set_flags()

    def infer(self, args: Any, kwargs: Any) -> Any:
        """The model's output in eval mode."""
        self._traced.in_mode("inference")
        batch = (args, kwargs)
        call = self._broken_off("inference", batch)
        if call is None:
            if self._watch:
                self._watch.check(training=False)
            if self._steps > self._fetched_steps and not self._divisions["inference"].remote.nodes:
                self.fetch()
            call = self._new_call("inference", self._infer(args, kwargs), batch)
        return self._claim(call, batch)

    def step(self, args: Any, kwargs: Any, labels: Any, lr: float | None) -> float:
        """Train on one batch, or complete the step on it that was broken off. Returns the loss."""
        if "training" not in self._divisions:
            raise PartitionerError("This client connected for inference. Pass mode='training'.")
        batch = (args, kwargs, labels)
        call = self._broken_off("training", batch)
        if call is None:
            if self._watch:
                self._watch.check(training=True)
            if lr and len({settings.get("lr") for settings in self._updates.values()}) > 1:
                raise PartitionerError(
                    "The optimizer's groups have different rates, which lr= would make equal. Pass "
                    "an optimizer instance to connect, and change its groups, as a scheduler does."
                )
            self._follow_optimizer()
            call = self._new_call("training", self._train(args, kwargs, labels, lr), batch)
        return float(self._claim(call, batch))

    def fetch(self) -> None:
        """Copy this client's tail from the server into the model."""
        self._finish_calls()
        if "training" not in self._divisions:
            return
        own = agreement.named_tensors(self.model)
        with HeldInterrupts() as interrupts:
            for header, tensors in self._parts(interrupts, optimizer=False):
                for key, tensor in tensors.items():
                    _overwrite(own[key], tensor)
                for path, attributes in header.attributes.items():
                    vars(unwrap(self.model).get_submodule(path)).update(with_tuples(attributes))
                if self._watch:
                    self._watch.settle_tensors()
                    if header.attributes:
                        self._watch.settle_attributes()
            self._steps = header.steps
            self._fetched_steps = header.steps

    def fetch_optimizer(self) -> None:
        """Copy the state of both sides' optimizers into the user's instance."""
        self._finish_calls()
        watch = self._optimizer_watch
        if watch is None or watch.has_new_state() or not self._state_is_sent:
            return  # The instance's own state is the newer.
        given = self._traced.work.optimizer
        with HeldInterrupts() as interrupts:
            tail: Named = {}
            for _, tensors in self._parts(interrupts, optimizer=True):
                tail |= tensors
            put_state(given, optimizer_state.unflatten(tail, self.model))
            if self._optimizer:
                put_state(given, self._optimizer.state)
            watch.settle()

    def close(self) -> str | None:
        """Give up this client's place. Returns the file on the server that an unfetched tail is in.

        If the server cannot save that tail, this raises and the client stays open.
        """
        if self._closed:
            return None
        saved = None
        try:
            reply = self._send("Close", encode(Close(self._key, self._fetched_steps), {}))
            saved = decode(reply, Closed)[0].saved
        except (NoAnswer, Forgotten) as error:
            if self._keep and self._steps > self._fetched_steps:
                log.warning("This client closed without fetching its trained tail. %s", error)
        except PartitionerError as error:
            raise PartitionerError(
                f"{error} The server still holds the tail: call state_dict(), then close again."
            ) from None
        self._closed = True
        self._stop_heartbeat()
        self._line.close()
        return saved

    def _open(self) -> Opened:
        """Ask the server for a place."""
        traced = self._traced
        blueprints = {
            mode: Blueprint(division.program.graph, division.traced.settings, division.stages)
            for mode, division in self._divisions.items()
        }
        request = Open(
            self._key,
            blueprints,
            traced.weights,
            self._updates,
            {},
            [],
            self._precision,
            self._keep,
        )
        labels: Named = {}
        if division := self._divisions.get("training"):
            request.optimizer_state = traced.state_checksums()
            if division.loss_is_remote:
                labels = agreement.example_labels(division.program, traced.work)
                request.loss_sample = agreement.sample_loss(division.program, labels)
        return decode(self._send("Open", encode(request, labels)), Opened)[0]

    def _reopen(self, reason: Forgotten) -> None:
        """Take a new place on a server that has forgotten this client, unless that loses work."""
        if "training" in self._divisions:
            raise reason
        self._opened = self._open()

    def _send(self, name: str, message: Message) -> memoryview:
        if self._closed:
            raise PartitionerError("This client is closed. Connect again.")
        return self._line.call(name, message)

    def _send_run(self, message: Message) -> memoryview:
        try:
            return self._send("Run", message)
        except Forgotten as reason:
            self._reopen(reason)
        return self._send("Run", message)

    def _parts(
        self, interrupts: HeldInterrupts, *, optimizer: bool
    ) -> Iterator[tuple[Fetched, Named]]:
        """The tail, or its optimizer's state, one message at a time."""
        start = 0
        while True:
            request = encode(Fetch(self._key, start, optimizer), {})
            header, tensors = decode(interrupts.waiting(self._send, "Fetch", request), Fetched)
            yield header, tensors
            if not header.remaining:
                return
            start += len(tensors)

    def _read_groups(self) -> list[dict[str, Any]]:
        """The settings of the user's optimizer instance, which a scheduler may change."""
        return list(map(group_settings, getattr(self._traced.work.optimizer, "param_groups", ())))

    def _follow_optimizer(self) -> None:
        """Give both sides any state that the user's optimizer instance has been loaded with."""
        if (watch := self._optimizer_watch) is None:
            return
        watch.check()
        if self._state_is_sent and not watch.has_new_state():
            return
        self._state_is_sent = False
        given = self._traced.work.optimizer
        division = self._divisions["training"]
        tail = optimizer_state.flatten(given, self.model, division.state(division.remote))
        for number, part in enumerate(in_parts(tail, self._opened.max_message_bytes // 2)):
            self._send("Load", encode(Load(self._key, first=number == 0), part))
        if self._optimizer:
            self._optimizer.state.clear()
            put_state(self._optimizer, given.state)
        watch.settle()
        self._state_is_sent = True

    def _broken_off(self, mode: Mode, batch: Any) -> Call | None:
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

    def _new_call(self, mode: Mode, exchange: Exchange, batch: Any) -> Call:
        call = Call(mode, exchange, self._pack, self._send_run, self._traced.device)
        if self._divisions[mode].head.overwritten:
            call.remember(batch)
        return call

    def _claim(self, call: Call, batch: Any) -> Any:
        """Run the call to its end, and give its result. If that fails, keep it for a retry."""
        try:
            self._calls[call.mode] = call
            call.finish()
            self.device_s = call.device_s
            self.server_s = call.server_s
        except BaseException:
            call.remember(batch)
            raise
        del self._calls[call.mode]
        return call.result

    def _finish_calls(self) -> None:
        for call in self._calls.values():
            call.finish()

    def _pack(self, request: Run, tensors: Named) -> Message:
        message = encode(request, tensors, self._precision, self._divisions[request.mode].exact)
        if size_bytes(message) > (limit := self._opened.max_message_bytes):
            raise PartitionerError(
                f"This step would send {format_bytes(size_bytes(message))}, over the server's "
                f"limit of {format_bytes(limit)}. Use a smaller batch, or raise --max-message."
            )
        return message

    def _run_head(
        self, division: Division, args: Any, kwargs: Any, labels: Any
    ) -> tuple[Tensors, Shapes]:
        division.set_flags()
        division.premises.check()
        targets = division.program.recording.match_labels(labels)
        tensors, shapes = division.entrance.admit(division.owner, args, kwargs)
        tensors |= targets
        return tensors | division.head.run(division.owner, tensors, shapes, protect=()), shapes

    def _request(self, mode: Mode, **fields: Any) -> Run:
        self._sequence += 1
        return Run(self._key, mode, 1, sequence=self._sequence, **fields)

    def _ask(self, request: Run, tensors: Tensors, shapes: Shapes) -> Exchange:
        """Have the server run its stage forward. Adds to `shapes`, and returns what came back."""
        division = self._divisions[request.mode]
        if not division.remote.nodes:
            return {}
        request.batch_size, request.resized = division.batch_size(shapes), division.resized(shapes)
        request.shapes = [tuple(shapes[slot]) for slot in division.remote.shapes]
        sent = {name: tensors[slot] for name, slot in division.up.items()}
        header, returned = yield request, sent
        shapes.update(zip(division.shapes_down, header.shapes, strict=False))
        return returned

    def _infer(self, args: Any, kwargs: Any) -> Exchange:
        division = self._divisions["inference"]
        tensors, shapes = self._run_head(division, args, kwargs, None)
        returned = yield from self._ask(self._request("inference"), tensors, shapes)
        tensors |= division.leaves(returned, division.down)
        if division.last.nodes:
            tensors |= division.last.run(division.owner, tensors, shapes)
        return fill(division.program.recording.output, Scope(division.owner, tensors, shapes))

    def _train(self, args: Any, kwargs: Any, labels: Any, lr: float | None) -> Exchange:
        division = self._divisions["training"]
        if self._optimizer:
            self._optimizer.zero_grad()
        made, shapes = self._run_head(division, args, kwargs, labels)
        request, groups = self._request("training", lr=lr), self._read_groups()
        if groups != self._groups:
            request.updates = self._updates = self._traced.updates()
        tune(self._optimizer, self.model, request)
        returned = yield from self._ask(request, made, shapes)
        if division.loss_is_remote:
            (name,), kept = division.down, []
            loss = returned.pop(name)
        else:
            # The head runs backward only once, when the server's gradients are here too.
            leaves = {s: t.detach().requires_grad_(t.requires_grad) for s, t in made.items()}
            arrived = division.leaves(returned, division.down)
            known = leaves | arrived
            known |= division.last.run(division.owner, known, shapes)
            loss = known[division.program.output_slots[0]]
            loss.backward()
            kept = [(made[slot], leaf.grad) for slot, leaf in leaves.items()]
            if division.remote.nodes:
                request = self._request("training", backward=True)
                _, returned = yield request, gradients(arrived, division.down)
        if division.remote.nodes:
            self._steps += 1
        backward([*kept, *((made[division.up[name]], g) for name, g in returned.items())])
        update(self._optimizer)
        self._groups = groups
        return loss.item()


def _overwrite(own: torch.Tensor, fetched: torch.Tensor) -> None:
    with torch.no_grad():
        if own.layout != torch.strided:
            own.resize_as_sparse_(fetched)
        elif own.shape != fetched.shape:
            # Quantization observers resize their buffers as they learn.
            own.resize_(fetched.shape)
        own.copy_(fetched)
