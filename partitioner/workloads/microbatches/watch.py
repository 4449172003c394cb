"""Watching every operator of a step, to see where its samples meet."""

import inspect
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from partitioner.introspection import internals
from partitioner.introspection.operators import Operation, flat_tensors
from partitioner.introspection.origins import is_models_file
from partitioner.workloads.microbatches import marks as rules
from partitioner.workloads.microbatches.counts import (
    OPEN_END,
    Count,
    Recipe,
    constant_recipe,
    recipe_after,
)
from partitioner.workloads.microbatches.draws import run_without_draws
from partitioner.workloads.microbatches.marks import Marks, Rules, is_mixed
from partitioner.workloads.microbatches.pools import Pool, Term, added

# The Python numbers that each operator was given, by the line that called it.
Numbers = dict[tuple[str, int, str], set[tuple[float, ...]]]

_COPIES = ("clone", "to_copy", "copy", "neg", "sum", "mean", "flip")
_SUMS = ("add", "sub", "rsub")
# These get at values without an operator, and so do the constructors for a list of tensors.
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_TERMS = {"sum": Term.SUM, "mean": Term.MEAN}
# As the operators of losses number their reductions.
_REDUCTIONS = {1: Term.MEAN, 2: Term.SUM}
_DEFAULT_IGNORE_INDEX = -100


@dataclass
class _Shadow:
    """What is known of one storage. Views share it, so they need no rules."""

    marks: Marks
    element_size: int
    pool: Pool | None = None
    recipes: dict[tuple[Any, ...], Recipe] = field(default_factory=dict)


