"""Tracing another path on the server, which has none of the call's data.

The client describes its call: the form of each tensor, every other value, and the outcome of each
decision that the data made. The server makes tensors of those forms from its own example, and
traces its own model, so no code crosses.
"""

import math
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import LABELS
from partitioner.core.units import format_dtype
from partitioner.introspection.looks import Change, Look
from partitioner.introspection.places import ARGUMENTS, MISSING, Outside, Place, Roots
from partitioner.introspection.sandbox import Sandbox
from partitioner.runtime import values
from partitioner.runtime.client.changes import refuse_change
from partitioner.runtime.division import Division, Named
from partitioner.runtime.protocol import Entry, Trace
from partitioner.runtime.server.residence import read_entry, read_from_client
from partitioner.runtime.traced import TracedMode, TracedWorkload
from partitioner.runtime.values import Tree, Unsendable, Writer
from partitioner.tracing import Detour, Signature, device_for, leaves_by_name
from partitioner.workloads import Workload

# The stand-ins of one call may be this many times as large as a message.
_MOST_MESSAGES = 4


def describe_call(
    session: str, traced: TracedWorkload, division: Division, detour: Detour, changes: list[Change]
) -> tuple[Trace, Named]:
    """The request for a division that the client has traced. `changes` are since it connected."""
    recording = division.program.recording
    names = {id(leaf): name for name, leaf in _leaves(traced.work, *detour.call).items()}
    used_there = set(map(id, division.constants))
    tensors: Named = {}

    def tree_of(tensor: torch.Tensor) -> Tree:
        if id(tensor) in used_there:
            tensors[name := str(len(tensors))] = tensor
            return ["tensor", name]
        form = [list(tensor.shape), format_dtype(tensor.dtype), tensor.requires_grad]
        return ["like", names.get(id(tensor), ""), *form]

    def tree(value: Any) -> Tree:
        return Writer(
            tree_of, familiar=set(map(id, traced.vocabulary.values())), names_data=True
        ).tree(value)

    # A global is left out. If the server's own makes it take another path, the graphs differ.
    settings = []
    own = {change.place: change for change in changes if isinstance(change.place.root, str)}
    for place, change in own.items():
        if place.lies_below(own):
            continue
        try:
            now = Writer(tree_of).tree(place.get(traced.roots))
            settings.append(Entry(values.address_of(place), now))
        except Unsendable as error:
            refuse_change(f"{change.describe()}, and {error}")
    try:
        own_state = [place for place in recording.state if isinstance(place.root, str)]
        request = Trace(
            session,
            division.blueprint(),
            tree(detour.call),
            settings,
            [(values.address_of(place), recording.state[place]) for place in own_state],
            [
                Entry(values.address_of(p), tree(v))
                for p, v in recording.state_values.items()
                if p in own_state
            ],
            {
                line: [tree(answer) for answer in found]
                for line, found in division.answers().items()
            },
        )
    except Unsendable as error:
        raise PartitionerError(f"The server cannot trace this call: {error}.") from None
    return request, tensors


def trace_call(
    traced: TracedWorkload,
    request: Trace,
    tensors: Named,
    overrides: dict[Place, Any],
    max_message_bytes: int,
) -> TracedMode:
    """The server's own trace of a described call. `overrides` are a session's own settings."""
    roots = traced.roots
    device = traced.device
    mode = request.blueprint.mode
    stand_ins = _StandIns(traced, tensors, _MOST_MESSAGES * max_message_bytes)

    def read(entry: Entry) -> tuple[Place, Any]:
        place = values.place_at(entry.address, roots)
        return place, read_entry(entry, place, roots, stand_ins.make, traced.vocabulary, device)

    def plain(tree: Tree) -> Any:
        return read_from_client(tree, stand_ins.make, traced.vocabulary, device)

    args, kwargs, labels = plain(request.call)
    with Sandbox() as sandbox:
        for place, value in overrides.items():
            if place.holder(roots) is not MISSING:
                _set_for_now(sandbox, place, roots, value)
        for place, value in map(read, request.settings):
            _set_for_now(sandbox, place, roots, value)
        known = traced.in_mode(mode).program.recording.state
        state = {place: read for place, read in known.items() if isinstance(place.root, Outside)}
        named = {**roots, ARGUMENTS: Signature.of(traced.work.model).by_name(args, kwargs)}
        state |= {values.place_at(address, named): read for address, read in request.state}
        answers = {line: [plain(tree) for tree in found] for line, found in request.answers.items()}
        detour = Detour((args, kwargs, labels), state, answers, dict(map(read, request.old_state)))
        return traced.again(mode, detour)


def _set_for_now(sandbox: Sandbox, place: Place, roots: Roots, value: Any) -> None:
    sandbox.restore_later(Look.at(place, place.holder(roots), place.keys[-1:]))
    place.put(roots, value)


def _leaves(work: Workload, args: Any, kwargs: Any, labels: Any) -> dict[str, Any]:
    named = Signature.of(work.model).by_name(tuple(args), kwargs)
    return leaves_by_name({f"the loss's {LABELS}": labels} | named)


class _StandIns:
    """Tensors of the forms asked for. They repeat the example's values, which the model accepts."""

    def __init__(self, traced: TracedWorkload, sent: Named, room_bytes: int) -> None:
        work = traced.work
        self._example = _leaves(work, work.args, work.kwargs, work.labels)
        self._device = traced.device
        self._sent = sent
        self._made: dict[str, torch.Tensor] = {}
        self._room_bytes = room_bytes

    def make(self, tree: Tree) -> torch.Tensor:
        if tree[0] == "tensor":
            return self._sent[tree[1]].clone()
        # One tensor that is passed twice has one name.
        if not tree[1] or tree[1] not in self._made:
            self._made[tree[1]] = self._like(*tree[1:])
        return self._made[tree[1]]

    def _like(
        self, name: str, shape: list[int], dtype_name: str, needs_gradient: bool
    ) -> torch.Tensor:
        dtype = values.dtype_named(dtype_name)
        self._room_bytes -= math.prod(max(1, length) for length in shape) * dtype.itemsize
        if self._room_bytes < 0:
            raise PartitionerError("The call is too large to trace. Raise --max-message.")
        own = self._example.get(name)
        if torch.is_tensor(own) and (own.dtype, own.dim()) == (dtype, len(shape)) and own.numel():
            made = own.detach()
            for axis, length in enumerate(shape):
                rows = torch.arange(length, device=made.device) % made.shape[axis]
                made = made.index_select(axis, rows)
        else:
            # Not all zero, which many formulas divide by. As an index, only zero is always safe.
            made = torch.full(shape, 0.5 if dtype.is_floating_point else 0, dtype=dtype)
        return (made if name else made.to(device_for(made, self._device))).requires_grad_(
            needs_gradient
        )
