"""Following every tensor storage through one step."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from partitioner.core.memory import Block, BlockKind, Memory, moments
from partitioner.execution import Tensors
from partitioner.introspection import internals
from partitioner.profiling.rig import Probe, Rig
from partitioner.profiling.workspace import Workspace, workspace_for


@dataclass
class _Storage:
    kind: BlockKind
    size_bytes: int
    first: int
    last: int
    nodes: dict[int, None]
    watcher: Any = None


class _Tracker(internals.DispatchMode, Probe):
    """Sees each operator's tensors, and hears when a storage is freed."""

    parts_updates = True

    def __init__(self, rig: Rig, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._rig = rig
        count = len(rig.nodes)
        self._running = [*range(count), *(reversed(range(count)) if rig.training else ())]
        self._running += range(count) if rig.training else ()
        self._moment = 0
        self._has_begun = False
        self._closed = False
        self._alive: dict[int, _Storage] = {}
        self._storages: list[_Storage] = []
        self._of_tensor: dict[int, _Storage] = {}
        self._bytes = 0
        self._working = [0] * len(self._running)
        for tensor in rig.inputs.values():
            self._find(tensor, "live", 0).size_bytes = 0
        for node in rig.nodes:
            for tensor in _tensors(rig.program.state(node)):
                self._find(tensor, "parameter", 0).nodes[node] = None
                for state in _tensors(
                    list(rig.optimizer.state.get(tensor, {}).values()) if rig.optimizer else ()
                ):
                    self._find(state, "optimizer", 0).nodes[node] = None
        self._bytes_at_start = self._bytes

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not self._closed:
            node = self._running[self._moment]
            for tensor in _tensors(args):
                if (storage := self._alive.get(internals.storage_id(tensor))) is not None:
                    storage.nodes[node] = None
            for tensor in _tensors([result]):
                self._find(tensor, "live", self._moment + 1).nodes[node] = None
            above = self._bytes - self._bytes_at_start
            self._working[self._moment] = max(self._working[self._moment], above)
        return result

    def enter(self, moment: int) -> None:
        if (moment != self._moment or not self._has_begun) and not self._closed:
            self._has_begun = True
            self._workspace.begin(moment)
            self._moment = moment
            self._bytes_at_start = self._bytes

    def made(self, node: int, live: Tensors) -> None:
        program = self._rig.program
        for index in program.graph.products[node]:
            for tensor in _tensors([live[program.slots[index]]]):
                self._of_tensor[index] = self._find(tensor, "live", node + 1)

    def updated(self) -> None:
        self._closed = True
        for node, parameters in self._rig.parameters.items():
            for gradient in _tensors([parameter.grad for parameter in parameters]):
                storage = self._find(gradient, "gradient", self._moment)
                storage.kind = "gradient"
                storage.nodes = {node: None}

    def _find(self, tensor: torch.Tensor, kind: BlockKind, first: int) -> _Storage:
        storage = tensor.untyped_storage()
        if (key := internals.storage_id(tensor)) not in self._alive:
            found = self._alive[key] = _Storage(
                kind, storage.nbytes(), first, len(self._running) - 1, {}
            )
            found.watcher = weakref.ref(storage, lambda _: self._freed(key))
            self._storages.append(found)
            self._bytes += found.size_bytes
        return self._alive[key]

    def _freed(self, key: int) -> None:
        storage = self._alive.pop(key)
        self._bytes -= storage.size_bytes
        if not self._closed:
            storage.last = self._moment

    def result(self) -> Memory:
        count = len(self._rig.nodes)
        end = len(self._running) - 1
        blocks = []
        for s in self._storages:
            s.watcher = None
            if s.size_bytes and s.first <= s.last and s.nodes:
                kind = "saved" if s.kind == "live" and s.first <= count <= s.last else s.kind
                blocks.append(Block(kind, s.size_bytes, s.first, s.last, tuple(s.nodes)))
        tensors = range(len(self._rig.program.slots))
        released = (self._of_tensor[t].last if t in self._of_tensor else end for t in tensors)
        working = [max(own, self._workspace.rises.get(m, 0)) for m, own in enumerate(self._working)]
        for node in self._rig.parameters if self._rig.updates_at_once else ():
            # Every node's share of the optimizer's workspace is there at the same time.
            if size_bytes := working[moment := moments(node, count)[2]]:
                blocks.append(Block("live", size_bytes, 2 * count, end, (node,)))
                working[moment] = 0
        return Memory(tuple(blocks), tuple(working), tuple(released))


def _tensors(values: Any) -> list[torch.Tensor]:
    flat = (v for value in values for v in (value if isinstance(value, list | tuple) else [value]))
    return [v for v in flat if isinstance(v, torch.Tensor) and v.layout == torch.strided]


def measure_memory(rig: Rig, device: torch.device) -> Memory:
    """Run one step of a rig that has run before, so that the optimizer has its state."""
    with workspace_for(device) as workspace, _Tracker(rig, workspace) as tracker:
        rig.step(tracker)
        workspace.begin(None)
    memory: Memory = tracker.result()
    return memory
