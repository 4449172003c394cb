"""Halves on a GPU, and on both sides of one, against the unsplit model."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.gpu.models import HABITS, awkward, build, node_names
from tests.splitting import assert_same_step, backward, fresh, split_quietly, tensors_in
from tests.tracing.awkward import MODELS, with_forward


def batch(size=4):
    return (torch.randn(size, 6, device="cuda"),)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_every_cut_of_an_awkward_model(name, training):
    model = awkward(name, training=training).cuda()
    for at in ["input", *node_names(model, batch())]:
        halves = split_quietly(model.train(training), batch(), at=at)
        assert_same_step(model, halves, batch(7))


@pytest.mark.parametrize("name", HABITS)
def test_every_cut_of_a_gpu_habit(name):
    work = build(name, "cuda")
    for at in ["input", *node_names(work.model, work.args)]:
        assert_same_step(work.model, split_quietly(work.model, work.args, at=at), work.args)


@pytest.mark.parametrize("name", [name for name in HABITS if name != "positions"])
def test_halves_that_were_split_on_the_cpu_move_to_the_gpu(name):
    """A trace on the CPU cannot tell which of the devices that `positions` reads should follow."""
    example = build(name)
    whole = build(name, "cuda")
    expected = whole.model(*whole.args)
    for at in ["input", *node_names(example.model, example.args)]:
        head, tail = split_quietly(build(name).model, example.args, at=at)
        assert_close(tail.cuda()(*head.cuda()(*whole.args)), expected)


@pytest.mark.parametrize("traced_on", ["cpu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_a_head_on_the_cpu_and_a_tail_on_the_gpu(name, traced_on):
    """In eval mode, because the two devices draw other random numbers."""
    model = awkward(name, training=False)
    x = torch.randn(4, 6)
    whole = copy.deepcopy(model)
    backward(expected := whole(x.clone()))
    example = (x.to(traced_on),)
    # A tail that writes to the caller's argument cannot be copied apart from its head.
    first = [] if name == "overwrites_its_input" else ["input"]
    for at in [*first, *node_names(model.to(traced_on), example)]:
        halves = split_quietly(copy.deepcopy(model), example, at=at)
        # Weights that both halves use need a copy on each side.
        head = copy.deepcopy(halves[0]).cpu()
        tail = copy.deepcopy(halves[1]).cuda()
        found = tail(*(tensor.cuda() for tensor in head(x.clone())))
        backward(found)
        close = {"rtol": 2e-2, "atol": 2e-2} if "autocast" in name else {"rtol": 1e-4, "atol": 1e-5}
        assert_close(tensors_in(found), tensors_in(expected), check_device=False, **close)
        assert_close(gradients(head, tail), gradients(whole), **close)


@pytest.mark.parametrize("name", HABITS)
def test_a_tail_on_the_gpu_takes_lengths_that_were_moved_there_with_all_else(name):
    example = build(name, "cuda")
    whole = build(name)
    expected = whole.model(*whole.args)
    for at in node_names(example.model, example.args):
        head, tail = split_quietly(build(name, "cuda").model, example.args, at=at)
        found = tail(*(tensor.cuda() for tensor in head.cpu()(*whole.args)))
        assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-5)


def gradients(*modules):
    """By name, on the CPU, and added up over the modules."""
    total = {}
    for module in modules:
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                total[name] = total.get(name, 0) + parameter.grad.cpu()
    return total


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_models_own_autocast(dtype):
    def forward(self, x):
        with torch.autocast("cuda", dtype):
            y = self.norm(self.b(self.a(x)).relu())
            with torch.autocast("cuda", enabled=False):
                y = self.c(y.float())
            return y @ y.T

    model = with_forward(forward, norm=nn.LayerNorm(6)).cuda()
    for at in node_names(model, batch()):
        assert_same_step(model, split_quietly(model, batch(), at=at), batch(5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["in_place", "skips", "transformer", "recurrent_attention"])
def test_an_autocast_around_the_halves(name, dtype):
    model = MODELS[name]().eval().cuda()
    args = batch()
    for at in node_names(model, args):
        head, tail = split_quietly(model, args, at=at)
        with torch.autocast("cuda", dtype):
            assert_close(tail(*head(*fresh(args))), model(*fresh(args)))
