import math

import numpy as np
import pytest

from graphkiln.ir import dtypes

INTEGERS = [dtype for dtype in dtypes.ALL if dtypes.is_integer(dtype)]
FLOATS = [dtype for dtype in dtypes.ALL if dtypes.is_float(dtype)]


def names(selected):
    return " ".join(map(dtypes.short_name, selected))


def test_kinds():
    assert names(dtypes.ALL) == f"bool {names(INTEGERS)} {names(FLOATS)}"
    assert names(INTEGERS) == "i8 i16 i32 i64 u8 u16 u32 u64"
    assert names(filter(dtypes.is_signed, dtypes.ALL)) == "i8 i16 i32 i64 f16 bf16 f32 f64"


@pytest.mark.parametrize(
    ("dtype", "limits"),
    [
        (dtypes.BOOL, (False, True)),
        (dtypes.INT8, (-128, 127)),
        (dtypes.UINT64, (0, 2**64 - 1)),
        (dtypes.BFLOAT16, (-math.inf, math.inf)),
    ],
)
def test_limits(dtype, limits):
    assert (dtypes.lowest(dtype), dtypes.highest(dtype)) == limits


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("to", INTEGERS, ids=str)
def test_floats_truncate_and_saturate(source, to):
    sizes = [0.75, 1.5, 127.5, 128, 256, 2.0**31, 2.0**32, 2.0**63, 2.0**64, math.inf]
    values = dtypes.convert([*sizes, *(-size for size in sizes), math.nan], source)
    limits = np.iinfo(to)
    expected = [int(min(max(float(x), limits.min), limits.max)) for x in values[:-1]]
    actual = dtypes.convert(values, to)
    assert actual.dtype == to
    assert actual.tolist() == [*expected, 0]


def test_integers_wrap():
    assert dtypes.convert([200, -129, 256], dtypes.INT8).tolist() == [-56, 127, 0]


def test_anything_but_zero_is_true():
    actual = dtypes.convert([0.0, -0.0, 0.25, 256, math.nan], dtypes.BOOL)
    assert actual.tolist() == [False, False, True, True, True]
