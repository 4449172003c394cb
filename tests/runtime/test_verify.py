import json
import math
import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from msgspec.structs import astuple, replace
from torch import nn

import partitioner as pt
from partitioner.execution.messages import decode
from partitioner.profiling import profiler
from partitioner.reporting import verification_lines
from partitioner.runtime import Client, Coder
from partitioner.runtime.client import errands
from partitioner.runtime.client.changes import ModelWatch
from partitioner.runtime.protocol import Run
from partitioner.runtime.server import session
from partitioner.verification import bench, local_server
from partitioner.wire import PacedLink
from partitioner.wire.connection import Connection
from tests.profiling.test_timing import Costly, Host

MODEL = ["--model", "residual-learning", "--input", "2x1x16x16"]
# 1,000 bytes a second up, and 2,000 down.
CLAIMED = pt.Link("8kbps", "16kbps", "500ms")
STALL_S = 100.0


class FakeTestbed(Host):
    """A device, a server and a link on one clock, which moves only for layers and tensors."""

    def __init__(self):
        super().__init__()
        self.side = "device"
        self.slowness = {"device": 1.0, "server": 0.25}
        # What each layer multiplies its output by.
        self.gains = {"device": 1.0, "server": 1.0}
        self.link = CLAIMED
        self.calls = Counter()
        self.stalled_calls = ()

    def work(self, duration_s):
        self.now_s += duration_s * self.slowness[self.side]

    @contextmanager
    def on(self, side):
        self.side = side
        try:
            yield
        finally:
            self.side = "device"

    def carry(self, message, rate_bps):
        _, tensors = decode(memoryview(bytearray().join(message)), Any)
        # The cost model leaves out headers and the scalar loss, so they are free here too.
        size_bytes = sum(t.nbytes for t in tensors.values() if t.dim())
        self.now_s += 8 * size_bytes / rate_bps + self.link.rtt_s / 2

    def run(self, line, message, call):
        self.calls[line] += 1
        if self.calls[line] in self.stalled_calls:
            self.now_s += STALL_S
        self.carry(message, self.link.uplink_bps)
        with self.on("server"):
            reply = call(line, "Run", message)
        self.carry([reply], self.link.downlink_bps)
        return reply


class Narrowing(Costly):
    """Takes `duration_s` in each direction, and gives `size_bytes`."""

    def __init__(self, machine, duration_s, size_bytes):
        super().__init__(machine, duration_s, duration_s)
        self.width = size_bytes // 4
        self.gain = lambda: machine.gains[machine.side]

    def forward(self, x):
        return super().forward(x)[:, : self.width] * self.gain()


@pytest.fixture
def testbed(monkeypatch, tmp_path):
    """The real profiler, client and server, with this model: 4,000 B of input, and then

    layer   on the device   on the server   output
    0       2 s             0.5 s           1,000 B
    1       2 s             0.5 s           200 B
    2       16 s            4 s             100 B
    """
    bed = FakeTestbed()
    bed.folder = tmp_path
    real_call = Connection.call

    def build():
        layers = [Narrowing(bed, *own) for own in [(2.0, 1000), (2.0, 200), (16.0, 100)]]
        return pt.Workload(nn.Sequential(*layers), torch.linspace(3, 5, 1000)[None])

    def call(line, name, message):
        if name == "Run":
            return bed.run(line, message, real_call)
        return real_call(line, name, message)

    @contextmanager
    def in_this_process(model, options, codecs, machine, link, token):
        with pt.Server(build(), device="cpu", token=token, save_to=tmp_path) as server:
            yield server

    monkeypatch.setitem(sys.modules, "narrowing", SimpleNamespace(build=build, __spec__=None))
    for module in (profiler, errands, session):
        monkeypatch.setattr(module, "clock_for", lambda _: bed.clock())
    monkeypatch.setattr(profiler, "measure_wire", lambda *_: None)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: bed.now_s))
    monkeypatch.setattr(Connection, "call", call)
    monkeypatch.setattr("partitioner.verification.testbed.emulated", in_this_process)
    return bed


def profiles_on(testbed, mode):
    profiles = []
    for side in ("device", "server"):
        with testbed.on(side):
            work = pt.workload("narrowing:build")
            profiles.append(pt.profile(work, mode=mode, repeats=1, device="cpu"))
    return profiles


