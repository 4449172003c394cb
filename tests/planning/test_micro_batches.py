"""Micro-batches and batch sizes, against brute force on the schedule that the runtime follows."""

import json
import random

import numpy as np
import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.core.calibration import Choice, CodedTensor
from partitioner.core.graph import State
from partitioner.core.schedule import finish_s
from partitioner.planning.critical_paths import critical_paths
from partitioner.planning.solvers.question import Candidate
from tests.planning.random_batches import every_overlapped_cut, profiles_of_sizes
from tests.planning.random_calibrations import calibration_of, change, head_of, sending
from tests.planning.random_problems import log_uniform, random_link
from tests.planning.test_against_brute_force import close

DEVICE = "epyc-1-thread/alexnet-training"
SERVER = "h100/alexnet-training"
SHAPES = pytest.mark.parametrize(
    ("training", "private"), [(False, []), (True, []), (True, ["labels"])]
)


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 9])
def test_the_longest_path_is_the_schedules_time(calls, count):
    rng = np.random.default_rng(count)
    paths = critical_paths(count, calls)
    for _ in range(200):
        every_s, later_s, last_s = times_s = rng.exponential(size=(3, 4 * calls + 1)) ** 3
        rtt_s = rng.choice([0, 1, 30])
        durations_s = [
            every_s + (k > 0) * later_s + (k == count - 1) * last_s for k in range(count)
        ]
        lengths_s = (paths.counts * times_s).sum(axis=(1, 2)) + paths.delays * rtt_s / 2
        assert lengths_s.max() == close(finish_s(durations_s, rtt_s))


def random_rules(rng, graph, private, objective):
    # A private input would make these labels private too, so it comes only with those or with none.
    may_hide_input = private or graph.outputs
    rules = {"private": private + ["in0"] * bool(may_hide_input and rng.random() < 0.3)}
    if rng.random() < 0.3:
        rules["pin"] = {rng.choice(graph.nodes).name: rng.choice(["device", "server"])}
    if objective == "throughput":
        rules["clients"] = rng.choice([1, 4])
    return rules


def random_limits(rng, cuts, chance=0.4):
    """Some limits, and the cuts that keep to them."""
    limits = {}
    if cuts and rng.random() < chance:
        peaks = [cut["peak_bytes"]() for cut in cuts]
        limit = limits["memory_limit"] = rng.choice(peaks)
        cuts = [cut for cut, peak in zip(cuts, peaks, strict=True) if peak <= limit]
    if cuts and rng.random() < chance:
        deadline = limits["deadline"] = rng.choice(cuts)["latency"] * rng.choice([0.999, 1.001])
        cuts = [cut for cut in cuts if cut["latency"] <= deadline]
    if rng.random() < 0.2:
        limits["single_tensor"] = True
        cuts = [cut for cut in cuts if cut["tensors"] <= 1]
    return limits, cuts


def planned(pair, link, cuts, **options):
    if cuts:
        return pt.plan(*pair, link, **options)
    with pytest.raises(pt.PartitionerError, match="No cut"):
        pt.plan(*pair, link, **options)
    return None


@SHAPES
def test_the_best_cut_and_count_are_exact(solver, training, private):
    counts = set()
    for seed in range(200 if solver == "listed" else 80):
        rng = random.Random(seed)
        pair = profiles_of_sizes(rng, [1, 4, 6], training=training, most_nodes=6 if private else 7)
        link = random_link(rng)
        objective = rng.choice(["latency", "latency", "throughput"])
        rules = random_rules(rng, pair[0].graph, private, objective)
        asked = rng.choice([2, 3, 6, "auto", "auto"])
        cuts = [
            cut
            for count in ([1, 2, 3, 6] if asked == "auto" else [asked])
            for cut in every_overlapped_cut(pair, link, 6, count, **rules)
        ]
        limits, cuts = random_limits(rng, cuts)
        options = {"micro_batches": asked, "objective": objective, **rules, **limits}
        if plan := planned(pair, link, cuts, **options):
            assert plan.value == close(min(cut[objective] for cut in cuts)), seed
            assert (plan.status, plan.violations, plan.batch_size) == ("optimal", (), 6)
            parts_s = plan.device_s + plan.server_s + plan.transfer_s
            assert plan.total_s == close(parts_s - plan.overlap_s)
            counts.add((asked, plan.micro_batches))
    assert {("auto", 1), ("auto", 6), (2, 2)} <= counts


