"""Matrix products, and the recurrent cells that are single operators."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import counted, size_argument
from graphkiln.frontends.common.contract import Matrices, Matrix
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import real_dtype
from graphkiln.frontends.tensorflow.translation.values import Refused, tensors
from graphkiln.ir import scope
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.nn.recurrent import LstmGates

converts("MatrixDeterminant")(ops.determinant)


@converts("MatMul")
def matmul(a: Matrix, b: Matrix, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    left = ops.move_axis(a, -1, -2) if transpose_a else a
    return ops.matmul(left, ops.move_axis(b, -1, -2) if transpose_b else b)


@converts("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: Matrices, b: Matrices, *, adj_x: bool = False, adj_y: bool = False, Tout: int | None = None
) -> Tensor:
    dtype = a.dtype if Tout is None else real_dtype(Tout)
    return matmul(a.astype(dtype), b.astype(dtype), transpose_a=adj_x, transpose_b=adj_y)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, operands)


_LSTM_OUTPUTS = "i cs f o ci co h"


def _gates(peepholes: Sequence[Tensor], use_peephole: bool, cell_clip: float) -> LstmGates:
    """TensorFlow has the peepholes of the input, forget and output gates, in that order."""
    return LstmGates([peepholes[k] for k in (0, 2, 1) if use_peephole], cell_clip=cell_clip)


@converts("LSTMBlockCell", outputs=_LSTM_OUTPUTS)
def lstm_cell(
    x: Tensor,
    cell_state: Tensor,
    hidden: Matrix,
    weights: Tensor,
    *vectors: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Tensor]:
    *peepholes, bias = counted("peepholes and bias", vectors, 4)
    total = ops.matmul(ops.concat([x, hidden], 1), weights) + bias
    i, c, f, o = ops.split(total, 1, [hidden.shape[1]] * 4)
    return list(_gates(peepholes, use_peephole, cell_clip)([i, o, f + forget_bias, c], cell_state))


def _lstm(
    inputs: Sequence[Tensor],
    order: str,
    forget_bias: float,
    clip: float,
    use_peephole: bool,
    wanted: Sequence[int],
) -> dict[int, Tensor]:
    most, x, cell_state, hidden, weights, *peepholes, bias = counted("inputs", inputs, 9)
    if (x.rank, hidden.rank) != (3, 2):
        raise InputError(f"steps of shape {x.shape} do not fit a state of shape {hidden.shape}")
    steps, width = size_argument(most, "seq_len_max"), hidden.shape[1]
    scope.require_at_most(steps, x.shape[0], "cannot take ", steps, " of ", x.shape[0], " steps")
    own, recurrent = ops.split(weights, 0, [x.shape[2], width])

    def step(cell_state: Tensor, hidden: Tensor, projected: Tensor) -> list[Tensor]:
        parts = ops.split(projected + ops.matmul(hidden, recurrent), 1, [width] * 4)
        i, o, f, c = (parts[order.index(gate)] for gate in "iofc")
        results = _gates(peepholes, use_peephole, clip)([i, o, f + forget_bias, c], cell_state)
        return [results.cell_state, results.hidden, *(results[k] for k in wanted)]

    projected = ops.matmul(ops.narrow(x, 0, 0, steps), own) + bias
    _, _, *collected = ops.scan_slices(step, [cell_state, hidden], [projected])
    padding = [(0, x.shape[0] - steps), (0, 0), (0, 0)]
    return {k: ops.pad(rows, padding) for k, rows in zip(wanted, collected, strict=True)}


@converts("BlockLSTM", outputs=_LSTM_OUTPUTS)
def block_lstm(
    *inputs: Tensor | Refused,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
    wanted: Sequence[int],
) -> dict[int, Tensor]:
    return _lstm(tensors(inputs), "icfo", forget_bias, cell_clip, use_peephole, wanted)


@converts("BlockLSTMV2", outputs=_LSTM_OUTPUTS)
def block_lstm_forget_second(
    *inputs: Tensor | Refused,
    cell_clip: float = 0.0,
    use_peephole: bool = False,
    wanted: Sequence[int],
) -> dict[int, Tensor]:
    return _lstm(tensors(inputs), "ifco", 0, cell_clip, use_peephole, wanted)


@converts("GRUBlockCell", outputs="r u c h")
def gru_cell(
    x: Tensor, hidden: Matrix, gates: Tensor, weights: Tensor, gate_bias: Tensor, bias: Tensor
) -> list[Tensor]:
    both = apply("sigmoid", ops.matmul(ops.concat([x, hidden], 1), gates) + gate_bias)
    reset, update = ops.split(both, 1, [hidden.shape[1]] * 2)
    candidate = apply("tanh", ops.matmul(ops.concat([x, hidden * reset], 1), weights) + bias)
    return [reset, update, candidate, (1 - update) * candidate + update * hidden]
