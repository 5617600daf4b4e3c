from dataclasses import replace

import numpy as np
import onnx
import pytest

from benchmarks.race import EngineError, race, relative_error
from benchmarks.results import Setup
from benchmarks.suite import Case, Workload
from tests.cli import models

SETUP = Setup(
    ("graphkiln", "onnxruntime"),
    threads=1,
    batch=2,
    rounds=3,
    round_seconds=0,
    open_axes=False,
    warm_cache=True,
    options={},
)


@pytest.fixture
def workload(tmp_path):
    onnx.save(models.encoder(), tmp_path / "model.onnx")
    feeds = models.feeds()
    shapes = {name: array.shape for name, array in feeds.items()}
    return Workload(Case("encoder", "", models.feeds), tmp_path / "model.onnx", shapes, feeds)


@pytest.mark.parametrize("engines", [("onnxruntime",), ("graphkiln",), ("baseline",)])
def test_an_engine_is_timed_and_checked(workload, engines):
    result = race(workload, replace(SETUP, engines=engines))
    [measurement] = result.engines.values()
    assert len(measurement.round_seconds) == 3
    assert 0 < measurement.seconds < measurement.first_result_seconds
    assert measurement.peak_resident_bytes > 1e7
    assert measurement.error < 1e-5
    assert (result.compile_seconds is not None) == ("graphkiln" in engines)


def test_an_engine_that_fails_is_named(workload):
    workload.path.write_text("not a model")
    with pytest.raises(EngineError, match=r"onnxruntime cannot run the model: .*INVALID_PROTOBUF"):
        race(workload, replace(SETUP, engines=("onnxruntime",)))


def test_a_rounded_model_is_measured_from_its_original(workload, tmp_path):
    model = onnx.load(workload.path)
    for tensor in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == np.float32:
            rounded = array.astype(np.float16).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    onnx.save(model, path := tmp_path / "rounded.onnx")
    rounded = replace(workload, path=path, original=workload.path)
    result = race(rounded, replace(SETUP, engines=("graphkiln",)))
    assert result.engines["float32"].error < 1e-5 < result.quantized_error
    assert result.engines["graphkiln"].error == pytest.approx(result.quantized_error, rel=0.05)


def test_a_nan_or_a_wrong_shape_is_never_close():
    expected = [np.array([3.0, 4.0])]
    assert relative_error([np.array([3.0, 4.5])], expected) == pytest.approx(0.1)
    assert relative_error([np.array([3.0, np.nan])], expected) == np.inf
    assert relative_error([np.array([[3.0, 4.0]])], expected) == np.inf
