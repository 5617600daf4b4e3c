"""If, Loop and Scan."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.common.arguments import counted
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.control.values import Body, Value, require_tensors


@converts("If")
def if_(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return ops.cond(condition, then_branch, else_branch)


@converts("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Value, body: Body
) -> list[Value]:
    return ops.while_loop(limit, condition, initial, body)


def _with_settings(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    axes = counted("axes", axes or zeros, len(zeros))
    return list(
        zip(tensors, axes, counted("directions", directions or zeros, len(zeros)), strict=True)
    )


@converts("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise FormatError(f"num_scan_inputs is {num_scan_inputs}, with {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    rows = [
        ops.move_axis(ops.flip(x, axis) if backward else x, axis, 0)
        for x, axis, backward in _with_settings(scanned, scan_input_axes, scan_input_directions)
    ]
    results = ops.scan_slices(lambda *x: require_tensors(body(*x)), states, rows)
    last, collected = results[: len(states)], results[len(states) :]
    return last + [
        ops.move_axis(ops.flip(x, 0) if backward else x, 0, axis)
        for x, axis, backward in _with_settings(collected, scan_output_axes, scan_output_directions)
    ]


@converts("Scan", since=8)
def scan_batched(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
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
