import numpy as np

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
    random,
    reference,
)

X = random(2, 3, 7, 8)


def _overhang_as_padding(x, pads, **attributes):
    """An oracle that pools without padding, over a tensor with more than enough zeros around it."""
    (usual,) = variant("AveragePool", x, pads=pads, **attributes).expected()
    ends = np.reshape(pads, (2, -1)).T + np.array([0, 8])
    (larger,) = variant("AveragePool", np.pad(x, [(0, 0), (0, 0), *ends]), **attributes).expected()
    return gives(larger[tuple(map(slice, usual.shape))])


def random_pooling(generator):
    rank = generator.integers(1, 4)
    taps, strides, dilations = (generator.integers(1, most + 1, rank) for most in (3, 3, 2))
    spatial = (taps - 1) * dilations + generator.integers(1, 6, rank)
    attributes = {"kernel_shape": taps.tolist(), "strides": strides.tolist()}
    if generator.random() < 0.25:
        # ONNX Runtime's padding goes negative, where it should stop at zero, for shorter windows.
        attributes["kernel_shape"] = np.maximum(taps, strides).tolist()
        attributes["auto_pad"] = str(generator.choice(["SAME_UPPER", "SAME_LOWER"]))
    else:
        attributes["dilations"] = dilations.tolist()
        attributes["pads"] = generator.integers(0, np.tile(taps, 2)).tolist()
        attributes["ceil_mode"] = int(generator.integers(2))
    x, flag = random(2, 3, *spatial), int(generator.integers(2))
    match generator.integers(3):
        case 0:
            return variant("MaxPool", np.round(x), outputs=2, storage_order=flag, **attributes)
        case 1:
            return variant("LpPool", x, p=int(generator.integers(1, 4)), **attributes)
    # ONNX Runtime departs from the standard where a dilated window overhangs.
    disputed = flag and attributes.get("ceil_mode") and dilations.max() > 1
    return variant(
        "AveragePool",
        x,
        count_include_pad=flag,
        oracle=_overhang_as_padding(x, **attributes) if disputed else reference,
        **attributes,
    )


@seeds
@fixed_and_rarely_open
def test_random_windows(seed, open_axes):
    check_random_variants(random_pooling, seed, open_axes)


@fixed_and_rarely_open
def test_edges(open_axes):
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    overhanging = {**window, "ceil_mode": 1, "count_include_pad": 1}
    check_variants(
        [
            variant("MaxPool", X, **window, auto_pad="VALID"),
            variant(
                "MaxPool",
                X,
                **window,
                dilations=[2, 1],
                auto_pad="SAME_LOWER",
                oracle=gives(_dilated_same_lower(X)),
            ),
            variant("MaxPool", X[:0], **window),
            variant("AveragePool", X, **overhanging),
            variant("AveragePool", X, **overhanging, dilations=[1, 2], oracle=standard),
            variant("AveragePool", X[..., :2, :2], **overhanging, pads=[1, 1, 1, 1]),
            variant("MaxPool", X, **window, pads=[1, 0, 1, 2], opset=7),
            variant("AveragePool", X, **window, pads=[1, 0, 1, 2], opset=7),
        ],
        open_axes,
    )


@fixed_and_rarely_open
def test_a_window_far_larger_than_its_image_visits_only_the_image(open_axes):
    window = {"kernel_shape": [10**6] * 2, "strides": [10**6] * 2, "ceil_mode": 1}
    check_variants(
        [
            variant("AveragePool", X, **window, oracle=gives(X.mean((2, 3), keepdims=True))),
            variant("MaxPool", X, kernel_shape=[99, 99], pads=[49, 49, 44, 43]),
        ],
        open_axes,
    )


def _dilated_same_lower(x):
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (1, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 3), (2, 3))
    return windows[:, :, ::2, ::2, ::2].max((4, 5))


def test_one_model_serves_every_size():
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    nodes = [
        node("MaxPool", "x", "a", **window, ceil_mode=1, pads=[1, 1, 1, 1]),
        node("AveragePool", "x", "b", **window, auto_pad="SAME_UPPER"),
    ]
    model = make_model(nodes, {"x": (np.float32, ["n", 3, "h", "w"])}, ["a", "b"])
    check_model(model, *({"x": random(2, 3, h, w)} for h, w in [(1, 2), (4, 5), (9, 6)]))


@fixed_and_rarely_open
def test_global_pooling(open_axes):
    images = [X, X[..., 0], random(2, 3, 2, 3, 4)]
    variants = [
        variant(f"Global{name}Pool", x) for name in ("Max", "Average", "Lp") for x in images
    ]
    check_variants([*variants, variant("GlobalLpPool", X, p=3)], open_axes)


def test_integers_nan_and_infinity():
    x = np.float32([[[-np.inf, -np.inf, 1, np.nan, np.inf, 2]]])
    window = {"kernel_shape": [2], "strides": [2]}
    largest = np.float32([[[-np.inf, np.nan, np.inf]]])
    check_variants(
        [
            variant(
                "MaxPool", x, **window, outputs=2, oracle=gives(largest, np.array([[[0, 3, 4]]]))
            ),
            variant("AveragePool", x, **window, oracle=gives(largest)),
            *(
                variant("MaxPool", random(2, 3, 9, dtype=dtype), **window, pads=[1, 1])
                for dtype in (np.int8, np.uint8)
            ),
        ]
    )


@other_floats
def test_other_float_types_round_once(dtype):
    variants = [variant(f"{name}Pool", X, kernel_shape=[3, 2]) for name in ("Max", "Average", "Lp")]
    check_variants(in_type(dtype, each) for each in (*variants, variant("GlobalAveragePool", X)))


@fixed_and_rarely_open
def test_unpooling(open_axes):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    even = variant("MaxPool", X[:, :, :6], outputs=2, **window).expected()
    odd = variant("MaxPool", X, outputs=2, **window).expected()
    check_variants(
        [
            variant("MaxUnpool", *even, **window),
            variant("MaxUnpool", *odd, list(X.shape), **window),
        ],
        open_axes,
    )


@refusals(
    (variant("MaxPool", X, kernel_shape=[2]), "needs a tensor of rank 3"),
    (variant("MaxPool", X), "kernel_shape"),
    (variant("MaxPool", X, kernel_shape=[9, 2]), "a window of 9 does not fit in 7"),
    (variant("MaxPool", X, kernel_shape=[9, 2], open_axes=True), "a window of 9 does not fit in 7"),
    (variant("MaxPool", X, kernel_shape=[2, 2], strides=[0, 1]), "must be positive"),
    (variant("AveragePool", X, kernel_shape=[2, 2], pads=[1, 1]), "'pads' must hold 4 values"),
    (variant("AveragePool", X, kernel_shape=[2, 2], pads=[0, -1, 0, 0]), "cannot be negative"),
    (variant("AveragePool", X, kernel_shape=[2, 2], auto_pad="SAME"), "SAME_UPPER"),
    (variant("LpPool", X, kernel_shape=[2, 2], p=0), "order must be positive"),
    (variant("MaxUnpool", random(1, 1, 1), np.array([[[2]]]), kernel_shape=[2]), "out of range"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
