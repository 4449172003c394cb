"""All that a value or a function can reach in Python: data, globals, closures and more code.

A module's attributes are seen as they are read. Nothing reports the reading of a global, or of
another object's attribute, so those are found from the *words* in the code: its names and texts.
`self.args.scale` reaches `scale`, and no other option. The user's own functions are followed into
those that they name. Of an installed package, only a function that is handed over directly is read,
so all of such a package's objects counts.
"""

import builtins
import functools
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from partitioner.introspection import internals, places
from partitioner.introspection.bytecode import Use, mentions
from partitioner.introspection.looks import Look
from partitioner.introspection.modules import TORCHS_OWN, hook_tables, is_scripted
from partitioner.introspection.origins import (
    is_models_file,
    is_users_class,
    is_users_file,
    is_users_module,
)
from partitioner.introspection.places import ALL, ARGUMENTS, Outside, Place
from partitioner.introspection.sandbox import Sandbox

# Python calls these without their being named.
_IMPLICIT = {
    "__call__",
    "__getitem__",
    "__getattr__",
    "__iter__",
    "__next__",
    "__len__",
    "__enter__",
    "__exit__",
}
# The tracer has its own in a file's globals for a while.
_REPLACED_BUILTINS = ("len", "int", "float", "next")
_DEEPEST = 12


@dataclass(frozen=True)
class Reached:
    """A holder, and the keys that can be read from it: None is all but the `unnamed`."""

    place: Place
    holder: Any
    keys: tuple[Any, ...] | None = None
    use: Use = Use.READS
    unnamed: frozenset[Any] = frozenset()


class Reach:
    """Finds holders, and has `sandbox` restore them. The model's own `modules` are left out.

    With no sandbox, all modules are. `first` has each holder as it was when it was first met, and
    `words` those of all code so far. `iterators` has the place of each one that cannot be put back,
    and `files_with_next` the globals of each function that names `next`, both by id. So are
    the user's own `functions`.
    """

    def __init__(self, modules: Collection[int], sandbox: Sandbox | None) -> None:
        self.modules = modules
        self.sandbox = sandbox
        self.first: dict[int, Look] = {}
        self.words: set[str] = set()
        self.is_indirect = False
        self.iterators: dict[int, Place] = {}
        self.files_with_next: dict[int, dict[str, Any]] = {}
        self.functions: dict[int, types.FunctionType] = {}
        self._searches: dict[int, tuple[Any, _Search]] = {}

    def of(self, place: Place, value: Any) -> tuple[list[Reached], list[types.CodeType]]:
        """The holders that `value` leads to, and the user's code among them."""
        if id(value) not in self._searches:
            self._searches[id(value)] = (value, _Search(self, place, value))
        search = self._searches[id(value)][1]
        return search.results(), search.code

    def look(self, place: Place, holder: Any) -> Look:
        """The holder as it was when it was first met."""
        if id(holder) not in self.first:
            self.first[id(holder)] = Look.at(place, holder)
            if self.sandbox:
                self.sandbox.restore_later(self.first[id(holder)])
        return self.first[id(holder)]


@dataclass
class _ByName:
    """A holder of which only the entries that the code names are followed."""

    place: Place
    holder: Any
    waiting: dict[Any, Any]
    depth: int
    use: Use
    # Whether it is a class or a file, whose other entries are of no interest, not even new ones.
    is_code: bool
    named: list[Any]


