import itertools

import ml_dtypes
import numpy as np
import pytest

import graphkiln
from graphkiln import UnsupportedError
from graphkiln.frontends import import_model
from graphkiln.ir.access import viewed
from graphkiln.passes.simplify.views import compose_views
from tests.frontends.onnx.variants import (
    check_refused,
    check_variants,
    fixed_and_open,
    gives,
    refusals,
    seeds,
    variant,
)
from tests.onnx_models import make_model, node, operator_model, random

X = random(2, 3, 4)
LAST, FIRST = 2**63 - 1, -(2**63)


@fixed_and_open
def test_shapes(open_axes):
    column = random(1, 3, 1)
    check_variants(
        [
            *(variant("Reshape", X, shape) for shape in ([4, 6], [0, -1], [-1], [2, 0, 2, -1])),
            variant("Reshape", random(1, 1), []),
            variant("Reshape", random(0, 3), [3, 0], allowzero=1),
            *(variant("Flatten", X, axis=axis) for axis in (0, 1, 3, -1)),
            variant("Squeeze", column),
            variant("Squeeze", column, [-1]),
            variant("Unsqueeze", X, [4, 0, -1]),
            variant("Transpose", X),
            variant("Transpose", X, perm=[1, 2, 0]),
            variant("Expand", column, [2, 2, 1, 4]),
            variant("Expand", X, [1]),
            variant("Tile", X, [2, 1, 3]),
            variant("Tile", X, [1, 0, 1]),
            variant("Shape", X),
            variant("Shape", X, start=-2, end=9),
            variant("Size", X),
            variant("Identity", X),
            variant("Dropout", X, 0.3, outputs=2),
            variant("Concat", X, random(2, 0, 4), random(2, 5, 4), X, axis=-2),
            variant("Split", X, [1, 0, 3], axis=-1, outputs=3),
            variant("Split", random(7, 2), num_outputs=3, outputs=3),
            variant("CenterCropPad", random(5, 4, 7), [8, 2], axes=[0, -1]),
            variant("CenterCropPad", random(5, 4), [2, 7]),
        ],
        open_axes,
    )


@pytest.mark.parametrize("opset", [7, pytest.param(9, marks=pytest.mark.full)])
def test_forms_with_attributes(opset):
    check_variants(
        [
            variant("Squeeze", random(1, 3, 1), axes=[2], opset=opset),
            variant("Unsqueeze", X, axes=[0, 2], opset=opset),
            variant("Split", X, axis=2, outputs=2, opset=opset),
            variant("Split", X, axis=1, split=[2, 1], outputs=2, opset=opset),
            variant("Slice", X, starts=[1, -3], ends=[9, -1], axes=[0, 2], opset=opset),
            variant("Slice", X, starts=[1], ends=[LAST], opset=opset),
            variant("Pad", X, pads=[0, 1, 2, 1, 0, -1], value=2.5, opset=opset),
            variant("Pad", X, pads=[0, 1, 2, 1, 0, 3], mode="reflect", opset=opset),
            variant("Dropout", X, ratio=0.2, opset=opset),
        ]
    )


def random_slice(generator, as_data):
    x = random(*generator.integers(0, 6, 3))
    axes = generator.permutation(3)[: generator.integers(1, 4)] - 3 * generator.integers(2)
    starts, ends = generator.choice([*range(-7, 8), FIRST, LAST - 1], (2, len(axes)))
    steps = generator.choice([-3, -2, -1, 1, 1, 2, 4, LAST], len(axes))
    index = [slice(None)] * 3
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Unlike Python, ONNX moves a start before the axis onto its first element.
        index[axis] = slice(max(start, -max(x.shape[axis], 1)), end, step)
    arguments = [
        a if k in as_data else a.tolist() for k, a in enumerate((starts, ends, axes, steps))
    ]
    return variant("Slice", x, *arguments, oracle=gives(x[tuple(index)]), open_axes=[0] * len(x))


@seeds
@pytest.mark.parametrize("as_data", [(), (0, 1), (3,), (0, 1, 2, 3)], ids=str)
def test_random_slices(seed, as_data):
    generator = np.random.default_rng(seed)
    check_variants([random_slice(generator, as_data) for _ in range(8 if as_data else 32)])


@fixed_and_open
def test_padding(open_axes):
    x, variants = random(3, 4), []
    for mode, pads in itertools.product(
        ("constant", "edge", "reflect", "wrap"), ([1, 2, 0, 3], [0, 9, 7, 0], [-1, 2, 1, -1])
    ):
        (top, left, bottom, right), crop = np.maximum(pads, 0), np.maximum(np.negative(pads), 0)
        expected = np.pad(x[crop[0] :, : 4 - crop[3]], ((top, bottom), (left, right)), mode)
        variants.append(variant("Pad", x, pads, mode=mode, oracle=gives(expected)))
    check_variants(
        [
            *variants,
            variant("Pad", x, [2, 1], np.float32(7), [-1]),
            variant("Pad", random(0, 2), [1, 0, 1, 1]),
            variant("Pad", random(3, dtype=bool), [1, 2]),
            variant(
                "Pad",
                random(1, 2),
                [2, 0, 2, 0],
                mode="reflect",
                oracle=gives(np.tile(random(1, 2), (5, 1))),
            ),
        ],
        open_axes,
    )


