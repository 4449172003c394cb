"""Writing down a call: templates for its arguments, and the modes that it runs in."""

from typing import Any

import torch

from partitioner.introspection import internals
from partitioner.introspection.bytecode import spelled_dtypes
from partitioner.introspection.origins import source_line
from partitioner.introspection.templates import Device, FloatType, Slot, make_template
from partitioner.tracing.actions import Action
from partitioner.tracing.formulas import Formula, Symbolic
from partitioner.tracing.recorder.journal import Arguments, Journal

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Capture:
    """A device or dtype that the model read from a tensor becomes a hole, to follow `.to()`."""

    def __init__(self, journal: Journal, device: torch.device) -> None:
        self._journal = journal
        # Where the model runs. The device of a tensor that stays on the CPU is not followed.
        self._device = device
        self._outer_autocast = autocast_depth()
        self._read_at: dict[torch.device | torch.dtype, int] = {}
        # Each text that `tensor.type()` gave, with its hole. The same text written out is not one.
        self._type_names: dict[int, tuple[str, Formula]] = {}

    def was_read(self, fact: Any) -> None:
        """The model has asked a tensor something, and got `fact`."""
        if (isinstance(fact, torch.device) and fact == self._device) or (
            isinstance(fact, torch.dtype) and fact.is_floating_point
        ):
            self._read_at[fact] = len(self._journal.actions)

    def type_was_read(self, name: str, tensor: torch.Tensor) -> None:
        """The model has got `name`, such as `torch.FloatTensor`, from `tensor.type()`."""
        dtype = FloatType(tensor.dtype, None) if tensor.is_floating_point() else tensor.dtype
        device = Device() if tensor.device == self._device else tensor.device
        self._type_names[id(name)] = (name, Formula(_type_name, (dtype, device)))

    def arguments(self, args: Args, kwargs: Kwargs) -> Arguments:
        """The arguments of a call that is about to run."""
        tensors = []
        leaves = []

        def convert(leaf: Any) -> Any:
            leaves.append(leaf)
            if isinstance(leaf, torch.Tensor):
                tensors.append((leaf, self._journal.slots.of(leaf), internals.version(leaf)))
            return self.hole(leaf)

        return Arguments(
            make_template(list(args), convert), make_template(kwargs, convert), tensors, leaves
        )

    def hole(self, leaf: Any) -> Any:
        """What stands for `leaf` in a template."""
        journal = self._journal
        if isinstance(leaf, torch.Tensor):
            source = journal.values[slot := journal.slots.of(leaf)].source
            return Slot(slot) if source is None else source
        if isinstance(leaf, Symbolic):
            journal.slots.use_shapes(leaf.formula)
            return leaf.formula
        if id(leaf) in self._type_names:
            return self._type_names[id(leaf)][1]
        if isinstance(leaf, torch.device) and leaf in self._read_at:
            return Device()
        if isinstance(leaf, torch.dtype) and leaf in self._read_at:
            just_read = self._read_at[leaf] == len(journal.actions)
            certain = just_read or leaf not in spelled_dtypes()
            return FloatType(leaf, None if certain else source_line())
        return leaf

    def action(
        self, kind: str, target: Any, arguments: Arguments, name: str | None = None
    ) -> Action:
        """An action in the innermost open call."""
        journal = self._journal
        module = journal.calls.current.label
        return Action(
            name or journal.names.for_operation(module, kind),
            kind,
            module,
            target,
            arguments.args,
            arguments.kwargs,
            reads=[slot for _, slot, _ in arguments.tensors],
            no_grad=not torch.is_grad_enabled(),
            autocast=autocast_settings() if autocast_depth() > self._outer_autocast else (),
        )


def _type_name(dtype: torch.dtype, device: torch.device | None) -> str:
    return torch.empty(0, dtype=dtype, device=device).type()


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def autocast_settings() -> tuple[tuple[str, torch.dtype, bool], ...]:
    """The arguments of `torch.autocast` that give its present state, for each kind of device."""
    if not hasattr(torch, "get_autocast_dtype"):  # torch 2.3
        cpu = ("cpu", torch.get_autocast_cpu_dtype(), torch.is_autocast_cpu_enabled())
        cuda = ("cuda", torch.get_autocast_gpu_dtype(), torch.is_autocast_enabled())
        return (cpu, cuda) if torch.cuda.is_available() else (cpu,)
    # MPS got autocast in torch 2.5, as it did `torch.mps.is_available`.
    has_mps = hasattr(torch.mps, "is_available") and torch.mps.is_available()
    present = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": has_mps}
    kinds = [kind for kind, is_present in present.items() if is_present]
    return tuple((k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds)
