"""The server's side of the state that a client's tail keeps. `mirror` has the client's side."""

import itertools
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals, places
from partitioner.introspection.looks import Watch
from partitioner.introspection.places import ALL, Place, Roots
from partitioner.runtime import values
from partitioner.runtime.division import Division, Named
from partitioner.runtime.protocol import Entry
from partitioner.runtime.reliance import state_looks
from partitioner.runtime.values import Reader, Tree, Unsendable, Vocabulary, Writer


class Residence:
    """Tells the client what the tail has changed, with tensors by number, and takes its changes.

    `changed` are all places at which the session's model may differ from the server's own.
    """

    def __init__(self, roots: Roots, vocabulary: Vocabulary, device: torch.device) -> None:
        self._roots = roots
        self._vocabulary = vocabulary
        self._device = device
        self._divisions: list[Division] = []
        self._watch = Watch()
        self.changed: dict[Place, None] = {}
        # The places whose tensors the client knows to be here.
        self._announced: set[Place] = set()
        self._count = itertools.count()
        self._numbers: Any = WeakIdKeyDictionary()
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def follow(self, divisions: list[Division]) -> None:
        """Watch the state of these divisions, as it is now."""
        self._divisions = divisions
        looks = state_looks(divisions, self._roots)
        self._watch = Watch(look for look in looks if isinstance(look.place.root, str))

    def report(self, division: Division | None = None) -> list[Entry]:
        """What has changed since the last report. A run of `division` may have written in place."""
        old = {change.place: change.old for change in self._watch.changes()}
        written = [p for p in division.server_state if p not in self._announced] if division else []
        if not old and not written:
            return []
        entries = []
        for place in dict.fromkeys((*old, *written)):
            if isinstance(place.holder(self._roots), places.GENERATORS):
                continue
            value = place.get(self._roots)
            before = (
                old.get(place)
                if isinstance(value, tuple) and place.keys[-1] == ALL and place not in written
                else None
            )
            appends = bool(before and places.same(before, value[: len(before)]))
            writer = Writer(self._numbered, plain_text=True)
            try:
                tree = writer.tree(value[len(before or ()) :] if appends else value)
            except Unsendable:
                tree = ["unsendable"]
            if not values.has_address(place):
                continue
            entries.append(Entry(values.address_of(place), tree, appends))
            self.changed[place] = None
        self._announced.update(written)
        self.follow(self._divisions)
        return entries

    def detach(self) -> None:
        """Cut the state off from a graph that is spent. A client's `detach_()` shows no change."""
        for place in (place for division in self._divisions for place in division.read_state):
            for _, part in places.walk(place, place.get(self._roots)):
                if isinstance(part, torch.Tensor) and part.grad_fn and not internals.is_view(part):
                    part.detach_()

    def _numbered(self, tensor: torch.Tensor) -> Tree:
        if tensor not in self._numbers:
            self._numbers[tensor] = next(self._count)
            self._tensors[self._numbers[tensor]] = tensor
        return ["away", self._numbers[tensor]]

    def tensors(self, numbers: list[int]) -> Named:
        """Those of the numbered tensors that still exist. The client then has its own copies."""
        self._announced.clear()
        found = {str(number): self._tensors.get(number) for number in numbers}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def put(self, entries: list[Entry], tensors: Named) -> None:
        """Take on what the client has changed."""

        def tensor(tree: Tree) -> torch.Tensor:
            found = self._tensors.get(tree[1]) if tree[0] == "away" else tensors.get(tree[1])
            if found is None:
                raise PartitionerError("The state holds a tensor that an earlier call replaced.")
            return found if tree[0] == "away" else found.clone()

        found = []
        for entry in entries:
            place = values.place_at(entry.address, self._roots)
            found.append(
                (
                    place,
                    read_entry(entry, place, self._roots, tensor, self._vocabulary, self._device),
                )
            )
        for place, value in found:
            place.put(self._roots, value)
            self.changed[place] = None
        self._announced.clear()
        self.follow(self._divisions)


def read_entry(
    entry: Entry,
    place: Place,
    roots: Roots,
    tensor: Any,
    vocabulary: Vocabulary,
    device: torch.device,
) -> Any:
    """A client's value for a place. It may name what the server knows, or has at that place."""
    known = vocabulary | values.vocabulary_of(place.get(roots))
    try:
        return read_from_client(entry.value, tensor, known, device)
    except Unsendable as error:
        raise PartitionerError(f"It cannot take the client's {place.name}. {error}") from None


def read_from_client(tree: Tree, tensor: Any, vocabulary: Vocabulary, device: torch.device) -> Any:
    """The value of a tree that a client sent."""
    if values.holds_text(tree):
        raise Unsendable("It takes no text from a client.")
    return Reader(tensor, vocabulary, device).value(tree)
