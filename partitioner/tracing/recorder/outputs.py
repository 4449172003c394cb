"""Returning less than a model's whole output: named parts of it, or a function's result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from partitioner.core.errors import PartitionerError
from partitioner.introspection.places import Outside, Place
from partitioner.introspection.templates import leaves, tensors_in
from partitioner.tracing.recorder.attributes import AttributeWatch
from partitioner.tracing.recorder.losses import run_on_output
from partitioner.tracing.recorder.recorder import Recorder

POSTPROCESS = "postprocess"

# Keys, attributes or positions. A dot leads further in, as in `0.boxes`.
OutputNames = str | int | Sequence[str | int]


def select_outputs(output: Any, names: OutputNames) -> Any:
    """The one part that is named, or a tuple of several. With no names, the whole output."""
    listed = [names] if isinstance(names, str | int) else names
    if not listed:
        return output
    parts = tuple(_part(output, str(name), "The model's output") for name in listed)
    for name, part in zip(listed, parts, strict=True):
        if not tensors_in(part):
            raise PartitionerError(f"The model's output {str(name)!r} holds no tensor.")
    return parts[0] if len(parts) == 1 else parts


def _part(value: Any, name: str, where: str) -> Any:
    parts = _parts_by_name(value)
    if name in parts:
        return parts[name]
    first, dot, rest = name.partition(".")
    if dot and first in parts:
        return _part(parts[first], rest, f"{where} {first!r}")
    known = f"It has {', '.join(parts)}." if parts else f"It is one {type(value).__name__}."
    raise PartitionerError(f"{where} has no part {first!r}. {known}")


def _parts_by_name(value: Any) -> dict[str, Any]:
    """Each part by its name, and then by its position, as Hugging Face's outputs allow."""
    if isinstance(value, torch.Tensor):
        return {}
    if isinstance(value, tuple | list):
        named = dict(zip(getattr(value, "_fields", ()), value, strict=False))
        items = list(value)
    else:
        entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        named = {str(key): part for key, part in entries.items()}
        items = list(named.values())
    return named | {str(k): part for k, part in enumerate(items) if str(k) not in named}


def record_postprocess(
    recorder: Recorder, watch: AttributeWatch, function: Callable[[Any], Any], output: Any
) -> Any:
    """Run the function, as the last action. It stays whole, so the data may decide its shapes."""

    def run(given: Any) -> Any:
        complaint = "The postprocess function rejects the output"
        place = Place(Outside(function, POSTPROCESS))
        result = run_on_output(recorder, watch, place, function, (given,), complaint)
        with recorder.watching(False):
            _check_result(result)
            watch.returning()
        return result

    # Tracing tracks gradients, with which `tensor.numpy()` would fail.
    with torch.no_grad():
        result = recorder.whole(POSTPROCESS, function, run, (output,), {})
    recorder.journal.actions[-1].kind = _name_of(function)
    return result


def _check_result(result: Any) -> None:
    """Only tensors cross the link. All else would stay as it was for the example."""
    has_numbers = any(isinstance(x, int | float | np.ndarray | np.generic) for x in leaves(result))
    if has_numbers or not tensors_in(result):
        raise PartitionerError(
            "The postprocess function must return tensors, alone or in lists, tuples and dicts. "
            "Wrap numbers and arrays in torch.as_tensor, and give an empty tensor for no result."
        )


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))
