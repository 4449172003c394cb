"""Every question with a calibration, against the list of all ways to run the model."""

import re

import numpy as np
import pytest

import partitioner as pt
from partitioner.planning.rate_traces import RateTraceProblem
from tests.planning.random_calibrations import random_case
from tests.planning.random_problems import labels_are_private
from tests.planning.test_against_brute_force import close
from tests.planning.test_traces import by_second, near, step

OBJECTIVES = ["latency", "energy", "throughput"]


def least(ways, objective):
    return min(way[objective] for way in ways)


def check_figures(case, plan, ways):
    """All that the plan says of its own cut and codecs."""
    way = case.way_of(plan, ways)
    assert [plan.total_s, plan.energy_j] == close([way["latency"], way["energy"]])
    assert plan.step_s == close(way["throughput"])
    assert plan.total_s == close(plan.device_s + plan.edge_s + plan.server_s + plan.transfer_s)
    assert min(plan.packing_s, plan.up_s, plan.down_s) >= 0
    assert [8 * plan.up_bytes, 8 * plan.down_bytes] == close([way["up_bits"], way["down_bits"]])
    assert plan.device_memory_bytes == way["peak_bytes"]()
    choice = way["choice"]
    assert plan.change == (choice.change.measured if choice else 0)
    assert plan.calibrated_on == case.calibration.basis

    up = [own for own in plan.crossing if own.source == "device"]
    down = [own for own in plan.crossing if own.destination == "device"]
    assert {own.tensor for own in up} == way["went_up"]
    assert plan.up_bytes == sum(c.size_bytes for c in up) + sum(c.gradient_bytes for c in down)
    assert plan.down_bytes == sum(c.size_bytes for c in down) + sum(c.gradient_bytes for c in up)
    codecs = {
        coded.tensor: (coded.value.codec, coded.gradient and coded.gradient.codec)
        for coded in (choice.tensors if choice else ())
    }
    for own in plan.crossing:
        assert (own.codec, own.gradient_codec) == codecs.get(own.tensor, (None, None))


def check_baselines(case, planner, plan, allowed, objective):
    link = case.links[0]
    baselines = plan.baselines
    plain = [way for way in allowed if not way["choice"]]
    uncompressed = planner.problem.uncompressed_plan(link)
    if plain:
        assert uncompressed.value == close(least(plain, objective))
        assert baselines.uncompressed_s == close(case.way_of(uncompressed, plain)["latency"])
    else:
        assert (uncompressed, baselines.uncompressed_s) == (None, None)

    server = len(case.links)
    free = case.ways(private=[], pin=None)
    inputs = [way for way in free if way["choice"] and set(way["where"]) == {server}]
    compressed = planner.problem.compressed_input_plan(link)
    if not inputs:
        assert (compressed, baselines.compressed_input_s) == (None, None)
        return
    way = case.way_of(compressed, inputs)
    assert [baselines.compressed_input_s, compressed.total_s] == close([way["latency"]] * 2)
    assert baselines.compressed_input_codec == way["choice"].codec
    assert compressed.baselines == baselines
    in_time = [w for w in inputs if w["latency"] <= (plan.options.deadline_s or np.inf)]
    rivals = [w for w in in_time if w["tensors"] <= 1 or not plan.options.single_tensor]
    assert way[objective] == close(least(rivals or inputs, objective))
    is_allowed = any((w["where"], w["choice"]) == (way["where"], way["choice"]) for w in allowed)
    assert baselines.compressed_input_forbidden == bool(compressed.violations) == (not is_allowed)


def check_combination(seed, objective, machines, u_shape):
    """Returns the plan, if there is one."""
    most_nodes = {2: 7, 3: 5, 4: 4}[machines + u_shape]
    case = random_case(seed, machines, u_shape=u_shape, has_rules=True, most_nodes=most_nodes)
    rng = case.rng
    if objective == "throughput":
        case.shared["clients"] = rng.choice([1, 4, 50])
    ways = case.ways()
    options = {"objective": objective}
    if ways and rng.random() < 0.3:
        limit = options["memory_limit"] = rng.choice(ways)["peak_bytes"]()
        ways = [way for way in ways if way["peak_bytes"]() <= limit]
    if ways and rng.random() < 0.4:
        deadline = options["deadline"] = rng.choice(ways)["latency"] * rng.choice([0.999, 1.001])
        ways = [way for way in ways if way["latency"] <= deadline]
    if rng.random() < 0.25:
        options["single_tensor"] = True
        ways = [way for way in ways if way["tensors"] <= 1]
    planner = case.planner(**options)
    if not ways:
        with pytest.raises(pt.PartitionerError, match="No cut"):
            planner.plan(case.links[0])
        return None
    plan = planner.plan(case.links[0])
    assert plan.value == close(least(ways, objective)), seed
    assert (plan.status, plan.violations) == ("optimal", ())
    is_u_shaped = labels_are_private(case.profiles[0].graph, case.shared["private"])
    assert len(plan.stages) == machines + is_u_shaped
    check_figures(case, plan, ways)
    check_baselines(case, planner, plan, ways, objective)
    return plan


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_constraints_between_two_machines(solver, objective):
    plans = [check_combination(seed, objective, 2, u_shape=False) for seed in range(80)]
    assert sum(bool(plan and plan.compression) for plan in plans) >= 8


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("machines", "u_shape"), [(3, False), (2, True), (3, True)])
def test_constraints_with_more_stages(objective, machines, u_shape):
    plans = [check_combination(seed, objective, machines, u_shape) for seed in range(50)]
    assert any(plan and plan.compression for plan in plans)