@SHAPES
def test_other_questions_follow_the_schedule(solver, training, private):
    for seed in range(12):
        rng = random.Random(seed)
        pair = profiles_of_sizes(rng, [1, 8], training=training, most_nodes=5)
        link = random_link(rng)
        cuts = {
            cut["where"]: cut for cut in every_overlapped_cut(pair, link, 8, 4, private=private)
        }
        planner = pt.Planner(*pair, micro_batches=4, private=private)
        sequential = pt.plan(*pair, link, private=private)
        for plan in planner.plan_all(link):
            where = tuple(int(n.name not in plan.device_nodes) for n in pair[0].graph.nodes)
            assert plan.total_s == close(cuts[where]["latency"]), seed
            assert plan.device_memory_bytes == cuts[where]["peak_bytes"](), seed
            assert plan.baselines == replace(sequential.baselines, sequential_s=sequential.total_s)
            assert plan.up_bytes >= sum(c.size_bytes for c in plan.crossing if c.source == "device")
        expected = sorted(cut["latency"] for cut in cuts.values())[1:4]
        assert [own.plan.total_s for own in planner.runners_up(link)] == close(expected), seed


@SHAPES
@pytest.mark.parametrize("asked", [1, 2, "auto"])
def test_the_best_batch_size_has_the_most_samples_a_second(training, private, asked):
    sizes = set()
    for seed in range(15):
        rng = random.Random(seed)
        pair = profiles_of_sizes(rng, [1, 3, 12], training=training, most_nodes=4)
        link = random_link(rng)
        cuts = [
            cut | {"size": size}
            for size in range(1, 13)
            for count in (range(1, 13) if asked == "auto" else [asked])
            if size % count == 0
            for cut in every_overlapped_cut(pair, link, size, count, private=private)
        ]
        limits, cuts = random_limits(rng, cuts, chance=0.7)
        options = {"batch_size": "auto", "micro_batches": asked, "private": private, **limits}
        if plan := planned(pair, link, cuts, **options):
            best = max(cut["size"] / cut["latency"] for cut in cuts)
            assert plan.batch_size / plan.total_s == close(best), seed
            sizes.add(plan.batch_size)
    assert sizes - {1, 2, 3, 12}


@SHAPES
def test_the_count_is_chosen_with_the_codec(training, private):
    compared = 0
    for seed in range(150):
        rng = random.Random(seed)
        pair = profiles_of_sizes(rng, [1, 4], training=training, most_nodes=5)
        link = random_link(rng)
        graph = pair[0].at_batch(2).graph
        cut = rng.choice(graph.nodes[:-1]).name
        head = head_of(graph, cut)
        sent = [
            tensor
            for index, tensor in enumerate(graph.tensors)
            if tensor.producer in head and set(graph.consumers[index]) - head
        ]
        own = sending("mine", 2 * rng.randint(1, 999), *(log_uniform(rng, 1e-4, 0.1) for _ in "ab"))
        coded = tuple(CodedTensor(t.name, own, own if t.needs_gradient else None) for t in sent)
        # With no step to compare, each machine's codecs take what the calibrating one's did.
        calibration = calibration_of(
            graph, pair[0].mode, [Choice(cut, coded, change(0.0))], batch_size=2, step_s=0.0
        )
        options = {"calibration": calibration, "private": private}
        values = []
        for count in (1, 2, 4):
            values += (
                c["latency"] for c in every_overlapped_cut(pair, link, 4, count, private=private)
            )
            problem = pt.Planner(*pair, micro_batches=count, **options).problem
            for priced in (one for one in problem.calibrated.priced if one.keeps_rules):
                growths = {t.name: 2 / count if t.shape[0] == 2 else 1 for t in sent}
                table = {
                    (name, part): (
                        own.size_bytes * k,
                        [own.encode_s * k] * 2,
                        [own.decode_s * k] * 2,
                    )
                    for name, k in growths.items()
                    for part in ("value", "gradient")
                }
                only = priced.placement.tolist()
                cuts = every_overlapped_cut(
                    pair, link, 4, count, private=private, only=only, coded=table
                )
                values.append(next(cuts)["latency"])
                price = problem.price(Candidate(priced.placement, 0), link)
                assert price.total_s == close(values[-1]), seed
                compared += bool(sent)
        if plan := planned(pair, link, values, micro_batches="auto", **options):
            assert plan.total_s == close(min(values)), seed
    assert compared > 20


def alexnet(**changes):
    def changed(profile):
        others = tuple(replace(other, **changes) for other in profile.other_sizes)
        return replace(profile, other_sizes=others, **changes)

    return changed(pt.load(DEVICE).scaled(5)), changed(pt.load(SERVER))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"is_divisible": False, "coupling": "It has a batch norm."}, "It has a batch norm."),
        ({"is_divisible": None}, "does not say whether"),
    ],
)
def test_coupled_samples_are_divided_only_on_request(changes, reason):
    assert pt.plan(*alexnet(is_divisible=True), "wifi", micro_batches="auto").micro_batches > 1
    plan = pt.plan(*alexnet(**changes), "wifi", micro_batches="auto")
    assert plan.micro_batches == 1 and reason in plan.notes[-1]
    plan = pt.plan(*alexnet(**changes), "wifi", micro_batches=4)
    assert any("gradient accumulation" in note and reason in note for note in plan.notes)


