"""One profile of several batch sizes, against profiles that were made at each size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import partitioner as pt
from partitioner.planning import MemoryModel
from partitioner.profiling import batch_sizes, profiler
from partitioner.profiling.rig import Rig
from tests.profiling.test_timing import Host

QUICK = {"device": "cpu", "repeats": 1, "warmup": 0}


class Mixed(nn.Module):
    """It has tensors with no batch, with the batch folded in, with it twice, and squeezed."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(8, 6))
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 1)

    def forward(self, x):
        tokens = self.a((x + self.positions.tanh()).flatten(0, 1))
        pooled = tokens.view(-1, 8, 6).mean(1)
        return self.b((pooled @ pooled.T) @ pooled).squeeze()


def mixed(size=2):
    return pt.Workload(Mixed(), torch.randn(size, 8, 6), loss=lambda y: y.sum())


def peak_bytes(profile):
    memory = MemoryModel(profile.graph, profile.memory, training=profile.mode == "training")
    return memory.use(torch.ones(len(profile.graph.nodes), dtype=bool).numpy()).max()


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_a_size_between_has_the_tensors_and_memory_of_a_real_profile(mode):
    profile = pt.profile(mixed(), mode=mode, batch_sizes=[32, 1, 8], **QUICK)
    assert (profile.batch_sizes, profile.batch_size) == ([1, 8, 32], 32)
    for size in (2, 6, 8, 13, 40):
        real = pt.profile(mixed(size), mode=mode, **QUICK)
        own = profile.at_batch(size)
        assert own.graph.tensors == real.graph.tensors
        assert own.batch_sizes == [size]
        assert peak_bytes(own) == pytest.approx(peak_bytes(real), rel=0.15)
        assert bool(own.notes) == bool(own.method.estimated_from) == (size != 8)


@pytest.mark.parametrize("size", [0, 3, 11, 6.5, "8", True])
def test_a_size_far_outside_is_refused(size):
    profile = pt.profile(mixed(), batch_sizes=[4, 8], **QUICK)
    with pytest.raises(pt.PartitionerError, match="from 4 to 10"):
        profile.at_batch(size)


def on_fake_clock(monkeypatch, slowness, **options):
    """A step takes 30 ms and 10 ms for each sample, times the `slowness` at that moment."""
    host = Host()
    monkeypatch.setattr(profiler, "clock_for", lambda _: host.clock())
    step = Rig.step

    def slow(rig, probe=None):
        step(rig, probe)
        (samples,) = rig.inputs.values()
        host.work((0.03 + 0.01 * len(samples)) * slowness(host.now_s))

    monkeypatch.setattr(Rig, "step", slow)
    model = nn.Sequential(nn.Linear(3, 3))
    return pt.profile(model, torch.ones(2, 3), mode="inference", device="cpu", **options)


def test_times_follow_the_batch_through_saving_and_scaling(monkeypatch, tmp_path):
    on_fake_clock(monkeypatch, lambda _: 1, batch_sizes=[1, 2, 8], repeats=3).save(tmp_path / "p")
    profile = pt.load(tmp_path / "p").scaled(2)
    assert profile.batch_size == 2
    for size in range(1, 11):
        assert profile.at_batch(size).total_s == pytest.approx(2 * (0.03 + 0.01 * size))


def test_a_machine_that_slows_down_does_not_bend_the_curve(monkeypatch):
    profile = on_fake_clock(
        monkeypatch, lambda now_s: 1 + now_s / 20, batch_sizes=[1, 4, 8], repeats=30
    )
    slowness = [profile.at_batch(n).total_s / (0.03 + 0.01 * n) for n in profile.batch_sizes]
    assert min(slowness) > 1.3 and max(slowness) < 1.02 * min(slowness)


