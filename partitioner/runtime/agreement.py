"""Making sure that a client and a server mean the same model."""

import itertools
import math
import platform
import re
import zlib
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from partitioner.core.differences import difference
from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.graph import Graph, without_wrappers
from partitioner.execution import check_stages, make_optimizer, settings_by_parameter
from partitioner.introspection.modules import packed_weights
from partitioner.runtime.protocol import Blueprint, Mark, Open, Updates, Weights

_DECIMAL = re.compile(r"\d+\.\d+")
_PARTS = 4
_ROUNDING = 1e-5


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
    packed = packed_weights(model).items()
    marks |= {without_wrappers(key): _mark(tensor) for key, tensor in packed}
    extra = {key: _mark(tensor) for key, tensor in named_tensors(model).items() if key not in marks}
    return Weights(f"{platform.machine()} {capability} {torch.__version__}", marks, extra)


def weights_summary(weights: Weights) -> tuple[float, ...]:
    """A few numbers, in which every tensor has an equal say. The last is for their scales."""
    marks = [mark for mark in weights.marks.values() if mark.norm]
    shares = np.sum([np.zeros(_PARTS), *(np.array(m.sums) / m.norm for m in marks)], axis=0)
    scale = sum(math.log(mark.norm) for mark in marks) / math.sqrt(len(marks) or 1)
    return (*shares.tolist(), scale)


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


def updates(choice: Any, model: nn.Module) -> Updates:
    """What the optimizer `choice` does to each of the model's parameters."""
    optimizer = choice
    if not isinstance(choice, torch.optim.Optimizer):
        optimizer = make_optimizer(choice, model.parameters())
    settings = settings_by_parameter(optimizer) if optimizer else {}
    found = {
        key: {"optimizer": type(optimizer).__name__} | settings[tensor]
        for key, tensor in named_state(model).items()
        if tensor in settings
    }
    if not found and any(parameter.requires_grad for parameter in model.parameters()):
        raise PartitionerError("The optimizer holds none of this model's trainable parameters.")
    return found


def check_training(client: Open, server: Updates) -> None:
    """Raise if the two sides would train differently."""
    for key in server | client.updates:
        theirs = client.updates.get(key)
        own = server.get(key)
        if theirs is None or own is None:
            refuse(key, *("it trained" if side else "it frozen" for side in (theirs, own)))
        for name, value in own.items():
            their_value = theirs.get(name, value)
            is_followed = client.leads and not isinstance(their_value, str)
            if their_value != value and not is_followed:
                refuse(f"the {name} of {key}", their_value, value)


def check_graph(client: Blueprint, graph: Graph, settings: list[dict[str, str]]) -> None:
    """Raise with the first difference. A setting that only one side has is none.

    On a path that was traced later, the server had made-up data, so shapes may differ.
    """
    if not client.graph.complete:
        raise PartitionerError("The client's graph is only a head.")
    graphs = (client.graph, graph)
    if found := difference(*(map(_without_sizes, graphs) if client.number else graphs)):
        refuse(*found)
    check_stages(graph, client.stages, ["device", "server", "device"])
    for node in client.stages[1]:
        for key, value in settings[node].items():
            if not _nearly_equal(theirs := client.settings[node].get(key, value), value):
                refuse(f"the {key} of {graph.nodes[node].name}", theirs, value)


def _nearly_equal(one: str, other: str) -> bool:
    """A rate that was worked out with torch can differ in its last bits on another processor."""
    if one == other or _DECIMAL.sub("", one) != _DECIMAL.sub("", other):
        return one == other
    pairs = itertools.zip_longest(_DECIMAL.findall(one), _DECIMAL.findall(other), fillvalue="nan")
    return all(math.isclose(float(a), float(b), rel_tol=1e-6) for a, b in pairs)


def _without_sizes(graph: Graph) -> Graph:
    tensors = tuple(replace(tensor, size_bytes=0, shape=()) for tensor in graph.tensors)
    return replace(graph, tensors=tensors)


def check_weights(client: Weights, server: Weights, used: Collection[str] = ()) -> None:
    """Raise with the first key that differs. `used` are the keys that the server's stage reads.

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
    extra = (key for key in server.extra if key in used and key in client.extra)
    differing += [key for key in extra if not agree(client.extra[key], server.extra[key])]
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
