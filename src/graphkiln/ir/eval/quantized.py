"""The values of a quantized matrix."""

import numpy as np

from graphkiln.ir import expr
from graphkiln.ir.addressing import indices_of
from graphkiln.ir.eval.grid import Array, Grid
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.quantized_matrix import QuantizedMatrix
from graphkiln.ir.rewrite import bind, substitute


def load_table(matrix: QuantizedMatrix, load: Load) -> Array:
    """What a load gives, with one row for each of its runs."""
    period = matrix.periods[load]
    shape = (-(-matrix.shape[0] // period), matrix.shape[1])
    row, column = indices_of(shape)
    return _evaluate(substitute(load, bind(matrix.indices, (row * period, column))), shape)


def dequantized(matrix: QuantizedMatrix) -> Array:
    return _evaluate(matrix.body, matrix.shape)


def _evaluate(body: Expr, shape: tuple[int, int]) -> Array:
    arrays = {x.tensor: np.asarray(x.tensor.value) for x in expr.loads(body)}
    return Grid(arrays, {}).over(indices_of(shape), shape).full(body)
