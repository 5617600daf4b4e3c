"""Recognises GELU, LayerNorm and RMSNorm where an exporter has spelled them out."""

import math
from collections.abc import Callable

from graphkiln.ir import expr, scope
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, DType, is_float
from graphkiln.ir.expr import Call, Const, Expr, Fold
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Index, Size, product
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn import norms
from graphkiln.passes.matching import Terms, Uses, arguments, definition, scaled
from graphkiln.passes.provenance import crediting
from graphkiln.passes.simplify.views import as_tensor

# For each gate: the function that it makes, and its argument's coefficient for each power of x.
_GATES = {
    "erf": ("gelu", {1: math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}),
}


def recognise_patterns(graph: Graph) -> None:
    with crediting(graph), scope.building(graph):
        uses = Uses.of(graph)
        # Readers first, so that a formula's last constant factor is part of the match.
        for tensor in reversed(uses.users):
            body = tensor.op.body if isinstance(tensor.op, Map) else None
            if isinstance(body, Call) and body.name in ("mul", "div") and is_float(body.dtype):
                if activation := _gelu(body, uses):
                    tensor.op = Map(activation)
                elif norm := _norm(tensor, body):
                    tensor.become(norm)


def _close(a: float, b: float, dtype: DType) -> bool:
    """Files hold constants rounded to their type, and some were typed in with six digits."""
    tolerance = {FLOAT64: 1e-14, FLOAT32: 2e-6}.get(dtype, 4e-3)
    return math.isclose(a, b, rel_tol=tolerance)


def _gelu(body: Expr, uses: Uses) -> Expr | None:
    """`c * x + c * x * gate(u)`, however it is bracketed."""
    terms = uses.terms(body)
    if sorted(map(len, terms)) != [1, 2]:
        return None
    (x,), gated = sorted(terms, key=len)
    gate = uses.opened(gated[gated[0] is x])
    if x not in gated or not isinstance(gate, Call) or gate.name not in _GATES:
        return None
    name, powers = _GATES[gate.name]
    wanted: Terms = {(x,) * power: c for power, c in powers.items()}
    found = uses.terms(gate.arguments[0])
    if found.keys() != wanted.keys() or terms[(x,)] != terms[gated]:
        return None
    if not all(_close(found[key], c, x.dtype) for key, c in wanted.items()):
        return None
    return expr.call(name, x) * (2 * terms[gated])


def _is_one(node: Expr) -> bool:
    return isinstance(node, Const) and node.value == 1


def _over_root(body: Expr) -> tuple[Expr, Expr] | None:
    """Read `a / sqrt(b)` or `a * (1 / sqrt(b))` as `a` and `b`."""
    quotients = [arguments(body, "div")]
    if pair := arguments(body, "mul"):
        for value, other in (pair, pair[::-1]):
            inverse = arguments(definition(other), "div")
            if inverse and _is_one(inverse[0]):
                quotients.append((value, inverse[1]))
    for quotient in filter(None, quotients):
        if root := arguments(definition(quotient[1]), "sqrt"):
            return quotient[0], root[0]
    return None


def _averaged(node: Expr) -> Fold | None:
    """The sum that an expression divides by its number of terms."""
    node = definition(node)
    total, factor = scaled(node) or (None, 0.0)
    quotient = arguments(node, "div")
    fold = definition(total or (quotient[0] if quotient else node))
    if not isinstance(fold, Fold) or fold.combine != "add":
        return None
    count = product(fold.sizes)
    if quotient and quotient[1] is expr.size_value(count, fold.dtype):
        return fold
    return fold if isinstance(count, int) and _close(factor * count, 1, fold.dtype) else None


def _along(tensor: Tensor, fold: Fold) -> tuple[int, Callable[[Expr], Expr]] | None:
    """The first of the last axes that a reduction could cover, and how it would read them."""
    own = [i for i in tensor.indices if isinstance(i, Index)][-len(fold.variables) :]
    extents: list[Size] = [i.extent for i in own]
    if tuple(extents) != fold.sizes or not fold.free.isdisjoint(own):
        return None
    return own[0].number, lambda node: substitute(node, bind(own, fold.variables))


def _norm(tensor: Tensor, body: Expr) -> Tensor | None:
    """`d / sqrt(mean(d * d) + epsilon)` over the last axes, where `d` may be `x - mean(x)`."""
    parts = _over_root(body) if tensor.dtype in (FLOAT32, FLOAT64) else None
    if parts is None or not (addends := arguments(definition(parts[1]), "add")):
        return None
    variance, epsilon = addends[::-1] if isinstance(addends[0], Const) else addends
    squares = _averaged(variance)
    along = _along(tensor, squares) if squares else None
    if squares is None or along is None or not isinstance(epsilon, Const):
        return None
    value, (first_axis, moved) = parts[0], along
    if arguments(definition(squares.body), "mul") != (moved(value),) * 2:
        return None
    if difference := arguments(definition(value), "sub"):
        x, centre = difference[0], _averaged(difference[1])
        along = _along(tensor, centre) if centre else None
        if centre and along and along[0] == first_axis and centre.body is along[1](x):
            return norms.normalize(as_tensor(tensor.shape, x), first_axis, epsilon.value)
    return norms.rms_norm(as_tensor(tensor.shape, value), None, first_axis, epsilon.value)
