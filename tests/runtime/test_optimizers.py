"""What is done to an optimizer instance reaches both sides, or is refused."""

import copy
import functools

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


class SignSGD(torch.optim.Optimizer):
    """It keeps an option on `self`, where `defaults` does not show it."""

    def __init__(self, parameters, *, decay=False):
        super().__init__(parameters, {"lr": 0.05})
        self.decay = decay

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.mul_(0.9 if self.decay else 1).sub_(group["lr"] * parameter.grad.tanh())


def from_timm(name):
    def make(parameters):
        return pytest.importorskip("timm.optim").create_optimizer_v2(
            list(parameters), name, lr=0.01
        )

    return make


def adafactor(parameters):
    if not hasattr(torch.optim, "Adafactor"):
        pytest.skip("This torch has no Adafactor.")
    return torch.optim.Adafactor(parameters)


UNUSUAL = {
    "wrapper": from_timm("lookahead_adam"),
    "counter in its groups": from_timm("adan"),
    "option on self": functools.partial(SignSGD, decay=True),
    "None in a setting": adafactor,
    "state from the start": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.5),
}


def trained_parameters(model):
    return [p for name, p in model.named_parameters() if not name.startswith("norm")]


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_optimizer_trains_as_unsplit_when_given_as_a_function(name):
    model, served, whole = (without_norm() for _ in range(3))
    for each in (model, served, whole):
        each.norm.requires_grad_(False)
    plain, options = UNUSUAL[name](trained_parameters(whole)), {"optimizer": UNUSUAL[name]}
    with connected(model, served, options, options) as remote:
        for _ in range(13):
            remote.step(X, labels=Y), step(whole, plain)
        assert_close(remote.state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_instance_is_scheduled_saved_and_loaded(name):
    models = model, served, whole = [without_norm() for _ in range(3)]
    own, theirs, plain = (UNUSUAL[name](trained_parameters(each)) for each in models)
    with connected(model, served, {"optimizer": own}, {"optimizer": theirs}) as remote:
        for number in range(18):
            remote.step(X, labels=Y), step(whole, plain)
            if number == 6:
                saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in (own, plain)]
                assert_close(*saved)
            if number == 9:
                own.load_state_dict(saved[0]), plain.load_state_dict(saved[1])
            for optimizer in (own, plain):
                optimizer.param_groups[0]["lr"] *= 0.9
        assert_close(remote.state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", UNUSUAL)
def test_profiling_leaves_an_unusual_instance_alone(name):
    model = without_norm()
    optimizer = UNUSUAL[name](trained_parameters(model))
    before = copy.deepcopy(optimizer.state_dict())
    options = {"labels": Y, "loss": torch.nn.functional.cross_entropy, "optimizer": optimizer}
    pt.profile(model, X, mode="training", device="cpu", repeats=1, **options)
    assert_close(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda state, model: state.clear(),
        lambda state, model: state.pop(model.c.weight),
        lambda state, model: state[model.c.weight]["exp_avg"].zero_(),
        lambda state, model: [entries["exp_avg"].zero_() for entries in state.values()],
    ],
)
def test_a_change_to_state_that_was_never_fetched_is_followed(change):
    model, served, whole = (without_norm() for _ in range(3))
    own, plain = adam(model), adam(whole)
    with connected(model, served, {"optimizer": own}, {"optimizer": adam(served)}) as remote:
        for _ in range(3):
            for _ in range(2):
                remote.step(X, labels=Y), step(whole, plain)
            change(own.state, model), change(plain.state, whole)
        assert_close(remote.state_dict(), whole.state_dict())
    assert type(own.state) is type(plain.state)


def test_an_option_on_self_must_be_the_same_on_both_sides_and_stay_so():
    models = without_norm(), without_norm()
    own, theirs = (SignSGD(trained_parameters(model)) for model in models)
    sides = {"optimizer": own}, {"optimizer": theirs}
    with connected(*models, *sides) as remote:
        own.decay = True
        with pytest.raises(pt.PartitionerError, match=r"SignSGD\.decay has changed"):
            remote.step(X, labels=Y)
    with (
        pytest.raises(pt.PartitionerError, match=r"differ in SignSGD\.decay"),
        connected(*models, *sides),
    ):
        pass


