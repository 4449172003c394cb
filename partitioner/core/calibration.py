"""What compressing one model's tensors saves, and how much it changes the answers."""

import math
from typing import Annotated, ClassVar, Literal

import msgspec

from partitioner.core.errors import PartitionerError
from partitioner.core.files import Document
from partitioner.core.fits import Fit
from partitioner.core.graph import Graph
from partitioner.core.profile import CodecTime, Machine, Mode, Seconds
from partitioner.core.tabular import Row, Tabular
from partitioner.core.units import format_share

Measure = Literal["answers", "metric", "error", "gradient"]
Size = Annotated[float, msgspec.Meta(ge=0)]
# What a change is, in words.
MEANINGS: dict[Measure, str] = {
    "answers": "share of changed answers",
    "metric": "drop in the metric",
    "error": "relative error of the outputs",
    "gradient": "drop in the cosine of the weights' gradient",
}
DEFAULT_MAX_CHANGE = 0.01
# With enough data, a change of the whole budget would show at least once in this share of cases.
CHANCE_TO_SHOW = 0.9
# Fewer calls say too little about how far one call's change is from the next one's.
FEWEST_CALLS = 16
# Rounding on another processor moves a summary of the weights by less than this.
_SAME_WEIGHTS = 1e-3


def answers_needed(max_change: float) -> float:
    """How many answers it takes for so small a change to be likely to show in one of them."""
    return math.log(1 - CHANCE_TO_SHOW) / math.log1p(-max_change) if max_change < 1 else 1.0


class Change(msgspec.Struct, frozen=True):
    """The `measured` change, and its 95% interval from `low` to `high`.

    `bound` is what is held against a budget. It is at least the measured change, and allows for a
    measurement that was lucky.
    """

    measured: float
    low: float
    high: float
    bound: float

    def __post_init__(self) -> None:
        if not self.bound >= max(0, self.measured):
            raise PartitionerError("A change's bound is below 0, or below what was measured.")


class Sending(msgspec.Struct, frozen=True):
    """One tensor of the example's size, or its gradient, through one codec.

    `size_bytes` is a mean, with its 95% interval. The times are medians on the calibrating machine.
    """

    codec: str
    size_bytes: Size
    low_bytes: Size
    high_bytes: Size
    encode_s: Seconds
    decode_s: Seconds


class CodedTensor(msgspec.Struct, frozen=True):
    """How a tensor goes up, and how its gradient comes back."""

    tensor: str
    value: Sending
    gradient: Sending | None = None


class Choice(msgspec.Struct, frozen=True):
    """One cut with one set of codecs, as measured together. `cut` is a node's name, or `input`."""

    cut: str
    tensors: tuple[CodedTensor, ...]
    change: Change

    @property
    def sendings(self) -> list[Sending]:
        """Those of the tensors, and then those of the gradients."""
        gradients = [coded.gradient for coded in self.tensors if coded.gradient]
        return [coded.value for coded in self.tensors] + gradients

    @property
    def codec(self) -> str:
        """The codecs' names, each once, such as `signs:0.5 + unbiased:1`."""
        return " + ".join(dict.fromkeys(sending.codec for sending in self.sendings))

    @property
    def size_bytes(self) -> float:
        """Both directions together."""
        return sum(sending.size_bytes for sending in self.sendings)


class Basis(msgspec.Struct, frozen=True):
    """What a change was measured on: so many `samples`, in so many `calls`.

    A sample has several `answers` if the model gives one for each token or pixel. `weights` are a
    few sums over the model's weights, by which other weights are noticed.
    """

    measure: Measure
    samples: int
    calls: int
    answers: int
    weights: tuple[float, ...]

    def has_weights(self, summary: tuple[float, ...]) -> bool:
        """Whether `summary` is that of the same weights."""
        if len(summary) != len(self.weights):
            return False
        pairs = zip(self.weights, summary, strict=True)
        return all(math.isclose(own, other, abs_tol=_SAME_WEIGHTS) for own, other in pairs)

    def check_enough_for(self, max_change: float) -> None:
        """Raise, with the number needed, if so small a change could have gone unseen."""
        if not max_change:
            return  # Only lossless codecs can be chosen.
        needed = math.ceil(self.samples * FEWEST_CALLS / self.calls)
        if self.measure in ("answers", "metric"):
            answers = answers_needed(max_change)
            needed = max(needed, math.ceil(answers * self.samples / self.answers))
        if self.samples < needed:
            raise PartitionerError(
                f"{self.samples} samples are too few to show a change of at most "
                f"{format_share(max_change)}. Calibrate on at least {needed}."
            )


class Calibration(msgspec.Struct, Document, Tabular, frozen=True, kw_only=True):
    """One model's `choices`, measured on data of which nothing is kept.

    `fits` has what the codecs learnt about each tensor. `step_s` is one step of the example on the
    calibrating `machine`, and `codec_times` are as in a profile: with those, the choices' times are
    carried over to other machines. `pending` are the cuts that an interrupted run has yet to
    measure, and `digest` tells whether another run has the same weights, data and options.
    """

    FORMAT: ClassVar[str] = "calibration"

    model: str
    mode: Mode
    date: str
    basis: Basis
    batch_size: int | None
    machine: Machine
    step_s: Seconds
    codec_times: dict[str, CodecTime]
    digest: str
    pending: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()
    graph: Graph
    fits: dict[str, Fit] = {}

    def __post_init__(self) -> None:
        names = {tensor.name for tensor in self.graph.tensors}
        if any(coded.tensor not in names for choice in self.choices for coded in choice.tensors):
            raise PartitionerError("A choice names a tensor that the graph lacks.")
        if min(self.basis.samples, self.basis.calls, self.basis.answers) < 1:
            raise PartitionerError("It was measured on no samples.")

    def __repr__(self) -> str:
        return (
            f"<Calibration of {self.model}, {self.mode}: {len(self.choices)} choices, "
            f"{self.basis.samples} samples>"
        )

    def rows(self) -> list[Row]:
        """One row for each choice. `bits_per_value` counts gradients' values too."""
        counts = {tensor.name: math.prod(tensor.shape or ()) for tensor in self.graph.tensors}
        rows = []
        for choice in self.choices:
            count = sum(counts[t.tensor] * (2 if t.gradient else 1) for t in choice.tensors)
            rows.append(
                {
                    "cut": choice.cut,
                    "codec": choice.codec,
                    "size_bytes": choice.size_bytes,
                    "bits_per_value": 8 * choice.size_bytes / max(count, 1),
                    "change": choice.change.measured,
                    "change_low": choice.change.low,
                    "change_high": choice.change.high,
                    "change_bound": choice.change.bound,
                }
            )
        return rows
