"""What some holders held at one time, and finding what has changed since."""

import itertools
import operator
import threading
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from partitioner.introspection import internals, places
from partitioner.introspection.modules import is_scripted
from partitioner.introspection.places import MISSING, Place

_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
_read_parts = operator.attrgetter(*_PARTS)


@dataclass(eq=False)
class Look:
    """Some entries of the holder at `place`. If it is `complete`, a new entry is a change too.

    `ignored` are keys whose changes do not count.
    """

    place: Place
    holder: Any
    entries: dict[Any, Any]
    complete: bool = False
    ignored: set[Any] = field(default_factory=set)

    @staticmethod
    def at(place: Place, holder: Any, keys: Iterable[Any] | None = None) -> "Look":
        """A look at those keys now, or at all."""
        if keys is None:
            return Look(place, holder, places.entries(holder), complete=True)
        return Look(place, holder, {key: places.entry(holder, key) for key in keys})

    def changed_keys(self) -> list[Any]:
        """The keys whose entries differ now."""
        old = self.entries
        if self.complete:
            now = places.entries(self.holder)
        else:
            now = {key: places.entry(self.holder, key) for key in old}
        if len(now) == len(old) and _identical(now, old) and _identical(now.values(), old.values()):
            return []
        return [
            key
            for key in self.entries | now
            if key not in self.ignored
            and not places.same(self.entries.get(key, MISSING), now.get(key, MISSING))
        ]

    def restore(self) -> None:
        """Put the entries back."""
        keys = self.changed_keys()
        for key in keys:
            places.put(self.holder, key, self.entries.get(key, MISSING))
        if keys and self.complete and isinstance(self.holder, dict):
            places.put_in_order(self.holder, (key for key in self.entries if key in self.holder))


def _identical(some: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(map(operator.is_, some, others))


def looks_within(place: Place, value: Any) -> list[Look]:
    """A complete look at each holder that can be reached from `value`."""
    return [Look.at(*found) for found in places.walk(place, value) if places.is_holder(found[1])]


class Change(NamedTuple):
    """The value at `place` is no longer `old`."""

    place: Place
    old: Any
    new: Any

    def describe(self) -> str:
        """Such as `drop.p was 0.1, and now is 0.5`."""
        keys = self.place.keys
        name = self.place.name
        if len(keys) > 1 and keys[-2] in internals.HOOK_TABLES:
            owner = Place(self.place.root, keys[:-2]).name
            return f"{owner} has {'lost' if self.new is MISSING else 'gained'} a hook"
        if all(
            isinstance(value, int | float | str | None) or value is MISSING for value in self[1:]
        ):
            return f"{name} was {self.old!r}, and now is {self.new!r}"
        was_replaced = isinstance(self.old, torch.Tensor | torch.nn.Module)
        return f"{name} was {'replaced' if was_replaced else 'changed'}"


class Watch:
    """Tells quickly whether any of many looks is out of date. It is asked before every call."""

    def __init__(self, looks: Iterable[Look] = ()) -> None:
        self.looks = list(looks)
        self._index()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy would watch copies of the holders, which nobody changes."""
        return Watch, ()

    def _index(self) -> None:
        """Lay out the present entries of dicts and classes in flat lists, for C code to compare."""
        self._others: list[Look] = []
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._classes: list[types.MappingProxyType[str, Any]] = []
        self._class_keys: list[str] = []
        self._sized: list[dict[Any, Any]] = []
        self._is_current = True
        for look in self.looks:
            keys = [key for key in look.entries if key not in look.ignored]
            is_local = isinstance(look.holder, threading.local)  # Each thread has its own table.
            if not is_local and (table := places.table_of(look.holder)) is not None:
                self._tables += [table] * len(keys)
                self._keys += keys
                if look.complete:
                    self._sized.append(table)
            elif isinstance(look.holder, type):
                self._classes += [vars(look.holder)] * len(keys)
                self._class_keys += keys
            else:
                self._others.append(look)
                continue
            self._is_current = self._is_current and not look.changed_keys()
        self._values = list(self._read())
        self._lengths = list(map(len, self._sized))

    def _read(self) -> Iterable[Any]:
        missing = itertools.repeat(MISSING)
        return itertools.chain(
            map(dict.get, self._tables, self._keys, missing),
            map(types.MappingProxyType.get, self._classes, self._class_keys, missing),
        )

    def changes(self) -> list[Change]:
        """All that differs from the looks."""
        has_lengths = list(map(len, self._sized)) == self._lengths
        if not (has_lengths and _identical(self._read(), self._values)):
            self._index()
        return [
            Change(
                look.place.child(key),
                look.entries.get(key, MISSING),
                places.entry(look.holder, key),
            )
            for look in (self._others if self._is_current else self.looks)
            for key in look.changed_keys()
        ]


class CodeWatch:
    """The code and the defaults of some functions. A notebook's autoreload swaps them in place."""

    def __init__(self, functions: Iterable[types.FunctionType] = ()) -> None:
        self._functions = list(functions)
        self._parts = list(self._read(self._functions))

    def __reduce__(self) -> tuple[Any, ...]:
        """As for a `Watch`, a copy watches nothing."""
        return CodeWatch, ()

    @staticmethod
    def _read(functions: list[types.FunctionType]) -> Iterable[Any]:
        return itertools.chain.from_iterable(map(_read_parts, functions))

    def changed_function(self) -> str | None:
        """The first that was edited, in words."""
        same = list(map(operator.is_, self._read(self._functions), self._parts))
        if all(same):
            return None
        return f"{self._functions[same.index(False) // len(_PARTS)].__qualname__} was edited"


class TreeWatch:
    """The children, the parameters and the class of each of some modules."""

    def __init__(self, modules: Iterable[tuple[Place, torch.nn.Module]] = ()) -> None:
        self._classes = [(place, module, type(module)) for place, module in modules]
        self._members = Watch(self.looks_at(internals.CHILDREN, internals.PARAMETERS))

    def __reduce__(self) -> tuple[Any, ...]:
        """As for a `Watch`, a copy watches nothing."""
        return TreeWatch, ()

    def looks_at(self, *names: str) -> Iterable[Look]:
        """A look at each dict that one of the modules has under one of these names.

        A TorchScript module has no such dicts: it keeps its members in compiled code.
        """
        return (
            Look.at(place.child(name), vars(module)[name])
            for place, module, _ in self._classes
            if not is_scripted(module)
            for name in names
        )

    def changed_member(self) -> str | None:
        """The first child or parameter that was added, removed or replaced, in words."""
        return next((change.describe() for change in self._members.changes()), None)

    def changed_class(self) -> str | None:
        """The first module that has another class, in words."""
        for place, module, kind in self._classes:
            if type(module) is not kind:
                return f"{place.name} was a {kind.__name__}, and now is a {type(module).__name__}"
        return None
