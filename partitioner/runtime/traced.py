"""A workload as one side of a connection knows it."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Mode
from partitioner.execution import make_optimizer, refuse_hooks
from partitioner.introspection.modules import unwrap
from partitioner.introspection.places import LOSS, MODEL, Roots
from partitioner.introspection.sandbox import Sandbox, collector_paused
from partitioner.introspection.templates import holes
from partitioner.runtime import agreement, optimizer_state
from partitioner.runtime.protocol import Updates, Weights
from partitioner.runtime.values import Vocabulary, vocabulary_of
from partitioner.tracing import LATE_SWITCH, Detour, Program, node_settings
from partitioner.workloads import Workload, enter_mode, trace_step


class TracedMode(NamedTuple):
    """A program in one mode, each module's `training` flag in it, and what both sides compare."""

    mode: Mode
    program: Program
    flags: list[bool]
    settings: list[dict[str, str]]


class TracedWorkload:
    """A workload whose model is on `device`. Each mode is traced once, for any number of cuts."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work = work
        self.device = device
        self.roots = roots_of(work.model, work.loss)
        self._modes: dict[Mode, TracedMode | PartitionerError] = {}
        # The layers that were in eval mode at the start, which training leaves so.
        self._first_flags = [module.training for module in work.model.modules()]

    def in_mode(self, mode: Mode) -> TracedMode:
        """The trace of that mode. If it failed once, it fails in the same way again."""
        if mode not in self._modes:
            try:
                self._modes[mode] = self._trace(self.work, mode, None)
            except PartitionerError as error:
                self._modes[mode] = error
        if isinstance(found := self._modes[mode], PartitionerError):
            raise found
        return found

    def again(self, mode: Mode, detour: Detour) -> TracedMode:
        """The trace of another call than the example."""
        args, kwargs, labels = detour.call
        return self._trace(
            replace(self.work, args=args, kwargs=kwargs, labels=labels), mode, detour
        )

    def _trace(self, work: Workload, mode: Mode, detour: Detour | None) -> TracedMode:
        with collector_paused(), Sandbox(work.model, work.loss) as sandbox:
            self._enter(mode, sandbox, is_first=detour is None)
            program = trace_step(work, mode, self.device, sandbox, detour=detour)
            flags = {module: module.training for module in work.model.modules()}
        for note in program.graph.notes:
            if LATE_SWITCH in note:
                raise PartitionerError(f"{note} Two machines cannot follow that.")
        return TracedMode(mode, program, list(flags.values()), node_settings(program, flags))

    def _enter(self, mode: Mode, sandbox: Sandbox, *, is_first: bool) -> None:
        """Only the first trace of a mode calls the model's own `train`, which may clear caches."""
        flags = self._first_flags if is_first else self.in_mode(mode).flags
        for module, training in zip(self.work.model.modules(), flags, strict=True):
            module.training = training
        if is_first and (changed := enter_mode(self.work, mode, sandbox)):
            call = "train" if mode == "training" else "eval"
            raise PartitionerError(
                f"The model's own {call}() changes {changed}, which cannot be kept alike on "
                f"two machines. Call model.{call}() before serving and connecting."
            )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The texts, classes and other objects in the example, its output and its state."""
        known = [self.work.args, self.work.kwargs, self.work.labels]
        for traced in self._modes.values():
            if isinstance(traced, TracedMode):
                recording = traced.program.recording
                known += recording.state_values.values()
                known += [place.get(self.roots) for place in recording.state]
                ends = (recording.output, *(effect.value for effect in recording.effects))
                stored = (hole for end in ends for hole in holes(end))
                known += [part for hole in stored for part in hole.parts()]
                known += [effect.value for effect in recording.effects]
        return vocabulary_of(*known)

    def updates(self) -> Updates:
        """How the workload's optimizer, as it now is, treats each parameter."""
        return agreement.updates(self.work.optimizer, self.work.model)

    def state_checksums(self) -> dict[str, int]:
        """Those of the state that the workload's optimizer starts with. Hooks on it are refused."""
        optimizer = self.work.optimizer
        if not isinstance(optimizer, torch.optim.Optimizer):
            optimizer = make_optimizer(optimizer, self.work.model.parameters())
        if optimizer:
            refuse_hooks(optimizer)
        return optimizer_state.checksums(optimizer, self.work.model)

    @cached_property
    def weights(self) -> Weights:
        """Their fingerprint, when it was first wanted."""
        return agreement.fingerprint(self.work.model)


def roots_of(model: nn.Module, loss: Any) -> Roots:
    """Where the places of a model and of its loss start."""
    return {MODEL: unwrap(model)} | ({} if loss is None else {LOSS: loss})
