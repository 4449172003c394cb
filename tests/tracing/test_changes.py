"""Models with state outside their weights, and models that change after they were split."""

import copy
import random
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from tests.splitting import assert_same_step
from tests.tracing.awkward import MODELS, Reverse, with_forward

X = torch.linspace(-1, 1, 24).view(4, 6)


def count_in_dict(self, y):
    self.state["n"] += 1
    return y * self.state["n"]


def count_in_namespace(self, y):
    self.state.n += 1
    return y * self.state.n


def running_mean(self, y):
    self.state.append(y.detach())
    return y - torch.stack(list(self.state)).sum(0)


@pytest.mark.parametrize(
    ("use", "state"),
    [
        (count_in_dict, {"n": 0}),
        (count_in_namespace, SimpleNamespace(n=0)),
        (running_mean, []),
        (running_mean, deque(maxlen=2)),
        (lambda self, y: y * self.state.random(), random.Random(0)),
        (lambda self, y: y * self.state.random(), np.random.default_rng(0)),
        (lambda self, y: y * torch.rand(6, generator=self.state), None),
    ],
)
def test_python_state_is_neither_frozen_nor_disturbed(use, state):
    def build():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(0) if state is None else copy.deepcopy(state)
        return with_forward(lambda self, x: self.b(use(self, self.a(x))), state=own)

    model, reference = build(), build()
    head, tail = pt.split(model, (X,), at=pt.trace(model, (X,)).nodes[0].name)
    for _ in range(3):
        assert_close(tail(*head(X)), reference(X))


def test_a_buffer_that_the_model_assigns_is_updated():
    def forward(self, x):
        self.mean = x.mean(0)
        return self.a(x)

    model = with_forward(forward)
    model.register_buffer("mean", torch.zeros(6))
    head, tail = pt.split(model, (X,), at="input")
    tail(*head(X))
    assert_close(model.mean, X.mean(0))


def test_a_write_that_the_tracer_cannot_see_keeps_its_module_whole():
    def forward(self, x):
        y = self.a(x)
        with torch._C.DisableTorchFunction():
            y.mul_(2)
        return self.b(y)

    model = nn.Sequential(with_forward(forward), nn.Linear(6, 6))
    assert "written out of the tracer's sight" in pt.trace(model, (X,)).notes[0]


def test_layer_drop_stays_whole():
    model = with_forward(lambda self, x: self.b(self.a(x) if torch.rand(1) < 0.5 else x))
    assert "stays whole" in pt.trace(model, (X,)).notes[0]


def test_halves_keep_the_models_own_train():
    def train(self, mode=True):
        nn.Module.train(self, mode)
        self.norm.eval()
        return self

    model = MODELS["in_place"]()
    type(model).train = train
    head, _ = pt.split(model.eval(), (X,), at="norm")
    assert head.train().a.training and not model.norm.training


def test_halves_follow_the_model_back_into_its_old_mode():
    model = MODELS["reads_its_mode"]()
    halves = [half.eval() for half in pt.split(model, (X,), at="dropout")]
    assert_same_step(model.train(), halves, (X,))


def test_halves_follow_the_buffers_of_a_converted_model():
    model = with_forward(lambda self, x: self.b(self.a(x) + self.shift))
    model.register_buffer("shift", torch.zeros(6))
    halves = pt.split(model, (X,), at="a")
    model.double().shift += 1
    assert_same_step(model, halves, (X.double(),))


def test_code_that_asks_about_gradients_gets_each_answer():
    model = with_forward(
        lambda self, x: self.c(self.a(x) if torch.is_grad_enabled() else self.b(x))
    )
    head, tail = pt.split(model, (X,), at="a")
    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            assert_close(tail(*head(X)), model(X))


def guarded(self, x):
    y = self.a(x)
    if y.requires_grad:
        y.register_hook(torch.neg)
    y = self.block(Reverse.apply(y, self.strength))
    return y.masked_fill(x > 0, torch.finfo(y.dtype).min)


def split_guarded():
    model = with_forward(guarded, strength=0.0, block=nn.Sequential(nn.Linear(6, 6)))
    model.a.requires_grad_(False)
    halves = pt.split(model, (X,), at="a")
    assert_same_step(model, halves, (X,))
    return model, halves


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "strength", 1.0),
        lambda m: m.block.register_forward_hook(lambda module, args, output: 2 * output),
        lambda m: m.a.requires_grad_(),
    ],
)
def test_a_change_that_the_steps_would_miss_is_followed(change):
    model, halves = split_guarded()
    change(model)
    assert_same_step(model, halves, (X,))


