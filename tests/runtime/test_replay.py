"""`verify --trace`. Its predictions meet a simulation of their own, and its runs no deadline."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest

import partitioner as pt
from partitioner.planning import ChangingLink
from partitioner.verification.foresight import Foresight, allowed_plans

MODEL = ["--model", "residual-learning", "--input", "2x1x16x16"]
TICK_S = 1e-4


def ticked_latency_s(plan, rates_bps, start_s):
    """One frame, bit by bit. Each rate lasts a second, in both directions."""

    def sent(now_s, bits):
        while bits > 0:
            bits -= TICK_S * rates_bps[int(now_s) % len(rates_bps)]
            now_s += TICK_S
        return now_s

    now_s = sent(start_s + plan.device_s, 8 * plan.up_bytes)
    now_s += plan.packing_s + plan.round_trip_s + plan.server_s
    return sent(now_s, 8 * plan.down_bytes) - start_s


def plan_of(device_s, up_bytes, server_s):
    fixed = {"packing_s": 0.01, "round_trip_s": 0.05, "down_bytes": 1000}
    if not up_bytes:
        fixed = dict.fromkeys(fixed, 0)
    return SimpleNamespace(device_s=device_s, up_bytes=up_bytes, server_s=server_s, **fixed)


@pytest.mark.parametrize("seed", range(4))
def test_foresight_picks_the_plan_that_ends_soonest_and_predicts_its_mean(seed):
    rates_bps = random.Random(seed).sample([0, 2e5, 1e6, 4e6, 2e7], 5)
    link = ChangingLink(pt.RateTrace((1.0,) * 5, tuple(rates_bps)), None, 1.0)
    useless = plan_of(0.3, 10**6, 0.1)
    plans = [plan_of(0, 10**5, 0.02), useless, plan_of(0.2, 10**4, 0.01), plan_of(0.6, 0, 0)]
    foresight = Foresight(plans, link, most=4)
    assert len(foresight.plans) == 3 and useless not in foresight.plans
    now_s, frames = 0.0, 0
    while now_s < 5:
        least_s = min(ticked_latency_s(plan, rates_bps, now_s) for plan in foresight.plans)
        chosen = foresight.plans[foresight.choose(now_s)]
        assert ticked_latency_s(chosen, rates_bps, now_s) == pytest.approx(least_s, abs=0.02)
        now_s += least_s
        frames += 1
    assert foresight.mean_s(5) == pytest.approx(now_s / frames, rel=0.02)


def test_a_part_of_a_trace_has_the_rates_of_that_time():
    trace = pt.RateTrace((1.0, 2.0, 3.0), (10.0, 0.0, 30.0))
    assert trace.part(0.5, 3.0) == pt.RateTrace((0.5, 2.0, 0.5), (10.0, 0.0, 30.0))
    assert trace.part(3.0, 99.0) == pt.RateTrace((3.0,), (30.0,))
    with pytest.raises(pt.PartitionerError, match="rate is 0 for all of the 2"):
        trace.part(1.0, 2.0)


@pytest.fixture(scope="module")
def profile():
    work = pt.workload("residual-learning", inputs="2x1x16x16")
    return pt.profile(work, mode="inference", repeats=2, device="cpu")


def test_foresight_has_no_plan_that_breaks_a_constraint(profile):
    first = profile.graph.nodes[0].name
    problem = pt.Planner(profile.scaled(100), profile, pin={first: "device"}).problem
    plans = allowed_plans(problem, pt.Link.preset("wifi"))
    assert len(plans) > 1 and all(first in plan.device_nodes for plan in plans)


@pytest.fixture
def question(profile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile.save("cpu.json")
    rates = ["time_s,rate_mbps", "0,1", "1,20", "1.2,0", "1.5,20", "2,20"]
    (tmp_path / "trace.csv").write_text("\n".join(rates))
    return ["verify", "cpu.json", "cpu.json", *MODEL, "--trace=trace.csv"]


def test_each_client_meets_the_same_outage_and_the_result_is_saved(cli, question, profile):
    """The last node must run on the server, so no client can do without the link."""
    pin = f"--pin={profile.graph.nodes[-1].name}=server"
    part = ["--start=1s", "--duration=600ms", "--rtt=10ms"]
    done = cli(*question, pin, *part, "--json", "-o", "replay.json")
    assert done.status == 0, done.err
    result = pt.load("replay.json")
    assert json.loads(done.out) == json.loads(result.to_json())
    assert (result.duration_s, result.mean_uplink_bps) == pytest.approx((0.6, 10e6))
    for client in (result.following, result.fixed, result.foreseeing):
        ends_s = [frame.start_s + frame.latency_s for frame in client.frames]
        assert all(frame.latency_s > 0.01 and frame.start_s < 0.6 for frame in client.frames)
        assert all(one.start_s < other.start_s for one, other in itertools.pairwise(client.frames))
        # A frame that begins in the outage cannot end before it does.
        in_outage = [0.2 < frame.start_s < 0.5 for frame in client.frames]
        assert all(end_s > 0.499 for end_s in itertools.compress(ends_s, in_outage))
        assert client.worst_s >= client.mean_s > 0.01
    assert result.fixed.moves == 0 and result.following.predicted_s is None
    assert 0.02 < result.foreseeing.predicted_s <= 1.1 * result.fixed.predicted_s


def test_a_running_server_is_reached_through_the_replayed_link(profile):
    options = {"inputs": "2x1x16x16"}
    with pt.Server(pt.workload("residual-learning", **options), device="cpu") as server:
        result = pt.verify_trace(
            *(profile, profile, pt.RateTrace((0.1,), (1e7,))),
            model="residual-learning",
            model_options=options,
            remote=server.address,
            rtt="20ms",
            pin={profile.graph.nodes[-1].name: "server"},
        )
    assert result.remote and result.duration_s == pytest.approx(0.1)
    assert all(row["mean_s"] > 0.02 for row in result.rows())


def test_where_the_device_is_quickest_every_client_stays_on_it(cli, question):
    done = cli(*question, "--duration=100ms", "--rtt=100ms", "-o", "r.json")
    assert "fixed: all on the device" in done.out, done.err
    assert "× the mean latency of the best fixed cut" in done.out
    assert [(row["moves"], row["fallbacks"]) for row in pt.load("r.json").rows()] == [(0, 0)] * 3


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--duration=1h", "The trace lasts"),
        ("--start=1h", "The trace lasts"),
        ("--duration=0", "duration above 0"),
        ("--uplink=1Mbps", "takes no other rate"),
        ("--cuts=0", "takes no other rate"),
        ("--objective=throughput", "latency of inference"),
    ],
)
def test_what_cannot_be_replayed_says_why(cli, question, option, message):
    done = cli(*question, option)
    assert done.status and message in done.err


def test_the_options_of_a_trace_need_one(cli, question):
    assert "need a --trace" in cli(*question[:-1], "--link=4g", "--duration=1s").err
