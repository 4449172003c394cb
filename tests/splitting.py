"""The one check that every split must pass: it is the unsplit model, also over a wire."""

import copy
import warnings

import torch
from torch.testing import assert_close

import partitioner as pt
from partitioner.introspection.templates import map_leaves, tensors_in


def over_wire(tensors):
    return [
        t.detach().clone(memory_format=torch.contiguous_format).requires_grad_(t.requires_grad)
        for t in tensors
    ]


def fresh(value):
    return map_leaves(value, lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf)


def backward(output):
    tensors = {id(t): t for t in tensors_in(output) if t.requires_grad}.values()
    if tensors:
        sum(t.float().sin().mean() for t in tensors).backward()


def run_split(halves, args, kwargs):
    """Forward and backward, with a copy in each direction at each boundary."""
    hops, result = [], halves[0](*args, **kwargs)
    for half in halves[1:]:
        assert isinstance(result, tuple) and all(map(torch.is_tensor, result))
        hops.append((result, over_wire(result)))
        result = half(*hops[-1][1])
    backward(result)
    for sent, received in reversed(hops):
        pairs = [(s, r.grad) for s, r in zip(sent, received, strict=True) if r.grad is not None]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
    return result


def assert_same_step(model, halves, args, kwargs=None, tolerance=1e-5):
    """`halves` share `model`'s weights, so one set of gradients and buffers is compared."""
    results, start = [], copy.deepcopy(dict(model.named_buffers()))
    for run in (lambda a, k: model(*a, **k), lambda a, k: run_split(halves, a, k)):
        model.zero_grad()
        for name, buffer in model.named_buffers():
            buffer.data.copy_(start[name])
        torch.manual_seed(0)
        output = run(*fresh((args, kwargs or {})))
        if not results:
            backward(output)
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        buffers = copy.deepcopy(dict(model.named_buffers()))
        results.append((type(output), [t.detach() for t in tensors_in(output)], gradients, buffers))
    (kind, *expected), (own_kind, *found) = results
    assert own_kind is kind
    largest = max([1.0, *(float(g.abs().max()) for g in expected[1].values())])
    assert_close(found, expected, rtol=10 * tolerance, atol=tolerance * largest)


def split_quietly(model, args, kwargs=None, *, at):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cut after")
        halves = pt.split(model, args, kwargs, at=at)
    assert {key for half in halves for key in half.state_dict()} == set(model.state_dict())
    return halves
