"""Python values as JSON trees, for settings and state that cross. Nothing in a tree is run.

A tree is None, a bool, an integer, or a list that starts with a tag, as `["float", "0.5"]`. A
class, a function or a client's text is written as a digest. The reader looks that up among the
values that it knows already, so a client can neither have a server import anything nor hand it a
path, and its own text stays private.
"""

import base64
import enum
import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.units import format_dtype
from partitioner.introspection import places
from partitioner.introspection.places import ARGUMENTS, LOSS, MISSING, MODEL, Place, Roots
from partitioner.runtime.protocol import Address

Tree = Any
Vocabulary = dict[str, Any]
# numpy's letters for bools, integers, floats and complex numbers.
_NUMBER_KINDS = "biufc"
_ALWAYS_KNOWN = (tuple, dict, OrderedDict, torch.Size, SimpleNamespace)


class Unsendable(PartitionerError):
    """A value or a place that the other side could not make sense of."""


class Writer:
    """`tensor` gives the tree of a tensor. Text is written out only if it is `plain_text`.

    Of objects that have no contents to write, such as functions, only the `familiar` can be named,
    by id; None is all. With `names_data`, so are bytes and arrays, which then stay private.
    Whatever is named is noted in `vocabulary`.
    """

    def __init__(
        self,
        tensor: Callable[[torch.Tensor], Tree],
        *,
        plain_text: bool = False,
        familiar: Collection[int] | None = (),
        names_data: bool = False,
    ) -> None:
        self._tensor = tensor
        self._plain_text = plain_text
        self._familiar = familiar
        self._names_data = names_data
        self._numbers: dict[int, int] = {}
        self.vocabulary: Vocabulary = {}

    def tree(self, value: Any) -> Tree:
        """The tree of a value."""
        if value is None or type(value) in (bool, int):
            return value
        if type(value) is float:
            return ["float", repr(value)]
        if type(value) is str and self._plain_text:
            return ["text", value]
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if value is MISSING:
            return ["missing"]
        if isinstance(value, torch.dtype):
            return ["dtype", format_dtype(value)]
        if isinstance(value, torch.device):
            return ["device"]
        if self._names_data and isinstance(value, bytes | np.ndarray | np.generic):
            return ["known", self._name(value)]
        if type(value) is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMBER_KINDS:
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return [kind, value.dtype.str, list(value.shape), self.tree(value.tobytes())]
        if isinstance(value, tuple):
            return ["tuple", self._name(type(value)), [self.tree(part) for part in value]]
        if places.is_holder(value) and not isinstance(value, places.SEALED):
            return self._holder(value)
        return ["known", self._name(value)]

    def _holder(self, value: Any) -> Tree:
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        self._numbers[id(value)] = len(self._numbers)
        if type(value) in (list, set):
            return [type(value).__name__, [self.tree(part) for part in value]]
        if type(value) is deque:
            return ["deque", [self.tree(part) for part in value], value.maxlen]
        if isinstance(value, places.SEQUENCES):
            raise Unsendable(f"a {type(value).__name__} cannot cross")
        pairs = [[self._key(key), self.tree(part)] for key, part in places.entries(value).items()]
        return ["object", self._name(type(value)), pairs]

    def _key(self, key: Any) -> Tree:
        return ["text", key] if type(key) is str else self.tree(key)

    def _name(self, value: Any) -> str:
        if isinstance(value, type):
            text = value.__qualname__
        elif isinstance(value, np.ndarray | np.generic):
            text = repr((value.shape, str(value.dtype), value.tobytes()))
        elif isinstance(value, str | bytes | complex | range | enum.Enum):
            text = repr(value)
        elif self._familiar is None or id(value) in self._familiar:
            text = getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"
        else:
            raise Unsendable(f"a {type(value).__name__} cannot cross")
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        self.vocabulary[digest] = value
        return digest


def vocabulary_of(*values: Any) -> Vocabulary:
    """All that trees of these values would name."""
    found: Vocabulary = {}
    for value in (*_ALWAYS_KNOWN, *values):
        writer = Writer(lambda _: None, familiar=None, names_data=True)
        try:
            writer.tree(value)
        except Unsendable:
            continue
        found |= writer.vocabulary
    return found


