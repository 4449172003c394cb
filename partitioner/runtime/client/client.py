"""The device's side of a session: its own stages, and the calls between them."""

import functools
import logging
from collections.abc import Callable, Generator
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.execution import Call, CutChoice, Route, Router, Tensors, present_autocast
from partitioner.hardware import settle_allocator
from partitioner.introspection.modes import overrides_train
from partitioner.introspection.templates import OtherPath
from partitioner.runtime.client.calls import CallRecord, Exchange, Resumable
from partitioner.runtime.client.head_optimizer import HeadOptimizer
from partitioner.runtime.client.interrupts import HeldInterrupts
from partitioner.runtime.client.plans import check_plan
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.coding import Coder, with_discarded
from partitioner.runtime.division import Division, Named, backward, divide, gradients
from partitioner.runtime.logs import move_in
from partitioner.runtime.optimizer_watch import FetchOnUse
from partitioner.runtime.protocol import Ran, Run
from partitioner.runtime.traced import TracedWorkload
from partitioner.runtime.values import Reader
from partitioner.wire import Connection, Forgotten, Message, NoAnswer

log = logging.getLogger("partitioner")
Batch = tuple[Any, Any, Any]


class Client:
    """After a call, `last_call` says what it sent and took.

    Unless `keep`, the run is only for timing: no tail is saved, and clients may share a model.
    """

    def __init__(
        self,
        traced: TracedWorkload,
        line: Connection,
        at: CutChoice,
        mode: Mode,
        coder: Coder,
        *,
        keep: bool = True,
    ) -> None:
        self.model = traced.work.model
        self.last_call: CallRecord | None = None
        self._coder = coder
        self._traced = traced
        self._line = line
        self._keep = keep
        settle_allocator()
        self._sequence = 0
        # For each mode, the call that was broken off, until a retry claims its result.
        self._calls: dict[Mode, Resumable] = {}
        self._first = divide(traced, at, mode)
        if keep and isinstance(at, Plan):
            check_plan(at, self._first[mode], coder, traced.weights)
        training = self._first.get("training")
        self._optimizer = HeadOptimizer(traced, training) if training else None
        updates = self._optimizer.updates if self._optimizer else {}
        self._tail = RemoteTail(traced, line, self._first, coder, updates, keep=keep)
        self.server_machine = self._tail.opened.machine
        self._routers = {
            own: Router([division], traced.roots, functools.partial(self._tail.trace, own, at))
            for own, division in self._first.items()
        }
        # The division that the request on its way belongs to.
        self._asking = self._first[mode]
        self._has_own_train = any(map(overrides_train, self.model.modules()))
        self.set_mode(mode)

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
        call = self._broken_off("inference", batch)
        if call is None:
            self._begin("inference")
            call = self._new_call("inference", batch, self._infer)
        return self._claim(call, batch)

    def step(self, args: Any, kwargs: Any, labels: Any, lr: float | None) -> float:
        """Train on one batch, or complete the step on it that was broken off. Returns the loss."""
        if self._optimizer is None:
            raise PartitionerError("This client connected for inference. Pass mode='training'.")
        batch = (args, kwargs, labels)
        call = self._broken_off("training", batch)
        if call is None:
            self._begin("training")
            self._optimizer.follow(self._tail, lr)
            call = self._new_call("training", batch, functools.partial(self._train, lr))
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

    def _begin(self, mode: Mode) -> None:
        """Bring both sides to what the user has made of the model."""
        if present_autocast() and self._first[mode].remote.nodes:
            raise PartitionerError(
                "An autocast around a call would not reach the server. Put it inside the model's "
                "forward, on both sides."
            )
        self._tail.check_changes(training=mode == "training")
        self.set_mode(mode)
        self._tail.send_changes(mode)

    def _new_call(self, mode: Mode, batch: Batch, run: Callable[..., Exchange]) -> Resumable:
        send = functools.partial(self._tail.send, "Run")
        exchange = self._on_its_route(mode, batch, run)
        call = Resumable(mode, exchange, self._pack, send, self._coder.known, self._traced.device)
        if self._first[mode].head.overwritten:
            call.remember(batch)
        return call

    def _claim(self, call: Resumable, batch: Batch) -> Any:
        """Run the call to its end, and give its result. If that fails, keep it for a retry."""
        try:
            self._calls[call.mode] = call
            call.finish()
            self.last_call = call.record
        except BaseException:
            call.remember(batch)
            raise
        del self._calls[call.mode]
        return call.result

    def _finish_calls(self) -> None:
        for call in self._calls.values():
            call.finish()

    def _pack(self, request: Run, tensors: Named) -> Message:
        return self._tail.pack(request, tensors, self._asking)

    def _is_usable(self, route: Route) -> bool:
        return isinstance(route, Division) and self._tail.knows(route)

    def _on_its_route(self, mode: Mode, batch: Batch, run: Callable[..., Exchange]) -> Exchange:
        """Try `run` on each route that the call may take, until it gets to its end."""
        router = self._routers[mode]
        for call in router.calls(*batch, self._is_usable):
            division = call.route
            sequence = self._sequence
            assert isinstance(division, Division)
            if self._tail.has_unfetched_steps and not division.remote.nodes:
                self._fetch()
            try:
                result = yield from run(division, call)
            except OtherPath as failure:
                call.give_up(failure)
                if self._sequence > sequence:
                    yield from self._ask(division, self._request(division, undo=True), {})
                continue
            router.passed(call)
            return result

    def _request(self, division: Division, **fields: Any) -> Run:
        self._sequence += 1
        mode = division.traced.mode
        return Run(self._tail.key, mode, division.number, sequence=self._sequence, **fields)

    def _ask(
        self, division: Division, request: Run, tensors: Named
    ) -> Generator[tuple[Run, Named], tuple[Ran, Named], tuple[Ran, Named]]:
        self._asking = division
        header, returned = yield request, tensors
        if header.stepped or division.writes_weights:
            self._tail.note_change(stepped=header.stepped)
        self._tail.take_state(header.state)
        if header.logs:
            move_in(
                division.logs,
                header.logs,
                Reader(torch.tensor, self._traced.vocabulary, self._traced.device),
            )
        if header.other_path:
            raise OtherPath(*header.other_path)
        return header, returned

    def _forward(self, division: Division, call: Call, made: Tensors, **fields: Any) -> Exchange:
        """Have the server run its stage forward. Returns what came back."""
        if not division.remote.nodes:
            return {}
        shapes = [tuple(call.shapes[slot]) for slot in division.remote.shapes]
        request = self._request(
            division, shapes=shapes, tentative=call.tentative, logs=list(division.logs), **fields
        )
        sent = division.going_up(made)
        header, returned = yield from self._ask(division, request, sent)
        call.shapes.update(zip(division.shapes_down, header.shapes, strict=True))
        return returned

    def _infer(self, division: Division, call: Call) -> Exchange:
        tensors = call.run(division.head, self.model, division.placed(call))
        returned = yield from self._forward(division, call, tensors)
        tensors |= division.leaves(returned, division.down)
        if division.last.nodes:
            tensors = call.run(division.last, self.model, tensors)
        return division.finish(call, self.model, tensors)

    def _train(self, lr: float | None, division: Division, call: Call) -> Exchange:
        assert self._optimizer and division.loss_slot is not None
        updates = self._optimizer.begin_step(lr)
        made = call.run(division.head, self.model, division.placed(call))
        sent = division.going_up(made)
        sparse = self._coder.sparse_gradients(division, sent)
        returned = yield from self._forward(
            division, call, made, lr=lr, updates=updates, sparse=sparse
        )
        arrived = division.leaves(returned, division.down)
        kept = []
        if division.loss_is_remote:
            known = made | arrived
        else:
            # The head runs backward only once, when the server's gradients are here too.
            leaves = {s: t.detach().requires_grad_(t.requires_grad) for s, t in made.items()}
            known = call.run(division.last, self.model, leaves | arrived)
            known[division.loss_slot].backward()
            kept = [(made[slot], leaf.grad) for slot, leaf in leaves.items()]
            if division.remote.nodes:
                request = self._request(division, backward=True, sparse=sparse)
                _, returned = yield from self._ask(
                    division, request, gradients(arrived, division.down)
                )
        returned = with_discarded(returned, sent, sparse)
        backward([*kept, *((tensor, returned.get(name)) for name, tensor in sent.items())])
        self._optimizer.end_step()
        with torch.no_grad():
            # What the step leaves behind belongs to a graph that is spent.
            spent = {slot: known[slot].detach() for slot in division.result_slots}
            return division.finish(call, self.model, known | spent).item()
