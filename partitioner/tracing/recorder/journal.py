"""The growing record of a run, in which a call can be folded into one action after the fact.

Everything is recorded, down to single operations. If something turns up that actions cannot repeat,
the innermost open call around it is marked. When that call returns, its actions are replaced by the
call itself. If even that cannot be repeated, the mark moves outwards, at worst to the model.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.core.errors import PartitionerError
from partitioner.introspection.modules import Names, is_scripted, own_tensors
from partitioner.introspection.origins import source_line
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.statements import catching_line
from partitioner.introspection.templates import Hole, ModuleTensor, Nest, Path, leaves, map_leaves
from partitioner.tracing.actions import RESULT_CONSTANTS, Action, Checkpoint, Fact, Value
from partitioner.tracing.formulas import Check, Symbolic, measures_in
from partitioner.tracing.state import Touch

_RANDOM_KINDS = ("rand", "normal", "uniform", "bernoulli", "empty")


@dataclass
class Arguments:
    """A call's arguments when it began: templates, and each tensor's slot and version."""

    args: Nest
    kwargs: Nest
    tensors: list[tuple[torch.Tensor, int, int]]
    leaves: list[Any]


@dataclass(eq=False)
class OpenCall:
    """A call that is still running, with the lengths of the journal's lists when it began."""

    label: str
    actions: int
    values: int
    checks: int
    modes: int
    notes: int
    touches: int
    code: int
    doubts: int
    facts: int
    whole_because: str | None = None
    # Whole by its nature, so that no note is needed.
    whole: bool = False
    # Every reason to keep it whole is also checked at each call.
    checked: bool = True
    # It set an attribute of a module.
    has_effects: bool = False
    adds_hooks: bool = False
    # It uses Python state that traced code uses too, so it must not become one action.
    shares_state: bool = False
    used: set[int] = field(default_factory=set)


def version(tensor: torch.Tensor) -> int:
    """A count that rises with each write."""
    return 0 if tensor.is_inference() else tensor._version


def _storage(tensor: torch.Tensor) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except (NotImplementedError, RuntimeError):  # Sparse tensors, and those inside torch.func.
        return id(tensor)


