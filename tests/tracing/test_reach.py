"""However a model's code gets at a value, the halves follow a change to it, and no other."""

import configparser
import contextlib
import contextvars
import os
import random
import sys
import threading
from random import uniform
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.tracing.recorder import search
from tests.tracing.awkward import with_forward

X = torch.linspace(-1, 1, 24).view(4, 6)
SETTINGS = SimpleNamespace(scale=1.0, on=False)
CONTEXT = {}


def around(middle, **extra):
    torch.manual_seed(0)
    return with_forward(lambda self, x: self.b(middle(self, self.a(x))), **extra).eval()


def assert_follows(model, change, at="a"):
    """The change must matter, or the test would prove nothing."""
    head, tail = pt.split(model, (X,), at=at)
    before = tail(*head(X))
    change()
    assert_close(after := tail(*head(X)), model(X))
    assert not torch.allclose(before, after)


@pytest.fixture
def traces(monkeypatch):
    """Gains an entry for each run of the model under the tracer."""
    runs, run_once = [], search.run_once
    monkeypatch.setattr(search, "run_once", lambda *a: runs.append(1) or run_once(*a))
    return runs


def test_a_global_that_only_the_parent_class_reads(monkeypatch):
    class Child(type(around(lambda self, y: y * SETTINGS.scale))):
        def forward(self, x):
            return self.c(super().forward(x))

    assert_follows(Child(), lambda: monkeypatch.setattr(SETTINGS, "scale", 2.0))


def test_a_global_that_is_handed_to_a_block(monkeypatch):
    block = with_forward(lambda self, y, settings: self.a(y) * settings.scale)
    model = around(lambda self, y: self.block(y, SETTINGS), block=block)
    assert_follows(model, lambda: monkeypatch.setattr(SETTINGS, "scale", 2.0))


def test_a_global_that_a_static_or_a_class_method_reads(monkeypatch):
    class Helpers:
        @staticmethod
        def scaled(y):
            return y * SETTINGS.scale

        @classmethod
        def shifted(cls, y):
            return y + SETTINGS.on

    model = around(lambda self, y: Helpers.shifted(Helpers.scaled(y)))
    assert_follows(model, lambda: monkeypatch.setattr(SETTINGS, "scale", 2.0))
    assert_follows(model, lambda: monkeypatch.setattr(SETTINGS, "on", True))


def test_an_attribute_of_the_class():
    model = around(lambda self, y: y * self.__class__.scale)
    type(model).scale = 1.0
    assert_follows(model, lambda: setattr(type(model), "scale", 2.0))


def test_an_entry_of_the_models_dict():
    model = around(lambda self, y: y * self.__dict__["scale"], scale=1.0)
    assert_follows(model, lambda: setattr(model, "scale", 2.0))


def imports_its_scale(self, y):
    from my_settings import SCALE

    return y * SCALE


@pytest.mark.parametrize("middle", [imports_its_scale, lambda self, y: y * self.settings.SCALE])
def test_a_python_module_of_settings(middle, monkeypatch):
    settings = ModuleType("my_settings")
    settings.SCALE = 1.0
    monkeypatch.setitem(sys.modules, "my_settings", settings)
    assert_follows(around(middle, settings=settings), lambda: setattr(settings, "SCALE", 2.0))


def test_an_attribute_of_a_function():
    def scaled(y):
        return y * scaled.scale

    scaled.scale = 1.0
    assert_follows(around(lambda self, y: scaled(y)), lambda: setattr(scaled, "scale", 2.0))


def test_attributes_of_a_parameter():
    model = around(lambda self, y: y * self.a.weight.scale * (1 + self.a.weight.requires_grad))
    model.a.weight.scale = 1.0
    assert_follows(model, lambda: setattr(model.a.weight, "scale", 2.0))
    assert_follows(model, lambda: model.a.requires_grad_(False))


