"""Random operators, by shape, type and distribution. The fixed seeds keep the tests repeatable."""

import itertools
import math

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import graphkiln
import graphkiln.onnxruntime
from graphkiln.errors import InputError
from graphkiln.frontends import import_model
from graphkiln.ir import expr
from graphkiln.ir.dtypes import UINT32
from graphkiln.ir.eval.evaluator import evaluate
from graphkiln.ir.verify import verify
from graphkiln.ops.randomness import threefry
from tests.onnx_models import assert_same, make_graph, make_model, node, operator_model, random

ROWS, COLUMNS = 301, 333
FEEDS = {"x": np.full((ROWS, COLUMNS), 0.3, np.float32)}
NOISE = np.ones(2000, np.float32)
LOGITS = np.array([[0, 1, -np.inf, 2, -np.inf], [1000, 1000, 1000, 990, 1001]], np.float32)


def assert_distributed(samples, cumulative):
    """Kolmogorov's test, which a true sample fails less than once in 10,000 times."""
    ordered = np.sort(samples.astype(float), axis=None)
    distance = np.abs(cumulative(ordered) - np.linspace(0, 1, ordered.size)).max()
    assert distance < 2.3 / math.sqrt(ordered.size)


def assert_frequency(events, probability):
    deviation = math.sqrt(probability * (1 - probability) / events.size)
    assert abs(events.mean() - probability) <= 4.5 * deviation


def assert_unrelated(draws):
    for a, b in itertools.combinations(draws, 2):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4.5 / math.sqrt(a.size)


