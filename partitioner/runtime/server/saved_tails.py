"""The folder of saved tails, and the cap on its size."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

_DEFAULT_CAP_BYTES = 10**10
# A safetensors header has this much for the file, and for each tensor beside its key.
_HEADER_BYTES = 200


class SavedTails:
    """The cap is kept by admitting no more training. No tail is ever deleted, or left unsaved.

    A client's tail grows when its calls take other paths, so each is given room for the whole
    model. The default cap is 10 GB or, if that is more, room for twice `max_clients`.
    """

    def __init__(
        self, folder: Path, cap_bytes: int | None, model: nn.Module, max_clients: int
    ) -> None:
        self.folder = folder
        self.tail_bytes = _largest_tail_bytes(model)
        if cap_bytes is None:
            cap_bytes = max(_DEFAULT_CAP_BYTES, 2 * max_clients * self.tail_bytes)
        self.cap_bytes = cap_bytes

    def used_bytes(self) -> int:
        """What the folder's tails take now, whichever server wrote them."""
        total_bytes = 0
        with suppress(OSError):
            for path in self.folder.glob("tail-*.safetensors"):
                # Somebody may be clearing the folder.
                with suppress(OSError):
                    total_bytes += path.stat().st_size
        return total_bytes

    def has_room_for(self, tails: int) -> bool:
        """Whether so many more would fit."""
        return self.used_bytes() + tails * self.tail_bytes <= self.cap_bytes


def _largest_tail_bytes(model: nn.Module) -> int:
    """A sparse buffer is left out, since it is saved only in the rare case that it changes."""
    total_bytes = _HEADER_BYTES
    for key, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and (
            value.layout == torch.strided or value.requires_grad
        ):
            total_bytes += _HEADER_BYTES + len(key.encode())
            if not nn.parameter.is_lazy(value):
                total_bytes += value.numel() * value.element_size()
    return total_bytes