class _Search:
    def __init__(self, reach: Reach, place: Place, value: Any) -> None:
        self._reach = reach
        self._seen: set[int] = set()
        self._reached: list[Reached] = []
        self._by_name: list[_ByName] = []
        # What the code does with the values of its globals, by id.
        self._uses: dict[int, set[Use]] = {}
        self.code: list[types.CodeType] = []
        self._results: list[Reached] = []
        self._word_count: int | None = None
        self._follow(place, value, 0, Use.READS, directly=True)

    def results(self) -> list[Reached]:
        """They grow with the words, which code that runs later may add to."""
        while self._word_count != len(self._reach.words):
            self._word_count = len(self._reach.words)
            for found in self._by_name:  # This list grows too.
                self._follow_named(found)
            self._results = list(self._collect())
        return self._results

    def _collect(self) -> Iterator[Reached]:
        for found in self._reached:
            only_stored_to = self._uses.get(id(found.holder)) == {Use.STORES}
            is_log = only_stored_to and isinstance(found.holder, dict) and found.use is Use.READS
            yield replace(found, use=Use.STORES) if is_log else found
        for own in self._by_name:
            if not own.is_code:
                yield Reached(own.place, own.holder, None, own.use, frozenset(own.waiting))
            elif own.named:
                yield Reached(own.place, own.holder, tuple(own.named), own.use)

    def _follow_named(self, found: _ByName) -> None:
        reach = self._reach
        takes_all = reach.is_indirect and not found.is_code and found.use is Use.READS
        for key in [k for k in found.waiting if takes_all or k in reach.words or k in _IMPLICIT]:
            found.named.append(key)
            self._follow_entry(found.place, key, found.waiting.pop(key), found.depth, found.use)

    def _follow_entry(self, place: Place, key: Any, value: Any, depth: int, use: Use) -> None:
        for keys, part in places.children(key, value):
            self._follow(Place(place.root, (*place.keys, *keys)), part, depth + 1, use)

    def _follow_all(self, values: Iterable[Any], found_at: Place, depth: int) -> None:
        """For values that no path of keys leads to."""
        for value in values:
            self._follow(Place(Outside(value, found_at.name)), value, depth + 1, Use.READS)

    def _follow(
        self, place: Place, value: Any, depth: int, use: Use, *, directly: bool = False
    ) -> None:
        is_known = id(value) in self._seen or id(value) in self._reach.modules
        if type(value) in places.PLAIN or is_known or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if hasattr(type(value), "__next__") and not _is_users_iterator(value):
            self._reach.iterators[id(value)] = place
        if isinstance(value, tuple):
            self._follow_entry(place, ALL, value, depth, use)
        elif places.is_holder(value) or places.is_shared_object(value):
            self._holder(place, value, depth, use)
        elif isinstance(value, types.FunctionType):
            self._function(value, depth, directly=directly)
        elif isinstance(value, types.MethodType):
            self._follow(place, value.__func__, depth, use, directly=directly)
            self._follow_all([value.__self__], place, depth)
        elif isinstance(value, types.BuiltinMethodType):  # Such as `losses.append`.
            self._follow_all([value.__self__], place, depth)
        elif isinstance(value, functools.partial):
            self._follow(Place(Outside(value.func)), value.func, depth, use, directly=directly)
            self._follow_all([value.args, value.keywords], place, depth)
        elif isinstance(value, staticmethod | classmethod):
            self._follow(place, value.__func__, depth, use)
        elif isinstance(value, property):
            self._follow(place, value.fget, depth, use, directly=True)
        elif isinstance(value, type):
            self._class(value, depth)
        elif isinstance(value, types.ModuleType):
            if is_users_module(value, value.__name__):
                self._code(Place(Outside(vars(value), value.__name__)), vars(value), depth)
        elif isinstance(value, nn.Module) and not is_scripted(value) and self._reach.sandbox:
            self._foreign_module(place, value, depth)

    def _holder(self, place: Place, holder: Any, depth: int, use: Use) -> None:
        if places.is_global_generator(holder):
            return
        kind: Any = type(holder)
        if not places.is_holder(holder):
            use = Use.OBSERVES
        look = Look.at(place, holder) if use is Use.OBSERVES else self._reach.look(place, holder)
        is_container = isinstance(holder, (dict, *places.SEQUENCES, *places.SEALED))
        is_bag = kind.__name__ in ("Namespace", "SimpleNamespace") or is_users_class(kind)
        is_by_name = (is_bag and place.root != ARGUMENTS) or use is Use.OBSERVES
        if is_by_name and not is_container and not hasattr(kind, "__getattr__"):
            entries = dict(look.entries)
            self._by_name.append(_ByName(look.place, holder, entries, depth, use, False, []))
        else:
            self._reached.append(Reached(look.place, holder, None, use))
            for key, value in look.entries.items() if places.is_small(look.entries) else ():
                self._follow_entry(look.place, key, value, depth, use)
        self._class(kind, depth, with_properties=use is Use.OBSERVES)

    def _code(self, place: Place, holder: Any, depth: int, keep: type = object) -> None:
        """A class, a file's globals or a function's attributes."""
        table = holder if isinstance(holder, dict) else vars(holder)
        waiting = {
            key: value
            for key, value in table.items()
            if isinstance(value, keep) and (not key.startswith(("__", "_abc_")) or key in _IMPLICIT)
        }
        self._by_name.append(_ByName(place, holder, waiting, depth, Use.READS, True, []))

    def _class(self, kind: Any, depth: int, *, with_properties: bool = False) -> None:
        """The user's classes among its bases. `with_properties`, those of a package's too."""
        for base in kind.__mro__[:-1]:
            is_users = is_users_class(base)
            if (is_users or with_properties) and id(base.__mro__) not in self._seen:
                self._seen.add(id(base.__mro__))
                place = Place(Outside(base, base.__name__))
                self._code(place, base, depth, object if is_users else property)

    def _function(self, function: types.FunctionType, depth: int, *, directly: bool) -> None:
        code = function.__code__
        is_users = is_users_file(code.co_filename)
        inner = vars(function).get("__wrapped__")
        self._follow(Place(Outside(inner)), inner, depth, Use.READS, directly=directly)
        if not (is_users or (directly and is_models_file(code.co_filename))):
            return
        named = mentions(code)
        self._reach.words |= named.words
        if "next" in named.globals:
            self._reach.files_with_next[id(function.__globals__)] = function.__globals__
        for place, holder, key, name in _variables(function):
            value = places.entry(holder, key)
            use = named.uses.get(name, Use.READS)
            if use is Use.APPENDS and isinstance(value, places.SEQUENCES):
                self._reached.append(Reached(place.child(key), value, (ALL,), use))
            elif is_users or isinstance(value, (*places.PLAIN, dict, list, types.FunctionType)):
                self._uses.setdefault(id(value), set()).add(use)
                self._reached.append(Reached(place, holder, (key,)))
                if id(value) in self._reach.modules:
                    self._reached.append(Reached(place.child(key), value, ()))
                self._follow(place.child(key), value, depth + 1, Use.READS)
        if is_users:
            self._users_function(function, depth)

    def _users_function(self, function: types.FunctionType, depth: int) -> None:
        code = function.__code__
        named = mentions(code)
        own = Place(Outside(function, code.co_name))
        self.code.append(code)
        self._reach.functions[id(function)] = function
        self._reach.is_indirect |= named.reads_indirectly
        self._follow_all([function.__defaults__, function.__kwdefaults__], own, depth)
        self._follow_all((sys.modules.get(name) for name in named.imports), own, depth)
        if vars(function):
            self._code(own, function, depth)
        if not named.names.isdisjoint(("environ", "getenv")):
            environment: Any = os.environ
            keys = tuple(environment.encodekey(word) for word in named.words if word.isidentifier())
            place = Place(Outside(environment._data, "os.environ"))
            self._reached.append(Reached(place, environment._data, keys, Use.OBSERVES))

    def _foreign_module(self, place: Place, module: nn.Module, depth: int) -> None:
        """A loss, or a module that the model uses and does not own."""
        assert self._reach.sandbox
        self._reach.sandbox.adopt(module)
        keys = [key for key in vars(module) if key not in TORCHS_OWN or key == "training"]
        self._reached.append(Reached(place, module, tuple(keys)))
        for key in (*keys, *internals.REGISTRIES):
            self._follow_entry(place, key, vars(module)[key], depth, Use.READS)
        self._reach.words.add("forward")
        self._class(type(module), depth)
        for table in hook_tables(module):
            self._follow_all(table.values(), place, depth)


def _is_users_iterator(value: Any) -> bool:
    """Its position is an attribute, which is state like any other."""
    kind: Any = type(value)
    return places.is_holder(value) and is_users_class(kind)


def _variables(function: types.FunctionType) -> Iterator[tuple[Place, Any, str, str]]:
    """Each global and closure variable that it names: its holder's place, holder, key and name."""
    names = function.__globals__
    code = function.__code__
    for name in mentions(code).globals:
        if (name in names or name not in vars(builtins)) and name not in _REPLACED_BUILTINS:
            yield Place(Outside(names)), names, name, name
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Place(Outside(cell, name)), cell, "cell_contents", name
