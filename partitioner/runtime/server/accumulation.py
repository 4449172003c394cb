"""The micro-batches of the training step that a tail is in, whose gradients add up."""

import torch
from torch import nn

from partitioner.execution import Tensors
from partitioner.runtime.division import Division, backward
from partitioner.runtime.protocol import Part


class Accumulation:
    """`forwards` has the inputs and outputs of each U-shaped micro-batch, until its gradients come.

    The step is complete once every micro-batch is in. One that the client gave up never is, and its
    gradients are dropped when the next begins.
    """

    def __init__(self, model: nn.Module) -> None:
        self.forwards: dict[int, tuple[Division, Tensors, Tensors]] = {}
        self._model = model
        self._step: int | None = None
        self._done: set[int] = set()
        self._has_gradients = False

    def enter(self, part: Part) -> None:
        """A request of that micro-batch has come."""
        if part.step != self._step:
            if self._has_gradients:
                self._model.zero_grad()
            self._step = part.step
            self._done.clear()
            self._has_gradients = False
            self.forwards.clear()

    def add(self, part: Part, pairs: list[tuple[torch.Tensor, torch.Tensor]] | None) -> bool:
        """Run backward from these tensors, or from None if the micro-batch skips the server.

        Returns whether the weights are now to be updated.
        """
        if pairs is not None:
            self._has_gradients = True
            backward(pairs)
        self._done.add(part.number)
        if len(self._done) < part.count or not self._has_gradients:
            return False
        self._step = None
        self._has_gradients = False
        return True
