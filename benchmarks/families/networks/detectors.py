"""Detectors with their post-processing, for the TorchScript exporter."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.families.cases import PYRAMID
from benchmarks.families.networks.layers import Residual, conv_norm, perceptron

_CLASSES = 80
_BINS = 16


class _Suppress(torch.autograd.Function):
    """ONNX's NonMaxSuppression, which PyTorch lacks: rows of (image, class, box).

    The tracer takes only a type and a rank from `forward`.
    """

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        return torch.zeros(100, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, threshold: float) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([x])) for x in (100, 0.5, threshold))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


class _RoiAlign(torch.autograd.Function):
    """ONNX's RoiAlign, with as many samples in a bin as it has pixels. Only for tracing too."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, boxes: Tensor, images: Tensor, side: int, stride: int
    ) -> Tensor:
        return x.new_zeros(len(boxes), x.shape[1], side, side)

    @staticmethod
    def symbolic(graph: Any, x: Any, boxes: Any, images: Any, side: int, stride: int) -> Any:
        sides = {"output_height_i": side, "output_width_i": side}
        return graph.op(
            "RoiAlign", x, boxes, images, sampling_ratio_i=0, spatial_scale_f=1 / stride, **sides
        )


def _conv(before: int, after: int, window: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv_norm(before, after, window, stride), nn.SiLU())


class _CrossStage(nn.Module):
    """Half of the channels go through the blocks, and every result is kept."""

    def __init__(self, before: int, after: int, depth: int = 1) -> None:
        super().__init__()
        half = after // 2
        self.first, self.last = _conv(before, after), _conv((2 + depth) * half, after)
        self.blocks = nn.ModuleList(
            Residual(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _conv(width, width // 2), _conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        pools = (nn.functional.max_pool2d(x, side, 1, side // 2) for side in (5, 9, 13))
        return self.last(torch.cat([x, *pools], 1))


class _Head(nn.Module):
    """A box and the classes' scores for each pixel. Each side is a distribution over bins."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.sides = nn.Sequential(_conv(width, 64, 3), _conv(64, 64, 3), nn.Conv2d(64, 64, 1))
        self.classes = nn.Sequential(
            _conv(width, 80, 3),
            _conv(80, 80, 3),
            nn.Conv2d(80, _CLASSES, 1),
            nn.BatchNorm2d(_CLASSES, affine=False),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, height, width = x.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1) + 0.5
        bins = self.sides(x).view(batch, 4, _BINS, -1).softmax(2)
        near, far = (bins * torch.arange(float(_BINS))[:, None]).sum(2).chunk(2, 1)
        boxes = torch.cat([centres - near, centres + far], 1) * self.stride
        # As in a trained model, a few hundred scores pass the threshold.
        return boxes, (self.classes(x).flatten(2) - 4.8).sigmoid()


class Yolo(nn.Module):
    """An anchor-free detector at the size of YOLOv8n."""

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Sequential:
            return nn.Sequential(_conv(width // 2, width, 3, 2), _CrossStage(width, width, depth))

        self.fine = nn.Sequential(_conv(3, 16, 3, 2), stage(32, 1), stage(64, 2))
        self.middle, self.coarse = stage(128, 2), stage(256, 1).append(_PyramidPooling(256))
        self.up = nn.ModuleList([_CrossStage(384, 128), _CrossStage(192, 64)])
        self.halve = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([_CrossStage(192, 128), _CrossStage(384, 256)])
        self.heads = nn.ModuleList(_Head(8 * stride, stride) for stride in (8, 16, 32))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        levels = [fine := self.fine(image), middle := self.middle(fine), self.coarse(middle)]
        for k, block in zip((1, 0), self.up, strict=True):
            larger = nn.functional.interpolate(levels[k + 1], scale_factor=2.0)
            levels[k] = block(torch.cat([larger, levels[k]], 1))
        for k, halve, block in zip((1, 2), self.halve, self.down, strict=True):
            levels[k] = block(torch.cat([halve(levels[k - 1]), levels[k]], 1))
        found = [head(x) for head, x in zip(self.heads, levels, strict=True)]
        boxes, scores = (torch.cat(parts, 2) for parts in zip(*found, strict=True))
        boxes = boxes.transpose(1, 2)
        images, classes, kept = _Suppress.apply(boxes, scores, 0.25).unbind(1)
        return boxes[images, kept], scores[images, classes, kept], classes


def _pooled(levels: tuple[Tensor, ...], boxes: Tensor, side: int) -> Tensor:
    """Each box from the level of the pyramid that suits its size."""
    size = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
    wanted = (2 + torch.log2(size / 224 + 1e-6)).floor().clamp(0, len(levels) - 1)
    result = boxes.new_zeros(boxes.shape[0], levels[0].shape[1], side, side)
    for k, (x, stride) in enumerate(zip(levels, PYRAMID, strict=True)):
        own = torch.nonzero(wanted == k)[:, 0]
        result[own] = _RoiAlign.apply(x, boxes[own], torch.zeros_like(own), side, stride)
    return result


class MaskHeads(nn.Module):
    """What Mask R-CNN does with its proposals: it classifies and refines them, then draws masks."""

    def __init__(self, width: int = 256, detections: int = 8) -> None:
        super().__init__()
        self.detections = detections
        self.box_head = perceptron(width * 7 * 7, 1024, 1024, 4 + _CLASSES)
        layers = [x for _ in range(4) for x in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())]
        self.mask_head = nn.Sequential(
            *layers,
            nn.ConvTranspose2d(width, width, 2, 2),
            nn.ReLU(),
            nn.Conv2d(width, _CLASSES, 1),
        )

    def forward(self, proposals: Tensor, *levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.box_head(_pooled(levels, proposals, 7).flatten(1))
        shift, growth, logits = found.split([2, 2, _CLASSES], 1)
        sides = proposals[:, 2:] - proposals[:, :2]
        centres = proposals[:, :2] + sides * (0.5 + shift / 10)
        halves = sides * (growth / 5).exp() / 2
        boxes = torch.cat([centres - halves, centres + halves], 1).clamp(min=0)
        scores = (4 * logits).softmax(1).T
        _, classes, kept = _Suppress.apply(boxes[None], scores[None], 0.05).unbind(1)
        best, order = scores[classes, kept].topk(self.detections)
        boxes = boxes[kept[order]]
        masks = self.mask_head(_pooled(levels, boxes, 14))
        return boxes, best, masks[torch.arange(self.detections), classes[order]].sigmoid()


yolo, mask_rcnn_heads = Yolo, MaskHeads