def verify(profiles, link=CLAIMED, **options):
    return pt.verify(*profiles, link, model="narrowing:build", cuts=None, repeats=3, **options)


def test_predictions_are_set_beside_what_a_slower_testbed_really_takes(testbed):
    profiles = profiles_on(testbed, "inference")
    testbed.slowness = {"device": 1.5, "server": 0.5}
    testbed.link = pt.Link("2kbps", "16kbps", "500ms")
    # On each connection, the first two calls are cold, and a later one meets noise.
    testbed.stalled_calls = (1, 2, 4)
    result = verify(profiles)
    # Device, transfer and server. A transfer is the time up, 0.05 s down and the round trip.
    predicted_s = [(0, 4.55, 5), (2, 1.55, 4.5), (4, 0.75, 4), (20, 0, 0)]
    measured_s = [(0, 16.55, 10), (3, 4.55, 9), (6, 1.35, 8), (30, 0, 0)]
    for cut, predicted, measured in zip(result.cuts, predicted_s, measured_s, strict=True):
        assert astuple(cut.predicted) == pytest.approx(predicted, abs=1e-9)
        assert astuple(cut.measured) == pytest.approx(measured, abs=1e-9)
        assert (cut.predicted_s, cut.measured_s) == pytest.approx((sum(predicted), sum(measured)))
    assert [cut.chosen for cut in result.cuts] == [False, True, False, False]
    assert result.cuts[1].samples_s == pytest.approx((16.55, 16.55 + STALL_S, 16.55))
    errors = [-17 / 26.55, -8.5 / 16.55, -6.6 / 15.35, -10 / 30]
    assert [cut.error for cut in result.cuts] == pytest.approx(errors)
    assert result.worst_error == pytest.approx(17 / 26.55)
    assert result.median_error == pytest.approx((8.5 / 16.55 + 6.6 / 15.35) / 2)
    assert result.fastest == "after 1"
    assert result.regret == pytest.approx(1.2 / 15.35)


def test_a_training_step_takes_what_was_predicted_where_the_profiles_are_true(testbed):
    result = verify(profiles_on(testbed, "training"))
    # Layers count twice. What went up comes back as a gradient, unless it is the input.
    expected_s = [(0, 4.5, 10), (4, 2, 9), (8, 0.8, 8), (40, 0.65, 0), (40, 0, 0)]
    for cut, parts_s in zip(result.cuts, expected_s, strict=True):
        assert astuple(cut.predicted) == pytest.approx(parts_s, abs=1e-9)
        assert astuple(cut.measured) == pytest.approx(parts_s, abs=1e-9)
    assert result.worst_error == pytest.approx(0, abs=1e-9)
    assert [cut.name for cut in result.rivals] == ["after 0"]
    assert (result.fastest, result.regret) == ("all on the server", 0)


def test_a_faster_cut_that_is_not_allowed_causes_no_regret(testbed):
    testbed.link = pt.Link("80kbps", "16kbps", "500ms")
    result = verify(profiles_on(testbed, "inference"), testbed.link, pin={"0": "device"})
    assert [cut.measured_s for cut in result.cuts] == pytest.approx([5.95, 7.15, 8.57, 20])
    assert [cut.allowed for cut in result.cuts] == [False, True, True, True]
    assert (result.fastest, result.regret) == ("after 0", 0)


def test_a_server_that_computes_wrongly_shows_in_the_output_error(testbed):
    profiles = profiles_on(testbed, "inference")
    testbed.gains["server"] = 1.1
    errors = [cut.output_error for cut in verify(profiles).cuts]
    assert errors == pytest.approx([1.1**3 - 1, 1.1**2 - 1, 0.1, 0], abs=1e-6)


def test_a_real_client_is_timed_and_a_cut_that_it_would_refuse_still_is(testbed, monkeypatch):
    profiles = profiles_on(testbed, "training")
    plain = verify(profiles)
    monkeypatch.setattr(ModelWatch, "check", lambda *_, **__: testbed.work(7.0))
    checked = verify(profiles)
    for one, other in zip(plain.cuts, checked.cuts, strict=True):
        assert other.measured_s - one.measured_s == pytest.approx(7)
    assert not checked.notes and not list(testbed.folder.iterdir())

    def refuse(*_):
        raise pt.PartitionerError("It is too large.")

    monkeypatch.setattr("partitioner.runtime.client.client.check_plan", refuse)
    refused = verify(profiles)
    assert [c.measured_s for c in refused.cuts] == pytest.approx([c.measured_s for c in plain.cuts])
    assert verification_lines(refused)[-1] == (
        "A real client would be refused for all on the server and 4 more. It is too large."
    )