def gaussian(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_its_published_answers(key, counter, expected):
    words = (tuple(expr.const(word, UINT32) for word in pair) for pair in (key, counter))
    assert tuple(word.value for word in threefry(*words)) == expected


@pytest.fixture(scope="module")
def model():
    nodes = [
        node("RandomUniformLike", "x", "first", name="same"),
        node("RandomUniformLike", "x", "second", name="same"),
        node("RandomUniformLike", "x", "seeded", seed=3.0),
        node("RandomUniform", "", "fixed", shape=[ROWS, COLUMNS], low=-2.0, high=6.0),
        node("RandomNormalLike", "x", "normal", mean=1.0, scale=3.0),
        node("Transpose", "normal", "transposed"),
        node("Bernoulli", "x", "coins", dtype=TensorProto.BOOL),
        node("Multinomial", "logits", "classes", sample_size=20_000),
    ]
    inputs = {"x": (np.float32, ("rows", "columns"))}
    return make_model(nodes, inputs, [x.output[0] for x in nodes], {"logits": LOGITS})


@pytest.fixture(scope="module")
def compiled(model):
    return graphkiln.compile(model, threads=2)


def test_distributions(compiled):
    drawn = compiled.run(FEEDS, seed=1)
    for name in ("first", "seeded", "fixed", "normal"):
        assert (drawn[name].shape, drawn[name].dtype) == ((ROWS, COLUMNS), np.float32)
    assert_distributed(drawn["first"], lambda x: x)
    assert_distributed(drawn["seeded"], lambda x: x)
    assert_distributed(drawn["fixed"], lambda x: (x + 2) / 8)
    assert_distributed(drawn["normal"], lambda x: gaussian((x - 1) / 3))
    assert (drawn["coins"].dtype, drawn["classes"].dtype) == (bool, np.int32)
    assert_frequency(drawn["coins"], 0.3)
    for classes, logits in zip(drawn["classes"], LOGITS, strict=True):
        weights = np.exp(logits - logits.max())
        for k, probability in enumerate(weights / weights.sum()):
            assert_frequency(classes == k, probability)


def test_nodes_seeds_and_neighbours_are_unrelated(compiled):
    runs = [compiled.run(FEEDS, seed=seed) for seed in (0, 1, 2**32)]
    draws = [run[name] for run in runs for name in ("first", "second", "fixed", "normal")]
    assert_unrelated([*draws, np.roll(draws[0], 1, 0), np.roll(draws[0], 1, 1)])


def test_runs_draw_afresh_unless_a_seed_is_given(compiled):
    a, b = compiled.run(FEEDS), compiled.run(FEEDS)
    assert [name for name in a if np.array_equal(a[name], b[name])] == []
    np.testing.assert_array_equal(a["normal"].T, a["transposed"])
    assert_same(*(list(compiled.run(FEEDS, seed=5).values()) for _ in range(2)), 0, 0)


def test_a_seed_gives_the_same_on_one_thread_and_in_the_evaluator(model, compiled, tmp_path):
    expected = list(compiled.run(FEEDS, seed=7).values())
    compiled.save(tmp_path / "model.kiln")
    alone = graphkiln.load(tmp_path / "model.kiln", threads=1)
    assert_same(list(alone.run(FEEDS, seed=7).values()), expected, 0, 0)
    graph = import_model(model).graph
    verify(graph)
    assert_same(evaluate(graph, [FEEDS["x"]], seed=7), expected)


def seeded_noise():
    return make_model([node("RandomUniformLike", "x", "y", seed=3.0)], {"x": NOISE}, ["y"])


def test_a_nodes_own_seed_gives_a_sequence_that_each_load_repeats(tmp_path):
    graphkiln.compile(source := seeded_noise()).save(tmp_path / "m.kiln")
    for start in (
        lambda: onnxruntime.InferenceSession(source.SerializeToString()),
        lambda: graphkiln.onnxruntime.InferenceSession(source.SerializeToString()),
    ):
        first, again = (
            [x.run(None, {"x": NOISE})[0] for _ in range(3)] for x in (start(), start())
        )
        assert_unrelated(first)
        assert_same(again, first, 0, 0)

    model, graph = graphkiln.load(tmp_path / "m.kiln"), import_model(source).graph
    for number, drawn in enumerate(first):
        # A run with a seed is the run of that number, and does not count.
        assert_same([model.run({"x": NOISE}, seed=2)["y"], model(NOISE)], [first[2], drawn], 0, 0)
        assert_same(evaluate(graph, [NOISE], seed=number), [drawn], 0, 0)


def test_large_integer_seeds_stay_apart():
    nodes = [node("Dropout", "x,half,on", f"y{k}", seed=2**60 + k) for k in range(2)]
    constants = {"half": np.float32(0.5), "on": np.array(True)}
    source = make_model(nodes, {"x": NOISE}, ["y0", "y1"], constants)
    assert_unrelated(evaluate(import_model(source).graph, [NOISE]))


def test_nested_loops_draw_afresh_in_each_iteration():
    def loop(nodes, result, output):
        inputs = {f"{output}_i": np.array(0), f"{output}_on": np.array(True)}
        nodes = [*nodes, node("Identity", f"{output}_on", f"{output}_go")]
        body = make_graph(nodes, inputs, [f"{output}_go", result])
        return node("Loop", "trips,", output, body=body)

    draws = [
        node("RandomUniform", "", "free", shape=[1, 2000]),
        node("RandomUniform", "", "seeded", shape=[1, 2000], seed=1.0),
        node("Concat", "free,seeded", "both", axis=0),
    ]
    nested = loop([loop(draws, "both", "inner")], "inner", "y")
    compiled = graphkiln.compile(make_model([nested], {"trips": np.array(3)}, ["y"]))
    a, b = (compiled.run({"trips": 3}, seed=seed)["y"] for seed in (0, 1))
    assert_unrelated([*a.reshape(18, -1), *b.reshape(18, -1)])


def test_dropout_whose_mode_and_ratio_are_inputs():
    x = random(ROWS, COLUMNS)
    model, _ = operator_model("Dropout", x, np.float32(0), np.array(True), outputs=2)
    compiled = graphkiln.compile(model)

    def run(ratio, training):
        return list(compiled.run({"x0": x, "x1": ratio, "x2": training}, seed=0).values())

    y, mask = run(0.75, True)
    assert_frequency(mask, 0.25)
    assert_same([y], [x * mask * 4])
    for ratio in (1.0, -0.1, math.nan):
        with pytest.raises(InputError, match=r"less than 1.*Dropout"):
            run(ratio, True)
    for ratio, training in ((0.75, False), (0.0, True)):
        assert_same(run(ratio, training), [x, np.ones(x.shape, bool)], 0, 0)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types(dtype):
    nodes = [
        node("RandomUniformLike", "x", "uniform"),
        node("RandomNormalLike", "x", "normal"),
        node("Bernoulli", "x", "coins"),
    ]
    x = np.full(20_000, 0.25, dtype)
    model = make_model(nodes, {"x": x}, ["uniform", "normal", "coins"], opset=22)
    drawn = graphkiln.compile(model).run({"x": x}, seed=0)
    assert {y.dtype for y in drawn.values()} == {x.dtype}
    assert drawn["uniform"].max() < 1
    assert_distributed(drawn["uniform"], lambda x: x)
    assert_distributed(drawn["normal"], gaussian)
    assert_frequency(drawn["coins"] == 1, 0.25)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (node("RandomNormal", "", "y", shape=[2], dtype=TensorProto.INT32), "a float type"),
        (node("RandomUniform", "", "y", shape=[-2]), "-2"),
        (node("Multinomial", "x", "y", dtype=TensorProto.FLOAT), "int32 or int64"),
        (node("Multinomial", "x", "y"), "a class to draw"),
    ],
)
def test_refusals(bad, message):
    with pytest.raises(InputError, match=message):
        import_model(make_model([bad], {"x": random(2, 0)}, ["y"]))
