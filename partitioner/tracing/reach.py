"""All that a value or a function can reach in Python: data, globals, closures and more code.

A module's attributes are seen as they are read. Nothing reports the reading of a global, so those
are found from the names in the code. The user's own functions are followed into those that they
name. Of an installed package, only a function that is handed over directly is read.
"""

import builtins
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from partitioner.tracing import places
from partitioner.tracing.bytecode import Use, mentions
from partitioner.tracing.layers import TORCHS_OWN, hook_tables, is_scripted
from partitioner.tracing.looks import Look
from partitioner.tracing.origins import is_models_file, is_users_file
from partitioner.tracing.places import ALL, Outside, Place

# With one of these, code can read attributes that it does not name.
_INDIRECT = frozenset({"getattr", "vars", "asdict", "__dict__"})


@dataclass(frozen=True)
class Reached:
    """A holder, and the keys that can be read from it; None is all."""

    place: Place
    holder: Any
    keys: tuple[Any, ...] | None = None
    use: Use = Use.READS


class Reach:
    """Finds holders, and keeps each one's `first` look. The model's own `modules` are left out."""

    def __init__(self, modules: Collection[int], on_first: Callable[[Look], None]) -> None:
        self._modules = modules
        self._on_first = on_first
        self.first: dict[int, Look] = {}
        self._found: dict[int, tuple[Any, list[Reached], list[types.CodeType]]] = {}

    def of(self, place: Place, value: Any) -> tuple[list[Reached], list[types.CodeType]]:
        """The holders that `value` leads to, and the user's code among them."""
        if id(value) not in self._found:
            search = _Search(self, self._modules)
            search.follow(place, value, directly=True)
            self._found[id(value)] = (value, list(search.results()), search.code)
        return self._found[id(value)][1:]

    def look(self, place: Place, holder: Any) -> Look:
        """The holder as it was when it was first met."""
        if id(holder) not in self.first:
            self.first[id(holder)] = Look.at(place, holder)
            self._on_first(self.first[id(holder)])
        return self.first[id(holder)]


