"""Operators whose axes are data. Each is reduced to its form with fixed axes, over open sizes."""

from collections.abc import Sequence
from typing import Any, TypeGuard

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.onnx.registry import Convert, adapts
from graphkiln.ir import build, expr, sizes
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.eval import known
from graphkiln.ir.sizes import MAX_AXIS
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate


def _is_data(argument: object) -> TypeGuard[Tensor]:
    """A list of open length would leave a rank open, so the converter is left to refuse it."""
    if not isinstance(argument, Tensor) or not isinstance(argument.size, int):
        return False
    return known.known_array(argument) is None


def _filled(inputs: Sequence[Any], count: int) -> list[Any]:
    return [*inputs, *[None] * count][:count]


def _vector(x: Tensor) -> Tensor:
    return x.astype(INT64).reshape([x.size])


def _normalized(axes: Tensor, rank: int) -> Tensor:
    axes = _vector(axes)
    axes = apply("where", apply("lt", axes, 0), axes + rank, axes)
    inside = apply("and", apply("le", 0, axes), apply("lt", axes, rank))
    ops.require_all(inside, f"an axis is out of range for a tensor of rank {rank}")
    if axes.size != 1:
        uses = _per_axis(ops.full(axes.shape, 1, INT64), axes, rank)
        ops.require_all(apply("le", uses, 1), "the axes name one axis twice")
    return axes


def _per_axis(values: Tensor, axes: Tensor, rank: int) -> Tensor:
    """For every axis of a tensor, the value that is listed for it, or 0."""
    if values.size != axes.size:
        raise InputError(f"{axes.size} axes need as many values, not {values.size}")
    return build.reduce(
        "add",
        [rank],
        axes.shape,
        lambda at, point: expr.where(expr.call("eq", axes[point], at[0]), values[point], 0),
    )


def _chosen(axes: Tensor, rank: int) -> Tensor:
    return _per_axis(ops.full(axes.shape, 1, INT64), axes, rank).astype(BOOL)


def _without(x: Tensor, chosen: Tensor, count: sizes.Size) -> Tensor:
    """Drop the chosen axes, of which there are `count`, each of size 1."""
    if not sizes.at_most(count, x.rank):
        raise InputError(f"{count} axes are too many for a tensor of rank {x.rank}")
    kept = ops.narrow(build.argsort(chosen.astype(INT64), 0), 0, 0, x.rank - count)
    return x.reshape(ops.read_sizes(ops.gather(known.from_sizes(x.shape), kept)))


@adapts("Squeeze")
def squeeze(convert: Convert, x: Any, axes: Any = None, /, **attributes: Any) -> Any:
    if not (isinstance(x, Tensor) and _is_data(axes)):
        return convert(x, *filter(None, [axes]), **attributes)
    chosen = _chosen(_normalized(axes, x.rank), x.rank)
    extents = apply("where", chosen, known.from_sizes(x.shape), 1)
    ops.require_all(apply("eq", extents, 1), "only an axis of size 1 can be squeezed")
    return _without(x, chosen, axes.size)


@adapts("Unsqueeze")
def unsqueeze(convert: Convert, x: Any, axes: Any = None, /, **attributes: Any) -> Any:
    if not (isinstance(x, Tensor) and _is_data(axes)):
        return convert(x, *filter(None, [axes]), **attributes)
    rank = x.rank + axes.size
    assert isinstance(rank, int)
    added = _chosen(_normalized(axes, rank), rank)
    source = ops.arange(0, rank) - build.scan("add", added.astype(INT64), 0)
    extents = ops.gather(known.from_sizes((*x.shape, 1)), apply("where", added, x.rank, source))
    return x.reshape(ops.read_sizes(extents))


