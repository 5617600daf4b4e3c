"""Sort, scan, non-zero and suppression, against NumPy and ONNX Runtime."""

import random as seeded

import ml_dtypes
import numpy as np
import pytest

import graphkiln
from tests.backends.cpu.machines import compile_variously, kernel_names
from tests.frontends.onnx.variants import SPECIAL
from tests.onnx_models import assert_same, make_model, node, operator_model, random, reference

TYPES = [np.float32, np.int64, np.float64, np.uint8, np.float16, np.uint64, np.int32, np.uint32]
TYPES += [ml_dtypes.bfloat16, np.int16]


def seeds(quick):
    slow = (pytest.param(k, marks=pytest.mark.full) for k in range(quick, 8 * quick))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def orderings(shape, dtype, seed):
    """Random values of every magnitude, sorted ones, ties, and the extremes of the type."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        spread = generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        special = np.array([limits.min, limits.max, 0, 1], dtype)
    else:
        spread, special = generator.standard_normal(shape).astype(dtype), SPECIAL.astype(dtype)
    ascending = np.sort(spread.ravel()).reshape(shape)
    periodic = np.where(np.arange(spread.size).reshape(shape) % 16 == 3, spread, special[2])
    yield from (spread, ascending, np.flip(ascending).copy(), periodic)
    yield from (generator.choice(special, shape), generator.choice(special[:1], shape))
    yield np.full(shape, special[1])


def stable_order(x, axis, largest):
    _, ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(float), return_inverse=True)
    ranks = ranks.reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable")


def check_top(found, x, count, axis, largest):
    order = stable_order(x, axis, largest).take(range(count), axis)
    assert_same(list(found.values()), [np.take_along_axis(x, order, axis), order], 0, 0)


@seeds(4)
def test_top_k_of_any_length(seed):
    dtype, largest = TYPES[seed % len(TYPES)], seed // 2 % 2
    inputs = {"x": (dtype, (2, "length")), "k": np.array([1])}
    source = make_model([node("TopK", "x,k", "y,at", largest=largest)], inputs, ["y", "at"])
    model = compile_variously(source, seed)
    for length in (1, 7, 33, 64, 200, 257, 5000):
        for x in orderings((2, length), dtype, seed):
            for count in {0, 1, min(5, length), length // 7, length // 2, length - 1, length}:
                check_top(model.run({"x": x, "k": np.array([count])}), x, count, 1, largest)


@seeds(8)
def test_the_top_few_of_many_lines(seed):
    draw, dtype = seeded.Random(seed), TYPES[seed // 2 % len(TYPES)]
    shape = [draw.choice([1, 3]), draw.choice([16, 37, 300]), draw.choice([16, 21, 64])]
    axis, count, largest = 1 + seed % 2, draw.choice([1, 2, 3, 8]), draw.randrange(2)
    source, _ = operator_model(
        "TopK",
        np.zeros(shape, dtype),
        [count],
        axis=axis,
        largest=largest,
        outputs=2,
        open_axes=seed % 3 == 2,
    )
    model = compile_variously(source, seed)
    for x in orderings(shape, dtype, seed):
        check_top(model.run({"x0": x}), x, count, axis, largest)


def test_a_slice_of_a_sort_is_a_selection():
    nodes = [
        node("Neg", "x", "a"),
        node("TopK", "a,all", "sorted,order"),
        node("Slice", "order,start,end,axes", "y"),
    ]
    constants = {"all": [900], "start": [2], "end": [10], "axes": [1]}
    x = random(3, 900)
    model = graphkiln.compile(make_model(nodes, {"x": x}, ["y"], constants))
    assert kernel_names(model) == ["sort_3x10", "copy_3x8"]
    np.testing.assert_array_equal(model(x), np.argsort(x, 1)[:, 2:10])


@seeds(6)
def test_running_sums_and_products(seed):
    draw, dtype = seeded.Random(seed), TYPES[seed // 2 % 3]
    shape = [draw.choice([1, 3]), draw.choice([5, 48, 300]), draw.choice([1, 19, 64, 1100])]
    x, axis = random(*shape, dtype=dtype), 1 + seed % 2
    factors = x if dtype == np.int64 else 1 + x / 64
    nodes = [node("CumSum", "x,axis", "sums"), node("CumProd", "factors,axis", "products")]
    inputs = dict.fromkeys(("x", "factors"), (dtype, [None] * 3 if seed % 3 == 1 else shape))
    source = make_model(nodes, inputs, ["sums", "products"], {"axis": axis}, opset=26)
    found = compile_variously(source, seed).run({"x": x, "factors": factors})
    sums = x.cumsum(axis, np.int64 if dtype == np.int64 else float).astype(dtype)
    assert_same(list(found.values()), [sums, factors.cumprod(axis)], 1e-6, 1e-4)


def test_a_running_sum_of_probabilities_never_falls():
    x = np.maximum(random(50, 200), 0) ** 4
    source, _ = operator_model("CumSum", x, 1)
    steps = np.diff(graphkiln.compile(source)(x))
    assert (steps >= 0).all()
    assert not steps[x[:, 1:] == 0].any()


@seeds(3)
def test_nonzero_at_any_density(seed):
    rank = 1 + seed % 3
    source = make_model([node("NonZero", "x", "y")], {"x": (np.float32, [None] * rank)}, ["y"])
    model, generator = compile_variously(source, seed), np.random.default_rng(seed)
    for shape in [(1, 1, 1), (2, 0, 3), (2, 4, 64), (5, 70, 3), (3, 9, 1001)]:
        for density in (0, 0.02, 0.5, 1):
            x = (generator.random(shape[-rank:]) < density).astype(np.float32)
            np.testing.assert_array_equal(model(x), np.nonzero(x))


@seeds(3)
def test_suppression_among_many_boxes(seed):
    """Boxes crowd round a few places, so the first candidates run out before the limit is met."""
    generator = np.random.default_rng(seed)
    centres = generator.uniform(0, 100, (2, 40, 2))[:, generator.integers(0, 40, 1500)]
    boxes = np.concatenate([centres, np.full_like(centres, 9)], 2) + random(2, 1500, 4) / 2
    feeds = {"boxes": boxes.astype(np.float32), "scores": np.round(abs(random(2, 3, 1500)), 2)}
    feeds |= {"most": np.array([1]), "overlap": np.float32([0.4]), "least": np.float32([0])}
    nodes = [node("NonMaxSuppression", list(feeds), "y", center_point_box=1)]
    source = make_model(nodes, feeds, ["y"])
    model = compile_variously(source, seed)
    assert "nms_2x3x1500" in kernel_names(model)
    for most, least in [(1, 0), (30, -1), (38, 0.5), (2**63 - 1, 2), (100, 9)]:
        feeds |= {"most": np.array([most]), "least": np.float32([least])}
        assert_same([model.run(feeds)["y"]], reference(source, feeds))


def test_suppression_takes_nan_first_unless_scores_are_filtered():
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6], [np.nan] * 4, [7, 7, 7, 7]]])
    scores = np.float32([[[1, np.nan, -np.inf, 0.5, 0.5]]])
    for least, expected in [((), [1, 3, 4, 2]), (([-np.inf],), [0, 3, 4])]:
        source, feeds = operator_model("NonMaxSuppression", boxes, scores, [9], [0.5], *least)
        assert graphkiln.compile(source).run(feeds)["y0"][:, 2].tolist() == expected
