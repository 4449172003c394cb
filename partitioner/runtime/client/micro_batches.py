"""Whether a client divides its batches, and what the user must know of that."""

import warnings
from typing import Any

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.runtime.client.exchanges import Batch
from partitioner.runtime.client.splits import Split
from partitioner.runtime.protocol import MOST_MICRO_BATCHES
from partitioner.runtime.traced import TracedWorkload
from partitioner.workloads import Splitter


class MicroBatching:
    """Calls in `mode` run as `count` micro-batches, or as many as the plan has. Others do not."""

    def __init__(self, traced: TracedWorkload, split: Split, mode: Mode, count: int | None) -> None:
        plan = split.at if isinstance(split.at, Plan) else None
        was_chosen = count is None and plan is not None and plan.options.micro_batches == "auto"
        if count is None:
            count = plan.micro_batches if plan else 1
        if type(count) is not int or not 1 <= count <= MOST_MICRO_BATCHES:
            raise PartitionerError(
                f"Cannot run {count!r} micro-batches. Give from 1 to {MOST_MICRO_BATCHES}, or a "
                "plan that was made with micro_batches='auto'."
            )
        self._count = count
        self._mode = mode
        self._splitter = Splitter(traced.work, mode, traced.device) if count > 1 else None
        coupling = self._splitter and self._splitter.coupling
        if coupling and was_chosen:
            raise PartitionerError(
                f"The plan chose {count} micro-batches, and here they would not give the whole "
                f"batch's result. {coupling} Profile with this model and loss, or pass "
                "micro_batches= to connect."
            )
        if coupling:
            what = "gradient accumulation" if mode == "training" else "one call for each"
            warnings.warn(
                f"{count} micro-batches give what {what} would, and not the whole batch's result. "
                f"{coupling}",
                stacklevel=5,
            )

    def divide(self, mode: Mode, batch: Batch) -> list[tuple[Batch, float]]:
        """Each micro-batch, with what its loss is multiplied by."""
        if not self._splitter or mode != self._mode:
            return [(batch, 1.0)]
        parts = self._splitter.split(*batch, self._count)
        return [((part.args, part.kwargs, part.labels), part.weight) for part in parts]

    def join(self, outputs: list[Any]) -> Any:
        """The outputs of an inference call's micro-batches, as one."""
        return self._splitter.join(outputs) if self._splitter and outputs[1:] else outputs[0]
