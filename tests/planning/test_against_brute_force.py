import random

import numpy as np
import pytest
from scipy import optimize
from scipy.optimize import Bounds, OptimizeResult

import partitioner as pt
from partitioner.planning.solvers import branch_and_bound, milp
from tests.planning.random_problems import (
    every_cut,
    labels_are_private,
    random_link,
    random_profiles,
)

POWERS = {"compute_power": 4, "idle_power": 1}


def close(value):
    return pytest.approx(value, rel=1e-6, abs=0)


def test_latency(solver):
    for seed in range(300):
        rng = random.Random(seed)
        profiles, link = random_profiles(rng, 2, most_nodes=9), random_link(rng)
        best = min(cut["latency"] for cut in every_cut(profiles, [link]))
        assert pt.plan(*profiles, link).total_s == close(best), seed


def check_combination(seed, objective, machines, u_shape):
    rng = random.Random(seed)
    most_nodes = {2: 8, 3: 6, 4: 5}[machines + u_shape]
    profiles = random_profiles(rng, machines, training=u_shape or None, most_nodes=most_nodes)
    links, graph = [random_link(rng) for _ in profiles[1:]], profiles[0].graph
    shared = {"private": ["labels"] * u_shape + ["in0"] * (rng.random() < 0.3)}
    if rng.random() < 0.3:
        sides = ["device", "server", "edge"][:machines]
        shared["pin"] = {rng.choice(graph.nodes).name: rng.choice(sides)}
    if objective == "throughput":
        shared["clients"] = rng.choice([1, 4, 50])
    cuts = list(every_cut(profiles, links, powers=(4, 1), **shared))
    options = {"objective": objective, **shared, **POWERS}
    if machines == 3:
        options |= {"edge": profiles[1], "edge_link": links[1]}
    if cuts and rng.random() < 0.4:
        peaks = [cut["peak_bytes"]() for cut in cuts]
        limit = options["memory_limit"] = rng.choice(peaks)
        cuts = [cut for cut, peak in zip(cuts, peaks, strict=True) if peak <= limit]
    if cuts and rng.random() < 0.4:
        deadline = options["deadline"] = rng.choice(cuts)["latency"] * rng.choice([0.999, 1.001])
        cuts = [cut for cut in cuts if cut["latency"] <= deadline]
    if rng.random() < 0.25:
        options["single_tensor"] = True
        cuts = [cut for cut in cuts if cut["tensors"] <= 1]
    if not cuts:
        with pytest.raises(pt.PartitionerError, match="No cut"):
            pt.plan(profiles[0], profiles[-1], links[0], **options)
        return
    plan = pt.plan(profiles[0], profiles[-1], links[0], **options)
    assert plan.value == close(min(cut[objective] for cut in cuts)), seed
    assert (plan.status, plan.violations) == ("optimal", ())
    assert len(plan.stages) == machines + labels_are_private(graph, shared["private"])


@pytest.mark.parametrize("objective", ["latency", "energy", "throughput"])
def test_constraints_between_two_machines(solver, objective):
    for seed in range(80):
        check_combination(seed, objective, 2, u_shape=False)


@pytest.mark.parametrize("objective", ["latency", "energy", "throughput"])
@pytest.mark.parametrize(("machines", "u_shape"), [(3, False), (2, True), (3, True)])
def test_constraints_with_more_stages(monkeypatch, objective, machines, u_shape):
    monkeypatch.setattr(branch_and_bound, "SMALL_ENOUGH", 6)
    for seed in range(50):
        check_combination(seed, objective, machines, u_shape)


