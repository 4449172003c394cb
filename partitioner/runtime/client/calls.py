"""A client's call that can be broken off, and taken up again where it stopped."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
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
from partitioner.wire import Codec, Message, NoAnswer, size_bytes

# A call yields each request with its tensors, is sent the reply, and returns its result.
Exchange = Generator[tuple[Run, Named], tuple[Ran, Named], Any]
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class CallRecord:
    """What one call or step sent and took. The bytes are those of whole messages.

    `transfer_s` is all that is not computing: both directions, round trips and packing.
    `packing_s` is the part of it that this device spent on encoding and decoding.
    """

    up_bytes: int = 0
    down_bytes: int = 0
    device_s: float = 0.0
    server_s: float = 0.0
    packing_s: float = 0.0
    total_s: float = 0.0

    @property
    def transfer_s(self) -> float:
        """The total, less the device's and the server's computing."""
        return max(0.0, self.total_s - self.device_s - self.server_s)


class Resumable:
    """A training step or an inference call, from its start until its caller has the result.

    `pack` makes a message of a request, and `send` gives the server's reply to a message, which
    may use the `codecs`. A call that has `failed` cannot go on. `server_stepped` is true once the
    server has applied the batch.
    """

    def __init__(
        self,
        mode: Mode,
        exchange: Exchange,
        pack: Callable[[Run, Named], Message],
        send: Callable[[Message], memoryview],
        codecs: Mapping[str, Codec],
        device: torch.device,
    ) -> None:
        self.mode = mode
        self.result: Any = None
        self.failed = False
        self.server_stepped = False
        self.record = CallRecord()
        self._codecs = codecs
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
        start_s = self._now_s()
        try:
            reply = interrupts.waiting(self._send, message)
        except PartitionerError as error:
            self.failed = not isinstance(error, NoAnswer)
            raise
        self.record.total_s += self._now_s() - start_s
        with self._packing():
            header, tensors = decode(reply, Ran, self._device, lambda _: self._codecs)
        self.record.up_bytes += size_bytes(message)
        self.record.down_bytes += len(reply)
        self.record.server_s += header.compute_s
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
            spent_s = self._now_s() - start_s
            self.record.device_s += spent_s
            self.record.total_s += spent_s
        with self._packing():
            self._unanswered = self._pack(request, tensors)

    @contextmanager
    def _packing(self) -> Iterator[None]:
        start_s = self._now_s()
        yield
        spent_s = self._now_s() - start_s
        self.record.packing_s += spent_s
        self.record.total_s += spent_s


def _same(one: Any, other: Any) -> bool:
    """Equality in which NaN equals NaN."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, _PLAIN):
        return repr(one) == repr(other)
    return type(one) is type(other)