class _Search:
    def __init__(self, reach: Reach, modules: Collection[int]) -> None:
        self._reach = reach
        self._modules = modules
        self._seen: set[int] = set()
        self._classes: set[type] = set()
        self._reached: list[Reached] = []
        # What the code does with the values of its globals, by id.
        self._uses: dict[int, set[Use]] = {}
        self._names: set[str] = set()
        self.code: list[types.CodeType] = []

    def results(self) -> Iterator[Reached]:
        """Of a global bag of options, only what the code names counts."""
        for found in self._reached:
            holder = found.holder
            is_bag = type(holder).__name__ in ("Namespace", "SimpleNamespace")
            is_global = isinstance(found.place.root, Outside)
            if is_bag and is_global and self._names.isdisjoint(_INDIRECT):
                yield Reached(found.place, holder, tuple(sorted(self._names & vars(holder).keys())))
            elif isinstance(holder, dict) and self._uses.get(id(holder)) == {Use.STORES}:
                yield Reached(found.place, holder, found.keys, Use.STORES)
            else:
                yield found

    def follow(self, place: Place, value: Any, *, directly: bool = False) -> None:
        def first_entries(place: Place, holder: Any) -> dict[Any, Any]:
            return self._reach.look(place, holder).entries

        for own_place, part in places.walk(place, value, first_entries):
            if id(part) not in self._seen and id(part) not in self._modules:
                self._seen.add(id(part))
                self._visit(own_place, part, directly=directly and part is value)

    def _visit(self, place: Place, value: Any, *, directly: bool) -> None:
        if places.is_holder(value):
            self._reached.append(Reached(self._reach.look(place, value).place, value))
            self._class(type(value))
        elif isinstance(value, types.FunctionType):
            self._function(value, directly=directly)
        elif isinstance(value, types.MethodType):
            self.follow(place.child("__func__"), value.__func__, directly=directly)
            self.follow(_outside(value.__self__, place), value.__self__)
        elif isinstance(value, types.BuiltinMethodType):  # Such as `losses.append`.
            self.follow(_outside(value.__self__, place), value.__self__)
        elif isinstance(value, functools.partial):
            self.follow(_outside(value.func, place), value.func, directly=directly)
            self.follow(_outside(value.args, place), value.args)
            self.follow(_outside(value.keywords, place), value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            self.follow(place, value.__func__)
        elif isinstance(value, property):
            self.follow(place, value.fget, directly=directly)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, nn.Module) and not is_scripted(value):
            self._foreign_module(place, value)

    def _entries(self, place: Place, holder: Any, keys: list[Any]) -> dict[Any, Any]:
        self._reached.append(Reached(place, holder, tuple(keys)))
        return Look.at(place, holder, keys).entries

    def _function(self, function: types.FunctionType, *, directly: bool) -> None:
        code = function.__code__
        is_users = is_users_file(code.co_filename)
        self.follow(Place(Outside(function)), vars(function).get("__wrapped__"), directly=directly)
        if not (is_users or (directly and is_models_file(code.co_filename))):
            return
        named = mentions(code)
        self._names |= named.names
        # The tracer has its own `len`, `int` and `float` there for a while.
        keys = [n for n in named.globals if n in function.__globals__ or n not in vars(builtins)]
        keys = [name for name in keys if name not in ("len", "int", "float")]
        start = Place(Outside(function.__globals__))
        used: list[tuple[Place, Any, str, str]] = [
            (start, function.__globals__, key, key) for key in keys
        ]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            used.append((Place(Outside(cell, name)), cell, "cell_contents", name))
        for place, holder, key, name in used:
            value = places.entry(holder, key)
            use = named.uses.get(name, Use.READS)
            if use is Use.APPENDS and isinstance(value, places.SEQUENCES):
                self._reached.append(Reached(place.child(key), value, (ALL,), use))
                continue
            self._uses.setdefault(id(value), set()).add(use)
            if isinstance(value, types.ModuleType):
                self._python_module(value, named.names)
            elif is_users or isinstance(value, (*places.PLAIN, dict, list, types.FunctionType)):
                self._entries(place, holder, [key])
                if id(value) in self._modules:
                    self._reached.append(Reached(place.child(key), value, ()))
                elif name != "__class__":
                    self.follow(place.child(key), value)
        if is_users:
            self.code.append(code)
            for defaults in (function.__defaults__, function.__kwdefaults__):
                self.follow(Place(Outside(defaults, f"{code.co_name}'s defaults")), defaults)

    def _python_module(self, module: types.ModuleType, names: frozenset[str]) -> None:
        if is_users_file(getattr(module, "__file__", None) or "<frozen>"):
            place = Place(Outside(vars(module), module.__name__))
            keys = sorted(names & vars(module).keys())
            for key, value in self._entries(place, vars(module), keys).items():
                self.follow(place.child(key), value)

    def _class(self, kind: type) -> None:
        """A class of the user's: its constants, and all of its methods."""
        for base in kind.__mro__:
            home = getattr(sys.modules.get(base.__module__), "__file__", None)
            is_users = is_users_file(home) if home else base.__module__ == "__main__"
            if not is_users or base in self._classes:
                continue
            self._classes.add(base)
            place = Place(Outside(base, base.__name__))
            keys = [k for k in vars(base) if not k.startswith(("__", "_abc_")) or k == "__call__"]
            for key, value in self._entries(place, base, keys).items():
                self.follow(place.child(key), value)

    def _foreign_module(self, place: Place, module: nn.Module) -> None:
        """A loss, or a module that the model uses and does not own."""
        keys = [key for key in vars(module) if key not in TORCHS_OWN]
        for key, value in self._entries(place, module, keys).items():
            self.follow(place.child(key), value)
        for key in ("_modules", "_buffers"):
            self.follow(place.child(key), vars(module)[key])
        self._class(type(module))
        for table in hook_tables(module):
            self.follow(place, tuple(table.values()))


def _outside(value: Any, found_at: Place) -> Place:
    """A root for a value that no path of keys leads to."""
    return Place(Outside(value, found_at.name))
