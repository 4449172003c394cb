"""Whether a node's results still hold its input, which decides where privacy can end.

Kinds and shapes say whether a node can mix. A weight's values can still show that it does not: an
output with just one weight that is not zero is an input, scaled, as in an identity, a permutation
or a selection. An output with none holds nothing, so zeros mix as random weights do.

Only weights that stay as they are count: frozen ones, and all in inference. So training never
changes the graph, and freezing a model for inference does not either. A weight that each call
computes counts too, since the zeros of `diag(scales)` or `weight * mask` are there to stay.
"""

import math
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from partitioner.core.kinds import kind_mixes
from partitioner.introspection import internals
from partitioner.introspection.templates import tensors_in
from partitioner.tracing.formulas import numbers_in
from partitioner.tracing.recorder.calls import OpenCall
from partitioner.tracing.recorder.journal import Arguments, Journal

# An output's first few weights nearly always show that it has several, and the rest go unread.
_FIRST_LOOK = 8
_PRODUCTS = (
    *("matmul", "rmatmul", "mm", "bmm", "mv", "tensordot", "einsum"),
    *("addmm", "addmv", "addbmm", "baddbmm"),
)


def layer_mixes(layer: nn.Module) -> bool:
    """For one of torch's own layers, or a class derived from one that keeps its `forward`."""
    if isinstance(layer, nn.Linear):
        return layer.in_features > 1 and not _layer_selects(layer)
    if isinstance(layer, internals.Convolution):
        has_taps = max(layer.kernel_size) > 1 and not layer.transposed
        return (layer.in_channels > layer.groups or has_taps) and not _layer_selects(layer)
    bases = (base for base in type(layer).__mro__ if base.__module__.startswith("torch."))
    return any(kind_mixes(base.__name__) for base in bases) and not _layer_selects(layer)


def _layer_selects(layer: Any) -> bool:
    # Computing a parametrized weight in train mode can change state, as a spectral norm's does.
    if isinstance(layer, nn.Bilinear) or (layer.training and parametrize.is_parametrized(layer)):
        return False
    weight = getattr(layer, "weight", None)
    if callable(weight):  # A quantized layer unpacks it.
        weight = weight()
    if not isinstance(weight, torch.Tensor) or (layer.training and weight.requires_grad):
        return False
    if getattr(layer, "transposed", False):
        return _selects(_by_tap(weight, layer.groups))
    return _selects(weight)


def operation_mixes(
    journal: Journal, kind: str, arguments: Arguments, args: Any, result: Any
) -> bool:
    """For a torch function: whether it sums several values of each operand, times a weight."""
    operands = [(tensor, journal.values[slot].is_weight) for tensor, slot, _ in arguments.tensors]
    weights = [tensor for tensor, is_weight in operands if is_weight]
    if not weights or not kind_mixes(kind):
        return False
    if not _sums(kind, operands, args, result):
        return False
    if kind.startswith("conv_transpose") and _groups(arguments, args) in (None, len(weights[0])):
        return False
    if kind.startswith(("add", "badd")):
        weights = weights[1:]
    elif kind == "linear" or kind.startswith("conv"):
        weights = weights[:1]
    is_training = torch.is_grad_enabled() and not journal.modes.pretends_no_grad
    learned = {
        id(tensor)
        for tensor, slot, _ in arguments.tensors
        if is_training and tensor.requires_grad
        if journal.values[journal.slots.root(slot)].source is not None
    }
    fixed = (weight for weight in weights if id(weight) not in learned)
    return not any(_operation_selects(kind, weight, arguments, args) for weight in fixed)


def _sums(kind: str, operands: list[tuple[torch.Tensor, bool]], args: Any, result: Any) -> bool:
    if kind == "tensordot":
        return bool(result.numel() < math.prod(tensor.numel() for tensor, _ in operands[:2]))
    if kind == "einsum":
        return _sums_over_each(args[0], operands)
    if kind.startswith(("add", "badd")):  # `addmm(x, a, w)` hands x on.
        return operands[0][1] and operands[1][0].shape[-1:] != (1,)
    if kind == "linear" or kind.startswith("conv"):
        weight = next(tensor for tensor, is_weight in operands if is_weight)
        return math.prod(weight.shape[1:]) > 1
    return operands[-1 if kind == "rmatmul" else 0][0].shape[-1:] != (1,)


