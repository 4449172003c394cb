"""Recording calls of modules, of their methods and of custom functions."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.introspection import modules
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
from partitioner.tracing.actions import Action, Checkpoint, Value
from partitioner.tracing.formulas import Extent, Symbolic, measures_in, numbers_in, plain, shapes_in
from partitioner.tracing.recorder.capture import Args, Capture, Kwargs
from partitioner.tracing.recorder.journal import Arguments, Journal, OpenCall
from partitioner.tracing.recorder.magnifiers import call_magnifies
from partitioner.tracing.recorder.mixers import call_mixes, layer_mixes
from partitioner.tracing.recorder.operations import Operations, Reading
from partitioner.tracing.state import Touch


class Stopped(BaseException):
    """The node at which tracing was to stop has run."""


class Recorder:
    """Runs each call that it is given, and leaves one action or many in the journal."""

    def __init__(
        self,
        journal: Journal,
        *,
        device: torch.device,
        batch_size: int,
        reading: Reading,
        until: str | None,
    ) -> None:
        self.journal = journal
        self.capture = Capture(journal, device)
        self.paused = False
        self.operations = Operations(journal, self.capture, batch_size, reading)
        self._packed: dict[nn.Module, list[torch.Tensor]] = {}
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
        is_root = not self.journal.calls
        path = journal.names.paths[id(module)]
        label = journal.names.labels[id(module)]
        arguments = self.capture.arguments(args, kwargs)
        modes = journal.forced_within(path)
        with journal.call(label) as call:
            call.whole = modules.is_layer(module) or modules.has_hooks(
                module, backward_only=is_root
            )
            if modules.drops_padding(module, args, kwargs):
                call.whole = True
                call.whole_because = "enable_nested_tensor makes it skip padding"
            if label in journal.unsteady:
                journal.mark(
                    call, "it uses a Python value that is new in each call, such as a time"
                )
            # Weights that were swapped for this call are followed by tracing through it.
            is_leaf = call.whole or not module._modules
            call.shares_state = is_leaf and not is_root and journal.has_other_weights(module)
            watched = call.shares_state or not (call.whole and modules.is_predictable(module))
            if not watched:
                args, kwargs = map_leaves((args, kwargs), plain)
            result = self._run(run, args, kwargs, watched=watched)
            # A module without children is one layer to its author, unless that cannot be honoured.
            wanted = call.whole or call.whole_because or not (is_root or module._modules)
            if call.shares_state and not (call.whole_because or is_root):
                wanted = modules.has_hooks(module, backward_only=True)
            if wanted and (
                is_root or self._can_fold(call, label, arguments, (args, kwargs), result)
            ):
                mixes = (
                    layer_mixes(module)
                    if modules.is_layer(module) and not modules.is_altered(module)
                    else call_mixes(journal, call, arguments, result)
                )
                magnifies = call_magnifies(journal, call, arguments)
                reads, writes = journal.fold(call, arguments)
                name = journal.names.for_module(label or "model")
                action = self.capture.action(
                    type(module).__name__, Submodule(path), arguments, name
                )
                if path not in dict(modes):
                    journal.ran_unforced.setdefault(path, call.values)
                action.modes = modes
                action.is_layer = not watched
                action.mixes = mixes
                action.magnifies = magnifies
                if watched:
                    if module not in self._packed:
                        self._packed[module] = list(modules.packed_weights(module).values())
                    action.packed = self._packed[module]
                if is_root:
                    journal.stays_whole_because = call.whole_because
                self._own_touches(call, action)
                writes += action.reads[:1] if vars(module).get("inplace") is True else []
                if call.whole_because and (is_root or module._modules):
                    journal.notes.append(
                        f"{label or 'The model'} stays whole: {call.whole_because}."
                    )
                result = self._append(
                    action, reads + journal.state_slots(module), writes, arguments, result
                )
        self._stop_if_due(label)
        return result

    def method(self, method: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A helper method of a module. One that uses no weights can stay whole on its own."""
        journal = self.journal
        owner = method.__self__
        arguments = self.capture.arguments(args, kwargs)
        with journal.call(journal.calls[-1].label) as call:
            result = self._run(run, args, kwargs)
            if not call.whole_because:
                return result
            uses_weights = any(
                isinstance(journal.values[slot].source, ModuleTensor) for slot in call.used
            )
            uses_layers = any(
                isinstance(s.target, Submodule) for s in journal.actions[call.actions :]
            )
            if uses_weights or uses_layers or call.has_effects or call.shares_state:
                journal.escalate(call.whole_because)
            elif self._can_fold(call, method.__name__, arguments, (args, kwargs), result):
                # With no layers or weights, a branch that the example missed cannot use stale ones.
                bare = copy.copy(owner)
                vars(bare).update(_modules={}, _parameters={}, _buffers={})
                copied = mentions(method.__code__).names & vars(owner).keys() - modules.TORCHS_OWN
                place = journal.names.place(owner)
                journal.touches.append(Touch(Look.at(place, owner, copied)))
                modes = journal.modes[call.modes :]
                reads, writes = journal.fold(call, arguments)
                journal.modes += modes
                action = self.capture.action(
                    method.__name__, method.__func__.__get__(bare), arguments
                )
                # The copy rests on these values, and the action also reads them as it runs.
                touched = journal.touches[call.touches :]
                self._own_touches(call, action)
                journal.touches += [replace(touch, action=None) for touch in touched]
                result = self._append(action, reads, writes, arguments, result)
        self._stop_if_due()
        return result

    def whole(
        self, kind: str, function: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """A custom autograd function, or the loss, which is always one action. `run` calls it."""
        journal = self.journal
        journal.refuse_captures((args, kwargs))
        arguments = self.capture.arguments(args, kwargs)
        with journal.call(journal.calls[-1].label if journal.calls else "") as call:
            call.whole = True
            args, kwargs = map_leaves((args, kwargs), plain)
            result = self._run(run, args, kwargs)
            # Nothing comes after the loss that could miss a change to its arguments.
            given = None if call is journal.calls[0] else (args, kwargs)
            if self._can_fold(call, kind, arguments, given, result):
                mixes = call_mixes(journal, call, arguments, result)
                reads, writes = journal.fold(call, arguments)
                action = self.capture.action(kind, function, arguments)
                action.mixes = mixes
                self._own_touches(call, action)
                result = self._append(action, reads, writes, arguments, result)
        self._stop_if_due()
        return result

    @contextmanager
    def checkpoint(self, *, reentrant: bool) -> Iterator[None]:
        """The actions recorded within make one node."""
        outer = self.journal.checkpoint
        self.journal.checkpoint = outer or Checkpoint(reentrant)
        try:
            yield
        finally:
            self.journal.checkpoint = outer
        self._stop_if_due()

    def _run(self, run: Any, args: Args, kwargs: Kwargs, *, watched: bool = True) -> Any:
        with self.watching(watched):
            result = self.journal.timed(run, args, kwargs)
        for tensor in tensors_in(result) if watched else ():
            self.journal.slot(tensor)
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
        if any(s < call.values and values[s].source is None for s in call.used - passed):
            flaw = "uses a tensor that is not among its arguments"
        elif given and not _are_unchanged(given, arguments):
            flaw = "changes its arguments"
        elif any(map(_is_untraced_number, returned)):
            flaw = "returns a number"
        else:
            return True
        if call.whole or call.whole_because:
            self.journal.escalate(f"{name} must stay whole, and {flaw}")
        return False

    def _own_touches(self, call: OpenCall, action: Action) -> None:
        """The action will itself read and change the Python values that the call did."""
        for touch in self.journal.touches[call.touches :]:
            touch.action = action
        code = dict.fromkeys(self.journal.code[call.code :])
        action.adds_hooks = call.adds_hooks
        action.code = digests(code)
        action.names = frozenset().union(*(mentions(own).words for own in code))

    def _append(
        self, action: Action, reads: list[int], writes: list[int], arguments: Arguments, result: Any
    ) -> Any:
        """Add a folded call. The sizes that it returns become the shape of a slot of their own."""
        journal = self.journal
        action.reads = list(dict.fromkeys(reads))
        action.writes = writes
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
        journal.values.append(
            Value(
                shape,
                torch.int64,
                (),
                False,
                torch.device("cpu"),
                len(journal.actions) - 1,
                ragged=ragged,
            )
        )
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
        inside = journal.checkpoint or any(c.whole or c.whole_because for c in journal.calls)
        if self._stop_due and journal.calls and not inside:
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
