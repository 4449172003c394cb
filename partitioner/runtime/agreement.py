"""Making sure that a client and a server mean the same model."""

import math
import platform
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from partitioner.core.comparing import difference
from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.graph import Graph, without_wrappers
from partitioner.runtime.protocol import Blueprint, Mark, Open, Updates, Weights
from partitioner.tracing.layers import plain_attributes
from partitioner.tracing.optimizers import group_settings, make_optimizer
from partitioner.tracing.program import Program
from partitioner.tracing.sandbox import Sandbox
from partitioner.tracing.stages import Runner
from partitioner.tracing.templates import Scope, Submodule, fill, holes
from partitioner.workloads.workload import Workload

_PARTS, _ROUNDING = 4, 1e-5
_LOSS_TOLERANCE = 1e-3


def named_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of the `state_dict`, under keys that no wrapper changes."""
    state = model.state_dict(keep_vars=True).items()
    return {without_wrappers(key): value for key, value in state if isinstance(value, torch.Tensor)}


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Like `named_state`, with the buffers that a `state_dict` leaves out."""
    return {without_wrappers(name): b for name, b in model.named_buffers()} | named_state(model)


def fingerprint(model: nn.Module) -> Weights:
    """Enough to catch a mistake. It is no defence against a client that lies."""
    capability = torch.backends.cpu.get_cpu_capability()
    marks = {key: _mark(tensor) for key, tensor in named_state(model).items()}
    return Weights(f"{platform.machine()} {capability} {torch.__version__}", marks)


def _mark(tensor: torch.Tensor) -> Mark:
    # A copy, because a storage that numpy has seen can never be resized again.
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.to("cpu", copy=True).reshape(-1)
    checksum = zlib.crc32(flat.view(torch.uint8).numpy().data)
    if not flat.is_floating_point():
        return Mark(checksum, 0.0, ())
    values = flat.float().numpy()
    with np.errstate(all="ignore"):
        # Signs alternate, so that a bias in rounding does not add up.
        parts = np.array_split(values, _PARTS)
        sums = [float(p[::2].sum(dtype=float) - p[1::2].sum(dtype=float)) for p in parts]
        norm = float(np.linalg.norm(values))
    return Mark(checksum, norm, tuple(sums)) if math.isfinite(norm) else Mark(checksum, 0.0, ())


def node_settings(program: Program, modes: Mapping[nn.Module, bool]) -> list[dict[str, str]]:
    """What shapes do not show about each node: its kind, and numbers such as a stride."""
    scope, found = Scope(program.recording.model, {}, {}), []
    for node, unit in zip(program.graph.nodes, program.units, strict=True):
        settings: dict[str, Any] = {"kind": node.kind}
        for step in unit.steps:
            parts = (
                part for t in (step.args, step.kwargs) for hole in holes(t) for part in hole.parts()
            )
            settings[f"arguments of {step.kind}"] = [
                part for part in parts if type(part) in (int, float)
            ]
            target = fill(step.target, scope) if isinstance(step.target, Submodule) else step.target
            for path, module in target.named_modules() if isinstance(target, nn.Module) else ():
                own = plain_attributes(module) | {"training": modes.get(module)}
                settings |= {f"{path}.{key}".lstrip("."): value for key, value in own.items()}
        found.append({key: str(value) for key, value in settings.items()})
    return found


def updates(choice: Any, model: nn.Module) -> Updates:
    """What the optimizer `choice` does to each of the model's parameters."""
    keys = {tensor: key for key, tensor in named_state(model).items()}
    optimizer = make_optimizer(choice, model.parameters())
    if optimizer is None and any(p.requires_grad for p in model.parameters()):
        raise PartitionerError("The optimizer holds none of this model's trainable parameters.")
    return {
        keys[parameter]: {"optimizer": type(optimizer).__name__} | group_settings(group)
        for group in (optimizer.param_groups if optimizer else ())
        for parameter in group["params"]
    }


def example_labels(program: Program, work: Workload) -> dict[str, torch.Tensor]:
    """The example's labels that the loss reads, by their index in the graph."""
    recording = program.recording
    given = recording.example.match(work.args, work.kwargs) | recording.match_labels(work.labels)
    read = program.graph.nodes[-1].inputs
    return {str(t): given[program.slots[t]] for t in read if program.graph.tensors[t].is_label}


