"""Profiling a model, as users call it."""

import datetime
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.profile import Method, Mode, Profile, parse_mode
from partitioner.core.units import format_dtype, parse_seconds
from partitioner.execution import Runner, describe_optimizer, make_optimizer
from partitioner.hardware import (
    choose_device,
    clock_for,
    describe_machine,
    is_out_of_memory,
    set_threads,
    settle_allocator,
)
from partitioner.introspection.sandbox import Sandbox, collector_paused
from partitioner.introspection.templates import Scope, tensors_in
from partitioner.profiling.progress import ProgressLine
from partitioner.profiling.rig import Rig
from partitioner.profiling.timer import Measurement, Schedule, Timer
from partitioner.profiling.wire_cost import measure_wire
from partitioner.tracing import Program
from partitioner.workloads import (
    Workload,
    as_workload,
    enter_mode,
    find_batch,
    move_modules,
    place,
    trace_step,
)

MOST_REPEATS = 10_000


@collector_paused()
def profile(
    model: nn.Module | Workload,
    args: Any = (),
    kwargs: Any = None,
    *,
    mode: str = "training",
    repeats: int | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    labels: Any = None,
    optimizer: Any = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    until: str | None = None,
    warmup: int | None = None,
    budget: str | float = 10.0,
    name: str | None = None,
    progress: bool | None = None,
) -> Profile:
    """Measure every node of `model(*args, **kwargs)` on this machine. The model is left as it was.

    With no `repeats`, sampling goes on until the spread is small or `budget` is spent. With no
    `warmup`, that lasts until times settle. `until` measures only the head up to that node.
    """
    work = as_workload(
        model, args, kwargs, loss=loss, labels=labels, optimizer=optimizer, name=name
    )
    if repeats is not None and not 1 <= repeats <= MOST_REPEATS:
        raise PartitionerError(f"Cannot take {repeats} samples. Give from 1 to {MOST_REPEATS}.")
    schedule = Schedule(repeats, warmup, parse_seconds(budget))
    with Sandbox() as sandbox, ProgressLine(f"{work.name}, {mode}", shown=progress) as line:
        set_threads(threads)
        settle_allocator()
        target = choose_device(device)
        sandbox.remember_random_state(target)
        if target.type == "cuda":
            sandbox.enter_context(torch.cuda.device(target))
        return _Profiler(work, parse_mode(mode), target, until, schedule, line).run()


