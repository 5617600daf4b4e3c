"""ONNX's matrix products."""

from graphkiln import ops
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor

converts("MatMul")(ops.matmul)


def _transposed(x: Tensor, wanted: int) -> Tensor:
    return ops.move_axis(x, -1, -2) if wanted and x.rank > 1 else x


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    return ops.gemm(_transposed(a, transA), _transposed(b, transB), c, alpha, beta)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, operands)
