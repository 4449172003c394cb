"""What the methods paragraph says about calibrations."""

from collections.abc import Iterable

from partitioner.core.calibration import MEANINGS, Calibration, Measure
from partitioner.core.errors import some_of
from partitioner.core.units import format_share
from partitioner.reporting.compression import change_sentence, data_of, full_name
from partitioner.reporting.study import Study
from partitioner.wire import FAMILIES, family_of

_CODECS = {
    "lossless": "entropy coding of the exact values",
    "step": "rounding to a uniform step, with entropy coding",
    "signs": "a uniform step that keeps zeros apart",
    "unbiased": "random rounding that is right on average",
    "transform": "a uniform step after a linear transform fitted to the calibration data",
    "uint8": "8-bit pixels, with entropy coding",
    "jpeg": "JPEG, without chroma subsampling",
    "webp": "WebP",
}
_MEASURES: dict[Measure, str] = {
    "answers": "An answer is a top class or token, and has changed if it is not the unsplit "
    "model's.",
    "metric": "The drop in the metric is its mean for the unsplit model less its mean with "
    "compression, so it can be negative.",
    "error": "The relative error is the norm of the difference from the unsplit model's output "
    "over that output's norm, for the output tensor that is furthest off, averaged over calls.",
    "gradient": "The drop in the cosine is one less the cosine between the weights' gradients with "
    "and without compression, averaged over calls. It is not a change in final accuracy.",
}
# These two put partitioner/calibration/intervals.py into words.
_INTERVAL_OF_ANSWERS = (
    "A share of changed answers has a 95% Clopper-Pearson interval, with an effective count where "
    "one call gives several answers. Its bound draws on the scores as well, and so can lie inside "
    "that interval. Each answer has a reach, the factor by which the error in its scores would "
    "have to grow to change it. The bound is the one-sided 95% upper limit on the share of answers "
    "within the reach of the nearest tenth (or the nearest 100 independent ones, if fewer), "
    "divided by that reach, which assumes that small leads are spread evenly. If the nearest half, "
    "quarter or eighth of those contradicts that at the 99% level, the bound is the same limit for "
    "them. Where answers have no scores, or all of those nearest changed, it is the one-sided "
    "90% upper limit from the count alone. It is never below the measured share."
)
_INTERVAL_OF_MEANS = (
    "A mean change has a 95% Student's t interval from the spread between calls, and its bound is "
    "the one-sided 99% upper limit. Where the value moves in jumps, as accuracy does, both margins "
    "are widened in quadrature by the upper limit on a share of samples of which none was seen "
    "(97.5% for the interval, 90% for the bound). For the bound, a change whose whole interval is "
    "below zero counts by its size."
)


def calibration_methods(studies: list[Study]) -> list[str]:
    """Sentences on how compression was measured and chosen; none without a calibration."""
    calibrations = [study.case.calibration for study in studies if study.case.calibration]
    if not calibrations:
        return []
    budget = next(study.max_change for study in studies if study.max_change is not None)
    said = [
        "Each cut was chosen together with its compression. A choice, which is one cut with its "
        f"codecs, was allowed only if the bound on its change was at most {format_share(budget)}.",
        _codecs(calibrations),
    ]
    measures = list(dict.fromkeys(own.basis.measure for own in calibrations))
    said += [_MEASURES[measure] for measure in measures]
    said += dict.fromkeys(
        _INTERVAL_OF_ANSWERS if measure == "answers" else _INTERVAL_OF_MEANS for measure in measures
    )
    said.append(
        "Changes are those on the calibration data, on which the choice was also made, and not on "
        "held-out data. A compressed tensor's size is its mean on that data, in proportion to the "
        "batch. The time to encode and decode it counts as transfer. It was measured on the "
        "calibrating machine, and scaled by how long each machine took for the same kind of "
        "codec, or by the median of those ratios for a codec that was not timed on both."
    )
    for study in studies:
        if calibration := study.case.calibration:
            said += _workload(study, calibration)
    if others := [study.case.name for study in studies if not study.case.calibration]:
        said.append(
            f"There was no calibration for {some_of(others, len(others))}, so only uncompressed "
            "cuts were considered there."
        )
    return said


def _codecs(calibrations: Iterable[Calibration]) -> str:
    """The user's own codecs keep their whole names."""
    names = (s.codec for own in calibrations for choice in own.choices for s in choice.sendings)
    kinds = dict.fromkeys(family_of(n) if family_of(n) in FAMILIES else n for n in names)
    listed = ", ".join(f"{kind} ({_CODECS[kind]})" if kind in _CODECS else kind for kind in kinds)
    return (
        f"The codecs measured were: {listed or 'none'}. A number after a built-in codec's name is "
        "its relative step, or an image's quality."
    )


def _workload(study: Study, calibration: Calibration) -> list[str]:
    basis = calibration.basis
    cuts = {choice.cut for choice in calibration.choices}
    said = [
        f"For {study.case.name}, the change is the {MEANINGS[basis.measure]}. A calibration of "
        f"{calibration.model} measured {len(calibration.choices)} choice(s) at {len(cuts)} cut(s), "
        f"on {data_of(basis)} in {basis.calls} calls, on {calibration.machine.describe()}.",
        *study.codec_notes,
    ]
    for answer in study.answers:
        best = answer.best
        if best.compression and best.compression.change.bound:
            said.append(f"Over {answer.link_name} the best plan is {best.label}.")
            said.append(change_sentence(best.compression.change, basis))
        else:
            said.append(f"Over {answer.link_name} the best plan is {full_name(best)}.")
    return said
