"""Latent diffusion: the denoising UNet, and the autoencoder's decoder."""

import math

import torch
from torch import Tensor, nn

from benchmarks.families.networks.layers import Residual

_GROUPS = 32
_TIME, _TEXT = 512, 256


def _norm_conv(before: int, after: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, padding=1)
    return nn.Sequential(nn.GroupNorm(_GROUPS, before), nn.SiLU(), convolution)


def _shortcut(before: int, after: int) -> nn.Module:
    return nn.Identity() if before == after else nn.Conv2d(before, after, 1)


def _doubled(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads, self.query, self.out = heads, nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(context, width), nn.Linear(context, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        operands = (self.query(x), self.key(context), self.value(context))
        split = (
            y.view(y.shape[0], -1, self.heads, self.out.in_features // self.heads).transpose(1, 2)
            for y in operands
        )
        found = nn.functional.scaled_dot_product_attention(*split)
        return self.out(found.transpose(1, 2).flatten(2))


class _PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(_GROUPS, width), _Attention(width, 1, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        return x + self.attention(tokens, tokens).transpose(1, 2).reshape(x.shape)


def vae_decoder() -> nn.Module:
    """Stable Diffusion's, at half its widths, with one block for each of its four scales."""

    def block(before: int, after: int) -> nn.Module:
        branch = _norm_conv(before, after), _norm_conv(after, after)
        return Residual(*branch, shortcut=_shortcut(before, after))

    layers = [nn.Conv2d(4, 256, 3, padding=1), block(256, 256), _PixelAttention(256)]
    for before, after in ((256, 256), (256, 128), (128, 64)):
        layers += [block(before, after), _doubled(after)]
    return nn.Sequential(*layers, block(64, 64), _norm_conv(64, 3))


class _Level(nn.Module):
    """A residual block that is told the step, then a transformer block that reads the text."""

    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        self.first, self.second = _norm_conv(before, width), _norm_conv(width, width)
        self.time, self.shortcut = nn.Linear(_TIME, width), _shortcut(before, width)
        self.enter = nn.Sequential(nn.GroupNorm(_GROUPS, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = _Attention(width, 4, width), _Attention(width, 4, _TEXT)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[..., None, None])
        batch, channels, height, width = x.shape
        y = self.enter(x).permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        normalised = self.norms[0](y)
        y = y + self.own(normalised, normalised)
        y = y + self.cross(self.norms[1](y), text)
        value, gate = self.widen(self.norms[2](y)).chunk(2, -1)
        y = y + self.narrow(value * nn.functional.gelu(gate))
        return x + self.leave(y.reshape(batch, height, width, channels).permute(0, 3, 1, 2))


class DiffusionUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(128, _TIME), nn.SiLU(), nn.Linear(_TIME, _TIME))
        self.stem, self.head = nn.Conv2d(4, 128, 3, padding=1), _norm_conv(128, 4)
        self.down = nn.ModuleList([_Level(128, 128), _Level(128, 256)])
        self.halve = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in (128, 256))
        self.middle = _Level(256, 256)
        self.enlarge = nn.ModuleList([_doubled(256), _doubled(256)])
        self.up = nn.ModuleList([_Level(512, 256), _Level(384, 128)])

    def forward(self, latent: Tensor, step: Tensor, text: Tensor) -> Tensor:
        angles = step[:, None] * torch.exp(torch.arange(64) * (-math.log(10_000) / 64))
        time = nn.functional.silu(self.time(torch.cat([angles.cos(), angles.sin()], 1)))
        x, skips = self.stem(latent), []
        for level, halve in zip(self.down, self.halve, strict=True):
            skips.append(level(x, time, text))
            x = halve(skips[-1])
        x = self.middle(x, time, text)
        for enlarge, level in zip(self.enlarge, self.up, strict=True):
            x = level(torch.cat([enlarge(x), skips.pop()], 1), time, text)
        return self.head(x)


diffusion_unet = DiffusionUNet
