import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto

import graphkiln
from tests.onnx_models import assert_same, make_graph, make_model, node, random

F16 = np.float16
X = np.array([[200, 200], [1, 1]], F16)
each_build = pytest.mark.parametrize("optimize", [False, True])


def run(nodes, x, constants=None, outputs=("y",), shape=None, **options):
    inputs = {"x": (x.dtype, shape or x.shape)}
    return graphkiln.compile(make_model(nodes, inputs, list(outputs), constants), **options)(x)


@each_build
def test_a_sum_of_squares_does_not_overflow(optimize):
    nodes = [node("Mul", "x,x", "s"), node("ReduceSum", "s", "t"), node("Sqrt", "t", "y")]
    assert run(nodes, X[0], optimize=optimize) == F16(282.8)


@each_build
def test_scores_do_not_overflow(optimize):
    nodes = [
        node("Transpose", "x", "t"),
        node("MatMul", "x,t", "p"),
        node("Div", "p,eight", "s"),
        node("Softmax", "s", "y"),
    ]
    assert_same([run(nodes, X, {"eight": F16(8)}, optimize=optimize)[0]], [F16([1, 0])])


@each_build
def test_an_output_is_rounded_but_not_for_its_readers(optimize):
    nodes = [node("MatMul", "x,x", "p"), node("Add", "p,p", "d"), node("Sqrt", "d", "y")]
    doubled, root = run(nodes, X, outputs=["d", "y"], optimize=optimize)
    assert_same([doubled, root], [F16([[np.inf] * 2, [402] * 2]), F16([[283.5] * 2, [20.05] * 2])])


@each_build
@pytest.mark.parametrize("source", [F16, np.float32])
def test_a_cast_rounds(optimize, source):
    nodes = [
        node("Mul", "x,x", "s"),
        node("Cast", "s", "h", to=TensorProto.FLOAT16),
        node("Cast", "h", "y", to=TensorProto.FLOAT),
    ]
    found = run(nodes, np.array([300, 47], source), optimize=optimize)
    np.testing.assert_array_equal(found, [np.inf, 2208])


def test_a_count_does_not_overflow():
    x = np.full(100_000, 3, F16)
    assert run([node("ReduceMean", "x", "y")], x, shape=["n"]) == 3


@each_build
@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ([node("Concat", "s,x", "m", axis=0)], lambda s: np.concatenate([s, np.sqrt(s)])),
        ([node("CumSum", "s,zero", "m")], np.cumsum),
        ([node("TopK", "s,two", "m,_")], lambda s: np.sort(s)[:-3:-1]),
        ([node("Gather", "s,twice", "m")], lambda s: s[[1, 1]]),
        ([node("Pad", "s,twice", "m")], lambda s: np.pad(s, 1)),
        (
            [
                node("Gather", "s,twice", "u"),
                node("ScatterElements", "x,twice,u", "m", reduction="add"),
            ],
            lambda s: np.sqrt(s) + s * [0, 2, 0],
        ),
    ],
    ids=["concat", "scan", "sort", "gather", "pad", "scatter"],
)
def test_large_values_pass_through_each_primitive(optimize, middle, expected):
    x = np.array([300, 500, 400], F16)
    nodes = [node("Mul", "x,x", "s"), *middle, node("Sqrt", "m", "y")]
    found = run(nodes, x, {"zero": 0, "two": [2], "twice": [1, 1]}, optimize=optimize)
    assert_same([found], [np.sqrt(expected(x.astype(float) ** 2)).astype(F16)], rtol=1e-3)


@pytest.mark.parametrize("first", [300, -300])
def test_large_values_pass_into_and_out_of_branches(first):
    then = make_graph([node("Concat", "s,s", "a", axis=0)], {}, {"a": (F16, None)})
    otherwise = make_graph([node("Abs", "x", "b")], {}, {"b": (F16, None)})
    nodes = [
        node("Mul", "x,x", "s"),
        node("Greater", "x,nought", "c"),
        node("If", "c", "m", then_branch=then, else_branch=otherwise),
        node("Sqrt", "m", "y"),
    ]
    found = run(nodes, np.array([first], F16), {"nought": F16(0)})
    assert_same([found], [F16([300, 300] if first > 0 else [300**0.5])])


def test_a_loop_carries_and_collects_large_values():
    body = make_graph(
        [
            node("Add", "total,s", "next"),
            node("Identity", "next", "seen"),
            node("Identity", "go", "on"),
        ],
        {"i": (np.int64, ()), "go": (bool, ()), "total": (F16, (1,))},
        ["on", "next", "seen"],
    )
    nodes = [
        node("Mul", "x,x", "s"),
        node("Loop", "three,,x", "last,all", body=body),
        node("Sqrt", "last", "y"),
        node("Sqrt", "all", "z"),
    ]
    found = run(nodes, np.array([300], F16), {"three": 3}, outputs=["y", "z"])
    steps = np.sqrt(300 + 90_000 * np.arange(1, 4)).astype(F16)[:, None]
    assert_same(found, [steps[-1], steps])


def test_bfloat16_keeps_its_small_terms():
    nodes = [node("Add", "x,big", "a"), node("Transpose", "a", "t"), node("Sub", "t,big", "y")]
    x = random(4, 4, dtype=bfloat16)
    found = run(nodes, x, {"big": np.array(512, bfloat16)}, optimize=False)
    assert_same([found], [x.T], rtol=0.01, atol=1e-4)


def test_what_only_moves_stays_in_16_bits():
    table = random(1000, 64, dtype=F16)
    nodes = [node("Gather", "table,x", "rows"), node("Concat", "rows,rows", "y", axis=0)]
    source = make_model(nodes, {"x": (np.int64, (500,))}, ["y"], {"table": table})
    summary = graphkiln.compile(source).summary()
    assert summary["weight_bytes"] == table.nbytes
    assert summary["arena_bytes"] <= 500 * 64 * 2 + 1024


@each_build
@pytest.mark.parametrize(
    "test",
    [node("IsInf", "s", "over"), node("GreaterOrEqual", "s,inf", "over")],
    ids=["isinf", "ge"],
)
def test_a_guard_sees_the_overflow_that_an_output_would_have(optimize, test):
    nodes = [node("Mul", "x,x", "s"), test, node("Where", "over,x,s", "y")]
    found = run(nodes, F16([300, 4]), {"inf": F16(np.inf)}, optimize=optimize)
    np.testing.assert_array_equal(found, [300, 16])
