"""Operators whose positions come from data."""

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.expr import Combine
from graphkiln.ir.tensor import Tensor

_REDUCTIONS: dict[str, Combine | None] = {
    "none": None,
    "add": "add",
    "mul": "mul",
    "max": "max",
    "min": "min",
}


def _combine(reduction: str) -> Combine | None:
    if reduction not in _REDUCTIONS:
        raise UnsupportedError(f"the reduction '{reduction}' is not supported")
    return _REDUCTIONS[reduction]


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
    return ops.scatter_elements(x, indices, updates, axis, _combine(reduction))


@converts("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return ops.scatter_nd(x, indices, updates, _combine(reduction))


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