@fixed_and_open
def test_blocks(open_axes):
    columns = random(2, 12, 12)
    check_variants(
        [
            variant("DepthToSpace", random(2, 8, 2, 3), blocksize=2),
            variant("DepthToSpace", random(1, 18, 2, 3), blocksize=3, mode="CRD"),
            variant("SpaceToDepth", random(2, 3, 4, 6), blocksize=2),
            variant("Col2Im", columns, [4, 6], [2, 3]),
            variant(
                "Col2Im",
                columns,
                [5, 6],
                [2, 2],
                strides=[2, 1],
                dilations=[1, 2],
                pads=[1, 0, 0, 0],
            ),
            variant("Col2Im", random(1, 8, 8), [3, 3, 3], [2, 2, 2]),
        ],
        open_axes,
    )


def test_storage_types_are_moved():
    x = random(2, 3, dtype=np.int8).astype(ml_dtypes.int4)
    small = X.astype(ml_dtypes.float8_e4m3fn)
    check_variants(
        [
            variant("Transpose", x, oracle=gives(x.T)),
            variant("Reshape", small, [-1], oracle=gives(small.ravel())),
            variant("Unsqueeze", x, np.array([0]), oracle=gives(x[None])),
            variant("Shape", x, oracle=gives(np.array([2, 3]))),
            variant("Identity", small, oracle=gives(small)),
        ]
    )
    with pytest.raises(UnsupportedError, match="cannot be a tensor of type int4"):
        import_model(operator_model("Add", x, x)[0])


@refusals(
    (variant("Reshape", X, [5, -1]), "number of elements"),
    (variant("Reshape", X, [-1, -1]), "more than one -1"),
    (variant("Reshape", X, [-2, -12]), "cannot have the size -2"),
    (variant("Reshape", X, [24, 1, 1, 0]), "copies an axis"),
    (variant("Squeeze", X, [0]), "size 1"),
    (variant("Unsqueeze", X, [1, 1]), "twice"),
    (variant("Transpose", X, perm=[0, 1]), "not an order"),
    (variant("Flatten", X, axis=4), "out of range"),
    (variant("Expand", X, [2, 2, 4]), "do not broadcast"),
    (variant("Tile", X, [2]), "1 repeats"),
    (variant("Concat", X, random(2, 3, 5), axis=0), "must agree"),
    (variant("Split", X, [1, 2], axis=2, outputs=2), "add up"),
    (variant("Slice", X, [0], [1], [0], [0]), "cannot be 0"),
    (variant("Pad", X, [1, 1]), "6 pads"),
    (variant("Pad", X, [0, 0, -5, 0, 0, 0]), "the size -1"),
    (variant("Pad", X, [1] * 6, mode="mirror"), "'mirror'"),
    (variant("Pad", random(0), [1, 1], mode="edge"), "not empty"),
    (variant("Dropout", X, 1.0, np.array(True), constant=[2]), "less than 1"),
    (variant("DepthToSpace", random(1, 6, 2, 2), blocksize=2), "does not divide"),
    (variant("Col2Im", random(1, 4, 5), [3, 3], [2, 2]), "cover the image"),
)
def test_refusals(bad, message):
    check_refused(bad, message)


@pytest.mark.parametrize("rounding", ["Floor", "Ceil"])
def test_patches_of_an_open_image_keep_its_axes_apart(rounding):
    nodes = [
        node("Shape", "x", "sides", start=1),
        node("Cast", "sides", "floats", to=1),
        node("Div", "floats,two", "halves"),
        node(rounding, "halves", "whole"),
        node("Cast", "whole", "counts", to=7),
        node("Split", "counts", "down,across", num_outputs=2),
        node("Concat", "three,down,pair,across,pair", "shape", axis=0),
        node("Reshape", "x,shape", "patches", allowzero=1),
        node("Transpose", "patches", "y", perm=[0, 1, 3, 2, 4]),
    ]
    constants = {"two": np.float32(2), "three": np.array([3]), "pair": np.array([2])}
    source = make_model(nodes, {"x": (np.float32, [3, "height", "width"])}, ["y"], constants)
    graph = import_model(source).graph
    compose_views(graph)
    (y,) = graph.outputs
    channel, down, across, row, column = y.indices
    assert viewed(y).indices == (channel, 2 * down + row, 2 * across + column)
    model, x = graphkiln.compile(source), random(3, 6, 10)
    np.testing.assert_array_equal(model(x), x.reshape(3, 3, 2, 5, 2).swapaxes(2, 3))
    with pytest.raises(graphkiln.InputError, match="number of elements"):
        model(random(3, 5, 4))
