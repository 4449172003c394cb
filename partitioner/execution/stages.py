"""Running some of a program's nodes."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from partitioner.execution.instructions import AfterNode, Instruction, StageFunction, generate
from partitioner.introspection.places import Roots
from partitioner.introspection.templates import (
    Device,
    FloatType,
    ModuleTensor,
    Scope,
    Submodule,
    holes,
)
from partitioner.tracing import Action, Extent, Program, Unit

Tensors = dict[int, torch.Tensor]
Shapes = dict[int, tuple[int, ...]]


class Runner:
    """Runs `nodes` in their recorded order. It holds no weights: those are its caller's.

    `inputs` are the slots that it needs, and `outputs` those that other nodes or the user need
    from it. `input_tensors` and `output_tensors` are the same, as the graph numbers them. `shapes`
    are the slots of which it needs only the shape.
    """

    def __init__(self, program: Program, nodes: Collection[int]) -> None:
        graph = program.graph
        slots = program.slots
        own = set(nodes)
        self.nodes = sorted(own)
        units = [program.units[node] for node in self.nodes]
        actions = [action for unit in units for action in unit.actions]
        self.input_tensors = program.cuts.entering(own)
        self.output_tensors = program.cuts.leaving(own)
        self.inputs = [slots[tensor] for tensor in self.input_tensors]
        self.outputs = [slots[tensor] for tensor in self.output_tensors]
        wanted = {slot for unit in units for slot in unit.shapes}
        self.shapes = sorted(s for s in wanted - set(self.inputs) if program.maker(s) not in own)

        measured = program.measured
        self._measured_inputs = [slot for slot in self.inputs if slot in measured]
        self._axis_orders = {
            slot: order
            for slot in self.inputs
            if (order := _axis_order(program.values[slot].strides)) != sorted(order)
            and program.maker(slot) is not None
        }
        written = {program.lineage(slot)[-1] for action in actions for slot in action.writes}
        self.overwritten = [slot for slot in self.inputs if program.lineage(slot)[-1] in written]

        self._instructions: list[Instruction] = []
        needed = set(self.outputs)
        for node, unit in zip(reversed(self.nodes), reversed(units), strict=True):
            reads = list(dict.fromkeys(slots[tensor] for tensor in graph.nodes[node].inputs))
            gives = [slots[tensor] for tensor in graph.products[node]]
            measures = (
                []
                if unit.actions[0].checkpoint
                else [s for s in unit.actions[0].makes if s in measured]
            )
            frees = list({*reads, *gives} - needed)
            self._instructions.append(
                Instruction(node, unit.actions, unit.checks, reads, gives, measures, frees)
            )
            needed.update(reads)
        self._instructions.reverse()
        self._functions: dict[bool, StageFunction] = {}

        found = [
            h
            for action in actions
            for part in (action.target, action.args, action.kwargs)
            for h in holes(part)
        ]
        self.members = [hole for hole in found if isinstance(hole, ModuleTensor | Submodule)]
        self._dtype_doubt = program.recording.dtype_doubt
        self._adapts = self._dtype_doubt or any(isinstance(h, Device | FloatType) for h in found)
        used = (program.values[slot] for action in actions for slot in action.reads)
        weights = [
            v for v in used if isinstance(v.source, ModuleTensor) and v.dtype.is_floating_point
        ]
        # Whether the half was moved or converted shows in its first weight, or else in its inputs.
        self._witness = (weights[0].source, weights[0].dtype) if weights else None
        self._dtypes = program.following_dtypes
        self._traced_device = program.recording.device
        # Beside an accelerator, these were on the CPU because something wants them there.
        beside = (s for s in self.inputs if program.values[s].device != self._traced_device)
        self._kept_on_cpu = [slot for slot in beside if program.values[slot].device.type == "cpu"]
        self._describe_turns(units)
        self._describe_changes(program, actions)

    def _describe_turns(self, units: list[Unit]) -> None:
        """How a call can turn out here to take another path: by values, lengths or axes."""
        self.decides = any(unit.decisions or unit.actions[-1].may_turn for unit in units)
        read = [h for unit in units for check in unit.checks for h in holes(check.formula)]
        axes = {hole.axis for hole in read if isinstance(hole, Extent)}
        actions = (action for unit in units for action in unit.actions)
        counts_vary = any(action.layout and not action.is_layer for action in actions)
        self.checks_ranks = None in axes
        self.checks_shapes = counts_vary or bool(axes - {None})

    def _describe_changes(self, program: Program, actions: list[Action]) -> None:
        """The buffers and weights that the nodes write to, and the Python state that they keep."""
        recording = program.recording
        own = set(actions)
        slots = {program.lineage(slot)[-1] for action in actions for slot in action.writes}
        slots.update(
            s for action in actions for s in action.reads if s in recording.changed_buffers
        )
        sources = (program.values[slot].source for slot in sorted(slots))
        self.changing = [source for source in sources if isinstance(source, ModuleTensor)]
        self.generators = recording.generators
        self.adds_hooks = any(action.adds_hooks for action in actions)
        self.residents = [r.place for r in recording.residents if not own.isdisjoint(r.actions)]

    def run(
        self,
        owner: nn.Module,
        tensors: Tensors,
        shapes: Shapes,
        after_node: AfterNode | None = None,
        *,
        protect: Iterable[int] | None = None,
        roots: Roots | None = None,
    ) -> Tensors:
        """The outputs, given at least the inputs. `shapes` gains those that others will need.

        Inputs that would be overwritten are copied first; `protect` narrows that to some slots.
        `after_node` gets each node's index, the slots that it gave, and the live tensors.
        `roots` may have a copy of the loss, to run in place of the one that was traced.
        """
        live = {slot: tensors[slot] for slot in self.inputs}
        for slot in self._kept_on_cpu:
            live[slot] = live[slot].cpu()
        for slot, order in self._axis_orders.items():
            live[slot] = _laid_out(live[slot], order)
        for slot in self.overwritten if protect is None else protect:
            live[slot] = live[slot].clone()
        for slot in self._measured_inputs:
            shapes[slot] = live[slot].shape
        scope = Scope(owner, live, shapes, roots=roots or {})
        if self._adapts:
            self._adapt(scope, tensors)
        self.function(probed=after_node is not None)(scope, after_node)
        return {slot: live[slot] for slot in self.outputs}

    def function(self, *, probed: bool) -> StageFunction:
        """The nodes as one function, which is generated when it is first wanted."""
        if probed not in self._functions:
            self._functions[probed] = generate(self._instructions, probed=probed)
        return self._functions[probed]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_functions": {}}

    def _adapt(self, scope: Scope, given: Tensors) -> None:
        pairs = [(self._dtypes[s], tensor) for s, tensor in given.items() if s in self._dtypes]
        if self._witness:
            pairs = [(self._witness[1], self._witness[0].fill(scope))]
        scope.device = pairs[0][1].device if pairs else self._traced_device
        scope.dtypes = {dtype: tensor.dtype for dtype, tensor in reversed(pairs)}
        for dtype in scope.dtypes if self._witness else ():
            FloatType(dtype, self._dtype_doubt).fill(scope)


def _axis_order(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis] if all(strides) else axis)


def _laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A wire makes tensors contiguous, and a later `view` may count on the traced order."""
    if tensor.dim() != len(order) or not tensor.is_contiguous():
        return tensor
    return (
        tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
    )
