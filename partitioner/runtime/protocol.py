"""The headers of the messages between a client and a server."""

from typing import Any

import msgspec

from partitioner.core.graph import Graph
from partitioner.core.precision import Precision
from partitioner.core.profile import Machine, Mode

Shapes = list[tuple[int, ...]]
# For each parameter that trains, by key: its optimizer's class and its group's settings.
Updates = dict[str, dict[str, Any]]


class Blueprint(msgspec.Struct):
    """A traced model in one mode: its graph, each node's settings, and each stage's nodes."""

    graph: Graph
    settings: list[dict[str, str]]
    stages: list[list[int]]


class Mark(msgspec.Struct, array_like=True):
    """What tells one tensor from another. `sums` is empty unless it holds finite floats."""

    checksum: int
    norm: float
    sums: tuple[float, ...]


class Weights(msgspec.Struct):
    """A mark for each key, and the kind of machine on which the model was built."""

    platform: str
    marks: dict[str, Mark]


class Open(msgspec.Struct):
    """The client chooses the key `session`. Unless `keep`, the trained tail is never saved.

    `optimizer_state` has a checksum for each entry of the state that the optimizer starts with.
    Where the loss runs on the server, the message's tensors are the example's labels.
    """

    session: str
    blueprints: dict[Mode, Blueprint]
    weights: Weights
    updates: Updates
    optimizer_state: dict[str, int]
    loss_sample: list[float]
    precision: Precision
    keep: bool


class Opened(msgspec.Struct):
    max_message_bytes: int
    machine: Machine


class Run(msgspec.Struct):
    """Run the server's stage, or with `backward` finish a U-shaped step.

    `sequence` rises with each request, so that one sent twice runs once. `resized` has the
    example's and this call's length of each later input axis that differs, such as a sequence's.
    `updates` is empty unless the client's optimizer has changed.
    """

    session: str
    mode: Mode
    batch_size: int
    shapes: Shapes = []
    sequence: int = 0
    backward: bool = False
    lr: float | None = None
    updates: Updates = {}
    resized: list[tuple[int, int]] = []


class Ran(msgspec.Struct):
    """`stepped` is true if the request ended in a step of the server's optimizer."""

    compute_s: float
    shapes: Shapes = []
    stepped: bool = False


class Fetch(msgspec.Struct):
    """Ask for the tail's tensors or its optimizer's state, from the one at position `start` on."""

    session: str
    start: int = 0
    optimizer: bool = False


class Fetched(msgspec.Struct):
    """`attributes` has, by module, the plain attributes that the tail changed as it ran.

    `steps` is how many the tail has been trained for.
    """

    remaining: int
    steps: int
    attributes: dict[str, dict[str, Any]]


class Load(msgspec.Struct):
    """The message's tensors are state for the tail's optimizer. The `first` drops all it had."""

    session: str
    first: bool


class Close(msgspec.Struct):
    """The client has the whole tail as it was after `fetched_steps`."""

    session: str
    fetched_steps: int


class Closed(msgspec.Struct):
    """`saved` is the file on the server that holds the tail, if one was written."""

    saved: str | None


def with_tuples(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings as they were sent: JSON turns tuples into lists."""
    return {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
