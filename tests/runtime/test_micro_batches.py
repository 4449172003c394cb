"""A step in micro-batches trains as the unsplit model does, and is applied once."""

import copy
import random
import signal
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.core.schedule import turns
from partitioner.runtime.server.session import Session
from partitioner.wire import NoAnswer, Pipe
from tests.runtime.test_remote import small, train_unsplit

CUTS = ["input", "1", ["1", "3"]]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(loss=F.cross_entropy):
    torch.manual_seed(0)
    layers = nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)
    model = nn.Sequential(*layers).double()
    return pt.Workload(model, torch.randn(8, 6).double(), {}, torch.randint(3, (8,)), loss)


def steps(sizes=(8, 8, 8, 7, 2, 1), ignored=False):
    generator = torch.Generator().manual_seed(1)
    for size in sizes:
        labels = torch.randint(3, (size,), generator=generator)
        if ignored:
            labels[: size // 2 - 1 + size % 2] = -100
        yield torch.randn(size, 6, generator=generator).double(), labels


@contextmanager
def connected(build, at, count=4):
    with (
        pt.Server(build()) as server,
        pt.connect(server.address, build(), at=at, mode="training", micro_batches=count) as remote,
    ):
        yield remote


def assert_trained(remote, work, batches):
    expected = train_unsplit(work, batches)[0].state_dict()
    assert_close(remote.state_dict(), expected, rtol=0, atol=1e-12)


def summed(scores, labels):
    return F.cross_entropy(scores, labels, reduction="sum")


@pytest.mark.parametrize("at", [*CUTS, "loss"])
@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("loss", [F.cross_entropy, summed])
def test_weights_and_losses_are_the_whole_batchs(at, count, loss):
    batches = list(steps(ignored=count == 3))
    with connected(lambda: plain(loss), at, count) as remote:
        losses = [remote.step(x, labels=y) for x, y in batches]
        assert_trained(remote, plain(loss), batches)
    assert losses == pytest.approx(train_unsplit(plain(loss), batches)[1], rel=1e-9)


@pytest.mark.parametrize(("at", "calls"), [("1", 1), (["1", "3"], 2)])
def test_both_sides_follow_the_planners_schedule(at, calls, monkeypatch):
    served, computed, run = [], [], Session.run

    def noted(session, request, tensors):
        served.append((6 if request.backward else 2, request.part.number))
        return run(session, request, tensors)

    monkeypatch.setattr(Session, "run", noted)
    with connected(plain, at, 4) as remote:
        x, y = next(steps())
        remote.step(x, labels=y)
        served.clear()
        exchanges = remote._client._exchanges
        own = exchanges.of

        def watched(task):
            exchange, reply = own(task), None
            for leg in range(0, 9, 4):
                computed.append((leg, task.part.number))
                try:
                    reply = yield exchange.send(reply)
                except StopIteration as end:
                    return end.value

        exchanges.of = watched
        remote.step(x, labels=y)
    for resource, found in (("server", served), ("device", computed)):
        assert found == [(t.leg, t.micro_batch) for t in turns(4, calls) if t.resource == resource]


def accumulate(work, batches, count):
    model = copy.deepcopy(work.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for x, y in batches:
        optimizer.zero_grad()
        for own_x, own_y in zip(x.tensor_split(count), y.tensor_split(count), strict=True):
            (work.loss(model(own_x), own_y) * len(own_x) / len(x)).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("at", ["2", ["2", "3"]])
def test_batch_norm_gives_gradient_accumulation_and_says_so(at):
    batches = [(x.float(), y) for x, y in steps([8, 8, 6, 8])]
    with (
        pytest.warns(UserWarning, match="gradient accumulation"),
        connected(small, at, 2) as remote,
    ):
        for x, y in batches:
            remote.step(x, labels=y)
        assert_close(remote.state_dict(), accumulate(small(), batches, 2))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(6, 6) for _ in range(4))
        self.out = nn.Linear(6, 3)

    def forward(self, x):
        x = self.b(self.a(x if x.sum() > 0 else x * 2))
        x = self.d(self.c(x) if x[0, 0] > 0 else self.c(-x))
        return self.out(x if x[0, 1] > 0 else x * 3)


def branching():
    torch.manual_seed(0)
    example = torch.randn(8, 6).double()
    return pt.Workload(Branching().double(), example, {}, torch.randint(3, (8,)), F.cross_entropy)


@pytest.mark.filterwarnings("ignore:4 micro-batches give")
@pytest.mark.parametrize("at", ["a", ["a", "d"]])
def test_micro_batches_take_their_own_paths(at):
    batches = list(steps([8] * 6))
    with connected(branching, at) as remote:
        for x, y in batches:
            remote.step(x, labels=y)
        assert_close(remote.state_dict(), accumulate(branching(), batches, 4), rtol=0, atol=1e-12)


@pytest.mark.parametrize("at", CUTS)
@pytest.mark.parametrize("fault", ["lost", "ctrl-c"])
def test_a_step_that_is_broken_off_anywhere_is_applied_once(at, fault, monkeypatch):
    draw, wait, broken = random.Random(0), Pipe.wait, []

    def unreliable(pipe, parcel, *args):
        if draw.random() > 0.5:
            return wait(pipe, parcel, *args)
        broken.append(parcel)
        if fault == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        # The server has done it, or some of what follows too, and all is sent again.
        wait(pipe, parcel, *args)
        pipe.close()
        parcel.outcome = None
        pipe.forget(parcel)
        pipe._unanswered.appendleft(parcel)
        raise NoAnswer("lost")

    batches = list(steps())
    with connected(plain, at) as remote:
        monkeypatch.setattr(Pipe, "wait", unreliable)
        for x, y in batches:
            for _ in range(50):
                try:
                    remote.step(x.clone(), labels=y)
                    break
                except (NoAnswer, KeyboardInterrupt):
                    continue
        assert len(broken) > 3
        assert_trained(remote, plain(), batches)


@pytest.mark.parametrize("at", CUTS)
@pytest.mark.parametrize("position", [0, 4, 7])
def test_a_step_with_a_bad_micro_batch_leaves_no_gradient_behind(at, position):
    batches = list(steps([8, 8, 8]))
    with connected(plain, at) as remote:
        for x, y in batches:
            remote.step(x, labels=y)
            bad = y.clone()
            bad[position] = 99
            with pytest.raises((pt.PartitionerError, IndexError), match="out of"):
                remote.step(x, labels=bad)
        assert_trained(remote, plain(), batches)


def test_a_tail_that_trained_is_known_to_have_although_the_head_failed():
    work = plain()
    x, y = next(steps())
    with (
        pt.Server(plain()) as server,
        pt.connect(server.address, work, at="1", micro_batches=4) as remote,
    ):
        remote.step(x, labels=y)
        before = copy.deepcopy(remote.state_dict())
        hook = work.model[0].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            remote.step(x, labels=y)
        hook.remove()
        with pytest.raises(pt.PartitionerError, match="go on with the next batch"):
            remote.step(x, labels=y)
        assert not torch.equal(remote.state_dict()["4.weight"], before["4.weight"])


def test_a_scheduler_reaches_both_sides():
    work, whole = plain(), plain()
    optimizers = [torch.optim.Adam(own.model.parameters(), lr=0.1) for own in (work, whole)]
    with (
        pt.Server(plain(), optimizer=lambda own: torch.optim.Adam(own, lr=0.1)) as server,
        pt.connect(
            server.address, work, at="1", optimizer=optimizers[0], micro_batches=2
        ) as remote,
    ):
        for x, y in steps():
            remote.step(x, labels=y)
            optimizers[1].zero_grad()
            whole.loss(whole.model(x), y).backward()
            optimizers[1].step()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] *= 0.5
        assert_close(remote.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("at", CUTS)
def test_an_inference_call_gives_the_whole_output(at):
    with (
        pt.Server(plain()) as server,
        pt.connect(server.address, plain(), at=at, mode="inference", micro_batches=3) as remote,
    ):
        for x, _ in steps():
            assert_close(remote(x), plain().model(x))


@pytest.mark.parametrize("count", [0, 1000, "auto", 2.0])
def test_a_count_that_cannot_be_run_is_refused(count):
    with (
        pytest.raises(pt.PartitionerError, match="Give from 1 to 128"),
        connected(plain, "1", count),
    ):
        pass


class Regularized(nn.Module):
    """With a `beta`, it also pulls on the spread of the scores over the batch."""

    def __init__(self):
        super().__init__()
        self.beta = 0.0
        self.inner = nn.CrossEntropyLoss()

    def forward(self, scores, labels):
        loss = self.inner(scores, labels)
        return loss + self.beta * scores.std(0).sum() if self.beta else loss


def auto_plan(work, at):
    profile = pt.profile(work, batch_sizes=[1, 8], repeats=1, warmup=0)
    plan = pt.plan(profile, profile, "3g", at=at, batch_size=8, micro_batches=4)
    return replace(plan, options=replace(plan.options, micro_batches="auto"))


@pytest.mark.filterwarnings("ignore:Each batch runs whole")
@pytest.mark.parametrize("change", ["beta", "ignore_index", "weight", "soft labels"])
def test_a_chosen_count_keeps_the_whole_batchs_result_after_any_change(change):
    work, whole = plain(Regularized()), plain(Regularized())
    optimizer = torch.optim.SGD(whole.model.parameters(), lr=0.001, momentum=0.9)
    with (
        pt.Server(plain(Regularized())) as server,
        pt.connect(server.address, work, at=auto_plan(plain(Regularized()), "1")) as remote,
    ):
        for number, (x, y) in enumerate(steps([8] * 5)):
            for loss in (work.loss, whole.loss) if number == 2 else ():
                if change == "beta":
                    loss.beta = 1.0
                elif change == "ignore_index":
                    loss.inner.ignore_index = 1
                elif change == "weight":
                    loss.inner.weight = torch.tensor([1.0, 2.0, 5.0]).double()
            soft = change == "soft labels" and number >= 2
            labels = F.one_hot(y, 3).double() * 0.9 + 0.03 if soft else y
            remote.step(x, labels=labels)
            optimizer.zero_grad()
            whole.loss(whole.model(x), labels).backward()
            optimizer.step()
        assert_close(remote.state_dict(), whole.model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:2 micro-batches give")
@pytest.mark.parametrize("at", ["2", ["2", "3"]])
def test_a_broken_off_step_is_completed_in_train_mode_after_eval(at, monkeypatch):
    def lost(*_):
        monkeypatch.setattr(Pipe, "wait", wait)
        raise NoAnswer("lost")

    batches, wait = [(x.float(), y) for x, y in steps([8])], Pipe.wait
    with connected(small, at, 2) as remote:
        monkeypatch.setattr(Pipe, "wait", lost)
        with pytest.raises(NoAnswer):
            remote.step(batches[0][0], labels=batches[0][1])
        assert_close(remote.eval().state_dict(), accumulate(small(), batches, 2))


def test_a_broken_off_step_keeps_its_data_when_the_caller_refills_its_tensors(monkeypatch):
    def lost(*_):
        monkeypatch.setattr(Pipe, "wait", wait)
        raise NoAnswer("lost")

    batches, wait = list(steps([8, 8])), Pipe.wait
    x, y = (tensor.clone() for tensor in batches[0])
    with connected(plain, "1") as remote:
        monkeypatch.setattr(Pipe, "wait", lost)
        with pytest.raises(NoAnswer):
            remote.step(x, labels=y)
        remote.step(x.copy_(batches[1][0]), labels=y.copy_(batches[1][1]))
        assert_trained(remote, plain(), batches)
