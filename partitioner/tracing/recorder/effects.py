"""What a run leaves behind, sorted into the kinds that `state` describes."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection import places
from partitioner.introspection.looks import Look
from partitioner.introspection.places import ARGUMENTS, Place
from partitioner.introspection.templates import Submodule, make_template
from partitioner.tracing.actions import Action
from partitioner.tracing.recorder.attributes import AttributeWatch
from partitioner.tracing.recorder.recorder import Recorder
from partitioner.tracing.recording import StatePlaces
from partitioner.tracing.state import (
    Changed,
    Effect,
    Resident,
    Touch,
    changed_entries,
    unchanged_looks,
)


class Aftermath:
    """Looks at the touches when the model is about to return, and again when the run has ended."""

    def __init__(
        self,
        recorder: Recorder,
        watch: AttributeWatch,
        known_state: StatePlaces,
        whole_because: str | None,
    ) -> None:
        self._recorder = recorder
        self._journal = recorder.journal
        self._watch = watch
        self._known_state = known_state
        self._whole_because = whole_because
        watch.on_return = self._model_returns
        self._model_has_returned = False
        self.state: dict[Place, bool] = {}
        self.effects: list[Effect] = []
        # If there are effects: the places of the objects that were there before the call, by id.
        self.existing: dict[int, Place] | None = None
        self.unrepeatable_because: str | None = None
        self.premises: list[Look] = []
        self.residents: list[Resident] = []
        self.settings: dict[Action, list[Look]] = {}
        self.changed_buffers: set[int] = set()

    def _model_returns(self) -> None:
        journal = self._journal
        call = self._journal.calls[0]
        self._watch.on_return = lambda: None  # The loss is an outermost call too.
        self._model_has_returned = True
        if self._whole_because:
            journal.calls.mark(call, self._whole_because)
        self._note_written_constants()
        shared = [
            entry for entry in changed_entries(journal.calls.current.touches) if entry.is_traced
        ]
        whole = [s.target.path for s in journal.actions if isinstance(s.target, Submodule)]
        for entry in shared:
            if entry.place.root != ARGUMENTS or type(entry.old) in (int, float):
                self.state[entry.place] = entry.is_read
            if entry.actions or self._is_inside(entry.place, whole):
                reason = f"it changes {entry.place.name}, which a module that stays whole uses"
                journal.calls.mark(call, reason)
        if shared and not call.whole_because:
            self.existing = {key: look.place for key, look in self._watch.reach.first.items()}
            self.effects = [effect for entry in shared if (effect := self._effect(entry))]
        if call.whole_because or call.whole:
            self.effects = []
            self.existing = None
            self._note_changed_arguments(shared, call.whole_because)

    def _note_written_constants(self) -> None:
        """A tensor that is no buffer, and is written in place, is state like any other."""
        journal = self._journal
        sources = (
            journal.values[journal.slots.root(s)].source for t in journal.actions for s in t.writes
        )
        written = {id(source) for source in sources if isinstance(source, torch.Tensor)}
        for touch in journal.calls.current.touches if written else ():
            for key, value in touch.look.entries.items():
                if any(id(part) in written for _, part in places.children(key, value)):
                    touch.changed.add(key)

    def _is_inside(self, place: Place, whole: list[tuple[str, ...]]) -> bool:
        """Whether it is a setting of a layer, whose reading of it nobody watches."""
        return place.lies_below({self._journal.names.place_at(path) for path in whole})

    def _effect(self, entry: Changed) -> Effect | None:
        value = places.entry(entry.holder, entry.key)
        if entry.is_only_appended_to:
            value = _appended(entry.old, value)
        elif entry.is_read and places.same(entry.old, value):
            return None
        template = make_template(value, self._recorder.capture.hole, self.existing)
        return Effect(entry.place, template, entry.is_only_appended_to, self._is_unsaved(entry))

    def _is_unsaved(self, entry: Changed) -> bool:
        return entry.key in places.unsaved_buffers(entry.place, self._watch.roots)

    def _note_changed_arguments(self, shared: list[Changed], whole_because: str | None) -> None:
        """A model that stays whole is handed copies of its arguments' containers."""
        for entry in shared:
            is_generator = isinstance(entry.holder, places.GENERATORS)
            if entry.place.root == ARGUMENTS and not is_generator:
                self.unrepeatable_because = (
                    f"The model changes its argument {entry.place.name}, which a split repeats "
                    f"only if it can follow the model's code. It stays whole: {whole_because}."
                )

    def finish(self) -> None:
        """The loss has run too, and nothing has been undone yet."""
        journal = self._journal
        self._note_written_constants()
        changed = changed_entries(journal.calls.current.touches)
        for entry in changed:
            if not entry.is_traced:
                self.residents.append(_resident(entry))
            elif (
                entry.actions
                and not self._recorder.stays_whole_because
                and self._model_has_returned
            ):
                raise PartitionerError(
                    f"The loss uses {entry.place.name}, which the model changes as it runs. Have "
                    "the model return it."
                )
        by_action: dict[Action | None, list[Touch]] = defaultdict(list)
        for touch in journal.calls.current.touches:
            by_action[touch.action].append(touch)
        state = {*self._known_state, *(resident.place for resident in self.residents)}
        self.premises = unchanged_looks(by_action.pop(None, []), changed, state)
        self.settings = {
            action: unchanged_looks(own, changed, state)
            for action, own in by_action.items()
            if action
        }
        written = {journal.slots.root(slot) for action in journal.actions for slot in action.writes}
        self.changed_buffers = {
            slot
            for slot, value in enumerate(journal.values)
            if value.tensor is not None
            and not isinstance(value.tensor, nn.Parameter)
            and (slot in written or journal.sandbox.has_changed(value.tensor))
        }


def _resident(entry: Changed) -> Resident:
    held = places.walk(entry.place, places.entry(entry.holder, entry.key))
    tensors = [part for _, part in held if isinstance(part, torch.Tensor)]
    size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return Resident(
        entry.place,
        entry.actions,
        size_bytes,
        entry.is_read,
        is_plain_log=entry.is_log and not tensors,
        is_generator=isinstance(entry.holder, places.GENERATORS),
        is_outside_log=entry.is_log and isinstance(entry.place.root, places.Outside),
    )


def _appended(old: tuple[Any, ...], new: tuple[Any, ...]) -> tuple[Any, ...]:
    """What was added. A deque may have dropped as many from its start."""
    rests = (old[dropped:] for dropped in range(len(old) + 1))
    kept = next(rest for rest in rests if places.same(rest, new[: len(rest)]))
    return new[len(kept) :]
