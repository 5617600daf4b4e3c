"""Sorting, suppression, and results whose size depends on the data."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import logits, matrix


@draws(2)
def top_tokens(draw: Draw) -> list[str]:
    return draw.results(2, "TopK", draw.input(*logits(draw)), [draw.pick(1, 5, 40, 50)])


@draws(4)
def top_k(draw: Draw) -> list[str]:
    """Of experts, neighbours, proposals or everything."""
    rows, length, count = draw.pick(
        draw.pick((2048, 64, 2), (4096, 8, 2), (512, 256, 8)),
        draw.pick((1024, 1024, 20), (512, 2048, 16)),
        draw.pick((1, 24_000, 300), (1, 180_000, 1000)),
        draw.pick((1, 32_000, 32_000), (64, 196, 196)),
    )
    x = draw.input(Axis("rows", rows), length)
    return draw.results(2, "TopK", x, [count], largest=draw.pick(1, 1, 0))


@draws(3)
def suppression(draw: Draw) -> str:
    """Boxes cluster on a few objects, and most scores are far below the threshold."""
    count, classes, passing = draw.pick((8400, 80, 5e-4), (1917, 90, 2e-3), (3000, 1, 0.7))
    objects = draw.random.uniform(0, 640, (40, 2))[draw.random.integers(40, size=count)]
    centres = objects + draw.random.normal(0, 12, (count, 2))
    halves = draw.random.uniform(15, 60, (count, 2))
    boxes, threshold = Axis("boxes", count), draw.pick(0.05, 0.25)
    corners = np.hstack([centres - halves, centres + halves], dtype=np.float32)
    scores = draw.random.random((classes, count)) ** (np.log(threshold) / np.log1p(-passing))
    # A sigmoid's scores do not reach the denormals.
    scores = np.maximum(scores, 1e-6).astype(np.float32)
    operands = draw.given(corners, 1, boxes, 4), draw.given(scores, 1, classes, boxes)
    limits = [draw.pick(100, 300)], [draw.pick(0.45, 0.7)], [threshold]
    return draw.node("NonMaxSuppression", *operands, *limits)


@draws(2)
def nonzero(draw: Draw) -> str:
    return draw.node(
        "NonZero", draw.node("Greater", draw.input(*matrix(draw)), draw.pick(0.5, 2.5))
    )


@draws(1)
def compress(draw: Draw) -> str:
    rows, width = matrix(draw)
    return draw.node("Compress", draw.input(rows, width), draw.input(rows, dtype=bool), axis=0)


@draws(1)
def unique(draw: Draw) -> list[str]:
    count, distinct = draw.pick((20_000, 5000), (4096, 100_000), (50_000, 64))
    return draw.results(
        4, "Unique", draw.uniform(0, distinct, Axis("count", count), dtype=np.int64)
    )