@pytest.mark.parametrize(("machines", "u_shape"), [(2, False), (3, False), (2, True), (3, True)])
def test_every_choice_is_offered_at_its_true_price(machines, u_shape):
    for seed in range(40):
        case = random_case(seed, machines, u_shape=u_shape, most_nodes=5)
        ways = case.ways()
        problem = case.planner().problem
        placements = {way["where"] for way in ways}
        offered = [c for own in placements for c in problem.candidates_at(np.array(own, np.int8))]
        assert len(offered) == len(ways), seed
        for candidate in (own for own in offered if own.choice is not None):
            plan = problem.price(candidate, case.links[0])
            check_figures(case, plan, ways)
            assert problem.candidate_of(plan).key == candidate.key


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("machines", "u_shape"), [(2, False), (3, False), (2, True)])
def test_a_named_cut_and_each_cut_point_have_their_best_codec(objective, machines, u_shape):
    for seed in range(15):
        case = random_case(seed, machines, u_shape=u_shape, most_nodes=5)
        ways = case.ways()
        planner = case.planner(objective=objective)
        plans = list(planner.plan_all(case.links[0]))
        cuts = {w["choice"].cut for w in ways if w["choice"] and max(w["where"]) == machines - 1}
        named = [planner.plan(case.links[0], at=cut) for cut in cuts]
        assert {plan.stages for plan in named} <= {plan.stages for plan in plans}
        for plan in plans + named:
            there = [way for way in ways if way["where"] == case.where(plan)]
            assert plan.value == close(least(there, objective)), seed
            check_figures(case, plan, ways)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_sweep_is_optimal_at_each_end_of_each_region(solver, objective):
    between_codecs = 0
    for seed in range(25):
        case = random_case(seed, most_nodes=5)
        link = case.links[0]
        shape = {"rtt": link.rtt_s, "downlink_ratio": link.downlink_bps / link.uplink_bps}
        planner = case.planner(objective=objective)
        regions = planner.sweep(1e3, 1e11, radio=link.radio, **shape).regions
        edges = [1e3] + [region.to_bps for region in regions]
        assert [region.from_bps for region in regions] == edges[:-1]
        assert edges == sorted(set(edges)) and edges[-1] == 1e11
        for region in regions:
            for rate in np.geomspace(region.from_bps, region.to_bps, 3):
                ways = case.ways(link.at(rate))
                assert case.way_of(region.plan, ways)[objective] == close(least(ways, objective))
        between_codecs += len(regions) - len({region.device_nodes for region in regions})
    assert between_codecs


def test_a_plan_holds_over_its_range_and_no_further():
    for seed in range(50):
        case = random_case(seed)
        planner = case.planner()
        plan = planner.plan(case.links[0])
        low, high = planner.holding_range(case.links[0])
        assert low <= case.links[0].uplink_bps <= high
        for edge, inward in ((low, 1.01), (high, 0.99)):
            if 0 < edge < np.inf and high > 1.03 * low:
                for rate, holds in ((edge * inward, True), (edge / inward, False)):
                    ways = case.ways(case.links[0].at(rate))
                    assert (case.way_of(plan, ways)["latency"] == least(ways, "latency")) == holds


def test_runners_up_are_the_next_best(solver):
    for seed in range(25):
        case = random_case(seed)
        expected = sorted(way["latency"] for way in case.ways())[1:5]
        others = case.planner().runners_up(case.links[0], 4)
        assert [other.plan.total_s for other in others] == close(expected), seed


def front_of(ways, figure):
    points = sorted((way["latency"], way[figure]) for way in ways)
    return np.array([p for i, p in enumerate(points) if all(p[1] < q[1] for q in points[:i])])


