"""Where the samples are in a call's nested arguments and in its output.

A layout has an entry for each tensor, and for each list that has one item a sample:

    ("arguments", "x")        Along(0)      images
    ("arguments", "hidden")   Along(1)      an LSTM's state
    ("arguments", "causal")   WHOLE         a mask that all samples share
    ("labels",)               ITEMS         a list of boxes

A *call* here is a dict with those two keys. Its arguments go by name, however they were passed.
"""

import copy
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from partitioner.core.errors import PartitionerError
from partitioner.core.units import format_shape
from partitioner.introspection import places
from partitioner.introspection.places import ARGUMENTS
from partitioner.introspection.templates import tensors_in

Path = tuple[Any, ...]
_ARRAYS = (Tensor, np.ndarray)


class Along(NamedTuple):
    """The samples follow each other on `axis`. If `flattened`, each has several rows there."""

    axis: int
    flattened: bool = False


class Other(enum.Enum):
    WHOLE = "whole"
    ITEMS = "items"


WHOLE = Other.WHOLE
ITEMS = Other.ITEMS
Layout = dict[Path, Along | Other]


def name_of(path: Path) -> str:
    """Such as `labels['boxes']`."""
    first, *keys = path[1:] if path[0] == ARGUMENTS and path[1:] else path
    return str(first) + "".join(f"[{key!r}]" for key in keys)


def at(value: Any, path: Path) -> Any:
    """The part of `value` that the path leads to."""
    for key in path:
        value = (_parts(value) or {})[key]
    return value


def possible_layouts(call: Any, size: int, axis: int) -> Iterator[Layout]:
    """The layouts that fit the shapes in a call of `size` samples, the likeliest first.

    Shapes leave doubt wherever another length equals the batch's. The first tensor is in no doubt:
    its samples are along `axis`.
    """
    choices = dict(_choices(call, (), size, axis))
    first = next((path for path, own in choices.items() if own[0] is not WHOLE), None)
    if first is None:
        return
    choices[first] = choices[first][:1]
    likeliest = {path: own[0] for path, own in choices.items()}
    doubtful = [path for path, own in choices.items() if len(own) > 1]
    for count in range(len(doubtful) + 1):
        for paths in itertools.combinations(doubtful, count):
            for others in itertools.product(*(choices[path][1:] for path in paths)):
                yield likeliest | dict(zip(paths, others, strict=True))


def _choices(
    value: Any, path: Path, size: int, axis: int
) -> Iterator[tuple[Path, list[Along | Other]]]:
    if isinstance(value, _ARRAYS):
        axes = [a for a, length in enumerate(value.shape) if length == size]
        usual = [a for a in dict.fromkeys((axis, 0)) if a in axes]
        own: list[Along | Other] = [*map(Along, usual), WHOLE]
        own += [Along(a) for a in axes if a not in usual]
        if axis == 0 and value.ndim and len(value) > size and len(value) % size == 0:
            own.append(Along(0, flattened=True))
        yield path, own
        return
    _refuse_if_opaque(value, path)
    inner = [
        choice
        for key, part in (_parts(value) or {}).items()
        for choice in _choices(part, (*path, key), size, axis)
    ]
    if isinstance(value, list | tuple) and len(value) == size:
        # Two views of a batch of two are a list of two as well.
        holds_batches = bool(inner) and all(own[0] is not WHOLE for _, own in inner)
        yield path, [WHOLE, ITEMS] if holds_batches or not inner else [ITEMS, WHOLE]
    yield from inner


