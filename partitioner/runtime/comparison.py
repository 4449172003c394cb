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
from partitioner.runtime.agreement import refuse
from partitioner.runtime.division import Division
from partitioner.runtime.predictable import Predictable
from partitioner.runtime.protocol import Sampled
from partitioner.tracing.places import Roots
from partitioner.tracing.sandbox import RandomState
from partitioner.tracing.stages import Runner, Shapes, Tensors
from partitioner.tracing.undo import Undo

# Some values of each tensor, by its index in the graph.
Samples = dict[int, list[float]]
_SAMPLE_SIZE = 48
# The relative differences that rounding explains: on like machines, and on unlike ones, whose GPUs
# may keep only 10 bits. One node may magnify the worst difference before it `_GROWTH` times.
_LIKE, _UNLIKE, _GROWTH = 1e-3, 2e-2, 30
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
) -> tuple[Samples, set[int]]:
    """Samples of what the server's stage reads and makes, and its nodes that drew at random."""
    program = division.program
    samples = {int(name): _sample(inputs[slot]) for name, slot in division.up.items()}
    own_generators = {s for r in division.residents if r.is_generator for s in r.steps}
    drew = {n for n in division.remote.nodes if own_generators & set(program.units[n].steps)}
    generators = [RandomState()]

    def after_node(node: int, _: list[int], live: Tensors) -> None:
        samples.update((t, _sample(live[program.slots[t]])) for t in program.graph.products[node])
        generators.append(RandomState())
        if generators.pop(0) != generators[0]:
            drew.add(node)

    division.set_flags(owner)
    with trial(division.remote, owner, roots):
        division.remote.run(owner, inputs, dict(shapes), after_node, roots=roots)
    return samples, drew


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
    division: Division, client: Samples, server: Sampled, drew: set[int], *, like: bool
) -> None:
    """Raise with the first node whose results differ. `like` machines have no excuse."""
    graph, worst = division.program.graph, 0.0
    by_chance: set[int] = set()
    for node in division.remote.nodes:
        described = graph.nodes[node]
        if node in drew or not by_chance.isdisjoint(graph.predecessors[node]):
            by_chance.add(node)
            if described.name == LOSS:
                _check_code_of_loss(division, server.loss_code)
            continue
        # What is nearly zero next to its operands is mostly rounding.
        floor = 0.01 * max((_size(client[tensor]) for tensor in described.inputs), default=0.0)
        for tensor in graph.products[node]:
            own, theirs = np.array(client[tensor]), np.array(server.samples.get(tensor, []))
            if own.shape != theirs.shape:
                if not like:
                    return  # Rounding may have changed how many boxes a detector keeps.
                refuse(f"the size of {described.name}, on a test input", len(own), len(theirs))
            gaps = np.abs(own - theirs) / (max(_size(client[tensor]), floor) or 1.0)
            # On unlike machines a few values may fall on the other side of a threshold.
            gap = float(np.quantile(gaps, 1.0 if like else 0.75)) if len(gaps) else 0.0
            allowed = _LIKE if like else _UNLIKE
            if graph.tensors[tensor].dtype in ("float16", "bfloat16"):
                allowed = _HALF_PRECISION
            if gap > allowed + _GROWTH * worst:
                what = "the loss" if described.name == LOSS else f"the result of {described.name}"
                k = int(gaps.argmax())
                refuse(f"{what}, on a test input", f"{own[k]:.4g}", f"{theirs[k]:.4g}")
            worst = max(worst, gap)


def loss_code(division: Division) -> dict[str, str]:
    """The digests of the loss's code, if the server runs one."""
    return division.remote_steps[-1].code if division.loss_is_remote else {}


def _check_code_of_loss(division: Division, server: dict[str, str]) -> None:
    """Where chance hides what the loss computes, it must at least be written alike."""
    for key, digest in loss_code(division).items():
        if server.get(key, digest) != digest:
            refuse(f"the loss's {key}", digest, server[key])


def _size(values: list[float]) -> float:
    """The root mean square, which a mask's huge values must not overflow."""
    return float(np.sqrt(np.mean(np.clip(values, -1e150, 1e150) ** 2))) if values else 0.0
