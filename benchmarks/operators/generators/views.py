"""Operators that only move elements."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import any_shape, feature_map, matrix, sequence

_TO_THE_END = 2**63 - 1


@draws(6)
def transpose(draw: Draw) -> str:
    batch, channels, height, width = image = feature_map(draw)
    tokens = sequence(draw)
    shape, order = draw.pick(
        (image, [0, 2, 3, 1]),
        ((batch, height, width, channels), [0, 3, 1, 2]),
        ((batch, Axis("height", 480), Axis("width", 640), 3), [0, 3, 1, 2]),
        (tokens, [0, 2, 1]),
        ((*tokens[:2], tokens[2] // 64, 64), draw.pick([0, 2, 1, 3], [0, 2, 3, 1])),
        (matrix(draw), [1, 0]),
    )
    dtype = draw.pick(np.float32, np.float32, np.float32, np.float16, np.uint8, np.int64)
    return draw.node("Transpose", draw.input(*shape, dtype=dtype), perm=order)


@draws(2)
def tile(draw: Draw) -> str:
    shape = draw.pick(sequence, feature_map)(draw)
    repeats = [1] * len(shape)
    for axis in draw.pick([-1], [-2], [-2, -1], [0]):
        repeats[axis] = 2
    return draw.node("Tile", draw.input(*shape), repeats)


@draws(2)
def repeat_kv(draw: Draw) -> str:
    heads, repeats, size = draw.pick((2, 7, 64), (8, 4, 128), (3, 3, 64), (4, 8, 64))
    batch, length = Axis("batch", 1), Axis("length", draw.pick(200, 512, 1000))
    x = draw.node("Unsqueeze", draw.input(batch, heads, length, size), [2])
    x = draw.node("Expand", x, draw.shape(batch, heads, repeats, length, size))
    return draw.reshape(x, batch, heads * repeats, length, size)


@draws(2)
def window_partition(draw: Draw) -> str:
    """Swin's, on channels-last tokens, with or without its shift."""
    side, channels, window = draw.pick((56, 96, 7), (28, 192, 7), (64, 128, 8), (48, 256, 12))
    batch = Axis("batch", 1)
    x = draw.input(batch, Axis("height", side), Axis("width", side), channels)
    for axis in draw.pick((), (1, 2)):
        ranges = ((window // 2, _TO_THE_END), (0, window // 2))
        parts = [draw.node("Slice", x, [start], [end], [axis]) for start, end in ranges]
        x = draw.node("Concat", *parts, axis=axis)
    down, across = (
        draw.node("Div", draw.node("Shape", x, start=k, end=k + 1), window) for k in (1, 2)
    )
    split = draw.node("Concat", [-1], down, [window], across, [window, channels], axis=0)
    x = draw.node("Transpose", draw.node("Reshape", x, split), perm=[0, 1, 3, 2, 4, 5])
    return draw.reshape(x, -1, window * window, channels)


@draws(2)
def channel_shuffle(draw: Draw) -> str:
    batch, channels, height, width = shape = feature_map(draw)
    groups = draw.pick(2, 4)
    x = draw.reshape(draw.image(*shape), batch, groups, channels // groups, height, width)
    x = draw.node("Transpose", x, perm=[0, 2, 1, 3, 4])
    return draw.after_image(draw.reshape(x, *shape), channels)


@draws(3)
def pixel_shuffle(draw: Draw) -> str:
    shape = feature_map(draw, (1, 64, 56, 56), (1, 256, 40, 40), (1, 48, 128, 128))
    x, block, mode = draw.image(*shape), draw.pick(2, 4), draw.pick("CRD", "DCR", None)
    if mode is None:
        return draw.after_image(draw.node("SpaceToDepth", x, blocksize=block), shape[1] * block**2)
    y = draw.node("DepthToSpace", x, blocksize=block, mode=mode)
    return draw.after_image(y, shape[1] // block**2)


@draws(4)
def pad(draw: Draw) -> str:
    shape, mode = feature_map(draw), draw.pick("constant", "reflect", "edge", "wrap")
    before, after = draw.pick((1, 1), (0, 1), (3, 3))
    pads = [0, 0, before, before, 0, 0, after, after]
    return draw.after_image(draw.node("Pad", draw.image(*shape), pads, mode=mode), shape[1])


@draws(4)
def slices(draw: Draw) -> str:
    shape = any_shape(draw)
    axis = draw.pick(-1, 1)
    start, end, step = draw.pick(
        (1, _TO_THE_END, 1), (0, shape[axis] // 2, 1), (0, _TO_THE_END, 2), (-1, -_TO_THE_END, -1)
    )
    return draw.node("Slice", draw.input(*shape), [start], [end], [axis], [step])


@draws(3)
def concat(draw: Draw) -> str:
    shape, dtype = any_shape(draw), draw.pick(np.float32, np.float32, np.float16)
    axis = draw.pick(1, -1, None)
    if axis is None:  # A stack of coordinates.
        shape, axis = (*shape[:-1], min(shape[-1], 64), 1), -1
    pieces = [draw.input(*shape, dtype=dtype) for _ in range(draw.pick(2, 3, 4))]
    return draw.node("Concat", *pieces, axis=axis)


@draws(2)
def split(draw: Draw) -> list[str]:
    shape, axis = draw.pick((feature_map(draw), 1), (sequence(draw), -1))
    count = draw.pick(2, 4)
    return draw.results(count, "Split", draw.input(*shape), axis=axis, num_outputs=count)


@draws(1)
def triangle(draw: Draw) -> str:
    length = Axis("length", draw.pick(128, 448, 1024))
    return draw.node("Trilu", draw.input(Axis("batch", 2), length, length), upper=draw.pick(0, 1))
