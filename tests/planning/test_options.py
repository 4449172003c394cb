import random
import re

import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.core.profile import Timing
from partitioner.planning.solvers import search
from partitioner.reporting.summaries import plan_lines
from tests.planning.random_problems import random_link, random_profiles

LINK = pt.Link("8Mbps", "16Mbps", "100ms")


@pytest.fixture
def chain(tmp_path):
    """Megabytes and seconds, so that prices can be worked out by hand."""
    rows = ["x,0,0,4000000,0", "a,1,2,2000000,1000000", "b,2,4,1000000,0", "c,4,8,1000,8000000"]
    (tmp_path / "t.csv").write_text(
        "\n".join(["layer,forward_s,backward_s,output_bytes,parameter_bytes", *rows])
    )
    device = pt.import_profile(tmp_path / "t.csv")
    return device, device.scaled(0.1)


def test_the_parts_of_a_plan(chain):
    plan = pt.plan(*chain, LINK, at="a", samples=1001, batch_size=10)
    assert (plan.device_s, plan.up_s, plan.server_s, plan.down_s) == pytest.approx((3, 2, 1.8, 1))
    assert (plan.total_s, plan.epoch_s) == pytest.approx((7.9, 101 * 7.9))
    assert (plan.baselines.all_device_s, plan.baselines.all_server_s) == pytest.approx((21, 6.2))
    assert "The raw input (x) leaves the device." in pt.plan(*chain, LINK).notes
    assert not any("raw input" in note for note in plan.notes)


def test_a_plan_says_what_keeps_it_from_being_faster(chain, tmp_path):
    lines = plan_lines(pt.plan(*chain, LINK, private="x"))
    assert any("all on the server" in line and "not allowed" in line for line in lines)
    rows = ["x,0,9,0,", "mask,0,1,0,x", "a,5,1,9,x", "b,5,1,9,a", "c,5,1,9,b mask"]
    header = "layer,forward_s,output_bytes,parameter_bytes,inputs"
    (path := tmp_path / "mask.csv").write_text("\n".join([header, *rows]))
    device = pt.import_profile(path)
    plan = pt.plan(device, device.scaled(0.1), LINK, private="x")
    assert not plan.is_split and "leads from it to c." in " ".join(plan.notes)


@pytest.mark.parametrize("objective", ["latency", "energy", "throughput"])
@pytest.mark.parametrize(
    ("options", "forbidden"),
    [
        ({}, []),
        ({"private": "x"}, ["server"]),
        ({"private": "labels"}, ["server"]),
        ({"deadline": "10s"}, ["device"]),
        ({"pin": {"a": "device", "c": "server"}, "at": "b"}, ["device", "server"]),
    ],
)
def test_forbidden_baselines_are_marked_under_every_objective(chain, objective, options, forbidden):
    powers = {"compute_power": 1, "idle_power": 1}
    link = pt.Link("8Mbps", "16Mbps", "100ms", radio=pt.Radio(1, 1, 1))
    lines = plan_lines(pt.plan(*chain, link, objective=objective, **powers, **options))
    assert [line.split()[3] for line in lines if line.endswith("not allowed")] == forbidden


def test_an_epoch_has_the_batch_that_was_measured():
    profile = pt.load("epyc-2-threads/alexnet-training-b8")
    for options in ({}, {"batch_size": 8}):
        plan = pt.plan(profile, profile, LINK, samples=640, **options)
        assert plan.epoch_s == pytest.approx(80 * plan.total_s)
    for options in ({}, {"samples": 640}):
        with pytest.raises(pt.PartitionerError, match="measured with a batch of 8"):
            pt.plan(profile.at_batch(8), profile.at_batch(8), LINK, batch_size=64, **options)


@pytest.mark.parametrize(("clients", "step_s"), [(1, 7.9), (2, 7.9), (10, 18)])
def test_an_epoch_waits_for_each_step_and_for_a_shared_server(chain, clients, step_s):
    options = {"objective": "throughput", "clients": clients, "samples": 100, "batch_size": 1}
    assert pt.plan(*chain, LINK, at="a", **options).epoch_s == pytest.approx(100 * step_s)


def test_clients_share_the_link_from_the_edge(chain):
    options = {"objective": "throughput", "clients": 10, "edge": chain[1]}
    plan = pt.plan(*chain, LINK, at=["a", "b"], edge_link=pt.Link("4Mbps"), **options)
    # Ten times b's megabyte, at half a megabyte a second.
    assert plan.step_s == pytest.approx(20)


