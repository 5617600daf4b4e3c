import numpy as np
import pytest

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.ir.control import if_else
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.ir.primitives import Conv, Matmul
from graphkiln.ir.tensor import apply, constant
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.pipeline import canonicalize
from graphkiln.passes.simplify.constants import fold_constants
from tests.passes.rewriting import (
    LENGTH,
    Weights,
    feeds_for,
    functions,
    graph_of,
    of_kind,
    rewritten,
    run,
)


def stored(graph):
    return sum(x.value.size for x in graph.tensors() if x.value is not None)


def gathers(graph):
    return any(load.lookups for x in graph.tensors() for load in x.op.loads)


def test_whatever_needs_no_input_is_computed():
    w = Weights()
    graph = graph_of(lambda x: x + ops.softmax(w.dense(w(3, 4), 5), 1), (3, 5))
    assert (functions(rewritten(graph, fold_constants)), stored(graph)) == (["add"], 15)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "view",
    [
        ops.transpose,
        lambda w: ops.transpose(ops.slice(w, 1, 1, 6, 2)),
        lambda w: ops.flip(ops.slice(w, 0, 2, 5), 1),
        lambda w: ops.transpose(w.reshape([3, 2, 6]), [1, 0, 2]).reshape([6, 6]).reshape([2, 3, 6]),
    ],
)
def test_views_of_weights_share_their_memory(view, order):
    array = np.asarray(Weights()(6, 6).value, order=order)
    right = view(constant(array))
    graph = graph_of(lambda x: ops.matmul(x, right), (2, right.shape[-2]))
    (product,) = of_kind(rewritten(graph, canonicalize), Matmul)
    assert np.shares_memory(product.op.right.value, array)


def test_a_large_broadcast_is_not_stored():
    w = Weights()
    graph = graph_of(
        lambda x: x * (w(300, 1) + w(300)) + ops.expand(-w(300), [300, 300]), (300, 300)
    )
    assert stored(rewritten(graph, canonicalize)) == 900


def test_an_axis_that_only_repeats_is_stored_once():
    table = constant(np.tile([1, 2, 3], (4, 1)), FLOAT32)
    assert stored(rewritten(graph_of(lambda x: x * table, (4, 3)), canonicalize)) == 3


def test_a_constant_that_another_graph_shares_stays_a_constant():
    table = constant(np.ones((3, 3), np.float32))

    def model(x):
        condition = apply("lt", ops.mean(x, [0, 1]), 0)
        return if_else(condition, lambda: [x * 2 + table], lambda: [x])[0], ops.matmul(x, table)

    (product,) = of_kind(rewritten(graph_of(model, (3, 3)), canonicalize), Matmul)
    assert product.op.right.value is not None


@pytest.mark.parametrize("rows", [1, 4])
def test_a_bad_index_into_equal_rows_is_still_an_error(rows):
    table = constant(np.ones((rows, 3), np.float32))
    graph = graph_of(lambda ids: -ops.gather(table, ids), ((2,), INT64))
    with pytest.raises(InputError, match="index 4"):
        run(rewritten(graph, feeds=[[np.array([0, -1])]]), [np.array([0, 4])])


def test_zeros_of_two_signs_are_not_repeats():
    graph = graph_of(lambda x: x / constant([0.0, -0.0, 0.0], FLOAT32), (3,))
    assert stored(rewritten(graph, canonicalize, tolerance=0)) == 3


def test_a_scalar_and_an_empty_constant():
    rewritten(
        graph_of(lambda x: [-constant(2.0), ops.narrow(Weights()(3, 2), 0, 3, 0)], (1,)),
        canonicalize,
    )


def test_open_sizes_are_not_folded():
    graph = graph_of(lambda x: x + apply("exp", ops.arange(0, LENGTH, 1, FLOAT32)), (LENGTH,))
    rewritten(graph, canonicalize, feeds=[feeds_for(graph, length=n) for n in (0, 3)])


@pytest.mark.parametrize(
    ("positions", "is_gather"),
    [([1, 3, 5], False), ([[5, 4], [2, 1]], False), ([0, 1, 3], True), ([-1, 0, 1], True)],
)
def test_evenly_spaced_positions_make_a_view(positions, is_gather):
    graph = rewritten(graph_of(lambda x: ops.gather(x, constant(positions)), (6, 2)), canonicalize)
    assert gathers(graph) == is_gather


@pytest.mark.parametrize("table", [lambda x: x, lambda x: Weights()(6)])
def test_a_constant_index_out_of_range_is_an_error_at_run_time(table):
    graph = graph_of(lambda x: ops.gather(table(x), constant([2, 4, 6])), (6,))
    canonicalize(graph)
    with pytest.raises(InputError, match="index 6"):
        run(graph, feeds_for(graph))


def test_a_convolution_of_constants_is_folded_though_it_grows():
    weights = Weights()
    graph = graph_of(
        lambda x: x + weights.conv(weights(1, 64, 48, 48), 256, Window(3, before=1, after=1)),
        (1, 256, 48, 48),
    )
    assert not of_kind(rewritten(graph, canonicalize), Conv)
