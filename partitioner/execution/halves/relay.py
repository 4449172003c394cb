"""One call, as it passes through the halves of a split.

Usually the tensors that cross are all that a later half needs. In two cases one more goes along, a
*ticket* of three integers: if the call takes a route that the modes alone do not tell, and if its
end must reach the caller's arguments or the model's state, which only the first half has seen.
"""

import secrets
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.execution.halves.boundary import Boundary, boundaries
from partitioner.execution.halves.twin import Twin
from partitioner.execution.route import Call, Route
from partitioner.execution.router import Router
from partitioner.execution.stages import Runner, Tensors
from partitioner.execution.undo import Undo
from partitioner.introspection.templates import OtherPath, Scope

# So many calls can have passed the first half and not yet the last.
_MOST_OPEN_CALLS = 64
Crossing = tuple[torch.Tensor, ...]


@dataclass(eq=False)
class Leg:
    """A half's part in the relay. The paths of its actions start in `owner`."""

    half: nn.Module
    owner: nn.Module
    position: int
    is_last: bool
    # Its stage of each route, by the route's number.
    runners: dict[int, Runner] = field(default_factory=dict)
    twin: Twin = field(default_factory=Twin)

    def run(self, call: Call, tensors: Tensors) -> Tensors:
        """`tensors`, and what this half makes of them."""
        return call.run(self.runners[call.route.number], self.owner, tensors)

    def fits(self, route: Route) -> bool:
        """Whether the route is for the modes that the half is in, and for gradients as they are."""
        tree = Scope(self.half, {}, {})
        in_mode = all(tree.module(path).training == mode for path, mode in route.modes.items())
        return in_mode and route.gradients in (None, torch.is_grad_enabled())


