"""What is done to an optimizer instance reaches both sides, or is refused."""

import copy

import pytest
import torch
from torch.testing import assert_close

import partitioner as pt
from tests.runtime.test_agreement import X, Y, build, connected, sgd, step


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def checkpoint(make):
    model = build()
    optimizer = make(model)
    for _ in range(3):
        step(model, optimizer)
    return optimizer.state_dict()


def loaded(make, model):
    optimizer = make(model)
    optimizer.load_state_dict(checkpoint(make))
    return optimizer


def without_norm():
    """Adam would magnify the rounding in the gradient of a bias that comes before a norm."""
    return build(lambda self, x: self.c(self.b(self.a(x)).tanh()))


@pytest.mark.parametrize("make", [sgd, adam])
@pytest.mark.parametrize("at", ["a", ["a", "b"]])
@pytest.mark.parametrize("on_server", [False, True])
def test_a_client_resumes_with_a_loaded_optimizer(make, at, on_server):
    model, served, whole = (without_norm() for _ in range(3))
    plain = loaded(make, whole)
    client = {"optimizer": loaded(make, model)}
    server = {"optimizer": loaded(make, served) if on_server else make(served), "max_message": 9000}
    with connected(model, served, client, server, at) as remote:
        for _ in range(2):
            remote.step(X, labels=Y), step(whole, plain)
        assert_close(remote.state_dict(), whole.state_dict())


@pytest.mark.parametrize("make", [sgd, adam])
def test_state_is_followed_when_loaded_or_cleared_later_and_can_be_saved(make):
    model, served, whole = (without_norm() for _ in range(3))
    own, plain = make(model), make(whole)
    changes = [
        lambda o: None,
        lambda o: o.load_state_dict(checkpoint(make)),
        lambda o: o.load_state_dict(make(build()).state_dict()),
        lambda o: o.load_state_dict(copy.deepcopy(o.state_dict())),
        lambda o: o.state.clear(),
    ]
    with connected(model, served, {"optimizer": own}, {"optimizer": make(served)}) as remote:
        for change in changes:
            change(own), change(plain)
            for _ in range(2):
                remote.step(X, labels=Y), step(whole, plain)
            assert_close(remote.state_dict(), whole.state_dict())
        assert_close(own.state_dict()["state"], plain.state_dict()["state"])


def test_state_that_only_the_server_has_is_refused():
    model, served = build(), build()
    with (
        pytest.raises(pt.PartitionerError, match=r"momentum_buffer of a\.weight"),
        connected(model, served, {"optimizer": sgd(model)}, {"optimizer": loaded(sgd, served)}),
    ):
        pass


def hook(optimizer):
    optimizer.register_step_pre_hook(lambda *_: None)


@pytest.mark.parametrize("side", [0, 1])
def test_a_hook_on_the_step_is_refused_at_connect(side):
    models = build(), build()
    optimizers = [{"optimizer": sgd(model)} for model in models]
    hook(optimizers[side]["optimizer"])
    with pytest.raises(pt.PartitionerError, match="hook on"), connected(*models, *optimizers):
        pass


@pytest.mark.parametrize(
    ("side", "change", "cause"),
    [
        (0, hook, "hook on"),
        (1, hook, "hook on"),
        (0, lambda o: o.param_groups.pop(), "other parameters"),
        (1, lambda o: o.load_state_dict(checkpoint(sgd)), "given state"),
    ],
)
def test_a_later_change_that_cannot_be_followed_is_refused(side, change, cause):
    models = build(), build()
    optimizers = [{"optimizer": sgd(model)} for model in models]
    with connected(*models, *optimizers) as remote:
        remote.step(X, labels=Y)
        change(optimizers[side]["optimizer"])
        with pytest.raises(pt.PartitionerError, match=cause):
            remote.step(X, labels=Y)
