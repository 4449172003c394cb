"""Python values that a model reads and changes, named by where they are kept.

A *holder* is anything that can be changed in place: a dict, a list, an object, a class or a
closure's cell. Its *entries* are what it holds, by key. A list, a set, an array and a generator of
random numbers have the one entry `ALL`. A *place* is a path of keys from a root, so the same place
can be found in the next call's arguments, or in a server's copy of the model:

    Place(MODEL, (CHILDREN, "decoder", "cache", "keys"))  # model.decoder.cache["keys"]
"""

import argparse
import configparser
import contextvars
import copy
import enum
import functools
import io
import pickle
import queue
import random
import socket
import sys
import threading
import types
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.introspection import internals

MODEL = "model"
LOSS = "loss"
ARGUMENTS = "arguments"
ALL = "[:]"
# The objects that places start from, by the three names above.
Roots = Mapping[str, Any]

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
ATOMS = (
    *(*PLAIN, range, type(...), enum.Enum, type, np.generic, nn.Module),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType),
    *(staticmethod, classmethod),
    *(torch.Tensor, torch.SymInt, torch.SymFloat, torch.UntypedStorage, torch.ScriptObject),
)
GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)
# Holders whose entry is a pickled or copied state, and holds no other values.
SEALED = (np.ndarray, *GENERATORS)
BOUND_METHODS = (types.BuiltinMethodType, types.MethodType)
SEQUENCES = (list, deque, set)
# The standard library's other objects, such as loggers, files and queues, belong to other threads.
_STANDARD_HOLDERS = (
    *(types.SimpleNamespace, argparse.Namespace, UserDict, configparser.RawConfigParser),
    *(threading.local, contextvars.ContextVar),
)
# So does an object that holds one of these, as a progress bar or a writer of logs does.
_RESOURCES = (
    *(io.IOBase, socket.socket, queue.Queue, threading.Thread, threading.Event),
    *(type(threading.Lock()), type(threading.RLock())),
)
_DEEPEST = 8
# What a longer container holds, such as a data set's rows, is not looked into.
_MOST_CHILDREN = 10_000


class _Absence(enum.Enum):
    MISSING = "missing"

    def __repr__(self) -> str:
        return "not set"


MISSING = _Absence.MISSING