class Watch(internals.DispatchMode):
    """Keeps the marks and the pool of each tensor that depends on the samples.

    `earlier` are the `numbers` of a run with fewer samples, by a factor of `growth`. A number that
    differs from those came from the batch size. `escape` is the first place at which the samples'
    values went where they cannot be followed. `counts` are those of every mean cross-entropy, and
    `outside` is the name for code that is in no layer.
    """

    def __init__(self, model: nn.Module, earlier: Numbers | None = None, growth: float = 1) -> None:
        super().__init__()
        self.numbers: Numbers = defaultdict(set)
        self.counts: set[Count] = set()
        self.escape: str | None = None
        self.outside = "the model"
        self._names = {id(module): name for name, module in model.named_modules() if name}
        self._earlier = earlier or {}
        self._growth = growth
        self._shadows: weakref.WeakKeyDictionary[Any, _Shadow] = weakref.WeakKeyDictionary()
        self._only_checks = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within the block, operators are followed."""
        with _Functions(self), self:
            yield

    def mark(self, tensor: Tensor, marks: Marks, recipe: Recipe | None = None) -> None:
        """Note the marks of a tensor."""
        shadow = self._shadow(tensor)
        if shadow is None:
            storage = tensor.untyped_storage()
            size = tensor.element_size()
            shadow = _Shadow(np.zeros(storage.nbytes() // size, np.uint8), size)
            self._shadows[storage] = shadow
        _view(shadow, tensor)[...] = marks
        shadow.recipes = {} if recipe is None else {_position(tensor): recipe}

    def marks_of(self, tensor: Tensor) -> Marks:
        """With the tensor's shape."""
        shadow = self._shadow(tensor)
        if shadow is not None and shadow.element_size == tensor.element_size():
            return _view(shadow, tensor)
        marks = np.uint8(0) if shadow is None else rules.union(shadow.marks)[0]
        return np.broadcast_to(marks, tensor.shape)

    def pool_of(self, tensor: Tensor) -> Pool | None:
        """None if no element depends on several samples."""
        shadow = self._shadow(tensor)
        if shadow is None:
            return None
        if shadow.element_size != tensor.element_size() and shadow.pool is None:
            return self._tangle("reads a tensor as another type")
        return shadow.pool if shadow.pool and is_mixed(self.marks_of(tensor)) else None

    def _shadow(self, tensor: Tensor) -> _Shadow | None:
        is_plain = tensor.layout == torch.strided
        return self._shadows.get(tensor.untyped_storage()) if is_plain else None

    def _is_marked(self, tensor: Tensor) -> bool:
        return self._shadow(tensor) is not None and bool(self.marks_of(tensor).any())

    def _recipe_of(self, tensor: Tensor | None) -> Recipe | None:
        if tensor is None:
            return None
        if shadow := self._shadow(tensor):
            return shadow.recipes.get(_position(tensor))
        return None if tensor.dim() or tensor.requires_grad else constant_recipe(tensor)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation.of(function, args, kwargs or {})
        result = run_without_draws(operation, args, kwargs or {})
        operation.results = flat_tensors(result) or operation.written
        try:
            with internals.subclasses_ignored():
                self._follow(operation)
        except (RuntimeError, ValueError, TypeError, LookupError):
            # Such as one that makes a sparse tensor. The model itself has not failed.
            self._note_escape(f"runs `{operation.name}`, in which the samples cannot be followed")
        return result

    def _follow(self, operation: Operation) -> None:
        marked = [tensor for tensor in operation.tensors if self._is_marked(tensor)]
        recipe = recipe_after(operation, self._recipe_of) if marked else None
        if _is_view(operation):
            self._follow_view(operation, recipe)
            return
        growth = self._growth_of_numbers(operation)
        if rules.is_blank(operation) and growth == 1:
            return
        if marked and not operation.results and not operation.name.startswith("assert"):
            self.note_read(marked[0])
        if not marked and growth == 1:
            return
        own = Rules(operation, self.marks_of)
        if marked and own.selects_by_value():
            self._note_escape("selects elements of the batch by their values")
        marks = [np.array(own.marks(result)) for result in operation.results]
        pool = self._pool_after(operation, own, marks, growth)
        for result, result_marks in zip(operation.results, marks, strict=True):
            is_tangled = pool is not None and pool.tangle is not None
            if is_tangled and growth != 1:
                result_marks = np.array(255, np.uint8)
            self.mark(result, result_marks, recipe)
            self._set_pool(result, pool)

    def _follow_view(self, operation: Operation, recipe: Recipe | None) -> None:
        source = operation.tensors[0]
        if recipe and (shadow := self._shadow(source)):
            shadow.recipes.setdefault(_position(operation.results[0]), recipe)
        if operation.name == "slice" and _reaches_past_the_end(operation):
            # With so few samples, `x[:8]` takes them all.
            marks = self.marks_of(source)
            if (rules.union(marks, [operation.arguments["dim"]]) != marks).any():
                self._note_escape("takes a fixed number of samples from the batch")

    def _set_pool(self, result: Tensor, pool: Pool | None) -> None:
        shadow = self._shadow(result)
        assert shadow
        if result.numel() < len(shadow.marks) and shadow.pool:
            pool = added([shadow.pool, pool]) if pool else shadow.pool
        shadow.pool = pool

    def _growth_of_numbers(self, operation: Operation) -> float:
        """By how much the operator's Python numbers differ from the earlier run's, or NaN."""
        numbers = tuple(v for v in operation.arguments.values() if type(v) in (int, float))
        if not numbers or operation.name == "arange" or rules.works_on_rows(operation):
            return 1
        frame = next(_models_frames(), sys._getframe())
        line = frame.f_code.co_filename, frame.f_lineno, operation.name
        self.numbers[line].add(numbers)
        earlier = self._earlier.get(line)
        if not earlier or any(np.array_equal(numbers, own, equal_nan=True) for own in earlier):
            return 1
        ratios = (numbers[0] / own[0] for own in earlier if own[0])
        expected = (self._growth, 1 / self._growth)
        return next((ratio for ratio in ratios if np.isclose(ratio, expected).any()), float("nan"))

    def _pool_after(
        self, operation: Operation, own: Rules, marks: list[Marks], growth: float
    ) -> Pool | None:
        pools = [pool for tensor in operation.tensors if (pool := self.pool_of(tensor))]
        if pools:
            return self._pool_of_pooled(operation, added(pools), growth)
        if growth != 1:
            return self._tangle(f"uses the batch size in `{operation.name}`")
        if not any(map(is_mixed, marks)):
            return None
        term = _TERMS.get(operation.name)
        if operation.name in (*rules.POINTWISE_LOSSES, *rules.ROW_LOSSES):
            term = _REDUCTIONS.get(operation.arguments["reduction"])
            divides_by_count = operation.name.startswith("nll") and term is Term.MEAN
            if is_mixed(own.before_reduction()):
                return self._tangle(f"compares different samples in `{operation.name}`")
            if divides_by_count:
                return self._tangle("divides by a count of labels that cannot be known beforehand")
        if operation.name == "add" and operation.results[0].numel() == 1:
            term = Term.SUM
        if term:
            return Pool(self._where(), frozenset({term}))
        if "batch_norm" in operation.name:
            return self._tangle("normalizes by the statistics of the batch")
        return self._tangle(f"may combine different samples in `{operation.name}`")

    def _pool_of_pooled(self, operation: Operation, pool: Pool, growth: float) -> Pool:
        """What an operator makes of values of which some are pooled already."""
        if pool.tangle:
            return pool
        name = operation.name
        operands = operation.tensors
        others = [tensor for tensor in operands if not self.pool_of(tensor)]
        marked = [tensor for tensor in others if self._is_marked(tensor)]
        if name == "add" and all(tensor.numel() == 1 for tensor in marked) and marked:
            return pool.with_term(Term.SUM)
        is_product = name == "mul" and len(operands) - len(others) == 1
        is_quotient = name == "div" and not any(map(self.pool_of, operands[1:]))
        if marked or not operation.results or operation.arguments.get("rounding_mode"):
            pass
        elif (is_product or is_quotient) and growth != 1:
            if scaled := pool.scaled(growth if is_product else 1 / growth, self._growth):
                return scaled
        elif growth == 1 and (is_product or is_quotient or name in _COPIES):
            return pool
        elif growth == 1 and name in (*_SUMS, "cat", "stack"):
            number = operation.arguments.get("other")
            adds_number = not isinstance(number, Tensor) and bool(number)
            adds_tensor = any(tensor.requires_grad or tensor.any() for tensor in others)
            return pool.with_term(Term.CONSTANT) if adds_number or adds_tensor else pool
        return pool.tangled(f"{self._where()} applies `{name}` to a value pooled over the batch")

    def note_read(self, tensor: Tensor) -> None:
        """Python gets the values of a tensor."""
        if self._is_marked(tensor) and not self._only_checks:
            self._note_escape("reads the samples' values into Python, where they may be combined")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Within the block, values are read only to raise an error if they are wrong."""
        self._only_checks = True
        try:
            yield
        finally:
            self._only_checks = False

    def note_cross_entropy(self, result: Tensor, given: dict[str, Any]) -> None:
        """Give a mean over the counted labels its term, however torch has computed it."""
        scores, target, weights = given["input"], given["target"], given["weight"]
        is_legacy = given["size_average"] is not None or given["reduce"] is not None
        if given["reduction"] != "mean" or is_legacy or target.is_floating_point():
            return
        recipe = self._recipe_of(target)
        if not recipe or not self.pool_of(result) or scores.dim() < 2:
            return
        terms = rules.union(self.marks_of(scores), [1]).squeeze(1) | self.marks_of(target)
        class_weights = None
        if weights is not None:
            if self._is_marked(weights) or weights.requires_grad:
                return
            class_weights = self._recipe_of(weights) or constant_recipe(weights)
        ignore_index = given["ignore_index"]
        is_usually_all = (
            weights is None
            and ignore_index == _DEFAULT_IGNORE_INDEX
            and len(np.unique(terms)) == terms.size
        )
        count = Count(recipe, class_weights, ignore_index, is_usually_all)
        self.counts.add(count)
        if not is_mixed(terms):
            self._set_pool(result, Pool(self._where(), frozenset({count})))

    def _note_escape(self, how: str) -> None:
        self.escape = self.escape or f"{self._where()} {how}"

    def _tangle(self, how: str) -> Pool:
        where = self._where()
        return Pool(where, tangle=f"{where} {how}")

    def _where(self) -> str:
        """Such as `the layer stem.1 (BatchNorm2d)` or `the loss (train.py:12)`."""
        frame: FrameType | None = sys._getframe()
        while frame:
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if id(owner) in self._names:
                return f"the layer {self._names[id(owner)]} ({type(owner).__name__})"
            frame = frame.f_back
        line = next(_models_frames(), None)
        if line is None:
            return self.outside
        return f"{self.outside} ({Path(line.f_code.co_filename).name}:{line.f_lineno})"


class _Functions(TorchFunctionMode):
    """Tells the watch of what operators do not show."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _READS:
            self._watch.note_read(args[0])
        if function in _CONSTRUCTORS:
            for tensor in flat_tensors([own for own in args if isinstance(own, list | tuple)]):
                self._watch.note_read(tensor)
        if function is F.one_hot and (*args, kwargs.get("num_classes", -1))[1] > 0:
            with self._watch.checking():
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if function in (F.cross_entropy, F.nll_loss):
            given = inspect.signature(function).bind(*args, **kwargs)
            given.apply_defaults()
            self._watch.note_cross_entropy(result, given.arguments)
        return result


