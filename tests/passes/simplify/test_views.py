import numpy as np
import pytest

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.ir import scope
from graphkiln.ir.access import viewed
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.primitives import Concat, Matmul
from graphkiln.passes.simplify.views import compose_views
from tests.passes.rewriting import BATCH, LENGTH, credited, graph_of, of_kind, rewritten, run


@pytest.mark.parametrize("seed", range(30))
def test_a_chain_of_views_becomes_one_load(seed):
    rng = np.random.default_rng(seed)

    def model(x):
        for _ in range(4):
            x = ops.transpose(x, rng.permutation(x.rank).tolist())
            x = ops.flip(x, 0) if rng.random() < 0.3 else x
            x = x.reshape(rng.permutation(np.array([BATCH, 2, 3, 4], object)).tolist())
        return -x

    graph = rewritten(graph_of(model, (BATCH, 6, 4)), compose_views, tolerance=0)
    assert len(graph.tensors()) <= 3


def test_views_that_cancel_leave_the_operand_itself():
    def model(x):
        split = ops.transpose(x.reshape([BATCH, LENGTH, 2, 3]), [2, 0, 1, 3])
        return ops.matmul(
            ops.transpose(split, [1, 2, 0, 3]).reshape(x.shape), ops.transpose(x, [0, 2, 1])
        )

    graph = rewritten(graph_of(model, (BATCH, LENGTH, 6)), compose_views)
    assert of_kind(graph, Matmul)[0].op.left is graph.inputs[0]


def test_a_slice_within_one_piece_reads_that_piece():
    def model(x, y):
        joined = ops.concat([x, y, x], 0)
        return ops.narrow(joined, 0, LENGTH + 1, 2), ops.narrow(joined, 0, LENGTH + 2, 2)

    graph = rewritten(graph_of(model, (LENGTH,), (3,)), compose_views)
    inside, across = (viewed(x).tensor for x in graph.outputs)
    assert inside is graph.inputs[1]
    assert isinstance(across.op, Concat)


def test_private_concats_along_one_axis_flatten():
    def model(x):
        return ops.concat([ops.concat([x, -x], 0), ops.concat([ops.narrow(x, 1, 0, 1)] * 2, 1)], 0)

    graph = rewritten(graph_of(model, (2, 2)), compose_views)
    assert [len(x.op.pieces) for x in of_kind(graph, Concat)] == [2, 3]


def test_a_bad_index_into_a_broadcast_is_still_an_error():
    graph = graph_of(lambda x, i: ops.gather(ops.expand(x, [4]), i), (1,), ((2,), INT64))
    with pytest.raises(InputError, match="index 9"):
        run(rewritten(graph), [np.ones(1, np.float32), np.array([0, 9])])


def test_the_reader_takes_the_names_of_its_views():
    def model(x):
        with scope.origin("turn"):
            x = ops.transpose(x)
        with scope.origin("negate"):
            return -x

    assert credited(rewritten(graph_of(model, (2, 3)), compose_views)) == {"turn", "negate"}