@pytest.mark.parametrize(
    ("change", "x", "cause"),
    [
        (lambda m: m.double(), X.double(), "Convert the model first"),
        (lambda m: None, X.byte(), "x of torch.float32, and this call gives torch.uint8"),
        (lambda m: setattr(m, "a", nn.Linear(6, 6)), X, "a was replaced. Split it again"),
        (lambda m: m.block.append(nn.Tanh()), X, "block.1 was changed"),
    ],
)
def test_a_change_that_cannot_be_followed_is_refused(change, x, cause):
    model, (head, tail) = split_guarded()
    change(model)
    with pytest.raises(pt.PartitionerError, match=cause):
        tail(*head(x))


SCALE = 2.0
TABLE = {"shift": 1.0}
LOSSES = []


def scaled(h):
    return h * SCALE


class Configured(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)
        self.config = SimpleNamespace(inner=SimpleNamespace(flip=False), factors=[1.0])
        self.options, self.plain, self.array = {"bias": 0.0}, torch.ones(6), np.ones(6, "float32")

    def forward(self, x):
        h = scaled(self.a(x)) + TABLE["shift"] + self.options["bias"] + self.plain
        h = h.flip(1) if self.config.inner.flip else h
        h = h * self.config.factors[-1] * getattr(self, "extra", 1) * float(self.array[0])
        return self.b(h**self.power)


@pytest.mark.parametrize(
    "change",
    [
        lambda m, patch: setattr(m.config.inner, "flip", True),
        lambda m, patch: m.config.factors.append(3.0),
        lambda m, patch: m.options.update(bias=1.0),
        lambda m, patch: setattr(m, "plain", torch.zeros(6)),
        lambda m, patch: m.plain.mul_(3),
        lambda m, patch: m.array.fill(2),
        lambda m, patch: setattr(m, "extra", 2),
        lambda m, patch: setattr(m, "power", 2),
        lambda m, patch: patch.setattr(Configured, "power", 2),
        lambda m, patch: patch.setattr(Configured, "forward", lambda s, x: s.b(-s.a(x))),
        lambda m, patch: patch.setitem(globals(), "SCALE", 5.0),
        lambda m, patch: patch.setitem(globals(), "scaled", torch.sin),
        lambda m, patch: patch.setitem(TABLE, "shift", 5.0),
        lambda m, patch: m.load_state_dict(Configured().state_dict(), assign=True),
    ],
)
@pytest.mark.parametrize("at", ["input", "a", "pow"])
def test_halves_follow_whatever_the_model_reads(change, at, monkeypatch):
    model = Configured()
    halves, before = pt.split(model, (X,), at=at), model(X)
    change(model, monkeypatch)
    assert not torch.allclose(model(X), before)
    assert_same_step(model, halves, (X,))


def test_a_replaced_parameter_of_the_model_itself_is_refused():
    model = MODELS["uses_sizes"]()
    head, tail = pt.split(model, (X,), at="a")
    model.load_state_dict(MODELS["uses_sizes"]().state_dict(), assign=True)
    with pytest.raises(pt.PartitionerError, match="token was replaced"):
        tail(*head(X))


def test_a_change_between_the_halves_is_refused():
    head, tail = pt.split(model := Configured(), (X,), at="a")
    crossing = head(X)
    model.options["bias"] = 1.0
    with pytest.raises(pt.PartitionerError, match=r"options\.bias was 0\.0, and now is 1\.0"):
        tail(*crossing)


@pytest.mark.parametrize("inside", [True, False])
def test_a_loss_that_is_appended_to_a_global_list_is_there_once_for_each_call(inside):
    def forward(self, x):
        LOSSES.append((h := self.a(x)).square().mean())
        return self.b(h)

    LOSSES.clear()
    model = nn.Sequential(with_forward(forward), nn.Tanh()) if inside else with_forward(forward)
    head, tail = pt.split(model, (X,), at="input")
    pt.profile(model, X, device="cpu", repeats=1, warmup=0)
    assert LOSSES == []
    tail(*head(X)), model(X), tail(*head(X))
    assert_close(LOSSES, [LOSSES[1]] * 3)
    assert all(loss.requires_grad for loss in LOSSES)


def test_an_autocast_around_the_halves_reaches_tensors_that_copy_a_dtype():
    model = with_forward(lambda self, x: (h := self.a(x)) + torch.ones(6, dtype=h.dtype))
    head, tail = pt.split(model, (X,), at="a")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(tail(*head(X)), model(X))
    assert_close(tail(*head(X)), model(X))


def test_a_package_whose_name_starts_with_torch_is_the_models_own_code():
    source = "def forward(self, x):\n return self.c(self.a(x) if torch.is_grad_enabled() else x)"
    names = {"torch": torch}
    exec(compile(source, f"{Path(torch.__file__).parent}audio/model.py", "exec"), names)
    head, tail = pt.split(model := with_forward(names["forward"]), (X,), at="a")
    with torch.no_grad():
        assert_close(tail(*head(X)), model(X))
