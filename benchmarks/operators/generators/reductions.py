"""Reductions, softmax and running sums, along every axis."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import any_shape, feature_map, logits, matrix, sequence

_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")


@draws(3)
def columns(draw: Draw) -> str:
    op = draw.pick("ReduceSum", "ReduceMean", "ReduceMax")
    return draw.node(op, draw.input(*matrix(draw)), [0], keepdims=0)


@draws(6)
def reduce(draw: Draw) -> str:
    shape, op = any_shape(draw), draw.pick(*_REDUCTIONS)
    axes = draw.pick([-1], [1], [-2], [-2, -1], [0, -1], list(range(len(shape))))
    dtype = draw.pick(np.float32, np.float32, np.float32, np.float64, np.int32)
    x = draw.input(*shape, dtype=dtype if op in ("Sum", "Max", "Min") else np.float32)
    return draw.node(f"Reduce{op}", x, axes, keepdims=draw.pick(0, 1))


@draws(2)
def gate(draw: Draw) -> str:
    """An image scaled by its own statistics, over its pixels or its channels."""
    shape = feature_map(draw)
    x = draw.image(*shape)
    pooled = draw.node(draw.pick("ReduceMean", "ReduceMax"), x, draw.pick([2, 3], [1]))
    return draw.after_image(draw.node("Mul", x, draw.node("Sigmoid", pooled)), shape[1])


@draws(3)
def vocabulary(draw: Draw) -> str:
    op = draw.pick("Softmax", "LogSoftmax", "ArgMax")
    return draw.node(op, draw.input(*logits(draw)), axis=-1)


def _scores(draw: Draw) -> tuple[tuple[int, ...], int]:
    """A shape and its axis of alternatives: keys, classes, experts or a box's bins."""
    batch, length = Axis("batch", 1), Axis("length", draw.pick(49, 197, 384))
    image = (batch, draw.pick(2, 21, 150), Axis("height", 128), Axis("width", 128))
    return draw.pick(
        ((batch, 12, length, length), -1),
        (image, 1),
        ((Axis("rows", 8192), draw.pick(4, 8, 81)), -1),
        ((batch, 16, 4, Axis("anchors", 8400)), 1),
    )


@draws(4)
def softmax(draw: Draw) -> str:
    shape, axis = _scores(draw)
    x = draw.input(*shape, dtype=draw.pick(np.float32, np.float32, np.float32, np.float16))
    return draw.node(draw.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=axis)


@draws(3)
def argmax(draw: Draw) -> str:
    shape, axis = _scores(draw)
    return draw.node(draw.pick("ArgMax", "ArgMax", "ArgMin"), draw.input(*shape), axis=axis)


@draws(3)
def cumsum(draw: Draw) -> str:
    samples = (Axis("batch", 1), Axis("length", 120_000))
    shape, axis = draw.pick((sequence(draw), 1), (sequence(draw), 2), (samples, 1))
    x = draw.uniform(0, 2, *shape, dtype=draw.pick(np.float32, np.float32, np.int64))
    return draw.node("CumSum", x, axis, reverse=draw.pick(0, 0, 1))
