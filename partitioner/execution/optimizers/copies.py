"""Copying an optimizer whole, with the options on `self` and any optimizers that it wraps.

`copy.deepcopy` will not do: an optimizer pickles only its defaults, groups and state.
"""

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from partitioner.core.errors import PartitionerError, first_line
from partitioner.introspection import internals

Targets = Mapping[torch.Tensor, torch.Tensor]


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, then those that it wraps, as Lookahead wraps Adam."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Optimizer) and item not in found:
                    found.append(item)
    return found


def states_of(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """The distinct `state` dicts of the optimizer and of those that it wraps."""
    states = (vars(part).get("state") for part in with_wrapped(optimizer))
    return list({id(state): state for state in states if isinstance(state, dict)}.values())


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Those of all its groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def narrow(optimizer: Optimizer, parameters: Iterable[torch.Tensor]) -> None:
    """Drop all other parameters. This works in place, since a wrapper shares its groups."""
    wanted = set(map(id, parameters))
    for part in with_wrapped(optimizer):
        for group in part.param_groups:
            group.pop("param_names", None)
            group["params"] = [p for p in group["params"] if id(p) in wanted]
        part.param_groups[:] = [group for group in part.param_groups if group["params"]]


class InheritedState(defaultdict[Any, Any]):
    """A state that copies a parameter's entries from `unread` when they are first wanted.

    Adagrad cannot step without the state that it was made with, but most copies are never stepped.
    """

    def __init__(self, unread: dict[torch.Tensor, Any]) -> None:
        super().__init__(dict)
        self.unread = unread

    def __missing__(self, parameter: Any) -> Any:
        entries = self[parameter] = copy.deepcopy(self.unread.pop(parameter, {}))
        for name, value in entries.items():
            if isinstance(value, torch.Tensor) and name != "step":
                entries[name] = value.to(parameter.device)
        return entries

    def clear(self) -> None:
        """Forget the unread entries too."""
        self.unread.clear()
        super().clear()


def copy_optimizer(optimizer: Optimizer, targets: Targets) -> Optimizer:
    """A copy with no hooks that steps `targets[p]` in place of `p`, and no other parameters."""
    parts = with_wrapped(optimizer)
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    for state in states_of(optimizer):
        memo[id(state)] = _inherit(state, targets)
    attributes = [_attributes(part) for part in parts]
    held = list(_reachable(attributes, set(memo)))
    _refuse_ties(optimizer, held, targets)
    shared = (value for value in held if isinstance(value, torch.nn.Parameter | ModuleType))
    memo |= {id(value): value for value in (*shared, *parameters_of(optimizer))}
    memo |= {id(parameter): target for parameter, target in targets.items()}
    try:
        for part, own in zip(parts, attributes, strict=True):
            vars(memo[id(part)]).update(copy.deepcopy(own, memo))
    except Exception as error:
        raise PartitionerError(
            f"Cannot copy the {type(optimizer).__name__}: {first_line(error)}"
        ) from error
    twin: Optimizer = memo[id(optimizer)]
    narrow(twin, targets.values())
    return twin


def _inherit(state: dict[Any, Any], targets: Targets) -> InheritedState:
    # `dict.items` reads the state of a connected client's optimizer without fetching it.
    items = list(dict.items(state))
    unread = getattr(state, "unread", {}) | dict(items)
    inherited = InheritedState({targets[p]: unread[p] for p in targets if p in unread})
    inherited.update({k: copy.deepcopy(v) for k, v in items if not isinstance(k, torch.Tensor)})
    return inherited


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Its attributes, without hooks and without the wrapper that a scheduler puts around `step`."""
    attributes = dict(vars(optimizer))
    for name in attributes:
        if internals.is_optimizers_hook_table(name):
            attributes[name] = OrderedDict()
    if internals.is_schedulers_wrapper(attributes.get("step")):
        del attributes["step"]
    return attributes


def _reachable(root: Any, seen: set[int]) -> Iterator[Any]:
    """What `root` holds at any depth. An object in `seen` is not looked into."""
    waiting = [root]
    while waiting:
        yield (value := waiting.pop())
        if id(value) in seen or isinstance(value, torch.Tensor | type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += [*dict.keys(value), *dict.values(value)]
        elif isinstance(value, list | tuple | set | frozenset):
            waiting += value
        elif isinstance(value, MethodType):
            waiting += [value.__self__, value.__func__]
        else:
            waiting += getattr(value, "__dict__", {}).values()


def _refuse_ties(optimizer: Optimizer, held: list[Any], targets: Targets) -> None:
    """Raise if a copy would still point at the original, by a parameter's id or by a closure."""
    name = type(optimizer).__name__
    replaced = {id(parameter) for parameter, target in targets.items() if target is not parameter}
    originals = replaced | set(map(id, with_wrapped(optimizer)))
    enclosed = list(_reachable([_enclosed(f) for f in held if isinstance(f, FunctionType)], set()))
    if any(id(value) in originals for value in enclosed):
        raise PartitionerError(
            f"The {name} holds a function that refers to it or to its parameters, so a copy would "
            "step the wrong weights. Make that function a method of a subclass."
        )
    if any(type(value) is int and value in replaced for value in (*held, *enclosed)):
        raise PartitionerError(
            f"The {name} knows parameters by their id(), and the server steps copies of them. "
            "Hold the parameters themselves, or give them a group of their own."
        )


def _enclosed(function: FunctionType) -> list[Any]:
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return values
