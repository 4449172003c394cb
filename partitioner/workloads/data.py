"""The user's data: from a folder, a text or their own code to batches, and from those to calls."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.files import PathLike
from partitioner.core.graph import LABELS
from partitioner.core.units import format_shape
from partitioner.introspection.templates import tensors_in
from partitioner.tracing import Signature
from partitioner.workloads.batches import Batch, batched_tensors, find_batch, take_samples
from partitioner.workloads.builtin import SEED
from partitioner.workloads.code import import_object, made_by
from partitioner.workloads.definition import Workload, as_workload
from partitioner.workloads.preprocessing import ImageToSample, TextToSamples

# Pillow also registers suffixes such as .pdf, .h5 and .mpg, which are no photographs.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)


class Call(NamedTuple):
    """`model(*args, **kwargs)` on so many `samples`. `labels` is None if the batch had none."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    samples: int


def read_data(work: Workload, source: PathLike) -> Iterable[Any]:
    """The batches in a folder of images, a text file, or `file.py:name`.

    A folder and a text give batches of the example's size, of which the last may be smaller. They
    have a `len`, and come in the same order each time. The user's own batches are left as they are.
    """
    work = as_workload(work)
    path = Path(source)
    samples: Any
    if path.is_dir():
        samples = _Images(path, _preprocess_of(work, "a folder of images", TextToSamples))
    elif path.suffix == ".py":
        raise PartitionerError(f"Say which object of the file gives the batches: {source}:name.")
    elif path.is_file():
        samples = _windows(path, _preprocess_of(work, "a text file", ImageToSample))
    elif ":" in str(source):
        return _own_batches(str(source))
    else:
        raise PartitionerError(
            f"There is no folder or file {source}. "
            "Give a folder of images, a text file, or file.py:name."
        )
    batch = find_batch(work)
    if work.batched and batch.axis != 0:
        raise PartitionerError(
            "The example's batch is not known to be its first axis, so samples cannot be stacked. "
            "Give file.py:name of your own batches."
        )
    # With no generator of its own, a DataLoader draws from torch's.
    return DataLoader(samples, batch_size=batch.size, generator=torch.Generator())


def _preprocess_of(work: Workload, source: str, unsuited: type) -> Callable[[Any], Any]:
    if work.preprocess is None:
        raise PartitionerError(
            f"{work.name} has no preprocessing, so it cannot read {source}. Give its pt.Workload "
            "a preprocess= function, or give file.py:name of a DataLoader."
        )
    if isinstance(work.preprocess, unsuited):
        suited = "a text file" if unsuited is TextToSamples else "a folder of images"
        raise PartitionerError(f"{work.name} reads {suited}, not {source}.")
    return work.preprocess


