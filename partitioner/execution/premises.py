"""What a recording took for granted about its model, and whether that still holds."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals
from partitioner.introspection.looks import CodeWatch, Look, TreeWatch, Watch
from partitioner.introspection.modules import is_scripted, unwrap
from partitioner.introspection.origins import is_users_file
from partitioner.introspection.places import MODEL, Outside, Place
from partitioner.introspection.templates import FloatType, Scope, Submodule, fill, holes
from partitioner.tracing import Recording, autocast_depth, autocast_settings


class Premises:
    """A copy has no model to check, and keeps only the premise about autocast.

    If one is broken, tracing again mends that. A changed member of `structure` is another
    matter: a new layer or parameter would be in no optimizer that was made from the halves.
    """

    def __init__(self, recording: Recording) -> None:
        opened = list(_opened_modules(recording))
        self._opens_modules = bool(opened)
        self.structure = TreeWatch(opened)
        hooks = self.structure.looks_at(*internals.HOOK_TABLES)
        # Some code keeps values on its weights, as in `weight.scale`.
        marked = ((name, p) for name, p in recording.model.named_parameters() if vars(p))
        marks = (Look.at(Place(Outside(vars(p), name)), vars(p)) for name, p in marked)
        self.values = Watch((*map(_without_buffers, recording.premises), *hooks, *marks))
        self._code = CodeWatch(recording.functions)
        self._torchs_functions = Watch(_looks_at_torch(recording))
        self._tree = Scope(recording.model, {}, {})
        self._facts = list({(id(f.source), f.name): f for f in recording.facts}.values())
        self._present_buffers = [
            (look.holder, key, look.place.child(key).name)
            for look in recording.premises
            for key in _without_buffers(look).ignored - look.ignored
        ]
        # Which tensors need a gradient follows from the weights and the arguments that do.
        self._trained: list[tuple[Any, str, bool]] = []
        self._tracked: dict[int, bool] = {}
        if recording.asks_about_gradients:
            named = recording.model.named_parameters()
            self._trained = [(weakref.ref(p), name, p.requires_grad) for name, p in named]
            slots = recording.arguments.slots.values()
            self._tracked = {slot: recording.values[slot].needs_gradient for slot in slots}
        self._words = recording.words
        # Under autocast a tensor has another dtype, which the actions miss only if they use dtypes.
        templates = (t for action in recording.actions for t in (action.args, action.kwargs))
        uses_dtypes = any(isinstance(h, FloatType) for t in templates for h in holes(t))
        minds_dtypes = uses_dtypes or recording.dtype_doubt
        self._autocast = present_autocast() if minds_dtypes else None
        weights = (p for p in recording.model.parameters() if p.is_floating_point())
        weight = next(weights, None) if minds_dtypes else None
        self._witness = None if weight is None else (weakref.ref(weight), weight.dtype)
        self._arguments = recording.arguments

    def __getstate__(self) -> dict[str, Any]:
        emptied: dict[str, Any] = {"_trained": [], "_facts": [], "_present_buffers": []}
        return vars(self) | emptied | {"_tree": None, "_witness": None, "_arguments": None}

    def refuse_global_hooks(self) -> None:
        """Raise if the user has a hook for all modules, since actions do not call opened ones.

        A library's hooks, such as those of torch's counter of operations, are left to run.
        """
        for hook in internals.global_hooks() if self._opens_modules else ():
            function = getattr(hook, "func", hook)
            code = getattr(function, "__code__", None)
            code = code or getattr(type(function).__call__, "__code__", None)
            if code and is_users_file(code.co_filename):
                raise PartitionerError(
                    f"The global module hook {code.co_name} would miss the model and its "
                    "containers, which a split does not call. Remove it, and register it on "
                    "each module that it is meant for."
                )

    def broken(self) -> str | None:
        """The first change that the actions would not follow, if there is one."""
        if changes := self.values.changes() or self._torchs_functions.changes():
            return changes[0].describe()
        if change := self.structure.changed_class() or self._code.changed_function():
            return change
        for table, key, name in self._present_buffers:
            if table.get(key) is None:
                return f"{name} is None now"
        for source, name, value in self._facts:
            if getattr(fill(source, self._tree), name, None) != value:
                return f"a weight or a buffer has another {name}"
        for reference, name, was_trained in self._trained:
            if (parameter := reference()) is not None and parameter.requires_grad != was_trained:
                return f"{name} is {'now' if was_trained else 'no longer'} frozen"
        if self._autocast is not None and self._autocast != present_autocast():
            return "autocast was switched on or off"
        return None

    def other_argument(self, given: dict[int, torch.Tensor]) -> str | None:
        """How a tensor among the arguments differs from the example's, if actions would miss it."""
        for name, slot in self._arguments.slots.items() if self._arguments else ():
            tensor = given[slot]
            if type(tensor) is torch.Tensor and (read := self._words.intersection(vars(tensor))):
                raise PartitionerError(
                    f"The tensor {name} has the attribute {min(read)}, which a split does not "
                    "pass on. Make it an argument of its own."
                )
            if self._tracked.get(slot, tensor.requires_grad) != tensor.requires_grad:
                return f"{name} has another requires_grad than in the example."
            if name not in self._arguments.numbers and not self._has_its_dtype(name, tensor):
                traced = self._arguments.dtypes[name]
                return f"The example had {name} of {traced}, and this call gives {tensor.dtype}."
        return None

    def _has_its_dtype(self, name: str, tensor: torch.Tensor) -> bool:
        """A dtype that the code has read follows the weights, even if it is an argument's."""
        if self._witness is None or (weight := self._witness[0]()) is None:
            return True
        traced = self._arguments.dtypes[name]
        return bool(tensor.dtype == (weight.dtype if traced == self._witness[1] else traced))


def present_autocast() -> list[tuple[str, torch.dtype]]:
    """The kinds of device for which autocast is on, each with its dtype."""
    if not autocast_depth():
        return []
    return [(kind, dtype) for kind, dtype, enabled in autocast_settings() if enabled]


def _looks_at_torch(recording: Recording) -> Iterator[Look]:
    """Actions hold torch's functions, and would miss a patch such as a faster attention."""
    functional = vars(nn.functional)
    yield Look.at(
        Place(Outside(functional, "torch.nn.functional")),
        functional,
        (name for name, value in functional.items() if callable(value)),
    )
    used = {action.kind for action in recording.actions} & vars(torch).keys()
    yield Look.at(Place(Outside(vars(torch), "torch")), vars(torch), used)


def _without_buffers(look: Look) -> Look:
    """Actions look a buffer up in each call. Only whether it is None is taken for granted."""
    if look.place.keys[-1:] != (internals.BUFFERS,):
        return look
    present = {key for key, value in look.entries.items() if isinstance(value, torch.Tensor)}
    return replace(look, ignored=look.ignored | present)


def _opened_modules(recording: Recording) -> Iterator[tuple[Place, nn.Module]]:
    """Each module that is not called whole, nor lies in one that is."""
    tree = Scope(recording.model, {}, {})
    targets = (action.target for action in recording.actions)
    done = {tree.module(target.path) for target in targets if isinstance(target, Submodule)}
    pending: list[tuple[Place, Any]] = [(Place(MODEL), unwrap(recording.model))]
    while pending:
        place, module = pending.pop()
        if module is not None and module not in done and not is_scripted(module):
            done.add(module)
            yield place, module
            pending += [
                (place.child(internals.CHILDREN).child(n), m)
                for n, m in internals.children(module).items()
            ]
