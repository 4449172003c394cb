"""An optimizer's state, such as its momentum, as named tensors that can cross.

The entry `exp_avg` of the parameter `fc.weight` is named `fc.weight/exp_avg/tensor`. An entry that
is a Python number ends in `/number`, so that it arrives as a number again. The entries of a
wrapped optimizer start with its number, as in `1:exp_avg`. A counter that the parameter's group
keeps, such as Adan's `step`, is the entry `group:step`.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from partitioner.core.errors import PartitionerError
from partitioner.execution import is_torchs, own_options, states_of
from partitioner.runtime.agreement import named_state, refuse

State = dict[torch.Tensor, dict[str, Any]]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_GROUP = "group:"


def read_state(optimizer: Optimizer) -> State:
    """The entries of each parameter that has any. They are not copied, and nothing is fetched."""
    found: State = defaultdict(dict)
    for number, state in enumerate(states_of(optimizer)):
        prefix = f"{number}:" if number else ""
        for parameter, entries in dict.items(state):
            if isinstance(parameter, torch.Tensor):
                found[parameter] |= {f"{prefix}{name}": value for name, value in entries.items()}
    return found


def read_with_counters(optimizer: Optimizer, counters: Collection[str]) -> State:
    """Like `read_state`, with those numbers of the groups that are named in `counters`."""
    found = read_state(optimizer)
    for group in optimizer.param_groups:
        numbers = {_GROUP + name: group[name] for name in counters if name in group}
        for parameter in group["params"]:
            found[parameter] |= numbers
    return found


def put_state(optimizer: Optimizer, state: State) -> None:
    """Give the optimizer copies of the entries in `state` that are for its own parameters."""
    states = states_of(optimizer)
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            for label, value in state.get(parameter, {}).items():
                place, _, name = label.rpartition(":")
                if isinstance(value, torch.Tensor):
                    on_host = name == "step" and not counts_on_device
                    value = value.detach().to("cpu" if on_host else parameter.device, copy=True)
                if label.startswith(_GROUP):
                    group[name] = value
                else:
                    dict.setdefault(states[int(place or 0)], parameter, {})[name] = value


def clear_state(optimizer: Optimizer) -> None:
    """Empty its state, and that of any optimizer that it wraps."""
    for state in states_of(optimizer):
        state.clear()


def refuse_shared_state(optimizer: Optimizer) -> None:
    """Raise if its state has an entry that belongs to no parameter."""
    for state in states_of(optimizer):
        for key in dict.keys(state):
            if not isinstance(key, torch.Tensor):
                raise PartitionerError(
                    f"The optimizer's state[{key!r}] belongs to no parameter, so it cannot cross. "
                    "Use an optimizer that has no state yet."
                )


def flatten(
    optimizer: Optimizer | None,
    model: nn.Module,
    parameters: Iterable[torch.Tensor],
    counters: Collection[str] = (),
) -> dict[str, torch.Tensor]:
    """The optimizer's state for those of the model's `parameters` that have any."""
    if optimizer is None:
        return {}
    state = read_with_counters(optimizer, counters)
    keys = {tensor: key for key, tensor in named_state(model).items()}
    wanted = set(parameters)
    named = {}
    for parameter, key in keys.items():
        entries = state.get(parameter, {}) if parameter in wanted else {}
        for name, value in entries.items():
            if isinstance(value, torch.Tensor):
                named[f"{key}/{name}/tensor"] = value
            elif type(value) in _NUMBERS:
                named[f"{key}/{name}/number"] = torch.tensor(value, dtype=_NUMBERS[type(value)])
            elif value is not None:
                raise PartitionerError(
                    f"The optimizer's {name} of {key} is a {type(value).__name__}, and only "
                    "tensors and numbers can cross. Use an optimizer that has no state yet."
                )
    return named


def flatten_with_groups(
    optimizer: Optimizer | None, model: nn.Module, parameters: Iterable[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """With every number of the groups, for a server, which does not know which are counters."""
    if optimizer is None or is_torchs(optimizer):
        return flatten(optimizer, model, parameters)
    settings = (item for group in optimizer.param_groups for item in group.items())
    numbers = {name for name, v in settings if type(v) in _NUMBERS or isinstance(v, torch.Tensor)}
    return flatten(optimizer, model, parameters, sorted(numbers))


def without_settings(
    named: dict[str, torch.Tensor], counters: Collection[str]
) -> dict[str, torch.Tensor]:
    """What `flatten_with_groups` gave, less the groups' numbers that are no `counters`."""
    kept = {}
    for label, tensor in named.items():
        _, name, _ = label.rsplit("/", 2)
        if not name.startswith(_GROUP) or name.removeprefix(_GROUP) in counters:
            kept[label] = tensor
    return kept


def unflatten(named: dict[str, torch.Tensor], model: nn.Module) -> State:
    """The state by parameter."""
    parameters = named_state(model)
    state: State = defaultdict(dict)
    for label, tensor in named.items():
        key, name, kind = label.rsplit("/", 2)
        state[parameters[key]][name] = tensor.item() if kind == "number" else tensor
    return state


def checksums(optimizer: Optimizer | None, model: nn.Module) -> dict[str, int]:
    """One for each entry of the state, and for each option that is kept outside the groups."""
    options = own_options(optimizer) if optimizer else {}
    found = {name: zlib.crc32(value.encode()) for name, value in options.items()}
    for label, tensor in flatten(optimizer, model, model.parameters()).items():
        flat = tensor.detach().to_dense().to("cpu", copy=True).reshape(-1)
        found[label] = zlib.crc32(flat.view(torch.uint8).numpy().data)
    return found


def check_same(client: dict[str, int], server: dict[str, int]) -> None:
    """The client's state is the one that counts, so any that the server was given must equal it."""
    for label, checksum in server.items():
        if client.get(label) != checksum:
            if "/" not in label:
                refuse(label, "one value" if label in client else "none", "another")
            key, name, _ = label.rsplit("/", 2)
            theirs = "one value" if label in client else "none"
            refuse(f"the optimizer's {name} of {key}", theirs, "a loaded value of its own")
