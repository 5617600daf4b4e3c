"""Finds weights, scales and zero points as formulas, before constant folding computes them."""

from graphkiln.ir import expr
from graphkiln.ir.access import has_fold
from graphkiln.ir.eval.evaluator import Evaluator
from graphkiln.ir.eval.grid import Array
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.graph import Graph, symbols_used
from graphkiln.ir.primitives import Constant, Map, Unique
from graphkiln.ir.rewrite import element, replace_loads
from graphkiln.ir.sizes import Shape, Symbol
from graphkiln.ir.tensor import Tensor, constant
from graphkiln.passes.simplify.constants import constant_view

# Quantising and dequantising take fewer maps than this.
_MOST_DEPTH = 24


class Parameters:
    """The tensors of a graph that depend on no input, no open size and no index from data."""

    def __init__(self, graph: Graph) -> None:
        self.depths: dict[Tensor, int] = {}
        self._bodies: dict[Load, Expr] = {}
        for tensor in graph.tensors():
            op = tensor.op
            if isinstance(op, Constant):
                self.depths[tensor] = 0
            elif not isinstance(op, Unique) and all(x in self.depths for x in op.operands):
                depth = 1 + max((self.depths[x] for x in op.operands), default=0)
                looks_up = any(node.lookups for node in expr.walk(*op.expressions))
                if depth < _MOST_DEPTH and not looks_up and not symbols_used(tensor):
                    self.depths[tensor] = depth

    def hold(self, node: Expr) -> bool:
        """Whether an expression depends on nothing but these tensors and loop variables."""
        return (
            not any(isinstance(atom, Symbol) for atom in node.free)
            and not any(each.lookups for each in expr.walk(node))
            and all(x.tensor in self.depths or x.tensor.value is not None for x in expr.loads(node))
        )

    def spelled_out(self, node: Expr) -> Expr:
        """With the definitions of these tensors in the place of loads, as far as they are maps."""
        return replace_loads(node, self._body)

    def _body(self, load: Load) -> Expr:
        tensor = load.tensor
        if tensor not in self.depths or not isinstance(tensor.op, Map) or has_fold(tensor.op.body):
            return load
        if load not in self._bodies:
            body = self.spelled_out(tensor.op.body)
            simpler = Tensor(Map(body), tensor.shape, tensor.dtype)
            view = constant_view(simpler)
            self._bodies[load] = (
                element(simpler, load.indices) if view is None else constant(view)[load.indices]
            )
        return self._bodies[load]

    @staticmethod
    def values(body: Expr, shape: Shape) -> Array:
        """Of an expression that these tensors hold, over the indices of a shape."""
        result: Array = Evaluator().value(Tensor(Map(body), shape, body.dtype))
        return result
