"""The timing logic, on a clock that moves only when a layer says so."""

import functools
import threading

import numpy as np
import pytest
import torch
from torch import nn

import partitioner as pt
from partitioner.hardware.clocks import Clock, EventClock
from partitioner.profiling import corrections, profiler
from partitioner.reporting.breakdown import cut_table
from partitioner.reporting.findings import findings_of


class Host:
    """A machine on which work is done when it is asked for."""

    def __init__(self):
        self.now_s = 0.0
        self.runs = []
        # With a lock in it, the tracer takes this for a device, and not for state of the model's.
        self.lock = threading.Lock()

    def work(self, duration_s):
        self.now_s += duration_s

    def clock(self):
        return Clock("fake", None, lambda: self.now_s)


class Accelerator(Host):
    """Work only joins a queue. The host's clock learns of it by waiting."""

    def __init__(self):
        super().__init__()
        self.done_at_s, self.waits = 0.0, 0

    def work(self, duration_s):
        self.done_at_s = max(self.done_at_s, self.now_s) + duration_s

    def synchronize(self):
        self.now_s, self.waits = max(self.now_s, self.done_at_s), self.waits + 1

    def clock(self):
        accelerator = self

        class Event:
            def record(self, queue):
                self.at_s = max(queue.done_at_s, queue.now_s)

            def elapsed_time(self, later):
                assert later.at_s <= accelerator.now_s, "read before it was reached"
                return 1e3 * (later.at_s - self.at_s)

        return EventClock("fake events", self.synchronize, Event, self, lambda: self.now_s)


class WaitingAccelerator(Accelerator):
    """One with no events, as MPS is treated."""

    def clock(self):
        return Clock("fake waits", self.synchronize, lambda: self.now_s)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.layer = layer
        layer.spend(layer.forward_s)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.layer.spend(lambda: ctx.layer.backward_s)
        return gradient, gradient.sum(), None


