"""Whole Keras networks, in each form that they are saved in."""

import functools

import numpy as np
import pytest

import graphkiln
from benchmarks.keras_networks import NETWORKS, network, sample, save
from benchmarks.race import relative_error
from benchmarks.results import Setup
from benchmarks.tensorflow_models import race

pytestmark = pytest.mark.full


@functools.lru_cache(maxsize=1)
def prepared(name):
    model = network(name)
    expected, other = np.asarray(model(sample(model, 2)))
    assert relative_error([other], [expected]) > 0.01, "the output must depend on the input"
    return model, expected[None]


@pytest.mark.parametrize("file", ["frozen.pb", "saved", "model.keras"])
@pytest.mark.parametrize("name", NETWORKS)
def test_agrees_with_tensorflow(name, file, tmp_path):
    model, expected = prepared(name)
    x, path = sample(model, 2)[:1], save(model, tmp_path / file)
    with graphkiln.compile(path, shapes={"x": x.shape}) as compiled:
        assert relative_error([compiled(x)], [expected]) < 1e-4


def test_the_benchmark_races_and_checks_each_engine():
    result = race("LSTM", Setup(("variables+xla",), 1, 1, 2, 0.01, False, False, {}))
    assert list(result.engines) == ["graphkiln", "variables+xla"]
    assert all(x.error < 1e-4 and x.seconds > 0 for x in result.engines.values())
