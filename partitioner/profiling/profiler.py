"""Profiling a model, as users call it."""

import datetime
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.graph import Graph
from partitioner.core.profile import (
    Method,
    Mode,
    Profile,
    check_same_structure,
    combine,
    parse_mode,
)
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
from partitioner.profiling.accumulation import time_accumulation
from partitioner.profiling.batch_sizes import Resizer, check_room, parse_batch_sizes
from partitioner.profiling.progress import ProgressLine
from partitioner.profiling.rig import Rig
from partitioner.profiling.timer import Measurement, Schedule, Timer, measure_in_turns
from partitioner.profiling.wire_cost import measure_wire
from partitioner.tracing import Program
from partitioner.workloads import (
    Splitter,
    Workload,
    as_workload,
    enter_mode,
    find_batch,
    move_modules,
    place,
    trace_step,
)

MOST_REPEATS = 10_000
_NO_MAIN_MEMORY = "DefaultCPUAllocator"


@collector_paused()
def profile(
    model: nn.Module | Workload,
    args: Any = (),
    kwargs: Any = None,
    *,
    mode: str = "training",
    batch_sizes: Iterable[int] | None = None,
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
    With `batch_sizes`, the profile holds each of those, made from the example's samples.
    """
    work = as_workload(
        model, args, kwargs, loss=loss, labels=labels, optimizer=optimizer, name=name
    )
    if repeats is not None and not 1 <= repeats <= MOST_REPEATS:
        raise PartitionerError(f"Cannot take {repeats} samples. Give from 1 to {MOST_REPEATS}.")
    schedule = Schedule(repeats, warmup, parse_seconds(budget))
    sizes = None if batch_sizes is None else parse_batch_sizes(batch_sizes)
    with Sandbox() as sandbox, ProgressLine(f"{work.name}, {mode}", shown=progress) as line:
        set_threads(threads)
        settle_allocator()
        target = choose_device(device)
        sandbox.remember_random_state(target)
        if target.type == "cuda":
            sandbox.enter_context(torch.cuda.device(target))
        setup = _Setup(parse_mode(mode), target, until, schedule, line)
        return _Profiler(work, setup).run() if sizes is None else _profile_sizes(work, sizes, setup)


class _Setup(NamedTuple):
    mode: Mode
    device: torch.device
    until: str | None
    schedule: Schedule
    progress: Callable[..., None]


def _profile_sizes(work: Workload, sizes: list[int], setup: _Setup) -> Profile:
    """While memory runs out, the largest size is given up. The last one may keep only a head."""
    resized = Resizer(work)
    fitting = list(sizes)
    profiles: list[Profile] = []
    while len(fitting) > 1 and not profiles:
        try:
            profiles = _Profiler(work, setup).run_in_turns(fitting, resized)
            profiles = profiles or [_Profiler(resized(size), setup).run() for size in fitting]
        except Exception as error:
            if not _lacks_memory(error):
                _raise_unless_out_of_memory(error)
            fitting.pop()
        _release_memory()
    profiles = profiles or [_Profiler(resized(fitting[0]), setup).run()]
    is_divisible, coupling = None, None
    if setup.until is None and all(profiles[0].timings):
        example = resized(min(resized.example_size, fitting[-1]))
        is_divisible, coupling = _Profiler(example, setup).find_coupling()
    notes = []
    if lost := sizes[len(fitting) :]:
        notes.append(f"A batch of {lost[0]} or more does not fit in memory, and was not measured.")
    profiles = [
        replace(
            own,
            method=own.method and replace(own.method, batch_size=size),
            notes=(*own.notes, *notes),
            is_divisible=is_divisible,
            coupling=coupling,
        )
        for size, own in zip(fitting, profiles, strict=True)
    ]
    return combine(
        profiles, resized.example_size if resized.example_size in fitting else fitting[-1]
    )


def _lacks_memory(error: Exception) -> bool:
    """Whether an accelerator's memory ran out, or the main one."""
    is_main = isinstance(error, MemoryError) or _NO_MAIN_MEMORY in str(error)
    return is_main or is_out_of_memory(error)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class _Profiler:
    def __init__(self, work: Workload, setup: _Setup) -> None:
        self._work = work
        self._mode = setup.mode
        self._device = setup.device
        self._until = setup.until
        self._schedule = setup.schedule
        self._progress = setup.progress
        self._clock = clock_for(setup.device)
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

    def run_in_turns(self, sizes: Sequence[int], resized: Resizer) -> list[Profile]:
        """One profile for each size, or none if the sizes cannot share the model."""
        with self._prepared(self._device) as sandbox:
            programs = [self._trace(resized(sizes[0]), self._device, sandbox)]
            if _may_keep_a_batch(programs[0].graph):
                return []
            count = self._wanted(programs[0])
            optimizer = self._optimizer(programs[0], sandbox, count)
            timers = [self._timer(programs[0], count, optimizer, self._schedule)]
            for smaller, size in itertools.pairwise(sizes):
                if self._device.type == "cpu":
                    input_bytes = sum(tensor.size_bytes for tensor in programs[-1].graph.inputs)
                    check_room(timers[-1].memory, input_bytes, size / smaller)
                programs.append(self._trace(resized(size), self._device, sandbox))
                check_same_structure({sizes[0]: programs[0].graph, size: programs[-1].graph})
                timers.append(self._timer(programs[-1], count, optimizer, self._schedule))
            measured = measure_in_turns(timers, self._clock, self._schedule.budget_s)
            profiles = list(map(self._profile, programs, measured))
            if self._mode == "inference":
                return profiles
            adding_s = time_accumulation(timers[0].whole.parameters, self._clock)
            return [_with_accumulation(own, adding_s) for own in profiles]

    def find_coupling(self) -> tuple[bool | None, str | None]:
        """A profile's `is_divisible` and `coupling`."""
        self._progress("trying micro-batches")
        try:
            with self._prepared(self._device):
                coupling = Splitter(self._work, self._mode, self._device).coupling
        except Exception as error:
            if _lacks_memory(error):
                return None, None
            if not isinstance(error, PartitionerError):
                _raise_unless_out_of_memory(error)
            coupling = str(error)
        return coupling is None, coupling

    @contextmanager
    def _prepared(self, device: torch.device) -> Iterator[Sandbox]:
        work = self._work
        with Sandbox(work.model, work.loss) as sandbox:
            enter_mode(work, self._mode, sandbox)
            move_modules(work, device)
            yield sandbox

    def _trace(self, work: Workload, device: torch.device, sandbox: Sandbox) -> Program:
        self._progress("tracing")
        now_s = self._clock.now_s
        return trace_step(work, self._mode, device, sandbox, until=self._until, now_s=now_s)

    @contextmanager
    def _traced(self, device: torch.device) -> Iterator[tuple[Program, Sandbox]]:
        with self._prepared(device) as sandbox:
            yield self._trace(self._work, device, sandbox), sandbox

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
        timer = self._timer(program, count, self._optimizer(program, sandbox, count), schedule)
        return measure_in_turns([timer], self._clock, schedule.budget_s)[0]

    def _optimizer(self, program: Program, sandbox: Sandbox, count: int) -> Optimizer | None:
        """For the first `count` nodes, whose weights it borrows."""
        if self._mode != "training":
            return None
        parameters = [
            t for node in range(count) for t in program.state(node) if isinstance(t, nn.Parameter)
        ]
        sandbox.lend(parameter for parameter in parameters if parameter.requires_grad)
        if optimizer := make_optimizer(self._work.optimizer, parameters):
            self._optimizer_name = describe_optimizer(optimizer)
            # The same arithmetic, but the weights cannot drift to values that compute differently.
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] and group["lr"] * 0
        return optimizer

    def _timer(
        self, program: Program, count: int, optimizer: Optimizer | None, schedule: Schedule
    ) -> Timer:
        inputs = program.recording.inputs
        shapes = {slot: tuple(tensor.shape) for slot, tensor in inputs.items()}

        def start(placed: dict[int, torch.Tensor]) -> Timer:
            rig = Rig(program, range(count), placed, shapes, optimizer)
            return Timer(rig, shapes, self._device, self._clock, schedule, self._progress)

        return place(inputs, self._device, start)

    def _measure_what_fits(self, program: Program) -> Measurement:
        """Find the longest head that the accelerator has room for, by bisection."""

        def attempt(count: int, schedule: Schedule) -> Measurement | None:
            _release_memory()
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


def _may_keep_a_batch(graph: Graph) -> bool:
    """Whether a module's own state may have the batch's shape. A norm's statistics never do."""
    resident = (state for state in graph.states if state.kind == "resident")
    return any("Norm" not in graph.nodes[node].kind for state in resident for node in state.nodes)


def _with_accumulation(profile: Profile, adding_s: dict[int, float]) -> Profile:
    timings = (
        timing and replace(timing, accumulate_s=adding_s.get(node, 0.0))
        for node, timing in enumerate(profile.timings)
    )
    return replace(profile, timings=tuple(timings))


def _raise_unless_out_of_memory(error: Exception) -> None:
    if isinstance(error, PartitionerError):
        raise error
    if not is_out_of_memory(error):
        raise PartitionerError(f"A step of the model failed: {first_line(error)}") from error
