"""A model as nodes and the tensors between them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec.structs import asdict

from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.units import format_shape

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

LOSS = "loss"
LABELS = "labels"
# What DataParallel and torch.compile put before the paths of the model that they wrap.
_WRAPPER_ATTRIBUTES = ("module", "_orig_mod")


def without_wrappers(path: str) -> str:
    """`fc.weight` for `module.fc.weight`."""
    wrapper, _, inner = path.partition(".")
    return without_wrappers(inner) if wrapper in _WRAPPER_ATTRIBUTES and inner else path


def names_labels(name: str) -> bool:
    """Whether `name` is the input `labels`, or a part of it."""
    return name.partition(".")[0] == LABELS


class Tensor(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value that could cross. `producer` is a node's index, or None for an input."""

    name: str
    size_bytes: Count
    producer: Count | None = None
    needs_gradient: bool = False
    shape: tuple[Count, ...] | None = None
    dtype: str | None = None

    @property
    def is_label(self) -> bool:
        """Whether this is the input `labels`, or a part of it."""
        return self.producer is None and names_labels(self.name)

    def describe(self) -> str:
        """Such as `8x3x224x224 float32`, or the size where the shape is unknown."""
        if self.shape is None:
            return f"{self.size_bytes} bytes"
        return f"{format_shape(self.shape)} {self.dtype}"


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    """One call of a layer or of an operation.

    `inputs` are tensor indices. `after` are nodes that it must not precede although it takes no
    tensor from them, such as readers of a tensor that it overwrites. `module` is the path of the
    module that it is or that it ran in. A parameter's bytes count at its first user only, so
    `has_parameters` says whether the node uses any; `parameter_bytes` is None when unknown.
    `mixes` is true if all that the node makes is a weighted mix of what it reads, so that no result
    still holds an input. It is None where that was not traced, and then `kind` has to tell. A node
    `magnifies` if it divides by what it reads, or has an operation such as `log` inside it.
    """

    name: str
    kind: str = ""
    module: str = ""
    inputs: tuple[Count, ...] = ()
    after: tuple[Count, ...] = ()
    parameter_bytes: Count | None = None
    has_parameters: bool = False
    mixes: bool | None = None
    magnifies: bool = False


class Tie(msgspec.Struct, frozen=True, omit_defaults=True):
    """Nodes that stay on one machine or, if `same_stage`, even in one stage of it.

    `reason` completes the sentence "They ...". With `shares_state`, one can read what another
    wrote.
    """

    nodes: tuple[Count, ...]
    reason: str
    same_stage: bool = False
    shares_state: bool = False


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that a call changes, and that outlives it. It lives on one machine.

    State of the kind `resident` lives with its `nodes`, which stay together, and never crosses: a
    batch norm's statistics, or the hidden state of a module that stays whole. The other kinds live
    on the device: an `argument` that the model writes to, and an `attribute` that traced code keeps
    on the model. A call reads their old value as the input tensors `reads`, and the tensors
    `writes` hold their new one, which comes back to the device as an output does.
    """

    name: str
    kind: Literal["resident", "argument", "attribute"]
    size_bytes: Count = 0
    nodes: tuple[Count, ...] = ()
    reads: tuple[Count, ...] = ()
    writes: tuple[Count, ...] = ()


def _named_apart(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """In `self.text(text)` a node has an input's name. Its result is then `text[0]`.

    Plans and calibrations know a tensor only by its name. Every graph passes here, so one that was
    stored with both names alike still matches a new trace.
    """
    inputs = {tensor.name for tensor in tensors if tensor.producer is None}
    return tuple(
        msgspec.structs.replace(tensor, name=f"{tensor.name}[0]")
        if tensor.producer is not None and tensor.name in inputs
        else tensor
        for tensor in tensors
    )


class CutPoint(NamedTuple):
    """The cut after the node `name`: the previous cut point's head, and the nodes `added`."""

    name: str
    added: tuple[int, ...]


