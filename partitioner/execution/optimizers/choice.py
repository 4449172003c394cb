"""Making an optimizer for some parameters, from whatever the user gave."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from partitioner.core.errors import PartitionerError, first_line
from partitioner.execution.optimizers.copies import (
    Targets,
    copy_optimizer,
    narrow,
    parameters_of,
    states_of,
    with_wrapped,
)
from partitioner.introspection import internals

OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.001, momentum=0.9),
    "adam": Adam,
    "adamw": AdamW,
    "rmsprop": RMSprop,
}
Settings = dict[str, Any]
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "initial_lr"}


def make_optimizer(choice: Any, parameters: Iterable[torch.Tensor]) -> Optimizer | None:
    """A new optimizer for the trainable `parameters`, or None if it would have none.

    `choice` is None for the default, a name, a function from parameters to an optimizer, or an
    optimizer which is copied and is itself left alone.
    """
    if choice is None or isinstance(choice, str):
        if (name := (choice or "sgd").lower()) not in OPTIMIZERS:
            known = ", ".join(OPTIMIZERS)
            raise PartitionerError(
                f"No optimizer is named {choice!r}. Use {known} or file.py:name."
            )
        choice = OPTIMIZERS[name]
    wanted = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
    if not wanted:
        return None
    if isinstance(choice, Optimizer):
        optimizer = copy_optimizer(choice, {parameter: parameter for parameter in wanted})
    else:
        try:
            optimizer = choice(list(wanted))
        except Exception as error:
            raise PartitionerError(f"Cannot make the optimizer: {first_line(error)}") from error
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise PartitionerError(
            f"A {type(optimizer).__name__} is not an optimizer that steps once a batch."
        )
    # A function may reach for other parameters than those that it is given.
    narrow(optimizer, wanted)
    return optimizer if optimizer.param_groups else None


def groups_within(
    groups: list[dict[str, Any]], parameters: Iterable[torch.Tensor]
) -> list[dict[str, Any]]:
    """Copies of an optimizer's groups that hold only `parameters`."""
    wanted = set(map(id, parameters))
    narrowed = (
        {k: v for k, v in group.items() if k != "param_names"}
        | {"params": [p for p in group["params"] if id(p) in wanted]}
        for group in groups
    )
    return [group for group in narrowed if group["params"]]


def describe_optimizer(optimizer: Optimizer) -> str:
    """Such as `SGD (lr 0.001, momentum 0.9)`."""
    shown = ("lr", "momentum", "weight_decay")
    settings = (
        f"{key} {float(value):g}" for key in shown if (value := optimizer.defaults.get(key))
    )
    return f"{type(optimizer).__name__} ({', '.join(settings)})"


def retarget(optimizer: Optimizer, copies: Targets) -> Optimizer:
    """An optimizer like this one, with the same state, that steps copies of its parameters."""
    twin = copy_optimizer(optimizer, {p: copies[p] for p in parameters_of(optimizer)})
    for state in states_of(twin):
        state.update({parameter: state[parameter] for parameter in list(vars(state)["unread"])})
    return twin


def refuse_hooks(optimizer: Optimizer) -> None:
    """Raise if the optimizer, or one that it wraps, has hooks on its step."""
    parts = with_wrapped(optimizer)
    if any(getattr(part, name, None) for part in parts for name in internals.STEP_HOOKS):
        raise PartitionerError(
            "The optimizer has a hook on its step, which would see only one machine's parameters. "
            "Remove it. To change a gradient, call register_hook on the parameter, on both sides."
        )


def is_torchs(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own, which couple no parameters and count in their state."""
    return type(optimizer).__module__.startswith("torch.optim")


def own_options(optimizer: Optimizer) -> dict[str, str]:
    """The plain values that it keeps on `self`, such as `{"RAdam.rectify": "True"}`."""
    options = {}
    for part in with_wrapped(optimizer):
        kind = type(part).__name__
        if part is not optimizer:
            options[f"{type(optimizer).__name__}'s {kind}"] = "wrapped"
        for name, value in vars(part).items():
            if isinstance(value, int | float | str | None) and not name.startswith("_"):
                options[f"{kind}.{name}"] = repr(value)
    return options


def group_settings(group: Mapping[str, Any]) -> Settings:
    """The settings that decide what a step does to a group, as JSON would hold them."""
    return {name: _plain(value) for name, value in group.items() if name not in _NOT_SETTINGS}


def settings_by_parameter(optimizer: Optimizer) -> dict[torch.Tensor, Settings]:
    """The settings of each trainable parameter's group."""
    found: dict[torch.Tensor, Settings] = {}
    for group in optimizer.param_groups:
        trainable = (parameter for parameter in group["params"] if parameter.requires_grad)
        found |= dict.fromkeys(trainable, group_settings(group))
    return found


def set_rate(optimizer: Optimizer, lr: float) -> None:
    """Give every group this learning rate."""
    for group in optimizer.param_groups:
        group["lr"] = lr


def apply_settings(optimizer: Optimizer, wanted: Mapping[torch.Tensor, Settings]) -> None:
    """Give each parameter its settings. A group is divided if its parameters get different ones.

    The optimizer that the settings were read from may have other groups than this one.
    """
    for group in list(optimizer.param_groups):
        parts: dict[str, list[torch.Tensor]] = {}
        for parameter in group["params"]:
            parts.setdefault(repr(wanted.get(parameter)), []).append(parameter)
        first, *others = parts.values()
        group["params"] = first
        new_groups = [group | {"params": parameters} for parameters in others]
        lists = {id(part.param_groups): part.param_groups for part in with_wrapped(optimizer)}
        for groups in lists.values():
            groups += new_groups
        for own in (group, *new_groups):
            _apply_to_group(own, wanted.get(own["params"][0], {}))


def _apply_to_group(group: dict[str, Any], settings: Settings) -> None:
    for name, present in group_settings(group).items():
        value = settings.get(name, present)
        if value == present:
            continue
        if isinstance(value, str):
            raise PartitionerError(
                f"The optimizer's {name} is now {value}, and only numbers among its settings "
                "are followed. Serve and connect again with the change on both sides."
            )
        group[name] = tuple(value) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    """None, a number, or a list of those, such as Adafactor's `eps`. Anything else is a text."""
    if isinstance(value, torch.Tensor | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, tuple | list):
        items = [_plain(item) for item in value]
        return str(items) if any(isinstance(item, str) for item in items) else items
    if isinstance(value, str | torch.dtype):
        return str(value)
    return getattr(value, "__qualname__", f"a {type(value).__name__}")
