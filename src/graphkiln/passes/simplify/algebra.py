"""Algebraic rules, across maps that nothing else reads.

Each rule gives the same value for every input, NaN and the infinities included. The exceptions are
that constant factors are multiplied first, and that a zero may change its sign.
"""

import math
from collections.abc import Callable

import numpy as np

from graphkiln.ir import dtypes, expr
from graphkiln.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_float
from graphkiln.ir.expr import Call, Cast, Const, Expr, call
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import Rewriter
from graphkiln.passes.matching import Uses, arguments
from graphkiln.passes.provenance import crediting

_Open = Callable[[Expr], Expr]


def simplify(graph: Graph) -> None:
    with crediting(graph):
        uses = Uses.of(graph)

        def visit(node: Expr) -> Expr:
            for rule in _RULES if isinstance(node, Call | Cast) else ():
                if (simpler := rule(node, uses.opened)) is not None:
                    return visit(simpler)
            return node

        rewriter = Rewriter(visit=visit)
        for tensor in uses.users:
            # Dropping an operand must not drop the check of an index with it.
            if isinstance(op := tensor.op, Map) and not any(load.lookups for load in op.loads):
                body = rewriter.expr(op.body)
                tensor.op = op if body is op.body else Map(body)


def _with_constant(node: Expr, name: str) -> tuple[Expr, Const] | None:
    """The arguments of a function whose order does not matter, with the constant last."""
    match arguments(node, name):
        case (x, Const() as c) | (Const() as c, x):
            return x, c
    return None


def _is_normal(value: Expr) -> bool:
    if not isinstance(value, Const) or value.dtype not in (FLOAT32, FLOAT64):
        return False
    limits = np.finfo(value.dtype)
    return float(limits.tiny) <= abs(value.value) <= float(limits.max)


def _constants_first(node: Expr, opened: _Open) -> Expr | None:
    """Float sums are left alone: adding and subtracting a large number is a way to round."""
    if not isinstance(node, Call) or node.name not in ("add", "mul", "max", "min"):
        return None
    outer = _with_constant(node, node.name)
    inner = _with_constant(opened(outer[0]), node.name) if outer else None
    if outer is None or inner is None:
        return None
    joined = call(node.name, inner[1], outer[1])
    exact = not is_float(node.dtype) or node.name in ("max", "min")
    close = node.name == "mul" and _is_normal(joined)
    return call(node.name, inner[0], joined) if exact or close else None


def _exact_reciprocal(node: Expr, opened: _Open) -> Expr | None:
    match arguments(node, "div"):
        case (x, Const() as c) if is_float(c.dtype) and abs(math.frexp(c.value)[0]) == 0.5:
            return x * (1 / c) if _is_normal(c) and _is_normal(1 / c) else None
    return None


def _repeated(node: Expr, opened: _Open) -> Expr | None:
    if not isinstance(node, Call):
        return None
    first = node.arguments[0]
    if node.name in ("max", "min", "and", "or") and first is node.arguments[1]:
        return first
    if node.name in ("neg", "not") and (inner := arguments(opened(first), node.name)):
        return inner[0]
    if node.name in ("abs", "floor", "ceil", "round", "trunc", "sign"):
        return first if arguments(opened(first), node.name) else None
    return None


def _negations(node: Expr, opened: _Open) -> Expr | None:
    if not isinstance(node, Call) or node.name not in ("add", "sub", "abs", "where"):
        return None
    first, last = node.arguments[0], node.arguments[-1]
    if node.name == "where":
        denied = arguments(opened(first), "not")
        return expr.where(denied[0], last, node.arguments[1]) if denied else None
    if negated := arguments(opened(last), "neg"):
        if node.name == "abs":
            return call("abs", negated[0])
        return first - negated[0] if node.name == "add" else first + negated[0]
    negated = arguments(opened(first), "neg")
    return last - negated[0] if negated and node.name == "add" else None


def _bounds_that_never_bind(node: Expr, opened: _Open) -> Expr | None:
    for name, limit in (("max", dtypes.lowest), ("min", dtypes.highest)):
        if (pair := _with_constant(node, name)) and pair[1].value == limit(node.dtype):
            return pair[0]
    return None


def _holds_all(target: DType, source: DType) -> bool:
    if source == BOOL or target == BOOL:
        return source == BOOL
    if is_float(source):
        return is_float(target) and target.itemsize > source.itemsize
    if is_float(target):
        return source.itemsize < target.itemsize
    return bool(np.can_cast(source, target, "safe"))


def _lossless_casts(node: Expr, opened: _Open) -> Expr | None:
    if not isinstance(node, Cast) or not isinstance(inner := opened(node.value), Cast):
        return None
    source = inner.value.dtype
    # From a float an integer saturates, where from another integer it wraps.
    same_rule = is_float(source) == is_float(inner.dtype) or node.dtype == source or source == BOOL
    lossless = _holds_all(inner.dtype, source)
    return expr.cast(inner.value, node.dtype) if lossless and same_rule else None


def _truth_values(node: Expr, opened: _Open) -> Expr | None:
    match arguments(node, "where"):
        case (condition, Const() as a, Const()) if node.dtype == BOOL:
            return condition if a.value else call("not", condition)
    for name in ("eq", "ne"):
        pair = _with_constant(node, name)
        inner = opened(pair[0]) if pair else None
        if (
            pair
            and isinstance(inner, Cast)
            and inner.value.dtype == BOOL
            and pair[1].value in (0, 1)
        ):
            return inner.value if (name == "eq") == pair[1].value else call("not", inner.value)
    return None


def _sigmoid(node: Expr, opened: _Open) -> Expr | None:
    """`1 / (1 + exp(-x))`"""
    match arguments(node, "div"):
        case (Const(value=1), divisor) if node.dtype in (FLOAT32, FLOAT64):
            pair = _with_constant(opened(divisor), "add")
            power = arguments(opened(pair[0]), "exp") if pair and pair[1].value == 1 else ()
            negated = arguments(opened(power[0]), "neg") if power else ()
            return call("sigmoid", *negated) if negated else None
    return None


_RULES = (
    _exact_reciprocal,
    _constants_first,
    _repeated,
    _negations,
    _bounds_that_never_bind,
    _lossless_casts,
    _truth_values,
    _sigmoid,
)
