"""What the benchmarks share: timing, halves run by hand, and the public data."""

import statistics
import time
import warnings
from pathlib import Path

DATA = Path(__file__).parents[3] / "shared" / "data"
OUTPUT = Path(__file__).parents[2] / "benchmark-output"
WORKLOADS = [
    *("alexnet", "residual-learning", "siamese", "mlp-resnet", "preact-resnet56"),
    *("preact-resnet56-masked", "preact-resnet56-multiply"),
]
MODES = ["inference", "training"]


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_s(action, runs=5, warmup=2):
    return statistics.median([seconds(action) for _ in range(warmup + runs)][warmup:])


def in_turns(actions, rounds):
    """The median time of each action. They take turns, so that noise falls on all alike."""
    times_s = [[seconds(action) for action in actions] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times_s, strict=True)]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def evenly(items, count):
    """At most `count` of `items`, evenly spaced, and never the last."""
    positions = {(2 * k + 1) * (len(items) - 1) // (2 * count) for k in range(count)}
    return [items[position] for position in sorted(positions)]


def stepper(module, inputs, training, finish):
    """One step of `module` as a user would write it. `finish` runs backward from its output."""
    import torch

    parameters = list(module.parameters())
    optimizer = parameters and torch.optim.SGD(parameters, lr=0.0, momentum=0.9)

    def step():
        with torch.set_grad_enabled(training):
            output = module(*inputs)
        if training:
            finish(output)
            del output
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
            for tensor in inputs:
                tensor.grad = None

    return step


def whole_step(work, training):
    work.model.train(training)
    return stepper(work.model, work.args, training, lambda y: work.loss(y, work.labels).backward())


def half_steps(work, at, training):
    """A step of the head alone, and one of the tail alone."""
    import torch

    import partitioner as pt

    work.model.train(training)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        head, tail = pt.split(work.model, work.args, at=at)
    with torch.set_grad_enabled(training):
        crossing = [t.detach().requires_grad_(t.requires_grad) for t in head(*work.args)]
    gradients = [torch.randn_like(t) / t.numel() for t in crossing if t.requires_grad]

    def from_crossing(output):
        torch.autograd.backward([t for t in output if t.requires_grad], gradients)

    return (
        stepper(head, work.args, training, from_crossing),
        stepper(tail, crossing, training, lambda y: work.loss(y, work.labels).backward()),
    )
