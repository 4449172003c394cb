"""Giving the user's model back as it came."""

import gc
import random
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals
from partitioner.introspection.looks import Look
from partitioner.introspection.modules import is_scripted
from partitioner.introspection.places import GENERATORS, Outside, Place

# Each module has a dozen empty tables for hooks.
_EMPTY_KINDS = (dict, OrderedDict, set)


class RandomState:
    """The states of the global generators, and of every GPU's if any is in use."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and self._as_plain() == other._as_plain()

    def _as_plain(self) -> tuple[Any, ...]:
        states = (state for state in (self._cpu, *self._cuda, self._mps) if state is not None)
        numpy: Any = self._numpy
        return self._python, numpy[1].tobytes(), numpy[2], *(s.numpy().tobytes() for s in states)

    def restore(self) -> None:
        """Go back to them."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._cuda)
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)


class Sandbox(ExitStack):
    """Undoes, on the way out, whatever running and training did to some modules.

    That covers attributes, modes, hooks, devices, buffers and gradients, the random state and the
    thread count. Parameters are too large to copy on the off chance: call `lend` or `back_up` for
    those that will be written.
    """

    def __init__(self, *owners: Any) -> None:
        super().__init__()
        roots = [owner for owner in owners if isinstance(owner, nn.Module)]
        self._modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._originals: dict[int, torch.Tensor] = {}
        self._contents: list[tuple[Any, Any]] = []
        self._backed_up: set[int] = set()
        self._known = set(self._modules)
        # What `adopt`, `back_up` and `restore_later` were given.
        self.adopted: list[nn.Module] = []
        self.written: list[torch.Tensor] = []
        self.looks: list[Look] = []

    def __enter__(self) -> "Sandbox":
        try:
            self._remember_process()
            self.enter_context(torch.inference_mode(False))
            self.enter_context(torch.enable_grad())
            self.callback(_refill, self._contents)
            for module in self._modules:
                self._remember(module)
        except BaseException:
            self.close()
            raise
        return self

    def lend(self, tensors: Iterable[torch.Tensor]) -> None:
        """Point each tensor at a copy of its data, unless it has left its own already."""
        for tensor in tensors:
            if self._holds_original(tensor):
                tensor.data = tensor.data.clone()

    def back_up(self, tensor: torch.Tensor) -> None:
        """Like `lend`, for a tensor that views may already point into."""
        self.written.append(tensor)
        if id(tensor) not in self._backed_up and (
            id(tensor) not in self._originals or self._holds_original(tensor)
        ):
            self._backed_up.add(id(tensor))
            self.callback(tensor.data.copy_, tensor.data.clone())
            if tensor.is_leaf:
                self.callback(_make_leaf, tensor)

    def restore_later(self, look: Look) -> None:
        """Also put these Python values back."""
        self.looks.append(look)
        self.callback(look.restore)

    def adopt(self, module: nn.Module) -> None:
        """Also guard a module that is no part of the owners."""
        if module not in self._known:
            self._known.add(module)
            self.adopted.append(module)
            self._remember(module)

    def take_over(self, ended: "Sandbox") -> None:
        """Guard what a run in another sandbox turned out to reach."""
        for module in ended.adopted:
            self.adopt(module)
        for tensor in ended.written:
            self.back_up(tensor)
        for look in ended.looks:
            self.restore_later(
                Look.at(look.place, look.holder, None if look.complete else look.entries)
            )

    def has_changed(self, buffer: torch.Tensor) -> bool:
        """Whether a buffer's values differ from those that it came with."""
        original = self._originals.get(id(buffer))
        if original is None or buffer.layout != torch.strided:
            return False
        return not torch.equal(original, buffer.detach().to(original.device))

    def _holds_original(self, tensor: torch.Tensor) -> bool:
        original = self._originals.get(id(tensor))
        strided = tensor.layout == torch.strided
        return original is not None and strided and tensor.data_ptr() == original.data_ptr()

    def _remember_process(self) -> None:
        self.callback(torch.set_num_threads, torch.get_num_threads())
        self.callback(RandomState().restore)

    def remember_random_state(self, device: torch.device) -> None:
        """Also restore the generator of a GPU that may not be in use yet."""
        if device.type == "cuda":
            self.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)

    def _remember(self, module: nn.Module) -> None:
        attributes = vars(module)
        if is_scripted(module):  # It keeps its mode in compiled code.
            self.callback(setattr, module, "training", module.training)
        self._contents.append((attributes, attributes.copy()))
        for value in attributes.values():
            if type(value) in _EMPTY_KINDS and not value:
                self._contents.append((value, None))
            else:
                self._remember_content(value)
        for name, buffer in (
            internals.buffers(module).items()
            if type(internals.buffers(module)) in _EMPTY_KINDS
            else ()
        ):
            # A model that was run with gradients on can leave a buffer that is part of a graph.
            if buffer is not None and not buffer.is_leaf:
                internals.buffers(module)[name] = buffer.detach()
        loose = [value for value in attributes.values() if isinstance(value, torch.Tensor)]
        for tensor in (
            *internals.parameters(module).values(),
            *internals.buffers(module).values(),
            *loose,
        ):
            if tensor is None or id(tensor) in self._originals:
                continue
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise PartitionerError(
                    f"A {type(module).__name__} has no weights yet. Run the model once, or load "
                    "them."
                )
            self._contents.append((vars(tensor), vars(tensor).copy()))
            # Nothing can write to an inference tensor here.
            if tensor.is_leaf and not tensor.is_inference():
                self._originals[id(tensor)] = tensor.data
                self.callback(_restore, tensor, tensor.data, tensor.grad, tensor.requires_grad)
                tensor.grad = None
                if not isinstance(tensor, nn.Parameter):
                    self.lend([tensor])

    def _remember_content(self, value: Any, depth: int = 3) -> None:
        if isinstance(value, GENERATORS):
            self.callback(Look.at(Place(Outside(value)), value).restore)
        elif isinstance(value, SimpleNamespace):
            self._remember_content(vars(value), depth)
        elif isinstance(value, dict | list | set | deque) and depth:
            self._contents.append((value, value.copy()))
            for part in value.values() if isinstance(value, dict) else value:
                self._remember_content(part, depth - 1)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off the garbage collector, which disturbs timings and takes a quarter of a trace."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _refill(contents: list[tuple[Any, Any]]) -> None:
    for container, content in contents:
        container.clear()
        if content:
            (container.update if isinstance(container, dict | set) else container.extend)(content)


def _make_leaf(tensor: torch.Tensor) -> None:
    """Writing a tensor that needs a gradient into a buffer makes the buffer part of its graph."""
    if tensor.grad_fn is not None:
        tensor.detach_()


def _restore(
    tensor: torch.Tensor, data: torch.Tensor, gradient: torch.Tensor | None, requires: bool
) -> None:
    _make_leaf(tensor)
    tensor.grad = None
    tensor.data = data
    tensor.requires_grad = requires
    tensor.grad = gradient
