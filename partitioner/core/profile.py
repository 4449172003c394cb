"""One model, measured on one machine."""

import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec.structs import astuple, replace

from partitioner.core.errors import PartitionerError
from partitioner.core.files import Document
from partitioner.core.graph import Graph
from partitioner.core.memory import Memory
from partitioner.core.tabular import Row, Tabular

Mode = Literal["training", "inference"]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
_NOISY_SPREAD = 0.15
_LARGE_SUM_ERROR = 0.1
# A machine whose speed changes by more than this fraction is pointed out.
LARGE_DRIFT = 0.1


def parse_mode(name: str) -> Mode:
    """`name`, if it is a mode."""
    if name not in ("training", "inference"):
        raise PartitionerError(f"The mode {name!r} is unknown. Use training or inference.")
    return "training" if name == "training" else "inference"


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one node costs in a whole step.

    `head_s` and `tail_s` are its total when only a head, or only a tail, runs on the machine;
    an imported profile has neither. `first_s` is its total in the very first step. Entry k of
    every node's samples comes from the same step.
    """

    forward_s: Seconds
    backward_s: Seconds = 0.0
    update_s: Seconds = 0.0
    head_s: Seconds | None = None
    tail_s: Seconds | None = None
    first_s: Seconds | None = None
    forward_samples_s: tuple[Seconds, ...] = ()
    backward_samples_s: tuple[Seconds, ...] = ()
    update_samples_s: tuple[Seconds, ...] = ()

    @property
    def total_s(self) -> float:
        """Forward, backward and update."""
        return self.forward_s + self.backward_s + self.update_s

    @property
    def in_head_s(self) -> float:
        """What the node costs on the device."""
        return self.total_s if self.head_s is None else self.head_s

    @property
    def in_tail_s(self) -> float:
        """What the node costs on a server."""
        return self.total_s if self.tail_s is None else self.tail_s

    @property
    def samples_s(self) -> list[float]:
        """The node's total in each sampled step."""
        phases = (self.forward_samples_s, self.backward_samples_s, self.update_samples_s)
        return [sum(step) for step in zip(*filter(None, phases), strict=True)]

    def scaled(self, factor: float) -> "Timing":
        """Every time, multiplied by `factor`."""
        return Timing(*(_times(factor, own) for own in astuple(self)))


def _times(factor: float, value: Any) -> Any:
    """A time, a tuple of times or None, multiplied by `factor`."""
    if value and isinstance(value, tuple):
        return tuple(factor * time_s for time_s in value)
    return value and factor * value


class Machine(msgspec.Struct, frozen=True):
    """What was measured on. Nothing here identifies a host or a person."""

    device: str
    processor: str
    accelerator: str | None
    cores: int
    threads: int
    system: str
    versions: dict[str, str]
    settings: dict[str, bool | str]

    def describe(self) -> str:
        """Such as `AMD EPYC, 2 threads`."""
        unit = "threads" if self.threads > 1 else "thread"
        return self.accelerator or f"{self.processor}, {self.threads} {unit}"


class Method(msgspec.Struct, frozen=True, omit_defaults=True):
    """How it was measured. `warmup_steps` leaves the first step out.

    `profile-all` notes a `digest` of the model and of its own options, to know a stale profile by.
    """

    date: str
    clock: str
    dtype: str
    batch_size: int | None
    loss: str | None
    optimizer: str | None
    warmup_steps: int
    samples: int
    halves_timed: int
    digest: str | None = None


class Quality(msgspec.Struct, frozen=True):
    """How far a profile can be trusted.

    `plain_step_s` is the median uninstrumented step, and `sum_error` is how far the sum of the
    nodes lies above it. `spread` is the interquartile range of the sampled steps over their
    median. `drift` is how much slower their last third was than their first. All three are
    fractions. `settled` says whether times stopped falling during the warm-up.
    """

    plain_step_s: Seconds
    sum_error: float
    spread: float
    drift: float
    settled: bool

    @property
    def is_noisy(self) -> bool:
        """Whether something else was probably using the machine."""
        return self.spread > _NOISY_SPREAD or abs(self.sum_error) > _LARGE_SUM_ERROR


class Packing(msgspec.Struct, frozen=True):
    """The time to send and to receive one float32 tensor of each size, apart from the link's."""

    sizes_bytes: tuple[int, ...]
    send_s: tuple[Seconds, ...]
    receive_s: tuple[Seconds, ...]

    def __post_init__(self) -> None:
        sizes = list(self.sizes_bytes)
        if not 0 < len(sizes) == len(self.send_s) == len(self.receive_s):
            raise PartitionerError("Packing costs need one time for each size.")
        if sizes != sorted(sizes) or sizes[0] < 1:
            raise PartitionerError("Packing sizes must be positive and rising.")


class CodecTime(msgspec.Struct, frozen=True):
    """What a family of codecs takes on one made-up tensor, which is the same on every machine."""

    encode_s: Seconds
    decode_s: Seconds


