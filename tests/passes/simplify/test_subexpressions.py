import numpy as np

from graphkiln import ops
from graphkiln.ir import scope
from graphkiln.ir.primitives import Constant, Matmul
from graphkiln.ir.tensor import apply, constant
from graphkiln.passes.simplify.subexpressions import merge_common
from tests.passes.rewriting import BATCH, Weights, credited, graph_of, of_kind, rewritten


def test_equal_chains_over_equal_weights_merge_and_keep_both_names():
    def chain(x, name):
        with scope.origin(name):
            return ops.mean(apply("exp", Weights().dense(x, 4)), [1])

    graph = rewritten(graph_of(lambda x: [chain(x, "a"), chain(x, "b")], (BATCH, 3)), merge_common)
    assert graph.outputs[0] is graph.outputs[1]
    assert (len(of_kind(graph, Matmul)), credited(graph)) == (1, {"a", "b"})


def test_constants_that_differ_in_one_place_stay_apart():
    first = np.ones(1000, np.float32)
    second = np.where(np.arange(1000) == 501, 2, first)
    graph = graph_of(lambda x: [x * constant(first), x * constant(second)], (1000,))
    assert len(of_kind(rewritten(graph, merge_common), Constant)) == 2


def test_inputs_of_one_shape_stay_apart():
    graph = rewritten(graph_of(lambda x, y: [-x, -y], (3,), (3,)), merge_common)
    assert len(graph.tensors()) == 4


def test_equal_tensors_that_each_bind_a_size():
    rewritten(graph_of(lambda x: [ops.nonzero(ops.relu(x)) for _ in range(2)], (7,)), merge_common)