def test_a_plan_says_that_a_profile_is_noisy():
    steady = pt.load("epyc-2-threads/alexnet-inference-b1")
    noisy = replace(steady, quality=replace(steady.quality, spread=1.4))
    assert "server's profile is noisy" in " ".join(pt.plan(steady, noisy, LINK).notes)


def test_what_is_really_sent(chain):
    assert pt.plan(*chain, LINK, input_size="100kB", precision="int8").up_bytes == 100_000
    plan = pt.plan(*chain, LINK, at="a", precision="fp16")
    assert (plan.up_bytes, plan.down_bytes) == pytest.approx((10**6, 10**6), rel=0.05)
    assert "Sending fp16 changes the model's outputs." in plan.notes


def test_measured_packing_is_paid_by_both_machines():
    profile = pt.load("epyc-2-threads/alexnet-inference-b1")
    bare = replace(profile, wire=None)
    plans = [
        pt.plan(*pair, LINK, at="features.2")
        for pair in [(bare, bare), (profile, bare), (bare, profile), (profile, profile)]
    ]
    assert plans[0].packing_s == 0 and plans[1].packing_s > profile.wire.call_s
    assert plans[3].total_s - plans[0].total_s == pytest.approx(
        plans[1].packing_s + plans[2].packing_s
    )


@pytest.mark.parametrize(
    ("options", "option", "pattern"),
    [
        ({"deadline": "1s"}, "deadline", "--deadline is to blame.* ([\\d.]+ms)"),
        (
            {"memory_limit": "1MB", "private": "x"},
            "memory_limit",
            "--memory-limit is to blame.* ([\\d.]+MB)",
        ),
    ],
)
def test_the_nearest_value_that_works(chain, options, option, pattern):
    with pytest.raises(pt.PartitionerError, match=pattern) as caught:
        pt.plan(*chain, LINK, **options)
    nearest = re.search(pattern, str(caught.value))[1]
    assert pt.plan(*chain, LINK, **options | {option: nearest}).status == "optimal"
    with pytest.raises(pt.PartitionerError):
        pt.plan(*chain, LINK, **options | {option: f"{float(nearest[:-2]) * 0.998}{nearest[-2:]}"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pin": {"a": "server", "c": "device"}}, "--pin a=server is to blame.*--pin c=device"),
        ({"private": "x", "at": "x"}, "lets the private x leave the device"),
        ({"private": "y"}, "No input is named 'y'. The inputs are x"),
        ({"pin": {"a": "moon"}}, "Cannot pin"),
        ({"clients": 2}, "--objective throughput"),
        ({"objective": "energy"}, "--compute-power"),
        ({"samples": 10}, "--batch-size"),
        ({"dedline": 1}, "Did you mean 'deadline'"),
        ({"edge_link": LINK}, "both an edge profile and its link"),
    ],
)
def test_what_cannot_be_planned(chain, options, cause):
    with pytest.raises(pt.PartitionerError, match=cause):
        pt.plan(*chain, LINK, **options)


def test_privacy_needs_parameter_sizes(tmp_path):
    (tmp_path / "t.csv").write_text("layer,forward_s,output_bytes\nx,0,8\na,1,8")
    profile = pt.import_profile(tmp_path / "t.csv")
    with pytest.raises(pt.PartitionerError, match="needs parameter sizes"):
        pt.plan(profile, profile, LINK, private="x")


def test_a_skip_connection_keeps_a_private_input_private():
    profile = pt.load("epyc-2-threads/residual-learning-inference-b1")
    assert pt.plan(profile.scaled(1000), profile, "wifi", private="x").cut == "all on the device"


def test_a_search_that_runs_out_of_time_gives_a_true_gap(monkeypatch):
    monkeypatch.setattr(search, "list_cuts", lambda *_: None)
    stopped = 0
    for seed in range(40):
        rng = random.Random(seed)
        question = (*random_profiles(rng, 2), random_link(rng))
        best, hasty = (pt.plan(*question, objective="throughput", time_limit=s) for s in (60, 0))
        assert hasty.step_s * (1 - hasty.gap) <= best.step_s * (1 + 1e-6)
        stopped += hasty.status == "time limit"
    assert stopped > 5


@pytest.mark.parametrize(("noise_s", "tied"), [(0.01, False), (5.0, True)])
def test_runners_up_tie_only_within_the_noise(chain, noise_s, tied):
    samples = tuple(10 + noise_s * k for k in (-2, 1, 0, 2, -1))
    device = replace(chain[0], timings=(Timing(10.0, forward_samples_s=samples),) * 3)
    (runner,) = pt.runners_up(device.scaled(0.3), chain[1], LINK, 1)
    assert (runner.plan.cut, runner.plan.status, runner.tied) == ("after a", "priced", tied)
