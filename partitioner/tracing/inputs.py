"""A model's arguments: their names, and checking later calls against the example."""

import inspect
import reprlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection.modules import is_scripted, unwrap
from partitioner.introspection.places import MISSING, SEALED, entries, is_holder, same
from partitioner.introspection.templates import OtherPath, tensors_in
from partitioner.tracing.formulas import plain


def as_arguments(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The example call. A lone tensor stands for a tuple of one."""
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise PartitionerError(
            "Give the model's arguments as a tuple, and its keyword arguments as a dict: "
            "pt.trace(model, (x,), {'mask': mask})."
        )
    return tuple(args), dict(kwargs or {})


def named_leaves(
    name: str, value: Any, seen: dict[int, str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each leaf of `value` with a name such as `batch.image`, and facts about its structure."""
    if isinstance(value, np.ndarray):
        yield name, (value.shape, str(value.dtype), value.tobytes())
        return
    if not isinstance(value, tuple) and (not is_holder(value) or isinstance(value, SEALED)):
        yield name, value
        return
    seen = {} if seen is None else seen
    if not isinstance(value, tuple) and seen.setdefault(id(value), name) != name:
        yield name, f"the same object as {seen[id(value)]}"
        return
    parts: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):
        yield f"{name}.keys()", tuple(value)
        parts = value.items()
    elif isinstance(value, set):
        yield name, frozenset(value)
        return
    elif isinstance(value, tuple | list | deque):
        yield f"len({name})", (len(value),)
        parts = enumerate(value)
    else:
        yield f"type({name})", type(value)
        parts = entries(value).items()
    for key, part in parts:
        yield from named_leaves(f"{name}.{key}", part, seen)


def batch_size_of(args: Any, kwargs: Any) -> int:
    """The length of the first tensor's first axis."""
    return next((len(t) for t in tensors_in((args, kwargs)) if t.dim() and len(t)), 1)


@dataclass(frozen=True)
class Signature:
    """The names of a model's positional parameters, and the defaults of all."""

    positional: tuple[str, ...]
    defaults: dict[str, Any]

    @staticmethod
    def of(model: nn.Module) -> "Signature":
        """That of the model's `forward`."""
        model = unwrap(model)
        parameters = (
            [] if is_scripted(model) else inspect.signature(model.forward).parameters.values()
        )
        return Signature(
            tuple(
                p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
            ),
            {p.name: p.default for p in parameters if p.default is not p.empty},
        )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call by name, however each was passed, but for defaults."""
        given = dict(zip(self._names(len(args)), args, strict=False)) | kwargs
        order = [name for name in self.positional if name in given] + sorted(given)
        return {n: given[n] for n in order if not same(given[n], self.defaults.get(n, MISSING))}

    def replaced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], named: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with the values that `named` has."""
        pairs = zip(self._names(len(args)), args, strict=False)
        return tuple(named.get(*pair) for pair in pairs), {
            k: named.get(k, v) for k, v in kwargs.items()
        }

    def _names(self, count: int) -> tuple[str, ...]:
        return (*self.positional, *(f"input{k}" for k in range(len(self.positional), count)))


def leaves_by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """The `named_leaves` of several values."""
    found: dict[str, Any] = {}
    seen: dict[int, str] = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            found[name] = value
        else:
            found.update(named_leaves(name, value, seen))
    return found


@dataclass(frozen=True)
class Pattern:
    """Named values as they were traced: the slot of each tensor, and all else as it was.

    `numbers` are the names of Python numbers that are carried, each as a tensor with no axes.
    """

    slots: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    numbers: dict[str, type] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)

    def match(self, values: Mapping[str, Any]) -> dict[int, torch.Tensor]:
        """The tensors of other values by slot, if those are like the traced ones in all else."""
        given = leaves_by_name(values)
        for name, kind in self.numbers.items():
            number: Any = plain(given.get(name))
            if isinstance(number, torch.Tensor):
                raise OtherPath(f"The example had a number as {name}, and this call has a tensor.")
            if isinstance(number, kind) and not isinstance(number, bool):
                given[name] = as_tensor(plain(number))
        tensors = {}
        for name, slot in self.slots.items():
            tensor = given.pop(name, None)
            dtype = self.dtypes[name]
            if not isinstance(tensor, torch.Tensor):
                kind_name = "number" if name in self.numbers else "tensor"
                raise OtherPath(f"The example had a {kind_name} as {name}, and this call has none.")
            now = tensor.dtype
            if now != dtype and not (now.is_floating_point and dtype.is_floating_point):
                raise OtherPath(f"The example had {name} of {dtype}, and this call gives {now}.")
            tensors[slot] = tensor
        for name in given | self.constants:
            new = given.get(name, MISSING)
            old = self.constants.get(name, MISSING)
            if not same(new, old):
                raise OtherPath(
                    f"The example had {name}={_shown(old)}, and this call gives {_shown(new)}."
                )
        return tensors


def aliases_among(tensors: Iterable[torch.Tensor]) -> list[int]:
    """For each tensor, the position of the first that is the same object."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]


def as_tensor(number: float) -> torch.Tensor:
    """A tensor that holds a Python number exactly."""
    dtype = torch.int64 if isinstance(number, int) else torch.float64
    return torch.tensor(number, dtype=dtype, device="cpu")


def device_for(tensor: torch.Tensor, device: torch.device | str) -> torch.device:
    """`device`, or the CPU for a carried float where that is MPS, which has no float64."""
    is_carried_float = tensor.dtype == torch.float64 and tensor.dim() == 0
    device = torch.device(device)
    return torch.device("cpu") if is_carried_float and device.type == "mps" else device


def _shown(leaf: Any) -> str:
    if leaf is MISSING:
        return "nothing"
    return "a tensor" if isinstance(leaf, torch.Tensor) else reprlib.repr(leaf)
