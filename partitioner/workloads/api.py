"""From a MODEL and its options, as the command line takes them, to a workload."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from partitioner.core.errors import PartitionerError, first_line, suggest
from partitioner.core.files import PathLike
from partitioner.introspection.sandbox import Sandbox
from partitioner.tracing import OutputNames, as_arguments
from partitioner.workloads import builtin, pretrained
from partitioner.workloads.batches import batched_tensors, find_batch, take_samples
from partitioner.workloads.builtin import SEED
from partitioner.workloads.code import import_object, made_by
from partitioner.workloads.definition import Workload, as_workload
from partitioner.workloads.weights import load_weights

MAX_INPUT_ELEMENTS = 2**31
LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "cross-entropy": builtin.cross_entropy,
    "mse": F.mse_loss,
}
_TENSOR = re.compile(r"(?:(\w+)=)?(\d+(?:[x×,]\d+)*)(?::(\w+))?(?::(\d+))?")


def workload(
    model: str,
    *,
    inputs: str | Sequence[str] = (),
    batch: int | None = None,
    weights: PathLike | None = None,
    labels: str | None = None,
    loss: str | None = None,
    optimizer: str | None = None,
    outputs: OutputNames | None = None,
    postprocess: str | Callable[[Any], Any] | None = None,
) -> Workload:
    """A built-in workload, a torchvision classifier, a pretrained model or the user's own.

    Those last two are `timm:NAME` or `hf:NAME`, and `file.py:name` or `package.module:name`.
    Everything is built from a fixed seed, so two machines get the same weights and inputs.
    """
    with _seeded():
        found = _find(model)
        if weights is not None:
            load_weights(found.model, weights)
        args, kwargs = as_arguments(found.args, found.kwargs)
        if inputs:
            given = [
                _random_tensor(text) for text in ([inputs] if isinstance(inputs, str) else inputs)
            ]
            args = tuple(t for name, t in given if not name)
            kwargs = {n: t for n, t in given if n}
        if not args and not kwargs:
            raise PartitionerError(
                f"{model} brings no example input. Add one: --input 8x3x224x224."
            )
        targets = found.labels if labels is None else _random_tensor(labels)[1]
        if loss == "cross-entropy" and labels and labels.isdecimal():
            raise PartitionerError(f"Classes are integers. For ten, write {labels}:int64:10.")
        if batch is not None and found.batched:
            args, kwargs, targets = _with_batch(
                batch, replace(found, args=args, kwargs=kwargs, labels=targets)
            )
        return as_workload(
            replace(found, labels=targets),
            args,
            kwargs,
            loss=loss and _find_loss(loss),
            optimizer=import_object(optimizer) if optimizer and ":" in optimizer else optimizer,
            outputs=outputs,
            postprocess=_find_postprocess(postprocess),
            name=found.name or _name(model),
        )


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed every device's generator for the length of the block, without starting CUDA."""
    with Sandbox() as sandbox:
        if not torch.cuda.is_initialized():
            # CUDA has no state yet, and will start from the last seed that it was given.
            sandbox.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        torch.manual_seed(SEED)
        yield


def _name(model: str) -> str:
    """`net.build` for `models/net.py:build`: a profile holds no path."""
    source, _, name = model.rpartition(":")
    return f"{Path(source).name.removesuffix('.py')}.{name}" if source else name


def _find(model: str) -> Workload:
    if model in builtin.BUILT_IN:
        return builtin.BUILT_IN[model]()
    source, _, name = model.partition(":")
    if name and source in pretrained.SOURCES:
        return pretrained.SOURCES[source](name)
    if ":" not in model:
        if model.endswith(".py"):
            raise PartitionerError(f"Say which object of the file is the model: {model}:name.")
        names = builtin.torchvision_names()
        if model not in names:
            raise PartitionerError(
                f"No model is named {model!r}.{suggest(model, [*builtin.BUILT_IN, *names])} "
                "Give a built-in workload, a torchvision classifier, timm:NAME, hf:NAME "
                "or file.py:name."
            )
        return builtin.torchvision_workload(model)
    found = import_object(model)
    if callable(found) and not isinstance(found, nn.Module):
        torch.manual_seed(SEED)
        found = made_by(model, found)
    if not isinstance(found, nn.Module | Workload):
        raise PartitionerError(
            f"{model} gives a {type(found).__name__}, not an nn.Module or a pt.Workload."
        )
    return found if isinstance(found, Workload) else Workload(found)


def _find_loss(name: str) -> Any:
    if name in LOSSES:
        return LOSSES[name]
    if ":" not in name:
        raise PartitionerError(
            f"No loss is named {name!r}. Use cross-entropy, mse or file.py:name."
        )
    return _import_function(name)


def _find_postprocess(given: str | Callable[[Any], Any] | None) -> Any:
    if not isinstance(given, str):
        return given
    if ":" not in given:
        raise PartitionerError(f"Cannot read the postprocess {given!r}. Write file.py:name.")
    return _import_function(given)


def _import_function(reference: str) -> Any:
    """A class stands for its instance, as `torch.nn:L1Loss` does."""
    found = import_object(reference)
    return made_by(reference, found) if isinstance(found, type) else found


def _random_tensor(text: str) -> tuple[str | None, torch.Tensor]:
    """Read `[name=]8x3x224x224[:dtype[:limit]]`. Integers lie below the limit, by default 2."""
    match = _TENSOR.fullmatch(text.strip().replace("X", "x") if "=" not in text else text.strip())
    dtype = match and vars(torch).get(match[3] or "float32")
    if not match or not isinstance(dtype, torch.dtype):
        raise PartitionerError(
            f"Cannot read the shape {text!r}. Write 8x3x224x224, or ids=8x128:int64:30000."
        )
    shape = [int(length) for length in re.split("[x×,]", match[2])]
    if not 0 < math.prod(shape) <= MAX_INPUT_ELEMENTS:
        raise PartitionerError(f"The shape {text!r} must have from 1 to 2**31 elements.")
    if dtype.is_floating_point or dtype.is_complex:
        return match[1], torch.randn(shape, dtype=dtype)
    try:
        return match[1], torch.randint(int(match[4] or 2), shape, dtype=dtype)
    except RuntimeError as error:
        raise PartitionerError(f"Cannot make {text!r}: {first_line(error)}") from None


def _with_batch(batch: int, work: Workload) -> Any:
    """The arguments and labels, with samples repeated or dropped in each tensor that has them."""
    example = (work.args, work.kwargs, work.labels)
    with Sandbox():  # Labels that a function draws here must not move the seed on.
        present = find_batch(as_workload(work))
    if batch == present.size:
        return example
    if present.size is None or present.axis is None:
        raise PartitionerError(
            f"Cannot tell which axis of the example is the batch. Leave out --batch, and give an "
            f"example with a batch of {batch}, in the workload or with --input."
        )
    tensors = batched_tensors(example, present)
    if not all(0 < batch * t.numel() // present.size <= MAX_INPUT_ELEMENTS for t in tensors):
        raise PartitionerError(f"A batch of {batch} must give from 1 to 2**31 elements.")
    return take_samples(example, present, torch.arange(batch) % present.size)
