"""Each private name of torch's does what Partitioner counts on. A failure names it."""

import ast
import random
import re
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import partitioner as pt
from partitioner.introspection import internals
from partitioner.introspection.modules import operation_name

CHECKS = {}


def checks(*names):
    def register(function):
        CHECKS.update(dict.fromkeys(names, function))
        return function

    return register


def weight():
    return torch.ones(3, requires_grad=True)


@checks("CHILDREN", "PARAMETERS", "BUFFERS", "REGISTRIES", "UNSAVED_BUFFERS")
@checks("children", "parameters", "buffers")
def registries():
    module = nn.Linear(1, 1, bias=False)
    module.child = nn.ReLU()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    tables = internals.children(module), internals.parameters(module), internals.buffers(module)
    assert [list(table) for table in tables] == [["child"], ["weight", "bias"], ["cache"]]
    assert [vars(module)[name] for name in internals.REGISTRIES] == list(tables)
    assert vars(module)[internals.UNSAVED_BUFFERS] == {"cache"}


@checks("FORWARD_HOOKS", "BACKWARD_HOOKS", "HOOK_TABLES", "call_itself")
def module_hooks():
    module, seen = nn.ReLU(), []
    module.register_forward_pre_hook(lambda *_: seen.append("before"))
    module.register_forward_hook(lambda *_: seen.append("after"))
    internals.call_itself(module)(weight())
    assert seen == ["before", "after"]
    module.register_full_backward_pre_hook(print)
    module.register_full_backward_hook(print)
    assert [len(vars(module)[name]) for name in internals.HOOK_TABLES] == [1] * 4


@checks("global_hooks")
def hooks_for_all_modules():
    with nn.modules.module.register_module_forward_hook(print):
        assert internals.global_hooks() == [print]


@checks("COMPILED_MODEL", "nothing_compiled")
def compiling():
    module = nn.ReLU()
    compiled = torch.compile(module, backend="eager")
    assert internals.children(compiled)[internals.COMPILED_MODEL] is module
    if hasattr(torch.compiler, "set_stance"):
        with internals.nothing_compiled():
            assert not torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")()


@checks("RNN_WEIGHTS", "Convolution", "Dropout", "RunningNorm")
def layers():
    assert len(getattr(nn.GRU(1, 1), internals.RNN_WEIGHTS)) == 4
    assert issubclass(nn.ConvTranspose2d, internals.Convolution)
    assert issubclass(nn.AlphaDropout, internals.Dropout)
    assert issubclass(nn.InstanceNorm1d, internals.RunningNorm)


@checks("unpacked_weights", "quantized_from_integers")
def quantized():
    parts = torch.ao.nn.quantized.Linear(2, 3).named_modules()
    found = [
        own[0].shape for path, part in parts if (own := internals.unpacked_weights(path, part))
    ]
    assert found == [(3, 2)]
    values = torch.tensor([3], dtype=torch.uint8)
    assert internals.quantized_from_integers(values, 0.5, 1).dequantize() == 1


@checks("ModuleWithExtraState")
def extra_state():
    class Counter(nn.Module):
        count = 1

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count = count

    holder, counter = internals.ModuleWithExtraState(), Counter()
    holder._containers = {"0": counter}
    assert holder.state_dict() == nn.Sequential(counter).state_dict()
    holder.load_state_dict(dict.fromkeys(holder.state_dict(), 5))
    assert counter.count == 5


@checks("PRIVATE_FACTS", "VIEWED_TENSOR", "PACK_SEQUENCE", "FOR_EACH_PREFIX")
@checks("innermost_mode_lifted")
def names_in_function_modes():
    seen = []

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            seen.append(operation_name(function))
            return function(*args, **(kwargs or {}))

    x = torch.ones(2, 1)
    with Listening():
        internals.version(x), internals.is_view(x), x._base
        torch._foreach_add_([x], 1)
        nn.utils.rnn.pack_padded_sequence(x, [2])
        with internals.innermost_mode_lifted():
            x.sin()
    assert {*internals.PRIVATE_FACTS, internals.VIEWED_TENSOR, internals.PACK_SEQUENCE} <= {*seen}
    assert f"{internals.FOR_EACH_PREFIX}_add_" in seen
    assert "sin" not in seen


@checks("version", "storage_id", "has_views", "is_view", "set_data")
def storages():
    x = torch.ones(3)
    assert not internals.has_views(x) and not internals.is_view(x)
    view = x[1:]
    assert internals.has_views(x) and internals.is_view(view)
    assert internals.storage_id(view) == internals.storage_id(x) != internals.storage_id(x + 1)
    before = internals.version(x)
    view.add_(1)
    assert internals.version(x) > before
    internals.set_data(x, torch.zeros(5))
    assert x.shape == (5,)


@checks("GRADIENT_HOOKS", "gradient_hooks")
def hooks_on_tensors():
    x = weight()
    x.register_hook(print)
    x.register_post_accumulate_grad_hook(repr)
    assert internals.gradient_hooks(x) == [[print], [repr]]


