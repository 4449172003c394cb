"""Recording a model: as many runs as it takes to learn how it can be followed best.

Most models need one. Each further run knows something that the one before found out: which tensors
are constants, which Python values are state, or that numbers are worth carrying.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.units import format_shape
from partitioner.introspection.modules import unwrap
from partitioner.introspection.places import MODEL, Place, detached_copy
from partitioner.introspection.sandbox import Sandbox
from partitioner.tracing.inputs import Signature, leaves_by_name
from partitioner.tracing.recorder.attempt import Attempt, Outcome, Subject, run_once
from partitioner.tracing.recorder.constants import modules_that_differ
from partitioner.tracing.recorder.losses import pass_on
from partitioner.tracing.recorder.operations import Reading
from partitioner.tracing.recording import Recording, StatePlaces, read_places, state_now

# Opening a module for its state can show more constants, and those more state.
_MOST_RUNS = 5


def record(subject: Subject, sandbox: Sandbox) -> Recording:
    """The model's usual call. If it reads state that it keeps, that is the call after the next.

    A cache is filled and a hidden state begun only once, so the first call is not the one to plan
    for. `sandbox` then guards all that the actions can change.
    """
    search = _Search(subject)
    attempt, outcome = search.best(Attempt())
    if read_places(attempt.state) and outcome.recording.complete:
        # The first call may change what no later one does, as a layer that starts from data does.
        sandbox.take_over(outcome.sandbox)
        values = _state_after_a_call(subject, outcome)
        attempt, outcome = search.best(replace(attempt, state_values=values))
        if outcome.unsettled:
            names = ", ".join(place.name for place in read_places(attempt.state))
            reason = f"its state ({names}) has another form after each call"
            outcome = search.whole(attempt, reason)[1]
    sandbox.take_over(outcome.sandbox)
    return outcome.recording


def record_this_call(
    subject: Subject,
    state: StatePlaces,
    state_values: Mapping[Place, Any] | None = None,
    answers: Mapping[str, Sequence[Any]] | None = None,
) -> Recording:
    """The model's very next call, given the `state` that is known. `Reading` explains `answers`."""
    attempt = Attempt(Reading(answers=answers or {}), state=state, state_values=state_values or {})
    recording = _Search(subject).best(attempt)[1].recording
    # Nothing runs this call's inputs again, and they are a batch of the user's.
    forms = {slot: torch.empty(t.shape, device="meta") for slot, t in recording.inputs.items()}
    return replace(recording, inputs=forms)


