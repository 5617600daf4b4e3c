from functools import partial

import numpy as np
import pytest

from graphkiln.frontends import import_model
from graphkiln.ir.primitives import Conv
from tests.frontends.onnx.variants import (
    check_random_variants,
    check_refused,
    check_variants,
    fixed_and_rarely_open,
    gives,
    in_type,
    other_floats,
    refusals,
    seeds,
    standard,
    variant,
)
from tests.onnx_models import (
    check_model,
    make_model,
    node,
    operator_model,
    random,
)

X, WEIGHTS = random(2, 4, 7, 8), random(4, 4, 3, 3)


def random_convolution(generator, transposed):
    rank = generator.integers(1, 4)
    taps, strides = generator.integers(1, 5, rank), generator.integers(1, 4, rank)
    dilations = generator.choice([1, 1, 1, 2], rank)
    groups, depth, width = (int(n) for n in generator.integers(1, 4, 3))
    if transposed and generator.random() < 0.4:
        taps = strides * generator.integers(1, 3, rank)
    attributes = {"strides": strides.tolist(), "group": groups}
    if generator.random() < 0.25:
        # ONNX Runtime has no automatic padding for dilated windows, or those shorter than a stride.
        taps = np.maximum(taps, strides)
        attributes["auto_pad"] = str(generator.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attributes["dilations"] = dilations.tolist()
        attributes["pads"] = generator.integers(0, 3, 2 * rank).tolist()
        if transposed:
            attributes["output_padding"] = generator.integers(0, strides).tolist()
    spatial = generator.integers(1, 4, rank) + (4 if transposed else (taps - 1) * dilations)
    channels = (groups * depth, width) if transposed else (groups * width, depth)
    bias = random(groups * width) if generator.random() < 0.5 else None
    return variant(
        "ConvTranspose" if transposed else "Conv",
        random(2, groups * depth, *spatial),
        random(*channels, *taps),
        bias,
        constant=(1, 2),
        **attributes,
    )


@seeds
@fixed_and_rarely_open
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
def test_random_convolutions(transposed, seed, open_axes):
    check_random_variants(partial(random_convolution, transposed=transposed), seed, open_axes)


def test_edges():
    transposed = partial(variant, "ConvTranspose", X, strides=[2, 2])
    check_variants(
        [
            variant("Conv", X, WEIGHTS, random(4), kernel_shape=[3, 3], opset=7),
            variant("Conv", X, WEIGHTS, dilations=[2, 1], auto_pad="SAME_LOWER", oracle=standard),
            variant("Conv", X[:0], WEIGHTS, oracle=gives(random(0, 4, 5, 6))),
            variant("Conv", X[..., :1, :1], WEIGHTS, pads=[4, 1, 4, 1]),
            *(
                transposed(weights, output_shape=shape)
                for weights in (WEIGHTS, WEIGHTS[..., :2, :2])
                for shape in ([13, 16], [15, 17])
            ),
            transposed(WEIGHTS, output_shape=[14, 16], auto_pad="SAME_UPPER"),
            transposed(random(4, 1, 4, 4), group=4, pads=[1, 1, 1, 1]),
            transposed(random(4, 2, 2, 2), pads=[5, 0, 0, 5]),
            variant("ConvTranspose", X[..., :1, :1], random(4, 2, 4, 4), strides=[2, 2]),
        ]
    )


def test_one_model_serves_every_size():
    nodes = [
        node("Conv", "x,odd", "a", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("ConvTranspose", "x,odd", "b", strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
        node("ConvTranspose", "x,even", "c", strides=[2, 2], pads=[1] * 4),
    ]
    weights = {"odd": WEIGHTS, "even": random(4, 2, 4, 4)}
    model = make_model(nodes, {"x": (np.float32, ["n", 4, "h", "w"])}, ["a", "b", "c"], weights)
    check_model(model, *({"x": random(2, 4, h, w)} for h, w in [(1, 2), (4, 5), (9, 6)]))


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(4, 2, 1), (3, 2, 1), (1, 2, 1), (3, 2, 2), (3, 1, 2)]
)
def test_transposed_convolution_multiplies_by_no_inserted_zeros(taps, stride, dilation):
    x, weights = random(1, 4, 200), random(4, 3, taps)
    model, _ = operator_model("ConvTranspose", x, weights, strides=[stride], dilations=[dilation])
    (result,) = (y for y in import_model(model).graph.tensors() if isinstance(y.op, Conv))
    products = result.shape[1] * result.op.weights.size
    assert products <= 1.03 * x.shape[2] * weights.size


def test_infinity_reaches_only_the_results_that_it_touches():
    x = random(1, 2, 6)
    x[0, 0, 3] = np.inf
    check_variants(
        [
            variant("Conv", x, random(2, 2, 3), pads=[1, 1]),
            *(variant("ConvTranspose", x, random(2, 2, taps), strides=[2]) for taps in (1, 3, 4)),
        ]
    )


@other_floats
def test_other_float_types_round_once(dtype):
    variants = [
        variant(name, X, WEIGHTS, random(4), strides=[stride] * 2)
        for name in ("Conv", "ConvTranspose")
        for stride in (2, 3)
    ]
    check_variants(in_type(dtype, each) for each in variants)


@refusals(
    (variant("Conv", X, random(4, 3, 3, 3)), "the channels must agree"),
    (variant("Conv", X, random(3, 2, 3, 3), group=2), "3 filters do not make 2 groups"),
    (variant("Conv", X, WEIGHTS, kernel_shape=[2, 2]), "do not fit a window"),
    (variant("Conv", X, WEIGHTS[0]), "needs a tensor of rank 3"),
    (variant("Conv", X, WEIGHTS, random(3)), "one value for each channel"),
    (variant("Conv", X, WEIGHTS, dilations=[4, 4]), "a window of 9 does not fit in 7"),
    (variant("Conv", X, WEIGHTS, open_axes=True), "need a fixed shape"),
    (variant("ConvTranspose", X, WEIGHTS, group=3), "4 channels do not make 3 groups"),
    (variant("ConvTranspose", X, random(3, 1, 3, 3), group=3), "the channels must agree"),
    (variant("ConvTranspose", X, WEIGHTS, pads=[5, 0, 5, 0]), "the padding leaves"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