class WireCost(msgspec.Struct, frozen=True):
    """What this machine spends on talking. `call_s` is its end of an empty call after a wait.

    `packing` has the precisions that were timed, and `codec_times` the other codecs, by family.
    Another release may have timed others.
    """

    call_s: Seconds
    packing: dict[str, Packing]
    codec_times: dict[str, CodecTime] = {}

    def __post_init__(self) -> None:
        if "fp32" not in self.packing:
            raise PartitionerError("Packing costs are needed for fp32.")

    def scaled(self, factor: float) -> "WireCost":
        """Every time, multiplied by `factor`."""
        packing = {
            codec: Packing(p.sizes_bytes, _times(factor, p.send_s), _times(factor, p.receive_s))
            for codec, p in self.packing.items()
        }
        codec_times = {
            family: CodecTime(*_times(factor, astuple(own)))
            for family, own in self.codec_times.items()
        }
        return WireCost(factor * self.call_s, packing, codec_times)


class Profile(msgspec.Struct, Document, Tabular, frozen=True, kw_only=True):
    """A graph and each node's timing, which is None where the node was not measured.

    Times already include `scale`. An imported profile has no machine, method, quality, memory
    or wire cost.
    """

    FORMAT: ClassVar[str] = "profile"
    # Version 1 has no state, and does not say which nodes mix. The defaults stand for those.
    VERSION: ClassVar[int] = 2

    model: str
    mode: Mode
    source: Literal["measured", "imported"]
    scale: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    machine: Machine | None = None
    method: Method | None = None
    quality: Quality | None = None
    notes: tuple[str, ...] = ()
    wire: WireCost | None = None
    graph: Graph
    timings: tuple[Timing | None, ...]
    memory: Memory | None = None

    def __post_init__(self) -> None:
        nodes = self.graph.nodes
        if len(self.timings) != len(nodes):
            raise PartitionerError(f"There are {len(self.timings)} timings for {len(nodes)} nodes.")
        if not any(self.timings):
            raise PartitionerError("No node has a timing.")
        counts = set()
        for node, t in zip(nodes, self.timings, strict=True):
            if t is None:
                continue
            for time_s in (t.forward_s, t.backward_s, t.update_s, t.in_head_s, t.in_tail_s):
                if not 0 <= time_s < math.inf:
                    raise PartitionerError(
                        f"{node.name!r} has the time {time_s}. Times are finite and not negative."
                    )
            counts.add(len(t.forward_samples_s))
            counts.update(len(s) for s in (t.backward_samples_s, t.update_samples_s) if s)
        if len(counts) > 1:
            raise PartitionerError("The nodes have different numbers of samples.")
        if self.memory:
            self._check_memory(self.memory)

    def _check_memory(self, memory: Memory) -> None:
        node_count = len(self.graph.nodes)
        moment_count = node_count * (3 if self.mode == "training" else 1)
        if not (
            len(memory.working_bytes) == moment_count
            and len(memory.released) == len(self.graph.tensors)
            and all(
                b.nodes and max(b.nodes) < node_count and b.first <= b.last < moment_count
                for b in memory.blocks
            )
        ):
            raise PartitionerError("The memory record does not fit the graph.")

    def __repr__(self) -> str:
        return f"<Profile of {self.model}, {self.mode}, {self.describe()}>"

    @property
    def total_s(self) -> float:
        """One step of the nodes that were measured."""
        return math.fsum(timing.total_s for timing in self.timings if timing)

    @property
    def real_machine(self) -> Machine | None:
        """The machine that takes these very times. A scaled or imported profile has none."""
        return self.machine if self.scale == 1 else None

    def describe(self) -> str:
        """Where the times come from, such as `measured on AMD EPYC, 2 threads, scaled ×20`."""
        origin = f"measured on {self.machine.describe()}" if self.machine else self.source
        return origin if self.scale == 1 else f"{origin}, scaled ×{self.scale:g}"

    def rows(self) -> list[Row]:
        """One row for each node. Its times are None where it was not measured."""
        graph = self.graph
        return [
            {
                "node": node.name,
                "kind": node.kind,
                "forward_s": timing and timing.forward_s,
                "backward_s": timing and timing.backward_s,
                "update_s": timing and timing.update_s,
                "first_s": timing and timing.first_s,
                "output_bytes": sum(graph.tensors[tensor].size_bytes for tensor in made),
                "parameter_bytes": node.parameter_bytes,
            }
            for node, timing, made in zip(graph.nodes, self.timings, graph.products, strict=True)
        ]

    def scaled(self, factor: float) -> "Profile":
        """A what-if: this machine, taking `factor` times as long."""
        if not 0 < factor < math.inf:
            raise PartitionerError(f"A scale must be positive and finite, and {factor} is not.")
        if factor == 1:
            return self
        quality = self.quality and replace(
            self.quality, plain_step_s=factor * self.quality.plain_step_s
        )
        return replace(
            self,
            scale=self.scale * factor,
            timings=tuple(timing and timing.scaled(factor) for timing in self.timings),
            quality=quality,
            wire=self.wire and self.wire.scaled(factor),
        )
