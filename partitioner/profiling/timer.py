"""Timing every node from whole steps."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from partitioner.core.memory import Memory
from partitioner.core.profile import Quality, Timing
from partitioner.execution import Runner, Shapes, Tensors
from partitioner.hardware import Clock
from partitioner.profiling import corrections, samples
from partitioner.profiling.allocations import measure_memory
from partitioner.profiling.rig import Probe, Rig
from partitioner.profiling.samples import Floats

# A half is timed at least twice after one run to warm it, and more often while that is cheap.
_FEWEST_HALF_RUNS = 2
_MOST_HALF_RUNS = 9
_HALF_RUNS_SHARE = 0.15
_SAMPLES_PER_PLAIN_STEP = 4
# In shorter steps a GPU waits for Python, which makes them noisy. They get more runs.
_CHEAP_S = 0.05
# A longer step hardly depends on what the step before it left in the caches.
_FEELS_CACHES_S = 0.25


@dataclass(frozen=True)
class Schedule:
    """`repeats` and `warmup` are counts of steps, or None to go on until the times are steady."""

    repeats: int | None
    warmup: int | None
    budget_s: float


@dataclass(frozen=True)
class Measurement:
    """The timings of a rig's nodes, and how they were got."""

    timings: list[Timing]
    quality: Quality
    memory: Memory
    warmup_steps: int
    halves_timed: int


class _Stopwatch(Probe):
    def __init__(self, clock: Clock) -> None:
        self._mark = clock.mark
        self.moments: list[int] = []
        self.marks: list[Any] = []

    def enter(self, moment: int) -> None:
        self.moments.append(moment)
        self.marks.append(self._mark())


