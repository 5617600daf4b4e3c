import itertools
import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import graphkiln
from graphkiln import InputError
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
    run,
)

X = random(2, 3, 5, 8)
ALIGNMENTS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def scaled(x, *scales, **keywords):
    return variant("Resize", x, None, [1.0, 1.0, *map(float, scales)], **keywords)


def sized(x, *sizes, **keywords):
    return variant("Resize", x, None, None, [*x.shape[:2], *sizes], **keywords)


def random_resize(generator):
    x = random(1, 2, *generator.integers(4, 10, 2))
    mode = str(generator.choice(["nearest", "linear", "cubic"]))
    keywords = {"mode": mode, "coordinate_transformation_mode": str(generator.choice(ALIGNMENTS))}
    if mode == "nearest":
        keywords["nearest_mode"] = str(generator.choice(ROUNDINGS))
    else:
        keywords["antialias"] = int(generator.random() < 0.3)
    if mode == "cubic":
        keywords["cubic_coeff_a"] = float(generator.choice([-0.5, -0.75]))
        keywords["exclude_outside"] = int(generator.integers(2))
    sizes = generator.integers(1, 20, 2).tolist()
    if mode == "nearest" and "half_pixel_symmetric" in keywords.values():
        # ONNX Runtime leaves this mode's ties to rounding errors. With sizes, it is "half_pixel".
        same = sized(x, *sizes, **keywords | {"coordinate_transformation_mode": "half_pixel"})
        return sized(x, *sizes, oracle=gives(*same.expected()), **keywords)
    if generator.random() < 0.5:
        return sized(x, *sizes, **keywords)
    return scaled(x, *generator.choice([0.3, 0.5, 0.75, 1, 1.5, 1.7, 2, 3], 2), **keywords)


@seeds
@fixed_and_rarely_open
def test_random_settings(seed, open_axes):
    check_random_variants(random_resize, seed, open_axes)


def test_symmetric_scaling_keeps_the_centre():
    x = random(1, 2, 7, 5)
    rows = np.floor(3 + (np.arange(11) - 5) / 1.7).astype(int)
    how = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "floor"}
    check_variants([scaled(x, 1.7, 0.3, **how, oracle=gives(x[:, :, rows, 2:3]))])


def test_nearest_by_whole_factors():
    settings = itertools.product([*ALIGNMENTS, "tf_half_pixel_for_nn"], ROUNDINGS)
    check_variants(
        scaled(X, 3, 4, coordinate_transformation_mode=alignment, nearest_mode=rounding)
        for alignment, rounding in settings
    )


def exact_neighbours(old, new, scale, alignment, rounding):
    """The standard's formulas, in fractions."""
    half = Fraction(1, 2)
    coordinate = {
        "half_pixel": lambda i: (i + half) / scale - half,
        "half_pixel_symmetric": lambda i: (old - new / scale) / 2 + (i + half) / scale - half,
        "pytorch_half_pixel": lambda i: (i + half) / scale - half if new > 1 else 0,
        "tf_half_pixel_for_nn": lambda i: (i + half) / scale,
        "asymmetric": lambda i: i / scale,
        "align_corners": lambda i: Fraction(i * (old - 1), max(new - 1, 1)),
        "tf_crop_and_resize": lambda i: (old - 1) * (Fraction(i, new - 1) if new > 1 else half),
    }[alignment]
    rounded = {
        "floor": math.floor,
        "ceil": math.ceil,
        "round_prefer_floor": lambda x: math.ceil(x - half),
        "round_prefer_ceil": lambda x: math.floor(x + half),
    }[rounding]
    return [min(max(rounded(coordinate(i)), 0), old - 1) for i in range(new)]


def test_a_tie_between_neighbours():
    x, expected = np.arange(20, dtype=np.float32), np.float32([1, 5, 8, 11, 15, 18])
    how = {"nearest_mode": "round_prefer_ceil", "oracle": gives(expected)}
    check_variants([variant("Resize", x, None, None, [6], **how)])


@pytest.mark.parametrize("alignment", [*ALIGNMENTS, "tf_half_pixel_for_nn", "tf_crop_and_resize"])
@pytest.mark.parametrize("by", ["fixed sizes", "open sizes", "scales", "not_larger"])
def test_nearest_neighbours_are_exact(alignment, by):
    def build(old, new):
        given = {"roi": np.float32([0, 1]), "scales": np.float32([1.75]), "sizes": np.array([new])}
        keywords = {"coordinate_transformation_mode": alignment}
        keywords |= {"keep_aspect_ratio_policy": by} if by == "not_larger" else {}
        names = "x,roi,scales" if by == "scales" else "x,roi,,sizes"
        nodes = [node("Resize", names, x, nearest_mode=x, **keywords) for x in ROUNDINGS]
        inputs = {"x": (np.int32, [old])}
        if new is None:
            inputs["sizes"] = (np.int64, [1])
            del given["sizes"]
        return graphkiln.compile(make_model(nodes, inputs, ROUNDINGS, given))

    cases = [(20, 6), (14, 46), (26, 22)]
    if by != "fixed sizes":
        model = build("n", None)
        cases = [*itertools.product(range(1, 30), range(1, 30, 1 + 30 * (by == "scales")))]
    for old, new in cases:
        feeds, scale = {"x": np.arange(old, dtype=np.int32)}, Fraction(new, old)
        if by == "fixed sizes":
            model = build(old, new)
        else:
            feeds["sizes"] = np.array([new])
        if by == "scales":
            new, scale = old * 7 // 4, Fraction(7, 4)
        for rounding, found in model.run(feeds).items():
            expected = exact_neighbours(old, new, scale, alignment, rounding)
            assert found.tolist() == expected, (old, new, rounding)


