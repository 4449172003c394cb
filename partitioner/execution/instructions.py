"""A stage's nodes as one straight Python function.

Walking templates at each call made a network of small layers a quarter slower than its model.
Only whole numbers and quoted names appear in the generated text; other values are passed in.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from partitioner.introspection import internals
from partitioner.introspection.templates import Hole, Nest, Path, Scope, Slot, Submodule
from partitioner.tracing import Action, Check, Extent, Formula

AfterNode = Callable[[int, list[int], dict[int, torch.Tensor]], None]
StageFunction = Callable[[Scope, AfterNode | None], None]


@dataclass(frozen=True)
class Instruction:
    """One node, and the slots that it reads, leaves for others, measures and frees."""

    node: int
    actions: list[Action]
    checks: list[Check]
    reads: list[int]
    gives: list[int]
    measures: list[int]
    frees: list[int]

    def run_checkpointed(self, scope: Scope) -> None:
        def region(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            given = dict(zip(self.reads, tensors, strict=True))
            inner = replace(scope, tensors=given)
            for action in self.actions:
                action.run(inner)
                scope.shapes.update((s, tuple(given[s].shape)) for s in action.makes)
            return tuple(given[slot] for slot in self.gives)

        tensors = [scope.tensors[slot] for slot in self.reads]
        settings = self.actions[0].checkpoint
        assert settings
        if torch.is_grad_enabled():
            reentrant = settings.reentrant and any(tensor.requires_grad for tensor in tensors)
            results = checkpoint(region, *tensors, use_reentrant=reentrant)
        else:
            results = region(*tensors)
        scope.tensors.update(zip(self.gives, results, strict=True))


def generate(instructions: list[Instruction], *, probed: bool) -> StageFunction:
    """A function that runs the instructions in a scope and, if `probed`, reports each node."""
    known: dict[str, Any] = {"Tensor": torch.Tensor}
    names: dict[int, str] = {}
    containers: dict[Path, str] = {}

    def name(value: Any) -> str:
        if type(value) in (int, bool, type(None)):
            return repr(value)
        known[key := names.setdefault(id(value), f"k{len(known)}")] = value
        return key

    def module(path: Path) -> str:
        """Each container's children are looked up once, just before they are first needed."""
        if not path:
            return "owner"
        if (parent := path[:-1]) not in containers:
            children = f"{module(parent)}.{internals.CHILDREN}"
            containers[parent] = f"m{len(containers)}"
            lines.append(f"{containers[parent]} = {children}")
        return f"{containers[parent]}[{path[-1]!r}]"

    def listed(templates: tuple[Any, ...]) -> str:
        return "".join(f"{text(template)}, " for template in templates)

    def text(template: Any) -> str:
        match template:
            case Slot(index):
                return f"tensors[{index}]"
            case Submodule(path):
                return module(path)
            case Extent(slot, axis):
                return f"len(shapes[{slot}])" if axis is None else f"shapes[{slot}][{axis}]"
            case Formula(function, operands):
                return f"{name(function)}({listed(operands)})"
            case Nest(build, items) if build is tuple:
                return f"({listed(items)})"
            case Nest(build, items):
                return f"{name(build)}([{listed(items)}])"
            case Hole():
                return f"{name(template)}.fill(scope)"
        return name(template)

    lines = ["owner, tensors, shapes = scope.owner, scope.tensors, scope.shapes"]
    for instruction in instructions:
        action = instruction.actions[0]
        if action.checkpoint:
            lines.append(f"{name(instruction)}.run_checkpointed(scope)")
        elif action.no_grad or action.autocast or action.modes:
            lines.append(f"{name(action)}.run(scope)")
        else:
            keys = action.kwargs.items[::2]
            values = action.kwargs.items[1::2]
            pairs = ", ".join(f"{k!r}: {text(v)}" for k, v in zip(keys, values, strict=True))
            keywords = f"**{{{pairs}}}" if pairs else ""
            call = f"{text(action.target)}({listed(action.args.items)}{keywords})"
            if action.layout is None:
                made = f"tensors[{action.makes[0]}]"
                lines.append(f"{made} = {call}")
                if isinstance(action.target, Submodule) and not action.is_layer:
                    lines.append(
                        f"if type({made}) is not Tensor: {name(action)}.keep({made}, scope)"
                    )
            else:
                lines.append(f"{name(action)}.keep({call}, scope)")
        lines += [f"shapes[{slot}] = tensors[{slot}].shape" for slot in instruction.measures]
        for check in instruction.checks:
            lines.append(
                f"if {text(check.formula)} != {name(check.expected)}: {name(check)}.verify(scope)"
            )
        if probed:
            lines.append(f"after_node({instruction.node}, {name(instruction.gives)}, tensors)")
        lines += [f"del tensors[{slot}]" for slot in instruction.frees]
    exec(compile("\n    ".join(["def run(scope, after_node):", *lines]), "<stage>", "exec"), known)
    run: StageFunction = known["run"]
    return run
