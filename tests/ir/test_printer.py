import textwrap

import numpy as np

from graphkiln.ir import build, expr, scope
from graphkiln.ir.control import if_else
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64
from graphkiln.ir.printer import format_graph
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import constant, tabulate

N = Symbol("n")


def test_a_graph_reads_as_formulas():
    with scope.building() as graph:
        x = build.graph_input("x", [N, 2], FLOAT32)
        ids = build.graph_input("ids", [3], INT64)
        scope.require_at_most(N, 8, "too long")
        weights = constant(np.eye(2, dtype=np.float32))
        with scope.origin("two\nlines"):
            y = build.matmul(x, weights)
        total = build.reduce("add", [N], [2], lambda at, k: y[at[0], k[0]])
        picked = tabulate(
            [4], lambda i: expr.guarded([i - 1], total[build.checked_index(ids[i - 1], N)], 0.5)
        )
        graph.outputs, graph.notes[total] = [picked], "it is read at random"
    assert format_graph(graph) == textwrap.dedent("""\
        %0: f32[n, 2] = input(name='x')
        %1: i64[3] = input(name='ids')
        %2: f32[2, 2] = constant [[1.0, 0.0], [0.0, 1.0]]
        %3: f32[n, 2] = matmul(left=%0, right=%2)  # 'two\\nlines'
        %4: f32[n] = fold_add(r0 < 2: %3[i0, r0])  # stored: it is read at random
        %5: f32[4] = (%4[check(%1[i0 - 1])] if i0 - 1 >= 0 else 0.5)
        check n <= 8
        return %5
        """)


def branching():
    with scope.building() as graph:
        x, flag = build.graph_input("x", [2], FLOAT32), build.graph_input("flag", [], BOOL)
        graph.outputs = if_else(flag, lambda: [build.concat([x, x], 0)], lambda: [-x])
    return graph


def test_the_text_does_not_depend_on_what_was_built_before():
    text = format_graph(branching())
    assert text == format_graph(branching())
    assert text.count("{\n    %") == 2
    assert "size $0 = " in text


def test_a_shared_value_is_written_once():
    def squared_often(i):
        value = x[i]
        for _ in range(40):
            value = value * value
        return value

    with scope.building() as graph:
        x = build.graph_input("x", [2], FLOAT32)
        graph.outputs = [tabulate([2], squared_often)]
    assert format_graph(graph).count("*") == 40
