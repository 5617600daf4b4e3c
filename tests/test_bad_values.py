"""No value kills the process: it gives the defined result, or an error that names the node."""

import numpy as np
import pytest

import graphkiln
from graphkiln import InputError
from tests.frontends.onnx.variants import check_variants, gives, variant
from tests.onnx_models import assert_same, make_model, node, random

X, IMAGE = random(2, 3, 4), random(1, 1, 4, 4)
LOWEST, HIGHEST = -(2**63), 2**63 - 1
# 2^32 and its neighbour look harmless in 32 bits.
INDICES = (4, -5, 2**31, 2**32, 2**32 + 1, HIGHEST, LOWEST)
SIZES = (-5, 2**31, 2**32 + 2, 2**62, HIGHEST, LOWEST)


def data(*values):
    return np.array(values)


class Trial:
    """A compiled node, whose last input that is fed gets a bad value as its last element."""

    def __init__(self, each, **options):
        model, self.feeds = each.built()
        self.model = graphkiln.compile(model, **options)
        self.operator, self.answer = each.operator, self.run(self.feeds)

    def run(self, feeds):
        return list(self.model.run(feeds).values())

    def spoiled(self, value):
        name, array = list(self.feeds.items())[-1]
        array = array.copy()
        array.flat[-1] = value
        return self.feeds | {name: array}

    def assert_refused(self, value, message=None):
        with pytest.raises(InputError, match=message or f"node '{self.operator}:"):
            self.run(self.spoiled(value))
        self.assert_still_runs()

    def assert_still_runs(self):
        assert_same(self.run(self.feeds), self.answer, 0, 0)


def each_of(*variants):
    return pytest.mark.parametrize("each", variants, ids=[x.operator for x in variants])


@pytest.mark.parametrize("constant", [False, True], ids=["fed", "constant"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_division_by_zero_and_of_the_lowest_by_minus_one(dtype, constant):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [(7, 0, 0), (0, 0, 0), (low, 0, 0), (high, 0, 0), (high, 1, high)]
    rows += [(low, -1, low), (high, -1, -high)] if low else []
    a, b, quotient = np.array(rows * 5, dtype).T.copy()
    fixed = {"constant": (0, 1) if constant else ()}
    check_variants(
        [
            variant("Div", a, b, oracle=gives(quotient), **fixed),
            variant("Div", a, b[0], oracle=gives(0 * a), constant=[1]),
            *(variant("Mod", a, b, fmod=k, oracle=gives(0 * a), **fixed) for k in (0, 1)),
        ]
    )


def test_a_size_divided_by_a_size_of_zero():
    nodes = [node("Shape", "a", "m"), node("Shape", "b", "n")]
    nodes += [node("Div", "m,n", "quotient"), node("Mod", "m,n", "rest")]
    inputs = {"a": (np.float32, ["m"]), "b": (np.float32, ["n"])}
    model = graphkiln.compile(make_model(nodes, inputs, ["quotient", "rest"]))
    for n, expected in ((0, [0, 0]), (3, [2, 1])):
        assert [y.item() for y in model(random(7), random(n))] == expected


@each_of(
    variant("Gather", X, data(0, 1), axis=1),
    variant("GatherElements", X, np.zeros((2, 2, 4), int), axis=1),
    variant("GatherND", X, data([0, 1])),
    variant("ScatterElements", X, np.zeros((2, 1, 4), int), X[:, :1], axis=1, constant=[2]),
    variant("ScatterND", X, data([0, 1]), random(1, 4), constant=[2]),
    variant("TensorScatter", X, random(2, 1, 4), data(0, 1), opset=24),
    variant("SoftmaxCrossEntropyLoss", random(2, 3), data(0, 1)),
    variant("MaxUnpool", random(1, 1, 1, 1), data([[[0]]]), kernel_shape=[2, 2]),
    variant("RoiAlign", IMAGE, np.float32([[0, 0, 2, 2]]), data(0)),
    variant("RotaryEmbedding", random(1, 1, 2, 4), *random(2, 3, 2), data([0, 1]), opset=23),
    variant("CumSum", X, np.int64(1)),
)
def test_an_index_out_of_range(each):
    trial = Trial(each)
    for index in INDICES:
        trial.assert_refused(index)


@each_of(
    variant("Reshape", X, data(4, 6)),
    variant("Expand", random(1, 1), data(4, 6)),
    variant("ConstantOfShape", data(3, 2)),
    variant("Tile", X, data(2, 1, 2)),
    variant("Pad", X, data(1, 0, 0, 0, 0, 1)),
    variant("Split", X, data(3, 1), axis=2, outputs=2),
    variant("TopK", X, data(2), outputs=2),
    variant("OneHot", data(0, 2), np.int64(3), [0.0, 1.0]),
    variant("Resize", IMAGE, None, None, data(1, 1, 8, 8)),
    variant("DFT", random(1, 4, 1), np.int64(4)),
)
def test_a_negative_or_huge_size(each):
    trial = Trial(each)
    for size in SIZES:
        trial.assert_refused(size)


@each_of(
    variant("Range", 0.0, np.float32(5), 1.0),
    variant("Resize", IMAGE, None, np.float32([1, 1, 2, 2])),
)
def test_a_huge_size_from_a_float(each):
    trial = Trial(each)
    for value in (3e9, 1e30, np.inf):
        trial.assert_refused(value)


@pytest.mark.parametrize("shape", [(2**20, 1), (2**20, 2**20, 0)], ids=str)
def test_sizes_that_are_too_large_only_together(shape):
    trial = Trial(variant("ConstantOfShape", data(*shape)))
    trial.assert_refused(2**31 - 1, "this run needs .* node 'ConstantOfShape:")


def test_bounds_beyond_an_axis_have_defined_results():
    for each, beyond, expected in [
        (variant("Slice", X, [1], data(2), [1]), (3, 2**32, HIGHEST), X[:, 1:]),
        (variant("Slice", X, [0], [3], [1], data(1)), (3, 2**32 + 1, HIGHEST), X[:, :1]),
        (variant("Trilu", X, np.int64(1)), (-5, -(2**32), LOWEST), X),
        (variant("OneHot", data(0), 3, [0.0, 1.0]), INDICES, np.zeros((1, 3), np.float32)),
    ]:
        trial = Trial(each)
        for value in beyond:
            assert_same(trial.run(trial.spoiled(value)), [expected], 0, 0)


@each_of(
    variant("GridSample", IMAGE, random(1, 1, 2, 2), padding_mode="reflection"),
    variant("MaxRoiPool", IMAGE, np.float32([[0, 0, 0, 2, 2]]), pooled_shape=[2, 2]),
)
def test_coordinates_far_outside_an_image(each):
    trial = Trial(each)
    for value in (np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9):
        assert trial.run(trial.spoiled(value))[0].shape == trial.answer[0].shape
        trial.assert_still_runs()


def test_an_integer_range_is_exact():
    trial = Trial(variant("Range", *data(0, 5, 1)))
    for bounds in [(0, 2**60 + 1, 2**60), (LOWEST, HIGHEST, 2**62), (HIGHEST, LOWEST, LOWEST)]:
        assert trial.model(*bounds).tolist() == list(range(*bounds))
    for bounds in [(LOWEST, 5, 1), (LOWEST, HIGHEST, 1), (5, 0, 0), (0, 0, 0)]:
        with pytest.raises(InputError, match="node 'Range:"):
            trial.model(*bounds)
    Trial(variant("Range", 0.0, np.float32(5), 1.0)).assert_refused(np.nan)
