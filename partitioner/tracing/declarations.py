"""What a node declares about itself, which its name and its shapes do not show."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from partitioner.core.graph import LOSS
from partitioner.introspection import internals
from partitioner.introspection.modules import plain_attributes
from partitioner.introspection.templates import Scope, Submodule, TheLoss, holes
from partitioner.tracing.actions import Action
from partitioner.tracing.program import Program
from partitioner.tracing.recorder.outputs import POSTPROCESS

_DEVICE_NAME = re.compile(r"(cpu|cuda|mps)(:\d+)?")


def node_settings(program: Program, modes: Mapping[nn.Module, bool]) -> list[dict[str, str]]:
    """For each node: its kind, numbers such as a stride, and digests of the user's code in it."""
    found = []
    kept = {resident.place.keys[-1] for resident in program.recording.residents}
    for node, unit in zip(program.graph.nodes, program.units, strict=True):
        settings: dict[str, Any] = {"kind": node.kind}
        for action in unit.actions:
            settings |= _of_arguments(action)
            for path, module in _modules_called(program, action):
                own = {k: v for k, v in plain_attributes(module).items() if k not in kept}
                own["training"] = modes.get(module)
                own["backward hooks"] = _backward_hook_count(module)
                settings |= {f"{path}.{key}".lstrip("."): value for key, value in own.items()}
            settings |= _values_read(program, action)
            if action.name.startswith(POSTPROCESS) and callable(action.target):
                settings |= _bound_values(action.target)
            # One loss can be written in several ways, so only its value is compared.
            settings |= action.code if action.name != LOSS else {}
        found.append({key: str(value) for key, value in settings.items()})
    return found


def _of_arguments(action: Action) -> dict[str, Any]:
    """Which options torch's functions pass on differs by version, so those count only in one."""
    parts = [
        part for t in (action.args, action.kwargs) for hole in holes(t) for part in hole.parts()
    ]
    options: list[Any] = [part for part in parts if type(part) is bool or part is None]
    options += [part for part in parts if type(part) is str and not _DEVICE_NAME.fullmatch(part)]
    tensors = (part for part in parts if isinstance(part, torch.Tensor) and not part.is_quantized)
    found = {
        f"arguments of {action.kind}": [part for part in parts if type(part) in (int, float)],
        f"constants of {action.kind}": [
            f"{t.detach().to_dense().abs().sum():.3g}" for t in tensors
        ],
    }
    if not isinstance(action.target, Submodule | TheLoss):
        found[f"options of {action.kind} (torch {torch.__version__.partition('+')[0]})"] = options
    return found


def _modules_called(program: Program, action: Action) -> list[tuple[str, nn.Module]]:
    target = action.target
    if isinstance(target, Submodule | TheLoss):
        target = target.fill(Scope(program.recording.model, {}, {}))
    return list(target.named_modules()) if isinstance(target, nn.Module) else []


def _backward_hook_count(module: nn.Module) -> int:
    """A forward hook shows in what the module computes. These show only in training."""
    tables = [vars(module)[name] for name in internals.BACKWARD_HOOKS]
    for parameter in module.parameters(recurse=False):
        tables += internals.gradient_hooks(parameter)
    return sum(len(table) for table in tables)


def _values_read(program: Program, action: Action) -> dict[str, Any]:
    """The numbers in configurations and globals that the action's code names."""
    return {
        f"value {look.place.child(key).name}": value
        for look in program.recording.settings.get(action, ())
        for key, value in look.entries.items()
        if type(value) in (bool, int, float) and key in action.names and key not in look.ignored
    }


def _bound_values(function: Any) -> dict[str, Any]:
    """The numbers in a function's defaults, closure or `partial`, such as a detector's threshold.

    Comparing results misses these, because a random example often has no detections at all.
    """
    values: dict[str, Any] = {}
    with suppress(ValueError):  # A built-in function may have no signature.
        values |= {name: p.default for name, p in inspect.signature(function).parameters.items()}
    if inspect.isfunction(function):
        values |= inspect.getclosurevars(function).nonlocals
    return {f"value {name}": v for name, v in values.items() if type(v) in (bool, int, float)}
