"""Pools and resizes in both layouts, against ONNX Runtime."""

import random as randomness

import numpy as np
import pytest

from tests.backends.cpu.machines import assert_close, compile_variously, kernel_names
from tests.backends.cpu.templates.test_templates import seeds
from tests.onnx_models import make_model, node, random, reference


def check(
    seed, operator, shapes, constants=(), *, channels_last=False, dtype=np.float32, **attributes
):
    """With several shapes, all axes but the channels are open. Gives the kernels' names."""
    rank = len(shapes[0])
    last = [0, *range(2, rank), 1] if channels_last else list(range(rank))
    given = {f"c{k}": x for k, x in enumerate(constants) if x is not None}
    arguments = [f"c{k}" if x is not None else "" for k, x in enumerate(constants)]
    nodes = [
        node("Transpose", "x", "image", perm=np.argsort(last).tolist()),
        node(operator, ["image", *arguments], "raw", **attributes),
        node("Transpose", "raw", "y", perm=last),
    ]
    declared = [shapes[0][k] if k == 1 or len(shapes) == 1 else None for k in last]
    source = make_model(nodes, {"x": (dtype, declared)}, ["y"], given)
    model = compile_variously(source, seed)
    for shape in shapes:
        x = random(*(shape[k] for k in last), dtype=dtype)
        assert_close(model(x).astype(float), reference(source, {"x": x})[0].astype(float))
    return " ".join(kernel_names(model))


def images(draw, seed, least):
    channels = draw.choice([3, 5, 16, 21, 40])
    spare = {1: 70, 2: 24, 3: 6}[len(least)]
    shapes = [(draw.choice([2, 3]), channels, *(n + draw.randrange(4, spare) for n in least))]
    return [*shapes, (1, channels, *least)] if seed % 3 == 0 else shapes


@seeds(10, 120)
def test_pools(seed):
    draw = randomness.Random(seed)
    taps = [draw.choice([2, 3, 5, 9]) for _ in range(draw.choice([1, 2, 2, 2, 3]))]
    window = {
        "kernel_shape": taps,
        "strides": [draw.choice([1, 1, 2, 3]) for _ in taps],
        "pads": [draw.randrange(n) for n in taps * 2],
        "ceil_mode": draw.randrange(2),
    }
    operator, shapes = draw.choice(["MaxPool", "AveragePool", "LpPool"]), images(draw, seed, taps)
    check(seed, operator, shapes, channels_last=seed % 2, **window)


@seeds(8, 100)
def test_resizes(seed):
    draw = randomness.Random(seed)
    scales = np.float32([1, 1, *(draw.choice([0.5, 0.75, 1.5, 2, 3]) for _ in range(2))])
    mode = draw.choice(["nearest", "linear", "cubic"])
    smooths = int(mode != "nearest" and draw.random() < 0.3)
    shapes, how = images(draw, seed, (4, 4)), {"mode": mode, "antialias": smooths}
    check(seed, "Resize", shapes, [None, scales], channels_last=seed % 2, **how)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_large_pool_is_one_stencil(channels_last, dtype):
    window = {"kernel_shape": [9, 9], "pads": [4] * 4}
    names = check(
        0, "MaxPool", [(1, 24, 12, 19)], channels_last=channels_last, dtype=dtype, **window
    )
    assert names == ("stencil_1x12x19x24" if channels_last else "stencil_1x24x12x19")


def test_long_lines_are_taken_in_parts():
    shapes = [(2, 9, 2500), (1, 9, 1024), (1, 9, 5)]
    assert "stencil" in check(1, "AveragePool", shapes, kernel_shape=[5], pads=[2, 2])


def test_nan_and_denormals_reach_their_own_windows():
    x = np.full((1, 4, 8, 20), 1e-42, np.float32)
    x[0, 1, 3, 17] = np.nan
    nodes = [node("MaxPool", "x", "y", kernel_shape=[5, 5], pads=[2] * 4)]
    expected = x.copy()
    expected[0, 1, 1:6, 15:] = np.nan
    found = compile_variously(make_model(nodes, {"x": x}, ["y"]), 0)(x)
    np.testing.assert_array_equal(found, expected)