class _Search:
    def __init__(self, subject: Subject) -> None:
        if not isinstance(subject.model, nn.Module):
            kind = type(subject.model).__name__
            raise PartitionerError(f"The model is a {kind}, not a torch.nn.Module.")
        self._subject = subject
        self._first_s: dict[str, float] = {}

    def best(self, attempt: Attempt) -> tuple[Attempt, Outcome]:
        """The attempt that leaves the most to cut, and what it gave."""
        attempt, outcome = self._learn(*self._first_that_runs(attempt))
        if (aliases := outcome.recording.aliases) and len(set(aliases)) < len(aliases):
            attempt, outcome = self._learn(
                *self._first_that_runs(replace(attempt, keeps_aliases=True))
            )
        if outcome.operations.data_reads:
            # Libraries peek at masks to take shortcuts, but not when they are being compiled.
            other = self._try(replace(attempt, compiling=True))
            if other and other[1].operations.data_reads < outcome.operations.data_reads:
                attempt, outcome = other
        if outcome.recording.stays_whole_because and outcome.operations.number_reads:
            reading = replace(attempt.reading, carries_numbers=attempt.reading.symbolic)
            other = self._try(replace(attempt, reading=reading))
            if other and not other[1].recording.stays_whole_because:
                attempt, outcome = other
        if outcome.may_read_a_clock:
            attempt, outcome = self._steady(attempt, outcome)
        if attempt.state and (reason := outcome.recording.stays_whole_because):
            return self.whole(attempt, reason)
        return attempt, outcome

    def whole(self, attempt: Attempt, reason: str) -> tuple[Attempt, Outcome]:
        """The model as one action, which keeps its state itself."""
        attempt = replace(attempt, state={}, state_values={}, whole_because=reason)
        return attempt, self._run(attempt)

    def _steady(self, attempt: Attempt, outcome: Outcome) -> tuple[Attempt, Outcome]:
        """Keep modules whole, from the inside outwards, until two runs record the same."""
        while "" not in attempt.unsteady and not outcome.recording.stays_whole_because:
            labels = modules_that_differ(outcome.recording, self._run(attempt).recording)
            if not labels:
                break
            unsteady = set(attempt.unsteady)
            for label in labels:
                # It is whole already, so its caller must have handed it the value.
                while label in attempt.unsteady:
                    label = label.rpartition(".")[0]
                unsteady.add(label)
            attempt = replace(attempt, unsteady=frozenset(unsteady))
            attempt, outcome = self._learn(attempt, self._run(attempt))
        return attempt, outcome

    def _run(self, attempt: Attempt) -> Outcome:
        outcome = run_once(self._subject, attempt)
        # A machine's start-up cost falls in the very first run.
        for action in outcome.recording.actions:
            action.first_s = self._first_s.setdefault(action.name, action.first_s)
        return outcome

    def _try(self, attempt: Attempt) -> tuple[Attempt, Outcome] | None:
        try:
            return self._learn(attempt, self._run(attempt))
        except Exception:
            return None

    def _first_that_runs(self, attempt: Attempt) -> tuple[Attempt, Outcome]:
        """The model may not get on with the stand-ins for sizes, or want its saved activations."""
        plain = replace(attempt, reading=replace(attempt.reading, symbolic=False))
        failure: Exception | None = None
        for own in (attempt, replace(attempt, hashable_sizes=True), plain):
            if own.hashable_sizes and failure and not isinstance(failure, TypeError):
                continue
            try:
                return own, self._run(own)
            except Exception as error:
                pass_on(error)
                failure = error
        assert failure
        raise _rejection(self._subject, failure) from failure

    def _learn(self, attempt: Attempt, outcome: Outcome) -> tuple[Attempt, Outcome]:
        """Run again until no more constants or state turn up."""
        tried_constants = False
        for _ in range(_MOST_RUNS):
            state = dict(attempt.state)
            for place, is_read in outcome.state.items():
                state[place] = is_read or state.get(place, False)
            strangers = outcome.strangers
            if state == attempt.state and (tried_constants or not strangers):
                return attempt, outcome
            # A tensor that is the very same object in a second run is a constant.
            tried_constants = state == attempt.state or not attempt.state
            constants = (*attempt.constants, *strangers)
            attempt, outcome = self._first_that_runs(
                replace(attempt, constants=constants, state=state)
            )
        return self.whole(attempt, "it keeps more state than can be followed")


def _state_after_a_call(subject: Subject, first: Outcome) -> dict[Place, Any]:
    model = subject.model
    with Sandbox(model) as sandbox, torch.no_grad():
        sandbox.remember_random_state(first.recording.device)
        sandbox.take_over(first.sandbox)
        roots = {MODEL: unwrap(model)}
        for place, value in state_now(first.recording.state, roots).items():
            place.put(roots, detached_copy(value))
        args, kwargs = detached_copy((subject.args, subject.kwargs))
        unwrap(model)(*args, **kwargs)
        return {p: detached_copy(v) for p, v in state_now(first.recording.state, roots).items()}


def _rejection(subject: Subject, error: Exception) -> PartitionerError:
    given = leaves_by_name(Signature.of(subject.model).by_name(subject.args, subject.kwargs))
    shapes = [f"{name} {format_shape(t.shape)}" for name, t in given.items() if torch.is_tensor(t)]
    return PartitionerError(
        f"The model rejects its input ({', '.join(shapes)}): {first_line(error)}"
    )
