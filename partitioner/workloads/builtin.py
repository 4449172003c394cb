"""The workloads that need only a name: the built-in ones, and torchvision's classifiers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioner.introspection.templates import tensors_in
from partitioner.workloads import networks
from partitioner.workloads.definition import Workload
from partitioner.workloads.preprocessing import ImageToSample, imagenet_transform

SEED = 0
BATCH = 8


def cross_entropy(output: Any, labels: Tensor) -> Tensor:
    """Summed over the heads of a classifier that has auxiliary ones."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if isinstance(output, Tensor):
        return F.cross_entropy(output, labels)
    return torch.stack([F.cross_entropy(head, labels) for head in output if head is not None]).sum()


def random_classes(count: int) -> Callable[..., Tensor]:
    """A function from an example to one label for each of its samples."""
    return lambda *args, **kwargs: torch.randint(count, tensors_in((args, kwargs))[0].shape[:1])


def torchvision_names() -> list[str]:
    """torchvision's classifiers."""
    from torchvision import models

    return list(models.list_models(models))


def torchvision_workload(name: str) -> Workload:
    """A classifier with random weights, and a batch of 8 images of 224 pixels (Inception: 299)."""
    from torchvision import models

    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    side = 299 if name == "inception_v3" else 224
    shape = (3, side, side)
    images = torch.randn(BATCH, *shape)
    return Workload(
        models.get_model(name, **options),
        (images,),
        labels=random_classes(1000),
        loss=cross_entropy,
        preprocess=ImageToSample(imagenet_transform, shape),
    )


def _residual_learning() -> Workload:
    images = torch.randn(2, 1, 64, 64)
    return Workload(networks.ResidualLearning(), (images,), {}, torch.randn_like, F.mse_loss)


def _siamese() -> Workload:
    images = torch.randn(3, 112, 92), torch.randn(3, 112, 92)
    return Workload(
        networks.Siamese(), images, {}, torch.ones(1), networks.contrastive_loss, batched=False
    )


def _mlp_resnet() -> Workload:
    def targets(x: Tensor) -> Tensor:
        return torch.randn(*x.shape[:-1], 1460, dtype=x.dtype)

    model = networks.PlainDataParallel(networks.MlpResNet())
    return Workload(model, (torch.randn(1, 5000),), {}, targets, F.mse_loss)


def _preact_resnet56(function: type[torch.autograd.Function] | None = None) -> Workload:
    model = networks.PreActResNet56(partial(networks.CustomRelu, function) if function else nn.ReLU)
    return Workload(model, (torch.randn(128, 3, 32, 32),), {}, random_classes(10), cross_entropy)


BUILT_IN: dict[str, Callable[[], Workload]] = {
    "alexnet": partial(torchvision_workload, "alexnet"),
    "residual-learning": _residual_learning,
    "siamese": _siamese,
    "mlp-resnet": _mlp_resnet,
    "preact-resnet56": _preact_resnet56,
    "preact-resnet56-masked": partial(_preact_resnet56, networks.MaskedRelu),
    "preact-resnet56-multiply": partial(_preact_resnet56, networks.MultiplyRelu),
}
