"""Recording single torch functions, and what the model learns from them in Python."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from partitioner.introspection import internals
from partitioner.introspection.bytecode import inspects_result, is_looping
from partitioner.introspection.modules import operation_name
from partitioner.introspection.origins import source_line
from partitioner.introspection.templates import Hole, Scope, holes, map_leaves, tensors_in
from partitioner.tracing.actions import Decision, Fact, as_number, attach_hook
from partitioner.tracing.formulas import (
    Check,
    Extent,
    Formula,
    Number,
    Symbolic,
    numbers_in,
    plain,
    symbolic_number,
)
from partitioner.tracing.recorder.capture import Args, Capture, Kwargs
from partitioner.tracing.recorder.journal import Arguments, Journal
from partitioner.tracing.recorder.magnifiers import divides_by_its_input
from partitioner.tracing.recorder.mixers import operation_mixes

# Before a line, it is the key of the answers to comparisons of carried numbers there.
COMPARED_AT = "compared at "
_RANKS = {"dim", "ndim", "ndimension"}
_SIZES = {"shape", "size", "numel", "nelement", "len", *_RANKS}
_WIDTHS = {"element_size", "itemsize"}
# Facts about a tensor that the data does not change. So are most that start with `is_`.
_FACTS = {
    *("dtype", "device", "layout", "get_device", *_WIDTHS),
    *("result_type", "repr", "format", "hash", "names", "type", *internals.PRIVATE_FACTS),
}
_DATA_PREDICATES = {"is_nonzero", "is_same_size", "is_set_to"}
_AUTOGRAD = {"backward", "grad", "set_grad", "grad_fn", internals.VIEWED_TENSOR, "set_data"}
_HOOKS = {"register_hook", "retain_grad"}
_MAY_ALIAS = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_SHAPED_BY_DATA = {
    internals.PACK_SEQUENCE,
    "nonzero",
    "argwhere",
    "masked_select",
    "unique",
    "unique_consecutive",
    "nms",
}


@dataclass(frozen=True)
class Reading:
    """How the model is answered when it reads a size or a value.

    With `symbolic` off, sizes are plain numbers, and each one that is read is checked. With
    `carries_numbers`, `.item()` gives a stand-in too. `answers` has, by line, what to tell the
    model in place of the values: a server that has no data is led down its client's path.
    None there is no answer.
    """

    symbolic: bool = True
    carries_numbers: bool = False
    answers: Mapping[str, Sequence[Any]] = field(default_factory=dict)


def _is_fact(name: str) -> bool:
    return name in _FACTS or (name.startswith("is_") and name not in _DATA_PREDICATES)


class Operations:
    """Runs and records torch functions."""

    def __init__(
        self, journal: Journal, capture: Capture, batch_size: int, reading: Reading
    ) -> None:
        self._journal = journal
        self._capture = capture
        self._batch_size = batch_size
        self._reading = reading
        # How often the model read values into Python, and how often that was one number.
        self.data_reads = 0
        self.number_reads = 0
        self._answers = {line: iter(values) for line, values in reading.answers.items()}

    def run(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run and record a torch function."""
        journal = self._journal
        name = operation_name(function)
        if name in _SIZES:
            return self._size(name, function, args, kwargs)
        if name in _HOOKS:
            journal.slots.refuse_captures((args[1:], kwargs))
            result = function(*args, **kwargs)
            arguments = self._capture.arguments((args[0], name, *args[1:]), kwargs)
            journal.append(self._capture.action(name, attach_hook, arguments), arguments, None)
            return result
        arguments = self._capture.arguments(args, kwargs)
        writes = self._declared_writes(name, arguments, kwargs)
        plain_args, plain_kwargs = map_leaves((args, kwargs), plain)
        if not _is_fact(name) and name != "requires_grad":
            journal.notice_catching()
        result = journal.timed(function, plain_args, plain_kwargs)
        if name == "requires_grad":
            slot = arguments.tensors[0][1]
            self._note_fact(slot, name, result)
            answer = journal.modes.answer_about_gradients(result)
            # A weight or an input requires a gradient under `no_grad` too.
            return result if journal.values[slot].maker is None else answer
        # A custom function is recorded whole, unless its `apply` went unseen.
        if name in _AUTOGRAD or internals.is_inside_custom_function():
            journal.calls.keep_whole("it reaches into autograd")
        if not tensors_in(result) and not writes:
            if arguments.tensors:
                return self._value_read(name, function, arguments, result)
            return result

        # A property's own getter cannot be pickled.
        is_getter = getattr(function, "__name__", None) == "__get__"
        target = operator.attrgetter(name) if is_getter else function
        action = self._capture.action(name, target, arguments)
        action.writes = writes
        action.mixes = operation_mixes(journal, name, arguments, args, result)
        action.magnifies = divides_by_its_input(journal, name, function, args)
        action.may_alias = name in _MAY_ALIAS and not arguments.tensors[0][0].is_contiguous()
        masked = name == "getitem" and any(
            t.dtype == torch.bool for t, _, _ in arguments.tensors[1:]
        )
        ragged = masked or name in _SHAPED_BY_DATA or (name == "where" and len(args) == 1)
        result = journal.append(action, arguments, result, ragged=ragged)
        if name in ("unbind", "split") and self._parts_the_batch(name, args[0], result):
            journal.calls.keep_whole("it loops over the batch", checked=True)
        if name == "lt" and type(args[-1]) in (int, float) and args[-1] == 0:
            # Layer drop with a probability of 0, which never happens.
            maker = journal.values[action.reads[0]].maker
            if maker is not None and journal.actions[maker].kind == "rand":
                journal.values[action.makes[0]].varies = False
        return result

    def number(self, value: float, formula: Hole) -> Any:
        """What the model gets for a size, or for a number that is carried."""
        size = symbolic_number(value, formula, self._check)
        return size if self._reading.symbolic else size.release()

    def _size(self, name: str, function: Any, args: Args, kwargs: Kwargs) -> Any:
        args = map_leaves(args, lambda leaf: leaf.release() if isinstance(leaf, Symbolic) else leaf)
        tensor = args[0] if args else kwargs["input"]
        answer = function(*args, **kwargs)
        slot = self._journal.slots.of(tensor)
        if self._journal.values[slot].source is not None or tensor.is_nested:
            self._note_fact(slot, "shape", None if tensor.is_nested else tensor.shape)
            return answer
        self._check(Extent(slot, None), tensor.dim())
        if name in _RANKS:
            return answer
        axes = range(tensor.dim())
        if isinstance(answer, torch.Size) or name in ("numel", "nelement"):
            shape = torch.Size([self.number(tensor.shape[a], Extent(slot, a)) for a in axes])
            return shape if isinstance(answer, torch.Size) else math.prod(shape)
        axis = 0 if name == "len" else args[1] if args[1:] else kwargs["dim"]
        return self.number(answer, Extent(slot, axes[axis]))

    def _note_fact(self, slot: int, name: str, value: Any) -> None:
        """Traced code has read an attribute of a tensor, which may outlive the run."""
        if (source := self._journal.values[slot].source) is not None:
            self._journal.calls.current.assumed.facts.append(Fact(source, name, value))

    def _declared_writes(self, name: str, arguments: Arguments, kwargs: Kwargs) -> list[int]:
        """What the call is known to write. Version counts catch the rest, but only afterwards."""
        journal = self._journal
        slots = [slot for _, slot, _ in arguments.tensors]
        writes = [journal.slots.of(tensor) for tensor in tensors_in(kwargs.get("out"))]
        if name.endswith("_") or name.startswith(("set_", "setitem")) or kwargs.get("inplace"):
            writes += slots if name.startswith(internals.FOR_EACH_PREFIX) else slots[:1]
        elif kwargs.get("max_norm") is not None:
            writes += slots[1:2]
        for slot in writes:
            if (tensor := journal.values[journal.slots.root(slot)].tensor) is not None:
                journal.sandbox.back_up(tensor)
        return writes

    def _value_read(self, name: str, function: Any, arguments: Arguments, result: Any) -> Any:
        """What the model gets for something that it has read from a tensor."""
        journal = self._journal
        tensor = arguments.tensors[0][0]
        self._capture.was_read(result)
        if name == "type":
            self._capture.type_was_read(result, tensor)
        dtype = tensor.dtype if name in ("type", *_WIDTHS) else result
        is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
        if is_float and (name in _WIDTHS or inspects_result()):
            journal.calls.current.assumed.doubts.append(source_line())
        if _is_fact(name):
            return result
        slots = [slot for _, slot, _ in arguments.tensors]
        comparable = isinstance(result, int | float | list)
        line = source_line()
        if comparable and (answer := next(self._answers.get(line, iter(())), None)) is not None:
            result = answer
        if not comparable or any(
            journal.values[s].varies or journal.values[journal.slots.root(s)].varies for s in slots
        ):
            self.data_reads += 1
            is_number = type(result) in (int, float)
            if is_number and name in ("item", "int", "float"):
                self.number_reads += 1
            if is_number and name == "item" and self._reading.carries_numbers:
                return self._carry(arguments, line, result)
            by_chance = any(journal.values[slot].by_chance for slot in slots)
            journal.calls.keep_whole(
                "it reads a tensor's values into Python",
                checked=isinstance(result, bool) and not by_chance,
            )
            self._note_path()
        if comparable:
            action = self._capture.action("check", None, arguments)
            action.target = Decision(function, result, line, action.name)
            action.answer = (line, result)
            journal.append(action, arguments, None)
        return result

    def _carry(self, arguments: Arguments, line: str, value: float) -> Any:
        """A stand-in for the result of `.item()`."""
        journal = self._journal
        journal.calls.keep_whole("it reads a tensor's values into Python", checked=True)
        action = self._capture.action("item", as_number, arguments)
        action.answer = (line, value)
        journal.append(action, arguments, as_number(arguments.tensors[0][0]))
        journal.values[action.makes[0]].is_number = True
        return self.number(value, Number(action.makes[0], action.name))

    def _check(self, formula: Hole, expected: Any) -> Any:
        """Have each call check a value that gets out. Returns the value that the model gets."""
        journal = self._journal
        if not journal.calls:
            return expected
        journal.slots.use_shapes(formula)
        extents = [h for h in holes(formula) if isinstance(h, Extent) and h.axis is not None]
        numbers = numbers_in(formula)
        by_data = bool(numbers) or any(journal.values[extent.slot].ragged for extent in extents)
        if by_data and isinstance(expected, bool):
            expected = next(self._answers.get(COMPARED_AT + source_line(), iter(())), expected)
        if numbers:
            # A comparison has two outcomes to trace. The number may be new in every call.
            by_chance = any(journal.values[slot].by_chance for slot in numbers)
            journal.calls.keep_whole(
                "its path depends on a number that varies between calls",
                checked=isinstance(expected, bool) and not by_chance,
            )
            self._note_path()
        elif by_data:
            journal.calls.keep_whole(
                "its path depends on a shape that the data decides", checked=True
            )
            self._note_path()
        elif self._depends_on_batch(formula, expected, extents):
            journal.calls.keep_whole("its path depends on the batch size", checked=True)
        journal.calls.current.assumed.checks.append(
            Check(formula, expected, source_line(), by_data)
        )
        return expected

    def _parts_the_batch(self, name: str, whole: torch.Tensor, parts: Any) -> bool:
        if name == "split":
            return len(whole) == self._batch_size and whole.shape[1:] == parts[0].shape[1:]
        # `k, v = kv` at a batch of 2 is no loop, and has its batch on another axis.
        return len(parts) == self._batch_size and (is_looping() or len(parts) not in parts[0].shape)

    def _note_path(self) -> None:
        self._journal.calls.current.assumed.notes.append(
            f"Cuts hold for the path that the example takes at {source_line()}; an input that "
            "takes another is traced again."
        )

    def _depends_on_batch(self, formula: Hole, expected: Any, extents: list[Extent]) -> bool:
        """A guess, which only chooses between staying whole and refusing other batch sizes."""
        batch_size = self._batch_size
        shapes = {extent.slot: self._journal.values[extent.slot].shape for extent in extents}
        leading = [e.axis == 0 and shapes[e.slot][0] % batch_size == 0 for e in extents]
        is_comparison = isinstance(formula, Formula) and isinstance(expected, bool)
        if not any(leading) or (is_comparison and not all(leading)):
            return False
        for other in (1, batch_size + 1, 1024 * batch_size):
            varied = {slot: (n[0] // batch_size * other, *n[1:]) for slot, n in shapes.items()}
            try:
                if formula.fill(Scope(None, {}, varied)) != expected:  # type: ignore[arg-type]
                    return True
            except ArithmeticError:
                return True
        return False
