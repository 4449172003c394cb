"""Which modules are single nodes, and what nodes are called."""

import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from partitioner.core.graph import LABELS, LOSS
from partitioner.introspection import internals
from partitioner.introspection.places import Place
from partitioner.introspection.templates import Path, tensors_in

_CONTAINERS = (nn.Sequential, nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder)
_PLAIN = (bool, int, float, str)
ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
# The attributes that every module has.
TORCHS_OWN = frozenset(vars(nn.Module()))


def wrapped(module: nn.Module) -> nn.Module | None:
    """The model inside a `DataParallel` or `torch.compile` wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return internals.children(module).get("module")
    return None if is_scripted(module) else internals.children(module).get(internals.COMPILED_MODEL)


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside all of its wrappers."""
    inner = wrapped(module)
    return module if inner is None else unwrap(inner)


def is_layer(module: nn.Module) -> bool:
    """Whether this is one of torch's own layers, or compiled to TorchScript."""
    home = (
        getattr(type(module).forward, "__module__", None)
        if not is_scripted(module)
        else "torch.nn."
    )
    return str(home).startswith(("torch.nn.", "torch.ao.nn.")) and not isinstance(
        module, _CONTAINERS
    )


def is_scripted(module: nn.Module) -> bool:
    """Whether the module runs as TorchScript, where nothing can be watched."""
    return isinstance(module, torch.jit.ScriptModule)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Where a module keeps its hooks: the two forward kinds, then the two backward ones."""
    attributes = vars(module)
    return [attributes[name] for name in internals.HOOK_TABLES]


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers and parameters. A scripted one keeps them in no real dict."""
    return dict((*internals.buffers(module).items(), *internals.parameters(module).items()))


def has_hooks(module: nn.Module, *, backward_only: bool = False) -> bool:
    """Whether calling the module runs hooks of its own."""
    names = internals.BACKWARD_HOOKS if backward_only else internals.HOOK_TABLES
    return any(map(vars(module).get, names))


def is_altered(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's `forward`."""
    return has_hooks(module) or "forward" in vars(module)


def overrides_a_helper(layer: nn.Module) -> bool:
    """Whether a class derived from a layer replaces a private method that `forward` may call."""
    bases = type(layer).__mro__
    torchs = [base for base in bases if base.__module__.startswith("torch.")]
    return any(
        callable(value) and re.match("_[a-z]", name) and hasattr(torchs[0], name)
        for base in bases
        if base not in torchs
        for name, value in vars(base).items()
        if not hasattr(nn.Module, name)
    )


def is_predictable(module: nn.Module) -> bool:
    """Whether the module touches nothing but its arguments and its own buffers."""
    return is_scripted(module) or all(
        type(part).__module__.startswith("torch.nn.modules.")
        and not is_altered(part)
        and vars(part).get("max_norm") is None
        for part in module.modules()
    )


def minds_its_mode(module: nn.Module) -> bool:
    """Whether the module itself may compute something else in train mode."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    has_dropout = isinstance(module, internals.Dropout) or vars(module).get("dropout")
    is_norm = isinstance(module, internals.RunningNorm)
    return not is_torchs or bool(has_dropout) or is_norm or isinstance(module, nn.RReLU)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's public numbers and strings, and tuples of them, apart from its mode."""
    return {
        key: value
        for key, value in vars(module).items()
        if not key.startswith("_")
        and key != "training"
        and all(type(v) in _PLAIN for v in (value if isinstance(value, tuple) else (value,)))
    }


def packed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Copies of the weights that quantized layers keep outside their parameters and buffers."""
    found: dict[str, torch.Tensor] = {}
    for path, part in module.named_modules():
        if unpacked := internals.unpacked_weights(path, part):
            weights = enumerate(tensors_in(unpacked))
            found |= {f"{path}.packed{k}".lstrip("."): weight.detach() for k, weight in weights}
    return found


def drops_padding(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of a `TransformerEncoder` may pack its input, which its layers do not."""
    if not isinstance(module, nn.TransformerEncoder) or vars(module)["training"]:
        return False
    padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    return padding is not None and getattr(module, "use_nested_tensor", False)


def operation_name(function: Any) -> str:
    """`add` for `torch.add`, `Tensor.add`, `+` and its reflection; `add_` for `+=`."""
    name = str(getattr(function, "__name__", type(function).__name__))
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
        return f"set_{attribute}" if name == "__set__" else str(attribute)
    if not name.startswith("__"):
        return name.partition(".")[0]
    name = name.strip("_")
    if name[0] in "ri" and name[1:] in (*ARITHMETIC, "div", "matmul"):
        return f"{name[1:]}_" if name[0] == "i" else name[1:]
    return name


class Names:
    """The paths of a model's modules, and a name for each call that no other call has."""

    def __init__(self, model: nn.Module) -> None:
        self.paths: dict[int, Path] = {}
        self.labels: dict[int, str] = {}
        self._visit(model, (), ())
        self._wrapping = len(self.paths[id(unwrap(model))])
        self._taken = Counter({LOSS: 1, LABELS: 1})
        self._module_labels = set(self.labels.values())

    def _visit(self, module: nn.Module, path: Path, label: Path) -> None:
        if id(module) not in self.paths:
            self.paths[id(module)] = path
            self.labels[id(module)] = ".".join(label)
            for name, child in internals.children(module).items():
                if child is not None:
                    self._visit(
                        child, (*path, name), label if child is wrapped(module) else (*label, name)
                    )

    def place(self, module: nn.Module) -> Place:
        """Where a module is, from the model inside its wrappers."""
        return self.place_at(self.paths[id(module)])

    def place_at(self, path: Path) -> Place:
        """The same for the module at `path`."""
        return Place.of_module(path[self._wrapping :])

    def for_module(self, label: str) -> str:
        """`label`, then `label#2` and so on."""
        self._taken[label] += 1
        return label if self._taken[label] == 1 else f"{label}#{self._taken[label]}"

    def for_operation(self, module: str, operation: str) -> str:
        """A name within `module` that cannot be mistaken for one of its children."""
        label = f"{module}.{operation}" if module else operation
        return self.for_module(f"{label}_op" if label in self._module_labels else label)

    def give_back(self, name: str) -> None:
        """Free the latest name of its kind."""
        self._taken[name.partition("#")[0]] -= 1
