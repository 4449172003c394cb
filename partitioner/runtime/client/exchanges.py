"""What the device computes for one frame or micro-batch, and what it asks of the server."""

import functools
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from partitioner.core.profile import Mode
from partitioner.execution import Call, Route, Router, Tensors
from partitioner.introspection.templates import OtherPath
from partitioner.runtime.client.errands import Ask, Demand, Exchange, Reply
from partitioner.runtime.client.splits import Split
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.coding import with_discarded
from partitioner.runtime.division import Division, Named, backward, gradients
from partitioner.runtime.protocol import Part, Ran, Run, Updates
from partitioner.runtime.traced import TracedWorkload

Batch = tuple[Any, Any, Any]


@dataclass
class Task:
    """One frame or micro-batch. If it `overlaps`, others may be under way beside it.

    `before_tracing` may give another split, when the server has to learn a new path and is gone.
    """

    mode: Mode
    batch: Batch
    split: Split
    overlaps: bool = False
    part: Part = Part()  # noqa: RUF009
    lr: float | None = None
    # The micro-batches of a step share this, and the first request empties it.
    updates: Updates | None = None
    before_tracing: Callable[[Split], Split] | None = None
    has_asked: bool = False


class _NoKnownRoute(Exception):
    """The call takes a path that has yet to be traced."""


class _Overtaken(Exception):
    """The server's reply came while the device was doing the same work."""