def test_pareto_front(solver):
    for seed in range(25):
        case = random_case(seed)
        front = case.planner().pareto_front(case.links[0])
        found = np.array([(plan.total_s, plan.energy_j) for plan in front])
        assert found == close(front_of(case.ways(), "energy")), seed


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_change_front_has_choices_over_the_budget_too(objective):
    for seed in range(40):
        case = random_case(seed, has_rules=True)
        ways = case.ways(at_any_change=True)
        deadline = 1.001 * case.rng.choice(ways)["latency"] if ways else 1
        planner = case.planner(objective=objective, deadline=deadline)
        if not ways:
            with pytest.raises(pt.PartitionerError, match="No cut"):
                planner.change_front(case.links[0])
            continue
        front = planner.change_front(case.links[0])
        bounds = [case.way_of(plan, ways)["bound"] for plan in front]
        expected = front_of([way for way in ways if way["latency"] <= deadline], "bound")
        assert np.column_stack([[p.total_s for p in front], bounds]) == close(expected), seed
        assert [bool(p.violations) for p in front] == [b > case.max_change for b in bounds]


def test_the_nearest_deadline_and_change_that_work_are_named():
    blamed = 0
    for seed in range(60):
        case = random_case(seed)
        link = case.links[0]
        best_s = least(case.ways(), "latency")
        deadline = 0.99 * best_s
        with pytest.raises(pt.PartitionerError) as error:
            case.planner(deadline=deadline).plan(link)
        nearest = re.search(r"deadline that works is ([\d.]+)ms", str(error.value))
        assert best_s <= float(nearest[1]) / 1e3 <= 1.002 * best_s
        in_time = [way for way in case.ways(at_any_change=True) if way["latency"] <= deadline]
        nearest = re.search(r"--max-change is to blame.* ([\d.]+%)", str(error.value))
        assert bool(nearest) == bool(in_time), seed
        if nearest:
            blamed += 1
            plan = case.planner(deadline=deadline, max_change=nearest[1]).plan(link)
            assert plan.compression.change.bound == least(in_time, "bound")
    assert blamed


def along_a_rate_trace(case, objective):
    """The problem, and every way with its mean latency and energy by simulation."""
    link = case.links[0]
    rates_bps = [[case.rng.choice([0, 1e4, 1e6, 3e7]) for _ in range(3)] + [2e6] for _ in "ud"]
    ways = case.ways(at_any_change=True)
    for way in ways:
        steps = [step(way, *rates_bps, link.radio, (k + 0.5) / 100) for k in range(400)]
        way["latency"], way["energy"] = np.mean(steps, axis=0)
    unit_link = pt.Link(1, 1, link.rtt_s, radio=link.radio)
    problem = case.planner(objective=objective).problem
    return RateTraceProblem(problem, unit_link, *map(by_second, rates_bps)), ways


@pytest.mark.parametrize("objective", ["latency", "energy"])
def test_along_a_rate_trace(solver, objective):
    for seed in range(25):
        case = random_case(seed, most_nodes=4)
        problem, every = along_a_rate_trace(case, objective)
        ways = [way for way in every if way["bound"] <= case.max_change]
        plain = [way for way in ways if not way["choice"]]
        result = problem.best()
        best = [result.fixed, *(other.plan for other in problem.runners_up(2))]
        points = problem.cut_points()
        front = problem.change_front()
        assert result.replanned <= result.fixed.value
        for plan in (*best, *points, *front, *problem.pareto_front()):
            way = case.way_of(plan, every)
            assert [plan.total_s, plan.energy_j] == near([way["latency"], way["energy"]]), seed
        for plan in points:
            there = [way for way in ways if way["where"] == case.where(plan)]
            assert plan.value == near(least(there, objective)), seed
        baselines = result.fixed.baselines
        if inputs := [way for way in ways if way["choice"] and all(way["where"])]:
            expected = min(inputs, key=lambda way: way[objective])
            assert baselines.compressed_input_s == near(expected["latency"]), seed
        if solver == "searched":
            # Nothing is proven, but each cut point is tried both with and without its codecs.
            ways = [w for w in ways if w["choice"] or w["where"] in map(case.where, points)]
            for plan, value in zip(best, sorted(w[objective] for w in ways), strict=False):
                assert plan.value <= value or plan.value == near(value), seed
            continue
        assert result.fixed.status == "optimal"
        assert [plan.value for plan in best] == near(sorted(w[objective] for w in ways)[:3]), seed
        expected = min(plain, key=lambda way: way[objective])
        assert baselines.uncompressed_s == near(expected["latency"]), seed
        exact = [way for way in every if not way["bound"]]
        ends_s = [least(every, "latency"), least(exact, "latency")]
        assert [front[0].total_s, front[-1].total_s] == near(ends_s), seed
