import numpy as np
import pytest

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.ir import build
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.primitives import Attention, Concat, Conv, Matmul
from graphkiln.ir.tensor import apply, constant
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.simplify.size_bounds import tighten_size_bounds
from tests.passes.rewriting import (
    BATCH,
    LENGTH,
    Weights,
    feeds_for,
    graph_of,
    of_kind,
    rewritten,
    run,
)


def shapes(graph, kind):
    return [x.shape for x in of_kind(graph, kind)]


def encoder_layer(x, w):
    normal = ops.layer_norm(x, w(8), w(8), -1, 1e-5)
    q, k, v = (w.dense(normal, 8) for _ in range(3))
    weights = ops.softmax(ops.matmul(q, ops.transpose(k, [0, 2, 1])) * 0.3, -1)
    x = x + w.dense(ops.matmul(weights, v), 8)
    return x + w.dense(ops.gelu(w.dense(ops.layer_norm(x, w(8), w(8), -1, 1e-5), 12)), 8)


@pytest.mark.parametrize("token", [0, 2, -1])
@pytest.mark.parametrize(("batch", "length"), [(1, 6), (BATCH, 6), (BATCH, LENGTH)])
def test_a_classifier_needs_one_row_of_the_last_layer(batch, length, token):
    w = Weights()
    graph = graph_of(
        lambda x: ops.gather(encoder_layer(encoder_layer(x, w), w), constant(token), 1),
        (batch, length, 8),
    )
    graph = rewritten(tighten_size_bounds(graph))
    assert [shape[1] for shape in shapes(graph, Attention)] == [graph.inputs[0].shape[1], 1]
    assert [shape[1] for shape in shapes(graph, Matmul)].count(1) == 4


def test_a_slice_of_columns_slices_the_weights():
    graph = graph_of(lambda x: ops.slice(ops.relu(Weights().dense(x, 12)), 1, 9, 1, -3), (BATCH, 4))
    assert shapes(rewritten(graph), Matmul) == [(BATCH, 3)]


def test_several_readers_get_the_box_around_them():
    def model(x):
        y = Weights().dense(x, 4)
        return ops.slice(y, 0, 2, 7, 2), ops.slice(y, 0, 10, 11)

    assert shapes(rewritten(graph_of(model, (16, 4))), Matmul) == [(5, 4)]


def test_strided_pointwise_convolutions_thin_out_the_block_before():
    def model(x):
        w = Weights()
        y = ops.relu(w.conv(ops.relu(w.conv(x, 4, Window(3, 1, 1, 1, 1))), 3) + x)
        return w.conv(y, 2, Window(1, 2)), w.conv(y, 5, Window(1, 4))

    convs = of_kind(rewritten(graph_of(model, (1, 3, 9, 8))), Conv)
    assert [x.shape[1:3] for x in convs] == [(5, 4), (5, 4), (5, 4), (3, 2)]
    assert [x.op.strides for x in convs] == [(2, 2), (1, 1), (1, 1), (2, 2)]


def random_slice(x, rng):
    for axis, extent in enumerate(x.shape):
        if isinstance(extent, int) and rng.random() < 0.7:
            start, last = map(int, rng.integers(0, extent, 2))
            step = int(rng.integers(1, 4))
            count = abs(last - start) // step + 1
            x = ops.narrow(x, axis, start, count, step if last >= start else -step)
    return x


@pytest.mark.parametrize("seed", range(60))
def test_slices_of_random_convolutions(seed):
    def model(x):
        w = Weights(seed)
        for _ in range(2):
            window = Window(*map(int, w.rng.integers([1, 1, 1, 0, 0], [4, 3, 3, 5, 5])))
            x = ops.relu(w.conv(x, 4, window, int(w.rng.choice([1, 1, 2, 4]))))
        return [random_slice(x, w.rng) for _ in range(1 + seed % 2)]

    rewritten(graph_of(model, (2, 4, 15, 14)))


@pytest.mark.parametrize("seed", range(20))
def test_slices_of_attention_and_batched_matmuls(seed):
    def model(q, k, v, bias):
        rng = np.random.default_rng(seed)
        mixed = build.attention(q, k, v, lambda s, b, h, i, j: s + bias[b, h, i, j] + (i * j))
        return random_slice(mixed, rng), random_slice(ops.matmul(bias, v), rng)

    rewritten(graph_of(model, (3, 4, 5, 2), (3, 4, 6, 2), (3, 4, 6, 7), (3, 4, 5, 6)))


def test_a_concat_narrows_across_its_axis():
    graph = graph_of(lambda x: ops.slice(ops.concat([x, -x], 1), 0, 1, 3) * 2, (8, 3))
    assert shapes(rewritten(graph), Concat) == [(2, 6)]


@pytest.mark.parametrize(
    "read",
    [
        lambda y: [ops.slice(y, 0, 0, 1), y],
        lambda y: [ops.slice(y, 0, 0, 1), ops.mean(y, [0])],
        lambda y: ops.slice(ops.softmax(y, 0), 0, 0, 1),
        lambda y: ops.slice(build.scan("add", y, 0), 0, 5, 6),
        lambda y: ops.gather(y, ops.arg_extreme("max", ops.narrow(y, 0, 0, 1), 1)),
    ],
)
def test_what_is_read_whole_stays_whole(read):
    graph = graph_of(lambda x: read(Weights().dense(x, 4)), (6, 4))
    assert shapes(rewritten(graph), Matmul) == [(6, 4)]


def test_a_slice_that_may_be_empty():
    graph = graph_of(lambda x: ops.slice(apply("exp", x), 0, 3, 6), (LENGTH, 4))
    rewritten(graph, feeds=[feeds_for(graph, length=n) for n in (0, 2, 4, 9)])


def test_a_bad_index_in_an_unread_row_is_still_an_error():
    graph = graph_of(
        lambda ids: ops.narrow(-ops.gather(Weights()(4, 3), ids), 0, 0, 1), ((3,), INT64)
    )
    with pytest.raises(InputError, match="index 7"):
        run(rewritten(graph), [np.array([0, 1, 7])])
