import pytest

from graphkiln import ops
from graphkiln.decisions import Decisions
from graphkiln.ir import scope
from graphkiln.ir.primitives import Conv, Matmul
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import apply
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.linear.merge_siblings import merge_siblings
from tests.passes.rewriting import (
    BATCH,
    Always,
    Weights,
    credited,
    everything,
    functions,
    graph_of,
    of_kind,
    rewritten,
)


def branches(x, *activations):
    """Each branch ends in a matmul with an input, which reads a view as well as anything."""
    w, results = Weights(), []
    for k, activation in enumerate(activations):
        with scope.origin(f"branch{k}"):
            hidden = activation(w.dense(x, 3 + k, bias=k != 1))
        results.append(ops.matmul(ops.transpose(hidden), x))
    return results


def projections(graph):
    return sorted(x.shape[-1] for x in of_kind(graph, Matmul) if x.op.right.value is not None)


def plain(x):
    return x


def test_biases_merge_into_one_addition():
    graph = rewritten(graph_of(lambda x: branches(x, plain, plain, plain), (BATCH, 6)))
    assert (projections(graph), functions(graph)) == ([12], ["add"])
    assert credited(graph) == {"branch0", "branch1", "branch2"}


def test_siblings_merge_by_activation():
    def clip(x):
        return ops.clip(x, 0, 6)

    graph = rewritten(graph_of(lambda x: branches(x, clip, ops.gelu, clip), (BATCH, 6)))
    assert projections(graph) == [4, 8]
    assert functions(graph) == ["add", "gelu", "max", "min"]


def test_a_decision_keeps_them_apart():
    graph = graph_of(lambda x: branches(x, plain, plain), (BATCH, 6))
    assert projections(rewritten(graph, *everything(Always("separate")))) == [3, 4]


def test_the_question_does_not_depend_on_names():
    asked = []
    for name in ("rows", "batch"):
        decisions = Decisions()
        merge_siblings(graph_of(lambda x: branches(x, plain, plain), (Symbol(name), 6)), decisions)
        asked.append(list(decisions.asked))
    assert asked[0] == asked[1] != []


@pytest.mark.parametrize(("advisers", "widths"), [((), [4, 4]), ((Always("merged"),), [8])])
def test_by_default_an_epilogue_is_not_given_up(advisers, widths):
    w = Weights()
    graph = graph_of(lambda x: [w.dense(x, 4) + x, w.dense(x, 4) * x], (3, 4))
    assert projections(rewritten(graph, *everything(*advisers))) == widths


def test_other_operands_and_open_weights_stay_apart():
    w = Weights()
    graph = graph_of(
        lambda x, y: [w.dense(x, 4), w.dense(apply("exp", x), 4), ops.matmul(x, y)], (3, 4), (4, 4)
    )
    assert len(of_kind(rewritten(graph, *everything(Always("merged"))), Matmul)) == 3


@pytest.mark.parametrize(
    ("second", "groups", "count"),
    [
        (Window(3, 1, 1, 1, 1), 1, 1),
        (Window(3, 1, 1, 1, 1), 2, 2),
        (Window(3, 1, 1, 2, 0), 1, 2),
        (Window(3, 1, 1, 1, 0), 1, 2),
        (Window(3, 1, 2, 1, 3), 1, 2),
        (Window(1), 1, 2),
    ],
)
def test_convolutions_merge_where_their_geometry_is_equal(second, groups, count):
    def model(x):
        w = Weights()
        return [ops.relu(w.conv(x, 4, each, groups)) for each in (Window(3, 1, 1, 1, 1), second)]

    graph = rewritten(graph_of(model, (BATCH, 4, 5, 6)), *everything(Always("merged")))
    assert len(of_kind(graph, Conv)) == count
