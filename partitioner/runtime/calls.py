"""A client's call that can be broken off, and taken up again where it stopped."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import torch

from partitioner.runtime.division import Named
from partitioner.runtime.protocol import Ran, Run
from partitioner.tracing.templates import leaves
from partitioner.wire.transport import Message

# A call yields each request with its tensors, is sent the reply, and returns its result.
Exchange = Generator[tuple[Run, Named], tuple[Ran, Named], Any]
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class Call:
    """A training step or an inference call, from its start until its caller has the result.

    `message` is the request that awaits an answer. `batches` are copies of the arguments, by which
    a retry is known. `server_stepped` is true once the server's optimizer has applied the batch.
    """

    exchange: Exchange
    message: Message | None = None
    batches: list[list[Any]] = field(default_factory=list)
    server_stepped: bool = False
    finished: bool = False
    failed: bool = False
    result: Any = None

    def remember(self, batch: Any) -> None:
        """Copy the arguments as they are now, since the caller may fill its tensors anew."""
        self.batches.append([_copy(leaf) for leaf in leaves(batch)])
        if self.message is not None:
            self.message = [b"".join(self.message)]

    def is_for(self, batch: Any) -> bool:
        """Whether a call with these arguments is a retry of this one."""
        given = leaves(batch)
        return any(len(own) == len(given) and all(map(_same, own, given)) for own in self.batches)


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _same(one: Any, other: Any) -> bool:
    """Equality in which NaN equals NaN."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, _PLAIN):
        return repr(one) == repr(other)
    return type(one) is type(other)