class Journal:
    """Values, actions and checks so far. `constants` are tensors known to outlive a run."""

    def __init__(
        self,
        model: nn.Module,
        sandbox: Sandbox,
        constants: list[torch.Tensor],
        now_s: Callable[[], float],
    ) -> None:
        self._now_s = now_s
        self.names = Names(model)
        self.sandbox = sandbox
        self.values: list[Value] = []
        self.actions: list[Action] = []
        self.checks: list[Check] = []
        self.modes: list[tuple[Path, bool]] = []
        self.notes: list[str] = []
        self.touches: list[Touch] = []
        # The user's functions that the running code could reach.
        self.code: list[CodeType] = []
        # Places whose path may depend on a dtype.
        self.doubts: list[str] = []
        self.facts: list[Fact] = []
        self.generators: dict[int, torch.Generator] = {}
        # The `training` flags that the model's own code has set, as in `self.backbone.eval()`.
        self.forced_modes: dict[Path, bool] = {}
        # Modules that ran whole in a mode that was not forced, and the count of values before.
        self.ran_unforced: dict[Path, int] = {}
        self.pretends_no_grad = self.asked_about_gradients = False
        self._writes: Counter[int] = Counter()
        self._last_seen: dict[int, tuple[int, int]] = {}
        self.calls: list[OpenCall] = []
        self.checkpoint: Checkpoint | None = None
        self.data_reads = 0
        # How many of those gave one number, which could be carried.
        self.number_reads = 0
        self.stays_whole_because: str | None = None
        # The labels of the modules whose constants were not the same in two earlier runs.
        self.unsteady: frozenset[str] = frozenset()
        # What the latest call to return took.
        self.latest_s = 0.0
        self.strangers: list[torch.Tensor] = []
        self._slots: Any = WeakIdKeyDictionary()
        self._sources: dict[int, Any] = {id(tensor): tensor for tensor in constants}
        # As it is now: a run may put other tensors in the place of buffers.
        self._state = {id(m): own_tensors(m) for m in model.modules()}
        for module, tensors in reversed(self._state.items()):
            for name, tensor in tensors.items():
                self._sources[id(tensor)] = ModuleTensor((*self.names.paths[module], name))

    def timed(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call. A machine's start-up cost falls in the first one, which is this."""
        start_s = self._now_s()
        result = function(*args, **kwargs)
        self.latest_s = self._now_s() - start_s
        return result

    def add_value(self, tensor: torch.Tensor, /, **facts: Any) -> int:
        """Give `tensor` a new slot."""
        strided = tensor.layout == torch.strided and not tensor.is_nested
        if not strided and facts.get("maker") is not None:
            self.keep_whole("it makes a sparse or nested tensor")
        shape = () if tensor.is_nested else tuple(tensor.shape)
        strides = tuple(tensor.stride()) if strided else ()
        self.values.append(
            Value(shape, tensor.dtype, strides, tensor.requires_grad, tensor.device, **facts)
        )
        self._slots[tensor] = slot = len(self.values) - 1
        self._last_seen[slot] = (version(tensor), self._writes[self.root(slot)])
        return len(self.values) - 1

    def slot(self, tensor: torch.Tensor) -> int:
        """The slot of a tensor that is being used."""
        if (slot := self._slots.get(tensor)) is None:
            if id(tensor) not in self._sources:
                self.strangers.append(tensor)
                self.keep_whole("it uses a tensor that was made out of the tracer's sight")
            slot = self.add_value(
                tensor,
                source=self._sources.get(id(tensor), tensor),
                tensor=tensor,
                is_weight=isinstance(tensor, nn.Parameter),
            )
        self.values[slot].gains_gradient |= tensor.requires_grad
        now = (version(tensor), self._writes[self.root(slot)])
        before = self._last_seen.get(slot, now)
        self._last_seen[slot] = now
        if before[0] != now[0] and before[1] == now[1] and self.values[slot].source is None:
            self.keep_whole(
                "it uses a tensor that was written out of the tracer's sight", since=slot
            )
        self.use(slot)
        return int(slot)

    def state_slots(self, module: nn.Module) -> list[int]:
        """The slots of a module's parameters and buffers, its children's included."""
        own = (self._state.get(id(part), {}).values() for part in module.modules())
        return [self.slot(tensor) for tensors in own for tensor in tensors if tensor is not None]

    def has_other_weights(self, module: nn.Module) -> bool:
        """Whether a parameter has been swapped for now, as `torch.func.functional_call` does."""
        return any(
            self._state.get(id(part), {}).get(name) is not tensor
            for part in module.modules()
            if not is_scripted(part)
            for name, tensor in part._parameters.items()
        )

    def note_fact(self, slot: int, name: str, value: Any) -> None:
        """Traced code has read an attribute of a tensor that outlives the run."""
        if (source := self.values[slot].source) is not None:
            self.facts.append(Fact(source, name, value))

    def use(self, slot: int) -> None:
        """Note that the running code depends on a slot."""
        value = self.values[slot]
        if value.hidden:
            self.keep_whole("it uses a tensor that a module made and did not return", since=slot)
        if self.calls:
            self.calls[-1].used.add(slot)

    def use_shapes(self, formula: Hole) -> None:
        """Note that the running code depends on the shapes and numbers in a formula."""
        for slot in measures_in(formula):
            self.use(slot)

    def root(self, slot: int) -> int:
        """The slot that first had this storage."""
        while (base := self.values[slot].base) is not None:
            slot = base
        return slot

    def keep_whole(self, reason: str, *, since: int | None = None, checked: bool = False) -> None:
        """Mark the innermost call, or the innermost one that began before the slot `since`.

        What is `checked` again at each call does not mark the model itself: keeping all of it in
        one piece for an `if` or an `assert` would leave nothing to cut.
        """
        for call in reversed(self.calls):
            if since is None or call.values <= since or call is self.calls[0]:
                return self.mark(call, f"{reason} ({source_line()})", checked=checked)
        return None

    def notice_catching(self) -> None:
        """Something is about to run that can fail. Actions cannot catch that, as the model may."""
        if self.calls and (line := catching_line(Journal.timed.__code__)):
            self.mark(self.calls[-1], f"it catches the failure of an operation ({line})")

    def escalate(self, reason: str) -> None:
        """Pass the innermost call's mark on to the call around it."""
        if len(self.calls) < 2:
            raise PartitionerError(f"Cannot trace: {reason}. Pass it all that it needs.")
        inner = self.calls[-1]
        outer = self.calls[-2]
        self.mark(outer, reason, checked=inner.checked and not inner.whole)

    def mark(self, call: OpenCall, reason: str, *, checked: bool = False) -> None:
        """Have a call folded when it returns."""
        if not (checked and call is self.calls[0]):
            call.whole_because = call.whole_because or reason
            call.checked = call.checked and checked

    def refuse_captures(self, arguments: Any) -> None:
        """A function that holds this run's tensors would hold them in every later run too."""
        for leaf in leaves(arguments):
            cells = [cell.cell_contents for cell in getattr(leaf, "__closure__", None) or ()]
            for held in leaves((cells, getattr(leaf, "__defaults__", None))):
                slot = self._slots.get(held) if isinstance(held, torch.Tensor) else None
                if isinstance(held, Symbolic) or (
                    slot is not None and self.values[slot].source is None
                ):
                    self.keep_whole("it passes on a function that holds one of its tensors")

    def answer_about_gradients(self, truth: bool) -> bool:
        """Tracing always tracks gradients, but the model may be meant to run without them."""
        self.asked_about_gradients = True
        return truth and not self.pretends_no_grad

    def forced_within(self, path: Path) -> tuple[tuple[Path, bool], ...]:
        """The forced modes of the module at `path` and of its parts."""
        return tuple(item for item in self.forced_modes.items() if item[0][: len(path)] == path)

    @contextmanager
    def call(self, label: str) -> Iterator[OpenCall]:
        """Hold a call open."""
        self.notice_catching()
        lists = (
            self.actions,
            self.values,
            self.checks,
            self.modes,
            self.notes,
            self.touches,
            self.code,
            self.doubts,
            self.facts,
        )
        self.calls.append(call := OpenCall(label, *map(len, lists)))  # type: ignore[arg-type]
        try:
            yield call
        finally:
            self.calls.pop()
            if self.calls:
                self.calls[-1].used |= call.used
                self.calls[-1].has_effects |= call.has_effects
                self.calls[-1].adds_hooks |= call.adds_hooks
                self.calls[-1].shares_state |= call.shares_state

    def fold(self, call: OpenCall, arguments: Arguments) -> tuple[list[int], list[int]]:
        """Forget what `call` did. Returns the outside slots that it used, and those it wrote."""
        inner = self.actions[call.actions :]
        written = {self.root(slot) for action in inner for slot in action.writes}
        for action in inner:
            self.names.give_back(action.name)
        del self.actions[call.actions :], self.checks[call.checks :]
        del self.modes[call.modes :], self.notes[call.notes :]
        del self.doubts[call.doubts :], self.facts[call.facts :]
        for value in self.values[call.values :]:
            value.hidden = value.source is None
        for tensor, slot, _ in arguments.tensors:
            self._slots[tensor] = slot
        outside = [slot for _, slot, _ in arguments.tensors]
        outside += sorted(slot for slot in call.used if self.values[slot].source is not None)
        call.used = {slot for slot in call.used if not self.values[slot].hidden}
        return outside, [slot for slot in outside if self.root(slot) in written]

    def append(
        self, action: Action, arguments: Arguments, result: Any, *, ragged: bool = False
    ) -> Any:
        """Add an action that has run, and return its result for the model to go on with.

        A tensor that came through unchanged is replaced by a new view of itself. Dropout hands on
        its very input in eval mode, and later uses of the two must still be told apart.
        """
        action.writes += [slot for t, slot, before in arguments.tensors if version(t) != before]
        self._writes.update(map(self.root, action.writes))
        action.checkpoint = self.checkpoint
        action.first_s = self.latest_s
        self.actions.append(action)
        storages = {_storage(t): slot for t, slot, _ in arguments.tensors}
        storages |= {
            _storage(t): s for s in action.reads if (t := self.values[s].tensor) is not None
        }
        drawn = any(word in action.kind.lower() for word in _RANDOM_KINDS)
        measured = measures_in(action.args) | measures_in(action.kwargs)
        numbers = [slot for slot in measured if self.values[slot].is_number]
        varies = drawn or any(self.values[slot].varies for slot in (*action.reads, *numbers))
        # Random, and owing nothing to the input or the weights.
        sources = [value.by_chance for slot in action.reads if (value := self.values[slot]).varies]
        by_chance = varies and all(sources)
        operands = [self.values[slot] for slot in (*action.reads, *numbers)]
        fixed = all(v.is_weight or v.source is not None or not v.varies for v in operands)
        is_weight = fixed and any(value.is_weight for value in operands)
        sized_by = [*action.reads, *measured]
        ragged = ragged or any(self.values[slot].ragged for slot in sized_by)

        def adopt(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            known = self._slots.get(leaf)
            base = known if known in action.reads else storages.get(_storage(leaf))
            own_ragged = ragged if known is None else self.values[known].ragged
            unchanged = known is not None and known not in action.writes
            if unchanged and not self.values[known].hidden and leaf.layout == torch.strided:
                with torch.enable_grad():
                    leaf = leaf.view_as(leaf)
            maker = len(self.actions) - 1
            action.makes.append(self.add_value(leaf, maker=maker, base=base, varies=varies))
            self.values[-1].by_chance = by_chance
            self.values[-1].is_weight = is_weight
            self.values[-1].ragged = own_ragged and leaf.dim() > 0
            if known in action.writes and self.values[known].source is not None:
                self._slots[leaf] = known
            storages.setdefault(_storage(leaf), action.makes[-1])
            return leaf

        for slot in action.writes if varies else ():
            self.values[slot].varies = self.values[self.root(slot)].varies = True
        if isinstance(result, torch.Tensor):
            return adopt(result)
        found = leaves(result)
        action.layout = tuple(isinstance(leaf, torch.Tensor) for leaf in found)
        action.constants = {
            k: leaf for k, leaf in enumerate(found) if type(leaf) in RESULT_CONSTANTS
        }
        return map_leaves(result, adopt)
