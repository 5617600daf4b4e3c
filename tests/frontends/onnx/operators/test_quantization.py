"""Quantisation, and the small storage types."""

import numpy as np
import pytest
from onnx import helper

from graphkiln.ops.quantization.small_types import SMALL_TYPES
from tests.frontends.onnx.variants import (
    check_refused,
    check_variants,
    fixed_and_open,
    gives,
    refusals,
    standard,
    variant,
)
from tests.onnx_models import assert_same, make_model, node, random, run

X = random(2, 3, 5) * 40
SCALE, SCALES = np.float32(0.25), np.float32([0.5, 0.1, 2])
FLOATS = [x for x in SMALL_TYPES if x.name.startswith("float") and "e8m0" not in x.name]


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@fixed_and_open
def test_quantize_and_dequantize(open_axes):
    blocks, ties = abs(random(2, 3, 3)) + 0.1, np.arange(-9, 9, dtype=np.float32) / 8
    variants = [
        variant("QuantizeLinear", X, SCALE),
        variant("QuantizeLinear", ties, SCALE, np.int8(3)),
        variant(
            "QuantizeLinear",
            np.float32([np.inf, -np.inf, 1e30]),
            SCALE,
            oracle=gives(np.uint8([255, 0, 255])),
        ),
        variant("QuantizeLinear", X * 900, SCALE, output_dtype=type_code(np.int16)),
        variant("DequantizeLinear", np.int32([2**30, -7]), SCALE),
        *(variant("DynamicQuantizeLinear", x, outputs=3) for x in (X, abs(X), -abs(X), X * 0)),
    ]
    for dtype in (np.uint8, np.int8, np.uint16):
        for operator, x in (
            ("QuantizeLinear", X),
            ("DequantizeLinear", codes(2, 3, 5, dtype=dtype)),
        ):
            variants += [
                variant(operator, x, SCALES, codes(3, dtype=dtype), axis=-2),
                variant(operator, x, blocks, codes(2, 3, 3, dtype=dtype), axis=2, block_size=2),
            ]
    check_variants(variants, open_axes)


def test_integer_products():
    a, b, zero = codes(2, 3, 40), codes(40, 3, dtype=np.int8), np.uint8(120)
    image, filters = codes(2, 4, 6, 7), codes(3, 4, 3, 2, dtype=np.int8)
    rows = (a[0].astype(np.int32) - codes(3)[:, None]) @ b.astype(np.int32)
    window = {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2], "oracle": standard}
    weights, result = (SCALES, codes(3, dtype=np.int8)), (np.float32(197), zero)
    check_variants(
        [
            variant("MatMulInteger", a, b, oracle=gives(a.astype(np.int32) @ b.astype(np.int32))),
            variant("MatMulInteger", a, codes(40, 3), zero, codes(3)),
            variant("MatMulInteger", a[0], b, codes(3), oracle=gives(rows)),
            variant("QLinearMatMul", a, SCALE, zero, b, *weights, *result, oracle=standard),
            variant("ConvInteger", image, filters, zero, np.int8(-3), **window),
            variant("ConvInteger", image, codes(6, 2, 3, 3), zero, group=2, auto_pad="SAME_LOWER"),
            variant(
                "QLinearConv",
                image,
                SCALE,
                zero,
                filters,
                *weights,
                *result,
                np.int32([900, -5000, 7]),
                **window,
            ),
        ]
    )


@pytest.mark.parametrize("source", [np.float32, pytest.param(np.float64, marks=pytest.mark.full)])
def test_small_floats_round_as_ml_dtypes_does(source):
    """Every value, every tie, and both neighbours of each."""
    nodes, feeds, expected = [], {}, {}
    for dtype in FLOATS:
        values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        finite = np.unique(values[np.isfinite(values)])
        beyond = finite[-1] + (finite[-1] - finite[-2]) * np.float32([0.5, 1, 1000, np.inf])
        x = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, beyond, -beyond])
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
        x = np.append(x, np.float32([np.nan] if np.isnan(values).any() else []))
        feeds[dtype.name] = x.astype(source)
        for saturate in (0, 1):
            name = f"{dtype}_{saturate}"
            nodes += [
                node("Cast", dtype.name, f"small_{name}", to=type_code(dtype), saturate=saturate),
                node("Cast", f"small_{name}", name, to=1),
            ]
            limited = x.clip(finite[0], finite[-1]) if saturate else x
            expected[name] = limited.astype(dtype).astype(np.float32)
    results = run(make_model(nodes, feeds, list(expected), opset=25), feeds)
    assert_same(results, list(expected.values()), 0, 0)


def test_storage_types_as_inputs_and_outputs():
    variants, newest = [], {"opset": 26, "rtol": 0, "atol": 0}
    for dtype in (x for x in SMALL_TYPES if "int" in x.name):
        whole = np.arange(-20, 20)
        small = whole.astype(dtype)
        variants += [
            variant("Cast", whole, to=type_code(dtype), oracle=gives(small), **newest),
            variant("Cast", small, to=7, oracle=gives(small.astype(int)), **newest),
            variant("QuantizeLinear", X / 40, SCALE, small[21], oracle=standard, **newest),
        ]
    powers = np.float32([1, 1.4, 1.5, 3, 0.3])
    scales = {"up": [1, 2, 2, 4, 0.5], "down": [1, 1, 1, 2, 0.25], "nearest": [1, 1, 2, 4, 0.25]}
    for mode, rounded in scales.items():
        oracle = gives(np.array(rounded, SMALL_TYPES[-1]))
        variants.append(variant("Cast", powers, to=24, round_mode=mode, oracle=oracle, **newest))
    eight = codes(9) % 100
    variants += [
        variant("BitCast", eight, to=17, oracle=gives(eight.view(FLOATS[0])), **newest),
        variant("BitCast", X, to=6, constant=[0], oracle=gives(X.view(np.int32)), **newest),
    ]
    numbers = np.append(X, [-0.0, np.inf])
    for source, target in (("f4", "i4"), ("f8", "u8"), ("f2", "i2"), ("f2", "bfloat16")):
        given = numbers.astype(source)
        for a, b in ((given, given.view(target)), (given.view(target), given)):
            to = helper.np_dtype_to_tensor_dtype(b.dtype)
            variants.append(variant("BitCast", a, to=to, oracle=gives(b), **newest))
    check_variants(variants)


@refusals(
    (variant("QuantizeLinear", X, SCALES, axis=2), "must fit the data"),
    (variant("QuantizeLinear", X, X), "block size of 0"),
    (variant("QuantizeLinear", X, SCALE, np.int8(0), output_dtype=2), "the zero point has"),
    (variant("BitCast", X, to=7, opset=26), "same number of bits"),
)
def test_refusals(bad, message):
    check_refused(bad, message)
