"""Putting a placement into words: its name, what crosses, and what the reader must know."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partitioner.core.calibration import Choice
from partitioner.core.cuts import Flags
from partitioner.core.fits import Fit
from partitioner.core.plan import Crossing, Note, NoteKind, Stage
from partitioner.planning.batches import why_not_divisible
from partitioner.planning.calibrated import Calibrated
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import UP, Floats, Placement
from partitioner.wire import fits_for

_NAMES_IN_A_CUT = 3


class Description(NamedTuple):
    """All that a plan says which does not depend on the link."""

    cut: str
    quantities: Floats
    device_nodes: tuple[str, ...]
    stages: tuple[Stage, ...]
    crossing: tuple[Crossing, ...]
    device_memory_bytes: int | None
    violations: tuple[str, ...]
    notes: tuple[str, ...]
    note_kinds: tuple[NoteKind, ...]
    change: float | None
    compression: Choice | None
    fits: dict[str, Fit]


def describe(
    rules: Constraints, placement: Placement, calibrated: Calibrated | None
) -> Description:
    """Describe a valid placement, uncompressed.

    It has the calibration's notes too, since an estimate may be what made it win.
    """
    cost = rules.cost
    graph = rules.graph
    stage_of = cost.stages(placement)
    stages = tuple(
        Stage(machine, tuple(rules.names[stage_of == stage].tolist()))
        for stage, machine in enumerate(cost.topology.stages)
    )
    passes = cost.crossings(placement)
    crossing = []
    for way, hop, tensor in np.argwhere(passes.swapaxes(0, 1)).tolist():
        near, far = cost.machines[hop : hop + 2]
        ends = (near, far) if way == UP else (far, near)
        parts_bytes = (cost.wire_bytes[tensor], cost.gradient_bytes[way, tensor])
        sizes = (cost.micro_batches * int(parts_bytes[0]), cost.micro_batches * int(parts_bytes[1]))
        codec = cost.codec.name if cost.is_converted[tensor] else None
        gradient_codec = codec if sizes[1] else None
        crossing.append(Crossing(graph.tensors[tensor].name, *ends, *sizes, codec, gradient_codec))
    notes = list(_notes(rules, passes[0, UP]))
    if calibrated:
        notes += (Note("caveat", text) for text in calibrated.notes)
    is_resized = passes[0, UP, list(cost.input_bytes)].any()
    return Description(
        _name(rules, stages, stage_of),
        cost.quantities(placement),
        tuple(rules.names[placement == 0].tolist()),
        stages,
        tuple(crossing),
        int(rules.device_use(placement).max()) if rules.memory else None,
        tuple(rules.broken(placement)),
        tuple(note.text for note in notes),
        tuple(note.kind for note in notes),
        None if any(own.codec for own in crossing) or is_resized else 0.0,
        None,
        {},
    )


def describe_compressed(rules: Constraints, calibrated: Calibrated, number: int) -> Description:
    """Describe the calibrated choice with that number."""
    choice, placement, quantities, sizes, _, violations = calibrated.priced[number]
    plain = describe(rules, placement, calibrated)
    coded = {own.tensor: own for own in choice.tensors}
    machines = rules.cost.machines
    crossing = []
    for own in plain.crossing:
        goes_up = machines.index(own.source) < machines.index(own.destination)
        if goes_up and own.tensor in coded:
            gradient = coded[own.tensor].gradient if own.gradient_bytes else None
            codecs = (coded[own.tensor].value.codec, gradient.codec if gradient else None)
            own = Crossing(own.tensor, own.source, own.destination, *sizes[own.tensor], *codecs)
        crossing.append(own)
    return plain._replace(
        quantities=quantities,
        crossing=tuple(crossing),
        violations=plain.violations + violations,
        change=choice.change.measured,
        compression=choice,
        fits=fits_for(choice, calibrated.calibration.fits),
    )


def _name(rules: Constraints, stages: tuple[Stage, ...], stage_of: Placement) -> str:
    used = [index for index, stage in enumerate(stages) if stage.nodes]
    if len(used) == 1:
        return f"all on the {stages[used[0]].machine}"
    if len(stages) == 2:
        return f"after {_ends(rules, stage_of == 0)}"
    parts = [f"{stages[s].machine} to {_ends(rules, stage_of <= s)}" for s in used[:-1]]
    return f"{', '.join(parts)}, then {stages[used[-1]].machine}"


def _ends(rules: Constraints, head: Flags) -> str:
    """The last node, if `head` is all that ran up to it; otherwise the end of each branch."""
    count = int(head.sum())
    if head[:count].all():
        return str(rules.names[count - 1])
    earlier, later = rules.cost.cuts.order
    ends = head.copy()
    ends[earlier[head[later]]] = False
    names = rules.names[ends].tolist()
    if len(names) == 1:
        return f"{names[0]} (its branch only)"
    more = len(names) - _NAMES_IN_A_CUT
    return " + ".join(names[:_NAMES_IN_A_CUT]) + (f" + {more} more" if more > 0 else "")


def _notes(rules: Constraints, leaving: Flags) -> Iterator[Note]:
    if raw := [rules.graph.tensors[t].name for t in rules.given_inputs if leaving[t]]:
        yield Note("raw_input", f"The raw input ({', '.join(raw)}) leaves the device.")
    if leaving[rules.label_inputs].any():
        yield Note("labels", "The labels leave the device.")
    for machine, profile in rules.cost.profiles.items():
        if (scale := profile.scale) != 1:
            yield Note(
                "scale", f"The {machine} is scaled ×{scale:g}: a what-if, not a measurement."
            )
    yield from (Note("caveat", text) for text in _caveats(rules))


def _caveats(rules: Constraints) -> Iterator[str]:
    cost = rules.cost
    options = rules.options
    for machine, profile in cost.profiles.items():
        yield from (f"The {machine}'s profile says: {note}" for note in profile.notes)
        if (quality := profile.quality) and quality.is_noisy:
            yield (
                f"The {machine}'s profile is noisy: its spread is {quality.spread:.0%}, and its "
                f"nodes add up to {quality.sum_error:+.0%} against a plain step."
            )
    yield from cost.notes
    if cost.micro_batches > 1 and (reason := why_not_divisible(cost.profiles)):
        result = "gradient accumulation" if cost.training else "a call for each micro-batch"
        yield (f"The result equals that of {result}, which may not be the whole batch's. {reason}")
    if options.objective == "throughput" and not cost.steps_may_overlap:
        yield "The model keeps state, so a client's steps cannot overlap."
    yield from rules.privacy_notes
    if cost.codec.changes_values:
        yield f"Sending {options.precision} changes the model's outputs."
    if options.compute_w is not None:
        yield "Energy is modelled from the powers given, not measured."
    if options.memory_limit_bytes is not None and not any(p.memory for p in cost.profiles.values()):
        yield "Memory is estimated from the table's sizes, without optimizer state."
    yield from rules.graph.notes