class _Images(Dataset[Any]):
    """The images below a folder. They are shuffled, since folders often hold one class each."""

    def __init__(self, folder: Path, preprocess: Callable[[Image.Image], Any]) -> None:
        self._preprocess = preprocess
        self._paths = sorted(_image_paths(folder, set()), key=Path.as_posix)
        if not self._paths:
            raise PartitionerError(f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
        random.Random(SEED).shuffle(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Any:
        path = self._paths[index]
        image = _open_image(path)
        try:
            return self._preprocess(image)
        except Exception as error:
            raise PartitionerError(f"Preprocessing {path} failed: {first_line(error)}") from error


def _image_paths(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Links to folders are followed, as `rglob` would not, but each folder is read once."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.suffix.lower() in IMAGE_SUFFIXES:
                yield path
        elif path.resolve() not in visited:
            yield from _image_paths(path, visited)


def _open_image(path: Path) -> Image.Image:
    """Upright, and in 8-bit RGB."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):
            # Pillow would clip these to 255, and make most of the picture white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        # A palette with transparency only converts by way of RGBA.
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except Exception as error:
        raise PartitionerError(
            f"Cannot read the image {path} ({first_line(error)}). Replace or remove it."
        ) from error


def _windows(path: Path, preprocess: Callable[[str], Iterable[Any]]) -> list[Any]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PartitionerError(f"Cannot read {path} as UTF-8 text: {first_line(error)}") from error
    try:
        samples = list(preprocess(text))
    except Exception as error:
        raise PartitionerError(f"Preprocessing {path} failed: {first_line(error)}") from error
    if not samples:
        raise PartitionerError(f"{path} is too short to fill one sample of the example's length.")
    return samples


def _own_batches(reference: str) -> Iterable[Any]:
    found = import_object(reference)
    batches: Iterable[Any] = made_by(reference, found) if callable(found) else found
    _check_batches(batches, reference)
    return batches


def _check_batches(batches: Any, source: str) -> None:
    """Iterating over one batch would give its samples or its keys."""
    is_one = isinstance(batches, torch.Tensor | np.ndarray | Mapping | str)
    if is_one or not isinstance(batches, Iterable):
        raise PartitionerError(
            f"{source} is a {type(batches).__name__}, not an iterable of batches. "
            "Give a DataLoader, or a list such as [batch]."
        )


def calls_in(work: Workload, batches: Iterable[Any] | PathLike) -> Iterator[Call]:
    """Each batch as calls of the example's form. One that is larger than the example is divided.

    A batch is an input, the inputs in a tuple or a list, an `(inputs, labels)` pair, or a dict of
    inputs by name, which may hold `labels`. A path is read as `read_data` reads it.
    """
    if isinstance(batches, str | os.PathLike):
        batches = read_data(work, batches)
    _check_batches(batches, "The data")
    example = _Example(as_workload(work))
    for number, batch in enumerate(batches, 1):
        try:
            inputs, labels = example.read(batch)
        except PartitionerError as error:
            raise PartitionerError(f"Cannot use batch {number}. {error}") from None
        yield from example.calls(inputs, labels)


class _Example:
    """A workload's example. Its `inputs` are the arguments that hold tensors, by name."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._signature = Signature.of(work.model)
        self._batch = find_batch(work)
        named = self._signature.by_name(work.args, work.kwargs)
        self._inputs = {name: value for name, value in named.items() if tensors_in(value)}
        self._names = [name for name in self._inputs if name != LABELS]
        if not self._names:
            raise PartitionerError(f"{work.name} has no example input for the batches to follow.")

    def read(self, batch: Any) -> tuple[dict[str, Any], Any]:
        """A batch's inputs by name, and its labels."""
        given, labels = self._by_name(batch)
        if labels is not None:
            given[LABELS] = labels
        if missing := [name for name in self._inputs if name not in given]:
            raise PartitionerError(
                f"It has no {missing[0]}. Give a dict with the keys {', '.join(self._inputs)}."
            )
        inputs = {name: _like(own, given[name], name) for name, own in self._inputs.items()}
        return inputs, torch.as_tensor(labels) if isinstance(labels, np.ndarray) else labels

    def _by_name(self, batch: Any) -> tuple[dict[str, Any], Any]:
        names = self._names
        if isinstance(batch, Mapping):
            return self._from_dict(batch), batch.get(LABELS)
        if not isinstance(batch, tuple | list):
            return {names[0]: batch}, None
        first = self._inputs[names[0]]
        if not batch or _depth(batch) == _depth(first):
            # The input is itself a list, as a detector's images are.
            return {names[0]: batch}, None
        if len(batch) == 2 and (isinstance(batch[0], Mapping) or _depth(batch[0]) > _depth(first)):
            is_an_input = isinstance(first, Mapping) and len(names) > 1 and names[0] not in batch[0]
            if not is_an_input:
                return self._by_name(batch[0])[0], batch[1]
        # Keywords have no order, so `(ids, labels)` must not be taken for ids and a mask.
        count = len(names) if self._work.args else 1
        if len(batch) not in (count, count + 1):
            raise PartitionerError(
                f"It has {len(batch)} parts, and the model takes {', '.join(names)}. "
                "Give the inputs, an (inputs, labels) pair, or a dict."
            )
        labels = batch[count] if len(batch) > count else None
        return dict(zip(names, batch[:count], strict=False)), labels

    def _from_dict(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Keys that the model has no parameter for, such as a sample's id, are left out."""
        first = self._names[0]
        if first not in batch and isinstance(self._inputs[first], Mapping):
            return {first: batch}
        others = [key for key in batch if key != LABELS]
        if len(self._names) == len(others) == 1:
            return {first: batch[others[0]]}
        for key in others:
            is_unused = key in self._signature.positional and key not in self._inputs
            if is_unused and tensors_in(batch[key]) and not _masks_nothing(key, batch[key]):
                raise PartitionerError(
                    f"It has {key}, which the example does not pass to the model. "
                    "Add it to the example, or leave it out of the batches."
                )
        return dict(batch)

    def calls(self, inputs: dict[str, Any], labels: Any) -> Iterator[Call]:
        """The pieces of one batch."""
        size, axis = self._batch
        if size is None or axis is None:
            yield self._call(inputs, labels, size or 1)
            return
        present = next(t for t in tensors_in(inputs) if t.dim() > axis).shape[axis]
        if 0 < present <= size:
            yield self._call(inputs, labels, present)
            return
        whole = Batch(present, axis)
        batched = {n: v for n, v in inputs.items() if batched_tensors(self._inputs[n], self._batch)}
        for start in range(0, present, size):
            samples = torch.arange(start, min(start + size, present))
            if _has_an_item_for_each(labels, present):
                own_labels = labels[start : start + size]
            else:
                own_labels = take_samples(labels, whole, samples)
            piece = inputs | take_samples(batched, whole, samples)
            yield self._call(piece, own_labels, len(samples))

    def _call(self, inputs: dict[str, Any], labels: Any, samples: int) -> Call:
        args, kwargs = self._signature.replaced(self._work.args, self._work.kwargs, inputs)
        return Call(args, kwargs, labels, samples)


def _depth(value: Any) -> int:
    """How many lists or tuples lie around the first item."""
    return 1 + _depth(value[0]) if isinstance(value, tuple | list) and value else 0


def _has_an_item_for_each(labels: Any, samples: int) -> bool:
    """Such as names or a detector's targets, but not several batched tensors in a list."""
    if not isinstance(labels, tuple | list) or len(labels) != samples:
        return False
    return not all(torch.is_tensor(item) and item.shape[:1] == (samples,) for item in labels)


def _masks_nothing(key: str, value: Any) -> bool:
    """A tokenizer gives an attention mask even where there is no padding."""
    return key == "attention_mask" and all(mask.all() for mask in tensors_in(value))


def _like(example: Any, value: Any, name: str) -> Any:
    """`value` as an input in the place of `example`. Floats are converted to its precision."""
    if not isinstance(example, torch.Tensor):
        return value
    if isinstance(value, np.ndarray):
        value = torch.tensor(value)
    if not isinstance(value, torch.Tensor):
        raise PartitionerError(f"Its {name} is a {type(value).__name__}, not a tensor.")
    if value.dim() != example.dim():
        raise PartitionerError(
            f"Its {name} is {format_shape(value.shape)}, and the example's is "
            f"{format_shape(example.shape)}. Give batches with the same axes as the example."
        )
    if value.is_floating_point() != example.is_floating_point():
        raise PartitionerError(
            f"Its {name} is of {value.dtype}, and the example's is of {example.dtype}. "
            "Preprocess the data as the model expects it."
        )
    return value.to(example.dtype) if value.is_floating_point() else value
