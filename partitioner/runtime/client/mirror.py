"""Keeping a client's model and its tail on the server alike, in both directions.

State that the tail keeps stays on the server. After each call the server says what has changed, and
the client's model gets those values, with a `TensorOnServer` for each tensor. So the user sees the
state as the unsplit model would have it, and `model.hidden = None` is always a change, even where
the client last had None. Before each call, what the user has changed is sent, or refused.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Mode
from partitioner.introspection import internals, places
from partitioner.introspection.looks import Change, Watch
from partitioner.introspection.places import MISSING, Place, Roots
from partitioner.runtime import values
from partitioner.runtime.client.changes import ModelWatch, refuse_change
from partitioner.runtime.division import Division, Named
from partitioner.runtime.protocol import Address, Entry
from partitioner.runtime.reliance import is_shared, layer_looks, state_looks
from partitioner.runtime.stand_ins import TensorOnServer, ValueOnServer, real
from partitioner.runtime.values import Reader, Tree, Unsendable, Vocabulary, Writer


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, TensorOnServer)


class Mirror:
    """`fetch` gives the server's tensors with those numbers. `has_state` once it keeps any."""

    def __init__(
        self,
        roots: Roots,
        vocabulary: Vocabulary,
        device: torch.device,
        fetch: Callable[[list[int]], Named],
    ) -> None:
        self._roots = roots
        self._vocabulary = vocabulary
        self._device = device
        self._fetch = weakref.WeakMethod(fetch)
        self.has_state = False
        self._divisions: list[Division] = []
        self._layers = Watch()
        self._state = Watch()
        self._away: weakref.WeakValueDictionary[int, TensorOnServer] = weakref.WeakValueDictionary()
        # The places that hold stand-ins, each with what it held before.
        self._before: dict[Place, Any] = {}
        # Tensors of the server's state that are here, with their places and versions.
        self._here: list[tuple[Place, torch.Tensor, int]] = []
        self._unsent: set[Place] = set()
        self._waiting: set[Place] = set()
        self._ever_sent: dict[Place, None] = {}
        self.model = ModelWatch(roots)

    def follow(self, divisions: list[Division]) -> None:
        """Take the model as it now is for what the server has, for these divisions."""
        self._divisions = divisions
        self.model.release()
        self._layers = Watch(layer_looks(divisions, self._roots))
        self._settle_state()
        state = {id(tensor) for _, tensor, _ in self._here} | set(map(id, self._away.values()))
        self.model.follow(divisions, state, (*self._layers.looks, *self._state.looks))

    def _settle_state(self) -> None:
        self._state = Watch(state_looks(self._divisions, self._roots))
        kept = dict.fromkeys(place for d in self._divisions for place in d.server_state)
        found = ((p, part) for p in kept for _, part in places.walk(p, p.get(self._roots)))
        here = [
            (place, part, internals.version(part)) for place, part in found if _is_real_tensor(part)
        ]
        present = {id(tensor) for _, tensor, _ in here}
        # One that has given way to a stand-in is stale. The user may still write to it.
        self.model.forbid(
            (place.name, tensor) for place, tensor, _ in self._here if id(tensor) not in present
        )
        self.model.watch_state([tensor for _, tensor, _ in here])
        self._here = here

    def opening_entries(self, asked_for: list[Address]) -> tuple[list[Entry], Named]:
        """What a new session starts from: the client's own state, and what it has changed."""
        tensors: Named = {}
        entries = []
        asked = (values.place_at(address, self._roots) for address in asked_for)
        read = (place for division in self._divisions for place in division.read_state)
        for place in dict.fromkeys((*read, *asked, *self._ever_sent)):
            try:
                entries.append(self._entry(place, tensors))
            except Unsendable:
                continue  # If the server's own differs, the test of what both compute shows that.
        return entries, tensors

    def changed_entries(self, mode: Mode) -> tuple[list[Entry], Named]:
        """What the user has changed. Raises if the server cannot follow. Once sent, call `sent`.

        A buffer that crosses with every call in this mode waits until the other mode needs it.
        """
        changes = [*self._layers.changes(), *self._state.changes()]
        for place in (*self._unsent, *self._written()):
            changes.append(Change(place, MISSING, place.get(self._roots)))
        tensors: Named = {}
        entries = []
        routes = [d for d in self._divisions if d.traced.mode == mode]
        self._waiting = {c.place for c in changes if all(c.place in d.state_places for d in routes)}
        self._unsent |= self._waiting
        for place, change in {c.place: c for c in changes if c.place not in self._waiting}.items():
            try:
                self._check_reaches_the_copy(place)
                entries.append(self._entry(place, tensors))
                self._ever_sent[place] = None
            except Unsendable as error:
                # An attribute that the model did not have, and did not ask for, changes nothing.
                if change.old is not MISSING or not self._is_unasked(place):
                    refuse_change(f"{change.describe()}, and {error}")
        return entries, tensors

    def _is_unasked(self, place: Place) -> bool:
        recordings = (division.program.recording for division in self._divisions)
        looks = (look for r in recordings for own in r.settings.values() for look in own)
        asked = any(look.place.child(key) == place for look in looks for key in look.entries)
        is_attribute = isinstance(place.holder(self._roots), torch.nn.Module)
        return is_attribute and place.keys[-1] != "forward" and not asked

    def _written(self) -> list[Place]:
        return [place for place, tensor, known in self._here if internals.version(tensor) != known]

    def _check_reaches_the_copy(self, place: Place) -> None:
        for division in self._divisions:
            for action in (s for s in division.remote_actions if is_shared(division, s)):
                looks = division.program.recording.settings[action]
                if any(look.place.child(key) == place for look in looks for key in look.entries):
                    raise Unsendable(f"{action.name} reads it from the server's own model")

    def _entry(self, place: Place, tensors: Named) -> Entry:
        def tree_of(tensor: torch.Tensor) -> Tree:
            if isinstance(tensor, TensorOnServer) and tensor.real_tensor is None:
                return ["away", tensor.number]
            tensors[name := str(len(tensors))] = real(tensor)
            return ["tensor", name]

        return Entry(values.address_of(place), Writer(tree_of).tree(place.get(self._roots)))

    def sent(self) -> None:
        """The server has taken the changes."""
        self._here = []
        self._unsent = set(self._waiting)
        self.follow(self._divisions)

    def take(self, entries: list[Entry]) -> None:
        """Give the model what the tail has changed."""
        for entry in entries:
            try:
                place = values.place_at(entry.address, self._roots)
            except PartitionerError:
                continue  # It lies within a value that could not cross.
            known = self._vocabulary | values.vocabulary_of(old := place.get(self._roots))
            self.has_state |= not any(place in d.write_only_state for d in self._divisions)
            try:
                value = Reader(self._stand_in, known, self._device).value(entry.value)
            except Unsendable:
                value = (ValueOnServer(),) if place.keys[-1] == places.ALL else ValueOnServer()
            self._unsent.discard(place)
            self._before.setdefault(place, old)
            if entry.appends:
                place.holder(self._roots).extend(value)
            else:
                place.put(self._roots, value)
        if entries:
            self._settle_state()

    def _stand_in(self, tree: Tree) -> TensorOnServer:
        if tree[0] != "away":
            raise Unsendable("the server could not write it")
        number = tree[1]
        if (tensor := self._away.get(number)) is None:
            tensor = self._away[number] = torch.empty(0).as_subclass(TensorOnServer)
            tensor.number = number
            tensor.fetch = self.fetch
            tensor.real_tensor = None
        return tensor

    def fetch(self) -> None:
        """Replace every stand-in with the real tensor."""
        away = dict(self._away)
        fetch = self._fetch()
        if fetch is None:  # The client was dropped without being closed.
            self.give_up()
        if not away or fetch is None:
            return
        # A tensor made in inference mode would not count the writes to it.
        with torch.inference_mode(False):
            fetched = fetch(list(away))
        for number, stand_in in away.items():
            stand_in.real_tensor = fetched.get(str(number))
        self._away.clear()
        self._replace_stand_ins(lambda place, value: places.rebuild(value, real))

    def give_up(self) -> None:
        """The server is gone, so the model gets back the last state that it really had."""
        self._away.clear()
        self._replace_stand_ins(lambda place, _: self._before[place])

    def _replace_stand_ins(self, replacement: Callable[[Place, Any], Any]) -> None:
        """Changes of the user's that have not been sent yet stay changes."""
        self._unsent.update((change.place for change in self._state.changes()), self._written())
        for place in list(self._before):
            if self._holds_stand_ins(place):
                _put_in_place(place, self._roots, replacement(place, place.get(self._roots)))
            if not self._holds_stand_ins(place):
                del self._before[place]
        self._settle_state()

    def _holds_stand_ins(self, place: Place) -> bool:
        held = places.walk(place, place.get(self._roots))
        return any(isinstance(part, TensorOnServer | ValueOnServer) for _, part in held)


def _put_in_place(place: Place, roots: Roots, value: Any) -> None:
    """A stand-in may be fetching from within a loop over its deque, which must not be refilled."""
    holder = place.holder(roots)
    if isinstance(holder, deque) and len(holder) == len(value):
        for index, item in enumerate(value):
            holder[index] = item
    else:
        place.put(roots, value)
