import numpy as np
import pytest

from graphkiln import ops
from graphkiln.ir import expr
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.primitives import Conv
from graphkiln.ir.tensor import constant
from graphkiln.ops.nn.windows import Window
from tests.passes.rewriting import (
    BATCH,
    LENGTH,
    Weights,
    functions,
    graph_of,
    of_kind,
    rewritten,
)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("shape", [(1, 4, 6, 5), (BATCH, 4, LENGTH)])
def test_a_batch_norm_leaves_one_addition(shape, groups):
    w = Weights()
    graph = graph_of(lambda x: w.batch_norm(w.conv(x, 8, Window(3, 2, 1, 1, 1), groups)), shape)
    assert functions(rewritten(graph)) == ["add"]


@pytest.mark.parametrize(
    "after",
    [
        lambda y, w: y * 3,
        lambda y, w: (w(6) - y) / w(6) - 2,
        lambda y, w: w(6) * (y + w(6)) + w(1, 6),
        lambda y, w: y.reshape([BATCH, 2, 3]) * w(2, 1) + w(3),
        lambda y, w: ops.transpose(y) * w(6, 1),
    ],
)
def test_scales_and_shifts_after_a_matmul(after):
    w = Weights()
    assert functions(rewritten(graph_of(lambda x: after(w.dense(x, 6), w), (BATCH, 4)))) == ["add"]


@pytest.mark.parametrize(
    "after",
    [
        lambda y, w: y * w(4, 1),
        lambda y, w: y * w(4, 4),
        lambda y, w: y * y,
        lambda y, w: y * ops.transpose(y),
        lambda y, w: w(4) / y,
        lambda y, w: ops.relu(y) * w(4),
        lambda y, w: [y * w(4), y],
        lambda y, w: y * constant([1, 2, np.inf, 3], FLOAT32),
        lambda y, w: y / constant([1, 2, 0, 3], FLOAT32),
    ],
)
def test_other_products_stay(after):
    w = Weights()
    graph = rewritten(graph_of(lambda x: after(w.dense(x, 4), w), (4, 4)))
    assert {"mul", "div"} & set(functions(graph))


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (lambda x, w: w.dense(x / 255, 3), ["add"]),
        (lambda x, w: w.dense(w(4) * x, 3) * w(3), ["add"]),
        (lambda x, w: w.conv(x * w(4, 1), 6, Window(3, 1, 1, 1, 1)), ["add"]),
        (lambda x, w: w.conv(x / w(4, 1), 6, Window(3), groups=2), ["add"]),
        (lambda x, w: w.dense(x * w(4, 1), 3), ["add", "mul"]),
        (lambda x, w: w.dense(w(4) / x, 3), ["add", "div"]),
        (lambda x, w: w.dense(x * x, 3), ["add", "mul"]),
        (lambda x, w: w.dense(x - w(4), 3), ["add", "sub"]),
        (lambda x, w: [w.dense(y := x * w(4), 3), y], ["add", "mul"]),
    ],
)
def test_scales_before_the_product(model, left):
    assert functions(rewritten(graph_of(lambda x: model(x, Weights()), (BATCH, 4, 4)))) == left


def test_shared_weights_are_not_stored_twice():
    table = Weights()(4, 4)
    graph = graph_of(lambda x, y: [ops.matmul(x, table) * 3, ops.matmul(y, table)], (2, 4), (2, 4))
    assert [x for x in rewritten(graph).tensors() if x.value is not None] == [table]


def test_weights_that_would_overflow_stay():
    table = constant(np.diag([1e30, 1e30]), FLOAT32)
    graph = graph_of(lambda x: ops.matmul(x, table) * 1e20, (2, 2))
    assert functions(rewritten(graph, feeds=[[np.full((2, 2), 1e-30, np.float32)]])) == ["mul"]


def has_guard(graph):
    nodes = (node for x in graph.tensors() for node in expr.walk(*x.op.expressions))
    return any(isinstance(node, expr.Guarded) for node in nodes)


@pytest.mark.parametrize("seed", range(12))
def test_zero_padding_joins_the_convolution(seed):
    w = Weights(seed)
    pads = [tuple(map(int, w.rng.integers(-1, 4, 2))) for _ in range(2)]
    window = Window(*map(int, w.rng.integers([1, 1, 1, 0, 0], [4, 3, 3, 2, 2])))
    graph = graph_of(lambda x: w.conv(ops.pad(x, [(0, 0)] * 2 + pads), 3, window), (BATCH, 2, 7, 8))
    assert not has_guard(rewritten(graph))


def test_zero_padding_of_an_open_axis():
    graph = graph_of(
        lambda x: Weights().conv(ops.pad(x, [(0, 0), (0, 0), (2, 1)]), 3, Window(3, before=1)),
        (1, 2, LENGTH),
    )
    (conv,) = of_kind(rewritten(graph), Conv)
    assert (conv.op.padding, conv.op.image.shape) == ((3,), (1, LENGTH, 2))


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: ops.pad(x, [(0, 0), (0, 0), (1, 1)], value=2),
        lambda x: ops.pad(x, [(0, 0), (0, 0), (1, 1)], "reflect"),
        lambda x: ops.pad(x, [(0, 0), (1, 0), (1, 1)]),
        lambda x: ops.pad(x, [(0, 1), (0, 0), (1, 1)]),
    ],
)
def test_other_padding_stays(pad):
    graph = rewritten(graph_of(lambda x: Weights().conv(pad(x), 3, Window(3)), (2, 2, 6)))
    assert of_kind(graph, Conv)[0].op.padding == (0,)