@adapts("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL1", "ReduceL2")
@adapts("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduce(convert: Convert, x: Any, axes: Any = None, /, **attributes: Any) -> Any:
    """Every axis becomes two, one kept and one reduced, of which one has size 1."""
    if not (isinstance(x, Tensor) and _is_data(axes)):
        return convert(x, *filter(None, [axes]), **attributes)
    rank, shape = x.rank, known.from_sizes(x.shape)
    chosen = _chosen(_normalized(axes, rank), rank)
    halves = [apply("where", chosen, 1, shape), apply("where", chosen, shape, 1)]
    doubled = tabulate(
        ops.read_sizes(ops.concat(halves, 0)),
        lambda *at: x[[at[k] + at[rank + k] for k in range(rank)]],
    )
    (result,) = convert(doubled, known.from_sizes(list(range(rank, 2 * rank))), keepdims=0)
    return result if attributes.get("keepdims", 1) else _without(result, chosen, axes.size)


def _around(shape: sizes.Shape, axis: Tensor) -> list[sizes.Size]:
    """The numbers of elements before an axis, along it and after it."""
    extents, places = known.from_sizes(shape), ops.arange(0, len(shape))
    sides = (apply("lt", places, axis), apply("eq", places, axis), apply("lt", axis, places))
    factors = ops.stack([apply("where", side, extents, 1) for side in sides], 0)
    return ops.read_sizes(ops.reduce("mul", factors, axes=[1], keepdims=False))


@adapts("CumSum", "CumProd")
def accumulate(convert: Convert, x: Any, axis: Any, /, **attributes: Any) -> Any:
    if not (isinstance(x, Tensor) and _is_data(axis)):
        return convert(x, axis, **attributes)
    along = _normalized(ops.as_scalar(axis, "axis"), x.rank)
    (result,) = convert(x.reshape(_around(x.shape, along)), constant(1, INT64), **attributes)
    return result.reshape(x.shape)


@adapts("DFT")
def transform(convert: Convert, /, *inputs: Any, **attributes: Any) -> Any:
    x, length, axis = _filled(inputs, 3)
    if not (isinstance(x, Tensor) and _is_data(axis)):
        return convert(*inputs, **attributes)
    along = _normalized(ops.as_scalar(axis, "axis"), x.rank)
    ops.require_all(apply("lt", along, x.rank - 1), "the last axis cannot be transformed")
    signals = x.reshape((*_around(x.shape[:-1], along), x.shape[-1]))
    (result,) = convert(signals, length, constant(1, INT64), **attributes)
    shape = apply(
        "where", _chosen(along, x.rank - 1), result.shape[1], known.from_sizes(x.shape[:-1])
    )
    return result.reshape((*ops.read_sizes(shape), result.shape[-1]))


@adapts("Pad")
def pad(convert: Convert, /, *inputs: Any, **attributes: Any) -> Any:
    x, pads, value, axes = _filled(inputs, 4)
    if not (isinstance(x, Tensor) and _is_data(axes)):
        return convert(*inputs, **attributes)
    axes = _normalized(axes, x.rank)
    halves = ops.split(_vector(pads), 0, [axes.size] * 2)
    everywhere = ops.concat([_per_axis(half, axes, x.rank) for half in halves], 0)
    return convert(x, everywhere, value, **attributes)


@adapts("Slice")
def slice_(convert: Convert, /, *inputs: Any, **attributes: Any) -> Any:
    x, starts, ends, axes, steps = _filled(inputs, 5)
    if not (isinstance(x, Tensor) and (_is_data(axes) or _is_data(steps))):
        return convert(*inputs, **attributes)
    axes = _normalized(axes or ops.arange(0, starts.size), x.rank)
    chosen, extents = _chosen(axes, x.rank), known.from_sizes(x.shape)

    def everywhere(values: Tensor, default: Tensor | int) -> Tensor:
        bounded = ops.clip(_vector(values), -MAX_AXIS - 1, MAX_AXIS)
        return apply("where", chosen, _per_axis(bounded, axes, x.rank), default)

    step = everywhere(steps or ops.full(axes.shape, 1, INT64), 1)
    ops.require_all(apply("ne", step, 0), "a slice's step cannot be 0")
    backward = apply("lt", step, 0).astype(INT64)

    def inside(bound: Tensor, low: Tensor | int) -> Tensor:
        counted = apply("where", apply("lt", bound, 0), bound + extents, bound)
        return apply("min", apply("max", counted, low), extents - backward)

    first, last = inside(everywhere(starts, 0), 0), inside(everywhere(ends, extents), -backward)
    stride = apply("abs", step)
    lengths = apply("max", (last - first) * apply("sign", step) + stride - 1, 0) / stride
    moves = ops.read_sizes(ops.concat([first, step], 0), low=-MAX_AXIS - 1)
    for axis, length in enumerate(ops.read_sizes(lengths)):
        x = ops.narrow(x, axis, moves[axis], length, moves[x.rank + axis])
    return x
