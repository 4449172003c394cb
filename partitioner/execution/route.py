"""One traced path through a model, cut into stages. Halves, clients and servers all run these."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import LABELS
from partitioner.execution.premises import Premises
from partitioner.execution.stages import Runner, Shapes, Tensors
from partitioner.execution.undo import Undo
from partitioner.introspection import internals, places
from partitioner.introspection.looks import Change
from partitioner.introspection.places import ARGUMENTS, MISSING, Place, Roots
from partitioner.introspection.templates import (
    Device,
    Existing,
    FloatType,
    OtherPath,
    Scope,
    fill,
    holes,
)
from partitioner.tracing import (
    COMPARED_AT,
    Program,
    aliases_among,
    by_name,
    numbers_in,
    read_places,
)


@dataclass
class Call:
    """A call of the model that is under way on a route.

    `given` are its inputs by slot, which are the caller's own tensors. It is `tentative` if it may
    yet turn out to take another path; then each stage that runs adds to `undos`.
    """

    route: "Route"
    roots: Roots
    given: Tensors
    shapes: Shapes
    old_state: dict[Place, Any]
    tentative: bool = False
    # The route's number and the inputs' shapes, and whether those have been seen together.
    key: tuple[Any, ...] = ()
    is_new_shape: bool = False
    # Whether the route was traced for this very call.
    is_tailored: bool = False
    undos: list[Undo] = field(default_factory=list)
    withheld: Tensors = field(default_factory=dict)
    # The caller's tensors that are `given` as copies on another device.
    moved_from: Tensors = field(default_factory=dict)
    failure: OtherPath | None = None
    # If values led it off its route: what leads a new trace the same way.
    answers: dict[str, list[Any]] = field(default_factory=dict)

    def run(self, runner: Runner, owner: nn.Module, tensors: Tensors) -> Tensors:
        """`tensors`, and what a stage makes of them. The head writes to the caller's own."""
        is_head = tensors is self.given
        if self.tentative:
            written = [tensors[slot] for slot in runner.overwritten if is_head]
            self.undos.append(Undo(runner, owner, self.roots, written))
        return tensors | runner.run(owner, tensors, self.shapes, protect=() if is_head else None)

    def give_up(self, failure: OtherPath) -> None:
        """Take back all that has run, so that another route can be tried."""
        if not self.tentative:
            raise failure
        while self.undos:
            self.undos.pop().restore()
        self.failure = failure
        if failure.found and self.route.program:
            self.answers = self.route.answers_leading_off(failure.found)