def test_an_object_that_also_holds_a_lock():
    trainer = type("Trainer", (), {})()
    trainer.epoch, trainer.lock = 1, threading.Lock()
    model = around(lambda self, y: y * self.trainer.epoch, trainer=trainer)
    assert_follows(model, lambda: setattr(trainer, "epoch", 2))


def test_holders_that_hide_their_contents(monkeypatch):
    local, variable = threading.local(), contextvars.ContextVar("scale", default=1)
    local.scale = 1
    parser = configparser.ConfigParser()
    parser["model"] = {"scale": "1"}
    for middle, change in [
        (lambda self, y: y * local.scale, lambda: setattr(local, "scale", 2)),
        (lambda self, y: y * variable.get(), lambda: variable.set(2)),
        (
            lambda self, y: y * parser.getfloat("model", "scale"),
            lambda: parser.set("model", "scale", "2"),
        ),
        (
            lambda self, y: y * int(os.environ.get("MODEL_SCALE", 1)),
            lambda: monkeypatch.setenv("MODEL_SCALE", "2"),
        ),
    ]:
        assert_follows(around(middle), change)


def test_a_buffer_that_comes_changes_its_shape_and_goes():
    def middle(self, y):
        bank = getattr(self, "bank", None)
        return y if bank is None else y + bank.sum(0) / bank.shape[0]

    model = around(middle)
    assert_follows(model, lambda: model.register_buffer("bank", torch.ones(3, 6)))
    assert_follows(model, lambda: setattr(model, "bank", torch.full((5, 6), 2.0)))
    assert_follows(model, lambda: setattr(model.bank, "data", torch.ones(2, 6)))
    assert_follows(model, lambda: setattr(model, "bank", None))


def test_a_module_that_is_not_registered():
    teacher = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    model = around(lambda self, y: y + teacher(y))
    pt.trace(model, (X,))
    assert not teacher[1].running_mean.any()
    teacher.eval()
    assert_follows(model, lambda: setattr(teacher[0], "weight", nn.Parameter(torch.eye(6))))


def test_a_value_that_a_layer_begins_to_write_later():
    class Block(nn.Module):
        on, penalty = False, 0.0

        def forward(self, y):
            if self.on:
                self.penalty = y.pow(2).mean()
            return y

    reader = around(lambda self, y: self.block(y) + self.block.penalty, block=Block())
    model = nn.Sequential(nn.Tanh(), reader)
    assert_follows(model, lambda: setattr(reader.block, "on", True), at="0")


class Switched(nn.Module):
    def forward(self, y):
        return y * CONTEXT.get("scale", 1) * (1 + SETTINGS.on)


@contextlib.contextmanager
def switched_on():
    SETTINGS.on = True
    yield
    SETTINGS.on = False


def with_a_flag(self, y):
    with switched_on():
        return self.block(y)


def with_a_hook(self, y):
    with self.c.register_forward_hook(lambda module, args, result: result * 2):
        return self.c(y)


def with_a_tensor(self, y):
    CONTEXT["scale"] = y.sin()
    y = self.block(y)
    del CONTEXT["scale"]
    return y


def with_other_weights(self, y):
    return torch.func.functional_call(self.c, {"weight": self.c.weight * 2}, (y,))


def with_a_seed(self, y):
    torch.manual_seed(3)
    return y + torch.randn(6)


def with_a_forked_generator(self, y):
    with torch.random.fork_rng(devices=[]):
        noise = torch.randn(6)
    return y + noise + torch.randn(6)


@pytest.mark.parametrize(
    "middle",
    [
        with_a_flag,
        with_a_hook,
        with_a_tensor,
        with_other_weights,
        with_a_seed,
        with_a_forked_generator,
    ],
)
def test_what_a_call_sets_for_itself_holds_at_every_cut(middle):
    model = nn.Sequential(nn.Linear(6, 6), around(middle, block=Switched()), nn.Linear(6, 6))
    points = pt.trace(model, (X,)).cut_points
    assert len(points) >= 2
    for point in points:
        head, tail = pt.split(model, (X,), at=point.name)
        torch.manual_seed(1)
        expected = model(X)
        torch.manual_seed(1)
        assert_close(tail(*head(X)), expected)


