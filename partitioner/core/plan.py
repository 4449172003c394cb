"""A cut with its price, and the answers that are made of several."""

from bisect import bisect_right
from typing import ClassVar, Literal, NamedTuple

import msgspec

from partitioner.core.calibration import Basis, Choice
from partitioner.core.files import Document
from partitioner.core.fits import Fit
from partitioner.core.link import Link
from partitioner.core.options import MachineName, Options
from partitioner.core.profile import Mode
from partitioner.core.tabular import Row, Tabular
from partitioner.core.units import format_rate, format_seconds

# That the raw input leaves the device, that the labels do, that a machine is scaled, or any other.
NoteKind = Literal["raw_input", "labels", "scale", "caveat"]


class Note(NamedTuple):
    """A sentence for the reader of a plan. Code decides by its `kind`, and never reads its text."""

    kind: NoteKind
    text: str


class Stage(msgspec.Struct, frozen=True):
    """The nodes that run together on one machine, in order. There may be none."""

    machine: MachineName
    nodes: tuple[str, ...]


class Crossing(msgspec.Struct, frozen=True):
    """A tensor that passes one link. Its gradient comes back, if it has one."""

    tensor: str
    source: MachineName
    destination: MachineName
    size_bytes: int
    gradient_bytes: int
    # None for one that crosses as it is.
    codec: str | None = None
    gradient_codec: str | None = None


class Baselines(msgspec.Struct, frozen=True, omit_defaults=True):
    """The latency of not splitting, whatever the constraints; None where not measured.

    `forbidden` has each machine on which running the whole model would break a constraint.
    With a calibration there are two more: the best allowed cut without compression, and all on the
    server with the best of the input's codecs that keep within the change allowed. None of them has
    micro-batches. A plan that has any is also compared with the best that has none, `sequential_s`.
    """

    all_device_s: float | None
    all_server_s: float | None
    forbidden: tuple[MachineName, ...] = ()
    uncompressed_s: float | None = None
    compressed_input_s: float | None = None
    compressed_input_codec: str | None = None
    compressed_input_forbidden: bool = False
    sequential_s: float | None = None


