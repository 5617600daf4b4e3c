"""Mixed precision: each GEMM's operand type, and the float32 tensors stored in 16 bits.

The graph keeps its types. All other arithmetic is float32 in registers, and so are all sums.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graphkiln.ir import primitives as p
from graphkiln.ir.access import strided_view, viewed
from graphkiln.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphkiln.ir.expr import Cast, Fold, Load
from graphkiln.ir.graph import Graph
from graphkiln.ir.rewrite import element
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.groups import Group
from graphkiln.plan.homes import Homes

HALVES = (FLOAT16, BFLOAT16)


def _widened(tensor: Tensor) -> Cast | None:
    body = tensor.op.body if isinstance(tensor.op, p.Map) else None
    is_widening = isinstance(body, Cast) and body.dtype == FLOAT32 and body.value.dtype in HALVES
    return body if isinstance(body, Cast) and is_widening else None


def _is_sum(tensor: Tensor) -> bool:
    while load := viewed(tensor):
        tensor = load.tensor
    op = tensor.op
    return isinstance(op, p.HEAVY) or (isinstance(op, p.Map) and isinstance(op.body, Fold))


def _needs_float32(tensor: Tensor) -> bool:
    """Whether its operator also has a float32 input, or multiplies an intermediate sum."""
    wide = [x for x in tensor.op.operands if x.dtype == FLOAT32 and x.value is None]
    if any(x.nodes != tensor.nodes for x in wide):
        return True
    return isinstance(tensor.op, p.HEAVY) and any(map(_is_sum, wide))


@dataclass(frozen=True)
class Precision:
    """`by_node` has the types in which the source model's own operators take their operands."""

    asked: DType | None
    by_node: Mapping[str, DType]

    @staticmethod
    def of(option: str, imported: Graph) -> "Precision":
        """An operator widens 16-bit operands itself, so the cast and the product have one node."""
        by_node: dict[str, DType] = {}
        tensors = [x for graph in imported.nested() for x in graph.tensors()]
        for tensor in tensors:
            if isinstance(tensor.op, p.HEAVY):
                by_node.update(dict.fromkeys(tensor.nodes, FLOAT32))
        for tensor in tensors:
            if cast := _widened(tensor):
                by_node.update((x, cast.value.dtype) for x in tensor.nodes if x in by_node)
        for tensor in filter(_needs_float32, tensors):
            by_node.update((x, FLOAT32) for x in tensor.nodes if x in by_node)
        return Precision({x.name: x for x in HALVES}.get(option), by_node)

    def of_product(self, anchor: Tensor) -> DType:
        if anchor.dtype != FLOAT32:
            return anchor.dtype
        own = {self.by_node[node] for node in anchor.nodes if node in self.by_node}
        return self.asked or (own.pop() if len(own) == 1 else FLOAT32)

    def skip_widening(self, graph: Graph) -> None:
        """A pass: a 16-bit product takes its operands as they were before it widened them."""
        originals: dict[Tensor, Tensor] = {}

        def before_widening(operand: Tensor) -> Tensor:
            if operand not in originals:
                load = viewed(operand)
                cast = _widened(load.tensor if load else operand)
                originals[operand] = operand
                if cast is not None:
                    opened = element(load.tensor, load.indices) if load else cast
                    # Anything but a view is computed once, in its own layout, and viewed there.
                    if isinstance(opened, Cast) and isinstance(opened.value, Load):
                        view = Tensor(p.Map(opened.value), operand.shape, opened.value.dtype)
                        view.nodes = operand.nodes
                        originals[operand] = view if strided_view(view) else operand
            return originals[operand]

        for tensor in graph.tensors():
            if isinstance(op := tensor.op, p.HEAVY) and self.of_product(tensor) in HALVES:
                changes = {
                    k: before_widening(x) for k, x in vars(op).items() if isinstance(x, Tensor)
                }
                tensor.op = replace(tensor.op, **changes)

    def half_buffers(
        self, graph: Graph, groups: Sequence[Group], homes: Homes
    ) -> dict[Tensor, DType]:
        """The buffers of one graph that hold their float32 values in 16 bits.

        Those are the operands of 16-bit products and, if that precision was asked for, their
        results. A product of two activations is left out: it is likely to feed a softmax.
        """
        wanted: dict[Tensor, DType] = {}
        exact: set[Tensor] = set()
        for group in groups:
            op, operands = group.anchor.op, set[Tensor]()
            if isinstance(op, p.HEAVY) and (dtype := self.of_product(group.anchor)) in HALVES:
                for operand in op.direct_operands:
                    load = viewed(operand) if operand in group.views else None
                    operands.add(load.tensor if load else operand)
                is_score = isinstance(op, p.Matmul) and op.right.value is None
                results = [group.result] if self.asked and not is_score else []
                wanted.update((homes[x].owner, dtype) for x in (*operands, *results))
            if not self.asked:
                exact.update(homes[x].owner for x in group.reads if x not in operands)
        outside = graph.pinned().union(*(x.op.operands for x in graph.tensors() if x.op.subgraphs))
        exact.update(homes[x].owner for x in outside)
        return {
            owner: dtype
            for owner, dtype in wanted.items()
            if owner.dtype == FLOAT32 and owner not in exact
            if not isinstance(owner.op, p.Input | p.Constant | p.Result)
        }
