"""Fitting codecs to the tensors that cross one cut."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from partitioner.calibration.gauges import Gauge
from partitioner.calibration.rig import Rig, by_name
from partitioner.core.errors import PartitionerError
from partitioner.core.fits import Fit
from partitioner.core.graph import Tensor
from partitioner.execution import as_numpy
from partitioner.runtime import Division, Named
from partitioner.wire import MOST_COMPONENTS, as_vectors, fit_range, fit_transform
from partitioner.workloads import Call

# A transform's time grows with its vectors' length, so squares are no larger than gives this.
_MOST_IN_A_SQUARE = 256
_SIDES = (8, 4, 2, 1)
# With fewer vectors than this for each of their components, a transform would only fit those.
_VECTORS_FOR_A_COMPONENT = 7
_MOST_VECTORS = 50_000


def image_range(rig: Rig, calls: Sequence[Call], tensor: Tensor) -> Fit:
    """The range of an image input over all calls."""
    with rig.afresh():
        return fit_range(as_numpy(rig.sent(call)[tensor.name]) for call in calls)


def transforms(
    rig: Rig, gauge: Gauge, calls: Sequence[Call], tensors: Sequence[Tensor]
) -> dict[str, Fit]:
    """A transform for each of the tensors that has enough vectors in these calls."""
    sides = {t.name: side for t in tensors if (side := _side(t.shape or (), len(calls)))}
    vectors = defaultdict(list)
    gradients = defaultdict(list)
    generator = torch.Generator().manual_seed(0)
    with rig.afresh():
        for call in calls if sides else ():
            for name, (values, gradient) in _with_gradients(rig, gauge, call, generator).items():
                if name in sides and (own := _sampled(values, sides[name], len(calls))) is not None:
                    vectors[name].append(own)
                    if gradient is not None and 0 < (norm := gradient.float().norm()) < math.inf:
                        # Each call has an equal say, however sensitive its answer is.
                        gradients[name].append(_sampled(gradient / norm, sides[name], len(calls)))
    return {
        name: fit_transform(np.hstack(own), _joined(gradients[name]), sides[name])
        for name, own in vectors.items()
        if len({len(part) for part in own}) == 1
    }


def _side(shape: tuple[int, ...], call_count: int) -> int | None:
    """The side of the squares that the tensor's vectors come from, or None if it has too few."""
    lengths = {1: shape[-1]} if len(shape) in (2, 3) else {}
    if len(shape) == 4:
        fitting = (side for side in _SIDES if not (shape[2] % side or shape[3] % side))
        lengths = {side: shape[1] * side**2 for side in fitting}
    for side, length in lengths.items():
        count = call_count * math.prod(shape) // length
        most = _MOST_IN_A_SQUARE if side > 1 else MOST_COMPONENTS
        if length <= min(most, count // _VECTORS_FOR_A_COMPONENT):
            return side
    return None


def _with_gradients(
    rig: Rig, gauge: Gauge, call: Call, generator: torch.Generator
) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """Each floating-point tensor that crosses, with the gradient of the answer if there is one."""
    leaves: Named = {}

    def watched(division: Division, sent: Named) -> Named:
        own = {n: t.detach().requires_grad_() for n, t in sent.items() if t.is_floating_point()}
        leaves.clear()
        leaves.update(by_name(division, own))
        return sent | own

    # A quantized model, or one that ends in a choice of boxes, has no gradient.
    with suppress(PartitionerError, RuntimeError), torch.enable_grad():
        mix = gauge.projection(rig.infer(call, watched), generator)
        found = torch.autograd.grad(mix, list(leaves.values()), allow_unused=True)
        return {name: (leaves[name], own) for name, own in zip(leaves, found, strict=True)}
    return {name: (tensor, None) for name, tensor in leaves.items()}


def _sampled(tensor: torch.Tensor, side: int, call_count: int) -> Any:
    vectors = as_vectors(as_numpy(tensor.float()), side)
    if vectors is None or not np.isfinite(vectors).all():
        return None
    return vectors[:, :: vectors.shape[1] * call_count // _MOST_VECTORS | 1]


def _joined(parts: list[Any]) -> Any:
    return np.hstack(parts) if parts else None
