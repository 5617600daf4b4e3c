"""Computes a map channels-last where its pixels come from scattered places, as in `GridSample`.

Along the pixels, each load would be a gather. Along the channels it is one vector, which is worth
a transpose of the operands and of the result.
"""

from collections.abc import Sequence

from graphkiln.ir import expr, scope, sizes
from graphkiln.ir.addressing import loop_variables
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Guarded, Load
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import bind, replace_loads, substitute
from graphkiln.ir.sizes import Index
from graphkiln.ir.tensor import Tensor, constant, tabulate

_LEAST_CHANNELS = 4
# A gather takes about as long as this many transposes of a vector.
_GATHER_COST = 3
_TURNED = "its reader wants the channels last"
_SHARED = "all channels share it"


def put_channels_last(graph: Graph) -> None:
    estimate = Estimate.of(graph)
    turned: dict[tuple[Tensor, int], Tensor] = {}
    for tensor in graph.tensors():
        indices = [i for i in tensor.indices if isinstance(i, Index)]
        if not isinstance(tensor.op, Map) or len(indices) < 2:
            continue
        pixels = tensor
        if channel := _channel_to_move(tensor, indices, estimate):
            with scope.origin(*tensor.nodes):
                pixels = _turn(graph, tensor, channel, turned)
        _store_tables(graph, pixels)


def _is_gathered(load: Load, last: Index, indices: Sequence[Index]) -> bool:
    position = next((i for i in reversed(load.indices) if i != 0), 0)
    taps = loop_variables(position) - set(indices)
    # The lanes could go along a reduction instead.
    runs = any(sizes.slope_of(position, tap) == 1 for tap in taps)
    return sizes.slope_of(position, last) is None and not runs


def _place_of(channel: Index, load: Load) -> int | None:
    """The one axis of a load that a channel counts along."""
    places = [k for k, position in enumerate(load.indices) if channel in sizes.free_of(position)]
    counts = len(places) == 1 and sizes.slope_of(load.indices[places[0]], channel) == 1
    return places[0] if counts else None


def _channel_to_move(tensor: Tensor, indices: Sequence[Index], estimate: Estimate) -> Index | None:
    op, (*outer, last) = tensor.op, indices
    gathers = [load for load in op.loads if _is_gathered(load, last, indices)]
    count = sum(
        estimate(sizes.product(v.extent for v in loop_variables(*x.indices) - {*indices}))
        for x in gathers
    )
    if count < 2:
        return None
    guards = [x for x in expr.walk(*op.expressions) if isinstance(x, Guarded)]
    guarded = loop_variables(*(condition for guard in guards for condition in guard.conditions))
    for channel in sorted(outer, key=lambda i: -estimate(i.extent)):
        loads = [load for load in op.loads if channel in load.free]
        if estimate(channel.extent) < _LEAST_CHANNELS or channel in guarded:
            continue
        if not {*gathers} & {*loads} or any(_place_of(channel, x) is None for x in loads):
            continue
        moved = sizes.total(x.size for x in {load.tensor for load in loads} if x.value is None)
        if (count * _GATHER_COST - 1) * estimate(tensor.size) > estimate(moved):
            return channel
    return None


def _to_the_end(axis: int, rank: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


def _turn(
    graph: Graph, tensor: Tensor, channel: Index, turned: dict[tuple[Tensor, int], Tensor]
) -> Tensor:
    """Makes a map a view of one whose last axis is the channels, and gives that one."""

    def from_turned(load: Load) -> Expr:
        source, place = load.tensor, _place_of(channel, load)
        if place is None or all(extent == 1 for extent in source.shape[place + 1 :]):
            return load
        order = _to_the_end(place, source.rank)
        if (source, place) not in turned:
            array = source.value
            made = source.transpose(order) if array is None else constant(array.transpose(order))
            turned[source, place], graph.notes[made] = made, _TURNED
        return turned[source, place][[load.indices[k] for k in order]]

    body = replace_loads(tensor.op.expressions[0], from_turned)
    order = _to_the_end(tensor.indices.index(channel), tensor.rank)
    moved = [tensor.indices[axis] for axis in order]
    stored = tabulate(
        [tensor.shape[axis] for axis in order], lambda *at: substitute(body, bind(moved, at))
    )
    graph.notes[stored] = "it is computed with the channels last"
    tensor.op = Map(stored[moved])
    return stored


def _store_tables(graph: Graph, tensor: Tensor) -> None:
    """Inlined, a pixel's positions and weights would be computed one pixel at a time."""
    channel = next(i for i in reversed(tensor.indices) if isinstance(i, Index))
    samples = [x for x in tensor.op.loads if channel in x.free and x.lookups]
    if len(samples) < 2 or any(channel in lookup.free for x in samples for lookup in x.lookups):
        return
    for load in tensor.op.loads:
        if channel not in load.free and isinstance(load.tensor.op, Map):
            graph.notes.setdefault(load.tensor, _SHARED)
