"""Passing tensors through their codecs as a connection would, and noting what that takes."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from partitioner import execution, wire
from partitioner.calibration.intervals import ratio_interval
from partitioner.core.calibration import Sending
from partitioner.core.graph import Tensor
from partitioner.hardware import clock_for
from partitioner.introspection.sandbox import RandomState
from partitioner.runtime import (
    Coder,
    Division,
    Named,
    with_discarded,
    without_discarded,
)


class Meter:
    """It uses the very messages of a client and a server, without the connection."""

    def __init__(self, coder: Coder, device: torch.device) -> None:
        self.coder = coder
        self._device = device
        self._now_s = clock_for(device).now_s
        self._empty_bytes = wire.size_bytes(execution.encode(None, {}))
        # By tensor, and whether it is the gradient: the raw and sent bytes, and both times.
        self._notes: dict[tuple[str, bool], list[tuple[float, ...]]] = defaultdict(list)
        self._random_state = RandomState()

    def values(self, division: Division, sent: Named) -> Named:
        """What arrives of the tensors."""
        with self._own_draws():
            return self._pass(division, sent, sent, is_gradient=False)

    def gradients(self, division: Division, sent: Named, arrived: Named, found: Named) -> Named:
        """What comes back of the gradients `found` for the tensors that `arrived`."""
        sparse = self.coder.sparse_gradients(division, sent)
        returned = without_discarded(found, arrived, sparse)
        with self._own_draws():
            passed = self._pass(division, returned, sent, is_gradient=True)
        return with_discarded(passed, sent, sparse)

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """A codec that draws random numbers must not move the model's dropout off the reference."""
        of_the_model = RandomState()
        self._random_state.restore()
        yield
        self._random_state = RandomState()
        of_the_model.restore()

    def _pass(self, division: Division, named: Named, whole: Named, *, is_gradient: bool) -> Named:
        codecs = self.coder.codecs(division)[is_gradient]
        passed = {}
        for name, tensor in named.items():
            if codecs[name] is wire.PLAIN:
                passed[name] = tensor.detach()
                continue
            start_s = self._now_s()
            message = execution.encode(None, {name: tensor}, codecs)
            encode_s = self._now_s() - start_s
            gathered = wire.gather(message)
            start_s = self._now_s()
            passed |= execution.decode(gathered, Any, self._device, lambda _: self.coder.known)[1]
            decode_s = self._now_s() - start_s
            sizes = (whole[name].nbytes, len(gathered) - self._empty_bytes)
            key = (division.described(name).name, is_gradient)
            self._notes[key].append((*sizes, encode_s, decode_s))
        return passed

    def sending(self, tensor: Tensor, codec: str, *, is_gradient: bool) -> Sending | None:
        """What the tensor or its gradient took, at the example's size. None if it never went."""
        notes = [note for note in self._notes[tensor.name, is_gradient] if note[0]]
        if not notes:
            return None
        raw, sent, *times_s = zip(*notes, strict=True)
        sizes = [tensor.size_bytes * share for share in ratio_interval(sent, raw)]
        encode_s, decode_s = (
            tensor.size_bytes
            * statistics.median(s / size for s, size in zip(own, raw, strict=True))
            for own in times_s
        )
        return Sending(codec, sizes[0], sizes[1], sizes[2], encode_s, decode_s)
