"""A route divided between a client and a server, as both of them see it."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Tensor
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.core.units import format_dtype, format_shape
from partitioner.execution import (
    Call,
    CutChoice,
    Route,
    Runner,
    Shapes,
    Tensors,
    same_cut,
    stages_at,
)
from partitioner.introspection import internals
from partitioner.introspection.modules import Names, is_predictable, is_scripted
from partitioner.introspection.places import LOSS, MODEL, Place, Roots, walk
from partitioner.introspection.templates import ModuleTensor, OtherPath, Scope, Submodule
from partitioner.runtime.logs import logs_of
from partitioner.runtime.protocol import Blueprint
from partitioner.runtime.traced import TracedMode, TracedWorkload
from partitioner.wire import exact_tensors

# A shape that crosses without its tensor may have the server allocate that many values.
MAX_ELEMENTS = 2**31
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
Named = dict[str, torch.Tensor]


class Division(Route):
    """The head, the server's stage and the last stage, which is empty unless the shape is a U.

    On the wire a tensor goes by its index in the graph. `cut` tells a client's cuts apart.
    """

    def __init__(
        self, traced: TracedMode, stages: list[list[int]], number: int = 0, cut: int = 0
    ) -> None:
        super().__init__(traced.program, stages, number)
        program = traced.program
        self.traced = traced
        self.cut = cut
        self.head, self.remote, self.last = [*self.runners, Runner(program, [])][:3]
        self._flags: dict[int, tuple[list[tuple[Any, bool]], list[tuple[Any, bool]]]] = {}
        graph = program.graph
        remote = set(self.remote.nodes)
        self.up = {str(tensor): program.slots[tensor] for tensor in self.remote.input_tensors}
        self.down = {str(tensor): program.slots[tensor] for tensor in self.remote.output_tensors}
        self.labels = {name for name in self.up if self.described(name).is_label}
        self.result_slots = [program.slots[tensor] for tensor in program.results]
        wanted = {*self.last.shapes, *program.output_shapes}
        self.shapes_down = sorted(slot for slot in wanted if program.maker(slot) in remote)
        self.loss_slot = program.output_slots[0] if program.recording.has_loss else None
        self.loss_is_remote = self.loss_slot in self.down.values()
        used = {program.slots[t] for t, readers in enumerate(graph.consumers) if readers}
        self._without_gradient = [
            slot
            for slot in program.recording.inputs
            if program.recording.has_loss
            and slot in used
            and not program.values[slot].needs_gradient
        ]
        self.place_at = Names(program.recording.model).place_at
        self._describe_the_servers_state()

    @cached_property
    def exact(self) -> set[str]:
        """What crosses as it is, either way, unless a calibration has measured a codec on it."""
        return {str(t) for t in exact_tensors(self.program.graph) | self.program.results}

    def described(self, name: str) -> Tensor:
        """What the graph says of the tensor that has this name on the wire."""
        return self.program.graph.tensors[int(name)]

    def going_up(self, tensors: Tensors) -> Named:
        """Those of `tensors` that cross to the server, by their names on the wire."""
        return {name: tensors[slot] for name, slot in self.up.items()}

    def _describe_the_servers_state(self) -> None:
        program = self.program
        recording = self.program.recording
        self.remote_actions = [s for node in self.remote.nodes for s in program.units[node].actions]
        sources = (program.values[slot].source for s in self.remote_actions for slot in s.reads)
        # Tensors that are neither parameters nor buffers.
        self.constants = [source for source in sources if isinstance(source, torch.Tensor)]
        own = set(self.remote_actions)
        self.residents = [r for r in recording.residents if not own.isdisjoint(r.actions)]
        self.logs = logs_of(self.residents)
        kept = [r for r in self.residents if r.place.root in (MODEL, LOSS) and not r.is_generator]
        self.read_state = [resident.place for resident in kept if resident.is_read]
        self.write_only_state = [resident.place for resident in kept if not resident.is_read]
        # The statistics of torch's own layers are treated as weights are, and come with a fetch.
        written = self._buffers_among(self.remote.changing)
        self.server_state: list[Place] = [*self.read_state, *self.write_only_state, *written]
        self.writes_weights = len(written) < len(self.remote.changing)
        # Those that an action is handed, where others lie in a module that is called whole.
        self.loose_buffers = self._buffers_among(self.remote.members)

    def _buffers_among(self, members: Iterable[ModuleTensor | Submodule]) -> list[Place]:
        tree = Scope(self.program.recording.model, {}, {})
        return [
            self.place_at(state.path[:-1]).child(internals.BUFFERS).child(state.path[-1])
            for state in members
            if isinstance(state, ModuleTensor)
            and state.path[-1] in internals.buffers(module := tree.module(state.path[:-1]))
            and not is_predictable(module)
        ]

    def blueprint(self) -> Blueprint:
        """What the other side checks its own division against."""
        traced = self.traced
        graph = self.program.graph
        return Blueprint(traced.mode, self.number, graph, traced.settings, self.stages, self.cut)

    def may_overlap(self, *, tentative: bool) -> bool:
        """Whether a call gives the same result while others are under way.

        That holds without state. In training, running statistics are no obstacle either: each
        machine updates its own in order, and no gradient reads them. But they could not be put back
        for a `tentative` call alone.
        """
        return not self.program.graph.states or (self._keeps_only_statistics and not tentative)

    @cached_property
    def _keeps_only_statistics(self) -> bool:
        recording = self.program.recording
        changing = [state for runner in self.runners for state in runner.changing]
        return (
            self.traced.mode == "training"
            and not (recording.state or recording.residents or self.program.overwritten)
            and all(state.path[-1] in _STATISTICS for state in changing)
            and not self._buffers_among(changing)
        )

    def admit(self, roots: Roots, args: Any, kwargs: Any, labels: Any = None) -> Call:
        """Gradients cross only where the trace had them, so an input that needs one matters."""
        call = super().admit(roots, args, kwargs, labels)
        if any(call.given[slot].requires_grad for slot in self._without_gradient):
            raise OtherPath("An input needs a gradient, and the example's did not.")
        return call

    def placed(self, call: Call) -> Tensors:
        """The call's inputs, each on the device that the trace had it on."""
        values = self.program.values
        elsewhere = {s: t for s, t in call.given.items() if t.device != values[s].device}
        if elsewhere:
            call.moved_from = elsewhere
            call.given = call.given | {s: t.to(values[s].device) for s, t in elsewhere.items()}
        return call.given

    def finish(self, call: Call, owner: nn.Module, tensors: Tensors) -> Any:
        """Inputs that were moved get their writes too, and outputs go back to their device."""
        if not call.moved_from:
            return super().finish(call, owner, tensors)
        program = self.program
        device = next(iter(call.moved_from.values())).device
        outputs = (s for s in program.output_slots if s not in program.stored_slots)
        moved = {s: tensors[s].to(device) for s in outputs if s in program.following_dtypes}
        output = super().finish(call, owner, tensors | moved)
        for slot in call.moved_from.keys() & program.overwritten:
            call.moved_from[slot].copy_(call.given[slot])
        return output

    def set_flags(self, owner: nn.Module) -> None:
        """Put every module of the model, or of a copy, in the mode that it was traced in."""
        if id(owner) not in self._flags:
            flags = list(zip(owner.modules(), self.traced.flags, strict=True))
            self._flags[id(owner)] = (
                [(vars(module), flag) for module, flag in flags if not is_scripted(module)],
                [(module, flag) for module, flag in flags if is_scripted(module)],
            )
        plain, scripted = self._flags[id(owner)]
        for attributes, training in plain:
            attributes["training"] = training
        # TorchScript keeps its flag in compiled code, which only the slower assignment reaches.
        for module, training in scripted:
            module.training = training

    def state(self, owner: nn.Module, *runners: Runner) -> list[torch.Tensor]:
        """The parameters and buffers of `owner` that these stages use, and the loss's own."""
        program = self.program
        tree = Scope(owner, {}, {})
        found: list[Any] = []
        for runner in runners:
            for member in (member.fill(tree) for member in runner.members):
                if isinstance(member, nn.Module):
                    found += [*member.parameters(), *member.buffers()]
            actions = (action for node in runner.nodes for action in program.units[node].actions)
            for source in (
                program.values[slot].source for action in actions for slot in action.reads
            ):
                if isinstance(source, ModuleTensor):
                    found.append(source.fill(tree))
                elif isinstance(source, nn.Parameter):
                    found.append(source)
        return list({id(tensor): tensor for tensor in found if tensor is not None}.values())

    def changed_by_a_call(self, owner: nn.Module) -> list[torch.Tensor]:
        """The tensors of `owner` whose copies on the server a call writes to or trains."""
        tree = Scope(owner, {}, {})
        changed = [state.fill(tree) for state in self.remote.changing]
        if self.traced.mode == "training":
            used = self.state(owner, self.remote)
            changed += [t for t in used if isinstance(t, nn.Parameter) and t.requires_grad]
        return changed

    def leaves(self, tensors: Named, slots: Mapping[str, int]) -> Tensors:
        """What arrived, by slot, on the device that the trace had it on, ready for gradients."""
        values = self.program.values
        return {
            slot: tensors[name]
            .to(values[slot].device)
            .requires_grad_(self.described(name).needs_gradient)
            for name, slot in slots.items()
        }

    def check_arrival(self, tensors: Named, shapes: list[tuple[int, ...]]) -> Shapes:
        """Refuse what is plainly not for this cut. Returns the shapes by slot.

        Which lengths fit is for the model's own layers to say, as it is in the unsplit model.
        """
        values = self.program.values
        if tensors.keys() != self.up.keys() or len(shapes) != len(self.remote.shapes):
            expected = ", ".join(self.described(name).name for name in self.up)
            raise PartitionerError(f"This cut takes exactly these tensors: {expected}.")
        for name, slot in self.up.items():
            if tensors[name].dtype != values[slot].dtype and name not in self.labels:
                raise PartitionerError(self.unlike_the_example(tensors))
        for shape in (*shapes, *(tensor.shape for tensor in tensors.values())):
            if min(shape, default=0) < 0 or math.prod(max(1, n) for n in shape) > MAX_ELEMENTS:
                raise PartitionerError(
                    f"A shape of {format_shape(shape)} is outside the limit of 2**31 values."
                )
        return dict(zip(self.remote.shapes, shapes, strict=True))

    def unlike_the_example(self, tensors: Named) -> str:
        """A sentence for each tensor that arrived in another form than the example's."""
        pairs = ((self.described(name), t) for name, t in tensors.items())
        return " ".join(
            f"{traced.name} arrived as {describe(tensor)}, not {traced.describe()}."
            for traced, tensor in pairs
            if describe(tensor) != traced.describe()
        )


