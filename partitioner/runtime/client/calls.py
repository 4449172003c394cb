"""A client's call that can be broken off, and taken up again where it stopped."""

from collections.abc import Callable, Generator
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.profile import Mode
from partitioner.execution import decode
from partitioner.hardware import clock_for
from partitioner.introspection.places import detached_copy
from partitioner.introspection.templates import leaves
from partitioner.runtime.client.interrupts import HeldInterrupts
from partitioner.runtime.division import Named
from partitioner.runtime.protocol import Ran, Run
from partitioner.wire import Message, NoAnswer

# A call yields each request with its tensors, is sent the reply, and returns its result.
Exchange = Generator[tuple[Run, Named], tuple[Ran, Named], Any]
_PLAIN = (bool, int, float, str, type(None))


class Resumable:
    """A training step or an inference call, from its start until its caller has the result.

    `pack` makes a message of a request, and `send` gives the server's reply to a message. A call
    that has `failed` cannot go on. `server_stepped` is true once the server has applied the batch.
    """

    def __init__(
        self,
        mode: Mode,
        exchange: Exchange,
        pack: Callable[[Run, Named], Message],
        send: Callable[[Message], memoryview],
        device: torch.device,
    ) -> None:
        self.mode = mode
        self.result: Any = None
        self.failed = False
        self.server_stepped = False
        self.device_s = 0.0
        self.server_s = 0.0
        self._exchange = exchange
        self._pack = pack
        self._send = send
        self._device = device
        self._now_s = clock_for(device).now_s
        self._finished = False
        self._unanswered: Message | None = None
        self._batches: list[list[Any]] = []

    def finish(self) -> None:
        """Go on from where the call stopped. After `NoAnswer` or Ctrl-C, it can go on again."""
        with HeldInterrupts() as interrupts, torch.set_grad_enabled(self.mode == "training"):
            while not self._finished and not self.failed:
                reply = None
                if self._unanswered is not None:
                    reply = self._await_reply(self._unanswered, interrupts)
                try:
                    self._advance(reply)
                except BaseException:
                    self.failed = True
                    raise

    def remember(self, batch: Any) -> None:
        """Copy the arguments as they are now, by which a retry is known.

        The caller may fill its tensors anew, and the model may write to them. So the first copy
        and the latest are kept, and the message, which may point into them, is copied too.
        """
        self._batches = [*self._batches[:1], detached_copy(leaves(batch))]
        if self._unanswered is not None:
            self._unanswered = [b"".join(self._unanswered)]

    def is_for(self, batch: Any) -> bool:
        """Whether a call with these arguments is a retry of this one."""
        given = leaves(batch)
        return any(len(own) == len(given) and all(map(_same, own, given)) for own in self._batches)

    def _await_reply(self, message: Message, interrupts: HeldInterrupts) -> tuple[Ran, Named]:
        try:
            reply = interrupts.waiting(self._send, message)
        except PartitionerError as error:
            self.failed = not isinstance(error, NoAnswer)
            raise
        header, tensors = decode(reply, Ran, self._device)
        self.server_s += header.compute_s
        self.server_stepped = header.stepped
        return header, tensors

    def _advance(self, reply: Any) -> None:
        """Compute up to the next request, or to the end."""
        self._unanswered = None
        start_s = self._now_s()
        try:
            request, tensors = self._exchange.send(reply)
        except StopIteration as end:
            self.result = end.value
            self._finished = True
            return
        finally:
            self.device_s += self._now_s() - start_s
        self._unanswered = self._pack(request, tensors)


def _same(one: Any, other: Any) -> bool:
    """Equality in which NaN equals NaN."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, _PLAIN):
        return repr(one) == repr(other)
    return type(one) is type(other)
