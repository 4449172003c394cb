"""One call of one of torch's operators, as a dispatch mode sees it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from partitioner.introspection import internals


@dataclass
class Operation:
    """`arguments` has them all by name, in order. `name` is `add` for `aten::add_.Tensor` too."""

    function: Any
    name: str
    arguments: dict[str, Any]
    results: list[Tensor] = field(default_factory=list)

    @staticmethod
    def of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Operation":
        """Before it has run."""
        schema = internals.operator_schema(function)
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        return Operation(function, schema.name.removeprefix("aten::").strip("_"), arguments)

    @property
    def tensors(self) -> list[Tensor]:
        """Those that it is given."""
        return flat_tensors(list(self.arguments.values()))

    @property
    def written(self) -> list[Tensor]:
        """Those that it says it writes to."""
        declared = internals.operator_schema(self.function).arguments
        names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
        return flat_tensors([self.arguments[name] for name in names])

    def has_tag(self, tag: str) -> bool:
        """Whether the operator has that `torch.Tag`."""
        return getattr(torch.Tag, tag, None) in self.function.tags


def names(text: str) -> tuple[str, ...]:
    """Operators' names, from a text with spaces between them."""
    return tuple(text.split())


def flat_tensors(value: Any) -> list[Tensor]:
    """The tensors in an operator's arguments or results, which nest only in lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in flat_tensors(part)]
    return [value] if isinstance(value, Tensor) else []
