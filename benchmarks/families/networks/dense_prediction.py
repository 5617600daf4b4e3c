"""Networks that give an image: segmentation, super-resolution and style transfer."""

import torch
import transformers
from torch import Tensor, nn

from benchmarks.families.networks.layers import FirstOutput, Residual, conv_norm, resnet_stem


class DeepLab(nn.Module):
    """DeepLabV3 on a dilated ResNet-10, whose features have an eighth of the image's sides."""

    def __init__(self, width: int = 256, classes: int = 21) -> None:
        super().__init__()
        layers, before = resnet_stem(), 64
        for after, stride, dilation in ((64, 1, 1), (128, 2, 1), (256, 1, 2), (512, 1, 4)):
            block = Residual(
                conv_norm(before, after, 3, stride, dilation=dilation),
                nn.ReLU(),
                conv_norm(after, after, 3, dilation=dilation),
                shortcut=None if before == after else conv_norm(before, after, 1, stride),
            )
            layers += [block, nn.ReLU()]
            before = after
        self.backbone = nn.Sequential(*layers)
        atrous = (conv_norm(before, width, 3, dilation=rate) for rate in (12, 24, 36))
        self.branches = nn.ModuleList([conv_norm(before, width), *atrous])
        self.whole = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(before, width, 1), nn.ReLU())
        self.head = nn.Sequential(
            conv_norm(5 * width, width),
            nn.ReLU(),
            conv_norm(width, width, 3),
            nn.ReLU(),
            nn.Conv2d(width, classes, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        x = self.backbone(image)
        whole = nn.functional.interpolate(self.whole(x), x.shape[2:], mode="bilinear")
        x = self.head(torch.cat([*(branch(x).relu() for branch in self.branches), whole], 1))
        return nn.functional.interpolate(x, image.shape[2:], mode="bilinear")


deeplabv3 = DeepLab


def segformer() -> nn.Module:
    """B0, with the 150 classes of ADE20K."""
    config = transformers.SegformerConfig(num_labels=150)
    return FirstOutput(transformers.SegformerForSemanticSegmentation(config))


def super_resolution(width: int = 64, scale: int = 4) -> nn.Module:
    """Plain convolutions with PReLU and a pixel shuffle, as in the compact Real-ESRGAN."""
    layers: list[nn.Module] = []
    for before in (3, *[width] * 12):
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.PReLU(width)]
    last = nn.Conv2d(width, 3 * scale**2, 3, padding=1)
    return Residual(*layers, last, nn.PixelShuffle(scale), shortcut=nn.Upsample(scale_factor=scale))


def style_transfer() -> nn.Module:
    """Reflection padding, instance norms, and windows of 9 by 9 at both ends."""

    def conv(before: int, after: int, window: int, stride: int = 1) -> nn.Module:
        return nn.Conv2d(before, after, window, stride, window // 2, padding_mode="reflect")

    def block(before: int, after: int, window: int, stride: int = 1) -> nn.Sequential:
        norm = nn.InstanceNorm2d(after, affine=True)
        return nn.Sequential(conv(before, after, window, stride), norm, nn.ReLU())

    return nn.Sequential(
        block(3, 32, 9),
        block(32, 64, 3, 2),
        block(64, 128, 3, 2),
        *(Residual(block(128, 128, 3), block(128, 128, 3)[:-1]) for _ in range(5)),
        nn.Upsample(scale_factor=2),
        block(128, 64, 3),
        nn.Upsample(scale_factor=2),
        block(64, 32, 3),
        conv(32, 3, 9),
    )
