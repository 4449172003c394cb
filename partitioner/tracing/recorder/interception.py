"""Routing what a model does to a recorder, for as long as it is traced, and on this thread only."""

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.overrides import TorchFunctionMode

from partitioner.introspection import internals, modules
from partitioner.introspection.bytecode import only_calls
from partitioner.introspection.origins import caller, is_importing
from partitioner.introspection.places import Outside, Place
from partitioner.tracing.formulas import Symbolic, numbers_in
from partitioner.tracing.recorder.attributes import AttributeWatch
from partitioner.tracing.recorder.recorder import Recorder

# The patches are on classes that every thread shares, so only one trace runs at a time.
_ONE_TRACE = threading.RLock()


class Interception(TorchFunctionMode):
    """A context in which modules, functions, checkpoints and attributes report to `recorder`.

    With `compiling`, the model is told that it is being compiled. With `carries_numbers`, `int` and
    `float` of a tensor are reported as `.item()` is.
    """

    def __init__(
        self, recorder: Recorder, watch: AttributeWatch, *, compiling: bool, carries_numbers: bool
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._journal = recorder.journal
        self._thread = threading.get_ident()
        self._undo = ExitStack()
        self._prepared: set[int] = set()
        self._watch = watch
        self._compiling = compiling
        self._carries_numbers = carries_numbers

    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _is_active(self) -> bool:
        return not self._recorder.paused and threading.get_ident() == self._thread

    def _is_watched(self, module: nn.Module) -> bool:
        journal = self._journal
        return self._is_active() and id(module) in journal.names.paths and bool(journal.calls)

    def __enter__(self) -> "Interception":
        handlers: list[tuple[internals.Points, Callable[..., Any]]] = [
            (internals.MODULE_CALL, self._call_module),
            (internals.MODULE_WRITE, self._write),
            (internals.FUNCTION_APPLY, self._apply),
            (internals.CHECKPOINT_REGION, self._checkpoint_region),
            (internals.IS_GRAD_ENABLED, self._is_grad_enabled),
            (internals.SAVED_TENSOR_HOOKS, self._blaming("it changes how activations are saved")),
            (internals.SEEDING, self._blaming("it sets torch's random state")),
            (internals.SYSTEM_ENTROPY, self._draw_entropy),
            (internals.PYTHON_SEEDING, self._seed_in_python),
            (
                internals.unseen_indexing(),
                lambda own, *args: self.__torch_function__(own, (), args),
            ),
        ]
        with ExitStack() as undo:
            undo.enter_context(_ONE_TRACE)
            undo.enter_context(internals.nothing_compiled())
            for points, handler in handlers:
                internals.patch(undo, points, handler, self._is_active)
            internals.replace(undo, internals.MODULE_READ, self._reader())
            if self._compiling:
                internals.patch(undo, internals.IS_COMPILING, lambda _: True, self._is_own_thread)
            TorchFunctionMode.__enter__(self)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._undo:
            TorchFunctionMode.__exit__(self, *exception)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_active():
            return function(*args, **(kwargs or {}))
        with self._recorder.watching(False):
            result = self._recorder.operation(function, args, kwargs or {})
        return int(result) if function is torch.Tensor.__len__ else result

    def _reader(self) -> Callable[[nn.Module, str], Any]:
        """A module's `__getattribute__`. It runs far more often than any other patch."""
        recorder = self._recorder

        def read(module: nn.Module, name: str) -> Any:
            if not recorder.paused and self._is_watched(module):
                recorder.paused = True  # As `watching` would, at a tenth of the cost.
                try:
                    self._watch.read(module, name)
                finally:
                    recorder.paused = False
                return self._watched(module, name, object.__getattribute__(module, name))
            return object.__getattribute__(module, name)

        return read

    def _write(self, set_attribute: Any, module: nn.Module, name: str, value: Any) -> None:
        is_watched = self._is_watched(module)
        with self._recorder.watching(not is_watched):
            if is_watched:
                self._watch.written(module, name, value)
            set_attribute(module, name, value)

    def _call_module(self, _: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder

        def run(*args: Any, **kwargs: Any) -> Any:
            if recorder.paused:
                # Out of the mode's sight a layer takes its fused path, as it does untraced.
                with internals.innermost_mode_lifted():
                    return call(*args, **kwargs)
            with recorder.watching(False):
                self._prepare(module)
                self._watch.module_begins(module, (*args, *kwargs.values()))
            return self._run_watched(call, *args, **kwargs)

        with recorder.watching(False):
            call = internals.call_itself(module)
            inner = modules.wrapped(module)
            if inner is None and id(module) in self._journal.names.paths:
                if not (modules.is_layer(module) and modules.is_predictable(module)):
                    self._watch.notice_random_draws()
                return recorder.module(module, run, args, kwargs)
        return (call if inner is None else inner)(*args, **kwargs)

    def _run_watched(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with self._recorder.watching(False):
            self._watch.returning()
        return result

    def _prepare(self, module: nn.Module) -> None:
        """Reach what the patches on classes miss: `len`, and `apply` that was bound earlier."""
        file_globals = getattr(module.forward, "__globals__", {})
        for names in (file_globals, vars(module)):
            if id(names) not in self._prepared:
                self._prepared.add(id(names))
                internals.look_up_apply_again(self._undo, names)
        internals.shadow_builtin(self._undo, file_globals, "len", self._length)
        for kind in (int, float) if self._carries_numbers else ():
            if only_calls(file_globals.get("__file__"), kind.__name__):
                convert = functools.partial(self._convert, kind)
                internals.shadow_builtin(self._undo, file_globals, kind.__name__, convert)

    def _convert(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        """`int(tensor)` itself can give nothing but a plain number."""
        if self._is_active() and len(args) == 1 and not kwargs:
            value = args[0].item() if isinstance(args[0], torch.Tensor) else args[0]
            if isinstance(value, Symbolic) and numbers_in(value.formula):
                return value.converted(kind)
            return kind(value)
        return kind(*args, **kwargs)

    def _length(self, sized: Any) -> Any:
        if not (self._is_active() and isinstance(sized, torch.Tensor)):
            return len(sized)
        with self._recorder.watching(False):
            return self._recorder.operation(len, (sized,), {})

    def _watched(self, module: nn.Module, name: str, value: Any) -> Any:
        """The attribute, wrapped if it is one of the module's own helper methods."""
        if name == "flatten_parameters" and isinstance(module, nn.RNNBase):
            # It only rearranges memory, and only on a GPU, where that would keep its caller whole.
            return lambda: None
        is_helper = type(value) is types.MethodType and value.__self__ is module
        if is_helper and not hasattr(nn.Module, name) and not modules.is_layer(module):
            return functools.wraps(value)(functools.partial(self._call_method, value))
        return value

    def _call_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_active() and self._journal.calls):
            return method(*args, **kwargs)
        with self._recorder.watching(False):
            return self._recorder.method(
                method, functools.partial(self._run_watched, method), args, kwargs
            )

    def _blaming(self, reason: str) -> Callable[..., Any]:
        """A handler that keeps the caller whole."""

        def handle(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._journal.calls.keep_whole(reason)
            return original(*args, **kwargs)

        return handle

    def _draw_entropy(self, draw: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_importing():
            self._journal.calls.keep_whole("it draws random numbers outside torch")
        return draw(*args, **kwargs)

    def _seed_in_python(self, seed: Any, generator: Any, a: Any = None, version: int = 2) -> Any:
        if a is None:
            return self._draw_entropy(seed, generator, a, version)
        return seed(generator, a, version)

    def _apply(self, unbound: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if function is torch.utils.checkpoint.CheckpointFunction:
            trained = any(isinstance(a, torch.Tensor) and a.requires_grad for a in args)
            with (
                recorder.checkpoint(reentrant=True),
                torch.set_grad_enabled(trained and torch.is_grad_enabled()),
            ):
                return args[0](*args[2:])
        apply = types.MethodType(unbound, function)

        def run(*args: Any, **kwargs: Any) -> Any:
            with recorder.watching(False):
                self._watch.code_begins(Place(Outside(function)), function)
            return self._run_watched(apply, *args, **kwargs)

        with recorder.watching(False):
            return recorder.whole(function.__name__, apply, run, args, kwargs)

    def _checkpoint_region(self, *_: Any, **__: Any) -> Iterator[None]:
        with self._recorder.checkpoint(reentrant=False):
            yield

    def _is_grad_enabled(self, is_enabled: Callable[[], bool]) -> bool:
        # Two frames out is whoever called the patch. Only the model's own code is answered.
        if caller() is sys._getframe(2):
            return self._journal.modes.answer_about_gradients(is_enabled())
        return is_enabled()