def sample_loss(program: Program, labels: Mapping[str, torch.Tensor]) -> list[float]:
    """The loss of a fixed output, and the sizes of its own weights; nothing if it cannot be had.

    `labels` are those of `example_labels`. No label or index is ever made up, because one that is
    out of range ends a CUDA context for good.
    """
    node, device = len(program.units) - 1, program.recording.device
    runner = Runner(program, [node])
    tensors = {program.slots[int(name)]: t.to(device, copy=True) for name, t in labels.items()}
    for k, slot in enumerate(runner.inputs):
        value = program.values[slot]
        if slot in tensors:
            continue
        if not value.dtype.is_floating_point and value.dtype != torch.bool:
            return []
        counting = torch.arange(math.prod(value.shape)).reshape(value.shape) + k
        filled = 0.5 + 0.4 * counting.sin() if value.dtype.is_floating_point else counting % 2
        tensors[slot] = filled.to(device, value.dtype)
    shapes = {slot: program.values[slot].shape for slot in runner.shapes}
    losses: list[float] = []
    with Sandbox(program.units[node].steps[-1].target) as sandbox, torch.no_grad():
        sandbox.remember_random_state(device)
        with suppress(Exception):
            for _ in range(2):
                losses += map(float, runner.run(program.recording.model, tensors, shapes).values())
    if len(losses) != 2 or losses[0] != losses[1] or not math.isfinite(losses[0]):
        return []
    return [losses[0], *(float(t.detach().float().norm()) for t in program.state(node))]


def check_training(client: Open, server: Updates, loss_sample: list[float]) -> None:
    """Raise if the two sides would train differently."""
    for key in server | client.updates:
        theirs, own = client.updates.get(key), server.get(key)
        if theirs is None or own is None:
            refuse(key, *("it trained" if side else "it frozen" for side in (theirs, own)))
        for name, value in own.items():
            if theirs.get(name, value) != value:
                refuse(f"the {name} of {key}", theirs[name], value)
    for theirs_value, own_value in zip(client.loss_sample, loss_sample, strict=False):
        if not math.isclose(theirs_value, own_value, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-6):
            refuse("the loss, on a test input", f"{theirs_value:.4g}", f"{own_value:.4g}")


def check_graph(client: Blueprint, graph: Graph, settings: list[dict[str, str]]) -> None:
    """Raise with the first difference. A setting that only one torch version has is none."""
    if not client.graph.complete:
        raise PartitionerError("The client's graph is only a head.")
    if found := difference(client.graph, graph):
        refuse(*found)
    for node, theirs, own in zip(graph.nodes, client.settings, settings, strict=True):
        for key, value in own.items():
            if theirs.get(key, value) != value:
                refuse(f"the {key} of {node.name}", theirs[key], value)


def check_weights(client: Weights, server: Weights) -> None:
    """Raise with the first key that differs.

    One seed gives weights that differ in their last bits on another processor or torch version.
    Only between such machines, a difference of that size passes.
    """

    def agree(one: Mark | None, other: Mark | None) -> bool:
        if one is None or other is None:
            return False
        if one.checksum == other.checksum:
            return True
        pairs = zip((one.norm, *one.sums), (other.norm, *other.sums), strict=False)
        close = all(abs(a - b) <= _ROUNDING * other.norm for a, b in pairs)
        return close and bool(one.sums and other.sums) and client.platform != server.platform

    keys = server.marks | client.marks
    differing = [key for key in keys if not agree(client.marks.get(key), server.marks.get(key))]
    if differing:
        raise PartitionerError(
            f"The weights differ, in {some_of(differing)}. Load one state_dict here and in "
            "`serve --weights`, or build this model with pt.workload, which seeds it as serve does."
        )


def refuse(what: str, client: object, server: object) -> NoReturn:
    """Raise with both values."""
    raise PartitionerError(
        f"The two sides differ in {what}: the client has {client}, and the server has {server}. "
        "Give both the same model options."
    )
