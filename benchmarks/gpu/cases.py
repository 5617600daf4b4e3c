"""The suite's architectures with seeded weights, so that nothing has to be downloaded."""

from pathlib import Path

import torch
import transformers
from torch import nn

from benchmarks.models import RECIPES, OneOutput, Recipe, calibrated
from benchmarks.sources import Feeds


def _resnet50() -> nn.Module:
    config = transformers.ResNetConfig(num_labels=1000)
    return calibrated(transformers.ResNetForImageClassification(config), 224)


def _minilm() -> nn.Module:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return transformers.BertModel(config, add_pooling_layer=False)


SEEDED = {
    "resnet50": Recipe(_resnet50, "logits"),
    "mobilenetv2": RECIPES["mobilenetv2"],
    "minilm128": Recipe(_minilm, "last_hidden_state"),
    "minilm16": Recipe(_minilm, "last_hidden_state"),
    "distilbert": Recipe(
        lambda: transformers.DistilBertModel(transformers.DistilBertConfig()), "last_hidden_state"
    ),
    "vit": Recipe(
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
        "logits",
    ),
    "distilgpt2": Recipe(
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)),
        "logits",
        {"use_cache": False},
    ),
    # The configuration's defaults are those of whisper-tiny.
    "whisper": Recipe(
        lambda: transformers.WhisperModel(transformers.WhisperConfig()).encoder, "last_hidden_state"
    ),
}


def module_of(case: str, feeds: Feeds) -> nn.Module:
    torch.manual_seed(0)
    return OneOutput(SEEDED[case], list(feeds)).eval()


def export(module: nn.Module, tensors: dict[str, torch.Tensor], path: Path) -> Path:
    arguments = tuple(tensors.values())
    torch.onnx.export(module, arguments, path, input_names=list(tensors), verbose=False)
    return path
