"""Switching a model between train and eval mode, which its own code may make more of."""

from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from partitioner.introspection.modules import plain_attributes
from partitioner.introspection.sandbox import Sandbox
from partitioner.introspection.templates import tensors_in


def overrides_train(module: nn.Module) -> bool:
    """Whether the module has a `train` or an `eval` of its own."""
    kind = type(module)
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


def switch(model: nn.Module, sandbox: Sandbox, *, training: bool) -> str | None:
    """Call `train` or `eval`. Returns the name of anything but a mode that changed by that.

    Some adapters merge their weights there, which the sandbox then undoes.
    """
    overridden = any(map(overrides_train, model.modules()))
    before = _state(model) if overridden else {}
    with _Lending(sandbox) as lending:
        model.train() if training else model.eval()
    if not overridden:
        return None
    changed = [name for name, value in _state(model).items() if before.get(name) != value]
    touched = ((name, p) for name, p in model.named_parameters() if id(p) in lending.touched)
    return next(iter(changed + [name for name, p in touched if sandbox.has_changed(p)]), None)


class _Lending(TorchFunctionMode):
    """Has each parameter copied just before it is first used, since most never are."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox = sandbox
        self.touched: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = [t for t in tensors_in((args, kwargs)) if isinstance(t, nn.Parameter)]
        self._sandbox.lend(parameters)
        self.touched.update(map(id, parameters))
        return function(*args, **(kwargs or {}))


def _state(model: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {name: p.requires_grad for name, p in model.named_parameters()}
    for path, module in model.named_modules():
        state |= {f"{path}.{k}".lstrip("."): v for k, v in plain_attributes(module).items()}
    return state
