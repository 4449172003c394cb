"""Letters that stand for plans in a figure, which has no room for their names."""

import string

from partitioner.core.plan import Plan
from partitioner.reporting.compression import full_name


class Letters:
    """A figure asks for each letter as it draws it, and its caption then gives the `key`."""

    def __init__(self) -> None:
        self._plans: list[Plan] = []

    def of(self, plan: Plan) -> str:
        """The same for the same cut and codecs, whatever the link."""
        if not any(map(plan.runs_like, self._plans)):
            self._plans.append(plan)
        return _letter([plan.runs_like(own) for own in self._plans].index(True))

    def key(self) -> str:
        """A sentence that names each plan, or nothing if no letter was asked for."""
        entries = [f"({_letter(k)}) {full_name(plan)}" for k, plan in enumerate(self._plans)]
        return f"Letters: {'; '.join(entries)}." if entries else ""


def _letter(number: int) -> str:
    """a to z, then aa, ab and so on."""
    before, last = divmod(number, len(string.ascii_lowercase))
    return (_letter(before - 1) if before else "") + string.ascii_lowercase[last]
