"""What a plan takes for granted about the device, and whether a client can honour it."""

from collections.abc import Iterable

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.schedule import MOST_FRAMES_UNDER_WAY
from partitioner.core.units import format_bytes
from partitioner.hardware import choose_device
from partitioner.runtime.agreement import weights_summary
from partitioner.runtime.coding import LOSSLESS, Coder, own_codecs
from partitioner.runtime.division import Division
from partitioner.runtime.protocol import EVERY_TENSOR, Coding, Weights
from partitioner.wire import PLAIN, Codec, Precision, codec_named


def head_device(plan: Plan, present: torch.device) -> torch.device:
    """A device of the kind that the plan's was profiled on. `present` is where the model is."""
    kind = plan.device_type
    if kind is None or kind == present.type:
        return present
    try:
        return choose_device(kind)
    except PartitionerError:
        raise PartitionerError(
            f"The plan's device was {plan.sources['device']}, and this machine has no {kind} "
            f"device. Profile it and plan again, or pass device={present.type!r} to run the head "
            "there at another speed than planned."
        ) from None


def coder_for(
    plan: Plan | None,
    precision: str | None = None,
    codec: str | Codec | None = None,
    gradient_codec: str | Codec | None = None,
    own: Iterable[Codec] = (),
) -> Coder:
    """The plan's codecs, unless others are given. One that the plan names only supplies that."""
    objects = (c for c in (codec, gradient_codec) if not isinstance(c, str | None))
    known = own_codecs([*own, *objects])
    coded = plan.compression.tensors if plan and plan.compression and not precision else ()

    def table(planned: dict[str, str], given: str | Codec | None) -> dict[str, str]:
        name = given.name if isinstance(given, Codec) else given
        # What a plan's codec does not suit goes losslessly, which does not make that its codec.
        chosen = set(planned.values()) - {LOSSLESS} or set(planned.values())
        if name is None or name in chosen:
            return planned
        return {EVERY_TENSOR: name if name in known else codec_named(name).name}

    coding = Coding(
        precision or (plan.options.precision if plan else PLAIN.name),
        table({t.tensor: t.value.codec for t in coded}, codec),
        table({t.tensor: t.gradient.codec for t in coded if t.gradient}, gradient_codec),
        plan.fits if plan else {},
    )
    return Coder(coding, known)


def check_plan(plan: Plan, division: Division, coder: Coder, weights: Weights) -> None:
    """Raise if running the plan would send, hold or change more than its options allow."""
    codecs = coder.coding.codecs
    if plan.compression and plan.compression.change.bound and codecs and EVERY_TENSOR not in codecs:
        _check_calibrated(plan, division, weights)
    _check_input_sizes(plan, division, coder.precision)
    _check_memory(plan, division)


def _check_calibrated(plan: Plan, division: Division, weights: Weights) -> None:
    """Raise unless the plan's change was measured on this model.

    Training goes on from any weights, so only inference is held to the calibration's.
    """
    if not (plan.calibrated_on and plan.compression):
        raise PartitionerError("The plan does not say what it was calibrated on. Plan again.")
    if division.traced.mode != plan.mode:
        raise PartitionerError(
            f"The plan's codecs were calibrated for {plan.mode}. Plan for {division.traced.mode}, "
            "or pass precision='fp32' to use its cut without them."
        )
    sent = {division.described(name).name for name in division.up}
    for coded in plan.compression.tensors:
        if coded.tensor not in sent:
            raise PartitionerError(
                f"The plan compresses {coded.tensor}, which this model does not send at that cut."
            )
    summary = weights_summary(weights)
    if plan.mode == "inference" and not plan.calibrated_on.has_weights(summary):
        raise PartitionerError(
            "The plan was calibrated with other weights, so its change of answers does not hold "
            "for these. Load the same weights, or calibrate again."
        )


def _check_input_sizes(plan: Plan, division: Division, codec: Precision) -> None:
    sizes = dict(plan.options.input_bytes)
    for name in division.up:
        tensor = division.described(name)
        planned = sizes.get(tensor.name, None if tensor.is_label else sizes.get("input"))
        sent = tensor.size_bytes if name in division.exact else codec.sent_bytes(tensor)
        if tensor.producer is None and planned is not None and sent > planned:
            raise PartitionerError(
                f"The plan counts on sending {tensor.name} in {format_bytes(planned)}, and a "
                f"client sends it as a tensor of {format_bytes(sent)}. Plan without --input-size, "
                "or have the model take the small form, such as uint8, and convert it itself."
            )


def _check_memory(plan: Plan, division: Division) -> None:
    limit = plan.options.memory_limit_bytes
    if limit is None:
        return
    held = _tails_bytes(division)
    peak = (plan.device_memory_bytes or 0) + held
    if peak > limit:
        raise PartitionerError(
            f"A client holds the tail's weights too ({format_bytes(held)}), so it would need "
            f"{format_bytes(peak)}, over the plan's limit of {format_bytes(limit)}. Plan with a "
            "limit that leaves room for them, or deploy only the head from pt.split."
        )


def frames_that_fit(plan: Plan, division: Division) -> int:
    """How many frames a stream may have under way, within the plan's limit of memory.

    Each further one holds a copy of its inputs, what it sends, the message, and the reply.
    """
    limit = plan.options.memory_limit_bytes
    if limit is None:
        return MOST_FRAMES_UNDER_WAY
    crossing = (division.described(name) for name in (*division.up, *division.up, *division.down))
    frame_bytes = sum(tensor.size_bytes for tensor in (*division.program.graph.inputs, *crossing))
    spare_bytes = limit - (plan.device_memory_bytes or 0) - _tails_bytes(division)
    return min(1 + max(0, spare_bytes) // max(1, frame_bytes), MOST_FRAMES_UNDER_WAY)


def _tails_bytes(division: Division) -> int:
    model = division.program.recording.model
    counted = set(division.state(model, division.head, division.last))
    return sum(map(_stored_bytes, {*model.parameters(), *model.buffers()} - counted))


def _stored_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.nbytes
    sparse = tensor.detach().to_sparse().coalesce()
    return sparse.indices().nbytes + sparse.values().nbytes
