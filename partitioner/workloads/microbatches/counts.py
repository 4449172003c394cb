"""How many labels a mean cross-entropy counts, worked out from a step's own inputs.

The loss often gets its target by way of a few operations, such as `pad(labels)[:, 1:].view(-1)` in
a language model. These are noted as a *recipe* while the example runs, and run again on each
micro-batch. A recipe holds only operations that mean the same for any batch size and any length.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from partitioner.introspection.operators import Operation, names
from partitioner.workloads.microbatches import layouts
from partitioner.workloads.microbatches.marks import is_pointwise

_UNCHANGED = ("alias", "detach", "clone", "lift_fresh")
_RESHAPES = ("view", "unsafe_view")
_FOR_ANY_SHAPE = names("""
    constant_pad_nd select squeeze unsqueeze transpose permute t argmax
""")
# How torch writes a slice that has no end.
OPEN_END = 2**62


@dataclass(frozen=True)
class Recipe:
    """Makes a tensor from a call. Two with the same `text` make the same one.

    A reshape names sizes, so it is made as a flattening, and the recipe `is_flat` from then on.
    """

    text: str
    make: Callable[[Any], Tensor] = field(compare=False)
    is_flat: bool = False


def input_recipe(path: layouts.Path) -> Recipe:
    """For a tensor of the call itself."""
    return Recipe(layouts.name_of(path), lambda call: layouts.at(call, path))


def constant_recipe(tensor: Tensor) -> Recipe:
    """For a tensor that does not come from the call."""
    return Recipe(str(tensor.tolist()), lambda _: tensor)


def recipe_after(
    operation: Operation, recipe_of: Callable[[Tensor], Recipe | None]
) -> Recipe | None:
    """For an operation's result, if there can be one."""
    given = {
        name: [recipe_of(part) for part in value] if name == "indices" else recipe_of(value)
        for name, value in operation.arguments.items()
        if name == "indices" or isinstance(value, Tensor)
    }
    first = given.get("self")
    name = operation.name
    if not isinstance(first, Recipe) or len(operation.results) != 1:
        return None
    if name in _UNCHANGED:
        return first
    if name in _RESHAPES:
        return Recipe(f"flat({first.text})", lambda call: first.make(call).flatten(), is_flat=True)
    if name == "index_put":
        return _masked_recipe(operation, first, given["indices"], given["values"])
    recipes = {key: recipe for key, recipe in given.items() if isinstance(recipe, Recipe)}
    shaped = [(r, operation.arguments[key].shape) for key, r in recipes.items()]
    shaped = [(recipe, shape) for recipe, shape in shaped if shape]
    is_flat = any(recipe.is_flat for recipe, _ in shaped)
    if len(recipes) < len(given) or operation.has_tag("nondeterministic_seeded"):
        return None
    if is_pointwise(operation):
        if is_flat and any(not own.is_flat or shape != shaped[0][1] for own, shape in shaped):
            return None
    elif is_flat or not (name in _FOR_ANY_SHAPE or _is_trim(operation)):
        return None

    function = operation.function
    fixed = {k: v for k, v in operation.arguments.items() if k not in (*recipes, "device")}

    def make(call: Any) -> Tensor:
        tensors = {key: recipe.make(call) for key, recipe in recipes.items()}
        made: Tensor = function(**tensors | {"self": tensors["self"].clone()}, **fixed)
        return made

    return Recipe(f"{name}({[recipe.text for recipe in recipes.values()]}, {fixed})", make, is_flat)


def _masked_recipe(operation: Operation, target: Recipe, masks: Any, value: Any) -> Recipe | None:
    """For `labels[mask] = number`."""
    mask = masks[0]
    if len(masks) > 1 or mask is None or value is None or target.is_flat or mask.is_flat:
        return None
    if operation.arguments["values"].dim() or operation.arguments["indices"][0].dtype != torch.bool:
        return None
    return Recipe(
        f"put({target.text}, {mask.text}, {value.text})",
        lambda call: target.make(call).index_put((mask.make(call),), value.make(call)),
    )


def _is_trim(operation: Operation) -> bool:
    """Whether it is `[1:]` or `[:-1]`. Any other bound may have come from a length."""
    if operation.name != "slice":
        return False
    start = operation.arguments["start"] or 0
    end = operation.arguments["end"]
    return start in (0, 1) and (end is None or end == -1 or end > OPEN_END)


@dataclass(frozen=True)
class Count:
    """What a mean cross-entropy divides by.

    It `is_usually_all` if there is one label a sample, and no sign that any will be ignored.
    """

    target: Recipe
    class_weights: Recipe | None
    ignore_index: int
    is_usually_all: bool

    def of(self, call: Any) -> float:
        """The number of labels that count in this call, or their total weight."""
        target = self.target.make(call)
        counted = target != self.ignore_index
        if self.class_weights is None:
            return float(counted.sum())
        weights = self.class_weights.make(call).detach().cpu().double()
        return float(weights[target[counted].cpu().long()].sum())
