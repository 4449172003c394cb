"""Every private name of torch's that Partitioner uses, and every patch that it makes.

Any release of torch may change these. `tests/test_internals.py` tries each name here, so after an
upgrade its failures say what has broken.
"""

import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import BuiltinMethodType, ClassMethodDescriptorType, MethodType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_torch: Any = torch
_Table = Callable[[Any], dict[str, Any]]

# The attributes in which a module keeps its parts, and functions that give those dicts.
CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
REGISTRIES = (CHILDREN, PARAMETERS, BUFFERS)
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
children: _Table = operator.attrgetter(CHILDREN)
parameters: _Table = operator.attrgetter(PARAMETERS)
buffers: _Table = operator.attrgetter(BUFFERS)

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
HOOK_TABLES = (*FORWARD_HOOKS, *BACKWARD_HOOKS)
# The child of a `torch.compile` wrapper, and an RNN's own list of its weights.
COMPILED_MODEL = "_orig_mod"
RNN_WEIGHTS = "_flat_weights"

Convolution = nn.modules.conv._ConvNd
Dropout = nn.modules.dropout._DropoutNd
RunningNorm = nn.modules.batchnorm._NormBase


def call_itself(module: nn.Module) -> Callable[..., Any]:
    """The module's hooks and `forward`, with no compiled version and no patch in between."""
    return module._call_impl


def global_hooks() -> list[Any]:
    """Those that run for every module."""
    tables = (getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES)
    return [hook for table in tables for hook in table.values()]


def unpacked_weights(path: str, layer: Any) -> Any:
    """A quantized layer's weight and bias. The part inside it would give them a second time."""
    is_quantized = type(layer).__module__.startswith("torch.ao.nn.")
    if is_quantized and hasattr(layer, "_weight_bias") and not path.endswith("_packed_params"):
        return layer._weight_bias()
    return ()


