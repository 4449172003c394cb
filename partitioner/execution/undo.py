"""Taking back the run of a stage, when the call turns out to take another path."""

from collections.abc import Iterable

import torch
from torch import nn

from partitioner.execution.stages import Runner
from partitioner.introspection import internals, places
from partitioner.introspection.bytecode import Use
from partitioner.introspection.looks import Look, looks_within
from partitioner.introspection.modules import hook_tables, is_scripted
from partitioner.introspection.places import Outside, Place, Roots
from partitioner.introspection.reach import Reach
from partitioner.introspection.sandbox import RandomState
from partitioner.introspection.templates import Scope, Submodule


class Undo:
    """Copies of the little that a stage changes: far less than a `Sandbox` keeps."""

    def __init__(
        self, runner: Runner, owner: nn.Module, roots: Roots, written: Iterable[torch.Tensor] = ()
    ) -> None:
        scope = Scope(owner, {}, {})
        tensors = [*written, *(state.fill(scope) for state in runner.changing)]
        self._looks: list[Look] = []
        for place in runner.residents:
            value = place.get(roots)
            self._looks += [Look.at(place, place.holder(roots), place.keys[-1:])]
            self._looks += looks_within(place, value)
            tensors += [part for _, part in places.walk(place, value) if torch.is_tensor(part)]
        self._looks += (Look.at(Place(Outside(own)), own) for own in runner.generators)
        self._looks += _looks_for_hooks(runner, scope)
        self._tensors = [(t, t.data, t.data.clone()) for t in tensors if t is not None]
        self._random_state = RandomState()

    def restore(self) -> None:
        """Put it all back."""
        for look in self._looks:
            look.restore()
        for tensor, data, copy in self._tensors:
            tensor.data = data.copy_(copy) if data.shape == copy.shape else copy
        self._random_state.restore()


def _looks_for_hooks(runner: Runner, scope: Scope) -> list[Look]:
    """A hook may have been added since the trace, and the stage may add some itself."""
    called = [member.fill(scope) for member in runner.members if isinstance(member, Submodule)]
    parts = (part for m in called for part in (m.modules() if internals.children(m) else (m,)))
    tables = [table for part in parts if not is_scripted(part) for table in hook_tables(part)]
    looks = [Look.at(Place(Outside(t)), t) for t in tables if runner.adds_hooks]
    if hooks := [hook for table in tables if table for hook in table.values()]:
        reach = Reach((), None)
        found = (own for hook in hooks for own in reach.of(Place(Outside(hook)), hook)[0])
        looks += (Look.at(f.place, f.holder, f.keys) for f in found if f.use is not Use.OBSERVES)
    return looks