def test_a_size_may_be_the_key_of_a_cache():
    def middle(self, y):
        if (rows := y.shape[0]) not in self.cache:
            self.cache[rows] = torch.arange(rows)[:, None]
        return y + self.cache[rows]

    head, tail = pt.split(around(middle, cache={}), (X,), at="a")
    whole = around(middle, cache={})
    for x in (X, X[:3], X):
        assert_close(tail(*head(x)), whole(x))


@pytest.mark.parametrize("example", [(X, X), (X, X + 1)])
def test_whether_two_arguments_are_one_tensor(example):
    model = with_forward(lambda self, q, k: self.b(self.a(q if q is k else q + k)))
    head, tail = pt.split(model, example, at="a")
    for args in ((X, X), (X, X + 1)):
        assert_close(tail(*head(*args)), model(*args))


def test_what_the_code_does_not_read_costs_no_trace(traces):
    trainer = SimpleNamespace(scale=2.0, step=0, losses=[])
    model = around(
        lambda self, y: y * (uniform(1, 2) if self.training else self.trainer.scale),
        trainer=trainer,
    )
    head, tail = pt.split(model, (X,), at="a")
    assert traces
    traces.clear()
    for trainer.step in range(3):
        trainer.losses.append(random.random())
        assert_close(tail(*head(X)), model(X))
    assert not traces


def test_values_that_change_at_every_step_soon_stop_costing_traces(traces):
    model = around(lambda self, y: y * self.mask * self.scale, mask=torch.ones(6), scale=1.0)
    head, tail = pt.split(model, (X,), at="a")
    for step in range(6):
        if step == 2:
            assert traces
            traces.clear()
        model.mask, model.scale = torch.rand(6), 1 / (step + 2)
        assert_close(tail(*head(X)), model(X))
    assert not traces


def test_a_second_trace_neither_fires_hooks_nor_draws_numbers():
    def middle(self, y):
        y = self.c(y)
        assert y.shape[0] < 100
        return y + torch.randn(y.shape, generator=self.own)

    model, whole = (around(middle, own=torch.Generator().manual_seed(1)) for _ in range(2))
    head, tail = pt.split(model, (X,), at="a")
    seen = []
    model.c.register_forward_hook(lambda module, args, result: seen.append(result))
    assert_close(tail(*head(X[:3])), whole(X[:3]))
    assert len(seen) == 1


def test_a_cache_may_have_been_filled_in_inference_mode():
    class Positions(nn.Module):
        cache = None

        def forward(self, y):
            if self.cache is None:
                self.cache = torch.arange(6.0)
            return y + self.cache

    model = around(lambda self, y: self.block(y), block=Positions())
    with torch.inference_mode():
        expected = model(X)
        head, tail = pt.split(model, (X,), at="a")
        assert_close(tail(*head(X)), expected)


def test_tracing_leaves_no_attribute_on_a_parameter():
    class Binary(nn.Linear):
        def forward(self, y):
            self.weight.original = self.weight.data.clone()
            return super().forward(y)

    model = nn.Sequential(Binary(6, 6), nn.ReLU())
    pt.trace(model, (X,))
    assert not hasattr(model[0].weight, "original")


def test_hooks_that_the_first_call_adds_are_added_once():
    def middle(self, y):
        if not self.has_hook:
            self.c.register_forward_hook(lambda module, args, result: result * 2)
            self.has_hook = True
        return self.c(y)

    model, whole = (nn.Sequential(nn.Tanh(), around(middle, has_hook=False)) for _ in range(2))
    head, tail = pt.split(model, (X,), at="0")
    for _ in range(2):
        assert_close(tail(*head(X)), whole(X))
    assert_close(model(X), whole(X))


