"""Sizes from real networks, with the axes that their exporters leave open."""

from benchmarks.operators.draw import Axis, Draw

Shape = tuple[int, ...]

# Batch, channels, height and width, in classifiers, detectors, segmenters and diffusion models.
_FEATURE_MAPS = (
    (1, 64, 112, 112),
    (1, 64, 56, 56),
    (1, 256, 56, 56),
    (1, 128, 64, 64),
    (4, 128, 28, 28),
    (1, 512, 28, 28),
    (1, 256, 40, 40),
    (1, 256, 20, 20),
    (8, 512, 14, 14),
    (1, 96, 75, 75),
    (1, 32, 160, 160),
    (2, 320, 32, 32),
    (1, 64, 92, 160),
    (1, 192, 25, 38),
)
# Batch, length and width, in transformers for text, images and speech.
_SEQUENCES = (
    (1, 128, 768),
    (1, 197, 768),
    (8, 64, 384),
    (1, 1500, 384),
    (1, 512, 1024),
    (4, 77, 512),
    (1, 32, 4096),
    (1, 3136, 128),
    (1, 300, 896),
    (32, 50, 256),
)
_VOCABULARIES = (30_522, 32_000, 49_152, 50_257, 51_865, 128_256, 151_936)


def feature_map(draw: Draw, *choices: Shape) -> Shape:
    batch, channels, height, width = draw.pick(*choices or _FEATURE_MAPS)
    return Axis("batch", batch), channels, Axis("height", height), Axis("width", width)


def sequence(draw: Draw, *choices: Shape) -> Shape:
    batch, length, width = draw.pick(*choices or _SEQUENCES)
    return Axis("batch", batch), Axis("length", length), width


def matrix(draw: Draw, *choices: Shape) -> Shape:
    """Rows of features: of a graph's nodes, of points, or of a detector's anchors."""
    usual = ((4096, 1024), (4096, 1000), (20_000, 64), (8400, 84), (100_000, 3), (2708, 256))
    rows, columns = draw.pick(*choices or usual)
    return Axis("rows", rows), columns


def logits(draw: Draw) -> Shape:
    return Axis("batch", draw.pick(1, 1, 4)), draw.pick(*_VOCABULARIES)


def any_shape(draw: Draw) -> Shape:
    return draw.pick(feature_map, sequence, matrix)(draw)
