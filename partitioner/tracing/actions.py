"""What a recorded run consists of."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from partitioner.introspection.places import same
from partitioner.introspection.templates import Nest, OtherPath, Path, Scope, fill, leaves

# Parts of a result that later actions hold as they were, so that they must be the same in each
# call.
RESULT_CONSTANTS = (bool, int, float, str, np.ndarray, np.float32, np.float64, np.int64, np.bool_)


@dataclass
class Value:
    """A tensor that the run saw. Its slot is its position in the list of values.

    `maker` is the index of its action; an input, a parameter, a buffer and a constant have none.
    `base` is the slot whose storage it shares. `varies` is false if shapes alone decide it,
    and `ragged` is true if the data may decide its shape.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    needs_gradient: bool
    device: torch.device
    maker: int | None = None
    base: int | None = None
    varies: bool = True
    # It is random, and owes nothing to the input or the weights.
    by_chance: bool = False
    ragged: bool = False
    gains_gradient: bool = False
    # It is a parameter, or was made of parameters alone.
    is_weight: bool = False
    # It has no axes, and stands for a Python number.
    is_number: bool = False
    # For a parameter, buffer or constant: the template that gives it, and the tensor itself.
    source: Any = None
    tensor: torch.Tensor | None = None
    # Its maker is gone, into a call that was kept whole and that did not return it.
    hidden: bool = False


class Fact(NamedTuple):
    """A weight or a constant, as a template, whose attribute `name` was `value`."""

    source: Any
    name: str
    value: Any


@dataclass(eq=False)
class Checkpoint:
    """A checkpointed region, which the actions in it share."""

    reentrant: bool


@dataclass(eq=False)
class Action:
    """One call. `target`, `args` and `kwargs` are templates, and the other numbers are slots.

    `layout` says which leaves of the result are tensors, and is None for a lone tensor.
    `autocast` holds the arguments of `torch.autocast` where the model set it, and `modes` the
    `training` flags that it set.
    """

    name: str
    kind: str
    module: str
    target: Any
    args: Nest
    kwargs: Nest
    reads: list[int]
    writes: list[int] = field(default_factory=list)
    makes: list[int] = field(default_factory=list)
    layout: tuple[bool, ...] | None = None
    # The slot whose shape holds the sizes in the result, and which leaves they are.
    sizes: tuple[int, list[int]] | None = None
    # The plain leaves of the result, by position.
    constants: dict[int, Any] = field(default_factory=dict)
    # For an action that reads a value into Python: the line, and the value.
    answer: tuple[str, Any] | None = None
    # As in a `Node`.
    mixes: bool = False
    magnifies: bool = False
    # The weights of quantized layers.
    packed: list[torch.Tensor] = field(default_factory=list)
    # A digest of each function of the user's that a whole call could run, by name, and the
    # names and texts in those functions.
    code: dict[str, str] = field(default_factory=dict)
    names: frozenset[str] = frozenset()
    # It was handed less than the model would, and may turn out to need the rest.
    may_turn: bool = False
    adds_hooks: bool = False
    first_s: float = 0.0
    # One of torch's own, which returns the same kind of result in every call.
    is_layer: bool = False
    no_grad: bool = False
    autocast: tuple[tuple[str, torch.dtype, bool], ...] = ()
    modes: tuple[tuple[Path, bool], ...] = ()
    checkpoint: Checkpoint | None = None
    # It copied its input only because that was not contiguous, which a copy of the input is.
    may_alias: bool = False

    def run(self, scope: Scope) -> None:
        """Make the call, and put its results in their slots."""
        target = fill(self.target, scope)
        args = self.args.fill(scope)
        kwargs = self.kwargs.fill(scope) if self.kwargs.items else {}
        with ExitStack() as stack:
            if self.no_grad:
                stack.enter_context(torch.no_grad())
            for settings in self.autocast:
                stack.enter_context(torch.autocast(*settings))
            for path, training in self.modes:
                attributes = vars(scope.module(path))
                stack.callback(attributes.update, training=attributes["training"])
                attributes["training"] = training
            self.keep(target(*args, **kwargs), scope)

    def keep(self, result: Any, scope: Scope) -> None:
        """Put the results of the call in their slots."""
        if self.layout is None and isinstance(result, torch.Tensor):
            scope.tensors[self.makes[0]] = result
            return
        if (
            type(result) is tuple
            and self.layout == tuple([type(t) is torch.Tensor for t in result])
            and all(self.layout)
        ):
            scope.tensors.update(zip(self.makes, result, strict=True))
            return
        found = leaves(result)
        if tuple(isinstance(leaf, torch.Tensor) for leaf in found) != self.layout:
            raise OtherPath(f"{self.name} returned another number of tensors than for the example.")
        for position, expected in self.constants.items():
            value = found[position]
            is_array = isinstance(value, np.ndarray)
            if not (np.array_equal(value, expected) if is_array else same(value, expected)):
                raise OtherPath(
                    f"{self.name} returned {value!r}, and {expected!r} for the example. Only "
                    "tensors can change from call to call."
                )
        if self.sizes:
            scope.shapes[self.sizes[0]] = tuple(found[position] for position in self.sizes[1])
        tensors = (leaf for leaf in found if isinstance(leaf, torch.Tensor))
        scope.tensors.update(zip(self.makes, tensors, strict=True))


@dataclass(frozen=True)
class Decision:
    """A value that the model read into Python. The recorded path holds while it stays the same."""

    read: Any
    expected: Any
    place: str
    action: str

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if (found := self.read(*args, **kwargs)) != self.expected:
            raise OtherPath(
                f"The model's path depends on a value at {self.place}: the example gave "
                f"{self.expected}, and this input gives {found}. If the choice is moved into a "
                "submodule, that stays whole, and any input can take either path.",
                {self.action: found},
            )


def as_number(tensor: torch.Tensor) -> torch.Tensor:
    """What is carried for `tensor.item()`: a copy, which no later write can change."""
    return tensor.detach().reshape(()).clone()


def attach_hook(tensor: torch.Tensor, method: str, *args: Any, **kwargs: Any) -> None:
    """Register a hook or retain a gradient, if there is to be one."""
    if tensor.requires_grad:
        getattr(tensor, method)(*args, **kwargs)