def test_a_stream_is_timed_only_while_its_pipeline_is_full(testbed, monkeypatch):
    """A pipeline whose slowest part is 10% slower than planned, and whose ends are uneven."""
    profiles = profiles_on(testbed, "inference")
    plans = {plan.label: plan for plan in pt.plan_all(*profiles, CLAIMED)}

    def stream(client, frames):
        plan, frames = plans[client.last_call.cut], list(frames)
        under_way = math.ceil(plan.total_s / plan.step_s)
        for number, _ in enumerate(frames):
            is_steady = under_way <= number < len(frames) - under_way
            testbed.now_s += 1.1 * plan.step_s if is_steady else STALL_S
            yield None

    monkeypatch.setattr(Client, "map", stream)
    result = verify(profiles, objective="throughput")
    assert result.figure == "step_s" and not result.notes
    assert [cut.predicted_s for cut in result.cuts] == pytest.approx([5, 4.5, 4, 20])
    assert [cut.measured_s for cut in result.cuts] == pytest.approx([5.5, 4.95, 4.4, 22])
    assert astuple(result.cuts[1].measured) == pytest.approx((2, 1.55, 4.5))
    assert (result.fastest, result.regret) == ("after 1", 0)
    report = pt.report(*profiles, CLAIMED, objective="throughput", verifications=[result])
    caption = report.tables["verification"].caption
    assert "each frame of a stream" in caption and "other profiles" not in caption


@pytest.mark.parametrize(
    ("mode", "clients", "reason"),
    [("training", 1, "steps cannot overlap"), ("inference", 3, "One client ran")],
)
def test_what_cannot_be_a_stream_is_timed_in_single_steps_and_says_so(
    testbed, mode, clients, reason
):
    result = verify(profiles_on(testbed, mode), objective="throughput", clients=clients)
    assert result.figure == "total_s" and reason in verification_lines(result)[-1]
    assert result.worst_error == pytest.approx(0, abs=1e-9)


@pytest.fixture(scope="module")
def profile():
    work = pt.workload("residual-learning", inputs="2x1x16x16")
    return pt.profile(work, repeats=2, device="cpu")


def test_verify_runs_the_best_cut_and_both_baselines_and_reports_them(
    cli, profile, tmp_path, monkeypatch
):
    links = []

    def paced(port, link):
        links.append((link.uplink_bps, link.rtt_s))
        return PacedLink(port, link)

    monkeypatch.setattr(local_server, "PacedLink", paced)
    profile.save(path := tmp_path / "cpu.json")
    question = [path, path, "--uplink=200Mbps", "--rtt=4ms", "--private=labels"]
    done = cli(
        "verify", *question, *MODEL, "--repeats=2", "--cuts=2", "--json", "-o", tmp_path / "v.json"
    )
    result = json.loads(done.out)
    assert result["emulated"] and len(result["cuts"]) >= 4
    assert [cut["name"] for cut in result["cuts"]][:: len(result["cuts"]) - 1] == [
        "all on the server",
        "all on the device",
    ]
    (chosen,) = (cut for cut in result["cuts"] if cut["chosen"])
    assert chosen["predicted_s"] == json.loads(cli("plan", *question, "--json").out)["total_s"]
    assert links == [(200e6, 0.004)]
    assert max(cut["output_error"] for cut in result["cuts"]) < 1e-5
    assert (
        cli("report", *question, "--verification", tmp_path / "v.json", "-o", tmp_path / "r").status
        == 0
    )
    assert "emulated" in (tmp_path / "r/tables/verification.md").read_text()
    assert (tmp_path / "r/figures/verification.pdf").exists()
    assert "all on the server (not allowed)" in (tmp_path / "r/tables/verification.md").read_text()
    assert "other profiles" not in (tmp_path / "r/methods.md").read_text()
    verified = [pt.load(tmp_path / "v.json")]
    what_if = pt.report(profile.scaled(9), profile, "wifi", verifications=verified)
    assert "other profiles" in what_if.tables["verification"].caption