class Outside:
    """A root that is no part of the model, such as a file's globals. A copy refers to it too."""

    def __init__(self, holder: Any, label: str = "") -> None:
        self.holder = holder
        self.label = label

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outside) and other.holder is self.holder

    def __hash__(self) -> int:
        return id(self.holder)

    def __deepcopy__(self, _: Any) -> "Outside":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other globals."""
        return Outside, ({}, self.label)


@dataclass(frozen=True)
class Place:
    """Where a value is kept."""

    root: str | Outside
    keys: tuple[Any, ...] = ()

    @staticmethod
    def of_module(path: Iterable[str], root: str = MODEL) -> "Place":
        """That of the submodule with these names."""
        return Place(root, tuple(key for name in path for key in (internals.CHILDREN, name)))

    @property
    def name(self) -> str:
        """Such as `decoder.cache.keys`."""
        start = self.root.label if isinstance(self.root, Outside) else ""
        if self.root == LOSS:
            start = LOSS
        keys = (str(k) for k in self.keys if k not in (*internals.REGISTRIES, ALL, "cell_contents"))
        return ".".join(filter(None, (start, *keys))) or "the model"

    def child(self, key: Any) -> "Place":
        """The place of an entry of the holder here."""
        return Place(self.root, (*self.keys, key))

    def lies_below(self, others: "Container[Place]") -> bool:
        """Whether the way here leads through the value at one of the `others`."""
        starts = (self.keys[:length] for length in range(len(self.keys)))
        above = (Place(self.root, keys) for own in starts for keys in (own, (*own, ALL)))
        return any(place in others and place != self for place in above)

    def holder(self, roots: Roots) -> Any:
        """What holds the value, or `MISSING`."""
        return Place(self.root, self.keys[:-1]).get(roots)

    def get(self, roots: Roots) -> Any:
        """The value, or `MISSING`."""
        root = self.root
        start = root.holder if isinstance(root, Outside) else roots.get(root, MISSING)
        return functools.reduce(entry, self.keys, start)

    def put(self, roots: Roots, value: Any) -> None:
        """Replace the value."""
        put(self.holder(roots), self.keys[-1], value)


def unsaved_buffers(place: Place, roots: Roots) -> set[str]:
    """For a buffer's place: its module's own set of those that the `state_dict` leaves out."""
    if place.keys[-2:-1] != (internals.BUFFERS,):
        return set()
    found = Place(place.root, (*place.keys[:-2], internals.UNSAVED_BUFFERS)).get(roots)
    return set() if found is MISSING else found


def is_holder(value: Any) -> bool:
    """Whether `value` is data that can be changed in place. Modules and code are not."""
    kind: Any = type(value)
    if issubclass(kind, (dict, *SEQUENCES, *SEALED)):
        return True
    parts = getattr(value, "__dict__", {}).values() if _is_data_class(kind) else None
    return parts is not None and not any(_is_resource(type(part)) for part in parts)  # type: ignore[arg-type]


def is_shared_object(value: Any) -> bool:
    """Whether `value` would be a holder, but that it holds a file, a lock or a thread.

    An optimizer counts too: it belongs to the training loop, and a model only looks at it.
    """
    kind: Any = type(value)
    if issubclass(kind, torch.optim.Optimizer):
        return True
    return _is_data_class(kind) and not is_holder(value)


def is_global_generator(value: Any) -> bool:
    """Whether it is what `random.random` or `numpy.random.random` draws from."""
    draws: Any = (random.random, np.random.random)
    return any(value is getattr(draw, "__self__", None) for draw in draws)


def is_small(held: Sized) -> bool:
    """Whether what a container holds is looked into."""
    return len(held) <= _MOST_CHILDREN


@functools.lru_cache(maxsize=4096)
def _is_resource(kind: type) -> bool:
    return issubclass(kind, _RESOURCES)


@functools.lru_cache(maxsize=4096)
def _is_data_class(kind: Any) -> bool:
    if issubclass(kind, _STANDARD_HOLDERS):
        return True
    if issubclass(kind, (*ATOMS, tuple, torch.optim.Optimizer)):
        return False
    home = str(kind.__module__).partition(".")[0]
    # A class made by `type(...)` in a function with no `__name__` claims to be built in.
    is_standard = home in sys.stdlib_module_names and home != "builtins"
    if is_standard or home == "partitioner":
        return False
    return kind.__dictoffset__ != 0 or bool(_slots(kind))


@functools.lru_cache(maxsize=4096)
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__[:-1] for item in vars(base).items())
    has_slots = hasattr(kind, "__slots__")
    return [n for n, member in members if has_slots and type(member) is types.MemberDescriptorType]


def table_of(holder: Any) -> dict[Any, Any] | None:
    """The dict in which a holder keeps all of its entries, if it has one."""
    kind: Any = type(holder)
    if issubclass(kind, dict):
        return holder  # type: ignore[no-any-return]
    if issubclass(kind, threading.local):
        table: dict[Any, Any] = vars(holder)
        return table
    return object.__getattribute__(holder, "__dict__") if _keeps_all_in_a_dict(kind) else None


@functools.lru_cache(maxsize=4096)
def _keeps_all_in_a_dict(kind: Any) -> bool:
    is_other = issubclass(kind, (type, tuple, *SEQUENCES, *SEALED))
    return kind.__dictoffset__ != 0 and not is_other and not _slots(kind)


def entries(holder: Any) -> dict[Any, Any]:
    """All that a holder has now."""
    if (table := table_of(holder)) is not None:
        if type(table) is dict:
            return table.copy()
        # A class derived from dict may give other things than it holds.
        keys = OrderedDict.__iter__(table) if isinstance(table, OrderedDict) else dict.keys(table)
        return {key: dict.__getitem__(table, key) for key in keys}
    if isinstance(holder, (*SEQUENCES, *SEALED, contextvars.ContextVar)):
        return {ALL: entry(holder, ALL)}
    kind: Any = type(holder)
    names = [*_slots(kind), *getattr(holder, "__dict__", ())]
    return {key: value for key in names if (value := entry(holder, key)) is not MISSING}


def put_in_order(table: dict[Any, Any], keys: Iterable[Any]) -> None:
    """Move each of the keys to the end of a dict in turn."""
    for key in keys:
        if isinstance(table, OrderedDict):
            OrderedDict.move_to_end(table, key)
        else:
            dict.__setitem__(table, key, dict.pop(table, key))


def entry(holder: Any, key: Any) -> Any:
    """One entry of a holder or of a tuple, or `MISSING`. No code of the user's runs."""
    if (table := table_of(holder)) is not None:
        return dict.get(table, key, MISSING)
    if isinstance(holder, type):
        return vars(holder).get(key, MISSING)
    if isinstance(holder, (tuple, *SEQUENCES)):
        items = tuple(holder)
        if key == ALL:
            return items
        return items[key] if type(key) is int and 0 <= key < len(items) else MISSING
    if isinstance(holder, SEALED):
        return _sealed_state(holder)
    if isinstance(holder, contextvars.ContextVar):
        return (holder.get(MISSING),) if key == ALL else holder.get(MISSING)
    try:
        return object.__getattribute__(holder, key)
    except (AttributeError, TypeError, ValueError):  # The last is an empty cell's.
        return MISSING


