"""Whether a node magnifies the rounding of what it reads, where its kind does not show that."""

from typing import Any

import torch

from partitioner.core.kinds import kind_magnifies
from partitioner.tracing.recorder.calls import OpenCall
from partitioner.tracing.recorder.journal import Arguments, Journal

_DIVISIONS = ("div", "truediv", "divide", "true_divide")


def divides_by_its_input(journal: Journal, kind: str, function: Any, args: Any) -> bool:
    """For `1 / x` or `weight / x`, which in the graph look like `x / 2`: one tensor is read."""
    if kind not in _DIVISIONS or len(args) < 2:
        return False
    is_reflected = function.__name__.startswith("__r")
    divisor, dividend = args[:2] if is_reflected else reversed(args[:2])
    return _is_activation(journal, divisor) and not _is_activation(journal, dividend)


def _is_activation(journal: Journal, operand: Any) -> bool:
    return (
        isinstance(operand, torch.Tensor)
        and journal.values[journal.slots.of(operand)].source is None
    )


def call_magnifies(journal: Journal, call: OpenCall, arguments: Arguments) -> bool:
    """For a call that is about to be folded: whether a `log`, say, reads what it was given."""
    from_input = {slot for tensor, slot, _ in arguments.tensors if tensor.is_floating_point()}
    for action in journal.actions_of(call):
        if not from_input.isdisjoint(action.reads):
            if action.magnifies or kind_magnifies(action.kind):
                return True
            from_input.update(action.makes)
    return False
