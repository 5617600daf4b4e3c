"""Assertions that no output depends on, and indices that may not be negative, on each back end."""

import numpy as np
import pytest

from graphkiln import InputError, compiler, ops
from graphkiln.frontends.common.interface import ImportedModel
from graphkiln.ir import build, control, scope
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import apply, constant
from graphkiln.ops.indexing import subscripts
from graphkiln.options import parse, resolve
from graphkiln.runtime import Model
from tests.cuda.standin import gpu  # noqa: F401


@pytest.fixture(params=["cpu", "cuda"])
def compiled(request):
    """Compiles a function of one int64 vector, and gives a function of its elements."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    options = resolve("compile", parse(None, {"target": "cuda"} if request.param == "cuda" else {}))

    def compile_(function):
        with scope.building() as graph, scope.origin("here"):
            graph.outputs = [function(build.graph_input("x", [Symbol("n")], INT64))]
        imported = ImportedModel(graph, ("x",), ("y",), {}, (INT64,), (INT64,))
        advice = dict.fromkeys(compiler.chosen_targets(options), ())
        model = Model(compiler.build(imported, {"n": [2]}, options, advice)[0])
        return lambda *x: model.run({"x": np.array(x)})["y"].tolist()

    return compile_


def test_assertions_in_branches_and_loops_whose_results_nothing_reads(compiled):
    def forbid():
        ops.assert_all(constant(False), 'not "7" {0} %s')
        return []

    def function(x):
        def step(k, _):
            control.if_else(apply("eq", ops.gather(x, k), 7), forbid, list)
            return constant(True), [], []

        ops.assert_all(apply("lt", x, 100), "too large")
        ops.assert_all(apply("ne", ops.size_scalar(x.size), 3), "a length of ", x.size)
        control.loop(ops.size_scalar(x.size), constant(True), [], step)
        return x + 1

    run = compiled(function)
    failures = {(1, 7): r'not "7" \{0\} %s', (7,): "not", (0, 100): "too large"}
    for values, message in (failures | {(1, 1, 1): r"'x' has shape \(3,\).*length of 3"}).items():
        with pytest.raises(InputError, match=f"{message}.*node 'here'"):
            run(*values)
        assert run(1, 2) == [2, 3]


TABLE = np.array([10, 20, 30])


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x, **k: ops.gather(t, x, **k),
        lambda t, x, **k: ops.gather_elements(t, x, **k),
        lambda t, x, **k: ops.gather_nd(t, ops.unsqueeze(x, [1]), **k),
        lambda t, x, **k: subscripts.take(t, [x], **k),
        lambda t, x, **k: ops.scatter_elements(t, x, x * 0, **k),
        lambda t, x, **k: ops.scatter_nd(t, ops.unsqueeze(x, [1]), x * 0, **k),
        lambda t, x, **k: subscripts.put(t, [x], x * 0, **k),
    ],
    ids=["gather", "elements", "nd", "take", "scatter", "scatter_nd", "put"],
)
def test_a_negative_index_is_out_of_range_unless_it_counts_from_the_end(compiled, function):
    run = compiled(lambda x: function(constant(TABLE), x, from_end=False))
    assert run(2, 0) in ([30, 10], [0, 20, 0])
    for index in (-1, -3, 3):
        with pytest.raises(
            InputError, match=f"index {index} is out of range for an axis of size 3"
        ):
            run(0, index)