class Reader:
    """`tensor` makes a tensor of its tree. Any device that a tree mentions is `device` here."""

    def __init__(
        self, tensor: Callable[[Tree], torch.Tensor], vocabulary: Vocabulary, device: torch.device
    ) -> None:
        self._tensor = tensor
        self._vocabulary = vocabulary
        self._device = device
        self._holders: list[Any] = []

    def value(self, tree: Tree) -> Any:
        """The value of a tree."""
        match tree:
            case None | bool() | int():
                return tree
            case ["float", str(text)]:
                return float(text)
            case ["text", str(text)]:
                return text
            case ["missing"]:
                return MISSING
            case ["dtype", str(name)]:
                return dtype_named(name)
            case ["device"]:
                return self._device
            case ["bytes", str(text)]:
                return base64.b64decode(text)
            case ["array" | "scalar" as kind, str(code), list(shape), data]:
                if np.dtype(code).kind not in _NUMBER_KINDS:
                    raise Unsendable("An array must hold numbers.")
                array = np.frombuffer(self.value(data), code).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case ["known", str(name)]:
                return self._known(name)
            case ["again", int(number)]:
                return self._holders[number]
            case ["tuple", str(name), list(parts)]:
                kind = self._known(name)
                items = [self.value(part) for part in parts]
                return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
            case ["list", list(parts)]:
                return self._filled([], parts)
            case ["set", list(parts)]:
                self._holders.append(members := set[Any]())
                members.update(self.value(part) for part in parts)
                return members
            case ["deque", list(parts), length]:
                return self._filled(deque(maxlen=length), parts)
            case ["object", str(name), list(pairs)]:
                kind = self._known(name)
                self._holders.append(holder := kind.__new__(kind))
                for key, part in pairs:
                    places.put(holder, self.value(key), self.value(part))
                return holder
        return self._tensor(tree)

    def _filled(self, holder: Any, parts: list[Tree]) -> Any:
        self._holders.append(holder)
        holder.extend(self.value(part) for part in parts)
        return holder

    def _known(self, name: str) -> Any:
        if name not in self._vocabulary:
            raise Unsendable(
                "It was sent a text or an object of a kind that its own example does not have."
            )
        return self._vocabulary[name]


def holds_text(tree: Tree) -> bool:
    """Whether a tree has text written out as a value, and not as a key."""
    match tree:
        case ["text", _]:
            return True
        case ["object", _, list(pairs)]:
            return any(holds_text(part) for _, part in pairs)
        case ["tuple", _, list(parts)] | ["list" | "set", list(parts)] | ["deque", list(parts), _]:
            return any(map(holds_text, parts))
    return False


def dtype_named(name: str) -> torch.dtype:
    """Such as `torch.float32` for `float32`."""
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise PartitionerError(f"There is no dtype {name!r}.")
    return dtype


def has_address(place: Place) -> bool:
    """Whether the other side can find the place."""
    return isinstance(place.root, str) and all(type(key) in (str, int) for key in place.keys)


def address_of(place: Place) -> Address:
    """A place as it crosses."""
    if not (isinstance(place.root, str) and has_address(place)):
        raise Unsendable("it is no part of the model, so each process has its own")
    return place.root, place.keys


def place_at(address: Address, roots: Roots) -> Place:
    """The place, if the way to it leads through nothing but the roots' own modules and data."""
    root, keys = address
    on_the_way = (Place(root, keys[:length]).get(roots) for length in range(len(keys)))
    is_own = all(isinstance(v, nn.Module | tuple) or places.is_holder(v) for v in on_the_way)
    is_generator = isinstance(Place(root, keys).holder(roots), places.GENERATORS)
    if root not in (MODEL, LOSS, ARGUMENTS) or not keys or not is_own or is_generator:
        raise PartitionerError(f"Its model has no {Place(root, keys).name}.")
    return Place(root, keys)
