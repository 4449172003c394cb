"""Changes to a client's model that its server cannot follow, and that are therefore refused."""

from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.core.errors import PartitionerError
from partitioner.runtime.division import Division
from partitioner.tracing.journal import version
from partitioner.tracing.layers import is_scripted
from partitioner.tracing.looks import Look, Watch
from partitioner.tracing.places import MODEL, Place, Roots


class ModelWatch:
    """The tree of modules and parameters, the tail's tensors, what is frozen, and the modes."""

    def __init__(self, roots: Roots) -> None:
        self._model: nn.Module = roots[MODEL]
        self._structure = Watch(
            Look.at(Place.of_module(filter(None, path.split("."))).child(name), vars(module)[name])
            for path, module in self._model.named_modules()
            for name in ("_modules", "_parameters")
            if not is_scripted(module)
        )
        self._trainable = [(p, p.requires_grad) for p in self._model.parameters()]
        self._divisions: list[Division] = []
        self._modules: list[nn.Module] = []
        self._tail: dict[torch.Tensor, str] = {}
        self._stale: Any = WeakIdKeyDictionary()
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._hooks: list[tuple[torch.Tensor, int]] = []

    def follow(
        self, divisions: list[Division], state: Collection[int], looks: Iterable[Look]
    ) -> None:
        """Watch the tensors that the server uses in these divisions, or may come to use.

        `looks` are at its modules' other values. The tensors with the ids `state` are left out.
        """
        self._divisions = divisions
        model = divisions[0].program.recording.model
        self._modules = list(model.modules())
        here = {t for d in divisions for t in d.state(model, d.head, d.last)}
        there = {t for d in divisions for t in d.state(model, d.remote)}
        found = {t: name for name, t in self._model.named_buffers() if t in there}
        found |= {
            t: name for name, t in self._model.named_parameters() if t in there or t not in here
        }
        found |= {t: "a tensor" for division in divisions for t in division.constants}
        for look in looks:
            named = ((value, look.place.child(key).name) for key, value in look.entries.items())
            found |= {value: name for value, name in named if isinstance(value, torch.Tensor)}
        self._tail = {t: name for t, name in found.items() if id(t) not in state}
        self._hooks = [(t, _hook_count(t)) for t in self._tail if isinstance(t, nn.Parameter)]
        self.settle()

    def settle(self) -> None:
        """Take the tail's tensors, as they now are, for the server's."""
        self._versions = [(tensor, version(tensor)) for tensor in self._tail]

    def forbid(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Also refuse writes to these tensors, for as long as anybody holds them."""
        for name, tensor in named:
            self._stale[tensor] = (name, version(tensor))

    def check(self, *, training: bool) -> None:
        """Raise with the first change."""
        if changes := self._structure.changes():
            refuse_change(changes[0].describe())
        for tensor, known in self._versions:
            if version(tensor) != known:
                refuse_change(f"{self._tail[tensor]} was written to")
        for tensor, (name, known) in self._stale.items() if self._stale else ():
            if version(tensor) != known:
                refuse_change(f"an old copy of {name} was written to")
        if not training:
            return
        for parameter, trainable in self._trainable:
            if parameter.requires_grad != trainable:
                name = next(n for n, p in self._model.named_parameters() if p is parameter)
                refuse_change(f"{name} was {'frozen' if trainable else 'unfrozen'}")
        for tensor, count in self._hooks:
            if _hook_count(tensor) != count:
                refuse_change(f"{self._tail[tensor]} has other hooks")
        flags = [module.training for module in self._modules]
        if all(flags != division.traced.flags for division in self._divisions):
            refuse_change("some of its modules have another mode")


def _hook_count(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def refuse_change(how: str) -> NoReturn:
    """Raise, with what to do about it."""
    raise PartitionerError(
        f"The model has changed since it connected, and the server's has not: {how}. Save "
        "state_dict(), then serve and connect again with the change on both sides."
    )
