"""Carrying a calibration over to the profiles, which may have another batch and other machines."""

import statistics
from itertools import zip_longest
from typing import NoReturn

from partitioner.core.calibration import Calibration, Sending
from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Tensor
from partitioner.core.profile import CodecTime, Timing
from partitioner.planning.cost import CostModel
from partitioner.planning.tables import same_size
from partitioner.wire import PLAIN, family_of


class CalibrationFit:
    """Raises unless the calibration is of the profiles' model. `notes` say what is estimated.

    `growth` has how many times larger each coded tensor is in the profiles, by its name.
    """

    def __init__(self, calibration: Calibration, cost: CostModel) -> None:
        _check_usable(calibration, cost)
        self._calibration = calibration
        self._cost = cost
        self.notes: list[str] = []
        self._is_traced = any(p.source == "measured" for p in cost.profiles.values())
        self._batches = self._compare_batches()
        self._check_nodes()
        self.growth = self._compare_tensors()
        self._ratios = [self._codec_ratios(position) for position in range(len(cost.machines))]
        self._typical = [self._typical_ratio(position) for position in range(len(cost.machines))]

    def codec_time(self, sending: Sending, position: int) -> CodecTime:
        """What that machine takes for a tensor of the calibration's size."""
        typical = self._typical[position]
        encode, decode = self._ratios[position].get(family_of(sending.codec), (typical, typical))
        return CodecTime(encode * sending.encode_s, decode * sending.decode_s)

    def _compare_batches(self) -> float:
        """How many of the calibration's batches make one of the profiles'. 1 if that is unknown."""
        own = self._calibration.batch_size
        cost = self._cost
        known = (profile.batch_size for profile in cost.profiles.values() if profile.batch_size)
        whole = next(known, cost.options.batch_size)
        profiled = whole // cost.micro_batches if isinstance(whole, int) else None
        if not own or not profiled or own == profiled:
            return 1.0
        others = "the micro-batches" if cost.micro_batches > 1 else "the profiles"
        self.notes.append(
            f"The calibration has a batch of {own}, and {others} have {profiled}. The codecs' "
            "bytes and times are scaled in proportion, and their change is taken to be the same."
        )
        return profiled / own

    def _check_nodes(self) -> None:
        graph = self._cost.graph
        calibrated = self._calibration.graph
        for name in sorted(calibrated.index.keys() ^ graph.index.keys()):
            self._refuse(f"only one of them has the node {name!r}")
        if not self._is_traced:
            return  # A table may count parameters in another way.
        for own in calibrated.nodes:
            other = graph.nodes[graph.index[own.name]]
            if own.parameter_bytes != other.parameter_bytes:
                self._refuse(f"the parameters of {own.name} differ in size")

    def _compare_tensors(self) -> dict[str, float]:
        """Inputs count even if they are never coded, since the change depends on their size.

        A table may lack a tensor, as it has only one for each node.
        """
        calibration = self._calibration
        profiled = {tensor.name: tensor for tensor in self._cost.part_graph.tensors}
        coded = {t.tensor for choice in calibration.choices for t in choice.tensors}
        return {
            own.name: self._growth_of(own, profiled[own.name])
            for own in calibration.graph.tensors
            if own.name in profiled and (own.name in coded or own.producer is None)
        }

    def _growth_of(self, own: Tensor, other: Tensor) -> float:
        if self._is_traced and own.needs_gradient != other.needs_gradient:
            self._refuse(f"{own.name} needs a gradient in only one of them")
        # A tensor such as a table of positions has no batch.
        fitting = [growth for growth in (self._batches, 1.0) if _has_grown(own, other, growth)]
        if not fitting:
            self._refuse(f"it has {own.name} as {own.describe()}, and they as {other.describe()}")
        return fitting[0]

    def _refuse(self, how: str) -> NoReturn:
        remedy = "Calibrate the same model, with the same options apart from --batch."
        if not self._is_traced:
            remedy += " If the table has another batch, give it as --batch-size."
        raise PartitionerError(
            f"The calibration of {self._calibration.model} does not fit the profiles: {how}. "
            f"{remedy}"
        )

    def _codec_ratios(self, position: int) -> dict[str, tuple[float, float]]:
        """How many times longer this machine takes to encode and to decode, by family."""
        wire = self._cost.profiles[self._cost.machines[position]].wire
        timed = wire.codec_times if wire else {}
        return {
            family: (timed[family].encode_s / own.encode_s, timed[family].decode_s / own.decode_s)
            for family, own in self._calibration.codec_times.items()
            if family in timed and own.encode_s and own.decode_s
        }

    def _typical_ratio(self, position: int) -> float:
        """The ratio for codecs that were not timed on both machines, such as the user's own."""
        if ratios := self._ratios[position]:
            return statistics.median(ratio for pair in ratios.values() for ratio in pair)
        calibration = self._calibration
        machine = self._cost.machines[position]
        step_s = self._batches * calibration.step_s
        at_the_model = _whole_step_s(self._cost.timings, position) / step_s if step_s else 0.0
        # Codecs run on the CPU, so an accelerator that is quick at the model is no quicker.
        typical = max(self._cost.profiles[machine].scale, at_the_model)
        note = (
            f"The {machine}'s profile has no times for codecs, so they are estimated as "
            f"{typical:.3g} times those of the calibrating machine."
        )
        if calibration.machine.accelerator and typical == at_the_model:
            note += " That is likely too high, since that machine ran the model on an accelerator."
        self.notes.append(note)
        return typical


