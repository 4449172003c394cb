"""Running the data through one cut, with what crosses really encoded and decoded."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from partitioner import execution
from partitioner.calibration.meter import Meter
from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.profile import Mode
from partitioner.execution import Router, Tensors, no_such_cut, same_cut, stages_at
from partitioner.hardware import clock_for
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import OtherPath
from partitioner.runtime import (
    Division,
    Named,
    TracedWorkload,
    backward,
    gradients,
)
from partitioner.tracing import Detour
from partitioner.workloads import Call

_MOST_KEPT_BYTES = 2_000_000_000
_TIMED_RUNS = 3
# From a division and what its head sends, to what its tail gets.
Passage = Callable[[Division, Named], Named]


class Rig:
    """With `keeps_heads`, what the head gives for a call is kept, and later only the tail runs.

    That is right only for a model that has no state and draws no random numbers.
    """

    def __init__(self, traced: TracedWorkload, mode: Mode, cut: str, *, keeps_heads: bool) -> None:
        self._traced = traced
        self._model = traced.work.model
        self._mode = mode
        self._cut = cut
        own = traced.in_mode(mode)
        self.first = Division(own, stages_at(own.program.graph, cut))
        self._router = Router([self.first], traced.roots, self._retrace)
        self._room_bytes = _MOST_KEPT_BYTES if keeps_heads else 0
        # By the id of a call, which its owner keeps alive.
        self._heads: dict[int, tuple[execution.Call, Tensors]] = {}

    def _retrace(self, detour: Detour, number: int) -> Division:
        traced = self._traced.again(self._mode, detour)
        first = self.first
        if not (stages := same_cut(traced.program, first.program, first.stages, self._cut)):
            remedy = "Calibrate with an example like the data"
            raise no_such_cut(traced.program.graph, remedy, first.program.graph, first.stages)
        return Division(traced, stages, number)

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Each such block starts from the same state, and draws the same random numbers."""
        with Sandbox(self._model, self._traced.work.loss) as sandbox:
            program = self.first.program
            for slot in (s for action in program.recording.actions for s in action.writes):
                if (tensor := program.values[program.lineage(slot)[-1]].tensor) is not None:
                    sandbox.back_up(tensor)
            self.first.set_flags(self._model)
            yield

    def output(self, call: Call, meter: Meter | None = None) -> Any:
        """The model's output or, in training, its weights' gradients. With no `meter`, unsplit."""
        if self._mode == "training":
            return self._on_its_route(call, functools.partial(self._train, meter=meter))
        with torch.no_grad():
            return self.infer(call, meter.values if meter else lambda _, sent: sent)

    def infer(self, call: Call, passage: Passage) -> Any:
        """The output, if the tail gets what `passage` makes of what the head sends."""

        def finish(division: Division, begun: execution.Call, made: Tensors) -> Any:
            arrived = passage(division, division.going_up(made))
            tensors = made | {division.up[name]: tensor for name, tensor in arrived.items()}
            results = begun.run(division.remote, self._model, tensors)
            return division.finish(
                begun, self._model, made | {s: results[s] for s in division.down.values()}
            )

        return self._on_its_route(call, finish)

    def sent(self, call: Call, meter: Meter | None = None) -> dict[str, torch.Tensor]:
        """What the head sends, by the tensors' names. The tail does not run."""

        def named(division: Division, _: execution.Call, made: Tensors) -> Any:
            sent = division.going_up(made)
            return by_name(division, meter.values(division, sent) if meter else sent)

        with torch.no_grad():
            found: dict[str, torch.Tensor] = self._on_its_route(call, named, is_whole=False)
        return found

    def _train(
        self, division: Division, begun: execution.Call, made: Tensors, meter: Meter | None
    ) -> list[torch.Tensor]:
        assert division.loss_slot is not None
        self._model.zero_grad()
        sent = division.going_up(made)
        passed = meter.values(division, sent) if meter else {n: t.detach() for n, t in sent.items()}
        leaves = division.leaves(passed, division.up)
        known = begun.run(division.remote, self._model, made | leaves)
        known[division.loss_slot].backward()
        returned = gradients(leaves, division.up)
        if meter:
            returned = meter.gradients(division, sent, division.going_up(leaves), returned)
        # The data's inputs need no gradient here, even if the example's do.
        backward((tensor, returned.get(n)) for n, tensor in sent.items() if tensor.requires_grad)
        with torch.no_grad():
            spent = {slot: known[slot].detach() for slot in division.result_slots}
            division.finish(begun, self._model, known | spent)
        trained = (p for p in self._model.parameters() if p.requires_grad)
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]

    def _on_its_route(self, call: Call, rest: Callable[..., Any], *, is_whole: bool = True) -> Any:
        """Run the head, and then `rest(division, begun call, the head's tensors)`."""
        try:
            return self._try_routes(call, rest, is_whole=is_whole)
        except PartitionerError:
            raise
        except Exception as error:
            raise PartitionerError(f"The model failed on the data: {first_line(error)}") from error

    def _try_routes(self, call: Call, rest: Callable[..., Any], *, is_whole: bool) -> Any:
        if kept := self._heads.get(id(call)):
            begun, made = kept
            # A tail that decides by its values may now take another path.
            with suppress(OtherPath):
                return rest(begun.route, replace(begun, shapes=dict(begun.shapes), undos=[]), made)
        labels = call.labels if self._mode == "training" else None
        # The model may write to its arguments.
        args, kwargs, labels = detached_copy((call.args, call.kwargs, labels))
        for begun in self._router.calls(args, kwargs, labels, lambda _: True):
            division = begun.route
            assert isinstance(division, Division)
            try:
                with torch.set_grad_enabled(self._mode == "training"):
                    made = begun.run(division.head, self._model, division.placed(begun))
                result = rest(division, begun, made)
            except OtherPath as failure:
                begun.give_up(failure)
                continue
            if is_whole:
                self._router.passed(begun)
                self._keep(call, begun, made)
            return result
        raise AssertionError("The router raises when it has no more routes.")

    def _keep(self, call: Call, begun: execution.Call, made: Tensors) -> None:
        size_bytes = sum(t.numel() * t.element_size() for t in made.values())
        if size_bytes <= self._room_bytes:
            self._room_bytes -= size_bytes
            self._heads[id(call)] = (replace(begun, undos=[]), made)

    def node_times_s(self) -> list[float]:
        """The forward time of each node of the tail, on the example."""
        now_s = clock_for(self._traced.device).now_s
        stamps_s: list[float] = []
        work = self._traced.work

        def timed(division: Division, begun: execution.Call, made: Tensors) -> None:
            stamps_s[:] = [now_s()]
            division.remote.run(
                self._model, made, begun.shapes, lambda *_: stamps_s.append(now_s())
            )

        example = Call(work.args, work.kwargs, work.labels, 1)
        runs_s = []
        for _ in range(_TIMED_RUNS):
            with self.afresh(), torch.no_grad():
                self._on_its_route(example, timed, is_whole=False)
            runs_s.append([end_s - start_s for start_s, end_s in itertools.pairwise(stamps_s)])
        return list(map(min, zip(*runs_s, strict=True)))


def by_name(division: Division, named: Mapping[str, Any]) -> dict[str, Any]:
    """`named`, with the tensors' own names in place of those on the wire."""
    return {division.described(name).name: own for name, own in named.items()}
