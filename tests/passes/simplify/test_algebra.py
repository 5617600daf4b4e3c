import itertools

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.ir import dtypes, expr
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT32
from graphkiln.ir.tensor import apply, constant
from graphkiln.passes.simplify.algebra import simplify
from tests.passes.rewriting import functions, graph_of, rewritten, run

EDGES = np.array([0, -0.0, 1, -1, 0.3, 2.5, -7, 255, 3e4, -1e20, 3e38, np.inf, -np.inf, np.nan])


def simplified(formula, dtype=FLOAT32, tolerance=0):
    x = dtypes.convert(EDGES, dtype)
    graph = graph_of(formula, ((len(x), 1), dtype), (x.shape, dtype))
    return functions(rewritten(graph, simplify, feeds=[[x[:, None], x]], tolerance=tolerance))


def denied(x):
    return apply("not", x)


@pytest.mark.parametrize(
    ("formula", "left"),
    [
        (lambda x, y: x * 2 * 4, ["mul"]),
        (lambda x, y: x / 8, ["mul"]),
        (lambda x, y: x / 2 / -4, ["mul"]),
        (lambda x, y: -(-x), []),  # noqa: B002
        (lambda x, y: x + -y, ["sub"]),
        (lambda x, y: -x + y, ["sub"]),
        (lambda x, y: x - -y, ["add"]),
        (lambda x, y: apply("abs", -apply("abs", x)), ["abs"]),
        (lambda x, y: apply("floor", apply("floor", x)), ["floor"]),
        (lambda x, y: ops.clip(ops.relu(x), -1, 6), ["max", "min"]),
        (lambda x, y: ops.clip(x, -np.inf, np.inf), []),
        (lambda x, y: apply("max", x, x), []),
        (lambda x, y: ops.where(denied(apply("lt", x, y)), x, y), ["lt", "where"]),
        (lambda x, y: denied(denied(apply("lt", x, y))), ["lt"]),
        (lambda x, y: ops.where(apply("lt", x, y), constant(False), True), ["lt", "not"]),
        (lambda x, y: apply("eq", apply("lt", x, y).astype(INT32), 0), ["lt", "not"]),
        (lambda x, y: apply("ne", apply("lt", x, y).astype(FLOAT32), 0), ["lt"]),
    ],
)
def test_rules_keep_every_value(formula, left):
    assert simplified(formula) == left


def test_sigmoid():
    assert simplified(lambda x, y: 1 / (1 + apply("exp", -x)), tolerance=1e-7) == ["sigmoid"]


def test_integer_sums_wrap_alike():
    assert simplified(lambda x, y: x + 2**30 + 2**30 + 5, INT32) == ["add"]


@pytest.mark.parametrize(
    ("formula", "left"),
    [
        (lambda x, y: x * 0, ["mul"]),
        (lambda x, y: x - x, ["sub"]),
        (lambda x, y: x / x, ["div"]),
        (lambda x, y: x / 3, ["div"]),
        (lambda x, y: x / 2.0**-140, ["div"]),
        (lambda x, y: x + 12582912 + -12582912, ["add", "add"]),
        (lambda x, y: x * 1e30 * 1e30, ["mul", "mul"]),
        (lambda x, y: x * 1e-30 * 1e-30, ["mul", "mul"]),
        (lambda x, y: apply("eq", x, x), ["eq"]),
        (lambda x, y: denied(apply("lt", x, y)), ["lt", "not"]),
        (lambda x, y: apply("exp", apply("log", x)), ["exp", "log"]),
        (lambda x, y: [z := x * 2, z * 4], ["mul", "mul"]),
    ],
)
def test_unsound_or_useless_rules_are_not_applied(formula, left):
    assert simplified(formula) == left


def test_integer_division_stays():
    assert simplified(lambda x, y: x / 2, INT32) == ["div"]


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_every_pair_of_casts(source):
    x = np.concatenate([dtypes.convert(EDGES, source), dtypes.convert([2**24 + 1, -129], source)])
    pairs = list(itertools.product(dtypes.ALL, repeat=2))
    graph = graph_of(lambda x: [x.astype(a).astype(b) for a, b in pairs], (x.shape, source))
    expected = run(graph, [x])
    simplify(graph)
    for pair, a, b in zip(pairs, run(graph, [x]), expected, strict=True):
        assert np.array_equal(a, b, equal_nan=dtypes.is_float(b.dtype)), pair


def test_a_round_trip_through_a_wider_type_vanishes():
    graph = rewritten(graph_of(lambda x: x.astype(FLOAT32).astype(BOOL), ((4,), BOOL)), simplify)
    assert isinstance(graph.outputs[0].op.body, expr.Load)
