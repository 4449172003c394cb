"""Sizes that remember where they came from, so that a half takes any batch size.

While tracing, `x.shape` holds these stand-ins. Arithmetic on them builds a formula. Whatever lets
the plain number out, such as a comparison or `range`, becomes a check that each call must pass.
Other numbers that change from call to call, such as `x.max().item()`, are carried in the same way.
"""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from partitioner.introspection.modules import ARITHMETIC
from partitioner.introspection.statements import is_making_a_message
from partitioner.introspection.templates import Hole, OtherPath, Scope, fill, holes

# False while tracing, unless the model cannot do without sizes as keys.
HASHABLE = ContextVar("HASHABLE", default=True)


@dataclass(frozen=True)
class Extent(Hole):
    """A tensor's length along `axis` or, with no axis, its number of axes."""

    slot: int
    axis: int | None

    def fill(self, scope: Scope) -> int:
        shape = scope.shapes[self.slot]
        return len(shape) if self.axis is None else shape[self.axis]


@dataclass(frozen=True)
class Number(Hole):
    """The value of a tensor with no axes, as a Python number. `action` made it, unless an input."""

    slot: int
    action: str | None = None

    def fill(self, scope: Scope) -> Any:
        return scope.tensors[self.slot].item()


@dataclass(frozen=True)
class Formula(Hole):
    """A function of extents and numbers."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def fill(self, scope: Scope) -> Any:
        return self.function(*[fill(operand, scope) for operand in self.operands])

    def parts(self) -> tuple[Any, ...]:
        return self.operands


@dataclass(frozen=True)
class Check:
    """The recorded path is the model's own only while `formula` gives `expected`.

    It is `by_data` if two inputs of one shape can give different answers.
    """

    formula: Hole
    expected: Any
    place: str
    by_data: bool

    def verify(self, scope: Scope) -> None:
        """Raise if this call's shapes would have sent the model another way."""
        if (found := self.formula.fill(scope)) != self.expected:
            numbers = [hole for hole in holes(self.formula) if isinstance(hole, Number)]
            what = "value" if numbers else "shape"
            raise OtherPath(
                f"The model's path depends on a {what} at {self.place}: the example gave "
                f"{self.expected}, and this input gives {found}.",
                {number.action: number.fill(scope) for number in numbers if number.action},
            )


def shapes_in(template: Any) -> set[int]:
    """The slots whose shapes a template reads."""
    return {hole.slot for hole in holes(template) if isinstance(hole, Extent)}


def numbers_in(template: Any) -> set[int]:
    """The slots that a template reads as numbers."""
    return {hole.slot for hole in holes(template) if isinstance(hole, Number)}


def measures_in(template: Any) -> set[int]:
    """Both kinds."""
    return {hole.slot for hole in holes(template) if isinstance(hole, Extent | Number)}


Listener = Callable[[Hole, Any], Any]


class Symbolic:
    """A number with its formula. `listener` hears of each formula whose value gets out."""

    def __init__(self, value: Any, formula: Hole, listener: Listener) -> None:
        self.value = value
        self.formula = formula
        self.listener = listener

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Models ask `isinstance(size, int)`, and must get the usual answer."""
        return type(self.value)

    def release(self) -> Any:
        """The plain number, which from here on is taken to be the same in every call."""
        self.listener(self.formula, self.value)
        return self.value

    def converted(self, kind: type) -> Any:
        """A stand-in for `int(self)` or `float(self)`."""
        return symbolic_number(kind(self.value), Formula(kind, (self.formula,)), self.listener)

    def __int__(self) -> int:
        return int(self.release())

    def __float__(self) -> float:
        return float(self.release())

    def __hash__(self) -> int:
        """Like torch's own symbolic sizes, it is no key: a cache would keep it past the trace.

        einops then works out its shapes afresh, which leaves them symbolic.
        """
        if not HASHABLE.get():
            raise TypeError("unhashable type: a size that is being traced")
        return hash(self.release())

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __repr__(self) -> str:
        return repr(self._shown())

    def __format__(self, specification: str) -> str:
        return format(self._shown(), specification)

    def _shown(self) -> Any:
        """A size in a message decides nothing. Any other text may, as the key of a cache does."""
        if not numbers_in(self.formula) and is_making_a_message():
            return self.value
        return self.release()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.release(),)


# torch's argument parser lets its own symbolic types through wherever it takes a number.
class _SymbolicInt(Symbolic, torch.SymInt):
    def __index__(self) -> int:
        return int(self)


class _SymbolicFloat(Symbolic, torch.SymFloat):
    pass


def symbolic_number(value: Any, formula: Hole, listener: Listener) -> Any:
    """A stand-in for a number. Anything else, such as a comparison's result, gets out at once."""
    if type(value) in (int, float):
        return (_SymbolicInt if type(value) is int else _SymbolicFloat)(value, formula, listener)
    return listener(formula, value)


def plain(leaf: Any) -> Any:
    """The number behind a stand-in, for a callee whose use of it is recorded."""
    return leaf.value if isinstance(leaf, Symbolic) else leaf


def _method(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def in_order(own: Any, others: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*others, own) if reflected else (own, *others)

    def method(self: Symbolic, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        if not all(isinstance(other, int | float) for other in others):
            if function in (operator.eq, operator.ne) and isinstance(others[0], str | tuple | None):
                return NotImplemented
            return function(*in_order(self.release(), others))
        operands = in_order(self, others)
        formula = Formula(function, tuple(getattr(o, "formula", o) for o in operands))
        return symbolic_number(function(*map(plain, operands)), formula, self.listener)

    return method


def _add_operators() -> None:
    for name in ARITHMETIC:
        function = getattr(operator, f"__{name}__")
        setattr(Symbolic, f"__{name}__", _method(function))
        setattr(Symbolic, f"__r{name}__", _method(function, reflected=True))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs"):
        setattr(Symbolic, f"__{name}__", _method(getattr(operator, name)))
    for function in (round, math.floor, math.ceil, math.trunc):
        setattr(Symbolic, f"__{function.__name__}__", _method(function))


_add_operators()
