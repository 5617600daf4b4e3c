import unittest

import numpy as np
import onnx.backend.test
import pytest

import graphkiln
from graphkiln import backend
from tests.cli import models
from tests.onnx_models import assert_same, make_model, node, operator_model, random

# Plain, with run-time axes, with a value that must be known, with control flow, in a storage type.
STANDARD_CASES = (
    "gemm_all_attributes",
    "reduce_sum_keepdims_random",
    "training_dropout_zero_ratio",
    "if",
    "cast_FLOAT_to_FLOAT8E4M3FN",
    "cast_INT4_to_FLOAT",
)


@pytest.mark.filterwarnings("ignore")
def test_the_standard_runner_drives_it():
    runner = onnx.backend.test.BackendTest(backend, __name__)
    cases = runner.test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(cases(f"test_{name}_cpu") for name in STANDARD_CASES).run(result)
    assert (result.errors, result.failures, result.skipped) == ([], [], [])
    assert result.testsRun == len(STANDARD_CASES)


def test_inputs_and_outputs_go_by_position_or_by_name():
    feeds = models.feeds()
    prepared = backend.prepare(models.encoder(), "CPU", threads=1, rtol=1e-3)
    for inputs in (feeds, list(feeds.values()), tuple(feeds.values())):
        outputs = prepared.run(inputs)
        assert outputs[0] is outputs["scores"] is outputs.scores
        models.assert_right(*outputs, **feeds)
    with pytest.raises(graphkiln.InputError, match="takes 2 input"):
        prepared.run(feeds["ids"])
    with pytest.raises(graphkiln.OptionError, match="Give it to `prepare`"):
        prepared.run(feeds, threads=2)


def test_run_model_takes_a_bare_input_and_skips_initializers():
    x, w = random(2, 3), random(3)
    model = make_model([node("Sub", "x,w", "y")], {"w": w, "x": x}, ["y"], {"w": w})
    model.graph.output.append(model.graph.output[0])
    assert_same(backend.run_model(model, x), [x - w] * 2)


def test_run_node():
    x = random(2, 3, 4)
    assert_same(
        backend.run_node(node("Clip", "x,,high", "y"), [x, np.float32(0)]), [x.clip(None, 0)]
    )
    for inputs in ([x, x], [x], {"x": x}):
        assert_same(backend.run_node(node("Mul", "x,x", "y"), inputs), [x * x])
    old = backend.run_node(node("Squeeze", "x", "y", axes=[0]), [x[:1]], opset_version=11)
    assert_same(old, [x[0]])
    with pytest.raises(graphkiln.InputError, match="'b' is missing"):
        backend.run_node(node("Mul", "a,b", "y"), {"a": x})


def test_devices_and_options():
    assert [backend.supports_device(x) for x in ("CPU", "CUDA", "CUDA:1")] == [True, False, False]
    with pytest.raises(graphkiln.TargetError, match="CUDA"):
        backend.prepare(models.encoder(), "CUDA")
    with pytest.raises(graphkiln.OptionError, match="Did you mean 'threads'"):
        backend.prepare(models.encoder(), thraeds=1)


def test_is_compatible_counts_what_the_first_inputs_will_settle():
    def unranked(operator):
        return make_model([node(operator, "x", "y")], {"x": (np.float32, None)}, ["y"])

    open_rank, _ = operator_model("Reshape", random(6), np.array([2, 3]), open_axes=True)
    odd_setting, _ = operator_model("Relu", random(6), slope=2)
    assert all(map(backend.is_compatible, [models.encoder(), open_rank, unranked("Relu")]))
    assert not any(map(backend.is_compatible, [odd_setting, unranked("Frobnicate"), b"junk"]))
    assert not backend.is_compatible(models.encoder(), "CUDA")
