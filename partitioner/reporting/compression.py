"""Calibrations, and the change that a plan's compression causes, as tables and as text."""

from partitioner.core.calibration import MEANINGS, Basis, Calibration, Change
from partitioner.core.plan import Plan
from partitioner.core.tabular import Row
from partitioner.reporting.table import Column, Table, short_share

CODEC = Column("codec", "Codec")
CHANGE = Column("change", "Change", "share")
BOUND = Column("change_bound", "Bound", "share")


def calibration_lines(calibration: Calibration) -> list[str | Table]:
    """All that `partitioner calibrate` says."""
    basis = calibration.basis
    columns = [
        Column("cut", "Cut after"),
        CODEC,
        Column("size_bytes", "Sent", "bytes"),
        Column("bits_per_value", "Bits a value", "number"),
        CHANGE,
        BOUND,
    ]
    caption = (
        f"The change is the {MEANINGS[basis.measure]}. A plan takes a choice only if its bound is "
        "within --max-change."
    )
    lines: list[str | Table] = [f"{calibration.model}, {calibration.mode}, on {data_of(basis)}", ""]
    lines += [Table(caption, columns, calibration.rows()), "", caption]
    if calibration.pending:
        lines.append(f"It was interrupted, with {len(calibration.pending)} cuts to go.")
    return lines


def change_sentence(change: Change, basis: Basis) -> str:
    """What was measured, how surely, and on what."""
    return (
        f"The {MEANINGS[basis.measure]} was {short_share(change.measured)} on {data_of(basis)} "
        f"(95% interval {short_share(change.low)} to {short_share(change.high)}), and its bound "
        f"is {short_share(change.bound)}."
    )


def change_of(plan: Plan) -> Change:
    """That of a plan made with a calibration, which rounds nothing unless it has codecs."""
    return plan.compression.change if plan.compression else Change(0.0, 0.0, 0.0, 0.0)


def change_cells(plan: Plan) -> Row:
    """The codec, and the change with its interval and bound; nothing without a calibration."""
    if not plan.calibrated_on:
        return {}
    change = change_of(plan)
    return {
        "codec": plan.codec,
        "change": change.measured,
        "change_low": change.low,
        "change_high": change.high,
        "change_bound": change.bound,
    }


def change_words(plan: Plan) -> str:
    """A codec that rounds may show no change in the samples, and is still not exact."""
    change = change_of(plan)
    return f"measured change {short_share(change.measured)}" if change.bound else "exact"


def full_name(plan: Plan) -> str:
    """The cut and, if there is a calibration, how what crosses it is sent."""
    if plan.compression:
        return f"{plan.label} ({change_words(plan)})"
    return f"{plan.cut}, uncompressed" if plan.calibrated_on and plan.crossing else plan.cut


def data_of(basis: Basis) -> str:
    """Such as `250 samples`."""
    answers = "" if basis.answers == basis.samples else f" with {basis.answers} answers"
    return f"{basis.samples} samples{answers}"
