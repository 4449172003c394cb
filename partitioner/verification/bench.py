"""Timing the steps of a cut over a connection."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.profile import Machine
from partitioner.core.verification import RIVAL_MARGIN, Parts, VerifiedCut
from partitioner.introspection.modes import switch
from partitioner.introspection.modules import wrapped
from partitioner.introspection.places import detached_copy
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import tensors_in
from partitioner.runtime import Client, TracedWorkload, coder_for
from partitioner.wire import Codec, Connection
from partitioner.workloads import place

_WARMUP_STEPS = 2
# The chosen cut is timed again beside at most two others, if they came close to it.
_RIVALS = 2
# Noise is a smaller part of a long step, which therefore needs fewer samples.
_FEWEST_REPEATS = 3
MOST_REPEATS = 15
_SECONDS_FOR_A_CUT = 2.0


def check_hardware(side: str, profiled: Machine, present: Machine) -> None:
    def hardware(machine: Machine) -> str:
        return f"{machine.describe()} ({machine.cores} cores)"

    if hardware(profiled) != hardware(present):
        raise PartitionerError(
            f"The {side}'s profile is from other hardware: {hardware(profiled)}, where the {side} "
            f"now is {hardware(present)}. Profile it again there."
        )


class Bench:
    """Steps run with a learning rate of 0, so that every cut meets the same weights.

    Each cut takes the same `examples` in turn: args, kwargs and labels. The first one's output is
    compared with the unsplit model's.
    """

    def __init__(
        self,
        traced: TracedWorkload,
        server: Machine,
        address: str,
        access: dict[str, Any],
        repeats: int | None,
        codecs: Sequence[Codec],
        examples: Sequence[Any],
    ) -> None:
        self._codecs = codecs
        self._traced = traced
        self._server = server
        self._repeats = repeats
        self._address = address
        self._access = access
        work = traced.work

        def run_unsplit(placed: Any) -> None:
            self._examples = placed
            args, kwargs, _ = detached_copy(placed[0])
            self._expected = tensors_in(work.returned(work.model(*args, **kwargs)))

        with Sandbox(work.model) as sandbox, torch.no_grad():
            switch(work.model, sandbox, training=False)
            # As in a trace, wrappers are passed over: DataParallel would scatter over every GPU.
            for module in work.model.modules():
                if (inner := wrapped(module)) is not None:
                    vars(module)["forward"] = inner
            place(list(examples), traced.device, run_unsplit)

    def measure(self, plan: Plan, best: Plan) -> VerifiedCut:
        with self._connected([plan]) as (client,):
            output = tensors_in(client.infer(*detached_copy(self._examples[0])[:2]))
            for _ in range(1 if plan.total_s > _SECONDS_FOR_A_CUT else _WARMUP_STEPS):
                self._step(client, plan, 0)
            samples_s = np.array([self._step(client, plan, k) for k in range(self._count(plan))])
        total_s, *parts_s = np.median(samples_s, axis=0).tolist()
        return VerifiedCut(
            plan.label,
            plan.device_nodes,
            plan.runs_like(best),
            plan.total_s,
            total_s,
            Parts(plan.device_s, plan.transfer_s, plan.server_s),
            Parts(*parts_s),
            tuple(samples_s[:, 0].tolist()),
            max(map(_difference, output, self._expected), default=0.0),
            # All on the server is priced without the U shape that private labels call for.
            not plan.violations and (len(plan.stages) == len(best.stages) or not plan.server_s),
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
        with self._connected(finalists) as clients:
            turns = list(zip(clients, finalists, strict=True))
            rounds_s = [
                [self._step(*turn, k)[0] for turn in turns]
                for k in range(1 + 2 * self._count(best))
            ]
        times_s = [statistics.median(column) for column in zip(*rounds_s[1:], strict=True)]
        return finalists[times_s.index(min(times_s))].label, times_s[0] / min(times_s) - 1

    def _count(self, plan: Plan) -> int:
        affordable = int(_SECONDS_FOR_A_CUT / max(plan.total_s, 1e-6))
        return self._repeats or min(MOST_REPEATS, max(_FEWEST_REPEATS, affordable))

    @contextmanager
    def _connected(self, plans: list[Plan]) -> Iterator[list[Client]]:
        with Sandbox(self._traced.work.model), ExitStack() as stack:
            clients = []
            for plan in plans:
                line = Connection(self._address, timeout=60 + 10 * plan.total_s, **self._access)
                stack.callback(line.close)
                client = Client(
                    self._traced,
                    line,
                    plan,
                    plan.mode,
                    coder_for(plan, own=self._codecs),
                    keep=False,
                )
                clients.append(stack.enter_context(closing(client)))
                check_hardware("server", self._server, client.server_machine)
            yield clients

    def _step(self, client: Client, plan: Plan, number: int) -> tuple[float, float, float, float]:
        """The total, and its parts on the device, in transfer and on the server."""
        # The model may write to its arguments, and every step must meet the same ones.
        writes = any(
            s.kind == "argument" for s in self._traced.in_mode(plan.mode).program.graph.states
        )
        example = self._examples[number % len(self._examples)]
        args, kwargs, labels = detached_copy(example) if writes else example
        start_s = time.perf_counter()
        if plan.mode == "training":
            client.step(args, kwargs, labels, lr=0.0)
        else:
            client.infer(args, kwargs)
        total_s = time.perf_counter() - start_s
        assert client.last_call
        record = replace(client.last_call, total_s=total_s)
        return total_s, record.device_s, record.transfer_s, record.server_s


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    if found.shape != expected.shape or not expected.numel():
        return float(found.shape != expected.shape)
    found = found.cpu().double()
    expected = expected.cpu().double()
    gaps = torch.where(found == expected, 0.0, (found - expected).abs()).nan_to_num(1.0, 1.0)
    return float(gaps.max() / (expected.nan_to_num(0.0, 0.0, 0.0).abs().max() or 1.0))