def test_state_may_start_as_a_float_and_become_a_tensor():
    def middle(self, y):
        self.potential = self.potential / 2 + y
        return self.potential

    model, whole = (around(middle, potential=0.0) for _ in range(2))
    head, tail = pt.split(model, (X,), at="a")
    for _ in range(2):
        for _ in range(3):
            assert_close(tail(*head(X)), whole(X))
        model.potential = whole.potential = 0.0


def test_halves_work_inside_function_transforms():
    model = around(lambda self, y: y.tanh())
    head, tail = pt.split(model, (X,), at="a")
    assert_close(torch.func.jacrev(lambda x: tail(*head(x)))(X), torch.func.jacrev(model)(X))


def test_a_function_that_is_reloaded_in_place():
    def helper(y, scale=1.0):
        return y * scale

    model = around(lambda self, y: helper(y))
    assert_follows(model, lambda: setattr(helper, "__defaults__", (2.0,)))
    assert_follows(model, lambda: setattr(helper, "__code__", (lambda y, s: y + s).__code__))


def test_a_patch_of_torch_and_its_removal(monkeypatch):
    model = around(lambda self, y: torch.sin(nn.functional.gelu(y)))
    assert_follows(model, lambda: monkeypatch.setattr(torch, "sin", torch.cos))
    assert_follows(model, lambda: monkeypatch.setattr(nn.functional, "gelu", lambda y: y * 2))
    assert_follows(model, monkeypatch.undo)


def test_an_attribute_that_the_models_dict_did_not_have():
    model = around(lambda self, y: y * vars(self).get("gain", 1))
    assert_follows(model, lambda: setattr(model, "gain", 2))


def test_a_buffer_that_a_call_registers_stays_out_of_the_state_dict():
    def middle(self, y):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.arange(6.0), persistent=False)
        return y + self.table

    model = around(middle)
    keys = set(model.state_dict())
    head, tail = pt.split(model, (X,), at="a")
    for _ in range(2):
        assert_close(tail(*head(X)), around(middle)(X))
        assert set(model.state_dict()) == keys
        assert {*head.state_dict(), *tail.state_dict()} <= keys


def test_an_inputs_dtype_that_differs_from_the_models():
    model = with_forward(lambda self, x: self.b(self.a(x.float())).to(x.dtype)).eval()
    head, tail = pt.split(model, (X,), at="a")
    for dtype in (torch.float64, torch.float16, torch.float32):
        assert_close(tail(*head(X.to(dtype))), model(X.to(dtype)))


@pytest.mark.parametrize("sizes", [(1, 3, 2), (3, 1, 2)])
def test_a_tail_that_squeezes_follows_a_batch_of_one_both_ways(sizes):
    model = around(lambda self, y: y.squeeze() * y.squeeze().shape[0])
    head, tail = pt.split(model, (X[: sizes[0]],), at="a")
    for size in sizes:
        assert_close(tail(*head(X[:size])), model(X[:size]))


def test_whether_a_tensor_requires_a_gradient():
    model = around(lambda self, y: y * 2 if y.requires_grad else y)
    head, tail = pt.split(model, (X,), at="a")
    for is_trained, is_tracked in [(True, False), (False, False), (False, True)]:
        model.a.requires_grad_(is_trained)
        x = X.clone().requires_grad_(is_tracked)
        assert_close(tail(*head(x)), model(x))


def test_a_penalty_on_the_trained_weights_is_there_without_gradients_too():
    model = around(lambda self, y: y + sum(p.norm() for p in self.parameters() if p.requires_grad))
    head, tail = pt.split(model, (X,), at="a")
    with torch.no_grad():
        assert_close(tail(*head(X)), model(X))


def test_an_attribute_of_an_input_that_the_model_reads_is_refused():
    model = with_forward(lambda self, x: self.b(self.a(x) * getattr(x, "gain", 1))).eval()
    head, tail = pt.split(model, (X,), at="a")
    x = X.clone()
    x.source = "camera"
    assert_close(tail(*head(x)), model(x))
    x.gain = 2
    with pytest.raises(pt.PartitionerError, match="x has the attribute gain"):
        head(x)
