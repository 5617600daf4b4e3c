"""Finds the open sizes and inputs that keep a value from being known at compile time."""

from graphkiln.errors import UndecidedError, UnsupportedError
from graphkiln.ir import scope
from graphkiln.ir.eval import known
from graphkiln.ir.graph import symbols_of, symbols_used
from graphkiln.ir.primitives import Input, Seed
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.ir.tensor import Tensor


def undecided(message: str, cause: Tensor | Size) -> UnsupportedError:
    """The error for a tensor or a size whose value is needed at compile time, but is not known."""
    bindings = scope.current_graph().bindings
    sizes: set[str] = set()
    values: set[str] = set()
    seen: set[Tensor | Symbol] = set()
    stack: list[Tensor | Symbol] = [cause] if isinstance(cause, Tensor) else [*symbols_of(cause)]
    while stack:
        current = stack.pop()
        if current in seen:
            continue
        seen.add(current)
        if isinstance(current, Symbol):
            if current.serial == 0:
                sizes.add(current.name)
            elif current in bindings:
                stack.append(bindings[current].tensor)
        elif (elements := known.known_elements(current)) is not None:
            stack += [x for element in elements for x in element.free if isinstance(x, Symbol)]
        else:
            stack += [*symbols_used(current), *current.op.operands]
            if isinstance(current.op, Input) and not isinstance(current.op, Seed):
                values.add(current.op.name)
    return UndecidedError(message, sizes, values) if sizes or values else UnsupportedError(message)
