import itertools
from functools import partial

import numpy as np
import pytest

from tests.frontends.onnx.variants import (
    check_refused,
    check_variants,
    fixed_and_rarely_open,
    gives,
    in_type,
    other_floats,
    refusals,
    standard,
    variant,
)
from tests.onnx_models import (
    check_model,
    random,
)

X, GRID = random(2, 4, 6, 7), random(2, 3, 5, 2) * 1.2
BOXES = np.float32(
    [[0.3, 1.2, 5.1, 4.4], [-4, -3, 12, 9], [2, 2, 2, 2], [5, 4, 3.5, 1], [20, 20, 24, 24]]
)
IMAGES = np.array([0, 1, 1, 0, 1])
BORDERS = ["zeros", "border", "reflection"]


@fixed_and_rarely_open
def test_grid_sample(open_axes):
    settings = itertools.product(["nearest", "linear", "cubic"], BORDERS, (0, 1))
    check_variants(
        (
            variant("GridSample", X, GRID, mode=mode, padding_mode=border, align_corners=corners)
            for mode, border, corners in settings
        ),
        open_axes,
    )


def test_grid_sample_edges():
    volume, points = random(2, 2, 3, 4, 5), random(2, 2, 3, 2, 3)
    large = random(2, 4, 6, 7, dtype=np.int64) + 2**60
    centres = np.zeros((2, 1, 1, 2), np.float32)
    far = np.float32([[[[np.inf, 0], [0, -np.inf], [1e30, 0]]]] * 2)
    check_variants(
        [
            *(variant("GridSample", volume, points, padding_mode=border) for border in BORDERS),
            variant("GridSample", X[:, :, 0], GRID[:, 0, :, :1], oracle=standard),
            variant("GridSample", X[..., :1], GRID, padding_mode="reflection", align_corners=1),
            variant("GridSample", X, GRID[:, :0], oracle=gives(random(2, 4, 0, 5))),
            variant("GridSample", X, far, oracle=gives(np.zeros((2, 4, 1, 3), np.float32))),
            variant(
                "GridSample",
                large[:, :, :5],
                centres,
                mode="nearest",
                oracle=gives(large[:, :, 2:3, 3:4]),
            ),
            *(
                variant("GridSample", X, GRID, mode=mode, opset=16)
                for mode in ("bilinear", "bicubic")
            ),
        ]
    )


@fixed_and_rarely_open
def test_affine_grid(open_axes):
    grid = partial(variant, "AffineGrid", open_axes=[0] if open_axes else [])
    variants = [grid(random(2, 2, 3), [2, 1, 1, 3], oracle=standard)]
    for corners in (0, 1):
        variants.append(grid(random(2, 2, 3), [2, 3, 4, 5], align_corners=corners))
        variants.append(grid(random(2, 3, 4), np.array([2, 1, 3, 4, 5]), align_corners=corners))
    check_variants(variants)


@fixed_and_rarely_open
def test_roi_align(open_axes):
    align = partial(variant, "RoiAlign", X, output_height=2, output_width=3)
    settings = itertools.product(["avg", "max"], (0, 2), ["half_pixel", "output_half_pixel"])
    check_variants(
        [
            *(
                align(
                    BOXES,
                    IMAGES,
                    mode=mode,
                    sampling_ratio=points,
                    coordinate_transformation_mode=shift,
                )
                for mode, points, shift in settings
            ),
            align(BOXES, IMAGES, spatial_scale=0.5, opset=10),
            align(BOXES[:0], IMAGES[:0], oracle=gives(random(0, 4, 2, 3))),
            align(BOXES[2:3], IMAGES[:1], mode="max"),
        ],
        open_axes,
    )


@fixed_and_rarely_open
def test_roi_max_pool(open_axes):
    rois = np.column_stack([IMAGES, BOXES]).astype(np.float32)
    check_variants(
        (
            variant("MaxRoiPool", X, rois, pooled_shape=bins, spatial_scale=scale)
            for bins, scale in [([2, 3], 1.0), ([4, 1], 0.5)]
        ),
        open_axes,
    )


@fixed_and_rarely_open
def test_deformable_convolution(open_axes):
    deformed = partial(variant, "DeformConv", X, constant=[1])
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    check_variants(
        [
            deformed(random(3, 4, 3, 3), random(2, 18, 4, 5) * 2),
            deformed(
                random(6, 2, 3, 2),
                random(2, 12, 4, 6),
                random(6),
                random(2, 6, 4, 6),
                group=2,
                **window,
            ),
            deformed(
                random(3, 4, 2, 2), random(2, 16, 5, 6), None, random(2, 8, 5, 6), offset_group=2
            ),
            deformed(random(2, 2, 1, 1), random(2, 8, 6, 7), group=2, offset_group=4),
        ],
        open_axes,
    )


@pytest.mark.parametrize("rank", [1, 3])
def test_whole_offsets_shift_the_convolution(rank):
    x, weights = random(1, 2, *[5] * rank), random(3, 2, *[2] * rank)
    offsets = np.zeros((1, 2**rank, rank, *[4] * rank), np.float32)
    offsets[:, :, 0] = 1
    (shifted,) = variant(
        "Conv", x[:, :, 1:], weights, pads=[0] * rank + [1] + [0] * (rank - 1)
    ).expected()
    check_variants(
        [
            variant(
                "DeformConv", x, weights, offsets.reshape(1, -1, *[4] * rank), oracle=gives(shifted)
            )
        ]
    )


def test_one_model_serves_any_number_of_boxes():
    model, feeds = variant("RoiAlign", X, BOXES, IMAGES, output_width=2).built(open_axes=True)
    check_model(model, feeds, {"x0": random(1, 3, 9, 4), "x1": BOXES[:1], "x2": IMAGES[:1]})


@other_floats
def test_other_float_types_round_once(dtype):
    # The standard's evaluator has float32 coordinates, which are exact for multiples of 1/16.
    grid, offsets = (np.round(x * 16) / 16 for x in (GRID, random(1, 8, 2, 2)))
    variants = [
        variant("GridSample", X, grid),
        variant("RoiAlign", X, BOXES, IMAGES, sampling_ratio=2),
        variant("DeformConv", X[:1, :, :3, :3], random(2, 4, 2, 2), offsets),
    ]
    check_variants(in_type(dtype, each) for each in variants)


@refusals(
    (variant("GridSample", X, GRID[0]), "does not fit an image"),
    (variant("GridSample", X, GRID[..., :1]), "one coordinate for each axis"),
    (variant("GridSample", X, GRID[:1]), "a grid for each image"),
    (variant("GridSample", X[..., :0], GRID), "an empty image"),
    (variant("GridSample", X, GRID, padding_mode="wrap"), "zeros, border, reflection"),
    (variant("AffineGrid", random(2, 2, 3), [2, 1, 3, 4, 5]), "3 axes need 3 by 4 matrices"),
    (variant("RoiAlign", X, BOXES, IMAGES + 1), "out of range"),
    (variant("RoiAlign", X, BOXES[:, :3], IMAGES), "four coordinates"),
    (variant("RoiAlign", X, BOXES, IMAGES, sampling_ratio=-1), "-1 sampling points"),
    (variant("RoiAlign", X, BOXES, IMAGES, output_height=0), "positive height and width"),
    (variant("RoiAlign", X, BOXES, IMAGES, mode="min"), "avg, max"),
    (variant("DeformConv", X, random(3, 4, 3, 3), random(2, 9, 4, 5)), "the offsets do not fit"),
    (
        variant("DeformConv", X, random(3, 4, 1, 1), random(2, 6, 6, 7), offset_group=3),
        "3 offset groups",
    ),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
