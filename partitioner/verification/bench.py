"""Timing the steps of a cut over a connection."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.schedule import MOST_FRAMES_UNDER_WAY
from partitioner.core.verification import RIVAL_MARGIN, Figure, Parts, VerifiedCut
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import tensors_in
from partitioner.runtime import Client
from partitioner.verification.testbed import Testbed
from partitioner.wire import NoAnswer

_WARMUP_STEPS = 2
# The chosen cut is timed again beside at most two others, if they came close to it.
_RIVALS = 2
_RIVAL_STREAMS = 3
# Noise is a smaller part of a long step, which therefore needs fewer samples.
_FEWEST_REPEATS = 3
_MOST_REPEATS = 15
_SECONDS_FOR_A_CUT = 2.0
# A stream's outputs may come in bunches, so one sample is the mean of a few frames.
_FRAMES_IN_A_SAMPLE = 3


class Bench:
    """Steps run with a learning rate of 0, so that every cut meets the same weights.

    Each cut takes the testbed's examples in turn. The first one's output is compared with the
    unsplit model's. `figure` is the one of each plan that is checked. `refusals` has, by its
    reason, each cut that `connect` would refuse.
    """

    def __init__(self, testbed: Testbed, figure: Figure, repeats: int | None) -> None:
        self._testbed = testbed
        self._figure = figure
        self._repeats = repeats
        self.refusals: dict[str, list[str]] = {}

    def measure(self, plan: Plan, best: Plan) -> VerifiedCut:
        with self._connected(plan) as client:
            output = tensors_in(client.infer(*detached_copy(self._testbed.examples[0])[:2]))
            for _ in range(1 if plan.total_s > _SECONDS_FOR_A_CUT else _WARMUP_STEPS):
                self._step(client, plan, 0)
            steps_s = np.array([self._step(client, plan, k) for k in range(self._count(plan))])
            measured_s, *parts_s = np.median(steps_s, axis=0).tolist()
            samples_s = steps_s[:, 0].tolist()
            if self._figure == "step_s":
                samples_s = self._stream(client, plan, self._count(plan))
                measured_s = statistics.fmean(samples_s)
        return VerifiedCut(
            plan.label,
            plan.device_nodes,
            plan.runs_like(best),
            getattr(plan, self._figure),
            measured_s,
            _predicted_parts(plan),
            Parts(*parts_s),
            tuple(samples_s),
            max(map(_difference, output, self._testbed.expected), default=0.0),
            # All on the server is priced without the U shape that private labels call for.
            not plan.violations and (len(plan.stages) == len(best.stages) or not plan.server_s),
            plan.micro_batches,
        )

    def play_off(self, plans: list[Plan], results: list[VerifiedCut]) -> tuple[str, float]:
        """The fastest of the finalists, and how much slower the chosen cut was."""
        pairs = sorted(zip(plans, results, strict=True), key=lambda pair: pair[1].measured_s)
        best, own = next(pair for pair in pairs if pair[1].chosen)
        rivals = [
            plan
            for plan, result in pairs
            if plan is not best
            and result.allowed
            and result.measured_s < RIVAL_MARGIN * own.measured_s
        ]
        finalists = [best, *rivals[:_RIVALS]]
        if not rivals:
            return best.label, 0.0
        rounds = _RIVAL_STREAMS if self._figure == "step_s" else 2 * self._count(best)
        with Sandbox(self._testbed.traced.work.model), ExitStack() as stack:
            turns = [(self._join(stack, plan, real=False), plan) for plan in finalists]
            for turn in turns:
                self._step(*turn, 0)
            rounds_s = [[self._turn_s(*turn, k + 1) for turn in turns] for k in range(rounds)]
        times_s = [statistics.median(column) for column in zip(*rounds_s, strict=True)]
        return finalists[times_s.index(min(times_s))].label, times_s[0] / min(times_s) - 1

    def _turn_s(self, client: Client, plan: Plan, number: int) -> float:
        if self._figure == "total_s":
            return self._step(client, plan, number)[0]
        samples = math.ceil(self._count(plan) / _RIVAL_STREAMS)
        return statistics.fmean(self._stream(client, plan, samples))

    def _count(self, plan: Plan) -> int:
        affordable = int(_SECONDS_FOR_A_CUT / max(plan.total_s, 1e-6))
        return self._repeats or min(_MOST_REPEATS, max(_FEWEST_REPEATS, affordable))

    @contextmanager
    def _connected(self, plan: Plan) -> Iterator[Client]:
        """A real client if possible. In training, one would leave a tail on another's server."""
        with Sandbox(self._testbed.traced.work.model), ExitStack() as stack:
            real = plan.mode == "inference" or self._testbed.is_local
            try:
                client = self._join(stack, plan, real=real)
            except PartitionerError as refusal:
                if not real or isinstance(refusal, NoAnswer):
                    raise
                client = self._join(stack, plan, real=False)
                self.refusals.setdefault(str(refusal), []).append(plan.label)
            yield client

    def _join(self, stack: ExitStack, plan: Plan, *, real: bool) -> Client:
        return stack.enter_context(self._testbed.client(plan, 60 + 10 * plan.total_s, real=real))

    def _step(self, client: Client, plan: Plan, number: int) -> tuple[float, float, float, float]:
        """The total, and its parts on the device, in transfer and on the server."""
        args, kwargs, labels = self._testbed.example(number)
        start_s = time.perf_counter()
        if plan.mode == "training":
            client.step(args, kwargs, labels, lr=0.0)
        else:
            client.infer(args, kwargs)
        total_s = time.perf_counter() - start_s
        assert client.last_call
        record = replace(client.last_call, total_s=total_s)
        return total_s, record.device_s, record.transfer_s, record.server_s

    def _stream(self, client: Client, plan: Plan, samples: int) -> list[float]:
        """Samples of the time from one output to the next, while the pipeline is full.

        The frames with which it fills, and those with which it empties, are run but not counted.
        """
        under_way = math.ceil(plan.total_s / max(plan.step_s, 1e-6))
        filling = min(under_way, MOST_FRAMES_UNDER_WAY) + 1
        counted = samples * _FRAMES_IN_A_SAMPLE
        frames = map(self._testbed.frame, range(filling + counted + filling))
        ends_s = [time.perf_counter() for _ in client.map(frames)]
        marks_s = ends_s[filling - 1 : filling + counted : _FRAMES_IN_A_SAMPLE]
        return [(end - start) / _FRAMES_IN_A_SAMPLE for start, end in itertools.pairwise(marks_s)]


def _predicted_parts(plan: Plan) -> Parts:
    """Micro-batches overlap, and then only what is left of the total counts as transfer."""
    if plan.micro_batches == 1:
        return Parts(plan.device_s, plan.transfer_s, plan.server_s)
    rest_s = max(0.0, plan.total_s - plan.device_s - plan.server_s)
    return Parts(plan.device_s, rest_s, plan.server_s)


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    if found.shape != expected.shape or not expected.numel():
        return float(found.shape != expected.shape)
    found = found.cpu().double()
    expected = expected.cpu().double()
    gaps = torch.where(found == expected, 0.0, (found - expected).abs()).nan_to_num(1.0, 1.0)
    return float(gaps.max() / (expected.nan_to_num(0.0, 0.0, 0.0).abs().max() or 1.0))
