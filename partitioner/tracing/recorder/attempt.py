"""Running a model once under the recorder, and undoing all that it changed."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import LABELS
from partitioner.introspection import places
from partitioner.introspection.bytecode import mentions
from partitioner.introspection.looks import Look
from partitioner.introspection.modules import unwrap
from partitioner.introspection.places import ARGUMENTS, MODEL, Place, rebuild
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import OtherPath, make_template, tensors_in
from partitioner.tracing.formulas import HASHABLE, Number, Symbolic
from partitioner.tracing.inputs import (
    Pattern,
    Signature,
    aliases_among,
    as_tensor,
    batch_size_of,
    leaves_by_name,
)
from partitioner.tracing.recorder.attributes import AttributeWatch
from partitioner.tracing.recorder.constants import CLOCK_WORDS
from partitioner.tracing.recorder.effects import Aftermath
from partitioner.tracing.recorder.interception import Interception
from partitioner.tracing.recorder.journal import Journal, Modes
from partitioner.tracing.recorder.losses import Loss, record_loss
from partitioner.tracing.recorder.operations import Operations, Reading
from partitioner.tracing.recorder.outputs import OutputNames, record_postprocess, select_outputs
from partitioner.tracing.recorder.recorder import Recorder, Stopped
from partitioner.tracing.recording import Recording, StatePlaces, by_name, state_now


@dataclass(frozen=True)
class Subject:
    """The call to record: `model(*args, **kwargs)`, then the loss if there is one.

    With no loss, only the named `outputs` are kept, and they then pass through `postprocess`.
    Recording stops after the node `until`. With `no_grad`, code that asks whether gradients are on
    is told that they are not.
    """

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Loss | None = None
    until: str | None = None
    no_grad: bool = False
    now_s: Callable[[], float] = time.perf_counter
    outputs: OutputNames = ()
    postprocess: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Attempt:
    """How to run, from what earlier attempts found.

    `constants` are tensors that they met and did not see made. The model starts with `state_values`
    in the place of its own. The modules with the `unsteady` labels stay whole.
    """

    reading: Reading = field(default_factory=Reading)
    hashable_sizes: bool = False
    compiling: bool = False
    keeps_aliases: bool = False
    constants: tuple[torch.Tensor, ...] = ()
    state: StatePlaces = field(default_factory=dict)
    state_values: Mapping[Place, Any] = field(default_factory=dict)
    whole_because: str | None = None
    unsteady: frozenset[str] = frozenset()


class Outcome(NamedTuple):
    """`state` is what this run found traced code to change, and `sandbox` has ended.

    `unsettled` says how the state that the run left differs in form from the state that it found.
    """

    recording: Recording
    operations: Operations
    strangers: list[torch.Tensor]
    sandbox: Sandbox
    state: StatePlaces
    unsettled: str | None
    may_read_a_clock: bool


def run_once(subject: Subject, attempt: Attempt) -> Outcome:
    """Record one run."""
    with Sandbox(subject.model, subject.loss and subject.loss.function) as sandbox:
        for device in {tensor.device for tensor in tensors_in((subject.args, subject.kwargs))}:
            sandbox.remember_random_state(device)
        sandbox.callback(HASHABLE.reset, HASHABLE.set(attempt.hashable_sizes))
        return _Run(subject, attempt, sandbox).outcome()


class _Run:
    def __init__(self, subject: Subject, attempt: Attempt, sandbox: Sandbox) -> None:
        self._subject = subject
        self._attempt = attempt
        modes = Modes(pretends_no_grad=subject.no_grad)
        self._journal = Journal(subject.model, sandbox, [*attempt.constants], modes, subject.now_s)
        self._recorder = Recorder(
            self._journal,
            device=_device_of(subject),
            batch_size=batch_size_of(subject.args, subject.kwargs),
            reading=attempt.reading,
            until=subject.until,
            unsteady=attempt.unsteady,
        )
        self._signature = Signature.of(subject.model)
        copies: dict[int, Any] = {}

        def fresh(leaf: Any) -> Any:
            # One tensor that is passed twice is two inputs, unless the model asks whether it is.
            return (
                copies.setdefault(id(leaf), _fresh(leaf)) if attempt.keeps_aliases else _fresh(leaf)
            )

        self._args, kwargs = rebuild((subject.args, subject.kwargs), fresh)
        self._kwargs: dict[str, Any] = kwargs
        self._roots: dict[str, Any] = {
            MODEL: unwrap(subject.model),
            ARGUMENTS: self._signature.by_name(self._args, kwargs),
        }
        self._labels = rebuild(subject.loss and subject.loss.labels, self._carried)
        self._state_values = state_now(attempt.state, self._roots)
        self._state_values |= {p: v for p, v in attempt.state_values.items() if p in attempt.state}
        self._put_state_in_place()

    def _put_state_in_place(self) -> None:
        """The model gets copies of its old state, whose tensors and numbers will be inputs."""
        for place, value in self._state_values.items():
            holder = place.holder(self._roots)
            key = place.keys[-1]
            self._journal.sandbox.restore_later(Look.at(place, holder, [key]))
            places.put(holder, key, rebuild(value, self._carried))
        for place in self._attempt.state:
            if place.root == ARGUMENTS and type(number := place.get(self._roots)) in (int, float):
                place.put(self._roots, self._carried(number))
        self._args, self._kwargs = self._signature.replaced(
            self._args, self._kwargs, self._roots[ARGUMENTS]
        )

    def _carried(self, leaf: Any) -> Any:
        if type(leaf) not in (int, float) or not self._attempt.reading.symbolic:
            return _fresh(leaf)
        slot = self._journal.slots.add(as_tensor(leaf), is_number=True)
        return self._recorder.operations.number(leaf, Number(slot))

    def _pattern(self, values: Mapping[str, Any]) -> Pattern:
        pattern = Pattern()
        for name, leaf in leaves_by_name(values).items():
            if isinstance(leaf, torch.Tensor):
                pattern.slots[name] = self._journal.slots.add(leaf)
            elif isinstance(leaf, Symbolic) and isinstance(leaf.formula, Number):
                pattern.slots[name] = leaf.formula.slot
                pattern.numbers[name] = type(leaf.value)
            else:
                pattern.constants[name] = leaf
        values_by_slot = self._journal.values
        pattern.dtypes.update((name, values_by_slot[s].dtype) for name, s in pattern.slots.items())
        return pattern

    def outcome(self) -> Outcome:
        subject = self._subject
        attempt = self._attempt
        journal = self._journal
        arguments = self._pattern(self._roots[ARGUMENTS])
        old_state = self._pattern(by_name(state_now(attempt.state, self._roots)))
        labels = self._pattern({} if self._labels is None else {LABELS: self._labels})
        watch = AttributeWatch(journal, self._roots, attempt.state)
        aftermath = Aftermath(self._recorder, watch, attempt.state, attempt.whole_because)
        output, complete = self._run(watch, aftermath)
        if not journal.actions:
            raise PartitionerError(
                "The model computes nothing: it returns its input or a constant."
            )
        unsettled = None
        try:
            old_state.match(by_name(state_now(attempt.state, self._roots)))
        except OtherPath as difference:
            unsettled = str(difference)

        inputs = arguments.match(self._signature.by_name(subject.args, subject.kwargs))
        inputs |= old_state.match(by_name(self._state_values))
        if subject.loss and subject.loss.labels is not None and complete:
            inputs |= labels.match({LABELS: subject.loss.labels})
        aftermath.finish()
        run = journal.calls.current
        compares_identity = any(mentions(code).compares_identity for code in set(run.code))
        recording = Recording(
            model=subject.model,
            values=journal.values,
            actions=journal.actions,
            checks=run.assumed.checks,
            output=output,
            complete=complete,
            training=subject.model.training,
            device=_device_of(subject),
            has_loss=subject.loss is not None and complete,
            notes=list(dict.fromkeys(run.assumed.notes)),
            stays_whole_because=self._recorder.stays_whole_because,
            signature=self._signature,
            arguments=arguments,
            old_state=old_state,
            labels=labels if complete else Pattern(),
            inputs={slot: _as_input(tensor) for slot, tensor in inputs.items()},
            modes=dict(run.assumed.modes),
            premises=aftermath.premises,
            facts=run.assumed.facts,
            aliases=aliases_among(inputs[s] for s in arguments.slots.values())
            if compares_identity
            else None,
            dtype_doubt=next(iter(run.assumed.doubts), None),
            asks_about_gradients=journal.modes.asked_about_gradients,
            pretends_no_grad=journal.modes.pretends_no_grad,
            state=attempt.state,
            state_values=self._state_values,
            functions=list(watch.reach.functions.values()),
            words=frozenset(watch.reach.words),
            effects=aftermath.effects,
            residents=aftermath.residents,
            settings=aftermath.settings,
            changed_buffers=aftermath.changed_buffers,
            generators=list(watch.generators.values()),
            unrepeatable_because=aftermath.unrepeatable_because,
        )
        may_read_a_clock = not CLOCK_WORDS.isdisjoint(watch.reach.words)
        return Outcome(
            recording,
            self._recorder.operations,
            journal.slots.strangers,
            journal.sandbox,
            aftermath.state,
            unsettled,
            may_read_a_clock,
        )

    def _run(self, watch: AttributeWatch, aftermath: Aftermath) -> tuple[Any, bool]:
        """The template of the output, and whether the run came to its end."""
        subject = self._subject
        attempt = self._attempt
        recorder = self._recorder
        with ExitStack() as stack:
            if attempt.reading.symbolic:
                # Gradients are tracked, to learn which tensors need one, but nothing is kept.
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(lambda _: None, _no_backward)
                )
            stack.enter_context(
                Interception(
                    recorder,
                    watch,
                    compiling=attempt.compiling,
                    carries_numbers=attempt.reading.carries_numbers,
                )
            )
            try:
                result = subject.model(*self._args, **self._kwargs)
                with recorder.watching(False):
                    result = self._end(watch, result)
                    return make_template(result, recorder.capture.hole, aftermath.existing), True
            except Stopped:
                return None, False

    def _end(self, watch: AttributeWatch, output: Any) -> Any:
        """What the step makes of the model's output."""
        subject = self._subject
        if subject.loss:
            return record_loss(self._recorder, watch, subject.loss, output, self._labels)
        kept = select_outputs(output, subject.outputs)
        if subject.postprocess is None:
            return kept
        return record_postprocess(self._recorder, watch, subject.postprocess, kept)


def _device_of(subject: Subject) -> torch.device:
    tensors = (*tensors_in((subject.args, subject.kwargs)), *subject.model.parameters())
    devices = (tensor.device for tensor in tensors)
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _as_input(tensor: torch.Tensor) -> torch.Tensor:
    """Cut off from any graph. It needs a gradient only if its owner asked for one."""
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor.detach()


def _fresh(leaf: Any) -> Any:
    """A copy, because models write to their inputs."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.layout != torch.strided or leaf.is_nested:
        raise PartitionerError("Sparse and nested inputs are not supported. Pass dense tensors.")
    return _as_input(leaf).clone()


def _no_backward(_: Any) -> torch.Tensor:
    raise RuntimeError("the model runs a backward pass inside its forward pass")
