import random as seeded

import numpy as np
import pytest

import graphkiln
from tests.backends.cpu.machines import compile_variously, kernel_names
from tests.backends.cpu.templates.test_selection import seeds
from tests.onnx_models import assert_same, make_model, node, operator_model, random, reference

REDUCTIONS = ["none", "add", "max", "mul"]


@seeds(8)
def test_updates_are_applied_in_order(seed):
    draw, generator = seeded.Random(seed), np.random.default_rng(seed)
    shape = [draw.choice([1, 3, 200]), draw.choice([5, 90]), draw.choice([1, 3, 16, 70])]
    x = random(*shape, dtype=draw.choice([np.float32, np.float32, np.int64]))
    if seed // 4 % 2:
        axis = draw.randrange(3)
        counts = [50 if k == axis else max(n - 1, 1) for k, n in enumerate(shape)]
        operator, at = "ScatterElements", generator.integers(-shape[axis], shape[axis], counts)
        extra = {"axis": axis}
    else:
        depth = draw.randint(1, 2)
        operator, at = "ScatterND", generator.integers(0, shape[:depth], (40, depth))
        counts, extra = [40, *shape[depth:]], {}
    updates = random(*counts, dtype=x.dtype)
    extra |= {"reduction": REDUCTIONS[seed % 4], "open_axes": [0, 2] if seed % 3 == 1 else []}
    source, feeds = operator_model(operator, x, at, updates, **extra)
    found = compile_variously(source, seed).run(feeds)["y0"]
    assert_same([found], reference(source, feeds), 0, 0)


@pytest.mark.parametrize(("reduction", "count"), [("none", 6), ("add", 9000)])
def test_slices_with_short_axes_move_in_vectors(reduction, count, tmp_path):
    """As a detector gathers the pooled boxes of each level, from a channels-last layout."""
    nodes = [
        node("Transpose", "pooled", "slices", perm=[0, 3, 1, 2]),
        node("ScatterND", "x,at,slices", "y", reduction=reduction),
    ]
    feeds = {"x": random(7, 20, 3, 3), "at": np.arange(count)[:, None] * 5 % 7}
    feeds["pooled"] = random(count, 3, 3, 20)
    source = make_model(nodes, feeds, ["y"])
    model = graphkiln.compile(source, dump_dir=tmp_path)
    assert "GK_TRANSPOSE" in next(tmp_path.rglob("scatter*.c")).read_text()
    assert_same([model.run(feeds)["y"]], reference(source, feeds), atol=1e-3)


def message_passing(nodes, edges, width):
    steps = [
        node("Gather", "x,sources", "a"),
        node("Mul", "a,weights", "messages"),
        node("Expand", "targets,shape", "at"),
        node("ConstantOfShape", "whole", "zeros"),
        node("ScatterElements", "zeros,at,messages", "y", reduction="add"),
    ]
    generator = np.random.default_rng(0)
    feeds = {
        "x": abs(random(nodes, width)),
        "sources": generator.integers(0, nodes, edges),
        "weights": abs(random(edges, 1)),
        # A few hubs get thousands of messages.
        "targets": (generator.random((edges, 1)) ** 8 * nodes).astype(np.int64),
    }
    constants = {"shape": [edges, width], "whole": [nodes, width]}
    return make_model(steps, feeds, ["y"], constants), feeds


@pytest.mark.parametrize("width", [2, 200])
def test_message_passing_keeps_its_digits_on_any_threads(width):
    source, feeds = message_passing(300, 30_000, width)
    expected = np.zeros((300, width))
    np.add.at(expected, feeds["targets"][:, 0], feeds["x"][feeds["sources"]] * feeds["weights"])
    one, several = (graphkiln.compile(source, threads=n).run(feeds)["y"] for n in (1, 3))
    np.testing.assert_allclose(one, expected, rtol=3e-6)
    np.testing.assert_array_equal(one, several)


def test_message_passing_is_one_kernel():
    source, feeds = message_passing(30, 100, 24)
    model = graphkiln.compile(source)
    assert kernel_names(model) == ["scatter_30x24"]
    feeds["sources"][77] = 30
    with pytest.raises(graphkiln.InputError, match="index 30"):
        model.run(feeds)


@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_dead_base_is_updated_in_place(is_read_again):
    nodes = [
        node("Exp", "x", "a"),
        node("ScatterND", "a,at,rows", "b"),
        node("Mul", "b,a" if is_read_again else "b,x", "y"),
    ]
    feeds = {"x": random(100, 32), "at": np.array([[7], [99]]), "rows": random(2, 32)}
    source = make_model(nodes, feeds, ["y"])
    model = graphkiln.compile(source, threads=1)
    assert model.summary()["arena_bytes"] // feeds["x"].nbytes == 1 + is_read_again
    assert_same([model.run(feeds)["y"]], reference(source, feeds))