def _refuse_if_opaque(value: Any, path: Path) -> None:
    """Only its own class knows how the tensors of a cache or a graph belong to the samples."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    is_open = is_record or isinstance(value, Mapping | list | tuple)
    if isinstance(value, PackedSequence) or (not is_open and tensors_in(value)):
        raise undividable(path, f"is a {type(value).__name__}. Pass plain tensors")


def undividable(path: Path, problem: str) -> PartitionerError:
    """The error for one part of a call."""
    return PartitionerError(
        f"The batch cannot be divided into micro-batches: {name_of(path)} {problem}."
    )


def count_samples(call: Any, layout: Layout) -> int:
    """The batch size of a call."""
    for path, where in layout.items():
        if where is WHOLE:
            continue
        try:
            value = at(call, path)
            return len(value) if isinstance(where, Other) else int(value.shape[where.axis])
        except (LookupError, AttributeError, TypeError):
            raise undividable(path, "is missing, or is not what it was in the example") from None
    raise AssertionError("A layout has samples.")


def take(call: Any, layout: Layout, size: int, samples: slice | list[int]) -> Any:
    """Some samples of a call that has `size`. A slice gives views."""

    def of(value: Any, path: Path) -> Any:
        where = layout.get(path)
        if isinstance(value, _ARRAYS):
            return _take_rows(value, path, where, size, samples)
        if where is ITEMS and isinstance(value, list | tuple):
            if len(value) != size:
                raise undividable(path, f"has {len(value)} entries for {size} samples")
            chosen = value[samples] if isinstance(samples, slice) else [value[k] for k in samples]
            return _with_parts(value, dict(enumerate(chosen)))
        if isinstance(value, places.PLAIN):
            return value
        _refuse_if_opaque(value, path)
        old = _parts(value) or {}
        new = {key: of(part, (*path, key)) for key, part in old.items()}
        return value if all(new[key] is old[key] for key in old) else _with_parts(value, new)

    return of(call, ())


def _take_rows(
    array: Any, path: Path, where: Along | Other | None, size: int, samples: slice | list[int]
) -> Any:
    if where is WHOLE or not array.ndim:
        return array
    if not isinstance(where, Along):
        raise undividable(path, "was no such tensor in the example. Give an example like this call")
    length = array.shape[where.axis] if where.axis < array.ndim else -1
    if length == 1 and size > 1:
        return array
    rows = length // size if where.flattened else 1
    if length != rows * size:
        shape = format_shape(array.shape)
        raise undividable(path, f"is {shape}, which has no {size} samples on axis {where.axis}")
    index: slice | list[int]
    if isinstance(samples, slice):
        index = slice(samples.start * rows, samples.stop * rows)
    else:
        index = [sample * rows + row for sample in samples for row in range(rows)]
    return array[(*[slice(None)] * where.axis, index)]


def output_layout(smaller: Any, larger: Any, sizes: tuple[int, int]) -> Layout:
    """From the outputs for two batch sizes. What does not grow with the batch has no entry."""
    layout: Layout = {}

    def grows(lengths: tuple[int, int]) -> bool:
        return lengths[0] != lengths[1] and lengths[0] * sizes[1] == lengths[1] * sizes[0]

    def compare(one: Any, other: Any, path: Path) -> None:
        if isinstance(one, _ARRAYS) and isinstance(other, _ARRAYS):
            lengths = list(zip(one.shape, other.shape, strict=False))
            axes = [axis for axis, (a, b) in enumerate(lengths) if a != b]
            if one.shape == other.shape:
                layout[path] = WHOLE
            elif len(axes) == 1 and grows(lengths[axes[0]]):
                layout[path] = Along(axes[0])
        elif type(one) is type(other) and (parts := _parts(one)) is not None:
            others = _parts(other) or {}
            if isinstance(one, list | tuple) and grows((len(one), len(other))):
                layout[path] = ITEMS
                return
            for key in filter(others.__contains__, parts):
                compare(parts[key], others[key], (*path, key))

    compare(smaller, larger, ("output",))
    return layout


class Unjoinable(PartitionerError):
    """The error for one part of the output."""

    def __init__(self, path: Path, problem: str) -> None:
        self.cause = f"{name_of(path)} {problem}"
        super().__init__(
            f"The micro-batches' outputs cannot be joined: {self.cause}. Run the batch whole, or "
            "leave that part out with outputs=."
        )


def join(outputs: Sequence[Any], layout: Layout, path: Path = ("output",)) -> Any:
    """The outputs of consecutive micro-batches as one."""
    first = outputs[0]
    where = layout.get(path)

    if any(type(output) is not type(first) for output in outputs):
        raise Unjoinable(path, "is of another type in each micro-batch")
    if isinstance(first, _ARRAYS) and isinstance(where, Along):
        concatenate: Callable[..., Any] = torch.cat if isinstance(first, Tensor) else np.concatenate
        try:
            return concatenate(list(outputs), where.axis)
        except (RuntimeError, ValueError, IndexError):
            shapes = ", ".join(format_shape(output.shape) for output in outputs)
            raise Unjoinable(path, f"has the shapes {shapes}") from None
    if isinstance(first, _ARRAYS):
        if where is not WHOLE or not all(_is_equal(first, output) for output in outputs[1:]):
            raise Unjoinable(path, "has no one axis along which the samples lie in order")
        return first
    if where is ITEMS:
        return _with_parts(first, dict(enumerate(itertools.chain(*outputs))))
    if _parts(first) is None:
        if not all(places.same(first, output) for output in outputs):
            raise Unjoinable(path, "has another value in each micro-batch")
        return first
    parts = [_parts(output) or {} for output in outputs]
    if any(own.keys() != parts[0].keys() for own in parts):
        raise Unjoinable(path, "has other entries in each micro-batch")
    joined = {key: join([own[key] for own in parts], layout, (*path, key)) for key in parts[0]}
    return _with_parts(first, joined)


def _is_equal(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool((one == other).all())


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container or an object holds, and None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_leaf = isinstance(value, (*places.ATOMS, *places.SEALED, *places.SEQUENCES))
    return None if is_leaf or not places.is_holder(value) else places.entries(value)


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """A copy of `value` that holds other parts."""
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(parts.values())
    built = copy.copy(value)
    for key, part in parts.items():
        if isinstance(value, Mapping):
            built[key] = part
        else:
            places.put(built, key, part)
    return built
