"""Lowers `If` and `Loop` to steps, given the steps of their bodies."""

from collections.abc import Mapping, Sequence

from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import If, Loop
from graphkiln.ir.scope import fresh_symbol
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan import steps as s


def lower_if(
    graph: Graph, op: If, results: Mapping[int, Tensor], bodies: Sequence[s.Plan]
) -> list[s.Step]:
    """`results` are the tensors of `graph` that take the outputs at these positions."""
    then, otherwise = (
        [
            s.Alias(body.graph.inputs, op.arguments),
            *body.steps,
            *_yield_results(graph, results, [(x, x.shape) for x in body.graph.outputs]),
        ]
        for body in bodies
    )
    return [s.Branch(op.condition, then, otherwise)]


def lower_loop(graph: Graph, op: Loop, results: Mapping[int, Tensor], body: s.Plan) -> list[s.Step]:
    iteration, *inputs = op.body.inputs
    condition, *outputs = op.body.outputs
    split = len(op.carried)
    carried, captured = inputs[:split], inputs[split:]
    updated, collected = outputs[:split], outputs[split:]
    count, proceed = fresh_symbol("iteration"), fresh_symbol("proceed")
    appends = [s.Append(value, count) for value in collected]
    taken_over = {x.source for x in body.steps if isinstance(x, s.Move | s.Grow)}
    released = (condition, *(x for x in carried if x not in taken_over), *collected)

    def take_shapes(values: Sequence[Tensor]) -> s.SetSizes:
        return _bind_extents(op.body, {x: y.shape for x, y in zip(carried, values, strict=True)})

    loop = s.Repeat(
        # Each iteration releases the carried values that it got, so the first gets copies.
        setup=[
            s.Alias(captured, op.arguments),
            *map(s.Clone, carried, op.carried),
            take_shapes(op.carried),
            *(s.SetSizes({x.capacity: 0}) for x in body.steps if isinstance(x, s.Grow)),
        ],
        body=[
            *body.steps,
            s.Read(proceed, condition),
            *appends,
            *map(s.Release, released),
            s.Alias(carried, updated),
            take_shapes(updated),
        ],
        proceed=proceed,
        condition=op.condition,
        count=count,
        limit=op.limit,
        iteration=iteration,
        appends=appends,
    )
    last = [(x, x.shape) for x in carried]
    stacked = [(x, (count, *x.value.shape)) for x in appends]
    return [loop, *_yield_results(graph, results, [*last, *stacked])]


def _yield_results(
    graph: Graph,
    results: Mapping[int, Tensor],
    outputs: Sequence[tuple[Tensor | s.Append, Sequence[Size]]],
) -> list[s.Step]:
    """Hand each output's buffer and shape to its result, or release it if nothing reads it."""
    return [
        *(s.Move(result, outputs[k][0]) for k, result in results.items()),
        _bind_extents(graph, {result: outputs[k][1] for k, result in results.items()}),
        *(s.Release(buffer) for k, (buffer, _) in enumerate(outputs) if k not in results),
    ]


def _bind_extents(graph: Graph, shapes: Mapping[Tensor, Sequence[Size]]) -> s.SetSizes:
    """Set the symbols that stand for extents of these tensors."""
    values = {
        symbol: shapes[binding.tensor][binding.position]
        for symbol, binding in graph.bindings.items()
        if binding.is_extent and binding.tensor in shapes
    }
    return s.SetSizes(values)
