"""The modules that `split` returns."""

from typing import Any

import torch
from torch import nn

from partitioner.core.errors import PartitionerError
from partitioner.execution.halves.relay import Leg, Relay
from partitioner.execution.halves.twin import Twin
from partitioner.execution.route import Route
from partitioner.introspection import internals
from partitioner.introspection.modes import overrides_train, switch
from partitioner.introspection.modules import own_tensors
from partitioner.introspection.places import MODEL
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import ModuleTensor, Path, holes

# For each argument of `train`, the paths of the modules that then have the other mode; or the name
# of something else that it changes, which a half cannot repeat. It is empty if a half's own `train`
# does all that the model's does.
Flags = dict[bool, list[str] | str]


class Half(internals.ModuleWithExtraState):
    """One stage of a split model, with the model's own layers and weights under their own paths.

    It has no public attributes of its own, which could hide a layer of the same name.
    """

    def __init__(
        self, model: nn.Module, relay: Relay, position: int, paths: set[Path], flags: Flags
    ) -> None:
        super().__init__()
        self.training = model.training
        self._relay = relay
        self._flags = flags
        # A model that stays whole is called itself, and must see this half's buffers.
        if () in paths:
            for name in (*internals.REGISTRIES, internals.UNSAVED_BUFFERS):
                vars(self)[name] = vars(model)[name]
        is_last = position == len(relay.router.first[0].stages) - 1
        self._leg = Leg(self, model if () in paths else self, position, is_last)
        relay.legs.append(self._leg)
        take_on(self._leg, model, relay.router.first, paths)
        # The last half has the extra state of the containers, which no half holds.
        held = {module for leg in relay.legs for module in leg.half.modules()}
        self._containers = {
            path: module
            for path, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            if is_last and module not in held
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The first half takes the model's arguments, and the last returns its output."""
        leg = self._leg
        leg.twin.follow(self)
        if leg.position == 0:
            return self._relay.begin(leg, args, kwargs)
        result = self._relay.go_on(leg, (*args, *kwargs.values()))
        leg.twin.follow_buffers(self)  # The call may have replaced one.
        return result

    def train(self, mode: bool = True) -> "Half":
        """Set the mode of this half alone, as the model's own `train` would."""
        if isinstance(others := self._flags.get(mode, []), str):
            call = "train" if mode else "eval"
            raise PartitionerError(
                f"The model's own {call}() changes {others}, which a half cannot repeat. "
                f"Call model.{call}(), and split it again."
            )
        if self._flags and (model := self._relay.router.roots.get(MODEL)):
            _call_own_train(model, mode)
        self._leg.owner.training = mode
        super().train(mode)
        for path, module in self.named_modules() if others else ():
            module.training = mode != (path in others)
        self._leg.twin.settle()
        return self

    def _catch_up(self) -> None:
        self._leg.twin.follow_buffers(self)  # A later half may have replaced one.

    def extra_repr(self) -> str:
        return f"{len(self._leg.runners[0].nodes)} nodes"


def make_halves(model: nn.Module, relay: Relay) -> tuple[Half, ...]:
    """A module for each stage of the relay's routes."""
    routes = relay.router.first
    paths = [
        {path for route in routes for path in paths_used(route, position)}
        for position in range(len(routes[0].stages))
    ]
    flags = _flags_after_train(model, set().union(*paths))
    # A tensor keeps every key that it has in the model. One that nothing uses goes to the end.
    held = [{id(t) for path in own for t in _tensors_at(model, path)} for own in paths]
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    for name, tensor in named:
        holders = [own for own, ids in zip(paths, held, strict=True) if id(tensor) in ids]
        for own in holders or paths[-1:]:
            own.add(tuple(name.split(".")))
    return tuple(Half(model, relay, position, own, flags) for position, own in enumerate(paths))


def take_on(leg: Leg, model: nn.Module, routes: list[Route], paths: set[Path]) -> None:
    """Give a half its stage of each route, and the model's parts at `paths`."""
    for path in sorted(paths - {()}, key=_order_in(model)):
        _graft(leg.half, model, path)
    for route in routes:
        leg.runners[route.number] = route.runners[leg.position]
        for path in route.modes:
            _branch(leg.half, model, path)
    is_copied_along = leg.twin.is_copied_along or any(route.needs_the_model for route in routes)
    leg.twin = Twin(leg.half, model, is_copied_along=is_copied_along)


def paths_used(route: Route, position: int) -> set[Path]:
    """The paths of the modules, parameters and buffers that a stage of a route needs."""
    paths = {member.path for member in route.runners[position].members}
    if position == len(route.stages) - 1:
        recording = route.program.recording
        ends = (recording.output, *(effect.value for effect in recording.effects))
        paths.update(h.path for end in ends for h in holes(end) if isinstance(h, ModuleTensor))
    return paths


def _flags_after_train(model: nn.Module, whole: set[Path]) -> Flags:
    """A model may override `train`, to keep its batch norms frozen.

    Only a module that stays `whole` gets its own `train` called by a half.
    """
    flags: Flags = {}
    own = [tuple(name.split(".")) for name, m in model.named_modules() if overrides_train(m)]
    called = (any(path[:k] in whole for k in range(1, len(path) + 1)) for path in own)
    for mode in () if all(called) else (True, False):
        with Sandbox(model) as sandbox:
            flags[mode] = switch(model, sandbox, training=mode) or [
                path for path, module in model.named_modules() if module.training != mode
            ]
    return flags


def _call_own_train(model: nn.Module, mode: bool) -> None:
    """For what it does besides setting modes, such as clearing a cache."""
    flags = [(module, module.training) for module in model.modules()]
    model.train() if mode else model.eval()
    for module, training in flags:
        module.training = training


def _tensors_at(model: nn.Module, path: Path) -> list[torch.Tensor]:
    found: Any = model
    for name in path:
        found = (dict(internals.children(found).items()) | own_tensors(found))[name]
    return [*found.parameters(), *found.buffers()] if isinstance(found, nn.Module) else [found]


def _order_in(model: nn.Module) -> Any:
    """A sort key that puts paths in the model's own order, each module before what is in it."""
    names = []
    for name, module in model.named_modules(remove_duplicate=False):
        path = tuple(name.split(".")) if name else ()
        tensors = (*internals.parameters(module).keys(), *internals.buffers(module).keys())
        names += [path, *((*path, own) for own in tensors)]
    return {path: position for position, path in enumerate(names)}.__getitem__


def _branch(half: nn.Module, model: nn.Module, path: Path) -> tuple[Any, Any]:
    """The module at `path` in both trees, with empty ones made on the way where `half` has none."""
    own: Any = half
    original: Any = model
    for name in path:
        original = internals.children(original)[name]
        if name not in internals.children(own):
            internals.children(own)[name] = nn.Module().train(original.training)
        own = internals.children(own)[name]
    return own, original


def _graft(half: nn.Module, model: nn.Module, path: Path) -> None:
    own, original = _branch(half, model, path[:-1])
    name = path[-1]
    for registry in internals.REGISTRIES:
        # A buffer that is there already may have been moved with the half.
        is_kept = registry == internals.BUFFERS and name in internals.buffers(own)
        if name in getattr(original, registry) and not is_kept:
            getattr(own, registry)[name] = getattr(original, registry)[name]
    vars(own)[internals.UNSAVED_BUFFERS] |= vars(original)[internals.UNSAVED_BUFFERS] & {name}
