"""From a recording to a graph, in which every valid cut gives the model's own results.

Actions share storage and write to it, and a tensor that crosses is a copy. So each write makes a
new version of every tensor that views the storage and is read later. The write comes after the
earlier readers, and stays with the actions that made the views, from their common base on.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from partitioner.core.cuts import Cuts
from partitioner.core.graph import Graph, Node, State, Tensor, Tie
from partitioner.core.units import format_dtype
from partitioner.introspection.places import ARGUMENTS
from partitioner.introspection.templates import ModuleTensor, Slot, holes
from partitioner.tracing.actions import Action, Decision, attach_hook
from partitioner.tracing.formulas import Check, Number, measures_in, shapes_in
from partitioner.tracing.recording import Recording, state_name

# A slot, and the node that made it or last changed it. No node made an input.
Version = tuple[int, int | None]


@dataclass
class Unit:
    """What one node runs. `shapes` are the slots whose shapes its actions and checks read."""

    actions: list[Action]
    checks: list[Check] = field(default_factory=list)
    shapes: set[int] = field(default_factory=set)

    @property
    def decisions(self) -> list[Any]:
        """What the values of tensors must come to here, for the recorded path to hold."""
        read = [
            action.target.expected for action in self.actions if isinstance(action.target, Decision)
        ]
        return read + [check.expected for check in self.checks if check.by_data]


class Program:
    """A graph, with a unit for each node and a slot for each tensor."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.values = recording.values
        groups = itertools.groupby(
            recording.actions, key=lambda action: action.checkpoint or action
        )
        self.units = [Unit(list(actions)) for _, actions in groups]
        self._node_of_action = [node for node, unit in enumerate(self.units) for _ in unit.actions]
        self.input_checks: list[Check] = []
        self.output_slots = _slots_in(recording.output)
        stored = [effect.value for effect in recording.effects]
        self.output_shapes = shapes_in(recording.output).union(*map(shapes_in, stored))

        self._inputs: list[dict[Version, None]] = [{} for _ in self.units]
        self._after: list[set[int | None]] = [set() for _ in self.units]
        self._ties: list[Tie] = []
        # By the slot that first had a storage: its writes so far, as (node, slot written).
        self._writes: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._writes_seen: dict[int, int] = defaultdict(int)
        self._changed_by: dict[int, int | None] = {}
        self._follow_data()
        self._follow_shapes()
        self._tie_shared_state()
        self.graph, self.slots = self._build_graph()
        self.measured = self.output_shapes.union(*(unit.shapes for unit in self.units))
        # The tensors that the user gets: the output or the loss, new state, or a head's loose ends.
        latest = {slot: tensor for tensor, slot in enumerate(self.slots)}
        self.results = {latest[slot] for slot in (*self.output_slots, *self.stored_slots)}
        self.results.update(latest[slot] for slot in self.overwritten)
        if not recording.complete:
            self.results = {t for t, readers in enumerate(self.graph.consumers) if not readers}

    @cached_property
    def cuts(self) -> Cuts:
        """What crosses any cut of the graph."""
        return Cuts(self.graph, self.results)

    @cached_property
    def following_dtypes(self) -> dict[int, torch.dtype]:
        """The traced dtype of each slot whose tensor follows the model's device and dtype."""
        values = {slot: self.values[slot] for slot in self.slots}
        here = self.recording.device
        return {s: v.dtype for s, v in values.items() if v.device == here and not v.is_number}

    def maker(self, slot: int) -> int | None:
        """The node that made a slot. None for an input."""
        action = self.values[slot].maker
        return None if action is None else self._node_of_action[action]

    def lineage(self, slot: int) -> list[int]:
        """The slot, then each that it is a view of in turn."""
        lineage = [slot]
        while (base := self.values[lineage[-1]].base) is not None:
            lineage.append(base)
        return lineage

    def state(self, node: int) -> list[torch.Tensor]:
        """The parameters, buffers and constants that a node uses."""
        actions = self.units[node].actions
        slots = dict.fromkeys(slot for action in actions for slot in action.reads)
        used = [tensor for slot in slots if (tensor := self.values[slot].tensor) is not None]
        return used + [tensor for action in actions for tensor in action.packed]

    def nodes_of(self, actions: Iterable[Action]) -> list[int]:
        """The nodes that run these actions."""
        return sorted({self._node_by_action[action] for action in actions})

    @cached_property
    def _node_by_action(self) -> dict[Action, int]:
        return dict(zip(self.recording.actions, self._node_of_action, strict=True))

    def last_writer(self, slot: int) -> int | None:
        """The node that gave a slot its final value. None for an input that none wrote to."""
        return self._changed_by.get(slot, self.maker(slot))

    def _follow_data(self) -> None:
        touched: dict[int, set[int]] = defaultdict(set)
        for node, action in zip(self._node_of_action, self.recording.actions, strict=True):
            for slot in action.reads:
                touched[self.lineage(slot)[-1]].add(node)
                if self.values[slot].source is None:
                    self._inputs[node][self._current(slot)] = None
            if action.target is attach_hook:
                self._tie([self._current(action.reads[0])[1], node], "are a tensor and its hook")
            for slot in dict.fromkeys(action.writes):
                root = self.lineage(slot)[-1]
                self._after[node] |= touched[root]
                if self.values[root].source is None:
                    touched[root] = {node}
                self._writes[root].append((node, slot))
            for slot in action.makes:
                self._writes_seen[slot] = len(self._writes[self.lineage(slot)[-1]])
        self._outputs = [self._current(slot) for slot in self.output_slots]
        # The inputs that the model writes to, and the tensors that its effects store.
        recording = self.recording
        self.overwritten = [slot for slot in recording.inputs if self._writes[slot]]
        stored = (slot for effect in recording.effects for slot in _slots_in(effect.value))
        self.stored_slots = list(dict.fromkeys(stored))
        self._kept = [self._current(slot) for slot in (*self.overwritten, *self.stored_slots)]
        for root, writes in self._writes.items():
            if writes and self.values[root].source is not None:
                self._tie_users_of(self._state_name(root), touched[root], same_stage=True)
        for node, action in zip(self._node_of_action, self.recording.actions, strict=True):
            if action.may_alias and self._writes[action.makes[0]]:
                self._tie(
                    [self.maker(action.reads[0]), node], "make a copy that is then overwritten"
                )

    def _current(self, slot: int) -> Version:
        """The version of `slot` that a read now gets."""
        lineage = self.lineage(slot)
        writes = self._writes[lineage[-1]]
        for writer, written in writes[self._writes_seen[slot] :]:
            self._inputs[writer][slot, self._changed_by.get(slot, self.maker(slot))] = None
            self._changed_by[slot] = writer
            views = set(lineage) ^ set(self.lineage(written))
            self._tie([writer, *map(self.maker, views)], "share memory that is overwritten")
        self._writes_seen[slot] = len(writes)
        return slot, self._changed_by.get(slot, self.maker(slot))

    def _follow_shapes(self) -> None:
        for check in {(c.formula, c.expected): c for c in self.recording.checks}.values():
            slots = measures_in(check.formula)
            if makers := [node for node in map(self.maker, slots) if node is not None]:
                self.units[max(makers)].checks.append(check)
                self.units[max(makers)].shapes |= slots
            else:
                self.input_checks.append(check)
        for node, unit in enumerate(self.units):
            for action in unit.actions:
                unit.shapes |= measures_in(action.args) | measures_in(action.kwargs)
            # A number crosses as a tensor, so it is priced, and is private if its source is.
            numbers = sorted(slot for slot in unit.shapes if self.values[slot].is_number)
            self._inputs[node].update(dict.fromkeys(map(self._current, numbers)))
            unit.shapes.difference_update(numbers)
            self._after[node].update(map(self.maker, unit.shapes))

    def _tie_shared_state(self) -> None:
        users: dict[int, list[int]] = defaultdict(list)
        for node, action in zip(self._node_of_action, self.recording.actions, strict=True):
            for slot in action.reads:
                if self.values[slot].source is not None:
                    users[slot].append(node)
        self._users = users
        for resident in self.recording.residents:
            nodes = self.nodes_of(resident.actions)
            if resident.is_outside_log:
                for earlier, later in itertools.pairwise(nodes):
                    self._after[later].add(earlier)
            else:
                self._tie_users_of(resident.place.name, nodes, same_stage=True)
        for slot, nodes in users.items():
            if slot in self.recording.changed_buffers:
                self._tie_users_of(self._state_name(slot), nodes, same_stage=False)
            elif self.recording.training and self.values[slot].needs_gradient:
                self._tie(nodes, f"share the parameter {self._state_name(slot)}", same_stage=False)

    def _tie_users_of(self, state: str, nodes: Iterable[int], *, same_stage: bool) -> None:
        self._tie(nodes, f"use {state}, which changes", same_stage=same_stage, shares_state=True)

    def _tie(
        self,
        nodes: Iterable[int | None],
        reason: str,
        *,
        same_stage: bool = True,
        shares_state: bool = False,
    ) -> None:
        if len(tied := tuple(sorted({node for node in nodes if node is not None}))) > 1:
            self._ties.append(Tie(tied, reason, same_stage, shares_state))

    def _state_name(self, slot: int) -> str:
        source = self.values[slot].source
        return (
            ".".join(source.path) if isinstance(source, ModuleTensor) else "an unregistered tensor"
        )

    def _build_graph(self) -> tuple[Graph, list[int]]:
        recording = self.recording
        inputs = recording.arguments.slots | recording.old_state.slots
        for name, slot in recording.labels.slots.items():
            inputs[f"{name}#2" if name in inputs else name] = slot
        read = {v for node, versions in enumerate(self._inputs) for v in versions if v[1] != node}
        made: list[set[int]] = [set(unit.actions[-1].makes) for unit in self.units]
        for slot, maker in (*read, *self._outputs, *self._kept):
            if maker is not None:
                made[maker].add(slot)
        names: dict[Version, str] = {(slot, None): name for name, slot in inputs.items()}
        for node, slots in enumerate(made):
            name = self.units[node].actions[-1].name
            for k, slot in enumerate(sorted(slots)):
                names[slot, node] = name if len(slots) == 1 else f"{name}[{k}]"
        index = {version: position for position, version in enumerate(names)}
        tensors = [self._tensor(name, *version) for version, name in names.items()]

        nodes = []
        counted: set[int] = set()
        for node, unit in enumerate(self.units):
            parameters: list[torch.Tensor] = [
                t for t in self.state(node) if isinstance(t, nn.Parameter)
            ]
            parameters += [tensor for action in unit.actions for tensor in action.packed]
            versions = [version for version in self._inputs[node] if version[1] != node]
            after = self._after[node] - {node, *(maker for _, maker in versions)}
            last = unit.actions[-1]
            nodes.append(
                Node(
                    last.name,
                    "checkpoint" if last.checkpoint else last.kind,
                    last.module,
                    tuple(index[version] for version in versions),
                    tuple(sorted(n for n in after if n is not None)),
                    sum(p.numel() * p.element_size() for p in parameters if id(p) not in counted),
                    bool(parameters),
                    last.mixes and not last.checkpoint,
                    any(action.magnifies for action in unit.actions),
                )
            )
            counted.update(map(id, parameters))
        distinct: dict[tuple[tuple[int, ...], bool, bool], Tie] = {}
        for tie in self._ties:
            distinct.setdefault((tie.nodes, tie.same_stage, tie.shares_state), tie)
        graph = Graph(
            tuple(nodes),
            tuple(tensors),
            () if recording.has_loss else tuple(index[version] for version in self._outputs),
            tuple(distinct.values()),
            recording.complete,
            tuple(recording.notes),
            (*self._callers_states(index, tensors), *self._resident_states()),
        )
        return graph, [slot for slot, _ in names]

    def _callers_states(self, index: dict[Version, int], tensors: list[Tensor]) -> list[State]:
        """The arguments and attributes that the call changes. `index` finds a version's tensor."""
        recording = self.recording
        inputs = recording.arguments.slots | recording.old_state.slots
        attributes = [state_name(place) for place in recording.state if place.root != ARGUMENTS]
        new: dict[str, list[int]] = {name: [] for name in attributes}

        def owner(name: str) -> str:
            within = (own for own in attributes if f"{name}.".startswith(f"{own}."))
            return min(within, key=len, default=name.partition(".")[0])

        for name, slot in inputs.items():
            if slot in self.overwritten:
                new.setdefault(owner(name), []).append(slot)
        for effect in recording.effects:
            new.setdefault(owner(state_name(effect.place)), []).extend(_slots_in(effect.value))
        states = []
        for name, slots in new.items():
            reads = [index[slot, None] for own, slot in inputs.items() if owner(own) == name]
            writes = sorted({index[slot, self.last_writer(slot)] for slot in slots})
            if reads or writes:
                states.append(
                    State(
                        name,
                        "attribute" if name in attributes else "argument",
                        sum(tensors[tensor].size_bytes for tensor in writes or reads),
                        reads=tuple(reads),
                        writes=tuple(writes),
                    )
                )
        return states

    def _resident_states(self) -> list[State]:
        """One for each module that keeps any: its changing buffers and attributes together."""
        sizes_bytes: Counter[str] = Counter()
        nodes: dict[str, set[int]] = defaultdict(set)
        for slot in sorted(self.recording.changed_buffers):
            value = self.values[slot]
            name = self._state_name(slot).rpartition(".")[0] or "the model"
            sizes_bytes[name] += math.prod(value.shape) * value.dtype.itemsize
            nodes[name].update(self._users[slot])
        for resident in (r for r in self.recording.residents if not r.is_outside_log):
            name = resident.place.name.rpartition(".")[0] or resident.place.name
            sizes_bytes[name] += resident.size_bytes
            nodes[name].update(self.nodes_of(resident.actions))
        return [
            State(name, "resident", sizes_bytes[name], tuple(sorted(own)))
            for name, own in nodes.items()
        ]

    def _tensor(self, name: str, slot: int, node: int | None) -> Tensor:
        value = self.values[slot]
        # A write can give a gradient to a tensor that was made without one.
        needs_gradient = value.needs_gradient or (value.gains_gradient and node != self.maker(slot))
        return Tensor(
            name,
            math.prod(value.shape) * value.dtype.itemsize,
            node,
            needs_gradient and self.recording.training,
            value.shape,
            format_dtype(value.dtype),
        )


def _slots_in(template: Any) -> list[int]:
    """The slots whose tensors a template reads, in order."""
    found = (h for h in holes(template) if isinstance(h, Slot | Number))
    return list(dict.fromkeys(h.index if isinstance(h, Slot) else h.slot for h in found))
