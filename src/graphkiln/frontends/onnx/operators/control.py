"""If, Loop and Scan."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.onnx.arguments import scalar_argument
from graphkiln.frontends.onnx.registry import Subgraph, converts
from graphkiln.ir import control, dtypes, known, sizes
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.tensor import Tensor, constant


def _condition(tensor: Tensor) -> Tensor:
    return scalar_argument(tensor, "the condition").astype(BOOL)


def _always(condition: Tensor) -> bool:
    value = known.known_array(condition)
    return value is not None and bool(value)


@converts("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    condition = _condition(condition)
    value = known.known_array(condition)
    if value is None:
        return control.if_else(condition, then_branch, else_branch)
    return then_branch() if value else else_branch()


@converts("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    trips = None if limit is None else known.known_sizes(limit)
    limit = constant(dtypes.highest(INT64), INT64) if limit is None else limit
    condition = constant(True) if condition is None else condition
    never_breaks = _always(_condition(condition))

    def step(iteration: Tensor, carried: Sequence[Tensor]) -> control.Step:
        nonlocal never_breaks
        # The body runs only while the condition holds, so inside it that is a constant.
        proceed, *results = body(iteration, ops.full(condition.shape, True, BOOL), *carried)
        never_breaks = never_breaks and _always(_condition(proceed))
        return _condition(proceed), results[: len(initial)], results[len(initial) :]

    results = control.loop(scalar_argument(limit, "M"), _condition(condition), initial, step)
    last, collected = results[: len(initial)], results[len(initial) :]
    if trips is not None and never_breaks:
        collected = [ops.narrow(x, 0, 0, sizes.maximum(trips[0], 0)) for x in collected]
    return last + collected


def _move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    moved = order.pop(ops.normalize_axis(source, x.rank))
    order.insert(ops.normalize_axis(target, x.rank), moved)
    return x.transpose(order)


def _with_settings(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


@converts("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise FormatError(f"num_scan_inputs is {num_scan_inputs}, with {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sequences = [
        _move_axis(ops.flip(x, axis) if backward else x, axis, 0)
        for x, axis, backward in _with_settings(scanned, scan_input_axes, scan_input_directions)
    ]
    results = ops.scan_slices(body, states, sequences)
    last, collected = results[: len(states)], results[len(states) :]
    return last + [
        _move_axis(ops.flip(x, 0) if backward else x, 0, axis)
        for x, axis, backward in _with_settings(collected, scan_output_axes, scan_output_directions)
    ]


@converts("Scan", since=8)
def scan_batched(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """In opset 8, every input and output has a batch axis in front."""
    if lengths is not None:
        raise UnsupportedError("'sequence_lens' is not supported. Export with opset 9 or later")

    def one_item(*item: Tensor) -> list[Tensor]:
        return scan(
            *item, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )

    return ops.scan_slices(one_item, (), inputs)
