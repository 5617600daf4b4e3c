"""Image classifiers."""

import transformers
from torch import nn

from benchmarks.families.networks.layers import FirstOutput, Residual, conv_norm, resnet_stem

_CLASSES = 1000


def _classifier(config: transformers.PretrainedConfig) -> nn.Module:
    config.num_labels = _CLASSES
    return FirstOutput(transformers.AutoModelForImageClassification.from_config(config))


def resnext() -> nn.Module:
    """ResNeXt-26, with 32 groups of 4 channels in its first stage."""
    layers, before = resnet_stem(), 64
    for stage, width in enumerate((128, 256, 512, 1024)):
        for stride in (2 if stage else 1, 1):
            after = 2 * width
            block = Residual(
                conv_norm(before, width),
                nn.ReLU(),
                conv_norm(width, width, 3, stride, groups=32),
                nn.ReLU(),
                conv_norm(width, after),
                shortcut=None if before == after else conv_norm(before, after, 1, stride),
            )
            layers += [block, nn.ReLU()]
            before = after
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(after, _CLASSES))


def regnet() -> nn.Module:
    """RegNetY-4GF's widths: groups of 64 channels, with squeeze and excitation."""
    return _classifier(transformers.RegNetConfig(depths=[1, 2, 4, 1]))


def efficientnet() -> nn.Module:
    """B0. Its last pool has a window of 1280 by 1280, with `ceil_mode`."""
    return _classifier(
        transformers.EfficientNetConfig(
            width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
        )
    )


def convnext() -> nn.Module:
    return _classifier(transformers.ConvNextConfig(depths=[2, 2, 4, 2], layer_scale_init_value=0.3))


def swin() -> nn.Module:
    return _classifier(transformers.SwinConfig(depths=[2, 2, 2, 2]))


def mobilevit() -> nn.Module:
    """The extra small one."""
    widths = {"hidden_sizes": [96, 120, 144], "neck_hidden_sizes": [16, 32, 48, 64, 80, 96, 384]}
    return _classifier(transformers.MobileViTConfig(**widths))
