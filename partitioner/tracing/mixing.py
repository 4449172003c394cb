"""Whether a node's results still hold its input, which decides where privacy can end."""

import math
from typing import Any

import torch
from torch import nn

from partitioner.core.privacy import kind_mixes
from partitioner.tracing.journal import Arguments, Call, Journal
from partitioner.tracing.sizes import numbers_in
from partitioner.tracing.templates import tensors_in


def layer_mixes(layer: nn.Module) -> bool:
    """For one of torch's own layers, or a class derived from one that keeps its `forward`."""
    if isinstance(layer, nn.Linear):
        return layer.in_features > 1
    if isinstance(layer, nn.modules.conv._ConvNd):
        return layer.in_channels > layer.groups or max(layer.kernel_size) > 1
    bases = (base for base in type(layer).__mro__ if base.__module__.startswith("torch."))
    return any(kind_mixes(base.__name__) for base in bases)


def operation_mixes(journal: Journal, kind: str, arguments: Arguments, args: Any) -> bool:
    """For a torch function: whether it sums several values of each operand, times a weight."""
    operands = [(tensor, journal.values[slot].is_weight) for tensor, slot, _ in arguments.tensors]
    weights = [tensor for tensor, is_weight in operands if is_weight]
    if not weights or not kind_mixes(kind):
        return False
    if kind == "einsum":
        return _sums_over_each(args[0], operands)
    if kind.startswith(("add", "badd")):  # `addmm(x, a, w)` hands x on.
        return operands[0][1] and operands[1][0].shape[-1:] != (1,)
    if kind == "linear" or kind.startswith("conv"):
        return math.prod(weights[0].shape[1:]) > 1
    return operands[-1 if kind == "rmatmul" else 0][0].shape[-1:] != (1,)


def _sums_over_each(equation: Any, operands: list[tuple[torch.Tensor, bool]]) -> bool:
    if not isinstance(equation, str) or "->" not in equation:
        return False
    terms, _, kept = equation.replace(" ", "").partition("->")
    pairs = zip(terms.split(","), operands, strict=False)
    return all(is_weight or set(term) - set(kept) - {"."} for term, (_, is_weight) in pairs)


def call_mixes(journal: Journal, call: Call, arguments: Arguments, result: Any) -> bool:
    """For a call that is about to be folded, by following its arguments through its steps."""
    values = journal.values
    # The storages that hold an input unmixed.
    holding = {journal.root(slot) for _, slot, _ in arguments.tensors if not values[slot].is_weight}
    written = []
    for step in journal.steps[call.steps :]:
        reads = (*step.reads, *numbers_in(step.args), *numbers_in(step.kwargs))
        if not step.mixes and not holding.isdisjoint(map(journal.root, reads)):
            holding.update(map(journal.root, (*step.makes, *step.writes)))
        written += [slot for slot in step.writes if journal.root(slot) < call.values]
    made = [journal.slot(tensor) for tensor in tensors_in(result)]
    # What was read into Python, or is state, can bring the input back out of sight.
    if call.whole_because:
        return False
    results = (slot for slot in (*made, *written) if values[slot].source is None)
    has_mixed = any(step.mixes for step in journal.steps[call.steps :])
    return has_mixed and holding.isdisjoint(map(journal.root, results))
