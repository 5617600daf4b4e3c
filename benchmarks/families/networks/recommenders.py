"""Recommenders: ranking and retrieval."""

import torch
from torch import Tensor, nn

from benchmarks.families.cases import FIELDS, TABLE_ROWS
from benchmarks.families.networks.layers import perceptron


class Dlrm(nn.Module):
    """A bag of embeddings for each field, and the dot product of every pair of fields."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(TABLE_ROWS, width) for _ in range(FIELDS))
        self.register_buffer("pairs", torch.tril_indices(FIELDS + 1, FIELDS + 1, -1))
        self.bottom = perceptron(13, 512, 256, width)
        self.top = perceptron(width + self.pairs.shape[1], 512, 256, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        x = self.bottom(dense).relu()
        bags = (table(sparse[:, k]).mean(1) for k, table in enumerate(self.tables))
        fields = torch.stack([x, *bags], 1)
        products = (fields @ fields.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1)).sigmoid()


class TwoTowers(nn.Module):
    """Embeds one user's history, and finds the best of the items that the other tower embedded."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.table, self.relevance = nn.Embedding(TABLE_ROWS, width), perceptron(width, 64, 1)
        self.tower = perceptron(width, 1024, width)

    def forward(self, history: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        seen = self.table(history)
        user = self.tower((self.relevance(seen).softmax(0) * seen).sum(0))
        return (items @ nn.functional.normalize(user, dim=0)).topk(50)


dlrm, two_towers = Dlrm, TwoTowers
