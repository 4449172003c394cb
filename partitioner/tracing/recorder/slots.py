"""The tensors that a run has seen. Each has a slot, which is its position in a list of values."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.introspection import internals
from partitioner.introspection.modules import Names, is_scripted, own_tensors
from partitioner.introspection.templates import Hole, ModuleTensor, leaves
from partitioner.tracing.actions import Value
from partitioner.tracing.formulas import Symbolic, measures_in
from partitioner.tracing.recorder.calls import CallStack


class Slots:
    """Finds a tensor's slot, and keeps a call whole if the tensor cannot be accounted for.

    `constants` are tensors that are known to outlive a run. `strangers` are those that were used,
    but were neither known nor seen being made.
    """

    def __init__(
        self, model: nn.Module, names: Names, calls: CallStack, constants: list[torch.Tensor]
    ) -> None:
        self.values: list[Value] = []
        self.strangers: list[torch.Tensor] = []
        self.by_tensor: Any = WeakIdKeyDictionary()
        self._calls = calls
        # The recorded writes to each storage, and each slot's version and writes at its last use.
        self._writes: Counter[int] = Counter()
        self._last_seen: dict[int, tuple[int, int]] = {}
        self._sources: dict[int, Any] = {id(tensor): tensor for tensor in constants}
        # As they are now: a run may put other tensors in the place of buffers.
        self._module_tensors = {id(module): own_tensors(module) for module in model.modules()}
        for module, tensors in reversed(self._module_tensors.items()):
            for name, tensor in tensors.items():
                self._sources[id(tensor)] = ModuleTensor((*names.paths[module], name))

    def add(self, tensor: torch.Tensor, /, **facts: Any) -> int:
        """Give `tensor` a new slot. `facts` are fields of its `Value`."""
        strided = tensor.layout == torch.strided and not tensor.is_nested
        if not strided and facts.get("maker") is not None:
            self._calls.keep_whole("it makes a sparse or nested tensor")
        shape = () if tensor.is_nested else tuple(tensor.shape)
        strides = tuple(tensor.stride()) if strided else ()
        slot = len(self.values)
        self.values.append(
            Value(shape, tensor.dtype, strides, tensor.requires_grad, tensor.device, **facts)
        )
        self.by_tensor[tensor] = slot
        self._last_seen[slot] = (internals.version(tensor), self._writes[self.root(slot)])
        return slot

    def of(self, tensor: torch.Tensor) -> int:
        """The slot of a tensor that is being used."""
        if (slot := self.by_tensor.get(tensor)) is None:
            if id(tensor) not in self._sources:
                self.strangers.append(tensor)
                self._calls.keep_whole("it uses a tensor that was made out of the tracer's sight")
            source = self._sources.get(id(tensor), tensor)
            is_weight = isinstance(tensor, nn.Parameter)
            slot = self.add(tensor, source=source, tensor=tensor, is_weight=is_weight)
        self.values[slot].gains_gradient |= tensor.requires_grad
        version = internals.version(tensor)
        writes = self._writes[self.root(slot)]
        old_version, old_writes = self._last_seen[slot]
        self._last_seen[slot] = (version, writes)
        if version != old_version and writes == old_writes and self.values[slot].source is None:
            reason = "it uses a tensor that was written out of the tracer's sight"
            self._calls.keep_whole(reason, since=slot)
        self._use(slot)
        return int(slot)

    def of_module(self, module: nn.Module) -> list[int]:
        """The slots of a module's parameters and buffers, its children's included."""
        own = (self._module_tensors.get(id(part), {}).values() for part in module.modules())
        return [self.of(tensor) for tensors in own for tensor in tensors if tensor is not None]

    def root(self, slot: int) -> int:
        """The slot that first had this storage."""
        while (base := self.values[slot].base) is not None:
            slot = base
        return slot

    def note_writes(self, slots: list[int]) -> None:
        """An action has written to these."""
        self._writes.update(map(self.root, slots))

    def use_shapes(self, formula: Hole) -> None:
        """Note that the running code depends on the shapes and numbers in a formula."""
        for slot in measures_in(formula):
            self._use(slot)

    def _use(self, slot: int) -> None:
        if self.values[slot].hidden:
            reason = "it uses a tensor that a module made and did not return"
            self._calls.keep_whole(reason, since=slot)
        self._calls.current.used.add(slot)

    def has_other_weights(self, module: nn.Module) -> bool:
        """Whether a parameter has been swapped for now, as `torch.func.functional_call` does."""
        return any(
            self._module_tensors.get(id(part), {}).get(name) is not tensor
            for part in module.modules()
            if not is_scripted(part)
            for name, tensor in internals.parameters(part).items()
        )

    def refuse_captures(self, arguments: Any) -> None:
        """A function that holds this run's tensors would hold them in every later run too."""
        for leaf in leaves(arguments):
            cells = [cell.cell_contents for cell in getattr(leaf, "__closure__", None) or ()]
            for held in leaves((cells, getattr(leaf, "__defaults__", None))):
                slot = self.by_tensor.get(held) if isinstance(held, torch.Tensor) else None
                is_of_this_run = slot is not None and self.values[slot].source is None
                if is_of_this_run or isinstance(held, Symbolic):
                    self._calls.keep_whole("it passes on a function that holds one of its tensors")