def put(holder: Any, key: Any, value: Any) -> None:
    """Set an entry, or remove it with `MISSING`."""
    if isinstance(holder, SEQUENCES):
        holder.clear()
        holder.update(value) if isinstance(holder, set) else holder.extend(value)
    elif isinstance(holder, SEALED):
        _unseal(holder, value)
    elif isinstance(holder, contextvars.ContextVar):
        if value[0] is not MISSING:
            holder.set(value[0])
    elif (table := table_of(holder)) is not None:
        if value is not MISSING:
            table[key] = value
        elif key in table:
            del table[key]
    else:
        kind = type if isinstance(holder, type) else object
        if value is MISSING:
            kind.__delattr__(holder, key)
        else:
            kind.__setattr__(holder, key, value)


def _sealed_state(holder: Any) -> bytes:
    if isinstance(holder, np.ndarray):
        return holder.tobytes()
    if isinstance(holder, torch.Generator):
        return bytes(holder.get_state().tolist())
    if isinstance(holder, np.random.Generator):
        return pickle.dumps(holder.bit_generator.state)
    is_pythons = isinstance(holder, random.Random)
    return pickle.dumps(holder.getstate() if is_pythons else holder.get_state())


def _unseal(holder: Any, state: bytes) -> None:
    """`state` was made by `_sealed_state` in this process. It never comes from a message."""
    if isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(state, holder.dtype).reshape(holder.shape)
    elif isinstance(holder, torch.Generator):
        holder.set_state(torch.tensor(list(state), dtype=torch.uint8))
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = pickle.loads(state)
    elif isinstance(holder, random.Random):
        holder.setstate(pickle.loads(state))
    else:
        holder.set_state(pickle.loads(state))


def same(one: Any, other: Any) -> bool:
    """Whether two entries are one object, or equal values that cannot be changed."""
    if one is other:
        return True
    if type(one) in BOUND_METHODS and type(other) in BOUND_METHODS:
        return one.__self__ is other.__self__ and one.__name__ == other.__name__
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(same, one, other))
    is_value = issubclass(type(one), (*PLAIN, range, slice, frozenset, np.generic))
    return is_value and bool(one == other or (one != one and other != other))


def children(key: Any, value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """What an entry holds, with tuples taken apart, each with its keys from the holder."""
    start = () if key == ALL else (key,)
    if not isinstance(value, tuple):
        yield start, value
    elif is_small(value):
        for index, part in enumerate(value):
            yield from (((*start, *keys), leaf) for keys, leaf in children(index, part))


def walk(place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
    """`value` and all that can be reached from it through holders and tuples, each once."""
    seen: set[int] = set()
    pending = deque((Place(place.root, (*place.keys, *k)), v, 0) for k, v in children(ALL, value))
    while pending:
        place, value, depth = pending.popleft()
        if type(value) in PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        yield place, value
        if is_holder(value) and depth < _DEEPEST:
            held = entries(value)
            for item in held.items() if is_small(held) else ():
                pending += (
                    (Place(place.root, (*place.keys, *keys)), part, depth + 1)
                    for keys, part in children(*item)
                    if type(part) not in PLAIN
                )


def detached_copy(value: Any) -> Any:
    """A copy that shares no holder and no tensor with `value`, and is part of no autograd graph."""
    return rebuild(value, lambda leaf: leaf.detach().clone() if torch.is_tensor(leaf) else leaf)


def rebuild(value: Any, convert: Callable[[Any], Any], copies: dict[int, Any] | None = None) -> Any:
    """A copy that shares no holder with `value`, with `convert` applied to all else."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple):
        parts = [rebuild(part, convert, copies) for part in value]
        if all(map(same, parts, value)):
            return value
        is_named = hasattr(value, "_fields")
        return tuple.__new__(type(value), parts) if is_named else type(value)(parts)
    if isinstance(value, np.ndarray):
        return value.copy()
    if not is_holder(value) or isinstance(value, SEALED):
        return convert(value)
    try:
        twin = copies[id(value)] = copy.copy(value)
    except TypeError:  # It is an extension's object, which is taken as it is.
        return value
    for key, part in entries(twin).items():
        put(twin, key, rebuild(part, convert, copies))
    return twin
