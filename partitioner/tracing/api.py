"""Tracing a model, as users and the other packages call it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from partitioner.core.graph import Graph
from partitioner.introspection.modes import switch
from partitioner.introspection.places import Place
from partitioner.introspection.sandbox import Sandbox, collector_paused
from partitioner.tracing.inputs import as_arguments
from partitioner.tracing.program import Program
from partitioner.tracing.recorder.attempt import Subject
from partitioner.tracing.recorder.search import record, record_this_call
from partitioner.tracing.recording import StatePlaces


@dataclass(frozen=True)
class Detour:
    """A call that fits no known route: its args, kwargs and labels, and what is known of it.

    `state` and `answers` are as `record_this_call` takes them, and so are `state_values`, which
    only a server has.
    """

    call: tuple[Any, Any, Any]
    state: StatePlaces
    answers: Mapping[str, Sequence[Any]]
    state_values: Mapping[Place, Any] = field(default_factory=dict)


def trace_subject(subject: Subject, sandbox: Sandbox, detour: Detour | None = None) -> Program:
    """The usual call of the subject's model or, with a `detour`, its very next one."""
    if detour is None:
        return Program(record(subject, sandbox))
    return Program(record_this_call(subject, detour.state, detour.state_values, detour.answers))


@collector_paused()
def trace_program(
    model: nn.Module,
    args: Any,
    kwargs: Any = None,
    *,
    training: bool | None = None,
    no_grad: bool = False,
    detour: Detour | None = None,
) -> Program:
    """Trace the model as it is or, with `training`, after a call of its `train`.

    With a `detour`, trace its very next call, and not its usual one.
    """
    subject = Subject(model, *as_arguments(args, kwargs), no_grad=no_grad)
    with Sandbox(None if training is None else model) as sandbox:
        if training is not None:
            switch(model, sandbox, training=training)
        return trace_subject(subject, sandbox, detour)


def trace(model: nn.Module, args: Any = (), kwargs: Any = None) -> Graph:
    """The graph of `model(*args, **kwargs)`, in the model's present train or eval mode."""
    return trace_program(model, args, kwargs).graph
