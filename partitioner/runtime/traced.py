"""A workload as one side of a connection knows it."""

from functools import cached_property
from typing import NamedTuple

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Mode
from partitioner.runtime import agreement, optimizer_state
from partitioner.runtime.protocol import Updates, Weights
from partitioner.tracing.attributes import LATE_SWITCH
from partitioner.tracing.optimizers import make_optimizer, refuse_hooks
from partitioner.tracing.program import Program
from partitioner.tracing.sandbox import Sandbox, collector_paused
from partitioner.workloads.stepping import enter_mode, trace_step
from partitioner.workloads.workload import Workload


class TracedMode(NamedTuple):
    """One mode's program, each module's `training` flag in it, and what both sides compare."""

    program: Program
    flags: list[bool]
    settings: list[dict[str, str]]


class TracedWorkload:
    """A workload whose model is on `device`. Each mode is traced once, for any number of cuts."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work, self.device = work, device
        self._modes: dict[Mode, TracedMode | PartitionerError] = {}

    def in_mode(self, mode: Mode) -> TracedMode:
        """The trace of that mode. If it failed once, it fails in the same way again."""
        if mode not in self._modes:
            try:
                self._modes[mode] = self._trace(mode)
            except PartitionerError as error:
                self._modes[mode] = error
        if isinstance(found := self._modes[mode], PartitionerError):
            raise found
        return found

    def _trace(self, mode: Mode) -> TracedMode:
        work = self.work
        with collector_paused(), Sandbox(work.model, work.loss) as sandbox:
            if changed := enter_mode(work, mode, sandbox):
                call = "train" if mode == "training" else "eval"
                raise PartitionerError(
                    f"The model's own {call}() changes {changed}, which cannot be kept alike on "
                    f"two machines. Call model.{call}() before serving and connecting."
                )
            program = trace_step(work, mode, self.device, sandbox)
            flags = {module: module.training for module in work.model.modules()}
        for note in program.graph.notes:
            if LATE_SWITCH in note:
                raise PartitionerError(f"{note} Two machines cannot follow that.")
        settings = agreement.node_settings(program, flags)
        return TracedMode(program, list(flags.values()), settings)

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