class Relay:
    """What the halves of one split share."""

    def __init__(self, router: Router) -> None:
        self.router = router
        self.legs: list[Leg] = []
        # The routes that need no ticket.
        self._usual = [route for route in router.first if not route.needs_its_call]
        self._boundaries = {route.number: boundaries(route) for route in router.first}
        self._stamp = secrets.randbits(62)
        self._serial = 0
        self._open: dict[int, Call] = {}
        # The arguments and the crossing tensors of the latest call whose path a later half decides.
        self._latest: tuple[Any, Any, Crossing] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"legs": [], "_open": {}, "_latest": None}

    def begin(self, head: Leg, args: Any, kwargs: Any) -> Crossing:
        """Run the first half."""
        for call in self.router.calls(args, kwargs, None, head.fits):
            try:
                tensors = head.run(call, call.given)
                if call.is_new_shape and not call.is_tailored:
                    self._rehearse(call, tensors)
            except OtherPath as failure:
                call.give_up(failure)
                continue
            self.router.passed(call)
            call.undos.clear()
            call.withheld = {slot: tensors[slot] for slot in call.route.withheld}
            crossing = self._boundary(call.route, 0).pack(tensors, call.shapes)
            if call.route.decides:
                self._latest = (args, kwargs, tuple(tensor.detach() for tensor in crossing))
            return crossing if call.route in self._usual else (*crossing, self._ticket(call))
        raise AssertionError("The router raises when it has no more routes.")

    def go_on(self, half: Leg, crossing: tuple[Any, ...]) -> Any:
        """Run a later half."""
        ticket = crossing[-1:] if crossing and self._is_ticket(crossing[-1]) else ()
        crossing = crossing[: len(crossing) - len(ticket)]
        call = self._resume(half, *ticket)
        call.tentative = half.is_last and half.runners[call.route.number].decides
        try:
            return self._run_later(half, call, crossing, ticket)
        except OtherPath as failure:
            call.give_up(failure)
        return self._turn(half, call, crossing)

    def _run_later(self, half: Leg, call: Call, crossing: Crossing, ticket: Crossing) -> Any:
        route = call.route
        tensors, call.shapes = self._boundary(route, half.position - 1).unpack(crossing)
        tensors = half.run(call, tensors)
        if half.is_last:
            return route.finish(call, half.owner, tensors)
        return (*self._boundary(route, half.position).pack(tensors, call.shapes), *ticket)

    def _turn(self, tail: Leg, failed: Call, crossing: Crossing) -> Any:
        """The values have taken another path in the last half. Find a route with the same start."""
        assert failed.failure
        if self.router.retrace is None or tail.position > 1 or not self._is_latest(crossing):
            raise failed.failure
        assert self._latest
        start = _start_of(failed.route)
        for call in self.router.calls(*self._latest[:2], None, tail.fits):
            call.failure = failed.failure
            call.answers = failed.answers
            # The head does not run again, so its checks of shapes must be known to pass.
            fits_shapes = call.is_tailored or not call.is_new_shape
            if start is not None and fits_shapes and _start_of(call.route) == start:
                call.withheld = failed.withheld
                call.tentative = True
                try:
                    output = self._run_later(tail, call, crossing, ())
                except OtherPath as failure:
                    call.give_up(failure)
                    continue
                self.router.passed(call)
                return output
        raise AssertionError("The router raises when it has no more routes.")

    def _is_latest(self, crossing: Crossing) -> bool:
        sent = self._latest[2] if self._latest else ()
        pairs = zip(sent, crossing, strict=False)
        return len(sent) == len(crossing) and all(torch.equal(a, b.to(a)) for a, b in pairs)

    def _rehearse(self, call: Call, tensors: Tensors) -> None:
        """Try new shapes on the later halves now, while the call can still take another route."""
        runners = call.route.runners[1:]
        # `squeeze` gives another number of axes where a length is 1, or was.
        has_ones = call.route.had_ones or any(1 in call.shapes[slot] for slot in call.given)
        if not any(r.checks_shapes or (r.checks_ranks and has_ones) for r in runners):
            return
        shapes = dict(call.shapes)
        undos = []
        try:
            for half, runner in zip(self.legs[1:], runners, strict=False):
                undos.append(Undo(runner, half.owner, call.roots))
                with torch.no_grad():
                    tensors = tensors | runner.run(half.owner, tensors, shapes)
        except OtherPath:
            raise
        except Exception:
            # The halves may be on unlike devices. If the fault is real, the real call will meet it.
            return
        finally:
            for undo in reversed(undos):
                undo.restore()

    def _boundary(self, route: Route, position: int) -> Boundary:
        if route.number not in self._boundaries:
            kept = {own.number for own in (*self.router.first, *self.router.later)}
            self._boundaries = {n: found for n, found in self._boundaries.items() if n in kept}
            self._boundaries[route.number] = boundaries(route)
            for leg in self.legs:
                leg.runners = {n: runner for n, runner in leg.runners.items() if n in kept}
        return self._boundaries[route.number][position]

    def _ticket(self, call: Call) -> torch.Tensor:
        self._serial += 1
        if call.route.needs_its_call:
            self._open[self._serial] = call
            self._open.pop(self._serial - _MOST_OPEN_CALLS, None)
        return torch.tensor([self._stamp, call.route.number, self._serial], device="cpu")

    def _is_ticket(self, tensor: Any) -> bool:
        looks_like = getattr(tensor, "dtype", None) is torch.int64 and tensor.shape == (3,)
        return looks_like and not tensor.is_meta and int(tensor[0]) == self._stamp

    def _resume(self, half: Leg, ticket: torch.Tensor | None = None) -> Call:
        """The call that some crossing tensors belong to."""
        routes = self._usual
        call = None
        if ticket is not None:
            _, number, serial = ticket.tolist()
            routes = [r for r in (*self.router.first, *self.router.later) if r.number == number]
            call = self._open.pop(serial, None) if half.is_last else self._open.get(serial)
        routes = [route for route in routes if route.number in half.runners]
        if (route := next(filter(half.fits, routes), None)) is None:
            raise PartitionerError(
                "This half takes all of the tensors that the one before it has just returned, in "
                "the same train or eval mode: tail(*head(x))."
            )
        self.router.check_structure(route)
        if change := route.premises.broken():
            raise PartitionerError(f"The model has changed since the first half ran: {change}.")
        if call is None and route.needs_its_call:
            raise PartitionerError(
                "The model writes to its arguments, keeps state or returns a private input. This "
                "half can reach those only once for each call of its own first half, and in that "
                "one's process. Between two processes, use pt.Server and pt.connect."
            )
        return call or Call(route, self.router.roots, {}, {}, {})


def _start_of(route: Route) -> Any:
    """All that tells one route's first half from another's. None if it is not simply a start."""
    program = route.program
    head = route.stages[0]
    deciding = [n for n in route.stages[1] if program.units[n].decisions]
    if head and deciding and max(head) > min(deciding):
        return None
    units = [program.units[node] for node in head]
    return (
        [(unit.actions[-1].name, unit.decisions) for unit in units],
        boundaries(route),
        route.withheld,
    )