@pytest.mark.parametrize("claim", ["infeasible", "optimal"])
def test_a_wrong_proof_of_the_integer_solver_is_caught(monkeypatch, claim):
    def faulty(price, *, bounds, options, **rest):
        if options["presolve"] and claim == "infeasible":
            return OptimizeResult(status=2, message="The problem is infeasible.")
        if options["presolve"]:
            # With the objective held at its worst, any placement that fits is called optimal.
            bounds = Bounds(np.where(price > 0, bounds.ub, bounds.lb), bounds.ub)
        return optimize.milp(price, bounds=bounds, options=options, **rest)

    monkeypatch.setattr(milp, "milp", faulty)
    for seed in range(40):
        check_combination(seed, "throughput", 3, u_shape=False)


@pytest.mark.parametrize("objective", ["latency", "energy", "throughput"])
def test_sweep_is_optimal_at_each_end_of_each_region(solver, objective):
    for seed in range(25):
        rng = random.Random(seed)
        profiles, link = random_profiles(rng, 2, most_nodes=7), random_link(rng)
        shape = {"rtt": link.rtt_s, "downlink_ratio": link.downlink_bps / link.uplink_bps}
        sweep = pt.sweep(
            *profiles, 1e3, 1e11, radio=link.radio, objective=objective, **shape, **POWERS
        )
        edges = [1e3] + [region.to_bps for region in sweep.regions]
        assert [region.from_bps for region in sweep.regions] == edges[:-1]
        assert edges == sorted(set(edges)) and edges[-1] == 1e11
        for region in sweep.regions:
            where = tuple(int(n.name not in region.device_nodes) for n in profiles[0].graph.nodes)
            for rate in np.geomspace(region.from_bps, region.to_bps, 4):
                cuts = every_cut(profiles, [link.at(rate)], powers=(4, 1))
                values = {cut["where"]: cut[objective] for cut in cuts}
                assert values[where] == close(min(values.values())), seed


def test_a_plan_holds_over_its_range_and_no_further():
    for seed in range(40):
        rng = random.Random(seed)
        profiles, link = random_profiles(rng, 2), random_link(rng)
        low, high = pt.holding_range(*profiles, link)
        nodes = pt.plan(*profiles, link).device_nodes
        for edge, inward in ((low, 1.01), (high, 0.99)):
            if 0 < edge < np.inf and high > 1.03 * low:
                assert pt.plan(*profiles, link.at(edge * inward)).device_nodes == nodes
                assert pt.plan(*profiles, link.at(edge / inward)).device_nodes != nodes


def test_runners_up_are_the_next_best(solver):
    for seed in range(25):
        rng = random.Random(seed)
        profiles, link = random_profiles(rng, 2), random_link(rng)
        expected = sorted(cut["latency"] for cut in every_cut(profiles, [link]))[1:4]
        assert [r.plan.total_s for r in pt.runners_up(*profiles, link)] == close(expected), seed


def test_pareto_front(solver):
    for seed in range(30):
        rng = random.Random(seed)
        profiles, link = random_profiles(rng, 2), random_link(rng)
        points = sorted(
            (c["latency"], c["energy"]) for c in every_cut(profiles, [link], powers=(4, 1))
        )
        expected = [p for i, p in enumerate(points) if all(p[1] < q[1] for q in points[:i])]
        front = pt.pareto_front(*profiles, link, **POWERS)
        assert [plan.total_s for plan in front] == close([s for s, _ in expected]), seed
        assert [plan.energy_j for plan in front] == close([j for _, j in expected]), seed


@pytest.mark.parametrize(("training", "private"), [(False, ()), (True, ()), (True, ("labels",))])
def test_cut_points_are_valid_cuts_at_their_true_price_and_memory(training, private):
    for seed in range(40):
        rng = random.Random(seed)
        profiles, link = random_profiles(rng, 2, training=training, most_nodes=6), random_link(rng)
        cuts = {cut["where"]: cut for cut in every_cut(profiles, [link], private=private)}
        for plan in pt.plan_all(*profiles, link, private=private):
            where = tuple(int(n.name not in plan.device_nodes) for n in profiles[0].graph.nodes)
            assert plan.total_s == close(cuts[where]["latency"]), seed
            assert plan.device_memory_bytes == cuts[where]["peak_bytes"](), seed
