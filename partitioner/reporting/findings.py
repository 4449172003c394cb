"""What stands out in one profile, in sentences."""

import statistics
from collections.abc import Iterator

from partitioner.core.errors import some_of
from partitioner.core.graph import Node
from partitioner.core.profile import LARGE_DRIFT, Profile, Timing
from partitioner.core.units import format_number, format_seconds

# A convolution's backward does about twice its forward's work. Nodes of one kind that take far
# more than that, and enough of the step to matter, are pointed out.
_ODD_RATIO = 4.0
_ODD_SHARE = 0.05

Timed = list[tuple[Node, Timing]]


def title(profile: Profile) -> str:
    """What was measured, and where."""
    graph = profile.graph
    inputs = ", ".join(f"{tensor.name} {tensor.describe()}" for tensor in graph.inputs)
    subject = f"{profile.model}, {profile.mode}, {profile.describe()}"
    return f"{subject}: {len(graph.nodes)} nodes; {inputs}"


def findings_of(profile: Profile) -> list[str]:
    """Sentences on the whole step, and on whatever a reader should look at."""
    timed = [(node, t) for node, t in zip(profile.graph.nodes, profile.timings, strict=True) if t]
    return [
        _whole_step(profile, timed),
        *_first_run(timed),
        *_odd_backward(timed, profile.total_s),
        *_quality(profile),
        *_sizes(profile),
        *profile.notes,
        *profile.graph.notes,
    ]


def _whole_step(profile: Profile, timed: Timed) -> str:
    start = f"One step takes {format_seconds(profile.total_s)}"
    phases_s = zip(*((t.forward_s, t.backward_s, t.update_s) for _, t in timed), strict=True)
    forward_s, backward_s, update_s = map(sum, phases_s)
    if profile.mode == "inference" or not forward_s:
        return f"{start}."
    return (
        f"{start}: forward {format_seconds(forward_s)}, backward {format_seconds(backward_s)} "
        f"({format_number(backward_s / forward_s)}× the forward), "
        f"update {format_seconds(update_s)}."
    )


def _first_run(timed: Timed) -> Iterator[str]:
    if first_s := sum(timing.first_s or 0 for _, timing in timed):
        node, timing = max(timed, key=lambda pair: (pair[1].first_s or 0) - pair[1].total_s)
        yield (
            f"The first run took {format_seconds(first_s)}, and is kept apart. Most above its "
            f"steady time was {node.name}: {format_seconds(timing.first_s or 0)} against "
            f"{format_seconds(timing.total_s)}."
        )


def _odd_backward(timed: Timed, step_s: float) -> Iterator[str]:
    by_kind: dict[str, Timed] = {}
    for node, timing in timed:
        if timing.backward_s > _ODD_RATIO * timing.forward_s > 0:
            by_kind.setdefault(node.kind, []).append((node, timing))
    for kind, odd in by_kind.items():
        if (share := sum(timing.backward_s for _, timing in odd) / step_s) > _ODD_SHARE:
            ratio = statistics.median(timing.backward_s / timing.forward_s for _, timing in odd)
            worst = [node.name for node, _ in sorted(odd, key=lambda pair: -pair[1].backward_s)]
            where = f"{some_of(worst, 3)} ({kind})" if kind else some_of(worst, 3)
            yield (
                f"Backward is out of proportion in {where}: "
                f"{format_number(ratio)}× the forward, and {share:.0%} of the step."
            )


def _sizes(profile: Profile) -> Iterator[str]:
    if not profile.other_sizes:
        return
    sizes = ", ".join(map(str, profile.batch_sizes))
    yield f"These figures are for a batch of {profile.batch_size}. The profile holds {sizes}."
    noisy = [own.batch_size for own in profile.other_sizes if own.quality and own.quality.is_noisy]
    if noisy:
        yield f"The times are noisy at a batch of {', '.join(map(str, noisy))}."
    if profile.coupling:
        yield f"Micro-batches would change the result. {profile.coupling}"


def _quality(profile: Profile) -> Iterator[str]:
    quality = profile.quality
    method = profile.method
    if not quality or not method:
        return
    yield (
        f"{method.samples} samples after {method.warmup_steps} warm-up steps: "
        f"spread {quality.spread:.1%}, drift {quality.drift:+.1%}, "
        f"sum of nodes {quality.sum_error:+.1%} against an uninstrumented step."
    )
    if not quality.settled:
        yield "Times had not settled when the warm-up ended. Raise --budget or --warmup."
    if quality.drift > LARGE_DRIFT:
        yield "The machine slowed down during the run. Check its cooling and power supply."
    if quality.is_noisy:
        yield "The times are noisy. Stop other programs, and profile again."
