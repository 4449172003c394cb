"""The calls that are running, and which of them must stay whole.

If something turns up that actions cannot repeat, the innermost open call around it is marked. When
that call returns, it is folded: one action takes the place of all its own. If even that action
could not repeat it, the mark moves outwards, at worst to the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType

from partitioner.core.errors import PartitionerError
from partitioner.introspection.origins import source_line
from partitioner.introspection.templates import Path
from partitioner.tracing.actions import Fact
from partitioner.tracing.formulas import Check
from partitioner.tracing.state import Touch


@dataclass
class Assumptions:
    """What a call's actions take for granted. A folded call runs itself, and assumes nothing."""

    checks: list[Check] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    # The `training` flag of each module whose code read it.
    modes: list[tuple[Path, bool]] = field(default_factory=list)
    # The lines at which the path may depend on a dtype.
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class OpenCall:
    """A call that is still running, and all that has been found within it."""

    label: str
    first_action: int
    first_slot: int
    assumed: Assumptions = field(default_factory=Assumptions)
    touches: list[Touch] = field(default_factory=list)
    # The user's functions that its code could reach, and the slots that it depends on.
    code: list[CodeType] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    whole_because: str | None = None
    # Whole by its nature, so that no note is needed.
    whole: bool = False
    # Every reason to keep it whole is also checked at each call.
    checked: bool = True
    # It set an attribute of a module.
    has_effects: bool = False
    adds_hooks: bool = False
    # It uses Python state that traced code uses too, so it must not become one action.
    shares_state: bool = False

    def take_in(self, inner: "OpenCall") -> None:
        """What a call within this one has found, this one has found too."""
        for name, found in vars(inner.assumed).items():
            vars(self.assumed)[name] += found
        self.touches += inner.touches
        self.code += inner.code
        self.used |= inner.used
        self.has_effects |= inner.has_effects
        self.adds_hooks |= inner.adds_hooks
        self.shares_state |= inner.shares_state


class CallStack(list[OpenCall]):
    """The open calls, the outermost first. That is the model, and afterwards the loss."""

    def __init__(self) -> None:
        self._run = OpenCall("", 0, 0)

    @property
    def current(self) -> OpenCall:
        """The innermost call. With none open, the whole run."""
        return self[-1] if self else self._run

    @contextmanager
    def holding(self, call: OpenCall) -> Iterator[OpenCall]:
        """Keep a call open."""
        self.append(call)
        try:
            yield call
        finally:
            self.pop()
            self.current.take_in(call)

    def keep_whole(self, reason: str, *, since: int | None = None, checked: bool = False) -> None:
        """Mark the innermost call, or the innermost one that began before the slot `since`."""
        for call in reversed(self):
            if since is None or call.first_slot <= since or call is self[0]:
                self.mark(call, f"{reason} ({source_line()})", checked=checked)
                return

    def escalate(self, reason: str) -> None:
        """Pass the innermost call's mark on to the call around it."""
        if len(self) < 2:
            raise PartitionerError(f"Cannot trace: {reason}. Pass it all that it needs.")
        outer, inner = self[-2:]
        self.mark(outer, reason, checked=inner.checked and not inner.whole)

    def mark(self, call: OpenCall, reason: str, *, checked: bool = False) -> None:
        """Have a call folded when it returns.

        What is `checked` again at each call does not mark the model itself: keeping all of it in
        one piece for an `if` or an `assert` would leave nothing to cut.
        """
        if not (checked and call is self[0]):
            call.whole_because = call.whole_because or reason
            call.checked = call.checked and checked
