"""The Python values that a run used: which of them are state, and where that lives.

Every use of a holder is a *touch*, by an action that runs whole or by code that was traced through.
An entry that the run changed is state:

- If only whole actions touch it, they go on keeping it themselves. It is *resident* with them.
- If only traced code does, it lives with the caller. Its old value is an input of the graph, and an
  *effect* stores the new one after the call.
- If both do, the actions would miss each other's changes, so the model has to be traced again with
  those modules opened, or stay whole.

An entry that traced code only read is a *premise*: the actions hold while it stays the same.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from partitioner.introspection.bytecode import Use
from partitioner.introspection.looks import Look
from partitioner.introspection.places import ARGUMENTS, GENERATORS, MISSING, Place, rebuild
from partitioner.tracing.actions import Action
from partitioner.tracing.formulas import plain


@dataclass(eq=False)
class Touch:
    """Some code had these entries before it, and `changed` those keys.

    `action` is the action that will do so itself, if the code was folded into one. It is `blind` if
    it set an attribute without reading it.
    """

    look: Look
    action: Action | None = None
    changed: set[Any] = field(default_factory=set)
    blind: bool = False
    use: Use = Use.READS
    # Where it only observes: the keys that changed meanwhile, and so can be no premise.
    moved: set[Any] = field(default_factory=set)

    def involves(self, key: Any) -> bool:
        """Whether the code may have read or changed that entry."""
        if self.use is Use.STORES:
            return key in self.changed
        return _reads(self.look, key)


@dataclass(frozen=True)
class Changed:
    """An entry that the run changed, and all that touched it, in order."""

    place: Place
    holder: Any
    key: Any
    touches: list[Touch]

    @property
    def old(self) -> Any:
        """Its value before the run."""
        return self.touches[0].look.entries.get(self.key, MISSING)

    @property
    def actions(self) -> list[Action]:
        """The whole actions among those that touched it."""
        return list(dict.fromkeys(touch.action for touch in self.touches if touch.action))

    @property
    def is_traced(self) -> bool:
        """Whether traced code touched it."""
        return any(touch.action is None for touch in self.touches)

    @property
    def is_only_appended_to(self) -> bool:
        return all(touch.use is Use.APPENDS for touch in self.touches)

    @property
    def is_log(self) -> bool:
        """Whether nothing that the run computed can depend on it."""
        return all(touch.use in (Use.APPENDS, Use.STORES) for touch in self.touches)

    @property
    def is_read(self) -> bool:
        """Whether its old value may have mattered."""
        return not (self.is_only_appended_to or self.touches[0].blind)


@dataclass(frozen=True)
class Effect:
    """After a call, the filled template `value` is put at `place`, or added to the list there."""

    place: Place
    value: Any
    appends: bool = False
    # It is a buffer that is kept out of the `state_dict`.
    is_unsaved: bool = False


@dataclass(frozen=True)
class Resident:
    """State that whole actions keep themselves."""

    place: Place
    actions: list[Action]
    size_bytes: int
    is_read: bool
    # It is a log that holds no tensor.
    is_plain_log: bool
    # It is a generator of random numbers. Each side draws from its own.
    is_generator: bool
    # It is a log outside the model. Its actions keep their order, but need not stay together.
    is_outside_log: bool

    @property
    def is_harmless(self) -> bool:
        """Whether clients may as well share it."""
        return self.is_plain_log or self.is_generator


def _reads(look: Look, key: Any) -> bool:
    return (look.complete or key in look.entries) and key not in look.ignored


def changed_entries(touches: Iterable[Touch]) -> list[Changed]:
    """Each entry that some touch changed."""
    by_holder: dict[int, list[Touch]] = defaultdict(list)
    for touch in touches:
        by_holder[id(touch.look.holder)].append(touch)
    found = []
    for own in by_holder.values():
        for key in dict.fromkeys(key for touch in own for key in sorted(touch.changed, key=repr)):
            involved = [touch for touch in own if touch.involves(key)]
            look = involved[0].look
            plain_key = rebuild(key, plain)
            found.append(Changed(look.place.child(plain_key), look.holder, plain_key, involved))
    return found


def unchanged_looks(
    touches: list[Touch], changed: Iterable[Changed], state: Container[Place]
) -> list[Look]:
    """One look at each holder that was touched, without the entries that are state."""
    merged: dict[int, Look] = {}
    for touch in touches:
        look = touch.look
        # Traced code is not run again, so it must be known to store what is there already.
        is_log = touch.use is Use.APPENDS or (touch.use is Use.STORES and touch.action)
        if is_log or look.place.root == ARGUMENTS or isinstance(look.holder, GENERATORS):
            continue
        if known := merged.get(id(look.holder)):
            # A key counts if any touch has read it.
            unread = {
                key
                for key in known.ignored | look.ignored
                if not _reads(known, key) and not _reads(look, key)
            }
            known.ignored = unread
            known.entries = look.entries | known.entries
            known.complete |= look.complete
        else:
            merged[id(look.holder)] = replace(look, ignored=set(look.ignored))
    for touch in touches:
        if touch.use is Use.OBSERVES and (known := merged.get(id(touch.look.holder))):
            known.ignored |= touch.moved
    for entry in changed:
        if known := merged.get(id(entry.holder)):
            known.ignored.add(entry.key)
    if not state:
        return list(merged.values())
    for look in merged.values():
        look.ignored.update(key for key in look.entries if look.place.child(key) in state)
    return [look for look in merged.values() if not look.place.child(None).lies_below(state)]
