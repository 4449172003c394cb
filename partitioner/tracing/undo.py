"""Taking back the run of a stage, when the call turns out to take another path."""

from collections.abc import Iterable

import torch
from torch import nn

from partitioner.tracing import places
from partitioner.tracing.looks import Look, looks_within
from partitioner.tracing.places import Roots
from partitioner.tracing.sandbox import RandomState
from partitioner.tracing.stages import Runner
from partitioner.tracing.templates import Scope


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
        self._tensors = [(t, t.data, t.data.clone()) for t in tensors if t is not None]
        self._random_state = RandomState()

    def restore(self) -> None:
        """Put it all back."""
        for look in self._looks:
            look.restore()
        for tensor, data, copy in self._tensors:
            tensor.data = data.copy_(copy) if data.shape == copy.shape else copy
        self._random_state.restore()
