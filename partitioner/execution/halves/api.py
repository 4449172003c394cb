"""Splitting a model, as users call it."""

import functools
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.execution.cuts import (
    CutChoice,
    Homes,
    no_such_cut,
    private_results,
    same_cut,
    stages_at,
)
from partitioner.execution.halves.half import Half, make_halves, paths_used, take_on
from partitioner.execution.halves.relay import Relay
from partitioner.execution.route import Route
from partitioner.execution.router import Router
from partitioner.introspection.modules import unwrap
from partitioner.introspection.places import MODEL
from partitioner.introspection.sandbox import Sandbox, collector_paused
from partitioner.tracing import Detour, Program, trace_program


@collector_paused()
def split(
    model: nn.Module, args: Any = (), kwargs: Any = None, *, at: CutChoice
) -> tuple[Half, ...]:
    """A head and a tail such that `tail(*head(*args, **kwargs))` is the model.

    `at` is a plan or a node's name. A plan with three stages, or two names, give three modules.
    They share the model's parameters.
    """
    programs = _programs_to_expect(model, args, kwargs)
    if isinstance(at, Plan):
        wanted = at.mode == "training"
        programs.sort(
            key=lambda p: (p.recording.training != wanted, p.recording.pretends_no_grad == wanted)
        )
    return split_programs(programs, stages_at(programs[0].graph, at), at)


def split_programs(
    programs: list[Program], stages: list[list[int]], at: CutChoice
) -> tuple[Half, ...]:
    """Halves for the cut `stages` of the first program, which also run the others that have it."""
    model = programs[0].recording.model
    routes = [_route(programs[0], stages, 0, at)]
    for other in programs[1:]:
        if found := same_cut(other, programs[0], stages, at):
            with suppress(PartitionerError):
                routes.append(_route(other, found, len(routes), at))
    router = Router(routes, {MODEL: unwrap(model)}, None)
    relay = Relay(router)
    router.retrace = _Retracer(relay, at)
    return make_halves(model, relay)


def _route(program: Program, stages: list[list[int]], number: int, at: CutChoice) -> Route:
    return Route(program, stages, number, private_results(program, stages, at))


def _programs_to_expect(model: nn.Module, args: Any, kwargs: Any) -> list[Program]:
    """A trace for each case that is sure to come up, so that copies of the halves have them."""
    first = trace_program(model, args, kwargs)
    programs = [first]
    read_modes = set(first.recording.modes.values())
    for training in [None, *(mode for mode in (True, False) if read_modes - {mode})]:
        traced = functools.partial(trace_program, model, args, kwargs, training=training)
        # If a mode cannot be traced, a call in that mode says why.
        with suppress(PartitionerError):
            usual = [first if training is None else traced()]
            if usual[0].recording.asks_about_gradients:
                usual.append(traced(no_grad=True))
            programs += [program for program in usual if program is not first]
            for recording in (p.recording for p in usual if p.recording.state_values):
                very_next = Detour((args, kwargs, None), recording.state, {})
                programs.append(traced(no_grad=recording.pretends_no_grad, detour=very_next))
    return programs


class _Retracer:
    """Traces a call that fits no known route, and gives the halves their stages of the new one."""

    def __init__(self, relay: Relay, at: CutChoice) -> None:
        self._relay = relay
        self._at = at

    def __call__(self, detour: Detour, number: int) -> Route:
        first = self._relay.router.first[0]
        legs = self._relay.legs
        model = first.program.recording.model
        no_grad = not torch.is_grad_enabled()
        for leg in legs:
            leg.twin.follow(leg.half)
        homes: Homes = {}
        for leg in legs:
            for tensor in (*leg.half.parameters(), *leg.half.buffers()):
                homes.setdefault(id(tensor), set()).add(leg.position)
        with Sandbox(model):
            for leg in reversed(legs):
                leg.twin.impose(leg.half)
            program = trace_program(model, *detour.call[:2], no_grad=no_grad, detour=detour)
        stages = same_cut(program, first.program, first.stages, self._at, homes)
        route = stages and _route(program, stages, number, self._at)
        if not route or any(
            () in paths_used(route, leg.position) and leg.owner is leg.half for leg in legs
        ):
            raise no_such_cut(program.graph, "Split it again", first.program.graph, first.stages)
        for leg in legs:
            take_on(leg, model, [route], paths_used(route, leg.position))
        return route
