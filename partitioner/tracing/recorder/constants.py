"""Finding constants that are none, such as a time of day, by comparing two recorded runs."""

import itertools
from typing import Any

from partitioner.introspection.places import PLAIN, same
from partitioner.introspection.templates import Hole
from partitioner.tracing.recording import Recording

# A second run doubles the cost of a trace, so it is made only for code with one of these words.
CLOCK_WORDS = frozenset(
    {
        *("time", "perf_counter", "monotonic", "process_time", "default_timer", "elapsed_time"),
        *("time_ns", "perf_counter_ns", "monotonic_ns", "process_time_ns", "now", "utcnow"),
    }
)


def modules_that_differ(one: Recording, other: Recording) -> set[str]:
    """The labels of the modules in which two runs of one call recorded other values."""
    found = set()
    for own, others in itertools.zip_longest(
        _by_action(one), _by_action(other), fillvalue=("", "", ())
    ):
        if not same(own, others):
            found.add(own[0])
        if own[1] != others[1]:  # The paths part here, so later actions cannot be paired.
            break
    return found


def _by_action(recording: Recording) -> list[tuple[str, str, tuple[Any, ...]]]:
    """Each action's module, name and constants, and last those of the model's results."""
    ends = (recording.output, *(effect.value for effect in recording.effects))
    actions = [(s.module, s.name, _constants((s.args, s.kwargs))) for s in recording.actions]
    return [*actions, ("", "", _constants(ends))]


def _constants(template: Any) -> tuple[Any, ...]:
    parts = template.parts() if isinstance(template, Hole) else template
    if isinstance(parts, tuple):
        return tuple(value for part in parts for value in _constants(part))
    return (template,) if isinstance(template, PLAIN) else ()