class Graph(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """Nodes in execution order. Inputs are tensors, not nodes.

    `outputs` are the tensors that the model returns; a graph that ends in the loss has none.
    A graph that is not `complete` is only a head. `notes` say what was kept whole, and why.
    """

    nodes: tuple[Node, ...]
    tensors: tuple[Tensor, ...]
    outputs: tuple[Count, ...] = ()
    ties: tuple[Tie, ...] = ()
    complete: bool = True
    notes: tuple[str, ...] = ()
    states: tuple[State, ...] = ()

    def __post_init__(self) -> None:
        if not self.nodes:
            raise PartitionerError("The graph has no nodes.")
        if len(self.index) != len(self.nodes):
            name = next(n.name for i, n in enumerate(self.nodes) if self.index[n.name] != i)
            raise PartitionerError(f"Two nodes are named {name!r}.")
        nodes = [t.producer or 0 for t in self.tensors] + [n for t in self.ties for n in t.nodes]
        tensors = [*self.outputs, *(t for node in self.nodes for t in node.inputs)]
        for state in self.states:
            nodes += state.nodes
            tensors += state.reads + state.writes
        if max(nodes, default=0) >= len(self.nodes) or (
            tensors and max(tensors) >= len(self.tensors)
        ):
            raise PartitionerError("The graph refers to a node or a tensor that it lacks.")
        for index, earlier in enumerate(self.predecessors):
            if earlier and max(earlier) >= index:
                raise PartitionerError(f"{self.nodes[index].name!r} comes before its own input.")
        msgspec.structs.force_setattr(self, "tensors", _named_apart(self.tensors))

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes, inputs {[t.name for t in self.inputs]}>"

    @cached_property
    def index(self) -> dict[str, int]:
        """Each node's position, by name."""
        return {node.name: index for index, node in enumerate(self.nodes)}

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that start on the device, labels included."""
        return tuple(tensor for tensor in self.tensors if tensor.producer is None)

    @cached_property
    def written_back(self) -> list[int]:
        """The tensors that the device needs after a call, to bring its state up to date."""
        return sorted({tensor for state in self.states for tensor in state.writes})

    @cached_property
    def predecessors(self) -> list[set[int]]:
        """For each node, the nodes that no cut may place later than it."""
        producers = [tensor.producer for tensor in self.tensors]
        return [
            {p for t in node.inputs if (p := producers[t]) is not None}.union(node.after)
            for node in self.nodes
        ]

    @cached_property
    def consumers(self) -> list[list[int]]:
        """For each tensor, the nodes that read it, in order."""
        consumers: list[list[int]] = [[] for _ in self.tensors]
        for index, node in enumerate(self.nodes):
            for tensor in set(node.inputs):
                consumers[tensor].append(index)
        return consumers

    @cached_property
    def products(self) -> list[list[int]]:
        """For each node, the tensors that it makes."""
        products: list[list[int]] = [[] for _ in self.nodes]
        for index, tensor in enumerate(self.tensors):
            if tensor.producer is not None:
                products[tensor.producer].append(index)
        return products

    @cached_property
    def cut_points(self) -> list[CutPoint]:
        """Every distinct cut that a node's name gives, from the smallest head to the largest."""
        head: set[int] = set()
        grown = ((node.name, self._grow(head, [i])) for i, node in enumerate(self.nodes))
        return [CutPoint(name, tuple(sorted(added))) for name, added in grown if added]

    def closure(self, nodes: Iterable[int]) -> set[int]:
        """The smallest valid head that holds `nodes`."""
        return self._grow(set(), nodes)

    def count_up_to(self, name: str) -> int:
        """How many nodes have run when the node or module `name` has. For an input, none have."""
        if name in self.index:
            return self.index[name] + 1
        if inside := self._in_module(name):
            return inside[-1] + 1
        if name == "input" or any(tensor.name == name for tensor in self.inputs):
            return 0
        if (inner := without_wrappers(name)) != name:
            return self.count_up_to(inner)
        raise PartitionerError(self._unknown(name))

    def select(self, name: str) -> list[int]:
        """The node `name`, or every node of that module."""
        if found := self._in_module(name) or ([self.index[name]] if name in self.index else []):
            return found
        raise PartitionerError(self._unknown(name))

    def explain(self, tie: Tie) -> str:
        """Such as `conv and conv#2 share the parameter conv.weight`."""
        first = self.nodes[min(tie.nodes)]
        last = self.nodes[max(tie.nodes)]
        return f"{first.name} and {last.name} {tie.reason}"

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph` of the nodes, by name, with their fields as attributes.

        An edge leads to each node from each of its predecessors. Its attribute `tensors` lists what
        passes along it, which is nothing if the edge only keeps the two in order.
        """
        import networkx as nx

        network: Any = nx.DiGraph()
        for node, predecessors in zip(self.nodes, self.predecessors, strict=True):
            network.add_node(node.name, **asdict(node))
            read = [self.tensors[tensor] for tensor in dict.fromkeys(node.inputs)]
            for earlier in sorted(predecessors):
                passed = [tensor for tensor in read if tensor.producer == earlier]
                network.add_edge(self.nodes[earlier].name, node.name, tensors=passed)
        return network

    def _in_module(self, path: str) -> list[int]:
        return [i for i, node in enumerate(self.nodes) if f"{node.module}.".startswith(f"{path}.")]

    def _unknown(self, name: str) -> str:
        parents = (".".join(name.split(".")[:k]) for k in range(1, name.count(".") + 1))
        if whole := next((parent for parent in parents if parent in self.index), None):
            return f"{name!r} lies inside {whole!r}, which stays whole. Cut before or after that."
        kept_whole = f" {self.notes[0]}" if len(self.nodes) <= 2 and self.notes else ""
        return f"No node or module is named {name!r}.{suggest(name, self.index)}{kept_whole}"

    @cached_property
    def _bound_to(self) -> list[set[int]]:
        """For each node, the nodes that join any head that it joins."""
        bound = [set(earlier) for earlier in self.predecessors]
        for tie in self.ties:
            for node, following in zip(tie.nodes, tie.nodes[1:] + tie.nodes[:1], strict=True):
                bound[node].add(following)
        return bound

    def _grow(self, head: set[int], nodes: Iterable[int]) -> set[int]:
        """Add `nodes` and all that they bring to `head`, and return what was new."""
        added = set()
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in head:
                head.add(node)
                added.add(node)
                pending.extend(self._bound_to[node])
        return added
