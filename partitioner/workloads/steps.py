"""Tracing one step of a workload, as the profiler, a client and a server all do."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from partitioner.core.profile import Mode
from partitioner.introspection.modes import switch
from partitioner.introspection.modules import minds_its_mode
from partitioner.introspection.sandbox import Sandbox, collector_paused
from partitioner.tracing import Detour, Program, Subject, as_loss, trace_subject
from partitioner.workloads.definition import Workload
from partitioner.workloads.placement import place


def move_modules(work: Workload, device: torch.device) -> None:
    """Move the model, and the loss if it is a module."""
    for module in (work.model, work.loss):
        if isinstance(module, nn.Module):
            module.to(device)


def enter_mode(work: Workload, mode: Mode, sandbox: Sandbox) -> str | None:
    """Like `switch`, but a model that is in that mode already keeps the layers that are not.

    Those are frozen batch norms in training, and Monte Carlo dropout in inference.
    """
    training = mode == "training"
    is_in_mode = work.model.training == training
    others = [m for m in work.model.modules() if is_in_mode and m.training != training]
    changed = switch(work.model, sandbox, training=training)
    # A layer that was added after `eval()` is in train mode, which most never look at.
    for module in (m for m in others if training or minds_its_mode(m)):
        module.training = not training
    return changed


def trace_step(
    work: Workload,
    mode: Mode,
    device: torch.device,
    sandbox: Sandbox,
    *,
    until: str | None = None,
    now_s: Callable[[], float] = time.perf_counter,
    detour: Detour | None = None,
) -> Program:
    """The model is in that mode and on `device`.

    In training the step ends in the loss, and in inference in what the workload returns.
    With a `detour`, it is the very next step that is traced, and not the usual one.
    """
    training = mode == "training"

    def trace(example: Any) -> Program:
        args, kwargs, labels = example
        loss = as_loss(work.loss, labels) if training else None
        subject = Subject(
            work.model,
            args,
            kwargs,
            loss,
            until,
            not training,
            now_s,
            work.outputs,
            work.postprocess,
        )
        return trace_subject(subject, sandbox, detour)

    return place((work.args, work.kwargs, work.labels), device, trace)


@contextmanager
def traced_on_cpu(work: Workload, mode: Mode) -> Iterator[Program]:
    """A step's program. Within the block the model is in that mode, and on the CPU."""
    with collector_paused(), Sandbox(work.model, work.loss) as sandbox:
        enter_mode(work, mode, sandbox)
        move_modules(work, cpu := torch.device("cpu"))
        yield trace_step(work, mode, cpu, sandbox)
