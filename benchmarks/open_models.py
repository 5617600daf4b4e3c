"""Exporters of the models that exist only with open sizes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.decoding import CACHE, HEAD_SIZE, HEADS, LAYERS


def distilgpt2_decode(path: Path) -> None:
    """One step: it takes new tokens and the key-value cache, and returns the longer cache."""
    import transformers

    class Step(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

        def forward(
            self, input_ids: Tensor, attention_mask: Tensor, past: list[Tensor]
        ) -> tuple[Tensor, ...]:
            cache = transformers.DynamicCache()
            for layer in range(LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    past = [torch.zeros(2, HEADS, 5, HEAD_SIZE) for _ in CACHE]
    torch.onnx.export(
        Step().eval(),
        (torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), past),
        path,
        input_names=["input_ids", "attention_mask", *(f"past_{name}" for name in CACHE)],
        output_names=["logits", *(f"present_{name}" for name in CACHE)],
        dynamic_shapes=(
            {0: "batch", 1: "new"},
            {0: "batch", 1: "total"},
            [{0: "batch", 2: "past"} for _ in CACHE],
        ),
        verbose=False,
    )


def bilstm(path: Path) -> None:
    torch.manual_seed(0)
    torch.onnx.export(
        nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True).eval(),
        (torch.zeros(1, 5, 128),),
        path,
        input_names=["x"],
        output_names=["y", "hidden", "cell"],
        dynamic_axes={"x": {0: "batch", 1: "length"}},
        dynamo=False,
    )