def divide(traced: TracedWorkload, at: CutChoice, mode: Mode, cut: int = 0) -> dict[Mode, Division]:
    """A client's divisions.

    One that trains can evaluate too: at the same cut if eval mode has it, or else on the device.
    """
    own = traced.in_mode(mode)
    graph = own.program.graph
    stages = stages_at(graph, at)
    if len(stages) > 3 or (isinstance(at, Plan) and "edge" in at.sources):
        raise PartitionerError("Only plans with one server can be run. This one has more stages.")
    divisions = {mode: Division(own, stages, cut=cut)}
    if mode == "training":
        if graph.nodes[-1].has_parameters and divisions[mode].loss_is_remote:
            raise PartitionerError(
                "The loss uses parameters, so it must run here. Use --private labels."
            )
        try:
            other = traced.in_mode("inference")
        except PartitionerError:
            return divisions  # The error comes again if the client is asked to evaluate.
        same = same_cut(other.program, own.program, stages, at)
        evaluating = Division(other, same or all_on_the_device(other))
        if _reads_what_training_keeps(evaluating, own, traced.roots):
            evaluating = Division(other, all_on_the_device(other))
        divisions["inference"] = evaluating
    return divisions


def _reads_what_training_keeps(division: Division, training: TracedMode, roots: Roots) -> bool:
    """Whether the server would take a plain tensor for a constant that training writes to."""
    recording = training.program.recording
    kept = {id(part) for p in recording.state for _, part in walk(p, p.get(roots))}
    return not kept.isdisjoint(map(id, division.constants))


def all_on_the_device(traced: TracedMode) -> list[list[int]]:
    """The stages that leave the server nothing."""
    return [list(range(len(traced.program.units))), []]


def backward(pairs: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    """Run backward from each tensor that has a gradient."""
    if found := [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]:
        torch.autograd.backward(
            [tensor for tensor, _ in found], [gradient.to(t.device) for t, gradient in found]
        )


def gradients(tensors: Tensors, slots: Mapping[str, int]) -> Named:
    """The gradients that have gathered in these leaves, by wire name."""
    return {name: grad for name, slot in slots.items() if (grad := tensors[slot].grad) is not None}


def update(optimizer: torch.optim.Optimizer | None) -> None:
    """Step, and drop the gradients."""
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def describe(tensor: torch.Tensor) -> str:
    """Such as `8x64 float32`."""
    return f"{format_shape(tensor.shape)} {format_dtype(tensor.dtype)}"