@fixed_and_rarely_open
def test_axes_ranks_and_aspect_ratios(open_axes):
    resize = partial(variant, "Resize", mode="linear", oracle=standard)
    check_variants(
        [
            resize(X, None, [2.0, 0.5], axes=[3, 1]),
            resize(X, None, None, [7], axes=[2]),
            resize(X[0, 0, 0], None, [2.5]),
            resize(random(1, 2, 3, 4, 5), None, None, [1, 2, 5, 3, 7]),
            *(
                resize(
                    X,
                    None,
                    None,
                    [7, 7],
                    axes=[2, 3],
                    keep_aspect_ratio_policy=policy,
                    oracle=reference,
                )
                for policy in ("not_larger", "not_smaller")
            ),
            scaled(X, 1, 1, mode="cubic"),
            scaled(X[:0], 2, 2, mode="linear", oracle=gives(random(0, 3, 10, 16))),
        ],
        open_axes,
    )


@fixed_and_rarely_open
def test_crops(open_axes):
    crop = partial(
        variant,
        "Resize",
        X,
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    )
    boxes = np.float32([[0, 0, 0.2, 0.1, 1, 1, 0.9, 0.7], [0, 0, -0.3, 0.8, 1, 1, 1.2, 0.1]])
    check_variants(
        (
            crop(
                box,
                None,
                [2, 3, rows, 6],
                mode=mode,
                open_axes=[0] if open_axes else [],
                oracle=standard,
            )
            for box in boxes
            for mode, rows in [("nearest", 4), ("linear", 1), ("cubic", 5)]
        )
    )


def test_old_opsets():
    variants = []
    for mode in ("nearest", "linear"):
        variants += [
            variant("Upsample", X, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7),
            variant("Upsample", X, [1.0, 1.0, 3.0, 2.0], mode=mode, opset=9),
            variant("Resize", X, [1.0, 1.0, 0.6, 1.7], mode=mode, opset=10),
            variant("Resize", X, random(0), random(0), [2, 3, 4, 9], mode=mode, opset=11),
        ]
    check_variants(variants)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_scales_and_sizes_at_run_time(mode):
    nodes = [
        node("Resize", "x,,scales", "a", mode=mode),
        node("Resize", "x,,,sizes", "b", mode=mode),
    ]
    inputs = {
        "x": (np.float32, [2, 3, "h", "w"]),
        "scales": (np.float32, [4]),
        "sizes": (np.int64, [4]),
    }
    model = make_model(nodes, inputs, ["a", "b"])
    feeds = [
        {
            "x": random(2, 3, h, w),
            "scales": np.float32([1, 1, scale, 2]),
            "sizes": np.array([2, 3, w, 7]),
        }
        for h, w, scale in [(4, 5, 1.7), (9, 2, 0.5)]
    ]
    check_model(model, *feeds)
    with pytest.raises(InputError):
        run(model, {**feeds[0], "scales": np.float32([1, 1, -1, 2])})


def test_integers():
    large, pixels = (
        random(2, 3, 5, 8, dtype=np.int64) + 2**60,
        random(1, 1, 5, 8, dtype=np.uint8) * 28,
    )
    check_variants(
        [
            scaled(large, 2, 1, oracle=gives(large.repeat(2, 2))),
            *(sized(pixels, 7, 11, mode=mode, oracle=standard) for mode in ("linear", "cubic")),
        ]
    )


@other_floats
def test_other_float_types_round_once(dtype):
    # The standard's evaluator has float32 weights, which are exact for these scales.
    check_variants(
        in_type(dtype, scaled(X, 2, 0.5, mode=mode)) for mode in ("nearest", "linear", "cubic")
    )


@refusals(
    (variant("Resize", X), "exactly one of"),
    (variant("Resize", X, None, [2.0, 2.0]), "'scales' must hold 4 values"),
    (variant("Resize", X, None, None, [2, 2]), "'sizes' must hold 4 values"),
    (scaled(X, 0, 1), "a scale must be positive"),
    (sized(X, -1, 1), "-1"),
    (sized(X[..., :0], 5, 1), "an empty axis cannot be enlarged"),
    (scaled(X, 2, 2, mode="area"), "nearest, linear, cubic"),
    (scaled(X, 2, 2, nearest_mode="ceil_if_shrinking"), "'nearest_mode' is"),
    (scaled(X, 2, 2, coordinate_transformation_mode="centre"), "half_pixel"),
    (scaled(X, 2, 2, coordinate_transformation_mode="tf_crop_and_resize"), "needs the input 'roi'"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