class Costly(nn.Module):
    def __init__(self, machine, forward_s, backward_s=0.0, update_s=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.weight.update_s, self.backward_s = update_s, backward_s
        self.forward_s = forward_s if callable(forward_s) else lambda: forward_s
        self.spend = lambda duration_s: machine.work(duration_s())

    def forward(self, x):
        return Work.apply(x, self.weight, self)


@pytest.fixture(params=[Host, Accelerator, WaitingAccelerator])
def machine(request, monkeypatch):
    fake = request.param()
    monkeypatch.setattr(profiler, "clock_for", lambda _: fake.clock())
    return fake


def measure(machine, *costs, **options):
    class Optimizer(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                machine.work(sum(parameter.update_s for parameter in group["params"]))

    model = nn.Sequential(*(Costly(machine, *own) for own in costs))
    return pt.profile(model, torch.ones(2), device="cpu", optimizer=Optimizer, **options)


def sequence(*first_s, then):
    """The fake machine's durations. A model's own `next` would be refused."""
    take = functools.partial(next, iter(first_s), None)
    return lambda: take() or then()


def test_the_cost_of_timing_is_taken_out_where_a_queue_hides_it_from_some_nodes(monkeypatch):
    class Launching(Accelerator):
        """The host takes 3 s to ask for any work, and 1 s to ask for an event."""

        def work(self, duration_s):
            self.now_s += 3.0
            super().work(duration_s)

    def mark(queue_event=EventClock.mark):
        machine.now_s += 1.0
        return queue_event(clock)

    machine = Launching()
    clock = machine.clock()
    clock.mark = mark
    monkeypatch.setattr(profiler, "clock_for", lambda _: clock)
    profile = measure(machine, (30.0,), *[(0.1,)] * 40, mode="inference", repeats=3)
    assert profile.total_s == pytest.approx(profile.quality.plain_step_s)
    assert profile.timings[-1].total_s == pytest.approx(3.0, rel=0.1)


def test_only_a_gpus_short_steps_are_timed_more_often_than_long_ones(machine):
    def count_calls(duration_s):
        machine.runs = []
        measure(machine, (lambda: machine.runs.append(1) or duration_s,), (duration_s,), repeats=8)
        return len(machine.runs)

    assert (count_calls(0.001) > count_calls(1.0)) == machine.clock().runs_ahead


def test_the_cost_of_timing_is_taken_out_of_small_nodes(monkeypatch):
    class Slow(Clock):
        def mark(self):
            host.work(1.0)
            return host.now_s

    host = Host()
    monkeypatch.setattr(profiler, "clock_for", lambda _: Slow("fake", None, lambda: host.now_s))
    profile = measure(host, *[(2.0, 2.0, 2.0)] * 30, (500.0, 2.0, 2.0), repeats=3)
    assert profile.total_s == pytest.approx(profile.quality.plain_step_s)
    assert profile.timings[3].total_s == pytest.approx(6.0, rel=0.2)
    assert profile.timings[30].forward_s == pytest.approx(500.0, rel=0.01)


def test_each_phase_goes_to_its_own_node(machine):
    costs = [(1.0, 2.0, 0.5), (3.0, 40.0, 0.25), (5.0, 6.0, 7.0)]
    profile = measure(machine, *costs, repeats=4)
    found = [(t.forward_s, t.backward_s, t.update_s) for t in profile.timings]
    np.testing.assert_allclose(found, [*costs, (0, 0, 0)], atol=1e-9)
    for timing in profile.timings:
        assert timing.in_head_s == pytest.approx(timing.total_s, abs=1e-9) == timing.in_tail_s
        assert timing.samples_s == pytest.approx([timing.total_s] * 4)
    assert profile.quality.sum_error == pytest.approx(0)
    assert any("out of proportion in 1 (Costly)" in line for line in findings_of(profile))


def test_the_update_of_a_wrapped_optimizer_goes_to_each_node(machine):
    class Inner(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                machine.work(sum(parameter.update_s for parameter in group["params"]))

    class Wrapper(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.inner = Inner(parameters)
            self.param_groups = self.inner.param_groups

        def step(self):
            self.inner.step()

    model = nn.Sequential(Costly(machine, 1.0, 1.0, 0.5), Costly(machine, 1.0, 1.0, 7.0))
    profile = pt.profile(model, torch.ones(2), device="cpu", optimizer=Wrapper, repeats=3)
    assert [timing.update_s for timing in profile.timings] == pytest.approx([0.5, 7.0, 0.0])


def test_inference_has_only_a_forward(machine):
    profile = measure(machine, (1.0, 2.0, 3.0), (4.0, 5.0, 6.0), mode="inference", repeats=2)
    assert [timing.total_s for timing in profile.timings] == pytest.approx([1, 4])


def test_start_up_is_kept_apart_and_warm_up_lasts_until_times_settle(machine):
    slow_start = sequence(1000.0, 64.0, 32.0, 16.0, 8.0, 4.0, 3.0, 2.0, 1.5, then=lambda: 1.0)
    profile = measure(machine, (slow_start,), (1.0,), mode="inference", repeats=3, budget=1000)
    assert profile.timings[0].first_s == pytest.approx(1000)
    assert profile.timings[0].forward_samples_s == pytest.approx([1] * 3)
    assert profile.quality.settled and profile.method.warmup_steps >= 8


def test_steps_do_not_multiply_with_depth(machine):
    profile = measure(machine, *[(1.0, 2.0)] * 60, repeats=10)
    machine.clock().now_s()
    assert machine.now_s / profile.total_s <= 30
    if type(machine) is Accelerator:
        assert machine.waits < 10 * 60


def test_sampling_ends_on_a_small_spread_or_on_its_budget(machine):
    rng = np.random.default_rng(0)
    steady = measure(machine, (1.0,), (1.0,), mode="inference", budget=1000)
    noisy = measure(machine, (lambda: rng.uniform(1, 3),), (1.0,), mode="inference", budget=150)
    assert steady.method.samples == 10 and steady.quality.spread == 0
    assert 30 <= noisy.method.samples <= 50 and noisy.quality.spread > 0.2


def test_throttling_shows_as_drift(machine):
    heat = iter(np.linspace(1, 20, 500))
    profile = measure(
        machine, (functools.partial(next, heat),), (0.01,), mode="inference", repeats=12
    )
    assert profile.quality.drift > 0.2
    assert any("slowed down" in line for line in findings_of(profile))


def test_halves_that_fit_the_cache_are_predicted_faster(machine):
    def cached(layer):
        def cost():
            hit = layer in machine.runs[-4:]
            machine.runs.append(layer)
            return 0.5 if hit else 1.0

        return cost

    profile = measure(machine, *[(cached(k),) for k in range(16)], mode="inference", repeats=10)
    for length, expected_s in ((2, 1), (4, 2), (8, 8)):
        assert pt.plan(profile, profile, "4g", at=str(length - 1)).device_s == pytest.approx(
            expected_s
        )
        assert pt.plan(profile, profile, "4g", at=str(15 - length)).server_s == pytest.approx(
            expected_s
        )


def test_noisy_direct_timings_never_give_a_negative_node():
    rng = np.random.default_rng(0)
    for _ in range(200):
        node_s = rng.exponential(size=12) * rng.integers(0, 2, 12)
        lengths = [12, *corrections.lengths_to_time(node_s)]
        alone_s = {length: rng.exponential(size=3) for length in lengths}
        assert (corrections.corrected(node_s, alone_s, 0.05) >= 0).all()


def test_cumulative_cost_never_falls_under_noise(machine):
    rng = np.random.default_rng(1)
    profile = measure(machine, *[(lambda: rng.exponential(),)] * 12, mode="inference", repeats=10)
    cumulative_s = [row["head_s"] for row in cut_table(profile).data]
    assert cumulative_s == sorted(cumulative_s)
