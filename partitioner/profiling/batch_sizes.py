"""A workload at other batch sizes, and whether the machine has room for the next one."""

import re
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import numpy as np
import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.memory import Memory
from partitioner.workloads import Workload, find_batch, take_samples

_MEMINFO = Path("/proc/meminfo")
_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def parse_batch_sizes(given: Iterable[int]) -> list[int]:
    """The distinct sizes, in rising order."""
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(isinstance(size, Integral) and size >= 1 for size in sizes):
        raise PartitionerError(
            f"Cannot use the batch sizes {given!r}. Give whole numbers from 1, such as [1, 8, 32]."
        )
    return sorted(set(map(int, sizes)))


class Resizer:
    """Repeats or drops the samples of a workload's example."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._batch = find_batch(work)
        if self._batch.size is None or self._batch.axis is None:
            raise PartitionerError(
                f"Cannot tell which axis of {work.name}'s example is the batch, so it cannot be "
                "profiled at several sizes. Profile an example of each size that you need."
            )
        self.example_size = self._batch.size

    def __call__(self, size: int) -> Workload:
        work = self._work
        samples = torch.arange(size) % self.example_size
        args, kwargs, labels = take_samples(
            (work.args, work.kwargs, work.labels), self._batch, samples
        )
        return replace(work, args=args, kwargs=kwargs, labels=labels)


def check_room(memory: Memory, input_bytes: int, growth: float) -> None:
    """Raise MemoryError if a step would not fit in main memory with `growth` times the batch.

    Linux does not refuse such a step. It kills the process, and the smaller sizes would be lost.
    """
    changes = np.zeros(len(memory.working_bytes) + 1)
    for block in memory.blocks:
        if block.kind in ("saved", "live"):
            changes[block.first] += block.size_bytes
            changes[block.last + 1] -= block.size_bytes
    if growth * (input_bytes + changes.cumsum().max()) > _available_bytes():
        raise MemoryError


def _available_bytes() -> float:
    """What Linux says is left, within a container's limit. Elsewhere there is no such figure."""
    limits = [np.inf]
    if _MEMINFO.exists() and (found := re.search(r"MemAvailable: *(\d+)", _MEMINFO.read_text())):
        limits.append(1024 * int(found[1]))
    if _GROUP_LIMIT.exists() and (text := _GROUP_LIMIT.read_text().strip()).isdecimal():
        limits.append(int(text))
    return min(limits)