def _check_usable(calibration: object, cost: CostModel) -> None:
    if isinstance(calibration, dict):
        raise PartitionerError("The calibration is a folder of them. Name this model's file.")
    if not isinstance(calibration, Calibration):
        raise PartitionerError(
            f"The calibration is a {type(calibration).__name__}. Give what pt.calibrate returns, "
            "or pt.load(path) of the file that it saved."
        )
    if calibration.pending:
        raise PartitionerError(
            f"The calibration was interrupted, with {len(calibration.pending)} cut(s) to go. Run "
            "the same calibrate command again to finish it."
        )
    if cost.options.precision != PLAIN.name or cost.options.input_bytes:
        raise PartitionerError(
            "With a calibration, only measured codecs are used. Leave out --precision and "
            "--input-size; `calibrate --codec int8` measures a precision."
        )
    for tensor, size_bytes in cost.input_bytes.items():
        traced = cost.graph.tensors[tensor]
        raise PartitionerError(
            f"With a calibration, only measured codecs are used, and a table sends {traced.name} "
            f"in {size_bytes} bytes. Give that row its full size of {traced.size_bytes} bytes."
        )
    if calibration.mode != (mode := cost.profiles["device"].mode):
        raise PartitionerError(
            f"The calibration is for {calibration.mode}, and the profiles are for {mode}. "
            f"Calibrate with --mode {mode}."
        )


def _has_grown(own: Tensor, other: Tensor, growth: float) -> bool:
    """Whether `other` is `own`, but `growth` times as long on one axis. A table has only sizes."""
    size_bytes = round(growth * own.size_bytes)
    if own.shape is None or other.shape is None:
        return same_size(size_bytes, other.size_bytes)
    differing = sum(a != b for a, b in zip_longest(own.shape, other.shape))
    return differing <= 1 and (size_bytes, own.dtype) == (other.size_bytes, other.dtype)


def _whole_step_s(timings: list[list[Timing | None]], position: int) -> float:
    """A step on that machine. A head counts for the share that it takes in the fullest profile."""
    own = timings[position]
    fullest = max(timings, key=lambda side: sum(timing is not None for timing in side))
    rest_s = sum(other.total_s for t, other in zip(own, fullest, strict=True) if other and not t)
    shared_s = sum(other.total_s for t, other in zip(own, fullest, strict=True) if other and t)
    own_s = sum(timing.total_s for timing in own if timing)
    return own_s * (1 + rest_s / shared_s) if shared_s else own_s
