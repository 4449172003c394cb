"""Saying why no plan exists, and what would give one."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from partitioner.core.link import Link
from partitioner.core.options import Options
from partitioner.planning.constraints import SLACK, Constraints
from partitioner.planning.solvers.question import Solution
from partitioner.planning.solvers.search import Search


def why_infeasible(search: Search, link: Link) -> str:
    """A message that names each constraint whose removal alone would allow a plan."""
    rules = search.rules
    calibrated = search.calibrated
    options = replace(rules.options, objective="latency", clients=1)

    def attempt(**changes: Any) -> tuple[Constraints, Solution | None]:
        changed = Constraints(rules.cost.with_options(replace(options, **changes)))
        relaxed = Search(changed, calibrated.calibration if calibrated else None)
        return changed, relaxed.best(relaxed.question(link))

    culprits = []
    for flag, changes in _removals(options):
        changed, solution = attempt(**changes)
        if solution is None:
            continue
        mend = "without it there is a plan"
        if "deadline_s" in changes:
            mend = f"the nearest deadline that works is {_rounded_up(solution.value * 1e3)}ms"
        elif "memory_limit_bytes" in changes:
            fails = options.memory_limit_bytes or 0
            works = changed.device_use(solution.placement).max()
            while works - fails > max(1, works * 1e-4):
                middle = int(fails + works) // 2
                changed, solution = attempt(memory_limit_bytes=middle)
                if solution:
                    works = changed.device_use(solution.placement).max()
                else:
                    fails = middle
            mend = f"the nearest limit that works is {_rounded_up(works / 1e6)}MB"
        culprits.append(f"{flag} is to blame: {mend}.")
    if calibrated and (least := next(calibrated.at_any_change(search.question(link)), None)):
        assert least.choice is not None
        percent = _rounded_up(100 * calibrated.priced[least.choice].choice.change.bound * SLACK)
        culprits.append(f"--max-change is to blame: the nearest that works is {percent}%.")
    if culprits:
        return "No cut meets the constraints. " + " Or ".join(culprits)
    if not (somewhere := rules.cost.measured.any(axis=0)).all():
        return f"No machine has measured {rules.names[np.argmin(somewhere)]}. Profile it on one."
    flags = " ".join(flag for flag, _ in _removals(options))
    if not flags:
        return (
            "No cut runs every node where it was measured. Profile the whole model on the server."
        )
    return (
        f"No cut meets the constraints, and no single one is to blame. Relax several of: {flags}."
    )


def _removals(options: Options) -> Iterator[tuple[str, dict[str, Any]]]:
    if options.deadline_s is not None:
        yield "--deadline", {"deadline_s": None}
    if options.memory_limit_bytes is not None:
        yield "--memory-limit", {"memory_limit_bytes": None}
    if options.single_tensor:
        yield "--single-tensor", {"single_tensor": False}
    for name, machine in options.pins:
        others = tuple(pin for pin in options.pins if pin != (name, machine))
        yield f"--pin {name}={machine}", {"pins": others}
    for name in options.private:
        yield f"--private {name}", {"private": tuple(n for n in options.private if n != name)}


def _rounded_up(value: float) -> str:
    """Four significant digits, so that the printed value works too."""
    decimals = max(0, 3 - math.floor(math.log10(value or 1)))
    return f"{math.ceil(value * 10**decimals) / 10**decimals:.{decimals}f}"