class Route:
    """`stages` are lists of the program's nodes. `number` tells the routes of one split apart."""

    def __init__(
        self,
        program: Program,
        stages: list[list[int]],
        number: int = 0,
        withheld: Collection[int] = (),
    ) -> None:
        recording = program.recording
        if recording.unrepeatable_because:
            raise PartitionerError(recording.unrepeatable_because)
        self.program = program
        self.stages = stages
        self.number = number
        self.runners = [Runner(program, nodes) for nodes in stages]
        self.premises = Premises(recording)
        self.modes = recording.modes
        # Whether it is for calls with gradients on, or off; None is both.
        self.gradients = not recording.pretends_no_grad if recording.asks_about_gradients else None
        # Whether the values in a call, and not only its shapes, can send it another way.
        self.decides = any(runner.decides for runner in self.runners)

        self._signature = recording.signature
        self._patterns = (recording.arguments, recording.old_state, recording.labels)
        self._aliases = recording.aliases
        self._has_loss = recording.has_loss
        self._checks = program.input_checks
        self.state_places = recording.state
        self._read_places = read_places(recording.state)

        self._runs_unseen_code = any(action.code for action in recording.actions)
        # Private tensors that only the end of a call needs. They wait with the caller.
        self.withheld = withheld
        self._output = recording.output
        self._effects = recording.effects
        self.had_ones = any(1 in tensor.shape for tensor in recording.inputs.values())
        head = set(stages[0])
        # The inputs that a later stage writes to. It has copies, which are copied back.
        self.copied_back = [s for s in program.overwritten if program.last_writer(s) not in head]
        self._kept_inputs = [slot for slot in recording.inputs if slot not in self.copied_back]
        found = [h for t in (self._output, *(e.value for e in self._effects)) for h in holes(t)]
        self._adapts = any(isinstance(hole, Device | FloatType) for hole in found)
        self._dtypes = program.following_dtypes
        refers = [hole.place for hole in found if isinstance(hole, Existing)]
        refers += [effect.place for effect in self._effects if effect.place.root == ARGUMENTS]
        # Whether the end of a call needs more from its start than the tensors that cross.
        self.needs_its_call = bool(self.copied_back or self._read_places or refers or withheld)
        self.needs_the_model = any(p.root == places.MODEL for p in (*self._read_places, *refers))
        # The halves take a buffer that a call replaces from the model.
        self.needs_the_model |= any(
            e.place.keys[-2:-1] == (internals.BUFFERS,) for e in self._effects
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a half brings its own runners, and no other part of the model."""
        return vars(self) | {"program": None, "runners": []}

    def admit(self, roots: Roots, args: Any, kwargs: Any, labels: Any = None) -> Call:
        """Begin a call, or raise `OtherPath` if it is already plain that it does not fit."""
        if change := self.premises.broken():
            raise OtherPath(f"The model has changed since it was traced: {change}.")
        named = self._signature.by_name(args, kwargs)
        roots = {**roots, ARGUMENTS: named}
        arguments, state, expected_labels = self._patterns
        given = arguments.match(named)
        if change := self.premises.other_argument(given):
            raise OtherPath(change)
        if self._aliases and self._aliases != aliases_among(given.values()):
            raise OtherPath("Other arguments are the same tensor than in the example.")
        old_state = {place: place.get(roots) for place in self._read_places}
        if old_state:
            given |= state.match(by_name(old_state))
        if self._has_loss and (expected_labels.slots or expected_labels.constants):
            if labels is None:
                raise PartitionerError("The loss needs labels. Pass labels= to step.")
            given |= expected_labels.match({LABELS: labels})
        scope = Scope(_NO_MODULE, given, {slot: tensor.shape for slot, tensor in given.items()})
        for check in self._checks:
            check.verify(scope)
        return Call(self, roots, given, scope.shapes, old_state)

    def other_numbers(self, args: Any, kwargs: Any) -> list[Change]:
        """The arguments of a call that are other numbers than this route was traced with."""
        traced = self._signature.defaults | self._patterns[0].constants
        return [
            Change(Place(ARGUMENTS, (name,)), traced.get(name), value)
            for name, value in self._signature.by_name(args, kwargs).items()
            if type(value) in (int, float) and not places.same(traced.get(name), value)
        ]

    def finish(self, call: Call, owner: nn.Module, tensors: Tensors) -> Any:
        """Leave the arguments and the state as the model would, and give its output."""
        if self._runs_unseen_code and (changes := self.premises.values.changes()):
            raise PartitionerError(
                f"A module has changed what the code around it reads: {changes[0].describe()}. It "
                "did not do so for the example. Have the module return that value."
            )
        if self.needs_its_call:
            tensors = tensors | call.withheld
            self._check_state_is_as_found(call)
            for slot in self.copied_back:
                call.given[slot].copy_(tensors[slot])
            # The model would store the caller's own tensors, and not copies that have crossed.
            own = self.copied_back if not self._effects else (*self.copied_back, *self._kept_inputs)
            tensors = tensors | {slot: call.given[slot] for slot in own if slot in tensors}
        scope = Scope(owner, tensors, call.shapes, roots=call.roots)
        if self._adapts:
            present = [(self._dtypes[s], t) for s, t in tensors.items() if s in self._dtypes]
            scope.device = present[-1][1].device if present else None
            scope.dtypes = {dtype: tensor.dtype for dtype, tensor in present}
        output = fill(self._output, scope)
        # Everything is looked up before anything is changed.
        found = [(e, e.place.holder(call.roots), fill(e.value, scope)) for e in self._effects]
        for effect, holder, value in found:
            if holder is MISSING:  # A copy of the halves has no model to leave results on.
                continue
            if effect.appends:
                holder.extend(value)
            else:
                places.put(holder, effect.place.keys[-1], value)
            if effect.is_unsaved:
                places.unsaved_buffers(effect.place, call.roots).add(effect.place.keys[-1])
        return output

    def answers_leading_off(self, found: dict[str, Any]) -> dict[str, list[Any]]:
        """What to tell a new trace in place of values, by line, so that it takes a call's path.

        That is this route's path, up to the values that were `found` to lead off it.
        """
        recording = self.program.recording
        left = dict(found)
        checked = set().union(*(numbers_in(check.formula) for check in recording.checks))
        answers: dict[str, list[Any]] = {}
        for action in recording.actions:
            if action.answer and left:
                line, value = action.answer
                decides = not action.makes or action.makes[0] in checked
                answers.setdefault(line, []).append(
                    left.pop(action.name, value if decides else None)
                )
        return answers

    def answers(self) -> dict[str, list[Any]]:
        """The same for this route's own path. Of a carried number, only comparisons are told."""
        recording = self.program.recording
        answers: dict[str, list[Any]] = {}
        for action in recording.actions:
            if action.answer:
                line, value = action.answer
                answers.setdefault(line, []).append(None if action.makes else value)
        for check in recording.checks:
            if check.by_data and isinstance(check.expected, bool):
                answers.setdefault(COMPARED_AT + check.place, []).append(check.expected)
        return answers

    def _check_state_is_as_found(self, call: Call) -> None:
        for place, old in call.old_state.items():
            if not places.same(place.get(call.roots), old):
                raise PartitionerError(
                    f"{place.name} has changed since the first half read it. The model keeps "
                    "state, so finish each call before beginning the next."
                )


_NO_MODULE = nn.Module()
