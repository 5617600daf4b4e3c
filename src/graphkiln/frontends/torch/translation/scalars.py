"""Python's arithmetic on numbers, as nodes, SymPy formulas and guards all spell it."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch.translation.values import Scalar, as_expr, as_tensor
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from graphkiln.ir.eval import known
from graphkiln.ir.expr import Const, Expr, call
from graphkiln.ir.sizes import Size, Sym
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.special import floor_divide

_WIDEST = 2**62


def _simplified(value: Expr) -> Scalar:
    if isinstance(value, Const):
        return value.value
    size = expr.as_size(value)
    return value if size is None else size


def item(x: Tensor) -> Scalar:
    """A tensor's only element, as a size if it is known to be one."""
    (element,) = known.known_elements(x) or [x[[0] * x.rank]]
    return _simplified(element)


def as_size(value: Scalar) -> Size:
    """A whole number where a shape needs it. One that comes from data is read at run time."""
    if isinstance(value, Expr):
        source = as_tensor(value, INT64)
        # Every use of one number must give one symbol, or equal shapes would not look it.
        for symbol, binding in scope.current_graph().bindings.items():
            if (binding.tensor.op, binding.tensor.shape) == (source.op, ()):
                return symbol
        return build.bind_sizes(source, -_WIDEST, _WIDEST)[0]
    return value if isinstance(value, Sym) else int(value)


def is_real(value: Scalar) -> bool:
    return isinstance(value, float) or (isinstance(value, Expr) and is_float(value.dtype))


@dataclass(frozen=True)
class _Function:
    general: Callable[..., Expr]
    on_sizes: Callable[..., Size | None] | None = None
    real: bool = False

    def __call__(self, *operands: Scalar) -> Scalar:
        whole = [x + 0 for x in operands if isinstance(x, int | Sym)]
        found = self.on_sizes(*whole) if self.on_sizes and len(whole) == len(operands) else None
        if found is not None:
            return found
        dtype = FLOAT64 if self.real or any(map(is_real, operands)) else INT64
        return _simplified(self.general(*(as_expr(x, dtype) for x in operands)))


def _below(a: Size, b: Size) -> Size:
    return ops.is_negative(a - b)


def _differ(a: Size, b: Size) -> Size:
    return _below(a, b) + _below(b, a)


def _by_natural(divide: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    return lambda a, b: divide(a, b) if sizes.at_most(0, b) else None


def _rounding(name: str) -> _Function:
    return _Function(lambda x: expr.cast(call(name, x), INT64), lambda n: n, real=True)


def _power(a: Size, b: Size) -> Size | None:
    return sizes.product([a] * b) if isinstance(b, int) and 0 <= b < 64 else None


def _named(name: str) -> Callable[..., Expr]:
    return functools.partial(call, name)


FUNCTIONS: dict[Any, _Function] = {
    operator.add: _Function(operator.add, operator.add),
    operator.sub: _Function(operator.sub, operator.sub),
    operator.mul: _Function(operator.mul, operator.mul),
    operator.neg: _Function(operator.neg, operator.neg),
    operator.pos: _Function(lambda x: x, lambda n: n),
    operator.abs: _Function(_named("abs"), lambda n: sizes.maximum(n, -n)),
    operator.truediv: _Function(operator.truediv, real=True),
    operator.floordiv: _Function(floor_divide, _by_natural(sizes.floordiv)),
    operator.mod: _Function(_named("mod"), _by_natural(sizes.mod)),
    operator.pow: _Function(_named("pow"), _power),
    operator.lshift: _Function(_named("shl")),
    operator.rshift: _Function(_named("shr")),
    operator.and_: _Function(_named("and")),
    operator.or_: _Function(_named("or")),
    operator.lt: _Function(_named("lt"), _below),
    operator.gt: _Function(lambda a, b: call("lt", b, a), lambda a, b: _below(b, a)),
    operator.le: _Function(_named("le"), lambda a, b: 1 - _below(b, a)),
    operator.ge: _Function(lambda a, b: call("le", b, a), lambda a, b: 1 - _below(a, b)),
    operator.ne: _Function(_named("ne"), _differ),
    operator.eq: _Function(_named("eq"), lambda a, b: 1 - _differ(a, b)),
    torch.sym_not: _Function(lambda x: call("eq", x, 0), lambda n: 1 - n),
    torch.sym_max: _Function(_named("max"), sizes.maximum),
    torch.sym_min: _Function(_named("min"), sizes.minimum),
    torch.sym_ite: _Function(
        lambda c, a, b: expr.where(expr.cast(c, BOOL), a, b), lambda c, a, b: c * a + (1 - c) * b
    ),
    torch.sym_float: _Function(lambda x: x, real=True),
    torch.sym_int: _rounding("trunc"),
    math.trunc: _rounding("trunc"),
    math.floor: _rounding("floor"),
    math.ceil: _rounding("ceil"),
    round: _rounding("round"),
    torch._sym_sqrt: _Function(_named("sqrt"), real=True),
    torch._sym_log2: _Function(lambda x: call("log", x) / math.log(2), real=True),
}

# By the name of the SymPy class.
_FORMULAS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def size_of(formula: Any, symbols: Mapping[Any, Size]) -> Size:
    """The size that a SymPy expression stands for."""
    if isinstance(formula, int) or formula.is_Integer:
        return int(formula)
    if formula in symbols:
        return symbols[formula]
    if type(formula).__name__ not in _FORMULAS:
        raise UnsupportedError(f"the size {formula} does not follow from the inputs' shapes")
    operands: list[Scalar] = [size_of(x, symbols) for x in formula.args]
    return as_size(functools.reduce(FUNCTIONS[_FORMULAS[type(formula).__name__]], operands))


def require(truth: Scalar, message: str) -> None:
    if isinstance(truth, Expr):
        ops.require_all(as_tensor(truth, BOOL), message)
    else:
        scope.require_at_most(1, as_size(truth), message)
