"""Halves and served splits of random stateful models, against the whole model, call after call."""

import random
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import partitioner as pt
from tests import patterns
from tests.splitting import assert_same_training, over_wire

pytestmark = pytest.mark.filterwarnings("ignore:The cut after")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def loss(output):
    return output.sin().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def example():
    return torch.linspace(-2, 2, 24).view(4, 6).sin(), patterns.new_notes()


def stepping(model, forward):
    """A function that makes one call or, in training, takes one step."""
    optimizer = sgd(model.parameters())

    def call(*args):
        with torch.set_grad_enabled(model.training):
            output, finish = forward(*args)
        if not model.training:
            return output
        optimizer.zero_grad()
        (value := loss(output)).backward()
        finish()
        optimizer.step()
        return value.item()

    return call


@contextmanager
def in_halves(model, links, at, tmp_path):
    head, tail = pt.split(model, example(), at=at)

    def forward(*args):
        received = over_wire(sent := head(*args))

        def finish():
            pairs = [(s, r.grad) for s, r in zip(sent, received, strict=True) if r.grad is not None]
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))

        return tail(*received), finish

    yield stepping(model, forward), model.state_dict


@contextmanager
def served(model, links, at, tmp_path):
    options = {"loss": loss, "optimizer": sgd}
    own = patterns.build(links)
    with (
        pt.Server(own, example(), device="cpu", save_to=tmp_path, **options) as server,
        pt.connect(server.address, model, example(), at=at, **options) as remote,
    ):
        yield remote.step if model.training else remote, remote.state_dict
    assert_close(patterns.visible_state(own), patterns.visible_state(patterns.build(links)))


def check(seed, split, tmp_path):
    rng, links = random.Random(seed), patterns.random_links(seed)
    training = rng.random() < 0.5
    model, whole = (patterns.build(links).train(training) for _ in range(2))
    graph = pt.trace(model, example())
    assert len(graph.cut_points) > len(links), graph.notes
    at = rng.choice(["input", *(point.name for point in graph.cut_points)])
    plain = stepping(whole, lambda *args: (whole(*args), lambda: None))
    notes, expected_notes = patterns.new_notes(), patterns.new_notes()
    generator = torch.Generator().manual_seed(seed)
    with split(model, links, at, tmp_path) as (call, state_dict):
        for _ in range(6):
            x = torch.randn(rng.choice([4, 4, 5, 8]), 6, generator=generator)
            notes["sign"] = expected_notes["sign"] = torch.tensor([rng.choice([1.0, 1.0, -1.0])])
            assert_close(call(x, notes), plain(x, expected_notes), **CLOSE)
            assert_close(notes, expected_notes, **CLOSE)
            if rng.random() < 0.3:
                assert_close(patterns.visible_state(model), patterns.visible_state(whole), **CLOSE)
            name = rng.choice(links)[0]
            if (meddle := patterns.HABITS[name].meddle) and rng.random() < 0.4:
                meddle(model.home_of(name))
                meddle(whole.home_of(name))
        assert_same_training(state_dict(), whole.state_dict(), patterns.build(links).state_dict())
    assert_close(patterns.visible_state(model), patterns.visible_state(whole), **CLOSE)


@pytest.mark.parametrize("split", [in_halves, served])
@pytest.mark.parametrize("seed", range(40))
def test_a_random_model_is_the_same_split(seed, split, tmp_path):
    check(seed, split, tmp_path)
