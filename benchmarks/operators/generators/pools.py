"""Pooling, in one to three dimensions."""

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import feature_map


def _pool(
    draw: Draw, op: str, shape: tuple[int, ...], window: int, stride: int, **more: int
) -> str:
    pads = [(window - 1) // 2 if stride < window else 0] * 4
    x = draw.image(*shape)
    y = draw.node(op, x, kernel_shape=[window] * 2, strides=[stride] * 2, pads=pads, **more)
    return draw.after_image(y, shape[1])


@draws(4)
def max_pool(draw: Draw) -> str:
    return _pool(draw, "MaxPool", feature_map(draw), *draw.pick((2, 2), (3, 2), (3, 1)))


@draws(3)
def pyramid(draw: Draw) -> str:
    """The wide windows of a spatial pyramid, and of a keypoint detector's suppression."""
    shape = feature_map(draw, (1, 256, 20, 20), (1, 512, 19, 19), (1, 128, 40, 40))
    return _pool(draw, "MaxPool", shape, draw.pick(5, 9, 13), 1)


@draws(3)
def average_pool(draw: Draw) -> str:
    window, stride = draw.pick((2, 2), (3, 1), (3, 2), (7, 7), (5, 3))
    counts_padding = draw.pick(0, 1)
    return _pool(
        draw, "AveragePool", feature_map(draw), window, stride, count_include_pad=counts_padding
    )


@draws(1)
def oversized_window(draw: Draw) -> str:
    """A global pool, written as a window that is as wide as the channels are many."""
    shape = feature_map(draw, (1, 1280, 7, 7), (1, 1536, 10, 10), (1, 640, 8, 8))
    return _pool(draw, "AveragePool", shape, shape[1], shape[1], ceil_mode=1)


@draws(2)
def global_pool(draw: Draw) -> str:
    shape = feature_map(draw, (1, 2048, 7, 7), (8, 1280, 7, 7), (1, 96, 56, 56), (1, 480, 14, 14))
    op = draw.pick("GlobalAveragePool", "GlobalMaxPool")
    return draw.after_image(draw.node(op, draw.image(*shape)), shape[1])


@draws(2)
def other_ranks(draw: Draw) -> str:
    channels, *extents = draw.pick((128, 4000), (64, 8, 56, 56))
    x = draw.input(Axis("batch", 1), channels, *(Axis(f"n{k}", n) for k, n in enumerate(extents)))
    window, rank = draw.pick(2, 3), len(extents)
    op = draw.pick("MaxPool", "AveragePool")
    return draw.node(op, x, kernel_shape=[window] * rank, strides=[2] * rank)


@draws(1)
def unpool(draw: Draw) -> str:
    """SegNet's pair: a pool that gives its positions, and the operator that undoes it."""
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = draw.input(*feature_map(draw, (1, 64, 112, 112), (1, 128, 64, 64), (1, 256, 40, 40)))
    return draw.node("MaxUnpool", *draw.results(2, "MaxPool", x, **window), **window)
