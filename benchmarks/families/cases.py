"""The architectures: where each is defined, which exporter writes it, and what it runs on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from benchmarks.sources import Feeds

Exporter = Literal["torchscript", "dynamo", "keras"]
Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

DECODER_LAYERS, KEY_HEADS, HEAD_SIZE = 4, 2, 64
WORDS = 16_000
TABLE_ROWS, FIELDS = 10_000, 26
PYRAMID = (4, 8, 16, 32)
_DETECTED_SIDE = 512
_NODES, _PAST = 4000, 1023


@dataclass(frozen=True)
class Input:
    """A name in `shape` is an open size."""

    shape: tuple[int | str, ...]
    draw: Draw


@dataclass(frozen=True)
class Case:
    """The function `name` of the module `networks.<family>` builds it.

    `sizes` are the values of its open sizes in a race. The batch is 1 unless they say otherwise.
    """

    name: str
    family: str
    exporter: Exporter
    inputs: Mapping[str, Input]
    sizes: Mapping[str, int] = field(default_factory=dict)

    def feeds(self, seed: int = 0, **sizes: int) -> Feeds:
        random, known = np.random.default_rng(seed), {"batch": 1, **self.sizes, **sizes}
        return {
            name: x.draw(random, tuple(known.get(extent, extent) for extent in x.shape))
            for name, x in self.inputs.items()
        }


def floats(*shape: int | str) -> Input:
    return Input(shape, lambda random, size: random.standard_normal(size, np.float32))


def integers(stop: int, *shape: int | str, dtype: type = np.int64) -> Input:
    return Input(shape, lambda random, size: random.integers(0, stop, size, dtype))


def _points(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """On a grid, so that distances are exact and both engines find the same neighbours."""
    return random.integers(-256, 256, shape).astype(np.float32) / 256


def _boxes(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Corners. As in a photograph, most boxes are small and a few fill the image."""
    pairs = (shape[0], 2)
    sides = np.exp(random.uniform(np.log(16), np.log(_DETECTED_SIDE), (shape[0], 1)))
    sides = sides * random.uniform(0.6, 1, pairs)
    corners = random.uniform(0, 1, pairs) * (_DETECTED_SIDE - sides)
    return np.hstack([corners, corners + sides]).astype(np.float32)


def _on_images(name: str, family: str, exporter: Exporter, side: int, channels: int = 3) -> Case:
    shape = ("height", "width", channels) if exporter == "keras" else (channels, "height", "width")
    inputs = {"image": floats("batch", *shape)}
    return Case(name, family, exporter, inputs, {"height": side, "width": side})


def _on_sequences(name: str, family: str, exporter: Exporter, x: Input, length: int) -> Case:
    return Case(name, family, exporter, {"x": x}, {"length": length})


def _on_graphs(name: str, exporter: Exporter) -> Case:
    inputs = {"x": floats("nodes", 256), "edges": integers(_NODES, 2, "edges")}
    return Case(name, "graphs", exporter, inputs, {"nodes": _NODES, "edges": 8 * _NODES})


_TOKENS = integers(WORDS, "batch", "length")
_KERAS_TOKENS = integers(WORDS, "batch", "length", dtype=np.int32)
_WAVE = floats("batch", "length")
_CACHE = {
    f"past_{kind}{layer}": floats("batch", KEY_HEADS, "past", HEAD_SIZE)
    for layer in range(DECODER_LAYERS)
    for kind in ("key", "value")
}

_ALL = (
    _on_images("resnext", "classifiers", "dynamo", 224),
    _on_images("regnet", "classifiers", "torchscript", 224),
    _on_images("efficientnet", "classifiers", "torchscript", 224),
    _on_images("convnext", "classifiers", "dynamo", 224),
    _on_images("swin", "classifiers", "torchscript", 224),
    _on_images("mobilevit", "classifiers", "torchscript", 256),
    _on_images("mobilenetv3", "keras_models", "keras", 224),
    _on_images("inceptionv3", "keras_models", "keras", 224),
    _on_images("yolo", "detectors", "torchscript", 640),
    Case(
        "mask_rcnn_heads",
        "detectors",
        "torchscript",
        {"proposals": Input(("proposals", 4), _boxes)}
        | {f"level{x}": floats(1, 256, f"height{x}", f"width{x}") for x in PYRAMID},
        {"proposals": 200}
        | {f"{axis}{x}": _DETECTED_SIDE // x for x in PYRAMID for axis in ("height", "width")},
    ),
    _on_images("deeplabv3", "dense_prediction", "dynamo", 224),
    _on_images("segformer", "dense_prediction", "torchscript", 256),
    _on_images("separable_unet", "keras_models", "keras", 160),
    _on_images("super_resolution", "dense_prediction", "dynamo", 96),
    _on_images("style_transfer", "dense_prediction", "torchscript", 160),
    _on_images("vae_decoder", "diffusion", "dynamo", 16, channels=4),
    Case(
        "diffusion_unet",
        "diffusion",
        "torchscript",
        {
            "latent": floats("batch", 4, "height", "width"),
            "step": integers(50, "batch"),
            "text": floats("batch", "length", 256),
        },
        {"height": 32, "width": 32, "length": 77},
    ),
    _on_sequences("wav2vec2", "speech", "torchscript", _WAVE, 32_000),
    _on_sequences("conformer", "speech", "dynamo", floats("batch", "length", 160), 250),
    _on_sequences("hifigan", "speech", "dynamo", floats("batch", "length", 80), 64),
    _on_sequences("denoiser", "speech", "torchscript", _WAVE, 48_000),
    Case(
        "dlrm",
        "recommenders",
        "dynamo",
        {"dense": floats("batch", 13), "sparse": integers(TABLE_ROWS, "batch", FIELDS, "bag")},
        {"batch": 128, "bag": 8},
    ),
    Case(
        "two_towers",
        "recommenders",
        "torchscript",
        {"history": integers(TABLE_ROWS, "length"), "items": floats("items", 384)},
        {"length": 50, "items": 20_000},
    ),
    Case(
        "deepfm",
        "keras_models",
        "keras",
        {"x": integers(TABLE_ROWS, "batch", FIELDS, dtype=np.int32)},
        {"batch": 256},
    ),
    _on_sequences("point_cloud", "graphs", "dynamo", Input(("batch", "length", 3), _points), 1024),
    _on_graphs("gcn", "dynamo"),
    _on_graphs("gat", "torchscript"),
    _on_sequences("mamba", "sequences", "torchscript", _TOKENS, 128),
    _on_sequences("mamba2", "sequences", "dynamo", _TOKENS, 256),
    _on_sequences("t5_encoder", "sequences", "dynamo", _TOKENS, 128),
    _on_sequences("gru_tagger", "keras_models", "keras", _KERAS_TOKENS, 100),
    Case(
        "qwen2_step",
        "sequences",
        "dynamo",
        {"x": _TOKENS, **_CACHE},
        {"length": 1, "past": _PAST},
    ),
)
CASES = {case.name: case for case in _ALL}
