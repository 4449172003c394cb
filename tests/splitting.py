"""The one check that every split must pass: it is the unsplit model, also over a wire."""

import copy
import math
import warnings
from collections import defaultdict

import torch
from torch.testing import assert_close

import partitioner as pt
from partitioner.introspection.templates import map_leaves, tensors_in

# A sum of 10,000 terms gathers about 100 roundings, since they grow as a square root.
ROUNDING_OF_A_SUM = 100 * torch.finfo(torch.float32).eps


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


def magnitude(tensor):
    """The largest size of a finite floating-point value."""
    if not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    return tensor.detach().to_dense().nan_to_num(0.0, 0.0, 0.0).abs().max().item()


def assert_each_close(found, expected, tolerance, floors=None, largest_scale=math.inf):
    """Each named tensor is held to its own magnitude, or to its floor if that is more."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        scale = min(magnitude(tensor), largest_scale)
        atol = max(tolerance * scale, (floors or {}).get(name, 0.0))
        limits = {"rtol": 10 * tolerance, "atol": atol} if tensor.is_floating_point() else {}
        assert_close({name: found[name]}, {name: tensor}, **limits)


def rounding_floors(gradients):
    """How large each gradient may be that is zero but for rounding.

    The gradient of a bias before a batch norm is a sum whose terms cancel, so its own size says
    nothing of its rounding. The gradient of that layer's weight sums the same terms, each times an
    input. They do not cancel there, so it shows how large they are.
    """
    layers = defaultdict(dict)
    for name, gradient in gradients.items():
        layers[name.rpartition(".")[0]][name] = magnitude(gradient)
    floors = {}
    for layer in layers.values():
        rounding = ROUNDING_OF_A_SUM * max(layer.values())
        # Each run has its own rounding, so the two can differ by twice as much.
        floors |= {name: 2 * rounding for name, size in layer.items() if size < rounding}
    return floors


def assert_same_training(found, expected, start, tolerance=1e-4):
    """Two `state_dict`s have moved alike from `start`.

    A weight is far larger than its updates, so a tolerance on weights would hide a wrong gradient.
    """
    assert found.keys() == expected.keys()
    weights = [
        name
        for name, tensor in expected.items()
        if tensor.is_floating_point() and tensor.shape == start[name].shape
    ]
    expected_moves = {name: expected[name] - start[name] for name in weights}
    found_moves = {name: found[name] - start[name] for name in weights}
    floors = rounding_floors({n: t for n, t in expected_moves.items() if "running_" not in n})
    for name in weights:
        # An update is rounded to the weight's last place, and may fall either way.
        last_places = 4 * torch.finfo(expected[name].dtype).eps * magnitude(expected[name])
        floors[name] = max(floors.get(name, 0.0), last_places)
    assert_each_close(found | found_moves, expected | expected_moves, tolerance, floors)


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
        outputs = {f"output {k}": t.detach() for k, t in enumerate(tensors_in(output))}
        results.append((type(output), outputs | buffers, gradients))
    (kind, values, gradients), (found_kind, found_values, found_gradients) = results
    assert found_kind is kind
    # An output may hold a mask's huge fill value, which says nothing of its other values.
    assert_each_close(found_values, values, tolerance, largest_scale=1.0)
    assert_each_close(found_gradients, gradients, tolerance, rounding_floors(gradients))


def split_quietly(model, args, kwargs=None, *, at):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cut after")
        halves = pt.split(model, args, kwargs, at=at)
    assert {key for half in halves for key in half.state_dict()} == set(model.state_dict())
    return halves
