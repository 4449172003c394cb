"""The Python values that the server's stage relies on, of which each side has its own."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals, places
from partitioner.introspection.looks import Look, looks_within
from partitioner.introspection.modules import TORCHS_OWN, is_predictable, is_scripted
from partitioner.introspection.places import MISSING, Outside, Place, Roots
from partitioner.introspection.templates import Submodule
from partitioner.runtime.division import Division
from partitioner.tracing import Action


def remote_modules(
    divisions: Iterable[Division], roots: Roots
) -> Iterator[tuple[Place, nn.Module]]:
    """Each module that the server calls, and each inside those."""
    members = ((division, member) for division in divisions for member in division.remote.members)
    pending = [d.place_at(member.path) for d, member in members if isinstance(member, Submodule)]
    seen: set[int] = set()
    while pending:
        module: Any = (place := pending.pop()).get(roots)
        if isinstance(module, nn.Module) and not is_scripted(module) and id(module) not in seen:
            seen.add(id(module))
            yield place, module
            pending += [
                place.child(internals.CHILDREN).child(name) for name in internals.children(module)
            ]


def layer_looks(divisions: Iterable[Division], roots: Roots) -> list[Look]:
    """What only a user changes: hooks, and the settings of torch's own layers."""
    looks = []
    for place, module in remote_modules(divisions, roots):
        tables = [*internals.HOOK_TABLES]
        if is_predictable(module):
            public = [key for key in vars(module) if key[0] != "_" and key not in TORCHS_OWN]
            looks.append(Look.at(place, module, [*public, "forward"]))
            tables.append(internals.BUFFERS)
        looks += [Look.at(place.child(name), vars(module)[name]) for name in tables]
    return looks


def state_looks(divisions: list[Division], roots: Roots) -> list[Look]:
    """What the stage's own code may change too: the other modules' values, and all they read."""
    looks = []
    for place, module in remote_modules(divisions, roots):
        if not is_predictable(module):
            looks.append(whole := Look.at(place, module))
            whole.ignored.update(TORCHS_OWN)
            looks.append(Look.at(place.child(internals.BUFFERS), internals.buffers(module)))
            for key, value in whole.entries.items():
                if key not in TORCHS_OWN and isinstance(value, (dict, *places.SEQUENCES)):
                    looks += looks_within(place.child(key), value)
    for division in divisions:
        for action in division.remote_actions:
            looks += _again(division.program.recording.settings.get(action, ()), roots)
        looks += (_look_at_entry(place, roots) for place in division.loose_buffers)
        for place in division.server_state:
            if place.holder(roots) is not MISSING:
                looks.append(_look_at_entry(place, roots))
                if place.keys[-1] != places.ALL:
                    looks += looks_within(place, place.get(roots))
    # A generator of random numbers moves on at its own pace on each side.
    return [look for look in looks if not isinstance(look.holder, places.GENERATORS)]


def _look_at_entry(place: Place, roots: Roots) -> Look:
    return Look.at(Place(place.root, place.keys[:-1]), place.holder(roots), place.keys[-1:])


def _again(looks: Iterable[Look], roots: Roots) -> Iterator[Look]:
    """The same entries, as they are now under these roots."""
    for look in looks:
        if (holder := look.place.get(roots)) is not MISSING:
            now = Look.at(look.place, holder, None if look.complete else look.entries)
            if isinstance(look.place.root, Outside):
                now.ignored = look.ignored
            yield now


def is_shared(division: Division, action: Action) -> bool:
    """Whether the action reaches the model by a global or a closure, and so not a client's copy."""
    looks = division.program.recording.settings.get(action, ())
    return any(isinstance(k.place.root, Outside) and isinstance(k.holder, nn.Module) for k in looks)


def check_state_is_the_clients(division: Division) -> None:
    """Raise if the server would keep state outside the client's own copy of the model."""
    for resident in division.residents:
        if adding := [action for action in resident.actions if action.adds_hooks]:
            raise PartitionerError(
                f"{adding[0].name} adds hooks as it runs, and notes that it has. Call the model "
                "once on the example, on both sides, before serving and connecting."
            )
        is_global = isinstance(resident.place.root, Outside)
        shared = [action for action in resident.actions if is_global or is_shared(division, action)]
        if shared and not resident.is_harmless:
            raise PartitionerError(
                f"{shared[0].name} changes {resident.place.name} by way of a global or a closure. "
                "On a server all clients would share that, and none would see it. Keep it in an "
                f"attribute of the module, or cut after {shared[-1].name}."
            )