class Plan(msgspec.Struct, Document, Tabular, frozen=True, kw_only=True):
    """Where each node runs, and what one step then costs.

    `total_s` is the sum of the seven times that follow it. With three tiers, those of the link
    add up both hops. `step_s` is the time between steps in a full pipeline, and `epoch_s` is for
    steps that do not overlap. `sources` says where each machine's times come from. The objective
    is within the fraction `gap` of the best possible; `status` is `priced` where nothing is proven,
    as for a cut that was named. `device_type` is what the device was measured on (`cpu`, `cuda` or
    `mps`), or None for a scaled or imported profile. `note_kinds` has the kind of each of `notes`.

    `change` is how much the answers change: 0 if nothing is rounded, and None if that was not
    measured. `compression` is the calibration's choice, if the plan has one, and `fits` are what
    its codecs need. `calibrated_on` is None if no calibration was given.

    A step takes `batch_size` samples, which is None if the profiles do not say, and runs as
    `micro_batches` equal parts. With several, each of the seven times and each size is a sum over
    them, apart from `round_trip_s`, and `total_s` is less than the times' sum by `overlap_s`.
    """

    FORMAT: ClassVar[str] = "plan"
    VERSION: ClassVar[int] = 2

    model: str
    mode: Mode
    cut: str
    status: Literal["optimal", "time limit", "priced"]
    gap: float | None
    total_s: float
    device_s: float
    up_s: float
    edge_s: float
    server_s: float
    down_s: float
    round_trip_s: float
    packing_s: float
    step_s: float
    epoch_s: float | None
    energy_j: float | None
    up_bytes: int
    down_bytes: int
    device_memory_bytes: int | None
    baselines: Baselines
    crossing: tuple[Crossing, ...]
    device_nodes: tuple[str, ...]
    stages: tuple[Stage, ...]
    sources: dict[MachineName, str]
    device_type: str | None
    link: Link
    options: Options
    violations: tuple[str, ...]
    notes: tuple[str, ...]
    note_kinds: tuple[NoteKind, ...]
    change: float | None = None
    compression: Choice | None = None
    calibrated_on: Basis | None = None
    fits: dict[str, Fit] = {}
    batch_size: int | None = None
    micro_batches: int = 1
    overlap_s: float = 0.0

    def __repr__(self) -> str:
        total = format_seconds(self.total_s)
        sources = "; ".join(f"{machine} {source}" for machine, source in self.sources.items())
        return f"<Plan for {self.model}, {self.mode}: {self.label}, {total} predicted ({sources})>"

    @property
    def codec(self) -> str:
        """The names of the calibrated codecs, or nothing if there are none."""
        return self.compression.codec if self.compression else ""

    @property
    def label(self) -> str:
        """The cut and how it runs, such as `after layer2, step:0.5, 4 micro-batches`."""
        parts = [self.cut]
        if self.codec:
            parts.append(self.codec)
        if self.micro_batches > 1:
            parts.append(f"{self.micro_batches} micro-batches")
        return ", ".join(parts)

    def runs_like(self, other: "Plan") -> bool:
        """Whether both have the same cut, codecs and micro-batches, whatever their links."""
        return (
            self.stages == other.stages
            and self.compression == other.compression
            and self.micro_batches == other.micro_batches
        )

    @property
    def is_split(self) -> bool:
        """Whether more than one stage has nodes."""
        return sum(bool(stage.nodes) for stage in self.stages) > 1

    @property
    def transfer_s(self) -> float:
        """Everything but computing: both directions, round trips and packing."""
        return self.up_s + self.down_s + self.round_trip_s + self.packing_s

    @property
    def value(self) -> float:
        """What the objective minimizes: `total_s`, `energy_j` or `step_s`."""
        values = {"latency": self.total_s, "energy": self.energy_j, "throughput": self.step_s}
        return values[self.options.objective] or 0.0

    def notes_without(self, *kinds: NoteKind) -> list[str]:
        """The notes of all other kinds."""
        notes = zip(self.note_kinds, self.notes, strict=True)
        return [text for kind, text in notes if kind not in kinds]

    def rows(self) -> list[Row]:
        """One row, with the cut and its numbers."""
        fields = msgspec.structs.asdict(self)
        units = ("_s", "_j", "_bytes")
        numbers = {k: v for k, v in fields.items() if k.endswith(units) and v is not None}
        if self.options.micro_batches == 1:
            del numbers["overlap_s"]
        else:
            numbers["micro_batches"] = self.micro_batches
        if self.calibrated_on:
            numbers |= {"codec": self.codec, "change": self.change}
        return [{"cut": self.cut} | numbers | {"allowed": not self.violations}]


class Plans(tuple[Plan, ...], Tabular):
    """Several plans, which make one table."""

    def __repr__(self) -> str:
        return f"<{len(self)} plans>"

    def rows(self) -> list[Row]:
        """One row for each plan."""
        return [row for plan in self for row in plan.rows()]


class Region(msgspec.Struct, frozen=True):
    """A range of uplinks with one best cut. `plan` is its price at `from_bps`."""

    from_bps: float
    to_bps: float
    cut: str
    device_nodes: tuple[str, ...]
    plan: Plan


class Sweep(msgspec.Struct, Tabular, frozen=True):
    """The best cut at every uplink in a range, in rising order."""

    regions: tuple[Region, ...]

    def __repr__(self) -> str:
        low = format_rate(self.regions[0].from_bps)
        high = format_rate(self.regions[-1].to_bps)
        return f"<Sweep of {self.regions[0].plan.model}, {low} to {high}>"

    def at(self, uplink_bps: float) -> Region:
        """The region that holds `uplink_bps`, or the nearest one."""
        return self.regions[bisect_right([r.from_bps for r in self.regions[1:]], uplink_bps)]

    def rows(self) -> list[Row]:
        """One row for each region."""
        return [
            {"from_bps": r.from_bps, "to_bps": r.to_bps, "cut": r.cut, "up_bytes": r.plan.up_bytes}
            | ({"codec": r.plan.codec, "change": r.plan.change} if r.plan.calibrated_on else {})
            for r in self.regions
        ]


class RunnerUp(msgspec.Struct, frozen=True):
    """A next-best cut. `tied` is None when the profiles have no samples to judge noise by."""

    plan: Plan
    tied: bool | None


class RateTracePlan(msgspec.Struct, frozen=True):
    """The best fixed cut along a rate trace, against planning again in every interval.

    The figures of `fixed` are means over the rate trace, and its link has the steady rates that
    give them. `replanned` is the mean of the objective when the steps that begin in each interval
    have a cut of their own, chosen with the rates ahead known.
    """

    fixed: Plan
    replanned: float
    gain: float
    switches: int
    duration_s: float
