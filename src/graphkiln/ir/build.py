"""Constructors of the primitives, which check operands and work out the result's shape."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.errors import InputError
from graphkiln.ir import expr, primitives, scope, sizes
from graphkiln.ir.addressing import indices_of
from graphkiln.ir.dtypes import BOOL, INT64, DType
from graphkiln.ir.expr import Combine, Expr
from graphkiln.ir.graph import Binding
from graphkiln.ir.rewrite import FIRST_FOLD_VARIABLE
from graphkiln.ir.sizes import Shape, Size, Symbol
from graphkiln.ir.tensor import Tensor, tabulate

# Wide enough for the "to the end" marks that exporters give to slices.
_INT64_RANGE = (-(2**63), 2**63 - 1)


def graph_input(name: str, shape: Sequence[Size], dtype: DType) -> Tensor:
    """Add an input to the graph under construction."""
    tensor = Tensor(primitives.Input(name), shape, dtype)
    scope.current_graph().inputs.append(tensor)
    return tensor


def reduce(
    combine: Combine,
    shape: Sequence[Size],
    extents: Sequence[Size],
    term: Callable[[Shape, Shape], Expr],
) -> Tensor:
    """Each element combines `term(indices, point)` over every point of `extents`."""
    point = indices_of(extents, FIRST_FOLD_VARIABLE)
    return tabulate(shape, lambda *at: expr.fold(combine, point, term(at, point)))


def checked_index(value: Expr, extent: Size, from_end: bool = True) -> Size:
    """An index from data. Out of range is an InputError, as is negative unless `from_end`."""
    return expr.lookup(value, extent, (scope.current_nodes() or ("",))[-1], from_end)


def clamped_index(value: Expr, extent: Size) -> Size:
    """An index from data, moved into range. The caller makes sure that the axis is not empty."""
    return expr.lookup(value, extent, None)


def bind_sizes(values: Tensor, low: int = 0, high: int = sizes.MAX_AXIS) -> list[Symbol]:
    """Symbols for a small integer tensor's elements. A value out of bounds is an InputError."""
    assert isinstance(values.size, int)
    source = values.astype(INT64)
    low, high = max(low, _INT64_RANGE[0]), min(high, _INT64_RANGE[1])
    symbols = [scope.fresh_symbol("n", low, high) for _ in range(values.size)]
    for position, symbol in enumerate(symbols):
        scope.current_graph().bindings[symbol] = Binding(source, position)
    return symbols


def _same_type(*tensors: Tensor) -> DType:
    types = sorted({str(tensor.dtype) for tensor in tensors})
    if len(types) > 1:
        raise InputError(f"operands have different types: {' and '.join(types)}")
    return tensors[0].dtype


def _common(what: str, *shapes: Sequence[Size]) -> list[Size]:
    if len(set(map(len, shapes))) > 1:
        raise InputError(f"{what}: their ranks differ")
    result = list(shapes[0])
    for shape in shapes[1:]:
        result = [scope.require_equal(a, b, what) for a, b in zip(result, shape, strict=True)]
    return result


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    dtype = _same_type(*pieces)
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    others = [piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces]
    shape = _common("joined tensors must agree on their other axes", *others)
    shape.insert(axis, sizes.total(piece.shape[axis] for piece in pieces))
    if len(pieces) == 1:
        return pieces[0]
    return Tensor(primitives.Concat(tuple(pieces), axis), shape, dtype)


def scan(combine: Combine, operand: Tensor, axis: int, from_end: bool = False) -> Tensor:
    return Tensor(primitives.Scan(operand, axis, combine, from_end), operand.shape, operand.dtype)


def argsort(
    operand: Tensor, axis: int, descending: bool = False, count: Size | None = None
) -> Tensor:
    """With a `count`, only the first so many positions. The caller vouches that they exist."""
    shape = list(operand.shape)
    shape[axis] = shape[axis] if count is None else count
    return Tensor(primitives.Sort(operand, axis, descending), shape, INT64)


