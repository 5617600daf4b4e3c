"""Whole models at the edges of what the compiler handles, against ONNX Runtime."""

import numpy as np
import pytest

import graphkiln
from tests.fuzz.case import Case
from tests.fuzz.trial import examine
from tests.onnx_models import check_model, make_model, node, random


@pytest.mark.parametrize("activation", ["HardSwish", "Softsign", "Mish", "Gelu"])
@pytest.mark.parametrize(("layer", "weights"), [("MatMul", (4, 6)), ("Conv", (6, 4, 1))])
def test_an_activation_that_multiplies_by_its_input_is_no_scale(activation, layer, weights):
    x = random(2, 4, 4)
    nodes = [node(activation, "x", "a"), node(layer, "a,w", "y")]
    check_model(make_model(nodes, {"x": x}, ["y"], {"w": random(*weights)}), {"x": x})


def test_views_that_never_cancel_compile_in_bounded_time():
    nodes = [node("Pad", f"x{k},pads", f"x{k + 1}", mode="reflect") for k in range(12)]
    x = random(5)
    check_model(make_model(nodes, {"x0": x}, ["x12"], {"pads": [1, 1]}), {"x0": x})


def test_many_open_axes_whose_typical_sizes_overflow():
    nodes = [
        node("CumSum", "x,axis", "a"),
        node("ReduceSum", "a", "b"),
        node("CumSum", "b,axis", "y"),
    ]
    model = make_model(nodes, {"x": (np.float32, list("abcdefghij"))}, ["y"], {"axis": 0})
    check_model(model, {"x": random(*[2] * 10)}, atol=1e-3)


def test_an_empty_output_that_numpy_cannot_shape_is_refused():
    inputs = {"x": random(1), "shape": (np.int64, [3])}
    model = graphkiln.compile(make_model([node("Expand", "x,shape", "y")], inputs, ["y"]))
    with pytest.raises(graphkiln.InputError, match="memory"):
        model(random(1), [0, 2**31 - 1, 2**31 - 1])


def test_any_number_of_streams():
    model = make_model([node("Neg", "x", "y")], {"x": random(3)}, ["y"])
    np.testing.assert_array_equal(graphkiln.compile(model, streams=10**12)(random(3)), -random(3))


def test_buckets_must_be_a_mapping():
    model = make_model([node("Neg", "x", "y")], {"x": (np.float32, ["n"])}, ["y"])
    with pytest.raises(graphkiln.InputError, match="takes a mapping"):
        graphkiln.compile(model, buckets=[32])


def test_shifted_scores_read_no_query_outside_the_tensor():
    nodes = [
        node("MatMul", "q,k", "scores"),
        node("Pad", "scores,pads", "shifted"),
        node("Softmax", "shifted", "weights"),
        node("MatMul", "weights,v", "y"),
    ]
    feeds = {"q": random(2, 6, 4), "k": random(2, 4, 6), "v": random(2, 6, 5)}
    model = make_model(nodes, feeds, ["y"], {"pads": [0, 3, 0, 0, -3, 0]})
    check_model(model, feeds)
    kernels = graphkiln.compile(model).summary()["kernels"]
    assert not any("attention" in kernel["name"] for kernel in kernels)


def test_a_tensor_that_no_memory_holds_is_refused():
    nodes = [node("Expand", "x,shape", "y", name="widen")]
    model = make_model(nodes, {"x": random(1)}, ["y"], {"shape": [2**31 - 1] * 3})
    with pytest.raises(graphkiln.UnsupportedError, match=r"'widen' .* no memory can hold"):
        graphkiln.compile(model)


def test_a_path_with_a_null_character_is_refused():
    with pytest.raises(graphkiln.FormatError, match="is no path"):
        graphkiln.compile("a\0.onnx")


def after_a_run_time_reshape(operator, shape, weights):
    nodes = [node("Reshape", "x,shape", "a"), node(operator, "a,w,,zero", "y")]
    feeds = {"x": random(np.prod(shape), dtype=np.uint8), "shape": np.array(shape)}
    constants = {"w": random(*weights, dtype=np.int8), "zero": np.int8(0)}
    return Case(nodes, ["y"], [feeds], constants)


# What the fuzzer has found.
CASES = {
    "no points in an empty tensor": Case(
        nodes=[node("GatherND", "x,points", "y")],
        outputs=["y"],
        feeds=[{"x": random(9, 0), "points": np.zeros((0, 2), np.int64)}],
    ),
    "no points in an open tensor": Case(
        nodes=[node("GatherND", "x,points", "y")],
        outputs=["y"],
        feeds=[{"x": random(0, 2), "points": np.zeros((0, 2), np.int64)}],
        shapes={"x": ["n", 2]},
    ),
    "a folded running sum beyond float16's whole numbers": Case(
        nodes=[node("CumSum", "ones,axis", "sums"), node("Add", "x,sums", "y")],
        outputs=["y"],
        feeds=[{"x": np.zeros(1, np.float16)}],
        constants={"ones": np.ones(3000, np.float16), "axis": np.int64(0)},
    ),
    "a depth from data": after_a_run_time_reshape("MatMulInteger", [11, 4], [4, 2]),
    "channels from data": after_a_run_time_reshape("ConvInteger", [1, 6, 5], [3, 6, 2]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_shrunk_finding(name):
    assert examine(CASES[name]) is None
