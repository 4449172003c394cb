"""Networks whose samples stay apart in training, so that micro-batches change no result."""

import timm
import torch
import torch.nn.functional as F
from torch import nn

import partitioner as pt


def _classifier(model, batch, side, classes):
    example = torch.randn(batch, 3, side, side)
    return pt.Workload(model, (example,), {}, torch.randint(classes, (batch,)), F.cross_entropy)


def cifar():
    """The network of the `training` benchmark, with group norms."""

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.ReLU())

    model = nn.Sequential(
        *(block(3, 24), nn.MaxPool2d(2), block(24, 48), nn.MaxPool2d(2), block(48, 64)),
        *(block(64, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    return _classifier(model, 128, 32, 10)


def resnet18():
    """Pretrained, and fine-tuned with its batch norms frozen."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    return _classifier(model, 16, 224, 1000)


def vit_tiny():
    return _classifier(timm.create_model("vit_tiny_patch16_224"), 8, 224, 1000)
