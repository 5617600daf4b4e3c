import numpy as np
import pytest

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope
from graphkiln.ir.control import if_else
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64
from graphkiln.ir.eval.evaluator import evaluate
from graphkiln.ir.primitives import Map
from graphkiln.ir.printer import format_graph
from graphkiln.ir.rewrite import copy_graph, element, replace_loads, substitute
from graphkiln.ir.sizes import Index, Symbol
from graphkiln.ir.tensor import constant, tabulate
from graphkiln.ir.verify import verify

N = Symbol("n")


def random_step(x, y, rng):
    """A square map over two others, and the same in NumPy."""
    (a, left), (b, right), n = x, y, x[0].shape[0]
    count = len(left)

    def shifted(i, j):
        return expr.guarded([j - 1], a[i, j - 1], b[j, i])

    def summed(term):
        return build.reduce("add", (n, n), (n,), lambda at, k: term(*at, *k))

    steps = [
        (tabulate((n, n), lambda i, j: a[j, i] - b[i, n - 1 - j]), left.T - right[:, ::-1]),
        (
            tabulate((n, n), lambda i, j: a[(i + 1) % n, j // 2]),
            np.roll(left, -1, 0)[:, np.arange(count) // 2],
        ),
        (tabulate((n, n), shifted), np.hstack([right.T[:, :1], left[:, :-1]])),
        (summed(lambda i, j, k: a[i, k] * b[k, j]), left @ right),
        (summed(lambda i, j, k: a[k, i] * a[j, k]), left.T @ left.T),
        (
            tabulate((n, n), lambda i, j: a[build.clamped_index(b[i, j], n), j]),
            np.take_along_axis(left, right.clip(0, count - 1), 0),
        ),
    ]
    return steps[rng.integers(len(steps))]


@pytest.mark.parametrize("seed", range(80))
def test_inlining_every_map_keeps_the_value(seed):
    rng = np.random.default_rng(seed)
    feed = rng.integers(-3, 4, (3, 3))
    with scope.building() as graph:
        made = [(build.graph_input("x", [N if seed % 2 else 3] * 2, INT64), feed)]
        for _ in range(3):
            made.append(random_step(made[-1], made[rng.integers(len(made))], rng))
    graph.outputs = [made[-1][0]]

    def inline(load):
        return element(load.tensor, load.indices) if isinstance(load.tensor.op, Map) else load

    for tensor, _ in made[1:]:
        tensor.op = Map(replace_loads(tensor.op.body, inline))
    verify(graph)
    assert len(graph.tensors()) == 2
    np.testing.assert_array_equal(evaluate(graph, [feed])[0], made[-1][1])


def test_substitution_is_simultaneous():
    x = constant(np.arange(9.0).reshape(3, 3))
    i, j = x.indices
    assert substitute(x[i, j] - x[j, i], {i: j, j: i}) is x[j, i] - x[i, j]


def test_substitution_folds_what_becomes_known():
    x, i = constant([1.0, 2.0, 4.0]), Index(0, 4)
    body = expr.guarded([i - 1], x[i - 1] * 3, 7)
    assert [substitute(body, {i: k}).value for k in range(4)] == [7, 3, 6, 12]


def graph_with_everything():
    with scope.building() as graph, scope.origin("node"):
        x = build.graph_input("x", [N, 2], FLOAT32)
        flag = build.graph_input("flag", [], BOOL)
        scope.require_at_most(N, 4, "at most 4, not ", N)
        (count,) = build.bind_sizes(flag.astype(INT64) + 1)
        product = build.matmul(x, constant(np.eye(2, dtype=np.float32) * 2))
        (chosen,) = if_else(flag, lambda: [build.concat([product, x], 0)], lambda: [-x])
        graph.outputs = [chosen, tabulate([count, N], lambda i, j: x[j, i])]
    return graph


def test_a_copy_prints_alike_and_shares_no_tensor():
    graph = graph_with_everything()
    copy = copy_graph(graph)
    assert format_graph(copy) == format_graph(graph)
    originals = {x for inner in graph.nested() for x in inner.tensors()}
    assert originals.isdisjoint(x for inner in copy.nested() for x in inner.tensors())


@pytest.mark.parametrize("length", [0, 1, 3])
@pytest.mark.parametrize("flag", [False, True])
def test_a_copy_for_one_size_gives_the_same_values(length, flag):
    graph = graph_with_everything()
    copy = copy_graph(graph, {N: length})
    verify(copy)
    feeds = [np.arange(2 * length, dtype=np.float32).reshape(length, 2), np.array(flag)]
    for a, b in zip(evaluate(copy, feeds), evaluate(graph, feeds), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_a_copy_for_a_refused_size_still_refuses():
    copy = copy_graph(graph_with_everything(), {N: 5})
    with pytest.raises(InputError, match="at most 4, not 5"):
        evaluate(copy, [np.zeros((5, 2), np.float32), np.array(True)])
