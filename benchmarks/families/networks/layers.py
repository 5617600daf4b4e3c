"""What several of the PyTorch networks share."""

import torch
from torch import Tensor, nn

_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d
_NORMS = _BATCH_NORMS | nn.LayerNorm | nn.GroupNorm | nn.InstanceNorm2d | nn.RMSNorm
_PRODUCTS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.ConvTranspose2d


def seed_weights(model: nn.Module, example: tuple[Tensor, ...]) -> None:
    """Leave no weight of 0 or 1 to fold away, and keep the signal alive through every layer."""
    for layer in model.modules():
        if isinstance(layer, _PRODUCTS):
            layer.reset_parameters()
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, _NORMS) and layer.weight is not None:
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            if getattr(layer, "bias", None) is not None:
                nn.init.normal_(layer.bias, 0.5 if isinstance(layer, _BATCH_NORMS) else 0, 0.25)
    if batch_norms := [x for x in model.modules() if isinstance(x, _BATCH_NORMS)]:
        for layer in batch_norms:
            layer.train().momentum = 1.0
        with torch.no_grad():
            model(*example)
        model.eval()


class FirstOutput(nn.Module):
    """A model from `transformers` with a tensor for its result."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


def conv_norm(
    before: int, after: int, window: int = 1, stride: int = 1, *, dilation: int = 1, groups: int = 1
) -> nn.Module:
    padding = window // 2 * dilation
    convolution = nn.Conv2d(before, after, window, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def resnet_stem() -> list[nn.Module]:
    return [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]


def perceptron(*widths: int) -> nn.Module:
    """With no activation after its last layer."""
    layers: list[nn.Module] = []
    for k in range(1, len(widths)):
        layers += [nn.Linear(widths[k - 1], widths[k]), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
