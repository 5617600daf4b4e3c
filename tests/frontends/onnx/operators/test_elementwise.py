import math

import numpy as np
import pytest

from tests.frontends.onnx.variants import (
    BFLOAT16,
    SPECIAL,
    check_refused,
    check_variants,
    fixed_and_open,
    gives,
    in_type,
    other_floats,
    refusals,
    standard,
    variant,
)
from tests.onnx_models import (
    operator_model,
    random,
    run,
)

X = random(3, 37)
ANYWHERE = (
    "Abs Neg Sign Floor Ceil Round Exp Erf Sigmoid Softplus Sin Cos Tan Atan Sinh Cosh "
    "Tanh Asinh Relu HardSwish Mish Softsign Reciprocal IsNaN IsInf"
)
INTEGERS = [np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)]


def unary():
    yield from (variant(name, X) for name in ANYWHERE.split())
    yield from (variant(name, np.abs(X) + 1) for name in ("Sqrt", "Log", "Acosh"))
    yield from (variant(name, np.tanh(X)) for name in ("Asin", "Acos", "Atanh"))


def activations(x):
    return [
        variant("LeakyRelu", x, alpha=0.25),
        variant("ThresholdedRelu", x, alpha=0.5),
        variant("Elu", x, alpha=2.0),
        variant("Selu", x, alpha=2.0, gamma=3.0),
        variant("Celu", x, alpha=2.0),
        variant("HardSigmoid", x, alpha=0.25, beta=0.375),
        variant("Shrink", x, lambd=0.75, bias=0.25),
    ]


@fixed_and_open
def test_functions_of_one_operand(open_axes):
    check_variants(unary(), open_axes)


def test_activations_with_given_and_usual_attributes():
    usual = [variant(each.operator, X) for each in activations(X)]
    check_variants(
        [
            *activations(X),
            *usual,
            variant("Gelu", X),
            variant("Gelu", X, approximate="tanh"),
            variant("PRelu", X, random(37)),
            variant("PRelu", X, random(3, 1)),
            variant("Swish", X, alpha=1.5, opset=24, oracle=standard),
            variant("Expm1", X * 1e-6, opset=29, atol=0, oracle=gives(np.expm1(X * 1e-6))),
            variant("Log1p", X * 1e-6, opset=29, atol=0, oracle=gives(np.log1p(X * 1e-6))),
        ]
    )


@other_floats
def test_other_float_types_round_once(dtype):
    # The standard's evaluator has only float32 formulas for these two.
    wide = X.astype(dtype).astype(float)
    exact = {"Erf": np.vectorize(math.erf)(wide), "HardSwish": wide * np.clip(wide / 6 + 0.5, 0, 1)}
    single = [in_type(dtype, each, exact.get(each.operator)) for each in unary()]
    binary = [variant(name, X, random(37)) for name in ("Add", "Div", "Max", "Mean", "Less")]
    check_variants([*single, *(in_type(dtype, each) for each in (*activations(X), *binary))])


def test_nan_and_infinity():
    names = "Abs Neg Floor Ceil Round Exp Log Sqrt Erf Tanh Sin Relu Reciprocal Sign IsNaN"
    grid = SPECIAL[:, None], SPECIAL
    check_variants(
        [
            *(variant(name, SPECIAL, oracle=standard) for name in names.split()),
            *(
                variant(name, *grid, oracle=standard)
                for name in ("Add", "Mul", "Div", "Max", "Min", "Equal", "GreaterOrEqual")
            ),
            *(
                variant("IsInf", SPECIAL, detect_negative=a, detect_positive=b)
                for a in (0, 1)
                for b in (0, 1)
            ),
            *(
                variant(name, SPECIAL, oracle=standard)
                for name in ("LeakyRelu", "Elu", "HardSigmoid")
            ),
            variant("Clip", SPECIAL, -2.0, 2.0, oracle=standard),
            variant(
                "Softplus",
                SPECIAL,
                oracle=gives(np.float32([np.nan, np.inf, 0, *np.logaddexp(SPECIAL[3:], 0)])),
            ),
        ]
    )


