"""Finding, in few trials, the coarsest level of a codec that keeps within a budget. No torch here.

A change grows about in proportion to a level's error, so each trial says which level to try next.
"""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from partitioner.core.calibration import Choice

# Each level with its error, finest first.
Levels = Mapping[float, float]
_MOST_FACTOR = 8.0
# Some changes grow faster than the error, and a full jump would overshoot.
_DAMPING = 0.85
_ROUGH_TRIALS = 3
# A rough trial within this factor of its aim is near enough to go on from.
_NEAR = 2.5
_TRIALS = 3
_MOST_TRIALS = 6
# A bound of this share of the budget leaves too little to gain for another trial.
_CLOSE_ENOUGH = 0.7
_AIM = 0.95


def level_for(levels: Levels, level: float, factor: float) -> float:
    """The coarsest level whose change should be at most `factor` times that of `level`."""
    most = levels[level] * min(_MOST_FACTOR, max(1 / _MOST_FACTOR, factor**_DAMPING))
    return max(
        (own for own in levels if levels[own] <= most),
        key=levels.__getitem__,
        default=next(iter(levels)),
    )


def rough_level(levels: Levels, start: float, aim: float, rough: Callable[[float], float]) -> float:
    """A level whose change may be near `aim`, from the `rough` changes of a few."""
    level = start
    for _ in range(_ROUGH_TRIALS):
        factor = aim / max(rough(level), 1e-12)
        tried, level = level, level_for(levels, level, factor)
        if level == tried or 1 / _NEAR < factor < _NEAR:
            break
    return level


def climb(
    levels: Levels, start: float, budget: float, measure: Callable[[float], Choice]
) -> dict[float, Choice]:
    """The levels that were measured on the way from `start` to the budget."""
    measured: dict[float, Choice] = {}
    level = start
    while True:
        measured[level] = measure(level)
        bounds = {own: choice.change.bound for own, choice in guarded(levels, measured).items()}
        within = [levels[own] for own, bound in bounds.items() if bound <= budget]
        over = [levels[own] for own, bound in bounds.items() if bound > budget]
        between = {
            own: error
            for own, error in levels.items()
            if max(within, default=0) < error < min(over, default=float("inf"))
        }
        is_close = any(_CLOSE_ENOUGH * budget <= bound <= budget for bound in bounds.values())
        if is_close or not between or len(measured) >= (_TRIALS if within else _MOST_TRIALS):
            return measured
        wanted = levels[level_for(levels, level, _AIM * budget / bounds[level])]
        level = min(between, key=lambda own: abs(between[own] - wanted))


def guarded(levels: Levels, measured: Mapping[float, Choice]) -> dict[float, Choice]:
    """No level gets a lower bound than a finer one has: if it seems better, that was luck."""
    found = {}
    bound = 0.0
    for level in sorted(measured, key=levels.__getitem__):
        choice = measured[level]
        bound = max(bound, choice.change.bound)
        found[level] = replace(choice, change=replace(choice.change, bound=bound))
    return found
