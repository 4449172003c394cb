"""The replies that a client may ask for again, so that a request which is sent twice runs once."""

from collections.abc import Callable

from partitioner.core.errors import PartitionerError, reason_of
from partitioner.core.schedule import MOST_FRAMES_UNDER_WAY, MOST_MICRO_BATCHES
from partitioner.runtime.protocol import Run
from partitioner.wire import Message

# No client has more requests under way. This bounds the memory, whatever a client says.
_MOST_KEPT = MOST_FRAMES_UNDER_WAY * MOST_MICRO_BATCHES


class Ledger:
    """Each outcome is kept until a later request says that the client has it."""

    def __init__(self) -> None:
        self._oldest = 1
        self._outcomes: dict[int, Message | PartitionerError] = {}

    def reply(self, request: Run, run: Callable[[], Message]) -> Message:
        """What `run` gives, or gave the first time. An error is raised again in the same way."""
        sequence = request.sequence
        oldest = min(request.oldest or sequence, sequence)
        self._oldest = max(self._oldest, oldest, sequence - _MOST_KEPT)
        if sequence < self._oldest:
            raise PartitionerError(
                f"Call {sequence} is out of order: the client had gone on to {self._oldest}."
            )
        for settled in [number for number in self._outcomes if number < self._oldest]:
            del self._outcomes[settled]
        if sequence not in self._outcomes:
            try:
                self._outcomes[sequence] = run()
            except Exception as error:
                # The error itself would keep the failed call's activations alive.
                self._outcomes[sequence] = PartitionerError(reason_of(error))
        if isinstance(outcome := self._outcomes[sequence], Exception):
            raise outcome
        return outcome
