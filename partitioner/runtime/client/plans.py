"""What a plan takes for granted about the device, and whether a client can honour it."""

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.units import format_bytes
from partitioner.hardware import choose_device
from partitioner.runtime.division import Division
from partitioner.wire import Codec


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


def check_plan(plan: Plan, division: Division, codec: Codec) -> None:
    """Raise if running the plan would send or hold more than its options allow."""
    _check_input_sizes(plan, division, codec)
    _check_memory(plan, division)


def _check_input_sizes(plan: Plan, division: Division, codec: Codec) -> None:
    sizes = dict(plan.options.input_bytes)
    for name in division.up:
        tensor = division.program.graph.tensors[int(name)]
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
    model = division.program.recording.model
    counted = set(division.state(model, division.head, division.last))
    others = {*model.parameters(), *model.buffers()} - counted
    held = sum(map(_stored_bytes, others))
    peak = (plan.device_memory_bytes or 0) + held
    if peak > limit:
        raise PartitionerError(
            f"A client holds the tail's weights too ({format_bytes(held)}), so it would need "
            f"{format_bytes(peak)}, over the plan's limit of {format_bytes(limit)}. Plan with a "
            "limit that leaves room for them, or deploy only the head from pt.split."
        )


def _stored_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.nbytes
    sparse = tensor.detach().to_sparse().coalesce()
    return sparse.indices().nbytes + sparse.values().nbytes
