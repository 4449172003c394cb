"""Routing what a model does to a recorder, for as long as it is traced, and on this thread only."""

import functools
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from partitioner.introspection import modules
from partitioner.introspection.bytecode import only_calls
from partitioner.introspection.origins import caller, is_importing
from partitioner.introspection.places import BOUND_METHODS, Outside, Place
from partitioner.tracing.formulas import Symbolic, numbers_in
from partitioner.tracing.recorder.attributes import AttributeWatch
from partitioner.tracing.recorder.recorder import Recorder

# The patches are on classes that every thread shares, so only one trace runs at a time.
_ONE_TRACE = threading.RLock()
_CHECKPOINT_GENERATORS = (
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",
)
_MISSING = object()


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
        self._apply = vars(Function)["apply"]
        self._watch = watch
        self._compiling = compiling
        self._carries_numbers = carries_numbers

    @property
    def _active(self) -> bool:
        return not self._recorder.paused and threading.get_ident() == self._thread

    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _is_watched(self, module: nn.Module) -> bool:
        journal = self._journal
        return self._active and id(module) in journal.names.paths and bool(journal.calls)

    def __enter__(self) -> "Interception":
        with ExitStack() as self._undo:
            self._undo.enter_context(_ONE_TRACE)
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._patch_modules()
            self._patch_autograd()
            self._patch_seeding()
            self._patch_entropy()
            if self._compiling:
                self._patch(torch.compiler, "is_compiling", self._is_own_thread)
            for name in () if _sees_all_indexing() else ("__getitem__", "__setitem__"):
                self._patch(torch.Tensor, name, self._indexing(getattr(torch.Tensor, name)))
            TorchFunctionMode.__enter__(self)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._undo:
            TorchFunctionMode.__exit__(self, *exception)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._active:
            return function(*args, **(kwargs or {}))
        with self._recorder.watching(False):
            result = self._recorder.operation(function, args, kwargs or {})
        return int(result) if function is torch.Tensor.__len__ else result

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        original = vars(owner).get(name, _MISSING)
        if original is _MISSING:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, value)

    def _indexing(self, function: Any) -> Any:
        return lambda *args: self.__torch_function__(function, (), args)

    def _patch_modules(self) -> None:
        recorder = self._recorder
        call = nn.Module.__call__
        set_attribute = nn.Module.__setattr__

        def called(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self._active:
                return call(module, *args, **kwargs)
            with self._recorder.watching(False):
                return self._call_module(module, args, kwargs)

        def read(module: nn.Module, name: str) -> Any:
            if not recorder.paused and self._is_watched(module):
                recorder.paused = True  # As `watching` would, at a tenth of the cost.
                try:
                    self._watch.read(module, name)
                finally:
                    recorder.paused = False
                return self._watched(module, name, object.__getattribute__(module, name))
            return object.__getattribute__(module, name)

        def written(module: nn.Module, name: str, value: Any) -> None:
            if self._is_watched(module):
                with self._recorder.watching(False):
                    self._watch.written(module, name, value)
                    return set_attribute(module, name, value)
            return set_attribute(module, name, value)

        self._patch(nn.Module, "__call__", called)
        self._patch(nn.Module, "__getattribute__", read)
        self._patch(nn.Module, "__setattr__", written)

    def _call_module(self, module: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        journal = self._journal
        inner = modules.wrapped(module)
        if inner is not None or id(module) not in journal.names.paths:
            with recorder.watching(True):
                return (module._call_impl if inner is None else inner)(*args, **kwargs)
        if not (modules.is_layer(module) and modules.is_predictable(module)):
            self._watch.notice_random_draws()

        def run(*args: Any, **kwargs: Any) -> Any:
            if recorder.paused:
                # Out of the mode's sight a layer takes its fused path, as it does untraced.
                with torch.overrides._pop_mode_temporarily():
                    return module._call_impl(*args, **kwargs)
            with recorder.watching(False):
                self._prepare(module)
                self._watch.module_begins(module, (*args, *kwargs.values()))
            return self._run_watched(module._call_impl, *args, **kwargs)

        return recorder.module(module, run, args, kwargs)

    def _run_watched(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with self._recorder.watching(False):
            self._watch.returning()
        return result

    def _prepare(self, module: nn.Module) -> None:
        """Reach what the patches on classes miss: `len`, and `apply` that was bound earlier."""
        code_globals = getattr(module.forward, "__globals__", {})
        for names in (code_globals, vars(module)):
            if id(names) in self._prepared:
                continue
            self._prepared.add(id(names))
            for name, value in names.items():
                owner = getattr(value, "__self__", None) if type(value) in BOUND_METHODS else None
                if (
                    isinstance(owner, type)
                    and issubclass(owner, Function)
                    and value.__name__ == "apply"
                ):
                    self._undo.callback(names.__setitem__, name, value)
                    names[name] = owner.apply
            if names is code_globals and "len" not in names:
                self._undo.callback(names.pop, "len")
                names["len"] = self._length
            for kind in (int, float) if self._carries_numbers and names is code_globals else ():
                if kind.__name__ not in names and only_calls(names.get("__file__"), kind.__name__):
                    self._undo.callback(names.pop, kind.__name__)
                    names[kind.__name__] = functools.partial(self._convert, kind)

    def _convert(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        """`int(tensor)` itself can give nothing but a plain number."""
        if self._active and len(args) == 1 and not kwargs:
            value = args[0].item() if isinstance(args[0], torch.Tensor) else args[0]
            if isinstance(value, Symbolic) and numbers_in(value.formula):
                return value.converted(kind)
            return kind(value)
        return kind(*args, **kwargs)

    def _length(self, sized: Any) -> Any:
        if not (self._active and isinstance(sized, torch.Tensor)):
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
        if not (self._active and self._journal.calls):
            return method(*args, **kwargs)
        with self._recorder.watching(False):
            return self._recorder.method(
                method, functools.partial(self._run_watched, method), args, kwargs
            )

    def _patch_seeding(self) -> None:
        def reporting(original: Callable[..., Any]) -> Callable[..., Any]:
            def report(*args: Any, **kwargs: Any) -> Any:
                if self._active:
                    self._journal.keep_whole("it sets torch's random state")
                return original(*args, **kwargs)

            return report

        for owner in (torch, torch.random, torch.cuda):
            for name in ("manual_seed", "manual_seed_all", "seed", "set_rng_state"):
                if name in vars(owner):
                    self._patch(owner, name, reporting(vars(owner)[name]))

    def _patch_entropy(self) -> None:
        """A generator that is made with no seed, in Python or in numpy, goes by one of these."""
        urandom = vars(random)["_urandom"]
        seed = random.Random.seed

        def report() -> None:
            if self._active and not is_importing():
                self._journal.keep_whole("it draws random numbers outside torch")

        def drawn(count: int) -> Any:
            report()
            return urandom(count)

        def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:
                report()
            seed(generator, a, version)

        self._patch(random, "_urandom", drawn)
        self._patch(random.Random, "seed", seeded)

    def _run_function(self, kind: type, apply: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.watching(False):
            self._watch.code_begins(Place(Outside(kind)), kind)
        return self._run_watched(apply, *args, **kwargs)

    def _patch_autograd(self) -> None:
        recorder = self._recorder
        saved_hooks = torch.autograd.graph.saved_tensors_hooks
        enter_hooks = saved_hooks.__enter__

        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            original = self._apply.__get__(None, function)
            if not self._active:
                return original(*args, **kwargs)
            if function is torch.utils.checkpoint.CheckpointFunction:
                trained = any(isinstance(a, torch.Tensor) and a.requires_grad for a in args)
                with (
                    recorder.checkpoint(reentrant=True),
                    torch.set_grad_enabled(trained and torch.is_grad_enabled()),
                ):
                    return args[0](*args[2:])
            with recorder.watching(False):
                run = functools.partial(self._run_function, function, original)
                return recorder.whole(function.__name__, original, run, args, kwargs)

        def entered(hooks: Any) -> None:
            if self._active:
                self._journal.keep_whole("it changes how activations are saved")
            enter_hooks(hooks)

        def checkpointing(original: Callable[..., Any]) -> Callable[..., Any]:
            def region() -> Iterator[None]:
                with recorder.checkpoint(reentrant=False):
                    yield

            return lambda *args, **kwargs: region() if self._active else original(*args, **kwargs)

        def is_grad_enabled(enabled: Callable[[], bool] = torch.is_grad_enabled) -> bool:
            asked_by_model = self._active and caller() is sys._getframe(1)
            return self._journal.answer_about_gradients(enabled()) if asked_by_model else enabled()

        self._patch(torch, "is_grad_enabled", is_grad_enabled)
        self._patch(Function, "apply", classmethod(apply))
        self._patch(saved_hooks, "__enter__", entered)
        for name in _CHECKPOINT_GENERATORS:
            if original := getattr(torch.utils.checkpoint, name, None):
                self._patch(torch.utils.checkpoint, name, checkpointing(original))


@functools.cache
def _sees_all_indexing() -> bool:
    """In torch 2.3 a plain slice or index slips past function modes."""
    seen = []

    class Probe(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(function)
            return function(*args)

    row = torch.zeros(2)
    with Probe():
        row[:1] = row[1:]
    return len(seen) == 2