def _operation_selects(kind: str, weight: torch.Tensor, arguments: Arguments, args: Any) -> bool:
    if kind.startswith("conv_transpose"):
        return _selects(_by_tap(weight, _groups(arguments, args) or 1))
    if kind == "linear" or kind.startswith("conv"):
        return _selects(weight)
    if kind not in _PRODUCTS:
        return False
    # Any axis of a factor may be the one that is summed over.
    return any(
        _selects(_strided(weight).movedim(axis, -1).reshape(-1, length))
        for axis, length in enumerate(weight.shape)
        if length > 1
    )


def _groups(arguments: Arguments, args: Any) -> int | None:
    """Of a transposed convolution. None if it was read from a shape, as a depthwise one's is."""
    options = arguments.kwargs.build(list(arguments.kwargs.items))
    groups = args[6] if len(args) > 6 else options.get("groups", 1)
    return groups if type(groups) is int else None


def _by_tap(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """A transposed convolution's stride can leave an output one tap of each input channel."""
    return torch.unflatten(_strided(weight), 0, (groups, -1)).movedim(1, -1).flatten(0, -2)


def _strided(weight: torch.Tensor) -> torch.Tensor:
    return weight.dequantize() if weight.is_quantized else weight.detach().to_dense()


def _selects(weight: torch.Tensor) -> bool:
    """Whether any row has exactly one weight that is not zero."""
    is_wrapped = internals.is_inside_transform(weight)
    if type(weight) not in (torch.Tensor, nn.Parameter) or weight.is_meta or is_wrapped:
        return False
    rows = _strided(weight)
    undecided = (rows[:, :_FIRST_LOOK] != 0).flatten(1).sum(1) <= 1
    return bool(((rows[undecided] != 0).flatten(1).sum(1) == 1).any())


def _sums_over_each(equation: Any, operands: list[tuple[torch.Tensor, bool]]) -> bool:
    if not isinstance(equation, str) or "->" not in equation:
        return False
    terms, _, kept = equation.replace(" ", "").partition("->")
    pairs = zip(terms.split(","), operands, strict=False)
    return all(
        is_weight or _long_axes(term, tensor) - set(kept) for term, (tensor, is_weight) in pairs
    )


def _long_axes(term: str, tensor: torch.Tensor) -> set[str]:
    """The letters of an einsum's operand whose axes have several values."""
    before, _, after = term.partition("...")
    named = (
        *zip(before, tensor.shape, strict=False),
        *zip(reversed(after), reversed(tensor.shape), strict=False),
    )
    return {letter for letter, length in named if length > 1}


def call_mixes(journal: Journal, call: OpenCall, arguments: Arguments, result: Any) -> bool:
    """For a call that is about to be folded, by following its arguments through its actions."""
    actions = journal.actions_of(call)
    # What was read into Python, or is state, can bring the input back out of sight.
    if call.whole_because or not any(action.mixes for action in actions):
        return False
    values = journal.values
    # The storages that hold an input unmixed.
    holding = {
        journal.slots.root(slot) for _, slot, _ in arguments.tensors if not values[slot].is_weight
    }
    written = []
    for action in actions:
        reads = (*action.reads, *numbers_in(action.args), *numbers_in(action.kwargs))
        if not action.mixes and not holding.isdisjoint(map(journal.slots.root, reads)):
            holding.update(map(journal.slots.root, (*action.makes, *action.writes)))
        written += [slot for slot in action.writes if journal.slots.root(slot) < call.first_slot]
    made = [journal.slots.of(tensor) for tensor in tensors_in(result)]
    results = (slot for slot in (*made, *written) if values[slot].source is None)
    return holding.isdisjoint(map(journal.slots.root, results))
