"""Quantising, dequantising, and the matrix products and convolutions of integers."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.onnx.operators.convolution import conv
from graphkiln.frontends.onnx.reading.element_types import any_dtype_of, dtype_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.frontends.onnx.translation.windows import ConvAttributes
from graphkiln.ir.dtypes import FLOAT32, UINT8, is_float
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.quantization.linear_quantization import (
    Granularity,
    centered,
    dequantize,
    dynamic_quantize,
    to_codes,
)
from graphkiln.ops.quantization.small_types import SmallTypeTensor, decode


@converts("QuantizeLinear", since=10)
def quantize_linear(
    x: Tensor,
    scale: Tensor | SmallTypeTensor,
    zero_point: Tensor | SmallTypeTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor | SmallTypeTensor:
    dtype = UINT8 if zero_point is None else zero_point.dtype
    dtype = any_dtype_of(output_dtype) if output_dtype else dtype
    if zero_point is not None and zero_point.dtype != dtype:
        raise InputError(f"the zero point has the type {zero_point.dtype}, but the output {dtype}")
    granularity = Granularity(axis, block_size)
    divisor = granularity.spread(decode(scale), x)
    working = divisor.dtype if is_float(divisor.dtype) else FLOAT32
    working = dtype_of(precision) if precision else working
    offset = None if zero_point is None else granularity.spread(decode(zero_point), x)
    return to_codes(x.astype(working) / divisor.astype(working), offset, dtype, bool(saturate))


@converts("DequantizeLinear", since=10)
def dequantize_linear(
    x: Tensor | SmallTypeTensor,
    scale: Tensor | SmallTypeTensor,
    zero_point: Tensor | SmallTypeTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    granularity, steps = Granularity(axis, block_size), decode(x)
    factor = granularity.spread(decode(scale), steps)
    factor = factor.astype(dtype_of(output_dtype)) if output_dtype else factor
    offset = None if zero_point is None else granularity.spread(decode(zero_point), steps)
    return dequantize(steps, factor, offset)


@converts("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> Sequence[Tensor | SmallTypeTensor]:
    return dynamic_quantize(x)


def _per_row(parameter: Tensor) -> Tensor:
    """A vector holds one value for each row of the left matrix."""
    if parameter.size == 1:
        return parameter.reshape(())
    return ops.unsqueeze(parameter, [1]) if parameter.rank == 1 else parameter


def _per_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.size == 1 else parameter


@converts("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    left = centered(a, a_zero_point and _per_row(a_zero_point))
    return ops.matmul(left, centered(b, b_zero_point and _per_column(b_zero_point)))


def _requantized(
    sums: Tensor, scales: Sequence[Tensor], y_scale: Tensor, y_zero_point: Tensor | SmallTypeTensor
) -> Tensor | SmallTypeTensor:
    first, second, last = (x.astype(FLOAT32) for x in (*scales, _per_column(y_scale)))
    steps = sums.astype(FLOAT32) * (first * second / last)
    return to_codes(steps, _per_column(decode(y_zero_point)), y_zero_point.dtype)


@converts("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor | SmallTypeTensor,
    a_scale: Tensor,
    a_zero_point: Tensor | SmallTypeTensor,
    b: Tensor | SmallTypeTensor,
    b_scale: Tensor,
    b_zero_point: Tensor | SmallTypeTensor,
    y_scale: Tensor,
    y_zero_point: Tensor | SmallTypeTensor,
) -> Tensor | SmallTypeTensor:
    left = centered(decode(a), _per_row(decode(a_zero_point)))
    right = centered(decode(b), _per_column(decode(b_zero_point)))
    if left.dtype != right.dtype:
        left, right = left.astype(FLOAT32), right.astype(FLOAT32)
    scales = (_per_row(a_scale), _per_column(b_scale))
    return _requantized(ops.matmul(left, right), scales, y_scale, y_zero_point)


@converts("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    window: ConvAttributes,
) -> Tensor:
    return conv(
        centered(x, x_zero_point and ops.as_scalar(x_zero_point, "x_zero_point")),
        centered(weights, w_zero_point and Granularity(0).spread(w_zero_point, weights)),
        window=window,
    )


@converts("QLinearConv", since=10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    window: ConvAttributes,
) -> Tensor | SmallTypeTensor:
    sums = conv_integer(x, weights, x_zero_point, w_zero_point, window=window)
    per_filter = Granularity(1)
    sums = sums if bias is None else sums + per_filter.spread(bias, sums)
    scales = (ops.as_scalar(x_scale, "x_scale"), per_filter.spread(w_scale, sums))
    return _requantized(sums, scales, y_scale, y_zero_point)
