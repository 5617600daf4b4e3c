"""Networks over neighbours: in a graph, given as a list of edges, or in a cloud of points."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.families.networks.layers import conv_norm, perceptron


def _summed(messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    """Each node's sum, spelled as PyTorch Geometric does."""
    index = targets.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    return messages.new_zeros(nodes, *messages.shape[1:]).scatter_add(0, index, messages)


class Gcn(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (256, 128, 128, 40)) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        nodes = x.shape[0]
        sources, targets = torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1)
        scales = _summed(torch.ones_like(targets, dtype=x.dtype), targets, nodes).rsqrt()
        weights = (scales[sources] * scales[targets])[:, None]
        for k, layer in enumerate(self.layers):
            x = _summed(layer(x.relu() if k else x)[sources] * weights, targets, nodes)
        return x.log_softmax(1)


class _GraphAttention(nn.Module):
    def __init__(self, before: int, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(before, heads * width, bias=False)
        self.probes = nn.Parameter(torch.randn(2, heads, width) / width**0.5)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        nodes = x.shape[0]
        x = self.project(x).view(-1, *self.probes.shape[1:])
        leaving, arriving = ((x * self.probes[k]).sum(2) for k in (0, 1))
        weights = nn.functional.leaky_relu(leaving[sources] + arriving[targets], 0.2).exp()
        weights = weights / _summed(weights, targets, nodes)[targets]
        return _summed(x[sources] * weights[..., None], targets, nodes).flatten(1)


class Gat(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = _GraphAttention(256, 8, 16), _GraphAttention(128, 1, 40)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        x = nn.functional.elu(self.first(x, edges[0], edges[1]))
        return self.second(x, edges[0], edges[1]).log_softmax(1)


class _SetAbstraction(nn.Module):
    """Every second point takes the maximum over a perceptron of its nearest neighbours."""

    def __init__(self, *widths: int, neighbours: int = 20) -> None:
        super().__init__()
        self.neighbours = neighbours
        layers = (x for a, b in pairwise(widths) for x in (conv_norm(a, b), nn.ReLU()))
        self.layers = nn.Sequential(*layers)

    def forward(self, points: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        centres = points[:, ::2]
        distances = points.square().sum(2)[:, None] - 2 * centres @ points.transpose(1, 2)
        nearest = distances.topk(self.neighbours, largest=False).indices
        clouds = torch.arange(points.shape[0])[:, None, None]
        offsets = points[clouds, nearest] - centres[:, :, None]
        grouped = torch.cat([offsets, features[clouds, nearest]], 3).permute(0, 3, 1, 2)
        return centres, self.layers(grouped).amax(3).transpose(1, 2)


class PointCloud(nn.Module):
    """A classifier in the manner of PointNet++."""

    def __init__(self) -> None:
        super().__init__()
        widths = ((6, 32, 64), (67, 64, 128), (131, 128, 256))
        self.levels = nn.ModuleList(_SetAbstraction(*x) for x in widths)
        self.whole, self.head = perceptron(256, 512, 1024), perceptron(1024, 512, 256, 40)

    def forward(self, points: Tensor) -> Tensor:
        features = points
        for level in self.levels:
            points, features = level(points, features)
        return self.head(self.whole(features).amax(1))


gcn, gat, point_cloud = Gcn, Gat, PointCloud
