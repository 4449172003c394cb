"""Cuts that were really run, beside what was predicted for them."""

import statistics
from typing import ClassVar, Literal

import msgspec

from partitioner.core.files import Document
from partitioner.core.link import Link
from partitioner.core.profile import Mode, Seconds
from partitioner.core.tabular import Row, Tabular

# A cut is a rival of the chosen one if it took less than this many times as long.
RIVAL_MARGIN = 1.1
# The figure of a plan that is checked: a single step's time, or that between a stream's frames.
Figure = Literal["total_s", "step_s"]


class Parts(msgspec.Struct, frozen=True):
    """A single step's time, by part. `transfer_s` is all the rest: link, round trips and packing.

    With micro-batches the parts overlap, and it is what the other two leave of the total, if any.
    """

    device_s: Seconds
    transfer_s: Seconds
    server_s: Seconds


class VerifiedCut(msgspec.Struct, frozen=True, omit_defaults=True):
    """One cut. `measured_s` is the median of `samples_s`, or for a stream their mean.

    `output_error` is the largest difference from the unsplit model's output in eval mode, as a
    fraction of that output's largest magnitude. A baseline may not be `allowed`.
    """

    name: str
    device_nodes: tuple[str, ...]
    chosen: bool
    predicted_s: Seconds
    measured_s: Seconds
    predicted: Parts
    measured: Parts
    samples_s: tuple[Seconds, ...]
    output_error: float
    allowed: bool = True
    micro_batches: int = 1

    @property
    def error(self) -> float:
        """How far the prediction lies above the measurement, as a fraction of it."""
        return self.predicted_s / self.measured_s - 1


class Verification(msgspec.Struct, Document, Tabular, frozen=True, kw_only=True):
    """The result of `verify`.

    `regret` is how much slower the chosen cut was than the cut named `fastest`, as a fraction,
    when the finalists were timed again in turns; without `rivals` there were none, and it is 0.
    `emulated` says that the link was paced. Each cut's predicted and measured time is the plan's
    `figure`.
    """

    FORMAT: ClassVar[str] = "verification"
    VERSION: ClassVar[int] = 2

    model: str
    mode: Mode
    link: Link
    precision: str
    emulated: bool
    cuts: tuple[VerifiedCut, ...]
    fastest: str
    regret: float
    figure: Figure = "total_s"
    batch_size: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def rivals(self) -> list[VerifiedCut]:
        """The allowed cuts that came close enough to the chosen one to be timed against it."""
        chosen_s = max((cut.measured_s for cut in self.cuts if cut.chosen), default=0.0)
        others = (cut for cut in self.cuts if cut.allowed and not cut.chosen)
        return [cut for cut in others if cut.measured_s < RIVAL_MARGIN * chosen_s]

    @property
    def gain_from_micro_batches(self) -> float | None:
        """How many times as fast the chosen plan was as the fastest allowed one without them."""
        chosen_s = [cut.measured_s for cut in self.cuts if cut.chosen and cut.micro_batches > 1]
        whole_s = [cut.measured_s for cut in self.cuts if cut.allowed and cut.micro_batches == 1]
        return min(whole_s) / chosen_s[0] if chosen_s and whole_s else None

    @property
    def median_error(self) -> float:
        """The median size of the cuts' errors."""
        return statistics.median(abs(cut.error) for cut in self.cuts)

    @property
    def worst_error(self) -> float:
        """The largest size of the cuts' errors."""
        return max(abs(cut.error) for cut in self.cuts)

    def rows(self) -> list[Row]:
        """One row for each cut."""
        return [
            {"cut": cut.name, "chosen": cut.chosen, "allowed": cut.allowed}
            | {"predicted_s": cut.predicted_s, "measured_s": cut.measured_s, "error": cut.error}
            | {f"predicted_{part}": s for part, s in msgspec.structs.asdict(cut.predicted).items()}
            | {f"measured_{part}": s for part, s in msgspec.structs.asdict(cut.measured).items()}
            | {"output_error": cut.output_error, "figure": self.figure}
            for cut in self.cuts
        ]
