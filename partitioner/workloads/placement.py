"""Putting an example's tensors on a device, apart from those that must stay on the CPU.

`pack_padded_sequence` refuses `lengths` that are on a GPU, and a `PackedSequence` its own
`batch_sizes`. Class labels look just like those, and must move. Only the code that reads a tensor
knows which it is, so placements are tried until that code accepts one. For `(words, lengths)` and
`labels`, the first try moves all three, and the second leaves `lengths` behind.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from partitioner.hardware import is_out_of_memory
from partitioner.introspection.templates import map_leaves, tensors_in
from partitioner.tracing import device_for

Result = TypeVar("Result")
# Every choice among eight tensors. A refused try costs at most one forward pass.
_MOST_TRIES = 256


def place(example: Any, device: torch.device, use: Callable[[Any], Result]) -> Result:
    """`use(example)`, with as many of the example's tensors on `device` as `use` accepts there."""
    first_refusal: Exception | None = None
    for staying in itertools.islice(_choices(example, device), _MOST_TRIES):
        try:
            return use(_moved(example, device, staying))
        except Exception as error:
            # Each of torch's complaints about where a tensor is names the CPU.
            if is_out_of_memory(error) or "cpu" not in str(error).lower():
                raise
            first_refusal = first_refusal or error
    assert first_refusal
    raise first_refusal


def _choices(example: Any, device: torch.device) -> Iterator[set[int]]:
    """The ids of tensors to keep on the CPU: none, then one, then two. Lengths have one axis."""
    yield set()
    if device.type != "cpu":
        vectors = list(dict.fromkeys(id(t) for t in tensors_in(example) if t.dim() <= 1))
        for count in range(1, len(vectors) + 1):
            yield from map(set, itertools.combinations(vectors, count))


def _moved(example: Any, device: torch.device, staying: set[int]) -> Any:
    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.cpu() if id(leaf) in staying else leaf.to(device_for(leaf, device))

    return map_leaves(example, move)
