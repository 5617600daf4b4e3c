"""How far rounding alone can move each element of a graph's results.

No fixed tolerance serves a random graph: a `Floor` or an `ArgMax` turns one ulp into a whole step,
and a tolerance that allows for this hides faults in every other element. So the evaluator runs
again, with noise on each inexact result, and an element may differ by as much as it moves there.
"""

import copy
from unittest import mock

import ml_dtypes
import numpy as np

from graphkiln import InputError
from graphkiln.ir import expr, primitives
from graphkiln.ir.dtypes import is_float
from graphkiln.ir.eval.evaluator import Evaluator, evaluate

# Noise breaks ties but makes none, so the last samples round to a grid as coarse instead.
_NOISY_SAMPLES, _MOST_SAMPLES = 36, 40
# The noise of one operation, in ulps. Winograd's transforms and long sums are the worst offenders.
_ULPS = {2: 1, 4: 24, 8: 64}
# The samples bound the movement only from below.
_MARGIN = 3

_EXACT = {"neg", "abs", "sign", "max", "min", "where", "floor", "ceil", "round", "trunc"}
_ROUNDED = {"add", "sub", "mul", "div", "fma", "sqrt"}
_PRODUCTS = primitives.Matmul | primitives.Conv | primitives.Attention


class Expectation:
    """The evaluator's results for some feeds, and the samples that have been needed so far."""

    def __init__(self, graph, feeds):
        self._graph, self._feeds = graph, feeds
        self._rough = self._plain_sums = False
        self.results = evaluate(graph, feeds)
        self._samples = []

    def for_reference(self, rough):
        """What to expect of another runtime, whose sums lose digits as they grow longer.

        With `rough`, its float64 is trusted no further than float32.
        """
        other = copy.copy(self)
        other._rough, other._plain_sums, other._samples = rough, True, []
        return other

    def difference(self, position, found):
        """Says how `found` differs from the result at this position, if rounding cannot explain."""
        expected = self.results[position]
        wrong = f"it is {_form(found)}, not {_form(expected)}"
        if found.dtype != expected.dtype:
            return wrong
        reach = None
        for sample in self._variants(position):
            if sample.shape != expected.shape:
                # A size hangs on a comparison that is too close to call.
                return None
            if found.shape == expected.shape:
                moved = _distance(sample, expected)
                reach = _last_place(expected) if reach is None else np.maximum(reach, moved)
                excess = _distance(found, expected) > _MARGIN * reach
                if not excess.any():
                    return None
        if reach is not None:
            at = tuple(map(int, np.argwhere(excess)[0]))
            wrong = f"at {list(at)} it is {found[at]!s}, not {expected[at]!s}"
            wrong += f" ± {_MARGIN * reach[at]:.2g} ({excess.sum()} of {excess.size} differ)"
        return wrong

    def _variants(self, position):
        yield self.results[position]
        for k in range(_MOST_SAMPLES):
            if k == len(self._samples):
                self._samples.append(self._sample(k))
            yield self._samples[k][position]

    def _sample(self, k):
        compute, generator = Evaluator._compute, np.random.default_rng(k)
        offset = generator.random()

        def noisy(evaluator, tensor):
            value = compute(evaluator, tensor)
            if tensor.op.subgraphs or not is_float(tensor.dtype) or not np.size(value):
                return value
            read = tensor.op.direct_operands if isinstance(tensor.op, _PRODUCTS) else None
            operands = [evaluator.values[x] for x in read or tensor.op.operands]
            noise = _noise(tensor, np.asarray(value), operands, self._rough, self._plain_sums)
            if noise is None:
                return value
            noise = np.maximum(np.nan_to_num(noise, posinf=0), np.finfo(float).tiny)
            wide = value.astype(np.float64)
            if k < _NOISY_SAMPLES:
                moved = wide + noise * generator.uniform(-1, 1, wide.shape)
            else:
                step = 2 ** np.floor(np.log2(noise))
                moved = np.floor(wide / step + offset) * step
            return np.asarray(moved).astype(tensor.dtype)

        with mock.patch.object(Evaluator, "_compute", noisy):
            try:
                return evaluate(self._graph, self._feeds)
            except InputError:
                return self.results


def _form(array):
    return f"{array.dtype}{list(array.shape)}"


def _distance(a, b):
    """Infinite between integers that differ, and between a number and what is none."""
    if not is_float(a.dtype):
        return np.where(a == b, 0, np.inf)
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _last_place(array):
    """One ulp. Products flush the denormals of wider types than float16."""
    if not is_float(array.dtype):
        return np.zeros(array.shape)
    limits = ml_dtypes.finfo(array.dtype)
    least = limits.smallest_subnormal if array.dtype == np.float16 else limits.tiny
    return _magnitudes(array) * float(limits.eps) + float(least)


def _magnitudes(array):
    return np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0)


def _typical(array):
    return float(np.sqrt(np.mean(_magnitudes(array) ** 2))) if array.size else 0.0


def _noise(tensor, value, operands, rough, plain_sums):
    """The most that an implementation may be off in each element, or None if it must be exact."""
    op, size = tensor.op, _magnitudes(value)
    if isinstance(op, _PRODUCTS):
        # A sum that cancels keeps the error of its terms.
        size = size + _typical(value) + _typical(operands[0]) * _typical(operands[1])
    elif isinstance(op, primitives.Scan | primitives.Scatter | primitives.RoiPool):
        if op.combine not in ("add", "mul"):
            return None
        size = size + _typical(value)
    elif isinstance(op, primitives.Fourier):
        size = size + _typical(value) + _typical(operands[0])
    elif isinstance(op, primitives.Map):
        parts = [x for x in expr.walk(op.body) if is_float(x.dtype)]
        names = {x.name for x in parts if isinstance(x, expr.Call)} - _EXACT
        sums = any(isinstance(x, expr.Fold) and x.combine in ("add", "mul") for x in parts)
        narrows = any(
            isinstance(x, expr.Cast) and x.value.dtype.itemsize > x.dtype.itemsize for x in parts
        )
        if not (names or sums or narrows):
            return None
        if names - _ROUNDED:
            # Runtimes approximate the tails of sigmoid, erf and the like to an absolute error.
            size = size + 0.1
            if value.itemsize == 2 and names & {"mod", "fmod"}:
                # Compiled code keeps the dividend in float32, and the remainder inherits the gap.
                size = size + max(_magnitudes(x).max(initial=0) for x in operands)
        elif value.itemsize > 2 and value.size > 3 and _is_short(value):
            return None
        elif sums or len(names) > 1:
            size = size + max((_typical(x) for x in operands if is_float(x.dtype)), default=0)
            if sums and plain_sums:
                size = size * np.sqrt(max(np.size(x) for x in [value, *operands]) / value.size)
    else:
        return None
    limits = ml_dtypes.finfo(np.float32 if rough and value.itemsize == 8 else value.dtype)
    floor = float(limits.smallest_subnormal) * (value.dtype == np.float16)
    return size * float(limits.eps) * _ULPS[value.itemsize] + floor


def _is_short(array):
    """Whole numbers, halves and the like: no rounding went into them, and their ties are real."""
    return bool(array.any()) and np.array_equal(array, array.astype(np.float16), equal_nan=True)