def scatter(
    base: Tensor,
    extents: Sequence[Size],
    position: Callable[..., Sequence[Size]],
    update: Callable[..., Expr],
    combine: Combine | None = None,
    when: Callable[..., Expr] | None = None,
) -> Tensor:
    """Each function takes the indices of `extents`. Positions are computed only if `when` holds."""
    point = indices_of(extents)
    op = primitives.Scatter(
        base,
        tuple(extents),
        tuple(map(expr.size_value, position(*point))),
        update(*point),
        when(*point) if when else expr.const(True, BOOL),
        combine,
    )
    return Tensor(op, base.shape, base.dtype)


def fourier(operand: Tensor, axis: int, inverse: bool, bins: Size, parts: int) -> Tensor:
    shape = (*operand.shape[:axis], bins, *operand.shape[axis + 1 : -1], parts)
    return Tensor(primitives.Fourier(operand, axis, inverse), shape, operand.dtype)


def _with_depth(x: Tensor, depth: Size, what: str) -> Tensor:
    """A size from data gives way to the weights' number, by which they are packed."""
    scope.require_equal(x.shape[-1], depth, what)
    if isinstance(x.shape[-1], int) or not isinstance(depth, int):
        return x
    return tabulate((*x.shape[:-1], depth), lambda *at: x[at])


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """See `Matmul`. Broadcasting and vectors are the operator library's business."""
    left = _with_depth(left, right.shape[-2], "the matrices' inner sizes must agree")
    batch: Sequence[Size] = left.shape[:-2]
    if right.rank != 2:
        batch = _common("the matrices' batches must agree", batch, right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    return Tensor(primitives.Matmul(left, right), shape, _same_type(left, right))


def conv(
    image: Tensor,
    weights: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[tuple[Size, Size]],
    groups: int = 1,
) -> Tensor:
    """See `Conv`. `padding` holds (before, after) for each spatial axis."""
    if not all(isinstance(extent, int) for extent in weights.shape):
        raise InputError(f"a convolution's weights need a fixed shape, not {weights.shape}")
    if groups < 1 or weights.shape[-1] % groups != 0:
        raise InputError(f"{weights.shape[-1]} filters do not make {groups} groups")
    if min((*strides, *dilations), default=1) < 1:
        raise InputError("strides and dilations must be positive")
    image = _with_depth(image, weights.shape[-2] * groups, "the channels must agree")
    spatial = []
    axes = zip(image.shape[1:-1], weights.shape[:-2], strides, dilations, padding, strict=True)
    for extent, window, stride, dilation, (before, after) in axes:
        padded, reach = extent + before + after, (window - 1) * dilation + 1
        scope.require_at_most(reach, padded, "a window of ", reach, " does not fit in ", padded)
        spatial.append(sizes.maximum((padded - reach) // stride + 1, 0))
    before_each = tuple(before for before, _ in padding)
    op = primitives.Conv(image, weights, tuple(strides), tuple(dilations), before_each, groups)
    return Tensor(op, (image.shape[0], *spatial, weights.shape[-1]), _same_type(image, weights))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: Callable[..., Expr],
    zeroed_rows: primitives.ZeroedRows = "none",
) -> Tensor:
    """See `Attention`. `score` takes the raw score, then batch, head, query and key indices."""
    dtype = _same_type(query, key, value)
    _common("attention's batches must agree", *(x.shape[:1] for x in (query, key, value)))
    shared = scope.require_equal(key.shape[1], value.shape[1], "keys and values need equal heads")
    group_size = 1 if query.shape[1] == shared else query.shape[1] // shared
    scope.require_equal(
        group_size * shared, query.shape[1], "the query heads must make equal groups"
    )
    scope.require_equal(query.shape[3], key.shape[3], "queries and keys must have one size")
    scope.require_equal(key.shape[2], value.shape[2], "there must be as many keys as values")
    batch, heads, queries, _ = query.shape
    body = score(primitives.raw_score(dtype), *indices_of((batch, heads, queries, key.shape[2])))
    op = primitives.Attention(query, key, value, body, zeroed_rows, group_size)
    return Tensor(op, (batch, queries, heads, value.shape[3]), dtype)


def composite(
    name: str, definition: Callable[..., Tensor], arguments: Sequence[Tensor], *attributes: Any
) -> Tensor:
    """`definition(*arguments, *attributes)`, under a name. Attributes are hashable."""
    expanded = definition(*arguments, *attributes)
    op = primitives.Composite(name, tuple(arguments), attributes, definition)
    return Tensor(op, expanded.shape, expanded.dtype)