@checks("NO_TORCH_FUNCTION", "subclasses_ignored")
def subclasses():
    class Silent(torch.Tensor):
        __torch_function__ = internals.NO_TORCH_FUNCTION

    class Plain(torch.Tensor):
        pass

    assert type(torch.ones(1).as_subclass(Silent) + 1) is torch.Tensor
    x = torch.ones(1).as_subclass(Plain)
    with internals.subclasses_ignored():
        assert type(x + 1) is torch.Tensor


class Probing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * internals.is_inside_custom_function()


@checks("is_inside_custom_function", "is_inside_transform")
def contexts():
    assert Probing.apply(weight()).all() and not internals.is_inside_custom_function()
    assert torch.vmap(lambda x: x * internals.is_inside_transform(x))(torch.ones(2)).all()
    assert not internals.is_inside_transform(weight())


@checks("STEP_HOOKS", "STATE_DICT_HOOKS", "is_optimizers_hook_table", "is_schedulers_wrapper")
def optimizers():
    optimizer = torch.optim.SGD([weight()], lr=0.1)
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    optimizer.register_state_dict_pre_hook(print)
    for name in (*internals.STEP_HOOKS, internals.STATE_DICT_HOOKS):
        assert getattr(optimizer, name) and internals.is_optimizers_hook_table(name)
    assert not internals.is_schedulers_wrapper(optimizer.step)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert internals.is_schedulers_wrapper(optimizer.step)


@checks("DispatchMode", "can_log_allocations", "logged_allocations")
def allocations():
    seen, threads = [], []

    class Listening(internals.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    assert internals.can_log_allocations()
    with internals.logged_allocations(threads.extend), Listening():
        torch.ones(1000)
    assert seen == [torch.ops.aten.ones.default]
    assert 4000 in [event.cpu_memory_usage() for events in threads for event in events]


def heard(points, use):
    calls = []

    def handler(original, *args, **kwargs):
        calls.append(original)
        return original(*args, **kwargs)

    with ExitStack() as undo:
        internals.patch(undo, points, handler, lambda: True)
        use()
    count = len(calls)
    use()
    assert len(calls) == count, "the patch was not undone"
    return count > 0


def save_on_cpu():
    with torch.autograd.graph.save_on_cpu():
        pass


USES = {
    "MODULE_CALL": lambda: nn.ReLU()(weight()),
    "MODULE_READ": lambda: nn.ReLU().inplace,
    "MODULE_WRITE": lambda: nn.ReLU().eval(),
    "FUNCTION_APPLY": lambda: Probing.apply(weight()),
    "SAVED_TENSOR_HOOKS": save_on_cpu,
    "CHECKPOINT_REGION": lambda: checkpoint(torch.sin, weight(), use_reentrant=False),
    "IS_GRAD_ENABLED": lambda: torch.is_grad_enabled(),
    "IS_COMPILING": lambda: torch.compiler.is_compiling(),
    "SEEDING": lambda: torch.set_rng_state(torch.get_rng_state()),
    "SYSTEM_ENTROPY": np.random.default_rng,
    "PYTHON_SEEDING": random.Random,
}


@pytest.mark.parametrize("name", USES)
def test_a_patch_hears_of_its_use(name):
    assert heard(getattr(internals, name), USES[name])


@checks("operator_schema")
def schemas():
    schema = internals.operator_schema(torch.ops.aten.add_.Tensor)
    assert schema.name == "aten::add_"
    assert [argument.name for argument in schema.arguments] == ["self", "other", "alpha"]
    assert schema.arguments[0].alias_info.is_write


@checks("unseen_indexing", "look_up_apply_again", "shadow_builtin")
def other_patches():
    assert not internals.unseen_indexing() or heard(
        internals.unseen_indexing(), lambda: weight()[0]
    )
    names = {"bound": Probing.apply}

    def use():
        with ExitStack() as undo:
            internals.look_up_apply_again(undo, names)
            internals.shadow_builtin(undo, names, "len", None)
            names["bound"](weight())

    assert heard(internals.FUNCTION_APPLY, use)
    assert names == {"bound": Probing.apply}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", CHECKS)
def test_a_private_name_does_what_it_did(name):
    CHECKS[name]()


def test_every_name_is_tried():
    names = set()
    for statement in ast.parse(Path(internals.__file__).read_text()).body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        names.update(getattr(own, "id", None) or getattr(own, "name", "_") for own in targets)
    public = {name for name in names if not name.startswith("_")}
    assert public - {"Points", "patch", "replace"} == {*CHECKS, *USES}


def test_no_other_file_spells_out_a_modules_private_attribute():
    """ruff finds those that are read with a dot."""
    private = "|".join(name for name in vars(nn.Module()) if name.startswith("_"))
    paths = set(Path(pt.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}
    assert not [path.name for path in paths if re.search(f'"({private})"', path.read_text())]


def test_another_thread_is_not_told_that_it_is_being_compiled():
    answers = []

    def ask():
        answers.append((threading.current_thread().name, torch.compiler.is_compiling()))

    class Peeking(nn.Module):
        def forward(self, x):
            thread = threading.Thread(target=ask, name="other")
            thread.start()
            thread.join()
            if not torch.compiler.is_compiling() and x.sum() > 0:
                return x.cos()
            return x.sin()

    graph = pt.trace(Peeking(), torch.ones(2))
    assert [node.name for node in graph.nodes] == ["sin"]
    assert not any(is_compiling for _, is_compiling in answers)