def patch_step(optimizer):
    original = optimizer.step
    optimizer.step = lambda: original()


def keep_ids(optimizer):
    optimizer.exempt = set(map(id, optimizer.param_groups[0]["params"]))


@pytest.mark.parametrize(("tie", "cause"), [(patch_step, "a function"), (keep_ids, "their id")])
def test_an_optimizer_whose_copy_would_point_at_the_original_is_refused(tie, cause):
    models = build(), build()
    optimizers = [{"optimizer": sgd(model)} for model in models]
    for side in optimizers:
        tie(side["optimizer"])
    with pytest.raises(pt.PartitionerError, match=cause), connected(*models, *optimizers):
        pass


def test_coupling_is_found_inside_a_wrapper():
    options = {"optimizer": from_timm("lookahead_lamb")}
    with (
        pytest.raises(pt.PartitionerError, match="depends on the others"),
        connected(build(), build(), options, options),
    ):
        pass


def test_the_server_takes_on_the_groups_and_numbers_of_the_clients_instance():
    model, served, whole = build(), build(), build()
    own, plain = sgd(model, weight_decay=0.1), sgd(whole, weight_decay=0.1)
    with connected(model, served, {"optimizer": own}, {"optimizer": "sgd"}) as remote:
        for rate in (0.3, 0.01):
            own.param_groups[1]["lr"] = plain.param_groups[1]["lr"] = rate
            remote.step(X, labels=Y), step(whole, plain)
        assert_close(remote.state_dict(), whole.state_dict())


def test_a_rate_given_to_step_is_the_instances_rate():
    model, served, whole = build(), build(), build()
    own, plain = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, whole))
    with connected(model, served, {"optimizer": own}, {"optimizer": "sgd"}) as remote:
        for given, rate in ((0.001, 0.001), (None, 0.1), (0.2, 0.2), (None, 0.2)):
            if given is None:
                own.param_groups[0]["lr"] = rate
            plain.param_groups[0]["lr"] = rate
            remote.step(X, labels=Y, lr=given), step(whole, plain)
            assert own.param_groups[0]["lr"] == rate
        assert_close(remote.state_dict(), whole.state_dict())


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(6))

    def forward(self, scores, labels):
        return torch.nn.functional.cross_entropy(scores * self.scale, labels)


def test_a_group_that_starts_with_the_losss_parameters_is_followed():
    models, losses = [build() for _ in range(3)], [Scaled() for _ in range(3)]
    optimizers = [
        torch.optim.SGD([*loss.parameters(), *model.parameters()], lr=0.1)
        for model, loss in zip(models, losses, strict=True)
    ]
    sides = [{"optimizer": optimizers[k], "loss": losses[k]} for k in range(2)]
    with connected(*models[:2], *sides, ["a", "norm"]) as remote:
        for rate in (0.1, 0.5):
            optimizers[0].param_groups[0]["lr"] = optimizers[2].param_groups[0]["lr"] = rate
            remote.step(X, labels=Y), step(models[2], optimizers[2], losses[2])
        assert_close(remote.state_dict(), models[2].state_dict())
    assert_close(losses[0].scale, losses[2].scale)


def test_a_setting_that_is_text_must_be_and_stay_the_same():
    def with_mode(model, mode):
        return {"optimizer": torch.optim.SGD([{"params": model.parameters(), "mode": mode}], 0.1)}

    models = build(), build()
    with (
        pytest.raises(pt.PartitionerError, match="mode of"),
        connected(*models, with_mode(models[0], "fast"), with_mode(models[1], None)),
    ):
        pass
    sides = [with_mode(model, "fast") for model in models]
    with connected(*models, *sides) as remote:
        sides[0]["optimizer"].param_groups[0]["mode"] = "slow"
        with pytest.raises(pt.PartitionerError, match="mode is now slow"):
            remote.step(X, labels=Y)


def test_one_model_and_instance_can_be_given_to_both_sides():
    model, whole = build(), build()
    own, plain = sgd(model), sgd(whole)
    with connected(model, model, {"optimizer": own}, {"optimizer": own}) as remote:
        for _ in range(2):
            remote.step(X, labels=Y), step(whole, plain)
            assert_close(own.state_dict()["state"], plain.state_dict()["state"])
        assert_close(remote.state_dict(), whole.state_dict())