class Branching(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.run = nn.Linear(4, 4), forward

    def forward(self, x):
        return self.run(self.a(x))


def test_a_model_that_takes_another_path_at_another_size_is_refused():
    model = Branching(lambda y: y.relu() if len(y) > 4 else y.tanh())
    with pytest.raises(pt.PartitionerError, match="runs differently at batches of 2 and 8"):
        pt.profile(model, torch.ones(2, 4), batch_sizes=[2, 8], **QUICK)


def test_a_length_that_follows_no_line_is_known_only_where_it_was_measured():
    model = Branching(lambda y: (y @ y.T).flatten())
    profile = pt.profile(model, torch.ones(2, 4), batch_sizes=[2, 4, 8], **QUICK)
    assert (64,) in [tensor.shape for tensor in profile.at_batch(8).graph.tensors]
    with pytest.raises(pt.PartitionerError, match="does not tell its size at 6"):
        profile.at_batch(6)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.last = nn.Linear(4, 4), None

    def forward(self, x):
        y = self.a(x) if self.last is None else self.a(x) + self.last
        self.last = y.detach()
        return y


@pytest.mark.parametrize("wrap", [lambda own: own, nn.Sequential])
def test_state_that_has_the_batch_is_each_sizes_own(wrap):
    model = Remembering()
    options = {"mode": "inference", "batch_sizes": [2, 8], "device": "cpu", "repeats": 3}
    profile = pt.profile(wrap(model), torch.ones(2, 4), **options)
    assert model.last is None
    assert {tensor.shape for tensor in profile.at_batch(5).graph.tensors} == {(5, 4)}


@pytest.mark.parametrize(("room", "kept"), [(8, [2, 8]), (2, [2])])
def test_a_size_that_runs_out_of_memory_leaves_the_smaller_ones(monkeypatch, room, kept):
    step = Rig.step

    def cramped(rig, probe=None):
        if max(map(len, rig.inputs.values())) > room * 8:
            raise RuntimeError("CUDA out of memory")
        step(rig, probe)

    monkeypatch.setattr(Rig, "step", cramped)
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(6, 6), nn.Linear(6, 6))
    profile = pt.profile(
        model, torch.ones(2, 8, 6), batch_sizes=[2, 8, 32, 64], **QUICK | {"repeats": 2}
    )
    assert profile.batch_sizes == kept and all(profile.timings)
    assert "does not fit in memory" in profile.notes[0]


def test_a_size_for_which_linux_would_kill_the_process_is_not_tried(monkeypatch):
    monkeypatch.setattr(batch_sizes, "_available_bytes", lambda: 1e6)
    assert pt.profile(mixed(), batch_sizes=[2, 8, 10**9], **QUICK).batch_sizes == [2, 8]


@pytest.mark.parametrize("sizes", [[], [0, 4], [2.5], "1,8", 8])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(pt.PartitionerError, match="whole numbers"):
        pt.profile(mixed(), batch_sizes=sizes, **QUICK)


def classifier():
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
    return pt.Workload(model, torch.randn(4, 6), {}, torch.randint(3, (4,)), F.cross_entropy)


def test_only_nodes_with_weights_take_time_to_accumulate():
    profile = pt.profile(classifier(), batch_sizes=[1, 4], **QUICK).at_batch(2)
    assert [timing.accumulate_s > 1e-6 for timing in profile.timings][1::2] == [False, False]
    assert all(timing.accumulate_s > 0 for timing in profile.timings[::2])


def test_the_commands_take_several_sizes(cli, tmp_path):
    model = f"{__name__}:classifier"
    quick = ["--repeats=1", "--warmup=0", "--device=cpu"]
    path = tmp_path / "p.json"
    cli("profile", model, "--batch=1,4,8", "--until=1", *quick, "-o", path)
    assert [node.name for node in pt.load(path).at_batch(6).graph.nodes] == ["0", "1"]
    assert "The profile holds 1, 4, 8" in cli("show", path).out
    assert "interpolated between 4 and 8" in cli("show", path, "--batch-size=6").out
    cli("export", path, "--batch-size=6", "-o", tmp_path / "p.csv")
    assert pt.import_profile(tmp_path / "p.csv").graph.inputs[0].size_bytes == 6 * 6 * 4

    command = ["profile-all", model, "--mode=inference", "--batch=1,8", "--batch=2", *quick]
    cli(*command, "-o", tmp_path / "all")
    files = sorted((tmp_path / "all").iterdir())
    assert [pt.load(file).batch_sizes for file in files] == [[2], [1, 8]]
    assert cli(*command, "-o", tmp_path / "all").out.count("already there") == 2


def test_a_profile_records_whether_micro_batches_give_the_whole_batchs_result():
    work = classifier()
    server = pt.profile(work, batch_sizes=[1, 4], **QUICK)
    assert (server.at_batch(2).is_divisible, server.coupling) == (True, None)
    head = pt.profile(work, batch_sizes=[1, 4], until="1", **QUICK)
    assert "considered" not in " ".join(pt.plan(head, server, "4g", micro_batches="auto").notes)
    work.model.insert(1, nn.BatchNorm1d(5))
    coupled = pt.profile(work, batch_sizes=[2, 4], **QUICK)
    assert coupled.is_divisible is False
    assert coupled.coupling in pt.plan(coupled, coupled, "4g", micro_batches="auto").notes[-1]
