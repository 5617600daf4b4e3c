import pytest

from graphkiln import ops
from graphkiln.ir.primitives import HEAVY
from graphkiln.ops.nn.windows import Window
from tests.passes.rewriting import (
    BATCH,
    LENGTH,
    Always,
    Weights,
    everything,
    graph_of,
    of_kind,
    rewritten,
)


def products(model, shape, *advisers):
    graph = graph_of(lambda x: model(x, Weights()), shape)
    return len(of_kind(rewritten(graph, *everything(*advisers)), HEAVY))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda x, w: w.dense(w.dense(x, 9), 3), (BATCH, LENGTH, 4)),
        (lambda x, w: w.dense(w.dense(w.dense(x, 6) * w(6), 7, bias=False), 5) / 3, (3, 4)),
        (lambda x, w: w.dense(ops.flatten(w.dense(x, 9), 2), 3), (BATCH, LENGTH, 4)),
        (lambda x, w: w.dense(ops.transpose(w.dense(x, 9), [1, 0, 2]), 3), (2, 3, 4)),
        (lambda x, w: w.dense(w.dense(x, 9), 1), (1, 4)),
        (lambda x, w: w.conv(w.batch_norm(w.conv(x, 8, Window(3, 2, 1, 1, 1))), 4), (2, 3, 6, 5)),
        (lambda x, w: w.dense(ops.transpose(w.conv(x, 8, Window(2)), [0, 2, 1]), 4), (2, 3, 6)),
    ],
)
def test_consecutive_maps_merge(model, shape):
    assert products(model, shape) == 1
    assert products(model, shape, Always("separate")) > 1


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda x, w: w.dense(w.dense(x, 2), 32), (3, 32)),
        (lambda x, w: w.dense(ops.relu(w.dense(x, 9)), 3), (3, 4)),
        (lambda x, w: [w.dense(y := w.dense(x, 9), 3), y], (3, 4)),
        (lambda x, w: w.dense(ops.transpose(w.dense(x, 4)), 3), (4, 4)),
        (lambda x, w: w.dense(w.dense(x, 4) + w(4, 1), 3), (4, 4)),
        (lambda x, w: w.dense(w.dense(x, 4).reshape([2, 8]), 3), (4, 4)),
        (lambda x, w: w.conv(w.conv(x, 8), 4, Window(1, before=1)), (1, 4, 5)),
        (lambda x, w: w.conv(w.conv(x, 8), 4, Window(1, after=1)), (1, 4, 5)),
        (lambda x, w: w.conv(w.conv(x, 8), 4, Window(3, 1, 1, 0, 2)), (1, 4, 5)),
        (lambda x, w: w.conv(w.conv(x, 8, groups=2), 4), (1, 4, 5)),
        (lambda x, w: w.conv(w.conv(x, 8), 4, groups=2), (1, 4, 5)),
    ],
)
def test_others_stay_apart_whatever_the_advice(model, shape):
    assert products(model, shape, Always("merged")) == 2


def test_a_little_more_arithmetic_is_offered_but_not_chosen():
    def model(x, w):
        return w.dense(w.dense(x, 3), 8)

    assert (products(model, (2, 8)), products(model, (2, 8), Always("merged"))) == (2, 1)
