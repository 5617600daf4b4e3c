"""Random numbers, as a pure function of a key and of each element's position.

Nothing has state, so a draw is the same on any thread and may be fused, or computed twice. The
function is Threefry-2x32 with 20 rounds, which needs only additions, shifts and exclusive ors.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir import build, dtypes, expr, scope
from graphkiln.ir.addressing import flatten
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from graphkiln.ir.expr import Expr, call, cast
from graphkiln.ir.primitives import Seed
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, constant, elementwise, tabulate
from graphkiln.ops.views import require_shape

# The low and the high half of 64 bits, as uint32 values.
Words: TypeAlias = tuple[Expr, Expr]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_KEY_INJECTIONS = 5


def threefry(key: Words, counter: Words) -> Words:
    schedule = (*key, call("xor", call("xor", *key), _KEY_PARITY))
    a, b = counter[0] + key[0], counter[1] + key[1]
    for step in range(1, _KEY_INJECTIONS + 1):
        for bits in _ROTATIONS[(step - 1) % 2]:
            a = a + b
            b = call("xor", call("or", call("shl", b, bits), call("shr", b, 32 - bits)), a)
        a, b = a + schedule[step % 3], b + (schedule[(step + 1) % 3] + step)
    return a, b


def _split(value: Expr) -> Words:
    return cast(value, UINT32), cast(call("shr", value, 32), UINT32)


def _joined(words: Words) -> Expr:
    low, high = (cast(word, UINT64) for word in words)
    return call("or", low, call("shl", high, 32))


def _digest(identity: object) -> Tensor:
    return constant(int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8]), UINT64)


def random_key(seed: float | tuple[int, int] | None) -> Tensor:
    """A key for one draw: from its own seed and the run's number, or else from the run's seed and
    the node's name. TensorFlow's seeds are pairs."""
    if seed is None:
        key = apply("xor", Tensor(Seed("seed"), (), UINT64), _digest(scope.occurrence()))
    else:
        # 3 and 3.0 are one seed, but a float cannot tell large integers apart.
        own = float(seed) if isinstance(seed, int) and abs(seed) <= 2**53 else seed
        key = apply("xor", Tensor(Seed("run_number"), (), UINT64), _digest(own))
    for iteration in scope.current_iterations():
        key = elementwise(lambda k, i: _joined(threefry(_split(k), _split(i))), key, iteration)
    return key


def _draw(key: Tensor, shape: Sequence[Size], make: Callable[[Words], Expr]) -> Tensor:
    def element(*at: Size) -> Expr:
        return make(threefry(_split(key[()]), _split(expr.size_value(flatten(at, shape)))))

    return tabulate(require_shape(shape), element)


def _working(dtype: DType) -> DType:
    if not dtypes.is_float(dtype):
        raise InputError(f"a float type is needed, not {dtype}")
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _fraction(word: Expr) -> Expr:
    """A float32 from 0 up to 1. Signed integers convert in one instruction."""
    return cast(cast(call("shr", word, 8), INT32), FLOAT32) * 2.0**-24


def _fine_fraction(words: Words) -> Expr:
    return cast(call("shr", _joined(words), 11), FLOAT64) * 2.0**-53


def _fractions(key: Tensor, shape: Sequence[Size], dtype: DType) -> Tensor:
    fine = _working(dtype) == FLOAT64
    return _draw(key, shape, _fine_fraction if fine else lambda words: _fraction(words[0]))


def uniform(key: Tensor, shape: Sequence[Size], dtype: DType, low: float, high: float) -> Tensor:
    fraction = _fractions(key, shape, dtype)
    # Unlike `high - low`, neither half overflows.
    half = fraction * (high / 2 - low / 2)
    result = (low + half + half).astype(dtype)
    first, limit = (dtypes.convert(bound, dtype) for bound in (low, high))
    if not first < limit:
        return result
    # Rounding may reach `high`, which is no part of the range.
    return apply("min", result, float(np.nextafter(limit, first)))


def _box_muller(radial: Expr, angular: Expr) -> Expr:
    return call("sqrt", call("log", 1 - radial) * -2) * call("cos", angular * math.tau)


def normal(key: Tensor, shape: Sequence[Size], dtype: DType, mean: float, scale: float) -> Tensor:
    if _working(dtype) == FLOAT64:
        pairs = _fractions(key, (*shape, 2), dtype)
        standard = tabulate(shape, lambda *at: _box_muller(pairs[*at, 0], pairs[*at, 1]))
    else:
        standard = _draw(key, shape, lambda words: _box_muller(*map(_fraction, words)))
    return (standard * scale + mean).astype(dtype)


def bernoulli(key: Tensor, shape: Sequence[Size], probability: Tensor) -> Tensor:
    """True with a probability that broadcasts to the shape."""
    fraction = _fractions(key, shape, probability.dtype)
    return apply("lt", fraction, probability.astype(fraction.dtype))


def multinomial(key: Tensor, logits: Tensor, samples: Size) -> Tensor:
    """For each row of unnormalised log-probabilities, some classes drawn with replacement."""
    batch, classes = logits.shape
    scope.require_at_most(1, classes, "there must be a class to draw")
    logits = logits.astype(_working(logits.dtype))
    largest = build.reduce("max", (batch, 1), [classes], lambda at, k: logits[at[0], k[0]])
    # In float32, a long running sum would swallow the unlikely classes.
    running = build.scan("add", apply("exp", logits - largest).astype(FLOAT64), 1)
    fraction = _fractions(key, (batch, samples), FLOAT64)
    mark = tabulate(fraction.shape, lambda row, k: fraction[row, k] * running[row, classes - 1])

    def is_passed(at: Sequence[Size], k: Sequence[Size]) -> Expr:
        return cast(call("le", running[at[0], k[0]], mark[at]), INT64)

    return build.reduce("add", mark.shape, [classes - 1], is_passed)