class Exchanges:
    """Makes the exchanges of one client. `fetch` brings the trained tail into the model."""

    def __init__(
        self,
        traced: TracedWorkload,
        tail: RemoteTail,
        splits: list[Split],
        fetch: Callable[[], None],
    ) -> None:
        self._model = traced.work.model
        self._tail = tail
        self._fetch = fetch
        self._routers = {
            (mode, first.cut): Router(
                [first], traced.roots, functools.partial(tail.trace, split, mode)
            )
            for split in splits
            for mode, first in split.first.items()
        }
        self._sequence = 0
        self._awaited: set[int] = set()

    def of(self, task: Task) -> Exchange:
        """Its result is the model's output or, in training, its share of the loss."""
        if task.overlaps or task.before_tracing:
            with suppress(_NoKnownRoute):
                return (yield from self._on_its_route(task, may_trace=False))
            # A trace takes the model over, and reaches the server outside the pipe.
            yield Demand.ALONE_TO_TRACE
            if task.before_tracing:
                task.split = task.before_tracing(task.split)
        return (yield from self._on_its_route(task, may_trace=True))

    def request(self, division: Division, **fields: Any) -> Run:
        """The header of the next request."""
        self._sequence += 1
        return Run(
            self._tail.key,
            division.traced.mode,
            division.number,
            division.cut,
            sequence=self._sequence,
            oldest=min(self._awaited, default=self._sequence),
            **fields,
        )

    def _on_its_route(self, task: Task, *, may_trace: bool) -> Exchange:
        """Try each route that the call may take. Returns its result."""
        router = self._routers[task.mode, task.split.first[task.mode].cut]
        run = self._train if task.mode == "training" else self._infer
        for call in router.calls(*task.batch, self._is_usable, may_trace=may_trace):
            division = call.route
            assert isinstance(division, Division)
            if task.overlaps and not division.may_overlap(tentative=call.tentative):
                yield Demand.ALONE_FOR_STATE
            if self._tail.has_unfetched_steps and not division.remote.nodes:
                self._fetch()
            task.has_asked = False
            # A call that was broken off may go on after the user has switched the mode.
            division.set_flags(self._model)
            try:
                result = yield from run(task, division, call)
            except OtherPath as failure:
                call.give_up(failure)
                if task.has_asked:
                    yield from self._ask(task, division, {}, undo=True)
                continue
            router.passed(call)
            return result
        raise _NoKnownRoute

    def _is_usable(self, route: Route) -> bool:
        return isinstance(route, Division) and self._tail.knows(route)

    def _ask(
        self, task: Task, division: Division, tensors: Named, run_here: Any = None, **fields: Any
    ) -> Generator[Ask, Reply, Reply]:
        if task.updates:
            fields["updates"] = dict(task.updates)
            task.updates.clear()
        request = self.request(division, part=task.part, lr=task.lr, **fields)
        task.has_asked = True
        self._awaited.add(request.sequence)
        try:
            header, returned = yield Ask(request, tensors, division, run_here or _nothing_to_do)
        finally:
            self._awaited.discard(request.sequence)
        if header.other_path:
            raise OtherPath(*header.other_path)
        return header, returned

    def _forward(
        self, task: Task, division: Division, call: Call, made: Tensors, **fields: Any
    ) -> Exchange:
        """Have the server run its stage forward. Returns what came back."""
        if not division.remote.nodes:
            return {}
        header, returned = yield from self._ask(
            task,
            division,
            division.going_up(made),
            functools.partial(self._run_the_tail_here, division, call, made),
            shapes=[tuple(call.shapes[slot]) for slot in division.remote.shapes],
            tentative=call.tentative,
            logs=list(division.logs),
            **fields,
        )
        call.shapes.update(zip(division.shapes_down, header.shapes, strict=True))
        return returned

    def _run_the_tail_here(
        self, division: Division, call: Call, made: Tensors, has_reply: Callable[[], bool]
    ) -> Reply | None:
        def after_node(*_: Any) -> None:
            if has_reply():
                raise _Overtaken

        shapes = dict(call.shapes)
        division.set_flags(self._model)
        try:
            outputs = division.remote.run(self._model, made, shapes, after_node)
        except _Overtaken:
            return None
        except OtherPath as failure:
            return Ran(0.0, other_path=(str(failure), failure.found)), {}
        header = Ran(0.0, [tuple(shapes[slot]) for slot in division.shapes_down])
        return header, {name: outputs[slot] for name, slot in division.down.items()}

    def _run_the_last_stage(self, division: Division, call: Call, tensors: Tensors) -> Tensors:
        # The user may have switched the mode while the request was on its way.
        division.set_flags(self._model)
        return call.run(division.last, self._model, tensors)

    def _infer(self, task: Task, division: Division, call: Call) -> Exchange:
        tensors = call.run(division.head, self._model, division.placed(call))
        returned = yield from self._forward(task, division, call, tensors)
        tensors |= division.leaves(returned, division.down)
        if division.last.nodes:
            tensors = self._run_the_last_stage(division, call, tensors)
        return division.finish(call, self._model, tensors)

    def _train(self, task: Task, division: Division, call: Call) -> Exchange:
        assert division.loss_slot is not None
        made = call.run(division.head, self._model, division.placed(call))
        sent = division.going_up(made)
        sparse = task.split.coder.sparse_gradients(division, sent)
        returned = yield from self._forward(task, division, call, made, sparse=sparse)
        arrived = division.leaves(returned, division.down)
        kept = []
        if division.loss_is_remote:
            known = made | arrived
        else:
            # The head runs backward only once, when the server's gradients are here too.
            leaves = {s: t.detach().requires_grad_(t.requires_grad) for s, t in made.items()}
            known = self._run_the_last_stage(division, call, leaves | arrived)
            loss = known[division.loss_slot]
            loss.backward(torch.full_like(loss, task.part.weight))
            kept = [(made[slot], leaf.grad) for slot, leaf in leaves.items()]
            if division.remote.nodes:
                going_up = gradients(arrived, division.down)
                _, returned = yield from self._ask(
                    task, division, going_up, backward=True, sparse=sparse
                )
            elif task.part.count > 1 and task.split.uses_the_server("training"):
                yield from self._ask(task, task.split.first["training"], {}, skips=True)
        returned = with_discarded(returned, sent, sparse)
        backward([*kept, *((tensor, returned.get(name)) for name, tensor in sent.items())])
        with torch.no_grad():
            # What the step leaves behind belongs to a graph that is spent.
            spent = {slot: known[slot].detach() for slot in division.result_slots}
            return task.part.weight * division.finish(call, self._model, known | spent).item()


def _nothing_to_do(_: Callable[[], bool]) -> Reply:
    """In place of a server that is gone, there is no run to take back."""
    return Ran(0.0), {}
