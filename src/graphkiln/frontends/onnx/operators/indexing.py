"""Operators whose positions come from data."""

from collections.abc import Callable

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.common.arguments import choice
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir import dtypes
from graphkiln.ir.dtypes import FLOAT64, INT64, UINT64
from graphkiln.ir.expr import Combine
from graphkiln.ir.tensor import Tensor, apply

_REDUCTIONS: dict[str, Combine | None] = {
    "none": None,
    "add": "add",
    "mul": "mul",
    "max": "max",
    "min": "min",
    "mean": "add",
}


def _scattered(
    scatter: Callable[[Tensor, Tensor, Combine | None], Tensor],
    x: Tensor,
    updates: Tensor,
    reduction: str,
) -> Tensor:
    combine = choice("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return scatter(x, updates, combine)
    counts = scatter(ops.full(x.shape, 1, INT64), ops.full(updates.shape, 1, INT64), combine)
    if dtypes.is_float(x.dtype):
        total = scatter(x.astype(FLOAT64), updates.astype(FLOAT64), combine)
        return (total / counts.astype(FLOAT64)).astype(x.dtype)
    # The sum of the integers may not fit in 64 bits, but that of each half does.
    wide = INT64 if dtypes.is_signed(x.dtype) else UINT64
    high, low = (
        scatter(apply(half, x.astype(wide), n), apply(half, updates.astype(wide), n), combine)
        for half, n in (("shr", 32), ("and", 2**32 - 1))
    )
    counts = counts.astype(wide)
    rest = apply("mod", high, counts)
    return ((high - rest) / counts * 2**32 + (rest * 2**32 + low) / counts).astype(x.dtype)


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.gather(x, indices, axis)


@converts("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return ops.gather_elements(x, indices, axis)


@converts("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return ops.gather_nd(x, indices, batch_dims)


@converts("Scatter", since=9)
@converts("ScatterElements", since=11)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(
        lambda base, new, how: ops.scatter_elements(base, indices, new, axis, how),
        x,
        updates,
        reduction,
    )


@converts("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(
        lambda base, new, how: ops.scatter_nd(base, indices, new, how), x, updates, reduction
    )


@converts("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if mode not in ("linear", "circular"):
        raise UnsupportedError(f"the mode '{mode}' is not supported")
    starts = ops.full(cache.shape[:1], 0, INT64) if write_indices is None else write_indices
    return ops.write_window(cache, update, starts, axis, circular=mode == "circular")


@converts("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    return ops.reverse_sequences(x, lengths, batch_axis, time_axis)


@converts("NonZero", since=9)
def nonzero(x: Tensor) -> Tensor:
    return ops.nonzero(x)


@converts("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return ops.compress(x.reshape([x.size]) if axis is None else x, condition, axis or 0)
