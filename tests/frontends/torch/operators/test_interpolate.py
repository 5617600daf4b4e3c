"""`interpolate` where PyTorch's kernels have rules of their own."""

import itertools

import pytest
import torch
from torch.nn import functional

import graphkiln
from tests.frontends.torch.modules import assert_agrees, evaluator, floats, module_of


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def resizing(settings):
    return module_of(lambda x: [functional.interpolate(x, **each) for each in settings])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_exactly(mode):
    amounts = [{"size": (7, 40)}, {"size": (1, 17)}, {"scale_factor": (1.3, 0.37)}]
    module = resizing(
        [
            {"mode": mode, "antialias": smooth, "align_corners": corners, **amount}
            for smooth, corners, amount in itertools.product((False, True), (False, True), amounts)
        ]
    )
    for x in (pixels(1, 3, 23, 17), pixels(2, 5, 2, 9)):
        assert_agrees(evaluator(module, x), module, x, tolerance=0)


def test_bytes_of_an_open_size_are_resized_exactly():
    modes = itertools.product(("bilinear", "bicubic"), (False, True))
    module = resizing([{"size": (12, 20), "mode": x, "antialias": y} for x, y in modes])
    model = graphkiln.compile(module, pixels(1, 3, 30, 30), shapes={"x": (1, 3, "h", "w")})
    for sides in ((50, 31), (12, 7), (5, 20)):
        assert_agrees(model, module, pixels(1, 3, *sides), tolerance=0)


@pytest.mark.parametrize("shape", [(1, 2, 15), (1, 2, 15, 9), (1, 4, 15, 120), (1, 4, 15, 2, 3)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_scale_near_a_whole_number(shape, channels_last):
    def forward(x):
        x = x.movedim(-1, 1) if channels_last else x
        settings = itertools.product((2.05, 1.05), ("nearest", "nearest-exact"))
        return [functional.interpolate(x, scale_factor=k, mode=mode) for k, mode in settings]

    x = floats(*shape).movedim(1, -1).contiguous() if channels_last else floats(*shape)
    assert_agrees(evaluator(module_of(forward), x), forward, x, tolerance=0)


def test_a_scale_near_a_whole_number_with_an_open_size():
    module = resizing([{"scale_factor": 2.05}])
    ours = evaluator(module, floats(1, 2, 15, 9), shapes={"x": (1, 2, "h", "w")})
    for sides in ((15, 9), (15, 120), (30, 9)):
        assert_agrees(ours, module, floats(1, 2, *sides), tolerance=0)
