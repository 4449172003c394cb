"""An optimizer's state, such as its momentum, as named tensors that can cross.

The entry `exp_avg` of the parameter `fc.weight` is named `fc.weight/exp_avg/tensor`. An entry that
is a Python number ends in `/number`, so that it arrives as a number again.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from partitioner.core.errors import PartitionerError
from partitioner.runtime.agreement import named_state, refuse

State = dict[torch.Tensor, dict[str, Any]]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def flatten(
    optimizer: Optimizer | None, model: nn.Module, parameters: Iterable[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The optimizer's state for those of the model's `parameters` that have any."""
    if optimizer is None or not optimizer.state:
        return {}
    keys = {tensor: key for key, tensor in named_state(model).items()}
    wanted = set(parameters)
    named = {}
    for parameter, key in keys.items():
        entries = optimizer.state.get(parameter, {}) if parameter in wanted else {}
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


def unflatten(named: dict[str, torch.Tensor], model: nn.Module) -> State:
    """The state by parameter."""
    parameters = named_state(model)
    state: State = defaultdict(dict)
    for label, tensor in named.items():
        key, name, kind = label.rsplit("/", 2)
        state[parameters[key]][name] = tensor.item() if kind == "number" else tensor
    return state


def checksums(optimizer: Optimizer | None, model: nn.Module) -> dict[str, int]:
    """One for each entry of the state."""
    found = {}
    for label, tensor in flatten(optimizer, model, model.parameters()).items():
        flat = tensor.detach().to_dense().to("cpu", copy=True).reshape(-1)
        found[label] = zlib.crc32(flat.view(torch.uint8).numpy().data)
    return found


def check_same(client: dict[str, int], server: dict[str, int]) -> None:
    """The client's state is the one that counts, so any that the server was given must equal it."""
    for label, checksum in server.items():
        if client.get(label) != checksum:
            key, name, _ = label.rsplit("/", 2)
            theirs = "one value" if label in client else "none"
            refuse(f"the optimizer's {name} of {key}", theirs, "a loaded value of its own")