class ModuleWithExtraState(nn.Module):
    """Has the extra state of other modules, by their paths, in its own `state_dict`."""

    _containers: dict[str, nn.Module]

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not take those modules along."""
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return state | {"_containers": {}}

    def _catch_up(self) -> None:
        """What a subclass does before its state is saved or loaded."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._catch_up()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, container in self._by_key(prefix):
            destination[key] = container.get_extra_state()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        self._catch_up()
        for key, container in self._by_key(prefix):
            if key in state_dict:
                container.set_extra_state(state_dict.pop(key))
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _by_key(self, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for path, container in self._containers.items():
            yield prefix + f"{path}._extra_state".lstrip("."), container


# Tensors.

# As function modes name them: what says nothing of a tensor's values, and three that matter.
PRIVATE_FACTS = ("_version", "_is_view")
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
VIEWED_TENSOR = "_base"
PACK_SEQUENCE = "_pack_padded_sequence"
FOR_EACH_PREFIX = "_foreach"

is_view: Callable[[torch.Tensor], bool] = operator.methodcaller("_is_view")
is_inside_transform: Callable[[torch.Tensor], bool] = (
    torch._C._functorch.is_functorch_wrapped_tensor
)
quantized_from_integers = torch._make_per_tensor_quantized_tensor
# `tensor.data = ...`, whatever a subclass has made of that property.
set_data = _torch._C.TensorBase.data.__set__
# A subclass's `__torch_function__` that does nothing, and a block in which none is called.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
subclasses_ignored = torch._C.DisableTorchFunctionSubclass
innermost_mode_lifted = torch.overrides._pop_mode_temporarily


def version(tensor: torch.Tensor) -> int:
    """A count that rises with each write."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views. Sparse ones, and those in `torch.func`, have none."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (NotImplementedError, RuntimeError):
        return id(tensor)


def has_views(tensor: torch.Tensor) -> bool:
    """Whether its storage has more users than the tensor and the storage's Python object."""
    storage = tensor.untyped_storage()
    return bool(_torch._C._storage_Use_Count(storage._cdata) > 2)


def gradient_hooks(tensor: torch.Tensor) -> list[list[Any]]:
    """The hooks that run before its gradient is added up, and those that run after."""
    return [list((getattr(tensor, name) or {}).values()) for name in GRADIENT_HOOKS]


def is_inside_custom_function() -> bool:
    """Forward gradients are off in the `forward` of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


# Optimizers.

STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
STATE_DICT_HOOKS = "_optimizer_state_dict_pre_hooks"


def is_optimizers_hook_table(name: str) -> bool:
    """Whether an optimizer keeps hooks in the attribute of this name."""
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def is_schedulers_wrapper(step: Any) -> bool:
    """Whether this is what a scheduler has put around an optimizer's `step`."""
    return hasattr(step, "_wrapped_by_lr_sched") or hasattr(step, "_with_counter")


# Following allocations.


class DispatchMode(TorchDispatchMode):
    """Sees each operator. Nothing is compiled in it, and importing the compiler takes seconds."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# The name and the arguments of an operator that such a mode sees.
operator_schema: Callable[[Any], Any] = operator.attrgetter("_schema")


def can_log_allocations() -> bool:
    """Whether `logged_allocations` works now. It cannot run inside the user's own profiler."""
    autograd = _torch.autograd
    return hasattr(autograd, "_enable_profiler_legacy") and not autograd._profiler_enabled()


@contextmanager
def logged_allocations(read: Callable[[list[list[Any]]], None]) -> Iterator[None]:
    """Hand `read` each thread's events, once the block has ended.

    This is torch's older profiler: the newer one prints to the terminal, and probes for GPUs.
    """
    from torch.autograd import profiler_legacy

    _torch.autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    try:
        yield
    finally:
        read(_torch.autograd._disable_profiler_legacy())


# Patches, which last for one trace. Each constant lists the attributes that one handler gets.

Points = tuple[tuple[Any, str], ...]


def _present(owners: tuple[Any, ...], *names: str) -> Points:
    return tuple((owner, name) for owner in owners for name in names if hasattr(owner, name))


MODULE_CALL = _present((nn.Module,), "__call__")
MODULE_READ = _present((nn.Module,), "__getattribute__")
MODULE_WRITE = _present((nn.Module,), "__setattr__")
FUNCTION_APPLY = _present((torch.autograd.Function,), "apply")
SAVED_TENSOR_HOOKS = _present((torch.autograd.graph.saved_tensors_hooks,), "__enter__")
CHECKPOINT_REGION = _present(
    (torch.utils.checkpoint,),
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",
)
IS_GRAD_ENABLED = _present((torch,), "is_grad_enabled")
IS_COMPILING = _present((torch.compiler,), "is_compiling")
SEEDING = _present(
    (torch, torch.random, torch.cuda), "manual_seed", "manual_seed_all", "seed", "set_rng_state"
)
# A generator that is made with no seed, in Python or in numpy, goes by one of these two.
SYSTEM_ENTROPY = _present((random,), "_urandom")
PYTHON_SEEDING = _present((random.Random,), "seed")


@functools.cache
def unseen_indexing() -> Points:
    """In torch 2.3 a plain slice or index slips past function modes."""
    seen = []

    class Probe(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(function)
            return function(*args)

    row = torch.zeros(2)
    with Probe():
        row[:1] = row[1:]
    return () if len(seen) == 2 else _present((torch.Tensor,), "__getitem__", "__setitem__")


def patch(
    undo: ExitStack, points: Points, handler: Callable[..., Any], applies: Callable[[], bool]
) -> None:
    """Until `undo` closes, call `handler(original, ...)` in place of each attribute.

    Every thread shares the attributes, so the original runs unless the handler `applies`.
    """

    def wrapped(original: Any) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs) if applies() else original(*args, **kwargs)

        return call

    for owner, name in points:
        original = vars(owner).get(name) or getattr(owner, name)
        value = wrapped(getattr(original, "__func__", original))
        is_of_class = isinstance(original, classmethod | ClassMethodDescriptorType)
        replace(undo, ((owner, name),), classmethod(value) if is_of_class else value)


def replace(undo: ExitStack, points: Points, value: Any) -> None:
    """Until `undo` closes, set each attribute to `value`."""
    for owner, name in points:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)


def shadow_builtin(undo: ExitStack, file_globals: dict[str, Any], name: str, value: Any) -> None:
    """Until `undo` closes, have one file call `value` for a builtin, unless it has its own."""
    if name not in file_globals:
        undo.callback(file_globals.pop, name)
        file_globals[name] = value


def look_up_apply_again(undo: ExitStack, names: dict[str, Any]) -> None:
    """Until `undo` closes, lead each `Function.apply` that was bound earlier through the patch."""
    for name, value in names.items():
        owner = value.__self__ if type(value) in (BuiltinMethodType, MethodType) else None
        is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
        if is_function and value.__name__ == "apply":
            undo.callback(names.__setitem__, name, value)
            names[name] = value.__self__.apply


def nothing_compiled() -> AbstractContextManager[Any]:
    """A block in which compiled functions run as they were written."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return nullcontext()
