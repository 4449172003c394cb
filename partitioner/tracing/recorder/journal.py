"""The growing list of a run's actions, in which a call can be folded into one after the fact."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from partitioner.introspection.internals import storage_id, version
from partitioner.introspection.modules import Names
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.statements import catching_line
from partitioner.introspection.templates import Nest, Path, leaves, map_leaves
from partitioner.tracing.actions import RESULT_CONSTANTS, Action, Checkpoint
from partitioner.tracing.formulas import measures_in
from partitioner.tracing.recorder.calls import Assumptions, CallStack, OpenCall
from partitioner.tracing.recorder.slots import Slots

_RANDOM_KINDS = ("rand", "normal", "uniform", "bernoulli", "empty")


@dataclass
class Arguments:
    """A call's arguments when it began: templates, and each tensor's slot and version."""

    args: Nest
    kwargs: Nest
    tensors: list[tuple[torch.Tensor, int, int]]
    leaves: list[Any]


@dataclass
class Modes:
    """What the model's code has done with train and eval mode, and has asked about gradients."""

    pretends_no_grad: bool
    asked_about_gradients: bool = False
    # The `training` flags that it has set, as in `self.backbone.eval()`.
    forced: dict[Path, bool] = field(default_factory=dict)
    # The modules that ran whole in a mode that was not forced, each with its call's first slot.
    ran_unforced: dict[Path, int] = field(default_factory=dict)

    def answer_about_gradients(self, truth: bool) -> bool:
        """Tracing always tracks gradients, but the model may be meant to run without them."""
        self.asked_about_gradients = True
        return truth and not self.pretends_no_grad

    def forced_within(self, path: Path) -> tuple[tuple[Path, bool], ...]:
        """The forced modes of the module at `path` and of its parts."""
        return tuple((own, mode) for own, mode in self.forced.items() if own[: len(path)] == path)


class Journal:
    """The actions so far, with the `slots` that they use and the `calls` that they are within."""

    def __init__(
        self,
        model: nn.Module,
        sandbox: Sandbox,
        constants: list[torch.Tensor],
        modes: Modes,
        now_s: Callable[[], float],
    ) -> None:
        self.sandbox = sandbox
        self.modes = modes
        self.names = Names(model)
        self.calls = CallStack()
        self.slots = Slots(model, self.names, self.calls, constants)
        self.values = self.slots.values
        self.actions: list[Action] = []
        self._checkpoint: Checkpoint | None = None
        self._now_s = now_s
        # What the latest call to return took.
        self._latest_s = 0.0

    def timed(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call. A machine's start-up cost falls in the first one, which is this."""
        start_s = self._now_s()
        result = function(*args, **kwargs)
        self._latest_s = self._now_s() - start_s
        return result

    def notice_catching(self) -> None:
        """Something is about to run that can fail. Actions cannot catch that, as the model may."""
        if self.calls and (line := catching_line(Journal.timed.__code__)):
            self.calls.mark(self.calls[-1], f"it catches the failure of an operation ({line})")

    def call(self, label: str) -> AbstractContextManager[OpenCall]:
        """Hold a call open."""
        self.notice_catching()
        return self.calls.holding(OpenCall(label, len(self.actions), len(self.values)))

    @contextmanager
    def checkpoint(self, *, reentrant: bool) -> Iterator[None]:
        """The actions recorded within make one node."""
        outer = self._checkpoint
        self._checkpoint = outer or Checkpoint(reentrant)
        try:
            yield
        finally:
            self._checkpoint = outer

    @property
    def is_within_a_node(self) -> bool:
        """Whether the latest actions are only a part of what will be one node."""
        return bool(self._checkpoint) or any(own.whole or own.whole_because for own in self.calls)

    def actions_of(self, call: OpenCall) -> list[Action]:
        """Those recorded since the call began."""
        return self.actions[call.first_action :]

    def fold(self, call: OpenCall, arguments: Arguments) -> tuple[list[int], list[int]]:
        """Forget what `call` did. Returns the outside slots that it used, and those it wrote."""
        inner = self.actions_of(call)
        written = {self.slots.root(slot) for action in inner for slot in action.writes}
        for action in inner:
            self.names.give_back(action.name)
        del self.actions[call.first_action :]
        call.assumed = Assumptions()
        for value in self.values[call.first_slot :]:
            value.hidden = value.source is None
        for tensor, slot, _ in arguments.tensors:
            self.slots.by_tensor[tensor] = slot
        outside = [slot for _, slot, _ in arguments.tensors]
        outside += sorted(slot for slot in call.used if self.values[slot].source is not None)
        call.used = {slot for slot in call.used if not self.values[slot].hidden}
        return outside, [slot for slot in outside if self.slots.root(slot) in written]

    def append(
        self, action: Action, arguments: Arguments, result: Any, *, ragged: bool = False
    ) -> Any:
        """Add an action that has run, and return its result for the model to go on with.

        A tensor that came through unchanged is replaced by a new view of itself. Dropout hands on
        its very input in eval mode, and later uses of the two must still be told apart.
        """
        values = self.values
        action.writes += [slot for t, slot, before in arguments.tensors if version(t) != before]
        self.slots.note_writes(action.writes)
        action.checkpoint = self._checkpoint
        action.first_s = self._latest_s
        self.actions.append(action)
        storages = {storage_id(tensor): slot for tensor, slot, _ in arguments.tensors}
        storages |= {storage_id(t): s for s in action.reads if (t := values[s].tensor) is not None}
        measured = measures_in(action.args) | measures_in(action.kwargs)
        ragged = ragged or any(values[slot].ragged for slot in (*action.reads, *measured))
        facts = self._facts_of_results(action, [s for s in measured if values[s].is_number])

        def adopt(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            known = self.slots.by_tensor.get(leaf)
            base = known if known in action.reads else storages.get(storage_id(leaf))
            is_ragged = leaf.dim() > 0 and (ragged if known is None else values[known].ragged)
            unchanged = known is not None and known not in action.writes
            if unchanged and not values[known].hidden and leaf.layout == torch.strided:
                with torch.enable_grad():
                    leaf = leaf.view_as(leaf)
            action.makes.append(self.slots.add(leaf, base=base, ragged=is_ragged, **facts))
            if known in action.writes and values[known].source is not None:
                self.slots.by_tensor[leaf] = known
            storages.setdefault(storage_id(leaf), action.makes[-1])
            return leaf

        for slot in action.writes if facts["varies"] else ():
            values[slot].varies = values[self.slots.root(slot)].varies = True
        if isinstance(result, torch.Tensor):
            return adopt(result)
        found = leaves(result)
        action.layout = tuple(isinstance(leaf, torch.Tensor) for leaf in found)
        action.constants = {k: own for k, own in enumerate(found) if type(own) in RESULT_CONSTANTS}
        return map_leaves(result, adopt)

    def _facts_of_results(self, action: Action, numbers: list[int]) -> dict[str, Any]:
        """The fields of a `Value` that follow from what the latest action reads."""
        read = [self.values[slot] for slot in action.reads]
        operands = read + [self.values[slot] for slot in numbers]
        is_drawn = any(word in action.kind.lower() for word in _RANDOM_KINDS)
        varies = is_drawn or any(value.varies for value in operands)
        is_fixed = all(v.is_weight or v.source is not None or not v.varies for v in operands)
        return {
            "maker": len(self.actions) - 1,
            "varies": varies,
            "by_chance": varies and all(value.by_chance for value in read if value.varies),
            "is_weight": is_fixed and any(value.is_weight for value in operands),
        }