class _Profiler:
    def __init__(
        self,
        work: Workload,
        mode: Mode,
        device: torch.device,
        until: str | None,
        schedule: Schedule,
        progress: ProgressLine,
    ) -> None:
        self._work = work
        self._mode = mode
        self._device = device
        self._until = until
        self._schedule = schedule
        self._progress = progress
        self._clock = clock_for(device)
        self._optimizer_name: str | None = None

    def run(self) -> Profile:
        try:
            with self._traced(self._device) as (program, sandbox):
                return self._profile(
                    program, self._measure(program, sandbox, self._wanted(program), self._schedule)
                )
        except Exception as error:
            _raise_unless_out_of_memory(error)
        with self._traced(torch.device("cpu")) as (program, _):
            return self._profile(program, self._measure_what_fits(program))

    @contextmanager
    def _traced(self, device: torch.device) -> Iterator[tuple[Program, Sandbox]]:
        work = self._work
        self._progress("tracing")
        with Sandbox(work.model, work.loss) as sandbox:
            enter_mode(work, self._mode, sandbox)
            move_modules(work, device)
            now_s = self._clock.now_s
            program = trace_step(work, self._mode, device, sandbox, until=self._until, now_s=now_s)
            yield program, sandbox

    def _wanted(self, program: Program) -> int:
        """How many nodes to measure. Tracing could not always stop where it was asked to."""
        count = (
            len(program.graph.nodes)
            if self._until is None
            else program.graph.count_up_to(self._until)
        )
        if not count:
            raise PartitionerError(f"{self._until!r} is an input. Profile until a node.")
        return count

    def _measure(
        self, program: Program, sandbox: Sandbox, count: int, schedule: Schedule
    ) -> Measurement:
        work = self._work
        nodes = range(count)
        inputs = program.recording.inputs
        shapes = {slot: tuple(tensor.shape) for slot, tensor in inputs.items()}
        optimizer = None
        if self._mode == "training":
            parameters = [
                t for node in nodes for t in program.state(node) if isinstance(t, nn.Parameter)
            ]
            sandbox.lend(parameter for parameter in parameters if parameter.requires_grad)
            optimizer = make_optimizer(work.optimizer, parameters)
        if optimizer:
            self._optimizer_name = describe_optimizer(optimizer)
            # The same arithmetic, but the weights cannot drift to values that compute differently.
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] and group["lr"] * 0

        def measure(placed: dict[int, torch.Tensor]) -> Measurement:
            rig = Rig(program, nodes, placed, shapes, optimizer)
            return Timer(rig, shapes, self._device, self._clock, schedule, self._progress).measure()

        return place(inputs, self._device, measure)

    def _measure_what_fits(self, program: Program) -> Measurement:
        """Find the longest head that the accelerator has room for, by bisection."""

        def attempt(count: int, schedule: Schedule) -> Measurement | None:
            gc.collect()
            torch.cuda.empty_cache()
            try:
                with Sandbox(self._work.model, self._work.loss) as sandbox:
                    self._move(program, count)
                    return self._measure(program, sandbox, count, schedule)
            except Exception as error:
                _raise_unless_out_of_memory(error)
            return None

        fits = 0
        fails = self._wanted(program) + 1
        while fails - fits > 1:
            middle = (fits + fails) // 2
            fits, fails = (
                (middle, fails) if attempt(middle, Schedule(1, 0, 0.0)) else (fits, middle)
            )
        for count in range(fits, 0, -1):
            if measurement := attempt(count, self._schedule):
                return measurement
        raise PartitionerError(
            f"Not even the first node fits in the memory of {self._device}. Use a smaller batch."
        )

    def _move(self, program: Program, count: int) -> None:
        """Put only what the first nodes use on the accelerator."""
        scope = Scope(self._work.model, {}, {})
        members = [member.fill(scope) for member in Runner(program, range(count)).members]
        if count == len(program.units):
            members.append(self._work.loss)
        for member in members:
            if isinstance(member, nn.Module):
                member.to(self._device)
            elif isinstance(member, torch.Tensor):
                member.data = member.data.to(self._device)

    def _profile(self, program: Program, measured: Measurement) -> Profile:
        work = self._work
        graph = program.graph
        count = len(measured.timings)
        notes = []
        if count < self._wanted(program):
            notes.append(
                f"Memory ran out after {graph.nodes[count - 1].name}; the rest was not measured."
            )
        try:
            wire = measure_wire(self._device, torch.get_num_threads())
        except PartitionerError:
            wire = None
            notes.append("There is no loopback network, so the cost of packing was not measured.")
        candidates = (*work.model.parameters(), *tensors_in((work.args, work.kwargs)))
        dtype = next((t.dtype for t in candidates if t.is_floating_point()), torch.float32)
        return Profile(
            model=str(work.name),
            mode=self._mode,
            source="measured",
            machine=describe_machine(self._device),
            method=Method(
                date=datetime.date.today().isoformat(),
                clock=self._clock.name,
                dtype=format_dtype(dtype),
                batch_size=find_batch(work, program).size,
                loss=graph.nodes[-1].kind if program.recording.has_loss else None,
                optimizer=self._optimizer_name,
                warmup_steps=measured.warmup_steps,
                samples=len(measured.timings[0].forward_samples_s),
                halves_timed=measured.halves_timed,
            ),
            quality=measured.quality,
            notes=tuple(notes),
            wire=wire,
            graph=graph,
            timings=(*measured.timings, *(None for _ in graph.nodes[count:])),
            memory=measured.memory if count == len(graph.nodes) else None,
        )


def _raise_unless_out_of_memory(error: Exception) -> None:
    if isinstance(error, PartitionerError):
        raise error
    if not is_out_of_memory(error):
        raise PartitionerError(f"A step of the model failed: {first_line(error)}") from error