def test_a_named_cut_and_every_cut_get_their_best_count():
    pair = alexnet(is_divisible=True)
    planner = pt.Planner(*pair, micro_batches="auto")
    fixed = [pt.plan_all(*pair, "wifi", micro_batches=count) for count in (1, 2, 4, 8)]
    expected = [min(plan.total_s for plan in plans) for plans in zip(*fixed, strict=True)]
    assert [plan.total_s for plan in planner.plan_all("wifi")] == expected
    assert planner.plan("wifi", at="features.2").total_s == expected[3]
    best = planner.plan("wifi")
    assert planner.problem_at("wifi").best(best.link).runs_like(best)


def test_a_size_is_priced_from_each_machines_own_list():
    rng = random.Random(1)
    device, _ = profiles_of_sizes(rng, [1, 32], training=True)
    _, server = profiles_of_sizes(random.Random(1), [4, 8, 64], training=True)
    plan = pt.plan(device, server, "wifi", batch_size=16, samples=160)
    assert plan.total_s == pt.plan(device.at_batch(16), server.at_batch(16), "wifi").total_s
    assert plan.epoch_s == close(10 * plan.total_s)
    assert any("server" in note and "interpolated between 8 and 64" in note for note in plan.notes)
    assert pt.plan(device.at_batch(5), server, "wifi").batch_size == 5
    with pytest.raises(pt.PartitionerError, match="Choose one with --batch-size"):
        pt.plan(device, server, "wifi")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda d, s: pt.plan(d, s, "4g", micro_batches=3), "does not divide"),
        (lambda d, s: pt.plan(d, s, "4g", micro_batches=0), "whole number"),
        (lambda d, s: pt.plan(d, s, "4g", micro_batches="many"), "whole number"),
        (lambda d, s: pt.plan(d, s, "4g", batch_size=999), "device's profile cannot price"),
        (lambda d, s: pt.plan(d.at_batch(8), s, "4g", micro_batches=2), "holds one batch size"),
        (lambda d, s: pt.plan(d, s, "4g", micro_batches=2, edge=s, edge_link="4g"), "two machines"),
        (
            lambda d, s: pt.plan(d, s, "4g", micro_batches=2, compute_power=1, idle_power=1),
            "Energy",
        ),
        (
            lambda d, s: pt.plan(d, s, "4g", micro_batches="auto", deadline="1ms"),
            "nearest deadline",
        ),
        (lambda d, s: pt.sweep(d, s, micro_batches=2), "only without micro-batches"),
        (lambda d, s: pt.holding_range(d, s, "4g", micro_batches=2), "only without"),
        (
            lambda d, s: pt.plan_trace(d, s, pt.RateTrace((1,), (9,)), micro_batches=2),
            "only without",
        ),
        (lambda d, s: pt.runners_up(d, s, "4g", batch_size="auto"), "plan first"),
        (lambda d, s: pt.report(d, s, "4g", micro_batches=2), "do not overlap"),
    ],
)
def test_what_cannot_be_answered_is_refused(ask, message):
    with pytest.raises(pt.PartitionerError, match=message):
        ask(*alexnet())


def test_the_command_shows_the_overlap_and_the_sequential_plan(cli, tmp_path):
    question = ["plan", DEVICE, SERVER, "--device-scale=5", "--link=wifi", "--batch-size=6"]
    sequential = json.loads(cli(*question, "--json").out)
    printed = cli(*question, "--micro-batches=3", "--all", "-o", tmp_path / "plan.json").out
    plan = pt.load(tmp_path / "plan.json")
    assert (plan.batch_size, plan.micro_batches) == (6, 3)
    assert plan.baselines.sequential_s == sequential["total_s"]
    for words in ("less overlap", "best sequential", "3 micro-batches of 2", "Overlap"):
        assert words in printed


def test_a_report_is_of_the_size_that_was_asked_for():
    device, server = alexnet()
    report = pt.report({"alexnet": device}, {"alexnet-b8": server}, "wifi", batch_size=6)
    assert "6x3x224x224" in report.methods.replace("$\\times$", "x")
    assert "interpolated" in report.methods


def test_a_stream_of_a_model_with_state_takes_its_latency():
    profile = pt.load("epyc-1-thread/alexnet-inference-b1")
    graph = replace(profile.graph, states=(State("count", "resident", 8, nodes=(0,)),))
    stateful = replace(profile.at_batch(1), graph=graph)
    free = pt.plan(profile, profile, "wifi", objective="throughput")
    plan = pt.plan(stateful, stateful, "wifi", objective="throughput")
    assert free.step_s < plan.step_s == close(pt.plan(profile, profile, "wifi").total_s)
    assert any("cannot overlap" in note for note in plan.notes)
