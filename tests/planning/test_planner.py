import gc
import random
import weakref

import pytest

import partitioner as pt
from partitioner.core.cuts import Cuts
from partitioner.planning import cost, problem
from tests.planning.random_problems import every_cut, random_graph, random_link, random_profiles

ALEXNET = "epyc-2-threads/alexnet-training-b8"


def test_one_planner_is_right_at_each_of_many_links():
    for seed in range(20):
        rng = random.Random(seed)
        profiles = random_profiles(rng, 2, most_nodes=6)
        planner = pt.Planner(*profiles)
        for link in (random_link(rng) for _ in range(5)):
            best_s = min(cut["latency"] for cut in every_cut(profiles, [link]))
            assert planner.plan(link).total_s == pytest.approx(best_s, rel=1e-6), seed


def test_a_planner_prepares_once_and_answers_as_the_functions_do(monkeypatch):
    server = pt.load(ALEXNET)
    pair = (server.scaled(20), server)
    options = {"private": "input", "compute_power": "5W", "idle_power": "1W"}
    questions = {
        "plan": ["4g"],
        "plan_all": ["4g"],
        "holding_range": ["wifi"],
        "runners_up": ["wifi", 2],
        "pareto_front": ["3g"],
        "sweep": ["1Mbps", "10Gbps"],
        "plan_trace": [pt.RateTrace((1.0, 2.0), (1e7, 1e9))],
    }
    radio = {"radio": pt.Link.preset("4g").radio}
    asked = [
        (n, own, radio if n in ("sweep", "plan_trace") else {}) for n, own in questions.items()
    ]
    expected = [getattr(pt, name)(*pair, *own, **more, **options) for name, own, more in asked]
    planner = pt.Planner(*pair, **options)
    monkeypatch.setattr(problem, "CostModel", None)
    assert [getattr(planner, name)(*own, **more) for name, own, more in asked] == expected
    assert planner.plan("4g", at="features.5").cut == "after features.5"


def test_a_function_keeps_nothing_alive(monkeypatch):
    made = []

    def recorded(*arguments):
        model = cost.CostModel(*arguments)
        made.append(weakref.ref(model))
        return model

    monkeypatch.setattr(problem, "CostModel", recorded)
    pt.plan(pt.load(ALEXNET), pt.load(ALEXNET), "4g")
    gc.collect()
    assert [model() for model in made] == [None]


def test_every_note_has_a_kind():
    server = pt.load("epyc-2-threads/siamese-training")
    tied = server.graph.nodes[min(server.graph.ties[0].nodes)].name
    plan = pt.plan(server.scaled(2), server, "4g", at=tied)
    kinds = dict(zip(plan.notes, plan.note_kinds, strict=True))
    assert "grew" in plan.notes[0] and plan.note_kinds[0] == "caveat"
    assert kinds["The labels leave the device."] == "labels"
    assert kinds["The device is scaled ×2: a what-if, not a measurement."] == "scale"


def test_the_quick_way_through_all_cut_points_finds_what_crosses():
    for seed in range(50):
        graph = random_graph(random.Random(seed), seed % 2 == 1, 12, wide=False)
        cuts = Cuts(graph)
        tail = set(range(len(graph.nodes)))
        for point, leaving in zip(graph.cut_points, cuts.leaving_each_cut_point(), strict=True):
            tail.difference_update(point.added)
            assert leaving == cuts.entering(tail), seed
