"""What looks like a constant in one run and is none: texts, counts, times, classes and failures."""

import contextlib
import copy
import itertools
import logging
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.introspection.sandbox import RandomState
from partitioner.tracing.inputs import device_for
from partitioner.tracing.recorder import search
from tests.tracing.awkward import with_forward

X = torch.linspace(-1, 1, 24).view(4, 6)


def nested(forward, **extra):
    """A layer, a container with this `forward`, and another layer."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), with_forward(forward, **extra), nn.Linear(6, 6)).eval()


def whole_modules(model, x=X):
    notes = pt.trace(model, (x,)).notes
    return [note.partition(" stays whole")[0] for note in notes if "stays whole" in note]


def by_format(self, x):
    key = f"{x.shape[1]}"
    return self.a(x) * self.scales[key]


def by_str(self, x):
    return self.a(x) * self.scales[str(x.shape[1:2])]


@pytest.mark.parametrize("forward", [by_format, by_str])
def test_a_size_in_a_key_is_checked(forward):
    scales = {"3": 1.0, "5": 2.0, "torch.Size([3])": 1.0, "torch.Size([5])": 2.0}
    model = nested(forward, scales=scales)
    head, tail = pt.split(model, (torch.ones(2, 3, 6),), at="0")
    assert_close(tail(*head(torch.ones(2, 5, 6))), model(torch.ones(2, 5, 6)))


def test_a_size_in_a_message_costs_no_trace(monkeypatch):
    def forward(self, x):
        torch._assert(
            x.dim() == 3,
            f"Expected three axes, got {x.shape}",
        )
        message = ", ".join(str(length) for length in x.shape)
        assert x.dim() == 3, message
        logging.getLogger(__name__).debug(f"{x.shape[0]} rows")
        return self.b(self.a(x))

    model = nested(forward)
    head, tail = pt.split(model, (torch.ones(2, 3, 6),), at="1.a")
    monkeypatch.setattr(search, "run_once", None)
    assert_close(tail(*head(torch.ones(7, 5, 6))), model(torch.ones(7, 5, 6)))


def with_try(self, x):
    try:
        factor = torch.linalg.cholesky(x.T @ x)
    except (KeyError, torch.linalg.LinAlgError):
        factor = torch.eye(6)
    return self.a(x @ factor)


def with_suppress(self, x):
    with contextlib.suppress(RuntimeError):
        x = x @ torch.linalg.cholesky(x.T @ x)
    return self.a(x)


@pytest.mark.parametrize("forward", [with_try, with_suppress])
@pytest.mark.parametrize("order", [1, -1])
def test_a_failure_is_caught_in_the_calls_that_have_one(forward, order):
    model = nn.Sequential(nn.ReLU(), with_forward(forward))
    example, other = (torch.eye(6) * 2, -torch.ones(6, 6))[::order]
    head, tail = pt.split(model, (example,), at="0")
    assert_close(tail(*head(other)), model(other))


def test_a_try_that_survives_no_failure_can_be_cut():
    def forward(self, x):
        try:
            x = self.a(x, 1)
        except TypeError:
            x = self.a(x)
        try:
            return self.b(x.relu())
        except RuntimeError as error:
            raise ValueError("The input is too wide.") from error

    assert not whole_modules(nested(forward))


def test_a_class_that_is_swapped_is_followed():
    model = nested(lambda self, x: self.b(self.a(x)))
    head, tail = pt.split(model, (X,), at="1.a")
    model[1].__class__ = type(with_forward(lambda self, x: self.b(self.a(x)) * 2))
    assert_close(tail(*head(X)), model(X))


def by_count(self, x):
    kept = x[self.a(x)[:, 0] > 1e3]
    return self.b(x) if len(kept) == 0 else self.b(x) + kept.mean(0)


@pytest.mark.parametrize("at", ["a", "getitem#2"])
def test_a_branch_on_a_count_is_traced_again(at):
    model = with_forward(by_count).eval()
    many = model.a.weight[0].detach().sign().expand(4, 6) * 1e5
    head, tail = pt.split(model, (X,), at=at)
    for x in (many, X, many):
        assert_close(tail(*head(x)), model(x))


@pytest.mark.parametrize("draw", [lambda: np.random.default_rng(), lambda: random.Random()])
def test_a_new_generator_draws_in_each_call(draw):
    head, tail = pt.split(nested(lambda self, x: self.a(x) * draw().random()), (X,), at="0")
    assert not torch.equal(tail(*head(X)), tail(*head(X)))


def test_only_a_time_that_is_used_keeps_a_module_whole(monkeypatch):
    def stored(self, x):
        self.started_s = time.process_time()
        return self.a(x)

    def logged(self, x):
        logging.getLogger(__name__).debug(time.process_time())
        return self.a(x)

    monkeypatch.setattr(time, "process_time", map(float, itertools.count()).__next__)
    assert whole_modules(nested(lambda self, x: self.a(x) * time.process_time())) == ["1"]
    assert whole_modules(with_forward(stored)) == ["The model"]
    assert not whole_modules(nested(logged))


@pytest.mark.parametrize("make", [iter, itertools.cycle, lambda values: (v for v in values)])
def test_an_iterator_is_refused_and_not_advanced(make):
    model = nested(lambda self, x: self.a(x) * next(self.schedule), schedule=make([1.0, 2.0]))
    with pytest.raises(pt.PartitionerError, match=r"iterator 1\.schedule"):
        pt.trace(model, (X,))
    assert next(model[1].schedule) == 1.0
    assert "next" not in globals()


def test_a_learning_rate_is_followed():
    model = nested(lambda self, x: self.a(x) * self.optimizer.param_groups[0]["lr"])
    model[1].optimizer = optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    head, tail = pt.split(model, (X,), at="0")
    for _ in range(4):
        assert_close(output := tail(*head(X)), model(X))
        output.sum().backward()
        optimizer.step()
        schedule.step()


def test_a_global_hook_is_refused_unless_it_is_a_librarys():
    from torch.utils.flop_counter import FlopCounterMode

    head, tail = pt.split(nested(lambda self, x: self.a(x)), (X,), at="0")
    with FlopCounterMode(display=False) as counter:
        tail(*head(X))
    assert counter.get_total_flops() == 3 * 2 * 4 * 6 * 6
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(pt.PartitionerError, match="global module hook"):
        head(X)


def test_the_name_of_a_type_follows_a_conversion():
    model = nested(lambda self, x: self.a(x + torch.ones(6).type(x.type())))
    head, tail = pt.split(model, (X,), at="0")
    model.bfloat16()
    assert_close(tail(*head(X.bfloat16())), model(X.bfloat16()))


def test_an_element_size_does_not_outlast_a_conversion():
    model = nested(lambda self, x: self.a(x) * x.element_size())
    head, tail = pt.split(model, (X,), at="0")
    model.double()
    with pytest.raises(pt.PartitionerError, match="Convert the model first"):
        tail(*head(X.double()))


@pytest.mark.parametrize("memory", [0.0, 0.9])
@pytest.mark.parametrize("clone", [tuple, copy.deepcopy])
@pytest.mark.parametrize("at", ["a", "sub"])
def test_halves_and_their_copies_keep_a_buffer_that_is_replaced(memory, clone, at):
    def forward(self, x):
        h = self.a(x)
        if self.training:
            mean = h.detach().mean(0)
            self.center = memory * self.center + mean if memory else mean
        return self.b(h - self.center)

    model = with_forward(forward)
    model.register_buffer("center", torch.zeros(6))
    reference = copy.deepcopy(model)
    head, tail = clone(pt.split(model, (X,), at=at))
    for k in range(3):
        assert_close(tail(*head(X + k)), reference(X + k))
    assert_close((tail.state_dict() | head.state_dict())["center"], reference.center)
    assert_close(tail.eval()(*head.eval()(X)), reference.eval()(X))


def test_the_refusal_to_train_parted_weights_names_them():
    model = nested(lambda self, x: self.a(x) * (2 if self.training else 1))
    model[2].weight = model[0].weight
    head, tail = pt.split(model, (X,), at="0")
    with pytest.raises(pt.PartitionerError, match=r"share the parameter 0\.weight"):
        tail.train()(*head.train()(X))


def test_a_carried_float_stays_off_mps():
    number = torch.tensor(0.1, dtype=torch.float64)
    assert device_for(number, "mps").type == "cpu"
    assert device_for(number, "cuda").type == "cuda"
    assert device_for(number.float(), "mps").type == "mps"


def test_draws_on_every_accelerator_are_seen_and_undone(monkeypatch):
    states = {key: torch.zeros(1, dtype=torch.uint8) for key in ("mps", 0, 1)}
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: states["mps"])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state: states.update(mps=state))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [states[0], states[1]])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda all: states.update(enumerate(all)))
    before = RandomState()
    for key in ("mps", 1):
        states[key] = states[key] + 1
        assert RandomState() != before
        before.restore()
        assert states[key] == 0
