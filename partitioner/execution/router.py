"""Finding the route that a call takes, and tracing a new one if it takes none that is known."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.execution.route import Call, Route
from partitioner.introspection.places import ALL, ARGUMENTS, MODEL, Place, Roots
from partitioner.introspection.templates import OtherPath
from partitioner.tracing import Detour

# Of the routes that were traced later, the one that was unused longest gives way.
MOST_LATER_ROUTES = 16
_FEW_ROUTES = 2
_MOST_SHAPES = 4096
# Each trace of one call is led one decision further.
_MOST_TRACES = 8


# The route of a detour, with the number given.
Retrace = Callable[[Detour, int], Route]


class Router:
    """The routes of one split. `retrace` is None for a copy, which has no model to trace."""

    def __init__(self, routes: list[Route], roots: Roots, retrace: Retrace | None) -> None:
        self.first = routes
        self.later: list[Route] = []
        self.roots = roots
        self.retrace = retrace
        self._count = len(routes)
        self._latest = routes[0]
        # The numbers of routes, each with shapes of inputs that it has taken to its end.
        self._passed: set[tuple[Any, ...]] = set()
        for route in routes:
            route.premises.refuse_global_hooks()
            example = route.program.recording.inputs
            self._passed.add(_key(route, {slot: t.shape for slot, t in example.items()}))

    def __getstate__(self) -> dict[str, Any]:
        needed = any(route.needs_the_model for route in (*self.first, *self.later))
        return vars(self) | {"retrace": None, "roots": self.roots if needed else {}}

    def calls(
        self,
        args: Any,
        kwargs: Any,
        labels: Any,
        fits: Callable[[Route], bool],
        *,
        may_trace: bool = True,
    ) -> Iterator[Call]:
        """The call on each known route that `fits`, and last on a new one, if it `may_trace`.

        Whether it does take one may show only as it runs. Then call its `give_up`, and go on:

            for call in router.calls(args, kwargs, None, fits):
                try:
                    return run(call)
                except OtherPath as failure:
                    call.give_up(failure)
        """
        reason: OtherPath | None = None
        answers: dict[str, list[Any]] = {}
        others = itertools.chain(self.first, reversed(self.later))
        for route in itertools.chain([self._latest], (r for r in others if r is not self._latest)):
            if not fits(route):
                continue
            self.check_structure(route)
            try:
                call = self._begin(route, args, kwargs, labels)
            except OtherPath as failure:
                reason = reason or failure
                continue
            yield call
            reason = call.failure
            answers = call.answers or answers
        if not may_trace:
            return
        for _ in range(_MOST_TRACES):
            route = self._trace((args, kwargs, labels), answers, reason)
            call = self._begin(route, args, kwargs, labels)
            call.is_tailored = True
            yield call
            reason = call.failure
            if call.answers in ({}, answers):
                break
            answers = call.answers
        raise PartitionerError(f"{reason} Tracing it again did not find that path at this cut.")

    def passed(self, call: Call) -> None:
        """The call has shown that its route is right for its shapes."""
        if call.is_new_shape:
            if len(self._passed) > _MOST_SHAPES:
                self._passed.clear()
            self._passed.add(call.key)
        if call.route is not self._latest:
            self._latest = call.route
            if call.route in self.later:
                self.later.remove(call.route)
                self.later.append(call.route)

    def _begin(self, route: Route, args: Any, kwargs: Any, labels: Any) -> Call:
        call = route.admit(self.roots, args, kwargs, labels)
        call.key = _key(route, call.shapes)
        call.is_new_shape = call.key not in self._passed
        call.tentative = call.is_new_shape or route.decides
        return call

    def check_structure(self, route: Route) -> None:
        """Raise for a change that no new trace can follow, such as a layer that was replaced."""
        route.premises.refuse_global_hooks()
        if change := route.premises.structure.changed_member():
            raise PartitionerError(
                f"The model has changed since it was split: {change}. Split it "
                "again; parameters that were not replaced stay the same objects."
            )

    def _trace(
        self, call: tuple[Any, Any, Any], answers: dict[str, list[Any]], reason: OtherPath | None
    ) -> Route:
        why = reason or "The model's code depends on modes of its modules that were not traced."
        if self.retrace is None:
            raise PartitionerError(
                f"{why} A copy of a half cannot trace the model again. Split it again for that."
            )
        state: dict[Place, bool] = {}
        for known in (*self.first, *self.later):
            self.check_structure(known)
            state |= {p: read or state.get(p, False) for p, read in known.state_places.items()}
        self._count += 1
        route = None
        if varying := self._varying(*call[:2]):
            # This fails if the code loops by such a number, say.
            with suppress(PartitionerError):
                route = self.retrace(Detour(call, varying | state, answers), self._count - 1)
        try:
            route = route or self.retrace(Detour(call, state, answers), self._count - 1)
        except PartitionerError as error:
            raise type(error)(f"{why} {error}") from error
        self.later = [*self.later, route][-MOST_LATER_ROUTES:]
        self._latest = route
        return route

    def _varying(self, args: Any, kwargs: Any) -> dict[Place, bool]:
        """Numbers and tensors that the user has changed, and may change for every call.

        As inputs of the graph, they need no more traces. A whole number more often chooses a path,
        so it is taken for one that varies, such as a time step, only once there are several routes.
        """
        kinds = (float, int) if len(self.later) >= _FEW_ROUTES else (float,)
        changes = self._latest.premises.values.changes() + self._latest.other_numbers(args, kwargs)
        return {
            place: True
            for place, old, new in changes
            if place.root in (MODEL, ARGUMENTS) and place.keys[-1] != ALL and type(old) is type(new)
            if type(new) in kinds or (type(new) is torch.Tensor and new.layout == torch.strided)
        }


def _key(route: Route, shapes: dict[int, Any]) -> tuple[Any, ...]:
    return (route.number, *shapes.values())
