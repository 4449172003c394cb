"""Ordinary models, labels and plans, served and held to the unsplit model."""

import copy
import threading
from dataclasses import replace

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import partitioner as pt
from partitioner.runtime.client import plans
from partitioner.runtime.server import server
from partitioner.verification import testbed
from tests.runtime.test_remote import assert_trains_as_unsplit, batches, small, train_unsplit


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class WithLabels(nn.Module):
    """Like a model from Hugging Face, it computes its own loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.classifier = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x, labels=None):
        logits = self.classifier(self.body(x))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("at", ["body", ["body", "classifier"]])
@pytest.mark.parametrize("loss_reads_labels", [False, True])
def test_labels_may_be_among_the_models_own_arguments(at, loss_reads_labels):
    def loss(output, labels=None):
        return output["loss"] if labels is None else output["loss"] * labels.sum()

    steps = [{"x": x, "labels": y} for x, y in batches(3)]
    options = {"loss": loss, "labels": steps[0]["labels"] if loss_reads_labels else None}
    whole = WithLabels()
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.001, momentum=0.9)
    with (
        pt.Server(WithLabels(), (), steps[0], **options) as running,
        pt.connect(running.address, WithLabels(), (), steps[0], at=at, **options) as remote,
    ):
        for batch in steps:
            expected = loss(whole(**batch), batch["labels"] if loss_reads_labels else None)
            optimizer.zero_grad(), expected.backward(), optimizer.step()
            assert remote.step(**batch) == pytest.approx(expected.item())
        assert_close(remote.state_dict(), whole.state_dict())
        assert_close(remote.eval()(**steps[0]), whole(**steps[0]))


@pytest.mark.parametrize("at", ["1", ["0", "4"]])
@pytest.mark.parametrize("soft_example", [False, True])
def test_labels_may_be_classes_or_their_probabilities(at, soft_example):
    def build():
        return replace(small(), labels=torch.full((4, 3), 1 / 3)) if soft_example else small()

    steps = list(batches(3))
    steps[1] = (steps[1][0], torch.rand(4, 3).softmax(1))
    assert_trains_as_unsplit(build, at, steps)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("at", ["0", "1"])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_submodule_trains_on_either_side(at, how):
    def build():
        work = small()
        if how == "script":
            inner = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
        else:
            inner = torch.jit.trace(nn.Sequential(nn.Linear(8, 8)), torch.zeros(4, 8))
        return replace(work, model=nn.Sequential(nn.Linear(6, 8), inner, nn.Linear(8, 3)))

    whole, served = build().model, build()
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.001, momentum=0.9)
    with pt.Server(served) as running, pt.connect(running.address, build(), at=at) as remote:
        for x, y in batches(3):
            optimizer.zero_grad(), F.cross_entropy(whole.train()(x), y).backward(), optimizer.step()
            remote.train().step(x, labels=y)
            assert_close(remote.eval()(x), whole.eval()(x))
        assert_close(remote.state_dict(), whole.state_dict())
    assert_close(served.model.state_dict(), build().model.state_dict())


def test_the_loss_never_sees_made_up_labels():
    seen = []

    def loss(output, labels):
        seen.extend(labels.tolist())
        return F.cross_entropy(output, labels - 5)

    served = replace(small(), labels=torch.tensor([5, 5, 6, 7]), loss=loss)
    work = replace(small(), labels=torch.tensor([7, 6, 6, 5]), loss=loss)
    with pt.Server(served) as running, pt.connect(running.address, work, at="1") as remote:
        found = remote.step(*work.args, labels=work.labels)
    assert set(seen) == {5, 6, 7}
    whole = replace(work, model=small().model)
    assert [found] == pytest.approx(train_unsplit(whole, [(*work.args, work.labels)])[1])


def test_grpcs_threads_touch_no_tensor(monkeypatch):
    touched, refusing = [], server._refusing

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            touched.append((threading.current_thread().name, function))
            return function(*args, **(kwargs or {}))

    def watched(handler):
        def handle(*args):
            with Watching():
                return refusing(handler)(*args)

        return handle

    monkeypatch.setattr(server, "_refusing", watched)
    assert_trains_as_unsplit(small, "1", list(batches(2)))
    assert touched == []


def test_verify_never_calls_the_real_data_parallel(monkeypatch):
    work = small()
    expected = copy.deepcopy(work.model).eval()(*work.args)
    work = replace(work, model=nn.Sequential(nn.DataParallel(work.model).cpu()))
    monkeypatch.setattr(nn.DataParallel, "forward", None)
    monkeypatch.setattr(testbed, "workload", lambda _: work)
    here = pt.profile(work, mode="inference", repeats=1, warmup=0, device="cpu")
    built = testbed.Testbed(pt.Planner(here, here).problem, "wrapped", {}, None, [])
    assert_close(built.expected, [expected])
    assert "forward" not in vars(work.model[0])


def wide():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(100, 8), nn.Linear(8, 5000))
    return pt.Workload(model, (torch.randn(4, 100),))


@pytest.fixture(scope="module")
def profile():
    return pt.profile(wide(), mode="inference", repeats=1, warmup=0, device="cpu")


def assert_runs(plan, **options):
    with (
        pt.Server(wide()) as running,
        pt.connect(running.address, wide(), at=plan, **options) as remote,
    ):
        assert_close(remote(*wide().args), wide().model(*wide().args))


def test_an_input_size_is_refused_only_if_that_input_would_cross_larger(profile):
    assert_runs(pt.plan(profile, profile, "wifi", at="0", input_size=100))
    assert_runs(pt.plan(profile, profile, "wifi", at="input", input_size=1600))
    with pytest.raises(pt.PartitionerError, match="without --input-size"):
        assert_runs(pt.plan(profile, profile, "wifi", at="input", input_size=100))


def test_a_memory_limit_is_refused_only_if_the_tails_weights_break_it(profile):
    assert_runs(pt.plan(profile, profile, "wifi", at="0", memory_limit="400kB"))
    plan = pt.plan(profile, profile, "wifi", at="0", memory_limit="150kB")
    assert not plan.violations
    with pytest.raises(pt.PartitionerError, match="holds the tail's weights too"):
        assert_runs(plan)


def measured_on(profile, device, accelerator):
    machine = msgspec.structs.replace(profile.machine, device=device, accelerator=accelerator)
    return msgspec.structs.replace(profile, machine=machine)


@pytest.mark.parametrize(
    ("kind", "accelerator"), [("cpu", None), ("cuda", "Orin"), ("mps", "Apple M2 GPU")]
)
def test_the_head_goes_to_the_kind_of_device_that_was_profiled(
    profile, monkeypatch, kind, accelerator
):
    monkeypatch.setattr(plans, "choose_device", torch.device)
    own, elsewhere = measured_on(profile, kind, accelerator), torch.device("meta")
    assert plans.head_device(pt.plan(own, profile, "wifi"), elsewhere).type == kind
    assert plans.head_device(pt.plan(own.scaled(2), profile, "wifi"), elsewhere) == elsewhere


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_plan_for_an_absent_gpu_runs_only_with_a_device_named(profile):
    plan = pt.plan(measured_on(profile, "cuda", "Orin"), profile, "wifi", at="0")
    with pytest.raises(pt.PartitionerError, match="pass device='cpu'"):
        assert_runs(plan)
    assert_runs(plan, device="cpu")
