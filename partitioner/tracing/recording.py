"""One run of a model, as actions that can be run again."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn

from partitioner.introspection.looks import Look
from partitioner.introspection.places import ARGUMENTS, MODEL, Place, Roots
from partitioner.introspection.templates import Path
from partitioner.tracing.actions import Action, Fact, Value
from partitioner.tracing.formulas import Check
from partitioner.tracing.inputs import Pattern, Signature
from partitioner.tracing.state import Effect, Resident

# The places that traced code changes, each with whether it also reads the old value.
StatePlaces = Mapping[Place, bool]


@dataclass
class Recording:
    """`output` is a template, and None if the run was stopped early."""

    model: nn.Module
    values: list[Value]
    actions: list[Action]
    checks: list[Check]
    output: Any
    complete: bool
    training: bool
    device: torch.device
    has_loss: bool
    notes: list[str]
    stays_whole_because: str | None

    # The call that was traced, and its tensors by slot.
    signature: Signature
    arguments: Pattern
    old_state: Pattern
    labels: Pattern
    inputs: dict[int, torch.Tensor]

    # What else the actions take for granted. `modes` holds the `training` flag of each module whose
    # traced code read it, and `dtype_doubt` is a line at which it looked at a dtype.
    modes: dict[Path, bool]
    premises: list[Look]
    facts: list[Fact]
    # Those of the user's own that the run could reach.
    functions: list[FunctionType]
    # The names and texts in all the code that was read.
    words: frozenset[str]
    # If the code asks `a is b`: for each argument's tensor, the first that is the same object.
    aliases: list[int] | None
    dtype_doubt: str | None
    asks_about_gradients: bool
    pretends_no_grad: bool

    # What a call changes. `settings` are the Python values that each whole action only reads.
    state: StatePlaces
    state_values: dict[Place, Any]
    effects: list[Effect]
    residents: list[Resident]
    settings: dict[Action, list[Look]]
    changed_buffers: set[int]
    generators: list[torch.Generator]
    # Why the actions cannot stand in for the model, though they can be timed.
    unrepeatable_because: str | None


def state_name(place: Place) -> str:
    """Such as `self.hidden`, or `cache.keys` within an argument."""
    if place.root == ARGUMENTS:
        return place.name
    return f"{'self' if place.root == MODEL else 'global'}.{place.name}"


def read_places(state: StatePlaces) -> list[Place]:
    """The places whose old values are inputs of a call."""
    read = [p for p, is_read in state.items() if is_read and p.root != ARGUMENTS]
    return sorted((place for place in read if not place.lies_below(read)), key=state_name)


def state_now(state: StatePlaces, roots: Roots) -> dict[Place, Any]:
    """The present value at each of the `read_places`."""
    return {place: place.get(roots) for place in read_places(state)}


def by_name(values: Mapping[Place, Any]) -> dict[str, Any]:
    """The values of state, as a pattern takes them."""
    return {state_name(place): value for place, value in values.items()}
