"""One model, measured on one machine."""

import bisect
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec.structs import astuple, replace

from partitioner.core.errors import PartitionerError
from partitioner.core.files import Document
from partitioner.core.graph import Graph
from partitioner.core.interpolation import (
    REACH,
    Blend,
    graph_between,
    memory_between,
    structural_difference,
)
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
    every node's samples comes from the same step. `accumulate_s` is no part of a step: it is what
    adding the node's gradients to earlier ones takes, which only a profile of several sizes has.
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
    accumulate_s: Seconds | None = None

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


def _timing_between(low: Timing | None, high: Timing | None, blend: Blend) -> Timing | None:
    def between(at_low: Any, at_high: Any) -> Any:
        if isinstance(at_low, tuple):
            return tuple(map(blend.of, at_low, at_high))
        return None if at_low is None or at_high is None else blend.of(at_low, at_high)

    if low is None or high is None:
        return None
    return Timing(*map(between, astuple(low), astuple(high)))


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
    `estimated_from` has the two measured batch sizes, if `batch_size` itself was not measured.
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
    estimated_from: tuple[int, int] | None = None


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

    A profile of several batch sizes is that of one of them, and holds the rest as `other_sizes`.
    It `is_divisible` if micro-batches give the whole batch's result. If they do not, `coupling`
    says why, and None means that nobody has checked.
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
    is_divisible: bool | None = None
    coupling: str | None = None
    other_sizes: tuple["Profile", ...] = ()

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
        if self.other_sizes:
            self._check_sizes()

    def _check_sizes(self) -> None:
        if len(self._by_size()) <= len(self.other_sizes):
            raise PartitionerError("Each of a profile's batch sizes must be known, and held once.")
        for other in self.other_sizes:
            if other.other_sizes or (other.mode, other.scale) != (self.mode, self.scale):
                raise PartitionerError("A profile's batch sizes must have one mode and one scale.")
            check_same_structure({self.batch_size: self.graph, other.batch_size: other.graph})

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
    def batch_size(self) -> int | None:
        """The batch that `graph`, `timings` and `memory` are of, if it is known."""
        return self.method.batch_size if self.method else None

    @property
    def batch_sizes(self) -> list[int]:
        """Every batch size that the profile holds, in rising order."""
        return list(self._by_size())

    @property
    def batch_range(self) -> range:
        """The batch sizes that `at_batch` takes: those between the measured ones, or near them."""
        if len(sizes := self.batch_sizes) < 2:
            return range(sizes[0], sizes[0] + 1) if sizes else range(0)
        return range(math.ceil(sizes[0] / REACH), math.floor(sizes[-1] * REACH) + 1)

    def at_batch(self, size: int) -> "Profile":
        """An ordinary profile of that batch: as measured, or else from the two nearest sizes."""
        if isinstance(size, bool) or size not in self.batch_range:
            raise PartitionerError(self._out_of_reach(size))
        size = int(size)
        measured = self._by_size()
        if size in measured:
            return replace(measured[size], other_sizes=()) if self.other_sizes else self
        sizes = list(measured)
        above = min(max(bisect.bisect(sizes, size), 1), len(sizes) - 1)
        blend = Blend(size, sizes[above - 1], sizes[above])
        graph = graph_between({own: profile.graph for own, profile in measured.items()}, blend)
        return _profile_between(measured[blend.low], measured[blend.high], graph, blend)

    def with_own_batch(self, size: int) -> "Profile":
        """The same measurements, as the profile of one of `batch_sizes`."""
        return combine([self.at_batch(own) for own in self.batch_sizes], size)

    def _by_size(self) -> dict[int, "Profile"]:
        known = {own.batch_size: own for own in (self, *self.other_sizes) if own.batch_size}
        return dict(sorted(known.items()))

    def _out_of_reach(self, size: object) -> str:
        if not (sizes := self.batch_sizes):
            return f"The profile of {self.model} does not know its batch, so it has no other."
        if len(sizes) == 1:
            reach = f"{sizes[0]} only"
        else:
            first = self.batch_range[0]
            last = self.batch_range[-1]
            reach = (
                f"{', '.join(map(str, sizes))}, and can price whole sizes from {first} to {last}"
            )
        said = f"{self.model} was measured with a batch of {reach}, not {size!r}."
        if type(size) is not int or size < 1:
            return said
        return f"{said} Profile it with --batch {','.join(map(str, sorted([*sizes, size])))}."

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
            other_sizes=tuple(other.scaled(factor) for other in self.other_sizes),
        )


def combine(profiles: Sequence[Profile], own_size: int) -> Profile:
    """One profile from ordinary ones of several batch sizes. `own_size` is one of those."""
    own = next(profile for profile in profiles if profile.batch_size == own_size)
    return replace(own, other_sizes=tuple(profile for profile in profiles if profile is not own))


def check_same_structure(graphs: dict[Any, Graph]) -> None:
    """Raise unless the graphs of these batch sizes differ only in their tensors' lengths."""
    (size, graph), *others = graphs.items()
    for other_size, other in others:
        if how := structural_difference(graph, other):
            raise PartitionerError(
                f"The model runs differently at batches of {size} and {other_size}: {how}. One "
                "profile cannot hold both, so profile them apart."
            )


def _profile_between(low: Profile, high: Profile, graph: Graph, blend: Blend) -> Profile:
    assert low.method and high.method
    method = replace(
        high.method,
        batch_size=blend.size,
        samples=min(low.method.samples, high.method.samples),
        estimated_from=(blend.low, blend.high),
    )
    quality = None
    if low.quality and high.quality:
        quality = Quality(
            blend.of(low.quality.plain_step_s, high.quality.plain_step_s),
            max(low.quality.sum_error, high.quality.sum_error, key=abs),
            max(low.quality.spread, high.quality.spread),
            max(low.quality.drift, high.quality.drift, key=abs),
            low.quality.settled and high.quality.settled,
        )
    how = "interpolated between" if blend.low < blend.size < blend.high else "extrapolated from"
    note = f"A batch of {blend.size} was not measured. It is {how} {blend.low} and {blend.high}."
    pairs = zip(low.timings, high.timings, strict=True)
    return replace(
        high,
        method=method,
        quality=quality,
        notes=(*dict.fromkeys(low.notes + high.notes), note),
        graph=graph,
        timings=tuple(_timing_between(*pair, blend) for pair in pairs),
        memory=low.memory and high.memory and memory_between(low.memory, high.memory, blend),
        other_sizes=(),
    )
