"""Stepping copies of an optimizer on tiny weights, to learn whether it can be divided."""

import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from partitioner.core.errors import PartitionerError
from partitioner.execution.optimizers.choice import group_settings, is_torchs
from partitioner.execution.optimizers.copies import copy_optimizer, narrow, parameters_of, states_of
from partitioner.introspection.places import rebuild
from partitioner.introspection.sandbox import RandomState

_SIDE = 4  # The most values that a tiny weight has along a dimension.
_MOST_WEIGHTS = 6
_STEPS = 7  # Lookahead first acts at its sixth.


def probe(optimizer: Optimizer) -> set[str]:
    """Raise if a parameter's step depends on the others, as when clipping by the global norm.

    Returns the optimizer's counters: the numbers in its groups that its own steps change.
    """
    if is_torchs(optimizer):
        return set()
    chosen = _choose(optimizer)
    try:
        together, counters = _train(optimizer, chosen)
        alone, _ = _train(optimizer, chosen[:1])
    except PartitionerError:
        raise
    except Exception:
        return set()  # It takes no such weights or gradients.
    if not torch.allclose(alone, together, rtol=1e-6, atol=0, equal_nan=True):
        raise PartitionerError(
            f"A step of {type(optimizer).__name__} for one parameter depends on the others, and "
            "each machine has only its own. Switch off what it does across them, such as clipping "
            "by their norm."
        )
    return counters


def _choose(optimizer: Optimizer) -> list[torch.Tensor]:
    """Up to two parameters of each rank from each group, those of the highest rank first."""
    alike: dict[tuple[int, int], list[torch.Tensor]] = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            alike.setdefault((-parameter.ndim, number), []).append(parameter)
    return [parameter for key in sorted(alike) for parameter in alike[key][:2]][:_MOST_WEIGHTS]


def _train(optimizer: Optimizer, trained: list[torch.Tensor]) -> tuple[torch.Tensor, set[str]]:
    """The first tiny weight after some steps, and the names of the settings that they changed."""
    # Every parameter is replaced, so that nothing the copy holds leads to a real weight.
    tiny = {p: torch.nn.Parameter(_ramp(p)) for p in parameters_of(optimizer)}
    twin = copy_optimizer(optimizer, tiny)
    narrow(twin, [tiny[parameter] for parameter in trained])
    for state in states_of(twin):
        unread = vars(state)["unread"]
        state.update({tiny[p]: rebuild(unread.get(tiny[p], {}), _corner) for p in trained})
    for group in twin.param_groups:
        if group.get("lr") == 0:  # A warm-up starts so, and would hide everything.
            group["lr"] = 0.01
    before = list(map(group_settings, twin.param_groups))
    counters: set[str] = set()
    random_state = RandomState()
    try:
        for step in range(_STEPS):
            for number, parameter in enumerate(trained):
                scale = 1 + number * 10 ** (step % 4)
                tiny[parameter].grad = (_ramp(parameter) * (step + 1)).sin() * scale
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                twin.step()
            for old, new in zip(before, map(group_settings, twin.param_groups), strict=True):
                counters |= {name for name, value in new.items() if old.get(name) != value}
    finally:
        random_state.restore()
    return tiny[trained[0]].detach(), counters


def _ramp(parameter: torch.Tensor) -> torch.Tensor:
    shape = torch.Size(min(length, _SIDE) for length in parameter.shape)
    return torch.linspace(0.5, 1.5, shape.numel(), device=parameter.device).view(shape)


def _corner(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach()[(slice(_SIDE),) * leaf.ndim].clone()
