"""Normalisations, as single operators and as exporters write them out."""

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Draw
from benchmarks.operators.shapes import feature_map, sequence


@draws(2)
def layer_norm(draw: Draw) -> str:
    *_, width = shape = sequence(draw)
    x = draw.input(*shape)
    if draw.pick(False, True):
        x = draw.node("Add", x, draw.input(*shape))
    return draw.node("LayerNormalization", x, draw.weights(width), draw.weights(width))


@draws(2)
def rms_norm(draw: Draw) -> str:
    shape = sequence(draw)
    x, scale = draw.input(*shape), draw.weights(shape[-1])
    if draw.pick(False, True):
        draw.opset = 23
        return draw.node("RMSNormalization", x, scale)
    mean = draw.node("ReduceMean", draw.node("Pow", x, 2.0), [-1])
    return draw.node(
        "Mul", draw.node("Div", x, draw.node("Sqrt", draw.node("Add", mean, 1e-6))), scale
    )


@draws(2)
def exported_group_norm(draw: Draw) -> str:
    _, channels, _, _ = shape = feature_map(draw)
    x, groups = draw.image(*shape), draw.pick(8, 32)
    y = draw.reshape(x, 0, groups, -1)
    y = draw.node("InstanceNormalization", y, [1.0] * groups, [0.0] * groups)
    y = draw.node("Mul", draw.reshape(y, *shape), draw.weights(channels, 1, 1))
    return draw.after_image(draw.node("Add", y, draw.weights(channels, 1, 1)), channels)


@draws(4)
def image_norm(draw: Draw) -> str:
    _, channels, _, _ = shape = feature_map(draw)
    x, affine = draw.image(*shape), [draw.weights(channels), draw.weights(channels)]
    op, operands, attributes = draw.pick(
        ("InstanceNormalization", affine, {}),
        ("GroupNormalization", affine, {"num_groups": 32}),
        ("BatchNormalization", [*affine, [0.1] * channels, [1.5] * channels], {}),
        ("LRN", [], {"size": 5}),
    )
    return draw.after_image(draw.node(op, x, *operands, **attributes), channels)


@draws(1)
def channel_norm(draw: Draw) -> str:
    """ConvNeXt's layer norm, over the channels of a channels-first image."""
    _, channels, _, _ = shape = feature_map(draw)
    x = draw.node("Transpose", draw.image(*shape), perm=[0, 2, 3, 1])
    x = draw.node("LayerNormalization", x, draw.weights(channels), draw.weights(channels))
    return draw.after_image(draw.node("Transpose", x, perm=[0, 3, 1, 2]), channels)


@draws(2)
def unit_length(draw: Draw) -> str:
    shape, axis = draw.pick((sequence(draw), -1), (feature_map(draw), 1))
    return draw.node("LpNormalization", draw.input(*shape), axis=axis, p=2)
