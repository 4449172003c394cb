"""What passes from one half to the next."""

from dataclasses import dataclass
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.execution.route import Route
from partitioner.execution.stages import Shapes, Tensors
from partitioner.introspection import internals


@dataclass(frozen=True)
class Boundary:
    """Tensors by slot, then one that lists shapes, if any pass."""

    slots: list[int]
    shape_ranks: dict[int, int]

    def pack(self, tensors: Tensors, shapes: Shapes) -> tuple[torch.Tensor, ...]:
        """The flat tuple that crosses."""
        packed = [_compact(tensors[slot]) for slot in self.slots]
        if self.shape_ranks:
            extents = [n for slot in self.shape_ranks for n in shapes[slot]]
            packed.append(torch.tensor(extents, dtype=torch.int64))
        return tuple(packed)

    def unpack(self, packed: tuple[Any, ...]) -> tuple[Tensors, Shapes]:
        """The reverse of `pack`."""
        count = len(self.slots) + 1 if self.shape_ranks else len(self.slots)
        if len(packed) != count or not all(isinstance(t, torch.Tensor) for t in packed):
            raise PartitionerError(
                "This half takes all of the tensors that the one before it returns, in the same "
                "train or eval mode: tail(*head(x))."
            )
        tensors = dict(zip(self.slots, packed, strict=False))
        shapes: Shapes = {slot: tensor.shape for slot, tensor in tensors.items()}
        if self.shape_ranks:
            extents = iter(packed[-1].tolist())
            for slot, rank in self.shape_ranks.items():
                shapes[slot] = tuple(next(extents) for _ in range(rank))
        return tensors, shapes


def boundaries(route: Route) -> list[Boundary]:
    """One after each stage but the last, which gets all that the end of the call needs."""
    program = route.program
    graph = program.graph
    found = []
    at_the_end = {*program.output_slots, *program.stored_slots, *route.copied_back}
    at_the_end.difference_update(route.withheld)
    ends = [tensor for tensor in program.results if program.slots[tensor] in at_the_end]
    head: set[int | None] = {None}  # It has the inputs, which no node made.
    for k, nodes in enumerate(route.stages[:-1]):
        head.update(nodes)
        rest = (node for later in route.stages[k + 1 :] for node in later)
        made = (t for t in ends if graph.tensors[t].producer in head)
        slots = [program.slots[tensor] for tensor in sorted({*program.cuts.entering(rest), *made})]
        wanted = program.output_shapes.union(*(later.shapes for later in route.runners[k + 1 :]))
        known = (s for s in sorted(wanted - set(slots)) if program.maker(s) in head)
        found.append(Boundary(slots, {slot: len(program.values[slot].shape) for slot in known}))
    return found


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Saving or pickling a small view would take its whole storage along."""
    # Inside `torch.func` a tensor has no storage.
    if tensor.layout != torch.strided or internals.is_inside_transform(tensor):
        return tensor
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
