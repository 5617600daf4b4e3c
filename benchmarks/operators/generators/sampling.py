"""Images read at other positions than their own."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import feature_map

_SMALL_MAPS = ((1, 256, 20, 20), (1, 128, 40, 40), (1, 64, 64, 64), (1, 21, 65, 65))


@draws(4)
def upsample(draw: Draw) -> str:
    shape, scale = feature_map(draw, *_SMALL_MAPS), draw.pick(2.0, 2.0, 4.0)
    mode, rule = draw.pick(
        ("nearest", "asymmetric"),
        ("linear", "half_pixel"),
        ("linear", "align_corners"),
        ("cubic", "half_pixel"),
    )
    how = {"mode": mode, "coordinate_transformation_mode": rule, "nearest_mode": "floor"}
    y = draw.node("Resize", draw.image(*shape), "", [1.0, 1.0, scale, scale], **how)
    return draw.after_image(y, shape[1])


@draws(2)
def photograph(draw: Draw) -> str:
    """Preprocessing: a camera's frame, to the size that a network takes."""
    x = draw.input(1, *feature_map(draw, (1, 3, 480, 640), (1, 3, 720, 1280))[1:])
    side, mode = draw.pick(224, 384, 518), draw.pick("linear", "cubic")
    return draw.node("Resize", x, "", "", [1, 3, side, side], mode=mode, antialias=draw.pick(0, 1))


@draws(1)
def stretch(draw: Draw) -> str:
    channels, length, scale = draw.pick((256, 400, 2.0), (9, 500, 300.0), (80, 800, 4.0))
    x = draw.input(Axis("batch", 1), channels, Axis("length", length))
    return draw.node("Resize", x, "", [1.0, 1.0, scale], mode=draw.pick("nearest", "linear"))


@draws(3)
def grid_sample(draw: Draw) -> str:
    """Optical flow's warp, or deformable attention's look-up."""
    shape, rows, columns = draw.pick(
        ((1, 3, 256, 448), 256, 448), ((1, 64, 48, 64), 48, 64), ((8, 32, 40, 40), 300, 4)
    )
    shape = feature_map(draw, shape)
    grid = draw.uniform(-1.05, 1.05, shape[0], Axis("rows", rows), Axis("columns", columns), 2)
    how = {"padding_mode": draw.pick("zeros", "border"), "align_corners": draw.pick(0, 1)}
    return draw.node("GridSample", draw.input(*shape), grid, **how)


@draws(2)
def roi_align(draw: Draw) -> str:
    _, _, height, width = shape = feature_map(draw, (1, 256, 50, 68), (1, 64, 100, 136))
    count, side = draw.pick((100, 7), (300, 7), (30, 14))
    # Most proposals are small, and a few cover the image.
    extents = np.exp(draw.random.uniform(np.log(0.04), 0, (count, 1))) * [width, height]
    corners = draw.random.random((count, 2)) * ([width, height] - extents)
    boxes = Axis("boxes", count)
    places = draw.given(np.hstack([corners, corners + extents], dtype=np.float32), boxes, 4)
    images = draw.uniform(0, 1, boxes, dtype=np.int64)
    how = {"output_height": side, "output_width": side, "sampling_ratio": draw.pick(0, 2)}
    return draw.node("RoiAlign", draw.input(*shape), places, images, **how)
