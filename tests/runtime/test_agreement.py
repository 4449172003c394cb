"""A client either trains as the unsplit model would, or says why it cannot."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from tests.tracing.awkward import Merging, with_forward

X, Y = torch.linspace(-2, 2, 24).reshape(4, 6).sin(), torch.tensor([0, 1, 2, 5])


def forward(self, x):
    return self.c(self.drop(self.norm(self.b(self.a(x)))))


def build(function=forward, **extra):
    torch.manual_seed(0)
    return with_forward(function, norm=nn.BatchNorm1d(6), drop=nn.Dropout(0.0), **extra)


def sgd(model, **settings):
    rest = [p for name, p in model.named_parameters() if not name.startswith("c.")]
    groups = [{"params": rest}, {"params": list(model.c.parameters()), "lr": 0.3}]
    return torch.optim.SGD(groups, **{"lr": 0.1, "momentum": 0.9} | settings)


@contextmanager
def connected(model, served, client=(), server=(), at="a"):
    shared = {"labels": Y, "loss": F.cross_entropy}
    with (
        pt.Server(served, X, device="cpu", **shared | dict(server)) as running,
        pt.connect(running.address, model, X, at=at, **shared | dict(client)) as remote,
    ):
        yield remote


def step(model, optimizer, loss=F.cross_entropy):
    loss(model(X), Y).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("at", ["a", ["a", "norm"]])
def test_both_sides_follow_a_scheduler(at):
    model, served, whole = build(), build(), build()
    own, plain = sgd(model), sgd(whole)
    with connected(model, served, {"optimizer": own}, {"optimizer": sgd(served)}, at) as remote:
        schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, [0.2, 0.5], 5) for o in (own, plain)]
        for _ in range(4):
            remote.step(X, labels=Y), step(whole, plain)
            for scheduler in schedulers:
                scheduler.step()
        assert_close(remote.state_dict(), whole.state_dict())
        with pytest.raises(pt.PartitionerError, match="different rates"):
            remote.step(X, labels=Y, lr=0.1)


def test_an_optimizer_function_may_reach_for_the_models_own_parameters():
    model, served, whole = build(), build(), build()
    sides = [{"optimizer": lambda _, own=own: sgd(own)} for own in (model, served)]
    with connected(model, served, *sides) as remote:
        remote.step(X, labels=Y), step(whole, sgd(whole))
        assert_close(remote.state_dict(), whole.state_dict())
    assert_close(served.state_dict(), build().state_dict())


def test_the_parameters_of_a_loss_on_the_device_are_trained():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, labels):
            return F.cross_entropy(self.scale * output, labels)

    sides = [{"loss": Tempered()}, {"loss": Tempered()}]
    with connected(build(), build(), *sides, at=["a", "norm"]) as remote:
        remote.step(X, labels=Y)
    assert sides[0]["loss"].scale != 1


@pytest.mark.parametrize(
    ("client", "server", "cause"),
    [
        (lambda m: {"optimizer": "adam"}, lambda m: {"optimizer": sgd(m)}, "optimizer of a.weig"),
        (lambda m: {"optimizer": "sgd"}, lambda m: {"optimizer": sgd(m, lr=0.3)}, "lr of a.weight"),
        (lambda m: m.c.requires_grad_(False) and {}, lambda m: {}, "client has it frozen"),
        (lambda m: {"optimizer": sgd(build())}, lambda m: {}, "holds none"),
        (
            lambda m: {"loss": lambda y, t: F.cross_entropy(y, t, reduction="sum")},
            lambda m: {"loss": lambda y, t: F.cross_entropy(y, t)},
            "the loss, on a test input",
        ),
        (
            lambda m: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 1, 1, 1, 1, 9]))},
            lambda m: {"loss": nn.CrossEntropyLoss(torch.ones(6))},
            "the loss, on a test input",
        ),
    ],
)
def test_sides_that_would_train_differently_are_refused(client, server, cause):
    model, served = build(), build()
    with (
        pytest.raises(pt.PartitionerError, match=cause),
        connected(model, served, client(model), server(served)),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.c.requires_grad_(False), "c.weight was frozen"),
        (lambda m: m.norm.eval(), "another mode"),
        (lambda m: setattr(m.drop, "__class__", nn.AlphaDropout), "drop was a Dropout, and now is"),
        (lambda m: setattr(m.norm, "forward", torch.sin), "norm.forward was changed"),
        (lambda m: m.c.register_forward_hook(print), "c has gained a hook"),
        (lambda m: m.c.weight.register_hook(torch.neg), "c.weight has other hooks"),
        (lambda m: setattr(m, "c", nn.Linear(6, 6)), "c was replaced"),
        (lambda m: m.a.load_state_dict(build().a.state_dict(), assign=True), "a.weight was repl"),
        (lambda m: m.load_state_dict(build().state_dict()), "was written to"),
    ],
)
def test_a_change_that_the_server_would_miss_is_refused(change, cause):
    with connected(model := build(), build()) as remote:
        remote.step(X, labels=Y)
        remote.eval()(X), remote.fetch(), remote.train().step(X, labels=Y)
        change(model)
        with pytest.raises(pt.PartitionerError, match=cause):
            remote.step(X, labels=Y)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_another_class_for_a_torchscript_module_is_refused():
    def with_a_script():
        model = build()
        model.drop = torch.jit.script(model.drop)
        return model

    with connected(model := with_a_script(), with_a_script()) as remote:
        remote.step(X, labels=Y)
        object.__setattr__(model.drop, "__class__", type("Other", (type(model.drop),), {}))
        with pytest.raises(pt.PartitionerError, match=r"drop was a \w+, and now is a Other"):
            remote.step(X, labels=Y)


def test_fetching_does_not_hide_a_changed_setting():
    with connected(model := build(), build()) as remote:
        model.norm.eps = 0.5
        remote.fetch()
        assert remote.step(X, labels=Y) != pytest.approx(F.cross_entropy(build()(X), Y).item())
        remote.fetch()
        assert_close(remote.eval()(X), model(X))


def test_a_models_own_train_method_is_followed():
    def frozen_statistics():
        def train(self, mode=True):
            nn.Module.train(self, mode).norm.eval()
            return self

        type(model := build()).train = train
        return model

    with connected(frozen_statistics(), frozen_statistics()) as remote:
        remote.train().step(X, labels=Y)
        assert remote.state_dict()["norm.num_batches_tracked"] == 0


def test_weights_that_merge_in_eval_mode_can_train_but_not_evaluate():
    model, served, whole = (build(c=Merging()) for _ in range(3))
    with connected(model, served) as remote:
        remote.step(X, labels=Y)
        step(whole, torch.optim.SGD(whole.parameters(), lr=0.001))
        with pytest.raises(pt.PartitionerError, match=r"own eval\(\) changes c.merged"):
            remote.eval()(X)
        assert_close(remote.state_dict(), whole.state_dict())


def test_python_state_that_training_changed_on_the_server_is_not_evaluated_stale():
    def warming(self, x):
        if self.training:
            self.steps += 1
        return self.a(x) * self.steps

    def staged(self, x):
        return self.tail(self.a(x))

    model, served = (build(staged, tail=with_forward(warming, steps=1)) for _ in range(2))
    with connected(model, served) as remote:
        remote.step(X, labels=Y)
        found = remote.eval()(X)
        remote.fetch()
        assert model.tail.steps == 2
        assert_close(found, model(X))


def test_fetching_brings_buffers_that_a_state_dict_leaves_out():
    def centred(self, x):
        h = self.b(self.a(x))
        return h - self.centre.add_(h.detach().mean(0))

    model, served = build(centred), build(centred)
    for own in (model, served):
        own.register_buffer("centre", torch.zeros(6), persistent=False)
    with connected(model, served) as remote:
        remote.step(X, labels=Y), remote.fetch()
        with pytest.raises(pt.PartitionerError, match="cannot be copied"):
            copy.deepcopy(remote)
    assert_close(model.centre, served.b(served.a(X)).mean(0))
