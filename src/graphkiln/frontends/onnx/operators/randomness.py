"""Operators that draw random numbers."""

from collections.abc import Sequence

from onnx import TensorProto

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.onnx.reading.element_types import dtype_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from graphkiln.ir.eval import known
from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops import randomness
from graphkiln.ops.randomness import random_key


def _type_like(x: Tensor, dtype: int | None) -> DType:
    return x.dtype if dtype is None else dtype_of(dtype)


@converts("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return randomness.uniform(random_key(seed), shape, dtype_of(dtype), low, high)


@converts("RandomUniformLike")
def random_uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return randomness.uniform(random_key(seed), x.shape, _type_like(x, dtype), low, high)


@converts("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return randomness.normal(random_key(seed), shape, dtype_of(dtype), mean, scale)


@converts("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return randomness.normal(random_key(seed), x.shape, _type_like(x, dtype), mean, scale)


@converts("Bernoulli", since=15)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return randomness.bernoulli(random_key(seed), x.shape, x).astype(_type_like(x, dtype))


@converts("Multinomial", since=7)
def multinomial(
    x: Tensor, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    if (result_type := dtype_of(dtype)) not in (INT32, INT64):
        raise InputError(f"classes are int32 or int64, not {result_type}")
    return randomness.multinomial(random_key(seed), x, sample_size).astype(result_type)


@converts("Dropout", since=7)
def dropout_with_numeric_mask(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, ops.full(x.shape, 1, x.dtype)]


@converts("Dropout", since=10)
def dropout_with_attribute(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return dropout(x)


def _is_zero(scalar: Tensor) -> bool:
    value = known.known_array(scalar)
    return value is not None and not value.any()


@converts("Dropout", since=12)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    ratio = ratio or constant(0.5, FLOAT32)
    if training_mode is None or _is_zero(training_mode) or _is_zero(ratio):
        return [x, ops.full(x.shape, True, BOOL)]
    working = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    training = ops.as_scalar(training_mode, "training_mode").astype(BOOL)
    ratio = apply("where", training, ops.as_scalar(ratio, "ratio").astype(working), 0)
    in_range = apply("and", apply("le", 0, ratio), apply("lt", ratio, 1))
    ops.require_all(in_range, "the ratio must be at least 0 and less than 1")
    kept = apply("not", randomness.bernoulli(random_key(seed), x.shape, ratio))
    scaled = x.astype(working) * kept.astype(working) * (1 / (1 - ratio))
    return [scaled.astype(x.dtype), kept]
