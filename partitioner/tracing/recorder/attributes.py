"""Watching the Python values that a model's code reads and changes. `state` says what follows."""

import functools
import random
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.introspection import internals, places
from partitioner.introspection.bytecode import Use, mentions, use_of_attribute
from partitioner.introspection.looks import Look
from partitioner.introspection.modules import TORCHS_OWN, hook_tables
from partitioner.introspection.origins import caller, is_models_file, source_line
from partitioner.introspection.places import ALL, ARGUMENTS, MISSING, Outside, Place, Roots
from partitioner.introspection.reach import Reach
from partitioner.tracing.recorder.calls import OpenCall
from partitioner.tracing.recorder.iterators import guard_next
from partitioner.tracing.recorder.journal import Journal
from partitioner.tracing.state import Touch

LATE_SWITCH = "it changes a mode that it has used, for its next call"
_ADDING_HOOKS = {
    n for n in dir(nn.Module) if re.fullmatch("register_.*(forward|backward).*hook", n)
}
_NOT_THE_MODELS = (TORCHS_OWN | set(dir(nn.Module))) - {"forward", "training"}


class AttributeWatch:
    """Hears of each attribute of a module as it is read or set, and of each call.

    `state` are the places that an earlier run found traced code to change. Any other change keeps
    its module whole, unless that is the model itself.
    """

    def __init__(self, journal: Journal, roots: Roots, state: Collection[Place]) -> None:
        self._journal = journal
        self.roots = roots
        self.reach = Reach(journal.names.paths, journal.sandbox)
        # A model that seeds and draws could otherwise end on the state that its last call left.
        random.random(), np.random.random()
        self._random_state = _random_state()
        self._state = {(id(place.holder(roots)), place.keys[-1]) for place in state}
        self._state_holders = {holder for holder, _ in self._state}
        self._within_state = {id(v) for p in state for _, v in places.walk(p, p.get(roots))}
        self._written: set[tuple[int, Any]] = set()
        # For each open call: its touches, and looks at all that its module has.
        self._touches: dict[OpenCall, dict[Any, Touch]] = {}
        self._open_touches: dict[int, list[tuple[OpenCall, Touch]]] = {}
        self._whole_looks: dict[OpenCall, list[Look]] = {}
        self.generators: dict[int, torch.Generator] = {}
        # What to do when the model itself is about to return.
        self.on_return: Callable[[], None] = lambda: None

    def module_begins(self, module: nn.Module, arguments: Iterable[Any]) -> None:
        """The innermost call is of this module, with these arguments."""
        place = self._journal.names.place(module)
        buffers = Look.at(place.child(internals.BUFFERS), internals.buffers(module))
        self._whole_looks[self._journal.calls[-1]] = [Look.at(place, module), buffers]
        for table in hook_tables(module):
            for hook in table.values():
                self.code_begins(Place(Outside(hook, "a hook")), hook)
        # Its classes have the `forward` that `super()` leads to.
        self.reach.words.add("forward")
        self.code_begins(place, type(module))
        if self.reach.is_indirect:
            named = sorted(self.reach.words & vars(module).keys() - TORCHS_OWN)
            self._touch((id(module), "by name"), place, module, tuple(named))
        for name, value in self.roots[ARGUMENTS].items() if len(self._journal.calls) == 1 else ():
            self.code_begins(Place(ARGUMENTS, (name,)), value)
        for value in arguments:
            if (known := self.reach.first.get(id(value))) and known.place.root != ARGUMENTS:
                self.code_begins(known.place, value)

    def code_begins(self, place: Place, value: Any, use: Use = Use.READS) -> None:
        """The running code has `value` at hand for that `use`, and so all that it leads to."""
        reached, code = self.reach.of(place, value)
        # Actions that draw from one of torch's generators hold it, and so advance it themselves.
        for found in reached:
            if isinstance(found.holder, torch.Generator):
                self.generators[id(found.holder)] = found.holder
                continue
            own = use if found.holder is value and use is not Use.READS else found.use
            key = (id(found.holder), found.keys, own, len(found.unnamed))
            touch = self._touch(key, found.place, found.holder, found.keys, use=own)
            touch.look.ignored.update(found.unnamed)
        self._journal.calls[-1].code += code
        for file_globals in self.reach.files_with_next.values():
            guard_next(file_globals, self.reach.iterators, self._journal.sandbox)

    def read(self, module: nn.Module, name: str) -> None:
        """The running code is about to read an attribute."""
        if name in _NOT_THE_MODELS:
            if name in _ADDING_HOOKS:
                call = self._journal.calls[-1]
                call.has_effects = call.adds_hooks = True
                self._journal.calls.keep_whole("it adds a hook as it runs")
            if name == "__dict__" and self.reach.is_indirect:
                self._touch_absent_names(module)
            return
        journal = self._journal
        attributes = vars(module)
        if name == "training":
            if (path := journal.names.paths[id(module)]) not in journal.modes.forced:
                journal.calls.current.assumed.modes.append((path, attributes[name]))
            return
        if name in internals.children(module) or name in internals.parameters(module):
            return
        place, holder = self._holder_of(module, name)
        if (id(holder), name) in self._touches.get(journal.calls[-1], ()):
            return
        value = places.entry(holder, name)
        is_new = (id(holder), name) in self._written
        is_container = isinstance(value, (dict, *places.SEQUENCES)) and not is_new
        use = use_of_attribute(name) if is_container else Use.READS
        if use is Use.APPENDS and not isinstance(value, dict):
            self._touch((id(value), use), place.child(name), value, (ALL,), use=use)
            return
        if use is Use.STORES and isinstance(value, dict):
            self._touch((id(holder), name, use), place, holder, (name,))
            self.code_begins(place.child(name), value, use)
            return
        touch = self._touch((id(holder), name), place, holder, (name,))
        is_from_outside = journal.calls[-1].label != journal.names.labels[id(module)]
        if is_from_outside and holder is module and name in _stored_by_forward(module):
            # The module may set it in a later call, though it has not in this one.
            self._note_change(touch, name, f"it reads {place.child(name).name}, which changes")
        if type(value) in places.PLAIN or is_new:
            return
        if value is MISSING:
            self._touch(
                (id(internals.buffers(module)), name),
                place.child(internals.BUFFERS),
                internals.buffers(module),
                (name,),
            )
            self._read_from_class(type(module), name)
            return
        self.code_begins(place.child(name), value)
        # A cache that an earlier call has filled is state, as it was before that call.
        holds_tensors = any(torch.is_tensor(part) for _, part in places.children(name, value))
        if holds_tensors and holder is module and name in _stored_by_caller():
            self._note_change(touch, name, f"it sets the attribute {name} as it runs")

    def _touch_absent_names(self, module: nn.Module) -> None:
        """`vars(self).get("gain", 1)` takes for granted that there is no such attribute."""
        code = caller().f_code
        if is_models_file(code.co_filename) and (named := mentions(code)).reads_indirectly:
            absent = tuple(sorted(named.words - named.names - vars(module).keys()))
            place = self._journal.names.place(module)
            self._touch((id(module), code), place, module, absent)

    def _read_from_class(self, kind: type, name: str) -> None:
        if base := _defining_class(kind, name):
            place = Place(Outside(base, base.__name__))
            self._touch((id(base), name), place, base, (name,))
            self.code_begins(place.child(name), vars(base)[name])

    def written(self, module: nn.Module, name: str, value: Any) -> None:
        """The running code is about to set an attribute. Actions repeat a change of mode."""
        journal = self._journal
        if name == "training":
            journal.calls[-1].has_effects = True
            path = journal.names.paths[id(module)]
            journal.modes.forced[path] = value
            for k in range(len(path) + 1):
                if (since := journal.modes.ran_unforced.get(path[:k])) is not None:
                    journal.calls.keep_whole(LATE_SWITCH, since=since)
            return
        reason = f"it sets the attribute {name} as it runs"
        if isinstance(value, nn.Parameter | nn.Module) or name in internals.parameters(module):
            if getattr(module, name, MISSING) is not value:
                journal.calls[-1].has_effects = True
                journal.calls.keep_whole(reason)
            return
        place, holder = self._holder_of(module, name)
        touch = self._touch((id(holder), name), place, holder, (name,), blind=True)
        if not places.same(places.entry(holder, name), value) or (id(holder), name) in self._state:
            self._written.add((id(holder), name))
            self._note_change(touch, name, reason)

    def _holder_of(self, module: nn.Module, name: str) -> tuple[Place, Any]:
        place = self._journal.names.place(module)
        if name in internals.buffers(module):
            return place.child(internals.BUFFERS), internals.buffers(module)
        return place, module

    def _touch(
        self,
        key: Any,
        place: Place,
        holder: Any,
        keys: tuple[Any, ...] | None,
        *,
        blind: bool = False,
        use: Use = Use.READS,
    ) -> Touch:
        """The innermost call's touch with that key, which is made when it first comes up."""
        call = self._journal.calls[-1]
        own = self._touches.setdefault(call, {})
        if key not in own:
            look = Look.at(place, holder, keys)
            own[key] = Touch(look, blind=blind, use=use)
            call.touches.append(own[key])
            self._notice_changes_by_callers(holder)
            self._open_touches.setdefault(id(holder), []).append((call, own[key]))
            if use is Use.APPENDS:
                self.reach.look(place, holder)
            elif not look.complete and not isinstance(place.root, str) and use is not Use.OBSERVES:
                self._journal.sandbox.restore_later(look)
            call.shares_state |= self._is_state(holder, keys)
        return own[key]

    def _notice_changes_by_callers(self, holder: Any) -> None:
        """A caller may have set a flag for this call, which it takes back before it returns."""
        open_calls = self._touches
        still_open = [
            pair for pair in self._open_touches.get(id(holder), ()) if pair[0] in open_calls
        ]
        self._open_touches[id(holder)] = still_open
        for call, touch in still_open:
            if call is not self._journal.calls[-1]:
                self._notice_changes(call, touch)

    def _notice_changes(self, call: OpenCall, touch: Touch) -> None:
        for key in touch.look.changed_keys():
            if touch.use is Use.OBSERVES:
                touch.moved.add(key)
            else:
                reason = f"it changes {touch.look.place.child(key).name} as it runs"
                self._note_change(touch, key, reason, call)

    def _is_state(self, holder: Any, keys: Collection[Any] | None) -> bool:
        if id(holder) in self._within_state:
            return True
        if keys is None:
            return id(holder) in self._state_holders
        return any((id(holder), key) in self._state for key in keys)

    def _note_change(
        self, touch: Touch, key: Any, reason: str, call: OpenCall | None = None
    ) -> None:
        journal = self._journal
        holder = touch.look.holder
        call = call or journal.calls[-1]
        touch.changed.add(key)
        call.has_effects = True
        is_state = self._is_state(holder, [key])
        call.shares_state |= is_state
        if isinstance(holder, places.SEALED) or (call.label and not is_state):
            journal.calls.mark(call, f"{reason} ({source_line()})")

    def notice_random_draws(self) -> None:
        """Blame the innermost call for any since the last look."""
        journal = self._journal
        before = self._random_state
        self._random_state = _random_state()
        if before != self._random_state:
            journal.calls.keep_whole("it draws random numbers outside torch")

    def returning(self) -> None:
        """The innermost call is about to return."""
        journal = self._journal
        call = self._journal.calls[-1]
        self.notice_random_draws()
        # `register_buffer` and `del` change a module without setting an attribute.
        for look in self._whole_looks.pop(call, ()):
            for key in look.changed_keys():
                if key not in TORCHS_OWN and (id(look.holder), key) not in self._written:
                    self._written.add((id(look.holder), key))
                    old = {key: look.entries.get(key, MISSING)}
                    touch = self._touch((id(look.holder), key), look.place, look.holder, (key,))
                    touch.look.entries = old
        for touch in self._touches.pop(call, {}).values():
            self._notice_changes(call, touch)
        if call is journal.calls[0]:
            if any(journal.modes.forced.get(own, mode) != mode for own, mode in call.assumed.modes):
                journal.calls.mark(call, LATE_SWITCH)
            self.on_return()


@functools.lru_cache(maxsize=4096)
def _defining_class(kind: type, name: str) -> type | None:
    """The class that has the attribute, unless that is one of torch's."""
    base = next((base for base in kind.__mro__ if name in vars(base)), None)
    return None if base is None or base.__module__.startswith("torch.") else base


def _stored_by_forward(module: nn.Module) -> frozenset[str]:
    code = getattr(type(module).forward, "__code__", None)
    return (
        mentions(code).stored_attributes
        if code and is_models_file(code.co_filename)
        else frozenset()
    )


def _stored_by_caller() -> frozenset[str]:
    code = caller().f_code
    return mentions(code).stored_attributes if is_models_file(code.co_filename) else frozenset()


def _random_state() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1][0], legacy[2]
