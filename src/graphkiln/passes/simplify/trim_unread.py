"""Bounds inference: computes only the part of a tensor that something reads.

From the outputs backwards, a tensor whose readers keep to a box of it is replaced by that box. Its
own reads shrink with it, so a slice at the end of a model travels up as far as it can.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import affine, indices_of, loop_variables
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.graph import Graph, symbols_of
from graphkiln.ir.primitives import (
    HEAVY,
    Attention,
    Concat,
    Conv,
    Map,
    Matmul,
    Op,
    Sort,
    WeightOnlyMatmul,
)
from graphkiln.ir.rewrite import Rewriter, bind, substitute
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, tabulate

# A box must leave out this much. Trimming an edge only makes even sizes odd.
_LEAST_SAVING = 1 / 16


@dataclass(frozen=True)
class _Span:
    """The positions `start + step * k` of one axis, for each `k` below `count`."""

    start: Size
    step: int
    count: Size

    @property
    def last(self) -> Size:
        return self.start + self.step * (self.count - 1)


_Box = Sequence[_Span]


def _whole(extent: Size) -> _Span:
    return _Span(0, 1, extent)


def trim_unread(graph: Graph) -> None:
    estimate, pinned = Estimate.of(graph), graph.pinned()
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    waiting = graph.tensors()
    while waiting:
        tensor = waiting.pop()
        users = readers.pop(tensor, [])
        box = None if tensor in pinned or not users else _box_to_compute(tensor, users)
        # A size that data decides may not be known yet where this tensor is computed.
        if box and graph.bindings.keys().isdisjoint(_symbols(box) - symbols_of(*tensor.shape)):
            count = estimate(sizes.product(span.count for span in box))
            if count < estimate(tensor.size) * (1 - _LEAST_SAVING):
                part = Tensor(_restricted(tensor, box), [x.count for x in box], tensor.dtype)
                part.nodes = tensor.nodes
                for user in users:
                    user.op = _reading(user.op, tensor, part, box)
                # The views that were made for the part may shrink further.
                old = {*tensor.op.operands}
                waiting += [x for x in part.op.operands if x not in old]
                tensor = part
        for operand in tensor.op.operands:
            readers[operand].append(tensor)


def _symbols(box: _Box) -> frozenset[sizes.Symbol]:
    return symbols_of(*(size for span in box for size in (span.start, span.count)))


def _box_to_compute(tensor: Tensor, users: list[Tensor]) -> _Box | None:
    """What the users read, widened to what the operation can compute on its own."""
    op = tensor.op
    if not isinstance(op, (Map, Concat, Sort, *HEAVY)):
        return None
    # A bad index stays an error, even where its result is never read.
    if any(x.node is not None for node in expr.walk(*op.expressions) for x in node.lookups):
        return None
    boxes: list[_Box] = []
    for user in users:
        if isinstance(user.op, Conv) and user.op.weights is not tensor:
            boxes.append(_pixels_read(user.op, user.shape))
        elif tensor in user.op.direct_operands:
            return None
        for load in (load for load in user.op.loads if load.tensor is tensor):
            boxes.append(list(map(_span_of, load.indices, tensor.shape)))
    if not boxes:
        return None
    box = list(map(_hull, zip(*boxes, strict=True), tensor.shape))
    # Constant weights must stay constants.
    if (
        isinstance(op, Matmul | Conv)
        and op.direct_operands[1].value is not None
        and _symbols(box[-1:])
    ):
        box[-1] = _whole(tensor.shape[-1])
    if isinstance(op, Concat):
        box[op.axis] = _whole(tensor.shape[op.axis])
    elif isinstance(op, Sort):
        box[op.axis] = _whole(sizes.maximum(box[op.axis].last + 1, 0))
    elif isinstance(op, WeightOnlyMatmul):
        box[-1] = _whole(tensor.shape[-1])
    elif isinstance(op, Conv):
        if op.groups > 1 or not isinstance(box[-1].count, int):
            box[-1] = _whole(tensor.shape[-1])
        for axis in range(1, tensor.rank - 1):
            if _window_reads(op, axis, box[axis]) is None:
                box[axis] = _whole(tensor.shape[axis])
    return box


def _span_of(index: Size, extent: Size) -> _Span:
    variables = sorted(loop_variables(index), key=sizes.key_of)
    form = affine(index, variables)
    slopes = [slope for slope in form.strides if isinstance(slope, int)] if form else []
    if form is None or len(slopes) != len(variables):
        low, high = sizes.interval(index)
        span = _Span(int(low), 1, int(high - low) + 1)
    else:
        step = math.gcd(*slopes) or 1
        reaches = [(slope, v.extent - 1) for slope, v in zip(slopes, variables, strict=True)]
        start = form.offset + sizes.total(slope * n for slope, n in reaches if slope < 0)
        span = _Span(start, step, sizes.total(abs(slope) // step * n for slope, n in reaches) + 1)
    # A load under a condition may point outside, and a reader may be empty.
    inside = sizes.at_most(0, span.start) and sizes.at_most(span.last + 1, extent)
    return span if inside and sizes.at_most(0, span.count) else _whole(extent)


def _hull(spans: Sequence[_Span], extent: Size) -> _Span:
    if len(set(spans)) == 1:
        return spans[0]
    ends = [end for span in spans for end in (span.start, span.last) if isinstance(end, int)]
    if len(ends) < 2 * len(spans) or any(span.count == 0 for span in spans):
        return _whole(extent)
    gaps = (end - ends[0] for end in ends)
    step = math.gcd(*gaps, *(span.step for span in spans if span.count != 1)) or 1
    return _Span(min(ends), step, (max(ends) - min(ends)) // step + 1)


def _pixels_read(op: Conv, shape: Shape) -> _Box:
    """A window of one tap skips the pixels between its strides."""
    box = [_whole(extent) for extent in op.image.shape]
    for axis, (stride, before) in enumerate(zip(op.strides, op.padding, strict=True), 1):
        span = _Span(0, stride, shape[axis])
        inside = before == 0 and sizes.at_most(span.last + 1, op.image.shape[axis])
        if stride > 1 and op.weights.shape[axis - 1] == 1 and inside:
            box[axis] = span
    return box


def _window_reads(op: Conv, axis: int, span: _Span) -> tuple[_Span, Size] | None:
    """The part of the image that some results need, and the padding before it."""
    stride, before = op.strides[axis - 1], op.padding[axis - 1]
    reach = (op.weights.shape[axis - 1] - 1) * op.dilations[axis - 1] + 1
    first = span.start * stride - before
    start = sizes.maximum(first, 0)
    end = sizes.minimum(span.last * stride - before + reach, op.image.shape[axis])
    return (_Span(start, 1, end - start), start - first) if sizes.at_most(start, end) else None


def _positions(box: _Box) -> Shape:
    at = indices_of([span.count for span in box])
    return tuple(span.start + i * span.step for span, i in zip(box, at, strict=True))


def _part(tensor: Tensor, *spans: _Span | None) -> Tensor:
    """A view. None stands for a whole axis."""
    box = [span or _whole(n) for span, n in zip(spans, tensor.shape, strict=True)]
    if box == list(map(_whole, tensor.shape)):
        return tensor
    return tabulate([span.count for span in box], lambda *_: tensor[_positions(box)])


def _ungrouped(op: Attention) -> Attention:
    """With a head of keys and values for each head of queries."""

    def repeated(x: Tensor) -> Tensor:
        shape = (x.shape[0], op.query.shape[1], *x.shape[2:])
        return tabulate(shape, lambda b, h, *at: x[b, h // op.group_size, *at])

    if op.group_size == 1:
        return op
    return replace(op, key=repeated(op.key), value=repeated(op.value), group_size=1)


def _restricted(tensor: Tensor, box: _Box) -> Op:
    """The operation that computes just this box of a tensor."""
    op = tensor.op
    # Operands' open sizes may be equal to the result's only through a check.
    cut = [None if x == _whole(n) else x for x, n in zip(box, tensor.shape, strict=True)]
    match op:
        case Map():
            return Map(substitute(op.body, bind(tensor.indices, _positions(box))))
        case Concat():
            return replace(op, pieces=tuple(_part(piece, *cut) for piece in op.pieces))
        case Sort():
            cut[op.axis] = None
            return replace(op, operand=_part(op.operand, *cut))
        case Matmul():
            batch = cut[: op.right.rank - 2]
            return Matmul(_part(op.left, *cut[:-1], None), _part(op.right, *batch, None, cut[-1]))
        case WeightOnlyMatmul():
            return replace(op, left=_part(op.left, *cut[:-1], None))
        case Attention():
            b, rows, h, features = cut
            keys = _whole(op.score_shape[3])
            moved = bind(indices_of(op.score_shape), _positions([box[0], box[2], box[1], keys]))
            op = op if h is None else _ungrouped(op)
            return replace(
                op,
                query=_part(op.query, b, h, rows, None),
                key=_part(op.key, b, h, None, None),
                value=_part(op.value, b, h, None, features),
                score=substitute(op.score, moved),
            )
    assert isinstance(op, Conv)
    pixels, strides, padding = cut[1:-1], list(op.strides), list(op.padding)
    for axis, span in enumerate(pixels):
        if span and (reads := _window_reads(op, axis + 1, span)):
            pixels[axis], padding[axis] = reads
            strides[axis] *= span.step
    return replace(
        op,
        image=_part(op.image, cut[0], *pixels, None),
        weights=_part(op.weights, *[None] * (op.weights.rank - 1), cut[-1]),
        strides=tuple(strides),
        padding=tuple(padding),
    )


def _reading(op: Op, tensor: Tensor, part: Tensor, box: _Box) -> Op:
    """An operation that reads `tensor`, changed to read the `part` of it."""
    if isinstance(op, Conv):
        steps = zip(op.strides, box[1:-1], strict=True)
        return replace(op, image=part, strides=tuple(max(n // x.step, 1) for n, x in steps))

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor is not tensor:
            return node
        offsets = [(i - x.start, x.step) for i, x in zip(node.indices, box, strict=True)]
        return part[[i if step == 1 else i // step for i, step in offsets]]

    return Rewriter(visit=visit).op(op)
