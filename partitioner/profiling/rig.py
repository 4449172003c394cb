"""One step of a range of nodes, bare or with a probe that hears which node is at work."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from partitioner.core.memory import moments
from partitioner.execution import Runner, Shapes, Tensors, groups_within, with_wrapped
from partitioner.tracing import Program


class Probe:
    """Hears of each moment of a step as it begins. Moments are those of `core.memory`."""

    # Whether to update node by node even with an optimizer that would update all at once.
    parts_updates = False

    def enter(self, moment: int) -> None:
        """A node is about to run forward, run backward or update."""

    def made(self, node: int, live: Tensors) -> None:
        """A node has run forward."""

    def updated(self) -> None:
        """The optimizer has stepped, and the gradients are still there."""


class Rig:
    """Runs `nodes` as a machine that held only them would: forward, backward and update."""

    def __init__(
        self,
        program: Program,
        nodes: range,
        inputs: Tensors,
        shapes: Shapes,
        optimizer: Optimizer | None,
    ) -> None:
        self.program = program
        self.nodes = nodes
        self.optimizer = optimizer
        self.training = program.recording.training
        self._runner = Runner(program, nodes)
        self._shapes = shapes
        self.inputs = {slot: inputs[slot] for slot in self._runner.inputs}
        self._gradients: dict[int, torch.Tensor] = {}
        # Each parameter belongs to the first node that uses it.
        owners = {
            t: node
            for node in reversed(nodes)
            for t in program.state(node)
            if isinstance(t, nn.Parameter)
        }
        self.parameters: dict[int, list[nn.Parameter]] = {}
        for parameter, node in reversed(owners.items()):
            if parameter.requires_grad and self.training:
                self.parameters.setdefault(node, []).append(parameter)
        self._optimizers = with_wrapped(optimizer) if optimizer else []
        self._all_groups = optimizer.param_groups if optimizer else []
        self._groups = groups_within(self._all_groups, owners)
        self.updates_at_once = any(map(_updates_at_once, self._groups))

    def prepare(self) -> None:
        """Do the work of a first call now, so that no timing includes it."""
        for probed in (True, False):
            self._runner.function(probed=probed)

    def step(self, probe: Probe | None = None) -> None:
        """One step."""
        count = len(self.nodes)
        hooked = set()

        def after_node(node: int, gives: list[int], live: Tensors) -> None:
            assert probe
            probe.made(node, live)
            # The engine runs a node's backward functions in a row, starting from its outputs'.
            # Module hooks would not do: they break in-place layers.
            for slot in gives:
                if (function := live[slot].grad_fn) and function not in hooked:
                    hooked.add(function)
                    function.register_prehook(_announcer(probe.enter, moments(node, count)[1]))
            if self.training or node + 1 < count:
                probe.enter(node + 1)

        if probe:
            probe.enter(0)
        with torch.set_grad_enabled(self.training):
            outputs = self._runner.run(
                self.program.recording.model,
                self.inputs,
                self._shapes,
                after_node if probe else None,
            )
        if self.training:
            hooked.clear()
            self._backward(outputs)
            self._update(probe)

    def _backward(self, outputs: Tensors) -> None:
        ends = {slot: tensor for slot, tensor in outputs.items() if tensor.requires_grad}
        for slot, tensor in ends.items():
            if slot not in self._gradients or self._gradients[slot].shape != tensor.shape:
                self._gradients[slot] = torch.full_like(tensor, 1 / max(1, tensor.numel()))
        if ends:
            torch.autograd.backward(list(ends.values()), [self._gradients[slot] for slot in ends])

    def _update(self, probe: Probe | None) -> None:
        if probe and self.parameters:
            probe.enter(self._update_moment(min(self.parameters)))
        if self.optimizer and self._groups:
            groups = self._groups
            if probe and (probe.parts_updates or not self.updates_at_once):
                groups = _Announced(self._groups_by_node, probe)
            self._set_groups(groups)
            try:
                self.optimizer.step()
            finally:
                self._set_groups(self._all_groups)
        if probe:
            probe.updated()
        for node, parameters in self.parameters.items():
            if probe:
                probe.enter(self._update_moment(node))
            for parameter in parameters:
                parameter.grad = None
        for tensor in self.inputs.values():
            tensor.grad = None

    def _set_groups(self, groups: list[dict[str, Any]]) -> None:
        for part in self._optimizers:
            part.param_groups = groups

    def _update_moment(self, node: int) -> int:
        return moments(node, len(self.nodes))[2]

    @cached_property
    def _groups_by_node(self) -> list[tuple[int, dict[str, Any]]]:
        owner = {id(p): node for node, own in self.parameters.items() for p in own}
        parts: dict[tuple[int, int], dict[str, Any]] = {}
        for index, group in enumerate(self._groups):
            for parameter in group["params"]:
                part = parts.setdefault((owner[id(parameter)], index), group | {"params": []})
                part["params"].append(parameter)
        return [(self._update_moment(key[0]), parts[key]) for key in sorted(parts)]


def _updates_at_once(group: dict[str, Any]) -> bool:
    """Whether each operation covers all of the parameters, as it does by default on CUDA."""
    by_default = group.get("foreach", False) is None and group["params"][0].is_cuda
    return bool(by_default or group.get("foreach") or group.get("fused"))


class _Announced(list[dict[str, Any]]):
    """Parameter groups, one for each node, that tell the probe when the optimizer gets to each."""

    def __init__(self, groups: list[tuple[int, dict[str, Any]]], probe: Probe) -> None:
        super().__init__(group for _, group in groups)
        self._groups = groups
        self._probe = probe

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for moment, group in self._groups:
            self._probe.enter(moment)
            yield group


def _announcer(enter: Callable[[int], None], moment: int) -> Callable[[Any], None]:
    return lambda _: enter(moment)
