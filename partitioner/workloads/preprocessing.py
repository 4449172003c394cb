"""Turning an image or a text into samples of the size of a workload's example."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from partitioner.introspection.templates import tensors_in

# The share of an image's shorter side that torchvision's classifiers were tested on: 224 of 256.
_IMAGENET_CROP = 0.875
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

ImageTransform = Callable[[Image], Tensor]


@dataclass(frozen=True)
class ImageToSample:
    """From a PIL image to a tensor of `shape`, which is channels, height and width."""

    transform_for: Callable[[tuple[int, ...]], ImageTransform]
    shape: tuple[int, ...]

    @cached_property
    def _transform(self) -> ImageTransform:
        return self.transform_for(self.shape)

    def __call__(self, image: Image) -> Tensor:
        return self._transform(image.convert("L" if self.shape[0] == 1 else "RGB"))


@dataclass(frozen=True)
class TextToSamples:
    """From a text to its full windows of `length` tokens, each with its own special tokens.

    `tokenizer` is one of Hugging Face's. A window is a dict of those outputs that `names` lists.
    """

    tokenizer: Any
    names: tuple[str, ...]
    length: int

    def __call__(self, text: str) -> list[dict[str, Tensor]]:
        windows = self.tokenizer(
            text, max_length=self.length, truncation=True, return_overflowing_tokens=True
        )
        return [
            {name: torch.tensor(windows[name][index]) for name in self.names if name in windows}
            for index, ids in enumerate(windows["input_ids"])
            if len(ids) == self.length
        ]


def fitted(preprocess: Any, inputs: Mapping[str, Any]) -> Any:
    """The same preprocessing, for an example with these `inputs`. The user's own stays as it is."""
    shape = next((tuple(tensor.shape) for tensor in tensors_in(inputs)), ())
    if isinstance(preprocess, ImageToSample) and len(shape) >= len(preprocess.shape):
        return replace(preprocess, shape=shape[-len(preprocess.shape) :])
    if isinstance(preprocess, TextToSamples) and shape:
        return replace(preprocess, names=tuple(inputs), length=shape[-1])
    return preprocess


def imagenet_transform(shape: tuple[int, ...]) -> ImageTransform:
    """Resize, crop the centre and normalize, as torchvision's classifiers expect."""
    from torchvision import transforms

    size = shape[1:]
    steps = [
        transforms.Resize(round(max(size) / _IMAGENET_CROP)),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(_IMAGENET_MEAN, _IMAGENET_STD),
    ]
    transform: ImageTransform = transforms.Compose(steps)
    return transform
