"""Changes to a client's model that its server cannot follow, and that are therefore refused."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals
from partitioner.introspection.looks import Look, TreeWatch
from partitioner.introspection.modules import is_scripted
from partitioner.introspection.places import MODEL, Place, Roots
from partitioner.runtime import stand_ins
from partitioner.runtime.division import Division

RECONNECT = "Save state_dict(), then serve and connect again with the change on both sides."


class ModelWatch:
    """The tree of modules and parameters, the tail's tensors, what is frozen, and the modes."""

    def __init__(self, roots: Roots) -> None:
        self._model: nn.Module = roots[MODEL]
        self._structure = TreeWatch(
            (Place.of_module(filter(None, path.split("."))), module)
            for path, module in self._model.named_modules()
        )
        self._trainable = [(p, p.requires_grad) for p in self._model.parameters()]
        # Each module's attributes, and the modes in them that have been traced.
        self._attributes: list[dict[str, Any]] = []
        self._flags: list[list[bool | None]] = []
        self._tail: dict[torch.Tensor, str] = {}
        self._trained: list[torch.Tensor] = []
        self._state: list[torch.Tensor] = []
        # The method that fetches the trained tensors, while they are stale.
        self._fetch: Callable[[], Any] | None = None
        self._stale_views: list[weakref.ref[torch.Tensor]] = []
        self._stale: Any = WeakIdKeyDictionary()
        self._versions: list[tuple[torch.Tensor, tuple[int, int]]] = []
        self._hooks: list[tuple[torch.Tensor, int]] = []

    def follow(
        self, divisions: list[Division], state: Collection[int], looks: Iterable[Look]
    ) -> None:
        """Watch the tensors that the server uses in these divisions, or may come to use.

        `looks` are at its modules' other values. The tensors with the ids `state` are left out.
        """
        model = divisions[0].program.recording.model
        self._attributes = [vars(module) for module in model.modules()]
        pairs = (zip(model.modules(), d.traced.flags, strict=True) for d in divisions)
        self._flags = [[None if is_scripted(m) else flag for m, flag in own] for own in pairs]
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
        stand_ins.release(self._tail)
        self._tail = {t: name for t, name in found.items() if id(t) not in state}
        changing = {t for d in divisions for t in d.changed_by_a_call(model)}
        self._trained = [tensor for tensor in self._tail if tensor in changing]
        self._hooks = [(t, _hook_count(t)) for t in self._tail if isinstance(t, nn.Parameter)]
        self.settle()
        self.guard()

    def settle(self) -> None:
        """Take the tail's tensors, as they now are, for the server's."""
        with internals.subclasses_ignored():
            self._versions = [(tensor, stamp(tensor)) for tensor in self._tail]

    def watch_state(self, tensors: list[torch.Tensor]) -> None:
        """Have writes count in these tensors of the tail's state too."""
        stand_ins.release(self._state)
        self._state = tensors
        stand_ins.watch(tensors)

    @property
    def is_stale(self) -> bool:
        """Whether the server has changed the weights since they were last fetched."""
        return self._fetch is not None

    def set_stale(self, fetch: Callable[[], None] | None) -> None:
        """Have any use of a trained tensor call the method `fetch` first. With None, none does."""
        if (fetch is None) == self.is_stale:
            self._fetch = fetch and weakref.WeakMethod(fetch)
            self.guard()

    def guard(self) -> None:
        """Give the tail's tensors the classes that `stand_ins` describes."""
        self._release_views()
        stand_ins.watch((*self._tail, *self._state))
        if fetch := self._fetch and self._fetch():
            views = stand_ins.views_of(self._trained)
            self._stale_views = [weakref.ref(view) for view in views]
            stand_ins.mark_stale([*self._trained, *views], fetch)

    def release(self) -> None:
        """Give them their own classes back."""
        self._release_views()
        stand_ins.release((*self._tail, *self._state))

    def _release_views(self) -> None:
        stand_ins.release(view for own in self._stale_views if (view := own()) is not None)
        self._stale_views = []

    def forbid(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Also refuse writes to these tensors, for as long as anybody holds them."""
        for name, tensor in named:
            self._stale[tensor] = (name, internals.version(tensor))

    def check(self, *, training: bool) -> None:
        """Raise with the first change."""
        with internals.subclasses_ignored():
            self._check_tensors()
            if training:
                self._check_training()
        # A call sets the modes that it was traced in, which must not undo the user's own choice.
        flags = [attributes.get("training") for attributes in self._attributes]
        if flags not in self._flags and (training or len(set(flags) - {None}) > 1):
            refuse_change("some of its modules have another mode")

    def _check_tensors(self) -> None:
        if change := self._structure.changed_member() or self._structure.changed_class():
            refuse_change(change)
        for tensor, known in self._versions:
            if stamp(tensor) != known:
                refuse_change(f"{self._tail[tensor]} was written to")
        for tensor, (name, known) in self._stale.items() if self._stale else ():
            if internals.version(tensor) != known:
                refuse_change(f"an old copy of {name} was written to")

    def _check_training(self) -> None:
        for parameter, trainable in self._trainable:
            if parameter.requires_grad != trainable:
                name = next(n for n, p in self._model.named_parameters() if p is parameter)
                refuse_change(f"{name} was {'frozen' if trainable else 'unfrozen'}")
        for tensor, count in self._hooks:
            if _hook_count(tensor) != count:
                refuse_change(f"{self._tail[tensor]} has other hooks")


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """What changes when a tensor is written to, or is given other data."""
    return internals.version(tensor), tensor.data_ptr() if tensor.layout == torch.strided else 0


def _hook_count(tensor: torch.Tensor) -> int:
    return sum(map(len, internals.gradient_hooks(tensor)))


def refuse_change(how: str) -> NoReturn:
    """Raise, with what to do about it."""
    raise PartitionerError(
        f"The model has changed since it connected, and the server's has not: {how}. {RECONNECT}"
    )
