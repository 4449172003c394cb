"""Plans along a changing rate, against a simulation that walks through the trace."""

import json
import random

import numpy as np
import pytest

import partitioner as pt
from partitioner.planning.rate_traces import RateTraceProblem
from tests.planning.random_problems import every_cut, random_link, random_profiles

POWERS = {"compute_power": 4, "idle_power": 1}
STARTS_IN_A_SECOND = 100


def sending_s(rates_bps, start_s, bits):
    """Each rate lasts for one second, and the rates repeat."""
    if not bits:
        return 0.0
    laps = max(0, bits // sum(rates_bps) - 1)
    bits -= laps * sum(rates_bps)
    now_s = start_s
    while True:
        second = int(now_s)
        rate_bps = rates_bps[second % len(rates_bps)]
        if rate_bps * (second + 1 - now_s) >= bits:
            return laps * len(rates_bps) + now_s + bits / rate_bps - start_s
        bits -= rate_bps * (second + 1 - now_s)
        now_s = second + 1


def step(cut, up_bps, down_bps, radio, start_s):
    """Latency and energy."""
    up_s = sending_s(up_bps, start_s, cut["up_bits"])
    down_s = sending_s(down_bps, start_s + up_s + cut["wait_s"], cut["down_bits"])
    radio_j = (radio.alpha_up * cut["up_bits"] + radio.alpha_down * cut["down_bits"]) / 1e9
    radio_j += radio.beta / 1e3 * (up_s + down_s)
    latency_s = cut["device_s"] + up_s + cut["wait_s"] + down_s
    return latency_s, 4 * cut["device_s"] + cut["wait_s"] + radio_j


def by_second(rates_bps):
    return pt.RateTrace((1.0,) * len(rates_bps), tuple(rates_bps))


def random_case(seed, **options):
    """A problem, its cuts, and their latency and energy as [cut, second, objective]."""
    rng = random.Random(seed)
    profiles = random_profiles(rng, 2, training=True if options else None, most_nodes=5)
    link = random_link(rng)
    up_bps, down_bps = ([rng.choice([0, 1e4, 1e6, 3e7]) for _ in range(3)] + [2e7] for _ in "ud")
    cuts = list(every_cut(profiles, [link], **options))
    starts_s = (np.arange(4 * STARTS_IN_A_SECOND) + 0.5) / STARTS_IN_A_SECOND
    figures = [[step(cut, up_bps, down_bps, link.radio, s) for s in starts_s] for cut in cuts]
    question = (*profiles, by_second(up_bps), by_second(down_bps))
    options |= {"rtt": link.rtt_s, "radio": link.radio, **POWERS}
    return question, options, cuts, np.reshape(figures, (len(cuts), 4, -1, 2)).mean(axis=2)


def near(value):
    """As near as the simulation's starts allow: a step can jump by an outage between two."""
    return pytest.approx(value, rel=0.01, abs=3 / STARTS_IN_A_SECOND)


def row_of(plan, cuts, graph):
    where = tuple(int(node.name not in plan.device_nodes) for node in graph.nodes)
    return [cut["where"] for cut in cuts].index(where)


def rate_trace_problem(
    device, server, uplink, downlink, *, rtt, radio, downlink_ratio=1, **options
):
    link = pt.Link(1, downlink_ratio, rtt, radio=radio)
    return RateTraceProblem(pt.Planner(device, server, **options).problem, link, uplink, downlink)


@pytest.mark.parametrize(("column", "objective"), [(0, "latency"), (1, "energy")])
def test_the_best_fixed_cut_and_its_runners_up(column, objective):
    for seed in range(30):
        question, options, cuts, figures = random_case(seed)
        values = figures[:, :, column]
        problem = rate_trace_problem(*question, objective=objective, **options)
        result = problem.best()
        assert result.fixed.status == "optimal"
        found = [result.fixed, *(runner.plan for runner in problem.runners_up(2))]
        assert [plan.value for plan in found] == near(sorted(values.mean(axis=1))[:3]), seed
        foreseen = values.min(axis=0).mean()
        assert foreseen <= result.replanned or foreseen == near(result.replanned)
        assert result.replanned <= result.fixed.value
        for row, cut in enumerate(cuts):
            if all(cut["where"]):
                assert result.fixed.baselines.all_server_s == near(figures[row, :, 0].mean())


@pytest.mark.parametrize("options", [{}, {"private": ["labels"]}])
def test_every_cut_is_priced_along_the_rate_trace(options):
    for seed in range(15):
        question, keywords, cuts, figures = random_case(seed, **options)
        if not cuts:
            continue
        problem = rate_trace_problem(*question, **keywords)
        means = figures.mean(axis=1)
        front = problem.pareto_front()
        for plan in (problem.best().fixed, *problem.cut_points(), *front):
            expected = means[row_of(plan, cuts, question[0].graph)]
            assert [plan.total_s, plan.energy_j] == near(expected.tolist()), seed
        assert [front[0].total_s, front[-1].energy_j] == near(means.min(axis=0).tolist()), seed


@pytest.fixture
def table(tmp_path):
    """All on the server sends 8 Mbit and takes 0.1 s there. All on the device takes 2 s."""
    (path := tmp_path / "t.csv").write_text("layer,forward_s,output_bytes\nx,0,1000000\na,2,0")
    device = pt.import_profile(path)
    return device, device.scaled(0.05)


def test_a_slow_second_is_no_worse_than_an_outage(table):
    slow, outage = (
        pt.plan_trace(*table, pt.RateTrace((50, 1, 49), (20e6, rate_bps, 20e6))).fixed
        for rate_bps in (1e4, 0)
    )
    # Starts in the 0.4 s before the outage wait for all of it, and those in it for half.
    assert outage.total_s == pytest.approx(0.5 + (0.4 + 0.5) / 100)
    assert 0.999 * outage.total_s < slow.total_s < outage.total_s


def test_choosing_again_keeps_to_the_device_while_the_link_is_down(table):
    result = pt.plan_trace(*table, pt.RateTrace((1e5, 1, 1e5), (20e6, 20e6, 0)))
    assert (result.fixed.cut, result.switches) == ("all on the device", 1)
    assert result.replanned == pytest.approx((0.5 + 2) / 2, rel=1e-4)


@pytest.mark.parametrize("steps", [7, 300, 20_000])
def test_an_epoch_is_steps_in_a_row_which_an_outage_delays_once(table, steps):
    rates_bps = [20e6] * 9 + [0, 0, 0, 3e6]
    now_s = 0.0
    for _ in range(steps):
        now_s += sending_s(rates_bps, now_s, 8e6) + 0.1
    result = pt.plan_trace(*table, by_second(rates_bps), samples=steps, batch_size=1)
    assert result.fixed.epoch_s == pytest.approx(now_s, rel=0.01 if steps > 500 else 1e-9)


def test_the_commands_tables_follow_the_trace_too(cli, table, tmp_path):
    table[0].save(path := tmp_path / "device.json")
    (trace := tmp_path / "trace").write_text("0 20\n50 0\n60 20\n80 20")
    flags = ["--server-scale=0.05", "--trace", trace, "--all", "--runners-up=1", "--json"]
    result = json.loads(cli("plan", path, path, *flags).out)
    expected_s = [0.5 + (0.4 * 10 + 10 * 5) / 100, 2]
    assert [cut["total_s"] for cut in result["cuts"]] == pytest.approx(expected_s)
    assert result["runners_up"][0]["plan"]["total_s"] == 2
