"""The built-in networks, written as their authors would, with no help for the tracer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResidualUnit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 64, 11, padding=5)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(64, 32, 1)
        self.bn2 = nn.BatchNorm2d(32)
        self.relu2 = nn.ReLU()
        self.conv3 = nn.Conv2d(32, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Any:
        y = self.relu1(self.bn1(self.conv1(x)))
        y = self.relu2(self.bn2(self.conv2(y)))
        return self.conv3(y) + x


class ResidualLearning(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.units = nn.Sequential(*(ResidualUnit() for _ in range(4)))

    def forward(self, x: Tensor) -> Any:
        return self.units(x)


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 20, 11)
        self.conv2 = nn.Conv2d(20, 40, 5)
        self.conv3 = nn.Conv2d(40, 80, 3)
        self.fc1 = nn.Linear(80, 160)
        self.fc2 = nn.Linear(160, 80)
        self.relu = nn.ReLU()

    def forward(self, image: Tensor) -> Tensor:
        x = self.relu(self.conv1(image))
        x = self.relu(self.conv2(x))
        x = self.relu(self.conv3(x))
        channels, height, width = x.shape
        x = self.relu(self.fc1(x.view(height, width, channels)))
        return torch.relu(self.fc2(x)).flatten()


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tower = Tower()

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.tower(left), self.tower(right)


def contrastive_loss(output: tuple[Tensor, Tensor], same: Tensor) -> Any:
    """With a margin of 1."""
    distance = F.pairwise_distance(*output)
    return (same * distance**2 + (1 - same) * (1 - distance).clamp(min=0) ** 2).mean() / 2


class MlpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, width)
        self.fc2 = nn.Linear(width, width)
        self.tanh = nn.Tanh()

    def forward(self, x: Tensor) -> Any:
        return self.tanh(self.fc2(self.tanh(self.fc1(x)))) + x


class MlpResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.Linear(5000, 3000), *(MlpBlock(3000) for _ in range(3)), nn.Linear(3000, 1460)]
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class PlainDataParallel(nn.DataParallel[nn.Module]):
    """The wrapper as it is on a machine with no GPU: it calls its module wherever that is.

    Given a GPU, torch's own starts CUDA when it is made, and then refuses to run on the CPU.
    """

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.device_ids = []


class MaskedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result = gradient.clone()
        result[ctx.saved_tensors[0] < 0] = 0
        return result


class MultiplyRelu(MaskedRelu):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * (ctx.saved_tensors[0] >= 0)


class CustomRelu(nn.Module):
    def __init__(self, function: type[torch.autograd.Function]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function.apply(x)


class PreActBottleneck(nn.Module):
    def __init__(
        self, channels: int, planes: int, stride: int, relu: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu1 = relu()
        self.conv1 = nn.Conv2d(channels, planes, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.relu2 = relu()
        self.conv2 = nn.Conv2d(planes, planes, 3, stride, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(planes)
        self.relu3 = relu()
        self.conv3 = nn.Conv2d(planes, 4 * planes, 1, bias=False)
        projects = stride != 1 or channels != 4 * planes
        self.shortcut = nn.Conv2d(channels, 4 * planes, 1, stride, bias=False) if projects else None

    def forward(self, x: Tensor) -> Any:
        out = self.relu1(self.bn1(x))
        shortcut = x if self.shortcut is None else self.shortcut(out)
        out = self.conv1(out)
        out = self.conv2(self.relu2(self.bn2(out)))
        out = self.conv3(self.relu3(self.bn3(out)))
        out += shortcut
        return out


class PreActResNet56(nn.Module):
    def __init__(self, relu: Callable[[], nn.Module] = nn.ReLU) -> None:
        super().__init__()

        def stage(channels: int, planes: int, stride: int) -> nn.Sequential:
            rest = (PreActBottleneck(4 * planes, planes, 1, relu) for _ in range(5))
            return nn.Sequential(PreActBottleneck(channels, planes, stride, relu), *rest)

        self.stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.stage1 = stage(16, 16, 1)
        self.stage2 = stage(64, 32, 2)
        self.stage3 = stage(128, 64, 2)
        self.bn = nn.BatchNorm2d(256)
        self.relu = relu()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Any:
        x = self.stage3(self.stage2(self.stage1(self.stem(x))))
        x = self.pool(self.relu(self.bn(x)))
        return self.fc(x.view(x.size(0), -1))
