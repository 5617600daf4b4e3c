"""Gathers and scatters."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import any_shape, matrix, sequence


def _graph(draw: Draw) -> tuple[int, int, int]:
    """The nodes, edges and features of a graph network."""
    nodes, edges, width = draw.pick((2708, 10_556, 64), (10_000, 50_000, 16), (1024, 8192, 128))
    return Axis("nodes", nodes), Axis("edges", edges), width


@draws(2)
def embedding(draw: Draw) -> str:
    rows, width = draw.pick((30_522, 384), (8192, 768), (200_000, 16), (100_000, 64))
    ids = draw.uniform(0, rows, *sequence(draw)[:2], dtype=np.int64)
    return draw.node("Gather", draw.weights(rows, width), ids)


@draws(3)
def gather(draw: Draw) -> str:
    shape = any_shape(draw)
    axis = draw.pick(1, -1, -2)
    count = Axis("count", max(shape[axis] // draw.pick(1, 2, 4), 1))
    x = draw.input(*shape, dtype=draw.pick(np.float32, np.float32, np.float16))
    return draw.node("Gather", x, draw.uniform(0, shape[axis], count, dtype=np.int64), axis=axis)


@draws(2)
def gather_elements(draw: Draw) -> str:
    shape, axis = sequence(draw), draw.pick(1, 2)
    positions = draw.uniform(0, shape[axis], *shape, dtype=np.int64)
    return draw.node("GatherElements", draw.input(*shape), positions, axis=axis)


@draws(2)
def gather_nd(draw: Draw) -> str:
    shape, depth = sequence(draw), draw.pick(2, 3)
    count = Axis("count", 1000 if depth == 2 else 50_000)
    positions = draw.given(draw.random.integers(0, shape[:depth], (count, depth)), count, depth)
    return draw.node("GatherND", draw.input(*shape), positions)


@draws(2)
def scatter_rows(draw: Draw) -> str:
    rows, width = matrix(draw)
    count = Axis("count", rows // draw.pick(2, 16))
    positions = draw.given(draw.random.permutation(rows)[:count], count, 1)
    return draw.node("ScatterND", draw.input(rows, width), positions, draw.input(count, width))


@draws(2)
def aggregate(draw: Draw) -> str:
    """Message passing, as PyTorch exports `scatter_add` and `scatter_reduce`."""
    nodes, edges, width = _graph(draw)
    x, targets = draw.input(nodes, width), draw.uniform(0, nodes, edges, 1, dtype=np.int64)
    messages = draw.node("Gather", x, draw.uniform(0, nodes, edges, dtype=np.int64))
    targets = draw.node("Expand", targets, draw.shape(edges, width))
    return draw.node("ScatterElements", x, targets, messages, reduction=draw.pick("add", "max"))


@draws(1)
def scatter_elements(draw: Draw) -> str:
    """A router's weights, written to the places of the experts that it chose."""
    tokens, (experts, chosen) = Axis("tokens", 4096), draw.pick((64, 8), (128, 4), (256, 8))
    order = draw.random.random((tokens, experts)).argsort()[:, :chosen]
    operands = draw.input(tokens, experts), draw.given(order, tokens, chosen)
    return draw.node("ScatterElements", *operands, draw.input(tokens, chosen), axis=1)


@draws(1)
def one_hot(draw: Draw) -> str:
    classes = draw.pick(21, 256, 1000)
    ids = draw.uniform(0, classes, *sequence(draw)[:2], dtype=np.int64)
    return draw.node("OneHot", ids, classes, [0.0, 1.0])