def _models_frames() -> Iterator[FrameType]:
    """The frames of the model's or the loss's own code, from the innermost."""
    frame: FrameType | None = sys._getframe()
    has_left = False
    while frame:
        filename = frame.f_code.co_filename
        if Path(filename).parent == Path(__file__).parent:
            if has_left and frame.f_code.co_name != "__torch_function__":
                return
        else:
            has_left = True
            if is_models_file(filename):
                yield frame
        frame = frame.f_back


def _is_view(operation: Operation) -> bool:
    """`squeeze_` and its like are views as well, though they say that they write."""
    if operation.has_tag("inplace_view"):
        return True
    if operation.written or not operation.results or not operation.tensors:
        return False
    source = internals.storage_id(operation.tensors[0])
    return all(internals.storage_id(result) == source for result in operation.results)


def _reaches_past_the_end(operation: Operation) -> bool:
    arguments = operation.arguments
    bounds = (abs(arguments[name] or 0) for name in ("start", "end"))
    return any(arguments["self"].shape[arguments["dim"]] < bound < OPEN_END for bound in bounds)


def _position(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _view(shadow: _Shadow, tensor: Tensor) -> Marks:
    offset, shape, strides = _position(tensor)
    if not tensor.numel():
        return np.zeros(shape, np.uint8)
    return np.ndarray(shape, np.uint8, shadow.marks.data, offset, strides)
