"""Element-wise work, reductions and copies: any map."""

from graphkiln.backends.cuda.codegen.map_reduce import MapReduce
from graphkiln.backends.cuda.context import Context
from graphkiln.backends.cuda.template import Template
from graphkiln.ir import expr, primitives
from graphkiln.ir.expr import Fold
from graphkiln.plan.facts import operations_in
from graphkiln.plan.groups import Group


class Loops(Template):
    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result = group.result
        assert isinstance(result.op, primitives.Map)
        body = context.lower(result.op.body)
        self.name = "reduce" if any(isinstance(x, Fold) for x in expr.walk(body)) else "map"
        self.title = self.titled(*result.shape)
        self.operations = operations_in(body)
        place = context.place(result, result.indices)
        self.launches = [MapReduce(self, result.shape, [(place, body)]).launch]
