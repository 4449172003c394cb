"""A traced model divided between a client and a server, as both of them see it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.core.units import format_dtype, format_shape
from partitioner.runtime.agreement import named_state
from partitioner.runtime.protocol import Run, with_tuples
from partitioner.runtime.traced import TracedMode, TracedWorkload
from partitioner.tracing.cutting import Cut, same_cut, stages_at
from partitioner.tracing.following import Premises
from partitioner.tracing.halves import Entrance
from partitioner.tracing.layers import is_scripted
from partitioner.tracing.optimizers import group_settings
from partitioner.tracing.stages import Runner, Shapes, Tensors

MAX_BATCH_SIZE = MAX_LENGTH = 2**16
Named = dict[str, torch.Tensor]


class Division:
    """The head, the server's stage and the last stage, which is empty unless the shape is a U.

    `owner` is the model, or a copy of it. On the wire a tensor goes by its index in the graph.
    """

    def __init__(self, traced: TracedMode, stages: list[list[int]], owner: nn.Module) -> None:
        self.program = program = traced.program
        self.traced, self.stages, self.owner = traced, stages, owner
        self.head, self.remote, self.last = (Runner(program, nodes) for nodes in [*stages, []][:3])
        flags = list(zip(owner.modules(), traced.flags, strict=True))
        self._flags = [(vars(module), flag) for module, flag in flags if not is_scripted(module)]
        self._scripted_flags = [(module, flag) for module, flag in flags if is_scripted(module)]
        graph, remote = program.graph, set(self.remote.nodes)
        read = (t for node in remote for t in graph.nodes[node].inputs)
        made = (t for node in sorted(remote) for t in graph.products[node])
        self.up = {
            str(t): program.slots[t] for t in read if graph.tensors[t].producer not in remote
        }
        self.down = {
            str(t): program.slots[t] for t in made if program.slots[t] in self.remote.outputs
        }
        self.premises, self.entrance = Premises(program.recording, owner), Entrance.of(program)
        self._example = {s: program.values[s].shape for s in self.entrance.example.slots.values()}
        self._example_batch_size = self.batch_size(self._example)
        self.labels = {name for name in self.up if graph.tensors[int(name)].is_label}
        # What crosses at full precision, either way.
        self.exact = self.labels | {str(t) for t in (*graph.outputs, *graph.written_back)}
        wanted = {*self.last.shapes, *program.output_shapes}
        self.shapes_down = sorted(slot for slot in wanted if program.maker(slot) in remote)
        self.loss_slot = program.output_slots[0] if program.recording.has_loss else None
        self.loss_is_remote = self.loss_slot in self.down.values()

    def set_flags(self) -> None:
        """Put every module in the mode that it was traced in."""
        for attributes, training in self._flags:
            attributes["training"] = training
        # TorchScript keeps its flag in compiled code, which only the slower assignment reaches.
        for module, training in self._scripted_flags:
            module.training = training

    def state(self, *runners: Runner) -> list[torch.Tensor]:
        """The owner's parameters and buffers that these stages use, and the loss's parameters."""
        model, nodes = self.program.recording.model, (node for r in runners for node in r.nodes)
        own = dict(zip(_state_of(model), _state_of(self.owner), strict=True))
        used = dict.fromkeys(tensor for node in nodes for tensor in self.program.state(node))
        return [own.get(t, t) for t in used if t in own or isinstance(t, nn.Parameter)]

    def leaves(self, tensors: Named, slots: Mapping[str, int]) -> Tensors:
        """What arrived, by slot, ready to gather gradients."""
        described = self.program.graph.tensors
        return {
            slot: tensors[name].requires_grad_(described[int(name)].needs_gradient)
            for name, slot in slots.items()
        }

    def batch_size(self, shapes: Shapes) -> int:
        """The length of the first input's first axis, given the inputs' shapes by slot."""
        return next((shapes[s][0] for s in self._example if shapes[s] and shapes[s][0]), 1)

    def resized(self, shapes: Shapes) -> list[tuple[int, int]]:
        """Which lengths of a call's inputs, other than the first, are not the example's."""
        pairs = (zip(own[1:], shapes[s][1:], strict=False) for s, own in self._example.items())
        return [(traced, given) for axes in pairs for traced, given in axes if traced != given]

    def check_arrival(self, tensors: Named, request: Run) -> Shapes:
        """Refuse what the example would not give at these sizes. Returns the shapes by slot."""
        shapes, batch_size = request.shapes, request.batch_size
        graph, values = self.program.graph, self.program.values
        if tensors.keys() != self.up.keys() or len(shapes) != len(self.remote.shapes):
            expected = ", ".join(graph.tensors[int(name)].name for name in self.up)
            raise PartitionerError(f"This cut takes exactly these tensors: {expected}.")
        if not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise PartitionerError(
                f"A batch of {batch_size} is outside the limits of 1 and {MAX_BATCH_SIZE}."
            )
        for name, slot in self.up.items():
            tensor, described = tensors[name], graph.tensors[int(name)]
            if name in self.labels:
                continue  # A loss may take classes in one step, and their probabilities in another.
            if tensor.dtype != values[slot].dtype or not self._fits(slot, tensor.shape, request):
                raise PartitionerError(
                    f"{described.name} arrived as {describe(tensor)}, and must be "
                    f"{described.describe()} but for its batch size."
                )
        by_slot = dict(zip(self.remote.shapes, shapes, strict=True))
        for slot, shape in by_slot.items():
            if not self._fits(slot, shape, request):
                raise PartitionerError(
                    f"A shape is {shape}, and must be {values[slot].shape} but for its batch size."
                )
        return by_slot

    def _fits(self, slot: int, shape: tuple[int, ...], request: Run) -> bool:
        """An axis stays as it is, follows an input's, or grows by the same with each sample."""
        if tuple(shape) == self.program.values[slot].shape:
            return True
        value, example = self.program.values[slot], self._example_batch_size
        grown = [n + n // example * (request.batch_size - example) for n in value.shape]
        if len(shape) != len(grown):
            # `squeeze` drops a batch of one.
            lengths = zip(value.shape, grown, strict=True)
            return list(shape) == [traced for traced, own in lengths if own != 1]
        return value.ragged or all(
            given in (traced, own) or ((traced, given) in request.resized and given <= MAX_LENGTH)
            for given, traced, own in zip(shape, value.shape, grown, strict=True)
        )


def divide(traced: TracedWorkload, at: Cut, mode: Mode) -> dict[Mode, Division]:
    """A client's divisions.

    One that trains can evaluate too: at the same cut if eval mode has it, or else on the device.
    """
    own, model = traced.in_mode(mode), traced.work.model
    graph = own.program.graph
    stages = stages_at(graph, at)
    if len(stages) > 3 or (isinstance(at, Plan) and "edge" in at.sources):
        raise PartitionerError("Only plans with one server can be run. This one has more stages.")
    divisions = {mode: Division(own, stages, model)}
    if mode == "training":
        if graph.nodes[-1].has_parameters and divisions[mode].loss_is_remote:
            raise PartitionerError(
                "The loss uses parameters, so it must run here. Use --private labels."
            )
        try:
            other = traced.in_mode("inference")
        except PartitionerError:
            return divisions  # The error comes again if the client is asked to evaluate.
        all_here = [list(range(len(other.program.units))), []]
        same = same_cut(other.program, own.program, stages, at)
        divisions["inference"] = Division(other, same or all_here, model)
    return divisions


def backward(pairs: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    """Run backward from each tensor that has a gradient."""
    if found := [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]:
        torch.autograd.backward(
            [tensor for tensor, _ in found], [gradient for _, gradient in found]
        )


def gradients(tensors: Tensors, slots: Mapping[str, int]) -> Named:
    """The gradients that have gathered in these leaves, by wire name."""
    return {name: grad for name, slot in slots.items() if (grad := tensors[slot].grad) is not None}


def update(optimizer: torch.optim.Optimizer | None) -> None:
    """Step, and drop the gradients."""
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def tune(optimizer: torch.optim.Optimizer | None, model: nn.Module, request: Run) -> None:
    """Take on any settings that the request brings, from now on."""
    if not optimizer or (request.lr is None and not request.updates):
        return
    keys = {tensor: key for key, tensor in named_state(model).items()} if request.updates else {}
    for group in optimizer.param_groups:
        given = request.updates.get(keys.get(group["params"][0], ""), {})
        known = group_settings(group)
        group.update((name, v) for name, v in with_tuples(given).items() if name in known)
        if request.lr is not None:
            group["lr"] = request.lr


def describe(tensor: torch.Tensor) -> str:
    """Such as `8x64 float32`."""
    return f"{format_shape(tensor.shape)} {format_dtype(tensor.dtype)}"


def _state_of(model: nn.Module) -> list[Any]:
    return [*model.parameters(), *model.buffers()]
