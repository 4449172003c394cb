"""Comparing what a client and a server compute, which catches what they do not declare.

Both run the server's stage on the same tensors, those of the client's example, and a few values of
every node's results are compared. Unlike processors round differently, and a deep model magnifies
that. So a node is blamed only where the difference jumps.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from partitioner.core.graph import LOSS
from partitioner.execution import Runner, Shapes, Tensors, Undo
from partitioner.introspection.places import Roots
from partitioner.introspection.sandbox import RandomState
from partitioner.runtime.agreement import refuse
from partitioner.runtime.division import Division
from partitioner.runtime.predictable import Predictable
from partitioner.runtime.protocol import Sampled
from partitioner.tracing import Program

# Some values of each tensor, by its index in the graph.
Samples = dict[int, list[float]]
_SAMPLE_SIZE = 48
# The relative differences that rounding explains: on like machines, and on unlike ones, whose GPUs
# may keep only 10 bits. One node may magnify the worst difference before it `_GROWTH` times.
_LIKE = 1e-3
_UNLIKE = 2e-2
_GROWTH = 30
_HALF_PRECISION = 5e-2


@contextmanager
def trial(runner: Runner, owner: nn.Module, roots: Roots) -> Iterator[None]:
    """A block in which a stage runs predictably, and leaves no trace."""
    undo = Undo(runner, owner, roots)
    try:
        with torch.no_grad(), Predictable():
            yield
    finally:
        undo.restore()


def sample_stage(
    division: Division, owner: nn.Module, roots: Roots, inputs: Tensors, shapes: Shapes
) -> tuple[Sampled, set[int]]:
    """Samples of what the server's stage reads and makes, and its nodes that drew at random."""
    program = division.program
    samples = {int(name): _sample(inputs[slot]) for name, slot in division.up.items()}
    own_generators = {s for r in division.residents if r.is_generator for s in r.actions}
    drew = {n for n in division.remote.nodes if own_generators & set(program.units[n].actions)}
    generators = [RandomState()]
    loss_node = program.graph.index[LOSS] if division.loss_is_remote else None
    at_the_loss: Tensors = {}

    def after_node(node: int, _: list[int], live: Tensors) -> None:
        if node == loss_node:
            at_the_loss.update(live)
        samples.update((t, _sample(live[program.slots[t]])) for t in program.graph.products[node])
        generators.append(RandomState())
        if generators.pop(0) != generators[0]:
            drew.add(node)

    division.set_flags(owner)
    shapes = dict(shapes)
    with trial(division.remote, owner, roots):
        division.remote.run(owner, inputs, shapes, after_node, roots=roots)
    if loss_node is None:
        return Sampled(samples, {}, {}), drew
    gradients = _sample_gradients(program, loss_node, owner, roots, at_the_loss, shapes)
    return Sampled(samples, gradients, division.remote_actions[-1].code), drew


def _sample_gradients(
    program: Program, node: int, owner: nn.Module, roots: Roots, live: Tensors, shapes: Shapes
) -> Samples:
    """Of the loss. An untrained model's scores are so even that many losses give one value."""
    runner = Runner(program, [node])
    read = [t for t in program.graph.nodes[node].inputs if program.graph.tensors[t].needs_gradient]
    leaves = {program.slots[t]: live[program.slots[t]].detach().requires_grad_() for t in read}
    with trial(runner, owner, roots), torch.enable_grad():
        (loss,) = runner.run(owner, live | leaves, shapes, roots=roots).values()
        found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True) if read else ()
    return {t: _sample(own) for t, own in zip(read, found, strict=True) if own is not None}


def _sample(tensor: torch.Tensor) -> list[float]:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    count = len(flat)
    # Multiples of the golden ratio spread evenly, and follow no axis of the tensor.
    spread = (np.arange(_SAMPLE_SIZE) * 0.6180339887498949 % 1 * count).astype(np.int64)
    chosen = flat if count <= _SAMPLE_SIZE else flat[torch.from_numpy(spread).to(flat.device)]
    values: list[float] = chosen.cpu().double().nan_to_num(0.0, 0.0, 0.0).tolist()
    return values


def check_samples(
    division: Division, client: Sampled, server: Sampled, drew: set[int], *, like: bool
) -> None:
    """Raise with the first node whose results differ. `like` machines have no excuse."""
    graph = division.program.graph
    judge = _Judge(like=like)
    by_chance: set[int] = set()
    for node in division.remote.nodes:
        name = graph.nodes[node].name
        inputs = graph.nodes[node].inputs
        if node in drew or not by_chance.isdisjoint(graph.predecessors[node]):
            by_chance.add(node)
            if name == LOSS:
                _check_code_of_loss(client.loss_code, server.loss_code)
            continue
        # What is nearly zero next to its operands is mostly rounding.
        floor = 0.01 * max((_size(client.samples[tensor]) for tensor in inputs), default=0.0)
        for tensor in graph.products[node]:
            own = client.samples[tensor]
            theirs = server.samples.get(tensor, [])
            if len(own) != len(theirs):
                if not like:
                    return  # Rounding may have changed how many boxes a detector keeps.
                refuse(f"the size of {name}, on a test input", len(own), len(theirs))
            what = "the loss" if name == LOSS else f"the result of {name}"
            judge.compare(what, own, theirs, graph.tensors[tensor].dtype, floor)
        for tensor, own in client.gradients.items() if name == LOSS else ():
            theirs = server.gradients.get(tensor, [0.0] * len(own))
            judge.compare("the loss's gradient", own, theirs, graph.tensors[tensor].dtype)


class _Judge:
    """Compares samples in the order in which they were made, and remembers the worst gap."""

    def __init__(self, *, like: bool) -> None:
        self._like = like
        self._worst = 0.0

    def compare(
        self, what: str, own: list[float], theirs: list[float], dtype: str | None, floor: float = 0
    ) -> None:
        """Raise if they differ by more than rounding. A size below `floor` counts as that."""
        if not own:
            return
        gaps = np.abs(np.subtract(own, theirs)) / (max(_size(own), floor) or 1.0)
        # On unlike machines a few values may fall on the other side of a threshold.
        gap = float(np.quantile(gaps, 1.0 if self._like else 0.75))
        allowed = _LIKE if self._like else _UNLIKE
        if dtype in ("float16", "bfloat16"):
            allowed = _HALF_PRECISION
        if gap > allowed + _GROWTH * self._worst:
            k = int(gaps.argmax())
            refuse(f"{what}, on a test input", f"{own[k]:.4g}", f"{theirs[k]:.4g}")
        self._worst = max(self._worst, gap)


def _check_code_of_loss(client: dict[str, str], server: dict[str, str]) -> None:
    """Where chance hides what the loss computes, it must at least be written alike."""
    for key, digest in client.items():
        if server.get(key, digest) != digest:
            refuse(f"the loss's {key}", digest, server[key])


def _size(values: list[float]) -> float:
    """The root mean square, which a mask's huge values must not overflow."""
    return float(np.sqrt(np.mean(np.clip(values, -1e150, 1e150) ** 2))) if values else 0.0
