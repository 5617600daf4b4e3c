"""What quantisation-aware training and compressed weights leave in a float graph."""

import numpy as np

from graphkiln import ops
from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.common.arguments import choice
from graphkiln.frontends.common.contract import Integers
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import DT_FLOAT, real_dtype
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops.image.resampling import round_half_up


def _bits(count: int, least: int, most: int) -> int:
    if not least <= count <= most:
        raise FormatError(f"'num_bits' is {count}, but must be from {least} to {most}")
    return count


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """The range is nudged, so that zero is one of its levels."""
    first, last = int(narrow_range), 2 ** _bits(num_bits, 2, 16) - 1
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = round_half_up(ops.clip(first - low / step, first, last))
    start, end = (first - zero) * step, (last - zero) * step
    levels = apply("floor", (ops.clip(x, start, end) - start) * per_unit + 0.5)
    unused = apply("and", apply("eq", low, 0), apply("eq", high, 0))
    return ops.where(unused, 0, levels * step + start)


@converts("FakeQuantWithMinMaxArgs")
def fake_quantize_with_attributes(
    x: Tensor, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    low, high = constant(min, FLOAT32), constant(max, FLOAT32)
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@converts("Dequantize")
def dequantize(
    codes: Integers,
    low: Tensor,
    high: Tensor,
    *,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: int = DT_FLOAT,
) -> Tensor:
    choice("mode", mode, dict.fromkeys(("MIN_COMBINED", "MIN_FIRST", "SCALED")))
    if codes.dtype.itemsize > 2:
        raise UnsupportedError(f"codes of type {codes.dtype} are not supported")
    if axis != -1:
        low, high = (x.reshape([x.size, *[1] * (codes.rank - 1 - axis)]) for x in (low, high))
    limits, levels = np.iinfo(codes.dtype), codes.astype(FLOAT32)
    if mode == "SCALED":
        step = high / limits.max
        step = apply("max", step, low / (limits.min + narrow_range)) if limits.min else step
        return (levels * step).astype(real_dtype(dtype))
    step = (high - low) / (limits.max - limits.min)
    if mode == "MIN_FIRST":
        nearest = apply("sign", low) * round_half_up(apply("abs", low / step)) * step
        low = ops.where(apply("eq", step, 0), low, nearest)
    return ((levels - limits.min) * step + low).astype(real_dtype(dtype))


@converts("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def round_to_levels(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    """The levels are spaced so that both ends of the range fit."""
    if not range_given:
        others = [k for k in range(x.rank) if k != axis]
        low, high = ops.reduce("min", x, others, True), ops.reduce("max", x, others, True)
    elif axis != -1:
        low, high = (end.reshape([end.size, *[1] * (x.rank - 1 - axis)]) for end in (low, high))
    last = 2 ** (_bits(num_bits, 1, 62) - signed_input) - 1
    first = narrow_range - last - 1 if signed_input else 0
    ends = ((float(first), low), (float(last), high))
    largest = float(np.finfo(np.float32).max)
    fits = (ops.where(apply("lt", 0, end * level), level / end, largest) for level, end in ends)
    scale = apply("min", *fits)
    levels = ops.clip(x * scale, first, last)
    is_even = choice("round_mode", round_mode, {"HALF_TO_EVEN": True, "HALF_UP": False})
    return (apply("round", levels) if is_even else round_half_up(levels)) / scale
