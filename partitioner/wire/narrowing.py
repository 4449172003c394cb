"""Floating-point tensors as fp16 or int8, with a scale for each token or channel.

A tensor is viewed as a matrix, with a row for each group of `group_length` values. Each row has
its own scale, so small gradients do not vanish, large values do not overflow, and an outlier costs
accuracy in its own row only.

A transformer has a few channels that are far larger than the rest in every token, and would leave
the rest just a few steps of int8. So the largest channels cross as bfloat16, and their places in
the row hold only what that rounding left over.

No scale can span both ordinary values and an infinity, a NaN or the huge numbers that masks are
made of. A row that holds one crosses as it is.
"""

from collections.abc import Mapping

import torch

from partitioner.core.precision import Precision, group_length, outlier_count

# The largest value of a row becomes at most this in fp16, which overflows at 65,504.
_FP16_ROOM = 2.0**15
_INT8_STEPS = 255
# Keeps a scale a normal float32, also for a row of zeros.
_SMALLEST_SCALE = 2.0**-126
# Models mask with -1e4, -1e9 or `finfo.min`, which dwarf the largest value that is left.
_MASKED_BELOW = -5e3
_MASKED_RATIO = 100


def narrow(tensor: torch.Tensor, precision: Precision) -> dict[str, torch.Tensor] | None:
    """The parts that stand for a tensor, or None if most of its rows have to cross as they are."""
    rows = tensor.reshape(-1, group_length(tensor.shape))
    low = rows.amin(dim=1, keepdim=True).float()
    high = rows.amax(dim=1, keepdim=True).float()
    parts = {}
    extreme = _is_extreme(low, high, tensor.dtype)
    if count := int(extreme.sum()):
        if 2 * count >= len(rows):
            return None
        parts["exact_at"] = extreme.flatten().nonzero().flatten()
        parts["exact"] = rows[parts["exact_at"]]
        rows = rows.masked_fill(extreme, 0)
        low = low.masked_fill(extreme, 0)
        high = high.masked_fill(extreme, 0)
    rows = rows.float()
    if precision == "fp16":
        return parts | _to_fp16(rows, low, high)
    if count := outlier_count(tensor.shape):
        rows, outliers = _without_outliers(rows, torch.maximum(-low, high), count)
        parts |= outliers
        low = rows.amin(dim=1, keepdim=True)
        high = rows.amax(dim=1, keepdim=True)
    return parts | _to_int8(rows, low, high)


def widen(parts: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """The rows that `narrow` was given, but for rounding."""
    rows = parts["values"].float()
    if "zero" in parts:
        rows.sub_(parts["zero"].float())
    rows.mul_(parts["scale"])
    if "large" in parts:
        rows[:, parts["large_at"].long()] += parts["large"]
    rows = rows.to(dtype)
    if "exact" in parts:
        rows[parts["exact_at"]] = parts["exact"]
    return rows


def _is_extreme(low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max) / 4
    # Any comparison with NaN is false.
    within = (low > -limit) & (high < limit)
    masked = (low < _MASKED_BELOW) & (low < -_MASKED_RATIO * high.abs())
    return masked | ~within


def _without_outliers(
    rows: torch.Tensor, largest: torch.Tensor, count: int
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """What is left of `rows` without their `count` largest channels, and the parts for those."""
    # Each row has an equal say in the choice, however large it is.
    shares = rows.abs().div_(largest.clamp(min=_SMALLEST_SCALE))
    channels = shares.sum(dim=0).topk(count, sorted=False).indices
    values = rows[:, channels]
    large = values.bfloat16()
    rest = shares.copy_(rows)
    rest[:, channels] = values - large
    return rest, {"large": large, "large_at": channels.short()}


def _to_int8(rows: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each row's range is divided evenly, with one step at exactly 0."""
    low = low.clamp(max=0)
    high = high.clamp(min=0)
    scale = ((high - low) / _INT8_STEPS).clamp_(min=_SMALLEST_SCALE)
    zero = (-low / scale).round_()
    values = (rows / scale).round_().add_(zero).clamp_(0, _INT8_STEPS)
    return {"values": values.to(torch.uint8), "scale": scale, "zero": zero.to(torch.uint8)}


def _to_fp16(rows: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> dict[str, torch.Tensor]:
    """Scales are powers of two, which add no rounding of their own."""
    needed = (torch.maximum(-low, high) / _FP16_ROOM).clamp_(min=_SMALLEST_SCALE)
    scale = needed.log2_().ceil_().exp2_()
    return {"values": (rows / scale).half(), "scale": scale}
