"""Special values, tails and seeds."""

import math

import numpy as np

import graphkiln
from graphkiln.frontends import import_model
from tests.frontends.tensorflow.graphs import build, compare, normal, tf


def test_special_values(tmp_path):
    def graph(x, rows):
        powers = [x**p for p in (0.5, -0.5, -0.75)]
        return {
            "powers": [*powers, *(1 / y for y in powers), tf.math.rsqrt(x)],
            "positions": [f(rows, axis) for f in (tf.argmax, tf.argmin) for axis in (0, 1)],
        }

    nan, inf = math.nan, math.inf
    rows = np.float32([[nan, 1, 2], [1, nan, 2], [2, 1, nan], [nan] * 3, [-inf, nan, -inf]])
    compare(tmp_path, graph, {"x": np.float32([-inf, -0.0, 0, 4, -4, inf, nan]), "rows": rows})


def test_a_reshape_of_nothing(tmp_path):
    compare(tmp_path, lambda x: {"y": tf.reshape(x, [0, 2, -1])}, {"x": normal(0, 6, 4)})


def test_the_tail_of_erfc():
    x = np.linspace(-4, 9, 131, dtype=np.float32)
    for function, formula in [
        (tf.math.erfc, math.erfc),
        (lambda x: x * tf.math.erfc(x), lambda x: x * math.erfc(x)),
    ]:
        found = graphkiln.compile(tf.function(function), (x,))(x)
        np.testing.assert_allclose(found, list(map(formula, x.tolist())), rtol=3e-7)


def test_a_gelu_needs_no_erfc():
    graph = import_model(tf.function(tf.nn.gelu), (normal(3),)).graph
    assert "gelu" in {getattr(x.op.body, "name", "") for x in graph.tensors()[1:]}


def test_a_seeded_node_draws_anew_and_repeats_after_each_load(tmp_path):
    def graph(x):
        draws = [
            tf.random.uniform([64], seed=1),
            tf.random.normal([64], seed=2),
            tf.random.uniform([64], 0, 9, tf.int32, seed=3),
            tf.random.categorical(x, 64, seed=4),
        ]
        return {"seeded": draws, "unseeded": tf.random.uniform([64])}

    feeds = {"x": normal(1, 5)}
    built = build(graph, feeds)
    graphkiln.compile(built.graph, outputs=list(built.outputs)).save(tmp_path / "m.kiln")
    models = [graphkiln.load(tmp_path / "m.kiln") for _ in range(2)]
    first, second, first_again, second_again = (x.run(feeds) for x in models for _ in range(2))
    for name in built.outputs:
        assert not np.array_equal(first[name], second[name])
        repeats = [
            np.array_equal(a[name], b[name])
            for a, b in [(first, first_again), (second, second_again)]
        ]
        assert repeats == ["unseeded" not in name] * 2
