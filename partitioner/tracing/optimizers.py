"""Making an optimizer for some parameters, from whatever the user gave."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from partitioner.core.errors import PartitionerError, first_line
from partitioner.tracing.sandbox import RandomState

OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.001, momentum=0.9),
    "adam": Adam,
    "adamw": AdamW,
    "rmsprop": RMSprop,
}
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "initial_lr"}


def make_optimizer(choice: Any, parameters: Iterable[torch.Tensor]) -> Optimizer | None:
    """A new optimizer for the trainable `parameters`, or None if it would have none.

    `choice` is None for the default, a name, a function from parameters to an optimizer, or an
    optimizer whose class and groups are copied and which is itself left alone.
    """
    if choice is None or isinstance(choice, str):
        if (name := (choice or "sgd").lower()) not in OPTIMIZERS:
            known = ", ".join(OPTIMIZERS)
            raise PartitionerError(
                f"No optimizer is named {choice!r}. Use {known} or file.py:name."
            )
        choice = OPTIMIZERS[name]
    wanted = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
    given: list[Any] = list(wanted)
    if isinstance(choice, Optimizer):
        given = groups_within(choice.param_groups, given)
        accepted = inspect.signature(type(choice)).parameters
        choice = functools.partial(
            type(choice), **{k: v for k, v in choice.defaults.items() if k in accepted}
        )
    if not given:
        return None
    try:
        optimizer = choice(given)
    except Exception as error:
        raise PartitionerError(f"Cannot make the optimizer: {first_line(error)}") from error
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise PartitionerError(
            f"A {type(optimizer).__name__} is not an optimizer that steps once a batch."
        )
    # A function may reach for other parameters than those that it is given.
    optimizer.param_groups = groups_within(optimizer.param_groups, wanted)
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


def retarget(optimizer: Optimizer, copies: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Have a new optimizer step copies of its parameters."""
    for group in optimizer.param_groups:
        group["params"] = [copies[parameter] for parameter in group["params"]]
    for parameter in copies.keys() & optimizer.state.keys():
        optimizer.state[copies[parameter]] = optimizer.state.pop(parameter)


def put_state(optimizer: Optimizer, state: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
    """Give the optimizer copies of the entries in `state` that are for its own parameters."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            for name, value in state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    on_host = name == "step" and not counts_on_device
                    value = value.detach().to("cpu" if on_host else parameter.device, copy=True)
                optimizer.state[parameter][name] = value


def refuse_hooks(optimizer: Optimizer) -> None:
    """Raise if the optimizer has hooks on its step."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise PartitionerError(
            "The optimizer has a hook on its step, which would see only one machine's parameters. "
            "Remove it. To change a gradient, call register_hook on the parameter, on both sides."
        )


def refuse_coupling(optimizer: Optimizer) -> None:
    """Raise if a parameter's step depends on the others, as when clipping by the global norm."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim"):
        return
    accepted = inspect.signature(kind).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}

    def first_weight_after_steps(count: int) -> torch.Tensor:
        ramp = torch.linspace(0.5, 1.5, 64, device="cpu").view(8, 8)
        weights = [torch.nn.Parameter(ramp * (k + 1)) for k in range(count)]
        own, state = kind(weights, **settings), RandomState()
        for step in range(4):
            for k, weight in enumerate(weights):
                weight.grad = (ramp * (step + 1)).sin() * (1 + k * 10**step)
            own.step()
        state.restore()
        return weights[0].detach()

    try:
        alone, together = first_weight_after_steps(1), first_weight_after_steps(2)
    except Exception:
        return  # It cannot be made from its defaults alone, or not for these weights.
    if not torch.allclose(alone, together, rtol=1e-6, atol=0):
        raise PartitionerError(
            f"A step of {kind.__name__} for one parameter depends on the others, and each machine "
            "has only its own. Switch off what it does across them, such as clipping by their norm."
        )


class OptimizerWatch:
    """Notices what is done to the user's optimizer while copies of it do the stepping."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._members = self._read_members()
        self.check()
        self.settle()

    def check(self) -> None:
        """Raise if it has changed in a way that the copies cannot follow."""
        refuse_hooks(self._optimizer)
        if self._read_members() != self._members:
            raise PartitionerError(
                "The optimizer's groups hold other parameters than when the client connected. "
                "Save state_dict(), then serve and connect again with the change on both sides."
            )

    def settle(self) -> None:
        """Take its present state as known."""
        self._state = self._optimizer.state
        # Holding the values keeps their ids from being used again.
        self._values = [value for entries in self._state.values() for value in entries.values()]
        self._versions = self._read_versions()

    def has_new_state(self) -> bool:
        """Whether state was loaded, cleared or written to since `settle`."""
        return self._optimizer.state is not self._state or self._read_versions() != self._versions

    def _read_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]

    def _read_versions(self) -> list[tuple[int, int]]:
        values = (value for entries in self._optimizer.state.values() for value in entries.values())
        return [(id(value), getattr(value, "_version", 0)) for value in values]


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide what a step does to a group, as JSON would hold them."""
    values = {k: v for k, v in group.items() if k not in _NOT_SETTINGS and v is not None}
    numbers = {
        k: v.item() if isinstance(v, torch.Tensor | np.generic) else v for k, v in values.items()
    }
    lists = {k: list(map(float, v)) if isinstance(v, tuple) else v for k, v in numbers.items()}
    return {k: v for k, v in lists.items() if isinstance(v, int | float | list)}
