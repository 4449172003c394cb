"""The headers of the messages between a client and a server."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from partitioner.core.fits import Fit
from partitioner.core.graph import Graph
from partitioner.core.profile import Machine, Mode
from partitioner.core.schedule import MOST_MICRO_BATCHES

EVERY_TENSOR = "*"
# The most cuts that one client may move between.
MOST_CUTS = 32
# The root of a place, and its keys.
Address = tuple[str, tuple[str | int, ...]]
Shapes = list[tuple[int, ...]]
# For each parameter that trains, by key: its optimizer's class and its group's settings.
Updates = dict[str, dict[str, Any]]


class Blueprint(msgspec.Struct):
    """One traced path in one mode: its graph, each node's settings, and each stage's nodes.

    The example's path has the `number` 0. `cut` tells a client's cuts apart, from 0.
    """

    mode: Mode
    number: int
    graph: Graph
    settings: list[dict[str, str]]
    stages: list[list[int]]
    cut: int = 0


class Entry(msgspec.Struct):
    """A Python value and its place, as `values` writes them, or what a list `appends`."""

    address: Address
    value: Any
    appends: bool = False


class Mark(msgspec.Struct, array_like=True):
    """What tells one tensor from another. `sums` is empty unless it holds finite floats."""

    checksum: int
    norm: float
    sums: tuple[float, ...]


class Weights(msgspec.Struct):
    """A mark for each key, and the kind of machine on which the model was built.

    The keys in `extra` are not in the `state_dict`, and count only where the server uses them.
    """

    platform: str
    marks: dict[str, Mark]
    extra: dict[str, Mark] = {}


class Coding(msgspec.Struct):
    """The names of the codecs for tensors and for their gradients, and what those were fitted with.

    Each key is the name of a tensor that goes up, or `EVERY_TENSOR`. All else has the `precision`.
    A `sample_codec` takes the place of all those while the two sides are compared.
    """

    precision: str = "fp32"
    codecs: dict[str, str] = {}
    gradient_codecs: dict[str, str] = {}
    fits: dict[str, Fit] = {}
    sample_codec: str | None = None


class Open(msgspec.Struct):
    """The client chooses the key `session`. Unless `keep`, the trained tail is never saved.

    `optimizer_state` has a checksum for each entry of the state that the optimizer starts with. If
    the client `leads`, the server takes on the numbers in `updates`, and does not compare them.
    `wrappers` are what the keys of the client's `state_dict` start with. A client that follows its
    link has the stages of `other_cuts` too. There is one of the `codings` for each cut.
    """

    session: str
    blueprints: list[Blueprint]
    weights: Weights
    updates: Updates
    optimizer_state: dict[str, int]
    codings: Annotated[list[Coding], msgspec.Meta(min_length=1, max_length=MOST_CUTS)]
    keep: bool
    leads: bool = False
    wrappers: list[str] = []
    other_cuts: Annotated[list[list[list[int]]], msgspec.Meta(max_length=MOST_CUTS - 1)] = []

    def every_blueprint(self) -> list[Blueprint]:
        """Those of the other cuts too, whose graph crosses only once."""
        others = enumerate(self.other_cuts, 1)
        first = self.blueprints[0]
        return [*self.blueprints, *(replace(first, stages=own, cut=cut) for cut, own in others)]


class Opened(msgspec.Struct):
    """`state` are the places at which the tail is to start from the client's values."""

    max_message_bytes: int
    platform: str
    machine: Machine
    state: list[Address]


class Put(msgspec.Struct):
    """Settings and state for the client's own copy of the model. The message has their tensors."""

    session: str
    entries: list[Entry]


class Sample(msgspec.Struct):
    """Try the example's stage on the message's tensors, and leave no trace."""

    session: str
    mode: Mode
    shapes: Shapes
    cut: int = 0


class Sampled(msgspec.Struct):
    """Some values of each tensor, by its index in the graph, and digests of the loss's code.

    `gradients` has some values of the loss's gradient, for each tensor that it reads.
    """

    samples: dict[int, list[float]]
    gradients: dict[int, list[float]]
    loss_code: dict[str, str]


class Ready(msgspec.Struct):
    """The session has the client's settings, and the two sides agree. Only now may it run."""

    session: str


class Trace(msgspec.Struct):
    """Trace the path of a call that the client describes, as `retracing` explains.

    `settings` are the values that the client has changed since it connected. `state` are the places
    that traced code changes, with whether it reads them. Other paths than `kept` are forgotten.
    """

    session: str
    blueprint: Blueprint
    call: Any
    settings: list[Entry]
    state: list[tuple[Address, bool]]
    old_state: list[Entry]
    answers: dict[str, list[Any]]
    kept: list[int] = []


class Part(msgspec.Struct, frozen=True, array_like=True):
    """Micro-batch `number` of the `count` in a training `step`. Its loss counts `weight` times."""

    step: int = 0
    number: Annotated[int, msgspec.Meta(ge=0, lt=MOST_MICRO_BATCHES)] = 0
    count: Annotated[int, msgspec.Meta(ge=1, le=MOST_MICRO_BATCHES)] = 1
    weight: float = 1.0


class Run(msgspec.Struct, omit_defaults=True):
    """Run the server's stage of the path `number`, or with `backward` finish a U-shaped step.

    `sequence` rises with each request, so that one sent twice runs once. The client will send none
    again that is below `oldest`. A `tentative` run can be taken back by a request to `undo`. A
    micro-batch whose path `skips` the server only says so. `updates` is empty unless the client's
    optimizer has changed.
    """

    session: str
    mode: Mode
    number: int = 0
    cut: int = 0
    shapes: Shapes = []
    sequence: int = 0
    oldest: int = 0
    part: Part = Part()
    backward: bool = False
    tentative: bool = False
    undo: bool = False
    skips: bool = False
    # The names of the client's own lists that the stage appends to.
    logs: list[str] = []
    # The tensors whose gradient is wanted only where they are not zero.
    sparse: list[str] = []
    lr: float | None = None
    updates: Updates = {}


class Ran(msgspec.Struct):
    """`stepped` is true if the request ended in a step of the server's optimizer.

    `state` is what the tail has changed. If the call takes another path, `other_path` says why,
    and has the values that were found.
    """

    compute_s: float
    shapes: Shapes = []
    stepped: bool = False
    state: list[Entry] = []
    logs: dict[str, list[Any]] = {}
    other_path: tuple[str, dict[str, Any]] | None = None


class Fetch(msgspec.Struct):
    """Ask for the tail's tensors, from the one at position `start` on.

    Or for its `optimizer`'s state, or for the tensors of its own state that have the `numbers`.
    """

    session: str
    start: int = 0
    optimizer: bool = False
    numbers: list[int] = []


class Fetched(msgspec.Struct):
    """`steps` is how many the tail has been trained for."""

    remaining: int
    steps: int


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
