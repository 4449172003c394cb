"""The samples that a calibration runs on, each with what the unsplit model makes of it."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from partitioner.calibration.answers import choose_gauge
from partitioner.calibration.gauges import Gauge, GradientAngle, Metric
from partitioner.calibration.rig import Rig
from partitioner.core.calibration import (
    FEWEST_CALLS,
    Basis,
    answers_needed,
)
from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Mode
from partitioner.core.units import format_shape
from partitioner.hardware import (
    clock_for,
)
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import RandomState
from partitioner.introspection.templates import tensors_in
from partitioner.runtime import TracedWorkload, weights_summary
from partitioner.workloads import (
    Call,
)

# Unless the user says how many samples to take, it is this many times what the budget needs.
_AMPLE = 4
_MOST_DATA_BYTES = 4_000_000_000
# The example may be larger or smaller than every sample by this factor.
_LIKE_SIZE = 1.1


class Data(NamedTuple):
    """The calls, with what the `gauge` keeps of each one's unsplit output."""

    calls: list[Call]
    references: list[Any]
    gauge: Gauge
    # Whether each call's result is the same whatever ran before it.
    is_repeatable: bool


class Reader:
    """Takes calls from the data, and runs each unsplit. `step_s` is then what one example takes."""

    def __init__(
        self,
        traced: TracedWorkload,
        mode: Mode,
        rig: Rig,
        example: Call,
        say: Callable[[str], None],
    ) -> None:
        self._traced = traced
        self._mode = mode
        self._rig = rig
        self._example = example
        self._say = say
        self.step_s = 0.0

    def read(
        self, source: Iterator[Call], metric: Metric | str | None, budget: float, most: int | None
    ) -> tuple[Data, Basis]:
        """The first `most` samples or, with None, as many as are ample for the `budget`."""
        now_s = clock_for(self._traced.device).now_s
        calls: list[Call] = []
        references = []
        gauge = self._gauge_for_the_example(metric)
        times_s = []
        samples = 0
        answers = 0
        size_bytes = 0
        draws = False
        needs_labels = self._traced.work.labels is not None
        with self._rig.afresh():
            state = RandomState()
            for call in source:
                # A loader may fill the same tensors again, and may draw random numbers itself.
                calls.append(call := detached_copy(call))
                if self._mode == "training" and call.labels is None and needs_labels:
                    raise PartitionerError("The data has no labels. Give (inputs, labels) pairs.")
                state.restore()
                self._say(f"sample {samples + 1}")
                start_s = now_s()
                output = self._rig.output(call)
                times_s.append((now_s() - start_s) / call.samples)
                before, state = state, RandomState()
                draws = draws or state != before
                gauge = gauge or choose_gauge(self._traced.work, metric, output, call)
                references.append(gauge.reference(output, call))
                samples += call.samples
                answers += len(gauge.compare(references[-1], output, call))
                size_bytes += sum(
                    t.numel() * t.element_size() for t in tensors_in((call, references[-1]))
                )
                is_ample = len(calls) >= 2 * FEWEST_CALLS and answers >= _AMPLE * answers_needed(
                    budget
                )
                if (samples >= most if most else is_ample) or size_bytes > _MOST_DATA_BYTES:
                    break
        if not gauge or not answers:
            raise PartitionerError("The data holds no samples.")
        _check_sizes(calls, self._example)
        self.step_s = statistics.median(times_s) * max(call.samples for call in calls)
        has_state = bool(self._rig.first.program.graph.states)
        is_repeatable = self._mode == "inference" and not draws and not has_state
        weights = weights_summary(self._traced.weights)
        basis = Basis(gauge.measure, samples, len(calls), answers, weights)
        return Data(calls, references, gauge, is_repeatable), basis

    def _gauge_for_the_example(self, metric: Metric | str | None) -> Gauge | None:
        """None if the example has no labels to show what its output means. The data may have."""
        if self._mode == "training":
            return GradientAngle()
        if not torch.is_tensor(self._example.labels):
            return None
        with self._rig.afresh():
            output = self._rig.output(self._example)
        return choose_gauge(self._traced.work, metric, output, self._example)


def _check_sizes(calls: list[Call], example: Call) -> None:
    """Plans are for the example, and neither bytes nor change are in proportion to a size."""
    batch = max(call.samples for call in calls)
    if batch < example.samples:
        raise PartitionerError(
            f"The data comes in batches of at most {batch}, and the example has "
            f"{example.samples}. Give batches of at least that, or a smaller example."
        )
    counts = list(map(_values_in_a_sample, calls))
    if not min(counts) / _LIKE_SIZE <= _values_in_a_sample(example) <= max(counts) * _LIKE_SIZE:
        raise PartitionerError(
            f"The example has {_shapes(example)}, and no sample is about that size: the first call "
            f"has {_shapes(calls[0])}. Profile and calibrate with an example like the data."
        )


def _values_in_a_sample(call: Call) -> float:
    return sum(t.numel() for t in tensors_in((call.args, call.kwargs))) / call.samples


def _shapes(call: Call) -> str:
    return ", ".join(format_shape(t.shape) for t in tensors_in((call.args, call.kwargs)))
