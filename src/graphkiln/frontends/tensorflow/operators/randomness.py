"""Random numbers. They have TensorFlow's distributions, but not its sequences."""

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import size_argument
from graphkiln.frontends.common.contract import Matrix
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import DT_INT64, real_dtype
from graphkiln.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.primitives import Map
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops import randomness
from graphkiln.ops.randomness import random_key

_MANTISSA_BITS = {BFLOAT16: 7, FLOAT16: 10, FLOAT32: 23, FLOAT64: 52}


class _Fractions(Tensor):
    """Numbers from 0 up to 1."""


def is_fraction(value: Expr) -> bool:
    while isinstance(value, Load) and not isinstance(value.tensor, _Fractions):
        if not isinstance(value.tensor.op, Map):
            return False
        value = value.tensor.op.body
    return isinstance(value, Load)


def _key(seed: int, seed2: int) -> Tensor:
    """Two zeros stand for no seed."""
    return random_key((seed, seed2) if seed or seed2 else None)


@converts("RandomUniform")
def uniform(shape: Tensor, *, dtype: int, seed: int = 0, seed2: int = 0) -> Tensor:
    if (wanted := real_dtype(dtype)) not in _MANTISSA_BITS:
        raise InputError(f"a float type is needed, not {wanted}")
    working = FLOAT64 if wanted == FLOAT64 else FLOAT32
    drawn = randomness.uniform(_key(seed, seed2), ops.read_sizes(shape), working, 0, 1)
    # Graphs rely on 1 + x being less than 2.
    steps = 2.0 ** _MANTISSA_BITS[wanted]
    result = (apply("floor", drawn * steps) * (1 / steps)).astype(wanted)
    return _Fractions(result.op, result.shape, result.dtype)


@converts("RandomUniformInt")
def integers(shape: Tensor, low: Tensor, high: Tensor, *, seed: int = 0, seed2: int = 0) -> Tensor:
    drawn = randomness.uniform(_key(seed, seed2), ops.read_sizes(shape), FLOAT64, 0, 1)
    is_empty = apply("eq", ops.size_scalar(drawn.size), 0)
    ops.assert_all(apply("or", apply("lt", low, high), is_empty), "minval must be less than maxval")
    span = high.astype(FLOAT64) - low.astype(FLOAT64)
    return apply("min", low + (drawn * span).astype(INT64).astype(low.dtype), high - 1)


@converts("RandomStandardNormal")
def normal(shape: Tensor, *, dtype: int, seed: int = 0, seed2: int = 0) -> Tensor:
    return randomness.normal(_key(seed, seed2), ops.read_sizes(shape), real_dtype(dtype), 0, 1)


@converts("Multinomial")
def multinomial(
    logits: Matrix, count: Tensor, *, output_dtype: int = DT_INT64, seed: int = 0, seed2: int = 0
) -> Tensor:
    drawn = randomness.multinomial(_key(seed, seed2), logits, size_argument(count, "num_samples"))
    return drawn.astype(real_dtype(output_dtype))