@fixed_and_open
def test_broadcasting(open_axes):
    pairs = [((2, 1, 5), (3, 1)), ((), (4,)), ((), ()), ((0, 3), (1, 3)), ((2, 0), ())]
    variants = []
    for left, right in pairs:
        a, b = random(*left), random(*right, seed=1)
        variants += [variant(name, a, b) for name in ("Sub", "Div", "Greater", "LessOrEqual")]
        variants.append(variant("Where", random(*right, dtype=bool), a, b))
    many = random(2, 1, 5), random(3, 1), random(5)
    variants += [variant(name, *many) for name in ("Sum", "Mean", "Max", "Min")]
    check_variants([*variants, variant("Sum", X), variant("Mean", X)], open_axes)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_and_wrap(dtype):
    limits = np.iinfo(dtype)
    generator = np.random.default_rng(0)
    a, b = generator.integers(limits.min, limits.max, (2, 37), dtype, endpoint=True)
    small = random(37, dtype=dtype)
    divisor, shift = np.where(small == 0, 7, small), np.abs(small) % 8
    truncated = [
        abs(int(x)) // abs(int(y)) * (-1 if (x < 0) != (y < 0) else 1)
        for x, y in zip(a, divisor, strict=True)
    ]
    functions = {
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Max": np.maximum,
        "Less": np.less,
        "BitwiseAnd": np.bitwise_and,
        "BitwiseOr": np.bitwise_or,
        "BitwiseXor": np.bitwise_xor,
    }
    check_variants(
        [
            *(
                variant(name, a, b, oracle=gives(function(a, b)))
                for name, function in functions.items()
            ),
            variant("Div", a, divisor, oracle=gives(np.array(truncated, dtype))),
            variant("Mod", a, divisor, oracle=gives(a % divisor)),
            variant("Mod", a, divisor, fmod=1, oracle=gives(np.fmod(a, divisor))),
            variant("Pow", a, shift, oracle=gives(a**shift)),
            variant("BitShift", a, shift, direction="LEFT", oracle=gives(a << shift)),
            variant("BitShift", a, shift, direction="RIGHT", oracle=gives(a >> shift)),
            variant("BitwiseNot", a, oracle=gives(~a)),
            variant("Abs", a, oracle=gives(np.abs(a))),
            variant("Sign", a, oracle=gives(np.sign(a))),
            variant("Clip", a, b[0], oracle=gives(np.maximum(a, b[0]))),
            variant("Shrink", small, lambd=1.5, bias=1.0),
        ]
    )


def test_logic():
    a, b = random(3, 37, dtype=bool), random(37, dtype=bool)
    check_variants(
        [variant("Not", a), *(variant(name, a, b) for name in ("And", "Or", "Xor", "Equal"))]
    )


def test_powers():
    positive, whole = np.abs(X) + 0.5, random(37, dtype=np.int64)
    check_variants(
        [
            *(
                variant("Pow", positive, power)
                for power in (1.0, 2.0, 3.0, 0.5, -0.5, -0.75, -1.0, 1.7, 0.0)
            ),
            variant("Pow", X, 3),
            variant("Pow", X[0], [[2.0]]),
            variant("Pow", X, whole),
            variant("Pow", positive, X),
            variant("Pow", X, X),
            variant("Pow", np.abs(whole), np.float32(1.25)),
            variant("Pow", whole.astype(np.int32), 3),
            variant("Mod", X * 10, positive, fmod=1),
        ]
    )


def test_clip():
    check_variants(
        [
            variant("Clip", X, min=-0.5, max=0.25, opset=7),
            variant("Clip", X, max=0.25, opset=7),
            variant("Clip", X),
            variant("Clip", X, 0.5),
            variant("Clip", X, None, np.float32(0.5)),
            variant("Clip", X, 1.0, -1.0),
        ]
    )


def test_casts():
    types = {
        1: "f4",
        2: "u1",
        3: "i1",
        5: "i2",
        6: "i4",
        7: "i8",
        9: "?",
        10: "f2",
        11: "f8",
        13: "u8",
    }
    values = np.abs(X * 30)
    check_variants(
        [
            *(variant("Cast", values, to=code) for code in types),
            *(variant("Cast", values.astype(dtype), to=1) for dtype in types.values()),
            variant("Cast", X, to=16, rtol=0, atol=0, oracle=gives(X.astype(BFLOAT16))),
            variant("Cast", np.array([2**53 + 1, -(2**40) - 3]), to=6),
            variant("Cast", SPECIAL, to=9),
            variant("CastLike", X * 30, np.int32(0)),
        ]
    )


@refusals(
    (variant("Add", random(2, 3), random(4)), "do not broadcast"),
    (variant("Add", X, X.astype(np.float64)), "different types"),
    (variant("Exp", np.arange(3)), "not defined for int64"),
    (variant("Where", X, X, X), "type bool"),
    (variant("Gelu", X, approximate="fast"), "must be one of none, tanh"),
    (variant("BitShift", np.uint8(1), np.uint8(1), direction="UP"), "LEFT, RIGHT"),
    (variant("Clip", X, [0.0, 1.0]), "'min' must hold one value"),
    (variant("Relu", X, alpha=1.0), "'alpha' is not supported"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)


def test_fractional_powers_of_minus_infinity_and_minus_zero():
    x = np.float32([-np.inf, -0.0, 0.0, 16, -16, np.inf])
    rising, falling = [np.inf, 0, 0, 4, np.nan, np.inf], [0, np.inf, np.inf, 0.25, np.nan, 0]
    check_variants(
        variant("Pow", x, np.float32(power), constant=[1], oracle=gives(np.float32(expected)))
        for power, expected in [(0.5, rising), (-0.5, falling)]
    )


def test_a_slope_is_not_rounded_to_float16():
    x = np.float16([-60000, 2])
    (found,) = run(*operator_model("LeakyRelu", x, alpha=1e-8))
    np.testing.assert_array_equal(found, np.float16([-60000 * 1e-8, 2]))