def test_the_command_runs_a_real_stream_and_saves_which_figure_it_checked(cli, tmp_path):
    work = pt.workload("residual-learning", inputs="2x1x16x16")
    pt.profile(work, mode="inference", repeats=2, device="cpu").save(path := tmp_path / "cpu.json")
    question = [path, path, "--uplink=2Mbps", "--rtt=20ms", "--objective=throughput", *MODEL]
    done = cli("verify", *question, "--repeats=2", "--cuts=0", "-o", tmp_path / "v.json")
    assert "for each frame of a stream" in done.out, done.err
    result = pt.load(tmp_path / "v.json")
    assert result.figure == result.rows()[0]["figure"] == "step_s"
    remote = result.cuts[0]
    assert remote.predicted_s == pytest.approx(8 * 2048 / 2e6)
    assert len(remote.samples_s) == 2 and remote.output_error < 1e-5


PER_SAMPLE = """
import torch, partitioner as pt
from torch import nn

def build():
    layers = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 4)]
    return pt.Workload(nn.Sequential(*layers), torch.randn(2, 64))
"""


@pytest.mark.parametrize(
    ("mode", "batch_size", "count"), [("training", 6, 3), ("inference", "auto", "auto")]
)
def test_the_plans_batch_and_micro_batches_are_what_runs(
    mode, batch_size, count, tmp_path, monkeypatch
):
    (tmp_path / "net.py").write_text(PER_SAMPLE)
    model = f"{tmp_path / 'net.py'}:build"
    own = pt.profile(pt.workload(model), mode=mode, batch_sizes=[1, 8], repeats=2, device="cpu")
    options = {"batch_size": batch_size, "micro_batches": count, "pin": {"4": "server"}}
    question = (own, own, pt.Link("2Mbps", rtt="2ms"))
    plan = pt.plan(*question, **options)
    sent, request = Counter(), Coder.request

    def counted(coder, division, header, tensors):
        if isinstance(header, Run):
            sent.update(len(tensor) for tensor in tensors.values())
        return request(coder, division, header, tensors)

    monkeypatch.setattr(Coder, "request", counted)
    result = pt.verify(*question, model=model, cuts=0, repeats=1, **options)
    (chosen,) = (cut for cut in result.cuts if cut.chosen)
    assert (chosen.name, chosen.predicted_s) == (plan.label, plan.total_s)
    assert (result.batch_size, chosen.micro_batches) == (plan.batch_size, plan.micro_batches)
    assert set(sent) == {plan.batch_size, plan.batch_size // plan.micro_batches}
    assert max(cut.output_error for cut in result.cuts) < 1e-5
    if plan.micro_batches > 1:
        whole = [cut for cut in result.cuts if cut.allowed and cut.micro_batches == 1]
        assert plan.baselines.sequential_s in [cut.predicted_s for cut in whole]
        assert "without micro-batches" in " ".join(verification_lines(result))
    result.save(tmp_path / "v.json")
    assert pt.load(tmp_path / "v.json") == result


def test_a_real_server_gets_no_cut_that_would_leak(profile):
    options = {"model": "residual-learning", "model_options": {"inputs": "2x1x16x16"}}
    with pt.Server(pt.workload("residual-learning", inputs="2x1x16x16"), device="cpu") as server:
        result = pt.verify(
            profile, profile, "wifi", remote=server.address, repeats=1, private="x", **options
        )
    assert not result.emulated and len(result.cuts) > 1
    assert all("units.0.add" in cut.device_nodes for cut in result.cuts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.scaled(2), "scaled ×2"),
        (lambda p: replace(p, source="imported", machine=None), "profile is imported"),
        (lambda p: replace(p, machine=replace(p.machine, processor="Z80")), "other hardware: Z80"),
        (lambda p: p, "differs from the profiles in input shape"),
    ],
)
def test_what_cannot_be_verified_says_why(profile, change, message):
    with pytest.raises(pt.PartitionerError, match=message):
        pt.verify(change(profile), profile, "wifi", model="residual-learning")
