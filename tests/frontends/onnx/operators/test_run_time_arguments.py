"""Shapes, bounds and axes that are inputs of the model."""

import numpy as np
import pytest

from graphkiln import InputError, UnsupportedError
from graphkiln.frontends import import_model
from tests.frontends.onnx.variants import check_refused, check_variants, refusals, variant
from tests.onnx_models import check_model, load, make_model, node, operator_model, random

X = random(2, 3, 4)


def data(*values):
    return np.array(values)


def test_sizes():
    check_variants(
        [
            *(variant("Reshape", X, data(*shape)) for shape in ((4, 6), (0, -1), (-1, 2, 0))),
            variant("Reshape", random(0, 3), data(3, 0), allowzero=1),
            variant("Expand", random(3, 1), data(2, 1, 4)),
            variant("Expand", X, data(1, 1), open_axes=[0]),
            variant("Tile", X, data(2, 1, 0)),
            variant("ConstantOfShape", data(2, 3)),
            variant("Pad", X, data(0, 1, -1, 1, 0, 2)),
            variant("Pad", X, data(0, 2, 3, 1, 0, 2), mode="reflect"),
            variant("Split", X, data(3, 1), axis=2, outputs=2),
            variant("TopK", X, data(2), outputs=2),
            variant("OneHot", data(0, 2), np.int64(3), [0.0, 1.0]),
            variant("Range", *np.int32([9, -2, -4])),
            variant("Range", *np.float32([1, 2, 0.3])),
            variant("Range", *data(5, 1, 1)),
        ]
    )


@pytest.mark.parametrize("open_axes", [False, pytest.param([0], marks=pytest.mark.full)])
def test_axes(open_axes):
    check_variants(
        [
            variant("Squeeze", random(1, 3, 1, 1), data(-1, 0)),
            variant("Unsqueeze", X, data(4, -4)),
            variant("Unsqueeze", np.float32(3), data(0)),
            variant("Pad", X, [1, 2, 0, 3], None, data(-1, 0), mode="edge"),
            variant("CumSum", X, np.int32(-2), reverse=1),
            variant("ReduceMean", X, data(2, 0)),
            variant("ReduceMax", X, data(-2), keepdims=0),
            variant("ReduceSum", random(2, 0, 3), data(1), keepdims=0),
            variant("ReduceLogSumExp", X, data(0, 1, 2), keepdims=0),
            variant("DFT", random(2, 6, 3, 1), None, np.int64(1), onesided=1),
        ],
        open_axes,
    )


def test_one_compilation_serves_every_axis():
    nodes = [node("ReduceMax", "x,axes", "peak"), node("Sub", "x,peak", "y")]
    model = make_model(nodes, {"x": X, "axes": data(0)}, ["y"])
    check_model(model, *({"x": X, "axes": data(axis)} for axis in range(-3, 3)))


def test_sizes_from_data_broadcast_both_ways():
    nodes = [
        node("Reshape", "a,first", "p", allowzero=1),
        node("Reshape", "b,second", "q", allowzero=1),
        node("Add", "p,q", "y"),
        node("Expand", "p,second", "z"),
    ]
    inputs = {"a": (np.float32, ("m",)), "b": (np.float32, ("n",))}
    model = make_model(nodes, inputs | {"first": data(1, 1), "second": data(1, 1)}, ["y", "z"])

    def feeds(first, second):
        a, b = random(*first).ravel(), random(*second).ravel()
        return {"a": a, "b": b, "first": data(*first), "second": data(*second)}

    pairs = [((3, 1), (1, 4)), ((2, 3), (2, 3)), ((1, 1), (5, 2)), ((0, 2), (1, 2))]
    check_model(model, *(feeds(*pair) for pair in pairs))
    with pytest.raises(InputError, match=r"do not broadcast.*node '"):
        load(model)(feeds((2, 3), (3, 3)))


@pytest.mark.parametrize("scale", [0, -0.01, np.nan])
def test_a_scale_from_data_must_be_positive(scale):
    inputs = {"x": X, "scales": np.float32([1, 1, 2])}
    model = load(make_model([node("Resize", "x,,scales", "y")], inputs, ["y"]))
    with pytest.raises(InputError, match=r"a scale must be positive.*node '"):
        model(inputs | {"scales": np.float32([1, 1, scale])})
    assert model(inputs)[0].shape == (2, 3, 8)


def test_numbers_beside_data_stay_fixed():
    nodes = [node("Concat", "rows,width", "shape", axis=0), node("Reshape", "x,shape", "y")]
    graph = import_model(make_model(nodes, {"x": X, "rows": data(6)}, ["y"], {"width": [4]})).graph
    assert (graph.outputs[0].shape[1], len(graph.bindings)) == (4, 1)


@pytest.mark.parametrize("operator", ["Reshape", "Unsqueeze", "ReduceSum"])
def test_an_open_rank_is_refused(operator):
    with pytest.raises(UnsupportedError, match="`shapes`"):
        import_model(operator_model(operator, X, data(1, 2), open_axes=[1])[0])


@refusals(
    (variant("Reshape", X, data(5, 5)), "number of elements"),
    (variant("Reshape", X, data(-1, -1)), "number of elements"),
    (variant("ConstantOfShape", data(-3)), "-3"),
    (variant("ConstantOfShape", data(2**40)), str(2**40)),
    (variant("Expand", X, data(3)), "do not broadcast"),
    (variant("Range", *data(0, 5, 0)), "a range's step cannot be 0"),
    (variant("Range", *np.float32([0, 5, 0])), "a range's step cannot be 0"),
    (variant("Range", *np.float32([0, np.nan, 1])), "a length of NaN"),
    (variant("TopK", X, data(5), outputs=2), "top 5 of 4"),
    (variant("Squeeze", X, data(1)), "size 1"),
    (variant("Unsqueeze", X, data(1, 1)), "twice"),
    (variant("ReduceSum", X, data(3)), "out of range"),
    (variant("Slice", X, [0], [2], [0], data(0)), "cannot be 0"),
)
def test_refusals(bad, message):
    check_refused(bad, message)


def test_selections_by_one_mask_share_a_size():
    nodes = [node("NonZero", "x", "a"), node("NonZero", "x", "b"), node("Add", "a,b", "y")]
    graph = import_model(make_model(nodes, {"x": random(3, 4)}, ["y"])).graph
    assert (len(graph.bindings), graph.checks) == (1, [])


def test_sizes_stay_short_through_a_chain_of_broadcasts():
    nodes = [node("Compress", "x,keep0", "y0"), node("Compress", "x,keep1", "y1")]
    nodes += [node("Sub", f"y{k - 1},y{k - 2}", f"y{k}") for k in range(2, 12)]
    x, keep = np.arange(4, dtype=np.float32), np.array([True, False, True, True])
    model = make_model(nodes, {"x": x, "keep0": keep, "keep1": keep}, ["y11"])
    assert all(len(str(tensor.shape)) < 200 for tensor in import_model(model).graph.tensors())
    check_model(model, *({"x": x, "keep0": keep, "keep1": other} for other in (keep[::-1], x == 1)))
