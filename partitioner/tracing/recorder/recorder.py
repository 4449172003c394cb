"""Recording calls of modules, of their methods and of custom functions."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.introspection import internals, modules
from partitioner.introspection.bytecode import digests, mentions
from partitioner.introspection.looks import Look
from partitioner.introspection.places import same
from partitioner.introspection.templates import (
    ModuleTensor,
    Submodule,
    leaves,
    map_leaves,
    tensors_in,
)
from partitioner.tracing.actions import Action, Value
from partitioner.tracing.formulas import Extent, Symbolic, measures_in, numbers_in, plain, shapes_in
from partitioner.tracing.recorder.calls import OpenCall
from partitioner.tracing.recorder.capture import Args, Capture, Kwargs
from partitioner.tracing.recorder.journal import Arguments, Journal
from partitioner.tracing.recorder.magnifiers import call_magnifies
from partitioner.tracing.recorder.mixers import call_mixes, layer_mixes
from partitioner.tracing.recorder.operations import Operations, Reading
from partitioner.tracing.state import Touch


class Stopped(BaseException):
    """The node at which tracing was to stop has run."""


class Recorder:
    """Runs each call that it is given, and leaves one action or many in the journal.

    The modules with the `unsteady` labels used other constants in two earlier runs.
    """

    def __init__(
        self,
        journal: Journal,
        *,
        device: torch.device,
        batch_size: int,
        reading: Reading,
        until: str | None,
        unsteady: Collection[str],
    ) -> None:
        self.journal = journal
        self.capture = Capture(journal, device)
        self.paused = False
        self.operations = Operations(journal, self.capture, batch_size, reading)
        self._packed: dict[nn.Module, list[torch.Tensor]] = {}
        self.stays_whole_because: str | None = None
        self._unsteady = unsteady
        self._until = until
        self._stop_due = False

    @contextmanager
    def watching(self, on: bool) -> Iterator[None]:
        """The recorder's own use of tensors, and what runs inside an action, is not recorded."""
        before = self.paused
        self.paused = not on
        try:
            yield
        finally:
            self.paused = before

    def operation(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """A torch function."""
        result = self.operations.run(function, args, kwargs)
        self._stop_if_due()
        return result

    def module(self, module: nn.Module, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A module of the model, which `run` calls."""
        journal = self.journal
        is_root = not journal.calls
        label = journal.names.labels[id(module)]
        has_children = bool(internals.children(module))
        arguments = self.capture.arguments(args, kwargs)
        modes = journal.modes.forced_within(journal.names.paths[id(module)])
        with journal.call(label) as call:
            is_hooked = modules.has_hooks(module, backward_only=is_root)
            call.whole = modules.is_layer(module) or is_hooked
            if modules.drops_padding(module, args, kwargs):
                call.whole = True
                call.whole_because = "enable_nested_tensor makes it skip padding"
            if label in self._unsteady:
                reason = "it uses a Python value that is new in each call, such as a time"
                journal.calls.mark(call, reason)
            # Weights that were swapped for this call are followed by tracing through it.
            is_leaf = call.whole or not has_children
            call.shares_state = is_leaf and not is_root and journal.slots.has_other_weights(module)
            watched = call.shares_state or not (call.whole and modules.is_predictable(module))
            if not watched:
                args, kwargs = map_leaves((args, kwargs), plain)
            result = self._run(run, args, kwargs, watched=watched)
            # A module without children is one layer to its author, unless that cannot be honoured.
            wanted = call.whole or call.whole_because or not (is_root or has_children)
            if call.shares_state and not (call.whole_because or is_root):
                wanted = modules.has_hooks(module, backward_only=True)
            given = (args, kwargs)
            if wanted and (is_root or self._can_fold(call, label, arguments, given, result)):
                action = self._fold_module(call, module, arguments, result, watched=watched)
                action.modes = modes
                if action.target.path not in dict(modes):
                    journal.modes.ran_unforced.setdefault(action.target.path, call.first_slot)
                if is_root:
                    self.stays_whole_because = call.whole_because
                if call.whole_because and (is_root or has_children):
                    note = f"{label or 'The model'} stays whole: {call.whole_because}."
                    call.assumed.notes.append(note)
                result = self._append(action, arguments, result)
        self._stop_if_due(label)
        return result

    def _fold_module(
        self, call: OpenCall, module: nn.Module, arguments: Arguments, result: Any, *, watched: bool
    ) -> Action:
        target = Submodule(self.journal.names.paths[id(module)])
        kind = type(module).__name__
        action = self._fold(call, kind, target, arguments, result, call.label or "model")
        action.is_layer = not watched
        if modules.is_layer(module) and not modules.is_altered(module):
            is_trusted = action.mixes or not modules.overrides_a_helper(module)
            action.mixes = is_trusted and layer_mixes(module)
        if watched:
            if module not in self._packed:
                self._packed[module] = list(modules.packed_weights(module).values())
            action.packed = self._packed[module]
        if vars(module).get("inplace") is True:
            action.writes += action.reads[:1]
        action.reads += self.journal.slots.of_module(module)
        return action

    def method(self, method: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A helper method of a module. One that uses no weights can stay whole on its own."""
        journal = self.journal
        owner = method.__self__
        arguments = self.capture.arguments(args, kwargs)
        with journal.call(journal.calls.current.label) as call:
            result = self._run(run, args, kwargs)
            if not call.whole_because:
                return result
            used = [journal.values[slot].source for slot in call.used]
            used += [action.target for action in journal.actions_of(call)]
            uses_weights = any(isinstance(own, ModuleTensor | Submodule) for own in used)
            if uses_weights or call.has_effects or call.shares_state:
                journal.calls.escalate(call.whole_because)
            elif self._can_fold(call, method.__name__, arguments, (args, kwargs), result):
                # With no layers or weights, a branch that the example missed cannot use stale ones.
                bare = copy.copy(owner)
                vars(bare).update((name, {}) for name in internals.REGISTRIES)
                copied = mentions(method.__code__).names & vars(owner).keys() - modules.TORCHS_OWN
                call.touches.append(Touch(Look.at(journal.names.place(owner), owner, copied)))
                modes = call.assumed.modes
                target = method.__func__.__get__(bare)
                action = self._fold(call, method.__name__, target, arguments, result)
                # The copy rests on these values, and the action also reads them as it runs.
                call.assumed.modes = modes
                call.touches += [replace(touch, action=None) for touch in call.touches]
                result = self._append(action, arguments, result)
        self._stop_if_due()
        return result

    def whole(
        self, kind: str, function: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """A custom autograd function, a loss or a postprocess: one action. `run` calls it."""
        journal = self.journal
        journal.slots.refuse_captures((args, kwargs))
        arguments = self.capture.arguments(args, kwargs)
        with journal.call(journal.calls.current.label) as call:
            call.whole = True
            args, kwargs = map_leaves((args, kwargs), plain)
            result = self._run(run, args, kwargs)
            # Nothing comes after the loss that could miss a change to its arguments.
            given = None if call is journal.calls[0] else (args, kwargs)
            if self._can_fold(call, kind, arguments, given, result):
                action = self._fold(call, kind, function, arguments, result)
                result = self._append(action, arguments, result)
        self._stop_if_due()
        return result

    @contextmanager
    def checkpoint(self, *, reentrant: bool) -> Iterator[None]:
        """A checkpointed region, which makes one node."""
        with self.journal.checkpoint(reentrant=reentrant):
            yield
        self._stop_if_due()

    def _run(self, run: Any, args: Args, kwargs: Kwargs, *, watched: bool = True) -> Any:
        with self.watching(watched):
            result = self.journal.timed(run, args, kwargs)
        for tensor in tensors_in(result) if watched else ():
            self.journal.slots.of(tensor)
        return result

    def _can_fold(
        self, call: OpenCall, name: str, arguments: Arguments, given: Any, result: Any
    ) -> bool:
        """Whether one action would do all that the call did. If it must and would not, escalate."""
        values = self.journal.values
        slots = [slot for _, slot, _ in arguments.tensors]
        passed = {*slots, *measures_in(arguments.args), *measures_in(arguments.kwargs)}
        # A module that only branches is better left open than trusted with the flags of a cache.
        only_branches = call.whole_because and call.checked and not call.whole
        returned = leaves(result) if only_branches else _outer_leaves(result)
        if any(s < call.first_slot and values[s].source is None for s in call.used - passed):
            flaw = "uses a tensor that is not among its arguments"
        elif given and not _are_unchanged(given, arguments):
            flaw = "changes its arguments"
        elif any(map(_is_untraced_number, returned)):
            flaw = "returns a number"
        else:
            return True
        if call.whole or call.whole_because:
            self.journal.calls.escalate(f"{name} must stay whole, and {flaw}")
        return False

    def _fold(
        self,
        call: OpenCall,
        kind: str,
        target: Any,
        arguments: Arguments,
        result: Any,
        label: str | None = None,
    ) -> Action:
        """The one action that takes the place of a call's own. A module has a `label`."""
        journal = self.journal
        mixes = call_mixes(journal, call, arguments, result)
        magnifies = call_magnifies(journal, call, arguments)
        reads, writes = journal.fold(call, arguments)
        name = label and journal.names.for_module(label)
        action = self.capture.action(kind, target, arguments, name)
        action.reads = reads
        action.writes = writes
        action.mixes = mixes
        action.magnifies = magnifies
        action.adds_hooks = call.adds_hooks
        # The action will itself read and change the Python values that the call did.
        for touch in call.touches:
            touch.action = action
        code = dict.fromkeys(call.code)
        action.code = digests(code)
        action.names = frozenset().union(*(mentions(own).words for own in code))
        return action

    def _append(self, action: Action, arguments: Arguments, result: Any) -> Any:
        """Add a folded call. The sizes that it returns become the shape of a slot of their own."""
        journal = self.journal
        action.reads = list(dict.fromkeys(action.reads))
        # Only a model that stays whole can return any other stand-in here.
        if not isinstance(result, torch.Tensor):
            result = map_leaves(result, lambda x: plain(x) if _is_untraced_number(x) else x)
        sizes = {i: leaf for i, leaf in enumerate(leaves(result)) if isinstance(leaf, Symbolic)}
        result = journal.append(action, arguments, result)
        self._stop_due = False
        if not sizes:
            return result
        slot = len(journal.values)
        shape = tuple(map(plain, sizes.values()))
        ragged = any(
            journal.values[s].ragged for size in sizes.values() for s in shapes_in(size.formula)
        )
        maker = len(journal.actions) - 1
        cpu = torch.device("cpu")
        journal.values.append(Value(shape, torch.int64, (), False, cpu, maker, ragged=ragged))
        action.sizes = (slot, list(sizes))
        numbers = (self.operations.number(n, Extent(slot, axis)) for axis, n in enumerate(shape))
        return map_leaves(
            result, lambda leaf: next(numbers) if isinstance(leaf, Symbolic) else leaf
        )

    def _stop_if_due(self, returned: str | None = None) -> None:
        journal = self.journal
        if self._until is None or not journal.actions:
            return
        self._stop_due |= self._until in (returned, journal.actions[-1].name)
        if self._stop_due and journal.calls and not journal.is_within_a_node:
            raise Stopped


def _outer_leaves(result: Any) -> list[Any]:
    """Without the flags inside objects, such as a cache's, which each call checks."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in _outer_leaves(part)]
    found = leaves(result)
    return [leaf for leaf in found if leaf is result or type(leaf) is not bool]


def _are_unchanged(given: tuple[Args, Kwargs], arguments: Arguments) -> bool:
    now = leaves(list(given[0])) + leaves(given[1])
    kept = [[plain(leaf) for leaf in side if _is_data(leaf)] for side in (now, arguments.leaves)]
    return len(kept[0]) == len(kept[1]) and all(map(same, *kept))


def _is_data(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, torch.Tensor | int | float | str)


def _is_untraced_number(leaf: Any) -> bool:
    is_size = isinstance(leaf, Symbolic) and isinstance(leaf, int) and not numbers_in(leaf.formula)
    return not is_size and isinstance(leaf, int | float | np.ndarray | np.generic)