class Timer:
    """Measures the rig `whole`, which starts at the first node. It first takes a step and warms up.

    `measure_in_turns` does the rest.
    """

    def __init__(
        self,
        whole: Rig,
        shapes: Shapes,
        device: torch.device,
        clock: Clock,
        schedule: Schedule,
        progress: Callable[..., None],
    ) -> None:
        self.whole = whole
        self._shapes = shapes
        self._clock = clock
        self._schedule = schedule
        self._progress = progress
        self._count = len(whole.nodes)
        self._cheap_s = _CHEAP_S if clock.runs_ahead else 0.0
        self._samples_s: list[Floats] = []
        self._steps_s: list[float] = []
        self._heads_s: dict[int, list[float]] = {}
        self._tails_s: dict[int, list[float]] = {}

        whole.prepare()
        progress("first step")
        self._first_s = self._probed_step()
        # Tracing was the very first forward pass, and took any start-up cost.
        units = whole.program.units[: self._count]
        self._first_s[0] = [sum(action.first_s for action in unit.actions) for unit in units]
        self.memory = measure_memory(whole, device)
        self._warmup_s = self._warm_up()
        self._settled = samples.has_settled(self._warmup_s)
        self._plain_s = self._warmup_s[-samples.PATIENCE :] if self._settled else []

    def forget_warm_up(self) -> None:
        """Take no times from the warm-up, during which the machine may have had another speed."""
        self._plain_s = []

    def rewarm(self) -> None:
        """Fill the caches again after another size's turn, unless a step is too long to tell."""
        if not self._steps_s or self._steps_s[-1] < _FEELS_CACHES_S:
            self.whole.step()

    def sample(self) -> None:
        """Time each node in one more step."""
        steps_s = self._steps_s
        goal = f" of {self._schedule.repeats}" if self._schedule.repeats else ""
        self._progress("sampling", f"{len(steps_s) + 1}{goal}")
        self._samples_s.append(self._probed_step())
        steps_s.append(float(self._samples_s[-1].sum()))
        if len(steps_s) % _SAMPLES_PER_PLAIN_STEP == 1 or steps_s[-1] < self._cheap_s:
            self._plain_s.append(self._plain_step(self.whole))

    def has_enough(self, *, out_of_time: bool) -> bool:
        """Whether sampling can stop."""
        if self._schedule.repeats is not None:
            return len(self._steps_s) >= self._schedule.repeats
        return samples.has_enough(self._steps_s, out_of_time=out_of_time)

    def time_halves(self) -> Iterator[None]:
        """Time some heads and tails alone, with a pause after each."""
        self._progress("timing halves")
        node_s = self._phases_s().sum(axis=0)
        sample_count = len(self._steps_s)
        # The more that sampling was given, the more the halves are.
        is_cheap = np.median(self._plain_s) < self._cheap_s
        samples_per_round = 2 if is_cheap else samples.USUAL_SAMPLES
        for _ in range(min(3, sample_count // samples_per_round) or sample_count > 1):
            for rig in self._halves(node_s):
                by_length = self._tails_s if rig.nodes.start else self._heads_s
                runs_s = by_length.setdefault(len(rig.nodes), [])
                runs_s += self._time_alone(rig, float(node_s.sum()))
                yield

    def _phases_s(self) -> Floats:
        return corrections.without_probes(
            samples.typical(np.array(self._samples_s)),
            self._plain_s,
            samples.spread(self._steps_s),
            runs_ahead=self._clock.runs_ahead,
        )

    def result(self) -> Measurement:
        """What the samples and the halves say."""
        spread = samples.spread(self._steps_s)
        plain_step_s = float(np.median(self._plain_s))
        phases_s = self._phases_s()
        node_s = phases_s.sum(axis=0)
        whole_s = {self._count: self._plain_s}
        head_s = corrections.corrected(node_s, self._heads_s | whole_s, spread)
        tail_s = corrections.corrected(node_s[::-1], self._tails_s | whole_s, spread)[::-1]
        figures = np.vstack([phases_s, head_s, tail_s, self._first_s.sum(axis=0)]).T.tolist()
        # Nanoseconds are finer than any clock here, and keep the file short.
        kept = (
            np.array(self._samples_s)
            .round(9)
            .transpose(2, 1, 0)[:, : 3 if self.whole.training else 1]
            .tolist()
        )
        return Measurement(
            [Timing(*own, *map(tuple, phases)) for own, phases in zip(figures, kept, strict=True)],
            Quality(
                plain_step_s,
                float(node_s.sum()) / plain_step_s - 1,
                spread,
                samples.drift(self._steps_s),
                self._settled,
            ),
            self.memory,
            len(self._warmup_s) + 1,
            len(self._heads_s) + len(self._tails_s),
        )

    def _warm_up(self) -> list[float]:
        steps_s: list[float] = []
        fixed = self._schedule.warmup
        while len(steps_s) < (samples.MOST_WARMUP_STEPS if fixed is None else fixed):
            self._progress("warming up", str(len(steps_s) + 1))
            steps_s.append(self._plain_step(self.whole))
            out_of_time = (
                len(steps_s) > samples.PATIENCE and sum(steps_s) > 3 * self._schedule.budget_s
            )
            if fixed is None and (samples.has_settled(steps_s) or out_of_time):
                break
        return steps_s

    def _plain_step(self, rig: Rig) -> float:
        start_s = self._clock.now_s()
        rig.step()
        return self._clock.now_s() - start_s

    def _probed_step(self) -> Floats:
        """Each node's forward, backward and update time, as three rows."""
        self._clock.now_s()
        self.whole.step(stopwatch := _Stopwatch(self._clock))
        stamps_s = self._clock.read([*stopwatch.marks, self._clock.mark()])
        spans_s = np.maximum(np.diff(stamps_s), 0)
        phases_s = np.bincount(stopwatch.moments, spans_s, 3 * self._count).reshape(3, -1)
        if self.whole.updates_at_once:
            phases_s[2] = phases_s[2].sum() * self._weight_shares
        return np.array([phases_s[0], phases_s[1, ::-1], phases_s[2]])

    @cached_property
    def _weight_shares(self) -> Floats:
        owned = (self.whole.parameters.get(node, ()) for node in self.whole.nodes)
        sizes_bytes = np.array([sum(p.nbytes for p in own) for own in owned], dtype=float)
        shares: Floats = sizes_bytes / (sizes_bytes.sum() or 1.0)
        return shares

    def _time_alone(self, rig: Rig, step_s: float) -> list[float]:
        rig.step()
        runs_s = [self._plain_step(rig) for _ in range(_FEWEST_HALF_RUNS)]
        allowed_s = max(_HALF_RUNS_SHARE * step_s, self._cheap_s)
        while len(runs_s) < _MOST_HALF_RUNS and sum(runs_s) < allowed_s:
            runs_s.append(self._plain_step(rig))
        return runs_s

    def _halves(self, node_s: Floats) -> Iterator[Rig]:
        whole = self.whole
        count = self._count
        program = whole.program
        inputs = dict(whole.inputs)
        for length in corrections.lengths_to_time(node_s):
            yield Rig(program, range(length), inputs, self._shapes, whole.optimizer)
        done = 0
        for length in corrections.lengths_to_time(node_s[::-1]):
            inputs = self._advance(inputs, range(done, count - length))
            done = count - length
            yield Rig(program, range(done, count), inputs, self._shapes, whole.optimizer)

    def _advance(self, inputs: Tensors, nodes: range) -> Tensors:
        """What is there to be read after `nodes` have run, as a tail would receive it."""
        program = self.whole.program
        # A model may differentiate inside its forward pass, but then by an input that asks for it.
        with torch.set_grad_enabled(any(t.requires_grad for t in self.whole.inputs.values())):
            known = inputs | Runner(program, nodes).run(
                program.recording.model, inputs, self._shapes
            )
        return {
            slot: known[slot].detach().requires_grad_(program.graph.tensors[index].needs_gradient)
            for index in program.cuts.entering(range(nodes.stop, len(program.units)))
            if (slot := program.slots[index]) in known
        }


def measure_in_turns(timers: Sequence[Timer], clock: Clock, budget_s: float) -> list[Measurement]:
    """Sample with each timer in turn until all have enough, or each has had about `budget_s`.

    A machine's speed drifts for seconds at a time. In turns, every batch size meets the same
    speeds, so the drift does not bend the curve through them.
    """
    takes_turns = len(timers) > 1
    if takes_turns:
        for timer in timers:
            timer.forget_warm_up()
    deadline_s = clock.now_s() + len(timers) * budget_s
    while not all(timer.has_enough(out_of_time=clock.now_s() > deadline_s) for timer in timers):
        for timer in timers:
            if takes_turns:
                timer.rewarm()
            timer.sample()
    for _ in itertools.zip_longest(*(timer.time_halves() for timer in timers)):
        pass
    return [timer.result() for timer in timers]
