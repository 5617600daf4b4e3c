"""Networks from families outside the suite, which show whether a gain is general."""

from itertools import pairwise

import torch
from torch import Tensor, nn


class Towers(nn.Module):
    """Eight independent stacks of differing shapes, each too small to fill two cores."""

    def __init__(self, features: int = 64) -> None:
        super().__init__()
        widths = (96, 112, 128, 144, 160, 176, 192, 208)
        depths = (40, 32, 28, 24, 20, 16, 14, 12)
        self.towers = nn.ModuleList(
            self._tower([features, *[width] * depth])
            for width, depth in zip(widths, depths, strict=True)
        )

    @staticmethod
    def _tower(widths: list[int]) -> nn.Module:
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            linear = nn.Linear(before, after)
            nn.init.orthogonal_(linear.weight)
            layers += [linear, nn.Tanh()]
        return nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([tower(features) for tower in self.towers], dim=-1)


def _double_convolution(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (before, after):
        layers += [nn.Conv2d(channels, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Four levels, pooled on the way down and resized bilinearly on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 2) -> None:
        super().__init__()
        self.stem = _double_convolution(3, widths[0])
        self.down = nn.ModuleList(_double_convolution(a, b) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_double_convolution(a + b, b) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.stem(pixel_values)
        skips = []
        for block in self.down:
            skips.append(x)
            x = block(nn.functional.max_pool2d(x, 2))
        for block in self.up:
            x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(torch.cat([skips.pop(), x], dim=1))
        return self.head(x)


def _preactivated(before: int, after: int, window: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, window, padding=window // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(before), nn.ReLU(), convolution)


class DenseBlock(nn.Module):
    """Each layer reads the concatenation of everything before it."""

    def __init__(self, channels: int, depth: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                _preactivated(channels + index * growth, 4 * growth, 1),
                _preactivated(4 * growth, growth, 3),
            )
            for index in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, dim=1)))
        return torch.cat(features, dim=1)


class DenseNet(nn.Module):
    """DenseNet-121."""

    def __init__(self, depths: tuple[int, ...] = (6, 12, 24, 16), growth: int = 32) -> None:
        super().__init__()
        channels = 2 * growth
        layers = [
            nn.Conv2d(3, channels, 7, stride=2, padding=3, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.MaxPool2d(3, stride=2, padding=1),
        ]
        for index, depth in enumerate(depths):
            if index:
                layers += [_preactivated(channels, channels // 2, 1), nn.AvgPool2d(2)]
                channels //= 2
            layers.append(DenseBlock(channels, depth, growth))
            channels += depth * growth
        layers += [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.layers = nn.Sequential(*layers, nn.Linear(channels, 1000))

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.layers(pixel_values)


class OneOperator(nn.Module):
    """So little work that its time is the cost of a call."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x)
