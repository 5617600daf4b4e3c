"""Operators that combine or order the elements along axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from graphkiln import ops
from graphkiln.frontends.torch.registry import converts
from graphkiln.frontends.torch.translation.values import Scalar, as_tensor, with_axis
from graphkiln.ir import build, expr, sizes
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, UINT8, DType, is_float
from graphkiln.ir.expr import Combine, Expr, call
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.precision import widened
from graphkiln.ops.reductions import attains

Axes = int | Sequence[int] | None
Extreme = Literal["max", "min"]


def _axes(x: Tensor, axes: Axes) -> Sequence[int]:
    """No axes mean all of them."""
    named = [axes] if isinstance(axes, int) else axes
    return named if named and x.rank else range(x.rank)


def _reduce(combine: Combine, x: Tensor, axes: Axes, keep: bool, dtype: DType) -> Tensor:
    if dtype == BOOL and combine in ("add", "mul"):
        combine = "max" if combine == "add" else "min"
    return ops.reduce(combine, x.astype(dtype), _axes(x, axes), keep)


def _register(combine: Combine, whole: str, along: str) -> None:
    converts(whole)(lambda x, *, dtype: _reduce(combine, x, None, False, dtype))
    converts(along)(lambda x, axes, keep, *, dtype: _reduce(combine, x, axes, keep, dtype))


_register("add", "sum", "sum.dim_IntList")
_register("mul", "prod", "prod.dim_int")
_register("max", "max", "amax")
_register("min", "min", "amin")


def _logical(which: Extreme, x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    none = isinstance(axes, Sequence) and not axes
    return x.astype(BOOL) if none else _reduce(which, x, axes, keep, BOOL)


converts("any", "default dim dims")(partial(_logical, "max"))
converts("all", "default dim dims")(partial(_logical, "min"))


@converts("mean.dim")
def mean(x: Tensor, axes: Axes, keep: bool, *, dtype: DType) -> Tensor:
    return ops.mean(x.astype(dtype), _axes(x, axes), keep)


converts("mean")(lambda x, *, dtype: mean(x, None, False, dtype=dtype))
converts("_softmax")(lambda x, axis, *, dtype: ops.softmax(with_axis(x).astype(dtype), axis))
converts("_log_softmax")(lambda x, k, *, dtype: ops.log_softmax(with_axis(x).astype(dtype), k))


@converts("logsumexp")
def log_sum_exp(x: Tensor, axes: Axes, keep: bool, *, dtype: DType) -> Tensor:
    return ops.log_sum_exp(x.astype(dtype), _axes(x, axes), keep)


@converts("var_mean.correction")
def variance_and_mean(x: Tensor, axes: Axes, correction: Scalar | None, keep: bool) -> list[Tensor]:
    axes, values = _axes(x, axes), widened(x)
    centre = ops.mean(values, axes, keepdims=True)
    count = as_tensor(sizes.product(x.shape[axis] for axis in axes), values.dtype)
    freedom = apply(
        "max", count - as_tensor(1 if correction is None else correction, count.dtype), 0
    )
    variance = ops.sum_of_squares(values - centre, axes, keep) / freedom
    return [variance, centre.reshape(variance.shape)]


converts("var.correction")(lambda *arguments: variance_and_mean(*arguments)[0])


@converts("linalg_vector_norm")
def norm(x: Tensor, order: float, axes: Axes, keep: bool, *, dtype: DType) -> Tensor:
    x, axes = widened(x.astype(dtype)), _axes(x, axes)
    if order == 0:
        return ops.reduce("add", apply("ne", x, 0).astype(x.dtype), axes, keep)
    if math.isinf(order):
        return ops.reduce("max" if order > 0 else "min", apply("abs", x), axes, keep)
    return ops.norm(x, order, axes, keep) if order > 0 else 1 / ops.norm(1 / x, -order, axes, keep)


@converts("_cdist_forward")
def distances(a: Tensor, b: Tensor, order: float) -> Tensor:
    if a.shape[-1] == 0:
        order = 1
    return norm(ops.unsqueeze(a, [-2]) - ops.unsqueeze(b, [-3]), order, -1, False, dtype=a.dtype)


@converts("_pdist_forward")
def pair_distances(x: Tensor, order: float) -> Tensor:
    """The upper triangle of `distances`, row by row."""
    count, all_pairs = x.shape[0], distances(x, x, order)
    length = count * (count - 1) // 2

    def place(i: Size, j: Size) -> list[Size]:
        flat = expr.size_value(i * (2 * count - i - 1) // 2 + j - i - 1)
        return [build.clamped_index(flat, length)]

    result = ops.full([length], 0, x.dtype)
    if length == 0:
        return result
    return build.scatter(
        result,
        all_pairs.shape,
        place,
        lambda i, j: all_pairs[i, j],
        when=lambda i, j: call("lt", i, j),
    )


def _position_of(which: Extreme, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    if axis is not None:
        return ops.arg_extreme(which, with_axis(x), axis, keep)
    return ops.arg_extreme(which, x.reshape([x.size]), 0).reshape([1] * x.rank if keep else [])


def _extreme(which: Extreme, x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    return [_reduce(which, x, axis, keep, x.dtype), _position_of(which, x, axis, keep)]


def _running_extreme(which: Extreme, x: Tensor, axis: int) -> list[Tensor]:
    x = with_axis(x)
    running = ops.cumulative(which, x, axis)

    def record(*at: Size) -> Expr:
        return expr.where(attains(x[at], running[at]), expr.size_value(at[axis]), 0)

    return [running, ops.cumulative("max", tabulate(x.shape, record), axis)]


def _running(combine: Combine, x: Tensor, axis: int, *, dtype: DType) -> Tensor:
    """PyTorch keeps the running total in 64 bits."""
    wide = FLOAT64 if is_float(dtype) else INT64
    return ops.cumulative(combine, with_axis(x).astype(dtype).astype(wide), axis)


_which: Extreme
for _which in ("max", "min"):
    converts(f"arg{_which}")(partial(_position_of, _which))
    converts(f"{_which}.dim")(partial(_extreme, _which))
    converts(f"cum{_which}")(partial(_running_extreme, _which))
converts("cumsum")(partial(_running, "add"))
converts("cumprod")(partial(_running, "mul"))


@converts("topk")
def top_k(x: Tensor, k: Size, axis: int, largest: bool) -> Sequence[Tensor]:
    x = with_axis(x)
    return ops.top_k(x.astype(UINT8) if x.dtype == BOOL else x, k, axis, largest)


@converts("sort")
def sort(x: Tensor, axis: int, descending: bool) -> Sequence[Tensor]:
    return top_k(x, with_axis(x).shape[axis], axis, descending)


converts("sort.stable")(lambda x, _, axis, descending: sort(x, axis, descending))


@converts("kthvalue")
def kth_value(x: Tensor, k: Size, axis: int, keep: bool) -> list[Tensor]:
    axis = ops.normalize_axis(axis, max(x.rank, 1))
    last = [ops.slice(part, axis, k - 1, k) for part in top_k(x, k, axis, False)]
    return last if keep else [ops.squeeze(part, [axis]) for part in last]


@converts("median.dim")
def median(x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    """The lower of two middle values. NaN, which sorts last, wins if there is one."""
    value, position = kth_value(x, (with_axis(x).shape[axis] + 1) // 2, axis, keep)
    largest, first = _extreme("max", x, axis, keep)
    spoilt = apply("ne", largest, largest)
    return [ops.where(spoilt, largest, value), ops.where(spoilt, first, position)]


converts("median")(lambda x: median(x.reshape([x.size]), 0, False)[0])


@converts("_unique2")
def unique(x: Tensor, _sorted: bool, with_inverse: bool, with_counts: bool) -> list[Tensor]:
    found, nothing = ops.unique(x.reshape([x.size]), 0), ops.full([0], 0, INT64)
    inverse = found.inverse.reshape(x.shape) if with_inverse else nothing
    return [found.values, inverse, found.counts if with_counts else nothing]


@converts("unique_dim")
def unique_slices(x: Tensor, axis: int) -> list[Tensor]:
    found = ops.unique(x, axis)
    return [found.values, found.inverse, found.counts]
