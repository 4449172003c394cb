"""A client that follows its link answers every call rightly, and never leaves its constraints."""

import itertools
import random
import time
from contextlib import closing, contextmanager

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.core.profile import Timing
from partitioner.runtime.client import contact, follower, probes
from partitioner.runtime.client.menu import MARGIN, STEADY_CALLS, Menu
from partitioner.runtime.server.session import Session
from partitioner.wire import NoAnswer, PacedLink
from partitioner.wire.link_meter import LinkMeter, Transit
from partitioner.wire.pipe_format import Arrival

FAST = pt.Link("400Mbps", rtt="2ms")
SLOW = pt.Link("2Mbps", rtt="2ms")
OUTAGE = pt.RateTrace((1000.0, 1.0), (0.0, 1.0))
LOCAL = "all on the device"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(contact, "_PATIENCE_S", 0.5)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 1.0

    def forward(self, x):
        return x * self.factor if x[0, 0] > 0 else x - self.factor


def funnel(seed=0):
    """The input is 128 kB, and the first layer makes 8 kB of it."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(512, 32), nn.Linear(32, 512), nn.Linear(512, 2), Scale())
    return pt.Workload(model.eval(), torch.randn(64, 512))


@pytest.fixture(scope="module")
def profiles():
    """A made-up device, on which the first layer takes 0.2 s and each other one 0.3 s."""
    measured = pt.profile(funnel(), mode="inference", repeats=1, warmup=0)

    def timed(first_s, other_s):
        rest = [Timing(other_s)] * (len(measured.timings) - 1)
        return replace(measured, timings=(Timing(first_s), *rest), wire=None, quality=None)

    return timed(0.2, 0.3), timed(0.001, 0.001)


@contextmanager
def following(profiles, link=FAST, **options):
    servers = [pt.Server(funnel())]
    planner = pt.Planner(*profiles, **options)
    try:
        with (
            closing(PacedLink(servers[0].address, link)) as paced,
            pt.connect(paced.address, funnel(), at=planner) as remote,
        ):
            yield remote, paced, servers
            paced.link = FAST
    finally:
        servers[-1].stop()


def call_until(remote, wanted, whole=None):
    """Make calls, each of which must be right, until the record of one is as `wanted`."""
    whole = whole or funnel().model
    give_up_s = time.monotonic() + 30
    while time.monotonic() < give_up_s:
        x = torch.randn(64, 512)
        assert_close(remote(x), whole(x))
        if wanted(remote.last_call):
            return
        time.sleep(0.01)
    pytest.fail(f"The client stayed at {remote.last_call}.")


def at(cut):
    return lambda call: call.cut == cut and not call.fell_back


def test_the_cut_moves_with_the_rate_and_back(profiles):
    with following(profiles) as (remote, paced, _):
        call_until(remote, at("all on the server"))
        paced.link = SLOW
        call_until(remote, at("after 0"))
        paced.link = FAST
        call_until(remote, at("all on the server"))


def test_an_outage_is_bridged_on_the_device(profiles):
    with following(profiles, private="input") as (remote, paced, _):
        call_until(remote, at("after 0"))
        paced.replay(OUTAGE)
        call_until(remote, lambda call: call.fell_back and call.cut == "after 0")
        for _ in range(100):
            call_until(remote, lambda call: call.cut == LOCAL and not call.up_bytes)
        paced.link = FAST
        call_until(remote, at("after 0"))


def test_a_stream_answers_every_frame_through_an_outage_and_a_restart(profiles):
    whole, inputs, served = funnel().model, {}, []

    def camera():
        for number in itertools.count():
            time.sleep(0.005)
            inputs[number] = torch.randn(64, 512)
            yield inputs[number]

    def restart():
        servers[0].stop()
        servers.append(pt.Server(funnel(), listen=servers[0].address))

    def reconnect():
        paced.link = FAST

    with following(profiles) as (remote, paced, servers):
        # Each event comes once a call has run on the server, or has not.
        events = [(True, lambda: paced.replay(OUTAGE)), (False, reconnect), (True, restart)]
        events += [(False, lambda: None), (True, lambda: None)]
        for number, y in zip(range(10_000), remote.map(camera()), strict=False):
            assert_close(y, whole(inputs.pop(number)))
            served.append(remote.last_call.server_s > 0)
            if served[-1] == events[0][0]:
                events.pop(0)[1]()
            if not events:
                break
    assert not events


def test_a_change_during_an_outage_reaches_a_restarted_server(profiles):
    whole = funnel().model
    with following(profiles) as (remote, paced, servers):
        for restarts in (False, True):
            paced.replay(OUTAGE)
            call_until(remote, lambda call: call.fell_back, whole)
            remote.get_submodule("3").factor = whole[3].factor = whole[3].factor + 1
            call_until(remote, lambda call: call.fell_back, whole)
            if restarts:
                servers[0].stop()
                servers.append(pt.Server(funnel(), listen=servers[0].address))
            paced.link = FAST
            for _ in range(5):
                call_until(remote, lambda call: call.server_s > 0, whole)


def test_a_restarted_server_with_another_model_is_never_used(profiles, caplog):
    with following(profiles) as (remote, _, servers):
        servers[0].stop()
        servers.append(pt.Server(funnel(seed=1), listen=servers[0].address))
        call_until(remote, lambda _: "cannot rejoin" in caplog.text)
        assert remote.last_call.cut == LOCAL


def test_a_late_reply_that_overtakes_the_device_is_used(profiles, monkeypatch):
    run = Session.run
    with following(profiles) as (remote, _, _):
        monkeypatch.setattr(Session, "run", lambda *args: time.sleep(0.3) or run(*args))
        tail = remote._client._first["inference"].remote
        own = tail.run
        tail.run = lambda *args: time.sleep(0.6) or own(*args)
        call_until(remote, lambda call: call.server_s > 0 and call.device_s > 0.5)
        assert not remote.last_call.fell_back


def test_a_pin_to_the_server_forbids_finishing_on_the_device(profiles):
    with following(profiles, pin={"2": "server"}) as (remote, paced, _):
        remote._client._line.timeout_s = 0.3
        paced.replay(OUTAGE)
        with pytest.raises(NoAnswer):
            remote(torch.randn(64, 512))
        paced.link = FAST
        remote._client._line.timeout_s = 30
        call_until(remote, lambda call: call.server_s > 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"private": "input"},
        {"pin": {"2": "server"}},
        {"deadline": 0.5},
        {"objective": "throughput"},
    ],
)
def test_a_move_is_allowed_and_within_the_margin_of_the_optimum(profiles, options):
    planner, draw = pt.Planner(*profiles, **options), random.Random(0)
    menu = Menu(planner)
    present = menu.best(FAST)
    for _ in range(300):
        link = pt.Link(10 ** draw.uniform(3.5, 9), 10 ** draw.uniform(4, 9), draw.random() ** 4)
        before, present = present, menu.next_after(present, link)
        problem = planner.problem
        own = problem.price(problem.candidate_of(menu.plans[present]), link)
        if best := problem.best_if_any(link):
            assert not own.violations
            assert (1 - MARGIN) * own.value <= best.value * (1 + 1e-9)
        else:
            assert present == before
    assert (menu.on_device is None) == ("pin" in options or "deadline" in options)


def test_a_wavering_estimate_at_a_switch_point_seldom_moves_the_cut(profiles):
    planner, draw = pt.Planner(*profiles), random.Random(0)
    menu = Menu(planner)
    switch_bps = planner.sweep().regions[-1].from_bps
    meter, cuts, best = LinkMeter(), [menu.best(FAST)], []
    for number in range(1000):
        up = Arrival(1.0, 8e5 / switch_bps * draw.uniform(0.85, 1.15))
        meter.add(Transit(10**5, up, 0.0, 10, Arrival(1.0, 0.0), number / 5, number / 5 + up[1]))
        cuts.append(menu.next_after(cuts[-1], meter.link))
        best.append(menu.best(meter.link))
    assert len(list(itertools.groupby(cuts))) <= 5
    assert len(list(itertools.groupby(best))) > 200


def test_a_small_gain_is_taken_once_it_has_lasted(profiles):
    planner = pt.Planner(*profiles)
    menu = Menu(planner)
    link = pt.Link(0.92 * planner.sweep().regions[-1].from_bps)
    cuts = [menu.best(FAST)]
    for _ in range(STEADY_CALLS):
        cuts.append(menu.next_after(cuts[-1], link))
    assert cuts == [cuts[0]] * STEADY_CALLS + [menu.best(link)]
    assert cuts[-1] != cuts[0]


def test_the_meter_tells_the_rates_from_the_round_trip_and_from_queues():
    meter = LinkMeter()
    for number in range(40):
        queue_s = 0.5 * (number % 2)
        up = Arrival(0.0 if queue_s else 1.0, 0.1)
        answered_s = number + queue_s + 0.1 + 0.3 + 0.02 + 0.05
        meter.add(Transit(125_000, up, 0.3, 50_000, Arrival(1.0, 0.02), number, answered_s))
    link = meter.link
    assert (link.uplink_bps, link.downlink_bps, link.rtt_s) == pytest.approx((1e7, 2e7, 0.05))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_what_cannot_move_is_refused(profiles):
    def counting():
        return pt.Workload(nn.Sequential(nn.Identity(), Counting()).eval(), torch.ones(2))

    own = pt.profile(counting(), mode="inference", repeats=1, warmup=0)
    with pt.Server(counting()) as server:
        with pytest.raises(pt.PartitionerError, match="cannot change sides"):
            pt.connect(server.address, counting(), at=pt.Planner(own, own, pin={"1": "server"}))
        with pytest.raises(pt.PartitionerError, match="Leave out"):
            pt.connect(server.address, funnel(), at=pt.Planner(*profiles), precision="int8")
        training = pt.profile(funnel(), repeats=1, warmup=0)
        with pytest.raises(pt.PartitionerError, match="Only an inference client"):
            pt.connect(server.address, funnel(), at=pt.Planner(training, training))


@pytest.mark.parametrize("widths", [(512, 512, 512), (8, 512, 2)], ids=["replies", "small calls"])
def test_the_estimate_recovers_where_the_calls_do_not_time_the_link(widths, monkeypatch):
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(*pair) for pair in itertools.pairwise((512, *widths))]
        return pt.Workload(nn.Sequential(*layers).eval(), torch.randn(64, 512))

    monkeypatch.setattr(probes, "_LONGEST_INTERVAL_S", 0.2)
    measured = pt.profile(build(), mode="inference", repeats=1, warmup=0)
    sides = (replace(measured, timings=(Timing(s),) * 3, wire=None) for s in (0.1, 0.001))
    whole = build().model
    with (
        pt.Server(build()) as server,
        closing(PacedLink(server.address, SLOW)) as paced,
        pt.connect(paced.address, build(), at=pt.Planner(*sides)) as remote,
    ):
        call_until(remote, lambda call: call.cut != "all on the server", whole)
        paced.link = FAST
        call_until(remote, at("all on the server"), whole)


def test_a_change_does_not_make_a_client_wait_for_a_server_with_another_model(profiles, caplog):
    whole = funnel().model
    with following(profiles) as (remote, _, servers):
        servers[0].stop()
        servers.append(pt.Server(funnel(seed=1), listen=servers[0].address))
        remote.get_submodule("3").factor = whole[3].factor = 2.0
        call_until(remote, lambda _: "cannot rejoin" in caplog.text, whole)


def test_leaving_a_stream_is_no_outage(profiles, monkeypatch):
    monkeypatch.setattr(follower, "_LEAST_EXCESS_S", 30.0)
    monkeypatch.setattr(follower, "_MOST_EXCESS_S", 30.0)
    with following(profiles, pt.Link("400Mbps", rtt="50ms")) as (remote, _, _):
        with closing(remote.map(itertools.repeat(torch.ones(64, 512)))) as outputs:
            next(outputs)
        remote(torch.ones(64, 512))
        assert not remote.last_call.fell_back


def test_closing_in_an_outage_asks_nothing_of_the_server(profiles):
    with following(profiles) as (remote, paced, _):
        paced.replay(OUTAGE)
        call_until(remote, lambda call: call.fell_back)
        remote._client._line.call = lambda name, _: pytest.fail(f"It called {name}.")
        assert remote.close() is None


def test_connecting_does_not_send_the_largest_cut_uncompressed():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 2))
        return pt.Workload(model.eval(), torch.randn(64, 8))

    here = pt.profile(build(), mode="inference", repeats=1, warmup=0)
    planner = pt.Planner(here, here, pin={"1": "device", "2": "server"})
    with pt.Server(build()) as server, pt.connect(server.address, build(), at=planner) as remote:
        sent = [len(m[0]) for name, m in remote._client._tail.reopening() if name == "Sample"]
        assert 0 < sum(sent) < planner.plan(FAST).up_bytes / 5
