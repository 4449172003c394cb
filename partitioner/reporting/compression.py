"""Calibrations, and the change that a plan's compression causes, as tables and as text."""

from partitioner.core.calibration import MEANINGS, Basis, Calibration, Change
from partitioner.core.units import format_share
from partitioner.reporting.table import Column, Table

CODEC = Column("codec", "Codec")
CHANGE = Column("change", "Change", "percent")


def calibration_lines(calibration: Calibration) -> list[str | Table]:
    """All that `partitioner calibrate` says."""
    basis = calibration.basis
    columns = [
        Column("cut", "Cut after"),
        CODEC,
        Column("size_bytes", "Sent", "bytes"),
        Column("bits_per_value", "Bits a value", "number"),
        CHANGE,
        Column("change_bound", "Bound", "percent"),
    ]
    caption = (
        f"The change is the {MEANINGS[basis.measure]}. A plan takes a choice only if its bound is "
        "within --max-change."
    )
    lines: list[str | Table] = [f"{calibration.model}, {calibration.mode}, on {_data(basis)}", ""]
    lines += [Table(caption, columns, calibration.rows()), "", caption]
    if calibration.pending:
        lines.append(f"It was interrupted, with {len(calibration.pending)} cuts to go.")
    return lines


def change_sentence(change: Change, basis: Basis) -> str:
    """What was measured, how surely, and on what."""
    return (
        f"The {MEANINGS[basis.measure]} was {format_share(change.measured)} on {_data(basis)} "
        f"(95% interval {format_share(change.low)} to {format_share(change.high)}), and its bound "
        f"is {format_share(change.bound)}."
    )


def _data(basis: Basis) -> str:
    answers = "" if basis.answers == basis.samples else f" with {basis.answers} answers"
    return f"{basis.samples} samples{answers}"
