"""How far the allocator rises within each moment of a step, kernels' own buffers included."""

from contextlib import ExitStack
from typing import Any

import torch

from partitioner.introspection import internals

_MARK = "partitioner moment "


class Workspace(ExitStack):
    """Knows nothing, which is all that can be known on MPS. `rises` is ready after the block."""

    def __init__(self) -> None:
        super().__init__()
        self.rises: dict[int, int] = {}

    def begin(self, moment: int | None) -> None:
        """A moment starts, or with None the last one ends."""

    def _note(self, moment: int | None, rise_bytes: int) -> None:
        if moment is not None:
            self.rises[moment] = max(self.rises.get(moment, 0), rise_bytes)


class _CudaWorkspace(Workspace):
    _moment: int | None = None
    _start_bytes = 0

    def begin(self, moment: int | None) -> None:
        self._note(self._moment, torch.cuda.max_memory_allocated() - self._start_bytes)
        torch.cuda.reset_peak_memory_stats()
        self._moment = moment
        self._start_bytes = torch.cuda.memory_allocated()


class _CpuWorkspace(Workspace):
    def __enter__(self) -> "_CpuWorkspace":
        self.enter_context(internals.logged_allocations(self._read))
        return self

    def begin(self, moment: int | None) -> None:
        with torch.autograd.profiler.record_function(f"{_MARK}{'' if moment is None else moment}"):
            pass

    def _read(self, threads: list[list[Any]]) -> None:
        for events in threads:
            moment = None
            rise_bytes = 0
            for event in events:
                if event.kind() == "memory_alloc":
                    rise_bytes += event.cpu_memory_usage()
                    self._note(moment, rise_bytes)
                elif event.name().startswith(_MARK):
                    number = event.name().removeprefix(_MARK)
                    moment = int(number) if number else None
                    rise_bytes = 0


def workspace_for(device: torch.device) -> Workspace:
    """The best that `device` offers."""
    if device.type == "cuda":
        return _CudaWorkspace()
    if device.type == "cpu" and internals.can_log_allocations():
        return _CpuWorkspace()
    return Workspace()
