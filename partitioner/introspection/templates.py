"""Nested arguments and results, with holes where the values go that change from call to call."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals, places
from partitioner.introspection.places import Place, Roots

Path = tuple[str, ...]

_ATOMS = places.ATOMS + places.SEALED


class OtherPath(PartitionerError):
    """The model would not take the recorded path in this call, so it has to be traced again.

    If values decided that, `found` has them, by the name of the action that read each.
    """

    def __init__(self, message: str, found: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.found = found or {}


@dataclass
class Scope:
    """What holes are filled from: a module's tree, tensors and shapes by slot, and `roots`."""

    owner: nn.Module
    tensors: dict[int, torch.Tensor]
    shapes: dict[int, tuple[int, ...]]
    device: torch.device | None = None
    dtypes: dict[torch.dtype, torch.dtype] = field(default_factory=dict)
    roots: Roots = field(default_factory=dict)

    def module(self, path: Path) -> Any:
        """The submodule at `path`."""
        module: Any = self.owner
        for name in path:
            module = internals.children(module)[name]
        return module


class Hole:
    """A part of a template that is looked up or computed at each call."""

    def fill(self, scope: Scope) -> Any:
        """Its value in this call."""
        raise NotImplementedError

    def parts(self) -> tuple[Any, ...]:
        """The templates within it."""
        return ()


@dataclass(frozen=True)
class Slot(Hole):
    """An input, or a tensor that an earlier action made."""

    index: int

    def fill(self, scope: Scope) -> torch.Tensor:
        return scope.tensors[self.index]


@dataclass(frozen=True)
class ModuleTensor(Hole):
    """A parameter or a buffer."""

    path: Path

    def fill(self, scope: Scope) -> Any:
        module = scope.module(self.path[:-1])
        name = self.path[-1]
        return (
            internals.parameters(module)[name]
            if name in internals.parameters(module)
            else internals.buffers(module)[name]
        )


@dataclass(frozen=True)
class Submodule(Hole):
    """A module that is called whole."""

    path: Path

    def fill(self, scope: Scope) -> Any:
        return scope.module(self.path)


@dataclass(frozen=True)
class Existing(Hole):
    """An object that is there before the call, such as a cache that the caller passes in."""

    place: Place

    def fill(self, scope: Scope) -> Any:
        return self.place.get(scope.roots)


@dataclass(frozen=True)
class TheLoss(Hole):
    """The loss that was traced, or a copy of it where the scope has one."""

    traced: Callable[..., torch.Tensor]

    def fill(self, scope: Scope) -> Any:
        return scope.roots.get(places.LOSS, self.traced)


class Device(Hole):
    """A device that the model read from a tensor: wherever this half now is."""

    def fill(self, scope: Scope) -> torch.device | None:
        return scope.device


@dataclass(frozen=True)
class FloatType(Hole):
    """A dtype that the model read from a tensor. `doubt` is its place if it may be a literal."""

    traced: torch.dtype
    doubt: str | None

    def fill(self, scope: Scope) -> torch.dtype:
        dtype = scope.dtypes.get(self.traced, self.traced)
        if dtype != self.traced and self.doubt:
            raise PartitionerError(
                f"The model was split as {self.traced} and now is {dtype}, and the dtype used at "
                f"{self.doubt} may or may not follow. Convert the model first, then split it."
            )
        return dtype


@dataclass(frozen=True)
class Nest(Hole):
    """A container. `build` makes it from the list of its filled `items`."""

    build: Callable[[list[Any]], Any]
    items: tuple[Any, ...]

    def fill(self, scope: Scope) -> Any:
        return self.build([i.fill(scope) if isinstance(i, Hole) else i for i in self.items])

    def parts(self) -> tuple[Any, ...]:
        return self.items


def fill(template: Any, scope: Scope) -> Any:
    """The value of `template` in this call."""
    return template.fill(scope) if isinstance(template, Hole) else template


def holes(template: Any) -> Iterator[Hole]:
    """Every hole in `template`, at any depth."""
    if isinstance(template, Hole):
        yield template
        for part in template.parts():
            yield from holes(part)


def make_template(
    value: Any, convert: Callable[[Any], Any], existing: Mapping[int, Place] | None = None
) -> Any:
    """`value` with `convert` applied to each leaf.

    Lists and dicts are always built anew, in case the callee changes them. Other objects are
    taken apart as `copy` would, but only if they hold a tensor or a hole.

    With `existing`, the value outlives the call. The objects with those ids are then looked up at
    their places, and every other one is built anew, so that no two calls share it.
    """
    return _Converter(convert, existing).template(value)[0]


class _Converter:
    def __init__(self, convert: Callable[[Any], Any], existing: Mapping[int, Place] | None) -> None:
        self._convert = convert
        self._existing = existing
        # The objects that are being taken apart, each with the marker for a part that points back.
        self._open: dict[int, _Cycle | None] = {}

    def template(self, value: Any) -> tuple[Any, bool]:
        """The template, and whether it differs from call to call."""
        key = id(value)
        if self._existing and key in self._existing:
            return Existing(self._existing[key]), True
        if key in self._open:
            marker = self._open[key] = self._open[key] or _Cycle()
            return marker, True
        if issubclass(type(value), _ATOMS) or (opened := _open(value)) is None:
            leaf = self._convert(value)
            return leaf, leaf is not value or isinstance(leaf, torch.Tensor)
        build, parts = opened
        self._open[key] = None
        converted = [self.template(part) for part in parts]
        if cycle := self._open.pop(key):
            build = functools.partial(cycle.close, build)
        varies = any(varies for _, varies in converted)
        varies |= self._existing is not None and places.is_holder(value)
        if varies or type(value) in (list, dict):
            return Nest(build, tuple(item for item, _ in converted)), varies
        return value, False


class _Cycle:
    """Stands, inside an object that is being built, for that very object."""

    def close(self, build: Callable[[list[Any]], Any], items: list[Any]) -> Any:
        built = build(items)
        for _, holder in list(places.walk(Place(""), built)):
            for key, part in places.entries(holder).items() if places.is_holder(holder) else ():
                if part is self:
                    places.put(holder, key, built)
                elif type(part) is tuple and any(item is self for item in part):
                    places.put(holder, key, tuple(built if p is self else p for p in part))
        return built


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of `value` with `convert` applied to each leaf."""
    return fill(make_template(value, convert), _NO_SCOPE)


def leaves(value: Any) -> list[Any]:
    """All that `value` holds, in a fixed order."""
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    make_template(value, note)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among the leaves."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _open(value: Any) -> tuple[Callable[[list[Any]], Any], list[Any]] | None:
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return kind, list(value)
    if kind is dict:
        return _build_dict, [part for pair in value.items() for part in pair]
    if kind is slice:
        return _build_slice, [value.start, value.stop, value.step]
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(recipe, str):
        return None
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    return _build_object, [make, arguments, state, items and list(items), pairs and list(pairs)]


def _build_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _build_slice(items: list[Any]) -> slice:
    return slice(*items)


def _build_object(recipe: list[Any]) -> Any:
    return copy._reconstruct(None, None, *recipe)  # type: ignore[attr-defined]


_NO_SCOPE = Scope(nn.Module(), {}, {})
