"""All that a report is made from, which it keeps so that it can be made again."""

from typing import ClassVar, Literal

import msgspec

from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError
from partitioner.core.files import Document
from partitioner.core.link import Link
from partitioner.core.options import Options
from partitioner.core.profile import Profile
from partitioner.core.verification import Verification

# The widths of a column and of the page's text in IEEEtran and in acmart's sigconf, in TeX points.
_WIDTHS_PT = {"ieee": {"single": 252.0, "double": 516.0}, "acm": {"single": 241.1, "double": 506.2}}
_MOST_LINKS = 6


class Case(msgspec.Struct, frozen=True):
    """One workload on each machine."""

    name: str
    device: Profile
    server: Profile
    edge: Profile | None = None
    calibration: Calibration | None = None


class Recipe(msgspec.Struct, Document, frozen=True, kw_only=True):
    """`from_bps` and `to_bps` bound the sweep."""

    FORMAT: ClassVar[str] = "report"
    # This rises with the version of a profile, since the cases hold profiles.
    VERSION: ClassVar[int] = 2

    style: Literal["ieee", "acm"]
    width: Literal["single", "double"]
    links: tuple[Link, ...]
    from_bps: float
    to_bps: float
    options: Options
    verifications: tuple[Verification, ...]
    cases: tuple[Case, ...]

    def __post_init__(self) -> None:
        if self.style not in _WIDTHS_PT or self.width not in ("single", "double"):
            raise PartitionerError("The style is ieee or acm, and the width single or double.")
        if not self.cases or not 1 <= len(self.links) <= _MOST_LINKS:
            raise PartitionerError(f"A report needs profiles, and from 1 to {_MOST_LINKS} links.")
        if self.options.has_auto or self.options.micro_batches != 1:
            raise PartitionerError(
                "A report shows steps of one batch size whose parts do not overlap. Leave out "
                "--micro-batches, and give --batch-size a number if any."
            )
        if self.options.max_change is not None and not self.is_calibrated:
            raise PartitionerError("--max-change needs a --calibration, which measures the change.")

    @property
    def is_calibrated(self) -> bool:
        """Whether any workload has a calibration."""
        return any(case.calibration for case in self.cases)

    @property
    def width_in(self) -> float:
        """The width of a figure."""
        return _WIDTHS_PT[self.style][self.width] / 72.27
