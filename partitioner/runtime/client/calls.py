"""A client's call that can be broken off, and taken up again where it stopped."""

from collections.abc import Callable
from typing import Any

import torch

from partitioner.core.profile import Mode
from partitioner.core.schedule import turns
from partitioner.introspection.places import detached_copy
from partitioner.introspection.templates import leaves
from partitioner.runtime.client.errands import CallRecord, Errand
from partitioner.runtime.client.interrupts import HeldInterrupts

_PLAIN = (bool, int, float, str, type(None))


class Resumable:
    """A training step or an inference call, from its start until its caller has the result.

    It has an errand for each micro-batch, which makes so many `calls` to the server. `conclude`
    makes the `result` of theirs. A call that has `failed` cannot go on.
    """

    def __init__(
        self,
        mode: Mode,
        errands: list[Errand],
        calls: int,
        conclude: Callable[[list[Any]], Any],
        record: CallRecord,
    ) -> None:
        self.mode = mode
        self.errands = errands
        self.record = record
        self.result: Any = None
        self.failed = False
        self._conclude = conclude
        self._finished = False
        self._turns = [turn for turn in turns(len(errands), calls) if turn.resource == "device"]
        self._batches: list[list[Any]] = []

    @property
    def server_stepped(self) -> bool:
        """Whether the server has applied the batch."""
        return any(errand.server_stepped for errand in self.errands)

    @property
    def changes_state(self) -> bool:
        """Whether it has run alone because it does. It then cannot be run a second time."""
        return any(errand.changes_state for errand in self.errands)

    def start(self) -> None:
        """Run each micro-batch's head, and send what it made. `finish` raises any error."""
        with HeldInterrupts() as interrupts:
            self._follow_the_schedule(len(self.errands), interrupts)

    def is_ready(self) -> bool:
        """Whether every reply that it waits for is there."""
        return all(errand.is_ready() for errand in reversed(self.errands))

    def finish(self) -> None:
        """Go on from where the call stopped. After `NoAnswer` or Ctrl-C, it can go on again."""
        if self._finished or self.failed:
            return
        with HeldInterrupts() as interrupts:
            try:
                self._follow_the_schedule(len(self._turns), interrupts)
                # One that took another path needs more turns than the schedule has.
                for errand in self.errands:
                    while not errand.is_over:
                        self._advance(errand, interrupts)
            finally:
                self.failed = all(e.is_over for e in self.errands) and self._has_an_error()
            if self.failed:
                raise self._take_error()
            self.failed = True  # An update that is broken off can be neither finished nor undone.
            self.result = self._conclude([errand.result for errand in self.errands])
            self.failed = False
            self._finished = True

    def abandon(self) -> None:
        """Drop what is under way. What changes state is left to be completed later."""
        for errand in self.errands:
            if not errand.is_over and not errand.changes_state:
                errand.abandon()

    def _follow_the_schedule(self, count: int, interrupts: HeldInterrupts) -> None:
        """Take the device's first `count` turns, apart from those that were taken before."""
        for number, turn in enumerate(self._turns[:count]):
            errand = self.errands[turn.micro_batch]
            # Each round gives every errand one turn. One that runs alone takes all of its at once.
            rounds_before = number // len(self.errands)
            is_due = errand.is_alone or errand.turns <= rounds_before
            if is_due and not errand.is_over:
                self._advance(errand, interrupts)

    def _advance(self, errand: Errand, interrupts: HeldInterrupts) -> None:
        if self._has_an_error():
            errand.cancel()
        errand.advance(interrupts)

    def _has_an_error(self) -> bool:
        return any(errand.error for errand in self.errands)

    def _take_error(self) -> BaseException:
        """The first. None is kept, since its traceback holds the failed call's activations."""
        first = next(errand.error for errand in self.errands if errand.error)
        for errand in self.errands:
            errand.error = None
        return first

    def remember(self, batch: Any) -> None:
        """Copy the arguments as they are now, by which a retry is known.

        The caller may fill its tensors anew, and the model may write to them. So the first copy
        and the latest are kept, and the messages, which may point into them, are copied too.
        """
        self._batches = [*self._batches[:1], detached_copy(leaves(batch))]
        for errand in self.errands:
            errand.detach()

    def is_for(self, batch: Any) -> bool:
        """Whether a call with these arguments is a retry of this one."""
        given = leaves(batch)
        return any(len(own) == len(given) and all(map(_same, own, given)) for own in self._batches)


def _same(one: Any, other: Any) -> bool:
    """Equality in which NaN equals NaN."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, _PLAIN):
        return repr(one) == repr(other)
    return type(one) is type(other)
